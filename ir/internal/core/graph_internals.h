// What graphopt's own libraries may know of a Graph, and its users may not.
#pragma once

#include "graphopt/ir/graph.h"

namespace graphopt {

struct GraphInternals {
  // Each symbolic size that a type or an argument has had.
  static const std::vector<int64_t>& SymbolicSizes(const Graph& graph) {
    return graph.symbolic_sizes_;
  }
  static auto& LineageOf(Graph& graph) { return graph.lineage_; }
  static const auto& LineageOf(const Graph& graph) { return graph.lineage_; }
  static auto& OpsOf(Graph& graph) { return graph.ops_; }
  // Each distinct one, once.
  static auto& TypesOf(Graph& graph) { return graph.types_.items; }
  static auto& ConstantsOf(Graph& graph) { return graph.constants_.items; }
  static void RemoveWriteBack(Graph& graph, int input) {
    graph.UnlinkUse({graph.write_backs_.extract(input).mapped().index});
  }
  // The op with the id `first + i` becomes `ids[i]`.
  static void RenumberOps(Graph& graph, uint32_t first, const std::vector<OpId>& ids) {
    for (Graph::Node& node : graph.nodes_) {
      if (node.op.index >= first) node.op = ids[node.op.index - first];
    }
  }
  // Equal for constants that are the SameValue().
  static size_t Hash(const Arg& constant) { return Graph::ContentHash()(constant); }
};

// It stays true after the last such size has been rewritten away.
inline bool HasSymbolicSizes(const Graph& graph) {
  return !GraphInternals::SymbolicSizes(graph).empty();
}

}  // namespace graphopt
