#include "runtime/internal/audit.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "graphopt/ir/io.h"
#include "ir/internal/support/status.h"
#include "runtime/src/audit/advice.h"

namespace graphopt {
namespace {

using ::testing::ElementsAre;

constexpr auto kCurrentRecipe = static_cast<size_t>(Fp8Options::Recipe::kCurrent);

Audit AuditOfText(const std::string& text, int64_t steps = 1) {
  const Graph graph = ParseGraph(text).value();
  return AuditGraph(graph, Registry::Builtin(), RandomInputs(graph, 0), steps, kUsualAuditTolerance,
                    {.run = {.device = Device::kCpu}})
      .value();
}

// Nothing runs, so the sizes can be a real model's.
Audit PredictionFor(const std::string& text, const AuditOptions& options = {}) {
  Auditor auditor(Registry::Builtin(), options);
  const int instance = auditor.AddInstance(auditor.AddGraph(ParseGraph(text).value()).value());
  auditor.CountCall(instance, {}, 1);
  return auditor.Finish({{instance, {}}}, kUsualAuditTolerance).value();
}

TEST(Audit, PredictsExpertsByTheKernelsOfItsHost) {
  const Audit audit = PredictionFor(R"(
    graph(x: bf16[32768, 4096], ends: i32[8], w: bf16[8, 14336, 4096] = parameter("experts")) {
      return _grouped_mm(x, transpose(w, 1, 2), ends)
    })",
                                    {.host_multiplies_groups = true});
  const double plain = audit.layers[0].plain_seconds;
  const auto under = [&](Fp8Options::Recipe recipe) {
    return audit.layers[0].seconds[static_cast<size_t>(recipe)];
  };
  EXPECT_NEAR(plain, 2e-6 + 2.0 * 32768 * 14336 * 4096 / (0.7 * 989e12), 1e-9);
  EXPECT_DOUBLE_EQ(audit.plain_seconds, plain);
  EXPECT_GT(under(Fp8Options::Recipe::kRowwise), plain / 2);
  EXPECT_LT(under(Fp8Options::Recipe::kRowwise), plain * 0.75);
  EXPECT_GT(under(Fp8Options::Recipe::kBlockwise), plain);
  EXPECT_LT(under(Fp8Options::Recipe::kBlockwise), plain * 1.5);
}

TEST(Audit, PredictsFromOperationsAndAdvisesAgainstSmallLayers) {
  const Audit audit = PredictionFor(R"(
    graph(x: bf16[16384, 8192], y: bf16[16384, 64], big: bf16[8192, 8192] = parameter("big"),
          a: bf16[64, 64] = parameter("blocks.0.small"), b: bf16[64, 64] = parameter("blocks.1.small")) {
      return linear(x, big), linear(linear(y, a), b)
    })");
  EXPECT_NEAR(audit.layers[0].plain_seconds, 2e-6 + 2.0 * 16384 * 8192 * 8192 / (0.7 * 989e12),
              1e-9);
  EXPECT_GT(audit.layers[0].seconds[kCurrentRecipe], audit.layers[0].plain_seconds / 2);
  EXPECT_TRUE(audit.advice.gains);
  EXPECT_THAT(audit.advice.too_small, ElementsAre("blocks.0.small", "blocks.1.small"));
  EXPECT_THAT(audit.advice.skip, ElementsAre("blocks.*.small"));
}

TEST(Audit, SpellsOutNamesWhereAGlobWouldMatchMore) {
  Audit audit;
  audit.layers = {{"h.0.up"}, {"h.1.up"}, {"h.2.up"}, {"h.0.down"}, {"h.1.down"}};
  EXPECT_THAT(audit::AsGlobs(audit, {"h.0.up", "h.1.up", "h.0.down", "h.1.down"}),
              ElementsAre("h.0.up", "h.1.up", "h.*.down"));
}

TEST(Audit, FindsTheFirstOverflowAndPassesOverMasks) {
  const Audit audit = AuditOfText(R"(
    graph(x: f32[4, 4], top: f32[] = buffer("top")) {
      masked = masked_fill(x, gt(x, 0), -inf)
      grown = mul(top, 1e15) @ "model.py:7"
      write top = grown
      return add(masked, x), sub(grown, grown)
    }
    data top "AACAPw==")",
                                  4);
  const Audit::NonFinite found = audit.non_finite.value_or(Audit::NonFinite{});
  EXPECT_EQ(Cat(found.tensor, " ", found.source, " ", found.holds, " ", found.call),
            "grown model.py:7 inf 3");
}

TEST(Audit, PassesOverTheBranchThatIsNotTaken) {
  const Audit audit = AuditOfText(R"(
    graph(x: f32[8]) {
      return graphopt.cond(lt(amax(x), 100.0), abs(x), log(neg(abs(x))))
    })");
  EXPECT_FALSE(audit.non_finite.has_value());
}

TEST(Audit, MeasuresEachProductOfATrainingStep) {
  const Audit audit = AuditOfText(R"(
    graph(x: f32[40, 24], w: f32[20, 24] = parameter("layer.weight"), tangent: f32[40, 20]) {
      return linear(x, w), mm(tangent, w), mm(t(tangent), x)
    })");
  ASSERT_EQ(audit.layers.size(), 1);
  ASSERT_EQ(audit.layers[0].products.size(), 3);
  for (const Audit::Product& product : audit.layers[0].products) {
    for (const Audit::Outcome& outcome : product.outcomes)
      EXPECT_NEAR(outcome.error.value_or(0), 0.05, 0.02) << ToString(product.role);
  }
  EXPECT_EQ(audit.layers[0].products[2].outcomes[0].operands[0].part, "grad");
  EXPECT_FALSE(audit.advice.gains);
}

}  // namespace
}  // namespace graphopt
