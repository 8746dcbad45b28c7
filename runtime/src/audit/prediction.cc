#include "runtime/src/audit/prediction.h"

#include <algorithm>
#include <set>
#include <utility>

#include "graphopt/ir/io.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/products.h"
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

double StepSeconds(double bytes, double operations = 0, DType dtype = DType::kF32,
                   bool tf32 = false) {
  return kLaunchSeconds + std::max(bytes / kBytesPerSecond,
                                   operations / (kShareOfPeak * PeakOperations(dtype, tf32)));
}

// PyTorch has a kernel for bf16, and one for rowwise e4m3. Other FP8 operands are widened first.
double GroupedSeconds(const Graph& graph, NodeId node) {
  const TensorType& a = graph.type(graph.operand(node, 0));
  const TensorType& b = graph.type(graph.operand(node, 1));
  const auto operands = static_cast<double>(a.numel() + b.numel());
  const double result_bytes = 2.0 * static_cast<double>(graph.type(graph.result(node)).numel());
  const double operations = 2.0 * static_cast<double>(a.shape[a.rank() - 2]) *
                            static_cast<double>(a.shape.back() * b.shape.back()) *
                            static_cast<double>(a.rank() + b.rank() == 6 ? a.shape[0] : 1);
  const double in_bf16 = StepSeconds(2 * operands + result_bytes, operations, DType::kBF16);
  if (!IsFp8(a.dtype)) return in_bf16;
  const Args args = graph.args(node);
  const bool has_kernel = a.dtype == DType::kE4M3FN && b.dtype == a.dtype &&
                          OpOf(graph, node) == Op::kGroupedGemm &&
                          ScaleKindOf(Op::kGroupedGemm, Call(graph, args)) == ScaleKind::kOuter;
  return has_kernel ? StepSeconds(operands + result_bytes, operations, a.dtype)
                    : kLaunchSeconds + StepSeconds(3 * operands) + in_bf16;
}

// Gives their time. Their operands become results of the part, and their results its inputs.
absl::StatusOr<double> TakeOutGroupedProducts(Excerpt& part) {
  Graph& graph = part.graph;
  double seconds = 0;
  for (const NodeId node : graph.nodes()) {
    const bool is_of_recipe =
        OpOf(graph, node) == Op::kGroupedGemm && IsFp8(graph.type(graph.operand(node, 0)).dtype);
    if (!is_of_recipe && graph.op_def(node).short_name != "_grouped_mm") continue;
    seconds += GroupedSeconds(graph, node);
    const ValueId result = graph.result(node);
    GO_ASSIGN_OR_RETURN(
        const ValueId input,
        graph.AddInput(Input{.name = Cat("grouped", node.index)}, TensorType(graph.type(result))));
    std::erase(part.results, result);
    for (int i = 0; i < graph.num_operands(node); ++i)
      part.results.push_back(graph.operand(node, i));
    graph.ReplaceUses(result, input);
    graph.Erase(node);
  }
  return seconds;
}

}  // namespace

absl::StatusOr<double> Predictor::Seconds(Excerpt part) {
  double of_host = 0;
  if (options_.host_multiplies_groups) {
    GO_ASSIGN_OR_RETURN(of_host, TakeOutGroupedProducts(part));
  }
  Graph& graph = part.graph;
  std::set<ValueId> outputs;
  for (ValueId result : part.results) {
    // Whoever reads a view does so without a copy.
    while (graph.producer(result) && IsView(OpOf(graph, graph.producer(result))))
      result = graph.operand(graph.producer(result), 0);
    if (graph.producer(result) && outputs.insert(result).second) graph.AddOutput({result});
  }
  std::string text = PrintGraph(graph);
  if (const auto known = known_.find(text); known != known_.end()) return of_host + known->second;
  GO_RETURN_IF_ERROR(Optimize(graph, registry_).status());
  RunOptions run = options_.run;
  run.device = Device::kCuda;
  run.compute_capability = kH100;
  GO_ASSIGN_OR_RETURN(const PlanSummary plan, DescribePlan(graph, registry_, run));
  double seconds = 0;
  for (const PlanSummary::Step& step : plan.steps) {
    seconds += StepSeconds(static_cast<double>(step.bytes_read + step.bytes_written),
                           step.operations, step.operand_dtype, run.tf32_products);
  }
  known_[std::move(text)] = seconds;
  return of_host + seconds;
}

}  // namespace graphopt::audit
