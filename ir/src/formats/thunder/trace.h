// Reads lightning-thunder's traces. docs/formats.md describes them.
#pragma once

#include <string_view>

#include "graphopt/ir/io.h"

namespace graphopt {

// `file_name` is for messages and origins.
absl::StatusOr<Graph> ParseTrace(std::string_view text, std::string_view file_name,
                                 const LoadOptions& options = {});

}  // namespace graphopt
