#include "runtime/src/backends/cuda/kernel_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <tuple>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "ir/internal/support/bytes.h"

namespace graphopt::cuda {
namespace {

namespace fs = std::filesystem;

// Of entries, and of the drafts that killed writers leave. No other file is ever removed.
constexpr std::string_view kExtension = ".graphopt-kernels";

bool IsPrivate(const struct stat& status) {
  return status.st_uid == ::geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

// An entry is this, and then the binary. Its length depends on the key alone.
std::string Header(std::string_view key, std::string_view binary) {
  return Cat("graphopt kernels 1\n",
             absl::StrCat(absl::Hex(binary.size(), absl::kZeroPad16), " ",
                          absl::Hex(Crc32(0, binary), absl::kZeroPad8), " ", key.size(), "\n"),
             key);
}

// Calls read() or write() until all the bytes have passed.
template <typename Call, typename Byte>
bool TransferAll(Call call, int file, Byte* data, size_t size) {
  while (size > 0) {
    const ssize_t count = call(file, data, size);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    data += count;
    size -= count;
  }
  return true;
}

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

absl::StatusOr<fs::path> KernelCache::DefaultFolder() {
  if (const std::string chosen = Variable("GRAPHOPT_CACHE_DIR"); !chosen.empty())
    return chosen == "none" ? fs::path() : fs::path(chosen);
  // The XDG specification says to ignore a relative path.
  if (const fs::path caches = Variable("XDG_CACHE_HOME"); caches.is_absolute())
    return caches / "graphopt/kernels";
  if (const fs::path home = Variable("HOME"); home.is_absolute())
    return home / ".cache/graphopt/kernels";
  return absl::FailedPreconditionError("neither XDG_CACHE_HOME nor HOME is set");
}

absl::StatusOr<KernelCache> KernelCache::Open(const fs::path& folder, int64_t limit_bytes) {
  // Part by part, so that no folder is open to others even for a moment.
  fs::path made;
  for (const fs::path& part : folder) {
    made /= part;
    if (::access(made.c_str(), F_OK) != 0 && ::mkdir(made.c_str(), S_IRWXU) != 0 && errno != EEXIST)
      return absl::ErrnoToStatus(errno, "cannot make " + folder.string());
  }
  struct stat status{};
  if (::stat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode))
    return absl::FailedPreconditionError(folder.string() + " is not a folder");
  if (!IsPrivate(status))
    return absl::PermissionDeniedError("other users can write to " + folder.string());
  return KernelCache(folder, limit_bytes);
}

std::optional<std::string> KernelCache::Find(std::string_view key) const {
  // A pipe under this name must not block.
  const int file = ::open(PathOf(key).c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (file < 0) return std::nullopt;
  const absl::Cleanup close = [file] { ::close(file); };
  struct stat status{};
  if (::fstat(file, &status) != 0 || !S_ISREG(status.st_mode) || !IsPrivate(status) ||
      status.st_size > limit_bytes_)
    return std::nullopt;
  std::string entry(status.st_size, '\0');
  const size_t header_size = Header(key, "").size();
  if (entry.size() < header_size || !TransferAll(::read, file, entry.data(), entry.size()))
    return std::nullopt;
  std::string binary = entry.substr(header_size);
  if (!entry.starts_with(Header(key, binary))) return std::nullopt;
  // Trim() goes by this time. A cache that can only be read keeps the old one.
  ::futimens(file, nullptr);
  return binary;
}

absl::Status KernelCache::Store(std::string_view key, std::string_view binary) const {
  const auto failure = [&] {
    const int error = errno;
    return absl::ErrnoToStatus(error, "cannot write to " + folder_.string());
  };
  std::string draft = folder_ / Cat("draft-XXXXXX", kExtension);
  const int file = ::mkostemps(draft.data(), kExtension.size(), O_CLOEXEC);
  if (file < 0) return failure();
  const absl::Cleanup close = [file] { ::close(file); };
  // There is no fsync: the checksum finds what a crash tore.
  const std::string entry = Cat(Header(key, binary), binary);
  if (!TransferAll(::write, file, entry.data(), entry.size()) ||
      ::rename(draft.c_str(), PathOf(key).c_str()) != 0) {
    absl::Status status = failure();
    ::unlink(draft.c_str());
    return status;
  }
  Trim();
  return absl::OkStatus();
}

// Two keys with one name would only take turns in the file.
fs::path KernelCache::PathOf(std::string_view key) const {
  const size_t hash = std::hash<std::string_view>()(key);
  return folder_ / Cat(absl::StrCat(absl::Hex(hash, absl::kZeroPad16)), kExtension);
}

// Another process may remove any file meanwhile, so errors are passed over.
void KernelCache::Trim() const {
  std::vector<std::tuple<int64_t, int64_t, fs::path, int64_t>> entries;
  int64_t total_bytes = 0;
  std::error_code error;
  for (fs::directory_iterator next(folder_, error); next != fs::directory_iterator();
       next.increment(error)) {
    struct stat status{};
    if (next->path().extension() != kExtension || ::lstat(next->path().c_str(), &status) != 0)
      continue;
    entries.emplace_back(status.st_mtim.tv_sec, status.st_mtim.tv_nsec, next->path(),
                         status.st_size);
    total_bytes += status.st_size;
  }
  std::ranges::sort(entries);
  for (const auto& [seconds, nanoseconds, path, size_bytes] : entries) {
    if (total_bytes <= limit_bytes_) break;
    ::unlink(path.c_str());
    total_bytes -= size_bytes;
  }
}

}  // namespace graphopt::cuda
