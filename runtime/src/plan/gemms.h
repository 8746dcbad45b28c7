// Gemms, also grouped ones, as a device's library sees them, and how they are fitted to what it can
// do.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/internal/core/views.h"
#include "runtime/src/plan/plan.h"

namespace graphopt {

inline bool IsGemm(Op op) { return op == Op::kGemm || op == Op::kGroupedGemm; }

// The product with both operands dense along the contraction, which libraries support best. A
// grouped one must not cut its columns.
Gemm PreferredGemm(const Graph& graph, NodeId node);
// That layout of operand 0 or 1, over its logical shape.
StridedView PreferredLayout(const Ints& shape, int operand);
// How a library would see a matrix, or batch of them, that is stored as `layout`, if it can.
std::optional<Gemm::Operand> AsOperand(DType dtype, const StridedView& layout);

// Libraries do not read the operands if alpha is zero, as it may be once it is an f32.
inline bool IsUsableAlpha(double alpha) { return static_cast<float>(alpha) != 0; }

// If each buffer is gone through once.
Traffic LeastTraffic(const Gemm& gemm);
// As in "bf16[8, 4] x bf16[4, 2]' + bias, relu", where the mark is on a column-major operand.
std::string ToString(const Gemm& gemm);
// Whether the step gives the same result if it writes that straight over `buffer`.
bool CanOverwrite(const Gemm& gemm, const std::vector<int>& buffers, int buffer);

// group_legalizer.cc

// Checks the offsets of each grouped gemm, and turns one that cuts its columns on its side. One
// that the target refuses gets wider operands, or else becomes a batched gemm, and is noted.
absl::Status LegalizeGroupedGemms(Graph& graph, Target& target, Fallbacks& fallbacks);

// gemm_legalizer.cc

// Rewrites each product that the target refuses: to the largest part of it that the target takes,
// to wider operands, or else to a sum of products. A kernel does the rest. Notes it for each new
// gemm or sum, and for each product of FP8 tensors that was widened before. Also gives scales and
// biases the forms that the library reads. A note also goes to `refused` if the library does no
// part of a product in its own dtypes, and that was unforeseen.
absl::Status LegalizeGemms(Graph& graph, Target& target, Fallbacks& fallbacks,
                           std::vector<std::string>& refused);

}  // namespace graphopt
