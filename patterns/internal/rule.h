// Rules as the parser leaves them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "graphopt/patterns/registry.h"

namespace graphopt {

// Describes one argument: a tensor value, a list or a constant.
struct Pattern {
  enum class Kind : uint8_t {
    kAny,
    kName,  // binds `slot`, or must equal what is bound there
    kLiteral,
    kCall,    // one child for each parameter of `op`; with no op, any pointwise op
    kAll,     // every child matches
    kEither,  // the children are tried in order
    kDType,   // the child matches the tensor's dtype
    kShape,   // the child matches the tensor's shape
    kList,    // one child for each item, of which one may be kRest
    kRest,    // the child matches a run of a list's items
    kViews,   // the child matches behind any number of view ops
    // The first child matches each item of a list of tensors, or at a root each sibling. Pairs
    // follow: a name that is new for each item, and a pattern for the list of all that it binds.
    kEach,
  };
  // Whether a call's node may have users outside the match.
  enum class Sharing : uint8_t { kAsTheRuleSays, kShared, kSingle };

  Kind kind = Kind::kAny;
  std::vector<Pattern> children = {};
  int slot = -1;
  Arg literal = {};
  OpId op = {};
  bool any_op = false;  // with no op: any pure op, not only a pointwise one
  int result = -1;      // which result of the call; -1 for the first, or at a root for all of them
  Sharing sharing = Sharing::kAsTheRuleSays;
  int line = 0;
  int column = 0;
};

struct FunctionDef {
  int arity = 0;
  bool builds = false;
  // Whether the answer can change only when a node of the match, or one just before it, does.
  bool local = false;
  Registry::Builder call;
  // Whether it is right for symbolic sizes in its arguments. If not, they stop the rule.
  bool takes_symbols = false;
};

struct Definition;

struct Expr {
  enum class Kind : uint8_t {
    kLiteral,
    kName,
    kList,
    kFor,  // list, item: a list of `item` with `slot` bound to each of the list's own
    kOp,
    kFunction,
    kDefinition,
    kIndex,
    kSlice,  // list, start, end
    kIf,     // condition, then, else
    kNot,
    kNegate,
    kAnd,
    kOr,
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,
    kFloorDivide,
    kEqual,
    kNotEqual,
    kLess,
    kLessEqual,
    kGreater,
    kGreaterEqual,
  };

  Kind kind = Kind::kLiteral;
  std::vector<Expr> children = {};
  int slot = -1;
  Arg literal = {};
  OpId op = {};
  std::shared_ptr<const FunctionDef> function = {};
  std::shared_ptr<const Definition> definition = {};
  std::string text = {};  // of a call or a comparison, for messages
};

// `let slots = expr`, or with no slots, `where expr`.
struct Statement {
  std::vector<int> slots;
  Expr expr;
  std::string text;
  std::string reason = {};  // of a check: its author's words for why it is false
};

// A function written in the rule language. Its parameters are its first slots.
struct Definition {
  int arity = 0;
  int num_slots = 0;
  int size = 0;  // in parsed nodes, with those of the definitions that it calls
  bool builds = false;
  std::vector<Statement> lets;
  Expr result;
};

// A named sub-pattern. Its parameters are its first names.
struct NamedPattern {
  int arity = 0;
  std::vector<std::string> names;
  Pattern pattern;
};

struct Root {
  Pattern pattern;
  int result = -1;
  // The slots that every match of the pattern binds to an argument, from which it can be found.
  std::vector<int> links;
};

// A graph for the rule checker, and where it starts in the rule's file.
struct Example {
  std::string text;
  int line;
  int column;
};

struct Rule {
  RuleInfo info;
  std::string file_name;
  std::vector<std::string> names;  // by slot
  std::vector<Root> roots;
  std::vector<Statement> checks;  // all that comes before the first statement that adds a node
  ExtraCheck extra_check;
  std::vector<Statement> lets;
  std::vector<Expr> replacements;
  std::vector<Example> examples;

  bool built_in = false;
  bool traced = false;  // see traced_rule.h

  bool InPhase(Phase phase) const { return std::ranges::count(info.phases, phase) > 0; }
};

struct RegistryContents {
  static const RegistryContents& Of(const Registry& registry) { return *registry.contents_; }
  static RegistryContents& Of(Registry& registry) { return *registry.contents_; }

  template <typename T>
  using Table = std::map<std::string, std::shared_ptr<const T>, std::less<>>;

  std::shared_ptr<const OpTable> ops;
  bool loading_built_ins = false;
  Table<FunctionDef> functions;
  Table<Definition> definitions;
  Table<NamedPattern> patterns;
  Table<Rule> rules_by_name;
  std::vector<std::shared_ptr<const Rule>> rules;

  // Makes room for a new meaning of `name`, which also hides an op of that name from later rules.
  void Forget(const std::string& name) {
    functions.erase(name);
    definitions.erase(name);
    patterns.erase(name);
  }

  // Makes room for a user's rule, which replaces a built-in one of its name. Gives the rule that
  // still has the name, if any.
  const Rule* ForgetBuiltInRule(std::string_view name) {
    const auto old = rules_by_name.find(name);
    if (old == rules_by_name.end()) return nullptr;
    if (loading_built_ins || !old->second->built_in) return old->second.get();
    std::erase(rules, old->second);
    rules_by_name.erase(old);
    return nullptr;
  }

  // The op that a rule means by `name`, if any.
  OpId FindOp(std::string_view name) const {
    const bool hidden =
        functions.contains(name) || definitions.contains(name) || patterns.contains(name);
    return hidden ? OpId{} : ops->Find(name);
  }

  // The first rule that lowers the op, or null.
  const Rule* LoweringOf(OpId op) const;
};

// Whether `slot` is new for each item of a kEach pattern.
inline bool IsNameOfItem(const Pattern& each, int slot) {
  for (size_t i = 1; i < each.children.size(); i += 2) {
    if (each.children[i].slot == slot) return true;
  }
  return false;
}

// Calls `visit` on each kCall pattern that can be the top of `pattern`.
template <typename F>
void ForEachTopCall(const Pattern& pattern, const F& visit) {
  if (pattern.kind == Pattern::Kind::kCall) {
    visit(pattern);
  } else if (pattern.kind == Pattern::Kind::kAll || pattern.kind == Pattern::Kind::kEither) {
    for (const Pattern& child : pattern.children) ForEachTopCall(child, visit);
  } else if (pattern.kind == Pattern::Kind::kEach) {
    ForEachTopCall(pattern.children[0], visit);
  }
}

}  // namespace graphopt
