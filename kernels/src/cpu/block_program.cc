// Plans the blocks, loops, registers and partial results of a kernel. worker.cc runs them.
#include "kernels/internal/cpu/block_program.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace graphopt::cpu {
namespace {

// Half a dozen f32 registers of this many elements fit the L1 cache.
constexpr int64_t kBlockElements = 1024;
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

}  // namespace

BlockProgram::BlockProgram(Kernel kernel, Isa isa)
    : kernel_(std::move(kernel)),
      isa_(isa),
      whole_{kernel_.rows(), kernel_.columns()},
      tables_(MakeTables(kernel_, isa)),
      port_of_(kernel_.instrs.size(), -1),
      passes_(kernel_.num_passes),
      is_spread_(kernel_.instrs.size()) {
  CutIntoBlocks();
  PlanStores();
  PlanReducers();
  PlanSteps();
  PlanPanelsAndPrefetches();
}

void BlockProgram::CutIntoBlocks() {
  int transposed_size = 0;
  const auto note = [&](const Access& access, DType dtype) {
    if (kernel_.IsTransposed(access)) transposed_size = std::max(transposed_size, SizeBytes(dtype));
  };
  for (const Instr& instr : kernel_.instrs) note(instr.access, instr.dtype);
  for (const Store& store : kernel_.stores) note(store.access, kernel_.instrs[store.value].dtype);

  const bool is_tile = kernel_.schedule == Kernel::Schedule::kTile;
  const int64_t widest = transposed_size > 0 ? kPanelRowBytes / transposed_size : kBlockElements;
  block_.columns = std::min({whole_.columns, widest, kBlockElements});
  block_.rows = kBlockElements / block_.columns;
  if (std::ranges::any_of(kernel_.instrs, &Instr::IsBlockMax))
    block_ = {kBlockSide, std::min(whole_.columns, kLoopStep)};
  block_.rows = std::min(block_.rows, whole_.rows);
  if (block_.rows == 1 && !is_tile && kernel_.dims.back() >= kLeastLine)
    line_ = kernel_.dims.back();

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
  item_.rows = RoundUp(item_.rows, transposed_size > 0 ? kPanelRows : block_.rows);
  panel_ = {transposed_size > 0 ? kPanelRows : item_.rows, item_.columns};
  items_ = {CeilDiv(whole_.rows, item_.rows), CeilDiv(whole_.columns, item_.columns)};
}

int BlockProgram::AddPort(const Access& access, DType dtype) {
  const CopyLoop copy = FindCopyLoop(dtype, isa_);
  ports_.push_back({Layout(kernel_, access), access.buffer, SizeBytes(dtype), copy, -1, copy});
  return static_cast<int>(ports_.size()) - 1;
}

