// What cuBLASLt is asked for, and what is done when it refuses.
#include <functional>
#include <utility>

#include "graphopt/runtime/verify.h"
#include "runtime/src/backends/cuda/cuda_backend.h"
#include "tests/support/gemm_support.h"

namespace graphopt::test {
namespace {

using cuda::LtProblem;
using ::testing::ElementsAre;

constexpr std::string_view kWholeEpilogue =
    "gelu(add(add(mul($p, 0.5), $bias), $same), approximate='tanh')";

// Runs the optimized graph, checks its values and the plan's bytes, and gives each gemm's fallback.
std::vector<std::string> Fallbacks(const Graph& original, cuda::EmulatorOptions options) {
  std::vector<Traffic> counted;
  options.traffic = &counted;
  const Emulated emulated(Optimized(original), options);
  const Plan& plan = emulated.plan;
  const TensorMap inputs = RandomInputs(original, 1);
  ExpectClose(original, emulated.Run(inputs), RunOn(Device::kReference, original, inputs));

  std::vector<std::string> fallbacks;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const Step& step = plan.steps[i];
    if (!std::holds_alternative<Gemm>(step.work)) continue;
    EXPECT_EQ(counted.at(plan.setup.size() + i).bytes_read, step.traffic.bytes_read);
    EXPECT_EQ(counted.at(plan.setup.size() + i).bytes_written, step.traffic.bytes_written);
    fallbacks.push_back(step.fallback);
  }
  return fallbacks;
}

TEST(CublasLt, TakesEachScaleModeOnlyOnItsGpus) {
  const Graph graph = ProductGraph()
                          .Add(kWholeEpilogue, kTensorwise)
                          .Add(kWholeEpilogue, kRowwise)
                          .Add(kWholeEpilogue, kMx)
                          .Build();
  using ::testing::UnorderedElementsAre;
  EXPECT_THAT(Fallbacks(graph, {.compute_capability = 90}),
              UnorderedElementsAre(
                  "", "", "e5m2 x e4m3fn is dequantized to bf16: sm_90 has no block scales"));
  EXPECT_THAT(
      Fallbacks(graph, {.compute_capability = 100}),
      UnorderedElementsAre("", "",
                           "e5m2 x e4m3fn leaves its scales, alpha, bias, addend, activation "
                           "to a kernel: sm_100 has no rowwise scales"));
}

TEST(CublasLt, ReadsBlockScalesOfSeveralTiles) {
  const Graph graph =
      ProductGraph().Add("$p", kMx, {130, 16, 160}).Add("t($p)", kMx, {16, 128, 128}).Build();
  EXPECT_THAT(Fallbacks(graph, {.compute_capability = 120}), ElementsAre("", ""));
}

TEST(CublasLt, TakesBlocksOf128OnHopperByTheRulesOfItsManual) {
  // The sum ends within its fifth block.
  const auto fallback = [](int rows, int scales_a, int scales_b, int compute_capability = 90) {
    return Fallbacks(Parse(Cat("graph(a: e4m3fn[", rows, ", 528], w: e4m3fn[144, 528], s: f32[",
                               scales_a, ", 5], u: f32[5, ", scales_b, "], c: bf16[144]) {",
                               "return _scaled_mm(a, t(w), s, u, c, out_dtype=bf16) }")),
                     {.compute_capability = compute_capability})
        .at(0);
  };
  EXPECT_EQ(fallback(8, 8, 2), "");
  EXPECT_EQ(fallback(8, 8, 144), "");
  EXPECT_EQ(fallback(132, 2, 144), "");
  EXPECT_THAT(fallback(8, 1, 2), HasSubstr("only one operand may have a scale for each tile"));
  EXPECT_THAT(fallback(4, 4, 2), HasSubstr("sizes are multiples of 8"));
  EXPECT_EQ(fallback(8, 8, 2, 100),
            "e4m3fn x e4m3fn is dequantized to f32: sm_100 has no scales for blocks of 128");
}

TEST(CublasLt, SaysWhenFp8OperandsWereWidenedBeforePlanning) {
  const auto fallbacks = [](std::string_view product) {
    return Fallbacks(Parse(Cat(R"(graph(a: e4m3fn[2, 144], w: e5m2[16, 144], h: f32[16, 144],
        mx: e8m0[1024], terms: f32[144]) { return )",
                               product, "}")),
                     {});
  };
  const auto widened = ElementsAre(
      "e4m3fn x e5m2 is dequantized to f32: no rule could move its scales into an FP8 product");
  EXPECT_THAT(fallbacks("_scaled_mm(a, t(w), mx, mx, out_dtype=f32)"), widened);
  EXPECT_THAT(fallbacks("linear(mul(terms, cast(a, f32)), cast(w, f32))"), widened);
  // With one FP8 operand, no FP8 product was to be had.
  EXPECT_THAT(fallbacks("linear(cast(a, f32), h)"), ElementsAre(""));
}

