// Loops that move elements: plain, broadcasting, strided, transposing and streaming.
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <utility>

#include "kernels/src/cpu/targets.h"

namespace graphopt::cpu {
namespace {

constexpr int kVectorBytes = 16;

template <bool Streaming>
GO_INLINE void WriteLine(void* to, const void* from) {
#ifdef __x86_64__
  if (Streaming && reinterpret_cast<uintptr_t>(to) % kLineBytes == 0) {
    for (int i = 0; i < kLineBytes / kVectorBytes; ++i) {
      _mm_stream_si128(static_cast<__m128i*>(to) + i,
                       _mm_loadu_si128(static_cast<const __m128i*>(from) + i));
    }
    return;
  }
#endif
  std::memcpy(to, from, kLineBytes);
}

template <bool Streaming, typename T>
GO_INLINE void CopyRun(T* out, const T* in, int64_t count) {
  constexpr int64_t kPerLine = kLineBytes / sizeof(T);
  int64_t i = 0;
  for (; Streaming && i < count && reinterpret_cast<uintptr_t>(out + i) % kLineBytes != 0; ++i)
    out[i] = in[i];
  for (; i + kPerLine <= count; i += kPerLine) WriteLine<Streaming>(out + i, in + i);
  for (; i < count; ++i) out[i] = in[i];
}

// A square of elements with one vector in each row.
template <typename T>
struct Square {
  static constexpr int kSide = kVectorBytes / sizeof(T);
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from an alias.
  typedef T Vector __attribute__((vector_size(kVectorBytes)));

  template <int First, int... I>
  GO_INLINE static Vector Interleave(Vector a, Vector b, std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * kSide)...);
  }

  // Each round of interleaving rotates an element's row and column, as one number, by one bit.
  GO_INLINE static void Transpose(T* out, int64_t out_stride, const T* in, int64_t in_stride) {
    constexpr auto kLanes = std::make_integer_sequence<int, kSide>();
    Vector rows[kSide];
    for (int i = 0; i < kSide; ++i) std::memcpy(&rows[i], in + i * in_stride, kVectorBytes);
#pragma GCC unroll 4
    for (int round = 1; round < kSide; round *= 2) {
      Vector next[kSide];
      for (int i = 0; i < kSide / 2; ++i) {
        next[2 * i] = Interleave<0>(rows[i], rows[i + kSide / 2], kLanes);
        next[2 * i + 1] = Interleave<kSide / 2>(rows[i], rows[i + kSide / 2], kLanes);
      }
      for (int i = 0; i < kSide; ++i) rows[i] = next[i];
    }
    for (int i = 0; i < kSide; ++i) std::memcpy(out + i * out_stride, &rows[i], kVectorBytes);
  }
};

// out[row * out_stride + column] = in[column * in_stride + row].
template <bool Streaming, typename T>
GO_INLINE void Transpose(T* out, int64_t out_stride, const T* in, int64_t in_stride, int64_t rows,
                         int64_t columns) {
  constexpr int64_t kSide = Square<T>::kSide;
  constexpr int64_t kPerLine = kLineBytes / sizeof(T);
  const int64_t square_rows = rows / kSide * kSide;
  const int64_t square_columns = columns / kSide * kSide;
  for (int64_t row = 0; row < square_rows; row += kSide) {
    for (int64_t column = 0; column < square_columns; column += kPerLine) {
      // Lines are gathered first: rows a power of two apart would evict each other half written.
      alignas(kLineBytes) T lines[kSide][kPerLine];
      const int64_t width = std::min(kPerLine, square_columns - column);
      for (int64_t i = 0; i < width; i += kSide)
        Square<T>::Transpose(&lines[0][i], kPerLine, in + (column + i) * in_stride + row,
                             in_stride);
      for (int64_t line = 0; line < kSide; ++line) {
        T* to = out + (row + line) * out_stride + column;
        if (width == kPerLine) {
          WriteLine<Streaming>(to, lines[line]);
          continue;
        }
        for (int64_t i = 0; i < kPerLine; i += kSide) {
          if (i < width) std::memcpy(to + i, &lines[line][i], kVectorBytes);
        }
      }
    }
  }
  for (int64_t row = square_columns < columns ? 0 : square_rows; row < rows; ++row) {
    for (int64_t column = row < square_rows ? square_columns : 0; column < columns; ++column)
      out[row * out_stride + column] = in[column * in_stride + row];
  }
}

template <bool Streaming, typename T>
GO_INLINE void Copy(void* to, Grid to_grid, const void* from, Grid from_grid, int64_t rows,
                    int64_t columns) {
  // The inner loop should write along memory.
  if (to_grid.row_stride == 1 && (to_grid.column_stride > 1 || columns == 1)) {
    std::swap(to_grid.row_stride, to_grid.column_stride);
    std::swap(from_grid.row_stride, from_grid.column_stride);
    std::swap(rows, columns);
  }
  if (to_grid.column_stride == 1 && from_grid.row_stride == 1 && from_grid.column_stride > 1) {
    return Transpose<Streaming>(static_cast<T*>(to), to_grid.row_stride,
                                static_cast<const T*>(from), from_grid.column_stride, rows,
                                columns);
  }
  for (int64_t row = 0; row < rows; ++row) {
    T* out = static_cast<T*>(to) + row * to_grid.row_stride;
    const T* in = static_cast<const T*>(from) + row * from_grid.row_stride;
    if (to_grid.column_stride == 1 && from_grid.column_stride == 1) {
      CopyRun<Streaming>(out, in, columns);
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

CopyLoop FindCopyLoop(DType dtype, Isa isa, bool streaming) {
  return WithSize(dtype, [&]<typename T>(T) {
    return streaming ? ForIsa<Copy<true, T>>(isa) : ForIsa<Copy<false, T>>(isa);
  });
}

void FinishStreaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace graphopt::cpu
