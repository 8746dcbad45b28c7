// Proving that two elements have the same bits, for all dtypes and all values.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <tuple>

#include "runtime/src/prove/solving/script.h"

namespace graphopt::prove {

// Where a goal could not be proved.
struct Doubt {
  std::string reason;
  // The dtypes, and the conditions on sizes, that were tried then.
  Terms choices = {};
  // Elements and numbers that may be a counterexample.
  TermMap values = {};
};

// Conditions on sizes are taken as free. It remembers what it has proved, so the many cases of a
// rule that differ only in their shapes cost one proof.
class BitProver {
 public:
  BitProver(Z3& z3, std::set<std::string>& methods) : z3_(z3), methods_(methods) {}

  // `facts` are those on dtypes and values. Unless `thorough`, it tries only what is quick.
  std::optional<Doubt> ProveSame(const Terms& facts, Term a, Term b, bool thorough);
  bool Contradict(const Terms& facts);

 private:
  std::optional<Doubt> ForAllDTypes(Terms facts, Term a, Term b);
  std::optional<Doubt> ForEach(Term unsettled, const Terms& facts, Term a, Term b);
  // These take no open dtype.
  std::optional<Doubt> ForAllValues(const Terms& facts, Term a, Term b, bool thorough);
  Solution Difference(Terms facts, Term a, Term b, bool thorough);

  Z3& z3_;
  std::set<std::string>& methods_;
  absl::flat_hash_set<std::tuple<Term, Term, Term>> proved_;
  absl::flat_hash_map<Term, Solution> enumerated_;
  int long_enumerations_ = 0;
  bool in_a_hurry_ = false;
};

}  // namespace graphopt::prove
