// Products in groups, and with scales for blocks of 128.
#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "graphopt/patterns/fp8.h"
#include "graphopt/runtime/verify.h"
#include "ir/internal/ops/products.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

struct GroupedCase {
  GroupCut cut;
  ScaleKind scales;
  int64_t groups;
  int64_t m;
  int64_t n;
  int64_t k;
  DType unscaled = DType::kBF16;
  // Whether each operand lies with its last two dims swapped.
  std::array<bool, 2> flipped = {false, true};

  int64_t cut_size() const { return cut == GroupCut::kRows ? m : cut == GroupCut::kSum ? k : n; }

  Ints Shape(int side, bool of_scales) const {
    const bool is_stack =
        cut == GroupCut::kNone || cut == (side == 0 ? GroupCut::kColumns : GroupCut::kRows);
    const bool outer = of_scales && scales == ScaleKind::kOuter;
    Ints shape = {side == 0 ? m : n, outer ? 1 : k};
    if (of_scales && !outer) shape[1] = CeilDiv(k, scales == ScaleKind::kMx ? 32 : 128);
    if (of_scales && scales == ScaleKind::kBlockwise && is_stack) shape[0] = CeilDiv(shape[0], 128);
    if ((side == 1) != (flipped[side] && !of_scales)) std::swap(shape[0], shape[1]);
    if (is_stack || (outer && cut == GroupCut::kSum)) shape.insert(shape.begin(), groups);
    return shape;
  }

  // A kernel follows the product, which the CPU runs in the same step.
  Graph Build(bool b_is_weight = false) const {
    const bool scaled = scales != ScaleKind::kNone;
    std::vector<std::string> inputs;
    std::vector<std::string> args;
    for (const int side : {0, 1}) {
      inputs.push_back(Cat("x", side, ": ",
                           TensorType{scaled ? DType::kE4M3FN : unscaled, Shape(side, false)},
                           side == 1 && b_is_weight ? " = parameter('w')" : ""));
      args.push_back(flipped[side] ? Cat("transpose(x", side, ", -2, -1)") : Cat("x", side));
    }
    args.push_back(Cat(unscaled));
    for (int side = 0; scaled && side < 2; ++side) {
      const bool mx = scales == ScaleKind::kMx;
      inputs.push_back(
          Cat("s", side, ": ", TensorType{mx ? DType::kU8 : DType::kF32, Shape(side, true)}));
      args.push_back(mx ? Cat("bitcast(add(bitwise_and(s", side, ", 7), 121), e8m0)")
                        : Cat("s", side));
    }
    if (cut != GroupCut::kNone) {
      inputs.push_back(Cat("offs: i32[", groups, "]"));
      args.emplace_back("offs=offs");
    }
    return Parse(
        Cat("graph(", Join(inputs), ") { return neg(graphopt.grouped_gemm(", Join(args), ")) }"));
  }

  // Some groups are empty, and what lies beyond the last is NaN.
  TensorMap Inputs(const Graph& graph, std::mt19937& random) const {
    TensorMap inputs = RandomInputs(graph, random());
    if (cut == GroupCut::kNone) return inputs;
    Ints ends(groups);
    for (int64_t& end : ends)
      end = std::min<int64_t>(random() % (cut_size() * 5 / 4 + 1), cut_size());
    ends[0] = ends[groups / 2];
    std::ranges::sort(ends);
    for (int64_t i = 0; i < groups; ++i) inputs.at("offs").SetInt(i, ends[i]);
    const int side = cut == GroupCut::kColumns ? 1 : 0;
    Tensor& data = inputs.at(Cat("x", side));
    const bool along_rows = (cut == GroupCut::kRows) != flipped[side];
    for (int64_t i = 0; i < data.numel(); ++i) {
      if ((along_rows ? i / data.shape()[1] : i % data.shape()[1]) >= ends.back())
        data.SetFloat(i, NAN);
    }
    return inputs;
  }
};

constexpr std::array kCuts = {GroupCut::kRows, GroupCut::kSum, GroupCut::kColumns, GroupCut::kNone};
constexpr std::array kScaleKinds = {ScaleKind::kNone, ScaleKind::kOuter, ScaleKind::kBlockwise,
                                    ScaleKind::kMx};

using GroupedProducts = DeviceTest;

TEST_P(GroupedProducts, MatchTheReferenceInEachFormWithEachKindOfScale) {
  std::mt19937 random(1);
  for (size_t i = 0; i < kCuts.size(); ++i) {
    for (size_t j = 0; j < kScaleKinds.size(); ++j) {
      // The emulator compiles each kernel with the host's compiler.
      if (GetParam() != Device::kCpu && (i < 2 ? j > 1 + i : j != i - 1)) continue;
      const GroupedCase one{kCuts[i], kScaleKinds[j], 3, 40, 144, 160};
      const Graph graph = one.Build();
      SCOPED_TRACE(PrintGraph(graph));
      ExpectLikeReference(GetParam(), graph, one.Inputs(graph, random));
      const PlanSummary plan = Must(DescribePlan(graph, BuiltinRules(), {.device = GetParam()}));
      const auto gemm = std::ranges::find(plan.steps, "gemm", &PlanSummary::Step::kind);
      ASSERT_NE(gemm, plan.steps.end());
      EXPECT_EQ(gemm->fallback.empty(), GetParam() == Device::kCpu && one.scales != ScaleKind::kMx);
    }
  }
}

