#include "runtime/src/plan/convolutions.h"

#include <algorithm>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/node_writer.h"

namespace graphopt {
namespace {

using enum Convolution::Role;

Convolution::Role ResultRole(Op op) {
  return op == Op::kConv ? kOutput : op == Op::kConvInputGrad ? kInput : kWeight;
}

Convolution::Role OperandRole(Convolution::Role result, int operand) {
  if (operand == 0) return result == kOutput ? kInput : kOutput;
  return result == kWeight ? kInput : kWeight;
}

// Writes a convolution as one product for each group. The letters are sizes: N images, G groups of
// C input and K output channels each, and S, R and O positions in an image, a window and the
// output.
class ProductForm {
 public:
  ProductForm(NodeWriter& add, const Convolution& convolution)
      : add_(add),
        convolution_(convolution),
        n_(convolution.shapes[kInput][0]),
        g_(convolution.groups),
        c_(convolution.shapes[kWeight][1]),
        k_(convolution.shapes[kWeight][0] / g_),
        s_(Positions(kInput)),
        r_(Positions(kWeight)),
        o_(Positions(kOutput)) {}

  // From the node's two operands, which have the convolution's dtype.
  ValueId Write(ValueId first, ValueId second) {
    ValueId result;
    if (convolution_.result == kOutput) {
      const ValueId sums = Multiply(Reshape(second, {g_, k_, c_ * r_}), Windows(first));
      result = Permute(sums, {g_ * k_, n_, o_}, {1, 0, 2});
    } else if (convolution_.result == kWeight) {
      result = Multiply(ByGroup(first), add_(Op::kPermute, {Windows(second), Ints{0, 2, 1}}));
    } else {
      result = AddWindows(Multiply(Permute(second, {g_, k_, c_ * r_}, {0, 2, 1}), ByGroup(first)));
    }
    return Reshape(result, convolution_.shapes[convolution_.result]);
  }

  ValueId product() const { return product_; }

 private:
  int64_t Positions(Convolution::Role role) const {
    const Ints& shape = convolution_.shapes[role];
    return Product(Ints(shape.begin() + 2, shape.end()));
  }

  ValueId Reshape(ValueId value, const Ints& shape) { return add_(Op::kReshape, {value, shape}); }
  ValueId Permute(ValueId value, const Ints& shape, const Ints& dims) {
    return add_(Op::kPermute, {Reshape(value, shape), dims});
  }
  ValueId Multiply(ValueId a, ValueId b) {
    return product_ = add_(Op::kGemm, {a, b, convolution_.dtype});
  }

  // The first `count` multiples of `step`, along one of `rank` dims.
  ValueId Multiples(int64_t count, int64_t step, int dim, int rank) {
    Ints shape(rank, 1);
    shape[dim] = count;
    return Reshape(add_(Op::kMul, {add_(Op::kArange, {0, count}), step}), shape);
  }

  // [R, 1, O]: where in an image each element of each window lies, or -1 in the padding.
  ValueId Places() {
    const int rank = convolution_.spatial_rank();
    ValueId place = add_(Op::kFull, {Ints{1}, 0});
    ValueId inside = add_(Op::kFull, {Ints{1}, true});
    for (int dim = 0; dim < rank; ++dim) {
      const auto size = [&](Convolution::Role role) { return convolution_.shapes[role][2 + dim]; };
      const ValueId tap = Multiples(size(kWeight), convolution_.dilation[dim], dim, 2 * rank);
      const ValueId start =
          Multiples(size(kOutput), convolution_.stride[dim], rank + dim, 2 * rank);
      const ValueId at = add_(Op::kSub, {add_(Op::kAdd, {tap, start}), convolution_.padding[dim]});
      inside = add_(Op::kBitwiseAnd, {inside, add_(Op::kGe, {at, 0})});
      inside = add_(Op::kBitwiseAnd, {inside, add_(Op::kLt, {at, size(kInput)})});
      place = add_(Op::kAdd, {add_(Op::kMul, {place, size(kInput)}), at});
    }
    return Reshape(add_(Op::kWhere, {inside, place, -1}), {r_, 1, o_});
  }

