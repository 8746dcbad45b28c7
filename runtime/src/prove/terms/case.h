// One case of a proof: the facts under which a rule is being executed.
//
// Execution never forks. Where it needs an answer that the facts leave open, it throws Split, and
// starts again from the beginning for each answer. So every term is made with all of its case
// known.
#pragma once

#include "runtime/src/prove/terms/term.h"

namespace graphopt::prove {

class Case {
 public:
  // Makes a case the current one of its thread.
  class Entered {
   public:
    explicit Entered(Case& entered);

   private:
    Scoped<Case*> case_;
    Scoped<const TermMap*> known_;
  };

  // A case that knows one thing more, once it has been entered and normalized.
  Case With(Term fact) const;
  // Simplifies each fact by all the others. Throws Impossible if they contradict each other.
  void Normalize();

  // All but those that gave a variable its value.
  const Terms& facts() const { return facts_; }
  // Whether it has learned something since it was normalized.
  bool has_grown() const { return has_grown_; }
  int depth() const { return depth_; }

  // While this is set, Require() splits the case, and so adds nothing to it.
  bool only_asking = false;

 private:
  friend void Require(Term condition);
  friend bool Decide(Term condition);
  friend DType Settled(Term dtype);

  void Add(Term fact);
  bool Solve(Term fact);
  bool Allows(Term condition) const;

  Terms facts_;
  TermMap known_;
  Terms solved_;  // the variables in `known_`
  Term pending_;
  Terms decided_;  // as they were asked, which simplifying may no longer recognize
  int depth_ = 0;
  bool has_grown_ = false;
  bool has_new_values_ = false;
};

Case& CurrentCase();

// Goes on only where the condition holds.
void Require(Term condition);
// These split the case until the term has one value.
bool Decide(Term condition);
int Settled(Term integer, int least, int most);
DType Settled(Term dtype);
// One of `count` alternatives.
int Choose(int place, int count);

}  // namespace graphopt::prove
