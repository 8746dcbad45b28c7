#include "patterns/src/fp8/provenance.h"

#include <fnmatch.h>

#include <algorithm>
#include <ranges>

#include "ir/internal/formats/pt2_convention.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/sizes/size_expr.h"

namespace graphopt::fp8 {
namespace {

// A graph exported with its loss takes no tangent: its backward pass starts from a constant. There
// a gradient is what neither the loss, nor another plain result, nor any state is computed from.
absl::Status MarkBackwardPass(const Graph& graph, std::vector<Provenance>& values) {
  if (!graph.metadata().contains("training")) return absl::OkStatus();
  GO_ASSIGN_OR_RETURN(const Convention convention, ConventionOf(graph));
  std::vector<bool> forward(graph.value_id_limit());
  const std::vector<Output> outputs = graph.outputs();
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].arg.is_value() && !convention.outputs[i].kind.starts_with("gradient"))
      forward[outputs[i].arg.value().index] = true;
  }
  for (const WriteBack& write : graph.write_backs()) forward[write.value.index] = true;
  for (const std::vector<NodeId> nodes = graph.nodes();
       const NodeId node : std::views::reverse(nodes)) {
    const auto results = std::views::iota(0, graph.num_results(node));
    const bool needed =
        std::ranges::any_of(results, [&](int i) { return forward[graph.result(node, i).index]; });
    for (int i = 0; needed && i < graph.num_operands(node); ++i)
      forward[graph.operand(node, i).index] = true;
    // A view or a cast is what its operand is.
    if (needed || IsView(OpOf(graph, node)) || OpOf(graph, node) == Op::kCast) continue;
    for (const int i : results) values[graph.result(node, i).index].gradient = true;
  }
  return absl::OkStatus();
}

// Narrower integers may be a quantized weight, but these are positions and masks.
bool CanBeWeight(const TensorType& type) {
  return type.rank() >= 2 && type.dtype != DType::kI64 && type.dtype != DType::kBool;
}

absl::Status MarkGradientInputs(const Graph& graph, const std::string& glob,
                                std::vector<Provenance>& values) {
  bool found = false;
  std::vector<std::string_view> names;
  for (const Input& input : graph.inputs()) {
    if (!input.value) continue;
    if (input.kind == Input::Kind::kUser) names.push_back(input.name);
    if (MatchesName(glob, input.name) || MatchesName(glob, input.target))
      found = values[input.value.index].gradient = true;
  }
  if (found) return absl::OkStatus();
  return Invalid("no input matches '", glob, "'; the graph takes ",
                 names.empty() ? "none" : Join(names));
}

}  // namespace

bool MatchesName(const std::string& glob, const std::string& name) {
  return !name.empty() && (name == glob || fnmatch(glob.c_str(), name.c_str(), 0) == 0);
}

absl::StatusOr<std::vector<Provenance>> TraceProvenance(
    const Graph& graph, const std::vector<std::string>& gradient_inputs) {
  std::vector<Provenance> values(graph.value_id_limit());
  for (const Input& input : graph.inputs()) {
    if (!input.value) continue;
    const bool user = input.kind == Input::Kind::kUser;
    values[input.value.index] = {
        .weight = !user && CanBeWeight(graph.type(input.value)) ? input.value : ValueId{},
        .from_user = user,
        .varies = !input.data || graph.IsWritten(input.value),
        .gradient = user && input.name.starts_with("tangent")};
  }
  for (const std::string& glob : gradient_inputs)
    GO_RETURN_IF_ERROR(MarkGradientInputs(graph, glob, values));
  GO_RETURN_IF_ERROR(MarkBackwardPass(graph, values));

  const auto size_of = [&](ValueId weight) {
    return weight ? Evaluate(graph.type(weight).numel()) : -1;
  };
  for (const NodeId node : graph.nodes()) {
    if (graph.num_results(node) == 0) continue;
    Provenance all = values[graph.result(node).index];
    all.varies = !graph.op_def(node).pure;
    // An unknown op, such as an all-gather, makes a weight of weights.
    all.from_user =
        all.varies && (OpOf(graph, node) != Op::kOpaque || graph.num_operands(node) == 0);
    for (int i = 0; i < graph.num_operands(node); ++i) {
      const Provenance& operand = values[graph.operand(node, i).index];
      if (size_of(operand.weight) > size_of(all.weight)) all.weight = operand.weight;
      all.from_user |= operand.from_user;
      all.varies |= operand.varies;
      all.gradient |= operand.gradient;
    }
    for (int i = 0; i < graph.num_results(node); ++i) values[graph.result(node, i).index] = all;
  }
  return values;
}

}  // namespace graphopt::fp8
