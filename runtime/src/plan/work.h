// What one step does, and what a back end makes of that.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ir/internal/ops/products.h"
#include "ir/internal/support/status.h"
#include "kernels/internal/bundle.h"
#include "kernels/internal/kernel.h"
#include "kernels/internal/routine.h"
#include "runtime/src/plan/attention.h"
#include "runtime/src/plan/convolution.h"

namespace graphopt {

// Of the memory that graphopt places itself. cuBLASLt's workspace needs this much.
inline constexpr int64_t kBufferAlignment = 256;
// Of a tensor that a caller lends on a GPU: the widest word that a kernel moves.
inline constexpr int64_t kLentAlignment = 16;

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

    bool operator==(const Operand&) const = default;
  };
  // One f32 for each operand, or for each row of a and each column of b. Or one for each block of
  // the sum, an e8m0 or an f32, laid out as block_scales.h says.
  enum class Scaling : uint8_t { kNone, kTensor, kRow, kMx, kBlockwise };
  enum class Activation : uint8_t { kNone, kRelu, kGeluTanh };
  // The positions of the step's buffers. The scales may be absent. Any bias, addend and offsets
  // follow.
  enum Buffer : uint8_t { kA, kB, kResult, kScaleA, kScaleB };

  int bias_buffer() const { return scaling == Scaling::kNone ? kScaleA : kScaleB + 1; }
  int addend_buffer() const { return bias_buffer() + (bias ? 1 : 0); }
  int offsets_buffer() const { return addend_buffer() + (addend ? 1 : 0); }
  int num_buffers() const { return offsets_buffer() + (cut == GroupCut::kNone ? 0 : 1); }

  bool ScalesInsideSum() const { return scaling >= Scaling::kMx; }
  // Of all matrices of the result together.
  int64_t result_rows() const { return cut == GroupCut::kRows ? m : batch * m; }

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
  // Whether every run reads the same b.
  bool constant_b = false;
  // For kBlockwise, of a and b: whether a scale is that of a tile, and not of a part of one line.
  std::array<bool, 2> tiled = {};
  // With kRows or kSum, the items of the batch are groups, whose ends are i32s in memory. Each has
  // its own rows of one a and one result, or its own terms of one a and one b.
  GroupCut cut = GroupCut::kNone;

  bool operator==(const Gemm&) const = default;
};

// A product whose result goes straight on through a kernel, whose columns are the result's. The
// kernel's buffers start with the product's. It loads the result, which is stored only if it stores
// that too.
struct Chain {
  std::variant<Gemm, Convolution> product;
  Kernel kernel;

  bool operator==(const Chain&) const = default;
};

// Copies a constant into a back end's own layout, which these numbers name.
struct Packing {
  Ints layout;

  bool operator==(const Packing&) const = default;
};

// A graphopt.opaque node, which the host runs. The buffers are its operands and then its results.
struct HostCall {
  int number = 0;  // among those nodes
  int num_operands = 0;

  bool operator==(const HostCall&) const = default;
};

// Fails the run if its one buffer, an i64, is the position of one of these checks.
struct Verdict {
  std::vector<std::string> messages;

  bool operator==(const Verdict&) const = default;
};

// Sets its one buffer to zeros.
struct Clearing {
  int64_t size_bytes = 0;

  bool operator==(const Clearing&) const = default;
};

// The reference device's steps have no description of their work.
using Work = std::variant<std::monostate, Kernel, Bundle, Gemm, Routine, Convolution, Chain,
                          Packing, Attention, HostCall, Verdict, Clearing>;

// Starts a step, given the work's buffers, then any scratch memory, then any zeroed memory. It is
// valid while its back end is, and one thread may use that back end's launchers at a time.
using Launcher = std::function<absl::Status(std::span<void* const>)>;

// Why a device's library does not do something. Empty if it does.
struct Refusal {
  std::string reason;
  // Nothing that is known of the library explains it.
  bool unforeseen = false;

  bool empty() const { return reason.empty(); }
};

struct Selection {
  struct Launch {
    Traffic traffic;
    Launcher start;
  };

  // Done once, with that buffer, the copy and any scratch memory. The launches then get the copy in
  // place of the buffer.
  struct Preparation {
    int buffer;
    Packing work;
    int64_t size_bytes;
    Launcher start;
  };

  // Each is a step of the plan. There are none if the work is refused.
  std::vector<Launch> launches = {};
  // Lent from the first launch to the last, and not initialized.
  int64_t scratch_bytes = 0;
  // Zero before each launch, which must leave it so.
  int64_t zeroed_bytes = 0;
  Refusal refusal = {};
  std::optional<Preparation> preparation = {};
};

// What the planner must know of a device.
class Target {
 public:
  virtual ~Target() = default;
  // It compiles nothing. A library that fails gives an error, and never a refusal.
  virtual absl::StatusOr<Selection> Select(const Work& work) = 0;
  // Whether few threads share a large cache. One of them can then pass twice over a long row, or
  // run a Chain, and convolutions want their channels last.
  virtual bool HasLargeCaches() const { return false; }

  // Select(), for a pass that tries several forms. The first error waits for TakeFailure().
  virtual Refusal Ask(const Work& work) {
    if (!failure_.ok()) return {};
    absl::StatusOr<Selection> selection = Select(work);
    failure_ = selection.status();
    return selection.ok() ? std::move(selection->refusal) : Refusal{};
  }
  absl::Status TakeFailure() { return std::exchange(failure_, {}); }

 private:
  absl::Status failure_;
};

}  // namespace graphopt
