// Which products ConvertToFp8() takes for linear layers, and what it reports.
#include "graphopt/patterns/fp8.h"
#include "ir/internal/ops/ops.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

using ::testing::ElementsAre;
using Recipe = Fp8Options::Recipe;

// A line for each product, the converted ones first.
std::vector<std::string> Converted(std::string_view text, const Fp8Options& options = {}) {
  Graph graph = Parse(text);
  const Fp8Report report = Must(ConvertToFp8(graph, options));
  Must(Verify(graph));
  std::vector<std::string> lines;
  lines.reserve(report.converted.size() + report.skipped.size());
  for (const Fp8Report::Product& product : report.converted) {
    lines.push_back(Cat(product.layer, " ", product.role, " ", product.a, " ", product.b,
                        product.padded ? " padded" : ""));
  }
  for (const Fp8Report::Product& product : report.skipped)
    lines.push_back(Cat(product.node, ": ", product.reason));
  return lines;
}

constexpr std::string_view kJoint = R"(
  graph(w: bf16[48, 32] = parameter("up.weight"), x: bf16[2, 8, 32], tangent_0: bf16[2, 8, 48]) {
    rows = view(x, [16, 32])
    y = mm(rows, t(w))
    g = view(neg(tangent_0), [16, 48])
    dx = mm(g, t(t(w)))
    dw = mm(t(g), rows)
    return y, dx, dw
  })";

TEST(Fp8Layers, GradientsAreE5m2WhereTheFormatIsHybrid) {
  const auto with_gradients_in = [](std::string_view type) {
    return ElementsAre("up forward e4m3fn[16, 32] e4m3fn[32, 48]",
                       Cat("up input_gradient ", type, "[16, 48] e4m3fn[48, 32]"),
                       Cat("up weight_gradient ", type, "[48, 16] e4m3fn[16, 32]"));
  };
  EXPECT_THAT(Converted(kJoint), with_gradients_in("e5m2"));
  EXPECT_THAT(Converted(kJoint, {Recipe::kDelayed}), with_gradients_in("e5m2"));
  EXPECT_THAT(Converted(kJoint, {Recipe::kRowwise}), with_gradients_in("e4m3fn"));
  EXPECT_THAT(Converted(kJoint, {Recipe::kCurrent, Fp8Options::Format::kE4m3}),
              with_gradients_in("e4m3fn"));
  EXPECT_THAT(Converted(kJoint, {Recipe::kRowwise, Fp8Options::Format::kHybrid}),
              with_gradients_in("e5m2"));
}

TEST(Fp8Layers, OnlyTheForwardProductAccumulatesFast) {
  Graph graph = Parse(kJoint);
  Must(ConvertToFp8(graph, {}));
  std::vector<bool> fast;
  for (const NodeId node : graph.nodes()) {
    if (OpOf(graph, node) == Op::kGemm)
      fast.push_back(graph.arg(node, gemm_arg::kFastAccum).flag());
  }
  EXPECT_THAT(fast, ElementsAre(true, false, false));
}

TEST(Fp8Layers, OneCastOfEachTensorServesAllThreeProducts) {
  Graph graph = Parse(kJoint);
  Must(ConvertToFp8(graph, {Recipe::kDelayed}));
  const Report report = Must(Optimize(graph, BuiltinRules()));
  EXPECT_EQ(report.ops.at("graphopt.quantize"), 3);
}

// Every size is the same, and the weights are plain inputs like the data.
TEST(Fp8Layers, LayersThatShareAnInputKeepTheirOwnGradients) {
  constexpr std::string_view kGraph = R"(
    graph(x: f32[16, 16], q: f32[16, 16], k: f32[16, 16], dq: f32[16, 16], dk: f32[16, 16]) {
      a = mm(x, t(q))
      b = mm(x, t(k))
      wq = mm(t(dq), x)
      wk = mm(t(x), dk)
      return a, b, wq, wk, add(mm(dq, q), mm(dk, k))
    })";
  EXPECT_THAT(Converted(kGraph, {.skip = {"q"}, .gradient_inputs = {"d?"}}),
              ElementsAre("k forward e4m3fn[16, 16] e4m3fn[16, 16]",
                          "k weight_gradient e4m3fn[16, 16] e5m2[16, 16]",
                          "k input_gradient e5m2[16, 16] e4m3fn[16, 16]",
                          "a: it matches 'q', which is to be skipped",
                          "wq: it matches 'q', which is to be skipped", HasSubstr("'q'")));
}

