// The settings and the counts.
#include "tests/stand_in/stand_in.h"

#include <dlfcn.h>
#include <fnmatch.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "ir/internal/support/file.h"
#include "tests/stand_in/control.h"

namespace graphopt::stand_in {
namespace {

using Verdict = cuda::LibraryAnswer::Verdict;

constexpr int64_t kH100Bytes = int64_t{80} << 30;

void Say(std::string_view text) { std::fputs(Cat("stand-in: ", text, "\n").c_str(), stderr); }

void OrDie(const absl::Status& status) {
  if (status.ok()) return;
  Say(Cat(status.message()));
  std::_Exit(EXIT_FAILURE);
}

void PrintCounts() {
  std::string text;
  for (const char* name : {"launches", "allocations", "waits", "compilations", "peak_bytes"})
    Append(text, text.empty() ? "" : " ", name, "=", StandInCount(name));
  Say(text);
}

absl::Status Replay(Gpu& gpu, std::string_view file, std::string_view record) {
  GO_ASSIGN_OR_RETURN(const auto answers, At(cuda::ParseLibraryLog(record), file));
  for (const cuda::LibraryAnswer& answer : answers) {
    // A rehearsal may have been appended to a GPU's record.
    if (!answer.gpu.starts_with(kGpuName) || !gpu.answers.contains(answer.problem))
      gpu.answers[answer.problem] = answer;
  }
  return absl::OkStatus();
}

absl::Status Apply(Gpu& gpu, const std::string& name, const std::string& value) {
  cuda::EmulatorOptions& options = gpu.device.options();
  if (name == "dry") {
    options.dry = true;
  } else if (name == "memory") {
    if (!absl::SimpleAtoi(value, &options.memory_bytes))
      return Invalid("expected a number of bytes, found '", value, "'");
    options.memory_bytes += gpu.device.allocated_bytes();
  } else if (name == "fail") {
    if (dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), value.c_str()) == nullptr)
      return Invalid("it does not stand in for '", value, "'");
    gpu.failing.insert(value);
  } else if (name == "refuse") {
    gpu.refusing.push_back(value);
  } else if (name == "relu_drops_nan") {
    gpu.drops_nan = true;
  } else if (name == "masked_rows_nan") {
    gpu.masked_rows_nan = true;
  } else if (name == "answers") {
    GO_ASSIGN_OR_RETURN(const std::string text, ReadFile(value));
    return Replay(gpu, value, text);
  } else if (name == "counts") {
    [[maybe_unused]] static const int kOnce = std::atexit(PrintCounts);
  } else {
    return Invalid("there is no setting '", name, "'");
  }
  return absl::OkStatus();
}

}  // namespace

Gpu& Gpu::Get() {
  static Gpu* const kGpu = [] {
    auto* gpu = new Gpu;
    gpu->Set("");
    return gpu;
  }();
  return *kGpu;
}

void Gpu::Set(std::string_view settings) {
  device.options() = {.memory_bytes = kH100Bytes, .narrow_fp8_sums = true};
  failing.clear();
  refusing.clear();
  answers.clear();
  drops_nan = masked_rows_nan = false;
  counts.clear();
  const std::initializer_list<std::pair<std::string_view, std::string_view>> records = {
#include "records.inc"
  };
  for (const auto& [file, record] : records) OrDie(Replay(*this, file, record));
  const char* variable = std::getenv("GRAPHOPT_STAND_IN");
  const std::string all = Cat(variable != nullptr ? variable : "", ";", settings);
  for (const absl::string_view setting : absl::StrSplit(all, ';', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(setting, absl::MaxSplits('=', 1));
    OrDie(Apply(*this, parts.first, parts.second));
  }
}

absl::StatusOr<std::shared_ptr<EmuStreams::Stream>> Gpu::StreamOf(cudaStream_t handle) const {
  return handle == nullptr ? default_stream : created_streams.Find(handle);
}

absl::Status Gpu::Launch(cudaStream_t stream, EmuStreams::Work work) {
  GO_ASSIGN_OR_RETURN(const auto queue, StreamOf(stream));
  return streams.Submit(*queue, [this, work = std::move(work)] {
    ++counts["launches"];
    return work();
  });
}

absl::Status Gpu::LaunchForeign() const {
  return device.options().dry ? absl::OkStatus() : Internal("only graphopt's kernels can run");
}

absl::Status Gpu::Answer(const std::string& problem) const {
  const auto recorded = answers.find(problem);
  const bool refused =
      (recorded != answers.end() && recorded->second.verdict == Verdict::kRefused) ||
      std::ranges::any_of(refusing, [&](const std::string& glob) {
        return fnmatch(glob.c_str(), problem.c_str(), 0) == 0;
      });
  return refused ? Unimplemented("the settings refuse it") : absl::OkStatus();
}

bool Gpu::DropsNan(const std::string& problem) const {
  const auto recorded = answers.find(problem);
  return drops_nan || (recorded != answers.end() && recorded->second.reason == cuda::kReluDropsNan);
}

absl::Status Run(std::string_view call, const std::function<absl::Status(Gpu&)>& body) {
  Gpu& gpu = Gpu::Get();
  const std::scoped_lock lock(gpu.mutex);
  ++gpu.counts[std::string(call)];
  if (gpu.failing.contains(call)) return absl::UnavailableError("the settings make it fail");
  absl::Status status = body(gpu);
  if (absl::IsInternal(status) || absl::IsInvalidArgument(status))
    Say(Cat(call, ": ", status.message()));
  return status;
}

void* Original(const std::string& library, const char* name) {
  void* const loaded = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  void* const function = loaded != nullptr ? dlsym(loaded, name) : nullptr;
  if (function == nullptr) OrDie(Internal("there is no ", name, " in a loaded ", library));
  return function;
}

absl::StatusOr<DType> DTypeOf(int code, std::initializer_list<std::pair<int, DType>> known) {
  const auto* const found = std::ranges::find(known, code, &std::pair<int, DType>::first);
  if (found == known.end()) return Internal("the data type ", code, " is not modelled");
  return found->second;
}

extern "C" {

void StandInSet(const char* settings) {
  const std::scoped_lock lock(Gpu::Get().mutex);
  Gpu::Get().Set(settings);
}

int64_t StandInCount(const char* name) {
  Gpu& gpu = Gpu::Get();
  const std::scoped_lock lock(gpu.mutex);
  return std::string_view(name) == "bytes" ? gpu.device.allocated_bytes() : gpu.counts[name];
}

}  // extern "C"
}  // namespace graphopt::stand_in
