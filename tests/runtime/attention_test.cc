// Attention as one step, and a block of queries at a time where a device refuses that.
#include "absl/strings/str_replace.h"
#include "graphopt/patterns/fused_ops.h"
#include "graphopt/runtime/verify.h"
#include "runtime/src/check/tolerance.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

PlanSummary PlanAt(std::string_view text, int64_t length, Device device) {
  const Graph graph =
      Optimized(Parse(absl::StrReplaceAll(std::string(text), {{"@S", Cat(length)}})));
  return Must(DescribePlan(graph, BuiltinRules(), {.device = device}));
}

void ExpectLinearMemory(std::string_view statements, int64_t short_length = 1024) {
  SCOPED_TRACE(statements);
  const std::string text = Cat(R"(graph(q: bf16[2, 4, @S, 16], k: bf16[2, 2, @S, 16],
      v: bf16[2, 2, @S, 16], d: bf16[2, 4, @S, 16], packed: f32[2, @S, 3, 4, 16],
      keys: bool[2, 1, 1, @S], bias: bf16[2, 1, 1, @S]) {)",
                               statements, "}");
  for (const Device device : {Device::kCpu, Device::kCudaEmu}) {
    const int64_t shorter = PlanAt(text, short_length, device).peak_bytes;
    const int64_t longer = PlanAt(text, 4096, device).peak_bytes;
    EXPECT_LT(longer, 1.05 * 4096 / short_length * shorter) << ToString(device);
    // A quarter of the scores in f32.
    EXPECT_LT(longer, 2 * 4 * 4096 * 4096) << ToString(device);
  }
}

TEST(Attention, NeedsMemoryInProportionToTheLength) {
  ExpectLinearMemory("return scaled_dot_product_attention(q, k, v, keys, enable_gqa=True)");
  ExpectLinearMemory(R"(a, b, c = unbind(permute(packed, [2, 0, 3, 1, 4]), 0)
    return transpose(scaled_dot_product_attention(a, b, c, is_causal=True), 1, 2))");
  ExpectLinearMemory(R"(positions = arange(0, @S)
    near = lt(abs(sub(unsqueeze(positions, 1), positions)), 100)
    return scaled_dot_product_attention(q, k, v, near, enable_gqa=True))");
}

TEST(Attention, NeedsNoMoreWithDropout) {
  ExpectLinearMemory("return scaled_dot_product_attention(q, k, v, keys, 0.1, enable_gqa=True)");
}

TEST(Attention, NeedsNoMoreForItsGradients) {
  // No product reads these keys where they lie.
  ExpectLinearMemory(R"(a, b, c = unbind(permute(packed, [2, 0, 3, 1, 4]), 0)
    out, sums = graphopt.attention(a, b, c, is_causal=True)
    dq, dk, dv = graphopt.attention_backward(a, a, b, c, out, sums, is_causal=True)
    return dq, dk, dv)");
  // At shorter lengths cuDNN takes this gradient, in less memory than the blocks need.
  ExpectLinearMemory(R"(out, sums = _scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)
    dq, dk, dv = _scaled_dot_product_flash_attention_for_cpu_backward(d, q, k, v, out, sums, 0.0, True)
    return out, dq, dk, dv)",
                     2048);
  ExpectLinearMemory(R"(out, sums = graphopt.attention(q, k, v, bias, kernel="efficient")
    dq, dk, dv, db = graphopt.attention_backward(d, q, k, v, out, sums, bias, kernel="efficient")
    return out, dq, dk, dv, db)");
}

constexpr std::string_view kWrittenOutScores = R"(
  causal = le(arange(0, @S), unsqueeze(arange(0, @S), 1))
  scores = add(mul(matmul(q, transpose(d, 2, 3)), 0.25), bias)
  p = cast(softmax(cast(where(causal, scores, -inf), f32), -1), bf16)
)";

TEST(Attention, NeedsNoMoreWhenWrittenOut) {
  ExpectLinearMemory(Cat(kWrittenOutScores, "return matmul(p, d)"));
}

TEST(Attention, TakesLargerBlocksOfVeryManyRows) {
  const PlanSummary plan = PlanAt(R"(graph(q: f32[@S, 1], k: f32[1, 512], v: f32[512, 1]) {
    return mm(softmax(tanh(mm(q, k)), -1), v) })",
                                  (int64_t{1} << 32) - 5, Device::kCpu);
  EXPECT_EQ(std::ranges::count(plan.steps, "gemm", &PlanSummary::Step::kind), 2 * 512);
}

