// graphopt rules and graphopt explain.
#include <algorithm>

#include "absl/strings/str_split.h"
#include "graphopt/ir/io.h"
#include "graphopt/runtime/rule_check.h"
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
  GO_ASSIGN_OR_RETURN(std::vector<RuleInfo> rules, ChosenRules(registry, flags));
  if (!flags.rule_files.empty()) {
    std::erase_if(rules, [&](const RuleInfo& rule) {
      return RegistryContents::Of(registry).rules_by_name.at(rule.name)->built_in;
    });
  }
  if (rules.empty()) return Invalid("there are no rules to check");
  int failed = 0;
  for (const RuleInfo& rule : rules) {
    ShowProgress(Cat("checking rule ", &rule - rules.data() + 1, " of ", rules.size()));
    GO_ASSIGN_OR_RETURN(const RuleCheck check, CheckRule(registry, rule.name, flags.seed));
    failed += check.ok() ? 0 : 1;
    Say(Padded(check.ok() ? "ok" : "FAILED", 8), Padded(rule.name, 32), check.summary);
    for (const absl::string_view line :
         absl::StrSplit(check.counterexample, '\n', absl::SkipEmpty()))
      Say("    ", line);
  }
  Say("rules: ", std::ssize(rules) - failed, " passed, ", failed, " failed");
  return failed == 0 ? absl::OkStatus()
                     : absl::FailedPreconditionError(
                           Cat(failed, " of ", rules.size(), " rules failed the check"));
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
