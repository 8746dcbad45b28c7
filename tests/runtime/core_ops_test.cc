// Takes, checks, routines and convolutions on every device against the reference, and their plans.
#include <cmath>
#include <limits>

#include "graphopt/runtime/verify.h"
#include "runtime/src/check/random.h"
#include "tests/support/random_graph.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

using ::testing::ElementsAre;

class CoreOps : public DeviceTest {
 protected:
  static void ExpectExact(const Graph& graph, const TensorMap& inputs) {
    const TensorMap got = RunOn(GetParam(), graph, inputs);
    for (const auto& [name, want] : RunOn(Device::kReference, graph, inputs))
      EXPECT_EQ(RelativeError(got.at(name), want), 0) << name;
  }

  // On whole numbers from -20 to 20: they repeat, and their sums are exact in any order.
  static void ExpectExact(const std::string& text) {
    SCOPED_TRACE(text);
    const Graph graph = Parse(text);
    ExpectExact(graph, WholeNumberInputs(graph, 1));
  }

  static PlanSummary PlanOf(std::string_view text) {
    return Must(DescribePlan(Parse(text), BuiltinRules(), {.device = GetParam()}));
  }

  static std::vector<std::string> Fallbacks(const PlanSummary& plan) {
    std::vector<std::string> fallbacks;
    for (const PlanSummary::Step& step : plan.steps) {
      if (!step.fallback.empty()) fallbacks.push_back(step.fallback);
    }
    return fallbacks;
  }
};

Tensor Specials(DType dtype) {
  return Tensor({dtype, {12}},
                {2, -0.0, 0.5, 0, -INFINITY, 1, NAN, -1, INFINITY, -NAN, -0.0, -2.5});
}

TEST_P(CoreOps, ComputeTheTranscendentalFunctions) {
  Graph graph;
  TensorMap inputs;
  for (const DType dtype : {DType::kF16, DType::kF32, DType::kF64}) {
    const ValueId x = Must(graph.AddInput(ToString(dtype), {dtype, {12}}));
    inputs[ToString(dtype)] = Specials(dtype);
    for (const char* op : {"tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
                           "log10", "erfc", "lgamma"})
      graph.AddOutput({Must(graph.Add(op, {x}))});
    const ValueId column = Must(graph.Add("unsqueeze", {x, 1}));
    for (const char* op : {"atan2", "fmod"}) graph.AddOutput({Must(graph.Add(op, {x, column}))});
  }
  ExpectLikeReference(GetParam(), graph, inputs);
}

TEST_P(CoreOps, DivideIntegersByZeroAndMinusOneWithoutTrapping) {
  const Graph graph = Parse(R"(graph(n: i64[6]) {
    d = unsqueeze(n, 1)
    return graphopt.quotient(n, d), fmod(n, d), graphopt.quotient(cast(n, i8), 2), fmod(cast(n, u8), 3) })");
  Tensor n({DType::kI64, {6}}, {0, 0, -1, 7, -7, 2});
  n.SetInt(0, std::numeric_limits<int64_t>::min());
  ExpectExact(graph, {{"n", n}});
}

TEST_P(CoreOps, ReadThroughDiagonalsAndOverlappingWindows) {
  ExpectExact(R"(graph(x: f32[5, 70, 66]) {
    windows = unfold(unfold(x, 1, 3, 2), 2, 4, 1)
    return diagonal(x, 1, 1, 2), sum(diagonal(x, -2, 2, 0), dim=[0]), amax(windows, dim=[3, 4]),
           reshape(unfold(x, 0, 2, 1), [-1, 7]), matmul(unfold(select(x, 0, 1), 1, 5, 1), t(diagonal(x))) })");
}

