// Runs that repeat: CUDA graphs, and timing.
#include "graphopt/runtime/benchmark.h"
#include "kernels/internal/cuda/generator.h"
#include "runtime/src/backends/cuda/cuda_backend.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Kernels, a matmul and a convolution. It gives the number of runs so far, times its input.
constexpr std::string_view kCounting = R"(
  graph(count: f32[] = buffer("count"), x: f32[1, 1], w: f32[4, 4], image: f32[1, 1, 4]) {
    next = add(count, 1.0)
    write count = next
    return mul(x, next), mm(w, w), graphopt.conv(image, image, [1], [1], [1], 1)
  }
  data count "AAAAAA=="
)";

TEST(Replay, MakesASteadyStepOneCall) {
  const Graph graph = Parse(kCounting);
  std::vector<std::string> calls;
  const Emulated emulated(graph, {.calls = &calls});
  TensorMap inputs = RandomInputs(graph, 1);
  std::vector<std::vector<std::string>> by_step;
  Must(emulated.program->Run(
      inputs, 4, [&](int64_t, const TensorMap&) { by_step.push_back(std::exchange(calls, {})); }));
  EXPECT_THAT(by_step[0], ::testing::IsSupersetOf({"Launch", "Matmul", "Convolve"}));
  EXPECT_EQ(by_step[1].front(), "BeginCapture");
  EXPECT_THAT(by_step[2], ElementsAre("Replay", "Download", "Synchronize"));

  inputs["x"] = Tensor({DType::kF32, {1, 1}}, {10});
  EXPECT_EQ(emulated.Run(inputs).at("output_0").GetFloat(0), 50);
  EXPECT_THAT(calls, ::testing::AllOf(Contains("Replay"), ::testing::Not(Contains("Launch"))));
  EXPECT_THAT(emulated.program->summary().warnings, IsEmpty());
}

TEST(Replay, GivesUpWithAWarningIfTheCaptureIsSpoiled) {
  const std::unique_ptr<Backend> backend = cuda::MakeBackend(cuda::MakeEmulator({}));
  EXPECT_TRUE(backend->Record([] { return absl::OkStatus(); }));
  EXPECT_FALSE(backend->Record([&] { return backend->Finish(); }));
  EXPECT_FALSE(backend->Record([] { return absl::OkStatus(); }));
  EXPECT_THAT(backend->warnings(), ElementsAre("steps are launched one by one: Synchronize is not "
                                               "allowed during a capture"));
}

TEST(Replay, RecordsWithoutRunningAndFreezesArguments) {
  const std::unique_ptr<cuda::Seam> seam = cuda::MakeEmulator({});
  const std::string source =
      Cat(cuda::EmuPlatform(), cuda::Skeletons(),
          "GO_KERNEL(count, 1) { if (ThreadIndex() == 0) ++*static_cast<U8*>(args.at[0]); }");
  const auto kernels = Must(seam->Load(Must(seam->Compile(source)), {"count"}));
  std::array<uint8_t, 2> counts = {};
  const Memory held = Must(seam->Allocate(counts.size()));
  std::byte* const memory = held.get();
  Must(seam->Upload(memory, counts.data(), counts.size()));
  std::array<void*, 1> pointers = {memory};
  Must(seam->BeginCapture());
  Must(kernels[0]({}, pointers));
  const auto replay = Must(seam->EndCapture());
  pointers[0] = memory + 1;
  Must(replay());
  Must(replay());
  Must(seam->Download(counts.data(), memory, counts.size()));
  EXPECT_THAT(counts, ElementsAre(2, 0));

  Must(seam->BeginCapture());
  EXPECT_EQ(Message(seam->Allocate(1)), "Allocate is not allowed during a capture");
  EXPECT_FALSE(seam->EndCapture().ok());
}

class Repeats : public DeviceTest {};

TEST_P(Repeats, AdvanceTheStateOnceEach) {
  const Graph graph = Parse(kCounting);
  Executable executable = Compiled(graph, GetParam());
  for (int run = 1; run <= 4; ++run) {
    const TensorMap inputs = RandomInputs(graph, run);
    Graph expected = graph;
    Must(expected.SetData(0, Tensor({DType::kF32, {}}, {run - 1.0})));
    ExpectClose(graph, Must(executable.Run(inputs)), RunOn(Device::kReference, expected, inputs));
  }
  EXPECT_THAT(executable.plan().warnings, IsEmpty());
}

TEST_P(Repeats, AreTimedWholeAndByStep) {
  const Graph graph = Parse(kCounting);
  Executable executable = Compiled(graph, GetParam());
  EXPECT_THAT(Message(Benchmark(executable, {})), HasSubstr("is missing"));
  const BenchmarkResult result =
      Must(Benchmark(executable, RandomInputs(graph, 1), {.runs = 5, .per_step = true}));
  EXPECT_EQ(result.runs, 5);
  EXPECT_GT(result.whole.min_ms, 0);
  EXPECT_LE(result.whole.min_ms, result.whole.median_ms);
  EXPECT_EQ(result.steps.size(), executable.plan().steps.size());
  EXPECT_GT(result.copy.min_ms, 0);
  EXPECT_GT(Must(executable.GetState()).at("state.count").GetFloat(0), 2 * result.runs);
}

INSTANTIATE_TEST_SUITE_P(On, Repeats, EveryDevice(), DeviceName);

}  // namespace
}  // namespace graphopt::test
