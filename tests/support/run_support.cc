#include "tests/support/run_support.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace graphopt::test {

int NumSeeds(int usual) {
  const char* asked = std::getenv("GRAPHOPT_SEEDS");
  return asked != nullptr ? std::stoi(asked) : usual;
}

Graph Optimized(Graph graph, const OptimizeOptions& options) {
  Must(Optimize(graph, BuiltinRules(), options));
  EXPECT_THAT(Must(Optimize(graph, BuiltinRules(), options)).rules, ::testing::IsEmpty());
  return graph;
}

Executable Compiled(const Graph& graph, Device device, uint64_t seed) {
  return Must(Executable::Compile(graph, BuiltinRules(), {.device = device, .seed = seed}));
}

int64_t BytesMoved(const PlanSummary& plan) {
  int64_t bytes = 0;
  for (const PlanSummary::Step& step : plan.steps) bytes += step.bytes_read + step.bytes_written;
  return bytes;
}

void ExpectLikeReference(Device device, const Graph& graph) {
  ExpectLikeReference(device, graph, RandomInputs(graph, 1));
}

void ExpectLikeReference(Device device, const Graph& graph, const TensorMap& inputs) {
  ExpectClose(graph, RunOn(device, graph, inputs), RunOn(Device::kReference, graph, inputs),
              AllowancesOn(device, graph, inputs));
}

bool SameBytes(const Tensor& a, const Tensor& b) {
  return std::ranges::equal(a.bytes(), b.bytes());
}

Tensor InF64(const Tensor& tensor) {
  Tensor wide({DType::kF64, tensor.shape()});
  for (int64_t i = 0; i < tensor.numel(); ++i) wide.SetFloat(i, tensor.GetFloat(i));
  return wide;
}

TensorMap InF64(TensorMap tensors) {
  for (auto& [name, tensor] : tensors) tensor = InF64(tensor);
  return tensors;
}

Emulated::Emulated(const Graph& graph, const cuda::EmulatorOptions& options)
    : program(Must(NamedProgram::Make(graph, BuiltinRules(),
                                      {Device::kCudaEmu,
                                       cuda::MakeBackend(cuda::MakeEmulator(options),
                                                         {.sizes_vary = !SymbolsOf(graph).empty()}),
                                       ""}))),
      plan(program->plan()) {}

TensorMap Emulated::Run(const TensorMap& inputs) const { return Must(program->Run(inputs)); }

}  // namespace graphopt::test
