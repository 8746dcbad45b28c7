// The formats as bytes in memory.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "graphopt/ir/graph.h"
#include "ir/internal/support/file.h"
#include "ir/internal/support/status.h"

namespace graphopt {

// Of .pb and .graph files alike. Version 2 adds symbolic sizes and weights in a second file, and
// version 3 a record of how an unknown op's operands share memory. All are read, and the newest is
// written.
inline constexpr int kFormatVersion = 3;
absl::Status CheckFormatVersion(int64_t version, int newest = kFormatVersion);

// The files to write, in order, for the format that the path's extension picks. In .pb and .graph,
// weights of more than `max_inline_bytes` in all go to a file of their own. The default is
// protobuf's limit on a message.
absl::StatusOr<std::vector<FileContents>> EncodeGraph(const Graph& graph,
                                                      const std::filesystem::path& path,
                                                      int64_t max_inline_bytes = INT32_MAX);

// As LoadGraph(). `weights_file` becomes the file beside the graph that holds its weights, if any.
absl::StatusOr<Graph> LoadGraph(const std::filesystem::path& path,
                                std::shared_ptr<const OpTable> ops, const TensorMap& inputs,
                                std::filesystem::path& weights_file);

// Both share the weights' bytes.
absl::StatusOr<Pieces> EncodeProto(const Graph& graph);
absl::StatusOr<Graph> DecodeProto(const Bytes& file, std::shared_ptr<const OpTable> ops);
bool StartsLikeProto(std::string_view bytes);

// The text form with all that is stored. Stops and gives false once the sink does.
bool WriteGraphText(const Graph& graph, const ByteSink& write);

bool IsPt2Path(const std::filesystem::path& path);
// Shares the weights' bytes. Fused ops must have been lowered. `notes` get what a user should know
// of how the program differs from the graph, or from the one that was read.
absl::StatusOr<Pieces> EncodePt2(const Graph& graph, std::vector<std::string>* notes = nullptr);
// Gives back those of its folded weights that its program, when handed back, still reads.
absl::StatusOr<Graph> WithWeightsToHandBack(Graph graph);
// The calls, layouts and signature that the file of such a graph would have, as the JSON of its
// program.
absl::StatusOr<std::string> DescribeForPyTorch(const Graph& graph,
                                               std::vector<std::string>* notes = nullptr);
absl::StatusOr<Graph> DecodePt2(const Bytes& bytes, std::shared_ptr<const OpTable> ops);

namespace pt2 {
// Whether the node is a gemm of FP8 operands that a .pt2 file has to multiply in f32.
bool IsWrittenWithoutFp8(const Graph& graph, NodeId node);
}  // namespace pt2

// The text that a safetensors file's header may hold.
using TensorFileMetadata = std::map<std::string, std::string>;
Pieces EncodeSafetensors(const TensorMap& tensors, const TensorFileMetadata& metadata = {});
// Adds to `metadata`, unless that is null.
absl::StatusOr<TensorMap> DecodeSafetensors(const Bytes& file,
                                            TensorFileMetadata* metadata = nullptr);

// The bytes must be just the elements, in row-major order. They are shared if they are aligned.
absl::StatusOr<Tensor> TensorFromBytes(const TensorType& type, const Bytes& bytes);
std::string_view BytesOf(const Tensor& tensor);

// A distinct name for every live value, indexed by id: the names that the text form prints.
std::vector<std::string> UniqueNames(const Graph& graph);

// "y = op(x)", given UniqueNames().
std::string PrintNode(const Graph& graph, NodeId node, const std::vector<std::string>& names);

// The word for a kind of weight in the text form, such as "parameter".
std::string_view KindName(Input::Kind kind);

}  // namespace graphopt
