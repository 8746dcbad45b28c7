// Makes one kernel of some tasks.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "runtime/src/fuser/tasks.h"

namespace graphopt {

struct BuiltKernel {
  Kernel kernel;
  std::vector<int> buffers;  // the plan's, by the kernel's own numbers
  std::vector<int> read;
  std::vector<int> written;
};

struct BuildOutcome {
  // Absent if the tasks cannot share a kernel, or should not.
  std::optional<BuiltKernel> built;
  // If even one task alone cannot be built: a value whose elements no strides can reach from it,
  // and which must be stored first.
  ValueId obstacle = {};
  // If the kernel goes by a guess (guesses.h): the one that must follow it at once.
  std::optional<BuiltKernel> second = {};
};

// The tasks are in order. All have as many elements as the first, or as an earlier one reduces to,
// or just one. With `live` given, writes to the buffers that it leaves out are dropped.
BuildOutcome BuildKernel(const Graph& graph, const TaskList& list, std::span<const int> tasks,
                         const std::vector<bool>* live = nullptr);

// scheduler.cc

// Drops dead work, merges and orders the dims, and picks the schedule. With `picky`, gives
// false for a kernel that would run badly, as it always does for one that no schedule can run.
bool ScheduleKernel(Kernel& kernel, const std::vector<bool>* live, bool picky, bool long_rows);

// Calls `visit` on each access of the kernel that has strides.
template <typename F>
void ForEachAccess(Kernel& kernel, const F& visit) {
  for (Instr& instr : kernel.instrs) {
    if (instr.ReadsMemory() || instr.primitive == Primitive::kIndex) visit(instr.access);
  }
  for (Store& store : kernel.stores) visit(store.access);
  for (Reduction& reduction : kernel.reductions) {
    for (Reduction::Output& output : reduction.outputs) visit(output.access);
  }
}

}  // namespace graphopt
