#include "runtime/src/plan/arena.h"

#include <algorithm>
#include <bit>
#include <map>
#include <vector>

namespace graphopt {
namespace {

// A smaller result has too little room to be worth a search.
constexpr int64_t kLeastLenderBytes = int64_t{1} << 20;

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

}  // namespace

void PlaceInArena(Plan& plan, const std::vector<Life>& lives, std::vector<int> temporaries,
                  bool results_lend) {
  if (temporaries.empty()) return;
  std::vector<Buffer>& buffers = plan.buffers;
  const size_t last_step = plan.steps.size() - 1;

  // The lenders come before the arena, each followed by a wall that nothing crosses.
  Timeline timeline(plan.steps.size());
  std::map<int64_t, int> blocks;  // by start
  int64_t arena_start = 0;
  for (int i = 0; results_lend && i < std::ssize(buffers); ++i) {
    if (buffers[i].kind != Buffer::Kind::kResult || buffers[i].size_bytes < kLeastLenderBytes ||
        lives[i].empty())
      continue;
    const int64_t room = buffers[i].size_bytes / kBufferAlignment * kBufferAlignment;
    blocks[arena_start] = i;
    timeline.Take(lives[i].first, last_step, room, arena_start);
    arena_start =
        timeline.Take(0, last_step, kBufferAlignment, arena_start + room) + kBufferAlignment;
  }
  blocks[arena_start] = static_cast<int>(buffers.size());

  std::ranges::stable_sort(temporaries, std::greater(),
                           [&](int buffer) { return buffers[buffer].size_bytes; });
  int64_t arena_bytes = 0;
  for (const int index : temporaries) {
    Buffer& buffer = buffers[index];
    const int64_t size = RoundUp(std::max<int64_t>(buffer.size_bytes, 1), kBufferAlignment);
    const int64_t start = timeline.Take(lives[index].first, lives[index].last, size,
                                        buffer.kind == Buffer::Kind::kScratch ? arena_start : 0);
    const auto block = std::prev(blocks.upper_bound(start));
    buffer.block = block->second;
    buffer.offset = start - block->first;
    arena_bytes = std::max(arena_bytes, start + size - arena_start);
  }
  if (arena_bytes > 0) buffers.push_back({Buffer::Kind::kScratch, arena_bytes});
}

}  // namespace graphopt
