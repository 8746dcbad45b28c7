// Fits the convolution nodes to what a device's library can do.
#pragma once

#include "ir/internal/ops/ops.h"
#include "runtime/src/plan/plan.h"

namespace graphopt {

// graphopt.conv or one of its two gradients.
bool IsConvolution(Op op);
Convolution ConvolutionOf(const Graph& graph, NodeId node);

// Rewrites each that the target refuses: to f32, or else to a product of its windows. Notes it for
// each new convolution or product, and in `refused` if the refusal was unforeseen.
absl::Status LegalizeConvolutions(Graph& graph, Target& target, Fallbacks& fallbacks,
                                  std::vector<std::string>& refused);

}  // namespace graphopt
