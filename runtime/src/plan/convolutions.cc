#include "runtime/src/plan/convolutions.h"

#include <algorithm>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/node_writer.h"

namespace graphopt {
namespace {

using enum Convolution::Role;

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

// Gives the value that stands for the node, or a default id if the node can stay.
ValueId Legalize(Graph& graph, NodeId node, NodeWriter& add, Target& target, Fallbacks& fallbacks,
                 std::vector<std::string>& refused) {
  Convolution convolution = ConvolutionOf(graph, node);
  const DType dtype = convolution.dtype;
  if (std::ranges::any_of(convolution.shapes,
                          [](const Ints& shape) { return Product(shape) == 0; }))
    return add(Op::kFull, {convolution.shapes[convolution.result], 0, dtype});
  const Refusal refusal = target.Ask(convolution);
  if (refusal.empty()) return {};

  convolution.dtype = ComputeDType(dtype);
  const bool widened = convolution.dtype != dtype && target.Ask(convolution).empty();
  Args args = graph.args(node);
  for (int i = 0; convolution.dtype != dtype && i < 2; ++i)
    args[i] = add(Op::kCast, {args[i], convolution.dtype});
  ProductForm form(add, convolution);
  const ValueId result =
      widened ? add(OpOf(graph, node), args) : form.Write(args[0].value(), args[1].value());
  if (!add.status().ok()) return {};
  const std::string& note = fallbacks[graph.producer(widened ? result : form.product())] =
      Cat("a convolution of ", dtype, " is ",
          widened ? Cat("done in ", convolution.dtype) : "a product of its windows", ": ",
          refusal.reason);
  if (refusal.unforeseen) refused.push_back(note);
  return convolution.dtype == dtype ? result : add(Op::kCast, {result, dtype});
}

}  // namespace

bool IsConvolution(Op op) {
  return op == Op::kConv || op == Op::kConvInputGrad || op == Op::kConvWeightGrad;
}

Convolution ConvolutionOf(const Graph& graph, NodeId node) {
  const Op op = OpOf(graph, node);
  const Args args = graph.args(node);
  const Ints& first = graph.type(args[0].value()).shape;
  const Ints& second = graph.type(args[1].value()).shape;
  const auto& [dtype, result] = graph.type(graph.result(node));
  const size_t at = args.size() - 4;
  Convolution convolution{kOutput,
                          dtype,
                          {first, second, result},
                          args[at].ints(),
                          args[at + 1].ints(),
                          args[at + 2].ints(),
                          args[at + 3].integer()};
  if (op == Op::kConvInputGrad) {
    convolution.result = kInput;
    convolution.shapes = {result, second, first};
  } else if (op == Op::kConvWeightGrad) {
    convolution.result = kWeight;
    convolution.shapes = {second, result, first};
  }
  return convolution;
}

absl::Status LegalizeConvolutions(Graph& graph, Target& target, Fallbacks& fallbacks,
                                  std::vector<std::string>& refused) {
  for (const NodeId node : graph.nodes()) {
    if (!IsConvolution(OpOf(graph, node))) continue;
    NodeWriter add(graph, node);
    const ValueId replacement = Legalize(graph, node, add, target, fallbacks, refused);
    GO_RETURN_IF_ERROR(add.status());
    if (!replacement) continue;
    graph.ReplaceUses(graph.result(node), replacement);
    graph.Erase(node);
  }
  return absl::OkStatus();
}

}  // namespace graphopt
