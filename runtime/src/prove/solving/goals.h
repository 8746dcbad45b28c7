// Proving, in the current case, that a result and its replacement have the same element.
#pragma once

#include "runtime/src/prove/solving/bits.h"

namespace graphopt::prove {

class GoalProver {
 public:
  explicit GoalProver(Z3& z3) : z3_(z3) {}

  // Over the reals, `b` must also be defined, which is `needed`, wherever `given` holds. This
  // splits the case where that may help.
  std::optional<Doubt> Prove(Term a, Term b, const Terms& given, const Terms& needed);
  // False only if no graph is in the current case.
  bool IsPossible();

  // What the proofs so far have needed, beyond normal forms.
  const std::set<std::string>& methods() const { return methods_; }

 private:
  Solution SolveSizes(const Terms& conditions);
  // False only if no sizes are in the current case.
  bool HasSizes();
  bool SameInteger(Term a, Term b);
  void MergeCoordinates(Term& a, Term& b);
  std::optional<Doubt> ProveBits(Term a, Term b);
  std::optional<Doubt> ProveReal(Term claim, const Terms& given, std::string_view failure);

  Z3& z3_;
  std::set<std::string> methods_;
  BitProver bits_{z3_, methods_};
  // For the current goal: that coordinates which could not be merged differ.
  Terms unmerged_;
  bool gave_up_ = false;
};

// The current case's facts that depend on one of `any`, and on none of `none`.
Terms FactsOn(uint8_t any, uint8_t none);

}  // namespace graphopt::prove
