// One thread's share of a BlockProgram.
#include <omp.h>

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/src/cpu/block_program.h"

namespace graphopt::cpu {

class Worker {
 public:
  Worker(const BlockProgram& program, std::span<void* const> buffers, std::byte* scratch,
         int thread)
      : program_(program),
        kernel_(program.kernel_),
        buffers_(buffers),
        partials_(reinterpret_cast<Partial*>(scratch)),
        register_bytes_(program.RegisterBytes()),
        registers_(scratch + program.PartialBytes() + thread * program.WorkerBytes()),
        column_bytes_(program.ColumnBytes()),
        values_(reinterpret_cast<const std::byte**>(
            ColumnValues(static_cast<int>(program.reducers_.size())))) {
    Compute(program_.per_kernel_, {0, 0, program_.block_.rows, program_.block_.columns});
  }

  void RunItem(int64_t item) {
    item_ = item;
    const auto [block_rows, block_columns] = program_.block_;
    const Block area = Area();
    ResetPartials(area);
    for (int64_t row = area.row; row < area.row + area.rows; row += block_rows) {
      const int64_t rows = std::min(block_rows, area.row + area.rows - row);
      for (const BlockProgram::Pass& pass : program_.passes_) {
        Compute(pass.per_row, {row, 0, rows, block_columns});
        if (row == 0 && area.column == 0) Store(pass.fixed_stores, {0, 0, 1, 1});
        for (int64_t column = area.column; column < area.column + area.columns;
             column += block_columns) {
          const Block block{row, column, rows,
                            std::min(block_columns, area.column + area.columns - column)};
          Compute(pass.per_element, block);
          Store(pass.stores, block);
          for (const int reduction : pass.reductions) Reduce(reduction, block, area);
        }
      }
    }
    KeepColumns(area);
  }

  // Merges the pieces of up to kLoopStep results, and stores them.
  void FinishReduction(int index, int64_t first) {
    const Reduction& reduction = kernel_.reductions[index];
    const BlockProgram::Reducer& reducer = program_.reducers_[index];
    const int64_t count = std::min(kLoopStep, reducer.results - first);
    Partial* totals = partials_ + reducer.first_partial + first;
    for (int64_t piece = 1; piece < reducer.pieces; ++piece) {
      for (int64_t i = 0; i < count; ++i)
        reducer.loops.merge(totals[i], totals[piece * reducer.results + i]);
    }
    const DType dtype = kernel_.instrs[reduction.value].dtype;
    const Block block = reduction.extent == Reduction::Extent::kColumn ? Block{0, first, 1, count}
                                                                       : Block{first, 0, count, 1};
    for (const Reduction::Output& output : reduction.outputs) {
      alignas(64) std::array<std::byte, kLoopStep * 8> wide{};
      alignas(64) std::array<std::byte, kLoopStep * 8> converted;
      for (int64_t i = 0; i < count; ++i) {
        reducer.loops.finish(totals[i], output.result, reduction.correction,
                             &wide[i * SizeBytes(dtype)]);
      }
      const Primitive convert = output.dtype == dtype ? Primitive::kBitcast : Primitive::kConvert;
      FindMapLoop(convert, dtype, output.dtype, program_.isa_)(converted.data(), wide.data(),
                                                               nullptr, nullptr, kLoopStep);
      Scatter(output.access, output.dtype, FindCopyLoop(output.dtype, program_.isa_),
              converted.data(), block);
    }
  }

 private:
  // A register holds a block row by row, without gaps.
  struct Block {
    int64_t row;
    int64_t column;
    int64_t rows;
    int64_t columns;

    int64_t size() const { return rows * columns; }
  };
  // A part of a block over which an access has fixed strides.
  struct Piece {
    int64_t in_block;
    int64_t in_buffer;
    Grid block_grid;
    Grid buffer_grid;
    int64_t rows;
    int64_t columns;
  };

  std::byte* Register(int64_t index) const { return registers_ + index * register_bytes_; }
  std::byte* Buffer(const Access& access) const {
    return static_cast<std::byte*>(buffers_[access.buffer]);
  }

  Block Area() const {
    const auto [rows, columns] = program_.item_;
    const int64_t row = item_ / program_.items_.columns * rows;
    const int64_t column = item_ % program_.items_.columns * columns;
    return {row, column, std::min(rows, program_.whole_.rows - row),
            std::min(columns, program_.whole_.columns - column)};
  }

