#include "kernels/internal/kernel.h"

#include <algorithm>

namespace graphopt {
namespace {

bool IsZero(int64_t stride) { return stride == 0; }

}  // namespace

bool Access::IsFixed() const { return std::ranges::all_of(strides, IsZero); }

int64_t Kernel::rows() const { return Product(Ints(dims.begin(), dims.begin() + num_row_dims)); }
int64_t Kernel::columns() const { return Product(Ints(dims.begin() + num_row_dims, dims.end())); }

void Kernel::Analyze() {
  num_passes = 1;
  for (Instr& instr : instrs) {
    instr.scope = Scope::kKernel;
    instr.pass = 0;
    const Ints& strides = instr.access.strides;
    if (instr.primitive == Primitive::kReduced) {
      instr.scope = Scope::kRow;
      instr.pass = instrs[reductions[instr.reduction].value].pass + 1;
    } else if (instr.IsBlockMax()) {
      instr.scope = Scope::kElement;
    } else if (!instr.access.IsFixed()) {
      const bool by_row = schedule == Schedule::kRow &&
                          std::all_of(strides.begin() + num_row_dims, strides.end(), IsZero);
      instr.scope = by_row ? Scope::kRow : Scope::kElement;
    }
    for (const int operand : instr.operands) {
      if (operand < 0) continue;
      instr.scope = std::max(instr.scope, instrs[operand].scope);
      instr.pass = std::max(instr.pass, instrs[operand].pass);
    }
    num_passes = std::max(num_passes, instr.pass + 1);
  }
}

std::vector<int> Kernel::ElementInstrs(int pass) const {
  std::vector<bool> needed(instrs.size());
  for (const Store& store : stores) needed[store.value] = instrs[store.value].pass == pass;
  for (const Reduction& reduction : reductions)
    needed[reduction.value] = instrs[reduction.value].pass == pass;
  std::vector<int> found;
  for (int i = static_cast<int>(instrs.size()); i-- > 0;) {
    if (!needed[i] || instrs[i].scope != Scope::kElement) continue;
    found.push_back(i);
    for (const int operand : instrs[i].operands) {
      if (operand >= 0) needed[operand] = true;
    }
  }
  std::ranges::reverse(found);
  return found;
}

bool Kernel::IsTransposed(const Access& access) const {
  return schedule == Schedule::kTile && num_row_dims > 0 && !access.strides.empty() &&
         access.strides[num_row_dims - 1] == 1 && access.strides.back() > 1;
}

int64_t Kernel::Footprint(const Access& access, DType dtype) const {
  int64_t count = 1;
  int64_t span = 1;  // which is less if windows overlap
  for (size_t i = 0; i < dims.size(); ++i) {
    count *= access.strides[i] == 0 ? 1 : dims[i];
    span += access.strides[i] * (dims[i] - 1);
  }
  return std::min(count, span) * SizeBytes(dtype);
}

int64_t Kernel::BytesRead(int instr) const {
  const Instr& read = instrs[instr];
  if (read.primitive == Primitive::kLoad) return Footprint(read.access, read.dtype);
  // The index changes only along the dims that something beneath it does.
  std::vector<bool> beneath(instr + 1);
  beneath[instr] = true;
  Ints visited(dims.size(), 1);
  for (int i = instr; i >= 0; --i) {
    if (!beneath[i]) continue;
    for (const int operand : instrs[i].operands) {
      if (operand >= 0) beneath[operand] = true;
    }
    if (instrs[i].primitive == Primitive::kReduced)
      std::copy_n(dims.begin(), num_row_dims, visited.begin());
    for (size_t dim = 0; dim < instrs[i].access.strides.size(); ++dim) {
      if (instrs[i].access.strides[dim] != 0) visited[dim] = dims[dim];
    }
  }
  return std::min(Product(visited), static_cast<int64_t>(read.bits) + 1) * SizeBytes(read.dtype);
}

bool Kernel::ReducesColumns() const {
  return std::ranges::count(reductions, Reduction::Extent::kColumn, &Reduction::extent) > 0;
}

bool Kernel::IsPerRow(const Store& store) const {
  const Ints& strides = store.access.strides;
  return schedule == Schedule::kRow && instrs[store.value].scope != Scope::kElement &&
         !store.access.IsFixed() &&
         std::all_of(strides.begin() + num_row_dims, strides.end(), IsZero);
}

bool Kernel::IsCopy() const {
  return reductions.empty() && std::ranges::all_of(instrs, [](const Instr& instr) {
           return instr.primitive == Primitive::kLoad || instr.primitive == Primitive::kConstant ||
                  instr.primitive == Primitive::kBitcast;
         });
}

Kernel Kernel::Opening() const {
  Kernel opening{.dims = {1}, .instrs = {}, .stores = {}, .reductions = {}};
  opening.num_buffers = num_buffers + 1;
  std::vector<int> moved(instrs.size(), -1);
  for (size_t i = 0; i < instrs.size(); ++i) {
    if (instrs[i].scope != Scope::kKernel) continue;
    moved[i] = static_cast<int>(opening.instrs.size());
    Instr& instr = opening.instrs.emplace_back(instrs[i]);
    for (int& operand : instr.operands) operand = operand < 0 ? operand : moved[operand];
    if (!instr.access.strides.empty()) instr.access.strides = {0};
  }
  for (const auto& [value, access] : stores) {
    if (access.IsFixed() && moved[value] >= 0)
      opening.stores.push_back({moved[value], {access.buffer, {0}, access.offset}});
  }
  opening.stores.push_back({moved[gate], {num_buffers, {0}}});
  return opening;
}

Traffic LeastTraffic(const Kernel& kernel) {
  if (kernel.gate >= 0) {
    Kernel opening = kernel.Opening();
    opening.stores.pop_back();
    return LeastTraffic(opening);
  }
  Traffic traffic;
  for (int i = 0; i < std::ssize(kernel.instrs); ++i) {
    if (kernel.instrs[i].ReadsMemory()) traffic.bytes_read += kernel.BytesRead(i);
  }
  for (const Store& store : kernel.stores) {
    traffic.bytes_written += kernel.Footprint(store.access, kernel.instrs[store.value].dtype);
  }
  for (const Reduction& reduction : kernel.reductions) {
    for (const Reduction::Output& output : reduction.outputs) {
      traffic.bytes_written += kernel.Footprint(output.access, output.dtype);
    }
  }
  return traffic;
}

}  // namespace graphopt
