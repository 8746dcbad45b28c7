// Weights that are too large for a .pb or .graph file, in a safetensors file beside it.
//
// The graph's metadata names that file, its CRC-32, and the tensor in it that each weight takes.
// The file's own name holds the CRC, so new weights never overwrite those of the old graph.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "graphopt/ir/graph.h"
#include "ir/internal/support/file.h"

namespace graphopt {

struct DetachedWeights {
  Graph graph;  // without data, and with the metadata that finds it
  FileContents file;
};
DetachedWeights DetachWeights(const Graph& graph, const std::filesystem::path& graph_path);

// Of a graph whose weights are detached.
std::optional<std::string> WeightsFileName(const Graph& graph);

// Undoes DetachWeights, and gives the file's path. For a graph that names no such file, does
// nothing and gives an empty one.
absl::StatusOr<std::filesystem::path> AttachWeights(Graph& graph,
                                                    const std::filesystem::path& graph_path);

// Whether the graph at `graph_path` may have a copy, under any name, that needs this weights file.
bool MayServeACopy(const std::filesystem::path& weights, const std::filesystem::path& graph_path);

// The files that are named and placed as DetachWeights does it for `graph_path`.
std::vector<std::filesystem::path> WeightsFilesFor(const std::filesystem::path& graph_path);

}  // namespace graphopt
