// Normalizations, straight from their definitions.
#include <cfloat>
#include <cmath>

#include "runtime/src/backends/reference/groups.h"
#include "runtime/src/backends/reference/reference.h"

namespace graphopt::reference {
namespace {

Groups Channels(const Ints& shape) {
  Ints dims = {0};
  for (int64_t dim = 2; dim < std::ssize(shape); ++dim) dims.push_back(dim);
  return {shape, dims};
}

Groups Rows(const Ints& shape, const Arg& normalized) {
  Ints dims;
  for (int64_t dim = std::ssize(shape) - std::ssize(normalized.ints()); dim < std::ssize(shape);
       ++dim)
    dims.push_back(dim);
  return {shape, dims};
}

void BatchNorm(const Frame& frame) {
  const Groups channels = Channels(frame.call.type(0).shape);
  const bool training = frame.call[5].flag();
  const double momentum = frame.call[6].number();
  for (int64_t c = 0; c < channels.count(); ++c) {
    const std::vector<double> x = channels.Read(frame.tensor(0), c);
    const double mean = training ? Mean(x) : frame.tensor(3).GetFloat(c);
    const double invstd = 1 / std::sqrt((training ? Variance(x, 0) : frame.tensor(4).GetFloat(c)) +
                                        frame.call[7].number());
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      frame.results[0].SetFloat(
          channels.Index(c, i),
          (x[i] - mean) * invstd * frame.ElementOr(1, c, 1) + frame.ElementOr(2, c, -0.0));
    }
    frame.results[1].SetFloat(c, mean);
    frame.results[2].SetFloat(c, invstd);
    for (int running = 3; running < std::ssize(frame.results); ++running) {
      double value = frame.tensor(running).GetFloat(c);
      if (training && !x.empty())
        value = (1 - momentum) * value + momentum * (running == 3 ? mean : Variance(x, 1));
      frame.results[running].SetFloat(c, value);
    }
  }
}

void BatchNormBackward(const Frame& frame) {
  const Groups channels = Channels(frame.call.type(1).shape);
  const bool training = frame.call[7].flag();
  const auto n = static_cast<double>(channels.size());
  for (int64_t c = 0; c < channels.count(); ++c) {
    const std::vector<double> dy = channels.Read(frame.tensor(0), c);
    const std::vector<double> x = channels.Read(frame.tensor(1), c);
    const double mean = frame.tensor(training ? 5 : 3).GetFloat(c);
    const double invstd = training
                              ? frame.tensor(6).GetFloat(c)
                              : 1 / std::sqrt(frame.tensor(4).GetFloat(c) + frame.call[8].number());
    const double total = Sum(dy);
    const double moment = SumOf(dy, [&](double g, int64_t i) { return g * (x[i] - mean); });
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const double free =
          training ? dy[i] - (x[i] - mean) * moment * invstd * invstd / n - total / n : dy[i];
      frame.results[0].SetFloat(channels.Index(c, i), free * invstd * frame.ElementOr(2, c, 1));
    }
    frame.results[1].SetFloat(c, moment * invstd);
    frame.results[2].SetFloat(c, total);
  }
}

void RowNorm(const Frame& frame) {
  const Groups rows = Rows(frame.call.type(0).shape, frame.call[1]);
  const bool centered = frame.op == Op::kLayerNorm;
  const Arg& given = frame.call[frame.call.size() - 1];
  const double eps = !given.is_none()                         ? given.number()
                     : frame.tensor(0).dtype() == DType::kF64 ? DBL_EPSILON
                                                              : FLT_EPSILON;
  for (int64_t row = 0; row < rows.count(); ++row) {
    const std::vector<double> x = rows.Read(frame.tensor(0), row);
    const double mean = centered ? Mean(x) : 0;
    const double squares = SumOf(x, [&](double v, int64_t) { return (v - mean) * (v - mean); });
    const double rstd = 1 / std::sqrt(squares / static_cast<double>(x.size()) + eps);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const double y = (x[i] - mean) * rstd * frame.ElementOr(2, i, 1);
      frame.results[0].SetFloat(rows.Index(row, i), centered ? y + frame.ElementOr(3, i, -0.0) : y);
    }
    if (!centered) continue;
    frame.results[1].SetFloat(row, mean);
    frame.results[2].SetFloat(row, rstd);
  }
}

void LayerNormBackward(const Frame& frame) {
  const Groups rows = Rows(frame.call.type(1).shape, frame.call[2]);
  std::vector<double> d_weight(rows.size());
  std::vector<double> d_bias(rows.size());
  for (int64_t row = 0; row < rows.count(); ++row) {
    std::vector<double> g = rows.Read(frame.tensor(0), row);
    std::vector<double> unit = rows.Read(frame.tensor(1), row);
    const double rstd = frame.tensor(4).GetFloat(row);
    for (int64_t i = 0; i < std::ssize(g); ++i) {
      unit[i] = (unit[i] - frame.tensor(3).GetFloat(row)) * rstd;
      d_weight[i] += g[i] * unit[i];
      d_bias[i] += g[i];
      g[i] *= frame.ElementOr(5, i, 1);
    }
    const double mean = Mean(g);
    const double projection =
        SumOf(g, [&](double v, int64_t i) { return v * unit[i]; }) / static_cast<double>(g.size());
    for (int64_t i = 0; i < std::ssize(g); ++i)
      frame.results[0].SetFloat(rows.Index(row, i), (g[i] - mean - unit[i] * projection) * rstd);
  }
  frame.results[1] = Tensor(frame.results[1].type(), d_weight);
  frame.results[2] = Tensor(frame.results[2].type(), d_bias);
}

void Softmax(const Frame& frame) {
  Tensor& result = frame.results[0];
  const Tensor input = Cast(frame.tensor(0), result.dtype());
  const int rank = input.type().rank();
  const Groups groups(input.shape(),
                      rank == 0 ? Ints{} : Ints{*WrapDim(frame.call[1].integer(), rank)});
  for (int64_t group = 0; group < groups.count(); ++group) {
    const std::vector<double> x = groups.Read(input, group);
    double top = -HUGE_VAL;
    for (const double v : x) top = Extreme(true, top, v);
    const double total = SumOf(x, [&](double v, int64_t) { return std::exp(v - top); });
    for (int64_t i = 0; i < std::ssize(x); ++i)
      result.SetFloat(groups.Index(group, i), std::exp(x[i] - top) / total);
  }
}

}  // namespace

void EvaluateNorm(const Frame& frame) {
  switch (frame.op) {
    case Op::kBatchNorm: return BatchNorm(frame);
    case Op::kBatchNormBackward: return BatchNormBackward(frame);
    case Op::kLayerNormBackward: return LayerNormBackward(frame);
    case Op::kSoftmax: return Softmax(frame);
    default: return RowNorm(frame);
  }
}

}  // namespace graphopt::reference
