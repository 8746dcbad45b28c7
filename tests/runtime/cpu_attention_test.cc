// The CPU's tiled attention, against the reference device.
#include "runtime/src/backends/cpu/cpu_attention.h"

#include <cmath>
#include <cstring>

#include "absl/strings/str_replace.h"
#include "runtime/src/plan/attentions.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

struct TileCase {
  DType dtype;
  Ints query;  // [batch, queries, heads, width]
  Ints value;  // [batch, keys, heads, width]
  std::string lead = "None";
  // An expression of `flags`, `bias`, and `far`, which is how far each key lies behind each query.
  std::string mask = "None";
  bool dropout = false;
};

std::vector<TileCase> TileCases() {
  using enum DType;
  return {
      // Several panels and tiles, none of them whole.
      {kF32, {1, 101, 2, 5}, {1, 277, 1, 19}},
      {kF32, {2, 131, 1, 16}, {2, 131, 1, 16}, "0", "None", true},
      {kF64, {1, 70, 3, 9}, {1, 270, 1, 3}, "200", "bias"},
      {kF64, {1, 150, 1, 2}, {1, 40, 1, 2}, "-110", "flags"},
      {kBF16, {1, 50, 2, 72}, {1, 33, 2, 64}, "0", "bias"},
      {kF16, {2, 13, 2, 64}, {2, 140, 1, 70}, "None", "cast(bias, f32)"},
      // Masks that hide whole tiles, and their starts and ends.
      {kF32, {1, 390, 1, 4}, {1, 400, 1, 4}, "None", "lt(abs(far), 21)", true},
      {kF32, {1, 20, 2, 4}, {1, 600, 1, 4}, "None", "where(lt(far, -290), bias, -inf)"},
      // Masks that are broadcast or transposed.
      {kF32, {1, 20, 2, 4}, {1, 40, 2, 4}, "None", "select(flags, 0, 1)"},
      {kF32, {1, 20, 2, 4}, {1, 40, 2, 4}, "None", "slice(flags, 1, 0, 1)"},
      {kF16, {1, 20, 2, 4}, {1, 20, 2, 4}, "None", "t(bias)"},
      // Few rows, and keys in parts.
      {kF32, {2, 1, 4, 16}, {2, 2100, 1, 32}},
      {kF64, {1, 3, 2, 16}, {1, 1100, 1, 5}, "1000", "lt(far, -70)", true},
      {kBF16, {1, 1, 2, 64}, {1, 77, 2, 64}, "None", "flags"},
      {kF32, {1, 60, 1, 3}, {1, 1030, 1, 3}, "970", "lt(far, -600)"},
  };
}

// The backward pass reads an output of its own, so that errors do not add up.
Graph BothPasses(const TileCase& one) {
  Ints key = one.value;
  key.back() = one.query.back();
  Ints out = one.query;
  out.back() = one.value.back();
  return Parse(absl::StrReplaceAll(
      Cat("graph(q: @T", one.query, ", k: @T", key, ", v: @T", one.value, ", d: @T", out, ", o: @T",
          out, R"(, flags: bool[@Q, @K], bias: @T[@Q, @K], seed: i64[]) {
        far = sub(unsqueeze(arange(0, @Q), 1), arange(0, @K))
        out, sums = graphopt.attend(q, k, v, @OPTIONS)
        dq, dk, dv = graphopt.attend_backward(q, k, v, d, o, sums, @OPTIONS)
        return out, sums, dq, dk, dv })"),
      {{"@T", Cat(one.dtype)},
       {"@Q", Cat(one.query[1])},
       {"@K", Cat(one.value[1])},
       {"@OPTIONS",
        Cat(one.mask, ", ", one.lead, ", None", one.dropout ? ", 0.25, seed, 9" : "")}}));
}

TensorMap RunWithThreads(const Graph& graph, const TensorMap& inputs, int threads) {
  return Must(
      Must(Executable::Compile(graph, BuiltinRules(), {.device = Device::kCpu, .threads = threads}))
          .Run(inputs));
}

