#include "patterns/internal/driver.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <span>
#include <utility>

#include "ir/internal/formats/recognition.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/opaque.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/scalar_ranges.h"
#include "patterns/internal/rule_index.h"
#include "patterns/src/engine/gate.h"
#include "patterns/src/engine/rewriter.h"

namespace graphopt {
namespace {

class Driver final : private Rewriter::Listener {
 public:
  Driver(Graph& graph, const OptimizeOptions& options)
      : graph_(graph),
        options_(options),
        loop_limit_(kRewritesPerNode * graph.num_nodes() + kSpareRewrites) {
    report_.nodes_before = graph.num_nodes();
  }

  // Adds `rules` to those of the passes before, and reaches the fixpoint of them all.
  absl::Status RunPass(const std::vector<const Rule*>& rules, bool first) {
    if (!first && rules.empty()) return absl::OkStatus();
    for (const Rule* rule : rules) {
      if (!rule->built_in) users_rules_.insert(rule->info.name);
    }
    first_new_ = index_.entries().size();
    index_.Add(rules);
    for (const RuleIndex::Entry& entry : std::span(index_.entries()).subspan(first_new_))
      gates_.emplace_back(graph_.ops(), *entry.rule);
    fired_.resize(gates_.size());
    Seed(rules, first);
    edits_before_pass_ = edits_;
    return Drain();
  }

  // Keeps canonicalizing rules from replacing the nodes that this rule makes, or has made.
  void Protect(const Rule& rule) { protected_.insert(rule.info.name); }

  void Refuse(const std::string& name, const std::string& reason) {
    Report::Refusals& refusals = report_.refusals[name];
    if (refusals.count++ == 0) refusals.first_reason = reason;
  }

  Report Finish() {
    rewriter_.folder().RemoveOrphans();
    for (size_t i = 0; i < fired_.size(); ++i) {
      if (fired_[i] > 0) report_.rules[index_.entries()[i].rule->info.name] += fired_[i];
    }
    std::vector<int64_t> counts(graph_.ops().size());
    for (NodeId node = graph_.first(); node; node = graph_.next(node))
      ++(OpOf(graph_, node) == Op::kOpaque ? report_.ops[TargetOf(graph_, node)]
                                           : counts[graph_.op(node).index]);
    for (OpId op{0}; op.index < counts.size(); ++op.index) {
      if (counts[op.index] > 0) report_.ops[graph_.ops()[op].name] += counts[op.index];
    }
    report_.nodes_after = graph_.num_nodes();
    return std::move(report_);
  }

 private:
  // Far more than rules that converge need: a few per node, and a few dozen to lower one.
  static constexpr int64_t kRewritesPerNode = 50;
  static constexpr int64_t kSpareRewrites = 10'000;
  // A loop is named by the rules of its last rewrites.
  static constexpr int64_t kLoopSample = 1000;

  struct State {
    bool queued : 1 = false;
    bool parked : 1 = false;
    // Untouched since the pass before, so only this pass's own rules can match.
    bool settled : 1 = false;
    // How many levels of users must be visited again because this node changed.
    uint8_t reach : 5 = 0;
  };

  State& StateOf(NodeId node) {
    if (node.index >= states_.size())
      states_.resize(graph_.node_id_limit() + graph_.node_id_limit() / 2);
    return states_[node.index];
  }

  void Push(NodeId node, int reach) {
    State& state = StateOf(node);
    state.reach = std::max<int>(state.reach, std::min(reach, kEndlessReach));
    if (!state.queued) worklist_.push_back(node);
    state.queued = true;
    state.settled = false;
  }

