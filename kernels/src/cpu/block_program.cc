// Plans the blocks, loops, registers and partial results of a kernel. worker.cc runs them.
#include "kernels/internal/cpu/block_program.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "kernels/internal/cpu/fused_loops.h"

namespace graphopt::cpu {
namespace {

// A few f32 registers of this many elements fit the L1 cache.
constexpr int64_t kBlockElements = 2048;
// A block with at least four rows loads and stores the totals of its columns less often.
constexpr int64_t kReducedColumns = 512;
// A transposed access then moves whole cache lines even of one-byte elements.
constexpr int64_t kPanelRows = 64;
// Long enough for the other accesses to stream, with a panel still a small part of the L2 cache.
constexpr int64_t kPanelRowBytes = 1024;
// Large enough to hide the cost of handing an item to a thread. Smaller kernels take smaller items,
// to share them evenly.
constexpr int64_t kLeastItemElements = int64_t{8} * 1024;
constexpr int64_t kMostItemElements = int64_t{64} * 1024;
constexpr int64_t kItemsWanted = 32;
// These bound the memory for a column reduction's partial results.
constexpr int64_t kLeastRowsPerColumnPiece = 64;
constexpr int64_t kMostColumnPieces = 16;
// So many items side by side keep all threads busy, and each can take its columns whole.
constexpr int64_t kEnoughStrips = 256;
// Shorter blocks spend more time between loops than in them.
constexpr int64_t kLeastLine = 256;
// Smaller buffers are likely to be in the L2 cache.
constexpr int64_t kLeastPrefetchedBytes = int64_t{1} << 20;
// A kernel of several passes fetches its next row, which must not push the present one out of L2.
constexpr int64_t kLongestPrefetchedRow = 32 * int64_t{1024};
// A kernel that moves more than this evicts its own results from the last cache.
constexpr int64_t kLeastStreamedTraffic = int64_t{60} << 20;

// A plan may put a store's buffer over one whose same elements its value is computed from. Loops
// read loads where they lie, so such a store must wait for those that are `wanted`, by instruction.
bool MayGoOverALoad(const Kernel& kernel, const Store& store, const std::vector<bool>& wanted) {
  std::vector<bool> beneath(store.value + 1);
  beneath[store.value] = true;
  for (int i = store.value; i >= 0; --i) {
    const Instr& instr = kernel.instrs[i];
    if (!beneath[i]) continue;
    if (instr.primitive == Primitive::kLoad && wanted[i] &&
        instr.access.strides == store.access.strides &&
        SizeBytes(instr.dtype) == SizeBytes(kernel.instrs[store.value].dtype))
      return true;
    for (const int operand : instr.operands) {
      if (operand >= 0) beneath[operand] = true;
    }
  }
  return false;
}

// Along one dim, every access has one stride, and what it broadcasts is a row's value.
Kernel ByRows(Kernel kernel) {
  if (kernel.schedule == Kernel::Schedule::kFlat && kernel.dims.size() > 1) {
    kernel.schedule = Kernel::Schedule::kRow;
    kernel.num_row_dims = static_cast<int>(kernel.dims.size()) - 1;
    kernel.Analyze();
  }
  return kernel;
}

}  // namespace

BlockProgram::BlockProgram(Kernel kernel, Isa isa)
    : kernel_(ByRows(std::move(kernel))),
      isa_(isa),
      whole_{kernel_.rows(), kernel_.columns()},
      tables_(MakeTables(kernel_, isa)),
      indices_(FindIndexLoop(isa)),
      port_of_(kernel_.instrs.size(), -1),
      passes_(kernel_.num_passes) {
  CutIntoBlocks();
  PlanStores();
  PlanReducers();
  PlanLoads();
  PlanSteps();
}

void BlockProgram::CutIntoBlocks() {
  int transposed_size = 0;
  const auto note = [&](const Access& access, DType dtype) {
    if (kernel_.IsTransposed(access)) transposed_size = std::max(transposed_size, SizeBytes(dtype));
  };
  for (const Instr& instr : kernel_.instrs) note(instr.access, instr.dtype);
  for (const Store& store : kernel_.stores) note(store.access, kernel_.instrs[store.value].dtype);

  const bool is_tile = kernel_.schedule == Kernel::Schedule::kTile;
  const int64_t widest =
      std::min(transposed_size > 0 ? kPanelRowBytes / transposed_size : kBlockElements,
               is_tile && kernel_.ReducesColumns() ? kReducedColumns : kBlockElements);
  block_.columns = std::min(whole_.columns, widest);
  block_.rows = kBlockElements / RoundUp(block_.columns, kLoopStep);
  const int64_t side = kernel_.block_side;
  if (side > 0) block_ = {side, std::min(whole_.columns, std::max(side, kBlockElements / side))};
  block_.rows = std::min(block_.rows, whole_.rows);
  if (!is_tile && !kernel_.ReducesColumns() && kernel_.dims.back() >= kLeastLine)
    line_.columns = kernel_.dims.back();
  if (!is_tile && kernel_.num_row_dims > 1 &&
      kernel_.dims[kernel_.num_row_dims - 1] * block_.columns >= kLeastLine)
    line_.rows = kernel_.dims[kernel_.num_row_dims - 1];

  const int64_t elements =
      std::clamp(RoundUp(whole_.rows * whole_.columns / kItemsWanted, kBlockElements),
                 kLeastItemElements, kMostItemElements);
  // A later pass needs the whole row's reductions.
  item_.columns = std::min(whole_.columns, is_tile                  ? widest
                                           : kernel_.num_passes > 1 ? whole_.columns
                                                                    : elements);
  item_.rows = CeilDiv(elements, item_.columns);
  if (kernel_.ReducesColumns()) {
    const int64_t pieces = whole_.columns / item_.columns >= kEnoughStrips ? 1 : kMostColumnPieces;
    item_.rows = std::max({item_.rows, kLeastRowsPerColumnPiece, whole_.rows / pieces});
  }
  const int64_t panel_rows = std::max(kPanelRows, side);
  item_.rows = RoundUp(item_.rows, transposed_size > 0 ? panel_rows : block_.rows);
  panel_ = {transposed_size > 0 ? panel_rows : item_.rows, item_.columns};
  items_ = {CeilDiv(whole_.rows, item_.rows), CeilDiv(whole_.columns, item_.columns)};
}

int BlockProgram::AddPort(const Access& access, DType dtype) {
  const CopyLoop copy = FindCopyLoop(dtype, isa_);
  ports_.push_back({Layout(kernel_, access), access.buffer, SizeBytes(dtype), copy, -1, copy});
  return static_cast<int>(ports_.size()) - 1;
}

// The value that element steps read for an instruction.
int BlockProgram::Spread(int instr) const {
  return instr +
         (kernel_.instrs[instr].scope == Scope::kRow ? static_cast<int>(kernel_.instrs.size()) : 0);
}

// A store's port has the store's own number.
void BlockProgram::PlanStores() {
  const Traffic traffic = LeastTraffic(kernel_);
  const bool streams = traffic.bytes_read + traffic.bytes_written >= kLeastStreamedTraffic;
  for (const Store& store : kernel_.stores) {
    const Instr& instr = kernel_.instrs[store.value];
    Pass& pass = passes_[instr.pass];
    const int index = AddPort(store.access, instr.dtype);
    Port& port = ports_[index];
    port.value = store.value;
    if (store.access.IsFixed() && instr.scope != Scope::kElement) {
      pass.fixed_stores.push_back(index);
    } else if (kernel_.IsPerRow(store)) {
      pass.row_stores.push_back(index);
    } else {
      pass.stores.push_back(index);
      port.value = Spread(store.value);
      port.write = FindCopyLoop(instr.dtype, isa_, streams);
      if (kernel_.IsTransposed(store.access)) panel_stores_.push_back(index);
    }
  }
}

void BlockProgram::PlanReducers() {
  const std::vector<Instr>& instrs = kernel_.instrs;
  for (const Reduction& reduction : kernel_.reductions) {
    int value = reduction.value;
    ReduceLoops loops = FindReduceLoops(reduction.kind, instrs[value].dtype, isa_);
    if (reduction.kind == Reduction::Kind::kMax && instrs[value].primitive == Primitive::kAbs &&
        instrs[value].dtype == DType::kF32 && !tables_.contains(value)) {
      value = instrs[value].operands[0];
      if (const int source = instrs[value].operands[0];
          instrs[value].primitive == Primitive::kConvert &&
          (instrs[source].dtype == DType::kBF16 || instrs[source].dtype == DType::kF16)) {
        value = source;
      }
      loops = FindAmaxLoops(instrs[value].dtype, isa_);
    }
    const DType dtype = instrs[value].dtype;
    Reducer reducer{loops,
                    Spread(value),
                    SizeBytes(dtype),
                    FindCopyLoop(dtype, isa_),
                    {},
                    num_partials_,
                    1,
                    items_.rows * items_.columns};
    if (reduction.extent == Reduction::Extent::kRow) {
      reducer.results = whole_.rows;
      reducer.pieces = items_.columns;
    } else if (reduction.extent == Reduction::Extent::kColumn) {
      reducer.results = whole_.columns;
      reducer.pieces = items_.rows;
    }
    for (const Reduction::Output& output : reduction.outputs)
      reducer.outputs.push_back(AddPort(output.access, output.dtype));
    if (reducer.pieces > 1) num_partials_ += reducer.results * reducer.pieces;
    passes_[instrs[reduction.value].pass].reductions.push_back(static_cast<int>(reducers_.size()));
    reducers_.push_back(std::move(reducer));
  }
}

void BlockProgram::PlanLoads() {
  for (int i = 0; i < std::ssize(port_of_); ++i) {
    const Instr& instr = kernel_.instrs[i];
    if (instr.primitive != Primitive::kLoad && instr.primitive != Primitive::kIndex) continue;
    port_of_[i] = AddPort(instr.access, instr.dtype);
    if (instr.primitive == Primitive::kIndex) continue;
    if (kernel_.IsTransposed(instr.access)) {
      panel_loads_.push_back(port_of_[i]);
    } else if (instr.access.strides.back() == 1 &&
               (kernel_.num_passes == 1 || kernel_.columns() <= kLongestPrefetchedRow) &&
               kernel_.Footprint(instr.access, instr.dtype) >= kLeastPrefetchedBytes) {
      prefetched_.push_back(i);
    }
  }
  for (const std::vector<int>* list : {&panel_loads_, &panel_stores_}) {
    for (const int index : *list) {
      Port& port = ports_[index];
      port.panel = panel_bytes_;
      panel_bytes_ += RoundUp(panel_.rows * PanelStride(port) * port.size, kLineBytes);
    }
  }
}

BlockProgram::Step BlockProgram::PlainStep(int index) {
  using enum Step::Kind;
  const Instr& instr = kernel_.instrs[index];
  Step step{.kind = kLoop,
            .results = {{index, SizeBytes(instr.dtype)}},
            .copy = FindCopyLoop(instr.dtype, isa_),
            .port = port_of_[index]};
  if (tables_.contains(index))
    return {kLookup,
            step.results,
            {tables_.at(index).argument},
            step.copy,
            FindLookupLoop(instr.dtype)};
  switch (instr.primitive) {
    case Primitive::kLoad: step.kind = kLoad; break;
    case Primitive::kConstant: step.kind = kConstant; break;
    case Primitive::kIndex: step.kind = kIndex; break;
    case Primitive::kTake: step.kind = kTake; break;
    case Primitive::kReduced: step.kind = kReduced; break;
    default: break;
  }
  for (const int operand : instr.operands) {
    if (operand >= 0) step.operands.push_back(operand);
  }
  if (!step.operands.empty()) {
    step.loop = instr.IsBlockMax()
                    ? FindBlockMaxLoop(instr.primitive, kernel_.block_side, isa_)
                    : FindMapLoop(instr.primitive, kernel_.instrs[step.operands.back()].dtype,
                                  instr.dtype, isa_);
  }
  return step;
}

// Computes the `wanted` values among some instructions of one scope, and adds what that reads to
// them. Each stage is some plain steps, and then one generated loop for all that is ready.
std::vector<BlockProgram::Step> BlockProgram::StepsFor(std::vector<int> instrs,
                                                       std::vector<bool>& wanted, bool prefetches) {
  std::vector<bool> fuses(kernel_.instrs.size());
  std::vector<int> stages(kernel_.instrs.size());
  const auto operands_of = [&](int i) {
    if (tables_.contains(i)) return std::array{tables_.at(i).argument, -1, -1};
    return fuses[i] ? FusedOperands(kernel_, i) : kernel_.instrs[i].operands;
  };
  for (const int i : instrs) {
    fuses[i] = !tables_.contains(i) && CanFuse(kernel_, i, isa_);
    for (const int operand : operands_of(i)) {
      if (operand >= 0)
        stages[i] = std::max(stages[i], stages[operand] + (fuses[operand] != fuses[i] ? 1 : 0));
    }
    if (stages[i] == 0 && fuses[i]) stages[i] = 1;
  }
  std::ranges::stable_sort(instrs, {}, [&](int i) { return stages[i]; });

  std::vector<Step> steps;
  for (auto next = instrs.rbegin(); next != instrs.rend();) {
    const int last = *next;
    Step step = fuses[last] ? Step{Step::Kind::kLoop, {}} : PlainStep(last);
    if (fuses[last]) {
      std::vector<bool> needed = wanted;
      std::vector<int> members;
      std::vector<int> results;
      for (; next != instrs.rend() && stages[*next] == stages[last]; ++next) {
        if (!needed[*next]) continue;
        members.push_back(*next);
        if (wanted[*next]) results.push_back(*next);
        for (const int operand : operands_of(*next)) {
          if (operand >= 0) needed[operand] = true;
        }
      }
      if (members.empty()) continue;
      std::ranges::reverse(members);
      step.prefetches = std::exchange(prefetches, false);
      std::vector<DType> prefetched;
      for (const int load : step.prefetches ? prefetched_ : std::vector<int>{})
        prefetched.push_back(kernel_.instrs[load].dtype);
      FusedLoop fused = FuseLoop(kernel_, members, results, prefetched, isa_);
      for (const int result : results)
        step.results.push_back({result, SizeBytes(kernel_.instrs[result].dtype)});
      step.operands = std::move(fused.operands);
      step.loop = fused.loop;
      step.code = std::move(fused.code);
    } else if (!wanted[*next++]) {
      continue;
    }
    for (int& operand : step.operands) {
      if (kernel_.instrs[last].scope == Scope::kElement) operand = Spread(operand);
      wanted[operand] = true;
    }
    most_operands_ =
        std::max<int64_t>(most_operands_, std::ssize(step.results) + std::ssize(step.operands) + 2);
    steps.push_back(std::move(step));
  }
  std::ranges::reverse(steps);
  return steps;
}

void BlockProgram::PlanElementSteps(int number, std::vector<bool>& wanted) {
  Pass& pass = passes_[number];
  std::vector<bool> read(wanted.size());
  for (const int reduction : pass.reductions) read[reducers_[reduction].value] = true;
  std::vector<bool> own = read;
  for (const int store : pass.stores) own[ports_[store].value] = true;
  pass.per_element = StepsFor(kernel_.ElementInstrs(number), own,
                              number + 1 == kernel_.num_passes && !prefetched_.empty());
  for (size_t i = 0; i < own.size(); ++i) wanted[i] = wanted[i] || own[i];
  // So far, `read` is by later steps and reducers.
  for (Step& step : std::views::reverse(pass.per_element)) {
    for (Result& result : step.results) {
      for (const int store : pass.stores) {
        if (step.loop != nullptr && ports_[store].value == result.value &&
            !MayGoOverALoad(kernel_, kernel_.stores[store], read))
          result.store = store;
      }
    }
    for (const int operand : step.operands) read[operand] = true;
  }
}

// From the last step back, so that each knows which of its values anything reads.
void BlockProgram::PlanSteps() {
  const auto count = static_cast<int>(kernel_.instrs.size());
  const auto in_scope = [&](Scope scope, int pass) {
    std::vector<int> found;
    for (int i = 0; i < count; ++i) {
      if (kernel_.instrs[i].scope == scope && kernel_.instrs[i].pass == pass) found.push_back(i);
    }
    return found;
  };
  const auto keep = [&](std::vector<Step>& steps) {
    for (Step& step : steps) {
      for (Result& result : step.results) result.target = num_registers_++;
    }
  };
  std::vector<bool> wanted(2 * kernel_.instrs.size());
  for (const Store& store : kernel_.stores) wanted[store.value] = true;
  for (int number = kernel_.num_passes; number-- > 0;) {
    Pass& pass = passes_[number];
    PlanElementSteps(number, wanted);
    const std::vector<int> per_row = in_scope(Scope::kRow, number);
    for (const int i : per_row) {
      if (!wanted[count + i]) continue;
      wanted[i] = true;
      const DType dtype = kernel_.instrs[i].dtype;
      pass.spreads.push_back(
          {Step::Kind::kSpread, {{count + i, SizeBytes(dtype)}}, {i}, FindCopyLoop(dtype, isa_)});
    }
    pass.per_row = StepsFor(per_row, wanted, false);
    keep(pass.per_row);
    keep(pass.spreads);
  }
  per_kernel_ = StepsFor(in_scope(Scope::kKernel, 0), wanted, false);
  keep(per_kernel_);
  const int lasting = num_registers_;
  for (Pass& pass : passes_) AssignRegisters(pass, lasting);
}

// Reuses the register that was freed last, which is still in the cache.
void BlockProgram::AssignRegisters(Pass& pass, int first) {
  std::vector<int> uses_left(2 * kernel_.instrs.size());
  for (const int store : pass.stores) ++uses_left[ports_[store].value];
  for (const int reduction : pass.reductions) ++uses_left[reducers_[reduction].value];
  for (const Step& step : pass.per_element) {
    for (const int operand : step.operands) ++uses_left[operand];
  }
  std::vector<int> held(uses_left.size(), -1);
  std::vector<int> free;
  int next = first;
  for (Step& step : pass.per_element) {
    for (Result& result : step.results) {
      if (free.empty()) free.push_back(next++);
      held[result.value] = result.target = free.back();
      free.pop_back();
    }
    for (const int operand : step.operands) {
      if (--uses_left[operand] == 0 && held[operand] >= 0) free.push_back(held[operand]);
    }
  }
  num_registers_ = std::max(num_registers_, next);
}

// The extra cache lines keep registers out of each other's cache sets.
int64_t BlockProgram::RegisterBytes() const {
  return block_.rows * RoundUp(block_.columns, kLoopStep) * 8 + 5 * kLineBytes;
}

int64_t BlockProgram::ColumnBytes() const {
  return kernel_.ReducesColumns() ? RoundUp(item_.columns, kLoopStep) * 8 + kLineBytes : 0;
}

int64_t BlockProgram::WindowBytes() const {
  const int64_t rows = kernel_.schedule == Kernel::Schedule::kRow ? WindowRows() : 1;
  return RoundUp(rows * int64_t{sizeof(Partial)}, kLineBytes);
}

// The registers, two runs for each reduction's columns, a window for each one's rows, the panels,
// where each value is, and the operands of a loop.
int64_t BlockProgram::WorkerBytes() const {
  return num_registers_ * RegisterBytes() +
         std::ssize(reducers_) * (2 * ColumnBytes() + WindowBytes()) + panel_bytes_ +
         RoundUp((2 * std::ssize(kernel_.instrs) + most_operands_ + std::ssize(prefetched_)) *
                     int64_t{sizeof(Operand)},
                 kLineBytes);
}

int64_t BlockProgram::ScratchBytes(int threads) const {
  return PartialBytes() + threads * WorkerBytes();
}

}  // namespace graphopt::cpu
