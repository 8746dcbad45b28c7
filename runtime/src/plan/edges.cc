#include "runtime/src/plan/edges.h"

#include <algorithm>
#include <utility>

#include "ir/internal/core/node_writer.h"
#include "ir/internal/core/views.h"
#include "ir/internal/ops/opaque.h"
#include "ir/internal/ops/signature.h"

namespace graphopt {
namespace {

Layout DenseLayout(const TensorType& type, const Ints& strides) {
  Layout layout{type, strides};
  if (strides.size() != type.shape.size() || !layout.IsDense())
    layout.strides = StridedView::Dense(type.shape).strides;
  return layout;
}

bool IsRowMajor(const Layout& layout) {
  return layout.type.numel() == 0 || StridedView{layout.type.shape, layout.strides}.IsDense();
}

// The dims of a dense layout, from the outermost in memory. Empty if it is row-major.
Ints OrderOf(const Layout& layout) {
  return IsRowMajor(layout) ? Ints{} : StorageOrder(layout.strides);
}

TensorType StoredType(const Layout& layout) {
  if (!layout.IsDense()) return {layout.type.dtype, {layout.span()}};
  const Ints order = OrderOf(layout);
  if (order.empty()) return layout.type;
  return {layout.type.dtype, StridedView::Dense(layout.type.shape).Permuted(order).shape};
}

class EdgeWriter {
 public:
  EdgeWriter(const Graph& graph, const std::map<int, Ints>& strides, const Edges& layouts)
      : graph_(graph),
        strides_(strides),
        layouts_(layouts),
        copy_(graph.shared_ops()),
        moved_(graph.value_id_limit()) {}

  absl::StatusOr<Graph> Run() {
    copy_.metadata() = graph_.metadata();
    for (int i = 0; i < std::ssize(graph_.inputs()); ++i) GO_RETURN_IF_ERROR(CopyInput(i));
    for (const NodeId node : graph_.nodes())
      GO_RETURN_IF_ERROR(OpOf(graph_, node) == Op::kOpaque ? CopyCall(node) : CopyNode(node));
    auto layout = layouts_.outputs.begin();
    for (const Output& output : graph_.outputs())
      copy_.AddOutput({output.arg.is_value() ? Stored(output.arg.value(), *layout++) : output.arg});
    for (const auto& [input, value] : graph_.write_backs()) {
      const ValueId stored = Stored(value, InputLayout(input));
      GO_RETURN_IF_ERROR(add_.status());
      GO_RETURN_IF_ERROR(copy_.AddWriteBack({input, stored}));
    }
    GO_RETURN_IF_ERROR(add_.status());
    return std::move(copy_);
  }

 private:
  Layout InputLayout(int position) const {
    const TensorType& type = graph_.type(graph_.inputs()[position].value);
    const auto given = strides_.find(position);
    return given == strides_.end() ? DenseLayout(type, {}) : Layout{type, given->second};
  }

  ValueId Stored(ValueId value, const Layout& layout) {
    const Ints order = OrderOf(layout);
    return order.empty() ? moved_[value.index] : add_(Op::kPermute, {moved_[value.index], order});
  }

  ValueId Seen(ValueId stored, const Layout& layout) {
    if (!layout.IsDense())
      return add_(Op::kAsStrided, {stored, layout.type.shape, layout.strides, 0});
    const Ints order = OrderOf(layout);
    return order.empty() ? stored : add_(Op::kPermute, {stored, InversePermutation(order)});
  }

  absl::Status CopyInput(int position) {
    Input input = graph_.inputs()[position];
    const ValueId value = input.value;
    if (!value) return copy_.AddInput(std::move(input), {}).status();
    input.strides.clear();
    const Layout layout = InputLayout(position);
    GO_ASSIGN_OR_RETURN(const ValueId added, copy_.AddInput(std::move(input), StoredType(layout)));
    moved_[value.index] = Seen(added, layout);
    return add_.status();
  }

