#include "kernels/internal/cuda/shortcuts.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "ir/internal/support/status.h"
#include "kernels/internal/cuda/generator.h"

namespace graphopt::cuda {
namespace {

std::optional<float> F32Constant(const Instr& instr) {
  if (instr.primitive != Primitive::kConstant || instr.dtype != DType::kF32) return std::nullopt;
  return std::bit_cast<float>(static_cast<uint32_t>(instr.bits));
}

std::string ShortClamp(const Kernel& kernel, const Instr& clamp) {
  // A clamp differs from a maximum or minimum, which a GPU does in one instruction, only at zeros.
  if (F32Constant(kernel.instrs[clamp.operands[1]]).value_or(0) == 0) return "";
  return Cat("Map<", clamp.primitive == Primitive::kClampMin ? "Maximum" : "Minimum", ">(v",
             clamp.operands[0], ", v", clamp.operands[1], ")");
}

std::string ShortFp8Cast(const Kernel& kernel, const Instr& cast) {
  const float largest = cast.dtype == DType::kE5M2 ? 57344 : 448;
  const auto clamps = [&](const Instr& instr, Primitive primitive, float bound) {
    return instr.primitive == primitive && F32Constant(kernel.instrs[instr.operands[1]]) == bound;
  };
  const Instr& upper = kernel.instrs[cast.operands[0]];
  if (!clamps(upper, Primitive::kClampMax, largest)) return "";
  const Instr& lower = kernel.instrs[upper.operands[0]];
  if (!clamps(lower, Primitive::kClampMin, -largest)) return "";
  return Cat("Saturate<", TypeName(cast.dtype), ">(v", lower.operands[0], ")");
}

std::string ShortBf16Cast(const Kernel& kernel, const Instr& cast) {
  const auto widened = [&](int value) {
    const Instr& instr = kernel.instrs[value];
    return instr.primitive == Primitive::kConvert &&
                   kernel.instrs[instr.operands[0]].dtype == DType::kBF16
               ? instr.operands[0]
               : -1;
  };
  const Instr& product = kernel.instrs[cast.operands[0]];
  if (product.primitive != Primitive::kMul || product.dtype != DType::kF32) return "";
  const int a = widened(product.operands[0]);
  const int b = widened(product.operands[1]);
  return a < 0 || b < 0 ? "" : Cat("RoundedProduct(v", a, ", v", b, ")");
}

std::string ShortDivision(const Kernel& kernel, const Instr& division) {
  const auto [dividend, divisor, none] = division.operands;
  if (!IsSharedDivisor(kernel, divisor)) return "";
  return F32Constant(kernel.instrs[dividend]) == 1.0F
             ? Cat("by", divisor, ".reciprocals")
             : Cat("by", divisor, ".Divide(v", dividend, ")");
}

}  // namespace

bool IsSharedDivisor(const Kernel& kernel, int index) {
  const auto divides = [&](const Instr& user) {
    return user.primitive == Primitive::kDiv && user.operands[1] == index;
  };
  return kernel.instrs[index].dtype == DType::kF32 &&
         kernel.instrs[index].scope == Scope::kElement &&
         std::ranges::count_if(kernel.instrs, divides) > 1;
}

std::string ShortcutFor(const Kernel& kernel, int index) {
  const Instr& instr = kernel.instrs[index];
  switch (instr.primitive) {
    case Primitive::kClampMin:
    case Primitive::kClampMax: return ShortClamp(kernel, instr);
    case Primitive::kDiv: return ShortDivision(kernel, instr);
    case Primitive::kConvert:
      if (instr.dtype == DType::kE4M3FN || instr.dtype == DType::kE5M2)
        return ShortFp8Cast(kernel, instr);
      return instr.dtype == DType::kBF16 ? ShortBf16Cast(kernel, instr) : "";
    default: return "";
  }
}

}  // namespace graphopt::cuda
