// Parses the declaration of an op. What it means becomes a lowering rule.
#include <algorithm>
#include <utility>

#include "ir/internal/ops/ops.h"
#include "patterns/src/engine/typing.h"
#include "patterns/src/language/parser.h"

namespace graphopt {
namespace {

// With NaN, a check sees a result that depends on what a buffer held.
constexpr std::string_view kEmptyRuleName = "lower.empty";
constexpr std::string_view kEmptyRule = R"(phase lower
rule lower.empty exact {
  match   graphopt.empty(size, T, ...)
  replace builtin.full(size, nan if is_float(T) else 0, T)
})";

// Matches every call, and binds each argument but the strides to the slot of its position.
Root EveryCall(OpId op, size_t num_names) {
  Pattern call{.kind = Pattern::Kind::kCall, .op = op};
  for (size_t slot = 0; slot < num_names; ++slot)
    call.children.push_back({.kind = Pattern::Kind::kName, .slot = static_cast<int>(slot)});
  call.children.emplace_back();
  return {std::move(call), -1, {}};
}

}  // namespace

absl::Status RuleParser::ParseOp() {
  const Token first = lexer_.Next();
  Token name = lexer_.peek();
  GO_ASSIGN_OR_RETURN(OpSpec spec, ParseSchema());
  Declaration& declaration = *spec.infer.target<Declaration>();
  declaration.collective = lexer_.Accept("collective") || declaration.collective;
  GO_RETURN_IF_ERROR(DeclareEmpty());
  GO_RETURN_IF_ERROR(lexer_.Expect("{"));
  const size_t num_params = names_.size();

  Rule rule;
  GO_RETURN_IF_ERROR(ParseStatements(rule));
  GO_ASSIGN_OR_RETURN(std::vector<Expr> parts, ParseResultTypes(declaration));
  // Of an op without results, the lets after the last check serve only its meaning.
  std::vector<Statement> checks = rule.checks;
  while (parts.empty() && !checks.empty() && !checks.back().slots.empty()) checks.pop_back();
  declaration.own_results = Typing{std::move(checks), std::move(parts), names_.size()};
  GO_ASSIGN_OR_RETURN(const OpId op, AtToken(Declare(contents_.ops, spec), name));

  while (lexer_.Accept("let")) {
    GO_ASSIGN_OR_RETURN(rule.lets.emplace_back(), ParseLet());
  }
  if (rule.lets.empty() && lexer_.Accept("}")) return absl::OkStatus();
  if (!lexer_.Accept("means")) return lexer_.Expected("'let' or 'means'");
  name.text = Cat("op.", (*contents_.ops)[op].short_name);
  GO_RETURN_IF_ERROR(StartRule(rule, name));
  rule.info.numerics = Numerics::kRounding;
  rule.info.phases = {Phase::kLower};
  rule.roots.push_back(EveryCall(op, num_params));
  return FinishRule(std::move(rule), first);
}

// The schema's parameters become the first names.
absl::StatusOr<OpSpec> RuleParser::ParseSchema() {
  const Token place = lexer_.peek();
  GO_ASSIGN_OR_RETURN(const std::string schema, lexer_.ExpectString());
  GO_ASSIGN_OR_RETURN(OpSpec spec, AtToken(SpecOfSchema(schema), place));
  OpDef def;
  static_cast<OpSpec&>(def) = spec;
  GO_RETURN_IF_ERROR(AtToken(ParseSignature(def), place));
  if (const std::string why = DeclarationOf(def)->WhyNotCallable(); !why.empty())
    return lexer_.Error(place, def.name, " cannot be declared: ", why);
  if (const OpId old = contents_.ops->Find(def.name); old && OpOf(old) == Op::kCustom)
    return lexer_.Error(place, def.name, " is already declared");
  def.params.pop_back();
  for (const Param& param : def.params) names_.push_back(param.name);
  return spec;
}

// Gives a dtype and a shape for each result.
absl::StatusOr<std::vector<Expr>> RuleParser::ParseResultTypes(const Declaration& declaration) {
  std::vector<Expr> parts;
  const Token first = lexer_.peek();
  while (lexer_.Accept("gives")) {
    GO_ASSIGN_OR_RETURN(parts.emplace_back(), ParseExpr());
    if (!lexer_.Accept(",")) return lexer_.Expected("',' and the result's shape");
    GO_ASSIGN_OR_RETURN(parts.emplace_back(), ParseExpr());
    if (builds_)
      return lexer_.Error(first, "'gives' cannot add nodes, or follow a 'let' that does");
  }
  if (!declaration.Gives(parts.size() / 2)) {
    return lexer_.Error(first, "expected a 'gives' for each of the schema's ",
                        declaration.results.size(), " results, found ", parts.size() / 2);
  }
  return parts;
}

absl::Status RuleParser::DeclareEmpty() {
  if (contents_.rules_by_name.contains(kEmptyRuleName)) return absl::OkStatus();
  GO_RETURN_IF_ERROR(Declare(contents_.ops, *SpecOfSchema(kEmptySchema)).status());
  const bool was_built_in = std::exchange(contents_.loading_built_ins, true);
  const absl::Status status = RuleParser(kEmptyRule, "<empty>", contents_).ParseFile();
  contents_.loading_built_ins = was_built_in;
  return status;
}

}  // namespace graphopt
