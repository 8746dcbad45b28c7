// The threads on which a call into oneDNN runs.
#pragma once

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <csignal>

namespace graphopt {

// How many of `wanted` threads OpenMP is sure to give a region that starts here.
inline int GrantedThreads(int wanted) {
  if (omp_in_parallel() != 0 || omp_get_max_active_levels() == 0) return 1;
  return std::min(wanted, omp_get_thread_limit());
}

// oneDNN divides its work among omp_get_max_threads() threads and waits for each, without asking
// how many came. While this lives, that many do come, of which there are GrantedThreads(wanted).
class LibraryThreads {
 public:
  explicit LibraryThreads(int wanted) {
    omp_set_dynamic(0);
    omp_set_num_threads(GrantedThreads(wanted));
  }
  LibraryThreads(const LibraryThreads&) = delete;
  LibraryThreads& operator=(const LibraryThreads&) = delete;
  ~LibraryThreads() {
    omp_set_num_threads(threads_before_);
    omp_set_dynamic(dynamic_before_);
  }

 private:
  const int threads_before_ = omp_get_max_threads();
  const int dynamic_before_ = omp_get_dynamic();
};

// oneDNN's f32 products point the stack pointer at a block of the heap, so a signal's handler would
// overwrite whatever lies before that. While this lives, signals wait or go to other threads.
// OpenMP's workers are left so, which saves waking them again.
class LibraryRun {
 public:
  explicit LibraryRun(int threads) : threads_(threads) {
    sigset_t held;
    sigfillset(&held);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS})
      sigdelset(&held, fault);
#pragma omp parallel
    pthread_sigmask(SIG_BLOCK, &held, omp_get_thread_num() == 0 ? &held_before_ : nullptr);
  }
  LibraryRun(const LibraryRun&) = delete;
  LibraryRun& operator=(const LibraryRun&) = delete;
  ~LibraryRun() { pthread_sigmask(SIG_SETMASK, &held_before_, nullptr); }

 private:
  const LibraryThreads threads_;
  sigset_t held_before_ = {};
};

}  // namespace graphopt
