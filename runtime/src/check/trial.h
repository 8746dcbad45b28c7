// Holds one rewrite of one graph to its rule's numerics class.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graphopt/patterns/registry.h"
#include "runtime/src/check/precision.h"
#include "runtime/src/check/values.h"

namespace graphopt {

class Trial {
 public:
  // Unimplemented if the reference device cannot run `before`.
  static absl::StatusOr<Trial> Make(const Registry& registry, Numerics numerics,
                                    const Graph& before, const Graph& after, Random& random);

  // Each gives a counterexample, or an empty string. `hints` are numbers that the rule mentions.
  // With 0 rounds, it makes only two runs.
  absl::StatusOr<std::string> Search(const std::vector<Arg>& hints, int rounds);
  absl::StatusOr<std::string> Try(const TensorMap& inputs, Values values);

  // As it is run.
  const Graph& before() const { return runnable_.before; }

 private:
  struct Pair {
    Graph before;
    Graph after;
  };
  // The results of both graphs on some inputs.
  struct Runs {
    const TensorMap& inputs;
    Outcome before;
    Outcome after;
  };

  Trial(Numerics numerics, Pair shown, Pair runnable, Random& random);

  absl::StatusOr<std::string> CompareBits(const Runs& runs) const;
  absl::StatusOr<std::string> CompareRounded(const Runs& runs, Values values);
  absl::StatusOr<std::string> CompareWidened(const Pair& widened, const TensorMap& inputs);
  // The first of a result's `elements` that differs by more than rounding to `precision` explains.
  // In the graph's own dtypes, cancellation that the replacement adds is no excuse.
  std::optional<int64_t> Unexplained(const Runs& runs, size_t result, std::vector<int64_t> elements,
                                     DType precision, bool on_both_sides);
  std::string Describe(const Runs& runs, size_t result, int64_t element,
                       std::string_view how = "") const;

  Numerics numerics_;
  Pair shown_;
  Pair runnable_;
  std::vector<Pair> widened_;
  Random* random_;
};

bool IsPointwise(const Graph& graph);

}  // namespace graphopt
