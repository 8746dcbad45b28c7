#include "runtime/src/run/host_memory.h"

#include <pthread.h>
#include <sys/mman.h>

namespace graphopt {
namespace {

constexpr size_t kMiB = 1 << 20;
// More than oneDNN 2.6 takes for the kernels of one product.
constexpr size_t kOneDnnBytes = 32 * kMiB;

size_t StackBytes() {
  pthread_attr_t defaults;
  pthread_attr_init(&defaults);
  size_t size_bytes = 0;
  pthread_attr_getstacksize(&defaults, &size_bytes);
  pthread_attr_destroy(&defaults);
  return size_bytes;
}

// No page is touched, so this takes address space only, and only for a moment.
absl::Status CheckRoom(size_t size_bytes, int new_threads) {
  // With a margin for each thread's guard page and first allocations.
  size_bytes += new_threads * (StackBytes() + kMiB);
  if (size_bytes == 0) return absl::OkStatus();
  void* memory = ::mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    return absl::ResourceExhaustedError(Cat("out of memory: the CPU's threads and libraries need ",
                                            size_bytes / kMiB, " MiB more"));
  }
  ::munmap(memory, size_bytes);
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckRoomForThreads(int new_threads) { return CheckRoom(0, new_threads); }

absl::Status CheckRoomForOneDnn() { return CheckRoom(kOneDnnBytes, 0); }

}  // namespace graphopt
