// Calls of ops that graphopt does not know, as graphopt.opaque nodes.
//
// Such an op may write its operands, so the node's results are the op's own, and then a new version
// of each operand. The node is not pure, which keeps it and its place among its kind.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graphopt/ir/graph.h"

namespace graphopt {

struct OpaqueCall {
  std::string target;  // "acme.mix.default", "higher_order.while_loop"
  std::vector<ValueId> operands;
  // The node as a .pt2 holds it, {"inputs": [...], "outputs": [...]}, or empty if it came from
  // elsewhere. Outside subgraphs, a tensor is named "%N" for operand N or "=N" for result N, and a
  // symbolic integer or bool "#N" for item N of `sizes`.
  //
  // Values have no memory, so a call from a program comes with what shared memory there, as
  // {"node": {...}, "same": [...], "views": "..."}. Each operand is then a whole storage. Those
  // that the node does not reach come last, and are there because they may be aliases of the
  // others.
  // - "same" lists the operands that are the very tensors which earlier unknown ops left. Any other
  //   has memory of its own, even if it is the same value.
  // - "views", if present, is the text of a graph of views over the first operands, and "%N" is its
  //   output N. `sizes` ends with its symbols, so that it can be specialized with the node.
  // - "empty" lists the operands that are as torch.empty left them. Release 0.1.0 does not write
  // it,
  //   nor the strides of the views' outputs, nor "offset".
  // - "offset", if present, lists each N whose tensor does not begin its storage.
  std::string call = {};
  Ints sizes = {};
  // As recorded: those of each operand, then of each of the op's own results.
  std::vector<Ints> strides = {};
  ResultTypes results = {};  // the op's own
};

// Missing strides are row-major.
absl::StatusOr<NodeId> AddOpaque(Graph& graph, const OpaqueCall& call);
OpaqueCall ReadOpaque(const Graph& graph, NodeId node);

// The call by which the importer keeps a write in place: it copies "%1" into "%0".
inline constexpr std::string_view kCopyInPlace =
    R"({"inputs":[{"name":"self","arg":{"as_tensor":{"name":"%0"}},"kind":1},)"
    R"({"name":"src","arg":{"as_tensor":{"name":"%1"}},"kind":1}],)"
    R"("outputs":[{"as_tensor":{"name":"=0"}}]})";
inline bool IsCopyInPlace(const OpaqueCall& call) {
  return call.target == "aten.copy_.default" && call.call.find(kCopyInPlace) != std::string::npos;
}

// The result types of a graphopt.opaque node: `declared`, if that fits the call.
absl::StatusOr<ResultTypes> CheckOpaque(const Call& call, const ResultTypes* declared);

// The key in a graph's metadata for why a call of a known op was kept as an unknown one.
inline std::string ReasonKey(const std::string& target) { return "unsupported." + target; }

// The name of a node's op, or of the unknown op that it calls.
const std::string& TargetOf(const Graph& graph, NodeId node);

}  // namespace graphopt
