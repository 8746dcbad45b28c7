#include "runtime/src/check/tolerance.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "graphopt/ir/sizes.h"
#include "graphopt/runtime/verify.h"
#include "ir/internal/ops/ops.h"
#include "runtime/src/plan/draws.h"
#include "runtime/src/plan/lowering.h"
#include "runtime/src/run/named_program.h"

namespace graphopt {
namespace {

// Whether IEEE arithmetic fixes every bit of the op's results.
bool IsExact(const Graph& graph, NodeId node) {
  const Op op = OpOf(graph, node);
  if (op == Op::kAdd || op == Op::kSub || op == Op::kRsub) return graph.arg(node, 2).number() == 1;
  return !IsInexact(op);
}

}  // namespace

double ToleranceOf(DType dtype) {
  switch (dtype) {
    // Long sums lose about a thousand times one rounding when they cancel.
    case DType::kF64: return 1e-12;
    case DType::kF32: return 1e-4;
    // Two roundings of every element.
    case DType::kF16: return 0x1p-9;
    case DType::kBF16: return 0x1p-6;
    // Half a step in every element, which is a flip in a few of them.
    case DType::kE4M3FN:
    case DType::kE4M3FNUZ: return 0x1p-4;
    case DType::kE5M2:
    case DType::kE5M2FNUZ: return 0x1p-3;
    case DType::kE8M0: return 0.5;
    default: return 0;
  }
}

std::vector<double> Tolerances(const Graph& graph, bool all_inexact) {
  std::vector<double> tolerances(graph.value_id_limit());
  for (NodeId node = graph.first(); node; node = graph.next(node)) {
    double inherited = 0;
    for (int i = 0; i < graph.num_operands(node); ++i)
      inherited = std::max(inherited, tolerances[graph.operand(node, i).index]);
    const bool inexact =
        inherited > 0 || !IsExact(graph, node) || (all_inexact && !IsView(OpOf(graph, node)));
    for (int i = 0; inexact && i < graph.num_results(node); ++i) {
      const ValueId result = graph.result(node, i);
      tolerances[result.index] = std::max(inherited, ToleranceOf(graph.type(result).dtype));
    }
  }
  return tolerances;
}

absl::StatusOr<std::map<std::string, double>> TolerancesOfNarrowSums(const Graph& graph,
                                                                     const Registry& registry,
                                                                     const TensorMap& inputs,
                                                                     uint64_t seed) {
  GO_ASSIGN_OR_RETURN(const SizeBindings sizes, BindSizes(graph, inputs));
  GO_ASSIGN_OR_RETURN(Graph sized, Specialize(graph, sizes));
  GO_RETURN_IF_ERROR(AddGenerator(sized, seed));
  // Lowering decides which products are in FP8.
  GO_ASSIGN_OR_RETURN(const Graph lowered, Lowered(std::move(sized), registry, Device::kCuda));
  std::array<TensorMap, 2> results;
  for (const bool narrow : {false, true}) {
    GO_ASSIGN_OR_RETURN(ChosenDevice device, ChooseDevice({.device = Device::kReference}, true));
    GO_ASSIGN_OR_RETURN(
        const std::unique_ptr<NamedProgram> program,
        NamedProgram::Make(lowered, registry, std::move(device), {.narrow_fp8_sums = narrow}));
    GO_ASSIGN_OR_RETURN(results[narrow], program->Run(inputs));
  }
  std::map<std::string, double> tolerances;
  for (const auto& [name, exact] : results[0]) {
    const double moved = RelativeError(results[1].at(name), exact);
    tolerances[name] = std::isfinite(moved) ? 4 * moved : 0;
  }
  return tolerances;
}

}  // namespace graphopt
