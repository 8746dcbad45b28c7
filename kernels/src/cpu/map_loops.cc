// Loops that compute or move elements one by one.
#include "kernels/src/cpu/targets.h"

namespace graphopt::cpu {
namespace {

using ops::kIsNarrow;
using ops::kIsReal;
using ops::kSame;

template <typename Op, typename Out, typename... In>
GO_INLINE void MapTyped(Out* __restrict out, int64_t count, const In* __restrict... in) {
  // The mask tells the compiler that no tail is left over.
  const int64_t whole = count & ~(kLoopStep - 1);
  for (int64_t i = 0; i < whole; ++i) out[i] = Op::Apply(in[i]...);
}

template <typename Op, typename T>
GO_INLINE void Map(void* out, const void* a, const void* b, const void* c, int64_t count) {
  const auto* first = static_cast<const T*>(a);
  const auto* second = static_cast<const T*>(b);
  if constexpr (kSame<Op, ops::Select>) {
    MapTyped<Op>(static_cast<T*>(out), count, static_cast<const ops::U8*>(a), second,
                 static_cast<const T*>(c));
  } else if constexpr (requires { Op::Apply(T{}); }) {
    MapTyped<Op>(static_cast<decltype(Op::Apply(T{}))*>(out), count, first);
  } else {
    MapTyped<Op>(static_cast<decltype(Op::Apply(T{}, T{}))*>(out), count, first, second);
  }
}

template <typename Op>
MapLoop Real(DType dtype, Isa isa) {
  return dtype == DType::kF32 ? ForIsa<Map<Op, ops::F32>>(isa) : ForIsa<Map<Op, ops::F64>>(isa);
}

template <typename Op>
MapLoop Numeric(DType dtype, Isa isa) {
  return dtype == DType::kI64 ? ForIsa<Map<Op, ops::I64>>(isa) : Real<Op>(dtype, isa);
}

template <typename Op>
MapLoop Integer(DType dtype, Isa isa) {
  return dtype == DType::kI64 ? ForIsa<Map<Op, ops::I64>>(isa) : ForIsa<Map<Op, ops::U8>>(isa);
}

// The pairs that Primitive::kConvert lists.
template <typename From, typename To>
constexpr bool IsConversion() {
  if (kIsNarrow<From> || kIsNarrow<To>) return kSame<From, ops::F32> || kSame<To, ops::F32>;
  if (kIsReal<From>) return sizeof(To) >= 4 && !kSame<To, ops::U32>;
  return kIsReal<To> ? sizeof(From) == 8 : kSame<From, ops::I64> || kSame<To, ops::I64>;
}

MapLoop Conversion(DType from, DType to, Isa isa) {
  return WithType(from, [&]<typename From>(From) {
    return WithType(to, [&]<typename To>(To) -> MapLoop {
      if constexpr (IsConversion<From, To>()) return ForIsa<Map<ops::Convert<To>, From>>(isa);
      return nullptr;
    });
  });
}

// The clamp also keeps the lanes past the end of a short block, which hold anything, in bounds.
template <typename T>
GO_INLINE void Take(void* out, const void* a, const void* b, const void* c, int64_t count) {
  T* __restrict taken = static_cast<T*>(out);
  const auto* indices = static_cast<const ops::I64*>(a);
  const auto last = static_cast<ops::I64>(*static_cast<const uint64_t*>(c));
  for (int64_t i = 0; i < count; ++i)
    taken[i] = static_cast<const T*>(b)[ops::ClampIndex(indices[i], last)];
}

template <typename T>
GO_INLINE void Copy(void* to, Grid to_grid, const void* from, Grid from_grid, int64_t rows,
                    int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    T* __restrict out = static_cast<T*>(to) + row * to_grid.row_stride;
    const T* __restrict in = static_cast<const T*>(from) + row * from_grid.row_stride;
    if (to_grid.column_stride == 1 && from_grid.column_stride == 1) {
      for (int64_t i = 0; i < columns; ++i) out[i] = in[i];
    } else if (to_grid.column_stride == 1 && from_grid.column_stride == 0) {
      const T element = *in;
      for (int64_t i = 0; i < columns; ++i) out[i] = element;
    } else {
      for (int64_t i = 0; i < columns; ++i)
        out[i * to_grid.column_stride] = in[i * from_grid.column_stride];
    }
  }
}

}  // namespace

Isa BestIsa() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return Isa::kAvx512;
  }
  if (__builtin_cpu_supports("avx2")) return Isa::kAvx2;
#endif
  return Isa::kBaseline;
}

MapLoop FindMapLoop(Primitive primitive, DType operand, DType result, Isa isa) {
  switch (primitive) {
    case Primitive::kConvert: return Conversion(operand, result, isa);
    case Primitive::kBitcast:
      return WithSize(result, [&]<typename T>(T) { return ForIsa<Map<ops::Bitcast<T>, T>>(isa); });
    case Primitive::kTake:
      return WithSize(result, [&]<typename T>(T) { return ForIsa<Take<T>>(isa); });
    case Primitive::kSelect:
      return WithSize(result, [&]<typename T>(T) { return ForIsa<Map<ops::Select, T>>(isa); });
#define GO_PRIMITIVE(name, types) \
  case Primitive::k##name: return types<ops::name>(operand, isa);
#include "kernels/src/primitives.def"
#undef GO_PRIMITIVE
    default: return nullptr;
  }
}

CopyLoop FindCopyLoop(DType dtype, Isa isa) {
  return WithSize(dtype, [&]<typename T>(T) { return ForIsa<Copy<T>>(isa); });
}

}  // namespace graphopt::cpu
