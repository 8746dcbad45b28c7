// One thread's share of a BlockProgram.
#include <omp.h>

#include <algorithm>
#include <array>

#include "kernels/internal/cpu/block_program.h"
#include "kernels/src/cpu/prefetcher.h"

namespace graphopt::cpu {

class Worker {
 public:
  Worker(const BlockProgram& program, std::span<void* const> buffers, std::byte* partials,
         std::byte* own)
      : program_(program),
        kernel_(program.kernel_),
        buffers_(buffers),
        partials_(reinterpret_cast<Partial*>(partials)),
        register_bytes_(program.RegisterBytes()),
        registers_(own),
        column_bytes_(program.ColumnBytes()),
        window_bytes_(program.WindowBytes()),
        windows_(ColumnValues(static_cast<int>(program.reducers_.size()))),
        panels_(windows_ + std::ssize(program.reducers_) * window_bytes_),
        values_(reinterpret_cast<Operand*>(panels_ + program.panel_bytes_)) {}

  void RunItems(int64_t first, int64_t end) {
    Compute(program_.per_kernel_, {0, 0, 1, 1});
    for (item_ = first; item_ < end; ++item_) RunItem();
  }

  // Merges the pieces of up to kLoopStep results, and stores them.
  void MergePieces(int index, int64_t first) const {
    const BlockProgram::Reducer& reducer = program_.reducers_[index];
    const int64_t count = std::min(kLoopStep, reducer.results - first);
    Partial* totals = partials_ + reducer.first_partial + first;
    for (int64_t piece = 1; piece < reducer.pieces; ++piece) {
      for (int64_t i = 0; i < count; ++i)
        reducer.loops.merge(totals[i], totals[piece * reducer.results + i]);
    }
    StoreResults(index, totals, first, count);
  }

 private:
  using Pass = BlockProgram::Pass;
  using Port = BlockProgram::Port;
  using Step = BlockProgram::Step;

  void RunItem() {
    const auto [rows, columns] = program_.item_;
    area_ = Clipped({item_ / program_.items_.columns * rows,
                     item_ % program_.items_.columns * columns, rows, columns});
    window_row_ = area_.row;
    ForEachReduction(Reduction::Extent::kAll, [&](int i) { *Window(i) = {}; });
    for (int64_t row = 0; row < area_.rows; row += panel_.rows) {
      panel_ = {area_.row + row, area_.column, std::min(program_.panel_.rows, area_.rows - row),
                area_.columns};
      RunPanel();
    }
    ForEachReduction(Reduction::Extent::kAll, [&](int i) { HandOn(i, item_, Window(i), 0, 1); });
    ForEachReduction(Reduction::Extent::kColumn, [&](int i) { HandOnColumns(i); });
  }

  template <typename F>
  void ForEachReduction(Reduction::Extent extent, const F& visit) const {
    for (int i = 0; i < std::ssize(kernel_.reductions); ++i) {
      if (kernel_.reductions[i].extent == extent) visit(i);
    }
  }

  // Stores results that are whole, and otherwise leaves them for MergePieces().
  void HandOn(int index, int64_t piece, const Partial* partials, int64_t first,
              int64_t count) const {
    const BlockProgram::Reducer& reducer = program_.reducers_[index];
    if (reducer.pieces > 1) {
      std::copy_n(partials, count,
                  partials_ + reducer.first_partial + piece * reducer.results + first);
      return;
    }
    for (int64_t done = 0; done < count; done += kLoopStep)
      StoreResults(index, partials + done, first + done, std::min(kLoopStep, count - done));
  }

  void HandOnColumns(int index) const {
    const auto* values = reinterpret_cast<const int64_t*>(ColumnValues(index));
    std::array<Partial, kLoopStep> partials;
    for (int64_t first = 0; first < area_.columns; first += kLoopStep) {
      const int64_t count = std::min(kLoopStep, area_.columns - first);
      for (int64_t i = 0; i < count; ++i)
        partials[i] = {area_.rows, values[first + i], ColumnSquares(index)[first + i]};
      HandOn(index, item_ / program_.items_.columns, partials.data(), area_.column + first, count);
    }
  }