  // [G, C * R, N * O].
  ValueId Windows(ValueId input) {
    const ValueId places = Places();
    const ValueId channels = Multiples(g_ * c_, s_, 0, 4);
    const ValueId images = add_(Op::kAdd, {channels, Multiples(n_, g_ * c_ * s_, 2, 4)});
    const ValueId taken = add_(Op::kTake, {input, add_(Op::kAdd, {images, places})});
    return Reshape(add_(Op::kWhere, {add_(Op::kGe, {places, 0}), taken, 0}),
                   {g_, c_ * r_, n_ * o_});
  }

  // The transpose of Windows(): adds each element to the place that it would come from.
  ValueId AddWindows(ValueId windows) {
    const int64_t images = n_ * g_ * c_;
    const ValueId values =
        Reshape(Permute(windows, {g_ * c_, r_, n_, o_}, {1, 3, 2, 0}), {r_ * o_, images});
    const ValueId zeros = add_(Op::kFull, {Ints{s_, images}, 0, convolution_.dtype});
    const ValueId sums = add_(Op::kPut, {zeros, Reshape(Places(), {r_ * o_}), values, "sum"});
    return add_(Op::kPermute, {sums, Ints{1, 0}});
  }

  // The output's gradient as [G, K, N * O].
  ValueId ByGroup(ValueId grad) {
    return Reshape(Permute(grad, {n_, g_ * k_, o_}, {1, 0, 2}), {g_, k_, n_ * o_});
  }

