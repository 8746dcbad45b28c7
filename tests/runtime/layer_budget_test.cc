// The launches and bytes of a decoder layer with the sizes of Llama-3-8B, planned for a GPU.
#include <algorithm>

#include "absl/strings/str_replace.h"
#include "graphopt/patterns/fp8.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

// Writes the layer in the ops that PyTorch records for it and its gradient. Each function gives the
// name of its result. Activations are [tokens, width].
class LayerText {
 public:
  explicit LayerText(int64_t tokens) : tokens_(tokens) {}

  Graph Training() {
    const std::string y = Forward(false);
    const std::string of_gated = Back("tangent", "gated", "down");
    const std::string of_up = Let("mul(", of_gated, ", silu(gate_out))");
    const std::string of_gate = Let("silu_backward(mul(", of_gated, ", up_out), gate_out)");
    const std::string of_second =
        Let("add(", Back(of_up, "second", "up"), ", ", Back(of_gate, "second", "gate"), ")");
    const std::string of_h = Let("add(tangent, ", NormBack(of_second, "second", "norm2"), ")");
    const std::string of_heads = Heads(Back(of_h, "mixed", "wo"));
    Append(body_, "dq, dk, dv = _scaled_dot_product_flash_attention_for_cpu_backward(", of_heads,
           ", q, k, v, out, sums, 0.0, True)\n");
    std::string of_first = Back(Tokens("dv"), "first", "wv");
    of_first = Let("add(", of_first, ", ", Back(Tokens(RotatedBack("dk", 8)), "first", "wk"), ")");
    of_first = Let("add(", of_first, ", ", Back(Tokens(RotatedBack("dq", 32)), "first", "wq"), ")");
    const std::string of_x = Let("add(", of_h, ", ", NormBack(of_first, "first", "norm1"), ")");
    return Finish("tangent: bf16[@N, 4096]", Cat(y, ", ", of_x, ", ", Join(gradients_)));
  }

  Graph Decoding() {
    const std::string y = Forward(true);
    body_ += "write keys = k\nwrite values = v\n";
    return Finish("keys: bf16[1, 8, 8192, 128], values: bf16[1, 8, 8192, 128], position: i64[1]",
                  y);
  }

 private:
  template <typename... Parts>
  std::string Name(const std::string& name, const Parts&... parts) {
    Append(body_, name, " = ", parts..., "\n");
    return name;
  }
  template <typename... Parts>
  std::string Let(const Parts&... parts) {
    return Name(Cat("t", ++count_), parts...);
  }

  std::string Linear(const std::string& x, const std::string& weight) {
    return Name(Cat(weight, "_out"), "mm(", x, ", t(", weight, "))");
  }
  std::string Back(const std::string& grad, const std::string& x, const std::string& weight) {
    gradients_.push_back(Let("mm(t(", grad, "), ", x, ")"));
    return Let("mm(", grad, ", ", weight, ")");
  }

  std::string Norm(const std::string& name, const std::string& x, const std::string& weight) {
    body_ += absl::StrReplaceAll(R"($_wide = cast(@X, f32)
      $_scale = rsqrt(add(mean(pow($_wide, 2), [-1], True), 1e-5))
      $_unit = cast(mul($_wide, $_scale), bf16)
    )",
                                 {{"$", name}, {"@X", x}});
    return Name(name, "mul(", weight, ", ", name, "_unit)");
  }
  std::string NormBack(const std::string& grad, const std::string& name,
                       const std::string& weight) {
    gradients_.push_back(Let("sum(mul(", grad, ", ", name, "_unit), [0])"));
    const std::string wide = Let("cast(mul(", grad, ", ", weight, "), f32)");
    return Let(absl::StrReplaceAll(
        "cast(add(mul(@G, $_scale), mul(div(mul(sum(mul(@G, $_wide), [-1], True), "
        "pow($_scale, 3)), -4096), $_wide)), bf16)",
        {{"$", name}, {"@G", wide}}));
  }

  std::string Heads(const std::string& x) {
    return Let("transpose(view(", x, ", [1, @N, -1, 128]), 1, 2)");
  }
  std::string Tokens(const std::string& x) {
    return Let("reshape(transpose(", x, ", 1, 2), [@N, -1])");
  }

  std::string Rotated(const std::string& x) {
    return Let(absl::StrReplaceAll(
        "add(mul($, cos), mul(cat([neg(slice($, 3, 64, 128)), slice($, 3, 0, 64)], -1), sin))",
        {{"$", x}}));
  }
  std::string RotatedBack(const std::string& grad, int heads) {
    return Let(absl::StrReplaceAll(
        R"(add(add(slice_backward(slice(mul($, sin), 3, 64, 128), @SHAPE, 3, 0, 64, 1),
                   slice_backward(neg(slice(mul($, sin), 3, 0, 64)), @SHAPE, 3, 64, 128, 1)),
               mul($, cos)))",
        {{"$", grad}, {"@SHAPE", Cat(Ints{1, heads, tokens_, 128})}}));
  }

  std::string Forward(bool cached) {
    Norm("first", "x", "norm1");
    const auto keep = [&](const std::string& name, const std::string& cache, const std::string& x) {
      Name(name,
           cached ? Cat("index_copy(", cache, ", 2, position, ", x, ")") : Cat("alias(", x, ")"));
    };
    Name("q", "alias(", Rotated(Heads(Linear("first", "wq"))), ")");
    keep("k", "keys", Rotated(Heads(Linear("first", "wk"))));
    keep("v", "values", Heads(Linear("first", "wv")));
    Append(body_, "out, sums = _scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, ",
           cached ? "False" : "True", ")\n");
    Name("mixed", "alias(", Tokens("out"), ")");
    Name("h", "add(x, ", Linear("mixed", "wo"), ")");
    Norm("second", "h", "norm2");
    Linear("second", "gate");
    Linear("second", "up");
    Name("gated", "mul(silu(gate_out), up_out)");
    return Let("add(h, ", Linear("gated", "down"), ")");
  }

  Graph Finish(std::string_view more_inputs, const std::string& results) const {
    return Parse(absl::StrReplaceAll(
        Cat(R"(graph(x: bf16[@N, 4096], cos: bf16[@N, 128], sin: bf16[@N, 128], norm1: bf16[4096],
            wq: bf16[4096, 4096], wk: bf16[1024, 4096], wv: bf16[1024, 4096], wo: bf16[4096, 4096],
            norm2: bf16[4096], gate: bf16[14336, 4096], up: bf16[14336, 4096],
            down: bf16[4096, 14336], )",
            more_inputs, ") {\n", body_, "return ", results, " }"),
        {{"@N", Cat(tokens_)}}));
  }

  int64_t tokens_;
  int count_ = 0;
  std::string body_;
  std::vector<std::string> gradients_;
};

