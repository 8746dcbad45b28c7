// From a lowered graph to a plan: fusing, costs, and each buffer's place in the arena.
#include <algorithm>
#include <map>
#include <utility>

#include "runtime/src/checks.h"
#include "runtime/src/convolutions.h"
#include "runtime/src/fuser/emitter.h"
#include "runtime/src/fuser/fuser.h"
#include "runtime/src/fuser/tasks.h"
#include "runtime/src/gemms.h"
#include "runtime/src/plan.h"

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

// The free parts of an arena that has no end. Looking among them, and not among the buffers, stays
// quick when training keeps thousands of values for its backward pass.
class Gaps {
 public:
  int64_t Take(int64_t size) {
    auto gap = ends_.extract(std::ranges::find_if(
        ends_, [&](const auto& one) { return one.second - one.first >= size; }));
    const int64_t start = gap.key();
    if ((gap.key() += size) < gap.mapped()) ends_.insert(std::move(gap));
    return start;
  }

  void Free(int64_t start, int64_t size) {
    const auto following = ends_.extract(start + size);
    const int64_t end = following ? following.mapped() : start + size;
    const auto after = ends_.lower_bound(start);
    const bool joins = after != ends_.begin() && std::prev(after)->second == start;
    ends_[joins ? std::prev(after)->first : start] = end;
  }

 private:
  std::map<int64_t, int64_t> ends_ = {{0, INT64_MAX}};  // by start
};

// Each buffer takes the first gap that fits when it is first used, and leaves after its last use.
void PlaceInArena(Plan& plan) {
  std::vector<const Step*> steps;
  std::vector<const Step*> last_use(plan.buffers.size());
  for (const std::vector<Step>* list : {&plan.setup, &plan.steps}) {
    for (const Step& step : *list) {
      steps.push_back(&step);
      for (const int buffer : step.buffers) last_use[buffer] = &step;
    }
  }
  const auto size_of = [](const Buffer& buffer) {
    return RoundUp(std::max<int64_t>(buffer.size_bytes, 1), kBufferAlignment);
  };
  Gaps gaps;
  std::vector<bool> placed(plan.buffers.size());
  for (const Step* step : steps) {
    for (const int index : step->buffers) {
      Buffer& buffer = plan.buffers[index];
      if (buffer.kind != Buffer::Kind::kTemporary || placed[index]) continue;
      placed[index] = true;
      buffer.arena_offset = gaps.Take(size_of(buffer));
      plan.arena_bytes = std::max(plan.arena_bytes, buffer.arena_offset + size_of(buffer));
    }
    for (const int index : step->buffers) {
      // A step may name a buffer twice.
      if (placed[index] && last_use[index] == step) {
        gaps.Free(plan.buffers[index].arena_offset, size_of(plan.buffers[index]));
        placed[index] = false;
      }
    }
  }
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
  switch (OpOf(graph, node)) {
    case Op::kFull:
    case Op::kArange:
    case Op::kCat:
    case Op::kStack:
    case Op::kSliceScatter:
    case Op::kSelectScatter:
    case Op::kAsStridedScatter:
    case Op::kSum:
    case Op::kAmax:
    case Op::kAmin:
    case Op::kVarMean:
    case Op::kTake:
    case Op::kCheck: return true;
    default:
      return IsView(OpOf(graph, node)) || HasOwnStep(OpOf(graph, node)) ||
             IsCorePointwise(graph, node);
  }
}

absl::StatusOr<Plan> MakePlan(Graph& graph, Target& target) {
  Fallbacks fallbacks;
  GO_RETURN_IF_ERROR(LegalizeConvolutions(graph, target, fallbacks));
  GO_RETURN_IF_ERROR(LegalizeGemms(graph, target, fallbacks));
  GO_ASSIGN_OR_RETURN(CheckedInterface checked, GatherChecks(graph));
  GO_ASSIGN_OR_RETURN(Plan plan, Fuse(graph, checked.interface, target, fallbacks));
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
  summary.peak_bytes = plan.arena_bytes;
  for (const Buffer& buffer : plan.buffers) {
    using enum Buffer::Kind;
    if (buffer.kind != kTemporary && buffer.kind != kInPlace && buffer.kind != kUnused)
      summary.peak_bytes += buffer.size_bytes;
  }
  return summary;
}

}  // namespace graphopt
