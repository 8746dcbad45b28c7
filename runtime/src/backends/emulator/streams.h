// CUDA's streams, events and graph capture, by the rules of the runtime's manual.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string_view>
#include <thread>
#include <vector>

#include "ir/internal/support/status.h"

namespace graphopt::cuda {

// A call that a capture forbids gives FailedPrecondition and spoils that capture, whose later calls
// give Aborted. As on a GPU, the first work that fails is the result of all work and waits after
// it. Not thread-safe.
class EmuStreams {
  struct Capture;

 public:
  // It must hold copies of its arguments, which a capture thereby freezes.
  using Work = std::function<absl::Status()>;
  using Graph = std::vector<Work>;
  using Clock = std::chrono::steady_clock;
  // Whose allocations a capture forbids: those of every thread, of its own, or of none.
  enum class CaptureMode : uint8_t { kGlobal, kThreadLocal, kRelaxed };

  class Stream {
    friend EmuStreams;
    bool lazy_ = false;
    std::deque<Work> queue_;
    int64_t num_done_ = 0;
    std::shared_ptr<Capture> capture_;
    std::set<size_t> after_;  // the captured work that this stream is ordered after
  };

  class Event {
   public:
    // Absent until its stream has come that far.
    std::optional<Clock::time_point> time() const { return time_ ? *time_ : std::nullopt; }

   private:
    friend EmuStreams;
    std::weak_ptr<Stream> stream_;
    int64_t position_ = 0;
    std::shared_ptr<std::optional<Clock::time_point>> time_;
    std::shared_ptr<Capture> capture_;
    std::set<size_t> after_;
  };

  // A lazy stream does its work only when something waits for that, so that a missing wait shows.
  // Any other does it at once.
  std::shared_ptr<Stream> Create(bool lazy);

  absl::Status Submit(Stream& stream, Work work);
  absl::Status Record(const std::shared_ptr<Stream>& stream, Event& event);
  // The stream's later work comes after the event, and in the event's capture if it has one.
  absl::Status Wait(Stream& stream, const Event& event);

  // The host's waits. `call` is for the message.
  absl::Status Synchronize(Stream& stream, std::string_view call);
  absl::Status Synchronize(const Event& event, std::string_view call);
  absl::Status SynchronizeAll(std::string_view call);

  // For a call on a stream that cannot be captured, and for one that allocates.
  absl::Status CheckNotCapturing(const Stream& stream, std::string_view call);
  absl::Status CheckMayAllocate(std::string_view call);

  static bool IsCapturing(const Stream& stream) { return stream.capture_ != nullptr; }
  absl::Status BeginCapture(Stream& stream, CaptureMode mode);
  absl::StatusOr<Graph> EndCapture(Stream& stream);
  absl::Status Replay(Stream& stream, const Graph& graph);

 private:
  struct Capture {
    CaptureMode mode;
    std::thread::id thread;
    const Stream* origin;
    Graph graph = {};
    absl::Status spoiled = {};
  };

  static absl::Status Spoil(Capture& capture, std::string_view call);
  std::vector<std::shared_ptr<Stream>> Live();
  absl::Status Drain(Stream& stream, int64_t position = INT64_MAX);

  std::vector<std::weak_ptr<Stream>> streams_;
  absl::Status fault_;
};

}  // namespace graphopt::cuda
