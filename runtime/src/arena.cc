#include "runtime/src/arena.h"

#include <algorithm>
#include <bit>
#include <map>
#include <vector>

namespace graphopt {
namespace {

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

  int64_t Take(size_t first, size_t last, int64_t size) {
    std::vector<Span*> inside;
    std::vector<Span*> around;
    for (size_t low = first + leaves_, high = last + leaves_ + 1; low < high; low /= 2, high /= 2) {
      if (low % 2 == 1) inside.push_back(&spans_[low++]);
      if (high % 2 == 1) inside.push_back(&spans_[--high]);
    }
    for (const size_t step : {first, last}) {
      for (size_t span = step + leaves_; span > 0; span /= 2) around.push_back(&spans_[span]);
    }
    int64_t start = 0;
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

void PlaceInArena(Plan& plan) {
  struct Life {
    size_t first = SIZE_MAX;
    size_t last = 0;
  };
  std::vector<Life> lives(plan.buffers.size());
  std::vector<int> temporaries;
  size_t now = 0;
  for (const std::vector<Step>* steps : {&plan.setup, &plan.steps}) {
    for (const Step& step : *steps) {
      for (const int buffer : step.buffers) {
        if (plan.buffers[buffer].kind == Buffer::Kind::kTemporary && lives[buffer].first > now)
          temporaries.push_back(buffer);
        lives[buffer] = {std::min(lives[buffer].first, now), now};
      }
      ++now;
    }
  }
  std::ranges::stable_sort(temporaries, std::greater(),
                           [&](int buffer) { return plan.buffers[buffer].size_bytes; });
  Timeline timeline(now);
  for (const int index : temporaries) {
    Buffer& buffer = plan.buffers[index];
    const int64_t size = RoundUp(std::max<int64_t>(buffer.size_bytes, 1), kBufferAlignment);
    buffer.arena_offset = timeline.Take(lives[index].first, lives[index].last, size);
    plan.arena_bytes = std::max(plan.arena_bytes, buffer.arena_offset + size);
  }
}

}  // namespace graphopt
