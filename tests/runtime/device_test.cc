// Every device against the reference.
#include <array>
#include <cmath>
#include <cstring>

#include "graphopt/runtime/verify.h"
#include "ir/internal/core/dtypes.h"
#include "runtime/src/check/random.h"
#include "tests/support/random_graph.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

class Kernels : public DeviceTest {};
class Runs : public DeviceTest {};

TEST_P(Kernels, CastEveryValueOfEverySmallType) {
  Graph graph;
  TensorMap inputs;
  for (const DTypeInfo& from : AllDTypes()) {
    if (from.size_bytes > 2) continue;
    Tensor all({from.dtype, {from.dtype == DType::kBool ? 2 : 1 << 8 * from.size_bytes}});
    for (int64_t i = 0; i < all.numel(); ++i)
      std::memcpy(all.data() + i * from.size_bytes, &i, from.size_bytes);
    const ValueId x = Must(graph.AddInput(std::string(from.name), all.type()));
    inputs[std::string(from.name)] = all;
    for (const DTypeInfo& to : AllDTypes())
      graph.AddOutput({Must(graph.Add("cast", {x, to.dtype}))});
  }
  const TensorMap got = RunOn(GetParam(), graph, inputs);
  for (const auto& [name, want] : RunOn(Device::kReference, graph, inputs)) {
    const Tensor& have = got.at(name);
    const int size = SizeBytes(want.dtype());
    int64_t wrong = 0;
    for (int64_t i = 0; i < want.numel(); ++i) {
      const bool same = std::memcmp(have.data() + i * size, want.data() + i * size, size) == 0;
      wrong += same || (std::isnan(have.GetFloat(i)) && std::isnan(want.GetFloat(i))) ? 0 : 1;
    }
    EXPECT_EQ(wrong, 0) << name << ", to " << ToString(want.dtype());
  }
}

TEST_P(Kernels, CastWideValuesNearEveryBoundary) {
  Random random(3);
  Tensor x({DType::kF32, {1 << 16}});
  for (int64_t i = 0; i < x.numel(); ++i) {
    // Every sign, exponent and short fraction, with low bits at, just above and just below a tie.
    const uint32_t bits = (i << 16) + random.Pick<uint32_t>({0, 1, 0xFFF, 0x1000, 0x1001, 0x7FFF,
                                                             0x8000, 0x8001, 0xFFFF});
    std::memcpy(x.data() + 4 * i, &bits, 4);
  }
  Graph graph;
  const ValueId input = Must(graph.AddInput("x", x.type()));
  for (const DTypeInfo& to : AllDTypes())
    graph.AddOutput({Must(graph.Add("cast", {input, to.dtype}))});
  ExpectLikeReference(GetParam(), graph, {{"x", x}});
}

