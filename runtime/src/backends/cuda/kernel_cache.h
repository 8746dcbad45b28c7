// Compiled kernels on disk, so that a second run compiles nothing.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "ir/internal/support/status.h"

namespace graphopt::cuda {

// One file for each entry, which holds its whole key and a checksum. Any number of threads and
// processes may share a folder. What it holds gets executed, so the cache uses only a folder and
// files that belong to this user and that nobody else can write.
class KernelCache {
 public:
  static constexpr int64_t kDefaultLimitBytes = int64_t{512} << 20;

  // $GRAPHOPT_CACHE_DIR, or else graphopt/kernels in the user's cache folder. Empty if that
  // variable is "none", which turns the cache off.
  static absl::StatusOr<std::filesystem::path> DefaultFolder();

  // Makes the folder if it is missing.
  static absl::StatusOr<KernelCache> Open(const std::filesystem::path& folder,
                                          int64_t limit_bytes = kDefaultLimitBytes);

  // A damaged entry counts as a missing one.
  std::optional<std::string> Find(std::string_view key) const;
  // Then removes the entries that were used longest ago, until the rest fit the limit.
  absl::Status Store(std::string_view key, std::string_view binary) const;

 private:
  KernelCache(std::filesystem::path folder, int64_t limit_bytes)
      : folder_(std::move(folder)), limit_bytes_(limit_bytes) {}

  std::filesystem::path PathOf(std::string_view key) const;
  void Trim() const;

  std::filesystem::path folder_;
  int64_t limit_bytes_;
};

}  // namespace graphopt::cuda
