// Memory on the host that a call needs for a while, from where NumPy and PyTorch get theirs.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <utility>

namespace graphopt::python {

class HostScratch {
 public:
  HostScratch() = default;
  HostScratch(HostScratch&&) = default;
  HostScratch& operator=(HostScratch&&) = delete;
  ~HostScratch() { Release(); }

  // Null if there is no memory.
  void* Acquire(int64_t size_bytes) {
    if (Block& spare = Spare(); spare.memory && spare.size_bytes >= size_bytes) {
      block_ = std::move(spare);
    } else {
      block_.size_bytes = (size_bytes / kAlignment + 1) * kAlignment;
      block_.memory.reset(std::aligned_alloc(kAlignment, block_.size_bytes));
    }
    return block_.memory.get();
  }

  void Release() {
    if (block_.memory && block_.size_bytes <= kMostSpareBytes) Spare() = std::move(block_);
    block_.memory.reset();
  }

 private:
  static constexpr int64_t kAlignment = 256;
  static constexpr int64_t kMostSpareBytes = int64_t{256} * 1024;

  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  struct Block {
    std::unique_ptr<void, Free> memory;
    int64_t size_bytes = 0;
  };

  // A thread keeps one small block, since to free it takes as long as a tiny graph does.
  static Block& Spare() {
    thread_local Block spare;
    return spare;
  }

  Block block_;
};

}  // namespace graphopt::python
