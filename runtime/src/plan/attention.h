// Attention or its gradients, as the planner hands them to a device.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "graphopt/ir/types.h"
#include "ir/internal/core/dtypes.h"
#include "kernels/internal/kernel.h"

namespace graphopt {

// For each batch and head, with the key and the value of head `head / (heads / kv_heads)`:
//
//   scores = scale * query @ transpose(key) + mask      and -inf where `lead` hides the key
//   sums   = log(sum(exp(scores)))                      for each query
//   output = dropped(exp(scores - sums)) @ value
//
// A query that sees no key has an output of zeros and a sum of 0. No size is 0.
struct Attention {
  // The step has a buffer for each tensor that is present, in this order.
  enum Role : uint8_t {
    kQuery,
    kKey,
    kValue,
    kMask,
    kSeed,  // dropout's key, one i64
    kOutput,
    kSums,  // in the compute type, which is f32 for all but f64
    kOutputGrad,
    kQueryGrad,
    kKeyGrad,
    kValueGrad,
    kMaskGrad,
  };
  static constexpr std::array kRoles = {kQuery,     kKey,     kValue,     kMask,
                                        kSeed,      kOutput,  kSums,      kOutputGrad,
                                        kQueryGrad, kKeyGrad, kValueGrad, kMaskGrad};

  // Batch, head, row and column, in whichever order they lie in memory.
  using Dims = std::array<int64_t, 4>;
  // In elements. Only a mask can have a last stride other than 1. What is read can be broadcast by
  // a stride of 0, which in the mask's gradient means a sum over that dim.
  struct Layout {
    Dims strides = {};
    int64_t offset = 0;

    bool operator==(const Layout&) const = default;
  };

  // The backward pass reads the output and the sums, and writes the gradients.
  bool backward = false;
  DType dtype = DType::kF32;
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t queries = 1;
  int64_t keys = 1;
  int64_t width = 1;  // of a query and a key
  int64_t value_width = 1;
  double scale = 1;
  // Query i sees the keys up to i + lead. So 0 lines up the first query and key, and keys - queries
  // the last.
  std::optional<int64_t> lead = {};
  // `dtype`, the compute type, or bool, where true stands for 0 and false for -inf.
  std::optional<DType> mask = {};
  // The chance that a weight is dropped, by the draw that graphopt.attend defines.
  double dropout = 0;
  int64_t first_counter = 0;
  // Whether a forward pass stores the sums, and a backward pass the mask's gradient.
  bool gives_sums = false;
  bool gives_mask_grad = false;
  std::array<Layout, kRoles.size()> layouts = {};  // by role

  bool Has(Role role) const {
    switch (role) {
      case kMask: return mask.has_value();
      case kSeed: return dropout > 0;
      case kSums: return backward || gives_sums;
      case kMaskGrad: return gives_mask_grad;
      default: return backward || role < kOutputGrad;
    }
  }
  bool Writes(Role role) const { return Has(role) && role >= (backward ? kQueryGrad : kOutput); }
  // The position among the step's buffers.
  int buffer(Role role) const {
    int position = 0;
    for (const Role other : kRoles) position += other < role && Has(other) ? 1 : 0;
    return position;
  }
  int num_buffers() const { return buffer(kMaskGrad) + (Has(kMaskGrad) ? 1 : 0); }

  DType DTypeOf(Role role) const {
    if (role == kSeed) return DType::kI64;
    if (role == kSums) return ComputeDType(dtype);
    return role == kMask || role == kMaskGrad ? mask.value_or(dtype) : dtype;
  }
  Dims ShapeOf(Role role) const {
    switch (role) {
      case kQuery:
      case kQueryGrad: return {batch, heads, queries, width};
      case kKey:
      case kKeyGrad: return {batch, kv_heads, keys, width};
      case kValue:
      case kValueGrad: return {batch, kv_heads, keys, value_width};
      case kOutput:
      case kOutputGrad: return {batch, heads, queries, value_width};
      case kMask:
      case kMaskGrad: return {batch, heads, queries, keys};
      case kSums: return {batch, heads, queries, 1};
      default: return {1, 1, 1, 1};
    }
  }
  // The same with 1 for each dim that is broadcast.
  Dims StoredShapeOf(Role role) const {
    Dims shape = ShapeOf(role);
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (layouts[role].strides[dim] == 0) shape[dim] = 1;
    }
    return shape;
  }

  bool operator==(const Attention&) const = default;
};

// If each tensor is gone through once.
inline Traffic LeastTraffic(const Attention& attention) {
  Traffic traffic;
  for (const Attention::Role role : Attention::kRoles) {
    if (!attention.Has(role)) continue;
    int64_t bytes = SizeBytes(attention.DTypeOf(role));
    for (const int64_t size : attention.StoredShapeOf(role)) bytes *= size;
    (attention.Writes(role) ? traffic.bytes_written : traffic.bytes_read) += bytes;
  }
  return traffic;
}

}  // namespace graphopt
