#include "tests/support/random_graph.h"

#include <numeric>
#include <utility>

#include "graphopt/runtime/executable.h"
#include "runtime/src/check/random.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

using enum DType;

class Maker {
 public:
  explicit Maker(uint64_t seed) : random_(seed) {}

  Graph Run(int size) {
    Ints shape = random_.Pick<Ints>({{6, 4},
                                     {2, 3, 4},
                                     {4, 4, 4},
                                     {16, 32},
                                     {3, 1, 5},
                                     {18, 70},
                                     {2, 17, 16},
                                     {2, 2, 3, 2},
                                     {130, 66},
                                     {1100},
                                     {5, 0}});
    for (int i = 0; i < 3; ++i) {
      AddInput(shape);
      if (random_.Chance(0.5)) random_.Shuffle(shape);
    }
    AddInput({shape.back()});
    AddInput({});
    while (graph_.num_nodes() < size) {
      const absl::StatusOr<ValueId> value = Step(Any());
      if (value.ok() && graph_.type(*value).numel() <= kMostElements &&
          graph_.type(*value).rank() <= 5)
        pool_.push_back(*value);
    }
    for (const ValueId value : pool_) {
      if (graph_.num_uses(value) == 0 || random_.Chance(0.1)) graph_.AddOutput({value});
    }
    for (int input = 0; input < 5; ++input) {
      // It is refused unless the types happen to agree.
      for (int attempt = 0; attempt < 3; ++attempt)
        graph_.AddWriteBack({input, random_.Pick(pool_)}).IgnoreError();
    }
    return std::move(graph_);
  }

 private:
  static constexpr int64_t kMostElements = 40'000;

  void AddInput(const Ints& shape) {
    const TensorType type{random_.Pick({kF32, kF32, kBF16, kF16}), shape};
    Input input{.name = Cat("x", graph_.inputs().size())};
    if (random_.Chance(0.4)) {
      input.kind = Input::Kind::kBuffer;
      input.data = Tensor(type);
      for (int64_t i = 0; i < type.numel(); ++i) input.data.SetInt(i, random_.Between(-4, 4));
    }
    pool_.push_back(Must(graph_.AddInput(std::move(input), type)));
  }

  // Mostly a recent one, so that chains form.
  ValueId Any() {
    const int64_t last = std::ssize(pool_) - 1;
    return pool_[random_.Between(random_.Chance(0.6) ? last - 2 : 0, last)];
  }

  absl::StatusOr<ValueId> Chain(absl::StatusOr<ValueId> value, std::string_view op,
                                Args rest = {}) {
    if (!value.ok()) return value;
    rest.insert(rest.begin(), *value);
    return graph_.Add(op, std::move(rest));
  }

  // Whole numbers up to 8: sums of 40,000 of their products fit f32 exactly.
  absl::StatusOr<ValueId> Small(ValueId x) {
    return Chain(Chain(Chain(x, "cast", {kF32}), "clamp", {-8, 8}), "round");
  }

  Ints Reshaped(const Ints& shape) {
    Ints sizes;
    int64_t left = Product(shape);
    for (const int64_t factor : {random_.Between(1, 4), random_.Between(1, 16)}) {
      if (left % factor != 0 || random_.Chance(0.3)) continue;
      sizes.push_back(factor);
      left /= factor;
    }
    sizes.push_back(left);
    random_.Shuffle(sizes);
    return sizes;
  }

  absl::StatusOr<ValueId> Site(ValueId x) {
    absl::StatusOr<ValueId> amax = Chain(Chain(x, "abs"), "max");
    if (!amax.ok()) return amax;
    pool_.push_back(*amax);
    const ValueId scale = random_.Chance(0.3) ? *amax : graph_.inputs()[4].value;
    const DType fp8 = random_.Pick({kE4M3FN, kE5M2, kE4M3FNUZ, kE5M2FNUZ});
    const auto scaled = Chain(random_.Chance(0.7) ? Chain(x, "cast", {kF32}) : x, "mul", {scale});
    return Chain(Chain(Chain(scaled, "clamp", {-240.0, 240.0}), "cast", {fp8}), "cast", {kBF16});
  }

  // From -1 on, so some are out of range.
  absl::StatusOr<ValueId> Indices(ValueId x) {
    return Chain(Chain(Chain(Small(x), "cast", {kI64}), "abs"), "sub", {1});
  }

  absl::StatusOr<ValueId> Take(ValueId x) {
    const TensorType& type = graph_.type(x);
    const auto flipped = [&] {
      return Chain(graph_.Add("arange", {type.numel() - 1, -1, -1}), "reshape", {type.shape});
    };
    GO_ASSIGN_OR_RETURN(const ValueId index, random_.Chance(0.5) ? flipped() : Indices(Any()));
    absl::StatusOr<ValueId> taken = Chain(x, "graphopt.take", {index});
    if (random_.Chance(0.7)) return taken;
    GO_ASSIGN_OR_RETURN(const ValueId ok, Chain(index, "ge", {-1}));
    return Chain(taken, "graphopt.check", {ok, "an index is below -1"});
  }

