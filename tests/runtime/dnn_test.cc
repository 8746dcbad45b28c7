// Convolutions and attention in the libraries: cuDNN's graphs, and oneDNN's copies of weights.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_replace.h"
#include "runtime/src/backends/cuda/dnn_attention.h"
#include "runtime/src/backends/emulator/device.h"
#include "tests/support/run_support.h"
#include "tests/support/stand_in.h"

namespace graphopt::test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

struct Heads {
  std::string dtype = "bf16";
  int64_t queries = 24;
  int64_t keys = 40;
  int64_t kv_heads = 2;
  int64_t width = 16;
  std::string mask = "None";
  std::string lead = "None";
  bool backward = true;
};

// Two items of four heads. The masks hide some keys of each query, or all of the first query's.
Graph AttentionOn(const Heads& heads) {
  std::string text = R"(graph(q: @T[2, @Q, 4, @W], k: @T[2, @K, @G, @W], v: @T[2, @K, @G, 8],
                              d: @T[2, @Q, 4, 8], bias: @T[2, 1, @Q, @K], wide: f32[4, 1, @K]) {
    allowed = lt(arange(0, @K), unsqueeze(mul(arange(0, @Q), 2), 1))
    out, sums = graphopt.attend(q, k, v, @MASK, @LEAD) )";
  text += heads.backward
              ? R"(dq, dk, dv = graphopt.attend_backward(q, k, v, d, out, sums, @MASK, @LEAD)
                              return out, dq, dk, dv })"
              : "return out }";
  return Parse(absl::StrReplaceAll(text, {{"@T", heads.dtype},
                                          {"@Q", Cat(heads.queries)},
                                          {"@K", Cat(heads.keys)},
                                          {"@G", Cat(heads.kv_heads)},
                                          {"@W", Cat(heads.width)},
                                          {"@MASK", heads.mask},
                                          {"@LEAD", heads.lead}}));
}

std::vector<std::string> FallbacksOf(const PlanSummary& plan) {
  std::vector<std::string> fallbacks;
  for (const PlanSummary::Step& step : plan.steps) {
    if (!step.fallback.empty()) fallbacks.push_back(step.fallback);
  }
  return fallbacks;
}

class CudnnAttention : public DeviceTest {
 protected:
  static PlanSummary PlanOf(const Graph& graph) {
    return Must(DescribePlan(graph, BuiltinRules(), {.device = GetParam()}));
  }

  static void ExpectFused(const Graph& graph) {
    SCOPED_TRACE(PrintGraph(graph));
    Executable executable = Compiled(graph, GetParam());
    EXPECT_THAT(FallbacksOf(executable.plan()), IsEmpty());
    const TensorMap inputs = RandomInputs(graph, 1);
    const TensorMap got = Must(executable.Run(inputs));
    ExpectClose(graph, got, RunOn(Device::kReference, graph, inputs));
    for (const auto& [name, again] : Must(executable.Run(inputs)))
      EXPECT_TRUE(SameBytes(again, got.at(name))) << name;
  }
};

TEST_P(CudnnAttention, TakesSharedHeadsAndEachDiagonal) {
  ExpectFused(AttentionOn({.dtype = "f16", .kv_heads = 4}));
  for (const char* lead : {"0", "16", "3"}) ExpectFused(AttentionOn({.lead = lead}));
  ExpectFused(AttentionOn({.queries = 40, .keys = 24, .kv_heads = 1, .lead = "0"}));
  ExpectFused(AttentionOn({.lead = "0", .backward = false}));
}

TEST_P(CudnnAttention, TakesMasksEvenWhereTheyHideEveryKey) {
  ExpectFused(AttentionOn({.keys = 37, .mask = "bias"}));
  ExpectFused(AttentionOn({.mask = "wide", .lead = "16"}));
  ExpectFused(AttentionOn({.mask = "allowed"}));
}

TEST_P(CudnnAttention, Decodes) {
  for (const char* mask : {"None", "bias"})
    ExpectFused(AttentionOn({.queries = 1, .mask = mask, .backward = false}));
  ExpectFused(AttentionOn({.queries = 1, .lead = "17", .backward = false}));
}

// Several blocks of keys add to each query's gradient, which must not depend on their order.
TEST_P(CudnnAttention, ReadsOperandsWhereTheyLieAndRepeatsItsBits) {
  const Graph graph = Parse(R"(graph(packed: bf16[1, 130, 3, 1, 16], cache: bf16[1, 1, 400, 16]) {
    q = select(packed, 2, 1)
    k = permute(slice(cache, 2, 0, 300), [0, 2, 1, 3])
    out, sums = graphopt.attend(q, k, k)
    dq, dk, dv = graphopt.attend_backward(q, k, k, select(packed, 2, 2), out, sums)
    return out, dq, dk, dv })");
  EXPECT_EQ(PlanOf(graph).steps.size(), 2);
  ExpectFused(graph);
}

TEST_P(CudnnAttention, SaysWhatItCannotDo) {
  const std::vector<std::pair<Heads, std::string>> cases = {
      {{.dtype = "f32"}, "only f16 and bf16"},
      {{.width = 12}, "a multiple of 8"},
      {{.width = 264}, "up to 256"},
      {{.lead = "-2"}, "the first query"},
      {{.queries = 1}, "a single query"},
      {{.keys = 64, .mask = "bias"}, "an odd multiple of 64"}};
  for (const auto& [heads, reason] : cases) {
    const PlanSummary plan = PlanOf(AttentionOn(heads));
    EXPECT_THAT(FallbacksOf(plan), Contains(HasSubstr(reason)));
    EXPECT_THAT(plan.refused, IsEmpty());
  }
}

