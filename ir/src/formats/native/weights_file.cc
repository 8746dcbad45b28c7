#include "ir/src/formats/native/weights_file.h"

#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "ir/internal/formats/formats.h"

namespace graphopt {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFileKey = "graphopt.weights.file";
constexpr const char* kChecksumKey = "graphopt.weights.crc32";
// An input's name follows.
constexpr std::string_view kTensorKey = "graphopt.weights.of.";

constexpr std::string_view kExtension = ".safetensors";
constexpr size_t kChecksumDigits = 8;

std::string Checksum(const Pieces& pieces) {
  uint32_t crc = 0;
  ForEachChunk(pieces, [&](size_t, std::string_view chunk) {
    crc = Crc32(crc, chunk);
    return true;
  });
  return absl::StrCat(absl::Hex(crc, absl::kZeroPad8));
}

std::string FileName(const fs::path& graph_path, std::string_view checksum) {
  return Cat(graph_path.filename().string(), ".", checksum, kExtension);
}

std::optional<std::string> TakeMetadata(Graph& graph, const std::string& key) {
  auto entry = graph.metadata().extract(key);
  return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
}

// Beside the path as it was given, or else beside the file that it links to.
absl::StatusOr<fs::path> Locate(const std::string& name, const fs::path& graph_path) {
  if (name.find_first_of({"/\0", 2}) != std::string::npos || !name.ends_with(kExtension)) {
    return Invalid("expected the bare name of a ", kExtension, " file");
  }
  std::error_code unknown;
  for (const fs::path& graph : {graph_path, Resolved(graph_path)}) {
    fs::path file = graph.parent_path() / name;
    if (fs::is_regular_file(file, unknown)) return file;
  }
  return absl::NotFoundError("it is missing; keep it in the same folder as the graph");
}

absl::StatusOr<fs::path> Attach(Graph& graph, const std::string& name, const fs::path& graph_path) {
  GO_ASSIGN_OR_RETURN(fs::path path, Locate(name, graph_path));
  GO_ASSIGN_OR_RETURN(const Bytes bytes, MapFile(path));
  if (TakeMetadata(graph, kChecksumKey) != Checksum({bytes})) {
    return Invalid(
        "it is damaged, or belongs to another graph: its CRC-32 is not the recorded one");
  }
  GO_ASSIGN_OR_RETURN(const TensorMap tensors, DecodeSafetensors(bytes));
  for (int i = 0; i < std::ssize(graph.inputs()); ++i) {
    const std::optional<std::string> key =
        TakeMetadata(graph, Cat(kTensorKey, graph.inputs()[i].name));
    if (!key) continue;
    const auto tensor = tensors.find(*key);
    if (tensor == tensors.end()) return Invalid("it has no tensor '", *key, "'");
    GO_RETURN_IF_ERROR(graph.SetData(i, tensor->second));
  }
  // Otherwise an input that was renamed in the text would lose its data without a word.
  const auto left = graph.metadata().lower_bound(std::string(kTensorKey));
  if (left != graph.metadata().end() && left->first.starts_with(kTensorKey)) {
    return Invalid("the graph has no input '", left->first.substr(kTensorKey.size()), "'");
  }
  return path;
}

// A copy may have any extension, and a file that cannot be read may be one.
bool MayBeGraphThatNames(const fs::path& path, const std::string& name) {
  const absl::StatusOr<Bytes> file = MapFile(path);
  if (!file.ok()) return true;
  const std::string_view bytes = file->view();
  const bool binary = StartsLikeProto(bytes);
  // Other weights and archives may be huge, and have a NUL in their first bytes.
  if (!binary && bytes.substr(0, 64).find('\0') != std::string_view::npos) return false;
  const std::string spelled = binary ? name : ToString(Arg(name));
  const auto holds = [&](std::string_view text) {
    return !ForEachChunk({*file}, [&](size_t, std::string_view chunk) {
      return bytes.substr(chunk.data() - bytes.data(), chunk.size() + text.size()).find(text) ==
             std::string_view::npos;
    });
  };
  return holds(kFileKey) && (holds(spelled) || holds(name));
}

}  // namespace

DetachedWeights DetachWeights(const Graph& graph, const fs::path& graph_path) {
  DetachedWeights detached{graph, {}};
  TensorMap tensors;
  std::map<std::pair<const std::byte*, std::string>, std::string> key_by_elements;
  for (int i = 0; i < std::ssize(graph.inputs()); ++i) {
    const Input& input = graph.inputs()[i];
    if (!input.data) continue;
    std::string& key = key_by_elements[{input.data.data(), ToString(input.data.type())}];
    if (key.empty()) {
      key = input.name;
      while (key.empty() || key == "__metadata__" || tensors.contains(key)) key += '_';
      tensors[key] = input.data;
    }
    detached.graph.metadata()[Cat(kTensorKey, input.name)] = key;
    GO_CHECK(detached.graph.SetData(i, Tensor()).ok());
  }
  detached.file.pieces = EncodeSafetensors(tensors);
  const std::string checksum = Checksum(detached.file.pieces);
  const fs::path target = Resolved(graph_path);
  detached.file.path = target.parent_path() / FileName(target, checksum);
  detached.file.part_of = target;
  detached.graph.metadata()[kFileKey] = FileName(target, checksum);
  detached.graph.metadata()[kChecksumKey] = checksum;
  return detached;
}

std::optional<std::string> WeightsFileName(const Graph& graph) {
  const auto name = graph.metadata().find(kFileKey);
  return name != graph.metadata().end() ? std::optional(name->second) : std::nullopt;
}

absl::StatusOr<fs::path> AttachWeights(Graph& graph, const fs::path& graph_path) {
  const std::optional<std::string> name = TakeMetadata(graph, kFileKey);
  if (!name) return fs::path();
  return At(Attach(graph, *name, graph_path), "the weights file '", *name, "'");
}

bool MayServeACopy(const fs::path& weights, const fs::path& graph_path) {
  const fs::path target = Resolved(graph_path);
  std::error_code error;
  // Another hard link keeps the old graph, wherever it is.
  if (fs::hard_link_count(target, error) != 1) return true;
  for (fs::directory_iterator entry(weights.parent_path(), error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code dangling;
    if (entry->is_regular_file(dangling) && Resolved(entry->path()) != target &&
        MayBeGraphThatNames(entry->path(), weights.filename().string()))
      return true;
  }
  return static_cast<bool>(error);
}

std::vector<fs::path> WeightsFilesFor(const fs::path& graph_path) {
  const fs::path target = Resolved(graph_path);
  const size_t checksum_offset = target.filename().string().size() + 1;
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(target.parent_path(), error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (name.size() > checksum_offset &&
        name == FileName(target, name.substr(checksum_offset, kChecksumDigits))) {
      files.push_back(entry->path());
    }
  }
  return files;
}

}  // namespace graphopt
