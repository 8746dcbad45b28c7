// Host memory: aligned blocks of it, and whether the CPU's libraries will find enough.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>

#include "ir/internal/support/huge_pages.h"
#include "runtime/src/plan/plan.h"

namespace graphopt {

struct FreeMemory {
  void operator()(std::byte* memory) const { std::free(memory); }
};
using HostMemory = std::unique_ptr<std::byte, FreeMemory>;

// Not initialized.
inline absl::StatusOr<HostMemory> AllocateOnHost(int64_t size_bytes) {
  void* memory = std::aligned_alloc(kBufferAlignment, RoundUp(size_bytes + 1, kBufferAlignment));
  if (memory == nullptr)
    return absl::ResourceExhaustedError(Cat("out of memory for ", size_bytes, " bytes"));
  PreferHugePages(memory, size_bytes);
  return HostMemory(static_cast<std::byte*>(memory));
}

// libgomp ends the process if it cannot start a thread, and oneDNN crashes if it finds no memory
// for the code that it generates. These fail, before their first use, where a limit on the process
// or on overcommitting leaves too little.
absl::Status CheckRoomForThreads(int new_threads);
absl::Status CheckRoomForOneDnn();

}  // namespace graphopt
