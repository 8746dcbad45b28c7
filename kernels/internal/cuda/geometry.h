// How a kernel is laid over a GPU's threads and scratch memory.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "kernels/internal/cuda/numbers.h"
#include "kernels/internal/kernel.h"

namespace graphopt::cuda {

// As in device/arguments.cuh.
inline constexpr int kBlockThreads = 256;
inline constexpr int kWarpThreads = 32;
// More needs an opt-in for each kernel.
inline constexpr int kMaxSharedBytes = 48 * 1024;
// Eight blocks for each of an H100's 132 multiprocessors fill it once.
inline constexpr int64_t kResidentBlocks = int64_t{132} * 8;

// The numbers are those of the skeletons in device/schedules.cuh.
struct Geometry {
  // Where the blocks that share a reduction's results meet.
  struct Meeting {
    Number first_byte;
    Number first_counter;
  };

  bool wide_index = false;
  int lanes = 1;
  int down_lanes = 1;
  Number rows;
  Number columns;
  Number line_threads;  // along a row
  Number tile_rows;
  Number pieces;
  Number strips;
  Number row_blocks;
  Number blocks;

  // Loads that stay in registers from one pass to the next, by instruction.
  std::vector<bool> kept;
  // For how many of a row's vectors a thread holds those and its columns' results. 0 if it has
  // none.
  int steps = 0;
  // A thread starts these loads, by instruction, for `batch` vectors before it works on the first.
  std::vector<bool> fetched;
  int batch = 1;
  // Offsets in shared memory of the transposed loads, by instruction, and stores, by position.
  std::map<int, int> staged_loads;
  std::map<int, int> staged_stores;
  int shared_bytes = 0;

  std::vector<Meeting> meetings;  // by reduction
  int64_t scratch_bytes = 0;
  int64_t num_counters = 0;
  Traffic traffic;
};

// Depends on no property of the device, so that a plan is the same on every GPU. All that
// decides the order of a sum depends only on the kernel and on variation.expected(), and not on
// which numbers vary.
Geometry ChooseGeometry(const Kernel& kernel, const Variation& variation = {});

// For all members of a bundle, whose size must vary. It leaves out their blocks and meetings.
Geometry ChooseMemberGeometry(const Kernel& kernel, const Variation& variation);
int64_t MemberBlocks(const Geometry& geometry, int64_t size);

// Of what one thread or block holds of a reduction.
int ReducerBytes(const Kernel& kernel, const Reduction& reduction);

// `cap` is a power of two, and is given for any larger count.
int PowerOfTwoAtLeast(int64_t count, int cap);

// Whether `lanes` neighbours along `dim` can always move as aligned words.
bool IsVectorAccess(const Access& access, int dim, int lanes);

}  // namespace graphopt::cuda
