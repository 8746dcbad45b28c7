// All calls into CUDA. A GPU and the emulator each implement them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graphopt/ir/types.h"
#include "ir/internal/support/status.h"
#include "runtime/src/backends/cuda/dnn_terms.h"
#include "runtime/src/plan/convolution.h"

namespace graphopt::cuda {

// One cuBLASLt call, in cuBLASLt's own terms, which are column-major:
// D = activation(alpha * op(scale_a A) op(scale_b B) + C + bias), with a bias for each row of D.
struct LtProblem {
  // No scales, or SCALAR_32F, OUTER_VEC_32F, VEC32_UE8M0 or VEC128_32F for both A and B.
  enum class ScaleMode : uint8_t { kNone, kScalar, kOuterVector, kBlocksOf32, kBlocksOf128 };
  // The relu keeps a NaN. The GELU is the approximation by tanh.
  enum class Activation : uint8_t { kNone, kRelu, kGelu };

  struct Matrix {
    DType dtype = DType::kF32;
    int64_t rows = 0;
    int64_t columns = 0;
    int64_t leading = 0;
    int64_t batch_stride = 0;
    bool transposed = false;
    // Of its address, in bytes: a power of two up to 256.
    uint32_t alignment = 16;
    // Whether it has BLK128x128_32F in place of VEC128_32F.
    bool tile_scales = false;

    bool operator==(const Matrix&) const = default;
  };

  Matrix a;
  Matrix b;
  Matrix d;
  int64_t batch = 1;
  ScaleMode scale_mode = ScaleMode::kNone;
  bool fast_accum = false;
  double alpha = 1;
  std::optional<DType> bias = {};
  // Otherwise beta is 0. C has the layout of D, and may be the same memory.
  std::optional<DType> c = {};
  Activation activation = Activation::kNone;
  // Whether f32 operands may be rounded to TF32.
  bool tf32 = false;

  bool operator==(const LtProblem&) const = default;
};

struct LtOperands {
  const void* a = nullptr;
  const void* b = nullptr;
  void* d = nullptr;
  const void* scale_a = nullptr;
  const void* scale_b = nullptr;
  const void* bias = nullptr;
  const void* c = nullptr;
  void* workspace = nullptr;
};

inline constexpr std::string_view kReluDropsNan = "cuBLASLt's relu drops NaN";

// A problem for which a library has chosen its kernel.
template <typename Operands>
struct LibraryCall {
  int64_t workspace_bytes = 0;
  std::function<absl::Status(Operands)> launch;
  // If set, it must be called before the first launch. It may take seconds, but only once.
  std::function<absl::Status()> compile = {};
};
using MatmulCall = LibraryCall<const LtOperands&>;
// It takes the step's buffers, and then the workspace if it needs any.
using DnnCall = LibraryCall<std::span<void* const>>;

struct LaunchShape {
  int64_t blocks = 1;
  int shared_bytes = 0;
};

// The kernel gets the words by value, as one array.
using KernelCall = std::function<absl::Status(LaunchShape, std::span<void* const> words)>;

// Work is queued in order, on the stream that is in use. The functions that it gives out are valid
// while it is.
class Seam {
 public:
  virtual ~Seam() = default;

  virtual std::string name() const = 0;
  // 90 for an H100.
  virtual int compute_capability() const = 0;
  // Decides which platform text a module's source starts with.
  virtual bool is_gpu() const = 0;

  // Freeing it waits for the work that is queued.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int64_t size_bytes) = 0;
  virtual absl::Status Upload(void* to, const void* from, size_t size_bytes) = 0;
  virtual absl::Status Download(void* to, const void* from, size_t size_bytes) = 0;
  virtual absl::Status Copy(void* to, const void* from, size_t size_bytes) = 0;
  virtual absl::Status Clear(void* to, size_t size_bytes) = 0;
  virtual absl::Status Synchronize() = 0;

  // The caller's cudaStream_t, or else one of the seam's own, which is made when first needed.
  virtual void UseStream(std::optional<void*> stream) = 0;
  virtual absl::StatusOr<void*> Stream() = 0;
  virtual absl::StatusOr<bool> IsCapturing() = 0;
  // What is queued after AwaitSignal() comes after what was queued before the latest Signal(), on
  // whichever streams. The host does not wait.
  virtual absl::Status Signal() = 0;
  virtual absl::Status AwaitSignal() = 0;
  // Tells the emulator which of the host's memory counts as the device's, in place of any before.
  virtual void Lend(std::span<const std::span<const std::byte>> /*memory*/) {}

  // Queues a note of the device's time.
  virtual absl::Status Mark() = 0;
  // Waits for the marks, gives the time from each to the next, and forgets them.
  virtual absl::StatusOr<std::vector<double>> TakeIntervalsMs() = 0;

  // Between these two, launches and library calls are recorded with their arguments, and not run.
  // No other call is allowed. A capture must be ended even if it failed. Gives what queues all that
  // work with one call.
  virtual absl::Status BeginCapture() = 0;
  virtual absl::StatusOr<std::function<absl::Status()>> EndCapture() = 0;

  // All but the source that Compile()'s result depends on: the compiler, its options and the GPU.
  virtual std::string toolchain() const = 0;
  virtual absl::StatusOr<std::string> Compile(const std::string& source) = 0;
  // Gives the kernels of these names. On a GPU the module stays loaded for good.
  virtual absl::StatusOr<std::vector<KernelCall>> Load(const std::string& binary,
                                                       const std::vector<std::string>& names) = 0;

  // Unimplemented means that the library has no kernel for the problem, and FailedPrecondition that
  // it cannot be used, for a known reason such as its age. Any other error is a failure.
  virtual absl::StatusOr<MatmulCall> PrepareMatmul(const LtProblem& problem) = 0;
  // The problem is in cuDNN's terms, as DescribeForDnn() gives it. Errors are as for a matmul,
  // and only deterministic algorithms count.
  virtual absl::StatusOr<DnnCall> PrepareConvolution(const Convolution& problem) = 0;
  // The same. A query that sees no key gets an output of zeros, and a sum of 0 or -inf.
  virtual absl::StatusOr<DnnCall> PrepareAttention(const Attention& problem) = 0;
};

// What libgraphopt_cuda.so offers. It is loaded on demand, because merely linking NVIDIA's
// libraries slows every start.
class Module {
 public:
  struct Binary {
    std::string cubin;
    std::string ptx;
    std::string log;  // with each kernel's registers and spills
  };

  virtual ~Module() = default;
  // Needs no GPU.
  virtual absl::StatusOr<Binary> Compile(const std::string& source,
                                         int compute_capability) const = 0;
  virtual absl::StatusOr<std::unique_ptr<Seam>> OpenGpu() const = 0;
};

// The module exports a function of this name that gives a const Module*. The suffix changes
// whenever this file or a problem's header does, so that a stale module is refused.
#define GO_CUDA_MODULE_ENTRY graphopt_cuda_module_9

}  // namespace graphopt::cuda
