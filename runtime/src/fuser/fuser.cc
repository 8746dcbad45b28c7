#include "runtime/src/fuser/fuser.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>
#include <set>
#include <utility>

#include "ir/src/formats/formats.h"
#include "runtime/src/fuser/kernel_builder.h"
#include "runtime/src/gemms.h"

namespace graphopt {
namespace {

// Up to this size a launch costs more than its work, so tasks join even if they share no data.
constexpr int64_t kSmallElements = 4096;
constexpr size_t kMaxTasksPerKernel = 24;
// Keep planning linear in the size of the graph.
constexpr int kGroupsSearched = 256;
constexpr int kJoinsTried = 6;

// Tasks that will be one step. Groups run in the order in which they were opened.
struct Group {
  std::vector<int> tasks;
  int64_t numel = 0;
  bool constant = false;
  std::set<int> large_buffers;
};

class Fuser {
 public:
  Fuser(const Graph& graph, const Interface& interface, Target& target, const Fallbacks& fallbacks)
      : graph_(graph), target_(target), fallbacks_(fallbacks), interface_(interface) {}

  absl::StatusOr<Plan> Run() {
    GO_RETURN_IF_ERROR(MakeBuildableTasks());
    group_of_.assign(list_.tasks.size(), -1);
    FindConstants();
    for (const int task : EarliestFirst()) Place(task, 0);
    CarryState();
    return Assemble();
  }

 private:
  int64_t Numel(int task) const { return Product(list_.tasks[task].shape); }

  // Stores more values until each task can be built on its own, and notes what each reads.
  absl::Status MakeBuildableTasks() {
    std::vector<bool> forced(graph_.value_id_limit());
    for (bool blocked = true; std::exchange(blocked, false);) {
      list_ = MakeTasks(graph_, interface_, ChooseStorage(graph_, interface_, forced), target_);
      const std::vector<bool> already_forced = forced;
      reads_.assign(list_.tasks.size(), {});
      for (int i = 0; i < std::ssize(list_.tasks); ++i) {
        if (list_.tasks[i].work) {
          reads_[i] = list_.tasks[i].work_buffers;
          std::erase(reads_[i], list_.tasks[i].buffers[0]);
          continue;
        }
        const auto [built, obstacle] = BuildKernel(graph_, list_, std::array{i});
        if (built) {
          reads_[i] = built->read;
          continue;
        }
        if (!obstacle || already_forced[obstacle.index])
          return Internal("no kernel for ", names_[list_.tasks[i].label.index]);
        forced[obstacle.index] = blocked = true;
      }
    }
    return absl::OkStatus();
  }

  template <typename F>
  void ForEachDependency(int task, const F& visit) const {
    for (const int buffer : reads_[task]) std::ranges::for_each(list_.writers[buffer], visit);
    if (list_.tasks[task].after >= 0) visit(list_.tasks[task].after);
  }

  // A buffer is constant if all its writers read only constants. Results are made in every run.
  void FindConstants() {
    constant_.assign(list_.buffers.size(), false);
    for (size_t i = 0; i < constant_.size(); ++i) {
      const Buffer::Kind kind = list_.buffers[i].kind;
      constant_[i] = kind == Buffer::Kind::kWeight || kind == Buffer::Kind::kTemporary;
    }
    for (const int buffer : list_.results)
      constant_[buffer] = list_.buffers[buffer].kind == Buffer::Kind::kWeight;
    const auto is_constant = [&](int buffer) { return constant_[buffer]; };
    for (size_t i = 0; i < list_.tasks.size(); ++i) {
      const std::vector<int>& written = list_.tasks[i].buffers;
      if (std::ranges::all_of(reads_[i], is_constant) && std::ranges::all_of(written, is_constant))
        continue;
      for (const int buffer : written) constant_[buffer] = false;
    }
  }

  // By the number of steps that must come before, so that tasks which could share one are near.
  // Among those the larger go first, and then take in the scalars.
  std::vector<int> EarliestFirst() const {
    std::vector<int> levels(list_.tasks.size());
    for (int i = 0; i < std::ssize(levels); ++i) {
      ForEachDependency(i, [&](int before) {
        const Task& other = list_.tasks[before];
        const bool may_share =
            !other.work && !list_.tasks[i].work && Numel(before) == Numel(i) &&
            (!other.reduction || Numel(before) <= kMaxReusedRow * graph_.type(other.label).numel());
        levels[i] = std::max(levels[i], levels[before] + (may_share ? 0 : 1));
      });
    }
    std::vector<int> order(levels.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {},
                             [&](int task) { return std::pair(levels[task], -Numel(task)); });
    return order;
  }

  bool IsWorthJoining(int task, const Group& group) const {
    const Task& own = list_.tasks[task];
    if (list_.tasks[group.tasks[0]].work || group.constant != constant_[own.buffers[0]] ||
        group.tasks.size() >= kMaxTasksPerKernel) {
      return false;
    }
    if (Numel(task) == 1 && !own.reduction) return true;
    const auto shared = [&](int buffer) { return group.large_buffers.contains(buffer); };
    return Numel(task) == group.numel &&
           (group.numel <= kSmallElements || std::ranges::any_of(reads_[task], shared));
  }

