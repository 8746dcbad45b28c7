// What the tests that plan and run graphs share.
#pragma once

#include <memory>
#include <vector>

#include "runtime/src/backends/cuda/cuda_backend.h"
#include "runtime/src/run/named_program.h"
#include "tests/support/support.h"

namespace graphopt::test {

// The parameters of a DeviceTest: all devices, or those that are held against the reference.
inline auto EveryDevice() {
  return ::testing::Values(Device::kReference, Device::kCpu, Device::kCudaEmu, Device::kCuda);
}
inline auto EveryBackend() {
  return ::testing::Values(Device::kCpu, Device::kCudaEmu, Device::kCuda);
}

// $GRAPHOPT_SEEDS, which asks for a longer run, or else `usual`.
int NumSeeds(int usual);

// Also checks that a second pass does nothing.
Graph Optimized(Graph graph, const OptimizeOptions& options = {});
Executable Compiled(const Graph& graph, Device device, uint64_t seed = 0);
// Read and written, by the steps of one run.
int64_t BytesMoved(const PlanSummary& plan);

// ExpectClose() against the reference device, by default on random inputs.
void ExpectLikeReference(Device device, const Graph& graph);
void ExpectLikeReference(Device device, const Graph& graph, const TensorMap& inputs);

bool SameBytes(const Tensor& a, const Tensor& b);
Tensor InF64(const Tensor& tensor);
TensorMap InF64(TensorMap tensors);

// The graph, lowered and planned, on an emulator that a test can watch.
struct Emulated {
  Emulated(const Graph& graph, const cuda::EmulatorOptions& options);

  // Gives every result, by its name.
  TensorMap Run(const TensorMap& inputs) const;

  std::unique_ptr<NamedProgram> program;
  const Plan& plan;  // of the example sizes
};

}  // namespace graphopt::test
