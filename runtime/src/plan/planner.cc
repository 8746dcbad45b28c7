// From a lowered graph to a plan: the passes before the fuser, the back end's choices, and memory.
#include <algorithm>
#include <utility>

#include "runtime/internal/plan_limits.h"
#include "runtime/src/fuser/fuser.h"
#include "runtime/src/fuser/joins.h"
#include "runtime/src/fuser/row_blocks.h"
#include "runtime/src/plan/arithmetic.h"
#include "runtime/src/plan/attentions.h"
#include "runtime/src/plan/bundles.h"
#include "runtime/src/plan/chains.h"
#include "runtime/src/plan/checks.h"
#include "runtime/src/plan/convolutions.h"
#include "runtime/src/plan/gemms.h"
#include "runtime/src/plan/memory.h"
#include "runtime/src/plan/memory_orders.h"
#include "runtime/src/plan/plan.h"
#include "runtime/src/plan/updates.h"

namespace graphopt {
namespace {

std::string KindOf(const Work& work) {
  if (const auto* kernel = std::get_if<Kernel>(&work)) return kernel->IsCopy() ? "copy" : "kernel";
  if (const auto* bundle = std::get_if<Bundle>(&work)) return KindOf(bundle->kernel);
  if (const auto* chain = std::get_if<Chain>(&work))
    return std::holds_alternative<Gemm>(chain->product) ? "gemm" : "library";
  if (std::holds_alternative<Gemm>(work)) return "gemm";
  if (std::holds_alternative<Convolution>(work) || std::holds_alternative<Attention>(work))
    return "library";
  if (std::holds_alternative<HostCall>(work)) return "host";
  if (std::holds_alternative<Verdict>(work)) return "";
  return std::holds_alternative<Clearing>(work) ? "copy" : "kernel";
}

int AddBuffer(Plan& plan, Buffer::Kind kind, int64_t size_bytes) {
  plan.buffers.push_back({kind, size_bytes});
  return static_cast<int>(plan.buffers.size()) - 1;
}

// Steps that want the same copy of a constant share it.
void AddPreparation(Step& step, Selection& selection, Plan& plan,
                    std::map<std::pair<int, Ints>, int>& copies) {
  auto& [position, work, size_bytes, start] = *selection.preparation;
  const int source = step.buffers[position];
  const auto [copy, is_new] = copies.try_emplace({source, work.layout});
  if (is_new) {
    copy->second = AddBuffer(plan, Buffer::Kind::kConstant, size_bytes);
    const int scratch = AddBuffer(plan, Buffer::Kind::kScratch, selection.scratch_bytes);
    plan.setup.push_back({std::move(work),
                          {source, copy->second, scratch},
                          {copy->second},
                          Cat("packed for ", step.description),
                          "",
                          "copy",
                          {std::min(plan.buffers[source].size_bytes, size_bytes), size_bytes},
                          std::move(start)});
  }
  step.buffers[position] = copy->second;
}

// Gives each launch a step of its own. Runs on several streams may overlap, so a plan that borrows
// its memory clears its zeroed memory anew in each.
absl::Status SelectLaunches(std::vector<Step>& steps, bool clears, Plan& plan, Target& target) {
  int zeroed = -1;
  std::map<std::pair<int, Ints>, int> copies;
  for (Step& step : std::exchange(steps, {})) {
    step.kind = KindOf(step.work);
    if (std::holds_alternative<HostCall>(step.work)) {
      steps.push_back(std::move(step));
      continue;
    }
    GO_ASSIGN_OR_RETURN(Selection selection, target.Select(step.work));
    if (!selection.refusal.empty())
      return Internal(step.description, " is refused: ", selection.refusal.reason);
    if (selection.preparation) AddPreparation(step, selection, plan, copies);
    if (selection.scratch_bytes > 0)
      step.buffers.push_back(AddBuffer(plan, Buffer::Kind::kScratch, selection.scratch_bytes));
    if (selection.zeroed_bytes > 0) {
      if (zeroed < 0)
        zeroed = AddBuffer(plan, clears ? Buffer::Kind::kScratch : Buffer::Kind::kZeroed, 0);
      int64_t& size_bytes = plan.buffers[zeroed].size_bytes;
      size_bytes = std::max(size_bytes, selection.zeroed_bytes);
      step.buffers.push_back(zeroed);
    }
    const size_t count = selection.launches.size();
    steps.insert(steps.end(), count - 1, step);
    steps.push_back(std::move(step));
    for (size_t i = 0; i < count; ++i) {
      Step& stage = steps[steps.size() - count + i];
      stage.launches = count;
      stage.traffic = selection.launches[i].traffic;
      stage.start = std::move(selection.launches[i].start);
      if (count > 1) Append(stage.description, " (", i + 1, " of ", count, ")");
    }
  }
  if (zeroed < 0 || !clears) return absl::OkStatus();
  std::vector<Step> clearing = {
      {Clearing{plan.buffers[zeroed].size_bytes}, {zeroed}, {zeroed}, "zeros -> counters"}};
  GO_RETURN_IF_ERROR(SelectLaunches(clearing, false, plan, target));
  steps.insert(steps.begin(), std::move(clearing[0]));
  return absl::OkStatus();
}

std::vector<PlanSummary::Step> Summarize(const std::vector<Step>& steps) {
  std::vector<PlanSummary::Step> summary;
  summary.reserve(steps.size());
  for (const Step& step : steps) {
    if (step.kind.empty()) continue;
    summary.push_back({step.kind, step.description, step.traffic.bytes_read,
                       step.traffic.bytes_written, step.fallback});
    const Arithmetic arithmetic = ArithmeticOf(step.work);
    summary.back().operations = arithmetic.operations / static_cast<double>(step.launches);
    summary.back().operand_dtype = arithmetic.dtype;
  }
  return summary;
}

absl::StatusOr<Plan> LegalizeAndFuse(Graph& graph, Target& target, const PlanOptions& options) {
  GO_RETURN_IF_ERROR(FlattenUpdates(graph));
  GO_RETURN_IF_ERROR(SplitIntoRowBlocks(graph));
  GO_RETURN_IF_ERROR(CarryMemoryOrders(graph, target.HasLargeCaches()));
  Fallbacks fallbacks;
  std::vector<std::string> refused;
  GO_RETURN_IF_ERROR(LegalizeAttention(graph, target, fallbacks, refused));
  GO_RETURN_IF_ERROR(LegalizeConvolutions(graph, target, fallbacks, refused));
  GO_RETURN_IF_ERROR(LegalizeGroupedGemms(graph, target, fallbacks));
  GO_RETURN_IF_ERROR(LegalizeGemms(graph, target, fallbacks, refused));
  GO_RETURN_IF_ERROR(ChooseBetweenHalves(graph));
  GO_RETURN_IF_ERROR(CheckGraphBytes(graph));
  GO_ASSIGN_OR_RETURN(const Checks checks, GatherChecks(graph));
  const Interface interface(graph, !options.borrows);
  GO_ASSIGN_OR_RETURN(Plan plan, Fuse({graph, interface, checks, options}, target, fallbacks));
  plan.refused = std::move(refused);
  return plan;
}

}  // namespace

bool IsCoreOp(const Graph& graph, NodeId node) {
  const Op op = OpOf(graph, node);
  // Kernels have no alpha.
  if ((op == Op::kAdd || op == Op::kSub) && graph.arg(node, 2).number() != 1) return false;
  return IsFused(op) || HasOwnStep(op);
}

absl::StatusOr<Plan> MakePlan(Graph& graph, Target& target, const PlanOptions& options) {
  absl::StatusOr<Plan> fused = LegalizeAndFuse(graph, target, options);
  GO_RETURN_IF_ERROR(target.TakeFailure());
  GO_ASSIGN_OR_RETURN(Plan plan, std::move(fused));
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.kind != Buffer::Kind::kUnused)
      GO_RETURN_IF_ERROR(CheckStoredBytes(buffer.size_bytes));
  }
  if (target.HasLargeCaches()) ChainSteps(plan);
  BundleSteps(plan);
  GO_RETURN_IF_ERROR(SelectLaunches(plan.setup, false, plan, target));
  GO_RETURN_IF_ERROR(SelectLaunches(plan.steps, options.borrows, plan, target));
  PlanMemory(plan, options.borrows);
  return plan;
}

PlanSummary Summarize(const Plan& plan) {
  PlanSummary summary;
  summary.setup = Summarize(plan.setup);
  summary.steps = Summarize(plan.steps);
  summary.refused = plan.refused;
  summary.peak_bytes = plan.peak_bytes;
  return summary;
}

}  // namespace graphopt
