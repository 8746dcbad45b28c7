#include "runtime/src/audit/prediction.h"

#include <algorithm>
#include <utility>

#include "graphopt/ir/io.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/support/status.h"

namespace graphopt::audit {
namespace {

// The peaks are those of an H100 SXM, without sparsity. The rest is assumed, and not measured.
constexpr int kH100 = 90;
constexpr double kBytesPerSecond = 3.35e12 * 0.8;
constexpr double kShareOfPeak = 0.7;
constexpr double kLaunchSeconds = 2e-6;

double PeakOperations(DType dtype, bool tf32) {
  if (IsFp8(dtype)) return 1979e12;
  if (SizeBytes(dtype) == 2) return 989e12;
  return dtype == DType::kF32 && tf32 ? 495e12 : 67e12;
}

}  // namespace

absl::StatusOr<double> Predictor::Seconds(Excerpt part) {
  Graph& graph = part.graph;
  for (ValueId result : part.results) {
    // Whoever reads a view does so without a copy.
    while (graph.producer(result) && IsView(OpOf(graph, graph.producer(result))))
      result = graph.operand(graph.producer(result), 0);
    if (graph.producer(result)) graph.AddOutput({result});
  }
  std::string text = PrintGraph(graph);
  if (const auto known = known_.find(text); known != known_.end()) return known->second;
  GO_RETURN_IF_ERROR(Optimize(graph, registry_).status());
  RunOptions run = run_;
  run.device = Device::kCuda;
  run.compute_capability = kH100;
  GO_ASSIGN_OR_RETURN(const PlanSummary plan, DescribePlan(graph, registry_, run));
  double seconds = 0;
  for (const PlanSummary::Step& step : plan.steps) {
    const auto bytes = static_cast<double>(step.bytes_read + step.bytes_written);
    const double rate = kShareOfPeak * PeakOperations(step.operand_dtype, run.tf32_products);
    seconds += kLaunchSeconds + std::max(bytes / kBytesPerSecond, step.operations / rate);
  }
  return known_[std::move(text)] = seconds;
}

}  // namespace graphopt::audit