TEST_P(CoreOps, TakeInEverySchedule) {
  ExpectExact(
      R"(graph(x: f32[17], b: bool[5], q: e5m2[3, 3], none: f16[0], i: i64[67, 33], one: i64[]) {
    y = graphopt.take(neg(x), i)
    top = amax(y, dim=[1], keepdim=True)
    return y, t(y), sum(y), sum(y, dim=[0]), sub(y, top), add(y, graphopt.take(x, cast(top, i64))),
           graphopt.take(b, t(i)), graphopt.take(t(q), i), graphopt.take(none, i), graphopt.take(y, one),
           graphopt.take(x, graphopt.take(i, i)), graphopt.take(sum(x), i), graphopt.take(x, slice(i, 0, 0, 0)),
           graphopt.take(x, mul(i, 4611686018427387904)) })");
}

TEST_P(CoreOps, FuseATakeWithItsIndexArithmeticAndItsReduction) {
  const PlanSummary plan = PlanOf(R"(graph(x: f32[64, 1000]) {
    starts = reshape(mul(arange(0, 64), 1000), [64, 1, 1])
    window = add(reshape(mul(arange(0, 499), 2), [499, 1]), arange(0, 3))
    return amax(graphopt.take(x, add(starts, window)), dim=[2]) })");
  ASSERT_EQ(plan.steps.size(), 1);
  EXPECT_EQ(plan.steps[0].bytes_written, 64 * 499 * 4);
  // No index of the whole is kept either.
  for (const PlanSummary::Step& step : plan.setup) EXPECT_LE(step.bytes_written, 1500 * 8);
}

TEST_P(CoreOps, ReportTheFirstFailedCheckAndKeepTheOldState) {
  Graph graph = Parse(R"(graph(n: f32[2] = buffer("n"), q: e5m2[] = buffer("q"), x: f32[300]) {
    low = graphopt.check(x, ge(x, 0), 'x is negative */ "')
    both = graphopt.check(low, lt(abs(x), 9), 'x is large')
    write n = add(n, 1)
    write q = cast(add(cast(q, f32), 1), e5m2)
    return graphopt.check(both, gt(slice(x, 0, 0, 0), 0), 'nothing is wrong') })");
  Must(graph.SetData(0, Tensor({DType::kF32, {2}})));
  Must(graph.SetData(1, Tensor({DType::kE5M2, {}})));
  auto executable = Compiled(graph, GetParam());
  const auto run = [&](double last) {
    Tensor x({DType::kF32, {300}});
    x.SetFloat(299, last);
    return executable.Run({{"x", x}});
  };
  EXPECT_EQ(Must(run(1)).size(), 3);
  EXPECT_EQ(run(10).status(), Invalid("x is large"));
  EXPECT_EQ(run(-10).status(), Invalid("x is negative */ \""));
  const TensorMap results = Must(run(2));
  EXPECT_EQ(results.at("output_0").GetFloat(299), 2);
  EXPECT_EQ(results.at("state.n").GetFloat(1), 2);
  EXPECT_EQ(results.at("state.q").GetFloat(0), 2);
}

TEST_P(CoreOps, SortStablyAtEveryLength) {
  ExpectExact(
      R"(graph(a: f32[300, 1], b: f64[70, 5], c: i64[3, 257], d: f32[2, 9001], e: f32[3, 0]) {
    return graphopt.argsort(a), graphopt.argsort(b), graphopt.argsort(t(b), True), graphopt.argsort(c, True),
           graphopt.argsort(reshape(c, [3, -1, 1])), graphopt.argsort(slice(d, 1, 0, 1025)), graphopt.argsort(d),
           graphopt.argsort(e), graphopt.argsort(t(e)) })");
}

TEST_P(CoreOps, ScanAtEveryLength) {
  ExpectExact(
      R"(graph(a: f32[300, 1], b: f64[70, 9], c: i64[3, 2049], d: f32[2, 20001], e: f32[3, 0]) {
    return graphopt.scan(a), graphopt.scan(b, 'prod'), graphopt.scan(t(b), 'min'), graphopt.scan(c, 'prod'),
           graphopt.scan(cast(graphopt.scan(c), f32), 'max'), graphopt.scan(d), graphopt.scan(e) })");
}

