#include "runtime/src/backends/emulator/host_compiler.h"

#include <dlfcn.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "ir/internal/support/file.h"
#include "ir/internal/support/process.h"

namespace graphopt::cuda {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> Command() {
  const char* compiler = std::getenv("GRAPHOPT_CXX");
  return {compiler != nullptr ? compiler : "c++",
          "-std=c++17",
          "-O1",
          "-ffp-contract=off",
          "-fno-strict-aliasing",
          "-fno-exceptions",
          "-fvisibility=hidden",
          "-fPIC",
          "-shared",
          "-w"};
}

// The file that posix_spawnp() would start, without links, or an empty path.
fs::path FindProgram(const std::string& name) {
  std::error_code ignored;
  if (name.find('/') != std::string::npos) return fs::canonical(name, ignored);
  const char* folders = std::getenv("PATH");
  for (const absl::string_view folder :
       absl::StrSplit(folders != nullptr ? folders : "/bin:/usr/bin", ':')) {
    const fs::path path = fs::path(std::string(folder)) / name;
    if (::access(path.c_str(), X_OK) == 0) return fs::canonical(path, ignored);
  }
  return {};
}

// Calls `use` with the path of a new file that holds `bytes`, in a folder that lasts for the call.
template <typename Use>
auto WithTemporaryFile(std::string_view name, const std::string& bytes, const Use& use)
    -> decltype(use(std::string())) {
  std::error_code error;
  std::string folder = fs::temp_directory_path(error) / "graphopt-XXXXXX";
  if (error) return absl::FailedPreconditionError(Cat("no temporary folder: ", error.message()));
  if (mkdtemp(folder.data()) == nullptr)
    return absl::ErrnoToStatus(errno, "cannot make a temporary folder");
  const absl::Cleanup remove = [&] { fs::remove_all(folder, error); };
  const std::string path = Cat(folder, "/", name);
  if (!(std::ofstream(path, std::ios::binary) << bytes << std::flush))
    return absl::ErrnoToStatus(errno, "cannot write " + path);
  return use(path);
}

}  // namespace

std::string HostToolchain() {
  const std::vector<std::string> words = Command();
  const fs::path program = FindProgram(words[0]);
  std::error_code ignored;
  utsname system{};
  uname(&system);
  return Cat(Join(words, " "), "\n", program.string(), " ", fs::file_size(program, ignored), " ",
             fs::last_write_time(program, ignored).time_since_epoch().count(), "\n",
             std::string_view(system.machine));
}

absl::StatusOr<std::string> CompileForHost(const std::string& source) {
  return WithTemporaryFile(
      "kernels.cc", source, [](const std::string& path) -> absl::StatusOr<std::string> {
        std::vector<std::string> words = Command();
        words.insert(words.end(), {path, "-o", path + ".so"});
        GO_RETURN_IF_ERROR(
            At(RunProgram(std::move(words)).status(),
               "cuda-emu needs a working C++ compiler, which GRAPHOPT_CXX may name"));
        return ReadFile(path + ".so");
      });
}

absl::StatusOr<std::shared_ptr<void>> LoadOnHost(const std::string& binary) {
  return WithTemporaryFile("kernels.so", binary,
                           [](const std::string& path) -> absl::StatusOr<std::shared_ptr<void>> {
                             void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
                             if (library == nullptr)
                               return Internal("cannot load the compiled kernels: ", dlerror());
                             return std::shared_ptr<void>(library, dlclose);
                           });
}

}  // namespace graphopt::cuda