  // Up to kLoopStep of them.
  void StoreResults(int index, const Partial* totals, int64_t first, int64_t count) const {
    const Reduction& reduction = kernel_.reductions[index];
    const BlockProgram::Reducer& reducer = program_.reducers_[index];
    const DType dtype = kernel_.instrs[reduction.value].dtype;
    const int size = SizeBytes(dtype);
    const Block block = reduction.extent == Reduction::Extent::kColumn ? Block{0, first, 1, count}
                                                                       : Block{first, 0, count, 1};
    for (size_t number = 0; number < reduction.outputs.size(); ++number) {
      const Reduction::Output& output = reduction.outputs[number];
      alignas(64) std::array<std::byte, kLoopStep * 8> wide{};
      alignas(64) std::array<std::byte, kLoopStep * 8> converted;
      for (int64_t i = 0; i < count; ++i)
        reducer.loops.finish(totals[i], output.result, reduction.correction, &wide[i * size]);
      const Primitive convert = output.dtype == dtype ? Primitive::kBitcast : Primitive::kConvert;
      FindMapLoop(convert, dtype, output.dtype, program_.isa_)(converted.data(), {{{wide.data()}}},
                                                               kLoopStep);
      Scatter(program_.ports_[reducer.outputs[number]], converted.data(), {block.columns, 1},
              block);
    }
  }

  std::byte* Register(int64_t index) const { return registers_ + index * register_bytes_; }
  std::byte* Buffer(int buffer) const { return static_cast<std::byte*>(buffers_[buffer]); }

  Block Clipped(const Block& block) const {
    return {block.row, block.column, std::min(block.rows, program_.whole_.rows - block.row),
            std::min(block.columns, program_.whole_.columns - block.column)};
  }

  void RunPanel() {
    for (const int index : program_.panel_loads_) {
      const Port& port = program_.ports_[index];
      Gather(port, panels_ + port.panel, program_.PanelStride(port), panel_);
    }
    const int64_t end = panel_.row + panel_.rows;
    for (int64_t row = panel_.row; row < end; row += program_.block_.rows) {
      const int64_t rows = std::min(program_.block_.rows, end - row);
      ForEachReduction(Reduction::Extent::kRow, [&](int i) {
        std::fill_n(Window(i) + (row - window_row_), rows, Partial{});
      });
      for (const Pass& pass : program_.passes_) RunPass(pass, row, rows);
      if (const int64_t held = row + rows - window_row_; held >= kLoopStep || row + rows == end) {
        ForEachReduction(Reduction::Extent::kRow, [&](int i) {
          HandOn(i, item_ % program_.items_.columns, Window(i), window_row_, held);
        });
        window_row_ += held;
      }
    }
    for (const int index : program_.panel_stores_) {
      const Port& port = program_.ports_[index];
      Scatter(port, panels_ + port.panel, {program_.PanelStride(port), 1}, panel_);
    }
  }

  void RunPass(const Pass& pass, int64_t row, int64_t rows) {
    Compute(pass.per_row, {row, 0, rows, 1});
    if (area_.column == 0) {
      if (row == 0) Store(pass.fixed_stores, {0, 0, 1, 1});
      Store(pass.row_stores, {row, 0, rows, 1});
    }
    Compute(pass.spreads, {row, 0, rows, program_.block_.columns});
    if (pass.stores.empty() && pass.reductions.empty()) return;
    const int64_t end = area_.column + area_.columns;
    const int64_t line = program_.line_;
    for (Block block{row, area_.column, rows, 0}; block.column < end;
         block.column += block.columns) {
      block.columns = std::min(program_.block_.columns, end - block.column);
      if (line > 0) block.columns = std::min(block.columns, line - block.column % line);
      if (!program_.prefetched_.empty()) LookAhead(pass, block);
      Compute(pass.per_element, block);
      // A store may go over what a reduction reads.
      for (const int reduction : pass.reductions) Reduce(reduction, block);
      Store(pass.stores, block);
    }
  }