TEST(Attention, HoldsWeightsThatHaveAnotherUser) {
  const PlanSummary plan =
      PlanAt(Cat("graph(q: bf16[2, @S, 16], d: bf16[1, 2, @S, 16], bias: bf16[@S]) {",
                 kWrittenOutScores, "return matmul(p, d), p }"),
             1024, Device::kCpu);
  EXPECT_EQ(std::ranges::count(plan.steps, "gemm", &PlanSummary::Step::kind), 2);
}

// A GPU's library has no attention in f32.
TEST(Attention, SkipsTheKeysThatNoQueryOfABlockSees) {
  const auto moved = [](std::string_view causal) {
    return BytesMoved(PlanAt(Cat("graph(q: f32[4, @S, 16]) { return ",
                                 "scaled_dot_product_attention(q, q, q, is_causal=", causal, ") }"),
                             2048, Device::kCudaEmu));
  };
  EXPECT_LT(moved("True"), 0.6 * moved("False"));
}

TEST(Attention, TakesAShortSequenceAtOnce) {
  const auto products = [](int64_t length) {
    const PlanSummary plan =
        PlanAt("graph(q: f32[4, @S, 16]) { return scaled_dot_product_attention(q, q, q) }", length,
               Device::kCudaEmu);
    return std::ranges::count(plan.steps, "gemm", &PlanSummary::Step::kind);
  };
  EXPECT_EQ(products(256), 2);
  EXPECT_EQ(products(257), 6);
}

TEST(Attention, SaysWhyItIsDoneByProducts) {
  const auto note = [](std::string_view statements, Device device) {
    const PlanSummary plan = PlanAt(
        Cat("graph(q: f32[1, 2, @S, 16], sums: f32[1, 2, @S], bias: f32[@S]) {", statements, "}"),
        32, device);
    return std::ranges::find(plan.steps, "gemm", &PlanSummary::Step::kind)->fallback;
  };
  EXPECT_THAT(note("return scaled_dot_product_attention(q, q, q)", Device::kCudaEmu),
              HasSubstr("attention of f32 is done by matrix products: "));
  EXPECT_EQ(
      note("a, b, c, d = graphopt.attention_backward(q, q, q, q, q, sums, bias) return d",
           Device::kCpu),
      "the gradient of attention of f32 is done by matrix products: the CPU's kernel gives no "
      "gradient for a mask");
}

TEST(Attention, PlansMillionsOfTokensInFewSteps) {
  constexpr std::string_view kText =
      "graph(q: f32[1, 1, @S, 8]) { return scaled_dot_product_attention(q, q, q) }";
  EXPECT_EQ(PlanAt(kText, 1 << 21, Device::kCpu).steps.size(), 1);
  const PlanSummary blocked = PlanAt(kText, 1 << 21, Device::kCudaEmu);
  EXPECT_EQ(std::ranges::count(blocked.steps, "gemm", &PlanSummary::Step::kind), 2 * 512);
}

TEST(Attention, IsOneStepInEverySpelling) {
  const auto steps = [](std::string_view statements) {
    const PlanSummary plan = PlanAt(Cat(R"(graph(packed: bf16[2, @S, 8, 16], g: bf16[2, @S, 4, 16],
        sums: f32[2, 4, @S], keys: bool[2, 1, 1, @S], bias: bf16[@S, @S]) {
      q, k, v = split_with_sizes(transpose(packed, 1, 2), [4, 2, 2], 1)
      d = transpose(g, 1, 2) )",
                                        statements, " }"),
                                    320, Device::kCpu);
    for (const PlanSummary::Step& step : plan.steps) EXPECT_EQ(step.fallback, "") << statements;
    return plan.steps.size();
  };
  for (const char* forward :
       {"o = scaled_dot_product_attention(q, k, v, keys, enable_gqa=True)",
        "o = scaled_dot_product_attention(q, k, v, expand(bias, [2, 4, -1, -1]), enable_gqa=True)",
        "o, s = _scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)",
        "o, s = graphopt.attention(q, k, v, bias, kernel=\"efficient\")",
        "o, s = graphopt.attention_rows(q, k, v, None, 0, None, 100)"}) {
    EXPECT_EQ(steps(Cat(forward, " return transpose(o, 1, 2)")), 1) << forward;
  }
  // The second advances the generator.
  EXPECT_EQ(steps(R"(o = scaled_dot_product_attention(q, k, v, None, 0.1, enable_gqa=True)
                     return transpose(o, 1, 2))"),
            2);
  for (const char* backward :
       {"a, b, c = _scaled_dot_product_flash_attention_for_cpu_backward(d, q, k, v, d, sums, 0.0, "
        "True)",
        "a, b, c, unused = graphopt.attention_backward(d, q, k, v, d, sums, bias)"}) {
    EXPECT_EQ(steps(Cat(backward, " return transpose(a, 1, 2), transpose(b, 1, 2), ",
                        "transpose(c, 1, 2)")),
              1)
        << backward;
  }
}

