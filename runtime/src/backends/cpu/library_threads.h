// The threads on which a call into oneDNN runs.
#pragma once

#include <omp.h>
#include <pthread.h>

#include <csignal>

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
