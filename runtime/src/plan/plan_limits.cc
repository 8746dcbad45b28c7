#include "runtime/internal/plan_limits.h"

#include "ir/internal/core/limits.h"

namespace graphopt {

absl::Status CheckStoredBytes(int64_t bytes) {
  constexpr int64_t kMaxBytes = int64_t{1} << 40;
  if (bytes <= kMaxBytes) return absl::OkStatus();
  return AboveLimit(Cat("a tensor of ", bytes, " bytes"), kMaxBytes, "bytes (1 TiB)");
}

absl::Status CheckGraphBytes(const Graph& graph) {
  for (const Input& input : graph.inputs()) {
    if (!input.value) continue;
    GO_RETURN_IF_ERROR(
        At(CheckStoredBytes(graph.type(input.value).size_bytes()), "input '", input.name, "'"));
  }
  for (const Output& output : graph.outputs()) {
    if (!output.arg.is_value()) continue;
    GO_RETURN_IF_ERROR(At(CheckStoredBytes(graph.type(output.arg.value()).size_bytes()), "output"));
  }
  // A kernel may read an operand several times, or widen it.
  constexpr int64_t kMaxTraffic = int64_t{1} << 56;
  int64_t traffic = 0;
  const auto fits = [&](ValueId value) {
    traffic += graph.type(value).size_bytes();
    return traffic <= kMaxTraffic;
  };
  for (const NodeId node : graph.nodes()) {
    bool within = true;
    for (int i = 0; i < graph.num_operands(node); ++i)
      within = within && fits(graph.operand(node, i));
    for (int i = 0; i < graph.num_results(node); ++i)
      within = within && fits(graph.result(node, i));
    if (!within) return AboveLimit("what the nodes read and write", kMaxTraffic, "bytes (2^56)");
  }
  return absl::OkStatus();
}

}  // namespace graphopt
