// What the FP8 recipes compute, beside torchao and f64.
#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_replace.h"
#include "graphopt/patterns/fp8.h"
#include "graphopt/runtime/verify.h"
#include "ir/internal/ops/ops.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

using Recipe = Fp8Options::Recipe;
constexpr std::array kRecipes = {Recipe::kDelayed, Recipe::kCurrent, Recipe::kRowwise,
                                 Recipe::kMxfp8, Recipe::kBlockwise};

Graph InFp8(Graph graph, const Fp8Options& options) {
  EXPECT_THAT(Must(ConvertToFp8(graph, options)).skipped, ::testing::IsEmpty());
  Must(Optimize(graph, BuiltinRules()));
  return graph;
}

Tensor Filled(const Ints& shape, double value) {
  return {{DType::kF32, shape}, std::vector(Product(shape), value)};
}

class Fp8Recipes : public DeviceTest {
 protected:
  static Executable Compile(const Graph& graph) { return Compiled(graph, GetParam()); }

  // The scales of x after each step, where x holds these values in turn.
  static std::vector<double> ScalesAfter(const Fp8Options& options, const std::vector<double>& xs) {
    Executable step =
        Compile(InFp8(Parse("graph(x: f32[1, 16], w: f32[16, 16]) { return mm(x, w) }"), options));
    std::vector<double> scales;
    for (const double x : xs) {
      const TensorMap inputs = {{"x", Filled({1, 16}, x)}, {"w", Filled({16, 16}, 1)}};
      scales.push_back(Must(step.Run(inputs)).at("state.fp8.w.input_scale").GetFloat(0));
    }
    return scales;
  }
};

TEST_P(Fp8Recipes, AHintIsThePowerOfTwoThatSuitsTheHistory) {
  Executable step = Compile(InFp8(Parse(R"(
    graph(w: f32[16, 16], x: f32[16, 16], tangent: f32[16, 16]) {
      return linear(x, w), mm(tangent, w), mm(t(tangent), x)
    })"),
                                  {.recipe = Recipe::kDelayed, .margin = 2, .history_length = 8}));
  struct Row {
    double w, x, dy, w_scale, x_scale, dy_scale;
  };
  for (const Row& row :
       {Row{2, 7, 1, 32, 16, 8192}, Row{5, 3, 2, 16, 16, 4096}, Row{3, 5, 1, 16, 16, 4096}}) {
    const TensorMap results = Must(step.Run({{"w", Filled({16, 16}, row.w)},
                                             {"x", Filled({16, 16}, row.x)},
                                             {"tangent", Filled({16, 16}, row.dy)}}));
    const auto first = [&](const char* name) { return results.at(name).GetFloat(0); };
    EXPECT_EQ(first("state.fp8.w.weight_scale"), row.w_scale);
    EXPECT_EQ(first("state.fp8.w.input_scale"), row.x_scale);
    EXPECT_EQ(first("state.fp8.w.grad_scale"), row.dy_scale);
    // FP8 holds these numbers exactly.
    EXPECT_EQ(first("output_0"), 16 * row.x * row.w);
    EXPECT_EQ(first("output_1"), 16 * row.dy * row.w);
  }
}

TEST_P(Fp8Recipes, AnAmaxCountsUntilItLeavesTheHistoryUnlessItWasASpike) {
  EXPECT_THAT(ScalesAfter({.recipe = Recipe::kDelayed, .history_length = 2}, {-8, 1, 2, 1}),
              ::testing::ElementsAre(32, 32, 128, 128));
  EXPECT_THAT(ScalesAfter({.recipe = Recipe::kDelayed}, {2, 400, 1}),
              ::testing::ElementsAre(128, 1, 128));
}

TEST_P(Fp8Recipes, AMarginLeavesRoomForEightTimesTheAmaxAtMost) {
  for (const int margin : {3, 20, Fp8Options::kMaxMargin}) {
    EXPECT_THAT(ScalesAfter({.recipe = Recipe::kDelayed, .margin = margin}, {7, 0, 1}),
                ::testing::ElementsAre(8, 8, 32));
  }
}

TEST_P(Fp8Recipes, ZeroInfinityAndNanSetNoDelayedScale) {
  Fp8Options options{.recipe = Recipe::kDelayed, .history_length = 4};
  const std::vector<double> xs = {0, 4, INFINITY, NAN, 8, 0, 2};
  EXPECT_THAT(ScalesAfter(options, xs), ::testing::ElementsAre(1, 64, 64, 64, 32, 32, 32));
  options.amax_algorithm = Fp8Options::AmaxAlgorithm::kMostRecent;
  EXPECT_THAT(ScalesAfter(options, xs), ::testing::ElementsAre(1, 64, 64, 64, 32, 32, 128));
}

