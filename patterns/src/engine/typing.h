// The type inference of an op that a rule file declares.
#pragma once

#include <vector>

#include "patterns/internal/rule.h"

namespace graphopt {

// The op's parameters are the first slots. It takes symbolic sizes as they are.
struct Typing {
  std::vector<Statement> checks;
  std::vector<Expr> parts;  // a dtype and a shape for each result
  size_t num_slots = 0;

  absl::StatusOr<ResultTypes> operator()(const Call& call) const;
};

}  // namespace graphopt
