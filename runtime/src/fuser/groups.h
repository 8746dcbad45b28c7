// Gathers tasks into the groups that become steps.
#pragma once

#include <optional>
#include <vector>

#include "runtime/src/fuser/kernel_builder.h"

namespace graphopt {

struct Group {
  std::vector<int> tasks;  // none if they have moved to a later group
  int64_t numel = 0;
  bool constant = false;
  int64_t bytes_read = 0;
  // Whether a later group uses what it writes.
  bool awaited = false;
};

// Groups run in the order in which they were opened. The arguments must outlive this, and may grow.
class Grouper {
 public:
  // `reads` gives each task's buffers, and `constant` says which buffers are made during setup.
  // `in_family` is as FindFamilies() gives it.
  Grouper(const Graph& graph, const TaskList& list, const std::vector<std::vector<int>>& reads,
          const std::vector<bool>& constant, const std::vector<bool>& in_family);

  // Puts a task in a group from `first` on that will have it, or else in a new one. The tasks that
  // it needs must have been placed.
  void Place(int task, int first = 0);

  const std::vector<Group>& groups() const { return groups_; }
  // Or -1.
  int GroupOf(int task) const { return task < std::ssize(group_of_) ? group_of_[task] : -1; }

 private:
  int end() const { return static_cast<int>(groups_.size()); }
  std::vector<int> Candidates(int task, int first, bool may_delay) const;
  std::optional<int64_t> BytesRead(const std::vector<int>& tasks) const;
  bool IsWorthJoining(int task, int group, int64_t bytes_read, int64_t bytes_saved) const;
  int Delay(int group);
  void Add(int task, int group);

  const Graph& graph_;
  const TaskList& list_;
  const std::vector<std::vector<int>>& reads_;
  const std::vector<bool>& constant_;
  const std::vector<bool>& in_family_;
  std::vector<Group> groups_;
  std::vector<int> group_of_;            // by task
  std::vector<std::vector<int>> users_;  // by buffer: the fused tasks that read or write it
};

}  // namespace graphopt