  // A kernel that comes back to a row, or stays within some columns, goes on below.
  void LookAhead(const Pass& pass, const Block& block) {
    prefetcher_.Clear();
    Block next = block;
    if (kernel_.num_passes > 1 || kernel_.schedule == Kernel::Schedule::kTile) {
      next.row += block.rows;
    } else if (next.column += block.columns; next.column == program_.whole_.columns) {
      next = {block.row + block.rows, 0, block.rows, block.columns};
    }
    next = Clipped(next);
    for (const int index : program_.prefetched_) {
      const Port& port = program_.ports_[index];
      port.layout.ForEachPiece(next, [&](const Piece& piece) {
        const bool dense = piece.grid.row_stride == piece.part.columns;
        for (int64_t row = 0; row < (dense ? 1 : piece.part.rows); ++row) {
          prefetcher_.Add(
              Buffer(port.buffer) + (piece.offset + row * piece.grid.row_stride) * port.size,
              (dense ? piece.part.size() : piece.part.columns) * port.size);
        }
      });
    }
    prefetcher_.SpreadOver(std::ssize(pass.per_element) + std::ssize(pass.reductions) + 1);
  }

  // `stride` is from one row of the target to the next.
  void Gather(const Port& port, std::byte* target, int64_t stride, const Block& block) const {
    port.layout.ForEachPiece(block, [&](const Piece& piece) {
      const auto [row, column, rows, columns] = piece.part;
      port.copy(target + (row * stride + column) * port.size, {stride, 1},
                Buffer(port.buffer) + piece.offset * port.size, piece.grid, rows, columns);
    });
  }

  void Scatter(const Port& port, const std::byte* source, Grid grid, const Block& block) const {
    port.layout.ForEachPiece(block, [&](const Piece& piece) {
      const auto [row, column, rows, columns] = piece.part;
      port.write(Buffer(port.buffer) + piece.offset * port.size, piece.grid,
                 source + (row * grid.row_stride + column * grid.column_stride) * port.size, grid,
                 piece.grid.row_stride == 0 ? 1 : rows,
                 piece.grid.column_stride == 0 ? 1 : columns);
    });
  }

  std::byte* InPanel(const Port& port, const Block& block) const {
    const int64_t row = block.row - panel_.row;
    return panels_ + port.panel +
           (row * program_.PanelStride(port) + block.column - panel_.column) * port.size;
  }

  // Where a loop can write a store's block itself, or null.
  std::byte* DirectTarget(const Port& port, const Block& block) const {
    if (block.size() % kLoopStep != 0) return nullptr;
    if (port.panel >= 0) return block.rows == 1 ? InPanel(port, block) : nullptr;
    if (port.write != port.copy) return nullptr;
    const Piece piece = port.layout.PieceAt(block);
    return IsDense(piece, block) ? Buffer(port.buffer) + piece.offset * port.size : nullptr;
  }

  void Store(const std::vector<int>& stores, const Block& block) {
    prefetcher_.TakeTurn();
    for (const int index : stores) {
      const Port& port = program_.ports_[index];
      const Operand value = values_[port.value];
      if (value.step != 0 && value.data == DirectTarget(port, block)) continue;
      const Grid grid = value.step == 0 ? Grid{0, 0} : Grid{block.columns, 1};
      if (port.panel < 0) {
        Scatter(port, value.data, grid, block);
      } else {
        port.copy(InPanel(port, block), {program_.PanelStride(port), 1}, value.data, grid,
                  block.rows, block.columns);
      }
    }
  }

  static Operand Uniform(const Step& step, std::byte* target, const void* element) {
    step.copy(target, {0, 1}, element, {0, 0}, 1, kLoopStep);
    return {target, 0};
  }

  // Loops run on past the end of a short block. They find its first element there, and not whatever
  // the memory held, which could take a slow path or raise a floating-point exception.
  static Operand Padded(const Step& step, std::byte* target, const Block& block) {
    if (const int64_t rest = -block.size() & (kLoopStep - 1); rest > 0)
      step.copy(target + block.size() * step.size, {0, 1}, target, {0, 0}, 1, rest);
    return {target, kLoopStep * step.size};
  }

