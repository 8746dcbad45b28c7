#include "runtime/src/fuser/fuser.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "ir/internal/formats/formats.h"
#include "ir/internal/ops/opaque.h"
#include "runtime/src/fuser/families.h"
#include "runtime/src/fuser/groups.h"
#include "runtime/src/fuser/order.h"
#include "runtime/src/fuser/writes.h"
#include "runtime/src/plan/attentions.h"
#include "runtime/src/plan/bundles.h"
#include "runtime/src/plan/gemms.h"
#include "runtime/src/plan/memory.h"

namespace graphopt {
namespace {

// What is made from positions alone, as a block of an attention mask is, costs as little to make in
// every run as to read. Keeping all such blocks would take memory that grows with the square.
constexpr int64_t kMaxKeptPatternBytes = int64_t{128} * 1024;

class Fuser {
 public:
  Fuser(const Job& job, Target& target, const Fallbacks& fallbacks)
      : job_(job),
        graph_(job.graph),
        target_(target),
        fallbacks_(fallbacks),
        interface_(job.interface) {}

  absl::StatusOr<Plan> Run() {
    GO_RETURN_IF_ERROR(MakeBuildableTasks());
    OrderWrites(job_, list_, reads_);
    FindConstants();
    const std::vector<bool> in_family = FindFamilies(list_, reads_, std::move(bodies_));
    Grouper grouper(graph_, list_, reads_, constant_, in_family);
    for (const int task : OrderTasks(graph_, interface_, list_, reads_, in_family))
      grouper.Place(task);
    CarryState(grouper);
    groups_ = grouper.groups();
    std::erase_if(groups_, [](const Group& group) { return group.tasks.empty(); });
    return Assemble();
  }

 private:
  // Stores more values until each task can be built on its own, and notes what each reads.
  absl::Status MakeBuildableTasks() {
    std::vector<bool> forced(graph_.value_id_limit());
    for (bool blocked = true; std::exchange(blocked, false);) {
      list_ = MakeTasks(job_, ChooseStorage(job_, forced, target_.HasLargeCaches()), target_);
      const std::vector<bool> already_forced = forced;
      reads_.assign(list_.tasks.size(), {});
      bodies_.assign(list_.tasks.size(), {});
      for (int i = 0; i < std::ssize(list_.tasks); ++i) {
        if (list_.tasks[i].work) {
          reads_[i] = list_.tasks[i].work_buffers;
          for (const int buffer : list_.tasks[i].buffers) std::erase(reads_[i], buffer);
          continue;
        }
        const auto [built, obstacle, second] = BuildKernel(graph_, list_, std::array{i});
        if (built) {
          reads_[i] = built->read;
          if (const std::optional<Bundle> alone = AsBundle(built->kernel))
            bodies_[i] = BodyOf(*alone);
          continue;
        }
        if (!obstacle || already_forced[obstacle.index])
          return Internal("no kernel for ", names_[list_.tasks[i].label.index]);
        forced[obstacle.index] = blocked = true;
      }
    }
    return absl::OkStatus();
  }

  // A buffer is constant if all its writers read only constants. Results are made in every run.
  void FindConstants() {
    constant_.assign(list_.buffers.size(), false);
    for (size_t i = 0; i < constant_.size(); ++i) {
      const Buffer::Kind kind = list_.buffers[i].kind;
      constant_[i] = kind == Buffer::Kind::kWeight ||
                     (kind == Buffer::Kind::kTemporary && !list_.buffers[i].handed);
    }
    for (const int buffer : list_.results)
      constant_[buffer] = list_.buffers[buffer].kind == Buffer::Kind::kWeight;
    const auto is_constant = [&](int buffer) { return constant_[buffer]; };
    for (size_t i = 0; i < list_.tasks.size(); ++i) {
      const std::vector<int>& written = list_.tasks[i].buffers;
      const bool large =
          list_.tasks[i].base && list_.buffers[written[0]].size_bytes > kMaxKeptPatternBytes;
      const bool remade = reads_[i].empty() && (large || !job_.options.keeps_patterns);
      if (!remade && std::ranges::all_of(reads_[i], is_constant) &&
          std::ranges::all_of(written, is_constant)) {
        continue;
      }
      for (const int buffer : written) constant_[buffer] = false;
    }
  }

