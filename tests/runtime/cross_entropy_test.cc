// Softmax and cross entropy over rows that are too long to keep.
#include <array>
#include <cmath>

#include "graphopt/runtime/verify.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

// The loss and its gradient as PyTorch records them, with the log-softmax in `dtype`.
Graph LossAndGradient(int64_t rows, int64_t classes, DType dtype) {
  return Parse(Cat("graph(logits: bf16[", rows, ", ", classes, "], labels: i64[", rows,
                   "], tangent: ", dtype, "[]) {\n y = log_softmax(cast(logits, ", dtype, R"(), 1)
    loss, mass = nll_loss_forward(y, labels, None, 1, -100)
    hot = nll_loss_backward(tangent, y, labels, None, 1, -100, mass)
    return loss, cast(_log_softmax_backward_data(hot, y, 1, )",
                   dtype, "), bf16) }"));
}

PlanSummary PlanOnGpu(const Graph& graph) {
  return Must(DescribePlan(Optimized(graph), BuiltinRules(), {.device = Device::kCudaEmu}));
}

TEST(CrossEntropyPlan, ReadsTheLogitsOnceForTheLossAndOnceForTheGradient) {
  constexpr int64_t kLogitBytes = int64_t{2} * 8192 * 128256;
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    const PlanSummary plan = PlanOnGpu(LossAndGradient(8192, 128256, dtype));
    EXPECT_LT(BytesMoved(plan), 3.001 * kLogitBytes);
    EXPECT_LT(plan.peak_bytes, 2.001 * kLogitBytes);
    const auto passes_over_rows = [](const PlanSummary::Step& step) {
      return step.description.find("128256") != std::string::npos;
    };
    EXPECT_EQ(std::ranges::count_if(plan.steps, passes_over_rows), 2) << ToString(dtype);
  }
}

TEST(CrossEntropyPlan, KeepsTheBudgetOfALanguageModelsHead) {
  const PlanSummary plan = PlanOnGpu(Parse(R"(
    graph(x: bf16[8192, 4096], gain: bf16[4096], weight: bf16[128256, 4096], labels: i64[8192],
          tangent: f32[]) {
      wide = cast(x, f32)
      scale = rsqrt(add(mean(pow(wide, 2), [-1], True), 1e-05))
      normed = cast(mul(wide, scale), bf16)
      h = mul(gain, normed)
      y = log_softmax(cast(mm(h, t(weight)), f32), 1)
      loss, mass = nll_loss_forward(y, labels, None, 1, -100)
      hot = nll_loss_backward(tangent, y, labels, None, 1, -100, mass)
      dlogits = cast(_log_softmax_backward_data(hot, y, 1, f32), bf16)
      dweight = mm(t(dlogits), h)
      dh = mm(dlogits, weight)
      dnormed = cast(mul(dh, gain), f32)
      shared = mul(mean(mul(dnormed, wide), [1], True), pow(scale, 3))
      dx = cast(sub(mul(dnormed, scale), mul(shared, wide)), bf16)
      return loss, dx, sum(mul(dh, normed), [0]), dweight
    })"));
  EXPECT_LE(plan.steps.size(), 12);
  EXPECT_LE(BytesMoved(plan), 17e9);
}

using OnlineSoftmax = DeviceTest;
INSTANTIATE_TEST_SUITE_P(All, OnlineSoftmax, EveryBackend(), DeviceName);

TEST_P(OnlineSoftmax, GivesTheLossAndItsGradient) {
  const Graph graph = LossAndGradient(3, 16392, DType::kF32);
  TensorMap inputs = RandomInputs(graph, 1);
  inputs["labels"] = Tensor({DType::kI64, {3}}, {16391, -100, 0});
  ExpectLikeReference(GetParam(), graph, inputs);
}

// The reference lowers these ops by the same rules, so the expected values are spelled out.
TEST_P(OnlineSoftmax, TreatsInfinitiesAndNaNsAsPyTorchDoes) {
  constexpr int64_t kColumns = 16388;
  struct Row {
    double most;
    double last;
    float logsumexp;
    float log_softmax_of_last;
  };
  const float all = std::log(float{kColumns});
  const std::array<Row, 7> rows = {{{-INFINITY, 3, 3, 0},
                                    {-INFINITY, -INFINITY, -INFINITY, NAN},
                                    {1, INFINITY, INFINITY, NAN},
                                    {INFINITY, 1, INFINITY, NAN},
                                    {-INFINITY, NAN, NAN, NAN},
                                    {-3e38, 3e38, 3e38, 0},
                                    {1e6, 1e6, 1e6F + all, -all}}};
  const Graph graph = Parse(R"(graph(x: f32[7, 16388]) {
    return logsumexp(x, [1]), select(log_softmax(x, 1), 1, -1) })");
  Tensor x({DType::kF32, {7, kColumns}});
  for (int64_t i = 0; i < x.numel(); ++i)
    x.SetFloat(i, (i + 1) % kColumns == 0 ? rows[i / kColumns].last : rows[i / kColumns].most);
  const TensorMap results = RunOn(GetParam(), graph, {{"x", x}});
  for (int i = 0; i < std::ssize(rows); ++i) {
    using ::testing::NanSensitiveFloatEq;
    EXPECT_THAT(static_cast<float>(results.at("output_0").GetFloat(i)),
                NanSensitiveFloatEq(rows[i].logsumexp))
        << i;
    EXPECT_THAT(static_cast<float>(results.at("output_1").GetFloat(i)),
                NanSensitiveFloatEq(rows[i].log_softmax_of_last))
        << i;
  }
}

TEST_P(OnlineSoftmax, ReducesRowsColumnsAndEverything) {
  ExpectLikeReference(GetParam(), Parse(R"(graph(x: f32[130, 67], y: f64[3, 9000]) {
    a, b = graphopt.max_exp_sum(x, [1], True)
    c, d = graphopt.max_exp_sum(x, [0])
    e, f = graphopt.max_exp_sum(y)
    return div(exp(sub(x, a)), b), c, d, e, f })"));
}

}  // namespace
}  // namespace graphopt::test