struct Problem {
  DType dtype;
  int64_t queries;
  int64_t keys;
  Ints bias;
  // The kernel of a causal mask, or empty.
  std::string causal;
};

// The textbook formulas in f64, with whole matrices and the one key head repeated.
constexpr std::string_view kWrittenOut = R"(
  wq = cast(q, f64)
  wk = cast(k, f64)
  wv = cast(v, f64)
  wd = cast(d, f64)
  seen = le(arange(0, @K), unsqueeze(arange(@LEAD, @END), 1))
  scores = where(seen, add(mul(matmul(wq, transpose(wk, 2, 3)), 0.5), cast(bias, f64)), -inf)
  p = _safe_softmax(scores, -1)
  dp = matmul(wd, transpose(wv, 2, 3))
  ds = mul(p, sub(dp, sum(mul(dp, p), dim=[-1], keepdim=True)))
  dk = sum(mul(matmul(transpose(ds, 2, 3), wq), 0.5), dim=[1], keepdim=True)
  dv = sum(matmul(transpose(p, 2, 3), wd), dim=[1], keepdim=True)
  return cast(matmul(p, wv), @T), cast(mul(matmul(ds, wk), 0.5), @T), cast(dk, @T), cast(dv, @T),
         cast(sum_to_size(ds, @BIAS), @T) })";

void ExpectLikeFormulas(Device device, const Problem& problem) {
  const auto& [dtype, queries, keys, bias, causal] = problem;
  const int64_t lead = causal.empty() ? keys : causal == "flash" ? keys - queries : 0;
  const auto parse = [&, &problem = problem](std::string_view body) {
    return Parse(absl::StrReplaceAll(
        Cat("graph(q: @T[1, 2, @Q, 4], k: @T[1, 1, @K, 4], v: @T[1, 1, @K, 3], d: @T[1, 2, @Q, 3], "
            "bias: @T@BIAS) {",
            body),
        {{"@T", Cat(problem.dtype)},
         {"@Q", Cat(problem.queries)},
         {"@K", Cat(problem.keys)},
         {"@BIAS", Cat(problem.bias)},
         {"@LEAD", Cat(lead)},
         {"@END", Cat(lead + problem.queries)}}));
  };
  const std::string options =
      causal.empty() ? "" : Cat(", is_causal=True, kernel=\"", causal, "\"");
  const Graph graph = parse(Cat("out, sums = graphopt.attention(q, k, v, bias", options, R"()
      dq, dk, dv, db = graphopt.attention_backward(d, q, k, v, out, sums, bias)",
                                options, R"()
      return out, dq, dk, dv, db })"));
  const TensorMap inputs = RandomInputs(graph, 1);
  const TensorMap expected = RunOn(Device::kReference, parse(kWrittenOut), inputs);
  for (const auto& [name, tensor] : RunOn(device, graph, inputs)) {
    EXPECT_LE(RelativeError(tensor, expected.at(name)), ToleranceOf(dtype))
        << name << " of " << queries << " queries and " << keys << " keys";
  }
}

class LongAttention : public DeviceTest {};

