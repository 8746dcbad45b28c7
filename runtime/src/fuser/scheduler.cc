// Brings a kernel from the order in which it was built to the form that back ends take.
#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "runtime/src/fuser/kernel_builder.h"

namespace graphopt {
namespace {

// Registers run out beyond these.
constexpr size_t kMaxInstrs = 200;
constexpr size_t kMaxReductions = 6;
// A tile with a shorter side than this is mostly empty.
constexpr int64_t kLeastTransposedSide = 16;

// A GPU holds the partial results of a row kernel's column reductions in registers.
constexpr int64_t kLeastColumnsBesideRows = 64;
constexpr int64_t kMostColumnsBesideRows = 8192;
constexpr int64_t kMostColumnResultsBesideRows = 2 * kMostColumnsBesideRows;

// Keeps the items that are `used`, and gives each old position's new one.
template <typename T>
std::vector<int> Compact(std::vector<T>& items, const std::vector<bool>& used) {
  std::vector<T> kept;
  std::vector<int> moved(items.size(), -1);
  for (size_t i = 0; i < items.size(); ++i) {
    if (!used[i]) continue;
    moved[i] = static_cast<int>(kept.size());
    kept.push_back(std::move(items[i]));
  }
  items = std::move(kept);
  return moved;
}

template <typename F>
void DropDeadWork(Kernel& kernel, const F& is_dead) {
  std::erase_if(kernel.stores, is_dead);
  std::vector<bool> used(kernel.instrs.size());
  std::vector<bool> used_reductions(kernel.reductions.size());
  const auto use_reduction = [&](size_t i) {
    used_reductions[i] = used[kernel.reductions[i].value] = true;
  };
  for (const Store& store : kernel.stores) used[store.value] = true;
  if (kernel.gate >= 0) used[kernel.gate] = true;
  for (size_t i = 0; i < kernel.reductions.size(); ++i) {
    if (!std::ranges::all_of(kernel.reductions[i].outputs, is_dead)) use_reduction(i);
  }
  for (size_t i = used.size(); i-- > 0;) {
    if (used[i] && kernel.instrs[i].reduction >= 0) use_reduction(kernel.instrs[i].reduction);
    for (const int operand : kernel.instrs[i].operands) {
      if (used[i] && operand >= 0) used[operand] = true;
    }
  }
  const std::vector<int> moved = Compact(kernel.instrs, used);
  const std::vector<int> moved_reductions = Compact(kernel.reductions, used_reductions);
  for (Instr& instr : kernel.instrs) {
    for (int& operand : instr.operands) operand = operand < 0 ? operand : moved[operand];
    if (instr.reduction >= 0) instr.reduction = moved_reductions[instr.reduction];
  }
  for (Store& store : kernel.stores) store.value = moved[store.value];
  if (kernel.gate >= 0) kernel.gate = moved[kernel.gate];
  for (Reduction& reduction : kernel.reductions) reduction.value = moved[reduction.value];
}

void PermuteDims(Kernel& kernel, const Ints& order) {
  ForEachAccess(kernel, [&](Access& access) {
    access.strides = StridedView{kernel.dims, access.strides}.Permuted(order).strides;
  });
  kernel.dims = StridedView{kernel.dims, kernel.dims}.Permuted(order).shape;
}

// Where all tensors lie in one order that is not the graph's, as channels-last ones do, the kernel
// goes through them in that order.
void FollowMemory(Kernel& kernel) {
  const auto keeps_dims = [](const Reduction& one) { return !one.outputs[0].access.IsFixed(); };
  if (std::ranges::any_of(kernel.reductions, keeps_dims)) return;
  Ints order;
  ForEachAccess(kernel, [&](const Access& access) {
    if (order.empty() && std::ranges::count(access.strides, 0) == 0)
      order = StorageOrder(access.strides);
  });
  bool agree = !std::ranges::is_sorted(order);
  ForEachAccess(kernel, [&](const Access& access) {
    int64_t previous = INT64_MAX;
    for (const int64_t dim : order) {
      if (const int64_t stride = access.strides[dim]; stride != 0)
        agree = agree && stride < std::exchange(previous, stride);
    }
  });
  if (agree) PermuteDims(kernel, order);
}

void MergeDims(Kernel& kernel) {
  if (kernel.dims.empty()) {
    kernel.dims = {1};
    ForEachAccess(kernel, [](Access& access) { access.strides = {0}; });
  }
  for (size_t dim = kernel.dims.size() - 1; dim > 0; --dim) {
    bool mergeable = true;
    ForEachAccess(kernel, [&](const Access& access) {
      mergeable = mergeable && access.strides[dim - 1] == access.strides[dim] * kernel.dims[dim];
    });
    if (!mergeable) continue;
    kernel.dims[dim] *= kernel.dims[dim - 1];
    kernel.dims.erase(kernel.dims.begin() + dim - 1);
    ForEachAccess(kernel,
                  [&](Access& access) { access.strides.erase(access.strides.begin() + dim - 1); });
  }
}

// A dim other than the last along which some access runs through memory, or -1. With
// `skip_scales`, an access that is the same throughout a block does not count.
int FindTransposedDim(Kernel& kernel, bool skip_scales) {
  int found = -1;
  ForEachAccess(kernel, [&](const Access& access) {
    for (size_t i = 0; skip_scales && i < kernel.dims.size(); ++i) {
      if (kernel.dims[i] == kernel.block_side && access.strides[i] == 0) return;
    }
    const auto dim = std::ranges::find(access.strides, 1) - access.strides.begin();
    if (found < 0 && access.buffer >= 0 && access.strides.back() > 1 &&
        dim < std::ssize(access.strides) &&
        std::min(kernel.dims[dim], kernel.dims.back()) >= kLeastTransposedSide) {
      found = static_cast<int>(dim);
    }
  });
  return found;
}

// The row dims go first, ending in `last_row_dim` if that is one of them.
void OrderDims(Kernel& kernel, const std::vector<bool>& is_row, int last_row_dim) {
  Ints order(kernel.dims.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t dim) {
    return std::pair(!is_row[dim] ? 2 : dim == last_row_dim ? 1 : 0, dim);
  });
  PermuteDims(kernel, order);
  kernel.num_row_dims = static_cast<int>(std::ranges::count(is_row, true));
}

std::vector<bool> KeptDims(const Reduction& reduction) {
  std::vector<bool> kept;
  for (const int64_t stride : reduction.outputs[0].access.strides) kept.push_back(stride != 0);
  return kept;
}

bool IsReused(const Kernel& kernel, int reduction) {
  return std::ranges::count(kernel.instrs, reduction, &Instr::reduction) > 0;
}

// Whether a kernel whose rows are the dims `is_row` can also make its reductions along columns.
bool CanReduceBothWays(const Kernel& kernel, const std::vector<bool>& is_row) {
  int64_t columns = 1;
  for (size_t dim = 0; dim < is_row.size(); ++dim) columns *= is_row[dim] ? 1 : kernel.dims[dim];
  int64_t results = 0;
  for (int i = 0; i < std::ssize(kernel.reductions); ++i) {
    const Reduction& reduction = kernel.reductions[i];
    if (reduction.extent != Reduction::Extent::kColumn) continue;
    if (reduction.kind == Reduction::Kind::kVariance ||
        reduction.kind == Reduction::Kind::kExpSum || IsReused(kernel, i) ||
        kernel.instrs[reduction.value].dtype != DType::kF32) {
      return false;
    }
    results += columns;
  }
  return is_row.front() && std::ranges::is_sorted(is_row, std::greater()) &&
         columns >= kLeastColumnsBesideRows && columns <= kMostColumnsBesideRows &&
         results <= kMostColumnResultsBesideRows;
}

// Which dims the reductions keep, if they agree, or else those along rows, if the others keep just
// the rest. Those that keep none may join any others, unless a later pass uses them.
bool FindKeptDims(Kernel& kernel, std::vector<bool>& kept) {
  std::vector<bool> columns;
  for (int i = 0; i < std::ssize(kernel.reductions); ++i) {
    Reduction& reduction = kernel.reductions[i];
    if (reduction.outputs[0].access.IsFixed() && !IsReused(kernel, i)) continue;
    const std::vector<bool> own = KeptDims(reduction);
    std::vector<bool>& others = own.back() ? columns : kept;
    if (!others.empty() && others != own) return false;
    others = own;
    reduction.extent = own.back() ? Reduction::Extent::kColumn : Reduction::Extent::kRow;
  }
  if (columns.empty()) return true;
  if (kept.empty()) {
    kept = columns;
    return true;
  }
  columns.flip();
  return kept == columns && CanReduceBothWays(kernel, kept);
}

// What a maximum is taken over, if that is a block which a tile can hold.
struct BlockMax {
  int side;
  bool across = false;  // over the last dims
  // The dims that go down a column, which must be the last of the rows.
  int down_first = 0;
  int down_end = 0;

