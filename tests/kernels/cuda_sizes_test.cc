// Sizes as the arguments of a launch: how often kernels are compiled, and what they give.
#include <algorithm>
#include <set>

#include "absl/numeric/int128.h"
#include "graphopt/ir/sizes.h"
#include "graphopt/runtime/verify.h"
#include "kernels/internal/cuda/generator.h"
#include "kernels/internal/cuda/specializer.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

using ::testing::ElementsAre;
using ::testing::Not;

Graph WithLength(int64_t example, std::string_view text) {
  return Parse(Cat("symbol n in [2, 20000] = ", example, "\n", text));
}

Graph AtLength(const Graph& graph, int64_t length) {
  return Must(Specialize(graph, {{"n", length}}));
}

// Runs each length after the example's, and gives those that loaded a new module.
std::vector<int64_t> LengthsThatCompile(const Graph& graph, const std::vector<int64_t>& lengths) {
  std::vector<std::string> calls;
  const Emulated emulated(graph, {.calls = &calls});
  std::vector<int64_t> compiling;
  for (const int64_t length : lengths) {
    SCOPED_TRACE(length);
    const Graph fixed = AtLength(graph, length);
    const TensorMap inputs = RandomInputs(fixed, length);
    calls.clear();
    ExpectClose(fixed, emulated.Run(inputs), RunOn(Device::kReference, fixed, inputs));
    if (std::ranges::count(calls, "Load") > 0) compiling.push_back(length);
  }
  return compiling;
}

// The length passes 100 and 128, which are constants of the graph too.
TEST(VaryingSizes, CompileOnlyForTheSecondOfManyGrowingLengths) {
  const Graph graph = WithLength(17, R"(
    graph(cache: bf16[2, n, 16], row: bf16[2, 1, 16], table: f32[20024], x: f32[3, n]) {
      masked = where(lt(mul(arange(0, n), 100), n), -inf, div(x, 128))
      return cat([cache, row], 1), neg(slice(table, 0, n, n+24)), softmax(masked, -1),
             mean(x, [1]), sum(cast(cache, f32), [1]), flip(x, [1])
    })");
  std::vector<int64_t> lengths(200);
  std::ranges::generate(lengths, [next = 18]() mutable { return next++; });
  lengths.insert(lengths.end(), {512, 1024, 1025});
  EXPECT_THAT(LengthsThatCompile(graph, lengths), ElementsAre(18));
}

TEST(VaryingSizes, CompileEveryLaunchOfSortsScansAndPutsAtOnce) {
  const Graph graph = WithLength(5, R"(graph(x: f32[2, n], y: f32[7, 2]) {
    return graphopt.argsort(x), graphopt.scan(x),
           graphopt.put(y, fmod(arange(0, n), 7), reshape(x, [n, 2]), 'sum') })");
  EXPECT_THAT(LengthsThatCompile(graph, {6, 7, 8, 9, 64, 257, 1100, 2500}), ElementsAre(6));
}

TEST(VaryingSizes, TransposeAndReduceBothWaysAtAnyLength) {
  const Graph graph = WithLength(33, R"(
    graph(d: f32[n, 64], x: f32[n, 64], m: f32[n, 1], r: f32[n, 1], g: f32[64], q: bf16[48, n]) {
      dx, dg, db = native_layer_norm_backward(d, x, [64], m, r, g, g, [True, True, True])
      return dx, dg, db, contiguous(t(q)), amax(q, [0])
    })");
  EXPECT_THAT(LengthsThatCompile(graph, {34, 17, 40, 64, 129, 600}), ElementsAre(34));
}

// Each length is the first of one program, whose code holds its numbers, and a later one of
// another.
TEST(VaryingSizes, GiveTheSameBitsWhateverRanBefore) {
  constexpr std::string_view kText = R"(graph(x: f32[3, n], y: f32[n, 5]) {
    return sum(x, [1]), softmax(x, -1), var(y), sum(y, [0]), graphopt.scan(x) })";
  const std::vector<int64_t> lengths = {2600, 4099};
  const Emulated first(WithLength(lengths[0], kText), {});
  const Emulated second(WithLength(lengths[1], kText), {});
  for (const int64_t length : lengths) {
    const TensorMap inputs = RandomInputs(AtLength(WithLength(2, kText), length), 1);
    const TensorMap expected = first.Run(inputs);
    for (const auto& [name, tensor] : second.Run(inputs))
      EXPECT_TRUE(SameBytes(tensor, expected.at(name))) << name << " of length " << length;
  }
}

// The code of each kernel in the plan of one length.
std::vector<std::string> TextsOf(cuda::Specializer& specializer, const Graph& graph,
                                 int64_t length) {
  Graph fixed = AtLength(graph, length);
  Must(Lower(fixed, BuiltinRules()));
  const std::unique_ptr<Backend> backend = cuda::MakeBackend(cuda::MakeEmulator({}));
  std::vector<std::string> texts;
  for (const Step& step : Must(MakePlan(fixed, *backend)).steps)
    texts.push_back(specializer.Of(std::get<Kernel>(step.work)).list.at(0).code.text);
  specializer.EndPlan();
  return texts;
}