  // The offset of point `index` of dims [first, end), and how many points follow it in a line.
  std::pair<int64_t, int64_t> Locate(const Access& access, int first, int end,
                                     int64_t index) const {
    if (first == end) return {0, 1};
    if (first + 1 == end) return {index * access.strides[first], kernel_.dims[first] - index};
    const int64_t run = kernel_.dims[end - 1] - index % kernel_.dims[end - 1];
    int64_t offset = 0;
    for (int dim = end; dim-- > first; index /= kernel_.dims[dim])
      offset += index % kernel_.dims[dim] * access.strides[dim];
    return {offset, run};
  }

  template <typename F>
  void ForEachPiece(const Access& access, const Block& block, const F& visit) const {
    const int split = kernel_.num_row_dims;
    const Grid grid{split > 0 ? access.strides[split - 1] : 0, access.strides.back()};
    for (int64_t row = 0, rows = 0; row < block.rows; row += rows) {
      const auto [row_offset, row_run] = Locate(access, 0, split, block.row + row);
      rows = std::min(row_run, block.rows - row);
      for (int64_t column = 0, columns = 0; column < block.columns; column += columns) {
        const auto [offset, run] =
            Locate(access, split, static_cast<int>(kernel_.dims.size()), block.column + column);
        columns = std::min(run, block.columns - column);
        Piece piece{row * block.columns + column,
                    access.offset + row_offset + offset,
                    {block.columns, 1},
                    grid,
                    rows,
                    columns};
        // The inner loop should walk along memory.
        if (grid.row_stride == 1 && (grid.column_stride > 1 || columns == 1)) {
          piece = {piece.in_block,          piece.in_buffer, {1, block.columns},
                   {grid.column_stride, 1}, columns,         rows};
        }
        visit(piece);
      }
    }
  }

  // Gives the buffer's own memory when the block lies there just as it would in the register.
  const std::byte* Load(const Instr& instr, CopyLoop copy, std::byte* target,
                        const Block& block) const {
    const int size = SizeBytes(instr.dtype);
    const std::byte* loaded = target;
    ForEachPiece(instr.access, block, [&](const Piece& piece) {
      const std::byte* source = Buffer(instr.access) + piece.in_buffer * size;
      if (piece.rows * piece.columns == block.size() && block.size() % kLoopStep == 0 &&
          piece.buffer_grid.column_stride == 1 && piece.block_grid.column_stride == 1 &&
          (piece.rows == 1 || piece.buffer_grid.row_stride == piece.block_grid.row_stride)) {
        loaded = source;
      } else {
        copy(target + piece.in_block * size, piece.block_grid, source, piece.buffer_grid,
             piece.rows, piece.columns);
      }
    });
    return loaded;
  }

  void Scatter(const Access& access, DType dtype, CopyLoop copy, const std::byte* source,
               const Block& block) const {
    const int size = SizeBytes(dtype);
    ForEachPiece(access, block, [&](const Piece& piece) {
      copy(Buffer(access) + piece.in_buffer * size, piece.buffer_grid,
           source + piece.in_block * size, piece.block_grid,
           piece.buffer_grid.row_stride == 0 ? 1 : piece.rows,
           piece.buffer_grid.column_stride == 0 ? 1 : piece.columns);
    });
  }

  void Store(const std::vector<int>& stores, const Block& block) const {
    for (const int index : stores) {
      const auto& [value, access] = kernel_.stores[index];
      Scatter(access, kernel_.instrs[value].dtype, program_.copy_loops_[value], values_[value],
              block);
    }
  }

  void WriteIndices(const Access& access, std::byte* target, const Block& block) const {
    ForEachPiece(access, block, [&](const Piece& piece) {
      for (int64_t row = 0; row < piece.rows; ++row) {
        for (int64_t column = 0; column < piece.columns; ++column) {
          const auto at = [&](const Grid& grid) {
            return row * grid.row_stride + column * grid.column_stride;
          };
          reinterpret_cast<int64_t*>(target)[piece.in_block + at(piece.block_grid)] =
              piece.in_buffer + at(piece.buffer_grid);
        }
      }
    });
  }

  void WriteReduced(const Instr& instr, CopyLoop copy, std::byte* target,
                    const Block& block) const {
    const BlockProgram::Reducer& reducer = program_.reducers_[instr.reduction];
    for (int64_t row = 0; row < block.rows; ++row) {
      alignas(8) std::array<std::byte, 8> value;
      reducer.loops.finish(partials_[reducer.first_partial + block.row + row], instr.result,
                           kernel_.reductions[instr.reduction].correction, value.data());
      copy(target + row * block.columns * SizeBytes(instr.dtype), {0, 1}, value.data(), {0, 0}, 1,
           block.columns);
    }
  }

