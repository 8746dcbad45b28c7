#include "runtime/src/cuda/host_compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "ir/src/file.h"

namespace graphopt::cuda {
namespace {

absl::Status RunCompiler(std::vector<std::string> words, const std::string& log) {
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const absl::Cleanup destroy = [&] { posix_spawn_file_actions_destroy(&actions); };
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  if (const int error = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
      error != 0) {
    return absl::FailedPreconditionError(Cat("cuda-emu needs a C++ compiler, and cannot start '",
                                             words[0], "': ", std::strerror(error),
                                             "; GRAPHOPT_CXX names another"));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (WIFEXITED(status) && WEXITSTATUS(status) == 0) return absl::OkStatus();
  constexpr size_t kShown = 2000;
  return Internal("the host compiler failed: ", ReadFile(log).value_or("").substr(0, kShown));
}

}  // namespace

absl::StatusOr<std::shared_ptr<void>> CompileAndLoad(const std::string& source) {
  std::error_code error;
  std::string folder = std::filesystem::temp_directory_path(error) / "graphopt-XXXXXX";
  if (error) return absl::FailedPreconditionError(Cat("no temporary folder: ", error.message()));
  if (mkdtemp(folder.data()) == nullptr)
    return absl::ErrnoToStatus(errno, "cannot make a temporary folder");
  const absl::Cleanup remove = [&] { std::filesystem::remove_all(folder, error); };
  const std::string input = folder + "/kernels.cc";
  const std::string output = folder + "/kernels.so";
  if (!(std::ofstream(input) << source << std::flush))
    return absl::ErrnoToStatus(errno, "cannot write " + input);

  const char* compiler = std::getenv("GRAPHOPT_CXX");
  GO_RETURN_IF_ERROR(
      RunCompiler({compiler != nullptr ? compiler : "c++", "-std=c++17", "-O1", "-ffp-contract=off",
                   "-fno-strict-aliasing", "-fno-exceptions", "-fvisibility=hidden", "-fPIC",
                   "-shared", "-w", input, "-o", output},
                  folder + "/log"));
  void* library = dlopen(output.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return Internal("cannot load the compiled kernels: ", dlerror());
  return std::shared_ptr<void>(library, dlclose);
}

}  // namespace graphopt::cuda
