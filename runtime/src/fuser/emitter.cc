#include "runtime/src/fuser/emitter.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "ir/internal/core/dtypes.h"

namespace graphopt {
namespace {

// The primitive with the op's own name.
std::optional<Primitive> PrimitiveOf(Op op) {
  switch (op) {
#define GO_PRIMITIVE(name, types) \
  case Op::k##name: return Primitive::k##name;
#include "kernels/internal/primitives.def"
#undef GO_PRIMITIVE
    default: return std::nullopt;
  }
}

bool Rounds(Op op) {
  return op == Op::kFloor || op == Op::kCeil || op == Op::kRound || op == Op::kTrunc;
}
bool IsBitwise(Op op) {
  return op == Op::kBitwiseAnd || op == Op::kBitwiseOr || op == Op::kBitwiseXor;
}
bool Compares(Op op) {
  return op == Op::kEq || op == Op::kNe || op == Op::kLt || op == Op::kLe || op == Op::kGt ||
         op == Op::kGe;
}

// Whether the result is always one of the operands, but for its sign.
bool PicksAnOperand(Op op) {
  return op == Op::kAbs || op == Op::kNeg || op == Op::kMaximum || op == Op::kMinimum ||
         op == Op::kClamp;
}

}  // namespace

int Emitter::Add(Instr instr) {
  const auto same = std::ranges::find_if(instrs_, [&](const Instr& other) {
    return other.primitive == instr.primitive && other.dtype == instr.dtype &&
           other.operands == instr.operands && other.bits == instr.bits &&
           other.reduction == instr.reduction && other.result == instr.result &&
           other.access == instr.access;
  });
  const auto index = static_cast<int>(same - instrs_.begin());
  if (same == instrs_.end()) instrs_.push_back(std::move(instr));
  return index;
}

int Emitter::Apply(Primitive primitive, DType dtype, int a, int b, int c) {
  return Add({.primitive = primitive, .dtype = dtype, .operands = {a, b, c}});
}

int Emitter::Constant(const Arg& number, DType dtype) {
  Tensor element({dtype, {}});
  number.kind() == Arg::Kind::kFloat ? element.SetFloat(0, number.number())
                                     : element.SetInt(0, number.integer());
  Instr instr{.primitive = Primitive::kConstant, .dtype = dtype};
  std::memcpy(&instr.bits, element.data(), SizeBytes(dtype));
  return Add(std::move(instr));
}

// Any byte but 0 is true, and a caller's memory may hold any.
bool Emitter::MayBeAnyByte(int value) const {
  const Instr& instr = instrs_[value];
  if (instr.dtype != DType::kBool) return false;
  return instr.ReadsMemory() || instr.primitive == Primitive::kSelect;
}

int Emitter::Truth(int value, DType dtype) {
  const int one = Constant(1, dtype);
  return Apply(Primitive::kSelect, dtype, value, one, Constant(0, dtype));
}

int Emitter::Convert(int value, DType dtype) {
  const DType from = TypeOf(value);
  if (from == dtype) return value;
  if (const auto exact = unrounded_.find(value); exact != unrounded_.end())
    return Convert(exact->second, dtype);
  if (MayBeAnyByte(value)) return Convert(Truth(value, ComputeDType(dtype)), dtype);
  const auto step = [&](DType to) { return Convert(Apply(Primitive::kConvert, to, value), dtype); };

  // Up to the type that computes with `from`, across, and down.
  const DType hub = ComputeDType(from);
  if (from != hub && !(from == DType::kU64 && IsFloat(dtype))) return step(hub);
  if (dtype == DType::kBool) return Apply(Primitive::kNe, dtype, value, Constant(0, from));
  if (IsFloat(dtype)) return step(from == ComputeDType(dtype) ? dtype : ComputeDType(dtype));
  if (!IsFloat(from) || dtype == DType::kU64) return step(dtype);
  return step(Info(dtype).is_signed && dtype != DType::kI64 ? DType::kI32 : DType::kI64);
}

int Emitter::Pointwise(Op op, const Call& call, DType result, std::span<const int> operands) {
  if (op == Op::kCast) return Convert(operands[0], result);
  if (op == Op::kBitcast) return Apply(Primitive::kBitcast, result, operands[0]);

  const DType common = CommonDType(op, call);
  const bool as_is = op == Op::kWhere || (common == DType::kBool && IsBitwise(op));
  const DType compute = as_is ? common : ComputeDType(common);
  const auto operand = [&](int index) {
    const DType first = SkipsCommonDType(op, call, index) ? compute : common;
    if (as_is && IsBitwise(op) && call[index].is_value() && MayBeAnyByte(operands[index]))
      return Truth(operands[index], DType::kBool);
    return call[index].is_value() ? Convert(Convert(operands[index], first), compute)
                                  : Constant(CastNumber(call[index], first), compute);
  };

  int value = -1;
  if (op == Op::kWhere) {
    const int then = operand(1);
    value = Apply(Primitive::kSelect, compute, operands[0], then, operand(2));
  } else {
    value = operand(0);
    const std::optional<Primitive> primitive = PrimitiveOf(op);
    if (!primitive) {
      if (!call[1].is_none()) value = Apply(Primitive::kClampMin, compute, value, operand(1));
      if (!call[2].is_none()) value = Apply(Primitive::kClampMax, compute, value, operand(2));
    } else if (IsFloat(compute) || !Rounds(op)) {
      value = Apply(*primitive, Compares(op) ? DType::kBool : compute, value,
                    call.size() > 1 ? operand(1) : -1);
    }
  }
  const int rounded = Convert(value, result);
  if (PicksAnOperand(op) && (result == DType::kF16 || result == DType::kBF16))
    unrounded_[rounded] = value;
  return rounded;
}

}  // namespace graphopt
