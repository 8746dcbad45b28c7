// Writes the kernel that takes a product's sums to its result, or on through the kernel after it.
#pragma once

#include <utility>
#include <vector>

#include "kernels/internal/kernel.h"
#include "runtime/src/fuser/emitter.h"

namespace graphopt::cpu {

class Finishing {
 public:
  // The dims of `kernel` are the product's rows and columns, unless it is a Chain's, and has some
  // instructions already.
  Finishing(Kernel kernel, DType sums)
      : next_(std::move(kernel)),
        sums_(emit_.Add(
            {.primitive = Primitive::kLoad, .dtype = sums, .access = Dense(next_.num_buffers)})) {}

  Emitter& emit() { return emit_; }
  int sums() const { return sums_; }

  // Steps through the rows, and through the columns, as through one dim each.
  Access Strided(int buffer, int64_t row_stride, int64_t column_stride) const {
    Access access{buffer, Ints(next_.dims.size())};
    for (int dim = static_cast<int>(next_.dims.size()); dim-- > 0;) {
      int64_t& stride = dim < next_.num_row_dims ? row_stride : column_stride;
      access.strides[dim] = std::exchange(stride, stride * next_.dims[dim]);
    }
    return access;
  }
  Access Dense(int buffer) const { return Strided(buffer, next_.columns(), 1); }

  // In the type of the sums.
  int Load(DType dtype, Access access) {
    return emit_.Convert(
        emit_.Add({.primitive = Primitive::kLoad, .dtype = dtype, .access = std::move(access)}),
        instrs_[sums_].dtype);
  }

  // `value` is the product's result, which would lie at `place`.
  Kernel Done(int value, const Access& place) {
    std::vector<int> moved;
    moved.reserve(next_.instrs.size());
    for (Instr instr : next_.instrs) {
      for (int& operand : instr.operands) operand = operand < 0 ? operand : moved[operand];
      moved.push_back(instr.access.buffer == place.buffer ? value : emit_.Add(std::move(instr)));
    }
    for (Store& store : next_.stores) store.value = moved[store.value];
    if (next_.stores.empty()) next_.stores = {{value, place}};
    next_.schedule = Kernel::Schedule::kRow;
    next_.instrs = std::move(instrs_);
    ++next_.num_buffers;
    next_.Analyze();
    return std::move(next_);
  }

 private:
  std::vector<Instr> instrs_;
  Emitter emit_{instrs_};
  Kernel next_;
  int sums_;
};

// For a product with no kernel after it.
inline Kernel BareKernel(Ints dims, int num_row_dims, int num_buffers) {
  return {Kernel::Schedule::kRow, std::move(dims), num_row_dims, {}, {}, {}, num_buffers};
}

}  // namespace graphopt::cpu