TEST(Fp8Layers, FindsWeightsInEverySpelling) {
  EXPECT_THAT(Converted(R"(
    graph(a: f32[16, 32] = parameter("cast.weight"), b: f16[32, 32] = parameter("packed"),
          c: f16[32, 16] = buffer("batched.weight"), d: f16[16, 32] = parameter("left.weight"),
          x: f16[3, 5, 32], v: f16[32]) {
      return linear(x, cast(a, f16)), matmul(x, slice(b, 1, 0, 16)), bmm(x, expand(c, [3, 32, 16])),
             mm(d, t(reshape(x, [15, 32]))), linear(v, mul(d, d))
    })"),
              ElementsAre("cast forward e4m3fn[15, 32] e4m3fn[32, 16]",
                          "packed forward e4m3fn[15, 32] e4m3fn[32, 16]",
                          "batched forward e4m3fn[15, 32] e4m3fn[32, 16]",
                          "left forward e4m3fn[16, 32] e4m3fn[32, 16] padded",
                          "left forward e4m3fn[1, 32] e4m3fn[32, 16]"));
}

// As AOTAutograd decomposes einsum("bsk,nk->bsn"), with no gradient for the input.
TEST(Fp8Layers, FindsALayerInBatchesOfOne) {
  EXPECT_THAT(Converted(R"(
    graph(w: f32[48, 32], x: f32[2, 8, 32], tangent: f32[2, 8, 48]) {
      rows = view(permute(unsqueeze(x, 3), [0, 1, 2, 3]), [1, 16, 32])
      turned = view(permute(view(w, [48, 32, 1, 1]), [1, 2, 0, 3]), [1, 32, 48])
      return bmm(rows, turned), bmm(transpose(rows, 1, 2), view(tangent, [1, 16, 48]))
    })"),
              ElementsAre("w forward e4m3fn[16, 32] e4m3fn[32, 48]",
                          "w weight_gradient e4m3fn[32, 16] e5m2[16, 48]"));
}

TEST(Fp8Layers, SaysWhyEachOtherProductIsLeft) {
  EXPECT_THAT(
      Converted(R"(
    graph(x: f32[2, 4, 4], w: f32[4, 4], d: f64[4, 4], q: e4m3fn[4, 4], s: f32[], e: f32[0, 4],
          turns: f32[4] = buffer("rotary"), tangent: f32[4, 4]) {
      scores = bmm(x, x)
      h = select(exp(x), 0, 0)
      gram = mm(h, t(h))
      angles = mm(unsqueeze(turns, 1), slice(h, 0, 0, 1))
      wide = mm(d, d)
      narrow = _scaled_mm(q, q, s, s)
      vector = matmul(w, turns)
      empty = mm(e, w)
      left = matmul(w, x)
      heads = einsum("bij,bjk->bik", [x, x])
      middle = einsum("bjs,nj->bns", [x, w])
      crossed = einsum("bij,jik->bk", [x, reshape(cat([x, x]), [4, 4, 4])])
      trace = einsum("ii,ik->k", [h, w])
      other = baddbmm(x, x, x)
      return scores, gram, angles, wide, narrow, vector, empty, left, heads, middle, crossed, trace,
             other
    })"),
      ElementsAre("scores: it multiplies two batches of matrices",
                  HasSubstr("gram: neither operand is a weight"),
                  HasSubstr("angles: neither operand is a weight"), "wide: it is in f64",
                  "narrow: it is in FP8 already", "vector: it multiplies by a vector",
                  "empty: it is empty", "left: its right operand is a batch of matrices",
                  "heads: it multiplies two batches of matrices",
                  HasSubstr("middle: its dims do not merge"),
                  HasSubstr("crossed: its dims do not merge"),
                  HasSubstr("trace: its dims do not merge"), "other: baddbmm is not converted"));
}

TEST(Fp8Layers, PositionsAndActivationsAreNoWeights) {
  const auto all_left = ::testing::Each(HasSubstr("neither operand is a weight"));
  EXPECT_THAT(Converted(R"(
    graph(turns: f32[16] = buffer("rotary"), all: i64[1, 8] = buffer("positions"), x: f32[4, 16],
          whole: i64[1, 8], real: f32[1, 8], counts: i32[8, 16]) {
      column = unsqueeze(turns, 1)
      return mm(column, cast(all, f32)), mm(column, cast(whole, f32)), mm(column, real),
             linear(exp(x), cast(counts, f32))
    })"),
              all_left);
  const auto left = HasSubstr("neither operand is a weight");
  EXPECT_THAT(Converted(R"(
    graph(w: f32[16, 16] = parameter("up.weight"), a: f32[16, 16], b: f32[16, 16], tangent: f32[]) {
      y = linear(a, w)
      return mm(y, t(b)), mm(t(a), y)
    })"),
              ElementsAre(HasSubstr("up forward"), left, left));
}

TEST(Fp8Layers, AComparisonWithTheMaximumPicksExceptInItsGradient) {
  EXPECT_THAT(Converted(R"(
    graph(a: f32[16, 32] = parameter("pooled"), b: f32[16, 32] = parameter("router"),
          x: f32[8, 32], tangent: f32[8, 1]) {
      h = linear(x, a)
      top = amax(h, [1], True)
      scores = linear(x, b)
      return top, mul(tangent, eq(h, top)), eq(scores, amax(scores, [1], True))
    })"),
              ElementsAre(HasSubstr("pooled forward"), HasSubstr("scores: its result picks")));
}

