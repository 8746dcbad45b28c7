// What the headers promise to threads. `tools/test.sh threads` runs this under ThreadSanitizer.
#include <functional>
#include <future>
#include <latch>
#include <mutex>

#include "graphopt/ir/sizes.h"
#include "ir/internal/formats/formats.h"
#include "tests/support/file_support.h"
#include "tests/support/random_graph.h"

namespace graphopt::test {
namespace {

constexpr int kThreads = 4;

// Starts all at once, so that they also meet in whatever is set up on first use.
void ExpectSameInThreads(const std::function<std::string(int)>& work) {
  std::latch start(kThreads);
  std::vector<std::future<std::string>> results;
  results.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    results.push_back(std::async(std::launch::async, [&, i] {
      start.arrive_and_wait();
      return work(i);
    }));
  }
  for (const auto& result : results) result.wait();
  for (int i = 0; i < kThreads; ++i) EXPECT_TRUE(results[i].get() == work(i)) << "thread " << i;
}

std::string AllBytes(const TensorMap& tensors) {
  std::string bytes;
  for (const auto& [name, tensor] : tensors) Append(bytes, name, BytesOf(tensor));
  return bytes;
}

TEST(Threads, RewriteWithOneRegistry) {
  ExpectSameInThreads([](int seed) {
    Graph graph = RandomGraph(seed, 300);
    Must(Optimize(graph, BuiltinRules()));
    return Body(graph);
  });
}

// Symbolic sizes are numbered in one table for the whole process.
TEST(Threads, LoadAndWriteSymbolicGraphs) {
  ExpectSameInThreads([](int thread) {
    Graph graph =
        LoadCase(Fixtures() / "cases" / (thread % 2 == 0 ? "symbolic_sizes" : "symbolic_images"));
    Must(Optimize(graph, BuiltinRules()));
    return Joined(Must(EncodeProto(graph)));
  });
}

class ThreadsOn : public DeviceTest {};

// The executables share the graph's weights, and each has its own state.
TEST_P(ThreadsOn, EachRunsItsOwnExecutableOfOneGraph) {
  Graph graph = Parse(R"(
    graph(x: f32[8, 4, 16, 16], w: f32[4, 4, 3, 3] = parameter("w"),
          v: f32[16, 16] = parameter("v"), total: f32[16] = buffer("total")) {
      y = softmax(mm(reshape(relu(conv2d(x, w, padding=[1, 1])), [512, 16]), v), 1)
      write total = add(total, sum(y, [0]))
      return cast(mul(y, 100.0), e4m3fn), cumsum(y, 0)
    })");
  const TensorMap weights = RandomInputs(graph, 9);
  for (int i = 1; i < 4; ++i) Must(graph.SetData(i, weights.at(graph.inputs()[i].name)));
  ExpectSameInThreads([&](int seed) {
    Executable executable =
        Must(Executable::Compile(graph, BuiltinRules(), {.device = GetParam(), .threads = 2}));
    return AllBytes(Must(executable.RunSteps(RandomInputs(graph, seed), 3)));
  });
}

// Results are read, and let go, while the next thread runs.
TEST_P(ThreadsOn, TakeTurnsWithOneExecutable) {
  const Graph graph = Parse(R"(
    symbol n in [1, 100] = 8
    graph(x: f32[n, 512]) { return softmax(gelu(x), 1) })");
  Executable executable = Must(Executable::Compile(graph, BuiltinRules(), {.device = GetParam()}));
  std::mutex turn;
  ExpectSameInThreads([&](int seed) {
    const TensorMap inputs = RandomInputs(Must(Specialize(graph, {{"n", 40 + seed % 2}})), seed);
    std::string bytes;
    for (int i = 0; i < 5; ++i) {
      std::unique_lock lock(turn);
      const TensorMap results = Must(executable.Run(inputs));
      lock.unlock();
      bytes += AllBytes(results);
    }
    return bytes;
  });
}

INSTANTIATE_TEST_SUITE_P(Devices, ThreadsOn,
                         ::testing::Values(Device::kReference, Device::kCpu, Device::kCudaEmu,
                                           Device::kCuda),
                         DeviceName);

}  // namespace
}  // namespace graphopt::test
