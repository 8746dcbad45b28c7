// Which numbers a term of attention's scores may hold, without running the graph.
#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <optional>

#include "graphopt/patterns/match.h"

namespace graphopt {

// Each element lies from `least` to `most`, or else within `spread` of `apart`.
struct Numbers {
  double least = -HUGE_VAL;
  double most = HUGE_VAL;
  bool only_ends = false;
  std::optional<double> apart = {};  // far below zero
  double spread = 0;
};

inline Numbers Only(double number) { return {number, number, true}; }
Numbers Plus(Numbers a, Numbers b);
Numbers Times(Numbers a, Numbers b);

// What a term may hold beside moderate numbers, which absorb no score. With kOneNumber, a row that
// is absorbed is the same for all keys.
enum class Extremes : uint8_t { kNone, kInfinity, kOneNumber, kAny };

// For a term that is added in that dtype.
Extremes ExtremesOf(const Numbers& numbers, DType dtype);
// The term's lowest number, if that rounds ordinary scores coarsely and does not absorb them.
std::optional<double> BlurringNumber(const Numbers& numbers, DType dtype);
// Of the sum of two such terms, or of a choice between them.
Extremes Together(Extremes a, Extremes b);

// Follows bounds from constants, weights and bounded ops. An input or an op of which it knows
// nothing may hold anything. The graph must not change meanwhile.
//
// The bounds give orders of magnitude: a product's sum counts as its largest term, and a norm's
// result as 1. What is moderate by them is still a hundredth of what absorbs a score in f32.
class NumberAnalysis {
 public:
  explicit NumberAnalysis(const Match& match) : match_(match) {}

  // For a query or a key, which the numerics class bounds.
  void TakeAsModerate(ValueId value);
  Numbers Of(const Arg& arg);

 private:
  ValueId BeforeViewsAndCasts(ValueId value) const;
  bool IsScaled(NodeId node);
  Numbers OfInput(ValueId value) const;
  Numbers OfFlags(const Arg& arg);
  Numbers OfNode(NodeId node);
  Numbers OfArithmetic(NodeId node);
  Numbers OfAnyOperand(NodeId node);
  Numbers OfProduct(NodeId node, int first);

  const Match& match_;
  const Graph& graph_ = match_.graph();
  std::map<ValueId, Numbers> known_;
  int depth_ = 0;
};

}  // namespace graphopt
