// Measures heap memory, by replacing the program's operator new. For one thread.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace graphopt::bench {

// The most bytes that `work` holds at once, spare capacity included. It must free nothing older.
int64_t PeakHeapBytes(absl::FunctionRef<void()> work);

}  // namespace graphopt::bench
