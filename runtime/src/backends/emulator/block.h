// Runs the threads of one CUDA block as fibers.
#pragma once

#include <ucontext.h>

#include <functional>
#include <vector>

#include "ir/internal/support/status.h"
#include "kernels/internal/cuda/emu_host.h"
#include "kernels/internal/cuda/geometry.h"

namespace graphopt::cuda {

// Each warp runs as far as it can before the next one starts, which is the order most likely to
// show a missing barrier.
class EmuBlock {
 public:
  EmuBlock(EmuHost& host, bool reversed);

  // Calls `body` once in each thread. Fails if some threads wait for others that never come.
  absl::Status Run(const std::function<void()>& body);

  // For the thread that is running.
  void Barrier();
  unsigned ShuffleXor(unsigned value, int mask);

 private:
  enum class State : uint8_t { kAtShuffle, kAtBarrier, kDone };
  struct Fiber {
    ucontext_t context;
    State state = State::kDone;
    unsigned offered = 0;
    int mask = 0;
    unsigned received = 0;
  };

  void MakeFiber(ucontext_t& context, char* stack);
  static void Enter(unsigned high, unsigned low);
  void Wait(State state);
  absl::Status RunWarp(int first);
  int InOrder(int index, int count) const { return reversed_ ? count - 1 - index : index; }

  EmuHost& host_;
  bool reversed_;
  const std::function<void()>* body_ = nullptr;
  ucontext_t scheduler_{};
  std::vector<Fiber> fibers_;
  std::vector<char> stacks_;
};

}  // namespace graphopt::cuda
