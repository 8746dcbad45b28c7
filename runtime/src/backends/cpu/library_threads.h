// The number of threads that a call into oneDNN uses.
#pragma once

#include <omp.h>

namespace graphopt {

// oneDNN takes the calling thread's OpenMP setting, which this sets while it lives.
class LibraryThreads {
 public:
  explicit LibraryThreads(int threads) { omp_set_num_threads(threads); }
  LibraryThreads(const LibraryThreads&) = delete;
  LibraryThreads& operator=(const LibraryThreads&) = delete;
  ~LibraryThreads() { omp_set_num_threads(before_); }

 private:
  const int before_ = omp_get_max_threads();
};

}  // namespace graphopt
