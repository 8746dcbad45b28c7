// Says why a rule did not fire, by running the same matcher again on the graph as the rule's
// phase left it. Later phases take apart what it nearly matched.
#include "patterns/internal/explain.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "ir/internal/formats/formats.h"
#include "patterns/internal/driver.h"
#include "patterns/internal/rule_index.h"
#include "patterns/src/engine/rewriter.h"

namespace graphopt {
namespace {

class Deaf final : public Rewriter::Listener {
  void NodeChanged(NodeId /*node*/) override {}
  void NodeMerged(NodeId /*node*/) override {}
  void Refused(const Rule& /*rule*/, NodeId /*node*/, const absl::Status& /*why*/) override {}
  void WillRewrite(const Rewrite& /*rewrite*/) override {}
};

// A line about a node that is about to be replaced. It names only the node's own values, which
// takes constant time.
Explanation::Site FiredAt(const Graph& graph, NodeId node) {
  const std::string_view name = graph.name(graph.result(node));
  return {Cat(name, name.empty() ? "" : " = ", graph.op_def(node).short_name, "(...)"),
          std::string(graph.origin(node).source), ""};
}

// A node is listed once, with the one of a rule's `forms` that came nearest.
std::vector<Explanation::Site> FindMisses(Graph& graph, const std::vector<std::string>& names,
                                          const std::vector<const Rule*>& forms, int root,
                                          const OptimizeOptions& options, int least_progress,
                                          bool only_whole = false) {
  std::vector<bool> wanted(graph.ops().size());
  const auto has_root = [&](const Rule* rule) { return root < std::ssize(rule->roots); };
  for (const Rule* rule : forms) {
    if (has_root(rule)) MarkOps(graph.ops(), rule->roots[root], wanted);
  }

  Deaf listener;
  Rewriter rewriter(graph, listener, options.evaluate_constants, options.freeze);
  std::vector<std::pair<int, Explanation::Site>> misses;
  for (const NodeId node : graph.nodes()) {
    if (!wanted[graph.op(node).index]) continue;
    NearestMiss miss{names};
    rewriter.set_miss(&miss);
    // At a fixpoint nothing fires. If something does, `names` is out of date.
    const auto fires = [&](const Rule* rule) {
      return has_root(rule) && rewriter.TryRule(*rule, root, node);
    };
    if (std::ranges::any_of(forms, fires)) break;
    if (miss.reason.empty() || miss.progress < least_progress || (only_whole && !miss.whole))
      continue;
    misses.push_back(
        {miss.progress,
         {PrintNode(graph, node, names), std::string(graph.origin(node).source), miss.reason}});
  }
  std::ranges::stable_sort(misses, std::greater(), [](const auto& miss) { return miss.first; });
  std::vector<Explanation::Site> sites;
  sites.reserve(misses.size());
  for (auto& [progress, site] : misses) sites.push_back(std::move(site));
  return sites;
}

// The first phase in which it runs.
Phase OwnPhase(const Rule& rule) {
  return rule.traced ? Phase::kCanonicalize : std::ranges::min(rule.info.phases);
}

// The graph at the fixpoint of a phase before lowering.
absl::StatusOr<Graph> GraphAfter(Phase phase, Graph graph, const Registry& registry,
                                 OptimizeOptions options) {
  options.max_rewrites = std::nullopt;
  options.on_rewrite = nullptr;
  GO_RETURN_IF_ERROR(RunPhases(graph, registry, Phase::kCanonicalize, phase, options).status());
  return graph;
}

// The other roots have something to say only where the first is nowhere to be seen.
std::vector<Explanation::Site> MissesAtAnyRoot(Graph& graph, const std::vector<const Rule*>& forms,
                                               const OptimizeOptions& options) {
  const std::vector<std::string> names = UniqueNames(graph);
  std::vector<Explanation::Site> misses;
  for (int root = 0; root < std::ssize(forms[0]->roots) && misses.empty(); ++root)
    misses = FindMisses(graph, names, forms, root, options, 0);
  return misses;
}

}  // namespace

absl::StatusOr<std::vector<NearMisses>> FindNearMisses(const Graph& original,
                                                       const Registry& registry,
                                                       const OptimizeOptions& options) {
  std::vector<NearMisses> all;
  std::vector<NearMisses> of_built_ins;
  for (const Phase phase :
       {Phase::kCanonicalize, Phase::kRewrite, Phase::kRaise, Phase::kDecompose}) {
    GO_ASSIGN_OR_RETURN(Graph graph, GraphAfter(phase, original, registry, options));
    std::vector<std::string> names = UniqueNames(graph);
    for (const auto& rule : RegistryContents::Of(registry).rules) {
      if (OwnPhase(*rule) != phase || !WhyDisabled(rule->info, options).empty()) continue;
      // A user's rule is of interest wherever its root is.
      const int least = rule->built_in ? 2 * NearestMiss::kProgressOfNode : 0;
      NearMisses misses{&rule->info, FindMisses(graph, names, {rule.get()}, 0, options, least)};
      if (!misses.sites.empty()) (rule->built_in ? of_built_ins : all).push_back(std::move(misses));
      if (names.size() != graph.value_id_limit()) names = UniqueNames(graph);
    }
  }
  std::ranges::move(of_built_ins, std::back_inserter(all));
  return all;
}

absl::StatusOr<std::vector<NearMisses>> FindUnraised(const Graph& original,
                                                     const Registry& registry,
                                                     const OptimizeOptions& options) {
  GO_ASSIGN_OR_RETURN(Graph graph, GraphAfter(Phase::kRaise, original, registry, options));
  const std::vector<std::string> names = UniqueNames(graph);
  std::vector<NearMisses> all;
  for (const auto& rule : RegistryContents::Of(registry).rules) {
    if (!rule->info.name.starts_with("raise.") || !WhyDisabled(rule->info, options).empty() ||
        names.size() != graph.value_id_limit())
      continue;
    NearMisses misses{&rule->info, FindMisses(graph, names, {rule.get()}, 0, options, 0, true)};
    if (!misses.sites.empty()) all.push_back(std::move(misses));
  }
  return all;
}

absl::StatusOr<Explanation> Explain(const Graph& graph, const Registry& registry,
                                    std::string_view rule, const OptimizeOptions& options) {
  const auto found = RegistryContents::Of(registry).rules_by_name.find(rule);
  if (found == RegistryContents::Of(registry).rules_by_name.end())
    return Invalid("there is no rule named '", rule, "'", SuggestRule(registry, rule));
  const Rule& wanted = *found->second;
  const bool lowering = OwnPhase(wanted) == Phase::kLower;

  Explanation explanation;
  if (!lowering) explanation.disabled = WhyDisabled(wanted.info, OptionsFor(graph, options));
  if (!explanation.disabled.empty()) return explanation;

  OptimizeOptions watched = options;
  watched.max_rewrites = std::nullopt;
  watched.on_rewrite = [&](const Graph& now, const Rewrite& rewrite) {
    if (&rewrite.rule == &wanted.info || (wanted.traced && rewrite.rule.name == rule))
      explanation.fired.push_back(FiredAt(now, rewrite.matched[0]));
  };
  Graph copy = graph;
  GO_RETURN_IF_ERROR(Optimize(copy, registry, watched).status());
  if (lowering) {
    GO_RETURN_IF_ERROR(
        RunPhases(copy, registry, Phase::kLower, Phase::kLower, {.on_rewrite = watched.on_rewrite})
            .status());
  }
  std::vector<const Rule*> forms = {&wanted};
  for (const auto& other : RegistryContents::Of(registry).rules) {
    if (other->info.name == rule && other.get() != &wanted) forms.push_back(other.get());
  }
  if (OwnPhase(wanted) < Phase::kDecompose) {
    GO_ASSIGN_OR_RETURN(Graph then, GraphAfter(OwnPhase(wanted), graph, registry, options));
    explanation.misses = MissesAtAnyRoot(then, forms, options);
  }
  // The rule stays active, and only a later phase may make the op of its root.
  if (explanation.misses.empty()) explanation.misses = MissesAtAnyRoot(copy, forms, options);
  return explanation;
}

}  // namespace graphopt
