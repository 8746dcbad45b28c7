// The formats as bytes in memory.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "graphopt/ir/graph.h"
#include "ir/src/status.h"

namespace graphopt {

// Of .pb and .graph files alike. Version 2 adds symbolic sizes and weights in a second file. A
// graph is written in the oldest version that holds it, and no older than `least_version`.
inline constexpr int kFormatVersion = 2;
inline int VersionFor(const Graph& graph, int least_version) {
  return graph.symbolic_sizes().empty() ? least_version : kFormatVersion;
}
absl::Status CheckFormatVersion(int64_t version);

// In the format that the path's extension picks.
absl::StatusOr<std::string> EncodeGraph(const Graph& graph, const std::filesystem::path& path);

absl::StatusOr<std::string> EncodeProto(const Graph& graph, int least_version = 1);
// The text form with nothing left out.
std::string EncodeText(const Graph& graph, int least_version = 1);
absl::StatusOr<Graph> DecodeProto(std::string_view bytes, std::shared_ptr<const OpTable> ops);

absl::StatusOr<Graph> DecodePt2(std::string_view bytes, std::shared_ptr<const OpTable> ops);

std::string EncodeSafetensors(const TensorMap& tensors);
absl::StatusOr<TensorMap> DecodeSafetensors(std::string_view bytes);

absl::StatusOr<Tensor> TensorFromBytes(const TensorType& type, std::string_view bytes);
std::string_view BytesOf(const Tensor& tensor);

// A distinct name for every live value, indexed by id: the names that the text form prints.
std::vector<std::string> UniqueNames(const Graph& graph);

// "y = op(x)", given UniqueNames().
std::string PrintNode(const Graph& graph, NodeId node, const std::vector<std::string>& names);

// The word for a kind of weight in the text form, such as "parameter".
std::string_view KindName(Input::Kind kind);

}  // namespace graphopt
