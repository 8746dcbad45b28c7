// A rule's first check, where it can be asked before the rule is matched.
#pragma once

#include "graphopt/patterns/match.h"
#include "patterns/internal/rule.h"

namespace graphopt {

// Some rules are candidates at very many nodes, and their first check costs a fraction of a match.
// That is `f(r)` of the root's result, or `f(x) != None` of its first operand. A user's rule has no
// gate, since its function may need the match.
class Gate {
 public:
  Gate(const OpTable& ops, const Rule& rule);

  // Whether the rule cannot fire at the node.
  bool IsShut(Match& match, NodeId node) const {
    return function_ != nullptr && Refuses(match, node);
  }

 private:
  bool Refuses(Match& match, NodeId node) const;

  const FunctionDef* function_ = nullptr;
  bool asks_of_operand_ = false;
};

}  // namespace graphopt
