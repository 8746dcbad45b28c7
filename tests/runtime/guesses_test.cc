// Kernels that go by a guess, and delayed scaling, whose hints are such guesses.
#include <algorithm>
#include <cmath>
#include <random>

#include "absl/strings/str_replace.h"
#include "graphopt/patterns/fp8.h"
#include "graphopt/runtime/verify.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

using Recipe = Fp8Options::Recipe;

bool IsSecondLaunch(const PlanSummary::Step& step) {
  return step.description.starts_with("again if the guess was wrong");
}

Graph Guessing(std::string_view source, std::string_view results) {
  return Parse(Cat(R"(graph(a: f32[130, 256], b: f32[130, 256], guess: f32[]) { x = )", source, R"(
    top = amax(abs(x))
    y = mul(x, where(eq(top, guess), guess, top))
    )",
                   results, " }"));
}

using Guesses = DeviceTest;

TEST_P(Guesses, NeverChangeAResult) {
  for (const char* source : {"alias(a)", "mul(a, b)", "sub(a, amax(a, [1], True))", "t(a)"}) {
    for (const char* results :
         {"return y", "return y, t(neg(y)), x, neg(top)", "return amax(y), amax(y, [1])",
          "return constant_pad_nd(y, [0, 3])", "write a = reshape(y, [130, 256]) return top",
          "write guess = top return y", "write b = neg(b) return y",
          "z = amax(y) return mul(y, where(eq(z, guess), guess, z))"}) {
      SCOPED_TRACE(Cat(source, "; ", results));
      const Graph graph = Guessing(source, results);
      TensorMap inputs = RandomInputs(graph, 1);
      const Tensor top =
          RunOn(Device::kReference, Guessing(source, "return top"), inputs)["output_0"];
      for (const double guess : {top.GetFloat(0), 0.25}) {
        inputs["guess"] = Tensor({DType::kF32, {}}, std::vector{guess});
        const TensorMap got = RunOn(GetParam(), graph, inputs);
        for (const auto& [name, tensor] : RunOn(Device::kReference, graph, inputs))
          EXPECT_TRUE(SameBytes(got.at(name), tensor)) << name << " by " << guess;
      }
    }
  }
}

TEST_P(Guesses, ThatAreRightCostOnePassAndALaunch) {
  constexpr int64_t kBytes = int64_t{130} * 256 * 4;
  const PlanSummary plan = Must(DescribePlan(Guessing("mul(a, b)", "return y, reciprocal(top)"),
                                             BuiltinRules(), {.device = GetParam()}));
  ASSERT_EQ(plan.steps.size(), 2);
  EXPECT_LT(plan.steps[0].bytes_read + plan.steps[0].bytes_written, 3.01 * kBytes);
  EXPECT_TRUE(IsSecondLaunch(plan.steps[1]));
  EXPECT_EQ(plan.steps[1].bytes_read, 8);
  EXPECT_EQ(plan.steps[1].bytes_written, 4);
}

Graph Mlp(std::string_view dtype) {
  return Parse(absl::StrReplaceAll(R"(
    graph(up: T[80, 64], down: T[48, 80], x: T[272, 64], tangent: T[272, 48]) {
      h = relu(linear(x, up))
      back = mm(tangent, down)
      return linear(h, down), mm(t(tangent), h), mm(back, up), mm(t(back), x)
    })",
                                   {{"T[", Cat(dtype, "[")}}));
}

Graph InFp8(Graph graph, Recipe recipe) {
  EXPECT_EQ(Must(ConvertToFp8(graph, {.recipe = recipe, .history_length = 16})).converted.size(),
            6);
  Must(Optimize(graph, BuiltinRules()));
  return graph;
}

TEST_P(Guesses, KeepDelayedScalingAsAccurateAsCurrentWhateverItsState) {
  Executable delayed = Compiled(InFp8(Mlp("f32"), Recipe::kDelayed), GetParam());
  Executable current = Compiled(InFp8(Mlp("f32"), Recipe::kCurrent), GetParam());
  EXPECT_EQ(std::ranges::count_if(delayed.plan().steps, IsSecondLaunch), 6);
  const TensorMap fresh = Must(delayed.GetState());
  std::mt19937 random(7);
  std::uniform_real_distribution<double> exponent(-12, 12);
  std::map<std::string, double> factors = {{"x", 1}, {"tangent", 1}};
  for (int step = 0; step < 24; ++step) {
    TensorMap inputs = RandomInputs(Mlp("f32"), step);
    for (auto& [name, factor] : factors) {
      // Small changes try the hints at the edge of what is good.
      factor =
          step % 3 == 0 ? std::pow(10, exponent(random)) : factor * std::exp2(exponent(random) / 3);
      Tensor& tensor = inputs[name];
      for (int64_t i = 0; i < tensor.numel(); ++i) tensor.SetFloat(i, tensor.GetFloat(i) * factor);
    }
    TensorMap state = step % 7 == 5 ? fresh : Must(delayed.GetState());
    if (step % 4 == 2)
      std::swap(state["state.fp8.up.input_scale"], state["state.fp8.down.grad_scale"]);
    Must(delayed.SetState(state));
    const TensorMap got = InF64(Must(delayed.Run(inputs)));
    const TensorMap peer = InF64(Must(current.Run(inputs)));
    for (const auto& [name, exact] : RunOn(Device::kCpu, Mlp("f64"), InF64(inputs))) {
      EXPECT_LE(RelativeError(got.at(name), exact), 1.5 * RelativeError(peer.at(name), exact))
          << name << " in step " << step;
      EXPECT_LT(RelativeError(got.at(name), exact), 0.125) << name << " in step " << step;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, Guesses, EveryBackend(), DeviceName);

}  // namespace
}  // namespace graphopt::test
