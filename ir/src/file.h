// Whole-file reads, and writes that leave a file either old or new.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "ir/src/status.h"

namespace graphopt {

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

struct FileContents {
  std::filesystem::path path;
  std::string_view bytes;
};

// Writes each file beside its place, and renames them only when all are whole on disk.
absl::Status WriteFiles(const std::vector<FileContents>& files);

}  // namespace graphopt