  void Compute(const std::vector<BlockProgram::Step>& steps, const Block& block) {
    for (const auto [index, target_index] : steps) {
      const Instr& instr = kernel_.instrs[index];
      const CopyLoop copy = program_.copy_loops_[index];
      std::byte* target = Register(target_index);
      values_[index] = target;
      const auto operand = [&](int i) {
        return instr.operands[i] < 0 ? nullptr : values_[instr.operands[i]];
      };
      switch (instr.primitive) {
        case Primitive::kLoad: values_[index] = Load(instr, copy, target, block); break;
        case Primitive::kConstant:
          copy(target, {0, 1}, &instr.bits, {0, 0}, 1, block.size());
          break;
        case Primitive::kIndex: WriteIndices(instr.access, target, block); break;
        case Primitive::kTake:
          program_.map_loops_[index](target, operand(0), Buffer(instr.access), &instr.bits,
                                     RoundUp(block.size(), kLoopStep));
          break;
        case Primitive::kMaxAcross:
        case Primitive::kMaxDown:
          FindBlockMaxLoop(instr.primitive, program_.isa_)(target, operand(0), block.rows,
                                                           block.columns);
          break;
        case Primitive::kReduced: WriteReduced(instr, copy, target, block); break;
        default:
          program_.map_loops_[index](target, operand(0), operand(1), operand(2),
                                     RoundUp(block.size(), kLoopStep));
      }
    }
  }

  // This item's partial result for the first row or column.
  Partial* PartialsOf(int index) const {
    const BlockProgram::Reducer& reducer = program_.reducers_[index];
    int64_t piece = item_;
    if (kernel_.reductions[index].extent == Reduction::Extent::kRow)
      piece = item_ % program_.items_.columns;
    if (kernel_.reductions[index].extent == Reduction::Extent::kColumn)
      piece = item_ / program_.items_.columns;
    return partials_ + reducer.first_partial + piece * reducer.results;
  }

  std::byte* ColumnValues(int index) const {
    return Register(program_.num_registers_) + 2 * column_bytes_ * index;
  }
  double* ColumnSquares(int index) const {
    return reinterpret_cast<double*>(ColumnValues(index) + column_bytes_);
  }

  void ResetPartials(const Block& area) const {
    for (int i = 0; i < std::ssize(kernel_.reductions); ++i) {
      if (kernel_.reductions[i].extent == Reduction::Extent::kAll) *PartialsOf(i) = {};
      if (kernel_.reductions[i].extent == Reduction::Extent::kRow)
        std::fill_n(PartialsOf(i) + area.row, area.rows, Partial{});
    }
  }

  void Reduce(int index, const Block& block, const Block& area) const {
    const Reduction& reduction = kernel_.reductions[index];
    const ReduceLoops& loops = program_.reducers_[index].loops;
    const std::byte* elements = values_[reduction.value];
    if (reduction.extent == Reduction::Extent::kAll)
      return loops.merge(*PartialsOf(index), loops.reduce(elements, block.size()));
    Partial* partials = PartialsOf(index);
    const int64_t row_bytes = block.columns * SizeBytes(kernel_.instrs[reduction.value].dtype);
    for (int64_t row = 0; row < block.rows; ++row, elements += row_bytes) {
      if (reduction.extent == Reduction::Extent::kRow) {
        loops.merge(partials[block.row + row], loops.reduce(elements, block.columns));
      } else {
        const int64_t first = block.column - area.column;
        loops.add_row(ColumnValues(index) + first * 8, ColumnSquares(index) + first,
                      block.row - area.row + row, elements, block.columns);
      }
    }
  }

  void KeepColumns(const Block& area) const {
    for (int i = 0; i < std::ssize(kernel_.reductions); ++i) {
      if (kernel_.reductions[i].extent != Reduction::Extent::kColumn) continue;
      Partial* partials = PartialsOf(i) + area.column;
      for (int64_t column = 0; column < area.columns; ++column) {
        partials[column] = {area.rows, reinterpret_cast<const int64_t*>(ColumnValues(i))[column],
                            ColumnSquares(i)[column]};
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
  const std::byte** values_;  // by instruction: where its current block is
  int64_t item_ = 0;
};

void BlockProgram::Run(std::span<void* const> buffers, std::byte* scratch, int threads) const {
  const int64_t num_items = items_.rows * items_.columns;
#pragma omp parallel num_threads(threads) if (num_items > 1)
  {
    Worker worker(*this, buffers, scratch, omp_get_thread_num());
#pragma omp for schedule(static)
    for (int64_t item = 0; item < num_items; ++item) worker.RunItem(item);
    for (int i = 0; i < std::ssize(reducers_); ++i) {
#pragma omp for schedule(static) nowait
      for (int64_t first = 0; first < reducers_[i].results; first += kLoopStep)
        worker.FinishReduction(i, first);
    }
  }
}

}  // namespace graphopt::cpu
