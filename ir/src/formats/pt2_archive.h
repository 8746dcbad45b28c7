// Finds the program and the weights in a .pt2 archive.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "graphopt/ir/graph.h"
#include "ir/src/formats/json.h"

namespace graphopt {

class Pt2Archive {
 public:
  virtual ~Pt2Archive() = default;

  // The root of the exported program's JSON.
  virtual Json program() const = 0;
  // A weight by its qualified name. Sets `storage` to a name for its memory, which others may
  // share.
  virtual absl::StatusOr<Tensor> ReadWeight(std::string_view target,
                                            std::string& storage) const = 0;
};

// pt2.cc
absl::StatusOr<Graph> ReadProgram(const Pt2Archive& archive, std::shared_ptr<const OpTable> ops);

}  // namespace graphopt
