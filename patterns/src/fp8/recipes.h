// How each recipe casts an operand to FP8.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "ir/internal/ops/products.h"
#include "patterns/internal/fp8_products.h"
#include "patterns/src/fp8/builder.h"
#include "patterns/src/fp8/products.h"

namespace graphopt::fp8 {

using Recipe = Fp8Options::Recipe;

struct Quantized {
  ValueId data;
  // Takes the data back to real values, as graphopt.gemm's scales do.
  ValueId scale;
};

// For a sum that is cut into groups. Each is moved to start a block, and is padded with zeros, so
// that no scale is shared by two. A GPU also needs that of FP8.
struct Regrouping {
  Chunking chunking;
  AlignedGroups aligned;
};

struct CastRequest {
  Recipe recipe;
  Matrix matrix;
  DType dtype = DType::kE4M3FN;
  // Of one matrix of the operand, as the product sees it.
  Ints padded_shape;
  int summed_dim = 0;
  // What its delayed state is named after.
  std::string layer;
  std::string part;
  bool varies = true;  // if not, it needs no state
  bool tiles = false;  // whether the blockwise recipe gives it a scale for each tile
  const Regrouping* regrouping = nullptr;
};

// What the length of a product's sum must be a multiple of.
int64_t SumMultiple(Recipe recipe);
// The size may be symbolic.
int64_t RoundedUp(int64_t size, int64_t multiple);

// Who looks after the state of delayed scaling.
enum class Keeper : uint8_t { kGraph, kHost, kNobody };

class Quantizer {
 public:
  Quantizer(const Fp8Options& options, Keeper keeper) : options_(options), keeper_(keeper) {}

  // Products must come in the graph's order, since later ones share the casts of earlier ones.
  Quantized Cast(Builder& add, const CastRequest& request);
  const std::vector<Fp8Products::HintedCast>& hinted_casts() const { return hinted_casts_; }

 private:
  Quantized Tensorwise(Builder& add, const CastRequest& request);
  Quantized InParts(Builder& add, const CastRequest& request, ValueId x, const Ints& shape,
                    int dim) const;
  Quantized Regrouped(Builder& add, const CastRequest& request) const;
  ValueId HintFor(Builder& add, ValueId amax, const CastRequest& request);

  const Fp8Options& options_;
  Keeper keeper_;
  std::vector<Fp8Products::HintedCast> hinted_casts_;
  std::map<std::pair<ValueId, DType>, Quantized> whole_tensors_;
};

// cuBLASLt multiplies FP8 only if the sum's length and the result's width are multiples of this.
inline constexpr int64_t kFp8Multiple = 16;

}  // namespace graphopt::fp8
