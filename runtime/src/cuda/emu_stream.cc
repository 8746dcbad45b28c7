#include "runtime/src/cuda/emu_stream.h"

#include <utility>

namespace graphopt::cuda {

absl::Status EmuStream::Submit(std::string_view call, Work work) {
  Note(call);
  if (!capturing_) return work();
  captured_.push_back(std::move(work));
  return spoiled_;
}

absl::Status EmuStream::Outside(std::string_view call) {
  Note(call);
  if (!capturing_) return absl::OkStatus();
  spoiled_.Update(Internal(call, " is not allowed during a capture"));
  return spoiled_;
}

absl::Status EmuStream::BeginCapture() {
  GO_RETURN_IF_ERROR(Outside("BeginCapture"));
  capturing_ = true;
  return absl::OkStatus();
}

absl::StatusOr<int> EmuStream::EndCapture() {
  Note("EndCapture");
  if (!std::exchange(capturing_, false)) return Internal("no capture has begun");
  std::vector<Work> graph = std::exchange(captured_, {});
  GO_RETURN_IF_ERROR(std::exchange(spoiled_, {}));
  graphs_.push_back(std::move(graph));
  return static_cast<int>(graphs_.size()) - 1;
}

absl::Status EmuStream::Replay(int graph) {
  GO_RETURN_IF_ERROR(Outside("Replay"));
  for (const Work& work : graphs_[graph]) GO_RETURN_IF_ERROR(work());
  return absl::OkStatus();
}

void EmuStream::Note(std::string_view call) {
  if (calls_ != nullptr) calls_->emplace_back(call);
}

}  // namespace graphopt::cuda