  absl::StatusOr<ValueId> Routine(ValueId x) {
    const char* reduce = random_.Pick({"sum", "max", "min"});
    if (random_.Chance(0.3)) return Chain(Small(x), "graphopt.scan", {reduce});
    if (random_.Chance(0.4))
      return Chain(Chain(Small(x), "graphopt.argsort", {random_.Chance(0.5)}), "cast", {kF32});
    GO_ASSIGN_OR_RETURN(const ValueId rows, Chain(Small(x), "flatten", {0, -2}));
    GO_ASSIGN_OR_RETURN(const ValueId index, Chain(Indices(rows), "select", {1, 0}));
    return Chain(Chain(rows, "neg"), "graphopt.put",
                 {index, rows, random_.Chance(0.5) ? "set" : reduce});
  }

  // Of a tensor with a part of itself, or one of the gradients of that.
  absl::StatusOr<ValueId> Convolution(ValueId x) {
    if (graph_.type(x).rank() < 3) return Invalid("too few dims");
    GO_ASSIGN_OR_RETURN(const ValueId input,
                        Chain(Small(x), "cast", {random_.Pick({kF32, kF32, kF64})}));
    GO_ASSIGN_OR_RETURN(const ValueId weight, Chain(input, "slice", {2, 0, 2}));
    const auto with_window = [dims = graph_.type(x).rank() - 2, stride = random_.Between(1, 2),
                              padding = random_.Between(0, 1)](Args args) {
      args.insert(args.end(), {Ints(dims, stride), Ints(dims, padding), Ints(dims, 1), 1});
      return args;
    };
    GO_ASSIGN_OR_RETURN(const ValueId output,
                        graph_.Add("graphopt.conv", with_window({input, weight})));
    if (random_.Chance(0.4)) return output;
    const auto grad = Chain(Small(output), "cast", {graph_.type(input).dtype});
    return random_.Chance(0.5) ? Chain(grad, "graphopt.conv_input_grad",
                                       with_window({weight, graph_.type(input).shape}))
                               : Chain(grad, "graphopt.conv_weight_grad",
                                       with_window({input, graph_.type(weight).shape}));
  }

  absl::StatusOr<ValueId> Step(ValueId x) {
    const Ints& shape = graph_.type(x).shape;
    Ints dims(shape.size());
    std::iota(dims.begin(), dims.end(), 0);
    random_.Shuffle(dims);
    const int64_t dim = dims.empty() ? 0 : dims[0];
    const Ints some(dims.begin(), dims.begin() + random_.Between(0, std::ssize(dims)));
    switch (random_.Between(0, 24)) {
      case 0:
      case 1: return Chain(x, "permute", {dims});
      case 2: return Chain(x, random_.Pick({"t", "clone", "contiguous", "squeeze"}));
      case 3: return Chain(x, "reshape", {Reshaped(shape)});
      case 4:
        return Chain(x, "slice",
                     {dim, random_.Between(0, 1), random_.Pick({-1, 99}), random_.Between(1, 2)});
      case 5: return Chain(x, "select", {dim, random_.Between(-1, 1)});
      case 6: return Chain(x, "cast", {random_.Pick({kF32, kF32, kBF16, kF16, kF64, kI32})});
      case 7: return Chain(x, random_.Pick({"abs", "neg", "relu", "floor"}));
      case 8:
      case 9:
      case 10: return Chain(x, random_.Pick({"add", "sub", "mul", "maximum"}), {Any()});
      case 11:
        return Chain(x, random_.Pick({"add", "mul", "div", "clamp_min"}),
                     {random_.Pick({0.3, -2.0, 3.0})});
      case 12: return Chain(Chain(x, "gt", {Any()}), "where", {x, Any()});
      case 13: return Chain(x, random_.Pick({"amax", "amin"}), {some, random_.Chance(0.7)});
      case 14: return Chain(Small(x), "sum", {some, random_.Chance(0.7)});
      case 15: return graph_.Add(random_.Pick({"cat", "stack"}), {std::vector{x, Any()}, dim});
      case 16: {
        GO_ASSIGN_OR_RETURN(const ValueId part,
                            Chain(Chain(x, "slice", {dim, 1, Arg(), 2}), "neg"));
        return random_.Chance(0.5) ? Chain(x, "slice_scatter", {part, dim, 1, Arg(), 2})
                                   : Chain(x, "roll", {1, dim});
      }
      case 17: {
        GO_ASSIGN_OR_RETURN(const ValueId other,
                            Chain(Small(random_.Chance(0.5) ? x : Any()), "transpose"));
        return Chain(Small(x), "matmul", {other});
      }
      case 18: {
        GO_ASSIGN_OR_RETURN(const ValueId top, Chain(x, "amax", {Ints{-1}, true}));
        return Chain(x, "sub", {top});
      }
      case 19:
        return random_.Chance(0.5)
                   ? Chain(x, "unfold", {dim, random_.Between(1, 3), random_.Between(1, 2)})
                   : Chain(x, "diagonal", {random_.Between(-1, 1), dim, -1});
      case 20:
      case 21: return Take(x);
      case 22: return Routine(x);
      case 23: return Convolution(x);
      default: return Site(x);
    }
  }

  Random random_;
  Graph graph_;
  std::vector<ValueId> pool_;
};

}  // namespace

Graph RandomGraph(uint64_t seed, int size) { return Maker(seed).Run(size); }

TensorMap WholeNumberInputs(const Graph& graph, uint64_t seed) {
  Random random(seed);
  TensorMap inputs = RandomInputs(graph, seed);
  for (auto& [name, tensor] : inputs) {
    for (int64_t i = 0; i < tensor.numel(); ++i) tensor.SetInt(i, random.Between(-20, 20));
  }
  return inputs;
}

}  // namespace graphopt::test
