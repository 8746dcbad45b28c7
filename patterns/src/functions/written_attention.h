// Reads attention that is written out: two matrix products, and what lies between them.
#pragma once

#include <optional>
#include <vector>

#include "graphopt/patterns/match.h"
#include "patterns/src/functions/extremes.h"

namespace graphopt {

// A matmul, bmm, baddbmm or einsum, as [batch..., rows, inner] times [batch..., inner, columns].
struct BatchedProduct {
  // `places` says which of those dims each dim of the tensor is.
  struct Side {
    ValueId value;
    Ints places;
  };

  Side left;
  Side right;
  Side result;
  Ints shape;  // [batch..., rows, columns]
};

// One thing that is done to the scores.
struct ScoreStep {
  enum class Kind : uint8_t {
    kScale,     // times `number`
    kRowScale,  // times `tensor`, which is the same for all keys, or if `inverted` over it
    kAdd,       // plus `number` times `tensor`
    kFill,      // `number` where `tensor` is true, or if `inverted` where it is false
  };

  Kind kind;
  Ints frame;  // the shape that the scores have there, to which `tensor` broadcasts
  ValueId tensor = {};
  double number = 1;
  bool inverted = false;
  bool is_rounded = false;  // to 16 bits, here or before the softmax
};

struct WrittenAttention {
  BatchedProduct scores;
  BatchedProduct mixing;
  Ints frame;  // [batch, heads, queries, keys]
  // In order, without those that do nothing, nor the masks that `is_causal` stands for.
  std::vector<ScoreStep> steps;
  bool is_causal = false;
  double dropout = 0;
  // Of what may hide all the keys of one row.
  Extremes extremes = Extremes::kNone;
  bool has_finite_fill = false;
  // Whether a row of nothing but -inf gives zeros, and not NaN.
  bool is_safe = false;
};

// `result` is that of the second product. Where it is no attention, the match is told why.
std::optional<WrittenAttention> ReadAttention(const Match& match, ValueId result);

}  // namespace graphopt
