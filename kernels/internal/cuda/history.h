// Finds out which numbers of a kernel change from one plan of a graph to the next.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace graphopt::cuda {

// It grows only when numbers differ that never had, so it stops growing after the first few plans.
class History {
 public:
  struct Lesson {
    std::vector<bool> varies;  // by number
    // If this plan is the first to show that: the numbers that an earlier one had, or might have.
    std::vector<int64_t> earlier = {};
  };

  // Kernels of one plan are never compared, however alike they are. In a structure that only a
  // later plan has, the numbers that no kernel of the first had are taken to vary.
  Lesson Observe(std::vector<int64_t> structure, const std::vector<int64_t>& numbers);
  void EndPlan() { ++plan_; }

 private:
  struct Family {
    std::vector<int64_t> numbers;
    Lesson lesson;
    int64_t plan;
  };

  std::map<std::vector<int64_t>, std::vector<Family>> families_;  // by structure, oldest first
  int64_t plan_ = 0;
};

}  // namespace graphopt::cuda
