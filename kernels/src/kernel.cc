#include "kernels/src/kernel.h"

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
  int64_t bytes = SizeBytes(dtype);
  for (size_t i = 0; i < dims.size(); ++i) bytes *= access.strides[i] == 0 ? 1 : dims[i];
  return bytes;
}

bool Kernel::IsCopy() const {
  return reductions.empty() && std::ranges::all_of(instrs, [](const Instr& instr) {
           return instr.primitive == Primitive::kLoad || instr.primitive == Primitive::kConstant ||
                  instr.primitive == Primitive::kBitcast;
         });
}

Traffic LeastTraffic(const Kernel& kernel) {
  Traffic traffic;
  for (const Instr& instr : kernel.instrs) {
    if (instr.primitive == Primitive::kLoad)
      traffic.bytes_read += kernel.Footprint(instr.access, instr.dtype);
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
