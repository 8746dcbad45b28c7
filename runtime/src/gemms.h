// Fits graphopt.gemm nodes to what a device's library can do.
#pragma once

#include <optional>

#include "ir/src/views.h"
#include "runtime/src/plan.h"

namespace graphopt {

// The product with both operands dense along the contraction, which libraries support best.
Gemm PreferredGemm(const Graph& graph, NodeId node);
// That layout of operand 0 or 1, over its logical shape.
StridedView PreferredLayout(const Ints& shape, int operand);
// How a library would see a matrix, or batch of them, that is stored as `layout`, if it can.
std::optional<Gemm::Operand> AsOperand(DType dtype, const StridedView& layout);

// Rewrites each product that the target refuses: to wider operands, or else to a sum of products
// for a kernel. Notes it for each new gemm or sum.
absl::Status LegalizeGemms(Graph& graph, Target& target, Fallbacks& fallbacks);

}  // namespace graphopt
