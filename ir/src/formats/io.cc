#include "graphopt/ir/io.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "ir/internal/core/limits.h"
#include "ir/internal/formats/formats.h"
#include "ir/internal/formats/recognition.h"
#include "ir/internal/support/file.h"
#include "ir/internal/support/out_of_memory.h"
#include "ir/src/formats/native/stored_lineage.h"
#include "ir/src/formats/native/weights_file.h"
#include "ir/src/formats/thunder/trace.h"

namespace graphopt {
namespace {

std::string Extension(const std::filesystem::path& path) {
  return absl::AsciiStrToLower(path.extension().string());
}

// Leaves detached weights as they are.
absl::StatusOr<Graph> ReadGraphFile(const std::filesystem::path& path, const LoadOptions& options) {
  GO_ASSIGN_OR_RETURN(const Bytes file, MapFile(path));
  const std::string_view bytes = file.view();
  const std::string extension = Extension(path);
  if (bytes.empty()) return Invalid(path.string(), ": the file is empty");
  if (extension == ".graph") return ParseGraph(bytes, path.string(), options.ops);
  if (extension == ".pb") return At(DecodeProto(file, options.ops), path.string());
  if (extension == ".pt2") return At(DecodePt2(file, options.ops), path.string());
  if (extension == ".trace" || extension == ".py" || extension == ".txt" || extension == ".md") {
    return ParseTrace(bytes, path.string(), options);
  }
  return Invalid(path.string(), ": expected a graph in a .pt2, .pb, .graph or .trace file");
}

// The weights file of the graph that is now at `path`, unless it was written for another
// graph, or a copy may need it.
std::filesystem::path OwnWeightsFile(const std::filesystem::path& path,
                                     const LoadOptions& options) {
  const std::vector<std::filesystem::path> candidates = WeightsFilesFor(path);
  std::error_code unknown;
  if (candidates.empty() || !std::filesystem::is_regular_file(path, unknown)) return {};
  const absl::StatusOr<Graph> graph = ReadGraphFile(path, options);
  for (const std::filesystem::path& candidate : candidates) {
    if (graph.ok() && WeightsFileName(*graph) == candidate.filename().string() &&
        !MayServeACopy(candidate, path))
      return candidate;
  }
  return {};
}

absl::StatusOr<FileContents> EncodeOneFile(const Graph& graph, const std::filesystem::path& path) {
  FileContents file{path, {}};
  if (Extension(path) == ".pb") {
    GO_ASSIGN_OR_RETURN(file.pieces, EncodeProto(graph));
  } else {
    file.rest = [graph](const ByteSink& write) { return WriteGraphText(graph, write); };
  }
  return file;
}

absl::StatusOr<std::vector<FileContents>> EncodeOwnFormat(const Graph& graph,
                                                          const std::filesystem::path& path,
                                                          int64_t max_inline_bytes) {
  // What is written must load again.
  int64_t count = std::ssize(graph.inputs());
  for (const NodeId node : graph.nodes()) count += std::max(graph.num_results(node), 1);
  GO_RETURN_IF_ERROR(CheckNodeCount(count));
  int64_t weight_bytes = 0;
  for (const Input& input : graph.inputs()) {
    if (input.data) weight_bytes += input.data.type().size_bytes();
  }
  std::vector<FileContents> files;
  absl::StatusOr<FileContents> file = absl::ResourceExhaustedError("");
  if (weight_bytes <= max_inline_bytes) file = EncodeOneFile(graph, path);
  // Weights just under the limit may still leave no room for the nodes.
  if (absl::IsResourceExhausted(file.status())) {
    DetachedWeights detached = DetachWeights(graph, path);
    files.push_back(std::move(detached.file));
    file = EncodeOneFile(detached.graph, path);
  }
  GO_RETURN_IF_ERROR(file.status());
  file->obsolete = OwnWeightsFile(path, {graph.shared_ops()});
  if (!files.empty() && files[0].path == file->obsolete) file->obsolete.clear();
  files.push_back(*std::move(file));
  return files;
}

}  // namespace

absl::Status CheckFormatVersion(int64_t version, int newest) {
  if (version < 1) return Invalid("there is no format version ", version);
  if (version <= newest) return absl::OkStatus();
  return Unimplemented("format version ", version, " needs a newer graphopt; this one reads up to ",
                       newest);
}

std::string_view BytesOf(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.data()), tensor.bytes().size()};
}

absl::StatusOr<Graph> LoadGraph(const std::filesystem::path& path,
                                std::shared_ptr<const OpTable> ops, const TensorMap& inputs) {
  std::filesystem::path weights_file;
  return LoadGraph(path, std::move(ops), inputs, weights_file);
}

absl::StatusOr<Graph> LoadGraph(const std::filesystem::path& path,
                                std::shared_ptr<const OpTable> ops, const TensorMap& inputs,
                                std::filesystem::path& weights_file) try {
  GO_ASSIGN_OR_RETURN(Graph graph, ReadGraphFile(path, {std::move(ops), inputs}));
  GO_ASSIGN_OR_RETURN(weights_file, At(AttachWeights(graph, path), path.string()));
  GO_RETURN_IF_ERROR(At(RestoreLineage(graph), path.string()));
  GO_RETURN_IF_ERROR(At(RecognizeDeclaredCalls(graph).status(), path.string()));
  return graph;
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

bool IsPt2Path(const std::filesystem::path& path) { return Extension(path) == ".pt2"; }

absl::StatusOr<std::vector<FileContents>> EncodeGraph(const Graph& graph,
                                                      const std::filesystem::path& path,
                                                      int64_t max_inline_bytes) {
  if (Extension(path) == ".graph" || Extension(path) == ".pb") {
    GO_ASSIGN_OR_RETURN(Graph whole, At(WithWeightsToHandBack(graph), path.string()));
    GO_ASSIGN_OR_RETURN(whole, At(WithStoredLineage(std::move(whole)), path.string()));
    return At(EncodeOwnFormat(whole, path, max_inline_bytes), path.string());
  }
  if (!IsPt2Path(path))
    return Unimplemented(path.string(), ": graphs can be written as .pb or .graph, or as .pt2");
  GO_ASSIGN_OR_RETURN(Pieces archive, At(EncodePt2(graph), path.string()));
  return std::vector<FileContents>{{path, std::move(archive)}};
}

absl::Status SaveGraph(const Graph& graph, const std::filesystem::path& path) try {
  GO_ASSIGN_OR_RETURN(const std::vector<FileContents> files, EncodeGraph(graph, path));
  return WriteFiles(files);
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

absl::StatusOr<TensorMap> LoadTensors(const std::filesystem::path& path) try {
  GO_ASSIGN_OR_RETURN(const Bytes bytes, MapFile(path));
  return At(DecodeSafetensors(bytes), path.string());
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

absl::Status SaveTensors(const TensorMap& tensors, const std::filesystem::path& path) try {
  return WriteFiles({{path, EncodeSafetensors(tensors)}});
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

}  // namespace graphopt
