// A convolution or one of its gradients, as the planner hands it to a library.
#pragma once

#include <array>
#include <cstdint>

#include "graphopt/ir/types.h"
#include "kernels/internal/kernel.h"

namespace graphopt {

// Three dense tensors: input[N, C, *S], weight[K, C / groups, *R] and output[N, K, *O]. One of
// them, or its gradient, is computed from the other two.
struct Convolution {
  // Also the positions of the step's buffers.
  enum Role : uint8_t { kInput, kWeight, kOutput };
  static constexpr std::array kRoles = {kInput, kWeight, kOutput};

  Role result = kOutput;
  DType dtype = DType::kF32;
  std::array<Ints, 3> shapes;  // by role
  Ints stride;
  Ints padding;
  Ints dilation;
  int64_t groups = 1;
  // Whether every run reads the same weight.
  bool constant_weight = false;
  // Whether f32 operands may be rounded to TF32.
  bool tf32 = false;

  int spatial_rank() const { return static_cast<int>(stride.size()); }
  int64_t size_bytes(Role role) const { return Product(shapes[role]) * SizeBytes(dtype); }
  bool operator==(const Convolution&) const = default;
};

inline Traffic LeastTraffic(const Convolution& convolution) {
  Traffic traffic;
  for (const Convolution::Role role : Convolution::kRoles) {
    (role == convolution.result ? traffic.bytes_written : traffic.bytes_read) +=
        convolution.size_bytes(role);
  }
  return traffic;
}

}  // namespace graphopt