TEST_P(LongAttention, GivesWhatWholeMatricesGive) {
  ExpectLikeFormulas(GetParam(), {DType::kF32, 257, 300, {257, 300}, "efficient"});
  if (GetParam() == Device::kCudaEmu) return;
  // The first block of these queries sees no key at all.
  ExpectLikeFormulas(GetParam(), {DType::kF32, 400, 260, {260}, "flash"});
  ExpectLikeFormulas(GetParam(), {DType::kBF16, 300, 333, {2, 1, 333}, "flash"});
  ExpectLikeFormulas(GetParam(), {DType::kF16, 384, 257, {1, 2, 384, 257}, ""});
}

TEST_P(LongAttention, GivesTheSameWhenWrittenOut) {
  const Graph graph =
      Parse(R"(graph(q: f32[2, 1, 260, 3], k: f32[2, 1, 260, 3], mask: f32[260, 260]) {
    return matmul(softmax(add(div(matmul(q, transpose(k, 2, 3)), 2), mask), -1), k) })");
  ExpectLikeReference(GetParam(), graph);
}

INSTANTIATE_TEST_SUITE_P(On, LongAttention, EveryDevice(), DeviceName);

using AttentionOnDevice = DeviceTest;

TEST_P(AttentionOnDevice, DrawsTheSameInBothPassesAndInEveryBlock) {
  const Graph graph = Parse(R"(graph(q: f32[1, 257, 2, 4], k: f32[1, 258, 1, 4], seed: i64[]) {
    out, sums = graphopt.attend(q, k, k, None, 0, None, 0.3, seed, 5)
    dq, dk, dv = graphopt.attend_backward(q, k, k, q, out, sums, None, 0, None, 0.3, seed, 5)
    return out, dq, dk, dv })");
  ExpectLikeReference(GetParam(), graph);
}

TEST_P(AttentionOnDevice, GivesZerosForARowThatSeesNothing) {
  const Graph graph = Parse(R"(graph(q: bf16[1, 2, 4, 8], k: bf16[1, 2, 8, 8]) {
    rows = unsqueeze(lt(arange(0, 4), 3), 1)
    out, sums = graphopt.attention(q, k, k, expand(rows, [4, 8]))
    dq, dk, dv = graphopt.attention_backward(q, q, k, k, out, sums, expand(rows, [4, 8]))
    return select(out, 2, 3), select(sums, 2, 3), select(dq, 2, 3), sum(isnan(dk)) })");
  for (const auto& [name, tensor] : RunOn(GetParam(), graph, RandomInputs(graph, 1))) {
    for (int64_t i = 0; i < tensor.numel(); ++i) EXPECT_EQ(tensor.GetFloat(i), 0) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(On, AttentionOnDevice, EveryBackend(), DeviceName);

// The op itself is held against formulas above. Here the two sides spell it differently.
void ExpectSameAttention(std::string_view inputs, std::string_view short_form,
                         std::string_view long_form) {
  SCOPED_TRACE(short_form);
  const Graph graph = Parse(Cat("graph(", inputs, ") {", short_form, "}"));
  const TensorMap data = RandomInputs(graph, 1);
  ExpectClose(graph, RunOn(Device::kCpu, graph, data),
              RunOn(Device::kReference, Parse(Cat("graph(", inputs, ") {", long_form, "}")), data));
}

TEST(Attention, BroadcastsAsMatmulsDo) {
  for (const char* inputs :
       {"q: f32[3, 4], k: f32[5, 4], v: f32[5, 2], m: f32[5]",
        "q: f32[1, 3, 4], k: f32[2, 5, 4], v: f32[5, 2], m: f64[2, 1, 5]",
        "q: f32[2, 1, 3, 4], k: f32[5, 4], v: f32[3, 5, 2], m: f32[2, 1, 3, 1]",
        "q: f32[2, 3, 2, 3, 4], k: f32[3, 1, 5, 4], v: f32[2, 1, 2, 5, 2], m: f32[3, 1, 3, 5]",
        "q: f32[2, 3, 2, 3, 4], k: f32[5, 4], v: f32[5, 2], m: f32[1, 2, 3, 5]",
        "q: f32[3, 0], k: f32[5, 0], v: f32[5, 2], m: f32[5]",
        "q: f32[3, 4], k: f32[0, 4], v: f32[0, 2], m: f32[0]"}) {
    ExpectSameAttention(inputs, "return scaled_dot_product_attention(q, k, v, m, scale=0.5)",
                        "return matmul(_safe_softmax(add(mul(matmul(q, transpose(k)), 0.5), "
                        "cast(m, f32)), -1), v)");
  }
}

TEST(Attention, TakesKeysAndValuesWithDifferentHeads) {
  constexpr std::string_view kBothPasses = R"(out, sums = graphopt.attention(q, keys, values)
    dq, dk, dv = graphopt.attention_backward(q, q, keys, values, out, sums) )";
  ExpectSameAttention("q: f32[1, 6, 3, 4], k: f32[1, 2, 5, 4], v: f32[1, 3, 5, 4]",
                      Cat("keys = neg(k) values = neg(v) ", kBothPasses, "return out, dq, dk, dv"),
                      Cat(R"(keys = neg(reshape(stack([k, k, k], 2), [1, 6, 5, 4]))
                             values = neg(reshape(stack([v, v], 2), [1, 6, 5, 4])) )",
                          kBothPasses, R"(return out, dq, sum(reshape(dk, [1, 2, 3, 5, 4]), [2]),
                                                 sum(reshape(dv, [1, 3, 2, 5, 4]), [2]))"));
}

