// Plans the blocks, registers and partial results of a kernel. worker.cc runs them.
#include "kernels/src/cpu/block_program.h"

#include <algorithm>
#include <utility>

namespace graphopt::cpu {
namespace {

// Half a dozen f32 registers of this many elements fit the L1 cache.
constexpr int64_t kBlockElements = 1024;
// A transposed access then moves whole cache lines even of one-byte elements.
constexpr int64_t kTileSide = 64;
// Large enough to hide the cost of handing an item to a thread.
constexpr int64_t kItemElements = int64_t{32} * 1024;
// Bounds the memory for a column reduction's partial results.
constexpr int64_t kLeastRowsPerColumnPiece = 128;

}  // namespace

BlockProgram::BlockProgram(Kernel kernel, Isa isa)
    : kernel_(std::move(kernel)), isa_(isa), whole_{kernel_.rows(), kernel_.columns()} {
  CutIntoBlocks();
  PlanSteps();
  PlanReducers();
}

void BlockProgram::CutIntoBlocks() {
  const auto transposed = [&](const auto& user) { return kernel_.IsTransposed(user.access); };
  const bool tiled = std::ranges::any_of(kernel_.instrs, transposed) ||
                     std::ranges::any_of(kernel_.stores, transposed) ||
                     std::ranges::any_of(kernel_.instrs, &Instr::IsBlockMax);
  block_.columns = std::min(whole_.columns, tiled ? kTileSide : kBlockElements);
  block_.rows = std::min(whole_.rows, tiled ? kTileSide : kBlockElements / block_.columns);

  if (kernel_.schedule == Kernel::Schedule::kTile) {
    item_.columns = block_.columns;
    item_.rows =
        RoundUp(std::max(kItemElements / item_.columns, kLeastRowsPerColumnPiece), block_.rows);
  } else {
    // A later pass needs the whole row's reductions.
    item_.columns =
        kernel_.num_passes > 1 ? whole_.columns : std::min(whole_.columns, kItemElements);
    const bool has_columns = kernel_.ReducesColumns();
    item_.rows = RoundUp(std::max(CeilDiv(kItemElements, item_.columns),
                                  has_columns ? kLeastRowsPerColumnPiece / 2 : 1),
                         block_.rows);
  }
  items_ = {CeilDiv(whole_.rows, item_.rows), CeilDiv(whole_.columns, item_.columns)};
}

void BlockProgram::PlanSteps() {
  passes_.resize(kernel_.num_passes);
  for (int i = 0; i < std::ssize(kernel_.instrs); ++i) {
    const Instr& instr = kernel_.instrs[i];
    const int last = *std::ranges::find_if(instr.operands.rbegin(), instr.operands.rend() - 1,
                                           [](int operand) { return operand >= 0; });
    map_loops_.push_back(
        last < 0 ? nullptr
                 : FindMapLoop(instr.primitive, kernel_.instrs[last].dtype, instr.dtype, isa_));
    copy_loops_.push_back(FindCopyLoop(instr.dtype, isa_));
    if (instr.scope == Scope::kKernel) per_kernel_.push_back({i, num_registers_++});
    if (instr.scope == Scope::kRow) passes_[instr.pass].per_row.push_back({i, num_registers_++});
  }
  for (int i = 0; i < std::ssize(kernel_.stores); ++i) {
    Pass& pass = passes_[kernel_.instrs[kernel_.stores[i].value].pass];
    (kernel_.stores[i].access.IsFixed() ? pass.fixed_stores : pass.stores).push_back(i);
  }
  for (int i = 0; i < std::ssize(kernel_.reductions); ++i) {
    passes_[kernel_.instrs[kernel_.reductions[i].value].pass].reductions.push_back(i);
  }
  const int lasting = num_registers_;
  for (int i = 0; i < kernel_.num_passes; ++i) {
    passes_[i].per_element = AssignRegisters(kernel_.ElementInstrs(i), passes_[i], lasting);
  }
}

// Reuses the register that was freed last, which is still in the cache.
std::vector<BlockProgram::Step> BlockProgram::AssignRegisters(const std::vector<int>& instrs,
                                                              const Pass& pass, int first) {
  std::vector<int> uses_left(kernel_.instrs.size());
  for (const int store : pass.stores) ++uses_left[kernel_.stores[store].value];
  for (const int reduction : pass.reductions) ++uses_left[kernel_.reductions[reduction].value];
  for (const int i : instrs) {
    for (const int operand : kernel_.instrs[i].operands) {
      if (operand >= 0) ++uses_left[operand];
    }
  }
  std::vector<int> held(kernel_.instrs.size(), -1);
  std::vector<int> free;
  std::vector<Step> steps;
  int next = first;
  for (const int i : instrs) {
    if (free.empty()) free.push_back(next++);
    held[i] = free.back();
    free.pop_back();
    steps.push_back({i, held[i]});
    for (const int operand : kernel_.instrs[i].operands) {
      if (operand >= 0 && --uses_left[operand] == 0 && held[operand] >= 0)
        free.push_back(held[operand]);
    }
  }
  num_registers_ = std::max(num_registers_, next);
  return steps;
}

void BlockProgram::PlanReducers() {
  for (const Reduction& reduction : kernel_.reductions) {
    Reducer reducer{FindReduceLoops(reduction.kind, kernel_.instrs[reduction.value].dtype, isa_),
                    num_partials_, 1, items_.rows * items_.columns};
    if (reduction.extent == Reduction::Extent::kRow) {
      reducer.results = whole_.rows;
      reducer.pieces = items_.columns;
    } else if (reduction.extent == Reduction::Extent::kColumn) {
      reducer.results = whole_.columns;
      reducer.pieces = items_.rows;
    }
    num_partials_ += reducer.results * reducer.pieces;
    reducers_.push_back(reducer);
  }
}

// The extra cache line keeps registers out of each other's cache sets.
int64_t BlockProgram::RegisterBytes() const {
  return RoundUp(block_.rows * block_.columns, kLoopStep) * 8 + 64;
}

int64_t BlockProgram::ColumnBytes() const {
  return kernel_.ReducesColumns() ? RoundUp(item_.columns, kLoopStep) * 8 + 64 : 0;
}

// The registers, two runs for each reduction's columns, and a pointer for each instruction.
int64_t BlockProgram::WorkerBytes() const {
  return num_registers_ * RegisterBytes() + 2 * std::ssize(reducers_) * ColumnBytes() +
         RoundUp(std::ssize(kernel_.instrs) * int64_t{sizeof(void*)}, 64);
}

int64_t BlockProgram::ScratchBytes(int threads) const {
  return PartialBytes() + threads * WorkerBytes();
}

}  // namespace graphopt::cpu