TEST_P(GroupedProducts, RefuseOffsetsThatFallOrLeaveTheirDim) {
  const Graph graph = Parse(
      "graph(a: f32[8, 4], b: f32[2, 4, 4], offs: i32[2]) { return _grouped_mm(a, b, offs) }");
  for (const Device device : {GetParam(), Device::kReference}) {
    Executable product = Compiled(graph, device);
    TensorMap inputs = RandomInputs(graph, 1);
    for (const std::vector<double>& ends : {std::vector{5.0, 3.0}, {-1.0, 3.0}, {4.0, 1e9}}) {
      inputs["offs"] = Tensor({DType::kI32, {2}}, ends);
      EXPECT_THAT(Message(product.Run(inputs)), HasSubstr(kBadOffsets));
    }
  }
}

TEST_P(GroupedProducts, AreConvertedWithBothGradients) {
  const Graph plain = Parse(R"(
    graph(x: bf16[70, 40], tangent: bf16[70, 24], offs: i32[3], w: bf16[3, 24, 40] = parameter("w")) {
      return _grouped_mm(x, transpose(w, 1, 2), offs), _grouped_mm(tangent, w, offs),
             _grouped_mm(t(tangent), x, offs)
    })");
  TensorMap inputs = RandomInputs(plain, 1);
  inputs["offs"] = Tensor({DType::kI32, {3}}, std::vector{21.0, 21.0, 66.0});
  inputs["x"].SetFloat(69 * 40, NAN);
  const TensorMap exact = InF64(RunOn(Device::kReference, plain, inputs));
  for (const auto recipe : {Fp8Options::Recipe::kRowwise, Fp8Options::Recipe::kBlockwise}) {
    Graph graph = plain;
    EXPECT_EQ(Must(ConvertToFp8(graph, {recipe})).converted.size(), 3);
    graph = Optimized(graph);
    const TensorMap got = RunOn(GetParam(), graph, inputs);
    ExpectClose(graph, got, RunOn(Device::kReference, graph, inputs),
                AllowancesOn(GetParam(), graph, inputs));
    for (const auto& [name, tensor] : exact)
      EXPECT_LT(RelativeError(InF64(got.at(name)), tensor), 1.0 / 16) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(On, GroupedProducts, EveryBackend(), DeviceName);

// The sizes reach each method of the CPU's products, and several blocks in each direction.
TEST(GroupedProductsOnTheCpu, GiveTheSameBitsOnAnyThreadsAndWithFrozenWeights) {
  std::mt19937 random(2);
  const auto pick = [&](const auto& choices) { return choices[random() % choices.size()]; };
  for (int trial = 0; trial < NumSeeds(40); ++trial) {
    GroupedCase one{pick(kCuts),
                    pick(kScaleKinds),
                    pick(Ints{1, 2, 5}),
                    pick(Ints{1, 3, 19, 70, 300}),
                    pick(Ints{1, 17, 72, 130}),
                    pick(Ints{1, 9, 128, 200, 1700}),
                    pick(std::array{DType::kBF16, DType::kF32}),
                    {random() % 2 == 0, random() % 2 == 0}};
    if (one.scales == ScaleKind::kMx) one.k = RoundUp(one.k, 32);
    if (one.cut == GroupCut::kNone) one.groups = std::min<int64_t>(one.groups, 2);
    Graph graph = one.Build(trial % 3 == 0);
    SCOPED_TRACE(PrintGraph(graph));
    TensorMap inputs = one.Inputs(graph, random);
    if (trial % 3 == 0) Must(graph.SetData(1, inputs.extract("x1").mapped()));
    const auto on = [&](int threads) {
      return Must(Must(Executable::Compile(graph, BuiltinRules(),
                                           {.device = Device::kCpu, .threads = threads}))
                      .Run(inputs));
    };
    const TensorMap got = on(1);
    ExpectClose(graph, got, RunOn(Device::kReference, graph, inputs));
    EXPECT_TRUE(SameBytes(got.at("output_0"), on(3).at("output_0")));
  }
}

TEST(GroupedProductTypes, AreChecked) {
  const auto error = [](std::string_view call) {
    return Message(
        ParseGraph(Cat(R"(graph(a: bf16[8, 4], b: bf16[2, 4, 6], two: i32[2], three: i32[3],
        wide: i64[2], p: e4m3fn[8, 4], q: e4m3fn[2, 4, 6], s: f32[8, 1], u: f32[1, 6]) { return )",
                       call, " }")));
  };
  EXPECT_THAT(error("_grouped_mm(a, b)"), HasSubstr("expected 'offs'"));
  EXPECT_THAT(error("_grouped_mm(a, b, wide)"), HasSubstr("a vector of i32"));
  EXPECT_THAT(error("_grouped_mm(a, b, three)"), HasSubstr("a matrix for each of 3 groups"));
  EXPECT_THAT(error("_grouped_mm(a, a, two)"), HasSubstr("cannot multiply"));
  EXPECT_THAT(error("_grouped_mm(a, b, two, u)"), HasSubstr("takes no bias"));
  EXPECT_THAT(error("graphopt.grouped_gemm(p, q, bf16, s, u, offs=two)"),
              HasSubstr("expected f32 scales"));
}

}  // namespace
}  // namespace graphopt::test
