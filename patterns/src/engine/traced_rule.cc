#include "patterns/internal/traced_rule.h"

#include <utility>

#include "ir/internal/support/lexer.h"
#include "patterns/internal/driver.h"
#include "patterns/internal/rule_index.h"
#include "patterns/src/engine/matcher.h"
#include "patterns/src/language/parser.h"

namespace graphopt {
namespace {

absl::StatusOr<Rule> Parse(const TracedRule& rule, const std::shared_ptr<const OpTable>& ops) {
  // The parser's registry has only the two callbacks, so no name in it can hide an op.
  RegistryContents scratch;
  scratch.ops = ops;
  const auto check = [check = rule.check](Match& match, std::span<const Arg> /*none*/) {
    return absl::StatusOr<Arg>(check(match));
  };
  const auto build = [build = rule.build](Match& match,
                                          std::span<const Arg> /*none*/) -> absl::StatusOr<Arg> {
    GO_ASSIGN_OR_RETURN(std::vector<ValueId> values, build(match));
    return Arg(std::move(values));
  };
  scratch.functions["check"] = std::make_shared<FunctionDef>(FunctionDef{.call = check});
  scratch.functions["replace_fn"] =
      std::make_shared<FunctionDef>(FunctionDef{.builds = true, .call = build});
  const std::string text =
      Cat("rule ", SpellName(rule.name), " ", rule.numerics, rule.shared ? " shared" : "",
          " {\n  match ", rule.pattern, "\n  where check()\n  replace replace_fn()\n}");
  GO_RETURN_IF_ERROR(RuleParser(text, Cat("<", rule.name, ">"), scratch).ParseFile());
  return *scratch.rules.back();
}

const Registry& Builtin() {
  static const auto* const kBuiltin = new Registry(Registry::Builtin());
  return *kBuiltin;
}

}  // namespace

absl::Status AddTracedRule(Registry& registry, const TracedRule& rule) {
  GO_ASSIGN_OR_RETURN(Rule own, Parse(rule, registry.ops()));
  auto parsed = std::make_shared<Rule>(std::move(own));
  parsed->traced = true;
  parsed->info.priority = INT32_MAX;
  RegistryContents& contents = RegistryContents::Of(registry);
  if (const Rule* old = contents.ForgetBuiltInRule(rule.name); old != nullptr && !old->traced)
    return Invalid("a rule named '", rule.name, "' is already defined at ", old->info.place);
  contents.rules.push_back(parsed);
  contents.rules_by_name.emplace(rule.name, parsed);
  return absl::OkStatus();
}

absl::Status Canonicalize(Graph& graph) {
  static const auto* const kRules = [] {
    auto* rules = new std::vector<const Rule*>;
    for (const auto& rule : RegistryContents::Of(Builtin()).rules) {
      if (rule->InPhase(Phase::kCanonicalize)) rules->push_back(rule.get());
    }
    return rules;
  }();
  return RunRules(graph, *kRules, {}).status();
}

absl::Status Respell(Graph& graph) {
  static const auto* const kRules = [] {
    auto* rules = new std::vector<const Rule*>;
    for (const char* name :
         {"view.copy", "view.spelling", "view.no_op", "view.resolve_size", "view.expand_as_reshape",
          "transpose.spelling", "transpose.resolve_dims", "cast.no_op"})
      rules->push_back(RegistryContents::Of(Builtin()).rules_by_name.at(name).get());
    return rules;
  }();
  return RunRules(graph, *kRules, {}).status();
}

absl::StatusOr<std::vector<Found>> FindMatches(const Graph& graph, const std::string& pattern) {
  const TracedRule traced{"pattern", Numerics::kExact, true, pattern, {}, {}};
  GO_ASSIGN_OR_RETURN(const Rule rule, Parse(traced, graph.shared_ops()));
  std::vector<bool> wanted(graph.ops().size());
  MarkOps(graph.ops(), rule.roots[0], wanted);
  UserIndex users(graph);
  Matcher matcher(graph, users);
  std::vector<Found> all;
  std::vector<Arg> frame(rule.names.size());
  const auto note = [&] {
    matcher.CopyBindings(frame);
    Found& found = all.emplace_back();
    for (size_t slot = 0; slot < frame.size(); ++slot) found[rule.names[slot]] = frame[slot];
    return false;
  };
  for (NodeId node = graph.first(); node; node = graph.next(node)) {
    if (wanted[graph.op(node).index]) matcher.Run(rule, 0, node, note);
  }
  return all;
}

}  // namespace graphopt