  bool down() const { return down_end > 0; }
};

std::optional<BlockMax> AsBlockMax(const Kernel& kernel, const Reduction& reduction) {
  // A GPU's thread takes this many neighbours in a row.
  constexpr int kLanes = 8;
  const std::vector<bool> kept = KeptDims(reduction);
  if (reduction.kind != Reduction::Kind::kMax || reduction.outputs[0].access.IsFixed() ||
      kernel.instrs[reduction.value].dtype != DType::kF32)
    return std::nullopt;
  for (const int side : kBlockSides) {
    int dim = static_cast<int>(kept.size());
    const auto take_side = [&] {
      int64_t length = 1;
      while (dim > 0 && !kept[dim - 1] && length < side) length *= kernel.dims[--dim];
      return length == side;
    };
    const auto skip_kept = [&] {
      while (dim > 0 && kept[dim - 1]) --dim;
      return dim;
    };
    BlockMax block{side, !kept.back()};
    if (block.across && (kernel.dims.back() % kLanes != 0 || !take_side())) continue;
    block.down_end = skip_kept();
    if (block.down() && !take_side()) continue;
    block.down_first = dim;
    if (skip_kept() == 0 && (block.across || block.down())) return block;
  }
  return std::nullopt;
}

// Makes the reduction an instruction, and its output a store.
void TakeWithinTiles(Kernel& kernel, int index, Primitive primitive) {
  Reduction& reduction = kernel.reductions[index];
  const Instr top = {.primitive = primitive, .operands = {reduction.value, -1, -1}};
  const auto used = std::ranges::find(kernel.instrs, index, &Instr::reduction);
  auto value = static_cast<int>(used - kernel.instrs.begin());
  if (used == kernel.instrs.end()) kernel.instrs.emplace_back();
  kernel.instrs[value] = top;
  const Reduction::Output output = std::exchange(reduction.outputs, {})[0];
  if (output.dtype != top.dtype) {
    kernel.instrs.push_back(
        {.primitive = Primitive::kConvert, .dtype = output.dtype, .operands = {value, -1, -1}});
    value = static_cast<int>(kernel.instrs.size()) - 1;
  }
  kernel.stores.push_back({value, output.access});
}

// The first of the last dims, which together have that length.
int FirstOfLast(const Kernel& kernel, int64_t length) {
  int dim = static_cast<int>(kernel.dims.size());
  while (length > 1) length /= kernel.dims[--dim];
  return dim;
}

// A tile holds whole blocks both ways, so their maxima can be used at once, beside transposed
// stores and reductions along columns. The dims keep their order.
bool ScheduleBlocks(Kernel& kernel) {
  const int rank = static_cast<int>(kernel.dims.size());
  int row_dims = -1;
  int most_row_dims = rank;
  const auto divide_at = [&](int dim) {
    if (row_dims < 0) row_dims = dim;
    return dim == row_dims && dim > 0 && dim < rank;
  };
  for (int i = 0; i < std::ssize(kernel.reductions); ++i) {
    Reduction& reduction = kernel.reductions[i];
    const std::vector<bool> kept = KeptDims(reduction);
    const std::optional<BlockMax> block = AsBlockMax(kernel, reduction);
    if (block && (block->across || block->down_first > 0 || IsReused(kernel, i))) {
      const int other_side = std::exchange(kernel.block_side, block->side);
      if (other_side != 0 && other_side != block->side) return false;
      if (block->down() && !divide_at(block->down_end)) return false;
      if (block->across) most_row_dims = std::min(most_row_dims, FirstOfLast(kernel, block->side));
      TakeWithinTiles(kernel, i,
                      !block->down()  ? Primitive::kMaxAcross
                      : block->across ? Primitive::kMaxOfSquare
                                      : Primitive::kMaxDown);
    } else if (IsReused(kernel, i)) {
      return false;
    } else if (!reduction.outputs[0].access.IsFixed()) {
      if (!std::ranges::is_sorted(kept) ||
          !divide_at(static_cast<int>(std::ranges::count(kept, false))))
        return false;
      reduction.extent = Reduction::Extent::kColumn;
    }
  }
  const int transposed = FindTransposedDim(kernel, true);
  if (transposed >= 0 ? !divide_at(transposed + 1) : row_dims < 0) return false;
  if (row_dims > most_row_dims) return false;
  kernel.schedule = Kernel::Schedule::kTile;
  kernel.num_row_dims = row_dims;
  return true;
}

bool ScheduleWhole(Kernel& kernel, bool picky, bool long_rows) {
  std::vector<bool> is_row;
  if (!FindKeptDims(kernel, is_row)) return false;
  const int transposed = FindTransposedDim(kernel, false);
  const bool reuses = std::ranges::count(kernel.instrs, Primitive::kReduced, &Instr::primitive) > 0;
  const bool large = Product(kernel.dims) > kMaxReusedRow;
  if (is_row.empty()) {
    kernel.schedule = transposed >= 0 ? Kernel::Schedule::kTile : Kernel::Schedule::kFlat;
    is_row.assign(kernel.dims.size(), transposed >= 0);
    is_row.back() = false;
  } else if (is_row.back()) {
    if (reuses || (picky && large && transposed >= 0 && is_row[transposed])) return false;
    kernel.schedule = Kernel::Schedule::kTile;
    is_row.flip();
  } else {
    if (picky && large && transposed >= 0) return false;
    kernel.schedule = Kernel::Schedule::kRow;
  }
  const bool rows_are_runs = std::ranges::is_sorted(is_row, std::greater());
  OrderDims(kernel, is_row, kernel.schedule == Kernel::Schedule::kTile ? transposed : -1);
  if (long_rows && IsReusableLongRow(kernel.rows(), kernel.columns(), kernel.dims.back()))
    return true;
  // One block must take a whole row, which is slow if rows are long and so few.
  return !(picky && reuses && (kernel.columns() > kMaxReusedRow || (large && !rows_are_runs)));
}

// Leaves the kernel as it is if `schedule` refuses it.
template <typename F>
bool Try(Kernel& kernel, const F& schedule) {
  Kernel changed = kernel;
  const bool done = schedule(changed);
  if (done) kernel = std::move(changed);
  return done;
}

}  // namespace