TEST(CublasLt, GetsScalesOfOneKindAndABiasOfItsType) {
  EXPECT_THAT(Fallbacks(Parse(R"(graph(a: e4m3fn[3, 16], w: e4m3fn[16, 16], s: f32[], v: f32[1, 16],
                                       h: bf16[3, 16], g: bf16[16, 16], bias: bf16[16]) {
    return graphopt.gemm(a, t(w), f32, s, v, bias=bias), graphopt.gemm(h, g, f32, bias=bias) })"),
                        {}),
              ElementsAre("", ""));
}

TEST(CublasLt, LeavesToAKernelWhatItHasNoKernelFor) {
  const auto refusing = [](std::function<bool(const LtProblem&)> lacks_kernel) {
    return Fallbacks(ProductGraph().Add(kWholeEpilogue, kF32).Build(),
                     {.lacks_kernel = std::move(lacks_kernel)});
  };
  const auto left = [](std::string_view what) {
    return ElementsAre(
        Cat("f32 x f32 leaves its ", what, " to a kernel: cuBLASLt has no kernel for it"));
  };
  EXPECT_THAT(refusing([](const LtProblem& problem) {
                return problem.activation != LtProblem::Activation::kNone;
              }),
              left("activation"));
  EXPECT_THAT(refusing([](const LtProblem& problem) { return problem.bias.has_value(); }),
              left("bias, addend, activation"));
}

TEST(CublasLt, KeepsAResultWideForAKernelUnlessOnlyReluIsLeft) {
  const auto written = [](std::string_view output) {
    Graph graph = Optimized(ProductGraph().Add(output, kBf16, {4, 8, 16}).Build());
    Must(Lower(graph, BuiltinRules()));
    const auto backend =
        cuda::MakeBackend(cuda::MakeEmulator({.lacks_kernel = [](const auto& problem) {
          return problem.activation != LtProblem::Activation::kNone;
        }}));
    return Must(MakePlan(graph, *backend)).steps.at(0).traffic.bytes_written;
  };
  EXPECT_EQ(written("relu(add($p, $bias))"), 4 * 8 * 2);
  EXPECT_EQ(written("gelu(add($p, $bias), approximate='tanh')"), 4 * 8 * 4);
}

TEST(CublasLt, HasRulesForEpilogues) {
  using enum DType;
  const auto broken = [](DType operands, DType result, const std::function<void(Gemm&)>& change) {
    Gemm gemm{.m = 3,
              .n = 32,
              .k = 48,
              .a = {operands, false, 48},
              .b = {operands, true, 48},
              .result = result};
    change(gemm);
    return cuda::BrokenRule(cuda::DescribeForLt(gemm), 100);
  };
  const auto bias = [](DType dtype) { return [dtype](Gemm& gemm) { gemm.bias = dtype; }; };
  EXPECT_EQ(broken(kE4M3FN, kF32, bias(kBF16)), "");
  EXPECT_EQ(broken(kE4M3FN, kF32, bias(kF32)), "cuBLASLt takes a bias of bf16 here, not f32");
  EXPECT_EQ(broken(kE4M3FN, kF16, bias(kBF16)), "cuBLASLt takes a bias of f16 here, not bf16");
  EXPECT_EQ(broken(kBF16, kF32, bias(kF32)), "");
  EXPECT_EQ(broken(kBF16, kF32, [](Gemm& gemm) { gemm.addend = kBF16; }),
            "cuBLASLt does not add bf16 to a result of f32");
  EXPECT_EQ(
      broken(kE4M3FN, kF32, [](Gemm& gemm) { gemm.activation = Gemm::Activation::kGeluTanh; }),
      "cuBLASLt has no GELU from FP8 to f32");
  EXPECT_THAT(broken(kF32, kF32, [](Gemm& gemm) { gemm.alpha = 0; }), HasSubstr("alpha of zero"));
  EXPECT_EQ(broken(kE4M3FN, kF32, [](Gemm& gemm) { gemm.scaling = Gemm::Scaling::kMx; }),
            "block scales need whole blocks");
  EXPECT_THAT(broken(kBF16, kBF16, [](Gemm& gemm) { gemm.scaling = Gemm::Scaling::kRow; }),
              HasSubstr("only FP8 takes scales"));
}

}  // namespace
}  // namespace graphopt::test