  // Gives the buffer's own memory when the block lies there just as it would in the register, and
  // what loops read past its end is in the buffer too.
  Operand Load(const Step& step, std::byte* target, const Block& block) const {
    const Port& port = program_.ports_[step.port];
    if (port.panel >= 0) {
      port.copy(target, {block.columns, 1}, InPanel(port, block), {program_.PanelStride(port), 1},
                block.rows, block.columns);
      return Padded(step, target, block);
    }
    const Piece piece = port.layout.PieceAt(block);
    const std::byte* source = Buffer(port.buffer) + piece.offset * port.size;
    if (IsUniform(piece, block)) return Uniform(step, target, source);
    if (IsDense(piece, block) &&
        piece.offset + RoundUp(block.size(), kLoopStep) <= port.layout.end()) {
      return {source, kLoopStep * port.size};
    }
    Gather(port, target, block.columns, block);
    return Padded(step, target, block);
  }

  void WriteIndices(const Port& port, int64_t* target, const Block& block) const {
    port.layout.ForEachPiece(block, [&](const Piece& piece) {
      for (int64_t row = 0; row < piece.part.rows; ++row) {
        int64_t* line = target + (piece.part.row + row) * block.columns + piece.part.column;
        int64_t index = piece.offset + row * piece.grid.row_stride;
        const int64_t columns = piece.part.columns;
        const int64_t stride = piece.grid.column_stride;
        for (int64_t column = 0; column < columns; ++column, index += stride) line[column] = index;
      }
    });
  }

  Operand Reduced(const Step& step, std::byte* target, const Block& block) const {
    const Instr& instr = kernel_.instrs[step.value];
    const BlockProgram::Reducer& reducer = program_.reducers_[instr.reduction];
    for (int64_t row = 0; row < block.rows; ++row) {
      reducer.loops.finish(Window(instr.reduction)[block.row - window_row_ + row], instr.result,
                           kernel_.reductions[instr.reduction].correction,
                           target + row * step.size);
    }
    return block.rows == 1 ? Uniform(step, target, target) : Padded(step, target, block);
  }

  // All of a value's elements, in the spare register if it is uniform.
  const std::byte* Elements(int value, CopyLoop copy, const Block& block) const {
    if (values_[value].step != 0) return values_[value].data;
    copy(Register(0), {0, 1}, values_[value].data, {0, 0}, 1, block.size());
    return Register(0);
  }

  // Uniform operands give a uniform result, which takes one run.
  Operand Map(const Step& step, std::byte* target, const Block& block) const {
    Operands in;
    bool uniform = true;
    for (int i = 0; i < kMaxOperands; ++i) {
      if (step.selection.operands[i] >= 0) in[i] = values_[step.selection.operands[i]];
      uniform = uniform && in[i].step == 0;
    }
    if (step.kind == Step::Kind::kLookup) in[1].data = step.table;
    if (step.kind == Step::Kind::kTake) {
      const Instr& instr = kernel_.instrs[step.value];
      in[1].data = Buffer(instr.access.buffer);
      in[2].data = reinterpret_cast<const std::byte*>(&instr.bits);
    }
    if (step.port >= 0 && !uniform) {
      if (std::byte* direct = DirectTarget(program_.ports_[step.port], block)) target = direct;
    }
    step.selection.loop(target, in, uniform ? kLoopStep : RoundUp(block.size(), kLoopStep));
    return {target, uniform ? 0 : kLoopStep * step.size};
  }

  Operand Execute(const Step& step, const Block& block) const {
    std::byte* target = Register(step.target);
    const int operand = step.selection.operands[0];
    switch (step.kind) {
      case Step::Kind::kLoad: return Load(step, target, block);
      case Step::Kind::kConstant: return Uniform(step, target, &kernel_.instrs[step.value].bits);
      case Step::Kind::kReduced: return Reduced(step, target, block);
      case Step::Kind::kIndex:
        WriteIndices(program_.ports_[step.port], reinterpret_cast<int64_t*>(target), block);
        if (block.size() == 1) return Uniform(step, target, target);
        break;
      case Step::Kind::kBlockMax:
        FindBlockMaxLoop(kernel_.instrs[step.value].primitive, program_.isa_)(
            target, Elements(operand, step.copy, block), block.rows, block.columns);
        break;
      case Step::Kind::kSpread:
        if (values_[operand].step == 0) return values_[operand];
        step.copy(target, {block.columns, 1}, values_[operand].data, {1, 0}, block.rows,
                  block.columns);
        break;
      default: return Map(step, target, block);
    }
    return Padded(step, target, block);
  }

