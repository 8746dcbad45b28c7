// graphopt rules and graphopt explain.
#include <algorithm>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "graphopt/ir/io.h"
#include "graphopt/runtime/rule_check.h"
#include "graphopt/runtime/rule_proof.h"
#include "ir/internal/support/json.h"
#include "patterns/internal/driver.h"
#include "tools/cli/commands.h"

namespace graphopt::cli {
namespace {

// The rules that --only and --disable leave, of any numerics.
absl::StatusOr<std::vector<RuleInfo>> ChosenRules(const Registry& registry, const Flags& flags) {
  OptimizeOptions options = WithFolding(flags, registry);
  options.numerics = Numerics::kLossy;
  GO_RETURN_IF_ERROR(CheckGlobs(options, registry));
  std::vector<RuleInfo> rules = registry.rules();
  std::erase_if(rules, [&](const RuleInfo& rule) { return !WhyDisabled(rule, options).empty(); });
  return rules;
}

// Those of --rules, or else the built-in ones.
absl::StatusOr<std::vector<RuleInfo>> RulesToJudge(const Registry& registry, const Flags& flags) {
  GO_ASSIGN_OR_RETURN(std::vector<RuleInfo> rules, ChosenRules(registry, flags));
  if (!flags.rule_files.empty()) {
    std::erase_if(rules, [&](const RuleInfo& rule) {
      return RegistryContents::Of(registry).rules_by_name.at(rule.name)->built_in;
    });
  }
  if (rules.empty()) return Invalid("there are no rules to check");
  return rules;
}

absl::Status Failures(int64_t failed, size_t count) {
  if (failed == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(Cat(failed, " of ", count, " rules failed the check"));
}

void SayIndented(const std::string& text) {
  for (const absl::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty()))
    Say("    ", line);
}

void SayProof(const RuleInfo& rule, const RuleProof& proof) {
  const bool proved = proof.verdict == RuleProof::Verdict::kProved;
  Say(Padded(ToString(proof.verdict), 8), Padded(rule.name, 32),
      proved ? Cat("by ", proof.method) : proof.reason);
  SayIndented(proof.counterexample.empty() ? absl::StrReplaceAll(proof.scope, {{"; ", "\n"}})
                                           : proof.counterexample);
}

std::string ProofsAsJson(const std::vector<RuleInfo>& rules, const std::vector<RuleProof>& proofs) {
  JsonWriter json;
  json.Object([&] {
    json.Write("rules");
    json.Array([&] {
      for (size_t i = 0; i < rules.size(); ++i) {
        json.Object([&] {
          json.Field("name", rules[i].name);
          json.Field("verdict", ToString(proofs[i].verdict));
          json.Field("method", proofs[i].method);
          json.Field("scope", proofs[i].scope);
          if (!proofs[i].reason.empty()) json.Field("reason", proofs[i].reason);
          if (!proofs[i].counterexample.empty())
            json.Field("counterexample", proofs[i].counterexample);
        });
      }
    });
  });
  return json.text();
}

void PrintSites(const std::vector<Explanation::Site>& sites, size_t most) {
  for (size_t i = 0; i < std::min(sites.size(), most); ++i) {
    Say("  ", sites[i].node, sites[i].source.empty() ? "" : "  at ", sites[i].source);
    if (!sites[i].reason.empty()) Say("    ", sites[i].reason);
  }
  if (sites.size() > most) Say("  and ", sites.size() - most, " more");
}

}  // namespace

absl::Status ListRules(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(const Registry registry, LoadRegistry(flags));
  GO_ASSIGN_OR_RETURN(const std::vector<RuleInfo> rules, ChosenRules(registry, flags));
  for (const RuleInfo& rule : rules) {
    Say(Padded(rule.name, 32), Padded(ToString(rule.numerics), 10), Padded(Join(rule.phases), 21),
        rule.place);
    if (flags.text) Say(rule.text, "\n");
  }
  return absl::OkStatus();
}

absl::Status CheckRulesCommand(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(const Registry registry, LoadRegistry(flags));
  GO_ASSIGN_OR_RETURN(const std::vector<RuleInfo> rules, RulesToJudge(registry, flags));
  int failed = 0;
  for (const RuleInfo& rule : rules) {
    ShowProgress(Cat("checking rule ", &rule - rules.data() + 1, " of ", rules.size()));
    GO_ASSIGN_OR_RETURN(const RuleCheck check, CheckRule(registry, rule.name, flags.seed));
    failed += check.ok() ? 0 : 1;
    const bool is_unsure = check.too_few && check.instances > 0;
    Say(Padded(check.ok()  ? "ok"
               : is_unsure ? "TOO FEW"
                           : "FAILED",
               8),
        Padded(rule.name, 32), check.summary);
    SayIndented(check.counterexample);
  }
  Say("rules: ", std::ssize(rules) - failed, " passed, ", failed, " failed");
  return Failures(failed, rules.size());
}

absl::Status ProveRulesCommand(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(const Registry registry, LoadRegistry(flags));
  GO_ASSIGN_OR_RETURN(const std::vector<RuleInfo> rules, RulesToJudge(registry, flags));
  std::vector<RuleProof> proofs;
  for (const RuleInfo& rule : rules) {
    ShowProgress(Cat("proving rule ", proofs.size() + 1, " of ", rules.size()));
    GO_ASSIGN_OR_RETURN(proofs.emplace_back(), ProveRule(registry, rule.name, flags.seed));
    if (!flags.json) SayProof(rule, proofs.back());
  }
  const auto count = [&](RuleProof::Verdict verdict) {
    return Cat(std::ranges::count(proofs, verdict, &RuleProof::verdict), " ", verdict);
  };
  using enum RuleProof::Verdict;
  Say(flags.json ? ProofsAsJson(rules, proofs)
                 : Cat("rules: ", count(kProved), ", ", count(kTested), ", ", count(kRefuted)));
  return Failures(std::ranges::count_if(proofs, [](const RuleProof& proof) { return !proof.ok(); }),
                  rules.size());
}

absl::Status ExplainCommand(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(const Rewritten loaded, Load(flags));
  const Registry& registry = loaded.registry;
  const Graph& graph = loaded.graph;
  GO_ASSIGN_OR_RETURN(const Explanation explanation,
                      Explain(graph, registry, flags.rule, WithFolding(flags, registry)));
  if (!explanation.disabled.empty()) {
    Say(flags.rule, " did not run: ", explanation.disabled);
    return absl::OkStatus();
  }
  const size_t fired = explanation.fired.size();
  Say(flags.rule, fired == 0   ? " did not fire"
                  : fired == 1 ? " fired once"
                               : Cat(" fired ", fired, " times"));
  constexpr size_t kMostFired = 20;
  PrintSites(explanation.fired, std::max(kMostFired, flags.misses));
  if (!explanation.misses.empty()) Say("nearest misses, in the graph as its phase left it:");
  if (explanation.misses.empty() && fired == 0)
    Say("its phase left no node with the op of a root of its pattern");
  PrintSites(explanation.misses, flags.misses);
  return absl::OkStatus();
}

}  // namespace graphopt::cli
