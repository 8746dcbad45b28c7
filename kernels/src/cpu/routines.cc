#include "kernels/internal/cpu/routines.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "kernels/src/cpu/targets.h"

namespace graphopt::cpu {
namespace {

// Less work than this is not worth waking a thread for.
constexpr int64_t kLeastElementsPerShare = int64_t{16} * 1024;

// A key and its position. No two are equal, which makes any sort of them stable.
using SortEntry = std::pair<ops::I64, ops::I64>;

// One thread's rows.
struct Share {
  int64_t number;
  int64_t first;
  int64_t end;
};

int64_t NumShares(const Routine& routine, int threads) {
  const int64_t rows = routine.kind == Routine::Kind::kPut ? routine.updates : routine.rows;
  return std::min({int64_t{threads}, routine.outer * routine.rows,
                   CeilDiv(routine.outer * rows * routine.columns, kLeastElementsPerShare)});
}

// Whether any of some later values may come before `bound`.
template <typename T>
bool AnyBefore(const T* values, int64_t count, T bound, bool descending) {
  int found = 0;
  for (int64_t i = 0; i < count; ++i)
    found |= (descending ? values[i] <= bound : values[i] >= bound) ? 0 : 1;
  return found != 0;
}

// Only the first `needed` are sorted. Whenever twice as many have gathered, the rest are dropped,
// and the last that is kept then bars most of those to come.
template <typename T>
void Argsort(const Routine& routine, std::span<void* const> buffers, const Share& share) {
  constexpr int64_t kRun = 32;
  const int64_t columns = routine.columns;
  const int64_t needed = std::min(routine.needed, columns);
  SortEntry* entries = static_cast<SortEntry*>(buffers[2]) + share.number * columns;
  for (int64_t row = share.first; row < share.end; ++row) {
    const T* values = static_cast<const T*>(buffers[0]) + row * columns;
    int64_t count = 0;
    SortEntry bar(INT64_MAX, columns);
    for (int64_t first = 0; first < columns; first += kRun) {
      const int64_t end = std::min(first + kRun, columns);
      if (bar.second < columns &&
          !AnyBefore(values + first, end - first, values[bar.second], routine.descending))
        continue;
      for (int64_t i = first; i < end; ++i) {
        entries[count] = {ops::SortKey(values[i], routine.descending), i};
        count += entries[count] < bar ? 1 : 0;
      }
      if (count <= needed || (count < 2 * needed && end < columns)) continue;
      std::nth_element(entries, entries + needed - 1, entries + std::exchange(count, needed));
      bar = entries[needed - 1];
    }
    std::sort(entries, entries + count);
    ops::I64* order = static_cast<ops::I64*>(buffers[1]) + row * columns;
    for (int64_t i = 0; i < needed; ++i) order[i] = entries[i].second;
  }
}

template <typename Op, typename T>
void Scan(const Routine& routine, std::span<void* const> buffers, const Share& share) {
  using Wide = std::conditional_t<ops::kIsReal<T>, ops::F64, ops::I64>;
  for (int64_t row = share.first; row < share.end; ++row) {
    const T* values = static_cast<const T*>(buffers[0]) + row * routine.columns;
    T* result = static_cast<T*>(buffers[1]) + row * routine.columns;
    Wide total = ops::Identity<Op, Wide>();
    for (int64_t i = 0; i < routine.columns; ++i) {
      total = Op::Apply(total, Wide{values[i]});
      result[i] = static_cast<T>(total);
    }
  }
}

// Every thread goes through the whole index, and takes the updates of its own rows.
template <typename Op, typename T>
void Put(const Routine& routine, std::span<void* const> buffers, const Share& share) {
  const int64_t columns = routine.columns;
  const auto* index = static_cast<const ops::I64*>(buffers[0]);
  for (int64_t outer = share.first / routine.rows; outer * routine.rows < share.end; ++outer) {
    const int64_t start = outer * routine.rows;
    const int64_t first = std::max<int64_t>(share.first - start, 0);
    const int64_t end = std::min(share.end - start, routine.rows);
    for (int64_t update = 0; update < routine.updates; ++update) {
      if (index[update] < first || index[update] >= end) continue;
      const T* __restrict values =
          static_cast<const T*>(buffers[1]) + (update * routine.outer + outer) * columns;
      T* __restrict row = static_cast<T*>(buffers[2]) + (start + index[update]) * columns;
      for (int64_t i = 0; i < columns; ++i) row[i] = Op::Apply(row[i], values[i]);
    }
  }
}

using Loop = void (*)(const Routine&, std::span<void* const>, const Share&);

template <typename Op, typename T>
Loop MergingLoop(const Routine& routine) {
  return routine.kind == Routine::Kind::kScan ? Scan<Op, T> : Put<Op, T>;
}

template <typename T>
Loop NumericLoop(const Routine& routine) {
  if (routine.kind == Routine::Kind::kArgsort) return Argsort<T>;
  switch (routine.merge) {
    case Routine::Merge::kProd: return MergingLoop<ops::Mul, T>(routine);
    case Routine::Merge::kMax: return MergingLoop<ops::Maximum, T>(routine);
    case Routine::Merge::kMin: return MergingLoop<ops::Minimum, T>(routine);
    default: return MergingLoop<ops::Add, T>(routine);
  }
}

Loop FindLoop(const Routine& routine) {
  if (routine.kind == Routine::Kind::kPut && routine.merge == Routine::Merge::kSet)
    return WithSize(routine.dtype, []<typename T>(T) -> Loop { return Put<ops::Second, T>; });
  if (routine.dtype == DType::kI64) return NumericLoop<ops::I64>(routine);
  return routine.dtype == DType::kF32 ? NumericLoop<ops::F32>(routine)
                                      : NumericLoop<ops::F64>(routine);
}

}  // namespace

int64_t ScratchBytes(const Routine& routine, int threads) {
  if (routine.kind != Routine::Kind::kArgsort) return 0;
  return NumShares(routine, threads) * routine.columns * int64_t{sizeof(SortEntry)};
}

void Run(const Routine& routine, std::span<void* const> buffers, int threads) {
  const Loop loop = FindLoop(routine);
  const int64_t shares = NumShares(routine, threads);
  const int64_t rows = routine.outer * routine.rows;
#pragma omp parallel for num_threads(threads) if (shares > 1)
  for (int64_t i = 0; i < shares; ++i)
    loop(routine, buffers, {i, rows * i / shares, rows * (i + 1) / shares});
}

}  // namespace graphopt::cpu
