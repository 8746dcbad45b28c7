// Runs on the caller's memory and stream.
#include "graphopt/runtime/run_into.h"

#include <algorithm>

#include "runtime/src/backends/cuda/cuda_backend.h"
#include "runtime/src/run/host_memory.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

using ::testing::Contains;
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
    inputs["x"] = OnDevice(inputs["x"], 16);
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

TEST(RunInto, ReplaysForAddressesThatComeAgain) {
  const Graph graph = Parse("graph(x: f32[1]) { return mul(x, 2.0) }");
  std::vector<std::string> calls;
  const std::unique_ptr<Engine> engine = Emulated(graph, {.calls = &calls}).engine;
  std::vector<Tensor> inputs = {OnDevice(Tensor({DType::kF32, {1}}))};
  std::vector<Tensor> results(40);
  for (Tensor& result : results) result = OnDevice(inputs[0]);
  const auto run = [&](size_t result) {
    calls.clear();
    inputs[0].SetFloat(0, inputs[0].GetFloat(0) + 1);
    Must(engine->RunInto(inputs, {&results[result], 1}, CudaStream{}));
    EXPECT_EQ(results[result].GetFloat(0), 2 * inputs[0].GetFloat(0));
    return calls;
  };
  for (const size_t i : {0, 1})
    EXPECT_THAT(run(i), ElementsAre("EnterStream", "Launch", "LeaveStream"));
  for (const size_t i : {0, 1}) EXPECT_THAT(run(i), Contains("BeginCapture"));
  for (const size_t i : {0, 1})
    EXPECT_THAT(run(i), ElementsAre("EnterStream", "Replay", "LeaveStream"));

  for (size_t i = 0; i < 2 * results.size(); ++i) run(i / 2);
  EXPECT_THAT(run(results.size() - 1), Contains("Launch"));
  EXPECT_THAT(run(0), Contains("Replay"));
  EXPECT_THAT(engine->backend()->warnings(), ElementsAre(HasSubstr("addresses keep changing")));
}

}  // namespace
}  // namespace graphopt::test
