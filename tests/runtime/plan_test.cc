// What the fuser and the planner make of a graph, and the CPU's promises.
#include "graphopt/runtime/verify.h"
#include "kernels/internal/cpu/block_program.h"
#include "runtime/src/backends/backend.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

using ::testing::ElementsAre;

PlanSummary PlanOf(std::string_view text, RunOptions options = {.device = Device::kCudaEmu}) {
  return Must(DescribePlan(Optimized(Parse(text)), BuiltinRules(), options));
}

std::vector<std::string> Kinds(const std::vector<PlanSummary::Step>& steps) {
  std::vector<std::string> kinds;
  kinds.reserve(steps.size());
  for (const PlanSummary::Step& step : steps) kinds.push_back(step.kind);
  return kinds;
}

double BytesPerElement(const PlanSummary& plan, int64_t elements) {
  return static_cast<double>(BytesMoved(plan)) / static_cast<double>(elements);
}

TEST(Plan, ReadsADelayedCastsInputOnceForBothLayouts) {
  const PlanSummary plan = PlanOf(R"(graph(x: bf16[4096, 4096], s: f32[]) {
    q = cast(clamp(mul(cast(x, f32), s), -448.0, 448.0), e4m3fn)
    return q, contiguous(t(q)), max(abs(x)) })");
  EXPECT_THAT(Kinds(plan.steps), ElementsAre("kernel"));
  EXPECT_NEAR(BytesPerElement(plan, 4096 * 4096), 2 + 1 + 1, 0.01);
}

TEST(Plan, LeavesADynamicScaleToTheKernelThatUsesIt) {
  const PlanSummary plan = PlanOf(R"(graph(x: bf16[4096, 4096]) {
    s = mul(reciprocal(cast(max(abs(x)), f32)), 448.0)
    return cast(mul(cast(x, f32), s), e4m3fn), s })");
  EXPECT_THAT(Kinds(plan.steps), ElementsAre("kernel", "kernel"));
  EXPECT_NEAR(BytesPerElement(plan, 4096 * 4096), 2 + 2 + 1, 0.01);
}

TEST(Plan, UsesARowsReductionsInTheSameKernel) {
  const PlanSummary plan =
      PlanOf("graph(x: f32[512, 1024]) { return softmax(rms_norm(x, [1024]), -1) }");
  EXPECT_THAT(Kinds(plan.steps), ElementsAre("kernel"));
  EXPECT_NEAR(BytesPerElement(plan, 512 * 1024), 4 + 4, 0.01);
}

TEST(Plan, PutsTransposesIntoAProductsLayout) {
  EXPECT_THAT(
      Kinds(PlanOf("graph(a: bf16[64, 32], b: bf16[16, 64]) { return t(mm(t(a), t(b))) }").steps),
      ElementsAre("gemm"));
  EXPECT_THAT(Kinds(PlanOf("graph(a: f32[64, 32], b: f32[32, 16]) { return t(mm(a, b)) }").steps),
              ElementsAre("gemm"));
}

TEST(Plan, HasTheProducerStoreTheLayoutThatFp8Needs) {
  const PlanSummary plan = PlanOf(R"(graph(x: f32[256, 128], w: e4m3fn[64, 256], s: f32[]) {
    return _scaled_mm(t(cast(mul(x, s), e5m2)), t(w), s, s, out_dtype=bf16) })");
  ASSERT_THAT(Kinds(plan.steps), ElementsAre("kernel", "gemm"));
  EXPECT_EQ(plan.steps[0].bytes_written, 256 * 128);
  EXPECT_EQ(plan.steps[1].fallback, "");
}

