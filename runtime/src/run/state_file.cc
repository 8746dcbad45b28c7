#include "runtime/internal/state_file.h"

#include <charconv>
#include <utility>

#include "ir/internal/formats/formats.h"

namespace graphopt {
namespace {

constexpr uint64_t kStateVersion = 1;
constexpr const char* kVersionKey = "graphopt.state_version";
constexpr const char* kStepsKey = "graphopt.steps";
constexpr const char* kSeedKey = "graphopt.seed";
constexpr const char* kRecipeKey = "graphopt.recipe";
// So that adding the steps of a run cannot overflow.
constexpr uint64_t kMaxSteps = uint64_t{1} << 62;

absl::StatusOr<std::optional<uint64_t>> Number(const TensorFileMetadata& metadata, const char* key,
                                               uint64_t max = UINT64_MAX) {
  const auto found = metadata.find(key);
  if (found == metadata.end()) return std::optional<uint64_t>();
  const std::string& text = found->second;
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || number > max)
    return Invalid(key, ": expected a number from 0 to ", max, ", found '", text, "'");
  return std::optional(number);
}

absl::StatusOr<SavedState> DecodeState(const Bytes& bytes) {
  TensorFileMetadata metadata;
  absl::StatusOr<TensorMap> tensors = DecodeSafetensors(bytes, &metadata);
  // The version comes first, because a newer file may hold tensors that cannot be read here.
  GO_ASSIGN_OR_RETURN(const std::optional<uint64_t> version, Number(metadata, kVersionKey));
  if (version > kStateVersion) {
    return Unimplemented("the state file has version ", metadata[kVersionKey],
                         ", and this graphopt reads up to ", kStateVersion);
  }
  SavedState state;
  GO_ASSIGN_OR_RETURN(state.tensors, std::move(tensors));
  GO_ASSIGN_OR_RETURN(const std::optional<uint64_t> steps, Number(metadata, kStepsKey, kMaxSteps));
  state.steps = static_cast<int64_t>(steps.value_or(0));
  GO_ASSIGN_OR_RETURN(state.seed, Number(metadata, kSeedKey));
  if (metadata.contains(kRecipeKey)) state.recipe = metadata[kRecipeKey];
  return state;
}

}  // namespace

std::string RecipeOf(const Graph& graph) {
  const auto recipe = graph.metadata().find("fp8.recipe");
  return recipe == graph.metadata().end() ? "none" : recipe->second;
}

Pieces EncodeState(const SavedState& state) {
  TensorFileMetadata metadata = {{kVersionKey, Cat(kStateVersion)}, {kStepsKey, Cat(state.steps)}};
  if (state.seed) metadata[kSeedKey] = Cat(*state.seed);
  if (state.recipe) metadata[kRecipeKey] = *state.recipe;
  return EncodeSafetensors(state.tensors, metadata);
}

absl::StatusOr<SavedState> LoadState(const std::filesystem::path& path) {
  GO_ASSIGN_OR_RETURN(const Bytes bytes, MapFile(path));
  return At(DecodeState(bytes), path.string());
}

}  // namespace graphopt
