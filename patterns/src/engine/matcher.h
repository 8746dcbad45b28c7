// Matches a rule's pattern at a node, by backtracking.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "ir/internal/core/limits.h"
#include "patterns/internal/rule.h"
#include "patterns/src/engine/user_index.h"

namespace graphopt {

// While explaining: the failure that came furthest.
struct NearestMiss {
  // What each matched node adds to `progress`. Steps within a node add less.
  static constexpr int kProgressOfNode = 1000;

  const std::vector<std::string>& names;  // UniqueNames() of the graph
  int progress = -1;
  std::string reason = {};
  bool whole = false;  // the pattern matched, and something else failed
};

// A failed match allocates and formats nothing, unless `miss` is set.
class Matcher {
 public:
  Matcher(const Graph& graph, UserIndex& users) : graph_(graph), users_(users) {}

  // Calls `accept` for each way in which `rule` matches with `node` as the root of that number,
  // until it returns true. Only then may `accept` have edited the graph.
  bool Run(const Rule& rule, int root, NodeId node, absl::FunctionRef<bool()> accept);

  // These describe the match during `accept`.
  void CopyBindings(std::span<Arg> frame) const;
  std::span<const NodeId> roots() const { return roots_; }
  // The nodes that the root of that number matched: its own, or all siblings, in the graph's order.
  std::span<const NodeId> NodesOfRoot(size_t root) const {
    return siblings_[root].empty() ? roots().subspan(root, 1) : siblings_[root];
  }
  std::span<const NodeId> nodes() const { return nodes_; }

  // Whether the last Run() met a failure that an edit far from the node could undo.
  bool failed_far() const { return failed_far_; }
  // Whether it stopped at the limit on steps.
  bool gave_up() const { return dispatches_ > kMaxRuleSteps; }

  // Records why a match failed, `extra` steps after the pattern as matched so far. Gives false.
  template <typename F>
  bool Fail(const F& describe, int extra = 0) {
    if (miss != nullptr && progress() + extra > miss->progress) {
      miss->progress = progress() + extra;
      miss->reason = describe();
      miss->whole = extra > 0;
    }
    return false;
  }

  NearestMiss* miss = nullptr;

 private:
  // What a pattern is matched against: a value, or else a constant or a list.
  struct Subject {
    ValueId value;
    const Arg* other = nullptr;
  };
  // Whose argument a subject is.
  struct Place {
    NodeId owner;
    int position = 0;
  };
  // The work that is left. Goals live on the stack, so backtracking is returning.
  struct Goal {
    const Pattern* pattern = nullptr;
    Subject subject = {};
    const Goal* next = nullptr;
    Place place = {};
    // If not negative, the goal is the rest of SolveAll() or SolveArguments(), from this child on.
    int child = -1;
    // If set, the goal is only that this gives true.
    const absl::FunctionRef<bool()>* then = nullptr;
  };

  // What backtracking returns to.
  struct Mark {
    int bound;
    int steps;
  };

  Mark Here() const { return {bound_, steps_}; }
  bool Leave(Mark mark, bool matched);
  int progress() const {
    return static_cast<int>(nodes_.size()) * NearestMiss::kProgressOfNode + steps_;
  }
  bool Solve(const Goal* goal);
  // These take the parts of a goal, which then stay in registers.
  bool Dispatch(const Pattern& pattern, Subject subject, const Goal* next, Place place);
  bool SolveCall(const Pattern& call, Subject subject, const Goal* next, Place place);
  bool SolveArguments(const Pattern& call, const Goal* next, Place first, int child);
  bool SolveEither(const Pattern& either, Subject subject, const Goal* next, Place place);
  bool SolveLeaf(const Pattern& leaf, Subject subject, const Goal* next, Place place);
  bool MatchLeaf(const Pattern& leaf, Subject subject, Place place);
  bool FailAt(const Pattern& pattern, Subject subject, Place place);
  bool SolveAll(const Goal& goal, int child);
  bool SolveType(const Goal& goal);
  bool SolveList(const Goal& goal);
  bool SolveViews(const Goal& goal);
  bool IsFree(int root, NodeId node) const;
  bool SolveRoot(int root, NodeId node);
  bool SolveOtherRoots();
  bool Finish();

  // matcher_items.cc
  struct Item;
  bool SolveEach(const Goal& goal);
  bool SolveOtherItems(const Goal& goal, ValueId first);
  std::vector<ValueId> PossibleSiblings(int root);
  bool SolveListsOfItems(const Goal& goal, const std::vector<Item>& items);

  void Push(NodeId node, const Pattern& pattern);
  void Pop(size_t size);
  // Appends the values that `pattern` may match, given that its name `slot` is `value`.
  void Climb(const Pattern& pattern, int slot, ValueId value, std::vector<ValueId>& found);

  std::string Describe(Subject subject) const;
  std::string Mismatch(const Goal& goal, const std::string& expected) const;

  const Graph& graph_;
  UserIndex& users_;
  const Rule* rule_ = nullptr;
  const absl::FunctionRef<bool()>* accept_ = nullptr;
  std::vector<Subject> bindings_;
  std::vector<int> trail_;  // starts with the `bound_` slots that the goals in hand have bound
  int bound_ = 0;
  std::vector<NodeId> roots_;
  std::vector<std::vector<NodeId>> siblings_;  // by root
  bool has_siblings_ = false;
  std::vector<NodeId> nodes_;
  std::vector<Pattern::Sharing> sharing_;  // beside nodes_
  int steps_ = 0;
  int64_t dispatches_ = 0;
  bool failed_far_ = false;
  bool matched_ = false;
};

}  // namespace graphopt
