#include "kernels/internal/cuda/integers.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

namespace graphopt::cuda {
namespace {

// The least and the greatest value that an i64 can have.
struct Range {
  int64_t low = INT64_MIN;
  int64_t high = INT64_MAX;

  bool Fits() const { return low >= INT32_MIN && high <= INT32_MAX; }
  // Only if it fits.
  int64_t Magnitude() const { return std::max(-low, high); }
};

Range RangeOfType(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kU8: return {0, UINT8_MAX};
    case DType::kI8: return {INT8_MIN, INT8_MAX};
    case DType::kU16: return {0, UINT16_MAX};
    case DType::kI16: return {INT16_MIN, INT16_MAX};
    case DType::kI32: return {INT32_MIN, INT32_MAX};
    default: return {};
  }
}

// Of an operation on one or two i64s. Nothing is known of one that device/lanes.cuh cannot do in
// i32.
Range RangeOfResult(Primitive primitive, Range a, Range b) {
  using enum Primitive;
  if (primitive == kMaximum || primitive == kClampMin)
    return {std::max(a.low, b.low), std::max(a.high, b.high)};
  if (primitive == kMinimum || primitive == kClampMax)
    return {std::min(a.low, b.low), std::min(a.high, b.high)};
  if (primitive == kBitwiseAnd && (a.low >= 0 || b.low >= 0))
    return {0, std::min(a.low >= 0 ? a.high : INT64_MAX, b.low >= 0 ? b.high : INT64_MAX)};
  if (primitive == kFmod && b.Fits()) return {a.low >= 0 ? 0 : -b.Magnitude(), b.Magnitude()};
  // So nothing below overflows.
  if (!a.Fits() || !b.Fits()) return {};
  switch (primitive) {
    case kAbs: return {0, a.Magnitude()};
    case kNeg: return {-a.high, -a.low};
    case kAdd: return {a.low + b.low, a.high + b.high};
    case kSub: return {a.low - b.high, a.high - b.low};
    case kMul: {
      const auto [low, high] =
          std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
      return {low, high};
    }
    case kQuotient: return {a.low >= 0 && b.low >= 0 ? 0 : -a.Magnitude(), a.Magnitude()};
    case kBitwiseAnd:
    case kBitwiseOr:
    case kBitwiseXor: {
      const auto bound = static_cast<int64_t>(
          std::bit_ceil(static_cast<uint64_t>(std::max({-a.low, -b.low, a.high + 1, b.high + 1}))));
      return {a.low >= 0 && b.low >= 0 ? 0 : -bound, bound - 1};
    }
    default: return {};
  }
}

bool IsComparison(Primitive primitive) {
  using enum Primitive;
  return primitive == kEq || primitive == kNe || primitive == kLt || primitive == kLe ||
         primitive == kGt || primitive == kGe;
}

class Narrower {
 public:
  explicit Narrower(const Kernel& kernel)
      : from_(kernel),
        by_lane_(DiffersByLane(kernel)),
        to_(kernel),
        values_(kernel.instrs.size()),
        settled_(kernel.reductions.size()) {
    to_.instrs.clear();
  }

  Kernel Run() {
    for (int i = 0; i < std::ssize(values_); ++i) {
      if (IsI64(i)) values_[i].range = RangeOf(from_.instrs[i]);
      if (from_.instrs[i].primitive != Primitive::kConstant) Rewrite(i);
    }
    for (int i = 0; i < std::ssize(settled_); ++i) Settle(i);
    for (Store& store : to_.stores) store.value = AsBefore(store.value);
    if (to_.gate >= 0) to_.gate = AsBefore(to_.gate);
    to_.Analyze();
    return std::move(to_);
  }

 private:
  // An instruction of the old kernel, and those of the new one that hold its value, once they are
  // needed.
  struct Value {
    Range range;
    int as_before = -1;
    int narrow = -1;  // clamped to i32, if it may not fit
  };

  bool IsI64(int value) const { return value >= 0 && from_.instrs[value].dtype == DType::kI64; }
  bool Fits(int value) const { return IsI64(value) && values_[value].range.Fits(); }

  bool IsNarrowExtreme(int index) const {
    const Reduction& reduction = from_.reductions[index];
    return (reduction.kind == Reduction::Kind::kMax || reduction.kind == Reduction::Kind::kMin) &&
           Fits(reduction.value);
  }

