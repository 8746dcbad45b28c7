// The emulator's stream: it does work at once, or captures it by the rules of CUDA's graphs.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/src/status.h"

namespace graphopt::cuda {

class EmuStream {
 public:
  // It must hold copies of its arguments, which a capture thereby freezes.
  using Work = std::function<absl::Status()>;

  // `calls`, if set, gets the name of each call that the host makes.
  explicit EmuStream(std::vector<std::string>* calls) : calls_(calls) {}

  // For a call that can be captured.
  absl::Status Submit(std::string_view call, Work work);
  // For any other. During a capture it fails, and spoils the capture.
  absl::Status Outside(std::string_view call);

  absl::Status BeginCapture();
  absl::StatusOr<int> EndCapture();
  absl::Status Replay(int graph);

 private:
  void Note(std::string_view call);

  std::vector<std::string>* calls_;
  bool capturing_ = false;
  absl::Status spoiled_;
  std::vector<Work> captured_;
  std::vector<std::vector<Work>> graphs_;
};

}  // namespace graphopt::cuda
