// How each recipe casts an operand to FP8.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "graphopt/patterns/fp8.h"
#include "patterns/src/fp8/builder.h"
#include "patterns/src/fp8/products.h"

namespace graphopt::fp8 {

struct Quantized {
  ValueId data;
  // Takes the data back to real values, as graphopt.gemm's scales do.
  ValueId scale;
};

struct CastRequest {
  Matrix matrix;
  DType dtype = DType::kE4M3FN;
  // Of the operand as the product sees it.
  Ints padded_shape;
  int summed_dim = 0;
  // What a delayed scale is named after. Empty for a tensor that never changes, and so needs none.
  std::string state;
};

class Quantizer {
 public:
  explicit Quantizer(const Fp8Options& options) : options_(options) {}

  // What the sizes of a product's sum must be multiples of.
  int64_t SumMultiple() const;
  // Products must come in the graph's order, since later ones share the casts of earlier ones.
  Quantized Cast(Builder& add, const CastRequest& request);

 private:
  Quantized Tensorwise(Builder& add, const CastRequest& request);

  const Fp8Options& options_;
  std::map<std::pair<ValueId, DType>, Quantized> whole_tensors_;
};

// cuBLASLt multiplies FP8 only if the sum's length and the result's width are multiples of this.
inline constexpr int64_t kFp8Multiple = 16;

}  // namespace graphopt::fp8