TEST(VaryingSizes, LeaveTheKernelsWhoseNumbersStayAsTheyAre) {
  const Graph graph = WithLength(2, R"(graph(x: f32[n, 64], y: f32[5, 96], z: f32[7, 32]) {
    return softmax(x, -1), softmax(y, -1), softmax(z, -1) })");
  const auto takes_numbers = HasSubstr("args.Number");
  const auto holds_them = Not(takes_numbers);
  cuda::Specializer varying(true);
  EXPECT_THAT(TextsOf(varying, graph, 11), ElementsAre(holds_them, holds_them, holds_them));
  const std::vector<std::string> later = TextsOf(varying, graph, 12);
  EXPECT_THAT(later, ::testing::UnorderedElementsAre(takes_numbers, holds_them, holds_them));
  EXPECT_THAT(later, ::testing::Contains(::testing::AllOf(takes_numbers, HasSubstr("row * 64"))));

  cuda::Specializer fixed(false);
  TextsOf(fixed, graph, 11);
  EXPECT_THAT(TextsOf(fixed, graph, 12), ::testing::Each(holds_them));
}

// A compiler's exp of a literal may differ from the device's exp of an argument.
TEST(VaryingSizes, KeepTheCompilerFromEvaluatingApproximations) {
  const Graph graph = WithLength(2, "graph(x: f32[n]) { return mul(x, log(full([], n, f32))) }");
  cuda::Specializer varying(true);
  EXPECT_THAT(TextsOf(varying, graph, 11), ::testing::Contains(HasSubstr("Map<Log>(Hide(")));
}

TEST(VaryingSizes, NeedOnlyAFewKernelsForRowsOfAnyLength) {
  const Graph graph = WithLength(2, "graph(x: bf16[64, n]) { return softmax(x, -1) }");
  cuda::Specializer specializer(true);
  std::set<std::string> texts;
  for (int64_t length = 3; length <= 16384; length += length / 8 + 1) {
    for (const int64_t near : {length, RoundUp(length, 8)})
      texts.insert(TextsOf(specializer, graph, near).at(0));
  }
  // The first, and with one lane and with eight, rows that stay in registers and rows that do not.
  EXPECT_EQ(texts.size(), 5);
}

TEST(VaryingSizes, DivideByMultiplying) {
  for (const bool wide : {false, true}) {
    const int bits = wide ? 64 : 32;
    const uint64_t greatest = (uint64_t{1} << (bits - 1)) - 1;
    for (const uint64_t divisor : {uint64_t{1}, uint64_t{2}, uint64_t{7}, uint64_t{641},
                                   greatest / 2 + 1, greatest / 2 + 2, greatest}) {
      cuda::NumberWriter writer(0);
      writer.Divisor({static_cast<int64_t>(divisor), true}, wide);
      const std::vector<int64_t> words = writer.Finish("", 3).words;
      const uint64_t last = greatest / divisor * divisor;
      for (const uint64_t dividend :
           {uint64_t{0}, divisor - 1, divisor, last - 1, last, greatest}) {
        const absl::uint128 product = absl::uint128{dividend} * static_cast<uint64_t>(words[1]);
        EXPECT_EQ((absl::Uint128Low64(product >> bits) + dividend) >> words[2], dividend / divisor);
      }
    }
  }
}

TEST(VaryingSizes, StillLoadWideAndSpillNothing) {
#ifndef GRAPHOPT_HAVE_CUDA
  GTEST_SKIP() << "built without the CUDA Toolkit";
#endif
  const Graph graph = WithLength(2, R"(graph(x: bf16[4, n, n], y: bf16[3, n, 512]) {
    causal = ge(unsqueeze(arange(0, n), 1), arange(0, n))
    return softmax(where(causal, x, -inf), -1), contiguous(permute(y, [0, 2, 1])) })");
  cuda::Specializer specializer(true);
  TextsOf(specializer, graph, 2047);
  for (std::string text : TextsOf(specializer, graph, 2048)) {
    text.replace(text.find(cuda::kNoName), cuda::kNoName.size(), "general");
    const cuda::Module::Binary binary =
        Must(Must(cuda::LoadModule())->Compile(cuda::GpuPlatform() + cuda::Skeletons() + text, 90));
    EXPECT_THAT(binary.log, HasSubstr(" 0 bytes stack frame, 0 bytes spill stores"));
    EXPECT_THAT(binary.ptx, HasSubstr("ld.global.v4"));
    EXPECT_THAT(text, HasSubstr("args.By<U32>"));
  }
}

}  // namespace
}  // namespace graphopt::test