TEST_P(Fp8Recipes, AProductThatIsFiniteInF32IsFinite) {
  for (const Recipe recipe : kRecipes) {
    Executable step =
        Compile(InFp8(Parse("graph(x: f32[1, 32], w: f32[32, 16]) { return mm(x, w) }"), {recipe}));
    for (const auto& [x, w] : {std::pair(0x1p124, 0x1p-8), std::pair(0x1p-8, 0x1p124)}) {
      const TensorMap results =
          Must(step.Run({{"x", Filled({1, 32}, x)}, {"w", Filled({32, 16}, w)}}));
      EXPECT_FLOAT_EQ(results.at("output_0").GetFloat(0), 32 * x * w) << ToString(recipe);
    }
  }
}

TEST_P(Fp8Recipes, ZerosGiveZerosAndWhatIsNotFiniteIsNeverHidden) {
  for (const Recipe recipe : kRecipes) {
    Executable step =
        Compile(InFp8(Parse("graph(x: f32[1, 32], w: f32[32, 16]) { return mm(x, w) }"), {recipe}));
    TensorMap inputs = {{"x", Filled({1, 32}, 0)}, {"w", Filled({32, 16}, 1)}};
    EXPECT_EQ(Must(step.Run(inputs)).at("output_0").GetFloat(0), 0) << ToString(recipe);
    for (const double bad : {NAN, INFINITY}) {
      inputs["x"].SetFloat(3, bad);
      EXPECT_TRUE(std::isnan(Must(step.Run(inputs)).at("output_0").GetFloat(0)))
          << ToString(recipe);
    }
  }
}

// Makes outputs of the data and the scales of the n-th FP8 product.
void Expose(Graph& graph, int n) {
  for (const NodeId node : graph.nodes()) {
    if (OpOf(graph, node) != Op::kGemm || n-- != 0) continue;
    for (const int i : {gemm_arg::kA, gemm_arg::kB, gemm_arg::kScaleA, gemm_arg::kScaleB})
      graph.AddOutput({graph.arg(node, i)});
  }
}

TEST_P(Fp8Recipes, OperandsAreTorchaosByteForByte) {
  constexpr int kOwnOutputs = 6;
  for (const char* model : {"mlp_f32", "mlp_bf16"}) {
    const auto stem = Fixtures() / "torchao" / model;
    const TensorMap theirs = Must(LoadTensors(stem.string() + ".safetensors"));
    for (const auto& [name, options] : std::map<std::string, Fp8Options>{
             {"current", {Recipe::kCurrent}},
             {"rowwise", {Recipe::kRowwise}},
             {"rceil", {Recipe::kMxfp8}},
             {"floor",
              {.recipe = Recipe::kMxfp8, .mx_rounding = Fp8Options::MxRounding::kFloor}}}) {
      SCOPED_TRACE(Cat(model, " ", name));
      Graph graph = InFp8(Must(LoadGraph(stem.string() + ".pt2")), options);
      Expose(graph, 0);
      Expose(graph, 2);
      const TensorMap inputs = {{"x", theirs.at("x")}, {"tangent", theirs.at("tangent")}};
      const TensorMap ours = RunOn(GetParam(), graph, inputs);
      const auto expect_same = [&](int position, const char* part) {
        EXPECT_TRUE(SameBytes(ours.at(Cat("output_", kOwnOutputs + position)),
                              theirs.at(Cat(name, ".", part))))
            << part;
      };
      expect_same(0, "first.a");
      expect_same(1, "first.b");
      expect_same(2, "first.scale_a");
      expect_same(3, "first.scale_b");
      if (options.recipe == Recipe::kMxfp8) continue;
      expect_same(4, "back.a");
      expect_same(5, "back.b");
      // torchao rounds to bf16 before the bias, except with one scale in f32. Each such difference
      // flips a later FP8 rounding now and then: well under the 1/16 that FP8 itself costs.
      const double tolerance = Cat(model, name) == "mlp_f32current" ? 1e-5 : 1.0 / 32;
      Allowances allowances = AllowancesOn(GetParam(), graph, inputs);
      for (int i = 0; i < kOwnOutputs; ++i) {
        EXPECT_LE(RelativeError(ours.at(Cat("output_", i)), theirs.at(Cat(name, ".output_", i))),
                  tolerance + allowances[Cat("output_", i)])
            << i;
      }
    }
  }
}

