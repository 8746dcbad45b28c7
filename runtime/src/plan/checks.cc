#include "runtime/src/plan/checks.h"

#include <utility>

#include "ir/internal/core/node_writer.h"

namespace graphopt {
namespace {

// A type of the same size that `where` takes, which it does not for every dtype.
DType ChoosableAs(DType dtype) {
  switch (SizeBytes(dtype)) {
    case 1: return dtype == DType::kBool ? dtype : DType::kI8;
    case 2: return DType::kI16;
    case 4: return DType::kI32;
    default: return DType::kI64;
  }
}

}  // namespace

absl::StatusOr<CheckedInterface> GatherChecks(Graph& graph) {
  std::vector<std::string> messages;
  std::vector<ValueId> conditions;
  for (const NodeId node : graph.nodes()) {
    if (OpOf(graph, node) != Op::kCheck) continue;
    if (const ValueId ok = graph.operand(node, 1); graph.type(ok).numel() > 0) {
      messages.push_back(graph.arg(node, 2).text());
      conditions.push_back(ok);
    }
    graph.ReplaceUses(graph.result(node), graph.operand(node, 0));
    graph.Erase(node);
  }
  CheckedInterface checked{Interface(graph), std::move(messages)};
  if (conditions.empty()) return checked;

  NodeWriter add(graph, {});
  const int64_t count = std::ssize(conditions);
  ValueId first_failed;
  for (int64_t i = 0; i < count; ++i) {
    const ValueId own = add(Op::kWhere, {add(Op::kAmin, {conditions[i]}), count, i});
    first_failed = i == 0 ? own : add(Op::kMinimum, {first_failed, own});
  }
  const ValueId passed = add(Op::kEq, {first_failed, count});
  for (Interface::Result& result : checked.interface.results) {
    if (result.carried_to < 0) continue;
    const ValueId old = graph.inputs()[result.carried_to].value;
    const DType dtype = graph.type(old).dtype;
    const DType bits = ChoosableAs(dtype);
    const ValueId chosen = add(Op::kWhere, {passed, add(Op::kBitcast, {result.value, bits}),
                                            add(Op::kBitcast, {old, bits})});
    result.value = add(Op::kBitcast, {chosen, dtype});
  }
  checked.interface.results.push_back({"", first_failed});
  GO_RETURN_IF_ERROR(add.status());
  return checked;
}

}  // namespace graphopt
