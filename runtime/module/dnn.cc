// The problems that go to cuDNN, for a module that was built with it or without.
#include "runtime/module/module.h"

#ifdef GRAPHOPT_HAVE_CUDNN

#include <algorithm>
#include <utility>

#include "runtime/module/dnn_graph.h"

namespace graphopt::cuda {
namespace {

// The first that tells an engine's workspace before it compiles the engine.
constexpr int kLeastForConvolutions = 90200;
// Earlier ones need workarounds for lengths that do not fill a tile.
constexpr int kLeastForAttention = 91600;

class NvidiaDnn final : public Dnn {
 public:
  explicit NvidiaDnn(Seam& seam) : seam_(seam) {}

  absl::StatusOr<DnnCall> Prepare(const Convolution& problem) override {
    GO_RETURN_IF_ERROR(Open(kLeastForConvolutions));
    GO_ASSIGN_OR_RETURN(const auto graph, WriteGraph(problem, handle_.get()));
    return CallOf(graph);
  }

  absl::StatusOr<DnnCall> Prepare(const Attention& problem) override {
    GO_RETURN_IF_ERROR(Open(kLeastForAttention));
    GO_ASSIGN_OR_RETURN(const auto graph, WriteGraph(problem, handle_.get()));
    if (problem.mask && !problem.backward) GO_RETURN_IF_ERROR(TryMasks(MaskTrialFor(problem)));
    return CallOf(graph);
  }

 private:
  absl::Status Open(int least_version) {
    GO_RETURN_IF_ERROR(LoadDnn(least_version));
    if (!handle_) {
      GO_ASSIGN_OR_RETURN(handle_, CreateDnnHandle());
    }
    return absl::OkStatus();
  }

  absl::Status TryMasks(const Attention& trial) {
    const auto known = std::ranges::find(trials_, trial, &Trial::first);
    if (known != trials_.end()) return known->second;
    GO_ASSIGN_OR_RETURN(void* stream, seam_.Stream());
    absl::Status outcome = RunMaskTrial(trial, handle_.get(), static_cast<cudaStream_t>(stream));
    if (outcome.ok() || absl::IsFailedPrecondition(outcome)) trials_.emplace_back(trial, outcome);
    return outcome;
  }

  // Asking the seam for its stream also makes its GPU current.
  DnnCall CallOf(const std::shared_ptr<DnnGraph>& graph) {
    return {graph->workspace_bytes(),
            [this, graph](std::span<void* const> buffers) -> absl::Status {
              GO_ASSIGN_OR_RETURN(void* stream, seam_.Stream());
              return graph->Run(buffers, static_cast<cudaStream_t>(stream));
            },
            [this, graph] {
              GO_RETURN_IF_ERROR(seam_.Stream().status());
              return graph->Compile();
            }};
  }

  using Trial = std::pair<Attention, absl::Status>;

  Seam& seam_;
  DnnHandle handle_;
  std::vector<Trial> trials_;
};

}  // namespace

std::unique_ptr<Dnn> MakeDnn(Seam& seam) { return std::make_unique<NvidiaDnn>(seam); }

}  // namespace graphopt::cuda

#else

namespace graphopt::cuda {
namespace {

class MissingDnn final : public Dnn {
  absl::StatusOr<DnnCall> Prepare(const Convolution& /*problem*/) override { return missing_; }
  absl::StatusOr<DnnCall> Prepare(const Attention& /*problem*/) override { return missing_; }

  const absl::Status missing_ = absl::FailedPreconditionError("graphopt was built without cuDNN");
};

}  // namespace

std::unique_ptr<Dnn> MakeDnn(Seam& /*seam*/) { return std::make_unique<MissingDnn>(); }

}  // namespace graphopt::cuda

#endif
