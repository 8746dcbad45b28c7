// Runs a Multiplication on OpenMP's threads.
#pragma once

#include <cstddef>
#include <map>
#include <span>

#include "kernels/internal/cpu/block_program.h"
#include "runtime/src/backends/cpu/bf16_block.h"
#include "runtime/src/backends/cpu/multiplication.h"

namespace graphopt::cpu {

class ProductProgram {
 public:
  static absl::StatusOr<ProductProgram> Make(Multiplication problem, Isa isa, int threads);

  const Multiplication& problem() const { return problem_; }
  bool uses_library() const { return !blocks_.empty(); }
  // Once, before the first run.
  absl::Status Compile();

  // `scratch` is aligned to 64 bytes, and may hold anything.
  int64_t ScratchBytes() const;
  absl::Status Run(std::span<void* const> buffers, std::byte* scratch) const;

  // If this is not 0, what Pack() wrote takes the place of b among the buffers.
  int64_t PackedBytes() const;
  // Equal for two programs that pack the same b alike.
  Ints PackedLayout() const;
  void Pack(const std::byte* b, std::byte* packed, std::byte* scratch) const;

 private:
  template <typename Real>
  friend class ProductWorker;

  // Where each of a thread's arrays starts.
  struct Places {
    int64_t a;
    int64_t b;
    int64_t stored;   // an operand's block before it is widened
    int64_t widened;  // and before it is packed
    int64_t sums;
    int64_t unscaled;  // the sums of one block of depth
    int64_t scales;    // those of a task's columns, and then of a strip's rows
    int64_t rest;      // for oneDNN, the taps of a filter, or the finishing kernel
    int64_t end;
  };

  ProductProgram(Multiplication problem, Isa isa, int threads);
  void PlaceArrays();
  int64_t SharedBytes() const;
  int64_t SumBytes() const { return blocking_.size == 8 ? 8 : 4; }
  // Of the sums of a task that has so many columns.
  int64_t SumPitch(int64_t columns) const;
  // The rows that are multiplied for a strip that has so many.
  int64_t PaddedRows(int64_t rows) const;
  int64_t PackedItemBytes() const;

  Multiplication problem_;
  Isa isa_;
  Blocking blocking_;
  BlockProgram finish_;
  std::map<Bf16Block::Shape, Bf16Block> blocks_;
  Places places_ = {};
};

}  // namespace graphopt::cpu
