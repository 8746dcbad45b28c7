#include "ir/internal/support/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <deque>
#include <memory>
#include <tuple>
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

bool Write(FILE* file, const FileContents& contents) {
  const auto write = [&](std::string_view chunk) {
    return std::fwrite(chunk.data(), 1, chunk.size(), file) == chunk.size();
  };
  return file != nullptr &&
         ForEachChunk(contents.pieces,
                      [&](size_t, std::string_view chunk) { return write(chunk); }) &&
         (!contents.rest || contents.rest(write)) && std::fflush(file) == 0;
}

// The standard output or error if it goes to this file, or else null.
FILE* StreamTo(const struct stat& file) {
  for (FILE* stream : {stdout, stderr}) {
    struct stat status{};
    if (::fstat(fileno(stream), &status) == 0 && status.st_dev == file.st_dev &&
        status.st_ino == file.st_ino) {
      return stream;
    }
  }
  return nullptr;
}

// Without this, a power cut could keep a later change to the folder and lose an earlier one. A
// failure is passed over, since some folders cannot be opened or synced, and the change is made.
void SyncFolderOf(const fs::path& file) {
  const int folder = ::open(file.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return;
  ::fsync(folder);
  ::close(folder);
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
    const fs::path folder = target_.parent_path();
    // A process id would meet the draft that a kill left: in a container, each run has the same.
    uint64_t random = 0;
    std::ignore = ::getentropy(&random, sizeof random);
    name_ = folder / Cat(".graphopt-", random);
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

  // Takes the permissions of `model`, if any, and its group and owner where that is allowed.
  bool Fill(const FileContents& contents, const struct stat* model) const {
    if (!file_) return false;
    const int file = fileno(file_.get());
    if (model != nullptr) {
      std::ignore = ::fchown(file, -1, model->st_gid);
      if (::fchmod(file, model->st_mode & ACCESSPERMS) != 0) return false;
      std::ignore = ::fchown(file, model->st_uid, -1);
    }
    return Write(file_.get(), contents) && ::fsync(file) == 0;
  }
  // Comes after Fill().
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
  fs::path file = fs::absolute(path, ignored);
  // weakly_canonical() stops at a link to a file that is yet to be made.
  for (int links = 0; links < MAXSYMLINKS && fs::is_symlink(file, ignored); ++links)
    file = file.parent_path() / fs::read_symlink(file, ignored);
  return fs::weakly_canonical(file, ignored);
}

bool SameFile(const fs::path& a, const fs::path& b) {
  std::error_code missing;
  return fs::equivalent(a, b, missing) || (!Resolved(a).empty() && Resolved(a) == Resolved(b));
}

bool IsStandardStream(const fs::path& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && StreamTo(status) != nullptr;
}

absl::Status WriteFiles(const std::vector<FileContents>& files) {
  std::deque<Draft> drafts;
  for (const FileContents& file : files) {
    // The caller did not choose a part's name, so a link or a pipe that has it is replaced.
    const bool is_part = !file.part_of.empty();
    struct stat old{};
    const bool exists = ::stat((is_part ? file.part_of : file.path).c_str(), &old) == 0;
    if (!exists && errno != ENOENT) return Failure("write", file.path);
    if (exists && !is_part) {
      // Replacing what /dev/stdout names would lose all else that is written there.
      FILE* const stream = StreamTo(old);
      // A pipe or a terminal cannot be replaced, only written. A folder fails here.
      if (stream != nullptr || !S_ISREG(old.st_mode)) {
        const File opened(stream != nullptr ? nullptr : std::fopen(file.path.c_str(), "wb"));
        if (Write(stream != nullptr ? stream : opened.get(), file)) continue;
        return Failure("write", file.path);
      }
    }
    const fs::path target = is_part ? file.path : Resolved(file.path);
    if (std::ranges::count(drafts, target, &Draft::target) > 0) {
      return Invalid("two outputs are both ", file.path.string());
    }
    if (!drafts.emplace_back(target).Fill(file, exists ? &old : nullptr))
      return Failure("write", file.path);
  }
  for (Draft& draft : drafts) {
    if (!draft.Name()) return Failure("write", draft.target());
  }
  for (const Draft& draft : drafts) {
    if (!draft.Replace()) return Failure("write", draft.target());
    if (&draft != &drafts.back()) SyncFolderOf(draft.target());
  }
  std::error_code ignored;
  for (const FileContents& file : files) {
    if (file.obsolete.empty()) continue;
    SyncFolderOf(file.obsolete);
    fs::remove(file.obsolete, ignored);
  }
  return absl::OkStatus();
}

}  // namespace graphopt
