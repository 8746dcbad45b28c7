// Asking Z3 whether conditions can hold together.
#pragma once

#include <optional>

#include "runtime/src/prove/solving/z3.h"
#include "runtime/src/prove/terms/term.h"

namespace graphopt::prove {

// In each, what is not spelled out is a variable, and equal arguments give equal results.
enum class Theory : uint8_t {
  kLinear,  // integers, without products and quotients
  kIntegers,
  kReals,    // integers count as reals
  kOrder,    // floats that are only compared and chosen, and bit vectors without products
  kMachine,  // floats and bit vectors
};

struct Solution {
  Answer::Kind kind = Answer::Kind::kUnknown;
  // Constants for the variables and the reads.
  TermMap values = {};

  bool is_none() const { return kind == Answer::Kind::kNone; }
};

// The terms in `hidden` are not spelled out.
Solution Solve(Z3& z3, Theory theory, const Terms& conditions, bool wants_values = false,
               const absl::flat_hash_set<Term>& hidden = {});

}  // namespace graphopt::prove
