// The CUDA back end, and the two things that it can run on.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/src/backends/backend.h"
#include "runtime/src/backends/cuda/kernel_library.h"
#include "runtime/src/backends/cuda/seam.h"

namespace graphopt::cuda {

struct BackendOptions {
  // Whether f32 operands may be rounded to TF32.
  bool tf32_products = false;
  bool tf32_convolutions = false;
  // Whether a failed check is always a device assert. Otherwise the host waits for the verdict,
  // unless its stream is being captured.
  bool asserts = false;
  // Whether it is to serve the plans of many shapes.
  bool sizes_vary = false;
};
std::unique_ptr<Backend> MakeBackend(std::unique_ptr<Seam> seam,
                                     const BackendOptions& options = {});

// lt_problem.cc

LtProblem DescribeForLt(const Gemm& gemm);
LtOperands OperandsForLt(const Gemm& gemm, std::span<void* const> buffers);
// Which of cuBLASLt's documented rules the problem breaks, or an empty string. Its setters check
// none of them, and there is no heuristic to ask without a GPU.
std::string BrokenRule(const LtProblem& problem, int compute_capability);
// All that the heuristic is told, and so neither alpha nor beta.
std::string ProblemText(const LtProblem& problem);

// dnn_problem.cc

// cuDNN takes two or three spatial dims.
Convolution DescribeForDnn(Convolution convolution);
// Which of cuDNN's documented rules the problem breaks, or an empty string.
std::string BrokenRule(const Convolution& problem, int compute_capability);
std::string ProblemText(const Convolution& problem);
// For the emulator: sets the result among the three tensors, by the problem's definition.
void EvaluateByDefinition(const Convolution& problem, std::array<Tensor, 3>& tensors);

// module_loader.cc

absl::StatusOr<const Module*> LoadModule();
// FailedPrecondition, with the reason, if there is no GPU to use.
absl::StatusOr<std::unique_ptr<Seam>> OpenGpu();

// emulator/emulator.cc

struct EmulatorOptions {
  // One load or store of one thread. A `site` is a place in the kernel's text.
  struct Access {
    int64_t block;
    int thread;
    int site;
    bool write;
    uintptr_t address;
    size_t size_bytes;
  };

  int compute_capability = 90;
  int64_t memory_bytes = INT64_MAX;
  // Takes every call and does no work, so that size costs neither time nor memory.
  bool dry = false;
  // Sums FP8 products by NarrowFp8Sum(), and not in f64.
  bool narrow_fp8_sums = false;
  // As cuBLASLt's may, for all that its manual says.
  bool relu_drops_nan = false;
  // Runs blocks, warps and lanes from the last to the first.
  bool reversed = false;
  // If set, gets an entry for each launch and library call: the different bytes that each of its
  // loads and stores touched, added up.
  std::vector<Traffic>* traffic = nullptr;
  // If set, says which valid problems to refuse, as cuBLASLt's heuristic may.
  std::function<bool(const LtProblem&)> lacks_kernel = {};
  // If set, gets the name of each call of the seam that would reach CUDA.
  std::vector<std::string>* calls = nullptr;
  // If set, sees every access to device memory.
  std::function<void(const Access&)> watch = {};
};
std::unique_ptr<Seam> MakeEmulator(const EmulatorOptions& options);

}  // namespace graphopt::cuda
