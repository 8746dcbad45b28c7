// The order in which tasks are given their steps, and so the order in which they run.
#pragma once

#include <vector>

#include "runtime/src/fuser/tasks.h"

namespace graphopt {

// Up to this size a launch costs more than its work, and memory is no concern.
inline constexpr int64_t kSmallElements = 4096;

inline bool IsSmall(const Buffer& buffer) { return buffer.size_bytes <= kSmallElements * 8; }

// The tasks that the results need, each after those that it needs. `reads` gives each task's
// buffers, and `in_family` is as FindFamilies() gives it.
//
// Large tasks keep the graph's order, which needs no more memory than running it node by node,
// except that one which frees more than it fills goes as soon as it can. Small tasks that lead to a
// large one go first, so that they never keep it from joining another, and the rest go last, where
// they join each other. A scalar waits until it is needed, so that it finds a kernel to ride in.
// A new state that nothing reads waits for the old one's readers, so that it can go over it.
std::vector<int> OrderTasks(const Graph& graph, const Interface& interface, const TaskList& list,
                            const std::vector<std::vector<int>>& reads,
                            const std::vector<bool>& in_family);

}  // namespace graphopt
