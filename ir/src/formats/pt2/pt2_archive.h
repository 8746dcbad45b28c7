// Finds the program and the weights in a .pt2 archive.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "graphopt/ir/graph.h"
#include "ir/internal/support/json.h"

namespace graphopt {

struct StoredWeight {
  Tensor data;
  std::string storage;  // a name for its memory, which others may share
  // In that memory, in elements. Up to torch 2.8 the program itself records 0 for every tensor.
  int64_t offset = 0;
  std::optional<bool> requires_grad = {};  // if the archive says
};

class Pt2Archive {
 public:
  virtual ~Pt2Archive() = default;

  // The root of the exported program's JSON.
  virtual Json program() const = 0;
  // A weight by its qualified name.
  virtual absl::StatusOr<StoredWeight> ReadWeight(std::string_view target) const = 0;
};

// pt2.cc
absl::StatusOr<Graph> ReadProgram(const Pt2Archive& archive, std::shared_ptr<const OpTable> ops);

}  // namespace graphopt
