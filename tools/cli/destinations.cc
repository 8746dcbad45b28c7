// The files that a command line will write, checked before the work that fills them.
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "ir/internal/support/file.h"
#include "tools/cli/commands.h"

namespace graphopt::cli {
namespace {

namespace fs = std::filesystem;

struct NamedFile {
  std::string_view name;
  std::string path;
};

// A pipe or a device holds nothing that writing would replace.
std::vector<NamedFile> Destinations(const Flags& flags) {
  std::vector<NamedFile> files = {{"-o", flags.output},
                                  {"--report", flags.report},
                                  {"--html", flags.html},
                                  {"--outputs", flags.results},
                                  {"--state-out", flags.state_out}};
  std::erase_if(files, [](const NamedFile& file) {
    std::error_code unknown;
    return file.path.empty() || fs::is_other(file.path, unknown);
  });
  return files;
}

std::string Format(const fs::path& path) {
  return absl::AsciiStrToLower(path.extension().string());
}

// Whether the destination is the next version of the source.
bool Succeeds(const NamedFile& destination, const NamedFile& source) {
  if (destination.name == "--state-out") return source.name == "--state-in";
  return destination.name == "-o" && source.name == "the graph" &&
         Format(destination.path) == Format(source.path);
}

absl::Status CheckSpared(const Flags& flags, const NamedFile& source) {
  for (const NamedFile& destination : Destinations(flags)) {
    if (!source.path.empty() && !Succeeds(destination, source) &&
        SameFile(destination.path, source.path)) {
      return Invalid(destination.name, " ", destination.path,
                     " would replace an input: ", source.name, " ", source.path);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckWritable(const std::string& path) {
  std::error_code unknown;
  const bool is_folder = fs::is_directory(path, unknown);
  if (!is_folder && ::access(Resolved(path).parent_path().c_str(), W_OK) == 0)
    return absl::OkStatus();
  const int error = is_folder ? EISDIR : errno;
  return absl::ErrnoToStatus(error, Cat("cannot write ", path));
}

}  // namespace

absl::Status CheckDestinations(const Flags& flags) {
  GO_RETURN_IF_ERROR(CheckSpared(flags, {"the graph", flags.input}));
  GO_RETURN_IF_ERROR(CheckSpared(flags, {"--inputs", flags.inputs}));
  GO_RETURN_IF_ERROR(CheckSpared(flags, {"--state-in", flags.state_in}));
  for (const std::string& file : flags.rule_files)
    GO_RETURN_IF_ERROR(CheckSpared(flags, {"--rules", file}));
  const std::vector<NamedFile> files = Destinations(flags);
  for (auto file = files.begin(); file != files.end(); ++file) {
    // A standard stream is written in place, and may take several outputs in turn.
    if (IsStandardStream(file->path)) continue;
    for (auto other = files.begin(); other != file; ++other) {
      if (SameFile(file->path, other->path))
        return Invalid("two outputs are both ", file->path, ": ", other->name, " and ", file->name);
    }
    GO_RETURN_IF_ERROR(CheckWritable(file->path));
  }
  return absl::OkStatus();
}

absl::Status CheckWeightsSpared(const Flags& flags, const std::string& weights_file) {
  return CheckSpared(flags, {"the graph's weights file", weights_file});
}

}  // namespace graphopt::cli