  absl::Status CopyNode(NodeId node) {
    Args args = graph_.args(node);
    for (Arg& arg : args) {
      arg = *MapValues(
          arg, [&](ValueId value) -> absl::StatusOr<ValueId> { return moved_[value.index]; });
    }
    ResultTypes types;
    for (int i = 0; i < graph_.num_results(node); ++i)
      types.push_back(graph_.type(graph_.result(node, i)));
    GO_ASSIGN_OR_RETURN(const NodeId added, copy_.AddNodeAs(graph_.op(node), args, types));
    copy_.SetOrigin(added, graph_.origin(node));
    for (int i = 0; i < graph_.num_results(node); ++i) {
      moved_[graph_.result(node, i).index] = copy_.result(added, i);
      copy_.SetName(copy_.result(added, i), graph_.name(graph_.result(node, i)));
    }
    return absl::OkStatus();
  }

  // A host step writes no operand that the plan reads again.
  absl::Status CopyCall(NodeId node) {
    const std::vector<Layout>& layouts = layouts_.calls[num_calls_++];
    const int num_operands = graph_.num_operands(node);
    const int num_results = graph_.num_results(node) - num_operands;
    OpaqueCall call{TargetOf(graph_, node), {}};
    for (int i = 0; i < num_operands; ++i) {
      const ValueId operand = graph_.operand(node, i);
      call.operands.push_back(Stored(operand, layouts[i]));
      moved_[graph_.result(node, num_results + i).index] = moved_[operand.index];
    }
    for (int i = 0; i < num_results; ++i)
      call.results.push_back(StoredType(layouts[num_operands + i]));
    GO_RETURN_IF_ERROR(add_.status());
    GO_ASSIGN_OR_RETURN(const NodeId added, AddOpaque(copy_, call));
    for (int i = 0; i < num_results; ++i) {
      const ValueId result = graph_.result(node, i);
      copy_.SetName(copy_.result(added, i), graph_.name(result));
      moved_[result.index] = Seen(copy_.result(added, i), layouts[num_operands + i]);
    }
    return add_.status();
  }

  const Graph& graph_;
  const std::map<int, Ints>& strides_;
  const Edges& layouts_;
  Graph copy_;
  NodeWriter add_{copy_, {}};
  std::vector<ValueId> moved_;
  size_t num_calls_ = 0;
};

}  // namespace

int64_t Layout::span() const {
  int64_t last = 0;
  for (size_t dim = 0; dim < strides.size(); ++dim) last += (type.shape[dim] - 1) * strides[dim];
  return type.numel() == 0 ? 0 : last + 1;
}

bool Layout::IsDense() const {
  return type.numel() == 0 ||
         StridedView{type.shape, strides}.Permuted(StorageOrder(strides)).IsDense();
}

absl::StatusOr<Edges> LayOutEdges(Graph graph, const std::map<int, Ints>& strides) {
  Edges edges;
  for (const Output& output : graph.outputs()) {
    if (output.arg.is_value())
      edges.outputs.push_back(DenseLayout(graph.type(output.arg.value()), output.strides));
  }
  for (NodeId node = graph.first(); node; node = graph.next(node)) {
    if (OpOf(graph, node) != Op::kOpaque) continue;
    const OpaqueCall call = ReadOpaque(graph, node);
    std::vector<Layout>& layouts = edges.calls.emplace_back();
    for (const ValueId operand : call.operands)
      layouts.push_back(DenseLayout(graph.type(operand), call.strides[layouts.size()]));
    for (const TensorType& type : call.results)
      layouts.push_back(DenseLayout(type, call.strides[layouts.size()]));
  }
  if (strides.empty() && edges.calls.empty() && std::ranges::all_of(edges.outputs, IsRowMajor)) {
    edges.graph = std::move(graph);
  } else {
    GO_ASSIGN_OR_RETURN(edges.graph, EdgeWriter(graph, strides, edges).Run());
  }
  return edges;
}

}  // namespace graphopt