// Also checks that nothing falls back.
PlanSummary PlanOfLayer(const Graph& graph) {
  PlanSummary plan =
      Must(DescribePlan(Optimized(graph), BuiltinRules(), {.device = Device::kCudaEmu}));
  for (const PlanSummary::Step& step : plan.steps) EXPECT_EQ(step.fallback, "") << step.description;
  return plan;
}

int64_t StepsOfKind(const PlanSummary& plan, std::string_view kind) {
  return std::ranges::count(plan.steps, kind, &PlanSummary::Step::kind);
}

TEST(LayerBudget, OfATrainingStep) {
  const PlanSummary plan = PlanOfLayer(LayerText(8192).Training());
  EXPECT_LE(plan.steps.size(), 45);
  EXPECT_LE(BytesMoved(plan), 11e9);
  EXPECT_EQ(StepsOfKind(plan, "copy"), 0);
  // Two norms, the gate and two rotary embeddings, in each pass.
  EXPECT_EQ(StepsOfKind(plan, "kernel"), 10);
}

TEST(LayerBudget, OfATrainingStepInFp8) {
  for (const auto recipe : {Fp8Options::Recipe::kDelayed, Fp8Options::Recipe::kBlockwise}) {
    Graph graph = Optimized(LayerText(8192).Training());
    const Fp8Report report = Must(ConvertToFp8(graph, {.recipe = recipe}));
    ASSERT_EQ(report.converted.size(), 21);
    const PlanSummary plan = PlanOfLayer(graph);
    EXPECT_LE(plan.steps.size(), 85) << ToString(recipe);
    EXPECT_LE(BytesMoved(plan), 11e9) << ToString(recipe);
  }
}

TEST(LayerBudget, OfDecodingOneToken) {
  const PlanSummary plan = PlanOfLayer(LayerText(1).Decoding());
  EXPECT_LE(plan.steps.size(), 15);
  EXPECT_LE(BytesMoved(plan), 0.5e9);
}

using RotaryEmbedding = DeviceTest;

TEST_P(RotaryEmbedding, IsOneKernelInWhicheverOrderItIsStored) {
  for (const char* result : {"y", "reshape(transpose(y, 1, 2), [10, 48])"}) {
    const Graph graph = Parse(Cat(R"(graph(p: bf16[2, 5, 48], cos: bf16[5, 16], sin: bf16[5, 16]) {
      x = transpose(view(p, [2, 5, 3, 16]), 1, 2)
      low, high = chunk(x, 2, -1)
      y = add(mul(x, cos), mul(cat([neg(high), low], -1), sin))
      return )",
                                  result, " }"));
    EXPECT_EQ(Must(DescribePlan(graph, BuiltinRules(), {.device = GetParam()})).steps.size(), 1);
    ExpectLikeReference(GetParam(), graph);
  }
}

INSTANTIATE_TEST_SUITE_P(On, RotaryEmbedding, EveryBackend(), DeviceName);

}  // namespace
}  // namespace graphopt::test
