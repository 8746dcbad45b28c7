#include "runtime/src/backends/emulator/streams.h"

#include <utility>

namespace graphopt::cuda {

std::shared_ptr<EmuStreams::Stream> EmuStreams::Create(bool lazy) {
  auto stream = std::make_shared<Stream>();
  stream->lazy_ = lazy;
  streams_.push_back(stream);
  return stream;
}

absl::Status EmuStreams::Submit(Stream& stream, Work work) {
  if (stream.capture_) {
    stream.after_.insert(stream.capture_->graph.size());
    stream.capture_->graph.push_back(std::move(work));
    return stream.capture_->spoiled;
  }
  stream.queue_.push_back(std::move(work));
  return stream.lazy_ ? fault_ : Drain(stream);
}

absl::Status EmuStreams::Record(const std::shared_ptr<Stream>& stream, Event& event) {
  event = {};
  if (stream->capture_) {
    event.capture_ = stream->capture_;
    event.after_ = stream->after_;
    return stream->capture_->spoiled;
  }
  event.stream_ = stream;
  event.position_ = stream->num_done_ + std::ssize(stream->queue_) + 1;
  event.time_ = std::make_shared<std::optional<Clock::time_point>>();
  return Submit(*stream, [time = event.time_] {
    *time = Clock::now();
    return absl::OkStatus();
  });
}

absl::Status EmuStreams::Wait(Stream& stream, const Event& event) {
  const bool recorded = event.capture_ || event.time_;
  if (stream.capture_ && recorded && stream.capture_ != event.capture_)
    return Spoil(*stream.capture_, "a wait for work outside it");
  if (!event.capture_) {
    const std::shared_ptr<Stream> source = event.stream_.lock();
    return source ? Drain(*source, event.position_) : fault_;
  }
  if (event.capture_->origin == nullptr) return Invalid("the event's capture has ended");
  stream.capture_ = event.capture_;
  stream.after_.insert(event.after_.begin(), event.after_.end());
  return event.capture_->spoiled;
}

absl::Status EmuStreams::Synchronize(Stream& stream, std::string_view call) {
  GO_RETURN_IF_ERROR(CheckNotCapturing(stream, call));
  return Drain(stream);
}

absl::Status EmuStreams::Synchronize(const Event& event, std::string_view call) {
  if (event.capture_) return Spoil(*event.capture_, call);
  Stream host;
  return Wait(host, event);
}

absl::Status EmuStreams::SynchronizeAll(std::string_view call) {
  GO_RETURN_IF_ERROR(CheckMayAllocate(call));
  for (const std::shared_ptr<Stream>& stream : Live()) GO_RETURN_IF_ERROR(Drain(*stream));
  return fault_;
}

absl::Status EmuStreams::CheckNotCapturing(const Stream& stream, std::string_view call) {
  return stream.capture_ ? Spoil(*stream.capture_, call) : absl::OkStatus();
}

absl::Status EmuStreams::CheckMayAllocate(std::string_view call) {
  for (const std::shared_ptr<Stream>& stream : Live()) {
    Capture* const capture = stream->capture_.get();
    if (capture != nullptr && capture->mode != CaptureMode::kRelaxed &&
        (capture->mode == CaptureMode::kGlobal || capture->thread == std::this_thread::get_id()))
      return Spoil(*capture, call);
  }
  return absl::OkStatus();
}

absl::Status EmuStreams::BeginCapture(Stream& stream, CaptureMode mode) {
  if (stream.capture_) return Invalid("the stream is being captured already");
  stream.capture_ = std::make_shared<Capture>(Capture{mode, std::this_thread::get_id(), &stream});
  return absl::OkStatus();
}

absl::StatusOr<EmuStreams::Graph> EmuStreams::EndCapture(Stream& stream) {
  const std::shared_ptr<Capture> capture = stream.capture_;
  if (!capture || capture->origin != &stream) return Invalid("no capture has begun on this stream");
  if (stream.after_.size() != capture->graph.size())
    capture->spoiled.Update(absl::AbortedError("a stream was not joined back into the capture"));
  capture->origin = nullptr;
  for (const std::shared_ptr<Stream>& member : Live()) {
    if (member->capture_ != capture) continue;
    member->capture_.reset();
    member->after_.clear();
  }
  GO_RETURN_IF_ERROR(capture->spoiled);
  return std::move(capture->graph);
}

absl::Status EmuStreams::Replay(Stream& stream, const Graph& graph) {
  GO_RETURN_IF_ERROR(CheckNotCapturing(stream, "Replay"));
  for (const Work& work : graph) GO_RETURN_IF_ERROR(Submit(stream, work));
  return absl::OkStatus();
}

absl::Status EmuStreams::Spoil(Capture& capture, std::string_view call) {
  const std::string message = Cat(call, " is not allowed during a capture");
  capture.spoiled.Update(absl::AbortedError(message));
  return absl::FailedPreconditionError(message);
}

std::vector<std::shared_ptr<EmuStreams::Stream>> EmuStreams::Live() {
  std::erase_if(streams_, [](const std::weak_ptr<Stream>& stream) { return stream.expired(); });
  std::vector<std::shared_ptr<Stream>> live;
  live.reserve(streams_.size());
  for (const std::weak_ptr<Stream>& stream : streams_) live.push_back(stream.lock());
  return live;
}

absl::Status EmuStreams::Drain(Stream& stream, int64_t position) {
  for (; !stream.queue_.empty() && stream.num_done_ < position; ++stream.num_done_) {
    if (fault_.ok()) fault_ = stream.queue_.front()();
    stream.queue_.pop_front();
  }
  return fault_;
}

}  // namespace graphopt::cuda