  NodeWriter& add_;
  const Convolution& convolution_;
  const int64_t n_, g_, c_, k_, s_, r_, o_;
  ValueId product_;
};

// The value that holds a tensor with its channels last, or a default id.
ValueId WithChannelsLast(const Graph& graph, ValueId value, bool is_result) {
  const Ints dims = ChannelsLastDims(graph.type(value).rank());
  NodeId permute = graph.producer(value);
  if (is_result)
    permute = graph.num_uses(value) == 1 ? graph.user(graph.first_use(value)) : NodeId{};
  if (!permute || OpOf(graph, permute) != Op::kPermute ||
      graph.arg(permute, 1).ints() != (is_result ? dims : InversePermutation(dims))) {
    return {};
  }
  return is_result ? graph.result(permute) : graph.operand(permute, 0);
}

// The node in another dtype, with the casts where each tensor is stored. Gives its stored result.
ValueId Widened(Graph& graph, NodeId node, NodeWriter& add, const PlacedConvolution& placed,
                Fallbacks& fallbacks, const std::string& note) {
  const auto& [problem, stored] = placed;
  const Ints dims = ChannelsLastDims(2 + problem.spatial_rank());
  const std::array<ValueId, 3> tensors = TensorsOf(graph, node);
  Args args = graph.args(node);
  for (const int i : {0, 1}) {
    const Convolution::Role role = OperandRole(problem.result, i);
    args[i] = add(Op::kCast, {stored[role], ComputeDType(problem.dtype)});
    if (stored[role] != tensors[role])
      args[i] = add(Op::kPermute, {args[i], InversePermutation(dims)});
  }
  ValueId result = add(OpOf(graph, node), std::move(args));
  if (result) fallbacks[graph.producer(result)] = note;
  if (stored[problem.result] != tensors[problem.result]) result = add(Op::kPermute, {result, dims});
  return add(Op::kCast, {result, problem.dtype});
}

absl::Status Legalize(Graph& graph, NodeId node, Target& target, Fallbacks& fallbacks,
                      std::vector<std::string>& refused) {
  const PlacedConvolution placed = PlaceConvolution(graph, node);
  Convolution convolution = placed.problem;
  const DType dtype = convolution.dtype;
  NodeWriter add(graph, node);
  const auto replace = [&](ValueId old, ValueId replacement) {
    GO_RETURN_IF_ERROR(add.status());
    graph.ReplaceUses(old, replacement);
    if (graph.producer(old) != node) graph.Erase(graph.producer(old));
    graph.Erase(node);
    return absl::OkStatus();
  };
  if (std::ranges::any_of(convolution.shapes,
                          [](const Ints& shape) { return Product(shape) == 0; })) {
    return replace(graph.result(node),
                   add(Op::kFull, {convolution.shapes[convolution.result], 0, dtype}));
  }
  const Refusal refusal = target.Ask(convolution);
  if (refusal.empty()) return absl::OkStatus();

  convolution.dtype = ComputeDType(dtype);
  const bool widened = convolution.dtype != dtype && target.Ask(convolution).empty();
  const std::string note =
      Cat("a convolution of ", dtype, " is ",
          widened ? Cat("done in ", convolution.dtype) : "a product of its windows", ": ",
          refusal.reason);
  if (refusal.unforeseen) refused.push_back(note);
  if (widened) {
    return replace(placed.stored[convolution.result],
                   Widened(graph, node, add, placed, fallbacks, note));
  }
  const auto as = [&](ValueId value, DType wanted) {
    return convolution.dtype == dtype ? value : add(Op::kCast, {value, wanted});
  };
  const ValueId first = as(graph.operand(node, 0), convolution.dtype);
  const ValueId second = as(graph.operand(node, 1), convolution.dtype);
  ProductForm form(add, convolution);
  const ValueId result = as(form.Write(first, second), dtype);
  if (result) fallbacks[graph.producer(form.product())] = note;
  return replace(graph.result(node), result);
}

}  // namespace

bool IsConvolution(Op op) {
  return op == Op::kConv || op == Op::kConvInputGrad || op == Op::kConvWeightGrad;
}

std::array<ValueId, 3> TensorsOf(const Graph& graph, NodeId node) {
  const Convolution::Role result = ResultRole(OpOf(graph, node));
  std::array<ValueId, 3> tensors;
  tensors[result] = graph.result(node);
  for (const int i : {0, 1}) tensors[OperandRole(result, i)] = graph.operand(node, i);
  return tensors;
}

bool ChannelOrderMatters(const Ints& shape) {
  return shape[1] > 1 && Product(Ints(shape.begin() + 2, shape.end())) > 1;
}

PlacedConvolution PlaceConvolution(const Graph& graph, NodeId node) {
  const Args args = graph.args(node);
  const size_t at = args.size() - 4;
  Convolution problem{ResultRole(OpOf(graph, node)),
                      graph.type(graph.result(node)).dtype,
                      {},
                      args[at].ints(),
                      args[at + 1].ints(),
                      args[at + 2].ints(),
                      args[at + 3].integer()};
  std::array<ValueId, 3> stored = TensorsOf(graph, node);
  std::array<ValueId, 3> last;
  for (const Convolution::Role role : Convolution::kRoles) {
    problem.shapes[role] = graph.type(stored[role]).shape;
    last[role] = ChannelOrderMatters(problem.shapes[role])
                     ? WithChannelsLast(graph, stored[role], role == problem.result)
                     : stored[role];
  }
  problem.images_channels_last =
      last[kInput] && last[kOutput] &&
      (last[kInput] != stored[kInput] || last[kOutput] != stored[kOutput]);
  problem.weight_channels_last = last[kWeight] && last[kWeight] != stored[kWeight];
  for (const Convolution::Role role : Convolution::kRoles) {
    if (problem.channels_last(role)) stored[role] = last[role];
  }
  return {std::move(problem), stored};
}

absl::Status LegalizeConvolutions(Graph& graph, Target& target, Fallbacks& fallbacks,
                                  std::vector<std::string>& refused) {
  for (const NodeId node : graph.nodes()) {
    if (!graph.erased(node) && IsConvolution(OpOf(graph, node)))
      GO_RETURN_IF_ERROR(Legalize(graph, node, target, fallbacks, refused));
  }
  return absl::OkStatus();
}

}  // namespace graphopt
