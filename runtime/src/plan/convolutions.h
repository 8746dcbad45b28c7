// Fits the convolution nodes to what a device's library can do.
#pragma once

#include "ir/internal/ops/ops.h"
#include "runtime/src/plan/plan.h"

namespace graphopt {

// graphopt.conv or one of its two gradients.
bool IsConvolution(Op op);
// The node's operands and its result, by role.
std::array<ValueId, 3> TensorsOf(const Graph& graph, NodeId node);
// Whether a tensor of this shape lies differently with its channels last.
bool ChannelOrderMatters(const Ints& shape);

struct PlacedConvolution {
  Convolution problem;
  std::array<ValueId, 3> stored;  // by role: the values that the library reads and writes
};
// An operand lies with its channels last if it is a permute of such a value, and the result does if
// its only use is a permute to such a value.
PlacedConvolution PlaceConvolution(const Graph& graph, NodeId node);

// Rewrites each that the target refuses: to f32, or else to a product of its windows. Notes it for
// each new convolution or product, and in `refused` if the refusal was unforeseen.
absl::Status LegalizeConvolutions(Graph& graph, Target& target, Fallbacks& fallbacks,
                                  std::vector<std::string>& refused);

}  // namespace graphopt
