// Loops that move elements: plain, broadcasting, strided, transposing and streaming.
#include <algorithm>
#include <utility>

#include "kernels/src/cpu/vectors.h"

namespace graphopt::cpu {
namespace {

constexpr int kLaneBytes = 16;

template <int Bytes, bool Streaming>
GO_INLINE void WriteLine(void* to, const void* from) {
#ifdef __x86_64__
  if (Streaming && reinterpret_cast<uintptr_t>(to) % kLineBytes == 0) {
    for (int i = 0; i < kLineBytes / kLaneBytes; ++i)
      _mm_stream_si128(static_cast<__m128i*>(to) + i,
                       _mm_loadu_si128(static_cast<const __m128i*>(from) + i));
    return;
  }
#endif
#pragma GCC unroll 4
  for (int at = 0; at < kLineBytes; at += Bytes)
    Write(static_cast<std::byte*>(to) + at,
          Read<VectorOf<char, Bytes>>(static_cast<const std::byte*>(from) + at));
}

// In the largest vectors that fit, of which the last may overlap the one before. A row is dense, or
// else one element repeated.
template <int Bytes, bool Repeats, typename T>
GO_INLINE void CopyRows(T* out, int64_t out_stride, const T* in, int64_t in_stride, int64_t rows,
                        int64_t columns) {
  constexpr int64_t kCount = Bytes / sizeof(T);
  if constexpr (kCount > 1) {
    if (columns < kCount)
      return CopyRows<Bytes / 2, Repeats>(out, out_stride, in, in_stride, rows, columns);
  }
  using Vector = VectorOf<T, Bytes>;
  const int64_t last = columns - kCount;
  for (; rows > 0; --rows, out += out_stride, in += in_stride) {
    const Vector end = Repeats ? Vector{} + *in : Read<Vector>(in + last);
    for (int64_t i = 0; i < last; i += kCount) Write(out + i, Repeats ? end : Read<Vector>(in + i));
    Write(out + last, end);
  }
}

template <int Bytes, typename T>
GO_INLINE void StreamRow(T* out, const T* in, int64_t count) {
  constexpr int64_t kPerLine = kLineBytes / sizeof(T);
  int64_t i = 0;
  for (; i < count && reinterpret_cast<uintptr_t>(out + i) % kLineBytes != 0; ++i) out[i] = in[i];
  for (; i + kPerLine <= count; i += kPerLine) WriteLine<Bytes, true>(out + i, in + i);
  for (; i < count; ++i) out[i] = in[i];
}

// Squares of elements side by side, each with one 16-byte lane in each row. Shuffles within lanes
// are cheap in every instruction set.
template <typename T, int Bytes>
struct Squares {
  static constexpr int kSide = kLaneBytes / sizeof(T);
  static constexpr int kCount = Bytes / sizeof(T);
  using Vector = VectorOf<T, Bytes>;

  template <int... I>
  GO_INLINE static Vector Lanes(const T* in, int64_t step, std::integer_sequence<int, I...>) {
    if constexpr (Bytes == kLaneBytes) {
      return Read<Vector>(in);
    } else {
      using Half = Squares<T, Bytes / 2>;
      constexpr auto kHalf = std::make_integer_sequence<int, kCount / 2>();
      return __builtin_shufflevector(Half::Lanes(in, step, kHalf),
                                     Half::Lanes(in + kCount / 2 * step, step, kHalf), I...);
    }
  }

  template <int First, int... I>
  GO_INLINE static Vector Interleave(const Vector& a, const Vector& b,
                                     std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(a, b,
                                   (I / kSide * kSide + First + I % kSide / 2 + I % 2 * kCount)...);
  }

