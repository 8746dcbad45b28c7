// Graphs that compute a tensor and cast it to FP8, for every pairing of the two.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graphopt/ir/types.h"

namespace graphopt::test {

// Statements that compute `y$` from the inputs below. `$` stands for a suffix that keeps several in
// one graph apart, `@K` for the width of y, `@H` for half of it, `@L` for its other dims and `@S`
// for its shape.
//
//   x$, d$  as y     wide$  twice as wide     half$  half as wide     g$, b$  [@K]
struct Producer {
  enum Kind : uint8_t { kPointwise, kWithColumnSum, kNorm };

  std::string name;
  std::string statements;
  // Elements that it must read for each of y's.
  double loads = 1;
  // With a column sum, that is `sum$`.
  Kind kind = kPointwise;
};

const std::vector<Producer>& Producers();

// Statements that cast `m$`, which is y as a matrix of `@M` rows and `@B` times 128 columns, with
// the given scale `s$` or with their own. Each copy that they make is called `NAME$`, and
// `NAME_scale$` dequantizes it.
struct CastRecipe {
  struct Copy {
    std::string name;
    bool transposed = false;
  };

  std::string name;
  std::string statements;
  std::vector<Copy> copies;
  // Another result, if any.
  std::string amax = {};
  // The side of its blocks, which must divide the sizes, or 0.
  int block = 0;
};

const std::vector<CastRecipe>& CastRecipes();

// Collects the text of a graph.
class OnePassGraph {
 public:
  // Without a recipe the result is y. Then follows the column sum, if there is one. Gives the
  // suffix.
  std::string Add(const Producer& producer, const CastRecipe* recipe, DType dtype,
                  const Ints& shape);
  std::string Text() const;
  // The result that a value, named with its suffix, is.
  std::string OutputOf(std::string_view value) const;

 private:
  int count_ = 0;
  std::vector<std::string> inputs_;
  std::string statements_;
  std::vector<std::string> results_;
};

}  // namespace graphopt::test
