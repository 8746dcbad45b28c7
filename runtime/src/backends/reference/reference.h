// The reference evaluator: the oracle for rules and kernels. It is plain scalar code that computes
// in f64, rounds each result once, and shares no loop with the other devices.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ir/internal/ops/ops.h"
#include "runtime/src/plan/plan.h"

namespace graphopt::reference {

// The ops of ops.def are evaluated directly. A library op must be lowered, and a custom op needs an
// `evaluate` function.
bool CanEvaluate(const Graph& graph, NodeId node);
// Sets the node's results among `values`, which are by ValueId. With `narrow_fp8_sums`, a
// gemm of FP8 without MX scales sums by NarrowFp8Sum().
absl::Status EvaluateNode(const Graph& graph, NodeId node, std::span<Tensor> values,
                          bool narrow_fp8_sums);
// A step for each node, in the host's memory. `borrows` is as in PlanOptions.
absl::StatusOr<Plan> PlanNodes(Graph graph, bool borrows, bool narrow_fp8_sums);

// One node's arguments and results, for the files that evaluate each family of ops.
struct Frame {
  Op op;
  const Call& call;
  std::span<const Tensor> values;  // by ValueId
  std::span<Tensor> results;       // allocated and zeroed
  bool narrow_fp8_sums = false;

  const Tensor& tensor(int index) const { return values[call[index].value().index]; }
  // An element of an optional argument.
  double ElementOr(int index, int64_t element, double otherwise) const {
    return call[index].is_none() ? otherwise : tensor(index).GetFloat(element);
  }
};

// Casts as PyTorch does. Between equal dtypes it copies the bits.
void CastElement(const Tensor& from, int64_t from_index, Tensor& to, int64_t to_index);
Tensor Cast(const Tensor& tensor, DType dtype);
void Fill(const Arg& number, Tensor& result);
// The larger or smaller of two, with NaN above and below all, and +0 above -0.
double Extreme(bool largest, double a, double b);

void EvaluatePointwise(const Frame& frame);
void EvaluateQuantize(const Frame& frame);
void EvaluateDequantize(const Frame& frame);
double TanhGelu(double x);
void EvaluateMovement(const Frame& frame);
void EvaluateReduction(const Frame& frame);
void EvaluateMatmul(const Frame& frame);
// The scaled sums of a gemm of two matrices, before the rest of its epilogue.
std::vector<double> SumsByBlocks(const Frame& frame);
absl::Status EvaluateGroupedGemm(const Frame& frame);
void EvaluateNorm(const Frame& frame);
void EvaluateIndexing(const Frame& frame);
void EvaluateConvolution(const Frame& frame);
void EvaluateAttention(const Frame& frame);

}  // namespace graphopt::reference
