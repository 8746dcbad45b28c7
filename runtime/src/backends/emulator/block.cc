#include "runtime/src/backends/emulator/block.h"

#include <algorithm>
#include <bit>
#include <span>

namespace graphopt::cuda {
namespace {

constexpr size_t kStackBytes = size_t{64} * 1024;

}  // namespace

// The fibers are made once, and go round for each block.
EmuBlock::EmuBlock(EmuHost& host, bool reversed)
    : host_(host),
      reversed_(reversed),
      fibers_(kBlockThreads),
      stacks_(kBlockThreads * kStackBytes) {
  for (size_t i = 0; i < fibers_.size(); ++i)
    MakeFiber(fibers_[i].context, &stacks_[i * kStackBytes]);
}

void EmuBlock::MakeFiber(ucontext_t& context, char* stack) {
  GO_CHECK(getcontext(&context) == 0);
  context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = kStackBytes};
  // makecontext passes only ints.
  const auto self = reinterpret_cast<uintptr_t>(this);
  makecontext(&context, reinterpret_cast<void (*)()>(Enter), 2, static_cast<unsigned>(self >> 32),
              static_cast<unsigned>(self));
}

void EmuBlock::Enter(unsigned high, unsigned low) {
  auto* block = std::bit_cast<EmuBlock*>(uintptr_t{high} << 32 | low);
  while (true) {
    (*block->body_)();
    block->Wait(State::kDone);
  }
}

void EmuBlock::Wait(State state) {
  Fiber& fiber = fibers_[host_.thread];
  fiber.state = state;
  swapcontext(&fiber.context, &scheduler_);
}

void EmuBlock::Barrier() { Wait(State::kAtBarrier); }

unsigned EmuBlock::ShuffleXor(unsigned value, int mask) {
  Fiber& fiber = fibers_[host_.thread];
  fiber.offered = value;
  fiber.mask = mask;
  Wait(State::kAtShuffle);
  return fiber.received;
}

// Until all its lanes are at a barrier or done.
absl::Status EmuBlock::RunWarp(int first) {
  const std::span<Fiber> lanes(&fibers_[first], kWarpThreads);
  while (true) {
    for (int i = 0; i < kWarpThreads; ++i) {
      host_.thread = first + InOrder(i, kWarpThreads);
      swapcontext(&scheduler_, &fibers_[host_.thread].context);
    }
    const auto shuffling = std::ranges::count(lanes, State::kAtShuffle, &Fiber::state);
    if (shuffling == 0) return absl::OkStatus();
    if (shuffling != kWarpThreads)
      return Internal("only ", shuffling, " lanes of a warp reach a shuffle");
    for (int i = 0; i < kWarpThreads; ++i)
      lanes[i].received = lanes[(i ^ lanes[i].mask) % kWarpThreads].offered;
  }
}

absl::Status EmuBlock::Run(const std::function<void()>& body) {
  constexpr int kWarps = kBlockThreads / kWarpThreads;
  body_ = &body;
  while (true) {
    for (int i = 0; i < kWarps; ++i) GO_RETURN_IF_ERROR(RunWarp(InOrder(i, kWarps) * kWarpThreads));
    const auto waiting = std::ranges::count(fibers_, State::kAtBarrier, &Fiber::state);
    if (waiting == 0) return absl::OkStatus();
    if (waiting != kBlockThreads)
      return Internal("only ", waiting, " threads of a block reach a barrier");
  }
}

}  // namespace graphopt::cuda
