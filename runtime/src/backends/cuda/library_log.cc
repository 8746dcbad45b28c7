#include "runtime/src/backends/cuda/library_log.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"

namespace graphopt::cuda {
namespace {

constexpr std::array<std::string_view, 4> kVerdicts = {"taken", "declined", "refused", "failed"};

}  // namespace

LibraryAnswer::Verdict LibraryAnswer::VerdictOf(const absl::Status& prepared) {
  if (prepared.ok()) return Verdict::kTaken;
  if (absl::IsFailedPrecondition(prepared)) return Verdict::kDeclined;
  return absl::IsUnimplemented(prepared) ? Verdict::kRefused : Verdict::kFailed;
}

std::string ToString(LibraryAnswer::Verdict verdict) {
  return std::string(kVerdicts[static_cast<size_t>(verdict)]);
}

absl::Status AppendToLibraryLog(const LibraryAnswer& answer) {
  const char* path = std::getenv("GRAPHOPT_LIBRARY_LOG");
  if (path == nullptr || *path == '\0') return absl::OkStatus();
  const std::string line =
      Cat(answer.gpu, "\t", answer.problem, "\t", answer.verdict, "\t", answer.reason, "\n");
  return std::ofstream(path, std::ios::app) << line << std::flush
             ? absl::OkStatus()
             : absl::ErrnoToStatus(errno, Cat("cannot append to ", path));
}

absl::StatusOr<std::vector<LibraryAnswer>> ParseLibraryLog(std::string_view text) {
  std::vector<LibraryAnswer> answers;
  for (const absl::string_view line :
       absl::StrSplit(absl::string_view(text.data(), text.size()), '\n', absl::SkipWhitespace())) {
    std::vector<std::string> fields = absl::StrSplit(absl::StripAsciiWhitespace(line), '\t');
    fields.resize(4);
    const auto* const verdict = std::ranges::find(kVerdicts, fields[2]);
    if (verdict == kVerdicts.end()) {
      return Invalid("expected a GPU, a problem and one of ", Join(kVerdicts),
                     " between tabs, found '", line, "'");
    }
    answers.push_back({fields[0], fields[1],
                       static_cast<LibraryAnswer::Verdict>(verdict - kVerdicts.begin()),
                       fields[3]});
  }
  return answers;
}

}  // namespace graphopt::cuda