  // A new state goes straight over the old one if nothing reads that any more, or if each element
  // replaces the one that it is made of. Otherwise it is copied there when all else is done.
  // The verdict and the host steps may fail, so it is written only after them.
  void CarryState(Grouper& grouper) {
    std::vector<int> last_read(list_.buffers.size(), -1);
    for (int task = 0; task < std::ssize(reads_); ++task) {
      for (const int buffer : reads_[task])
        last_read[buffer] = std::max(last_read[buffer], grouper.GroupOf(task));
    }
    const auto end = static_cast<int>(grouper.groups().size());
    int last_to_fail = -1;
    for (const int task : {list_.verdict, list_.last_host_call})
      last_to_fail = std::max(last_to_fail, task < 0 ? -1 : grouper.GroupOf(task));
    std::vector<int> copies;
    for (size_t i = 0; i < interface_.results.size(); ++i) {
      const auto& [name, value, written_to] = interface_.results[i];
      const int state = written_to;
      if (state < 0) continue;
      const int source = std::exchange(list_.results[i], state);
      Buffer& buffer = list_.buffers[source];
      if (buffer.input == state) continue;
      const auto is_late = [&](int writer) {
        const int group = grouper.GroupOf(writer);
        if (group < last_to_fail) return false;
        if (group != last_read[state]) return group > last_read[state];
        if (const Task& task = list_.tasks[writer]; task.work) {
          const auto* gemm = std::get_if<Gemm>(&*task.work);
          return gemm != nullptr && CanOverwrite(*gemm, task.work_buffers, state);
        }
        if (list_.writers[source].size() > 1) return false;
        const auto [built, obstacle, second] =
            BuildKernel(graph_, list_, grouper.groups()[group].tasks);
        return built && !second && MayOverwrite(built->kernel, built->buffers, state, source);
      };
      if (buffer.kind == Buffer::Kind::kTemporary &&
          std::ranges::all_of(list_.writers[source], is_late)) {
        buffer.kind = Buffer::Kind::kInPlace;
        buffer.input = state;
      } else if (buffer.size_bytes > 0) {
        list_.tasks.push_back(CopyTask(graph_, value, source, state));
        reads_.push_back({source});
        copies.push_back(static_cast<int>(list_.tasks.size()) - 1);
      }
    }
    // The larger take in the scalars.
    std::ranges::stable_sort(copies, std::greater(),
                             [&](int copy) { return list_.tasks[copy].shape; });
    for (const int copy : copies) grouper.Place(copy, end);
  }

  std::string Describe(const Group& group, const Step& step) const {
    if (std::holds_alternative<Verdict>(step.work)) return "verdict";
    if (std::holds_alternative<HostCall>(step.work))
      return TargetOf(graph_, list_.tasks[group.tasks[0]].node);
    std::vector<std::string> labels;
    for (const int index : group.tasks) {
      const Task& task = list_.tasks[index];
      const std::string& name = names_[task.label.index];
      if (std::ranges::find_first_of(task.buffers, step.written) != task.buffers.end() &&
          std::ranges::count(labels, name) == 0) {
        labels.push_back(name);
      }
    }
    if (const auto* gemm = std::get_if<Gemm>(&step.work))
      return Cat(ToString(*gemm), " -> ", Join(labels));
    if (const auto* attention = std::get_if<Attention>(&step.work))
      return Cat(ToString(*attention), " -> ", Join(labels));
    if (const Task& task = list_.tasks[group.tasks[0]]; task.work) {
      const std::string& op = graph_.op_def(task.node).name;
      std::vector<TensorType> operands(graph_.num_operands(task.node));
      for (int i = 0; i < std::ssize(operands); ++i)
        operands[i] = graph_.type(graph_.operand(task.node, i));
      return Cat(op.substr(op.find('.') + 1), "(", Join(operands), ") -> ", Join(labels));
    }
    const auto& kernel = std::get<Kernel>(step.work);
    constexpr std::array kSchedules = {"flat", "row", "tile"};
    return Cat(kSchedules[static_cast<size_t>(kernel.schedule)], kernel.dims, " -> ", Join(labels));
  }

