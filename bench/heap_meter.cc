#include "bench/heap_meter.h"

#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <new>

namespace graphopt::bench {
namespace {

bool measuring = false;
int64_t held_bytes = 0;
int64_t peak_bytes = 0;

void Count(void* block, int sign) {
  if (!measuring) return;
  held_bytes += sign * static_cast<int64_t>(malloc_usable_size(block));
  peak_bytes = std::max(peak_bytes, held_bytes);
}

}  // namespace

int64_t PeakHeapBytes(absl::FunctionRef<void()> work) {
  held_bytes = peak_bytes = 0;
  measuring = true;
  work();
  measuring = false;
  return peak_bytes;
}

}  // namespace graphopt::bench

void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  void* block = std::malloc(std::max<size_t>(size, 1));
  graphopt::bench::Count(block, 1);
  return block;
}

void* operator new(size_t size) {
  void* block = operator new(size, std::nothrow);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}

// Inlined, it would look to GCC like free() on the result of new.
[[gnu::noinline]] void operator delete(void* block) noexcept {
  graphopt::bench::Count(block, -1);
  std::free(block);
}

void operator delete(void* block, size_t /*size*/) noexcept { operator delete(block); }
