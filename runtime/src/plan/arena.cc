#include "runtime/src/plan/arena.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <vector>

namespace graphopt {
namespace {

// A smaller result has too little room to be worth a search.
constexpr int64_t kLeastHostBytes = int64_t{1} << 20;

// Ranges of bytes, merged wherever they touch.
class Ranges {
 public:
  void Add(int64_t start, int64_t end) {
    auto next = starts_.lower_bound(start);
    for (; next != starts_.end() && next->second <= end; next = starts_.erase(next)) {
      start = std::min(start, next->second);
      end = std::max(end, next->first);
    }
    starts_.emplace_hint(next, end, start);
  }

  // The first place from `start` on where `size` bytes fit.
  int64_t FirstFree(int64_t start, int64_t size) const {
    for (auto next = starts_.upper_bound(start);
         next != starts_.end() && next->second < start + size; ++next) {
      start = next->first;
    }
    return start;
  }

 private:
  std::map<int64_t, int64_t> starts_;  // by end
};

// A segment tree over the steps. A search among its merged ranges, and not among the buffers, stays
// quick when training keeps thousands of values for its backward pass.
class Timeline {
 public:
  explicit Timeline(size_t steps) : leaves_(std::bit_ceil(steps)), spans_(2 * leaves_) {}

  // Gives the first place from `start` on that is free during those steps.
  int64_t Take(size_t first, size_t last, int64_t size, int64_t start) {
    std::vector<Span*> inside;
    std::vector<Span*> around;
    for (size_t low = first + leaves_, high = last + leaves_ + 1; low < high; low /= 2, high /= 2) {
      if (low % 2 == 1) inside.push_back(&spans_[low++]);
      if (high % 2 == 1) inside.push_back(&spans_[--high]);
    }
    for (const size_t step : {first, last}) {
      for (size_t span = step + leaves_; span > 0; span /= 2) around.push_back(&spans_[span]);
    }
    for (int64_t tried = -1; tried != start;) {
      tried = start;
      for (const Span* span : inside) start = span->at_some_step.FirstFree(start, size);
      for (const Span* span : around) start = span->throughout.FirstFree(start, size);
    }
    for (Span* span : inside) {
      span->throughout.Add(start, start + size);
      span->at_some_step.Add(start, start + size);
    }
    for (Span* span : around) span->at_some_step.Add(start, start + size);
    return start;
  }

 private:
  // What is taken during some steps, apart from what a longer span has throughout.
  struct Span {
    Ranges throughout;
    Ranges at_some_step;
  };

