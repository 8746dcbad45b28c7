#include "kernels/internal/cpu/bundle_program.h"

#include <omp.h>

#include <algorithm>
#include <map>

namespace graphopt::cpu {
namespace {

// To start on a member takes about as long as this many elements do.
constexpr int64_t kStartElements = 1024;
// Less work than this is over before other threads have woken.
constexpr int64_t kLeastSharedElements = int64_t{16} * 1024;

}  // namespace

BundleProgram::BundleProgram(const Bundle& bundle, Isa isa)
    : address_bytes_(RoundUp(bundle.kernel.num_buffers * int64_t{sizeof(void*)}, kLineBytes)) {
  std::map<int64_t, size_t> by_size;
  int64_t end = 0;
  for (const auto& [size, offsets_bytes] : bundle.members) {
    const auto [known, is_new] = by_size.try_emplace(size, programs_.size());
    if (is_new) {
      Kernel kernel = bundle.kernel;
      kernel.dims[0] = size;
      programs_.emplace_back(std::move(kernel), isa);
    }
    const BlockProgram& program = programs_[known->second];
    members_.push_back(
        {known->second, offsets_bytes, partial_bytes_, end, end + size + kStartElements});
    end = members_.back().end;
    partial_bytes_ += program.PartialBytes();
    worker_bytes_ = std::max(worker_bytes_, address_bytes_ + program.WorkerBytes());
  }
}

std::span<void* const> BundleProgram::Locate(size_t member, std::span<void* const> buffers,
                                             std::byte* addresses) const {
  const Ints& offsets = members_[member].offsets_bytes;
  const std::span own(reinterpret_cast<void**>(addresses), offsets.size());
  for (size_t i = 0; i < own.size(); ++i)
    own[i] = static_cast<std::byte*>(buffers[member * own.size() + i]) + offsets[i];
  return own;
}

void BundleProgram::Run(std::span<void* const> buffers, std::byte* scratch, int threads) const {
  const int64_t length = members_.back().end;
#pragma omp parallel num_threads(threads) if (length >= kLeastSharedElements)
  {
    const int thread = omp_get_thread_num();
    const int team = omp_get_num_threads();
    std::byte* addresses = scratch + partial_bytes_ + thread * worker_bytes_;
    std::byte* own = addresses + address_bytes_;
    const int64_t from = length * thread / team;
    const int64_t to = length * (thread + 1) / team;
    size_t i = std::ranges::upper_bound(members_, from, {}, &Member::end) - members_.begin();
    for (; i < members_.size() && members_[i].start < to; ++i) {
      const Member& member = members_[i];
      const BlockProgram& program = programs_[member.program];
      const int64_t item_length = CeilDiv(member.end - member.start, program.num_items());
      const auto item_at = [&](int64_t place) {
        if (place >= member.end) return program.num_items();
        return CeilDiv(std::max<int64_t>(place - member.start, 0), item_length);
      };
      program.RunItems(Locate(i, buffers, addresses), scratch + member.first_partial_byte, own,
                       item_at(from), item_at(to));
    }
    FinishStreaming();
    if (partial_bytes_ > 0) {
#pragma omp barrier
      for (i = thread; i < members_.size(); i += team) {
        programs_[members_[i].program].Finish(Locate(i, buffers, addresses),
                                              scratch + members_[i].first_partial_byte, own, 0, 1);
      }
    }
  }
}

}  // namespace graphopt::cpu