TEST_P(Fp8Recipes, BlockwiseOperandsAreTorchaosByteForByte) {
  const TensorMap theirs = Must(LoadTensors(Fixtures() / "torchao" / "blockwise.safetensors"));
  Graph graph = InFp8(Parse(R"(
    graph(x: bf16[128, 256], w: bf16[128, 256], tangent: bf16[128, 128]) {
      return linear(x, w), mm(t(tangent), x)
    })"),
                      {Recipe::kBlockwise});
  Expose(graph, 0);
  Expose(graph, 1);
  TensorMap inputs = RandomInputs(graph, 1);
  inputs["x"] = inputs["w"] = theirs.at("x");
  const TensorMap ours = RunOn(GetParam(), graph, inputs);
  for (const auto& [position, name] :
       std::map<int, std::string>{{2, "rows"}, {3, "tiles"}, {7, "columns"}}) {
    EXPECT_TRUE(SameBytes(ours.at(Cat("output_", position)), theirs.at(name))) << name;
    EXPECT_TRUE(SameBytes(ours.at(Cat("output_", position + 2)), theirs.at(name + ".scale")))
        << name;
  }
}

// No size is a multiple of 16.
std::string AwkwardLayer(std::string_view dtype, std::string_view tokens = "7") {
  return absl::StrReplaceAll(R"(
    graph(w: T[19, 37], b: T[19], x: T[3, S, 37], z: T[1, 19], tangent: T[3, S, 19]) {
      rows = reshape(x, [-1, 37])
      g = reshape(tangent, [-1, 19])
      return linear(x, w, b), addmm(z, rows, t(w), beta=0.5, alpha=-2), mm(g, w), mm(t(g), rows)
    })",
                             {{"T[", Cat(dtype, "[")}, {"S", std::string(tokens)}});
}

// A cast to e4m3 moves an element by at most 1/16, and one to e5m2 by 1/8. On average it is far
// less, so a product of the two stays under that, but it cannot come near f16's error.
void ExpectFp8Error(const TensorMap& got, const TensorMap& exact) {
  const TensorMap wide = InF64(got);
  for (const auto& [name, tensor] : exact) {
    const double error = RelativeError(wide.at(name), tensor);
    EXPECT_LT(error, name < "output_2" ? 1.0 / 16 : 1.0 / 8) << name;
    EXPECT_GT(error, 1.0 / 128) << name;
  }
}

