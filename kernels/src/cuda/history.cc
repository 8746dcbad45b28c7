#include "kernels/internal/cuda/history.h"

#include <cstddef>
#include <set>
#include <utility>

namespace graphopt::cuda {

History::Lesson History::Observe(std::vector<int64_t> structure,
                                 const std::vector<int64_t>& numbers) {
  std::vector<Family>& families = families_[std::move(structure)];
  const Family* nearest = nullptr;
  size_t least_surprises = numbers.size();
  for (const Family& family : families) {
    size_t surprises = 0;
    for (size_t i = 0; i < numbers.size(); ++i)
      surprises += !family.lesson.varies[i] && family.numbers[i] != numbers[i] ? 1 : 0;
    if (surprises == 0) return family.plan == plan_ ? family.lesson : Lesson{family.lesson.varies};
    // A tie goes to the later one, so that what has varied is not forgotten.
    if (family.plan < plan_ && surprises <= least_surprises) {
      nearest = &family;
      least_surprises = surprises;
    }
  }
  Lesson lesson{std::vector<bool>(numbers.size())};
  if (nearest != nullptr) {
    lesson.earlier = nearest->numbers;
    for (size_t i = 0; i < numbers.size(); ++i)
      lesson.varies[i] = nearest->lesson.varies[i] || nearest->numbers[i] != numbers[i];
  } else if (plan_ > 0) {
    // The sizes have led the fuser to a new structure. A guess spares compiling it twice.
    std::set<int64_t> familiar;
    for (const auto& [other, members] : families_) {
      for (const Family& family : members) {
        if (family.plan == 0) familiar.insert(family.numbers.begin(), family.numbers.end());
      }
    }
    lesson.earlier = numbers;
    for (size_t i = 0; i < numbers.size(); ++i) {
      lesson.varies[i] = numbers[i] > 1 && !familiar.contains(numbers[i]);
      if (lesson.varies[i]) lesson.earlier[i] |= 1;
    }
  }
  families.push_back({numbers, lesson, plan_});
  return lesson;
}

}  // namespace graphopt::cuda
