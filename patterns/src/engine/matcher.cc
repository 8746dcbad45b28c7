#include "patterns/src/engine/matcher.h"

#include <algorithm>
#include <utility>

#include "ir/internal/formats/formats.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/support/status.h"
#include "patterns/src/language/analysis.h"

namespace graphopt {
namespace {

using Kind = Pattern::Kind;

// What the top of a pattern demands, in a few words.
std::string Summary(const Pattern& pattern, const OpTable& ops) {
  std::vector<std::string> parts;
  switch (pattern.kind) {
    case Kind::kLiteral: return ToString(pattern.literal);
    case Kind::kCall:
      return Cat(pattern.result > 0 ? Cat("result ", pattern.result, " of ") : "",
                 pattern.op       ? ops[pattern.op].short_name
                 : pattern.any_op ? "a pure op"
                                  : "a pointwise op");
    case Kind::kEach:
    case Kind::kAll: return Summary(pattern.children[0], ops);
    case Kind::kEither:
      for (const Pattern& child : pattern.children) {
        const std::string part = Summary(child, ops);
        if (std::ranges::count(parts, part) == 0) parts.push_back(part);
      }
      return Join(parts, " or ");
    default: return "another value";
  }
}

// A default id, unless `list` is all the results of one node, in order.
ValueId FirstOfAllResults(const Graph& graph, const Arg& list) {
  if (list.kind() != Arg::Kind::kValues || list.values().empty()) return {};
  const NodeId node = graph.producer(list.values()[0]);
  if (!node || graph.num_results(node) != std::ssize(list.values())) return {};
  for (int i = 0; i < graph.num_results(node); ++i) {
    if (list.values()[i] != graph.result(node, i)) return {};
  }
  return list.values()[0];
}

bool IsViewResult(const Graph& graph, ValueId value) {
  return value && graph.producer(value) && IsView(OpOf(graph, graph.producer(value)));
}

bool IsLeaf(const Pattern& pattern) {
  return pattern.kind == Kind::kAny || pattern.kind == Kind::kName ||
         pattern.kind == Kind::kLiteral;
}

}  // namespace

bool Matcher::Run(const Rule& rule, int root, NodeId node, absl::FunctionRef<bool()> accept) {
  rule_ = &rule;
  accept_ = &accept;
  // A try that fails leaves nothing bound.
  if (matched_) std::ranges::fill(bindings_, Subject());
  if (bindings_.size() < rule.names.size()) bindings_.resize(rule.names.size());
  roots_.resize(rule.roots.size());
  if (matched_) std::ranges::fill(roots_, NodeId());
  if (std::exchange(has_siblings_, false)) siblings_.clear();
  if (siblings_.size() < roots_.size()) siblings_.resize(roots_.size());
  Pop(0);
  steps_ = 0;
  dispatches_ = 0;
  failed_far_ = false;
  matched_ = SolveRoot(root, node);
  return matched_;
}

void Matcher::CopyBindings(std::span<Arg> frame) const {
  for (size_t slot = 0; slot < rule_->names.size(); ++slot) {
    const Subject& subject = bindings_[slot];
    if (subject.other != nullptr) {
      frame[slot] = *subject.other;
    } else if (subject.value) {
      frame[slot] = subject.value;
    } else if (!frame[slot].is_none()) {
      frame[slot] = Arg();
    }
  }
}

[[gnu::flatten]] void Matcher::Push(NodeId node, const Pattern& pattern) {
  nodes_.push_back(node);
  sharing_.push_back(pattern.sharing);
}

void Matcher::Pop(size_t size) {
  nodes_.erase(nodes_.begin() + size, nodes_.end());
  sharing_.erase(sharing_.begin() + size, sharing_.end());
}

bool Matcher::Solve(const Goal* goal) {
  if (goal == nullptr) return SolveOtherRoots();
  if (goal->child >= 0) {
    return goal->pattern->kind == Kind::kAll
               ? SolveAll(*goal, goal->child)
               : SolveArguments(*goal->pattern, goal->next, goal->place, goal->child);
  }
  if (goal->then != nullptr) return (*goal->then)();
  ++steps_;
  const bool matched = Dispatch(*goal->pattern, goal->subject, goal->next, goal->place);
  --steps_;
  return matched;
}

bool Matcher::Dispatch(const Pattern& pattern, Subject subject, const Goal* next, Place place) {
  if (++dispatches_ > kMaxRuleSteps) return false;
  switch (pattern.kind) {
    case Kind::kAny:
    case Kind::kName:
    case Kind::kLiteral: return SolveLeaf(pattern, subject, next, place);
    case Kind::kCall: return SolveCall(pattern, subject, next, place);
    case Kind::kAll: return SolveAll({&pattern, subject, next, place}, 0);
    case Kind::kEither: return SolveEither(pattern, subject, next, place);
    case Kind::kDType:
    case Kind::kShape: return SolveType({&pattern, subject, next, place});
    case Kind::kList: return SolveList({&pattern, subject, next, place});
    case Kind::kRest: return Dispatch(pattern.children[0], subject, next, place);
    case Kind::kViews: return SolveViews({&pattern, subject, next, place});
    case Kind::kEach: return SolveEach({&pattern, subject, next, place});
  }
  return false;
}

// Matches the children of a kAll, from `child` on. Here and among arguments, a run of leaves takes
// a loop and no stack, since it leaves no choice to come back to.
bool Matcher::SolveAll(const Goal& goal, int child) {
  const std::span<const Pattern> children = goal.pattern->children;
  const Mark mark = Here();
  for (; child < std::ssize(children); ++child) {
    const Pattern& pattern = children[child];
    const Subject subject{goal.subject.value, goal.subject.other};
    ++steps_;
    if (!IsLeaf(pattern)) {
      const Goal rest{goal.pattern, subject, goal.next, goal.place, child + 1};
      return Leave(mark,
                   Dispatch(pattern, subject, rest.child < std::ssize(children) ? &rest : goal.next,
                            goal.place));
    }
    ++dispatches_;
    if (!MatchLeaf(pattern, subject, goal.place)) return Leave(mark, false);
  }
  return Leave(mark, Solve(goal.next));
}

// From `child` on. `first` is the argument that the first child takes, which is number 0 or 1.
bool Matcher::SolveArguments(const Pattern& call, const Goal* next, Place first, int child) {
  const std::span<const Pattern> children = call.children;
  const Mark mark = Here();
  for (; child < std::ssize(children); ++child) {
    const Pattern& pattern = children[child];
    if (pattern.kind == Kind::kAny) continue;
    const Place place{first.owner, child < 2 ? child ^ first.position : child};
    const Subject subject{graph_.value_arg(place.owner, place.position),
                          graph_.constant_arg(place.owner, place.position)};
    const bool is_list = !subject.value && subject.other == nullptr;
    ++steps_;
    if (is_list || !IsLeaf(pattern)) {
      const Goal rest{&call, {}, next, first, child + 1};
      if (rest.child < std::ssize(children)) next = &rest;
      if (!is_list) return Leave(mark, Dispatch(pattern, subject, next, place));
      const Arg list = graph_.arg(place.owner, place.position);
      return Leave(mark, Dispatch(pattern, {{}, &list}, next, place));
    }
    ++dispatches_;
    if (!MatchLeaf(pattern, subject, place)) return Leave(mark, false);
  }
  return Leave(mark, Solve(next));
}

bool Matcher::SolveEither(const Pattern& either, Subject subject, const Goal* next, Place place) {
  // If no alternative gets anywhere, this names them all.
  if (miss != nullptr) FailAt(either, subject, place);
  const NodeId node = subject.value ? graph_.producer(subject.value) : NodeId{};
  for (const Pattern& child : either.children) {
    if (node && child.kind == Kind::kCall && child.op && child.op != graph_.op(node)) {
      ++dispatches_;
    } else if (Dispatch(child, subject, next, place)) {
      return true;
    }
  }
  return false;
}

bool Matcher::SolveLeaf(const Pattern& leaf, Subject subject, const Goal* next, Place place) {
  const Mark mark = Here();
  return MatchLeaf(leaf, subject, place) && Leave(mark, Solve(next));
}

// GCC inlines little of its own accord in a unit as large as the engine, hence the attributes.
[[gnu::always_inline]] inline bool Matcher::MatchLeaf(const Pattern& leaf, Subject subject,
                                                      Place place) {
  if (leaf.kind == Kind::kAny) return true;
  const Subject wanted =
      leaf.kind == Kind::kName ? bindings_[leaf.slot] : Subject{{}, &leaf.literal};
  if (!wanted.value && wanted.other == nullptr) {
    bindings_[leaf.slot] = subject;
    if (bound_ == std::ssize(trail_)) trail_.resize(2 * trail_.size() + 1);
    trail_[bound_++] = leaf.slot;
    return true;
  }
  const bool same = wanted.value
                        ? wanted.value == subject.value
                        : subject.other != nullptr && SameValue(*wanted.other, *subject.other);
  return same || (miss != nullptr && FailAt(leaf, subject, place));
}

// For a subject that is not what the top of `pattern` demands.
[[gnu::cold]] bool Matcher::FailAt(const Pattern& pattern, Subject subject, Place place) {
  return Fail([&] {
    const bool is_list = !subject.value && subject.other->kind() == Arg::Kind::kValues;
    return Mismatch(
        {&pattern, subject, nullptr, place},
        pattern.kind == Kind::kName
            ? Cat(rule_->names[pattern.slot], ", which is ", Describe(bindings_[pattern.slot]))
            : Cat(is_list && pattern.kind == Kind::kCall ? "all the results, in order, of " : "",
                  Summary(pattern, graph_.ops())));
  });
}

// Undoes the bindings made since `mark`, unless `matched`, which it gives.
[[gnu::always_inline]] inline bool Matcher::Leave(Mark mark, bool matched) {
  steps_ = mark.steps;
  for (; bound_ > mark.bound; --bound_) {
    if (!matched) bindings_[trail_[bound_ - 1]] = {};
  }
  return matched;
}

bool Matcher::SolveType(const Goal& goal) {
  if (!goal.subject.value) return Fail([&] { return Mismatch(goal, "a tensor"); });
  const TensorType& type = graph_.type(goal.subject.value);
  const Arg part = goal.pattern->kind == Kind::kDType ? Arg(type.dtype) : Arg(type.shape);
  return Dispatch(goal.pattern->children[0], {{}, &part}, goal.next, goal.place);
}

bool Matcher::SolveList(const Goal& goal) {
  const Arg* list = goal.subject.other;
  const bool ints = list != nullptr && list->kind() == Arg::Kind::kInts;
  if (!ints && (list == nullptr || list->kind() != Arg::Kind::kValues)) {
    return Fail([&] { return Mismatch(goal, "a list"); });
  }
  const std::vector<Pattern>& patterns = goal.pattern->children;
  const bool open = std::ranges::count(patterns, Kind::kRest, &Pattern::kind) > 0;
  const int64_t fixed = std::ssize(patterns) - (open ? 1 : 0);
  const int64_t spare = (ints ? std::ssize(list->ints()) : std::ssize(list->values())) - fixed;
  if (spare < 0 || (spare > 0 && !open)) {
    return Fail([&] { return Mismatch(goal, Cat(open ? "at least " : "", fixed, " items")); });
  }
  Args items(patterns.size());
  absl::InlinedVector<Goal, 4> goals(patterns.size());
  for (int64_t i = 0, at = 0; i < std::ssize(patterns); ++i) {
    if (patterns[i].kind != Kind::kRest) {
      items[i] = ints ? Arg(list->ints()[at]) : Arg(list->values()[at]);
      ++at;
    } else {
      items[i] =
          ints ? Arg(Ints(list->ints().begin() + at, list->ints().begin() + at + spare))
               : Arg(std::vector(list->values().begin() + at, list->values().begin() + at + spare));
      at += spare;
    }
    const Subject subject =
        items[i].is_value() ? Subject{items[i].value()} : Subject{{}, &items[i]};
    goals[i] = {&patterns[i], subject, i + 1 < std::ssize(patterns) ? &goals[i + 1] : goal.next,
                goal.place};
  }
  return Solve(goals.empty() ? goal.next : goals.data());
}

// Tries the deepest value first, so that a name inside binds what lies behind all the views.
bool Matcher::SolveViews(const Goal& goal) {
  const size_t size = nodes_.size();
  Subject subject = goal.subject;
  while (IsViewResult(graph_, subject.value)) {
    Push(graph_.producer(subject.value), *goal.pattern);
    subject.value = graph_.operand(nodes_.back(), 0);
  }
  while (!Dispatch(goal.pattern->children[0], subject, goal.next, goal.place)) {
    if (nodes_.size() == size) return false;
    Pop(nodes_.size() - 1);
    subject = nodes_.size() == size ? goal.subject : Subject{graph_.operand(nodes_.back(), 0)};
  }
  return true;
}

bool Matcher::SolveCall(const Pattern& call, Subject subject, const Goal* next, Place place) {
  const ValueId value = subject.value     ? subject.value
                        : call.result < 0 ? FirstOfAllResults(graph_, *subject.other)
                                          : ValueId{};
  const NodeId node = value ? graph_.producer(value) : NodeId{};
  const bool fits =
      node &&
      (call.op ? graph_.op(node) == call.op
               : (call.any_op || graph_.op_def(node).pointwise) && graph_.op_def(node).pure) &&
      value.index - graph_.result(node).index == static_cast<uint32_t>(std::max(call.result, 0));
  if (!fits) return miss != nullptr && FailAt(call, subject, place);

  const size_t size = nodes_.size();
  Push(node, call);
  if (SolveArguments(call, next, {node, 0}, 0)) return true;
  const auto commutes = call.op ? graph_.op_def(node).commutes : nullptr;
  if (commutes != nullptr && graph_.value_arg(node, 0) != graph_.value_arg(node, 1) &&
      commutes(graph_, node) && SolveArguments(call, next, {node, 1}, 0)) {
    return true;
  }
  Pop(size);
  return false;
}

// Whether the node has what that root picks, and no other root has taken it.
bool Matcher::IsFree(int root, NodeId node) const {
  const int result = rule_->roots[root].result;
  if (std::max(result, 0) >= graph_.num_results(node)) return false;
  // Replacing a result that nobody uses would change nothing, for ever.
  if (result >= 0 && graph_.num_uses(graph_.result(node, result)) == 0) return false;
  for (size_t other = 0; other < roots_.size(); ++other) {
    if (!roots_[other]) continue;
    const int picked = rule_->roots[other].result;
    if ((result < 0 || picked < 0 || picked == result) &&
        std::ranges::count(NodesOfRoot(other), node) > 0)
      return false;
  }
  return true;
}

bool Matcher::SolveRoot(int root, NodeId node) {
  if (!IsFree(root, node)) return false;
  const int result = rule_->roots[root].result;
  roots_[root] = node;
  ++steps_;
  const bool matched =
      Dispatch(rule_->roots[root].pattern, {graph_.result(node, std::max(result, 0))}, nullptr, {});
  --steps_;
  if (matched) return true;
  roots_[root] = {};
  return false;
}

// Finds one more root by climbing from the least used tensor that it shares with the match so far.
bool Matcher::SolveOtherRoots() {
  if (std::ranges::all_of(roots_, &NodeId::operator bool)) return Finish();
  int root = -1;
  int link = -1;
  for (int i = 0; i < std::ssize(roots_); ++i) {
    if (roots_[i]) continue;
    for (const int slot : rule_->roots[i].links) {
      const ValueId value = bindings_[slot].value;
      if (!value || (link >= 0 && graph_.num_uses(value) >= graph_.num_uses(bindings_[link].value)))
        continue;
      root = i;
      link = slot;
    }
  }
  if (root < 0) return Fail([] { return std::string("the roots share no tensor"); }, 1);

  const Pattern& pattern = rule_->roots[root].pattern;
  std::vector<ValueId> found;
  Climb(pattern, link, bindings_[link].value, found);
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
  for (const ValueId value : found) {
    if (graph_.producer(value) && SolveRoot(root, graph_.producer(value))) return true;
  }
  return Fail(
      [&] {
        return Cat("no ", Summary(pattern, graph_.ops()),
                   " of the pattern's form is computed from ", rule_->names[link], ", which is ",
                   miss->names[bindings_[link].value.index]);
      },
      1);
}

void Matcher::Climb(const Pattern& pattern, int slot, ValueId value, std::vector<ValueId>& found) {
  if (pattern.kind == Kind::kName) return found.push_back(value);
  const size_t first = found.size();
  for (const Pattern& child : pattern.children) {
    if (!AlwaysBinds(child, slot)) continue;
    Climb(child, slot, value, found);
    if (pattern.kind != Kind::kEither) break;
  }
  UserIndex::Nodes users;
  if (pattern.kind == Kind::kCall) {
    for (size_t i = first; i < found.size(); ++i) users_.AppendUsers(found[i], pattern.op, users);
    found.resize(first);
    for (const NodeId user : users) {
      if (std::max(pattern.result, 0) < graph_.num_results(user))
        found.push_back(graph_.result(user, std::max(pattern.result, 0)));
    }
  }
  for (size_t i = first; pattern.kind == Kind::kViews && i < found.size(); ++i) {
    users.clear();
    for (OpId op{0}; IsPrimaryOp(OpOf(op)); ++op.index) {
      if (IsView(OpOf(op))) users_.AppendUsers(found[i], op, users);
    }
    for (const NodeId user : users) {
      for (int result = 0; result < graph_.num_results(user); ++result)
        found.push_back(graph_.result(user, result));
    }
  }
}

bool Matcher::Finish() {
  // Only the items of a list, and siblings, can be so many that a scan is slow.
  constexpr size_t kManyNodes = 64;
  std::vector<NodeId> sorted;
  if (nodes_.size() > kManyNodes) {
    sorted = nodes_;
    std::ranges::sort(sorted);
  }
  const auto is_matched = [&](NodeId node) {
    return sorted.empty() ? std::ranges::count(nodes_, node) > 0
                          : std::ranges::binary_search(sorted, node);
  };
  const auto is_sibling = [&](NodeId node) {
    const auto earlier = [&](NodeId a, NodeId b) { return graph_.ComesBefore(a, b); };
    return has_siblings_ && std::ranges::any_of(siblings_, [&](const auto& siblings) {
             return std::ranges::binary_search(siblings, node, earlier);
           });
  };
  for (size_t i = 0; i < nodes_.size(); ++i) {
    const bool shared = sharing_[i] == Pattern::Sharing::kAsTheRuleSays
                            ? rule_->info.shared
                            : sharing_[i] == Pattern::Sharing::kShared;
    if (shared || std::ranges::count(roots_, nodes_[i]) > 0 || is_sibling(nodes_[i])) continue;
    for (int result = 0; result < graph_.num_results(nodes_[i]); ++result) {
      const ValueId value = graph_.result(nodes_[i], result);
      for (UseId use = graph_.first_use(value); use; use = graph_.next_use(use)) {
        const NodeId user = graph_.user(use);
        if (is_matched(user)) continue;
        failed_far_ = true;
        return Fail(
            [&] {
              return Cat(miss->names[value.index], " is also ",
                         user ? Cat("used by ", PrintNode(graph_, user, miss->names))
                              : "a result of the graph",
                         ", and the rule does not let it be shared");
            },
            1);
      }
    }
  }
  return (*accept_)();
}

std::string Matcher::Describe(Subject subject) const {
  if (!subject.value)
    return subject.other->kind() == Arg::Kind::kValues ? "a list of tensors"
                                                       : ToString(*subject.other);
  const NodeId node = graph_.producer(subject.value);
  return node ? PrintNode(graph_, node, miss->names)
              : Cat("the input ", miss->names[subject.value.index]);
}

std::string Matcher::Mismatch(const Goal& goal, const std::string& expected) const {
  std::string found = Cat("expected ", expected, ", found ", Describe(goal.subject));
  const auto [owner, position] = goal.place;
  if (!owner) return found;
  return Cat("'", graph_.op_def(owner).params[position].name, "' of ",
             miss->names[graph_.result(owner).index], ": ", found);
}

}  // namespace graphopt
