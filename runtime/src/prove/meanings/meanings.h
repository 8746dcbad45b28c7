// What each op means to the prover: its results' types, and each element as a term. These must take
// at least the calls that type inference takes. Tests hold them to the reference evaluator.
#pragma once

#include <optional>

#include "graphopt/ir/op_table.h"
#include "ir/internal/ops/ops.h"
#include "runtime/src/prove/meanings/objects.h"

namespace graphopt::prove {

using Arrays = std::vector<Array>;

// The results of a call whose arguments fit their parameters. Nothing for an op that it does not
// know.
std::optional<Arrays> Meaning(const OpDef& def, Op op, const Objects& args);

// pointwise_ops.cc
Arrays PointwiseMeaning(const OpDef& def, Op op, const Objects& args);
Term CommonTypeOf(const OpDef& def, Op op, const Objects& args);
Shape Broadcast(const Shape& a, const Shape& b);
void RequireBroadcastsTo(const Shape& from, const Shape& to);
Array Converted(const Array& array, Term dtype);
Array Magnitudes(const Array& array);
// Of one op, of which only its pointwise nature is known.
Array AnyPointwise(int place, const Objects& operands);

// moving_ops.cc
std::optional<Arrays> MovingMeaning(const OpDef& def, Op op, const Objects& args);
Array Reshaped(const Array& array, const Shape& shape);
Array Permuted(const Array& array, const std::vector<int>& dims);
// Nothing unless the op only reorders dims.
std::optional<std::vector<int>> PermutationOf(Op op, const Objects& args);

// reducing_ops.cc
Arrays ReducingMeaning(const OpDef& def, Op op, const Objects& args);
Arrays NormMeaning(Op op, const Objects& args);
// Ascending. This settles the rank.
std::vector<int> ReducedDimsOf(const OpDef& def, const Objects& args);
Array LargestMagnitude(const Array& array);

// product_ops.cc
Array ProductMeaning(Op op, const Objects& args);

// An element in f64, and a number as one.
Term Wide(const Array& array, const Terms& index);
Term Wide(const Object& number);

}  // namespace graphopt::prove