// The value that element steps read for an instruction.
int BlockProgram::Spread(int instr) {
  if (instr < 0 || kernel_.instrs[instr].scope != Scope::kRow) return instr;
  is_spread_[instr] = true;
  return static_cast<int>(kernel_.instrs.size()) + instr;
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

BlockProgram::Step BlockProgram::PlainStep(int index) {
  using enum Step::Kind;
  const Instr& instr = kernel_.instrs[index];
  Step step{kMap, index, SizeBytes(instr.dtype), FindCopyLoop(instr.dtype, isa_)};
  std::ranges::copy(instr.operands, step.selection.operands.begin());
  switch (instr.primitive) {
    case Primitive::kLoad: step.kind = kLoad; break;
    case Primitive::kConstant: step.kind = kConstant; break;
    case Primitive::kIndex: step.kind = kIndex; break;
    case Primitive::kTake: step.kind = kTake; break;
    case Primitive::kReduced: step.kind = kReduced; break;
    default: step.kind = instr.IsBlockMax() ? kBlockMax : kMap;
  }
  if (step.kind == kLoad || step.kind == kIndex) {
    if (port_of_[index] < 0) port_of_[index] = AddPort(instr.access, instr.dtype);
    step.port = port_of_[index];
  } else if (step.kind == kMap || step.kind == kTake) {
    const int last = *std::ranges::find_if(std::views::reverse(instr.operands).begin(),
                                           instr.operands.rend(), [](int one) { return one >= 0; });
    step.selection.loop =
        FindMapLoop(instr.primitive, kernel_.instrs[last].dtype, instr.dtype, isa_);
  }
  return step;
}

// From the last instruction back, each that is still needed takes the largest loop that ends in it.
void BlockProgram::PlanElementSteps(int number) {
  Pass& pass = passes_[number];
  const std::vector<int> instrs = kernel_.ElementInstrs(number);
  std::vector<int> uses(2 * kernel_.instrs.size());
  for (const int store : pass.stores) ++uses[ports_[store].value];
  for (const int reduction : pass.reductions) ++uses[reducers_[reduction].value];
  std::vector<bool> needed(uses.begin(), uses.end());
  for (const int i : instrs) {
    for (const int operand : kernel_.instrs[i].operands) {
      if (operand >= 0) ++uses[operand];
    }
  }
  for (const auto& [value, table] : tables_) uses[value] = 0;
  // So far, by later steps and reducers.
  std::vector<bool> read(uses.size());
  for (const int reduction : pass.reductions) read[reducers_[reduction].value] = true;
  for (const int i : std::views::reverse(instrs)) {
    if (!needed[i]) continue;
    Step step = PlainStep(i);
    if (const auto table = tables_.find(i); table != tables_.end()) {
      step.kind = Step::Kind::kLookup;
      step.selection = {FindLookupLoop(kernel_.instrs[i].dtype),
                        {table->second.argument, -1, -1, -1}};
      step.table = table->second.results.data();
    } else if (const Selection fused = FindFusedLoop(kernel_, i, uses, isa_); fused.loop) {
      step.selection = fused;
    }
    for (const int store : pass.stores) {
      if (step.selection.loop && ports_[store].value == i &&
          !MayGoOverALoad(kernel_, kernel_.stores[store], read))
        step.port = store;
    }
    for (int& operand : step.selection.operands) {
      operand = Spread(operand);
      if (operand >= 0) needed[operand] = read[operand] = true;
    }
    pass.per_element.push_back(step);
  }
  std::ranges::reverse(pass.per_element);
}

void BlockProgram::PlanSteps() {
  for (int i = 0; i < kernel_.num_passes; ++i) PlanElementSteps(i);
  const auto count = static_cast<int>(kernel_.instrs.size());
  for (int i = 0; i < count; ++i) {
    const Instr& instr = kernel_.instrs[i];
    if (instr.scope == Scope::kElement) continue;
    Pass& pass = passes_[instr.pass];
    Step step = PlainStep(i);
    step.target = num_registers_++;
    (instr.scope == Scope::kKernel ? per_kernel_ : pass.per_row).push_back(step);
    if (is_spread_[i]) {
      pass.spreads.push_back({.kind = Step::Kind::kSpread,
                              .value = count + i,
                              .size = step.size,
                              .copy = step.copy,
                              .selection = {nullptr, {i, -1, -1, -1}},
                              .target = num_registers_++});
    }
  }
  const int lasting = num_registers_;
  for (Pass& pass : passes_) AssignRegisters(pass, lasting);
}

// Reuses the register that was freed last, which is still in the cache.
void BlockProgram::AssignRegisters(Pass& pass, int first) {
  std::vector<int> uses_left(2 * kernel_.instrs.size());
  for (const int store : pass.stores) ++uses_left[ports_[store].value];
  for (const int reduction : pass.reductions) ++uses_left[reducers_[reduction].value];
  for (const Step& step : pass.per_element) {
    for (const int operand : step.selection.operands) {
      if (operand >= 0) ++uses_left[operand];
    }
  }
  std::vector<int> held(uses_left.size(), -1);
  std::vector<int> free;
  int next = first;
  for (Step& step : pass.per_element) {
    if (free.empty()) free.push_back(next++);
    held[step.value] = step.target = free.back();
    free.pop_back();
    for (const int operand : step.selection.operands) {
      if (operand >= 0 && --uses_left[operand] == 0 && held[operand] >= 0)
        free.push_back(held[operand]);
    }
  }
  num_registers_ = std::max(num_registers_, next);
}

void BlockProgram::PlanPanelsAndPrefetches() {
  for (int i = 0; i < std::ssize(port_of_); ++i) {
    const Instr& instr = kernel_.instrs[i];
    if (port_of_[i] < 0 || instr.primitive != Primitive::kLoad) continue;
    if (kernel_.IsTransposed(instr.access)) {
      panel_loads_.push_back(port_of_[i]);
    } else if (instr.access.strides.back() == 1 &&
               (kernel_.num_passes == 1 || kernel_.columns() <= kLongestPrefetchedRow) &&
               kernel_.Footprint(instr.access, instr.dtype) >= kLeastPrefetchedBytes) {
      prefetched_.push_back(port_of_[i]);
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

// The extra cache line keeps registers out of each other's cache sets.
int64_t BlockProgram::RegisterBytes() const {
  return RoundUp(block_.rows * block_.columns, kLoopStep) * 8 + 5 * kLineBytes;
}

int64_t BlockProgram::ColumnBytes() const {
  return kernel_.ReducesColumns() ? RoundUp(item_.columns, kLoopStep) * 8 + kLineBytes : 0;
}

int64_t BlockProgram::WindowBytes() const {
  const int64_t rows = kernel_.schedule == Kernel::Schedule::kRow ? WindowRows() : 1;
  return RoundUp(rows * int64_t{sizeof(Partial)}, kLineBytes);
}

// The registers, two runs for each reduction's columns, a window for each one's rows, the panels,
// and where each value is.
int64_t BlockProgram::WorkerBytes() const {
  return num_registers_ * RegisterBytes() +
         std::ssize(reducers_) * (2 * ColumnBytes() + WindowBytes()) + panel_bytes_ +
         RoundUp(2 * std::ssize(kernel_.instrs) * int64_t{sizeof(Operand)}, kLineBytes);
}

int64_t BlockProgram::ScratchBytes(int threads) const {
  return PartialBytes() + threads * WorkerBytes();
}

}  // namespace graphopt::cpu
