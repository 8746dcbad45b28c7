// Evaluates the expressions of checks and replacements.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/internal/support/status.h"
#include "patterns/internal/rule.h"

namespace graphopt {

class Evaluator {
 public:
  explicit Evaluator(Match& match) : match_(match) {}

  // `frame` holds the value of each slot.
  absl::StatusOr<Arg> Evaluate(const Expr& expr, std::span<Arg> frame);
  absl::StatusOr<bool> Test(const Expr& expr, std::span<Arg> frame);
  absl::Status Let(const Statement& statement, std::span<Arg> frame);

  // Says which part of a false check is false, with the values that it compared.
  std::string WhyFalse(const Expr& expr, std::span<Arg> frame);

  // Whether a function whose answer is not local was called since this was last cleared.
  bool asked_far = false;
  // Whether operators may add nodes.
  bool building = false;
  // Whether the graph has symbolic sizes.
  bool symbolic = false;
  // Since this was last cleared. Beyond kMaxRuleSteps, evaluations fail.
  int64_t steps = 0;

 private:
  absl::StatusOr<Arg> Compute(const Expr& expr, std::span<Arg> frame);
  absl::StatusOr<Arg> ComputeItems(const Expr& loop, std::span<Arg> frame);
  absl::StatusOr<Arg> ComputeFromChildren(const Expr& expr, std::span<Arg> frame);
  // Gives `test` the value of `expr`.
  template <typename F>
  absl::StatusOr<bool> With(const Expr& expr, std::span<Arg> frame, const F& test);
  absl::StatusOr<Arg> CallFunction(const Expr& call, std::span<const Arg> operands);
  // These use up their operands. Those of a definition are the start of its frame.
  absl::StatusOr<Arg> Apply(const Expr& expr, std::span<Arg> operands);
  absl::StatusOr<Arg> TensorArithmetic(Expr::Kind kind, std::span<Arg> operands);
  absl::StatusOr<Arg> AddNode(OpId op, std::span<Arg> operands);

  Match& match_;
  // The operands of the expressions in hand, by depth. They are kept, so that few are allocated.
  std::vector<std::vector<Arg>> operands_;
  size_t depth_ = 0;
};

}  // namespace graphopt