TEST(CpuAttention, GivesTheReferencesResultsInTheSameBitsOnAnyThreads) {
  for (const TileCase& one : TileCases()) {
    SCOPED_TRACE(Cat(one.dtype, one.query, " ", one.mask));
    const Graph graph = BothPasses(one);
    const TensorMap inputs = RandomInputs(graph, 1);
    const TensorMap alone = RunWithThreads(graph, inputs, 1);
    ExpectClose(graph, alone, RunOn(Device::kReference, graph, inputs));
    for (const auto& [name, tensor] : RunWithThreads(graph, inputs, 3))
      EXPECT_TRUE(SameBytes(tensor, alone.at(name))) << name;
  }
}

TEST(CpuAttention, RunsOnEveryInstructionSetWhateverItsScratchHolds) {
  for (const char* sizes : {"q: f32[1, 23, 1, 80], k: f32[1, 131, 1, 80], m: bool[23, 131]",
                            "q: f32[1, 1, 7, 144], k: f32[1, 75, 1, 144], m: f32[75]",
                            "q: f64[1, 1, 3, 24], k: f64[1, 75, 1, 24], m: bool[75]",
                            "q: f64[1, 13, 1, 48], k: f64[1, 50, 1, 48], m: f64[13, 50]"}) {
    const Graph graph =
        Parse(Cat("graph(", sizes, ") { out, sums = graphopt.attend(q, k, k, m) return out }"));
    TensorMap inputs = RandomInputs(graph, 1);
    const TensorMap expected = RunOn(Device::kReference, graph, inputs);
    const Attention attention = AttentionOf(graph, graph.first());
    for (const cpu::Isa isa : {cpu::Isa::kBaseline, cpu::Isa::kAvx2, cpu::Isa::kAvx512}) {
      if (isa > cpu::BestIsa()) continue;
      Tensor out(expected.at("output_0").type());
      std::vector<double> scratch(CpuScratchBytes(attention, 1) / sizeof(double));
      std::memset(scratch.data(), 0xFF, scratch.size() * sizeof(double));
      const std::vector<void*> buffers = {inputs["q"].data(), inputs["k"].data(),
                                          inputs["k"].data(), inputs["m"].data(),
                                          out.data(),         scratch.data()};
      RunOnCpu(attention, buffers, 1, isa);
      ExpectClose(graph, {{"output_0", out}}, expected);
    }
  }
}

TEST(CpuAttention, KeepsNaNsAndTakesHugeScores) {
  const Graph graph = Parse(R"(graph(q: f32[1, 12, 1, 2], k: f32[1, 300, 1, 2], m: f32[12, 300]) {
    out, sums = graphopt.attend(q, k, k, m)
    return out, sums })");
  TensorMap inputs = RandomInputs(graph, 1);
  Tensor& mask = inputs["m"];
  for (int64_t key = 0; key < 300; ++key) {
    for (const int64_t row : {0, 1}) mask.SetFloat(row * 300 + key, -HUGE_VAL);
    mask.SetFloat(2 * 300 + key, -1e9);
    mask.SetFloat(3 * 300 + key, key < 256 ? -HUGE_VAL : -500);
  }
  mask.SetFloat(1 * 300 + 20, NAN);
  mask.SetFloat(4 * 300 + 299, HUGE_VAL);
  mask.SetFloat(5 * 300 + 290, 1e4);
  inputs["q"].SetFloat(6 * 2, NAN);
  ExpectLikeReference(Device::kCpu, graph, inputs);
}

TEST(CpuAttention, NeverReadsTheKeysThatAreHiddenFromAllQueries) {
  const Graph graph = Parse(R"(graph(q: f32[1, 2, 20, 4], k: f32[1, 2, 64, 4]) {
    cache = cat([k, full([1, 2, 500, 4], nan)], 2)
    return scaled_dot_product_attention(q, cache, cache, lt(arange(0, 564), 64)),
           scaled_dot_product_attention(q, cache, cache, is_causal=True) })");
  for (const auto& [name, tensor] : RunOn(Device::kCpu, graph, RandomInputs(graph, 1))) {
    for (int64_t i = 0; i < tensor.numel(); ++i)
      ASSERT_FALSE(std::isnan(tensor.GetFloat(i))) << name;
  }
}

}  // namespace
}  // namespace graphopt::test
