// One pattern for each item of a list, or for each of any number of siblings.
//
// The first item settles the names that all share, and so is matched in every way. Each other takes
// the first way that fits, which keeps the time linear and the stack flat.
#include <algorithm>

#include "ir/internal/support/status.h"
#include "patterns/src/engine/matcher.h"

namespace graphopt {

struct Matcher::Item {
  ValueId value;
  Args bound;  // to each of the names that are new for each item
};

bool Matcher::SolveEach(const Goal& goal) {
  const Arg* list = goal.subject.other;
  if (list != nullptr && (list->kind() != Arg::Kind::kValues || list->values().empty()))
    return Fail([&] { return Mismatch(goal, "a list of at least one tensor"); });
  const ValueId first = list != nullptr ? list->values()[0] : goal.subject.value;
  // An alternative may stand where a tensor does, and only a root has siblings.
  if (list == nullptr && goal.place.owner) return Fail([&] { return Mismatch(goal, "a list"); });
  const auto go_on = [&] { return SolveOtherItems(goal, first); };
  const absl::FunctionRef<bool()> then = go_on;
  const Goal rest{.then = &then};
  const Goal item{goal.pattern->children.data(), {first}, &rest, goal.place};
  return Solve(&item);
}

// Those that the least used of the shared tensors leads to, but for the first sibling.
std::vector<ValueId> Matcher::PossibleSiblings(int root) {
  int link = -1;
  for (const int slot : rule_->roots[root].links) {
    const ValueId value = bindings_[slot].value;
    if (value && (link < 0 || graph_.num_uses(value) < graph_.num_uses(bindings_[link].value)))
      link = slot;
  }
  std::vector<ValueId> found;
  if (link >= 0) Climb(rule_->roots[root].pattern, link, bindings_[link].value, found);
  std::erase_if(found, [&](ValueId value) { return !IsFree(root, graph_.producer(value)); });
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
  return found;
}

bool Matcher::SolveOtherItems(const Goal& goal, ValueId first) {
  const Pattern& each = *goal.pattern;
  const auto is_this = [&](const Root& root) { return &root.pattern == &each; };
  const auto root =
      static_cast<int>(std::ranges::find_if(rule_->roots, is_this) - rule_->roots.begin());
  const Arg* list = goal.subject.other;
  const std::vector<ValueId> others =
      list != nullptr ? std::vector(list->values().begin() + 1, list->values().end())
                      : PossibleSiblings(root);
  const std::vector<Subject> with_first = bindings_;
  std::vector<Subject> shared = bindings_;
  for (size_t i = 1; i < each.children.size(); i += 2) shared[each.children[i].slot] = {};

  std::vector<Item> items;
  ValueId current = first;
  const auto take = [&] {
    // A shared name that the first item left unbound, in an alternative, is None for all.
    for (int slot = 0; slot < std::ssize(shared); ++slot) {
      if ((bindings_[slot].value != shared[slot].value ||
           bindings_[slot].other != shared[slot].other) &&
          !IsNameOfItem(each, slot))
        return Fail([&] { return Cat("only some items bind ", rule_->names[slot]); });
    }
    Item& item = items.emplace_back(Item{current, {}});
    for (size_t i = 1; i < each.children.size(); i += 2) {
      const auto& [value, other] = bindings_[each.children[i].slot];
      item.bound.push_back(value ? Arg(value) : other != nullptr ? *other : Arg());
    }
    return true;
  };
  const absl::FunctionRef<bool()> then = take;
  const Goal taken{.then = &then};

  const size_t size = nodes_.size();
  bool fits = take();
  for (size_t i = 0; fits && i < others.size(); ++i) {
    std::ranges::copy(shared, bindings_.begin());
    current = others[i];
    const Goal item{each.children.data(), {current}, &taken, goal.place};
    fits = Solve(&item) || list == nullptr;
  }
  std::ranges::copy(shared, bindings_.begin());
  if (list == nullptr) {
    std::ranges::sort(items, [&](const Item& a, const Item& b) {
      return graph_.ComesBefore(graph_.producer(a.value), graph_.producer(b.value));
    });
    for (const Item& item : items) siblings_[root].push_back(graph_.producer(item.value));
    has_siblings_ = true;
  }
  if (fits && !gave_up() && SolveListsOfItems(goal, items)) return true;
  if (list == nullptr) siblings_[root].clear();
  std::ranges::copy(with_first, bindings_.begin());
  Pop(size);
  return false;
}

bool Matcher::SolveListsOfItems(const Goal& goal, const std::vector<Item>& items) {
  const std::vector<Pattern>& parts = goal.pattern->children;
  std::vector<Arg> lists(parts.size() / 2);
  std::vector<Goal> goals(lists.size());
  const Goal* next = goal.next;
  for (size_t i = 0; i < lists.size(); ++i) {
    const Pattern& pattern = parts[2 * i + 2];
    if (pattern.kind == Pattern::Kind::kAny) continue;
    Ints ints;
    std::vector<ValueId> values;
    for (const Item& item : items) {
      if (item.bound[i].is_value()) values.push_back(item.bound[i].value());
      if (item.bound[i].kind() == Arg::Kind::kInt) ints.push_back(item.bound[i].integer());
    }
    if (std::max(ints.size(), values.size()) != items.size()) {
      return Fail([&] {
        return Cat(rule_->names[parts[2 * i + 1].slot],
                   " must be a tensor in all items, or an integer in all");
      });
    }
    lists[i] = values.empty() ? Arg(std::move(ints)) : Arg(std::move(values));
    goals[i] = {&pattern, {{}, &lists[i]}, next, goal.place};
    next = &goals[i];
  }
  return Solve(next);
}

}  // namespace graphopt