TEST(Attention, RunsTheRowsThatAStoredGraphMayName) {
  ExpectSameAttention("q: f32[1, 2, 9, 4], k: f32[1, 1, 8, 4], m: f32[9, 8]",
                      R"(out, sums = graphopt.attention_rows(q, k, k, m, 0, None, 9)
    a, b, c, d = graphopt.attention_rows_backward(q, q, k, k, out, sums, m, 0, None, 5)
    return out, a, b, c, d)",
                      R"(out, sums = graphopt.attention(q, k, k, m, 0.0, True, None, "cudnn")
    r = slice(q, 2, 0, 5)
    a, b, c, d = graphopt.attention_backward(r, r, k, k, slice(out, 2, 0, 5), slice(sums, 2, 0, 5),
                                             slice(m, 0, 0, 5), 0.0, True, None, "cudnn")
    return out, a, slice(b, 2, 0, 5), slice(c, 2, 0, 5), d)");
}

TEST(Attention, GoesBackToPyTorchAsProductsEvenWithSymbolicLengths) {
  for (const char* length : {"260", "n"}) {
    const Graph graph = Parse(absl::StrReplaceAll(
        R"(symbol n in [2, 999] = 5
        graph(q: f32[1, 2, @S, 4], k: f32[1, 1, @S + 3, 4], bias: f32[@S + 3]) {
          out, sums = graphopt.attention(q, k, k, bias, is_causal=True)
          dq, dk, dv, db = graphopt.attention_backward(q, q, k, k, out, sums, bias, is_causal=True)
          return out, sums, dq, dk, dv, db })",
        {{"@S", length}}));
    Graph written = graph;
    for (const auto& [op, count] : Must(LowerFusedOps(written, BuiltinRules())).ops)
      EXPECT_THAT(op, ::testing::Not(HasSubstr("atten")));
    const TensorMap inputs = RandomInputs(graph, 1);
    ExpectClose(graph, RunOn(Device::kCpu, written, inputs), RunOn(Device::kCpu, graph, inputs));
  }
}

TEST(Attention, ComputesALargeMaskABlockAtATime) {
  const Graph graph = Parse(R"(graph(q: f64[1, 2, 750, 2], k: f64[1, 1, 760, 2]) {
    far = cast(sub(unsqueeze(arange(0, 750), 1), arange(0, 760)), f64)
    window = where(lt(far, 40), mul(far, -0.01), -inf)
    out, sums = _scaled_dot_product_flash_attention_for_cpu(q, k, k, 0.0, True, window)
    dq, dk, dv = _scaled_dot_product_flash_attention_for_cpu_backward(q, q, k, k, out, sums, 0.0,
                                                                      True, window)
    return out, dq, dk, dv })");
  const PlanSummary plan = Must(DescribePlan(graph, BuiltinRules(), {.device = Device::kCpu}));
  EXPECT_THAT(plan.steps, ::testing::Contains(::testing::Field(
                              &PlanSummary::Step::fallback, HasSubstr("128 queries at a time"))));
  EXPECT_EQ(std::ranges::count(plan.steps, "gemm", &PlanSummary::Step::kind), 0);
  ExpectLikeReference(Device::kCpu, graph);
}

}  // namespace
}  // namespace graphopt::test
