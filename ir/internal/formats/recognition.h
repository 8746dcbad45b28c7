// Calls of declared ops in graphs that came from programs.
//
// Importing keeps each as an unknown op's, and this then gives it its pure form. So it makes no
// difference whether the op was declared before the program was read, or after the graph was
// stored.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "graphopt/ir/graph.h"

namespace graphopt {

struct Recognition {
  // What a graphopt.opaque node has turned out to be.
  struct Call {
    enum class Kind : uint8_t {
      kUnknown,
      kCopy,            // a write that only possible aliases had kept in place
      kDirect,          // of a declared op
      kFunctionalized,  // the same, by auto_functionalized or its second version
    };

    Kind kind = Kind::kUnknown;
    std::set<size_t> written = {};  // the operands that it may write
    bool writes_part = false;       // of a tensor, and leaves the rest
  };

  std::map<NodeId, Call> calls;  // by the node, which is gone
  // For each call of a declared op that stays an unknown one: the op, and why.
  std::vector<std::pair<std::string, std::string>> refusals;
};

// Refuses a call that contradicts the declaration. The graph then still computes the same.
absl::StatusOr<Recognition> RecognizeDeclaredCalls(Graph& graph);

// If `ops` has declared ops, AdoptOps() and then the above.
absl::Status UseDeclaredOps(Graph& graph, const std::shared_ptr<const OpTable>& ops);

}  // namespace graphopt
