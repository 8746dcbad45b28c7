#include "runtime/src/backends/cuda/cuda_backend.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <variant>

#include "runtime/src/backends/cuda/dnn_attention.h"
#include "runtime/src/backends/cuda/library_log.h"
#include "runtime/src/backends/fp8_sums.h"
#include "runtime/src/plan/gemms.h"

namespace graphopt::cuda {
namespace {

// Far more than one plan asks about. Growing sizes would otherwise add to them for ever.
constexpr size_t kMostAnswers = 4096;

// What a library said to each problem, so that it is asked once.
template <typename Call>
using Answers = std::map<std::string, std::variant<Refusal, Call>>;

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::unique_ptr<Seam> seam, const BackendOptions& options)
      : seam_(std::move(seam)), options_(options), kernels_(options.sizes_vary) {}

  std::string name() const override { return seam_->name(); }

  bool has_narrow_fp8_sums() const override {
    return seam_->is_gpu() && HasNarrowFp8Sums(seam_->compute_capability());
  }

  absl::StatusOr<Selection> Select(const Work& work) override {
    return std::visit([this](const auto& one) -> absl::StatusOr<Selection> { return For(one); },
                      work);
  }

  absl::Status Prepare() override {
    for (const std::weak_ptr<const DnnCall>& held : std::exchange(uncompiled_, {})) {
      if (const auto call = held.lock()) GO_RETURN_IF_ERROR(call->compile());
    }
    return kernels_.Compile(*seam_, [this](const absl::Status& status) { Warn(status); });
  }

  bool sees_host_memory() const override { return false; }
  absl::StatusOr<Memory> Allocate(int64_t size_bytes) override {
    return seam_->Allocate(size_bytes);
  }
  absl::Status Upload(void* to, const void* from, int64_t size_bytes) override {
    return seam_->Upload(to, from, size_bytes);
  }
  absl::Status Download(void* to, const void* from, int64_t size_bytes) override {
    return seam_->Download(to, from, size_bytes);
  }
  absl::Status Copy(void* to, const void* from, int64_t size_bytes) override {
    return seam_->Copy(to, from, size_bytes);
  }
  absl::Status Finish() override { return seam_->Synchronize(); }
  absl::Status Mark() override { return seam_->Mark(); }
  absl::StatusOr<std::vector<double>> TakeIntervalsMs() override {
    return seam_->TakeIntervalsMs();
  }

  void UseStream(std::optional<CudaStream> stream) override {
    seam_->UseStream(stream ? std::optional(stream->handle) : std::nullopt);
  }

  // A capture may neither wait for an event from outside nor leave one for it, and the replays are
  // its owner's to order.
  absl::Status TakeTurn(std::span<const std::span<const std::byte>> memory,
                        const Action& work) override {
    GO_ASSIGN_OR_RETURN(const bool captured, seam_->IsCapturing());
    if (!captured) GO_RETURN_IF_ERROR(seam_->AwaitSignal());
    seam_->Lend(memory);
    // Even a failed turn may have queued work.
    absl::Status status = work();
    seam_->Lend({});
    if (!captured) status.Update(seam_->Signal());
    return status;
  }

  absl::Status KeepIfCaptured(std::span<const Memory> memory) override {
    if (memory.empty()) return absl::OkStatus();
    GO_ASSIGN_OR_RETURN(const bool captured, seam_->IsCapturing());
    if (captured) kept_.insert(memory.begin(), memory.end());
    return absl::OkStatus();
  }

  Action Record(const Action& work) override {
    if (!may_record_) return {};
    absl::StatusOr<Action> replay = Capture(work);
    may_record_ = replay.ok();
    Warn(At(replay.status(), "steps are launched one by one"));
    return std::move(replay).value_or(nullptr);
  }

 private:
  absl::StatusOr<Selection> For(const Gemm& gemm) {
    if (gemm.cut != GroupCut::kNone)
      return Selection{.refusal = {"graphopt has no grouped kernel for a GPU"}};
    LtProblem problem = DescribeForLt(gemm);
    problem.tf32 =
        options_.tf32_products && gemm.a.dtype == DType::kF32 && seam_->compute_capability() >= 80;
    const std::string variety = Cat(Arg(problem.alpha), problem.c ? "+" : "");
    GO_ASSIGN_OR_RETURN(auto answer, AskLibrary(problem, variety, &Seam::PrepareMatmul, matmuls_));
    if (auto* refusal = std::get_if<Refusal>(&answer))
      return Selection{.refusal = std::move(*refusal)};
    const auto& call = std::get<MatmulCall>(answer);
    const auto launch = [gemm, call](std::span<void* const> buffers) {
      LtOperands operands = OperandsForLt(gemm, buffers);
      if (call.workspace_bytes > 0) operands.workspace = buffers.back();
      return call.launch(operands);
    };
    return Selection{{{LeastTraffic(gemm), launch}}, call.workspace_bytes};
  }

  // What cuDNN does with its workspace is not known, and so not counted.
  absl::StatusOr<Selection> For(Convolution convolution) {
    convolution.tf32 = options_.tf32_convolutions && convolution.dtype == DType::kF32 &&
                       seam_->compute_capability() >= 80;
    GO_ASSIGN_OR_RETURN(auto answer, AskLibrary(DescribeForDnn(convolution), "",
                                                &Seam::PrepareConvolution, dnn_calls_));
    if (auto* refusal = std::get_if<Refusal>(&answer))
      return Selection{.refusal = std::move(*refusal)};
    const auto call = Held(std::get<DnnCall>(std::move(answer)));
    const auto launch = [call](std::span<void* const> buffers) { return call->launch(buffers); };
    return Selection{{{LeastTraffic(convolution), launch}}, call->workspace_bytes};
  }

