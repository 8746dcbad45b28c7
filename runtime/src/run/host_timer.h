// Marks in time, for devices whose work is done when their calls return.
#pragma once

#include <chrono>
#include <vector>

namespace graphopt {

class HostTimer {
 public:
  void Mark() { marks_.push_back(std::chrono::steady_clock::now()); }

  // From each mark to the next. Forgets the marks.
  std::vector<double> TakeIntervalsMs() {
    std::vector<double> intervals(marks_.empty() ? 0 : marks_.size() - 1);
    for (size_t i = 0; i < intervals.size(); ++i)
      intervals[i] = std::chrono::duration<double, std::milli>(marks_[i + 1] - marks_[i]).count();
    marks_.clear();
    return intervals;
  }

 private:
  std::vector<std::chrono::steady_clock::time_point> marks_;
};

}  // namespace graphopt
