#include "runtime/src/backends/cuda/kernel_library.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/escaping.h"
#include "kernels/internal/cuda/generator.h"
#include "kernels/internal/cuda/stages.h"
#include "runtime/src/backends/cuda/kernel_cache.h"

namespace graphopt::cuda {
namespace {

// It comes first in a kernel's source, where the name will.
constexpr std::string_view kNoName = "@";

absl::StatusOr<std::optional<KernelCache>> OpenCache() {
  GO_ASSIGN_OR_RETURN(const std::filesystem::path folder, KernelCache::DefaultFolder());
  if (folder.empty()) return std::nullopt;
  return KernelCache::Open(folder);
}

absl::StatusOr<std::vector<KernelCall>> CompileOrFind(
    Seam& seam, const Source& source, const std::function<void(const absl::Status&)>& warn) {
  const auto warn_of_cache = [&](const absl::Status& status) {
    warn(At(status, "compiled kernels are not cached (GRAPHOPT_CACHE_DIR names another folder)"));
  };
  const std::string text = (seam.is_gpu() ? GpuPlatform() : EmuPlatform()) + source.text;
  const std::string key = Cat(seam.toolchain(), "\n", text);
  const absl::StatusOr<std::optional<KernelCache>> opened = OpenCache();
  warn_of_cache(opened.status());
  const std::optional<KernelCache> cache = opened.value_or(std::nullopt);
  if (const std::optional<std::string> cached = cache ? cache->Find(key) : std::nullopt) {
    // An entry that is whole may still not load, as after a change of the system's libraries.
    if (auto loaded = seam.Load(*cached, source.names); loaded.ok()) return loaded;
  }
  GO_ASSIGN_OR_RETURN(const std::string binary, seam.Compile(text));
  GO_ASSIGN_OR_RETURN(std::vector<KernelCall> loaded, seam.Load(binary, source.names));
  if (cache) warn_of_cache(cache->Store(key, binary));
  return loaded;
}

}  // namespace

// A kernel's words are its buffers, its scratch memory and its counters, whether it has those or
// not.
Launcher KernelLibrary::Add(std::string source, LaunchShape shape, int num_buffers,
                            bool has_counters) {
  const auto [entry, is_new] = kernels_.try_emplace(std::move(source));
  if (is_new) pending_.push_back(&*entry);
  return [&launch = entry->second, shape, has_counters,
          words = std::vector<void*>(num_buffers + 2)](std::span<void* const> buffers) mutable {
    std::ranges::copy(buffers, words.begin());
    if (has_counters) words.back() = buffers.back();
    return launch(shape, words);
  };
}

Selection KernelLibrary::Select(const Kernel& kernel) {
  const Geometry geometry = ChooseGeometry(kernel);
  Launcher launcher =
      Add(GenerateKernel(kNoName, kernel, geometry), {geometry.blocks, geometry.shared_bytes},
          kernel.num_buffers, geometry.num_counters > 0);
  return {{{geometry.traffic, std::move(launcher)}},
          geometry.scratch_bytes,
          geometry.num_counters * SizeBytes(DType::kU32)};
}

Selection KernelLibrary::Select(const Routine& routine) {
  const Stages stages = StagesOf(routine);
  Selection selection{.scratch_bytes = stages.scratch_bytes};
  for (int i = 0; i < std::ssize(stages.list); ++i) {
    const Stage& stage = stages.list[i];
    selection.launches.push_back(
        {stage.traffic, Add(GenerateStage(kNoName, routine, i), {stage.blocks, stage.shared_bytes},
                            routine.num_buffers(), false)});
  }
  return selection;
}

Selection KernelLibrary::Select(const Verdict& verdict) {
  std::string source = Cat("GO_KERNEL(", kNoName, ", 3) {\n  if (ThreadIndex() > 0) return;\n",
                           "  const I64 failed = ReadGlobal(static_cast<I64*>(args.at[0]), 0);\n");
  const std::vector<std::string>& messages = verdict.messages;
  for (size_t end = 1; end <= messages.size(); ++end) {
    if (end < messages.size() && messages[end] == messages[end - 1]) continue;
    Append(source, "  if (failed < ", end, ") return Abort(\"", absl::CEscape(messages[end - 1]),
           "\");\n");
  }
  return {{{{}, Add(source + "}\n", {}, 1, false)}}};
}

Source KernelLibrary::PendingSource() const {
  Source source{Skeletons(), {}};
  for (const Entry* entry : pending_) {
    std::string text = entry->first;
    source.names.push_back(Cat("kernel_", source.names.size()));
    Append(source.text, "\n",
           text.replace(text.find(kNoName), kNoName.size(), source.names.back()));
  }
  return source;
}

absl::Status KernelLibrary::Compile(Seam& seam,
                                    const std::function<void(const absl::Status&)>& warn) {
  if (pending_.empty()) return absl::OkStatus();
  GO_ASSIGN_OR_RETURN(std::vector<KernelCall> loaded, CompileOrFind(seam, PendingSource(), warn));
  for (size_t i = 0; i < loaded.size(); ++i) pending_[i]->second = std::move(loaded[i]);
  pending_.clear();
  return absl::OkStatus();
}

Source GenerateSource(std::span<const Step* const> steps) {
  KernelLibrary library;
  for (const Step* step : steps) {
    std::visit(
        [&](const auto& work) {
          if constexpr (requires { library.Select(work); }) library.Select(work);
        },
        step->work);
  }
  return library.PendingSource();
}

}  // namespace graphopt::cuda
