// One thread's share of a BlockProgram.
#include <omp.h>

#include <algorithm>
#include <array>

#include "kernels/internal/cpu/block_program.h"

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
        values_(reinterpret_cast<Operand*>(panels_ + program.panel_bytes_)),
        operands_(values_ + 2 * kernel_.instrs.size()) {}

  void RunItems(int64_t first, int64_t end) {
    Compute(program_.per_kernel_, {0, 0, 1, 1}, Scope::kKernel);
    for (item_ = first; item_ < end; ++item_) RunItem();
  }

  void RunArea(const Block& area, const Operand& given) {
    given_ = given;
    Compute(program_.per_kernel_, {0, 0, 1, 1}, Scope::kKernel);
    area_ = panel_ = area;
    RunPanel();
  }

  // Merges the pieces of up to kBatch results, and stores them.
  void MergePieces(int index, int64_t first) const {
    const BlockProgram::Reducer& reducer = program_.reducers_[index];
    const int64_t count = std::min(kBatch, reducer.results - first);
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
  static constexpr int64_t kBatch = BlockProgram::kBatch;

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
    for (int64_t done = 0; done < count; done += kBatch)
      StoreResults(index, partials + done, first + done, std::min(kBatch, count - done));
  }

  void HandOnColumns(int index) const {
    const auto* values = reinterpret_cast<const int64_t*>(ColumnValues(index));
    std::array<Partial, kBatch> partials;
    for (int64_t first = 0; first < area_.columns; first += kBatch) {
      const int64_t count = std::min(kBatch, area_.columns - first);
      for (int64_t i = 0; i < count; ++i)
        partials[i] = {area_.rows, values[first + i], ColumnSquares(index)[first + i]};
      HandOn(index, item_ / program_.items_.columns, partials.data(), area_.column + first, count);
    }
  }

  // Up to kBatch of them.
  void StoreResults(int index, const Partial* totals, int64_t first, int64_t count) const {
    const Reduction& reduction = kernel_.reductions[index];
    const BlockProgram::Reducer& reducer = program_.reducers_[index];
    const DType dtype = kernel_.instrs[reduction.value].dtype;
    const int size = SizeBytes(dtype);
    const Block block = reduction.extent == Reduction::Extent::kColumn ? Block{0, first, 1, count}
                                                                       : Block{first, 0, count, 1};
    for (size_t number = 0; number < reduction.outputs.size(); ++number) {
      const Reduction::Output& output = reduction.outputs[number];
      alignas(64) std::array<std::byte, kBatch * 8> wide{};
      alignas(64) std::array<std::byte, kBatch * 8> converted;
      for (int64_t i = 0; i < count; ++i)
        reducer.loops.finish(totals[i], output.result, reduction.correction, &wide[i * size]);
      const Primitive convert = output.dtype == dtype ? Primitive::kBitcast : Primitive::kConvert;
      std::array<Operand, 2> operands = {{{converted.data()}, {wide.data()}}};
      FindMapLoop(convert, dtype, output.dtype, program_.isa_)(operands.data(), 1,
                                                               RoundUp(count, kLoopStep));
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
    for (int64_t row = panel_.row, rows = 0; row < end; row += rows) {
      rows = Shortened(row, std::min(program_.block_.rows, end - row), program_.line_.rows);
      ForEachReduction(Reduction::Extent::kRow, [&](int i) {
        std::fill_n(Window(i) + (row - window_row_), rows, Partial{});
      });
      for (const Pass& pass : program_.passes_) RunPass(pass, row, rows);
      if (const int64_t held = row + rows - window_row_; held >= kBatch || row + rows == end) {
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

  static int64_t Shortened(int64_t first, int64_t count, int64_t line) {
    return line > 0 ? std::min(count, line - first % line) : count;
  }

  void RunPass(const Pass& pass, int64_t row, int64_t rows) {
    Compute(pass.per_row, {row, 0, rows, 1}, Scope::kRow);
    if (area_.column == 0) {
      if (row == 0) Store(pass.fixed_stores, {0, 0, 1, 1});
      Store(pass.row_stores, {row, 0, rows, 1});
    }
    Compute(pass.spreads, {row, 0, rows, kLoopStep}, Scope::kElement);
    if (pass.stores.empty() && pass.reductions.empty()) return;
    const int64_t end = area_.column + area_.columns;
    for (Block block{row, area_.column, rows, 0}; block.column < end;
         block.column += block.columns) {
      block.columns = Shortened(block.column, std::min(program_.block_.columns, end - block.column),
                                program_.line_.columns);
      Compute(pass.per_element, block, Scope::kElement);
      // A store may go over what a reduction reads.
      for (const int reduction : pass.reductions) Reduce(reduction, block);
      Store(pass.stores, block);
    }
  }

  // Where the next block's loads lie. A kernel that comes back to a row, or stays within some
  // columns, goes on below.
  void LookAhead(const Block& block, Operand* operands) const {
    Block next = block;
    if (kernel_.num_passes > 1 || kernel_.schedule == Kernel::Schedule::kTile) {
      next.row += block.rows;
    } else if (next.column += block.columns; next.column == area_.column + area_.columns) {
      next = {block.row + block.rows, area_.column, block.rows, block.columns};
    }
    if (next.row >= program_.whole_.rows) next = block;
    for (const int load : program_.prefetched_) {
      const Port& port = program_.ports_[program_.port_of_[load]];
      *operands++ = IsGiven(port) ? given_ : InPlace(port, port.layout.PieceAt(next));
    }
  }

  bool IsGiven(const Port& port) const {
    return given_.data != nullptr && port.buffer == kernel_.num_buffers - 1;
  }

  Operand InPlace(const Port& port, const Piece& piece) const {
    return {Buffer(port.buffer) + piece.offset * port.size, piece.grid.row_stride * port.size};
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

  Operand InPanel(const Port& port, const Block& block) const {
    const int64_t step = program_.PanelStride(port) * port.size;
    return {panels_ + port.panel + (block.row - panel_.row) * step +
                (block.column - panel_.column) * port.size,
            step};
  }

  static Grid GridOf(const Operand& operand, int size) {
    return {operand.row_step / size, operand.uniform ? 0 : 1};
  }

  // Where a loop can write a store's block itself, or null.
  Operand DirectTarget(const Port& port, const Block& block) const {
    if (block.columns % kLoopStep != 0) return {};
    if (port.panel >= 0) return InPanel(port, block);
    if (port.write != port.copy) return {};
    const Piece piece = port.layout.PieceAt(block);
    const bool is_own = block.rows == 1 || piece.grid.row_stride >= block.columns;
    return HasDenseRows(piece, block) && is_own ? InPlace(port, piece) : Operand{};
  }

  void Store(const std::vector<int>& stores, const Block& block) const {
    for (const int index : stores) {
      const Port& port = program_.ports_[index];
      const Operand value = values_[port.value];
      if (value.data == DirectTarget(port, block).data) continue;
      if (port.panel < 0) {
        Scatter(port, value.data, GridOf(value, port.size), block);
      } else {
        port.copy(InPanel(port, block).data, {program_.PanelStride(port), 1}, value.data,
                  GridOf(value, port.size), block.rows, block.columns);
      }
    }
  }

  // A register's rows are padded to whole steps, but the values of rows are one such row.
  Operand InRegister(int index, int size, const Block& block, Scope scope) const {
    if (scope == Scope::kKernel) return {Register(index), 0, true};
    return {Register(index), (scope == Scope::kRow ? 1 : RoundUp(block.columns, kLoopStep)) * size};
  }

  static Block Looped(const Block& block, Scope scope) {
    return scope == Scope::kRow ? Block{0, 0, 1, block.rows} : block;
  }

  // Loops run on past the end of a row. They find its first element there, and not whatever the
  // memory held, which could take a slow path or raise a floating-point exception.
  static void Pad(CopyLoop copy, const Operand& value, int size, const Block& looped) {
    const int64_t stride = value.row_step / size;
    if (const int64_t rest = -looped.columns & (kLoopStep - 1); rest > 0)
      copy(value.data + looped.columns * size, {stride, 1}, value.data, {stride, 0}, looped.rows,
           rest);
  }

  // The buffer's own memory if the rows are dense there, and what loops read past their ends is in
  // the buffer too. Or else null.
  Operand LoadInPlace(const Port& port, const Block& block) const {
    if (IsGiven(port))
      return {given_.data + (block.row - area_.row) * given_.row_step +
                  (block.column - area_.column) * port.size,
              given_.row_step};
    if (port.panel >= 0) return block.columns % kLoopStep == 0 ? InPanel(port, block) : Operand{};
    const Piece piece = port.layout.PieceAt(block);
    const int64_t end = piece.offset +
                        std::max<int64_t>(piece.grid.row_stride, 0) * (block.rows - 1) +
                        RoundUp(block.columns, kLoopStep);
    return HasDenseRows(piece, block) && end <= port.layout.end() ? InPlace(port, piece)
                                                                  : Operand{};
  }

  // The steps that fill a register themselves.
  void Fill(const Step& step, const Operand& target, const Block& block) const {
    const auto [value, size, unused, store] = step.results[0];
    const int64_t stride = target.row_step / size;
    if (step.kind == Step::Kind::kConstant) {
      step.copy(target.data, {0, 1}, &kernel_.instrs[value].bits, {0, 0}, 1, 1);
    } else if (step.kind == Step::Kind::kSpread) {
      step.copy(target.data, {stride, 1}, values_[step.operands[0]].data, {1, 0}, block.rows,
                kLoopStep);
    } else if (step.kind == Step::Kind::kReduced) {
      const Instr& instr = kernel_.instrs[value];
      for (int64_t row = 0; row < block.rows; ++row) {
        program_.reducers_[instr.reduction].loops.finish(
            Window(instr.reduction)[block.row - window_row_ + row], instr.result,
            kernel_.reductions[instr.reduction].correction, target.data + row * size);
      }
    } else if (const Port& port = program_.ports_[step.port]; step.kind == Step::Kind::kIndex) {
      port.layout.ForEachPiece(block, [&](const Piece& piece) {
        const auto [row, column, rows, columns] = piece.part;
        program_.indices_({target.data + (row * stride + column) * size, target.row_step},
                          piece.offset, piece.grid.row_stride, piece.grid.column_stride, rows,
                          columns);
      });
    } else if (port.panel >= 0) {
      port.copy(target.data, {stride, 1}, InPanel(port, block).data,
                {program_.PanelStride(port), 1}, block.rows, block.columns);
    } else {
      Gather(port, target.data, stride, block);
    }
  }

  // All of a value's elements, in the spare register if it is uniform.
  Operand Elements(int value, int size, CopyLoop copy, const Block& block) const {
    if (!values_[value].uniform) return values_[value];
    const Operand spare = InRegister(0, size, block, Scope::kElement);
    copy(spare.data, GridOf(spare, size), values_[value].data, GridOf(values_[value], size),
         block.rows, RoundUp(block.columns, kLoopStep));
    return spare;
  }

  void RunLoop(const Step& step, const Block& block, Scope scope) const {
    Operand* next = operands_;
    for (const auto& [value, size, target, store] : step.results) {
      const Operand direct = store < 0 ? Operand{} : DirectTarget(program_.ports_[store], block);
      *next++ = values_[value] =
          direct.data != nullptr ? direct : InRegister(target, size, block, scope);
    }
    const Instr& instr = kernel_.instrs[step.results[0].value];
    for (const int operand : step.operands)
      *next++ = instr.IsBlockMax() ? Elements(operand, sizeof(float), step.copy, block)
                                   : values_[operand];
    if (step.kind == Step::Kind::kLookup)
      *next++ = {const_cast<std::byte*>(program_.tables_.at(step.results[0].value).results.data())};
    if (step.kind == Step::Kind::kTake) {
      *next++ = {Buffer(instr.access.buffer)};
      *next++ = {reinterpret_cast<std::byte*>(const_cast<uint64_t*>(&instr.bits))};
    }
    if (step.prefetches) LookAhead(block, next);
    const Block looped = Looped(block, scope);
    step.loop(operands_, looped.rows, RoundUp(looped.columns, kLoopStep));
  }

  void Compute(const std::vector<Step>& steps, const Block& block, Scope scope) const {
    for (const Step& step : steps) {
      if (step.loop != nullptr) {
        RunLoop(step, block, scope);
        continue;
      }
      const auto [value, size, target, store] = step.results[0];
      Operand& place = values_[value];
      if (step.kind == Step::Kind::kLoad && scope == Scope::kElement) {
        place = LoadInPlace(program_.ports_[step.port], block);
        if (place.data != nullptr) continue;
      }
      place = InRegister(target, size, block, scope);
      place.uniform = place.uniform || step.kind == Step::Kind::kSpread;
      Fill(step, place, block);
      Pad(step.copy, place, size, Looped(block, scope));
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

  void Reduce(int index, const Block& block) const {
    const Reduction::Extent extent = kernel_.reductions[index].extent;
    const BlockProgram::Reducer& reducer = program_.reducers_[index];
    const Operand elements = Elements(reducer.value, reducer.size, reducer.copy, block);
    const Rows rows{elements.data, elements.row_step, block.rows, block.columns};
    if (extent == Reduction::Extent::kAll) return reducer.loops.add_all(*Window(index), rows);
    if (extent == Reduction::Extent::kRow)
      return reducer.loops.add_rows(Window(index) + (block.row - window_row_), rows);
    const int64_t first = block.column - area_.column;
    reducer.loops.add_columns(ColumnValues(index) + first * 8, ColumnSquares(index) + first,
                              block.row - area_.row, rows);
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
  Operand* operands_;
  Operand given_;
  int64_t item_ = 0;
  Block area_ = {};  // of that item
  Block panel_ = {};
  int64_t window_row_ = 0;
};

void BlockProgram::RunItems(std::span<void* const> buffers, std::byte* partials, std::byte* own,
                            int64_t first, int64_t end) const {
  if (first < end) Worker(*this, buffers, partials, own).RunItems(first, end);
}

void BlockProgram::RunArea(std::span<void* const> buffers, std::byte* own, const Block& area,
                           const Operand& given) const {
  Worker(*this, buffers, nullptr, own).RunArea(area, given);
  FinishStreaming();
}

Stripes BlockProgram::Stored(std::span<void* const> buffers, const Block& area) const {
  const Port& port = ports_[0];
  const auto [part, offset, grid] = port.layout.PieceAt(area);
  if (grid.column_stride != 1 || port.write != port.copy) return {};
  return {static_cast<const std::byte*>(buffers[port.buffer]) + offset * port.size, part.rows,
          part.columns * port.size, grid.row_stride * port.size};
}

void BlockProgram::Finish(std::span<void* const> buffers, std::byte* partials, std::byte* own,
                          int share, int shares) const {
  const Worker worker(*this, buffers, partials, own);
  for (int i = 0; i < std::ssize(reducers_); ++i) {
    if (reducers_[i].pieces == 1 || reducers_[i].outputs.empty()) continue;
    const int64_t runs = CeilDiv(reducers_[i].results, kBatch);
    for (int64_t run = runs * share / shares; run < runs * (share + 1) / shares; ++run)
      worker.MergePieces(i, run * kBatch);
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
