// Brings a kernel from the order in which it was built to the form that back ends take.
#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/src/fuser/kernel_builder.h"

namespace graphopt {
namespace {

// Registers run out beyond these.
constexpr size_t kMaxInstrs = 200;
constexpr size_t kMaxReductions = 6;
// A tile with a shorter side than this is mostly empty.
constexpr int64_t kLeastTransposedSide = 16;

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
  for (Reduction& reduction : kernel.reductions) reduction.value = moved[reduction.value];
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

// A dim other than the last along which some access runs through memory, or -1.
int FindTransposedDim(Kernel& kernel) {
  int found = -1;
  ForEachAccess(kernel, [&](const Access& access) {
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
  ForEachAccess(kernel, [&](Access& access) {
    access.strides = StridedView{kernel.dims, access.strides}.Permuted(order).strides;
  });
  kernel.dims = StridedView{kernel.dims, kernel.dims}.Permuted(order).shape;
  kernel.num_row_dims = static_cast<int>(std::ranges::count(is_row, true));
}

// Which dims the reductions keep, if they agree. Those that keep none may join any others, unless
// a later pass uses them.
bool FindKeptDims(Kernel& kernel, std::vector<bool>& kept) {
  for (int i = 0; i < std::ssize(kernel.reductions); ++i) {
    Reduction& reduction = kernel.reductions[i];
    const Access& access = reduction.outputs[0].access;
    if (access.IsFixed() && std::ranges::count(kernel.instrs, i, &Instr::reduction) == 0) continue;
    std::vector<bool> own;
    for (const int64_t stride : access.strides) own.push_back(stride != 0);
    if (!kept.empty() && kept != own) return false;
    kept = own;
    reduction.extent = kept.back() ? Reduction::Extent::kColumn : Reduction::Extent::kRow;
  }
  return true;
}

}  // namespace

bool ScheduleKernel(Kernel& kernel, const std::vector<bool>* live, bool picky) {
  const auto is_dead = [&](const auto& write) {
    return live != nullptr && !(*live)[write.access.buffer];
  };
  DropDeadWork(kernel, is_dead);
  if (picky && (kernel.instrs.size() > kMaxInstrs || kernel.reductions.size() > kMaxReductions))
    return false;
  MergeDims(kernel);

  std::vector<bool> is_row;
  if (!FindKeptDims(kernel, is_row)) return false;
  const int transposed = FindTransposedDim(kernel);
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
  // One block must take a whole row, which is slow if rows are long and so few.
  if (picky && reuses && (kernel.columns() > kMaxReusedRow || (large && !rows_are_runs)))
    return false;

  for (Reduction& reduction : kernel.reductions) std::erase_if(reduction.outputs, is_dead);
  kernel.Analyze();
  return true;
}

}  // namespace graphopt
