// The functions that every rule file can call.
#pragma once

#include "patterns/src/rule.h"

namespace graphopt {

void AddBuiltinFunctions(Registry::Contents& contents);
// The number that every element of `arg` is, or None.
Arg Splat(const Match& match, const Arg& arg);

// index_functions.cc
void AddIndexFunctions(Registry::Contents& contents);

// math_functions.cc
void AddMathFunctions(Registry::Contents& contents);

// dequantized.cc
void AddDequantizeFunctions(Registry::Contents& contents);

// storage_functions.cc
void AddStorageFunctions(Registry::Contents& contents);

// recurrences.cc
void AddRecurrenceFunctions(Registry::Contents& contents);

// permute_sinking.cc

// Whether the pointwise node that computes `value` can run before the permute of its operands.
bool CanSinkPermute(const Graph& graph, ValueId value);
// Builds that node on the unpermuted operands, and the permute after it.
absl::StatusOr<Arg> SinkPermute(Match& match, ValueId value);

}  // namespace graphopt