  void Compute(const std::vector<Step>& steps, const Block& block) {
    for (const Step& step : steps) {
      prefetcher_.TakeTurn();
      values_[step.value] = Execute(step, block);
    }
  }

  // This item's partial results: one for a reduction over everything, or one for each row from
  // window_row_ on.
  Partial* Window(int index) const {
    return reinterpret_cast<Partial*>(windows_ + index * window_bytes_);
  }

  std::byte* ColumnValues(int index) const {
    return Register(program_.num_registers_) + 2 * column_bytes_ * index;
  }
  double* ColumnSquares(int index) const {
    return reinterpret_cast<double*>(ColumnValues(index) + column_bytes_);
  }

  void Reduce(int index, const Block& block) {
    prefetcher_.TakeTurn();
    const Reduction::Extent extent = kernel_.reductions[index].extent;
    const BlockProgram::Reducer& reducer = program_.reducers_[index];
    const ReduceLoops& loops = reducer.loops;
    const std::byte* elements = Elements(reducer.value, reducer.copy, block);
    Partial* partials = Window(index);
    if (extent == Reduction::Extent::kAll)
      return loops.merge(*partials, loops.reduce(elements, block.size()));
    for (int64_t row = 0; row < block.rows; ++row, elements += block.columns * reducer.size) {
      if (extent == Reduction::Extent::kRow) {
        loops.merge(partials[block.row - window_row_ + row], loops.reduce(elements, block.columns));
      } else {
        const int64_t first = block.column - area_.column;
        loops.add_row(ColumnValues(index) + first * 8, ColumnSquares(index) + first,
                      block.row - area_.row + row, elements, block.columns);
      }
    }
  }

  const BlockProgram& program_;
  const Kernel& kernel_;
  std::span<void* const> buffers_;
  Partial* partials_;
  int64_t register_bytes_;
  std::byte* registers_;
  int64_t column_bytes_;
  int64_t window_bytes_;
  std::byte* windows_;
  std::byte* panels_;
  Operand* values_;  // where each value's current block is
  Prefetcher prefetcher_;
  int64_t item_ = 0;
  Block area_ = {};  // of that item
  Block panel_ = {};
  int64_t window_row_ = 0;
};

void BlockProgram::RunItems(std::span<void* const> buffers, std::byte* partials, std::byte* own,
                            int64_t first, int64_t end) const {
  if (first < end) Worker(*this, buffers, partials, own).RunItems(first, end);
}

void BlockProgram::Finish(std::span<void* const> buffers, std::byte* partials, std::byte* own,
                          int share, int shares) const {
  const Worker worker(*this, buffers, partials, own);
  for (int i = 0; i < std::ssize(reducers_); ++i) {
    if (reducers_[i].pieces == 1 || reducers_[i].outputs.empty()) continue;
    const int64_t runs = CeilDiv(reducers_[i].results, kLoopStep);
    for (int64_t run = runs * share / shares; run < runs * (share + 1) / shares; ++run)
      worker.MergePieces(i, run * kLoopStep);
  }
}

void BlockProgram::Run(std::span<void* const> buffers, std::byte* scratch, int threads) const {
  const int64_t items = num_items();
  // Even a region of one thread takes longer than a tiny kernel.
  if (items <= 1) {
    RunItems(buffers, scratch, scratch + PartialBytes(), 0, items);
    FinishStreaming();
    if (num_partials_ > 0) Finish(buffers, scratch, scratch + PartialBytes(), 0, 1);
    return;
  }
#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num();
    const int team = omp_get_num_threads();
    std::byte* own = scratch + PartialBytes() + thread * WorkerBytes();
    RunItems(buffers, scratch, own, items * thread / team, items * (thread + 1) / team);
    FinishStreaming();
    if (num_partials_ > 0) {
#pragma omp barrier
      Finish(buffers, scratch, own, thread, team);
    }
  }
}

}  // namespace graphopt::cpu
