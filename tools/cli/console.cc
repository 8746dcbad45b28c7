// Results, messages, and the line of progress that a terminal shows between them.
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <utility>

#include "tools/cli/commands.h"

namespace graphopt::cli {
namespace {

class Console {
 public:
  static Console& Get() {
    static Console console;
    return console;
  }

  ~Console() {
    painter_ = {};
    Erase();
  }

  void Write(std::FILE* stream, const std::string& line) {
    const std::scoped_lock lock(mutex_);
    Erase();
    if (stream == stderr) std::fflush(stdout);
    std::fwrite(line.data(), 1, line.size(), stream);
    std::fputc('\n', stream);
  }

  void SetStage(std::string stage) {
    if (!shows_progress_) return;
    const std::scoped_lock lock(mutex_);
    stage_ = std::move(stage);
    if (painter_.joinable()) return;
    try {
      painter_ = std::jthread([this](const std::stop_token& stop) { Paint(stop); });
    } catch (const std::system_error&) {
      // Without room for a thread, the work goes on unseen.
      shows_progress_ = false;
    }
  }

  std::FILE* results = stdout;

 private:
  // Quick work ends before the first tick, and shows nothing.
  void Paint(const std::stop_token& stop) try {
    constexpr std::chrono::milliseconds kTick(500);
    const auto start = std::chrono::steady_clock::now();
    std::condition_variable_any sleeper;
    std::unique_lock lock(mutex_);
    while (!sleeper.wait_for(lock, stop, kTick, [&] { return stop.stop_requested(); })) {
      const auto seconds = (std::chrono::steady_clock::now() - start) / std::chrono::seconds(1);
      Erase();
      const std::string line = Cat("graphopt: ", stage_, " (", seconds, " s)");
      std::fputs(line.c_str(), stderr);
      painted_ = static_cast<int>(line.size());
    }
  } catch (const std::bad_alloc&) {
    return;  // The work itself reports that, if it is short of memory too.
  }

  // With spaces, which every terminal knows.
  void Erase() {
    if (painted_ > 0) std::fprintf(stderr, "\r%*s\r", std::exchange(painted_, 0), "");
  }

  bool shows_progress_ = isatty(STDERR_FILENO) != 0;
  std::mutex mutex_;
  std::string stage_;
  int painted_ = 0;
  std::jthread painter_;
};

}  // namespace

void LeaveRoomFor(const std::string& output) {
  struct stat named{};
  struct stat ours{};
  if (::stat(output.c_str(), &named) == 0 && ::fstat(STDOUT_FILENO, &ours) == 0 &&
      named.st_dev == ours.st_dev && named.st_ino == ours.st_ino && !S_ISCHR(ours.st_mode))
    Console::Get().results = stderr;
}

void WriteResult(const std::string& line) { Console::Get().Write(Console::Get().results, line); }
void WriteMessage(const std::string& line) { Console::Get().Write(stderr, "graphopt: " + line); }
void ShowProgress(std::string stage) { Console::Get().SetStage(std::move(stage)); }

}  // namespace graphopt::cli
