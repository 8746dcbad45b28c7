#include "ir/src/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <deque>
#include <memory>
#include <utility>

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

// A file in the making, beside its target. Where the file system allows, it has no name until it is
// whole, so that a process killed while writing leaves nothing behind. Failures set errno.
class Draft {
 public:
  explicit Draft(fs::path target) : target_(std::move(target)) {
    static std::atomic<int> counter;
    const fs::path folder = target_.parent_path();
    name_ = folder / Cat(".graphopt-", ::getpid(), "-", counter++);
    const int nameless = ::access(kOpenFiles, X_OK) == 0
                             ? ::open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666)
                             : -1;
    file_.reset(nameless >= 0 ? ::fdopen(nameless, "wb") : std::fopen(name_.c_str(), "wbx"));
    named_ = nameless < 0 && file_;
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (named_) ::unlink(name_.c_str());
  }

  const fs::path& target() const { return target_; }
  // Null if it could not be made.
  const File& file() const { return file_; }

  bool Name() {
    const std::string open_file = Cat(kOpenFiles, fileno(file_.get()));
    named_ = named_ ||
             ::linkat(AT_FDCWD, open_file.c_str(), AT_FDCWD, name_.c_str(), AT_SYMLINK_FOLLOW) == 0;
    return named_;
  }
  // Comes after Name().
  bool Replace() const { return std::rename(name_.c_str(), target_.c_str()) == 0; }

 private:
  static constexpr const char* kOpenFiles = "/proc/self/fd/";

  fs::path target_;
  fs::path name_;
  File file_;
  bool named_ = false;
};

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
  std::deque<Draft> drafts;
  for (const FileContents& file : files) {
    struct stat old{};
    const bool exists = ::stat(file.path.c_str(), &old) == 0;
    // A pipe or a terminal cannot be replaced, only written. A folder fails here.
    if (exists && !S_ISREG(old.st_mode)) {
      if (Write(File(std::fopen(file.path.c_str(), "wb")), file.pieces)) continue;
      return Failure("write", file.path);
    }
    const fs::path target = Resolved(file.path);
    if (std::ranges::count(drafts, target, &Draft::target) > 0) {
      return Invalid("two outputs are both ", file.path.string());
    }
    const bool has_mode = exists || ::stat(file.part_of.c_str(), &old) == 0;
    const File& draft = drafts.emplace_back(target).file();
    if (!draft || (has_mode && ::fchmod(fileno(draft.get()), old.st_mode) != 0) ||
        !Write(draft, file.pieces) || ::fsync(fileno(draft.get())) != 0) {
      return Failure("write", file.path);
    }
  }
  for (Draft& draft : drafts) {
    if (!draft.Name()) return Failure("write", draft.target());
  }
  for (const Draft& draft : drafts) {
    if (!draft.Replace()) return Failure("write", draft.target());
  }
  std::error_code ignored;
  for (const FileContents& file : files) {
    if (!file.obsolete.empty()) fs::remove(file.obsolete, ignored);
  }
  return absl::OkStatus();
}

}  // namespace graphopt
