// From a lowered graph to a plan: fusing, costs, and each buffer's place in the arena.
#include <algorithm>
#include <utility>

#include "runtime/internal/plan_limits.h"
#include "runtime/src/fuser/fuser.h"
#include "runtime/src/fuser/joins.h"
#include "runtime/src/fuser/row_blocks.h"
#include "runtime/src/fuser/tasks.h"
#include "runtime/src/plan/arena.h"
#include "runtime/src/plan/checks.h"
#include "runtime/src/plan/convolutions.h"
#include "runtime/src/plan/gemms.h"
#include "runtime/src/plan/plan.h"

namespace graphopt {
namespace {

absl::StatusOr<std::vector<Cost>> CostsOf(const Work& work, Target& target) {
  if (const auto* gemm = std::get_if<Gemm>(&work)) return std::vector{target.CostOf(*gemm)};
  if (const auto* kernel = std::get_if<Kernel>(&work)) return std::vector{target.CostOf(*kernel)};
  if (const auto* routine = std::get_if<Routine>(&work)) return target.CostOf(*routine);
  GO_ASSIGN_OR_RETURN(const Cost cost, target.CostOf(std::get<Convolution>(work)));
  return std::vector{cost};
}

// Also gives each stage of a routine a step of its own.
absl::Status AddCosts(std::vector<Step>& steps, std::vector<Buffer>& buffers, Target& target) {
  for (Step& step : std::exchange(steps, {})) {
    GO_ASSIGN_OR_RETURN(const std::vector<Cost> costs, CostsOf(step.work, target));
    if (costs[0].scratch_bytes > 0) {
      step.buffers.push_back(static_cast<int>(buffers.size()));
      buffers.push_back({Buffer::Kind::kTemporary, costs[0].scratch_bytes});
    }
    for (int i = 0; i < std::ssize(costs); ++i) {
      Step& stage = steps.emplace_back(step);
      stage.traffic = costs[i].traffic;
      if (costs.size() == 1) break;
      std::get<Routine>(stage.work).stage = i;
      Append(stage.description, " (", i + 1, " of ", costs.size(), ")");
    }
  }
  return absl::OkStatus();
}

std::string KindOf(const Work& work) {
  if (std::holds_alternative<Gemm>(work)) return "gemm";
  if (std::holds_alternative<Convolution>(work)) return "library";
  const auto* kernel = std::get_if<Kernel>(&work);
  return kernel != nullptr && kernel->IsCopy() ? "copy" : "kernel";
}

std::vector<PlanSummary::Step> Summarize(const std::vector<Step>& steps) {
  std::vector<PlanSummary::Step> summary;
  summary.reserve(steps.size());
  for (const Step& step : steps) {
    summary.push_back({KindOf(step.work), step.description, step.traffic.bytes_read,
                       step.traffic.bytes_written, step.fallback});
  }
  return summary;
}

}  // namespace

bool IsCoreOp(const Graph& graph, NodeId node) {
  const Op op = OpOf(graph, node);
  // Kernels have no alpha.
  if ((op == Op::kAdd || op == Op::kSub) && graph.arg(node, 2).number() != 1) return false;
  return IsFused(op) || HasOwnStep(op);
}

absl::StatusOr<Plan> MakePlan(Graph& graph, Target& target) {
  GO_RETURN_IF_ERROR(SplitIntoRowBlocks(graph));
  Fallbacks fallbacks;
  std::vector<std::string> refused;
  GO_RETURN_IF_ERROR(LegalizeConvolutions(graph, target, fallbacks, refused));
  GO_RETURN_IF_ERROR(LegalizeGemms(graph, target, fallbacks, refused));
  GO_RETURN_IF_ERROR(target.failure());
  GO_RETURN_IF_ERROR(ChooseBetweenHalves(graph));
  GO_RETURN_IF_ERROR(CheckGraphBytes(graph));
  GO_ASSIGN_OR_RETURN(CheckedInterface checked, GatherChecks(graph));
  GO_ASSIGN_OR_RETURN(Plan plan, Fuse(graph, checked.interface, target, fallbacks));
  GO_RETURN_IF_ERROR(target.failure());
  plan.refused = std::move(refused);
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.kind != Buffer::Kind::kUnused)
      GO_RETURN_IF_ERROR(CheckStoredBytes(buffer.size_bytes));
  }
  plan.checks = std::move(checked.messages);
  GO_RETURN_IF_ERROR(AddCosts(plan.setup, plan.buffers, target));
  GO_RETURN_IF_ERROR(AddCosts(plan.steps, plan.buffers, target));
  PlaceInArena(plan);
  return plan;
}

PlanSummary Summarize(const Plan& plan) {
  PlanSummary summary;
  summary.setup = Summarize(plan.setup);
  summary.steps = Summarize(plan.steps);
  summary.refused = plan.refused;
  summary.peak_bytes = plan.arena_bytes;
  for (const Buffer& buffer : plan.buffers) {
    using enum Buffer::Kind;
    if (buffer.kind != kTemporary && buffer.kind != kInPlace && buffer.kind != kUnused)
      summary.peak_bytes += buffer.size_bytes;
  }
  return summary;
}

}  // namespace graphopt