  // Puts a task in the first group from `first` on that will have it, or else in a new one.
  void Place(int task, int first) {
    const Task& own = list_.tasks[task];
    ForEachDependency(task, [&](int before) {
      first = std::max(first, group_of_[before] + (before == own.after ? 1 : 0));
    });
    const auto end = static_cast<int>(groups_.size());
    int chosen = own.work ? end : std::max(first, end - kGroupsSearched);
    for (int tried = 0; chosen < end; ++chosen) {
      if (tried == kJoinsTried || !IsWorthJoining(task, groups_[chosen])) continue;
      ++tried;
      std::vector<int> together = groups_[chosen].tasks;
      together.push_back(task);
      if (BuildKernel(graph_, list_, together).built) break;
    }
    if (chosen == end) groups_.push_back({{}, Numel(task), constant_[own.buffers[0]], {}});
    Group& group = groups_[chosen];
    group.tasks.push_back(task);
    group.large_buffers.insert(own.buffers.begin(), own.buffers.end());
    for (const int buffer : reads_[task]) {
      if (list_.buffers[buffer].size_bytes >= group.numel) group.large_buffers.insert(buffer);
    }
    group_of_[task] = chosen;
  }

  // A new state goes straight over the old one if nothing reads that any more. Otherwise it is
  // copied there when all else is done.
  void CarryState() {
    std::vector<int> last_read(list_.buffers.size(), -1);
    for (size_t task = 0; task < reads_.size(); ++task) {
      for (const int buffer : reads_[task])
        last_read[buffer] = std::max(last_read[buffer], group_of_[task]);
    }
    const auto end = static_cast<int>(groups_.size());
    for (size_t i = 0; i < interface_.results.size(); ++i) {
      const auto& [name, value, state] = interface_.results[i];
      if (state < 0) continue;
      const int source = std::exchange(list_.results[i], state);
      Buffer& buffer = list_.buffers[source];
      const auto is_late = [&, old = state](int writer) {
        const Task& task = list_.tasks[writer];
        const Gemm* gemm = task.work ? std::get_if<Gemm>(&*task.work) : nullptr;
        const bool accumulates = gemm != nullptr && CanOverwrite(*gemm, task.work_buffers, old);
        return group_of_[writer] + (accumulates ? 1 : 0) > last_read[old];
      };
      if (buffer.kind == Buffer::Kind::kTemporary &&
          std::ranges::all_of(list_.writers[source], is_late)) {
        buffer.kind = Buffer::Kind::kInPlace;
        buffer.input = state;
      } else if (buffer.size_bytes > 0) {
        list_.tasks.push_back(CopyTask(graph_, value, source, state));
        reads_.push_back({source});
        group_of_.push_back(-1);
        Place(static_cast<int>(list_.tasks.size()) - 1, end);
      }
    }
  }

  std::string Describe(const Group& group, const Step& step) const {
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
      Step step;
      if (first.work) {
        step = {*first.work, first.work_buffers,
                live[first.buffers[0]] ? first.buffers : std::vector<int>{}, ""};
        if (auto* convolution = std::get_if<Convolution>(&step.work))
          convolution->constant_weight =
              !group.constant && constant_[step.buffers[Convolution::kWeight]];
      } else {
        std::optional<BuiltKernel> built = BuildKernel(graph_, list_, group.tasks, &live).built;
        if (!built) return Internal("no kernel for ", names_[first.label.index]);
        step = {std::move(built->kernel), built->buffers, built->written, ""};
      }
      if (step.written.empty()) continue;
      for (const int buffer : step.buffers) live[buffer] = true;
      step.description = Describe(group, step);
      for (const int task : group.tasks) {
        const auto fallback = fallbacks_.find(list_.tasks[task].node);
        if (fallback != fallbacks_.end() && (first.work || list_.tasks[task].reduction))
          step.fallback = fallback->second;
      }
      (group.constant ? plan.setup : plan.steps).push_back(std::move(step));
    }
    std::ranges::reverse(plan.setup);
    std::ranges::reverse(plan.steps);
    plan.buffers = std::move(list_.buffers);
    for (size_t i = 0; i < live.size(); ++i) {
      if (plan.buffers[i].kind != Buffer::Kind::kTemporary) continue;
      if (constant_[i]) plan.buffers[i].kind = Buffer::Kind::kConstant;
      if (!live[i]) plan.buffers[i].kind = Buffer::Kind::kUnused;
    }
    return plan;
  }

  const Graph& graph_;
  Target& target_;
  const Fallbacks& fallbacks_;
  const Interface& interface_;
  const std::vector<std::string> names_ = UniqueNames(graph_);
  TaskList list_;
  std::vector<std::vector<int>> reads_;  // by task: buffers
  std::vector<int> group_of_;            // by task
  std::vector<bool> constant_;           // by buffer
  std::vector<Group> groups_;
};

}  // namespace

absl::StatusOr<Plan> Fuse(const Graph& graph, const Interface& interface, Target& target,
                          const Fallbacks& fallbacks) {
  return Fuser(graph, interface, target, fallbacks).Run();
}

}  // namespace graphopt