  absl::StatusOr<Selection> For(const Attention& attention) {
    AttentionCalls calls = DescribeForDnn(attention);
    if (std::string rule = BrokenRule(calls, seam_->compute_capability()); !rule.empty())
      return Selection{.refusal = {std::move(rule)}};
    const std::string variety = Cat(Arg(attention.scale), " ", attention.lead.value_or(0));
    GO_ASSIGN_OR_RETURN(auto answer,
                        AskLibrary(calls.problem, variety, &Seam::PrepareAttention, dnn_calls_));
    if (auto* refusal = std::get_if<Refusal>(&answer))
      return Selection{.refusal = std::move(*refusal)};
    const auto call = Held(std::get<DnnCall>(std::move(answer)));
    const Traffic traffic = LeastTraffic(calls);
    Selection selection{{{traffic, InTurn(std::move(calls), call)}}, call->workspace_bytes};
    if (!attention.mask || !attention.gives_sums) return selection;
    // It needs no memory but the sums.
    Selection::Launch mend = std::move(kernels_.Select(MendSums(attention)).launches[0]);
    mend.start = [start = std::move(mend.start), at = attention.buffer(Attention::kSums)](
                     std::span<void* const> buffers) { return start(buffers.subspan(at, 1)); };
    selection.launches.push_back(std::move(mend));
    return selection;
  }

  static Launcher InTurn(AttentionCalls calls, std::shared_ptr<const DnnCall> call) {
    return [calls = std::move(calls), call = std::move(call)](std::span<void* const> buffers) {
      std::vector<void*> moved(buffers.begin(), buffers.end());
      for (const Ints& offsets : calls.offset_bytes) {
        for (size_t i = 0; i < offsets.size(); ++i)
          moved[i] = static_cast<std::byte*>(buffers[i]) + offsets[i];
        GO_RETURN_IF_ERROR(call->launch(moved));
      }
      return absl::OkStatus();
    };
  }

  // The next Prepare() compiles it, if a launcher still holds it then.
  std::shared_ptr<const DnnCall> Held(DnnCall call) {
    auto held = std::make_shared<const DnnCall>(std::move(call));
    if (held->compile) uncompiled_.push_back(held);
    return held;
  }

  Selection For(const Verdict& verdict) {
    Selection selection = kernels_.Select(verdict);
    if (options_.asserts) return selection;
    Launcher& start = selection.launches[0].start;
    start = [this, verdict, asserting = start](std::span<void* const> buffers) -> absl::Status {
      GO_ASSIGN_OR_RETURN(const bool captured, seam_->IsCapturing());
      if (captured) return asserting(buffers);
      int64_t first_failed = 0;
      GO_RETURN_IF_ERROR(seam_->Download(&first_failed, buffers[0], sizeof first_failed));
      GO_RETURN_IF_ERROR(seam_->Synchronize());
      return Judge(verdict, first_failed);
    };
    return selection;
  }

  Selection For(const Clearing& clearing) {
    return {{{{0, clearing.size_bytes}, [this, clearing](std::span<void* const> buffers) {
                return seam_->Clear(buffers[0], clearing.size_bytes);
              }}}};
  }

  template <typename Other>
  Selection For(const Other& work) {
    if constexpr (requires { kernels_.Select(work); }) {
      return kernels_.Select(work);
    } else {
      return {.refusal = {"a GPU has no such step"}};
    }
  }

  // `variety` is what the call depends on besides the problem's text.
  template <typename Problem, typename Call>
  absl::StatusOr<std::variant<Refusal, Call>> AskLibrary(
      const Problem& problem, std::string_view variety,
      absl::StatusOr<Call> (Seam::*prepare)(const Problem&), Answers<Call>& answers) {
    using enum LibraryAnswer::Verdict;
    if (std::string rule = BrokenRule(problem, seam_->compute_capability()); !rule.empty())
      return Refusal{std::move(rule)};
    const std::string text = ProblemText(problem);
    std::string key = Cat(text, " ", variety);
    if (const auto known = answers.find(key); known != answers.end()) return known->second;

    absl::StatusOr<Call> call = std::invoke(prepare, seam_, problem);
    const LibraryAnswer::Verdict verdict = LibraryAnswer::VerdictOf(call.status());
    const Refusal refusal{Cat(call.status().message()), verdict == kRefused};
    if (verdict == kRefused) Warn(At(call.status(), "a slower fallback replaces ", text));
    if (seam_->is_gpu()) Warn(AppendToLibraryLog({name(), text, verdict, refusal.reason}));
    if (verdict == kFailed) return call.status();
    if (answers.size() == kMostAnswers) answers.clear();
    std::variant<Refusal, Call>& answer = answers[std::move(key)] = refusal;
    if (call.ok()) answer = *std::move(call);
    return answer;
  }

  absl::StatusOr<Action> Capture(const Action& work) {
    GO_RETURN_IF_ERROR(seam_->BeginCapture());
    const absl::Status launched = work();
    absl::StatusOr<Action> replay = seam_->EndCapture();
    GO_RETURN_IF_ERROR(launched);
    return replay;
  }

  const std::unique_ptr<Seam> seam_;
  const BackendOptions options_;
  KernelLibrary kernels_;
  Answers<MatmulCall> matmuls_;
  Answers<DnnCall> dnn_calls_;
  std::vector<std::weak_ptr<const DnnCall>> uncompiled_;
  std::set<Memory> kept_;
  bool may_record_ = true;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(std::unique_ptr<Seam> seam, const BackendOptions& options) {
  return std::make_unique<CudaBackend>(std::move(seam), options);
}

}  // namespace graphopt::cuda