  // Later passes visit only the nodes that their new rules can match. The worklist is a stack,
  // so nodes come off in order, and a replacement is simplified before its users see it.
  void Seed(const std::vector<const Rule*>& rules, bool all) {
    std::vector<bool> wanted(graph_.ops().size(), all);
    for (const Rule* rule : rules) MarkOps(graph_.ops(), rule->roots[0], wanted);
    for (NodeId node = graph_.last(); node;) {
      // Erasing a node also erases operands, so the walk goes on from a node that stays.
      const NodeId after = graph_.next(node);
      if (all) rewriter_.EraseIfDead(node);
      if (graph_.erased(node)) {
        node = after ? graph_.previous(after) : graph_.last();
        continue;
      }
      if (wanted[graph_.op(node).index]) {
        const bool settled = !all && !StateOf(node).queued;
        Push(node, 0);
        StateOf(node).settled = settled;
      }
      node = graph_.previous(node);
    }
  }

  absl::Status Drain() {
    // Matches that failed for a distant reason are tried again once everything else has settled.
    // The direction alternates, so that a chain in which each frees the next takes few rounds.
    for (int64_t edits_before = edits_; !worklist_.empty(); edits_before = edits_) {
      while (!worklist_.empty()) {
        if (options_.max_rewrites && rewrites_ >= *options_.max_rewrites) return absl::OkStatus();
        if (rewrites_ > loop_limit_) return LoopError();
        const NodeId node = worklist_.back();
        worklist_.pop_back();
        if (!Visit(node)) return rewriter_.WhyGaveUp();
      }
      if (edits_ == edits_before) break;
      for (const NodeId node : std::exchange(parked_, {})) {
        StateOf(node).parked = false;
        Push(node, 0);
      }
    }
    return absl::OkStatus();
  }

  // Gives false if a rule gave up.
  bool Visit(NodeId node) {
    State& state = StateOf(node);
    const int reach = std::min<int>(state.reach, index_.DepthOf(graph_.op(node)));
    // Any edit may undo a distant reason for failing.
    const bool settled = state.settled && (!state.parked || edits_ == edits_before_pass_);
    state.queued = false;
    state.reach = 0;
    if (graph_.erased(node)) return true;
    if (reach > 0) PushUsers(node, reach);
    if (!settled) rewriter_.MergeTwin(node);
    if (graph_.erased(node)) return true;

    const bool kept = !protected_.empty() && protected_.contains(graph_.origin(node).rule);
    const bool is_users = !users_rules_.empty() && users_rules_.contains(graph_.origin(node).rule);
    for (const uint32_t candidate : index_.Find(graph_, node, settled ? first_new_ : 0)) {
      if (gates_[candidate].IsShut(rewriter_, node)) continue;
      const auto [rule, root] = index_.entries()[candidate];
      if (kept && rule->InPhase(Phase::kCanonicalize)) continue;
      // A user's rule may write a layer out on purpose, and would then do so again.
      if (is_users && rule->built_in && rule->InPhase(Phase::kRaise)) continue;
      if (rewriter_.TryRule(*rule, root, node)) {
        ++fired_[candidate];
        if (!graph_.erased(node)) Push(node, 0);
        return true;
      }
      if (rewriter_.gave_up()) return false;
      if (rewriter_.failed_far() && !StateOf(node).parked) {
        StateOf(node).parked = true;
        parked_.push_back(node);
      }
    }
    return true;
  }

  void PushUsers(NodeId node, int reach) {
    // A pattern can look through any number of views.
    if (reach < kEndlessReach && !IsView(OpOf(graph_, node))) --reach;
    for (int i = 0; i < graph_.num_results(node); ++i) {
      for (UseId use = graph_.first_use(graph_.result(node, i)); use; use = graph_.next_use(use)) {
        if (graph_.user(use)) Push(graph_.user(use), reach);
      }
    }
  }

  absl::Status LoopError() const {
    return absl::ResourceExhaustedError(
        Cat("no fixpoint after ", rewrites_,
            " rewrites, the limit for a graph of this size; these rules keep firing: ",
            Join(looping_)));
  }

  void NodeChanged(NodeId node) override {
    ++edits_;
    Push(node, kEndlessReach);
  }

  // Its old users see what they saw before. Visiting them at each merge would be quadratic.
  void NodeMerged(NodeId node) override {
    ++edits_;
    Push(node, 0);
  }

