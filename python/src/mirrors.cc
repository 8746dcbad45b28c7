// Matching and rewriting in the copy of an FX graph, and following what becomes of its values.
#include <nanobind/stl/map.h>

#include "graphopt/patterns/fused_ops.h"
#include "graphopt/patterns/optimize.h"
#include "ir/internal/core/lineage.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/ops.h"
#include "patterns/internal/rule.h"
#include "patterns/internal/traced_rule.h"
#include "python/src/views.h"

namespace graphopt::python {
namespace {

void Track(Draft& draft, const Ids& values) {
  Lineage& lineage = StartLineage(draft.edit());
  for (const ValueId value : draft.Values(values)) lineage.Add(Cat(value.index), {value});
}

// By value as it was tracked: what it is now, and whether that is more than another spelling. Those
// that are no longer computed are left out.
std::map<uint32_t, std::pair<uint32_t, bool>> Tracked(const View& view) {
  const Graph& graph = view.graph();
  const Lineage* lineage = LineageOf(graph);
  if (lineage == nullptr) throw Failure(Invalid("no value is tracked"));
  std::map<uint32_t, std::pair<uint32_t, bool>> values;
  for (const auto& [key, unused] : lineage->keys()) {
    const Lineage::Label& label = *lineage->Find(key);
    const NodeId node = graph.producer(label.value);
    if (node && graph.erased(node)) continue;
    values[std::stoul(key)] = {label.value.index,
                               ChangeOf(graph, *lineage, label) != Change::kNone};
  }
  return values;
}

nb::list Matches(const View& view, const std::string& pattern) {
  nb::list all;
  for (const Found& found : OrThrow(FindMatches(view.graph(), pattern))) {
    nb::dict bound;
    for (const auto& [name, arg] : found) {
      const auto [unused, kind, held] = Encode(name, arg);
      bound[name.c_str()] = nb::make_tuple(kind, held);
    }
    all.append(bound);
  }
  return all;
}

// Gives the rule and the sources of the root for each rewrite that improves, and refusals by rule.
auto RewriteAndLower(Draft& draft, const Registry& registry, OptimizeOptions options,
                     bool is_differentiated) {
  std::vector<std::pair<std::string, std::string>> rewrites;
  options.on_rewrite = [&](const Graph& graph, const Rewrite& rewrite) {
    if (!rewrite.rule.respells)
      rewrites.emplace_back(rewrite.rule.name, graph.origin(rewrite.matched[0]).source);
  };
  const Report report = OrThrow(Optimize(draft.edit(), registry, options));
  OrThrow(LowerFusedOps(draft.edit(), registry, is_differentiated));
  std::map<std::string, std::string> refused;
  for (const auto& [rule, refusals] : report.refusals) refused[rule] = refusals.first_reason;
  return std::pair(rewrites, refused);
}

template <typename Tree>
bool NamesDeclaredOp(const Tree& tree, const OpTable& ops);

bool NamesDeclaredOp(const Statement& statement, const OpTable& ops) {
  return NamesDeclaredOp(statement.expr, ops);
}

bool NamesDeclaredOp(const Root& root, const OpTable& ops) {
  return NamesDeclaredOp(root.pattern, ops);
}

template <typename Item>
bool NamesDeclaredOp(const std::vector<Item>& items, const OpTable& ops) {
  return std::ranges::any_of(items, [&](const Item& item) { return NamesDeclaredOp(item, ops); });
}

template <typename Tree>
bool NamesDeclaredOp(const Tree& tree, const OpTable& ops) {
  if constexpr (std::is_same_v<Tree, Expr>) {
    if (tree.definition && (NamesDeclaredOp(tree.definition->result, ops) ||
                            NamesDeclaredOp(tree.definition->lets, ops)))
      return true;
  }
  return (tree.op && DeclarationOf(ops[tree.op]) != nullptr) || NamesDeclaredOp(tree.children, ops);
}

// Those that match or make a declared op, but for the rules that lower one.
std::vector<std::string> RulesOfDeclaredOps(const Registry& registry) {
  const OpTable& ops = *registry.ops();
  std::vector<std::string> names;
  for (const auto& rule : RegistryContents::Of(registry).rules) {
    if (rule->built_in || std::ranges::min(rule->info.phases) == Phase::kLower) continue;
    if (NamesDeclaredOp(rule->roots, ops) || NamesDeclaredOp(rule->lets, ops) ||
        NamesDeclaredOp(rule->replacements, ops))
      names.push_back(rule->info.name);
  }
  return names;
}

std::vector<std::string> DeclaredTargets(const Registry& registry) {
  std::vector<std::string> targets;
  for (OpId op{kNumBuiltinOps}; op.index < registry.ops()->size(); ++op.index) {
    if (const Declaration* declaration = DeclarationOf((*registry.ops())[op]))
      targets.push_back(declaration->target);
  }
  return targets;
}

}  // namespace

void BindMirrors(nb::module_& module) {
  module.def("track", &Track);
  module.def("tracked", &Tracked);
  module.def("find_matches", &Matches);
  module.def("rewrite_and_lower", &RewriteAndLower, WithoutGil());
  module.def("rules_of_declared_ops", &RulesOfDeclaredOps);
  module.def("declared_targets", &DeclaredTargets);
  module.def("rule_names", [](const Registry& registry) {
    std::vector<std::string> names;
    for (const auto& rule : RegistryContents::Of(registry).rules) names.push_back(rule->info.name);
    return names;
  });
}

}  // namespace graphopt::python
