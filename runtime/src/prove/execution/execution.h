// Runs a rule on unknowns: its pattern makes the most general graph that matches, its checks become
// facts, and its replacement is built as the engine would build it.
//
// Wherever this cannot follow the engine, it takes in more graphs than the rule fires on, or throws
// OutOfReach. It never leaves one out.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "patterns/internal/rule.h"
#include "runtime/src/prove/meanings/meanings.h"

namespace graphopt::prove {

class Execution {
 public:
  // `place` tells the unknowns of one execution from those of another in the same case.
  Execution(const Registry& registry, const Rule& rule, int place = 0)
      : registry_(registry), rule_(rule), place_(place), frame_(rule.names.size()) {}

  // pattern.cc
  // The results of the roots, in the order in which the replacement gives them.
  Arrays MakeRoots();
  // interpreter.cc
  // Goes on only where the rule fires. A null result is one that the rule keeps.
  Arrays Replace(const Arrays& roots);
  Arrays Call(OpId op, Objects args, int place);

 private:
  using Frame = std::vector<std::optional<Object>>;

  // pattern.cc
  Object Make(const Pattern& pattern, const Param& param, int place);
  Object MakeList(const Pattern& list, const Param& param, int place);
  Object MakeEach(const Pattern& each, int place);
  Arrays MakeCall(const Pattern& call, int place);
  Arrays MakeRoot(const Pattern& pattern, int result, int place);
  // With `assuming`, it goes on only where the object fits, and else splits the case on that.
  bool Fits(const Pattern& pattern, const Object& object, bool assuming, int place);
  bool FitsList(const Pattern& list, const Object& object, bool assuming, int place);

  // interpreter.cc
  Object Evaluate(const Expr& expr, Frame& frame, int place);
  Term Test(const Expr& expr, Frame& frame, int place);
  void Demand(const Expr& expr, Frame& frame, int place);
  void Let(const Statement& let, Frame& frame, int place);
  Frame Enter(const Expr& call, Frame& frame, int place);
  Object Arithmetic(Expr::Kind kind, Objects operands, int place);
  Objects Replacements();
  // What this lowering rule makes of the call, if it takes it.
  std::optional<Arrays> Lower(const std::shared_ptr<const Application>& call);

  // functions.cc
  Object CallFunction(const Expr& call, const Objects& args, int place);
  std::optional<Object> AskProducer(std::string_view name, const Objects& args);

  const Registry& registry_;
  const Rule& rule_;
  const int place_;
  Frame frame_;
};

// unknowns.cc

// Any argument that the parameter takes. Nobody can see how an anonymous one is spelled.
Object Unknown(const Param& param, int place, const std::string& name);
Array UnknownArray(int place, const std::string& name);
// The same number as a bool, an integer or a float, as far as it can be one.
Object OfAnyKind(const Object& number, int place);
// The variable that says whether an unknown tensor is one number throughout, and that number.
Term IsFill(const Array& unknown);
Term FillOf(const Array& unknown);
// The operands of a call of any pointwise op, and the variables that say which are permutes.
Objects UnknownOperands(int place);
Term IsPermuted(int place, size_t operand);

// interpreter.cc

// The condition that the rule language's == gives.
Term Equals(const Object& a, const Object& b, int place);
// Gives each result its call.
Arrays ResultsOf(Arrays results, const std::shared_ptr<const Application>& call);

}  // namespace graphopt::prove
