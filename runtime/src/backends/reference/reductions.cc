// Sums, moments, vector norms and extremes along some dims.
#include <cmath>

#include "runtime/src/backends/reference/groups.h"
#include "runtime/src/backends/reference/reference.h"

namespace graphopt::reference {
namespace {

void FindExtremes(const Frame& frame, const Groups& groups) {
  const Op op = frame.op;
  const bool largest = op == Op::kAmax || op == Op::kMax || op == Op::kMaxDim || op == Op::kArgmax;
  const Tensor& x = frame.tensor(0);
  const bool real = IsFloat(x.dtype());
  // The first of equals wins, and so does the first NaN.
  const auto beats = [&](int64_t challenger, int64_t holder) {
    if (!real)
      return largest ? x.GetInt(challenger) > x.GetInt(holder)
                     : x.GetInt(challenger) < x.GetInt(holder);
    const double a = x.GetFloat(challenger);
    const double b = x.GetFloat(holder);
    return !std::isnan(b) && (std::isnan(a) || (largest ? a > b : a < b));
  };
  for (int64_t group = 0; group < groups.count(); ++group) {
    int64_t best = 0;
    double extreme = x.GetFloat(groups.Index(group, 0));
    for (int64_t i = 1, size = groups.size(); i < size; ++i) {
      if (beats(groups.Index(group, i), groups.Index(group, best))) best = i;
      extreme = Extreme(largest, extreme, x.GetFloat(groups.Index(group, i)));
    }
    const bool only_index = op == Op::kArgmax || op == Op::kArgmin;
    if (only_index || frame.results.size() == 2) frame.results.back().SetInt(group, best);
    if (only_index) continue;
    real ? frame.results[0].SetFloat(group, extreme)
         : frame.results[0].SetInt(group, x.GetInt(groups.Index(group, best)));
  }
}

double Norm(const std::vector<double>& values, double order) {
  if (order == 1) return SumOf(values, [](double x, int64_t) { return std::fabs(x); });
  if (order == 2) return std::sqrt(SumOf(values, [](double x, int64_t) { return x * x; }));
  if (order == 0) return SumOf(values, [](double x, int64_t) { return x != 0 ? 1.0 : 0.0; });
  double extreme = order > 0 ? 0 : HUGE_VAL;
  for (const double x : values) extreme = Extreme(order > 0, extreme, std::fabs(x));
  if (std::isinf(order) || extreme == 0 || !std::isfinite(extreme)) return extreme;
  const auto power = [&](double x, int64_t) { return std::pow(std::fabs(x) / extreme, order); };
  return std::pow(SumOf(values, power), 1 / order) * extreme;
}

void FindMaxExpSums(const Frame& frame, const Groups& groups) {
  for (int64_t group = 0; group < groups.count(); ++group) {
    const std::vector<double> values = groups.Read(frame.tensor(0), group);
    double top = -HUGE_VAL;
    for (const double x : values) top = Extreme(true, top, x);
    frame.results[0].SetFloat(group, top);
    frame.results[1].SetFloat(group,
                              SumOf(values, [&](double x, int64_t) { return std::exp(x - top); }));
  }
}

}  // namespace

void EvaluateReduction(const Frame& frame) {
  const Op op = frame.op;
  const Groups groups(frame.call.type(0).shape, ReducedDimsOf(op, frame.call)->dims);
  if (op == Op::kMaxExpSum) return FindMaxExpSums(frame, groups);
  if (op != Op::kSum && op != Op::kMean && op != Op::kVar && op != Op::kVarMean &&
      op != Op::kVectorNorm) {
    return FindExtremes(frame, groups);
  }
  Tensor& result = frame.results[0];
  const Tensor x = Cast(frame.tensor(0), result.dtype());
  for (int64_t group = 0; group < groups.count(); ++group) {
    if (!IsFloat(x.dtype())) {
      uint64_t total = 0;
      for (int64_t i = 0, size = groups.size(); i < size; ++i)
        total += x.GetInt(groups.Index(group, i));
      result.SetInt(group, static_cast<int64_t>(total));
      continue;
    }
    const std::vector<double> values = groups.Read(x, group);
    switch (op) {
      case Op::kSum: result.SetFloat(group, Sum(values)); break;
      case Op::kMean: result.SetFloat(group, Mean(values)); break;
      case Op::kVectorNorm: result.SetFloat(group, Norm(values, frame.call[1].number())); break;
      default:
        result.SetFloat(group,
                        Variance(values, frame.call[2].is_none() ? 1 : frame.call[2].number()));
        if (op == Op::kVarMean) frame.results[1].SetFloat(group, Mean(values));
    }
  }
}

}  // namespace graphopt::reference