  void Refused(const Rule& rule, NodeId node, const absl::Status& why) override {
    if (!refused_.emplace(&rule, node).second) return;
    Refuse(rule.info.name, Cat(why.message()));
  }

  void WillRewrite(const Rewrite& rewrite) override {
    ++edits_;
    if (++rewrites_ > loop_limit_ - kLoopSample) looping_.insert(rewrite.rule.name);
    if (options_.on_rewrite) options_.on_rewrite(graph_, rewrite);
  }

  // The most that State::reach holds. It stands for "no limit", for very deep patterns.
  static constexpr int kEndlessReach = 31;

  Graph& graph_;
  const OptimizeOptions& options_;
  const int64_t loop_limit_;
  Rewriter rewriter_{graph_, *this, options_.evaluate_constants, options_.freeze};
  RuleIndex index_{graph_.ops()};
  uint32_t first_new_ = 0;      // the first of its entries that this pass added
  std::vector<int64_t> fired_;  // by entry of the index
  std::vector<Gate> gates_;     // likewise
  std::vector<State> states_;
  std::vector<NodeId> worklist_;
  std::vector<NodeId> parked_;
  int64_t rewrites_ = 0;
  int64_t edits_ = 0;
  int64_t edits_before_pass_ = 0;
  std::set<std::string> looping_;
  std::set<std::string_view> protected_;
  std::set<std::string_view> users_rules_;
  std::set<std::pair<const Rule*, NodeId>> refused_;
  Report report_;
};

}  // namespace

absl::StatusOr<Report> RunPhases(Graph& graph, const Registry& registry, Phase first, Phase last,
                                 const OptimizeOptions& given) {
  const OptimizeOptions options = OptionsFor(graph, given);
  GO_RETURN_IF_ERROR(AdoptOps(graph, registry.ops()));
  GO_RETURN_IF_ERROR(CheckGlobs(options, registry));
  GO_ASSIGN_OR_RETURN(const Recognition recognition, RecognizeDeclaredCalls(graph));
  Driver driver(graph, options);
  for (const auto& [target, reason] : recognition.refusals)
    driver.Refuse(Cat("op ", target), reason);
  std::vector<const Rule*> traced;
  for (const auto& rule : RegistryContents::Of(registry).rules) {
    if (!rule->traced || last == Phase::kLower || !WhyDisabled(rule->info, options).empty())
      continue;
    traced.push_back(rule.get());
    driver.Protect(*rule);
  }
  for (int number = static_cast<int>(first); number <= static_cast<int>(last); ++number) {
    const auto phase = static_cast<Phase>(number);
    std::vector<const Rule*> rules;
    for (const auto& rule : RegistryContents::Of(registry).rules) {
      if (rule->traced) continue;
      const auto already_active = [&](Phase other) { return other >= first && other < phase; };
      if (rule->InPhase(phase) && std::ranges::none_of(rule->info.phases, already_active) &&
          WhyDisabled(rule->info, options).empty()) {
        rules.push_back(rule.get());
      }
    }
    GO_RETURN_IF_ERROR(driver.RunPass(rules, phase == first));
    // The next phase would take the nodes that these look for.
    if (phase == Phase::kCanonicalize) GO_RETURN_IF_ERROR(driver.RunPass(traced, false));
  }
  return driver.Finish();
}

absl::StatusOr<Report> RunRules(Graph& graph, const std::vector<const Rule*>& rules,
                                const OptimizeOptions& options) {
  Driver driver(graph, options);
  GO_RETURN_IF_ERROR(driver.RunPass(rules, true));
  return driver.Finish();
}

absl::StatusOr<Report> Optimize(Graph& graph, const Registry& registry,
                                const OptimizeOptions& options) {
  GO_RETURN_IF_ERROR(CheckScalarRanges(graph));
  return RunPhases(graph, registry, Phase::kCanonicalize, Phase::kDecompose, options);
}

absl::StatusOr<Report> Lower(Graph& graph, const Registry& registry) {
  return RunPhases(graph, registry, Phase::kLower, Phase::kLower, {});
}

}  // namespace graphopt