INSTANTIATE_TEST_SUITE_P(On, CudnnAttention, ::testing::Values(Device::kCudaEmu, Device::kCuda),
                         DeviceName);

Attention DenseBackward(int64_t length) {
  Attention attention{.backward = true,
                      .dtype = DType::kBF16,
                      .batch = 4,
                      .heads = 4,
                      .kv_heads = 2,
                      .queries = length,
                      .keys = length,
                      .width = 8,
                      .value_width = 8,
                      .mask = DType::kBF16};
  for (const Attention::Role role : Attention::kRoles) {
    const Attention::Dims shape = attention.ShapeOf(role);
    std::ranges::copy(StridedView::Dense({shape.begin(), shape.end()}).strides,
                      attention.layouts[role].strides.begin());
  }
  return attention;
}

TEST(Cudnn, GivesTheSameGradientsAFewHeadsAtATime) {
  const Attention attention = DenseBackward(8);
  const auto gradients = [&](int64_t parts) {
    std::vector<Tensor> tensors;
    for (const Attention::Role role : Attention::kRoles) {
      if (!attention.Has(role)) continue;
      const Attention::Dims shape = attention.ShapeOf(role);
      Tensor& tensor =
          tensors.emplace_back(TensorType{attention.DTypeOf(role), {shape.begin(), shape.end()}});
      for (int64_t i = 0; i < tensor.numel(); ++i) tensor.SetFloat(i, std::sin(i * (role + 1)));
    }
    const cuda::AttentionCalls calls =
        cuda::DescribeForDnn(attention, cuda::EstimatedWorkspaceBytes(attention) / parts);
    EXPECT_EQ(cuda::BrokenRule(calls, 90), "");
    EXPECT_EQ(calls.offset_bytes.size(), parts);
    for (const Ints& offsets : calls.offset_bytes) {
      std::vector<void*> buffers(offsets.size());
      for (size_t i = 0; i < offsets.size(); ++i) buffers[i] = tensors[i].data() + offsets[i];
      Must(cuda::EvaluateByDefinition(calls.problem, buffers, [](auto...) { return true; }));
    }
    return tensors;
  };
  for (const int64_t parts : {2, 4, 8})
    EXPECT_TRUE(std::ranges::equal(gradients(parts), gradients(1), SameBytes)) << parts;
  EXPECT_EQ(cuda::BrokenRule(cuda::DescribeForDnn(DenseBackward(8192)), 90), "");
  Attention longer = DenseBackward(32768);
  longer.mask.reset();
  EXPECT_THAT(cuda::BrokenRule(cuda::DescribeForDnn(longer), 90), HasSubstr("far more memory"));
}

TEST_F(StandIn, BoundsTheWorkspaceOfAttentionsGradient) {
  const Graph graph =
      Parse(R"(graph(q: bf16[2, 8192, 32, 128], k: bf16[2, 8192, 8, 128], sums: f32[2, 32, 8192]) {
    dq, dk, dv = graphopt.attend_backward(q, k, k, q, q, sums, None, 0)
    return dq, dk, dv })");
  const auto peak_bytes = [&](Device device) {
    const PlanSummary plan = Must(DescribePlan(graph, BuiltinRules(), {.device = device}));
    EXPECT_EQ(plan.steps.size(), 1);
    return static_cast<double>(plan.peak_bytes);
  };
  // One call for all heads would need over 8 GB.
  EXPECT_LT(peak_bytes(Device::kCuda), 3e9);
  EXPECT_NEAR(peak_bytes(Device::kCudaEmu) / peak_bytes(Device::kCuda), 1, 0.01);
  EXPECT_EQ(Count("cudnn_plans"), 0);
}

TEST_F(StandIn, UsesNoAttentionThatMishandlesARowWithoutKeys) {
  Set("masked_rows_nan");
  const Graph graph = AttentionOn({.mask = "allowed", .backward = false});
  const PlanSummary plan = Compiled(graph, Device::kCuda).plan();
  EXPECT_THAT(FallbacksOf(plan), ElementsAre(HasSubstr("where a mask hides every key")));
  EXPECT_THAT(plan.refused, IsEmpty());
  ExpectLikeReference(Device::kCuda, graph);
}

TEST_F(StandIn, WarnsOfAttentionThatCudnnRefuses) {
  Set("dry;refuse=cuDNN attention's gradient, causal from the end, query bf16\\[2, 4, 24, 16]*");
  const PlanSummary plan = Compiled(AttentionOn({.lead = "16"}), Device::kCuda).plan();
  EXPECT_THAT(plan.refused, ElementsAre(HasSubstr("cuDNN has no engine")));
  EXPECT_THAT(plan.warnings, ElementsAre(HasSubstr("cuDNN attention's gradient")));
  EXPECT_EQ(Count("cudnn_plans"), 1);
}

TEST_F(StandIn, ConvolvesInTf32OnlyIfItMay) {
  const Graph graph = Parse(R"(graph(x: f32[1, 64, 8, 8], w: f32[64, 64, 3, 3]) {
    return graphopt.conv(x, w, [1, 1], [1, 1], [1, 1], 1) })");
  const TensorMap inputs = RandomInputs(graph, 1);
  const Tensor exact = RunOn(Device::kCpu, graph, inputs).at("output_0");
  const auto error = [&](bool tf32) {
    Executable executable = Must(Executable::Compile(
        graph, BuiltinRules(), {.device = Device::kCuda, .tf32_convolutions = tf32}));
    return RelativeError(Must(executable.Run(inputs)).at("output_0"), exact);
  };
  EXPECT_LT(error(false), 1e-5);
  EXPECT_GT(error(true), 1e-4);
  EXPECT_LT(error(true), 1e-2);
}

}  // namespace
}  // namespace graphopt::test
