#include "runtime/src/fuser/order.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <tuple>
#include <utility>

namespace graphopt {
namespace {

class Orderer {
 public:
  Orderer(const Graph& graph, const TaskList& list, const std::vector<std::vector<int>>& reads)
      : graph_(graph), list_(list), nodes_(list.tasks.size()), buffers_(list.buffers.size()) {
    for (size_t i = 0; i < nodes_.size(); ++i) {
      nodes_[i].reads = {reads[i].begin(), reads[i].end()};
      for (const int buffer : nodes_[i].reads)
        nodes_[i].needs.insert(list.writers[buffer].begin(), list.writers[buffer].end());
      nodes_[i].needs.insert(list.tasks[i].after.begin(), list.tasks[i].after.end());
    }
  }

  std::vector<int> Run(const Interface& interface, const std::vector<bool>& in_family) {
    Classify();
    DelayNewStates(interface);
    for (int task = 0; task < std::ssize(nodes_); ++task) {
      if (nodes_[task].needed && nodes_[task].needs.empty()) Offer(task);
    }
    std::vector<int> scalars;
    // These need no kernel to ride in, so they go last unless something needs them.
    std::vector<int> bundled;
    while (!ready_.empty()) {
      const int task = std::get<int>(ready_.extract(ready_.begin()).value());
      if (nodes_[task].done) continue;
      // Each would otherwise follow the last small task, and hold back the next.
      if (nodes_[task].urgency == Urgency::kTrailing)
        std::ranges::for_each(std::exchange(scalars, {}), [&](int scalar) { Emit(scalar); });
      if (nodes_[task].urgency == Urgency::kScalar) {
        (in_family[task] ? bundled : scalars).push_back(task);
      } else {
        Emit(task);
      }
      Finish(task);
    }
    for (const int scalar : scalars) Emit(scalar);
    for (const int scalar : bundled) Emit(scalar);
    return std::move(order_);
  }

 private:
  enum class Urgency : uint8_t { kScalar, kLeading, kFreeing, kLarge, kTrailing };

  struct Node {
    std::set<int> reads;
    std::set<int> needs;
    std::vector<int> needed_by;
    size_t needs_met = 0;
    bool needed = false;
    bool leads = false;  // to a large task
    Urgency urgency = Urgency::kLarge;
    int64_t level = 0;
    bool done = false;
    bool emitted = false;
    int rank = -1;  // in an order in which each follows its needs
  };
  struct Use {
    std::set<int> readers;  // that are not done
    bool filled = false;
  };

  int64_t Numel(int task) const { return Product(list_.tasks[task].shape); }

  // The tasks' own order, but that what one needs from later on comes just before it.
  std::vector<int> Rank() {
    std::vector<int> ranked;
    std::vector<std::pair<int, bool>> stack;  // and whether its needs are above it
    for (int task = static_cast<int>(nodes_.size()); task-- > 0;) stack.emplace_back(task, false);
    while (!stack.empty()) {
      const auto [task, expanded] = stack.back();
      stack.pop_back();
      if (nodes_[task].rank >= 0) continue;
      if (expanded) {
        nodes_[task].rank = static_cast<int>(ranked.size());
        ranked.push_back(task);
        continue;
      }
      stack.emplace_back(task, true);
      for (const int before : std::views::reverse(nodes_[task].needs))
        stack.emplace_back(before, false);
    }
    return ranked;
  }

  void Classify() {
    for (const int task : {list_.verdict, list_.last_host_call}) {
      if (task >= 0) nodes_[task].needed = true;
    }
    for (const int buffer : list_.results) {
      for (const int writer : list_.writers[buffer]) nodes_[writer].needed = true;
    }
    const auto small = [&](int buffer) { return IsSmall(list_.buffers[buffer]); };
    for (const std::vector<int> ranked = Rank(); const int task : std::views::reverse(ranked)) {
      Node& node = nodes_[task];
      const Task& own = list_.tasks[task];
      if (!node.needed) continue;
      // A library's operands that outlive the run do not bear on when it should run.
      const auto negligible = [&](int buffer) {
        return small(buffer) || (own.work && TemporaryBytes(buffer) == 0);
      };
      if (task == list_.verdict) {
        node.urgency = Urgency::kScalar;
      } else if (own.work && std::holds_alternative<HostCall>(*own.work)) {
        // A collective and its wait stay where the program has them, with other work between.
        node.urgency = Urgency::kLarge;
      } else if (Numel(task) <= kSmallElements && std::ranges::all_of(node.reads, negligible) &&
                 std::ranges::all_of(own.buffers, small)) {
        node.urgency = Numel(task) == 1 && !own.reduction && !own.work ? Urgency::kScalar
                       : node.leads                                    ? Urgency::kLeading
                                                                       : Urgency::kTrailing;
      }
      for (const int buffer : node.reads) buffers_[buffer].readers.insert(task);
      for (const int before : node.needs) {
        nodes_[before].needed = true;
        nodes_[before].leads |= node.leads || node.urgency == Urgency::kLarge;
        nodes_[before].needed_by.push_back(task);
      }
    }
  }

