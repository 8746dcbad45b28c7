// Compiles C++ text into a library, and loads it.
#pragma once

#include <memory>
#include <string>

#include "ir/src/status.h"

namespace graphopt::cuda {

// A handle for dlsym. The compiler is $GRAPHOPT_CXX, or else c++.
absl::StatusOr<std::shared_ptr<void>> CompileAndLoad(const std::string& source);

}  // namespace graphopt::cuda