  size_t leaves_;
  std::vector<Span> spans_;
};

struct Life {
  size_t first = SIZE_MAX;
  size_t last = 0;
};

// Gives each buffer the first of those that it goes over in turn, and that one the life of all.
std::vector<int> ChainOverwrites(const std::vector<const Step*>& steps,
                                 const std::vector<Buffer>& buffers, std::vector<Life>& lives) {
  std::vector<int> owners(buffers.size());
  std::iota(owners.begin(), owners.end(), 0);
  const auto is_temporary = [&](int index) {
    return buffers[index].kind == Buffer::Kind::kTemporary;
  };
  for (size_t now = 0; now < steps.size(); ++now) {
    const Step& step = *steps[now];
    const auto* kernel = std::get_if<Kernel>(&step.work);
    if (kernel == nullptr) continue;
    for (const int fresh : step.written) {
      if (!is_temporary(fresh) || lives[fresh].first != now) continue;
      const auto old = std::ranges::find_if(step.buffers, [&](int one) {
        return is_temporary(one) && lives[one].first < now && lives[owners[one]].last == now &&
               buffers[one].size_bytes == buffers[fresh].size_bytes &&
               MayOverwrite(*kernel, step.buffers, one, fresh);
      });
      if (old == step.buffers.end() || lives[fresh].last == now) continue;
      owners[fresh] = owners[*old];
      lives[owners[fresh]].last = lives[fresh].last;
    }
  }
  return owners;
}

}  // namespace

bool MayOverwrite(const Kernel& kernel, const std::vector<int>& buffers, int old, int fresh) {
  const auto is = [&](const Access& access, int buffer) {
    return access.buffer >= 0 && buffers[access.buffer] == buffer;
  };
  const auto writes_fresh = [&](const Store& one) { return is(one.access, fresh); };
  if (kernel.num_passes > 1 || std::ranges::count_if(kernel.stores, writes_fresh) != 1)
    return false;
  const Store& store = *std::ranges::find_if(kernel.stores, writes_fresh);
  if (kernel.Footprint(store.access, DType::kU8) != Product(kernel.dims)) return false;
  // Old values, and what is made of them other than through the new one.
  std::vector<bool> stale(kernel.instrs.size());
  bool reads_old = false;
  for (int i = 0; i < std::ssize(stale); ++i) {
    const Instr& instr = kernel.instrs[i];
    stale[i] = is(instr.access, old);
    reads_old = reads_old || stale[i];
    if (stale[i] &&
        (instr.primitive != Primitive::kLoad || instr.access.offset != store.access.offset ||
         instr.access.strides != store.access.strides ||
         SizeBytes(instr.dtype) != SizeBytes(kernel.instrs[store.value].dtype))) {
      return false;
    }
    for (const int operand : instr.operands)
      stale[i] = stale[i] || (operand >= 0 && stale[operand]);
    if (i == store.value) stale[i] = false;
  }
  const auto is_stale = [&](const auto& write) -> bool { return stale[write.value]; };
  return reads_old && std::ranges::none_of(kernel.stores, is_stale) &&
         std::ranges::none_of(kernel.reductions, is_stale);
}

void PlaceInArena(Plan& plan) {
  std::vector<Buffer>& buffers = plan.buffers;
  std::vector<const Step*> steps;
  std::vector<Life> lives(buffers.size());
  for (const std::vector<Step>* list : {&plan.setup, &plan.steps}) {
    for (const Step& step : *list) {
      for (const int buffer : step.buffers)
        lives[buffer] = {std::min(lives[buffer].first, steps.size()), steps.size()};
      steps.push_back(&step);
    }
  }
  const std::vector<int> owners = ChainOverwrites(steps, buffers, lives);

  // The hosts come before the arena, each followed by a wall that nothing crosses.
  Timeline timeline(steps.size());
  std::map<int64_t, int> hosts;  // by start
  int64_t arena_start = 0;
  std::vector<int> temporaries;
  for (int i = 0; i < std::ssize(buffers); ++i) {
    if (lives[i].first == SIZE_MAX) continue;
    if (buffers[i].kind == Buffer::Kind::kTemporary && owners[i] == i) temporaries.push_back(i);
    if (buffers[i].kind != Buffer::Kind::kResult || buffers[i].size_bytes < kLeastHostBytes)
      continue;
    const int64_t room = buffers[i].size_bytes / kBufferAlignment * kBufferAlignment;
    hosts[arena_start] = i;
    timeline.Take(lives[i].first, steps.size() - 1, room, arena_start);
    arena_start =
        timeline.Take(0, steps.size() - 1, kBufferAlignment, arena_start + room) + kBufferAlignment;
  }
  hosts[arena_start] = -1;

  std::ranges::stable_sort(temporaries, std::greater(),
                           [&](int buffer) { return buffers[buffer].size_bytes; });
  for (const int index : temporaries) {
    Buffer& buffer = buffers[index];
    const auto [first, last] = lives[index];
    const int64_t size = RoundUp(std::max<int64_t>(buffer.size_bytes, 1), kBufferAlignment);
    // During setup the results have no memory yet.
    const int64_t start =
        timeline.Take(first, last, size, first < plan.setup.size() ? arena_start : 0);
    const auto host = std::prev(hosts.upper_bound(start));
    buffer.host = host->second;
    buffer.offset = start - host->first;
    plan.arena_bytes = std::max(plan.arena_bytes, start + size - arena_start);
  }
  for (int i = 0; i < std::ssize(buffers); ++i) {
    if (owners[i] != i) buffers[i] = buffers[owners[i]];
  }
}

}  // namespace graphopt
