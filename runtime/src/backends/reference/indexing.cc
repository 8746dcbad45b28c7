// Ops that follow indices, or work along a row in order.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "runtime/src/backends/reference/reference.h"

namespace graphopt::reference {
namespace {

double Merge(const Arg& reduce, double a, double b) {
  return reduce == "sum" ? a + b : reduce == "prod" ? a * b : Extreme(reduce == "max", a, b);
}

int64_t Merge(const Arg& reduce, int64_t a, int64_t b) {
  const auto wrapping = static_cast<uint64_t>(a);
  if (reduce == "sum") return static_cast<int64_t>(wrapping + b);
  if (reduce == "prod") return static_cast<int64_t>(wrapping * b);
  return reduce == "max" ? std::max(a, b) : std::min(a, b);
}

void Take(const Tensor& source, const Tensor& index, Tensor& result) {
  const int64_t last = source.numel() - 1;
  for (int64_t i = 0, count = result.numel(); i < count && last >= 0; ++i)
    CastElement(source, std::clamp<int64_t>(index.GetInt(i), 0, last), result, i);
}

void Put(const Frame& frame) {
  Tensor& result = frame.results[0] = frame.tensor(0).Clone();
  const Tensor& values = frame.tensor(2);
  const Arg& reduce = frame.call[3];
  const int64_t columns = result.shape().back();
  const int64_t rows = result.shape()[result.shape().size() - 2];
  const int64_t outer = result.shape().size() == 3 ? result.shape()[0] : 1;
  for (int64_t i = 0, count = values.numel(); i < count; ++i) {
    const int64_t row = frame.tensor(1).GetInt(i / columns / outer);
    if (row < 0 || row >= rows) continue;
    const int64_t at = (i / columns % outer * rows + row) * columns + i % columns;
    if (reduce == "set") {
      CastElement(values, i, result, at);
    } else if (IsFloat(result.dtype())) {
      result.SetFloat(at, Merge(reduce, result.GetFloat(at), values.GetFloat(i)));
    } else {
      result.SetInt(at, Merge(reduce, result.GetInt(at), values.GetInt(i)));
    }
  }
}

void Scan(const Tensor& x, const Arg& reduce, Tensor& result) {
  double total = 0;
  for (int64_t i = 0, count = x.numel(); i < count; ++i) {
    const bool first = i % x.shape().back() == 0;
    if (IsFloat(x.dtype())) {
      if (first) total = reduce == "sum" ? 0 : reduce == "prod" ? 1 : x.GetFloat(i);
      total = Merge(reduce, total, x.GetFloat(i));
      result.SetFloat(i, total);
    } else {
      result.SetInt(i, first ? x.GetInt(i) : Merge(reduce, result.GetInt(i - 1), x.GetInt(i)));
    }
  }
}

void Argsort(const Tensor& x, bool descending, Tensor& result) {
  const auto less = [&](int64_t i, int64_t j) {
    if (!IsFloat(x.dtype())) return x.GetInt(i) < x.GetInt(j);
    return !std::isnan(x.GetFloat(i)) && !(x.GetFloat(i) >= x.GetFloat(j));
  };
  const int64_t length = x.shape().back();
  for (int64_t start = 0, count = x.numel(); start < count; start += length) {
    std::vector<int64_t> order(length);
    std::iota(order.begin(), order.end(), start);
    std::ranges::stable_sort(
        order, [&](int64_t i, int64_t j) { return descending ? less(j, i) : less(i, j); });
    for (int64_t i = 0; i < length; ++i) result.SetInt(start + i, order[i] - start);
  }
}

}  // namespace

void EvaluateIndexing(const Frame& frame) {
  switch (frame.op) {
    case Op::kTake: return Take(frame.tensor(0), frame.tensor(1), frame.results[0]);
    case Op::kPut: return Put(frame);
    case Op::kScan: return Scan(frame.tensor(0), frame.call[1], frame.results[0]);
    default: return Argsort(frame.tensor(0), frame.call[1].flag(), frame.results[0]);
  }
}

}  // namespace graphopt::reference
