// Random numbers that are the same with every standard library.
#pragma once

#include <cmath>
#include <cstdint>
#include <iterator>
#include <numbers>
#include <random>

namespace graphopt {

// The standard fixes its engines but not its distributions.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t Bits() { return engine_(); }
  // From `first` to `last`, both included.
  int64_t Between(int64_t first, int64_t last) {
    return first + static_cast<int64_t>(Bits() % (last - first + 1));
  }
  // In [0, 1).
  double Uniform() { return static_cast<double>(Bits() >> 11) * 0x1p-53; }
  bool Chance(double probability) { return Uniform() < probability; }
  double Normal() {
    const double radius = std::sqrt(-2 * std::log1p(-Uniform()));
    return radius * std::cos(2 * std::numbers::pi * Uniform());
  }
  template <typename Range>
  auto Pick(const Range& items) {
    return *std::next(std::begin(items), Between(0, std::ssize(items) - 1));
  }
  template <typename T>
  T Pick(std::initializer_list<T> items) {
    return items.begin()[Between(0, std::ssize(items) - 1)];
  }
  template <typename Range>
  void Shuffle(Range& items) {
    for (int64_t i = std::ssize(items); i-- > 1;) std::swap(items[i], items[Between(0, i)]);
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace graphopt
