#include "kernels/internal/cuda/numbers.h"

#include <algorithm>
#include <bit>

#include "absl/numeric/int128.h"
#include "ir/internal/support/status.h"

namespace graphopt::cuda {
namespace {

template <typename SomeKernel, typename Visit>
void ForEachNumber(SomeKernel& kernel, const Visit& visit) {
  const auto visit_access = [&](auto& access) {
    if (access.strides.empty()) return;
    visit(access.offset);
    for (auto& stride : access.strides) {
      if (stride > 1) visit(stride);
    }
  };
  for (auto& size : kernel.dims) visit(size);
  for (auto& instr : kernel.instrs) {
    if (instr.primitive == Primitive::kConstant || instr.primitive == Primitive::kTake)
      visit(instr.bits);
    visit_access(instr.access);
  }
  for (auto& store : kernel.stores) visit_access(store.access);
  for (auto& reduction : kernel.reductions) {
    for (auto& output : reduction.outputs) visit_access(output.access);
  }
}

}  // namespace

std::vector<int64_t> StructureOf(const Kernel& kernel) {
  std::vector<int64_t> words;
  const auto add = [&](auto... fields) { (words.push_back(static_cast<int64_t>(fields)), ...); };
  const auto add_access = [&](const Access& access) {
    add(access.buffer, access.strides.size());
    for (const int64_t stride : access.strides) add(std::min<int64_t>(stride, 2));
  };
  add(kernel.schedule, kernel.dims.size(), kernel.num_row_dims, kernel.num_buffers,
      kernel.instrs.size(), kernel.stores.size(), kernel.gate, kernel.block_side);
  for (const Instr& instr : kernel.instrs) {
    add(instr.primitive, instr.dtype, instr.reduction, instr.result);
    for (const int operand : instr.operands) add(operand);
    add_access(instr.access);
  }
  for (const Store& store : kernel.stores) {
    add(store.value);
    add_access(store.access);
  }
  for (const Reduction& reduction : kernel.reductions) {
    add(reduction.kind, reduction.extent, reduction.value,
        std::bit_cast<int64_t>(reduction.correction), reduction.outputs.size());
    for (const Reduction::Output& output : reduction.outputs) {
      add(output.result, output.dtype);
      add_access(output.access);
    }
  }
  return words;
}

std::vector<int64_t> NumbersOf(const Kernel& kernel) {
  std::vector<int64_t> numbers;
  ForEachNumber(kernel, [&](auto field) { numbers.push_back(static_cast<int64_t>(field)); });
  return numbers;
}

Kernel WithNumbers(Kernel kernel, const std::vector<int64_t>& numbers) {
  auto next = numbers.begin();
  ForEachNumber(kernel, [&]<typename T>(T& field) { field = static_cast<T>(*next++); });
  return kernel;
}

Variation::Variation(const Kernel& kernel, const std::vector<bool>& varies, bool expected)
    : expected_(expected) {
  auto next = varies.begin();
  ForEachNumber(kernel, [&](const auto& field) {
    if (*next++) fields_.insert(&field);
  });
}

Number Variation::Extent(const Kernel& kernel, int first, int end) const {
  Number product;
  for (int dim = first; dim < end; ++dim) product = product * Of(kernel.dims[dim]);
  return product;
}

std::string NumberWriter::Text(Number number, std::string_view type) {
  if (!number.varies) return Cat(number.value);
  numbers_.push_back(number.value);
  return Cat("args.Number<", type, ">(", end_word() - 1, ")");
}

// The words are those of Divisor in device/arguments.cuh.
std::string NumberWriter::Divisor(Number number, bool wide) {
  if (!number.varies) return Cat(number.value);
  const auto value = static_cast<uint64_t>(number.value);
  const auto shift = static_cast<int>(std::bit_width(value - 1));
  const absl::uint128 excess = (absl::uint128{1} << shift) - value;
  const uint64_t multiplier = absl::Uint128Low64((excess << (wide ? 64 : 32)) / value) + 1;
  std::string text = Cat("args.By<", wide ? "U64" : "U32", ">(", end_word(), ")");
  numbers_.insert(numbers_.end(), {number.value, static_cast<int64_t>(multiplier), shift});
  return text;
}

Code NumberWriter::Finish(std::string_view body, int num_words) const {
  Code code{Cat("GO_KERNEL(", kNoName, ", ", num_words, ") ", body),
            std::vector<int64_t>(first_word_)};
  code.words.insert(code.words.end(), numbers_.begin(), numbers_.end());
  code.words.resize(num_words);
  return code;
}

}  // namespace graphopt::cuda
