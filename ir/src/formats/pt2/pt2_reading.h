// How the reader understood a program, for the writer that hands it back.
#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ir/internal/import/aten_spellings.h"
#include "ir/src/formats/pt2/pt2_archive.h"

namespace graphopt {

// Tensors and storages go by numbers. Names in several subgraphs may stand for one tensor.
struct Pt2Reading {
  struct Tensor {
    RecordedTensor recorded;
    std::string key;  // of its label
    uint32_t storage = 0;
  };
  struct Call {
    std::vector<NodeId> nodes;
    std::vector<uint32_t> written;                          // storages
    std::vector<std::pair<uint32_t, std::string>> updated;  // as in Importer
  };

  Graph graph;
  std::unordered_map<uint32_t, Tensor> tensors = {};
  // By the JSON of a graph, and of a node. The branches of a cond are left out.
  std::map<const JsonValue*, std::unordered_map<std::string, uint32_t>> names = {};
  std::unordered_map<const JsonValue*, Call> calls = {};
  std::map<NodeId, std::vector<RecordedVersion>> versions = {};
};

absl::StatusOr<Pt2Reading> Reread(const Pt2Archive& archive, std::shared_ptr<const OpTable> ops);

}  // namespace graphopt