TEST_P(Kernels, TakeSizesThatAreNoMultipleOfATile) {
  for (const char* shape :
       {"1, 1", "3, 5", "65, 129", "257, 72", "1000, 3", "2, 40001", "70, 4104"}) {
    SCOPED_TRACE(shape);
    ExpectLikeReference(GetParam(), Parse(Cat("graph(x: bf16[", shape, R"(], s: f32[]) {
      q, top = graphopt.quantize_amax(x, s, e4m3fn, min=-448.0, max=448.0)
      wide = cast(x, f32)
      v, m = var_mean(wide, dim=[0], correction=0)
      return q, t(q), top, sum(abs(wide)), sum(abs(wide), dim=[0]), sum(abs(wide), dim=[1]), v, m,
             softmax(wide, -1), amin(x, dim=[1]), argmax(x, dim=0), reshape(t(x), [-1]) })")));
  }
}

TEST_P(Kernels, TransposeOnLoadAndOnStore) {
  ExpectLikeReference(GetParam(),
                      Parse(R"(graph(a: f32[3, 70, 66], b: f16[3, 66, 70], c: f64[70, 3, 66]) {
    y = add(a, transpose(b, 1, 2))
    return y, permute(y, [2, 0, 1]), permute(add(c, transpose(a, 0, 1)), [2, 1, 0]) })"));
}

TEST_P(Kernels, TakeEmptyTensors) {
  ExpectLikeReference(GetParam(), Parse(R"(graph(x: f32[0, 4], w: f32[4, 3], s: f32[]) {
    v, m = var_mean(x, dim=[0])
    return graphopt.quantize(x, s, e5m2), t(x), sum(x), sum(x, dim=[0]), amax(x, dim=[1]), v, m,
           mm(x, w), mm(t(x), x), cat([x, t(w)]) })"));
}

TEST_P(Kernels, MultiplyEveryTypeAndLayout) {
  ExpectLikeReference(GetParam(),
                      Parse(R"(graph(a: f32[32, 48], b: f32[16, 48], c: f32[2, 5, 48], s: f32[]) {
    h = cast(a, f16)
    p = cast(a, e4m3fn)
    q = cast(b, e5m2)
    odd = slice(p, 1, 1, 41)
    return mm(a, t(b)), t(mm(h, t(h))), mm(t(cast(b, bf16)), cast(b, bf16)), matmul(c, t(a)),
           bmm(c, transpose(c, 1, 2)), mm(cast(a, f64), t(cast(b, f64))), mm(cast(a, i32), t(cast(b, i32))),
           mm(slice(a, 1, 1, 17), b), mm(slice(a, 1, 0, 32, 2), b), matmul(a, select(b, 0, 3)),
           _scaled_mm(p, t(q), s, mul(s, 3), out_dtype=bf16), _scaled_mm(t(q), slice(p, 0, 0, 16), s, s, out_dtype=f32),
           _scaled_mm(q, t(q), s, s, out_dtype=f32), _scaled_mm(odd, t(odd), s, s, out_dtype=f16),
           _scaled_mm(cast(a, e4m3fnuz), t(cast(b, e5m2fnuz)), s, s, out_dtype=f32) })"));
}

TEST_P(Kernels, KeepNaNInItsOwnRow) {
  const Graph graph = Parse(
      "graph(x: f32[3, 5000]) { return amax(x, dim=[1]), amax(x), amin(x, dim=[0]), relu(x) }");
  TensorMap inputs = RandomInputs(graph, 1);
  inputs["x"].SetFloat(7777, -NAN);
  const TensorMap got = RunOn(GetParam(), graph, inputs);
  EXPECT_TRUE(std::isnan(got.at("output_1").GetFloat(0)));
  ExpectClose(graph, got, RunOn(Device::kReference, graph, inputs));
}

TEST_P(Kernels, FindALargeMeanOfALongColumnToTheLastBit) {
  const Graph graph =
      Parse("graph(x: f32[100000, 3]) { v, m = var_mean(add(x, 10000), dim=[0]) return v, m }");
  const TensorMap inputs = RandomInputs(graph, 1);
  const TensorMap got = RunOn(GetParam(), graph, inputs);
  const TensorMap want = RunOn(Device::kReference, graph, inputs);
  EXPECT_LT(RelativeError(got.at("output_0"), want.at("output_0")), 1e-5);
  EXPECT_LT(RelativeError(got.at("output_1"), want.at("output_1")), 0x1p-23);
}

TEST_P(Kernels, AgreeWithTheReferenceOnRandomGraphs) {
  // The CUDA devices compile each graph.
  const int seeds = NumSeeds(GetParam() == Device::kCpu ? 300 : 16);
  for (int seed = 0; seed < seeds && !HasFailure(); ++seed) {
    const Graph graph = RandomGraph(seed, 50);
    SCOPED_TRACE(Cat("seed ", seed, "\n", PrintGraph(graph)));
    Graph optimized = graph;
    // These turn a division into a product, which rounds otherwise even on whole numbers.
    if (seed % 2 == 0) Must(Optimize(optimized, BuiltinRules(), {.disable = {"gemm.*scale"}}));
    auto oracle = Compiled(graph, Device::kReference);
    absl::StatusOr<Executable> tested =
        Executable::Compile(optimized, BuiltinRules(), {.device = GetParam()});
    ASSERT_EQ(Message(tested), "no error");
    for (int step = 0; step < 2; ++step) {
      const TensorMap inputs = WholeNumberInputs(graph, step);
      const TensorMap got = Must(tested->Run(inputs));
      for (const auto& [name, want] : Must(oracle.Run(inputs)))
        EXPECT_EQ(RelativeError(got.at(name), want), 0) << name << " in step " << step;
    }
  }
}

TEST_P(Kernels, WaitForAJoinThatIsAlsoWrittenThroughAView) {
  const Graph graph = Parse(R"(graph(x: bf16[3] = buffer("x")) {
    one = select(x, 0, 1)
    both = permute(stack([one, sum(round(cast(one, f32)))]), [0])
    return both, graphopt.take(unfold(both, 0, 1, 2), reshape(arange(0, -1, step=-1), [1, 1])) })");
  ExpectLikeReference(GetParam(), graph);
}