TEST(Plan, SaysWhereItDequantizes) {
  const auto fallback = [](std::string_view a, std::string_view b, int compute_capability) {
    const std::string text = Cat("graph(a: ", a, ", b: ", b,
                                 ", s: f32[]) { return _scaled_mm(a, t(b), s, s, out_dtype=f32) }");
    for (const PlanSummary plan =
             PlanOf(text, {.device = Device::kCudaEmu, .compute_capability = compute_capability});
         const PlanSummary::Step& step : plan.steps) {
      if (step.kind == "gemm") return step.fallback;
    }
    return std::string("no gemm");
  };
  EXPECT_EQ(fallback("e4m3fn[3, 32]", "e5m2[16, 32]", 89), "");
  EXPECT_EQ(fallback("e5m2[3, 32]", "e5m2[16, 32]", 90),
            "e5m2 x e5m2 is dequantized to bf16: cuBLASLt does not multiply e5m2 by e5m2");
  EXPECT_THAT(fallback("e4m3fnuz[3, 32]", "e4m3fnuz[16, 32]", 90), HasSubstr("no fnuz"));
  EXPECT_THAT(fallback("e4m3fn[3, 24]", "e4m3fn[16, 24]", 90), HasSubstr("multiple of 16, not 24"));
  EXPECT_THAT(fallback("e4m3fn[3, 32]", "e4m3fn[16, 32]", 80),
              HasSubstr("to bf16: sm_80 has no FP8"));
  EXPECT_THAT(fallback("e4m3fn[3, 32]", "e4m3fn[16, 32]", 75),
              HasSubstr("to f16: sm_75 has no FP8"));
}

TEST(Plan, QuantizesAWeightOnceUnlessARunWritesIt) {
  for (const bool written : {false, true}) {
    Graph graph =
        Parse(Cat(R"(graph(w: f32[16, 16] = parameter("w"), x: e4m3fn[16, 16], s: f32[]) {)",
                  written ? "write w = neg(w)" : "",
                  " return _scaled_mm(x, t(cast(w, e4m3fn)), s, s, out_dtype=f32) }"));
    Must(graph.SetData(0, Tensor({DType::kF32, {16, 16}})));
    EXPECT_EQ(Must(DescribePlan(graph, BuiltinRules(), {.device = Device::kCudaEmu})).setup.size(),
              written ? 0 : 1);
  }
}

TEST(Plan, ReusesTheMemoryOfValuesThatAreDone) {
  std::string text = "graph(x0: f32[64, 64]) {\n";
  for (int i = 0; i < 20; ++i) Append(text, "x", i + 1, " = mm(x", i, ", x", i, ")\n");
  // The input, the result and two values in between.
  EXPECT_EQ(PlanOf(text + "return x20 }").peak_bytes, 4 * 64 * 64 * 4);
}

TEST(Plan, ReducesEachProductBeforeItMakesTheNext) {
  std::string products;
  std::vector<std::string> results;
  for (int i = 0; i < 8; ++i) {
    Append(products, "p", i, " = mm(x, select(w, 0, ", i, "))\n");
    results.push_back(Cat("amax(p", i, ")"));
  }
  const PlanSummary plan = PlanOf(
      Cat("graph(x: f32[1024, 8], w: f32[8, 8, 1024]) {", products, "return ", Join(results), "}"));
  EXPECT_LT(plan.peak_bytes, 1.1 * 1024 * 1024 * 4);
}

TEST(Plan, KeepsTemporariesInTheResultAndOverEachOther) {
  const Graph graph = Parse(R"(graph(x: f32[2048, 2], w: f32[2, 2048]) {
    narrow = mm(tanh(mm(x, w)), t(w))
    return mm(narrow, w) })");
  for (const Device device : {Device::kCpu, Device::kCudaEmu}) {
    EXPECT_LT(
        Must(DescribePlan(graph, BuiltinRules(), {.device = device, .threads = 1})).peak_bytes,
        1.1 * 2048 * 2048 * 4);
  }
  ExpectLikeReference(Device::kCpu, Parse(R"(graph(x: f32[512, 2], w: f32[2, 512]) {
    return mm(mm(tanh(mm(x, w)), t(w)), w) })"));
}

TEST(Plan, HoldsTiedWeightsOnce) {
  Graph graph = Parse(R"(graph(a: f32[256, 256] = parameter("a"), b: f32[256, 256] = parameter("b"),
                               x: f32[1, 256]) { return mm(mm(x, a), b) })");
  const Tensor weight({DType::kF32, {256, 256}});
  for (const int input : {0, 1}) Must(graph.SetData(input, weight));
  EXPECT_LT(
      Must(DescribePlan(graph, BuiltinRules(), {.device = Device::kCpu, .threads = 1})).peak_bytes,
      1.1 * 256 * 256 * 4);
}