  // From the last group back, so that each knows which of its writes anything reads.
  absl::StatusOr<Plan> Assemble() {
    Plan plan;
    std::vector<bool> live(list_.buffers.size());
    for (size_t i = 0; i < live.size(); ++i) live[i] = list_.buffers[i].input >= 0;
    for (size_t i = 0; i < interface_.results.size(); ++i) {
      live[list_.results[i]] = true;
      plan.results.push_back({list_.results[i], graph_.type(interface_.results[i].value)});
    }
    for (const Group& group : std::views::reverse(groups_)) {
      const Task& first = list_.tasks[group.tasks[0]];
      std::vector<Step>& steps = group.constant ? plan.setup : plan.steps;
      Step step;
      if (first.work) {
        const bool needed = std::ranges::any_of(first.buffers, [&](int one) { return live[one]; });
        step = {*first.work, first.work_buffers, needed ? first.buffers : std::vector<int>{}, ""};
        const auto may_pack = [&](int buffer) {
          return !group.constant && constant_[buffer] &&
                 (job_.options.packs_weights ||
                  list_.buffers[buffer].kind != Buffer::Kind::kWeight);
        };
        if (auto* convolution = std::get_if<Convolution>(&step.work))
          convolution->constant_weight = may_pack(step.buffers[Convolution::kWeight]);
        if (auto* gemm = std::get_if<Gemm>(&step.work))
          gemm->constant_b = may_pack(step.buffers[Gemm::kB]);
      } else {
        auto [built, obstacle, second] = BuildKernel(graph_, list_, group.tasks, &live);
        if (!built) return Internal("no kernel for ", names_[first.label.index]);
        if (second && !second->written.empty()) {
          Step& again = steps.emplace_back(
              Step{std::move(second->kernel), second->buffers, second->written, ""});
          again.description = Cat("again if the guess was wrong: ", Describe(group, again));
          for (const int buffer : again.buffers) live[buffer] = true;
        }
        step = {std::move(built->kernel), built->buffers, built->written, ""};
      }
      const bool has_effect =
          std::holds_alternative<HostCall>(step.work) || std::holds_alternative<Verdict>(step.work);
      if (step.written.empty() && !has_effect) continue;
      // The host need not deliver a result that nothing reads.
      for (const int buffer : has_effect ? first.buffers : std::vector<int>{}) {
        if (!live[buffer]) list_.buffers[buffer].kind = Buffer::Kind::kUnused;
      }
      for (const int buffer : step.buffers) live[buffer] = true;
      step.description = Describe(group, step);
      for (const int task : group.tasks) {
        const auto fallback = fallbacks_.find(list_.tasks[task].node);
        if (fallback != fallbacks_.end() && (first.work || list_.tasks[task].reduction))
          step.fallback = fallback->second;
      }
      steps.push_back(std::move(step));
    }
    std::ranges::reverse(plan.setup);
    std::ranges::reverse(plan.steps);
    plan.buffers = std::move(list_.buffers);
    for (size_t i = 0; i < live.size(); ++i) {
      if (plan.buffers[i].kind != Buffer::Kind::kTemporary) continue;
      if (plan.buffers[i].handed) plan.buffers[i].kind = Buffer::Kind::kResult;
      if (constant_[i]) plan.buffers[i].kind = Buffer::Kind::kConstant;
      if (!live[i]) plan.buffers[i].kind = Buffer::Kind::kUnused;
    }
    return plan;
  }

  const Job& job_;
  const Graph& graph_;
  Target& target_;
  const Fallbacks& fallbacks_;
  const Interface& interface_;
  const std::vector<std::string> names_ = UniqueNames(graph_);
  TaskList list_;
  std::vector<std::vector<int>> reads_;  // by task: buffers
  std::vector<Ints> bodies_;             // by task, for FindFamilies()
  std::vector<bool> constant_;           // by buffer
  std::vector<Group> groups_;
};

}  // namespace

absl::StatusOr<Plan> Fuse(const Job& job, Target& target, const Fallbacks& fallbacks) {
  return Fuser(job, target, fallbacks).Run();
}

}  // namespace graphopt
