// Whole-file reads, and writes that leave a file either old or new.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/internal/support/bytes.h"
#include "ir/internal/support/status.h"

namespace graphopt {

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

// Smaller files are read, which costs little and leaves nothing that depends on them.
inline constexpr size_t kLeastMappedBytes = 4 << 20;

// Maps a large regular file, and reads any other. While the bytes live, a mapped file may be
// removed or replaced, as WriteFiles does, but not written in place.
absl::StatusOr<Bytes> MapFile(const std::filesystem::path& path);

// The absolute path, without links, of the file that writing to `path` replaces or makes.
std::filesystem::path Resolved(const std::filesystem::path& path);

// Whether two paths name one file, or would once it is made.
bool SameFile(const std::filesystem::path& a, const std::filesystem::path& b);

// Whether the standard output or error goes to this file.
bool IsStandardStream(const std::filesystem::path& path);

// Takes the next bytes of a file. Gives false if they could not be written.
using ByteSink = std::function<bool(std::string_view)>;

struct FileContents {
  std::filesystem::path path;
  Pieces pieces;
  // A file that only the old contents needed, if any.
  std::filesystem::path obsolete = {};
  // The file that this one goes with, if any. It takes that file's permissions, and `path` must be
  // in a Resolved() folder.
  std::filesystem::path part_of = {};
  // If set, makes what follows the pieces while the file is written, so that it is never held
  // whole. It stops and gives false once the sink does.
  std::function<bool(const ByteSink&)> rest = {};
};

// Writes each file beside its place. When all are whole on disk, renames them in order, and then
// removes the obsolete ones. A pipe, a device or a standard stream is written in place.
absl::Status WriteFiles(const std::vector<FileContents>& files);

}  // namespace graphopt
