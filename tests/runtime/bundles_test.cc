// Lists of tensors, such as an optimizer's, take a few launches.
#include <numeric>

#include "absl/strings/str_replace.h"
#include "graphopt/runtime/verify.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

// The text once for each size, with the size for $N and its position for $I.
std::string ForEach(const Ints& sizes, std::string_view text) {
  std::string all;
  for (size_t i = 0; i < sizes.size(); ++i)
    all += absl::StrReplaceAll(std::string(text), {{"$I", Cat(i)}, {"$N", Cat(sizes[i])}});
  return all;
}

Ints Repeated(const Ints& sizes, int times) {
  Ints all;
  for (int i = 0; i < times; ++i) all.insert(all.end(), sizes.begin(), sizes.end());
  return all;
}

// With weight decay in the gradient, so that all three new tensors depend on the old parameter.
Graph ClippedAdam(const Ints& sizes) {
  std::string inputs =
      ForEach(sizes, "p$I: f32[$N], g$I: f32[$N], m$I: f32[$N], v$I: f32[$N], t$I: f32[], ");
  std::string norms = ForEach(sizes, "linalg_vector_norm(g$I), ");
  inputs.resize(inputs.size() - 2);
  norms.resize(norms.size() - 2);
  return Parse(Cat("graph(", inputs, ") {\n norm = linalg_vector_norm(stack([", norms, R"(]))
    clip = clamp(reciprocal(add(norm, 1e-6)), None, 1.0)
    )",
                   ForEach(sizes, R"(step$I = add(abs(t$I), 1)
    d$I = add(mul(g$I, clip), p$I, alpha=0.01)
    mean$I = lerp(m$I, d$I, 0.1)
    square$I = addcmul(mul(abs(v$I), 0.999), d$I, d$I, 0.001)
    )"),
                   ForEach(sizes, R"(root$I = div(sqrt(square$I), sqrt(rsub(pow(0.5, step$I), 1)))
    new$I = addcdiv(p$I, mean$I, add(root$I, 1e-3), -0.1)
    )"),
                   ForEach(sizes, R"(write p$I = new$I
    write m$I = mean$I
    write v$I = square$I
    write t$I = step$I
    )"),
                   "return norm }"));
}

PlanSummary PlanOn(Device device, const Graph& graph) {
  return Must(DescribePlan(graph, BuiltinRules(), {.device = device}));
}

using Bundles = DeviceTest;
INSTANTIATE_TEST_SUITE_P(All, Bundles, EveryBackend(), DeviceName);

TEST_P(Bundles, UpdateEachParameterInOnePassAndInPlace) {
  const Ints sizes = Repeated({768, 768 * 768, 3072, 768 * 3072 + 1}, 20);
  const PlanSummary plan = PlanOn(GetParam(), ClippedAdam(sizes));
  const auto bytes = static_cast<double>(4 * std::reduce(sizes.begin(), sizes.end()));
  EXPECT_LE(plan.steps.size(), 6);
  // The norm reads the gradient. The update reads four tensors, and writes three.
  EXPECT_LT(BytesMoved(plan), 8.01 * bytes);
  EXPECT_LT(plan.peak_bytes, 4.1 * bytes);
}

TEST_P(Bundles, GiveTheReferencesResults) {
  ExpectLikeReference(GetParam(), ClippedAdam(Repeated({1, 7, 64, 20001, 4096}, 3)));
}

TEST_P(Bundles, WriteThePiecesOfOneBuffer) {
  const Graph graph = Parse(R"(graph(a: f32[5000], b: f32[6002], c: f32[7000], d: f32[4100]) {
    return cat([neg(a), neg(b), neg(c), neg(d)]) })");
  // The last two start at addresses that are not aligned for vectors.
  EXPECT_EQ(PlanOn(GetParam(), graph).steps.size(), 3);
  ExpectLikeReference(GetParam(), graph);
}

TEST_P(Bundles, KeepApartKernelsThatDependOnEachOther) {
  for (const char* text : {R"(graph(a: f32[5000], b: f32[6000]) {
           x = sum(mul(a, select(b, 0, 0)))
           return sum(mul(b, x)) })",
                           R"(graph(a: f32[5000], b: f32[6000], s: f32[4]) {
           write a = mul(a, select(b, 0, 0))
           write b = mul(b, select(s, 0, 0))
           return })"}) {
    const Graph graph = Parse(text);
    EXPECT_EQ(PlanOn(GetParam(), graph).steps.size(), 2) << text;
    ExpectLikeReference(GetParam(), graph);
  }
}

TEST(BundlePlans, GoThroughChannelsLastTensorsInTheirOwnOrder) {
  const Graph graph = Parse(R"(graph(a: f32[40, 3, 3, 32], b: f32[50, 3, 3, 16]) {
    write a = permute(mul(permute(a, [0, 3, 1, 2]), 0.5), [0, 2, 3, 1])
    write b = permute(mul(permute(b, [0, 3, 1, 2]), 0.5), [0, 2, 3, 1])
    return })");
  EXPECT_EQ(PlanOn(Device::kCpu, graph).steps.size(), 1);
  ExpectLikeReference(Device::kCpu, graph);
}

TEST(BundlePlans, DoNotMakeLargeTemporariesBeforeTheyAreNeeded) {
  const Ints sizes(8, 1024);
  const Graph graph = Parse(Cat("graph(", ForEach(sizes, "w$I: f32[$N, $N], "),
                                "x: f32[1, 1024]) {\n", ForEach(sizes, "y$I = mm(x, tanh(w$I))\n"),
                                "return ", ForEach(sizes, "y$I, "), "x }"));
  EXPECT_LT(PlanOn(Device::kCpu, graph).peak_bytes, 9.5 * (4 << 20));
}

TEST(BundlePlans, GiveTheSameBitsOnAnyNumberOfThreads) {
  const Graph graph = ClippedAdam({30011, 5, 70001, 9000});
  const auto run = [&](int threads) {
    return Must(Must(Executable::Compile(graph, BuiltinRules(),
                                         {.device = Device::kCpu, .threads = threads}))
                    .Run(RandomInputs(graph, 1)));
  };
  const TensorMap expected = run(1);
  for (const auto& [name, tensor] : run(3))
    EXPECT_TRUE(SameBytes(tensor, expected.at(name))) << name;
}

}  // namespace
}  // namespace graphopt::test
