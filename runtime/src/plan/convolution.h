// A convolution or one of its gradients, as the planner hands it to a library.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>

#include "graphopt/ir/types.h"
#include "ir/internal/core/views.h"
#include "kernels/internal/kernel.h"

namespace graphopt {

// The dims of [N, C, *S] as they lie with the channels last.
inline Ints ChannelsLastDims(int rank) {
  Ints dims(rank);
  std::iota(dims.begin() + 1, dims.end(), 2);
  dims.back() = 1;
  return dims;
}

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
  // Whether dim 1 is the innermost in memory: of the input and the output, and of the weight.
  bool images_channels_last = false;
  bool weight_channels_last = false;
  // Whether every run reads the same weight.
  bool constant_weight = false;
  // Whether f32 operands may be rounded to TF32.
  bool tf32 = false;

  int spatial_rank() const { return static_cast<int>(stride.size()); }
  // Whether each channel keeps to itself.
  bool IsDepthwise() const {
    return groups > 1 && shapes[kInput][1] == groups && shapes[kOutput][1] == groups;
  }
  int64_t size_bytes(Role role) const { return Product(shapes[role]) * SizeBytes(dtype); }
  bool channels_last(Role role) const {
    return role == kWeight ? weight_channels_last : images_channels_last;
  }
  StridedView layout(Role role) const {
    StridedView row_major = StridedView::Dense(shapes[role]);
    if (!channels_last(role)) return row_major;
    const Ints dims = ChannelsLastDims(row_major.rank());
    return StridedView::Dense(row_major.Permuted(dims).shape).Permuted(InversePermutation(dims));
  }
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