TEST_P(CoreOps, ScanFloatsInF64) {
  const Graph graph = Parse("graph(x: f32[5000]) { return graphopt.scan(x) }");
  Tensor x({DType::kF32, {5000}}, std::vector<double>(5000, 1));
  x.SetFloat(0, 0x1p30);
  ExpectExact(graph, {{"x", x}});
}

TEST_P(CoreOps, PutDuplicatesInOrderAndSkipWhatIsOutOfRange) {
  ExpectExact(R"(graph(x: f32[13, 301], i: i64[700], v: f32[700, 301]) {
    n = cast(slice(x, 1, 0, 1), i64)
    m = cast(slice(v, 1, 0, 1), i64)
    return graphopt.put(x, i, v), graphopt.put(x, i, div(v, 7), 'sum'), graphopt.put(x, i, div(v, 7), 'prod'),
           graphopt.put(n, i, m, 'max'), graphopt.put(cast(x, f64), i, cast(v, f64), 'min'),
           graphopt.put(cast(x, bf16), i, cast(v, bf16)), graphopt.put(gt(n, 0), i, gt(m, 0)),
           graphopt.put(x, slice(i, 0, 0, 0), slice(v, 0, 0, 0)), graphopt.put(slice(x, 0, 0, 0), i, v) })");
}

TEST_P(CoreOps, KeepNaNAndInfinityThroughRoutines) {
  const Graph graph = Parse(R"(graph(x: f32[12], y: f64[12]) {
    rows = reshape(x, [12, 1])
    pairs = graphopt.quotient(arange(0, 12), 2)
    return graphopt.argsort(x), graphopt.argsort(x, True), graphopt.argsort(y), graphopt.argsort(y, True),
           graphopt.scan(x), graphopt.scan(x, 'prod'), graphopt.scan(x, 'max'), graphopt.scan(y, 'min'),
           graphopt.put(rows, pairs, rows, 'max'), graphopt.put(rows, pairs, rows, 'min') })");
  ExpectExact(graph, {{"x", Specials(DType::kF32)}, {"y", Specials(DType::kF64)}});
}

// Adds a convolution of random sizes and its two gradients, each with inputs of its own. Some
// tensors have their channels last.
void AddConvolutions(Graph& graph, Random& random, DType dtype) {
  const auto groups = random.Pick<int64_t>({1, 1, 2, 8});
  const auto channels = [&] {
    return random.Pick<int64_t>({1, 3, groups == 8 ? 1 : 8, groups == 1 ? 17 : 2});
  };
  Ints weight = {groups * channels(), channels()};
  Ints input = {random.Between(1, 2), groups * weight[1]};
  Ints stride;
  Ints padding;
  Ints dilation;
  for (int64_t dims = random.Between(1, 3), dim = 0; dim < dims; ++dim) {
    weight.push_back(random.Between(1, 3));
    stride.push_back(random.Pick({1, 1, 2, 3}));
    padding.push_back(random.Pick({0, 0, 1, 3}));
    dilation.push_back(random.Pick({1, 1, 2}));
    const int64_t window = (weight.back() - 1) * dilation.back() + 1;
    input.push_back(std::max<int64_t>(window - 2 * padding.back(), 1) +
                    random.Between(0, 12 / dims - 2));
  }
  const Ints dims = ChannelsLastDims(static_cast<int>(input.size()));
  const auto channels_last = [&] { return random.Between(0, 2) == 0; };
  const auto tensor = [&](const Ints& shape) {
    const std::string name = Cat("x", graph.inputs().size());
    if (!channels_last()) return Must(graph.AddInput(name, {dtype, shape}));
    const ValueId stored =
        Must(graph.AddInput(name, {dtype, StridedView::Dense(shape).Permuted(dims).shape}));
    return Must(graph.Add("permute", {stored, InversePermutation(dims)}));
  };
  const auto add = [&](std::string_view op, Args args) {
    args.insert(args.end(), {stride, padding, dilation, groups});
    const ValueId result = Must(graph.Add(op, std::move(args)));
    graph.AddOutput({channels_last() ? Must(graph.Add("permute", {result, dims})) : result});
    return graph.type(result).shape;
  };
  const ValueId x = tensor(input);
  const ValueId w = tensor(weight);
  const ValueId grad = tensor(add("graphopt.conv", {x, w}));
  add("graphopt.conv_input_grad", {grad, w, input});
  add("graphopt.conv_weight_grad", {grad, x, weight});
}

