// Says why a rule did not fire, by running the same matcher again on the graph at its fixpoint.
#include "patterns/internal/explain.h"

#include <algorithm>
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
                                          const OptimizeOptions& options, int least_progress) {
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
    if (miss.reason.empty() || miss.progress < least_progress) continue;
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

}  // namespace

std::vector<NearMisses> FindNearMisses(Graph graph, const Registry& registry,
                                       const OptimizeOptions& options) {
  std::vector<NearMisses> all;
  std::vector<std::string> names = UniqueNames(graph);
  for (const bool built_in : {false, true}) {
    for (const auto& rule : RegistryContents::Of(registry).rules) {
      if (rule->built_in != built_in || std::ranges::min(rule->info.phases) == Phase::kLower ||
          !WhyDisabled(rule->info, options).empty())
        continue;
      // A user's rule is of interest wherever its root is.
      const int least = built_in ? 2 * NearestMiss::kProgressOfNode : 0;
      NearMisses misses{&rule->info, FindMisses(graph, names, {rule.get()}, 0, options, least)};
      if (!misses.sites.empty()) all.push_back(std::move(misses));
      if (names.size() != graph.value_id_limit()) names = UniqueNames(graph);
    }
  }
  return all;
}

absl::StatusOr<Explanation> Explain(const Graph& graph, const Registry& registry,
                                    std::string_view rule, const OptimizeOptions& options) {
  const auto found = RegistryContents::Of(registry).rules_by_name.find(rule);
  if (found == RegistryContents::Of(registry).rules_by_name.end())
    return Invalid("there is no rule named '", rule, "'", SuggestRule(registry, rule));
  const Rule& wanted = *found->second;
  const bool lowering = std::ranges::min(wanted.info.phases) == Phase::kLower;

  Explanation explanation;
  if (!lowering) explanation.disabled = WhyDisabled(wanted.info, options);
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
  if (wanted.traced) {
    for (const auto& other : RegistryContents::Of(registry).rules) {
      if (other->info.name == rule && other.get() != &wanted) forms.push_back(other.get());
    }
    // Later rules take apart what it nearly matched.
    copy = graph;
    GO_RETURN_IF_ERROR(
        RunPhases(copy, registry, Phase::kCanonicalize, Phase::kCanonicalize, options).status());
  }
  const std::vector<std::string> names = UniqueNames(copy);
  // The other roots have something to say only where the first is nowhere to be seen.
  for (int root = 0; root < std::ssize(wanted.roots) && explanation.misses.empty(); ++root) {
    explanation.misses = FindMisses(copy, names, forms, root, options, 0);
  }
  return explanation;
}

}  // namespace graphopt
