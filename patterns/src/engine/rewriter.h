// Makes every edit of a pass, and keeps the graph sound whatever a rule asks for.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "graphopt/patterns/optimize.h"
#include "ir/internal/core/lineage.h"
#include "patterns/src/engine/dependence.h"
#include "patterns/src/engine/evaluator.h"
#include "patterns/src/engine/folder.h"
#include "patterns/src/engine/matcher.h"
#include "patterns/src/engine/user_index.h"

namespace graphopt {

// While one exists, nothing else may edit the graph.
class Rewriter final : public FoldingMatch {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    // The node is new or has other operands. Later calls come for nodes to be visited sooner.
    virtual void NodeChanged(NodeId node) = 0;
    // The node has taken over the users of a twin. Each of those has been reported as changed.
    virtual void NodeMerged(NodeId node) = 0;
    // The rule's checks passed, but its replacement could not be used.
    virtual void Refused(const Rule& rule, NodeId node, const absl::Status& why) = 0;
    virtual void WillRewrite(const Rewrite& rewrite) = 0;
  };

  Rewriter(Graph& graph, Listener& listener, const ConstantEvaluator& evaluate, bool freeze)
      : graph_(graph), listener_(listener), folder_(graph, evaluate, freeze) {}

  Folder& folder() const override { return folder_; }

  // Rewrites at `node` if the rule matches there through that root. Otherwise changes nothing.
  bool TryRule(const Rule& rule, int root, NodeId node);
  // Whether the last TryRule() failed for a reason that an edit far from the node could undo.
  bool failed_far() const { return matcher_.failed_far() || evaluator_.asked_far; }
  // Whether the last TryRule() stopped at a limit, and so cannot tell if the rule matches.
  bool gave_up() const {
    return matcher_.gave_up() || evaluator_.steps > kMaxRuleSteps || std::ssize(added_) > kMaxNodes;
  }
  absl::Status WhyGaveUp() const;
  // Makes TryRule() say why it fails.
  void set_miss(NearestMiss* miss) { matcher_.miss = miss; }

  // As Match::Add(), but with the types of Graph::AddNodeAs(), and also for an op that is not pure.
  absl::StatusOr<NodeId> AddAs(OpId op, Args args, const ResultTypes& declared);

  // Erases a pure node without users, and then the nodes that this leaves so.
  void EraseIfDead(NodeId node);
  // Merges `node` with a node that computes the same, if there is one. The earlier stays.
  void MergeTwin(NodeId node);

 private:
  struct Replacement {
    ValueId from;
    ValueId to;
  };

  const Graph& graph() const override { return graph_; }
  const Arg& operator[](std::string_view name) const override;
  std::span<const NodeId> nodes() const override { return matcher_.nodes(); }
  bool DependsOn(ValueId value, ValueId source) const override;
  bool explaining() const override { return matcher_.miss != nullptr; }
  void Explain(std::string reason) const override { explanation_ = std::move(reason); }
  absl::StatusOr<Arg> Add(OpId op, Args args) override;

  bool PassesChecks();
  std::string WhyNot(const Statement& check, const absl::Status& status);
  bool Replace();
  absl::Status Build();
  absl::Status PairWithRoots(const Args& values);
  NodeId MatchedDraw() const;
  absl::Status KeepDraw();
  absl::Status KeepOrderOfCollectives();
  absl::Status RestoreOrder();
  void Commit();
  void ReplaceUses(ValueId from, ValueId to, Change change);
  std::string_view Sources();
  std::string Label(ValueId value) const;

  Graph& graph_;
  Listener& listener_;
  mutable Folder folder_;
  UserIndex users_{graph_};
  mutable Dependence dependence_{graph_};
  Matcher matcher_{graph_, users_};
  Evaluator evaluator_{*this};

  // Of the match in progress.
  const Rule* rule_ = nullptr;
  std::vector<Arg> storage_;
  std::span<Arg> frame_;                       // the start of storage_
  std::vector<std::pair<NodeId, int>> roots_;  // with the result that each picks
  NodeId first_root_;
  NodeId draw_;  // the matched draw of random numbers, while it is being replaced
  std::vector<NodeId> added_;
  std::vector<Replacement> replacements_;
  mutable std::string explanation_;
  std::string sources_;
  std::vector<NodeId> doomed_;
};

}  // namespace graphopt
