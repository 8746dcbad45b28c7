// Reads the members of a zip archive in memory.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ir/src/status.h"

struct zip;

namespace graphopt {

class ZipArchive {
 public:
  // Borrows `bytes`.
  static absl::StatusOr<ZipArchive> Open(std::string_view bytes);

  std::vector<std::string> Names() const;
  // Checks the member's CRC.
  absl::StatusOr<std::string> Read(const std::string& name) const;

 private:
  struct Closer {
    void operator()(zip* archive) const;
  };
  std::unique_ptr<zip, Closer> archive_;
};

}  // namespace graphopt
