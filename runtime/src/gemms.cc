#include "runtime/src/gemms.h"

#include <ranges>
#include <utility>
#include <vector>

#include "ir/src/dtypes.h"

namespace graphopt {
namespace {

class Legalizer {
 public:
  Legalizer(Graph& graph, Target& target, Fallbacks& fallbacks)
      : graph_(graph), target_(target), fallbacks_(fallbacks) {}

  absl::Status Run() {
    for (const NodeId node : graph_.nodes()) {
      if (OpOf(graph_, node) != Op::kGemm) continue;
      const Gemm gemm = PreferredGemm(graph_, node);
      const bool empty = gemm.batch * gemm.m * gemm.n == 0 || gemm.k == 0;
      const std::string refusal = empty ? "it is empty" : target_.Refusal(gemm);
      if (!refusal.empty()) GO_RETURN_IF_ERROR(Replace(node, gemm, refusal, empty));
    }
    // The views that were taken again, over wider operands.
    for (const std::vector<NodeId> nodes = graph_.nodes();
         const NodeId node : std::views::reverse(nodes)) {
      if (graph_.num_results(node) == 1 && graph_.num_uses(graph_.result(node)) == 0)
        graph_.Erase(node);
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<ValueId> Add(Op op, Args args) {
    GO_ASSIGN_OR_RETURN(const NodeId node, graph_.AddNode(IdOf(op), std::move(args), before_));
    return graph_.result(node);
  }

  // Casts beneath any permutes and reshapes, so that every product of a tensor shares one copy.
  absl::StatusOr<ValueId> Widen(ValueId value, DType dtype) {
    if (graph_.type(value).dtype == dtype) return value;
    std::vector<NodeId> views;
    for (; graph_.producer(value); value = graph_.operand(views.back(), 0)) {
      const NodeId node = graph_.producer(value);
      if (!IsView(OpOf(graph_, node)) || graph_.num_results(node) != 1 ||
          graph_.type(graph_.operand(node, 0)).numel() > graph_.type(value).numel()) {
        break;
      }
      views.push_back(node);
    }
    ValueId& cast = widened_[{value, dtype}];
    if (!cast) {
      GO_ASSIGN_OR_RETURN(cast, Add(Op::kCast, {value, dtype}));
    }
    value = cast;
    for (const NodeId view : std::views::reverse(views)) {
      Args args = graph_.args(view);
      args[0] = value;
      GO_ASSIGN_OR_RETURN(value, Add(OpOf(graph_, view), std::move(args)));
    }
    return value;
  }

  absl::StatusOr<ValueId> SumOfProducts(ValueId a, ValueId b) {
    GO_ASSIGN_OR_RETURN(a, Add(Op::kUnsqueeze, {a, -1}));
    GO_ASSIGN_OR_RETURN(b, Add(Op::kUnsqueeze, {b, -3}));
    GO_ASSIGN_OR_RETURN(const ValueId terms, Add(Op::kMul, {a, b}));
    return Add(Op::kSum, {terms, Ints{-2}});
  }

  // The narrowest type that holds the operands and that the library multiplies into f32.
  std::optional<DType> WiderOperands(Gemm gemm) {
    const DType a = gemm.a.dtype;
    const DType b = gemm.b.dtype;
    gemm.scaled = gemm.fast_accum = false;
    gemm.result = DType::kF32;
    for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
      gemm.a.dtype = gemm.b.dtype = dtype;
      if (IsFloat(a) && HoldsEveryValue(dtype, a) && HoldsEveryValue(dtype, b) &&
          target_.Refusal(gemm).empty())
        return dtype;
    }
    return std::nullopt;
  }

  absl::Status Replace(NodeId node, const Gemm& gemm, const std::string& refusal, bool empty) {
    before_ = node;
    const std::optional<DType> wider = empty ? std::nullopt : WiderOperands(gemm);
    const DType dtype = wider.value_or(ComputeDType(gemm.a.dtype));
    GO_ASSIGN_OR_RETURN(const ValueId a, Widen(graph_.operand(node, 0), dtype));
    GO_ASSIGN_OR_RETURN(const ValueId b, Widen(graph_.operand(node, 1), dtype));
    GO_ASSIGN_OR_RETURN(ValueId product,
                        wider ? Add(Op::kGemm, {a, b, DType::kF32}) : SumOfProducts(a, b));
    if (!empty) {
      const std::string how =
          !wider ? "summed in a kernel"
                 : Cat(IsFp8(gemm.a.dtype) ? "dequantized to " : "multiplied in ", dtype);
      const std::string earlier = fallbacks_.contains(node) ? fallbacks_[node] + "; " : "";
      fallbacks_[graph_.producer(product)] =
          Cat(earlier, gemm.a.dtype, " x ", gemm.b.dtype, " is ", how, ": ", refusal);
    }
    for (int scale = 2; scale < graph_.num_operands(node); ++scale) {
      GO_ASSIGN_OR_RETURN(product, Add(Op::kMul, {product, graph_.operand(node, scale)}));
    }
    GO_ASSIGN_OR_RETURN(product, Add(Op::kCast, {product, gemm.result}));
    graph_.ReplaceUses(graph_.result(node), product);
    graph_.Erase(node);
    return absl::OkStatus();
  }

  Graph& graph_;
  Target& target_;
  Fallbacks& fallbacks_;
  NodeId before_;
  std::map<std::pair<ValueId, DType>, ValueId> widened_;
};

}  // namespace

StridedView PreferredLayout(const Ints& shape, int operand) {
  if (operand == 0) return StridedView::Dense(shape);
  const Ints swap = shape.size() == 2 ? Ints{1, 0} : Ints{0, 2, 1};
  return StridedView::Dense(StridedView::Dense(shape).Permuted(swap).shape).Permuted(swap);
}

Gemm PreferredGemm(const Graph& graph, NodeId node) {
  const TensorType& a = graph.type(graph.operand(node, 0));
  const TensorType& b = graph.type(graph.operand(node, 1));
  Gemm gemm;
  gemm.batch = a.rank() == 3 ? a.shape[0] : 1;
  gemm.m = a.shape[a.rank() - 2];
  gemm.k = a.shape.back();
  gemm.n = b.shape.back();
  gemm.a = {a.dtype, false, gemm.k, gemm.m * gemm.k};
  gemm.b = {b.dtype, true, gemm.k, gemm.n * gemm.k};
  gemm.result = graph.type(graph.result(node)).dtype;
  gemm.scaled = graph.num_operands(node) > 2;
  gemm.fast_accum = graph.arg(node, 5).flag() && IsFp8(a.dtype);
  return gemm;
}

std::optional<Gemm::Operand> AsOperand(DType dtype, const StridedView& layout) {
  const int rank = layout.rank();
  for (const bool column_major : {false, true}) {
    const int fast = column_major ? rank - 2 : rank - 1;
    const int slow = column_major ? rank - 1 : rank - 2;
    // The stride of a dim of size 1 means nothing.
    const int64_t leading = layout.shape[slow] == 1 ? layout.shape[fast] : layout.strides[slow];
    if ((layout.shape[fast] == 1 || layout.strides[fast] == 1) && leading >= layout.shape[fast]) {
      return Gemm::Operand{dtype, column_major, leading, rank == 3 ? layout.strides[0] : 0,
                           layout.offset};
    }
  }
  return std::nullopt;
}

absl::Status LegalizeGemms(Graph& graph, Target& target, Fallbacks& fallbacks) {
  return Legalizer(graph, target, fallbacks).Run();
}

}  // namespace graphopt
