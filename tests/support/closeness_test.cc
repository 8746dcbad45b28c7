// Faults that the tolerance of `verify` lets through, and ExpectClose() must not.
#include <gtest/gtest-spi.h>

#include <array>

#include "graphopt/runtime/verify.h"
#include "runtime/src/check/tolerance.h"
#include "runtime/src/plan/lowering.h"
#include "runtime/src/run/named_program.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

// 64 results of 1, of which the first `count` come out as `value`.
void CompareSpoiled(std::string_view result, int count, double value) {
  const Graph graph =
      Parse(Cat("graph(x: f32[64]) { y = exp(x) q = cast(y, e5m2) return ", result, " }"));
  const TensorMap expected = RunOn(Device::kReference, graph, {{"x", Tensor({DType::kF32, {64}})}});
  Tensor got = expected.at("output_0").Clone();
  for (int i = 0; i < count; ++i) got.SetFloat(i, value);
  ASSERT_LE(RelativeError(got, expected.at("output_0")),
            Tolerances(graph, false)[graph.outputs()[0].arg.value().index]);
  ExpectClose(graph, {{"output_0", got}}, expected);
}

constexpr std::array kAfterE5m2 = {"q", "cast(q, f32)", "graphopt.dequantize(q, 1.0, bf16)"};

TEST(Closeness, RefusesOneWrongElementIn64) {
  for (const char* result : kAfterE5m2) {
    for (const double wrong : {0.0, 0.75, 1.5})
      EXPECT_NONFATAL_FAILURE(CompareSpoiled(result, 1, wrong), "element 0 is");
  }
  EXPECT_NONFATAL_FAILURE(CompareSpoiled("sum(reshape(cast(q, f32), [64, 1]), [1])", 1, 1.5),
                          "element 0 is");
  EXPECT_NONFATAL_FAILURE(CompareSpoiled("cast(y, bf16)", 1, 1 + 0x1p-6), "element 0 is");
}

TEST(Closeness, LetsFewElementsFlipByAStep) {
  for (const char* result : kAfterE5m2) {
    CompareSpoiled(result, 1, 1.25);
    EXPECT_NONFATAL_FAILURE(CompareSpoiled(result, 8, 1.25), "too many elements");
  }
}

TEST(Closeness, AllowsForNarrowFp8Sums) {
  const Graph graph = Parse(R"(graph(a: e4m3fn[32, 1024], b: e4m3fn[32, 1024], s: f32[]) {
    y = _scaled_mm(a, t(b), s, s, out_dtype=f32)
    return y, cast(y, bf16), cast(y, e5m2) })");
  const TensorMap inputs = RandomInputs(graph, 1);
  const auto narrow = Must(NamedProgram::Make(
      Must(Lowered(graph, BuiltinRules(), Device::kCuda)), BuiltinRules(),
      Must(ChooseDevice({.device = Device::kReference}, true)), {.narrow_fp8_sums = true}));
  const TensorMap got = Must(narrow->Run(inputs));
  const TensorMap expected = RunOn(Device::kReference, graph, inputs);
  EXPECT_GT(RelativeError(got.at("output_0"), expected.at("output_0")), ToleranceOf(DType::kF32));
  ExpectClose(graph, got, expected, Must(TolerancesOfNarrowSums(graph, BuiltinRules(), inputs, 0)));
}

}  // namespace
}  // namespace graphopt::test