TEST(Plan, UpdatesAStateInPlaceOnlyElementByElement) {
  const auto steps = [](std::string_view update) {
    Graph graph = Parse(Cat(R"(graph(w: f32[128, 128] = parameter("w"), g: f32[128, 128]) {
        write w = )",
                            update, " return sum(g) }"));
    Must(graph.SetData(0, Tensor({DType::kF32, {128, 128}})));
    return Kinds(Must(DescribePlan(graph, BuiltinRules(), {.device = Device::kCudaEmu})).steps);
  };
  EXPECT_THAT(steps("sub(w, mul(g, 0.1))"), ElementsAre("kernel"));
  EXPECT_THAT(steps("sub(t(w), mul(g, 0.1))"), ElementsAre("kernel", "copy"));
}

TEST(Plan, CutsAVeryLongChainIntoKernels) {
  Graph graph;
  ValueId x = Must(graph.AddInput("x", {DType::kF32, {8}}));
  for (int i = 0; i < 20'000; ++i) x = Must(graph.Add("add", {x, 1}));
  graph.AddOutput({x});
  EXPECT_EQ(
      RunOn(Device::kCpu, graph, {{"x", Tensor({DType::kF32, {8}})}}).at("output_0").GetFloat(7),
      20'000);
}

constexpr std::string_view kSums = R"(graph(x: f32[300, 700]) {
  y = cast(cast(mul(x, 1.7), bf16), f32)
  v, m = var_mean(y, dim=[1])
  return cast(y, e4m3fn), sum(y), amax(y), v, m })";

TEST(Cpu, GivesTheSameBitsWithAnyNumberOfThreads) {
  const Graph graph = Parse(kSums);
  const TensorMap inputs = RandomInputs(graph, 1);
  const auto run = [&](int threads) {
    return Must(Must(Executable::Compile(graph, BuiltinRules(),
                                         {.device = Device::kCpu, .threads = threads}))
                    .Run(inputs));
  };
  const TensorMap alone = run(1);
  for (const auto& [name, tensor] : run(3))
    EXPECT_EQ(RelativeError(tensor, alone.at(name)), 0) << name;
}

TEST(Cpu, GivesTheSameBitsWithEveryInstructionSet) {
  Graph graph = Parse(kSums);
  const Plan plan = Must(MakePlan(graph, *MakeCpuBackend(1)));
  ASSERT_EQ(plan.steps.size(), 1);
  const auto run = [&](cpu::Isa isa) {
    std::vector<Tensor> tensors;
    std::vector<void*> addresses;
    for (const int buffer : plan.steps[0].buffers) {
      if (plan.buffers[buffer].kind == Buffer::Kind::kScratch) continue;
      tensors.push_back(buffer == 0 ? RandomInputs(graph, 1).at("x")
                                    : Tensor({DType::kU8, {plan.buffers[buffer].size_bytes}}));
      addresses.push_back(tensors.back().data());
    }
    const cpu::BlockProgram program(std::get<Kernel>(plan.steps[0].work), isa);
    program.Run(addresses, Tensor({DType::kU8, {program.ScratchBytes(1)}}).data(), 1);
    return tensors;
  };
  const std::vector<Tensor> baseline = run(cpu::Isa::kBaseline);
  for (int isa = 1; isa <= static_cast<int>(cpu::BestIsa()); ++isa) {
    const std::vector<Tensor> wider = run(static_cast<cpu::Isa>(isa));
    for (size_t i = 0; i < wider.size(); ++i) EXPECT_EQ(RelativeError(wider[i], baseline[i]), 0);
  }
}

TEST(Cpu, ReusesAResultsMemoryOnlyOnceTheCallerLetsGo) {
  const Graph graph = Parse("graph(x: f32[4]) { return neg(x) }");
  auto executable = Compiled(graph, Device::kCpu);
  const Tensor kept = Must(executable.Run(RandomInputs(graph, 1))).at("output_0");
  const std::byte* second = Must(executable.Run(RandomInputs(graph, 2))).at("output_0").data();
  EXPECT_NE(second, kept.data());
  EXPECT_EQ(Must(executable.Run(RandomInputs(graph, 3))).at("output_0").data(), second);
  EXPECT_EQ(kept.GetFloat(0), -RandomInputs(graph, 1).at("x").GetFloat(0));
}

}  // namespace
}  // namespace graphopt::test