TEST(Fp8Layers, ARouterIsConvertedOnlyIfItIsNamed) {
  constexpr std::string_view kGraph = R"(
    graph(up: bf16[32, 32] = parameter("block.up.weight"), x: bf16[16, 32],
          router: bf16[16, 32] = parameter("block.router.weight"),
          head: bf16[4096, 32] = parameter("head.weight")) {
      h = add(linear(x, up), x)
      logits = linear(h, router)
      weights, experts = topk(softmax(cast(logits, f32), -1), 2)
      return weights, experts, argmax(linear(h, head), -1)
    })";
  const auto left_out = ElementsAre(HasSubstr("block.up forward"), HasSubstr("head forward"),
                                    HasSubstr("logits: its result picks experts"));
  EXPECT_THAT(Converted(kGraph), left_out);
  EXPECT_THAT(Converted(kGraph, {.only = {"block.*", "head"}}), left_out);
  EXPECT_THAT(Converted(kGraph, {.only = {"*", "*.router"}})[1], HasSubstr("block.router forward"));
}

TEST(Fp8Layers, ALayerThatA16BitModelComputesInF32KeepsAllItsProducts) {
  const auto in_f32 = HasSubstr("computes it in f32");
  EXPECT_THAT(Converted(R"(
    graph(w: bf16[16, 32] = parameter("gate.weight"), x: bf16[16, 32], tangent: f32[16, 16]) {
      rows = cast(x, f32)
      wide = cast(w, f32)
      return linear(rows, wide), mm(tangent, wide), mm(t(tangent), rows)
    })"),
              ElementsAre(in_f32, in_f32, in_f32));
  // As in a block without autocast.
  EXPECT_THAT(Converted(R"(
    graph(a: f32[16, 32] = parameter("a"), b: f32[16, 32] = parameter("b"), x: f32[16, 32]) {
      return linear(cast(x, bf16), cast(a, bf16)), linear(x, b)
    })"),
              ElementsAre(HasSubstr("a forward"), in_f32));
}

TEST(Fp8Layers, NeverMultipliesE5m2ByE5m2) {
  EXPECT_THAT(Converted(kJoint, {.gradient_inputs = {"x"}}).back(), HasSubstr("e5m2 by e5m2"));
}

TEST(Fp8Layers, AGraphExportedWithItsLossNeedsNoTangent) {
  Graph graph = Parse(R"(
    graph(w: f32[16, 16] = parameter("fc.weight"), x: f32[16, 16]) {
      y = mm(x, t(w))
      return sum(sin(y)), mm(t(cos(y)), x)
    })");
  graph.metadata() = {{"training", "true"}, {"torch.output.1.kind", "gradient_to_parameter"}};
  const Fp8Report report = Must(ConvertToFp8(graph, {}));
  ASSERT_EQ(report.converted.size(), 2);
  EXPECT_EQ(report.converted[0].a.dtype, DType::kE4M3FN);
  EXPECT_EQ(report.converted[1].a.dtype, DType::kE5M2);
  EXPECT_EQ(report.converted[1].b.dtype, DType::kE4M3FN);
}

TEST(Fp8Layers, FiltersByTheLayersOrTheWeightsName) {
  EXPECT_EQ(Converted(kJoint, {.only = {"up.weight"}}), Converted(kJoint));
  EXPECT_THAT(Converted(kJoint, {.only = {"up"}, .skip = {"u*"}}),
              ::testing::Each(HasSubstr("it matches 'u*'")));
  EXPECT_THAT(Converted("graph(x: f32[4, 16], a: f32[16, 16], b: f32[16, 16]) {"
                        "  y = linear(linear(x, a), b)\n return y }",
                        {.only = {"a"}}),
              ElementsAre(HasSubstr("a forward"), "y: it is not among the chosen layers"));
}

TEST(Fp8Layers, AnErrorLeavesTheGraphAsItWas) {
  Graph graph = Parse(kJoint);
  const std::string before = PrintGraph(graph);
  EXPECT_EQ(Message(ConvertToFp8(graph, {.skip = {"down"}})),
            "no layer matches 'down'; the graph has up");
  EXPECT_EQ(Message(ConvertToFp8(graph, {.gradient_inputs = {"dy"}})),
            "no input matches 'dy'; the graph takes x, tangent_0");
  EXPECT_THAT(Message(ConvertToFp8(graph, {.margin = -1})), HasSubstr("expected a margin"));
  EXPECT_THAT(Message(ConvertToFp8(graph, {.history_length = 0})), HasSubstr("history length"));
  EXPECT_EQ(PrintGraph(graph), before);
}

}  // namespace
}  // namespace graphopt::test
