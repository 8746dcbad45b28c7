// CUDA source for fused kernels.
#pragma once

#include <string>

#include "kernels/internal/cuda/geometry.h"
#include "kernels/internal/cuda/numbers.h"
#include "kernels/internal/kernel.h"

namespace graphopt::cuda {

// A module's source is one platform's text, then Skeletons(), then any number of kernels.
std::string GpuPlatform();
std::string EmuPlatform();
std::string Skeletons();

// As scalar_ops.h spells it.
std::string TypeName(DType dtype);

// Its words are its buffers, its scratch memory, the counters, and then the numbers. Buffers are
// aligned to 16 bytes. The text holds nothing from the user's file.
Code GenerateKernel(const Kernel& kernel, const Geometry& geometry, const Variation& variation);

// The words of a bundle's kernel are its scratch memory, the counters, the number of members, the
// numbers, and then the table that FindMember() in device/arguments.cuh reads. A member has a
// counter for each reduction, and each of its blocks has room for a reducer of each.
inline constexpr int kBundleHeadWords = 3;
inline constexpr int kMemberHeadWords = 2;
// With `num_words` of 0, the words end where the table would start.
Code GenerateBundle(const Kernel& kernel, const Geometry& geometry, const Variation& variation,
                    int num_words);

}  // namespace graphopt::cuda