TEST_P(CoreOps, ConvolveAtRandomSizes) {
  const int seeds = NumSeeds(GetParam() == Device::kCpu ? 200 : 20);
  for (int seed = 0; seed < seeds; ++seed) {
    Graph graph;
    Random random(seed);
    AddConvolutions(graph, random, DType::kF32);
    SCOPED_TRACE(PrintGraph(graph));
    ExpectExact(graph, WholeNumberInputs(graph, seed));
  }
}

TEST_P(CoreOps, ConvolveEveryType) {
  Graph graph;
  Random random(1);
  for (const DType dtype :
       {DType::kF16, DType::kBF16, DType::kF64, DType::kF64, DType::kI64, DType::kI32, DType::kI8})
    AddConvolutions(graph, random, dtype);
  const TensorMap inputs = RandomInputs(graph, 1);
  SCOPED_TRACE(PrintGraph(graph));
  const TensorMap got = RunOn(GetParam(), graph, inputs);
  ExpectClose(graph, got, RunOn(Device::kReference, graph, inputs));
}

TEST_P(CoreOps, ConvolveEmptyTensors) {
  ExpectExact(R"(graph(x: f32[0, 2, 5], w: f32[3, 2, 2], y: f32[2, 0, 5], v: f32[3, 0, 2]) {
    out = graphopt.conv(x, w, [1], [0], [1], 1)
    return out, graphopt.conv_weight_grad(out, x, [3, 2, 2], [1], [0], [1], 1), graphopt.conv(y, v, [1], [0], [1], 1) })");
}

TEST_P(CoreOps, ConvolveWithAWeightThatIsFixedOrThatRunsWrite) {
  for (const char* write : {"", "write w = neg(w)"}) {
    Graph graph =
        Parse(Cat(R"(graph(w: f32[16, 16, 3, 3] = parameter("w"), x: f32[1, 16, 9, 9]) { )", write,
                  " return graphopt.conv(x, w, [1, 1], [1, 1], [1, 1], 1) }"));
    Must(graph.SetData(0, WholeNumberInputs(graph, 0).at("w")));
    auto oracle = Compiled(graph, Device::kReference);
    auto tested = Compiled(graph, GetParam());
    for (int run = 1; run <= 2; ++run) {
      const TensorMap inputs = WholeNumberInputs(graph, run);
      EXPECT_EQ(RelativeError(Must(tested.Run(inputs)).at("output_0"),
                              Must(oracle.Run(inputs)).at("output_0")),
                0);
    }
  }
}

TEST_P(CoreOps, SayWhereAConvolutionIsNotTheLibrarys) {
  const auto plan = [](std::string_view dtype) {
    return PlanOf(Cat("graph(x: ", dtype, "[1, 2, 8, 8], w: ", dtype,
                      "[4, 2, 3, 3]) { return graphopt.conv(x, w, [1, 1], [1, 1], [1, 1], 1) }"));
  };
  const PlanSummary plain = plan("f32");
  EXPECT_EQ(std::ranges::count(plain.steps, "library", &PlanSummary::Step::kind), 1);
  EXPECT_THAT(Fallbacks(plain), ElementsAre());
  EXPECT_THAT(Fallbacks(plan("i32")),
              ElementsAre(HasSubstr("a convolution of i32 is a product of its windows: ")));
  if (GetParam() != Device::kCpu) return;
  EXPECT_THAT(Fallbacks(plan("bf16")), ElementsAre());
}

INSTANTIATE_TEST_SUITE_P(On, CoreOps, EveryBackend(), DeviceName);

}  // namespace
}  // namespace graphopt::test
