// A tensor's elements, gathered into the groups that a reduction or a norm works on.
#pragma once

#include <algorithm>
#include <vector>

#include "graphopt/ir/tensor.h"
#include "ir/internal/core/views.h"

namespace graphopt::reference {

class Groups {
 public:
  // A group is the elements that differ only in `dims`, which ascend.
  Groups(const Ints& shape, const Ints& dims) {
    Ints others;
    for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
      if (std::ranges::count(dims, dim) == 0) others.push_back(dim);
    }
    across_ = StridedView::Dense(shape).Permuted(others);
    within_ = StridedView::Dense(shape).Permuted(dims);
  }

  int64_t count() const { return Product(across_.shape); }
  int64_t size() const { return Product(within_.shape); }
  int64_t Index(int64_t group, int64_t member) const {
    return across_.SourceIndex(group) + within_.SourceIndex(member);
  }

  std::vector<double> Read(const Tensor& tensor, int64_t group) const {
    std::vector<double> values(size());
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = tensor.GetFloat(Index(group, i));
    return values;
  }

 private:
  StridedView across_;
  StridedView within_;
};

template <typename Term>
double SumOf(const std::vector<double>& values, const Term& term) {
  double total = 0;
  for (int64_t i = 0; i < std::ssize(values); ++i) total += term(values[i], i);
  return total;
}

inline double Sum(const std::vector<double>& values) {
  return SumOf(values, [](double x, int64_t) { return x; });
}

inline double Mean(const std::vector<double>& values) {
  return Sum(values) / static_cast<double>(values.size());
}

inline double Variance(const std::vector<double>& values, double correction) {
  const double mean = Mean(values);
  return SumOf(values, [&](double x, int64_t) { return (x - mean) * (x - mean); }) /
         std::max(static_cast<double>(values.size()) - correction, 0.0);
}

}  // namespace graphopt::reference
