#include "ir/src/file.h"

#include <sys/mman.h>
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

bool Write(const File& file, const Pieces& pieces) {
  const auto write = [&](size_t, std::string_view chunk) {
    return std::fwrite(chunk.data(), 1, chunk.size(), file.get()) == chunk.size();
  };
  return file && ForEachChunk(pieces, write) && std::fflush(file.get()) == 0;
}

absl::StatusOr<std::string> ReadAll(const File& file, const fs::path& path) {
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

}  // namespace

absl::StatusOr<std::string> ReadFile(const fs::path& path) {
  return ReadAll(File(std::fopen(path.c_str(), "rb")), path);
}

absl::StatusOr<Bytes> MapFile(const fs::path& path) {
  const File file(std::fopen(path.c_str(), "rb"));
  struct stat status{};
  if (!file || ::fstat(fileno(file.get()), &status) != 0) return Failure("read", path);
  const size_t size = status.st_size;
  if (S_ISREG(status.st_mode) && size >= kLeastMappedBytes) {
    // Few pages are ever written, so a file larger than memory needs no reservation.
    void* memory = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                          fileno(file.get()), 0);
    if (memory != MAP_FAILED) {
      const auto unmap = [size](char* data) { ::munmap(data, size); };
      return Bytes({static_cast<char*>(memory), unmap}, size);
    }
    // Some file systems cannot map at all.
    if (errno != ENODEV) return Failure("map", path);
  }
  GO_ASSIGN_OR_RETURN(std::string bytes, ReadAll(file, path));
  return Bytes(std::move(bytes));
}

fs::path Resolved(const fs::path& path) {
  std::error_code ignored;
  return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
}

absl::Status WriteFiles(const std::vector<FileContents>& files) {
  static std::atomic<int> counter;
  std::vector<std::pair<fs::path, fs::path>> renames;
  std::error_code ignored;
  const absl::Cleanup remove_leftovers = [&] {
    for (const auto& [temporary, target] : renames) fs::remove(temporary, ignored);
  };
  for (const auto& [path, pieces, obsolete] : files) {
    struct stat old{};
    const bool exists = ::stat(path.c_str(), &old) == 0;
    // A pipe or a terminal cannot be replaced, only written. A folder fails here.
    if (exists && !S_ISREG(old.st_mode)) {
      if (!Write(File(std::fopen(path.c_str(), "wb")), pieces)) return Failure("write", path);
      continue;
    }
    const fs::path target = Resolved(path);
    if (std::ranges::count(renames, target, &std::pair<fs::path, fs::path>::second) > 0) {
      return Invalid("two outputs are both ", path.string());
    }
    const fs::path temporary = target.parent_path() / Cat(".graphopt-", ::getpid(), "-", counter++);
    const File file(std::fopen(temporary.c_str(), "wbx"));
    if (file) renames.emplace_back(temporary, target);
    if (!Write(file, pieces) || ::fsync(fileno(file.get())) != 0 ||
        (exists && ::fchmod(fileno(file.get()), old.st_mode) != 0)) {
      return Failure("write", path);
    }
  }
  for (const auto& [temporary, target] : renames) {
    if (std::rename(temporary.c_str(), target.c_str()) != 0) return Failure("write", target);
  }
  for (const FileContents& file : files) {
    if (!file.obsolete.empty()) fs::remove(file.obsolete, ignored);
  }
  return absl::OkStatus();
}

}  // namespace graphopt
