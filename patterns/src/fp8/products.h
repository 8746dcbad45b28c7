// The many spellings of a matrix product, read as one.
#pragma once

#include <optional>
#include <string>

#include "graphopt/ir/graph.h"

namespace graphopt::fp8 {

// An operand as the product sees it: `root` reshaped to [rows, columns], and perhaps transposed.
// The forward and backward products that read one tensor have the same root.
struct Matrix {
  ValueId root;
  int64_t rows = 0;
  int64_t columns = 0;
  bool transposed = false;
  // If it is a stack of such matrices, one for each group: how many.
  std::optional<int64_t> groups = {};

  // A shape of one of its matrices, as that of them all.
  Ints Stacked(Ints shape) const {
    if (groups) shape.insert(shape.begin(), *groups);
    return shape;
  }
  Ints shape() const { return transposed ? Ints{columns, rows} : Ints{rows, columns}; }
  auto operator<=>(const Matrix&) const = default;
};

inline Matrix Transposed(Matrix matrix) {
  matrix.transposed = !matrix.transposed;
  return matrix;
}

// activation(alpha * a @ b + beta * bias + addend), reshaped to the node's result.
struct MatrixProduct {
  NodeId node;
  // If not empty, why it cannot become an FP8 matmul. The rest then means nothing.
  std::string obstacle = {};
  Matrix a = {};
  Matrix b = {};
  // Whether the op itself says that b is a weight.
  bool is_linear = false;
  double alpha = 1;
  double beta = 1;
  ValueId bias = {};  // of any shape that broadcasts to the result's
  ValueId addend = {};
  std::string activation = "none";
  // A grouped product has none of those. Unless both operands are stacks, it has offsets.
  bool grouped = false;
  ValueId offs = {};
};

// Nothing if the node is no matrix product.
std::optional<MatrixProduct> ReadProduct(const Graph& graph, NodeId node);

}  // namespace graphopt::fp8