TEST_P(Runs, KeepBatchNormsVarianceBesideALargeMean) {
  Graph graph = Parse(R"(graph(x: f32[64, 4, 56, 56], mean: f32[4], variance: f32[4]) {
    y, m, r, new_mean, new_variance = batch_norm(x, running_mean=mean, running_var=variance, momentum=1.0)
    return new_variance })");
  TensorMap inputs = RandomInputs(graph, 1);
  Tensor& x = inputs["x"];
  std::array<double, 4> sums{};
  std::array<double, 4> squares{};
  for (int64_t i = 0; i < x.numel(); ++i) {
    x.SetFloat(i, 1e4 + x.GetFloat(i));
    sums[i / 3136 % 4] += x.GetFloat(i) - 1e4;
    squares[i / 3136 % 4] += (x.GetFloat(i) - 1e4) * (x.GetFloat(i) - 1e4);
  }
  Must(Optimize(graph, BuiltinRules()));
  const Tensor variance = RunOn(GetParam(), graph, inputs).at("output_0");
  constexpr double kCount = 64 * 56 * 56;
  for (int c = 0; c < 4; ++c)
    EXPECT_NEAR(variance.GetFloat(c), (squares[c] - sums[c] * sums[c] / kCount) / (kCount - 1),
                1e-3);
}

TEST_P(Runs, SpendNothingOnAnEmptyTensorsOtherDims) {
  const Graph graph = Parse(R"(graph(x: f32[4000000000, 0], w: f32[0, 0]) {
    return softmax(x, 1), rms_norm(x, [0]), mm(x, w) })");
  const TensorMap results = RunOn(GetParam(), graph, RandomInputs(graph, 1));
  ASSERT_EQ(results.size(), 3);
  for (const auto& [name, tensor] : results)
    EXPECT_EQ(tensor.shape(), (Ints{4000000000, 0})) << name;
}

TEST_P(Runs, ReadAllStateBeforeWritingAnyAndCarryItOn) {
  Graph graph = Parse(R"(graph(a: f32[2] = buffer("a"), b: f32[2] = buffer("b"), x: f32[2]) {
    write a = add(b, x)
    write b = a
    write x = neg(x)
    return a })");
  Must(graph.SetData(0, Tensor({DType::kF32, {2}}, {1, 2})));
  Must(graph.SetData(1, Tensor({DType::kF32, {2}}, {10, 20})));
  const TensorMap inputs = {{"x", Tensor({DType::kF32, {2}}, {100, 200})}};
  auto executable = Compiled(graph, GetParam());
  const TensorMap first = Must(executable.Run(inputs));
  const TensorMap second = Must(executable.Run(inputs));
  const auto leads = [](const TensorMap& results) {
    std::map<std::string, double> firsts;
    for (const auto& [name, tensor] : results) firsts[name] = tensor.GetFloat(0);
    return firsts;
  };
  using Leads = std::map<std::string, double>;
  EXPECT_EQ(leads(first),
            (Leads{{"output_0", 1}, {"state.a", 110}, {"state.b", 1}, {"input.x", -100}}));
  EXPECT_EQ(leads(second),
            (Leads{{"output_0", 110}, {"state.a", 101}, {"state.b", 110}, {"input.x", -100}}));
  EXPECT_EQ(inputs.at("x").GetFloat(0), 100);
  EXPECT_EQ(graph.inputs()[0].data.GetFloat(0), 1);
}

INSTANTIATE_TEST_SUITE_P(On, Runs, EveryDevice(), DeviceName);
INSTANTIATE_TEST_SUITE_P(On, Kernels, EveryBackend(), DeviceName);

}  // namespace
}  // namespace graphopt::test