  Range RangeOf(const Instr& instr) const {
    const auto range = [&](int operand) {
      return instr.operands[operand] < 0 ? Range{0, 0} : values_[instr.operands[operand]].range;
    };
    switch (instr.primitive) {
      case Primitive::kLoad:
      case Primitive::kTake:
      case Primitive::kBitcast: return {};
      case Primitive::kConstant:
        return {static_cast<int64_t>(instr.bits), static_cast<int64_t>(instr.bits)};
      case Primitive::kIndex: {
        Range reach{instr.access.offset, instr.access.offset};
        for (size_t dim = 0; dim < from_.dims.size(); ++dim)
          reach.high += instr.access.strides[dim] * (from_.dims[dim] - 1);
        return reach;
      }
      case Primitive::kReduced:
        return IsNarrowExtreme(instr.reduction)
                   ? values_[from_.reductions[instr.reduction].value].range
                   : Range{};
      case Primitive::kConvert: return RangeOfType(from_.instrs[instr.operands[0]].dtype);
      case Primitive::kSelect:
        return {std::min(range(1).low, range(2).low), std::max(range(1).high, range(2).high)};
      default: return RangeOfResult(instr.primitive, range(0), range(1));
    }
  }

  // Clamping `far` to i32 does not change how it compares with a value strictly within that range.
  // It pays if it is done once for many elements, as for the target of a row.
  bool ComparesClamped(int near, int far) const {
    const Range& range = values_[near].range;
    return range.low > INT32_MIN && range.high < INT32_MAX && by_lane_[near] && !by_lane_[far];
  }

  void Rewrite(int index) {
    Instr instr = from_.instrs[index];
    if (instr.primitive == Primitive::kReduced) Settle(instr.reduction);
    const auto [a, b, c] = instr.operands;
    bool narrow = std::ranges::all_of(
        instr.operands, [&](int operand) { return !IsI64(operand) || Fits(operand); });
    if (IsComparison(instr.primitive)) {
      narrow = narrow || ComparesClamped(a, b) || ComparesClamped(b, a);
    } else if (instr.primitive != Primitive::kTake) {
      narrow = narrow && (IsI64(index) ? Fits(index) : instr.primitive == Primitive::kConvert);
    }
    for (int& operand : instr.operands) {
      if (operand >= 0) operand = narrow && IsI64(operand) ? Narrow(operand) : AsBefore(operand);
    }
    if (narrow && Fits(index)) {
      instr.dtype = DType::kI32;
      values_[index].narrow = Emit(std::move(instr));
    } else {
      values_[index].as_before = Emit(std::move(instr));
    }
  }

  void Settle(int index) {
    if (settled_[index]) return;
    settled_[index] = true;
    const int value = from_.reductions[index].value;
    to_.reductions[index].value = IsNarrowExtreme(index) ? Narrow(value) : AsBefore(value);
  }

  int AsBefore(int index) {
    if (from_.instrs[index].primitive == Primitive::kConstant) return Emit(from_.instrs[index]);
    Value& value = values_[index];
    if (value.as_before < 0)
      value.as_before = Apply(Primitive::kConvert, DType::kI64, value.narrow);
    return value.as_before;
  }

  int Narrow(int index) {
    Value& value = values_[index];
    if (from_.instrs[index].primitive == Primitive::kConstant) {
      const int64_t clamped = std::clamp<int64_t>(value.range.low, INT32_MIN, INT32_MAX);
      return Emit({.dtype = DType::kI32, .bits = static_cast<uint32_t>(clamped)});
    }
    if (value.narrow >= 0) return value.narrow;
    int wide = value.as_before;
    const auto clamp = [&](Primitive primitive, int64_t bound) {
      const int constant = Emit({.dtype = DType::kI64, .bits = static_cast<uint64_t>(bound)});
      wide = Apply(primitive, DType::kI64, wide, constant);
    };
    if (!value.range.Fits()) {
      clamp(Primitive::kClampMin, INT32_MIN);
      clamp(Primitive::kClampMax, INT32_MAX);
    }
    return value.narrow = Apply(Primitive::kConvert, DType::kI32, wide);
  }

  int Apply(Primitive primitive, DType dtype, int a, int b = -1) {
    return Emit({.primitive = primitive, .dtype = dtype, .operands = {a, b, -1}});
  }
  int Emit(Instr instr) {
    to_.instrs.push_back(std::move(instr));
    return static_cast<int>(to_.instrs.size()) - 1;
  }

  const Kernel& from_;
  const std::vector<bool> by_lane_;
  Kernel to_;
  std::vector<Value> values_;
  std::vector<bool> settled_;  // by reduction
};

}  // namespace

Kernel NarrowIntegers(const Kernel& kernel) { return Narrower(kernel).Run(); }

std::vector<bool> DiffersByLane(const Kernel& kernel) {
  std::vector<bool> differs;
  differs.reserve(kernel.instrs.size());
  for (const Instr& instr : kernel.instrs) {
    const Ints& strides = instr.access.strides;
    differs.push_back((!strides.empty() && strides.back() != 0) ||
                      std::ranges::any_of(instr.operands, [&](int operand) -> bool {
                        return operand >= 0 && differs[operand];
                      }));
  }
  return differs;
}

}  // namespace graphopt::cuda
