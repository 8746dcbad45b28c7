// Runs a kernel on the CPU, a block at a time: a few vector loops in turn, inside the cache.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "kernels/internal/cpu/layout.h"
#include "kernels/internal/cpu/loops.h"
#include "kernels/internal/cpu/tables.h"
#include "kernels/internal/kernel.h"

namespace graphopt::cpu {

// The work is cut into items that depend only on the kernel, so results do not depend on the
// number of threads.
class BlockProgram {
 public:
  BlockProgram(Kernel kernel, Isa isa);

  // Memory that Run() needs for `threads` threads. Programs that run in turn can share it.
  int64_t ScratchBytes(int threads) const;
  // Allocates nothing. `scratch` is aligned to 64 bytes, and may hold anything.
  void Run(std::span<void* const> buffers, std::byte* scratch, int threads) const;

  // The parts of Run(), for a caller that has its own threads. They share PartialBytes() of memory,
  // and each has WorkerBytes() of its own.
  int64_t num_items() const { return items_.rows * items_.columns; }
  int64_t PartialBytes() const { return RoundUp(num_partials_ * int64_t{sizeof(Partial)}, 64); }
  int64_t WorkerBytes() const;
  void RunItems(std::span<void* const> buffers, std::byte* partials, std::byte* own, int64_t first,
                int64_t end) const;
  // After all items, if PartialBytes() is not 0: does that share of what is left of the reductions.
  void Finish(std::span<void* const> buffers, std::byte* partials, std::byte* own, int share,
              int shares) const;
  // Some of the points of a kRow kernel without reductions. `given` holds those of its last buffer,
  // in rows that are padded to kLoopStep.
  void RunArea(std::span<void* const> buffers, std::byte* own, const Block& area,
               const Operand& given) const;
  // Where its first store goes for that area, or for the first part of it.
  Stripes Stored(std::span<void* const> buffers, const Block& area) const;

 private:
  friend class Worker;

  // So many results of a reduction are finished at a time.
  static constexpr int64_t kBatch = 64;

  struct Extent {
    int64_t rows = 1;
    int64_t columns = 1;
  };
  // A load, a store, an index or a reduction's output.
  struct Port {
    Layout layout;
    int buffer;
    int size;  // of an element
    CopyLoop copy;
    // A transposed access goes through a panel, at this place in a worker's memory for those.
    int64_t panel = -1;
    // To the buffer. It is not `copy` when it streams.
    CopyLoop write = nullptr;
    int value = -1;  // that a store takes
  };
  // Values are numbered as instructions. A row's value is held once for each row of the block, and
  // Spread() numbers its copy as uniform rows.
  struct Result {
    int value;
    int size;  // of an element
    int target = -1;
    int store = -1;  // whose memory it takes in place of that register, if it can
  };
  struct Step {
    enum class Kind : uint8_t {
      kLoop,
      kTake,
      kLookup,
      kLoad,
      kConstant,
      kIndex,
      kReduced,
      kSpread
    };

    Kind kind;
    std::vector<Result> results;
    std::vector<int> operands = {};
    CopyLoop copy = nullptr;
    MapLoop loop = nullptr;
    std::shared_ptr<const void> code = {};  // of a generated loop
    int port = -1;                          // that it reads
    bool prefetches = false;
  };
  struct Pass {
    std::vector<Step> per_row;
    std::vector<Step> spreads;
    std::vector<Step> per_element;
    // Ports.
    std::vector<int> fixed_stores;
    std::vector<int> row_stores;
    std::vector<int> stores;
    std::vector<int> reductions;
  };
  struct Reducer {
    ReduceLoops loops;
    int value;
    int size;  // of that value's elements
    CopyLoop copy;
    std::vector<int> outputs;  // ports
    // Its partial results are `pieces` runs of `results` each, from this one on. With one piece,
    // there are none: the worker that makes a result stores it.
    int64_t first_partial;
    int64_t results;
    int64_t pieces;
  };

  void CutIntoBlocks();
  int AddPort(const Access& access, DType dtype);
  void PlanStores();
  void PlanReducers();
  void PlanLoads();
  void PlanSteps();
  Step PlainStep(int instr);
  std::vector<Step> StepsFor(std::vector<int> instrs, std::vector<bool>& wanted, bool prefetches);
  void PlanElementSteps(int number, std::vector<bool>& wanted);
  int Spread(int instr) const;
  void AssignRegisters(Pass& pass, int first);

  int64_t RegisterBytes() const;
  int64_t ColumnBytes() const;
  int64_t PanelStride(const Port& port) const {
    return RoundUp(panel_.columns, kLoopStep) + kLineBytes / port.size;
  }
  // A worker finishes its rows once it has kBatch of them, and a block may overshoot that.
  int64_t WindowRows() const { return std::min(item_.rows, kBatch + block_.rows); }
  int64_t WindowBytes() const;

  Kernel kernel_;
  Isa isa_;
  Extent whole_;
  Extent block_;  // what fits a register
  Extent panel_;  // what is transposed at a time, or else the same as an item
  Extent item_;   // what one thread takes at a time
  Extent items_;  // how many of those there are
  // Blocks end at the multiples of these that are not 0, where an access may jump.
  Extent line_ = {0, 0};
  std::map<int, Table> tables_;
  IndexLoop indices_;
  int num_registers_ = 1;  // the first is a spare
  int64_t most_operands_ = 0;
  std::vector<Port> ports_;
  std::vector<int> port_of_;  // by instruction
  std::vector<int> panel_loads_;
  std::vector<int> panel_stores_;
  std::vector<int> prefetched_;  // instructions
  int64_t panel_bytes_ = 0;
  std::vector<Step> per_kernel_;
  std::vector<Pass> passes_;
  std::vector<Reducer> reducers_;
  int64_t num_partials_ = 0;
};

}  // namespace graphopt::cpu
