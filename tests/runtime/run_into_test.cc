// Runs on the caller's memory and stream.
#include "graphopt/runtime/run_into.h"

#include <algorithm>

#include "runtime/src/backends/cuda/cuda_backend.h"
#include "runtime/src/run/host_memory.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

using ::testing::ElementsAre;

// Among its results are one value twice, an input, a weight, a state and an empty tensor.
constexpr std::string_view kMixed = R"(
  graph(count: f32[] = buffer("count"), one: f32[] = parameter("one"), x: f32[4, 4],
        rows: i64[2], none: f32[0]) {
    next = add(count, one)
    product = mm(x, mul(x, next))
    write count = next
    return product, product, x, one, index_select(product, 0, rows), neg(none)
  }
  data count "AAAAAA=="
  data one "AACAPw=="
)";

// A copy in memory that the emulator takes for the device's.
Tensor OnDevice(const Tensor& tensor, int offset = 0) {
  const std::shared_ptr<std::byte> memory =
      Must(AllocateOnHost(tensor.type().size_bytes() + offset));
  std::ranges::copy(tensor.bytes(), memory.get() + offset);
  return Tensor::Borrowing(tensor.type(), {memory, memory.get() + offset});
}

TEST(RunInto, GivesWhatRunGives) {
  const Graph graph = Parse(kMixed);
  for (const Device device : {Device::kReference, Device::kCpu, Device::kCudaEmu}) {
    SCOPED_TRACE(ToString(device));
    Executable plain = Compiled(graph, device);
    Executable lent = Compiled(graph, device);
    std::vector<std::pair<TensorMap, TensorMap>> kept;
    for (int run = 0; run < 6; ++run) {
      TensorMap inputs = RandomInputs(graph, run);
      inputs["rows"] = Tensor({DType::kI64, {2}}, {3, 0});
      auto& [got, expected] = kept.emplace_back(TensorMap(), Must(plain.Run(inputs)));
      if (run == 2) expected.erase("output_4");
      for (auto& [name, tensor] : inputs) tensor = OnDevice(tensor);
      for (const auto& [name, tensor] : expected) got[name] = OnDevice(Tensor(tensor.type()));
      const bool on_stream = device == Device::kCudaEmu && run % 2 == 0;
      Must(RunInto(lent, inputs, got, on_stream ? std::optional(CudaStream{}) : std::nullopt));
    }
    for (const auto& [got, expected] : kept) {
      for (const auto& [name, tensor] : expected)
        EXPECT_TRUE(SameBytes(got.at(name), tensor)) << name;
    }

    TensorMap inputs = RandomInputs(graph, 0);
    inputs["rows"] = Tensor({DType::kI64, {2}}, {4, 0});
    for (auto& [name, tensor] : inputs) tensor = OnDevice(tensor);
    TensorMap results;
    EXPECT_THAT(Message(RunInto(lent, inputs, results)), HasSubstr("out of"));
    EXPECT_THAT(Message(RunInto(lent, inputs, results, CudaStream{})),
                HasSubstr(device == Device::kCudaEmu ? "out of" : "take a stream"));
    inputs["x"] = OnDevice(inputs["x"], 8);
    if (device == Device::kCudaEmu) {
      EXPECT_THAT(Message(RunInto(lent, inputs, results, CudaStream{})), HasSubstr("aligned"));
    }
    results["output_0"] = Tensor({DType::kF32, {4}});
    EXPECT_EQ(Message(RunInto(lent, inputs, results)),
              "result 'output_0': expected f32[4, 4], found f32[4]");
    results = {{"other", Tensor({DType::kF32, {4}})}};
    EXPECT_EQ(Message(RunInto(lent, inputs, results)), "there is no result 'other'");
  }
}

TEST(RunInto, OnlyLaunchesOnACallersStream) {
  std::vector<std::string> calls;
  const Emulated emulated(Parse("graph(x: f32[1]) { return mul(x, 2.0) }"), {.calls = &calls});
  const TensorMap inputs = {{"x", OnDevice(Tensor({DType::kF32, {1}}, {3}), 16)}};
  TensorMap results = {{"output_0", OnDevice(Tensor({DType::kF32, {1}}))}};
  for (int run = 0; run < 3; ++run) {
    calls.clear();
    Must(emulated.program->RunInto(inputs, results, CudaStream{}));
    EXPECT_THAT(calls, ElementsAre("Launch"));
  }
  EXPECT_EQ(results["output_0"].GetFloat(0), 6);
}

TEST(RunInto, RefusesAResultThatOverlaps) {
  Graph graph =
      Parse(R"(graph(w: f32[4] = parameter("w"), x: f32[4]) { return add(w, x), neg(x) })");
  const TensorType type{DType::kF32, {4}};
  const Tensor weight(type);
  const Tensor x(type);
  const Tensor first(type);
  Must(graph.SetData(0, weight));
  Executable executable = Compiled(graph, Device::kCpu);
  for (const Tensor& second : {weight, x, first}) {
    TensorMap results = {{"output_0", first}, {"output_1", second}};
    EXPECT_THAT(Message(RunInto(executable, {{"x", x}}, results)), HasSubstr("overlap"));
  }
}

}  // namespace
}  // namespace graphopt::test
