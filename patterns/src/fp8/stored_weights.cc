// Folds the FP8 casts of fixed weights, which fold.constants leaves alone.
#include <algorithm>
#include <set>

#include "graphopt/patterns/fp8.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/support/status.h"
#include "patterns/internal/driver.h"
#include "patterns/src/engine/folder.h"

namespace graphopt {
namespace {

// Several times what the longest recipe takes from a weight to its data.
constexpr size_t kMaxCastNodes = 128;

// Whether the run itself reads this constant, directly or through views.
bool IsRead(const Graph& graph, const Folder& folder, ValueId constant) {
  for (std::vector pending = {constant}; !pending.empty();) {
    const ValueId value = pending.back();
    pending.pop_back();
    for (UseId use = graph.first_use(value); use; use = graph.next_use(use)) {
      const NodeId user = graph.user(use);
      if (!user || graph.num_results(user) == 0 || !folder.IsConstant(graph.result(user)))
        return true;
      for (int i = 0; IsView(OpOf(graph, user)) && i < graph.num_results(user); ++i)
        pending.push_back(graph.result(user, i));
    }
  }
  return false;
}

}  // namespace

absl::StatusOr<int64_t> StoreFp8Weights(Graph& graph, const ConstantEvaluator& evaluate) {
  Folder folder(graph, evaluate, true, kMaxCastNodes);
  std::vector<ValueId> constants;
  std::set<ValueId> quantized;
  for (const NodeId node : graph.nodes()) {
    if (IsView(OpOf(graph, node))) continue;
    for (int i = 0; i < graph.num_results(node); ++i) {
      const ValueId value = graph.result(node, i);
      if (!folder.IsConstant(value)) continue;
      if (IsRead(graph, folder, value)) constants.push_back(value);
      for (const ValueId weight : folder.WeightsOf(value)) {
        if (IsFp8(graph.type(value).dtype) && SizeBytes(graph.type(weight).dtype) > 1)
          quantized.insert(weight);
      }
    }
  }
  std::vector<std::pair<ValueId, ValueId>> replacements;
  for (const ValueId value : constants) {
    // The data and its scales. A dequantized copy would take as much room as the weight did.
    const TensorType& type = graph.type(value);
    const auto shrinks = [&](ValueId weight) {
      return quantized.contains(weight) &&
             (SizeBytes(type.dtype) == 1 || type.numel() < graph.type(weight).numel());
    };
    if (std::ranges::none_of(folder.WeightsOf(value), shrinks)) continue;
    GO_ASSIGN_OR_RETURN(const Arg results, folder.Fold(value));
    replacements.emplace_back(
        value, results.values()[value.index - graph.result(graph.producer(value)).index]);
  }
  for (const auto& [value, stored] : replacements) graph.ReplaceUses(value, stored);
  GO_RETURN_IF_ERROR(RunRules(graph, {}, {}).status());
  folder.RemoveOrphans();
  return std::ssize(quantized);
}

}  // namespace graphopt
