#include "ir/src/file.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace graphopt {
namespace {

namespace fs = std::filesystem;

struct Closer {
  void operator()(FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<FILE, Closer>;

absl::Status Failure(std::string_view action, const fs::path& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, Cat("cannot ", action, " ", path.string()));
}

bool Write(const File& file, std::string_view bytes) {
  return file && std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() &&
         std::fflush(file.get()) == 0;
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const fs::path& path) {
  const File file(std::fopen(path.c_str(), "rb"));
  if (!file) return Failure("read", path);
  std::string bytes;
  std::error_code unknown_size;
  if (const uintmax_t size = fs::file_size(path, unknown_size); !unknown_size) bytes.reserve(size);
  std::array<char, 1 << 16> chunk;
  while (const size_t count = std::fread(chunk.data(), 1, chunk.size(), file.get())) {
    bytes.append(chunk.data(), count);
  }
  if (std::ferror(file.get()) != 0) return Failure("read", path);
  return bytes;
}

absl::Status WriteFiles(const std::vector<FileContents>& files) {
  static std::atomic<int> counter;
  std::vector<std::pair<fs::path, fs::path>> renames;
  std::error_code ignored;
  const absl::Cleanup remove_leftovers = [&] {
    for (const auto& [temporary, target] : renames) fs::remove(temporary, ignored);
  };
  for (const auto& [path, bytes] : files) {
    struct stat old{};
    const bool exists = ::stat(path.c_str(), &old) == 0;
    // A pipe or a terminal cannot be replaced, only written. A folder fails here.
    if (exists && !S_ISREG(old.st_mode)) {
      if (!Write(File(std::fopen(path.c_str(), "wb")), bytes)) return Failure("write", path);
      continue;
    }
    const fs::path target = fs::weakly_canonical(fs::absolute(path, ignored), ignored);
    if (std::ranges::count(renames, target, &std::pair<fs::path, fs::path>::second) > 0) {
      return Invalid("two outputs are both ", path.string());
    }
    const fs::path temporary = target.parent_path() / Cat(".graphopt-", ::getpid(), "-", counter++);
    const File file(std::fopen(temporary.c_str(), "wbx"));
    if (file) renames.emplace_back(temporary, target);
    if (!Write(file, bytes) || ::fsync(fileno(file.get())) != 0 ||
        (exists && ::fchmod(fileno(file.get()), old.st_mode) != 0)) {
      return Failure("write", path);
    }
  }
  for (const auto& [temporary, target] : renames) {
    if (std::rename(temporary.c_str(), target.c_str()) != 0) return Failure("write", target);
  }
  return absl::OkStatus();
}

}  // namespace graphopt
