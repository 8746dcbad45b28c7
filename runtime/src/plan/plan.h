// A plan: the launches and library calls of one run, and the memory that they use.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graphopt/ir/graph.h"
#include "graphopt/runtime/executable.h"
#include "ir/internal/support/status.h"
#include "kernels/internal/kernel.h"
#include "kernels/internal/routine.h"
#include "runtime/src/plan/convolution.h"

namespace graphopt {

// Every buffer starts at a multiple of this, which is what cuBLASLt likes best.
inline constexpr int64_t kBufferAlignment = 256;

// result[batch, m, n] = activation(alpha * (scale_a a[batch, m, k]) @ (scale_b b[batch, k, n]) +
// bias[n] + addend). The result and the addend are dense, and may be the same memory.
struct Gemm {
  // A batch of matrices, each with a stride of 1 along its rows or along its columns.
  struct Operand {
    DType dtype = DType::kF32;
    bool column_major = false;
    int64_t leading_stride = 1;
    int64_t batch_stride = 0;
    int64_t offset = 0;
  };
  // One f32 for each operand, one for each row of a and each column of b, or one e8m0 for each
  // block of the sum, laid out as block_scales.h says.
  enum class Scaling : uint8_t { kNone, kTensor, kRow, kBlock };
  enum class Activation : uint8_t { kNone, kRelu, kGeluTanh };
  // The positions of the step's buffers. The scales may be absent. Any bias and addend follow.
  enum Buffer : uint8_t { kA, kB, kResult, kScaleA, kScaleB };

  int bias_buffer() const { return scaling == Scaling::kNone ? kScaleA : kScaleB + 1; }
  int addend_buffer() const { return bias_buffer() + (bias ? 1 : 0); }

  int64_t batch = 1;
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  Operand a;
  Operand b;
  DType result = DType::kF32;
  Scaling scaling = Scaling::kNone;
  bool fast_accum = false;
  double alpha = 1;
  std::optional<DType> bias = {};
  std::optional<DType> addend = {};
  Activation activation = Activation::kNone;
};

using Work = std::variant<Kernel, Gemm, Routine, Convolution>;

struct Step {
  Work work;
  // The plan's buffer for each of the work's own. Scratch memory, if any, comes last.
  std::vector<int> buffers;
  std::vector<int> written;
  std::string description;
  std::string fallback = {};
  Traffic traffic = {};
};

struct Buffer {
  enum class Kind : uint8_t {
    kSupplied,   // an input that comes with each run
    kWeight,     // an input with data that no run writes
    kState,      // an input with data that runs write
    kResult,     // goes to the caller
    kConstant,   // computed during setup
    kTemporary,  // lives in the arena for a part of a run
    kInPlace,    // a new state that is written straight over the old
    kUnused,
  };

  Kind kind = Kind::kTemporary;
  int64_t size_bytes = 0;
  // For the first three kinds and kInPlace. Buffer number i belongs to input number i.
  int input = -1;
  // Where a temporary lies: in the arena, or else in the result that is buffer number `host`.
  int64_t offset = 0;
  int host = -1;
};

struct Plan {
  struct Result {
    int buffer;
    TensorType type;
  };

  std::vector<Buffer> buffers;
  std::vector<Step> setup;
  std::vector<Step> steps;
  std::vector<Result> results;  // in the order of the graph's Interface
  // The messages of the graph's checks. If there are any, one more result follows: an i64 that is
  // the position of the first that failed, or else their count.
  std::vector<std::string> checks;
  int64_t arena_bytes = 0;
  std::vector<std::string> refused;  // as in PlanSummary
};

// For each node that stands in for one that a library refused: what was done, and why.
using Fallbacks = std::map<NodeId, std::string>;

// Why a device's library does not do something. Empty if it does.
struct Refusal {
  std::string reason;
  // Nothing that is known of the library explains it.
  bool unforeseen = false;

  bool empty() const { return reason.empty(); }
};

struct Cost {
  Traffic traffic;
  int64_t scratch_bytes = 0;
};

// What the planner must know of a device.
class Target {
 public:
  virtual ~Target() = default;
  virtual Refusal Ask(const Gemm& gemm) = 0;
  virtual Refusal Ask(const Convolution& convolution) = 0;
  // The first time that a library failed, and so gave no true answer. No plan is made after that.
  virtual absl::Status failure() const = 0;
  // Whether few threads share a large cache, so that one of them can pass twice over a long row.
  virtual bool ReusesLongRows() const { return false; }
  virtual Cost CostOf(const Gemm& gemm) const = 0;
  virtual Cost CostOf(const Kernel& kernel) const = 0;
  // One for each stage, of which the last writes the result. All ask for the same scratch memory.
  virtual std::vector<Cost> CostOf(const Routine& routine) const = 0;
  virtual absl::StatusOr<Cost> CostOf(const Convolution& convolution) = 0;
};

// Whether a plan can be made for a node, given that it is left after lowering.
bool IsCoreOp(const Graph& graph, NodeId node);

// `graph` holds only core ops. Its checks, and the products and convolutions that the target cannot
// do, are first rewritten in it.
absl::StatusOr<Plan> MakePlan(Graph& graph, Target& target);

// Fills in all but the device.
PlanSummary Summarize(const Plan& plan);

}  // namespace graphopt
