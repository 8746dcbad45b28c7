// Measures an FP8 product beside the product that it replaces.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>

#include "graphopt/runtime/executable.h"
#include "runtime/src/audit/excerpt.h"

namespace graphopt::audit {

struct Reading {
  struct Counts {
    double nonzero = 0;
    double underflowed = 0;
    double saturated = 0;
  };

  std::optional<double> error = {};  // absent if the unconverted result is not finite
  double norm_error = 0;
  std::array<Counts, 2> operands = {};

  // Keeps the worse errors, and adds the counts.
  void Join(const Reading& other);
};

// It borrows the registry.
class Meter {
 public:
  Meter(const Registry& registry, const RunOptions& run) : registry_(registry), run_(run) {}

  // The results of `both` are the unconverted product and the FP8 one.
  absl::StatusOr<Reading> Read(Excerpt both, const TensorMap& inputs);

 private:
  absl::StatusOr<TensorMap> Run(const Graph& graph, const TensorMap& inputs);

  const Registry& registry_;
  RunOptions run_;
  std::map<std::string, Executable> kept_;  // by the graph's text
  int64_t kept_bytes_ = 0;
};

}  // namespace graphopt::audit
