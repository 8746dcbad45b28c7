// Runs a bundle on the CPU, with one start of the threads for all its members.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/internal/bundle.h"
#include "kernels/internal/cpu/block_program.h"

namespace graphopt::cpu {

// Each member gives the same bits as it does in a BlockProgram of its own.
class BundleProgram {
 public:
  BundleProgram(const Bundle& bundle, Isa isa);

  // As in BlockProgram.
  int64_t ScratchBytes(int threads) const { return partial_bytes_ + threads * worker_bytes_; }
  void Run(std::span<void* const> buffers, std::byte* scratch, int threads) const;

 private:
  struct Member {
    size_t program;
    Ints offsets_bytes;
    int64_t first_partial_byte;
    // Its part of a line that threads divide evenly, in about the time of one element.
    int64_t start;
    int64_t end;
  };

  // The member's own buffers, written to `addresses`.
  std::span<void* const> Locate(size_t member, std::span<void* const> buffers,
                                std::byte* addresses) const;

  std::vector<BlockProgram> programs_;  // one for each size
  std::vector<Member> members_;
  int64_t partial_bytes_ = 0;
  int64_t address_bytes_;  // at the start of a worker's memory
  int64_t worker_bytes_ = 0;
};

}  // namespace graphopt::cpu
