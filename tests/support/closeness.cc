// How far each element of a result may be from the reference's. The tolerance of `verify` is for a
// whole tensor, so it lets a few elements be far off where the rest are right.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "graphopt/runtime/verify.h"
#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/ops.h"
#include "runtime/internal/interface.h"
#include "runtime/src/backends/cuda/cuda_backend.h"
#include "runtime/src/check/tolerance.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

// The widest gap between neighbouring normal values, relative to the smaller.
double RelativeStep(DType dtype) {
  return IsFloat(dtype) ? std::ldexp(1.0, 1 - Info(dtype).digits) : 0;
}

double SubnormalStep(DType dtype) {
  return IsFloat(dtype) ? std::ldexp(RelativeStep(dtype), 1 - Info(dtype).bias) : 0;
}

bool IsFinerSomewhere(DType a, DType b) {
  return IsFloat(a) && (RelativeStep(a) < RelativeStep(b) || SubnormalStep(a) < SubnormalStep(b));
}

// What the ops that lead to a value can do to one of its elements, to first order.
struct Drift {
  // Relative to the element: a step for each rounding since the last op that can cancel. Those to
  // FP8 are kept apart, since they are so coarse that few elements may take them.
  double fine_steps = 0;
  double fp8_steps = 0;
  // Relative to the terms of such an op, for whose size the largest element stands.
  double of_terms = 0;
  // Absolute: a step between the subnormals of each type on the way.
  double subnormal_step = 0;

  double total() const { return fine_steps + fp8_steps + of_terms; }

  void RoundTo(DType dtype) {
    (IsFp8(dtype) ? fp8_steps : fine_steps) += RelativeStep(dtype);
    subnormal_step = std::max(subnormal_step, SubnormalStep(dtype));
  }
};

// An op picks elements of its operands, multiplies them, or does anything else, which may cancel.
enum class Effect : uint8_t { kPicks, kMultiplies, kCancels };

Effect EffectOf(Op op) {
  using enum Op;
  constexpr std::array kPicking = {
      kCast, kAbs,  kNeg, kRelu, kClamp, kClampMin, kClampMax, kMaximum, kMinimum,      kWhere,
      kAmax, kAmin, kMax, kMin,  kCat,   kStack,    kRoll,     kTake,    kSliceScatter, kCopy};
  constexpr std::array kMultiplying = {kMul,      kDiv,          kReciprocal,
                                       kQuantize, kQuantizeAmax, kDequantize};
  if (IsView(op) || std::ranges::count(kPicking, op) > 0) return Effect::kPicks;
  return std::ranges::count(kMultiplying, op) > 0 ? Effect::kMultiplies : Effect::kCancels;
}

Drift DriftOf(const Graph& graph, NodeId node, DType dtype, const std::vector<Drift>& drifts) {
  const Op op = OpOf(graph, node);
  const Effect effect = EffectOf(op);
  const auto merge = [&](double& into, double other) {
    into = effect == Effect::kMultiplies ? into + other : std::max(into, other);
  };
  Drift drift;
  bool rounds = effect != Effect::kPicks;
  for (int i = 0; i < graph.num_operands(node); ++i) {
    const ValueId operand = graph.operand(node, i);
    merge(drift.fine_steps, drifts[operand.index].fine_steps);
    merge(drift.fp8_steps, drifts[operand.index].fp8_steps);
    merge(drift.of_terms, drifts[operand.index].of_terms);
    merge(drift.subnormal_step, drifts[operand.index].subnormal_step);
    rounds = rounds || IsFinerSomewhere(graph.type(operand).dtype, dtype);
  }
  // The scale is not known here, so take it that the data reached 1 before they were scaled.
  if (effect != Effect::kPicks) drift.of_terms += std::exchange(drift.subnormal_step, 0);
  if (effect == Effect::kCancels) {
    drift = {.of_terms = std::max(drift.total(), ToleranceOf(ComputeDType(dtype)))};
    // Lowering may round a part of a 16-bit sum, such as a product before its bias.
    if (!graph.op_def(node).pointwise && SizeBytes(dtype) == 2)
      drift.of_terms += RelativeStep(dtype);
  }
  if (op == Op::kQuantize || op == Op::kQuantizeAmax) drift.RoundTo(graph.arg(node, 5).dtype());
  if (op == Op::kDequantize) drift.RoundTo(graph.arg(node, 3).dtype());
  if (rounds) drift.RoundTo(dtype);
  return drift;
}

// By value. One without a tolerance has the same bits on every device.
std::vector<Drift> Drifts(const Graph& graph, const std::vector<double>& tolerances) {
  std::vector<Drift> drifts(tolerances.size());
  for (const NodeId node : graph.nodes()) {
    for (int i = 0; i < graph.num_results(node); ++i) {
      const ValueId result = graph.result(node, i);
      if (tolerances[result.index] > 0)
        drifts[result.index] = DriftOf(graph, node, graph.type(result).dtype, drifts);
    }
  }
  return drifts;
}

// NaNs and infinities are left to RelativeError().
void ExpectEachClose(const std::string& name, const Tensor& got, const Tensor& expected,
                     const Drift& drift) {
  const int64_t count = expected.numel();
  double largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double size = std::fabs(expected.GetFloat(i));
    if (std::isfinite(size) && size > largest) largest = size;
  }
  int64_t flips = 0;
  // An element flips if the finer errors carry it over a boundary, and those are at least half the
  // widest step apart. One flip can always be bad luck.
  double allowed_flips = 1;
  for (int64_t i = 0; i < count; ++i) {
    const double have = got.GetFloat(i);
    const double want = expected.GetFloat(i);
    const double error = std::fabs(have - want);
    if (!std::isfinite(error)) continue;
    const double size = std::fmin(std::fabs(have), std::fabs(want));
    const double fine = drift.fine_steps * size + drift.of_terms * largest;
    const double step = drift.fp8_steps * size + drift.subnormal_step;
    if (error > fine + step) {
      ADD_FAILURE() << name << ": element " << i << " is " << have << ", expected " << want
                    << " within " << fine + step;
      return;
    }
    if (drift.fp8_steps == 0) continue;
    flips += error > fine ? 1 : 0;
    allowed_flips += std::fmin(1, fine / (step / 2));
  }
  EXPECT_LE(flips, allowed_flips) << name << ": too many elements are an FP8 step off";
}

}  // namespace

Allowances AllowancesOn(Device device, const Graph& graph, const TensorMap& inputs) {
  if (device != Device::kCuda || !cuda::MakeBackend(Must(cuda::OpenGpu()))->has_narrow_fp8_sums())
    return {};
  return Must(TolerancesOfNarrowSums(graph, BuiltinRules(), inputs, 0));
}

void ExpectClose(const Graph& graph, const TensorMap& got, const TensorMap& expected,
                 Allowances allowances) {
  const std::vector<double> tolerances = Tolerances(graph, false);
  const std::vector<Drift> drifts = Drifts(graph, tolerances);
  ASSERT_EQ(got.size(), expected.size());
  for (const Interface interface(graph); const Interface::Result& result : interface.results) {
    const Tensor& have = got.at(result.name);
    const Tensor& want = expected.at(result.name);
    const double error = RelativeError(have, want);
    EXPECT_LE(error, tolerances[result.value.index] + allowances[result.name]) << result.name;
    if (error == 0 || have.type() != want.type() || !IsFloat(want.dtype())) continue;
    Drift drift = drifts[result.value.index];
    drift.of_terms += allowances[result.name];
    ExpectEachClose(result.name, have, want, drift);
  }
}

}  // namespace graphopt::test
