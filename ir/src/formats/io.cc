#include "graphopt/ir/io.h"

#include <cstring>
#include <utility>

#include "absl/strings/ascii.h"
#include "ir/src/dtypes.h"
#include "ir/src/file.h"
#include "ir/src/formats/formats.h"
#include "ir/src/formats/thunder/trace.h"

namespace graphopt {
namespace {

std::string Extension(const std::filesystem::path& path) {
  return absl::AsciiStrToLower(path.extension().string());
}

}  // namespace

absl::Status CheckFormatVersion(int64_t version) {
  if (version < 1) return Invalid("there is no format version ", version);
  if (version <= kFormatVersion) return absl::OkStatus();
  return Unimplemented("format version ", version, " needs a newer graphopt; this one reads up to ",
                       kFormatVersion);
}

absl::StatusOr<Tensor> TensorFromBytes(const TensorType& type, std::string_view bytes) {
  GO_RETURN_IF_ERROR(CheckType(type));
  if (std::ssize(bytes) != type.size_bytes()) {
    return Invalid("expected ", type.size_bytes(), " bytes for ", type, ", found ", bytes.size());
  }
  if (type.dtype == DType::kBool &&
      bytes.find_first_not_of({"\0\1", 2}) != std::string_view::npos) {
    return Invalid("a bool tensor holds a byte other than 0 and 1");
  }
  Tensor tensor(type);
  if (!bytes.empty()) std::memcpy(tensor.data(), bytes.data(), bytes.size());
  return tensor;
}

std::string_view BytesOf(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.data()), tensor.bytes().size()};
}

absl::StatusOr<Graph> LoadGraph(const std::filesystem::path& path,
                                std::shared_ptr<const OpTable> ops) {
  return LoadGraphWith(path, {std::move(ops)});
}

absl::StatusOr<Graph> LoadGraphWith(const std::filesystem::path& path, const LoadOptions& options) {
  GO_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  const std::string extension = Extension(path);
  if (bytes.empty()) return Invalid(path.string(), ": the file is empty");
  if (extension == ".graph") return ParseGraph(bytes, path.string(), options.ops);
  if (extension == ".pb") return At(DecodeProto(bytes, options.ops), path.string());
  if (extension == ".pt2") return At(DecodePt2(bytes, options.ops), path.string());
  if (extension == ".trace" || extension == ".py" || extension == ".txt" || extension == ".md") {
    return ParseTrace(bytes, path.string(), options);
  }
  return Invalid(path.string(), ": expected a graph in a .pt2, .pb, .graph or .trace file");
}

absl::StatusOr<std::string> EncodeGraph(const Graph& graph, const std::filesystem::path& path) {
  if (Extension(path) == ".graph") return PrintGraph(graph, {.stored = true});
  if (Extension(path) == ".pb") return At(EncodeProto(graph), path.string());
  return Unimplemented(path.string(), ": graphs can be written as .pb or .graph");
}

absl::Status SaveGraph(const Graph& graph, const std::filesystem::path& path) {
  GO_ASSIGN_OR_RETURN(const std::string bytes, EncodeGraph(graph, path));
  return WriteFiles({{path, bytes}});
}

absl::StatusOr<TensorMap> LoadTensors(const std::filesystem::path& path) {
  GO_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  return At(DecodeSafetensors(bytes), path.string());
}

absl::Status SaveTensors(const TensorMap& tensors, const std::filesystem::path& path) {
  return WriteFiles({{path, EncodeSafetensors(tensors)}});
}

}  // namespace graphopt
