// The functions that every rule file can call. docs/rule-language.md lists them.
#pragma once

#include "patterns/internal/rule.h"

namespace graphopt {

// Adds all of them.
void AddBuiltinFunctions(RegistryContents& contents);

// Each of these adds those of the file that it is named after.
void AddAttentionFunctions(RegistryContents& contents);
void AddContractionFunctions(RegistryContents& contents);
void AddDequantizeFunctions(RegistryContents& contents);
void AddIndexingFunctions(RegistryContents& contents);
void AddListFunctions(RegistryContents& contents);
void AddPermuteSinkingFunctions(RegistryContents& contents);
void AddProducerFunctions(RegistryContents& contents);
void AddRecurrenceFunctions(RegistryContents& contents);
void AddStorageFunctions(RegistryContents& contents);

// The number that every element of `arg` is, or None.
Arg Splat(const Match& match, const Arg& arg);

// The error of a function that cannot answer for a symbolic size.
inline absl::Status NeedsNumbers() {
  return absl::OutOfRangeError("the answer depends on a symbolic size");
}

}  // namespace graphopt
