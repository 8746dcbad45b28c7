// The work of a graph, cut at the values that must be in memory.
#pragma once

#include <optional>
#include <vector>

#include "ir/internal/core/views.h"
#include "runtime/internal/interface.h"
#include "runtime/src/plan/checks.h"
#include "runtime/src/plan/plan.h"

namespace graphopt {

// A row of up to this many elements is still in the cache when a second pass comes to it.
inline constexpr int64_t kMaxReusedRow = 16 * int64_t{1024};

// Where the target reuses long rows, so is a longer one, such as a channel of a batch of images. It
// must fit the last cache, lie in runs that stream well, and leave a row for every thread.
inline bool IsReusableLongRow(int64_t rows, int64_t columns, int64_t run) {
  return rows >= 16 && columns > kMaxReusedRow && columns <= 256 * int64_t{1024} && run >= 512;
}

// What is to be fused.
struct Job {
  const Graph& graph;
  const Interface& interface;
  const Checks& checks;
  const PlanOptions& options;
};

// Computes a value, from whatever is in memory, and stores it or reduces it. Or it is `work`.
struct Task {
  // Takes an element's number in `from` to its number in the next value, or to its address.
  struct Link {
    StridedView view;
    ValueId from;
  };

  // What is computed, element by element in its own order. With none, the task copies the buffer
  // `source`, or else stores the constant `fill`.
  ValueId base;
  int source = -1;
  Arg fill = {};
  Ints shape = {};
  std::vector<Link> route = {};
  // What is stored, or reduced to, in order of results.
  DType dtype = DType::kF32;
  std::vector<int> buffers = {};
  // Whether this gives `base` its own buffer, and so must compute it and not load it.
  bool defines_base = false;
  // Tasks whose steps must come before this one's, though it reads nothing of theirs.
  std::vector<int> after = {};
  // If it only copies a buffer, so that the next task can write over a part of the copy: that one.
  int carries = -1;

  std::optional<Reduction::Kind> reduction = {};
  double correction = 0;

  // What is not fused and so is a step of its own, and all the buffers of that step.
  std::optional<Work> work = {};
  std::vector<int> work_buffers = {};

  // For the plan's descriptions.
  NodeId node = {};
  ValueId label = {};
};

struct TaskList {
  std::vector<Task> tasks;  // each after the writers of what it reads
  // These run though no result needs them, as do the host steps before the last. Each may be -1.
  int verdict = -1;
  int last_host_call = -1;
  std::vector<Buffer> buffers;
  std::vector<int> buffer_of;    // by value: where it lies in row-major order, or -1
  std::vector<bool> recomputed;  // as in Storage, or only a copy reads it
  // By value, as ViewOf() gives it, which for the pieces of a long split would be slow.
  std::vector<std::optional<StridedView>> views;
  std::vector<std::vector<int>> writers;  // by buffer: tasks
  std::vector<int> results;               // for each of the interface's: a buffer
  bool long_rows = false;                 // as in Storage
};

// Which values are in memory. Each list is by value.
struct Storage {
  std::vector<bool> stored;  // it gets a buffer
  // Kernels compute it for themselves even so: a scalar is not worth waiting a launch for.
  std::vector<bool> recomputed;
  std::vector<bool> forced;  // as given to ChooseStorage()
  bool long_rows = false;    // Target::HasLargeCaches()
};

TaskList MakeTasks(const Job& job, const Storage& storage, Target& target);

// A task that copies a value between two buffers.
Task CopyTask(const Graph& graph, ValueId value, int from, int to);

// storage.cc

// The `forced` values are stored, and loaded, in any case.
Storage ChooseStorage(const Job& job, const std::vector<bool>& forced, bool long_rows);

}  // namespace graphopt