TEST_P(Fp8Recipes, PaddedLayersMatchF64) {
  for (const char* dtype : {"f32", "f16", "bf16"}) {
    const Graph plain = Parse(AwkwardLayer(dtype));
    const TensorMap inputs = RandomInputs(plain, 1);
    const TensorMap exact = RunOn(Device::kReference, Parse(AwkwardLayer("f64")), InF64(inputs));
    for (const Recipe recipe : kRecipes) {
      // The emulator compiles each kernel with the host's compiler.
      const bool is_gpu = GetParam() == Device::kCudaEmu || GetParam() == Device::kCuda;
      if (recipe == Recipe::kBlockwise && is_gpu && Cat(dtype) != "bf16") continue;
      SCOPED_TRACE(Cat(dtype, " ", recipe));
      const Graph graph = InFp8(plain, {recipe});
      const TensorMap got = RunOn(GetParam(), graph, inputs);
      ExpectFp8Error(got, exact);
      ExpectClose(graph, got, RunOn(Device::kReference, graph, inputs),
                  AllowancesOn(GetParam(), graph, inputs));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, Fp8Recipes, EveryDevice(), DeviceName);

TEST(Fp8Graphs, PaddingLetsCublasLtTakeEveryProduct) {
  for (const Recipe recipe : kRecipes) {
    const RunOptions gpu{.device = Device::kCudaEmu,
                         .compute_capability = recipe == Recipe::kMxfp8 ? 100 : 90};
    const Graph graph = InFp8(Parse(AwkwardLayer("bf16")), {recipe});
    const PlanSummary plan = Must(DescribePlan(graph, BuiltinRules(), gpu));
    EXPECT_EQ(std::ranges::count(plan.steps, "gemm", &PlanSummary::Step::kind), 4);
    for (const PlanSummary::Step& step : plan.steps) EXPECT_EQ(step.fallback, "");
  }
}

TEST(Fp8Graphs, SymbolicSizesArePaddedForEachRun) {
  const Graph plain = Parse("symbol n in [1, 4096] = 7\n" + AwkwardLayer("f32", "n"));
  for (const Recipe recipe : kRecipes) {
    for (const char* tokens : {"1", "11", "32"}) {
      const Graph fixed = InFp8(Parse(AwkwardLayer("f32", tokens)), {recipe});
      const TensorMap inputs = RandomInputs(fixed, 2);
      ExpectClose(fixed, RunOn(Device::kCpu, InFp8(plain, {recipe}), inputs),
                  RunOn(Device::kCpu, fixed, inputs));
    }
  }
}

// Equal sizes let no type error catch a dim that is taken for another.
TEST(Fp8Graphs, ContractionsAndPermutedOperandsMatchF64) {
  const auto layers = [](std::string_view dtype) {
    return Parse(absl::StrReplaceAll(R"(
      graph(x: T[4, 4, 4], w: T[4, 4, 4] = parameter("w"), v: T[4, 4] = parameter("v")) {
        return einsum("btd,dhk->bthk", [x, w]), einsum("bhk,hkd->bd", [x, w]),
               einsum("nk,...k->...n", [v, x]), einsum("kbs,nk->nbs", [x, v]),
               tensordot(x, w, [0, 1], [1, 2]), inner(x, v),
               linear(permute(x, [1, 2, 0]), v), linear(permute(x, [2, 0, 1]), v),
               linear(permute(x, [1, 0, 2]), v),
               bmm(view(x, [1, 4, 16]), view(contiguous(permute(w, [1, 2, 0])), [1, 16, 4]))
      })",
                                     {{"T[", Cat(dtype, "[")}}));
  };
  const TensorMap inputs = RandomInputs(layers("f32"), 6);
  const TensorMap exact = RunOn(Device::kReference, layers("f64"), InF64(inputs));
  for (const Recipe recipe :
       {Recipe::kCurrent, Recipe::kRowwise, Recipe::kMxfp8, Recipe::kBlockwise})
    ExpectFp8Error(RunOn(Device::kCpu, InFp8(layers("f32"), {recipe}), inputs), exact);
}

TEST(Fp8Graphs, AnOptimizedGraphConvertsLikeTheOriginal) {
  const Graph plain = Parse(R"(
    graph(x: f32[5, 16], w: f32[24, 16], b: f32[24], z: f32[5, 24]) {
      return relu(add(linear(x, w, b), z))
    })");
  Graph optimized = plain;
  Must(Optimize(optimized, BuiltinRules()));
  const TensorMap inputs = RandomInputs(plain, 3);
  const Graph direct = InFp8(plain, {});
  ExpectClose(direct, RunOn(Device::kCpu, InFp8(optimized, {}), inputs),
              RunOn(Device::kCpu, direct, inputs));
}

Graph WithWeight(std::string_view more) {
  Graph graph = Parse(Cat(R"(graph(w: bf16[64, 256] = parameter("fc.weight"), x: bf16[4, 256]) {)",
                          more, "\n return linear(x, w) }"));
  Must(graph.SetData(0, RandomInputs(graph, 4).at("w")));
  return graph;
}

TEST(Fp8Weights, AreQuantizedOnceUnlessARunWritesThem) {
  constexpr int64_t kWeightBytes = int64_t{64} * 256 * 2;
  const auto reads_weight = [](const std::vector<PlanSummary::Step>& steps) {
    return std::ranges::any_of(steps, [](const PlanSummary::Step& step) {
      return step.kind == "kernel" && step.bytes_read >= kWeightBytes;
    });
  };
  for (const Recipe recipe : kRecipes) {
    for (const bool written : {false, true}) {
      const Graph graph = InFp8(WithWeight(written ? "write w = neg(w)" : ""),
                                {.recipe = recipe, .history_length = 4});
      const PlanSummary plan =
          Must(DescribePlan(graph, BuiltinRules(), {.device = Device::kCudaEmu}));
      EXPECT_EQ(reads_weight(plan.setup), !written) << ToString(recipe);
      EXPECT_EQ(reads_weight(plan.steps), written) << ToString(recipe);
    }
  }
}

TEST(Fp8Weights, StoredInFp8TheyGiveTheSameResults) {
  for (const Recipe recipe : kRecipes) {
    const Graph graph = InFp8(WithWeight(""), {.recipe = recipe, .history_length = 4});
    Graph stored = graph;
    EXPECT_EQ(Must(StoreFp8Weights(stored, FoldOnCpu(BuiltinRules()))), 1);
    int64_t bytes = 0;
    for (const Input& input : stored.inputs())
      bytes += input.data ? input.data.type().size_bytes() : 0;
    // A byte for each element, and scales that take at most 8 for each row. Tiles are whole.
    EXPECT_LE(bytes, (recipe == Recipe::kBlockwise ? 128 : 64) * (256 + 8)) << ToString(recipe);
    const TensorMap inputs = RandomInputs(graph, 5);
    const Graph loaded = Parse(PrintGraph(stored, {.stored = true}));
    EXPECT_TRUE(SameBytes(RunOn(Device::kCpu, loaded, inputs).at("output_0"),
                          RunOn(Device::kCpu, graph, inputs).at("output_0")));

    Graph written = InFp8(WithWeight("write w = neg(w)"), {recipe});
    EXPECT_EQ(Must(StoreFp8Weights(written, FoldOnCpu(BuiltinRules()))), 0);
  }
}

}  // namespace
}  // namespace graphopt::test
