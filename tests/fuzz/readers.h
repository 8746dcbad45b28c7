// What the fuzzers do with an input, which the tests also do with the inputs that found faults.
#pragma once

#include <string_view>

#include "absl/status/status.h"

namespace graphopt::test {

// `reader` is graph, rules, pb, pt2, pickle, trace or safetensors. What loads is rewritten,
// planned, run if it is small, and written. Any error but an internal one is a right answer to bad
// input.
absl::Status Exercise(std::string_view reader, std::string_view bytes);

}  // namespace graphopt::test