  // Nothing waits for a task that is made to wait, so this forms no cycle.
  void DelayNewStates(const Interface& interface) {
    std::map<int, int> states;  // by task
    for (size_t i = 0; i < interface.results.size(); ++i) {
      const int state = interface.results[i].written_to;
      for (const int writer : list_.writers[list_.results[i]]) {
        if (state >= 0 && nodes_[writer].needed_by.empty() &&
            (nodes_[writer].urgency == Urgency::kLarge || list_.tasks[writer].work))
          states[writer] = state;
      }
    }
    for (const auto& [writer, state] : states) {
      for (const int reader : buffers_[state].readers) {
        if (!states.contains(reader) && nodes_[writer].needs.insert(reader).second)
          nodes_[reader].needed_by.push_back(writer);
      }
    }
  }

  int64_t TemporaryBytes(int buffer) const {
    const Buffer& own = list_.buffers[buffer];
    return own.kind == Buffer::Kind::kTemporary ? own.size_bytes : 0;
  }

  bool FreesMemory(int task) const {
    int64_t freed = 0;
    for (const int buffer : nodes_[task].reads)
      freed += buffers_[buffer].readers.size() == 1 ? TemporaryBytes(buffer) : 0;
    for (const int buffer : list_.tasks[task].buffers)
      freed -= buffers_[buffer].filled ? 0 : TemporaryBytes(buffer);
    return freed > kSmallElements * 8;
  }

  // Small tasks go by the number of steps that must come before, so that those which could share
  // one are near.
  void Offer(int task) {
    const Node& node = nodes_[task];
    if (node.urgency == Urgency::kLarge) {
      ready_.emplace(FreesMemory(task) ? Urgency::kFreeing : Urgency::kLarge, 0, 0, task);
    } else {
      ready_.emplace(node.urgency, node.level, -Numel(task), task);
    }
  }

  bool MayShareAKernel(int first, int second) const {
    const Task& task = list_.tasks[first];
    if (task.work || nodes_[first].urgency == Urgency::kScalar) return !task.work;
    if (list_.tasks[second].work || Numel(first) != Numel(second)) return false;
    if (!task.reduction) return true;
    const int64_t rows = graph_.type(task.label).numel();
    return Numel(first) <= kMaxReusedRow * rows ||
           (list_.long_rows && IsReusableLongRow(rows, Numel(first) / rows, Numel(first) / rows));
  }

  void Finish(int task) {
    Node& node = nodes_[task];
    node.done = true;
    for (const int buffer : list_.tasks[task].buffers) buffers_[buffer].filled = true;
    for (const int buffer : node.reads) {
      std::set<int>& readers = buffers_[buffer].readers;
      readers.erase(task);
      if (readers.size() != 1) continue;
      if (const Node& last = nodes_[*readers.begin()]; last.needs_met == last.needs.size())
        Offer(*readers.begin());
    }
    for (const int next : node.needed_by) {
      Node& user = nodes_[next];
      user.level = std::max(user.level, node.level + (MayShareAKernel(task, next) ? 0 : 1));
      if (++user.needs_met == user.needs.size()) Offer(next);
    }
  }

  // With the scalars that have waited for it.
  void Emit(int task) {
    std::vector<int> waiting;
    const auto add = [&](int one) {
      if (!std::exchange(nodes_[one].emitted, true)) waiting.push_back(one);
    };
    add(task);
    for (size_t seen = 0; seen < waiting.size(); ++seen)
      std::ranges::for_each(nodes_[waiting[seen]].needs, add);
    std::ranges::sort(waiting, {}, [&](int one) { return nodes_[one].rank; });
    order_.insert(order_.end(), waiting.begin(), waiting.end());
  }

  const Graph& graph_;
  const TaskList& list_;
  std::vector<Node> nodes_;
  std::vector<Use> buffers_;
  std::set<std::tuple<Urgency, int64_t, int64_t, int>> ready_;
  std::vector<int> order_;
};

}  // namespace

std::vector<int> OrderTasks(const Graph& graph, const Interface& interface, const TaskList& list,
                            const std::vector<std::vector<int>>& reads,
                            const std::vector<bool>& in_family) {
  return Orderer(graph, list, reads).Run(interface, in_family);
}

}  // namespace graphopt
