#include "patterns/src/engine/rewriter.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <ranges>
#include <set>
#include <utility>

#include "ir/internal/core/graph_internals.h"
#include "ir/internal/core/limits.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/draws.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/sizes/size_expr.h"
#include "patterns/src/engine/size_probes.h"

namespace graphopt {
namespace {

bool IsDead(const Graph& graph, NodeId node, NodeId replaced_draw) {
  if (!node || graph.erased(node)) return false;
  for (int i = 0; i < graph.num_results(node); ++i) {
    if (graph.num_uses(graph.result(node, i)) > 0) return false;
  }
  return graph.op_def(node).pure || node == replaced_draw;
}

}  // namespace

bool Rewriter::TryRule(const Rule& rule, int root, NodeId node) {
  rule_ = &rule;
  added_.clear();
  evaluator_.steps = 0;
  evaluator_.asked_far = false;
  evaluator_.symbolic = HasSymbolicSizes(graph_);
  return matcher_.Run(rule, root, node, [this] { return PassesChecks() && Replace(); });
}

absl::Status Rewriter::WhyGaveUp() const {
  return std::ssize(added_) > kMaxNodes
             ? AboveLimit(Cat("the replacement of ", rule_->info.name), kMaxNodes, "nodes")
             : AboveLimit(Cat("one try of ", rule_->info.name), kMaxRuleSteps, "steps");
}

const Arg& Rewriter::operator[](std::string_view name) const {
  static const Arg* const kNone = new Arg;
  const auto found = std::ranges::find(rule_->names, name);
  return found == rule_->names.end() ? *kNone : frame_[found - rule_->names.begin()];
}

// The rule's name for a value, or else the graph's.
std::string Rewriter::Label(ValueId value) const {
  const auto bound = std::ranges::find(frame_, Arg(value));
  return bound != frame_.end() ? rule_->names[bound - frame_.begin()]
                               : matcher_.miss->names[value.index];
}

bool Rewriter::DependsOn(ValueId value, ValueId source) const {
  const bool depends = dependence_.DependsOn(value, source);
  if (!depends || !explaining()) return depends;
  std::vector<std::string> steps;
  for (const ValueId step : FindPath(graph_, source, value))
    steps.push_back(matcher_.miss->names[step.index]);
  constexpr int kShownAtEachEnd = 4;
  if (const int64_t hidden = std::ssize(steps) - 2 * int64_t{kShownAtEachEnd}; hidden > 1) {
    steps.erase(steps.begin() + kShownAtEachEnd + 1, steps.end() - kShownAtEachEnd);
    steps[kShownAtEachEnd] = Cat("(", hidden, " more)");
  }
  Explain(Cat(Label(value), " depends on ", Label(source), " through ", Join(steps, " → ")));
  return true;
}

absl::StatusOr<Arg> Rewriter::Add(OpId op, Args args) {
  if (!op || op.index >= graph_.ops().size()) return Invalid("unknown op");
  if (!graph_.ops()[op].pure) return Invalid("a rule cannot add an op that is not pure");
  if (gave_up()) return WhyGaveUp();
  GO_ASSIGN_OR_RETURN(const NodeId node, graph_.AddNode(op, std::move(args), first_root_));
  added_.push_back(node);
  if (!graph_.op_def(node).pure && !MatchedDraw())
    return Invalid("a rule cannot add an op that draws random numbers");
  if (graph_.num_results(node) == 1) return Arg(graph_.result(node));
  std::vector<ValueId> results(graph_.num_results(node));
  for (int i = 0; i < std::ssize(results); ++i) results[i] = graph_.result(node, i);
  return Arg(std::move(results));
}

absl::StatusOr<NodeId> Rewriter::AddAs(OpId op, Args args, const ResultTypes& declared) {
  GO_ASSIGN_OR_RETURN(const NodeId node, graph_.AddNodeAs(op, std::move(args), declared));
  graph_.MoveBefore(node, first_root_);
  added_.push_back(node);
  return node;
}

// A check that cannot be evaluated is false. If a limit is why, that is a refusal too.
bool Rewriter::PassesChecks() {
  if (storage_.size() < rule_->names.size()) storage_.resize(rule_->names.size());
  frame_ = std::span(storage_).first(rule_->names.size());
  matcher_.CopyBindings(frame_);
  evaluator_.building = false;
  int step = 1;
  for (const Statement& check : rule_->checks) {
    ++step;
    explanation_.clear();
    absl::StatusOr<bool> passed = true;
    if (check.slots.empty()) {
      passed = evaluator_.Test(check.expr, frame_);
    } else if (absl::Status status = evaluator_.Let(check, frame_); !status.ok()) {
      passed = std::move(status);
    }
    if (absl::IsResourceExhausted(passed.status()) && !gave_up())
      listener_.Refused(*rule_, matcher_.roots()[0], passed.status());
    if (!passed.ok() || !*passed)
      return matcher_.Fail([&] { return WhyNot(check, passed.status()); }, step);
  }
  if (!rule_->extra_check) return true;
  explanation_.clear();
  evaluator_.asked_far = true;
  const std::optional<std::string> sizes =
      SizesWhereFalse(graph_, frame_, [&] { return rule_->extra_check(*this); });
  return !sizes || matcher_.Fail(
                       [&] {
                         return Cat("extra_check is false", sizes->empty() ? "" : " at ", *sizes,
                                    explanation_.empty() ? "" : ": ", explanation_);
                       },
                       step + 1);
}

std::string Rewriter::WhyNot(const Statement& check, const absl::Status& status) {
  if (!check.reason.empty()) return check.reason;
  if (!status.ok()) return Cat("cannot evaluate '", check.text, "': ", status.message());
  return explanation_.empty() ? evaluator_.WhyFalse(check.expr, frame_) : explanation_;
}

bool Rewriter::Replace() {
  roots_.clear();
  for (size_t root = 0; root < rule_->roots.size(); ++root) {
    for (const NodeId node : matcher_.NodesOfRoot(root)) {
      if (roots_.empty() || graph_.ComesBefore(node, first_root_)) first_root_ = node;
      roots_.emplace_back(node, rule_->roots[root].result);
    }
  }
  added_.clear();
  replacements_.clear();
  absl::Status status = Build();
  if (status.ok()) status = KeepDraw();
  if (status.ok()) status = KeepOrderOfCollectives();
  if (status.ok()) status = RestoreOrder();
  if (status.ok()) {
    Commit();
    return true;
  }
  draw_ = {};
  for (const NodeId node : std::views::reverse(added_)) {
    dependence_.Forget(node);
    graph_.Erase(node);
  }
  // A replacement that symbolic sizes leave open is no fault of the rule.
  if (!absl::IsOutOfRange(status) || !HasSymbolicSizes(graph_))
    listener_.Refused(*rule_, first_root_, status);
  return matcher_.Fail([&] { return Cat("the replacement is refused: ", status.message()); },
                       static_cast<int>(rule_->checks.size()) + 3);
}

absl::Status Rewriter::Build() {
  evaluator_.building = true;
  for (const Statement& let : rule_->lets) GO_RETURN_IF_ERROR(evaluator_.Let(let, frame_));
  Args values;
  for (const Expr& expr : rule_->replacements) {
    GO_ASSIGN_OR_RETURN(Arg value, evaluator_.Evaluate(expr, frame_));
    if (value.kind() == Arg::Kind::kValues) {
      values.insert(values.end(), value.values().begin(), value.values().end());
    } else {
      values.push_back(std::move(value));
    }
  }
  return PairWithRoots(values);
}

// None keeps a result as it is, and may also stand for one that this node does not have.
absl::Status Rewriter::PairWithRoots(const Args& values) {
  size_t next = 0;
  for (const auto& [node, picked] : roots_) {
    for (int i = std::max(picked, 0); i < (picked < 0 ? graph_.num_results(node) : picked + 1);
         ++i) {
      if (next == values.size())
        return Invalid("it gives ", values.size(), " values for more results");
      const ValueId from = graph_.result(node, i);
      const Arg& to = values[next++];
      if (to.is_none() || to == from) continue;
      if (!to.is_value()) return Invalid("it gives ", to, " for a tensor");
      if (graph_.type(to.value()) != graph_.type(from)) {
        // The graph's guards may make two expressions equal.
        if (graph_.type(to.value()).dtype == graph_.type(from).dtype &&
            Evaluate(graph_.type(to.value()).shape) == Evaluate(graph_.type(from).shape))
          return absl::OutOfRangeError(
              Cat(graph_.type(to.value()), " is not provably ", graph_.type(from)));
        return Invalid("it gives ", graph_.type(to.value()), " in place of ", graph_.type(from));
      }
      if (graph_.num_uses(from) > 0) replacements_.push_back({from, to.value()});
    }
  }
  if (!std::all_of(values.begin() + next, values.end(), std::mem_fn(&Arg::is_none))) {
    return Invalid("it gives ", values.size(), " values for ", next, " results");
  }
  return replacements_.empty() ? Invalid("it changes nothing") : absl::OkStatus();
}

NodeId Rewriter::MatchedDraw() const {
  const auto draw = std::ranges::find_if(
      matcher_.nodes(), [&](NodeId node) { return DrawsRandomNumbers(graph_, node); });
  return draw == matcher_.nodes().end() ? NodeId{} : *draw;
}

// A new draw stands for the one that was matched, which goes. So every draw keeps its turn.
absl::Status Rewriter::KeepDraw() {
  draw_ = MatchedDraw();
  if (!draw_) return absl::OkStatus();
  const auto draws = [&](NodeId node) { return DrawsRandomNumbers(graph_, node); };
  if (std::ranges::count_if(matcher_.nodes(), draws) != 1 ||
      std::ranges::count_if(added_, draws) != 1)
    return Invalid("it must put one draw of random numbers in the place of one");
  if (!graph_.ComesBefore(draw_, first_root_)) return Invalid("it would change the order of draws");
  for (NodeId node = graph_.next(draw_); node != added_[0]; node = graph_.next(node)) {
    if (!graph_.op_def(node).pure && OpOf(graph_, node) != Op::kAssertScalar)
      return Invalid("it would change the order of draws");
  }
  return absl::OkStatus();
}

// A new collective stands for those that were matched, so it must pass no other on its way from
// their place. It moves up if it can.
absl::Status Rewriter::KeepOrderOfCollectives() {
  const auto is_collective = [&](NodeId node) { return IsCollective(graph_, node); };
  if (std::ranges::none_of(added_, is_collective)) return absl::OkStatus();
  std::vector<NodeId> places;
  std::ranges::copy_if(matcher_.nodes(), std::back_inserter(places), is_collective);
  if (places.empty()) return absl::OkStatus();
  const auto earlier = [&](NodeId a, NodeId b) { return graph_.ComesBefore(a, b); };
  const NodeId start = std::min(std::ranges::min(places, earlier), first_root_, earlier);
  for (const NodeId node : added_) {
    for (int i = 0; i < graph_.num_operands(node); ++i) {
      const NodeId source = graph_.producer(graph_.operand(node, i));
      if (source && std::ranges::count(added_, source) == 0) places.push_back(source);
    }
  }
  const NodeId needed = std::ranges::max(places, earlier);
  const NodeId end = graph_.next(std::max(needed, first_root_, earlier));
  for (NodeId node = start; node != end; node = graph_.next(node)) {
    if (!is_collective(node) || std::ranges::count(matcher_.nodes(), node) > 0 ||
        std::ranges::count(added_, node) > 0)
      continue;
    if (!earlier(needed, node)) return Invalid("it would change the order of collectives");
    for (const NodeId added : added_) {
      dependence_.Forget(added);
      graph_.MoveBefore(added, node);
    }
    break;
  }
  return absl::OkStatus();
}

// The new nodes stand before the first root. If they need a value that comes later, they move
// behind it, and so does everything before it that depends on a replaced value.
absl::Status Rewriter::RestoreOrder() {
  const auto is_replaced = [&](ValueId value) {
    return std::ranges::count(replacements_, value, &Replacement::from) > 0;
  };
  std::vector<ValueId> late;
  const auto need = [&](ValueId value) {
    const NodeId node = graph_.producer(value);
    if (node && !graph_.ComesBefore(node, first_root_)) late.push_back(value);
  };
  for (const Replacement& replacement : replacements_) need(replacement.to);
  for (const NodeId node : added_) {
    for (int i = 0; i < graph_.num_operands(node); ++i) need(graph_.operand(node, i));
  }
  if (late.empty()) return absl::OkStatus();
  if (draw_) return Invalid("it would move an op that is not pure");
  if (std::ranges::any_of(late, is_replaced)) return Invalid("it uses a value that it replaces");

  evaluator_.asked_far = true;
  const auto earlier = [&](NodeId a, NodeId b) { return graph_.ComesBefore(a, b); };
  const NodeId last = graph_.producer(
      std::ranges::max(late, earlier, [&](ValueId value) { return graph_.producer(value); }));
  std::set<NodeId> dependent;
  std::vector<ValueId> pending;
  pending.reserve(replacements_.size());
  for (const Replacement& replacement : replacements_) pending.push_back(replacement.from);
  while (!pending.empty()) {
    const ValueId value = pending.back();
    pending.pop_back();
    if (std::ranges::count(late, value) > 0) return Invalid("it would form a cycle");
    for (UseId use = graph_.first_use(value); use; use = graph_.next_use(use)) {
      const NodeId user = graph_.user(use);
      if (!user || graph_.ComesBefore(last, user) || !dependent.insert(user).second) continue;
      if (!graph_.op_def(user).pure) return Invalid("it would move an op that is not pure");
      if (IsCollective(graph_, user)) return Invalid("it would move a collective");
      for (int i = 0; i < graph_.num_results(user); ++i) pending.push_back(graph_.result(user, i));
    }
  }
  std::vector<NodeId> moved(dependent.begin(), dependent.end());
  std::ranges::sort(moved, earlier);
  moved.insert(moved.begin(), added_.begin(), added_.end());
  const NodeId before = graph_.next(last);
  for (const NodeId node : moved) {
    dependence_.Forget(node);
    graph_.MoveBefore(node, before);
  }
  return absl::OkStatus();
}

// The source lines of the matched nodes, each once. The next call overwrites them.
std::string_view Rewriter::Sources() {
  // Keeps the text short when rewrites feed one another down a long chain.
  constexpr size_t kMaxLines = 8;
  constexpr std::string_view kSeparator = ", ";
  const auto earlier = [](std::string_view a, std::string_view b) {
    return a.size() != b.size() ? a.size() < b.size() : a < b;
  };
  std::array<std::string_view, kMaxLines> lines;
  size_t count = 0;
  for (const NodeId node : matcher_.nodes()) {
    const std::string_view source = graph_.origin(node).source;
    for (size_t start = 0; !source.empty() && start <= source.size() && count < kMaxLines;) {
      const std::string_view line = source.substr(start, source.find(kSeparator, start) - start);
      start += line.size() + kSeparator.size();
      size_t place = count;
      while (place > 0 && earlier(line, lines[place - 1])) --place;
      if (place > 0 && line == lines[place - 1]) continue;
      for (size_t i = count++; i > place; --i) lines[i] = lines[i - 1];
      lines[place] = line;
    }
  }
  if (count <= 1) return lines[0];
  sources_ = lines[0];
  for (size_t i = 1; i < count; ++i) Append(sources_, kSeparator, lines[i]);
  return sources_;
}

void Rewriter::Commit() {
  if (!added_.empty()) {
    const std::string_view sources = Sources();
    for (const NodeId node : added_) graph_.SetOrigin(node, {sources, rule_->info.name});
  }
  listener_.WillRewrite({rule_->info, matcher_.nodes(), added_});
  const bool only_lowers = rule_->info.phases.size() == 1 && rule_->InPhase(Phase::kLower);
  Change change = rule_->info.respells || only_lowers ? Change::kNone : Change::kImproved;
  if (Lineage* lineage = EditLineage(graph_)) {
    for (const NodeId node : matcher_.nodes()) change = std::max(change, lineage->ChangeOf(node));
    // Whoever fuses into a kernel must not get the old calls back in silence.
    const auto is_declared = [&](NodeId node) { return DeclarationOf(graph_, node) != nullptr; };
    if (std::ranges::any_of(added_, is_declared) ||
        std::ranges::any_of(matcher_.nodes(), is_declared))
      change = Change::kRequired;
    // A permute at the end of a replacement may move on, and the improvement must not go with it.
    for (const NodeId node : added_) {
      if (change == Change::kImproved && !IsView(OpOf(graph_, node))) lineage->Mark(node, change);
    }
  }
  for (const auto [from, to] : replacements_) ReplaceUses(from, to, change);
  for (const NodeId node : std::views::reverse(added_)) {
    for (int i = 0; i < graph_.num_operands(node); ++i)
      users_.NoteUse(node, graph_.operand(node, i));
    listener_.NodeChanged(node);
  }
  for (const NodeId node : std::views::reverse(added_)) EraseIfDead(node);
  for (const auto& [node, picked] : roots_) EraseIfDead(node);
  draw_ = {};
}

void Rewriter::ReplaceUses(ValueId from, ValueId to, Change change) {
  for (UseId use = graph_.first_use(from); use; use = graph_.next_use(use)) {
    const NodeId user = graph_.user(use);
    if (!user) continue;
    dependence_.Forget(user);
    users_.NoteUse(user, to);
    listener_.NodeChanged(user);
  }
  Lineage* lineage = EditLineage(graph_);
  if (lineage != nullptr) lineage->cause = change;
  graph_.ReplaceUses(from, to);
  if (lineage != nullptr) lineage->cause = Change::kRequired;
}

[[gnu::flatten]] void Rewriter::EraseIfDead(NodeId node) {
  if (!IsDead(graph_, node, draw_)) return;
  doomed_.push_back(node);
  while (!doomed_.empty()) {
    const NodeId next = doomed_.back();
    doomed_.pop_back();
    if (!IsDead(graph_, next, draw_)) continue;
    dependence_.Forget(next);
    graph_.Erase(next);
    for (int i = 0; i < graph_.num_operands(next); ++i)
      doomed_.push_back(graph_.producer(graph_.operand(next, i)));
  }
}

void Rewriter::MergeTwin(NodeId node) {
  const bool may_merge = graph_.op_def(node).pure && DeclarationOf(graph_, node) == nullptr;
  NodeId twin = may_merge ? users_.FindTwin(node) : NodeId{};
  if (!twin) return;
  if (graph_.ComesBefore(twin, node)) std::swap(twin, node);
  for (int i = 0; i < graph_.num_results(node); ++i)
    ReplaceUses(graph_.result(twin, i), graph_.result(node, i), Change::kNone);
  EraseIfDead(twin);
  // It may have more twins, and results that had no use may now match a root.
  listener_.NodeMerged(node);
}

}  // namespace graphopt
