#include "runtime/src/backends/cuda/cuda_backend.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "kernels/internal/cuda/generator.h"
#include "kernels/internal/cuda/stages.h"
#include "runtime/src/backends/cuda/kernel_cache.h"
#include "runtime/src/backends/cuda/library_log.h"
#include "runtime/src/backends/fp8_sums.h"
#include "runtime/src/plan/gemms.h"

namespace graphopt::cuda {
namespace {

// A caching allocator soon cycles through a few addresses. These bound the cost if it does not.
constexpr size_t kMostGraphs = 16;
constexpr size_t kMostRemembered = 64;

// The source of a step's kernel, or an empty string for a library call.
std::string SourceOf(std::string_view name, const Work& work) {
  if (const auto* kernel = std::get_if<Kernel>(&work))
    return GenerateKernel(name, *kernel, ChooseGeometry(*kernel));
  const auto* routine = std::get_if<Routine>(&work);
  return routine != nullptr ? GenerateStage(name, *routine) : "";
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(std::unique_ptr<Seam> seam) : seam_(std::move(seam)) {}

  std::string name() const override { return seam_->name(); }

  bool has_narrow_fp8_sums() const override {
    return seam_->is_gpu() && HasNarrowFp8Sums(seam_->compute_capability());
  }

  Refusal Ask(const Gemm& gemm) override {
    return AskLibrary(DescribeForLt(gemm), &Seam::PrepareMatmul);
  }
  Refusal Ask(const Convolution& convolution) override {
    return AskLibrary(DescribeForDnn(convolution), &Seam::PrepareConvolution);
  }

  Cost CostOf(const Gemm& gemm) const override { return {LeastTraffic(gemm)}; }

  Cost CostOf(const Kernel& kernel) const override {
    const Geometry geometry = ChooseGeometry(kernel);
    return {geometry.traffic, geometry.scratch_bytes};
  }

  std::vector<Cost> CostOf(const Routine& routine) const override {
    const Stages stages = StagesOf(routine);
    std::vector<Cost> costs;
    costs.reserve(stages.list.size());
    for (const Stage& stage : stages.list) costs.push_back({stage.traffic, stages.scratch_bytes});
    return costs;
  }

  // What cuDNN does with its workspace is not known, and so not counted.
  absl::StatusOr<Cost> CostOf(const Convolution& convolution) override {
    GO_ASSIGN_OR_RETURN(const PreparedConvolution prepared,
                        seam_->PrepareConvolution(DescribeForDnn(convolution)));
    return Cost{LeastTraffic(convolution), prepared.workspace_bytes};
  }

  bool sees_host_memory() const override { return false; }
  absl::StatusOr<std::byte*> Allocate(int64_t size_bytes) override {
    return seam_->Allocate(size_bytes);
  }
  absl::Status Upload(void* to, const Tensor& from) override {
    return seam_->Upload(to, from.data(), from.bytes().size());
  }
  absl::Status Download(Tensor& to, const void* from) override {
    return seam_->Download(to.data(), from, to.bytes().size());
  }
  absl::Status Copy(void* to, const void* from, int64_t size_bytes) override {
    return seam_->Copy(to, from, size_bytes);
  }
  absl::Status Finish() override { return seam_->Synchronize(); }
  absl::Status Mark() override { return seam_->Mark(); }
  absl::StatusOr<std::vector<double>> TakeIntervalsMs() override {
    return seam_->TakeIntervalsMs();
  }

  // A CUDA graph holds addresses, so it is captured when they come a second time. The first run is
  // also the warm-up that the libraries want, and a graph that runs only once never pays for one.
  absl::Status TakeSteps(const std::function<absl::Status()>& launch_all,
                         const std::vector<void*>& addresses) override {
    if (!graphs_.contains(addresses) && may_capture_) {
      if (seen_once_.erase(addresses) == 0) {
        if (seen_once_.size() == kMostRemembered) seen_once_.clear();
        seen_once_.insert(addresses);
      } else if (const absl::StatusOr<int> graph = Capture(launch_all); graph.ok()) {
        graphs_[addresses] = *graph;
      } else {
        may_capture_ = false;
        Warn(At(graph.status(), "steps are launched one by one"));
      }
    }
    const auto graph = graphs_.find(addresses);
    return graph != graphs_.end() ? seam_->Replay(graph->second) : launch_all();
  }

  absl::Status OnStream(CudaStream stream, std::span<const std::span<const std::byte>> memory,
                        const std::function<absl::Status()>& work) override {
    for (const std::span<const std::byte> bytes : memory) {
      if (reinterpret_cast<uintptr_t>(bytes.data()) % kBufferAlignment != 0)
        return Invalid("a tensor in device memory must be aligned to ", kBufferAlignment, " bytes");
    }
    GO_RETURN_IF_ERROR(seam_->EnterStream(stream.handle, memory));
    // Even a failed run may have queued work on memory that the caller is about to free.
    absl::Status status = work();
    status.Update(seam_->LeaveStream(stream.handle));
    return status;
  }

  absl::StatusOr<std::vector<Launcher>> Prepare(std::span<const Step* const> steps) override {
    const Source source = GenerateSource(steps);
    if (!source.names.empty()) GO_RETURN_IF_ERROR(Load(source));
    std::vector<Launcher> launchers;
    int64_t num_counters = 0;
    for (size_t i = 0; i < steps.size(); ++i) {
      const Work& work = steps[i]->work;
      if (const auto* gemm = std::get_if<Gemm>(&work)) {
        GO_ASSIGN_OR_RETURN(launchers.emplace_back(), PrepareGemm(*gemm));
      } else if (const auto* convolution = std::get_if<Convolution>(&work)) {
        GO_ASSIGN_OR_RETURN(launchers.emplace_back(), PrepareConvolution(*convolution));
      } else if (const auto* routine = std::get_if<Routine>(&work)) {
        const Stage stage = StagesOf(*routine).list[routine->stage];
        launchers.push_back(PrepareLaunch(source.kernel_of[i], {stage.blocks, stage.shared_bytes},
                                          routine->num_buffers()));
      } else {
        const auto& kernel = std::get<Kernel>(work);
        const Geometry geometry = ChooseGeometry(kernel);
        num_counters = std::max(num_counters, geometry.num_counters);
        launchers.push_back(PrepareLaunch(
            source.kernel_of[i], {geometry.blocks, geometry.shared_bytes}, kernel.num_buffers));
      }
    }
    // Each kernel leaves the counters at zero, so this is the only time that they are cleared.
    const Tensor zeros({DType::kU32, {num_counters}});
    GO_ASSIGN_OR_RETURN(counters_, Allocate(zeros.type().size_bytes()));
    GO_RETURN_IF_ERROR(Upload(counters_, zeros));
    GO_RETURN_IF_ERROR(Finish());
    return launchers;
  }

 private:
  template <typename Problem, typename Prepare>
  Refusal AskLibrary(const Problem& problem, Prepare prepare) {
    using enum LibraryAnswer::Verdict;
    if (std::string rule = BrokenRule(problem, seam_->compute_capability()); !rule.empty())
      return {std::move(rule)};
    const auto [entry, is_new] = answers_.try_emplace(ProblemText(problem));
    auto& [text, refusal] = *entry;
    if (!is_new || !failure().ok()) return refusal;
    const absl::Status prepared = std::invoke(prepare, seam_, problem).status();
    const LibraryAnswer::Verdict verdict = LibraryAnswer::VerdictOf(prepared);
    refusal = {Cat(prepared.message()), verdict == kRefused};
    if (verdict == kFailed) Fail(prepared);
    if (verdict == kRefused) Warn(At(prepared, "a slower fallback replaces ", text));
    if (seam_->is_gpu()) Warn(AppendToLibraryLog({name(), text, verdict, refusal.reason}));
    return refusal;
  }

  absl::StatusOr<int> Capture(const std::function<absl::Status()>& launch_all) {
    if (graphs_.size() == kMostGraphs)
      return absl::ResourceExhaustedError("the tensors' addresses keep changing");
    GO_RETURN_IF_ERROR(seam_->BeginCapture());
    const absl::Status launched = launch_all();
    absl::StatusOr<int> graph = seam_->EndCapture();
    GO_RETURN_IF_ERROR(launched);
    return graph;
  }

  void WarnOfCache(const absl::Status& status) {
    Warn(At(status, "compiled kernels are not cached (GRAPHOPT_CACHE_DIR names another folder)"));
  }

  std::optional<KernelCache> OpenCache() {
    const absl::StatusOr<std::filesystem::path> folder = KernelCache::DefaultFolder();
    if (folder.ok() && folder->empty()) return std::nullopt;
    absl::StatusOr<KernelCache> cache = folder.ok() ? KernelCache::Open(*folder) : folder.status();
    WarnOfCache(cache.status());
    return cache.ok() ? std::optional(*std::move(cache)) : std::nullopt;
  }

  absl::Status Load(const Source& source) {
    const std::string text = (seam_->is_gpu() ? GpuPlatform() : EmuPlatform()) + source.text;
    const std::string key = Cat(seam_->toolchain(), "\n", text);
    const std::optional<KernelCache> cache = OpenCache();
    // An entry that is whole may still not load, as after a change of the system's libraries.
    if (const std::optional<std::string> cached = cache ? cache->Find(key) : std::nullopt;
        cached && seam_->Load(*cached, source.names).ok())
      return absl::OkStatus();
    GO_ASSIGN_OR_RETURN(const std::string binary, seam_->Compile(text));
    GO_RETURN_IF_ERROR(seam_->Load(binary, source.names));
    if (cache) WarnOfCache(cache->Store(key, binary));
    return absl::OkStatus();
  }

  Launcher PrepareLaunch(int kernel, LaunchShape shape, int num_buffers) {
    return [this, kernel, shape, pointers = std::vector<void*>(num_buffers + 2)](
               std::span<void* const> buffers) mutable {
      std::ranges::copy(buffers, pointers.begin());
      pointers.back() = counters_;
      return seam_->Launch(kernel, shape, pointers);
    };
  }

  absl::StatusOr<Launcher> PrepareConvolution(const Convolution& convolution) {
    GO_ASSIGN_OR_RETURN(const PreparedConvolution prepared,
                        seam_->PrepareConvolution(DescribeForDnn(convolution)));
    return Launcher([this, number = prepared.number](std::span<void* const> buffers) {
      return seam_->Convolve(number, buffers);
    });
  }

  absl::StatusOr<Launcher> PrepareGemm(const Gemm& gemm) {
    GO_ASSIGN_OR_RETURN(const int matmul, seam_->PrepareMatmul(DescribeForLt(gemm)));
    return Launcher([this, matmul, &gemm](std::span<void* const> buffers) {
      return seam_->Matmul(matmul, OperandsForLt(gemm, buffers));
    });
  }

  const std::unique_ptr<Seam> seam_;
  std::map<std::string, Refusal> answers_;  // by ProblemText()
  std::byte* counters_ = nullptr;
  bool may_capture_ = true;
  std::set<std::vector<void*>> seen_once_;
  std::map<std::vector<void*>, int> graphs_;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(std::unique_ptr<Seam> seam) {
  return std::make_unique<CudaBackend>(std::move(seam));
}

Source GenerateSource(std::span<const Step* const> steps) {
  Source source{Skeletons(), {}, {}};
  std::map<std::string, int> known;
  for (const Step* step : steps) {
    std::string unnamed = SourceOf("", step->work);
    if (unnamed.empty()) {
      source.kernel_of.push_back(-1);
      continue;
    }
    const auto [entry, added] = known.try_emplace(std::move(unnamed), source.names.size());
    source.kernel_of.push_back(entry->second);
    if (!added) continue;
    source.names.push_back(Cat("kernel_", entry->second));
    Append(source.text, "\n", SourceOf(source.names.back(), step->work));
  }
  return source;
}

}  // namespace graphopt::cuda
