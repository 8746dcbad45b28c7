// A plan in the memory of a host, which also runs some of its steps.
#include "runtime/internal/guest.h"

#include <algorithm>
#include <map>

#include "ir/internal/ops/opaque.h"
#include "runtime/src/run/host_memory.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

// Its steps double their one f32 operand. It frees what it is given back, so a late use shows under
// the sanitizers.
class CountingHost final : public Host {
 public:
  CountingHost(const Graph& graph, Device device)
      : guest_(
            Must(Guest::Make(graph, BuiltinRules(),
                             {.run = {.device = device}, .keeping_calls = std::vector<bool>()}))),
        contract_(Must(guest_->PlanFor({}))) {}

  absl::StatusOr<void*> Allocate(int block) override {
    if (++allocations > most_allocations) return absl::ResourceExhaustedError("no more");
    const int64_t size_bytes = contract_->blocks[block].size_bytes;
    peak_bytes = std::max(peak_bytes, held_bytes += size_bytes);
    return (blocks_[block] = Must(AllocateOnHost(size_bytes))).get();
  }
  void Release(int block) override {
    if (blocks_.erase(block) > 0) held_bytes -= contract_->blocks[block].size_bytes;
  }

  // It hands over copies of the inputs.
  absl::StatusOr<std::vector<Tensor>> Run(const std::vector<Tensor>& inputs) {
    blocks_.clear();
    allocations = -std::ssize(inputs);
    held_bytes = peak_bytes = 0;
    Guest::Run run(*guest_, contract_, *this, std::nullopt);
    for (int i = 0; i < std::ssize(inputs); ++i) {
      run.Give(i, Must(Allocate(i)));
      std::ranges::copy(inputs[i].bytes(), blocks_[i].get());
    }
    while (true) {
      GO_ASSIGN_OR_RETURN(const int number, run.Advance());
      if (number < 0) break;
      const auto& [operands, results] = contract_->host_steps[number];
      const Tensor operand = Read(operands[0].block);
      auto* const doubled = static_cast<float*>(Must(Allocate(results[0].block)));
      for (int64_t i = 0; i < operand.numel(); ++i)
        doubled[i] = 2 * static_cast<float>(operand.GetFloat(i));
      run.Give(results[0].block, doubled);
    }
    std::vector<Tensor> outputs;
    outputs.reserve(contract_->outputs.size());
    for (const auto& [block, layout] : contract_->outputs) outputs.push_back(Read(block));
    return outputs;
  }

  Tensor Read(int block) const {
    Tensor tensor(contract_->blocks[block].layout->type);
    std::copy_n(blocks_.at(block).get(), tensor.bytes().size(), tensor.data());
    return tensor;
  }
  const PlanSummary& plan() const { return contract_->summary; }

  int64_t allocations = 0;
  int64_t most_allocations = INT64_MAX;
  int64_t held_bytes = 0;
  int64_t peak_bytes = 0;

 private:
  std::unique_ptr<Guest> guest_;
  std::shared_ptr<const Contract> contract_;
  std::map<int, HostMemory> blocks_;
};

// Each layer widens its input, narrows it again, and has the host double that.
Graph Layers(int count, int64_t rows, bool on_host) {
  Graph graph;
  ValueId x = Must(graph.AddInput("x", {DType::kF32, {rows, 4}}));
  const ValueId w = Must(graph.AddInput("w", {DType::kF32, {4, 64}}));
  for (int i = 0; i < count; ++i) {
    const ValueId wide = Must(graph.Add("tanh", {Must(graph.Add("mm", {x, w}))}));
    x = Must(graph.Add("mm", {wide, Must(graph.Add("t", {w}))}));
    x = on_host ? graph.result(Must(AddOpaque(
                      graph, {.target = "twice", .operands = {x}, .results = {graph.type(x)}})))
                : Must(graph.Add("mul", {x, 2.0}));
  }
  graph.AddOutput({x});
  graph.AddOutput({x});
  return graph;
}

class Guests : public DeviceTest {};

TEST_P(Guests, TakeHostStepsInOnePlan) {
  const Graph plain = Layers(2, 3, false);
  const TensorMap inputs = RandomInputs(plain, 1);
  CountingHost host(Layers(2, 3, true), GetParam());
  EXPECT_EQ(std::ranges::count(host.plan().steps, "host", &PlanSummary::Step::kind), 2);
  for (int run = 0; run < 2; ++run) {
    const std::vector<Tensor> outputs = Must(host.Run({inputs.at("x"), inputs.at("w")}));
    ExpectClose(plain, {{"output_0", outputs[0]}, {"output_1", outputs[1]}},
                RunOn(Device::kReference, plain, inputs));
  }
}

INSTANTIATE_TEST_SUITE_P(On, Guests, EveryDevice(), DeviceName);

TEST(Guest, HoldsNoMoreForManyLayersThanForFewAndNothingAfterwards) {
  constexpr int64_t kRows = 2048;
  std::vector<int64_t> peaks;
  for (const int count : {2, 12}) {
    const Graph graph = Layers(count, kRows, true);
    const TensorMap inputs = RandomInputs(graph, 1);
    CountingHost host(graph, Device::kCpu);
    Must(host.Run({inputs.at("x"), inputs.at("w")}));
    peaks.push_back(host.peak_bytes);
    EXPECT_EQ(host.held_bytes, 2 * kRows * 4 * 4);
    EXPECT_LE(host.peak_bytes, host.plan().peak_bytes);
  }
  EXPECT_LE(peaks[1], peaks[0]);
}

TEST(Guest, AllocatesAllBeforeItsFirstWrite) {
  const Graph graph = Parse(R"(graph(cache: f32[256, 256], row: f32[256]) {
    new = select_scatter(cache, row, 0, 7)
    write cache = new
    return tanh(mm(exp(mm(new, new)), new)), sum(new, [0]) })");
  const TensorMap inputs = RandomInputs(graph, 1);
  CountingHost host(graph, Device::kCpu);
  Must(host.Run({inputs.at("cache"), inputs.at("row")}));
  EXPECT_FALSE(SameBytes(host.Read(0), inputs.at("cache")));
  for (host.most_allocations = host.allocations - 1; host.most_allocations >= 0;
       --host.most_allocations) {
    EXPECT_EQ(Message(host.Run({inputs.at("cache"), inputs.at("row")})), "no more");
    EXPECT_TRUE(SameBytes(host.Read(0), inputs.at("cache")));
  }
}

TEST(Plans, ShareWhatIsDerivedFromWeights) {
  Graph graph = Parse(R"(symbol n in [1, 9] = 3
    graph(w: f32[32, 32] = parameter("w"), x: f32[n, 32]) { return mm(x, tanh(mm(w, w))) })");
  Must(graph.SetData(0, RandomInputs(graph, 1).at("w")));
  std::vector<std::string> calls;
  const Emulated emulated(graph, {.calls = &calls});
  EXPECT_EQ(std::ranges::count(calls, "Matmul"), 1);
  for (const int64_t rows : {5, 7}) {
    calls.clear();
    const TensorMap inputs = RandomInputs(Must(Specialize(graph, {{"n", rows}})), 1);
    ExpectClose(graph, emulated.Run(inputs), RunOn(Device::kReference, graph, inputs));
    EXPECT_EQ(std::ranges::count(calls, "Matmul"), 1);
    EXPECT_EQ(std::ranges::count(calls, "Upload"), 1);
  }
}

}  // namespace
}  // namespace graphopt::test