bool ScheduleKernel(Kernel& kernel, const std::vector<bool>* live, bool picky, bool long_rows) {
  const auto is_dead = [&](const auto& write) {
    return live != nullptr && !(*live)[write.access.buffer];
  };
  DropDeadWork(kernel, is_dead);
  if (picky && (kernel.instrs.size() > kMaxInstrs || kernel.reductions.size() > kMaxReductions))
    return false;
  FollowMemory(kernel);
  MergeDims(kernel);

  const bool has_blocks = std::ranges::any_of(kernel.reductions, [&](const Reduction& reduction) {
    return AsBlockMax(kernel, reduction).has_value();
  });
  if (!has_blocks ||
      !Try(kernel, [&](Kernel& one) { return ScheduleWhole(one, true, long_rows); })) {
    if (has_blocks && Try(kernel, ScheduleBlocks)) {
      DropDeadWork(kernel, is_dead);
      if (std::ranges::none_of(kernel.instrs, &Instr::IsBlockMax)) kernel.block_side = 0;
    } else if (!ScheduleWhole(kernel, picky, long_rows)) {
      return false;
    }
  }
  for (Reduction& reduction : kernel.reductions) std::erase_if(reduction.outputs, is_dead);
  kernel.Analyze();
  return true;
}

}  // namespace graphopt
