// The library gives ResourceExhausted, and neither throws nor ends the process.
#include <fstream>

#include "graphopt/runtime/run_into.h"
#include "graphopt/runtime/verify.h"
#include "tests/support/file_support.h"
#include "tests/support/process_support.h"

namespace graphopt::test {
namespace {

constexpr size_t kMiB = 1 << 20;

size_t MappedBytes() {
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * ::sysconf(_SC_PAGESIZE);
}

class WithoutMemory : public FolderTest {
 protected:
  void SetUp() override {
    FolderTest::SetUp();
    if (MappedBytes() > size_t{1} << 40)
      GTEST_SKIP() << "a sanitizer ends the process when an allocation fails";
  }

  // Lets `work` map only `room_bytes` more.
  template <typename Work>
  static void ExpectExhausted(size_t room_bytes, const Work& work) {
    const absl::Status status = WithLimit(RLIMIT_AS, MappedBytes() + room_bytes, work);
    EXPECT_TRUE(absl::IsResourceExhausted(status)) << status;
    EXPECT_THAT(Message(status), HasSubstr("out of memory"));
  }

  static absl::Status CompileAndRun(const Graph& graph, const TensorMap& inputs,
                                    const RunOptions& options) {
    GO_ASSIGN_OR_RETURN(Executable executable, Executable::Compile(graph, BuiltinRules(), options));
    return executable.Run(inputs).status();
  }
};

TEST_F(WithoutMemory, ARunFailsOnEveryDevice) {
  const Graph graph = Parse("graph(x: f32[1]) { return relu(expand(x, [4000000000])) }");
  const TensorMap inputs = RandomInputs(graph, 1);
  for (const Device device : {Device::kReference, Device::kCpu, Device::kCudaEmu})
    ExpectExhausted(1024 * kMiB, [&] { return CompileAndRun(graph, inputs, {.device = device}); });
  ExpectExhausted(1024 * kMiB, [&] {
    TensorMap results;
    GO_ASSIGN_OR_RETURN(Executable executable,
                        Executable::Compile(graph, BuiltinRules(), {.device = Device::kReference}));
    return RunInto(executable, inputs, results);
  });
  ExpectExhausted(1024 * kMiB,
                  [&] { return VerifyRewrites(graph, BuiltinRules(), inputs, {}).status(); });
}

TEST_F(WithoutMemory, ForItsThreadsARunFails) {
  const Graph graph = Parse("graph(x: f32[1000000]) { return relu(x) }");
  const TensorMap inputs = RandomInputs(graph, 1);
  ExpectExhausted(256 * kMiB, [&] {
    return CompileAndRun(graph, inputs, {.device = Device::kCpu, .threads = 1000});
  });
}

TEST_F(WithoutMemory, ARunLeavesTheStateAsItWas) {
  Graph graph = Parse(R"(
    graph(total: f32[300, 300] = buffer("total"), x: f32[300, 300]) {
      next = add(total, 1)
      write total = next
      return exp(mm(next, x))
    })");
  Must(graph.SetData(0, Tensor({DType::kF32, {300, 300}})));
  const TensorMap inputs = RandomInputs(graph, 1);
  for (const Device device : {Device::kReference, Device::kCpu}) {
    Executable executable =
        Must(Executable::Compile(graph, BuiltinRules(), {.device = device, .threads = 1}));
    bool ran = false;
    for (size_t room_bytes = kMiB; !ran && room_bytes <= 1024 * kMiB; room_bytes *= 2) {
      ran = WithLimit(RLIMIT_AS, MappedBytes() + room_bytes, [&] {
              return executable.Run(inputs).status();
            }).ok();
      EXPECT_EQ(Must(executable.GetState()).at("state.total").GetFloat(0), ran ? 1 : 0)
          << room_bytes;
    }
    EXPECT_TRUE(ran);
  }
}

TEST_F(WithoutMemory, AGraphIsSavedWithoutACopyOfItsWeights) {
  Graph graph = Parse(R"(graph(w: u8[100000000] = buffer("w")) { return w })");
  Must(graph.SetData(0, Tensor({DType::kU8, {100'000'000}})));
  Must(WithLimit(RLIMIT_AS, MappedBytes() + 16 * kMiB,
                 [&] { return SaveGraph(graph, Path("m.pb")); }));
  EXPECT_GT(std::filesystem::file_size(Path("m.pb")), 100'000'000);
}

TEST_F(WithoutMemory, AnEndlessFileIsNotLoaded) {
  std::filesystem::create_symlink("/dev/zero", Path("m.pb"));
  ExpectExhausted(16 * kMiB, [&] { return LoadGraph(Path("m.pb")).status(); });
  ExpectExhausted(16 * kMiB, [&] { return LoadTensors(Path("m.pb")).status(); });
}

}  // namespace
}  // namespace graphopt::test
