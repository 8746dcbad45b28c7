// The sizes, strides, offsets and constants of a kernel, which its code either holds or takes as
// arguments of a launch.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/internal/cuda/launches.h"
#include "kernels/internal/kernel.h"

namespace graphopt::cuda {

struct Number {
  int64_t value = 1;
  bool varies = false;  // so that the code must not depend on the value

  friend Number operator*(Number a, Number b) { return {a.value * b.value, a.varies || b.varies}; }
};

// Kernels with the same structure differ only in their numbers, which then correspond by position.
// Strides of 0 and 1 belong to the structure.
std::vector<int64_t> StructureOf(const Kernel& kernel);
std::vector<int64_t> NumbersOf(const Kernel& kernel);
Kernel WithNumbers(Kernel kernel, const std::vector<int64_t>& numbers);

// Which numbers of one kernel vary. It knows them by their addresses, so it must be asked with the
// fields of that very kernel.
class Variation {
 public:
  Variation() = default;
  Variation(const Kernel& kernel, const std::vector<bool>& varies, bool expected);

  // Whether the graph has symbolic sizes, even if none of this kernel's numbers has varied yet.
  bool expected() const { return expected_; }
  template <typename T>
  Number Of(const T& field) const {
    return {static_cast<int64_t>(field), fields_.contains(&field)};
  }
  // The product of the kernel's dims from `first` up to `end`.
  Number Extent(const Kernel& kernel, int first, int end) const;

 private:
  bool expected_ = false;
  std::set<const void*> fields_;
};

// Writes numbers as text: each as a literal, or if it varies as the next word of the arguments.
class NumberWriter {
 public:
  explicit NumberWriter(int first_word) : first_word_(first_word) {}

  std::string Text(Number number, std::string_view type);
  // Only for the right of / and %, with a dividend that is not negative as a signed integer of 32
  // bits, or if `wide` of 64.
  std::string Divisor(Number number, bool wide);

  int end_word() const { return first_word_ + static_cast<int>(numbers_.size()); }
  // `body` is a block in braces. The words before and after the numbers are 0.
  Code Finish(std::string_view body, int num_words) const;

 private:
  int first_word_;
  std::vector<int64_t> numbers_;
};

}  // namespace graphopt::cuda