  // Gives kSide rows of kCount. Each round of interleaving rotates an element's row and column, as
  // one number, by one bit.
  GO_INLINE static void Transpose(T* out, int64_t out_stride, const T* in, int64_t in_stride) {
    constexpr auto kAll = std::make_integer_sequence<int, kCount>();
    Vector rows[kSide];
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) rows[i] = Lanes(in + i * in_stride, in_stride, kAll);
#pragma GCC unroll 4
    for (int round = 1; round < kSide; round *= 2) {
      Vector next[kSide];
#pragma GCC unroll 8
      for (int i = 0; i < kSide / 2; ++i) {
        next[2 * i] = Interleave<0>(rows[i], rows[i + kSide / 2], kAll);
        next[2 * i + 1] = Interleave<kSide / 2>(rows[i], rows[i + kSide / 2], kAll);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) rows[i] = next[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) Write(out + i * out_stride, rows[i]);
  }
};

// out[row * out_stride + column] = in[column * in_stride + row].
template <int Bytes, bool Streaming, typename T>
GO_INLINE void Transpose(T* out, int64_t out_stride, const T* in, int64_t in_stride, int64_t rows,
                         int64_t columns) {
  constexpr int64_t kSide = kLaneBytes / sizeof(T);
  constexpr int64_t kPerLine = kLineBytes / sizeof(T);
  const int64_t square_rows = rows / kSide * kSide;
  int64_t column = 0;
  // Lines are gathered first: rows a power of two apart would evict each other half written.
  for (; column + kPerLine <= columns; column += kPerLine) {
    for (int64_t row = 0; row < square_rows; row += kSide) {
      alignas(kLineBytes) T lines[kSide][kPerLine];
#pragma GCC unroll 4
      for (int64_t i = 0; i < kPerLine; i += Bytes / sizeof(T))
        Squares<T, Bytes>::Transpose(&lines[0][i], kPerLine, in + (column + i) * in_stride + row,
                                     in_stride);
#pragma GCC unroll 16
      for (int64_t line = 0; line < kSide; ++line)
        WriteLine<Bytes, Streaming>(out + (row + line) * out_stride + column, lines[line]);
    }
  }
  for (; column + kSide <= columns; column += kSide) {
    for (int64_t row = 0; row < square_rows; row += kSide)
      Squares<T, kLaneBytes>::Transpose(out + row * out_stride + column, out_stride,
                                        in + column * in_stride + row, in_stride);
  }
  for (int64_t row = square_rows; row < rows; ++row) {
    for (int64_t i = 0; i < column; ++i) out[row * out_stride + i] = in[i * in_stride + row];
  }
  for (; column < columns; ++column) {
    for (int64_t row = 0; row < rows; ++row)
      out[row * out_stride + column] = in[column * in_stride + row];
  }
}

template <int Bytes, bool Streaming, typename T>
GO_INLINE void Copy(void* to, Grid to_grid, const void* from, Grid from_grid, int64_t rows,
                    int64_t columns) {
  // The inner loop should write along memory.
  if (to_grid.row_stride == 1 && (to_grid.column_stride > 1 || columns == 1)) {
    std::swap(to_grid.row_stride, to_grid.column_stride);
    std::swap(from_grid.row_stride, from_grid.column_stride);
    std::swap(rows, columns);
  }
  auto* out = static_cast<T*>(to);
  const auto* in = static_cast<const T*>(from);
  const int64_t out_stride = to_grid.row_stride;
  const auto [in_stride, in_step] = from_grid;
  if (to_grid.column_stride == 1) {
    if (in_step == 0) return CopyRows<Bytes, true>(out, out_stride, in, in_stride, rows, columns);
    if (in_step == 1 && !Streaming)
      return CopyRows<Bytes, false>(out, out_stride, in, in_stride, rows, columns);
    if (in_stride == 1 && in_step > 1)
      return Transpose<Bytes, Streaming>(out, out_stride, in, in_step, rows, columns);
  }
  for (; rows > 0; --rows, out += out_stride, in += in_stride) {
    if (Streaming && to_grid.column_stride == 1 && in_step == 1) {
      StreamRow<Bytes>(out, in, columns);
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < columns; ++i) out[i * to_grid.column_stride] = in[i * in_step];
    }
  }
}

}  // namespace

CopyLoop FindCopyLoop(DType dtype, Isa isa, bool streaming) {
  return WithSize(dtype, [&]<typename T>(T) {
    return WithWidth(isa, [&]<int Bytes>(std::integral_constant<int, Bytes>) {
      return streaming ? ForWidth<Copy<Bytes, true, T>, Bytes>()
                       : ForWidth<Copy<Bytes, false, T>, Bytes>();
    });
  });
}

void FinishStreaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace graphopt::cpu
