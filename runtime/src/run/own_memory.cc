#include "runtime/src/run/own_memory.h"

#include <algorithm>
#include <utility>

namespace graphopt {

void OwnMemory::Begin(std::shared_ptr<const LoadedPlan> plan) {
  if (plan != plan_) last_addresses_.clear();
  plan_ = std::move(plan);
  addresses_ = plan_->addresses;
  memory_.resize(addresses_.size());
  sizes_.resize(addresses_.size());
}

absl::StatusOr<void*> OwnMemory::Allocate(int block) {
  if (addresses_[block] != nullptr) return addresses_[block];
  int64_t size_bytes = plan_->blocks[block].size_bytes;
  if (!memory_[block] || sizes_[block] < size_bytes) {
    // What has grown once may grow again, as a cache does with each token.
    if (std::exchange(memory_[block], nullptr))
      size_bytes = std::max(size_bytes, sizes_[block] + sizes_[block] / 8);
    GO_ASSIGN_OR_RETURN(memory_[block], program_.backend().Allocate(size_bytes));
    sizes_[block] = size_bytes;
  }
  return addresses_[block] = memory_[block].get();
}

absl::Status OwnMemory::Take(size_t first, size_t end, std::optional<CudaStream> stream) {
  return program_.Take(*plan_, first, end, addresses_, *this, stream);
}

absl::Status OwnMemory::TakeAll(std::optional<CudaStream> stream, bool judged) {
  Backend& backend = program_.backend();
  const std::vector<Step>& steps = plan_->plan.steps;
  for (const Plan::Exchange& exchange : plan_->plan.exchanges) {
    for (const int block : exchange.acquired) GO_RETURN_IF_ERROR(Allocate(block).status());
  }
  if (stream) {
    GO_RETURN_IF_ERROR(backend.KeepIfCaptured(memory_));
    GO_RETURN_IF_ERROR(backend.KeepIfCaptured(plan_->constants));
  }
  const bool repeats = !stream && addresses_ == last_addresses_;
  if (!repeats) {
    replays_ = {};
    last_addresses_ = stream ? std::vector<void*>{} : addresses_;
  }
  const auto take = [&](size_t first, size_t end, Backend::Action& replay) {
    if (first >= end) return absl::OkStatus();
    if (repeats && !replay) replay = backend.Record([&] { return Take(first, end); });
    return replay ? replay() : Take(first, end, stream);
  };
  const auto is_verdict = [](const Step& step) {
    return std::holds_alternative<Verdict>(step.work);
  };
  const size_t verdict = std::ranges::find_if(steps, is_verdict) - steps.begin();
  GO_RETURN_IF_ERROR(take(0, verdict, replays_[0]));
  if (judged) GO_RETURN_IF_ERROR(Take(verdict, verdict + 1, stream));
  return take(verdict + 1, steps.size(), replays_[1]);
}

}  // namespace graphopt
