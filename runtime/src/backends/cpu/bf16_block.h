// One thread's block of a bf16 product on oneDNN, which reaches AMX and AVX-512's bf16
// instructions. graphopt's own threads divide the work, so that oneDNN never counts on a team.
#pragma once

#include <oneapi/dnnl/dnnl.h>

#include <memory>

#include "ir/internal/support/status.h"
#include "kernels/internal/cpu/loops.h"

namespace graphopt::cpu {

// sums[rows, columns] = a[rows, depth] @ b, plus the old f32 sums if it `accumulates`. Those two
// are dense. b is [columns / kPanel, depth / 2, kPanel, 2]. Subnormal numbers count as zero.
class Bf16Block {
 public:
  static constexpr int64_t kPanel = 64;
  static constexpr int64_t kDepthStep = 32;

  struct Shape {
    int64_t rows;
    int64_t columns;
    int64_t depth;
    bool accumulates;

    auto operator<=>(const Shape&) const = default;
  };

  // Whether the processor has such instructions, and oneDNN a kernel for them.
  static bool IsAvailable(Isa isa);
  // Generates no code.
  static absl::StatusOr<Bf16Block> Choose(const Shape& shape);

  int64_t ScratchBytes() const;
  // Once, before the first run.
  absl::Status Compile();
  // Threads may run it at once, each with its own scratch memory.
  absl::Status Run(const void* a, const void* b, float* sums, void* scratch) const;

 private:
  std::shared_ptr<dnnl_engine> engine_;
  std::shared_ptr<dnnl_primitive_desc> choice_;
  std::shared_ptr<dnnl_primitive> primitive_;
};

}  // namespace graphopt::cpu
