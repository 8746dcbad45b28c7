#include "runtime/src/fuser/groups.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "runtime/src/fuser/order.h"

namespace graphopt {
namespace {

constexpr size_t kMaxTasksPerKernel = 24;
// Keep planning linear in the size of the graph.
constexpr int kGroupsSearched = 256;
constexpr size_t kUsersSearched = 64;
constexpr size_t kJoinsTried = 6;
// Work that moves by up to this many steps does not hold its memory much longer.
constexpr int kNearGroups = 8;

bool IsFill(const Task& task) { return !task.base && task.source < 0; }

}  // namespace

Grouper::Grouper(const Graph& graph, const TaskList& list,
                 const std::vector<std::vector<int>>& reads, const std::vector<bool>& constant,
                 const std::vector<bool>& in_family)
    : graph_(graph),
      list_(list),
      reads_(reads),
      constant_(constant),
      in_family_(in_family),
      users_(list.buffers.size()) {}

// Those that share data with the task come first. One before `first` would have to be delayed.
std::vector<int> Grouper::Candidates(int task, int first, bool may_delay) const {
  const Task& own = list_.tasks[task];
  const int64_t numel = Product(own.shape);
  std::vector<int> found;
  const auto consider = [&](int index) {
    const Group& group = groups_[index];
    if (found.size() < kJoinsTried && !group.tasks.empty() && !list_.tasks[group.tasks[0]].work &&
        group.constant == constant_[own.buffers[0]] && group.tasks.size() < kMaxTasksPerKernel &&
        std::ranges::count(found, index) == 0) {
      found.push_back(index);
    }
  };
  // Of the groups that it could join only to save a launch.
  const bool bundled = task < std::ssize(in_family_) && in_family_[task];
  const int oldest = bundled ? end() : std::max(first, end() - kGroupsSearched);
  if (numel == 1 && !own.reduction) {
    for (int index = end(); index-- > oldest;) consider(index);
    return found;
  }
  std::set<int> sharing;
  for (const int buffer : reads_[task]) {
    if (list_.buffers[buffer].size_bytes < numel / 2) continue;
    for (const int user : users_[buffer] | std::views::reverse | std::views::take(kUsersSearched)) {
      const int64_t points = groups_[group_of_[user]].numel;
      // It follows a reduction's results, or what has followed those.
      const Task& other = list_.tasks[user];
      const bool per_row = !own.reduction && points > numel &&
                           (other.reduction || Product(other.shape) == numel) &&
                           std::ranges::count(other.buffers, buffer) > 0;
      if (points == numel || per_row) sharing.insert(group_of_[user]);
    }
  }
  for (const int index : sharing) {
    if (index >= first) consider(index);
  }
  for (const int index : sharing) {
    if (may_delay && !groups_[index].awaited && index >= end() - kNearGroups) consider(index);
  }
  for (int index = oldest; (numel <= kSmallElements || IsFill(own)) && index < end(); ++index) {
    if (groups_[index].numel == numel) consider(index);
  }
  return found;
}

std::optional<int64_t> Grouper::BytesRead(const std::vector<int>& tasks) const {
  const std::optional<BuiltKernel> built = BuildKernel(graph_, list_, tasks).built;
  // A kernel computes again what it writes itself. If the writer goes piece by piece, that can lead
  // to a buffer that none of the tasks waits for.
  const auto is_awaited = [&](int buffer) {
    return std::ranges::any_of(
        tasks, [&](int task) { return std::ranges::count(reads_[task], buffer) > 0; });
  };
  if (!built || !std::ranges::all_of(built->read, is_awaited)) return std::nullopt;
  return LeastTraffic(built->kernel).bytes_read;
}

// A task that runs earlier holds its result for longer, which the loads that it saves must pay for.
// Tasks that each take a part of a buffer could together hold many times its size.
bool Grouper::IsWorthJoining(int task, int group, int64_t bytes_read, int64_t bytes_saved) const {
  int64_t bytes_held = 0;
  for (const int index : list_.tasks[task].buffers) {
    const Buffer& buffer = list_.buffers[index];
    if (buffer.kind == Buffer::Kind::kTemporary && !IsSmall(buffer))
      bytes_held += buffer.size_bytes;
  }
  const int64_t numel = Product(list_.tasks[task].shape);
  if (bytes_held == 0 || group == end() - 1 || numel < groups_[group].numel) return true;
  if (group < end() - kNearGroups) {
    int64_t whole_bytes = 0;
    for (const int index : std::set(reads_[task].begin(), reads_[task].end()))
      whole_bytes += list_.buffers[index].size_bytes;
    // A small buffer, as of scales, may be read in part.
    return bytes_saved >= bytes_held * 3 / 4 && bytes_read >= whole_bytes - whole_bytes / 64;
  }
  return bytes_saved >= numel / 2 || IsFill(list_.tasks[task]);
}

int Grouper::Delay(int group) {
  Group moved = std::exchange(groups_[group], {});
  for (const int task : moved.tasks) group_of_[task] = end();
  groups_.push_back(std::move(moved));
  return end() - 1;
}

void Grouper::Add(int task, int group) {
  groups_[group].tasks.push_back(task);
  group_of_.resize(list_.tasks.size(), -1);
  group_of_[task] = group;
  if (list_.tasks[task].work) return;
  for (const int buffer : reads_[task]) users_[buffer].push_back(task);
  for (const int buffer : list_.tasks[task].buffers) users_[buffer].push_back(task);
}

void Grouper::Place(int task, int first) {
  const Task& own = list_.tasks[task];
  const bool may_delay = first == 0 && own.after.empty();
  std::vector<int> needs;
  for (const int buffer : reads_[task])
    needs.insert(needs.end(), list_.writers[buffer].begin(), list_.writers[buffer].end());
  for (const int before : needs) first = std::max(first, group_of_[before]);
  for (const int before : own.after) {
    needs.push_back(before);
    first = std::max(first, group_of_[before] + 1);
  }

  const int64_t alone = own.work ? 0 : BytesRead({task}).value_or(0);
  int chosen = -1;
  for (const int index : own.work ? std::vector<int>{} : Candidates(task, first, may_delay)) {
    std::vector<int> together = groups_[index].tasks;
    together.push_back(task);
    const std::optional<int64_t> bytes = BytesRead(together);
    if (!bytes) continue;
    const int64_t saved = groups_[index].bytes_read + alone - *bytes;
    if (index < first ? saved <= 0 : !IsWorthJoining(task, index, alone, saved)) continue;
    chosen = index < first ? Delay(index) : index;
    groups_[chosen].bytes_read = *bytes;
    break;
  }
  if (chosen < 0) {
    chosen = end();
    groups_.push_back({{}, Product(own.shape), constant_[own.buffers[0]], alone});
  }
  Add(task, chosen);
  for (const int before : needs) groups_[group_of_[before]].awaited |= group_of_[before] != chosen;
}

}  // namespace graphopt
