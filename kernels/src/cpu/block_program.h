// Runs a kernel on the CPU, a block at a time: one vector loop per instruction, inside the cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/src/cpu/loops.h"
#include "kernels/src/kernel.h"

namespace graphopt::cpu {

// The work is cut into items that depend only on the kernel, so results do not depend on the
// number of threads.
class BlockProgram {
 public:
  BlockProgram(Kernel kernel, Isa isa);

  // Memory that Run() needs for `threads` threads. Programs that run in turn can share it.
  int64_t ScratchBytes(int threads) const;
  // Allocates nothing. `scratch` is aligned to 64 bytes.
  void Run(std::span<void* const> buffers, std::byte* scratch, int threads) const;

 private:
  friend class Worker;

  struct Extent {
    int64_t rows = 1;
    int64_t columns = 1;
  };
  // An instruction, with the register that it writes.
  struct Step {
    int instr;
    int target;
  };
  struct Pass {
    std::vector<Step> per_row;
    std::vector<Step> per_element;
    std::vector<int> stores;
    std::vector<int> fixed_stores;
    std::vector<int> reductions;
  };
  struct Reducer {
    ReduceLoops loops;
    // Its partial results are `pieces` runs of `results` each, from this one on.
    int64_t first_partial;
    int64_t results;
    int64_t pieces;
  };

  void CutIntoBlocks();
  void PlanSteps();
  std::vector<Step> AssignRegisters(const std::vector<int>& instrs, const Pass& pass, int first);
  void PlanReducers();
  int64_t RegisterBytes() const;
  int64_t ColumnBytes() const;
  int64_t WorkerBytes() const;
  int64_t PartialBytes() const { return RoundUp(num_partials_ * int64_t{sizeof(Partial)}, 64); }

  Kernel kernel_;
  Isa isa_;
  Extent whole_;
  Extent block_;  // what fits a register
  Extent item_;   // what one thread takes at a time
  Extent items_;  // how many of those there are
  int num_registers_ = 0;
  std::vector<Step> per_kernel_;
  std::vector<Pass> passes_;
  std::vector<MapLoop> map_loops_;    // by instruction
  std::vector<CopyLoop> copy_loops_;  // by instruction, for its dtype
  std::vector<Reducer> reducers_;
  int64_t num_partials_ = 0;
};

}  // namespace graphopt::cpu
