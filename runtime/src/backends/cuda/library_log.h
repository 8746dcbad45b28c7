// The record of what cuBLASLt and cuDNN answered, in the file that $GRAPHOPT_LIBRARY_LOG names.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/internal/support/status.h"

namespace graphopt::cuda {

// One line of the file: these four, with tabs between them.
struct LibraryAnswer {
  // It is "declined" for a reason that was foreseen, and "refused" otherwise.
  enum class Verdict : uint8_t { kTaken, kDeclined, kRefused, kFailed };

  // Of what Seam::PrepareMatmul() or one of its like gave.
  static Verdict VerdictOf(const absl::Status& prepared);

  std::string gpu;
  std::string problem;
  Verdict verdict = Verdict::kTaken;
  std::string reason;
};

std::string ToString(LibraryAnswer::Verdict verdict);

// Does nothing without the variable. Any number of threads and processes may share the file.
absl::Status AppendToLibraryLog(const LibraryAnswer& answer);
absl::StatusOr<std::vector<LibraryAnswer>> ParseLibraryLog(std::string_view text);

}  // namespace graphopt::cuda
