// Planning and running graphs.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "graphopt/ir/graph.h"
#include "graphopt/ir/tensor.h"
#include "graphopt/patterns/optimize.h"
#include "graphopt/patterns/registry.h"

namespace graphopt {

// kAuto is kCuda where there is a GPU, and kCpu elsewhere. kCudaEmu runs the CUDA kernels on the
// host, slowly, to check them. kReference is plain scalar code, one node at a time.
enum class Device : uint8_t { kAuto, kCuda, kCudaEmu, kCpu, kReference };

std::string ToString(Device device);

struct RunOptions {
  Device device = Device::kAuto;
  // For kCpu. 0 means OpenMP's default.
  int threads = 0;
  // The GPU to plan for or to emulate when there is no real one: 90 is an H100.
  int compute_capability = 90;
  // Of random ops, such as dropout. A seed gives the same draws on every device.
  uint64_t seed = 0;
  // Whether a GPU may round the f32 operands of these to TF32, which keeps 10 bits of the fraction.
  bool tf32_products = false;
  bool tf32_convolutions = false;
};

struct PlanSummary {
  // One launch or library call.
  struct Step {
    // "kernel", "gemm", "library", "host", or "copy" if it only moves or fills data.
    std::string kind;
    std::string description;
    int64_t bytes_read = 0;
    int64_t bytes_written = 0;
    std::string fallback = {};  // if it does not run as the graph asks, how and why
    // Of a product, a convolution or attention: its multiplications and additions, and their type.
    double operations = 0;
    DType operand_dtype = DType::kF32;
  };

  Device device = Device::kReference;  // never kAuto
  std::string device_name;
  std::vector<Step> setup;  // on constants alone, so taken only once
  std::vector<Step> steps;
  int64_t peak_bytes = 0;
  // What went wrong so far that costs only time, such as a kernel cache that cannot be written.
  std::vector<std::string> warnings;
  // The fallback of each product or convolution that a GPU's library refused outright, although its
  // manual allows it.
  std::vector<std::string> refused;
  // Whether the GPU keeps only about 14 bits when it sums FP8 products, as sm_89 and sm_90 do.
  bool narrow_fp8_sums = false;
};

// The steps that a run would take, at the example sizes if they are symbolic. Needs no GPU, even
// for kCuda.
absl::StatusOr<PlanSummary> DescribePlan(const Graph& graph, const Registry& registry,
                                         const RunOptions& options = {});

class NamedProgram;

// A graph made ready to run, with its own copy of the buffers that it writes. One thread may use
// it at a time; compile one for each thread.
class Executable {
 public:
  // Lowers a copy of the graph with the registry's rules. It does not call Optimize(). With
  // symbolic sizes, each new shape of the inputs is planned when it first comes.
  static absl::StatusOr<Executable> Compile(const Graph& graph, const Registry& registry,
                                            const RunOptions& options = {});
  // The same, with first values, by name, for inputs that the graph writes. These inputs are then
  // state, like written weights, and runs do not take them. Their sizes must not be symbolic.
  static absl::StatusOr<Executable> CompileCarrying(const Graph& graph, const Registry& registry,
                                                    const TensorMap& carried,
                                                    const RunOptions& options = {});

  Executable(Executable&& other) noexcept;
  Executable& operator=(Executable&& other) noexcept;
  ~Executable();

  // Takes the user inputs, and any weight without data, by name, and changes none of them. Gives
  //   output_N      the N-th output, if it is a tensor
  //   state.TARGET  each buffer, and each other weight that was written, after the run
  //   input.NAME    each user input that was written
  // The next run starts from that state. Results stay as they are while the caller holds them.
  absl::StatusOr<TensorMap> Run(const TensorMap& inputs);
  // Runs `steps` times on the same inputs, and gives the last results. The inputs are copied to the
  // device once, and nothing else is copied back, except for `after_step`: it gets the number of
  // each step, from 1, and the outputs that have one element. After a step that fails a check, the
  // state is that of the step before.
  using StepCallback = std::function<void(int64_t step, const TensorMap& scalars)>;
  absl::StatusOr<TensorMap> RunSteps(const TensorMap& inputs, int64_t steps,
                                     const StepCallback& after_step = nullptr);

  // All that one run hands to the next: each weight that runs write, as state.TARGET, each
  // carried input, under the name of its result, and random.generator if the graph draws numbers.
  absl::StatusOr<TensorMap> GetState();
  // Takes what GetState() gave, on this or another device. After an error the state is unchanged.
  absl::Status SetState(const TensorMap& state);

  // Of the latest run, or before any, of the example sizes. Valid until the next run.
  const PlanSummary& plan() const;

 private:
  friend struct ExecutableInternals;
  explicit Executable(std::unique_ptr<NamedProgram> program);

  std::unique_ptr<NamedProgram> program_;
};

// For OptimizeOptions::evaluate_constants. It borrows the registry.
ConstantEvaluator FoldOnCpu(const Registry& registry);

// A tensor for each input that Run() needs. The same seed gives the same tensors.
TensorMap RandomInputs(const Graph& graph, uint64_t seed);

}  // namespace graphopt
