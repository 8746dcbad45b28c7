// Where an attention mask hides keys, without running the graph.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "graphopt/patterns/match.h"

namespace graphopt {

// The element at coordinates i is base + sum(i * steps). The base may be symbolic.
struct Ramp {
  int64_t base = 0;
  Ints steps = {};

  bool operator==(const Ramp&) const = default;
};

// A tensor that is `inside` where the ramp is not negative, and `outside` elsewhere.
struct Halves {
  Ramp test;
  double inside = 0;
  double outside = 0;

  bool is_constant() const { return inside == outside; }
  // The same tensor, with the two halves named the other way round.
  Halves Flipped() const;
  // Whether the inside is the lower triangle of the last two dims, with the diagonal.
  bool IsCausal() const;
};

// Follows positions from arange through views, sums and comparisons, at every symbolic size. It
// reads the data of weights that will never change. The graph must not change meanwhile.
class MaskAnalysis {
 public:
  explicit MaskAnalysis(const Match& match) : match_(match) {}

  std::optional<Halves> HalvesOf(const Arg& arg);

 private:
  // The ramp itself, unless it has `sides`: the numbers inside and outside.
  struct Known {
    Ramp ramp;
    std::optional<std::pair<double, double>> sides = {};
  };
  using Maybe = std::optional<Known>;

  static std::optional<Ramp> AsRamp(const Maybe& known);
  static std::optional<Halves> AsHalves(const Maybe& known);
  static Known Settled(Known known, const Ints& shape);

  Maybe Of(const Arg& arg, int rank);
  Maybe OfData(ValueId value) const;
  Maybe OfNode(NodeId node);
  Maybe OfLibraryNode(NodeId node);
  Maybe OfView(NodeId node);
  Maybe Joined(const std::vector<ValueId>& parts, int64_t dim);
  Maybe OfRamps(NodeId node);
  Maybe OfHalves(NodeId node);

  const Match& match_;
  const Graph& graph_ = match_.graph();
  std::map<ValueId, Maybe> known_;
  int depth_ = 0;
};

}  // namespace graphopt
