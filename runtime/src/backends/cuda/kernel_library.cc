#include "runtime/src/backends/cuda/kernel_library.h"

#include <bit>
#include <optional>
#include <utility>

#include "absl/strings/escaping.h"
#include "kernels/internal/cuda/generator.h"
#include "runtime/src/backends/cuda/kernel_cache.h"

namespace graphopt::cuda {
namespace {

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

Launcher LauncherOf(const KernelCall& call, Launch launch) {
  std::vector<void*> words;
  words.reserve(launch.code.words.size());
  for (const int64_t word : launch.code.words) words.push_back(std::bit_cast<void*>(word));
  return [&call, launch = std::move(launch),
          words = std::move(words)](std::span<void* const> buffers) mutable {
    for (const auto& [word, buffer] : launch.addresses)
      words[word] = static_cast<std::byte*>(buffers[buffer]) + launch.code.words[word];
    return call({launch.blocks, launch.shared_bytes}, words);
  };
}

}  // namespace

const KernelCall& KernelLibrary::CallOf(std::string source) {
  const auto [entry, is_new] = kernels_.try_emplace(std::move(source));
  if (is_new) pending_.push_back(&*entry);
  return entry->second;
}

Selection KernelLibrary::Add(Launches launches) {
  Selection selection{.scratch_bytes = launches.scratch_bytes,
                      .zeroed_bytes = launches.num_counters * SizeBytes(DType::kU32)};
  for (Launch& launch : launches.list) {
    const KernelCall& call = CallOf(std::exchange(launch.code.text, {}));
    const Traffic traffic = launch.traffic;
    selection.launches.push_back({traffic, LauncherOf(call, std::move(launch))});
  }
  for (std::string& source : launches.likely) CallOf(std::move(source));
  return selection;
}

Selection KernelLibrary::Select(const Verdict& verdict) {
  std::string source = Cat("GO_KERNEL(", kNoName, ", 1) {\n  if (ThreadIndex() > 0) return;\n",
                           "  const I64 failed = ReadGlobal(static_cast<I64*>(args.at[0]), 0);\n");
  const std::vector<std::string>& messages = verdict.messages;
  for (size_t end = 1; end <= messages.size(); ++end) {
    if (end < messages.size() && messages[end] == messages[end - 1]) continue;
    Append(source, "  if (failed < ", end, ") return Abort(\"", absl::CEscape(messages[end - 1]),
           "\");\n");
  }
  return Add({.list = {{.code = {source + "}\n", {0}}, .addresses = {{0, 0}}}}});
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
  specializer_.EndPlan();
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
