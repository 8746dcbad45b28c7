// Compiles C++ text into a library, and loads it. The compiler is $GRAPHOPT_CXX, or else c++.
#pragma once

#include <memory>
#include <string>

#include "ir/internal/support/status.h"

namespace graphopt::cuda {

// The compiler's file, size and date, its options and the machine. It does not start the compiler.
std::string HostToolchain();

// Gives the bytes of a shared library.
absl::StatusOr<std::string> CompileForHost(const std::string& source);

// A handle for dlsym. Each load has its own global variables.
absl::StatusOr<std::shared_ptr<void>> LoadOnHost(const std::string& binary);

}  // namespace graphopt::cuda
