// The outer level of a rule file: phases, named patterns, definitions and rules.
#include "patterns/src/language/parser.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ir/internal/formats/formats.h"
#include "ir/internal/support/suggestions.h"
#include "patterns/src/language/analysis.h"

namespace graphopt {
namespace {

// Of a rule with its patterns and definitions written out. Matching and evaluating recurse so far.
constexpr int kMaxSize = 2000;

constexpr auto kKeywords =
    std::to_array<std::string_view>({"and", "as", "else", "example", "if", "let", "match", "not",
                                     "or", "replace", "return", "rule"});

template <typename Enum>
absl::StatusOr<Enum> ParseChoice(Lexer& lexer, Enum last) {
  std::vector<std::string> words;
  for (int i = 0; i <= static_cast<int>(last); ++i) {
    words.push_back(ToString(static_cast<Enum>(i)));
    if (lexer.Accept(words.back())) return static_cast<Enum>(i);
  }
  return lexer.Expected(Cat("one of ", Join(words)));
}

// A file may start with the version of the rule language that it needs.
absl::Status ParseVersion(Lexer& lexer) {
  constexpr int kVersion = 1;
  const Token first = lexer.peek();
  if (!lexer.Accept("version")) return absl::OkStatus();
  GO_ASSIGN_OR_RETURN(const int64_t version, lexer.ExpectInteger());
  return At(CheckFormatVersion(version, kVersion), lexer.Place(first));
}

// Each root must be reachable from the first through the names that they share.
bool AreConnected(const std::vector<Root>& roots) {
  std::vector<bool> reached(roots.size());
  reached[0] = true;
  for (size_t round = 1; round < roots.size(); ++round) {
    for (size_t from = 0; from < roots.size(); ++from) {
      for (size_t to = 0; reached[from] && to < roots.size(); ++to) {
        const std::vector<int>& links = roots[to].links;
        if (std::ranges::find_first_of(links, roots[from].links) != links.end()) reached[to] = true;
      }
    }
  }
  return std::ranges::count(reached, false) == 0;
}

// Whether the expression has an operator that adds a node if it meets a tensor.
bool HasArithmetic(const Expr& expr) {
  using enum Expr::Kind;
  if (expr.kind == kNegate || (expr.kind >= kAdd && expr.kind <= kDivide)) return true;
  if (expr.definition &&
      (HasArithmetic(expr.definition->result) ||
       std::ranges::any_of(expr.definition->lets, HasArithmetic, &Statement::expr))) {
    return true;
  }
  return std::ranges::any_of(expr.children, HasArithmetic);
}

// Only a match tells whether 'let c = a + b' adds a node. With no check after it, it is allowed to.
void DeferArithmetic(Rule& rule) {
  auto first = rule.checks.end();
  for (auto let = rule.checks.rbegin(); let != rule.checks.rend() && !let->slots.empty(); ++let) {
    if (HasArithmetic(let->expr)) first = let.base() - 1;
  }
  rule.lets.insert(rule.lets.begin(), first, rule.checks.end());
  rule.checks.erase(first, rule.checks.end());
}

}  // namespace

absl::Status RuleParser::ParseFile(const ExtraCheck& extra_check) {
  GO_RETURN_IF_ERROR(ParseVersion(lexer_));
  while (lexer_.peek().kind != Token::Kind::kEnd) {
    names_.clear();
    size_ = 0;
    builds_ = false;
    if (lexer_.Sees("rule")) {
      GO_RETURN_IF_ERROR(ParseRule(extra_check));
    } else if (lexer_.Accept("phase")) {
      GO_RETURN_IF_ERROR(ParsePhases());
    } else if (lexer_.Accept("pattern")) {
      GO_RETURN_IF_ERROR(ParseNamedPattern());
    } else if (lexer_.Accept("def")) {
      GO_RETURN_IF_ERROR(ParseDefinition());
    } else if (lexer_.Sees("op")) {
      GO_RETURN_IF_ERROR(ParseOp());
    } else {
      return lexer_.Expected("'rule', 'phase', 'pattern', 'def' or 'op'");
    }
  }
  return absl::OkStatus();
}

absl::Status RuleParser::ParsePhases() {
  phases_.clear();
  do {
    GO_ASSIGN_OR_RETURN(phases_.emplace_back(), ParseChoice(lexer_, Phase::kLower));
  } while (lexer_.Accept(","));
  return absl::OkStatus();
}

// "name(parameters)". The parameters become the first names.
absl::StatusOr<std::string> RuleParser::ParseHead() {
  GO_ASSIGN_OR_RETURN(const Token name, lexer_.ExpectName("a name"));
  if (!defined_.insert(name.text).second)
    return lexer_.Error(name, "'", name.text, "' is already defined in this file");
  GO_RETURN_IF_ERROR(lexer_.Expect("("));
  GO_RETURN_IF_ERROR(lexer_.List(")", [&]() -> absl::Status {
    GO_ASSIGN_OR_RETURN(const Token param, lexer_.ExpectName("a parameter"));
    return NewName(param).status();
  }));
  return name.text;
}

absl::Status RuleParser::ParseNamedPattern() {
  NamedPattern named;
  GO_ASSIGN_OR_RETURN(const std::string name, ParseHead());
  named.arity = static_cast<int>(names_.size());
  GO_RETURN_IF_ERROR(lexer_.Expect("="));
  GO_ASSIGN_OR_RETURN(named.pattern, ParsePattern());
  named.names = names_;
  contents_.Forget(name);
  contents_.patterns[name] = std::make_shared<const NamedPattern>(std::move(named));
  return absl::OkStatus();
}

absl::Status RuleParser::ParseDefinition() {
  Definition definition;
  GO_ASSIGN_OR_RETURN(const std::string name, ParseHead());
  definition.arity = static_cast<int>(names_.size());
  const bool block = lexer_.Accept("{");
  while (block && lexer_.Accept("let")) {
    GO_ASSIGN_OR_RETURN(definition.lets.emplace_back(), ParseLet());
  }
  GO_RETURN_IF_ERROR(lexer_.Expect(block ? "return" : "="));
  GO_ASSIGN_OR_RETURN(definition.result, ParseExpr());
  if (block) GO_RETURN_IF_ERROR(lexer_.Expect("}"));
  definition.num_slots = static_cast<int>(names_.size());
  definition.size = size_;
  definition.builds = builds_;
  contents_.Forget(name);
  contents_.definitions[name] = std::make_shared<const Definition>(std::move(definition));
  return absl::OkStatus();
}

absl::Status RuleParser::ParseRule(const ExtraCheck& extra_check) {
  const Token first = lexer_.Next();
  GO_ASSIGN_OR_RETURN(const Token name, lexer_.ExpectName("a rule's name"));
  Rule rule;
  rule.extra_check = extra_check;
  GO_RETURN_IF_ERROR(StartRule(rule, name));
  GO_RETURN_IF_ERROR(ParseRuleHead(rule.info, name));
  GO_RETURN_IF_ERROR(ParseRoots(rule));
  GO_RETURN_IF_ERROR(ParseStatements(rule));
  if (!lexer_.Accept("replace")) return lexer_.Expected("'where', 'let' or 'replace'");
  return FinishRule(std::move(rule), first);
}

absl::Status RuleParser::StartRule(Rule& rule, const Token& name) {
  if (const Rule* old = contents_.ForgetBuiltInRule(name.text))
    return lexer_.Error(name, "a rule named '", name.text, "' is already defined at ",
                        old->info.place);
  rule.info.name = name.text;
  rule.built_in = contents_.loading_built_ins;
  rule.file_name = file_name_;
  return absl::OkStatus();
}

// Parses from the replacement to the end, and adds the rule.
absl::Status RuleParser::FinishRule(Rule rule, const Token& first) {
  DeferArithmetic(rule);
  do {
    GO_ASSIGN_OR_RETURN(rule.replacements.emplace_back(), ParseExpr());
  } while (lexer_.Accept(","));
  while (lexer_.Accept("example")) {
    GO_ASSIGN_OR_RETURN(rule.examples.emplace_back(), ParseExample());
  }
  GO_RETURN_IF_ERROR(lexer_.Expect("}"));
  rule.names = names_;
  rule.info.place = lexer_.Place(first);
  rule.info.text = lexer_.TextSince(first);
  GO_RETURN_IF_ERROR(CheckKinds(rule, *contents_.ops));
  GO_RETURN_IF_ERROR(CheckReachable(rule, contents_));
  contents_.rules.push_back(std::make_shared<const Rule>(std::move(rule)));
  contents_.rules_by_name[contents_.rules.back()->info.name] = contents_.rules.back();
  return absl::OkStatus();
}

absl::Status RuleParser::ParseRuleHead(RuleInfo& info, const Token& name) {
  info.phases = phases_;
  GO_ASSIGN_OR_RETURN(info.numerics, ParseChoice(lexer_, Numerics::kLossy));
  if (info.numerics == Numerics::kLossy && std::ranges::count(phases_, Phase::kLower) > 0) {
    return lexer_.Error(name, "lowering rules always run, so they cannot be lossy");
  }
  while (!lexer_.Accept("{")) {
    if (lexer_.Accept("respells")) {
      info.respells = true;
    } else if (lexer_.Accept("shared")) {
      info.shared = true;
    } else if (lexer_.Accept("priority")) {
      GO_ASSIGN_OR_RETURN(const int64_t priority, lexer_.ExpectInteger());
      info.priority = static_cast<int>(std::clamp<int64_t>(priority, INT32_MIN, INT32_MAX));
    } else {
      return lexer_.Expected("'shared', 'respells', 'priority' or '{'");
    }
  }
  return absl::OkStatus();
}

absl::Status RuleParser::ParseRoots(Rule& rule) {
  const Token match = lexer_.peek();
  GO_RETURN_IF_ERROR(lexer_.Expect("match"));
  do {
    const std::string place = lexer_.Place(lexer_.peek());
    Root& root = rule.roots.emplace_back();
    GO_ASSIGN_OR_RETURN(root.pattern, ParsePattern());
    GO_RETURN_IF_ERROR(At(AnalyzeRoot(root, *contents_.ops), place));
    for (int slot = 0; slot < std::ssize(names_); ++slot) {
      if (AlwaysBinds(root.pattern, slot)) root.links.push_back(slot);
    }
  } while (lexer_.Accept(","));
  if (!AreConnected(rule.roots))
    return lexer_.Error(match, "the roots must be joined by tensors that they share");
  return absl::OkStatus();
}

absl::Status RuleParser::ParseStatements(Rule& rule) {
  while (true) {
    Statement statement;
    const Token first = lexer_.peek();
    if (lexer_.Accept("let")) {
      GO_ASSIGN_OR_RETURN(statement, ParseLet());
    } else if (lexer_.Accept("where")) {
      const Token start = lexer_.peek();
      GO_ASSIGN_OR_RETURN(statement.expr, ParseExpr());
      statement.text = lexer_.TextSince(start);
      if (builds_)
        return lexer_.Error(first, "a check cannot add nodes, or follow a 'let' that does");
      if (lexer_.Accept("else")) {
        if (lexer_.peek().kind != Token::Kind::kString)
          return lexer_.Expected("a reason in quotes");
        statement.reason = lexer_.Next().text;
      }
    } else {
      return absl::OkStatus();
    }
    (builds_ ? rule.lets : rule.checks).push_back(std::move(statement));
  }
}

absl::StatusOr<Statement> RuleParser::ParseLet() {
  const Token first = lexer_.peek();
  std::vector<Token> names;
  do {
    GO_ASSIGN_OR_RETURN(names.emplace_back(), lexer_.ExpectName("a name"));
  } while (lexer_.Accept(","));
  GO_RETURN_IF_ERROR(lexer_.Expect("="));
  Statement statement;
  GO_ASSIGN_OR_RETURN(statement.expr, ParseExpr());
  statement.text = lexer_.TextSince(first);
  for (const Token& name : names) {
    GO_ASSIGN_OR_RETURN(statement.slots.emplace_back(), NewName(name));
  }
  return statement;
}

// The text of a graph, padded so that messages about it point into this file.
absl::StatusOr<Example> RuleParser::ParseExample() {
  const Token first = lexer_.peek();
  if (!lexer_.Sees("graph")) return lexer_.Expected("'graph'");
  while (!lexer_.Accept("}")) {
    const Token::Kind kind = lexer_.peek().kind;
    if (kind == Token::Kind::kEnd || kind == Token::Kind::kError) return lexer_.Expected("'}'");
    lexer_.Next();
  }
  return Example{std::string(lexer_.TextSince(first)), first.line, first.column};
}

absl::StatusOr<int> RuleParser::NewName(const Token& name) {
  if (name.kind == Token::Kind::kName &&
      (NamedConstant(name.text) || std::ranges::count(kKeywords, name.text) > 0)) {
    return lexer_.Error(name, "expected a name, found the reserved word '", name.text, "'");
  }
  if (FindName(name.text) >= 0) return lexer_.Error(name, "'", name.text, "' is already bound");
  if (names_.size() == kMaxSize)
    return At(AboveLimit("the rule", kMaxSize, "names"), lexer_.Place(name));
  names_.push_back(name.text);
  return static_cast<int>(names_.size()) - 1;
}

int RuleParser::FindName(std::string_view name) const {
  const auto found = std::ranges::find(names_, name);
  return found == names_.end() ? -1 : static_cast<int>(found - names_.begin());
}

absl::Status RuleParser::Spend(int nodes) {
  size_ += nodes;
  if (size_ <= kMaxSize) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      Cat(lexer_.Place(lexer_.peek()), ": the rule is above the limit of ", kMaxSize, " parts"));
}

absl::Status RuleParser::UnknownCall(const Token& name) const {
  if (contents_.patterns.contains(name.text)) {
    return lexer_.Error(name, "'", name.text, "' is a pattern, which only 'match' can use");
  }
  if (contents_.functions.contains(name.text) || contents_.definitions.contains(name.text)) {
    return lexer_.Error(name, "'", name.text, "' is a function, which 'match' cannot use");
  }
  std::vector<std::string_view> known = NamesOf(*contents_.ops);
  const auto add_keys = [&](const auto& table) {
    for (const auto& entry : table) known.push_back(entry.first);
  };
  add_keys(contents_.functions);
  add_keys(contents_.definitions);
  add_keys(contents_.patterns);
  return lexer_.Error(name, "unknown op or function '", name.text, "'",
                      DidYouMean(name.text, known));
}

}  // namespace graphopt
