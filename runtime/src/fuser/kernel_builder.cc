// Pulls each task's value from memory through its pointwise ops and views. A value is reached by
// a StridedView from the kernel's points to the numbers of its elements, so a reshape costs
// nothing, and other views compose. Where they do not, a dim of the kernel is split and it starts
// over.
#include "runtime/src/fuser/kernel_builder.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "runtime/src/fuser/emitter.h"
#include "runtime/src/fuser/guesses.h"

namespace graphopt {
namespace {

// Views from the order of the tensor that a task's value is made of to the value's own order.
using Approach = std::vector<StridedView>;

Approach ApproachOf(const Graph& graph, const TaskList& list, const Task& task) {
  constexpr int kMostSteps = 32;
  Approach approach;
  ValueId value = task.base;
  for (int step = 0; step < kMostSteps && value && graph.producer(value); ++step) {
    const NodeId node = graph.producer(value);
    const Op op = OpOf(graph, node);
    if (const std::optional<StridedView>& view = list.views[value.index]) {
      const Args args = graph.args(node);
      if (const std::optional<Ints> dims = PermutationOf(op, Call(graph, args))) {
        approach.insert(approach.begin(),
                        StridedView::Dense(view->shape).Permuted(InversePermutation(*dims)));
      } else if (!view->IsDense()) {
        break;
      }
    } else if (!graph.op_def(node).pointwise) {
      break;
    }
    const int64_t numel = graph.type(std::exchange(value, {})).numel();
    for (int i = graph.num_operands(node); i-- > 0;) {
      if (graph.type(graph.operand(node, i)).numel() == numel) value = graph.operand(node, i);
    }
  }
  return approach;
}

class Attempt {
 public:
  Attempt(const Graph& graph, const TaskList& list, std::span<const int> tasks, const Ints& dims,
          std::span<const Approach> approaches)
      : graph_(graph), list_(list), tasks_(tasks), approaches_(approaches) {
    kernel.dims = dims;
  }

  // Scalars come last. A kernel that guesses leaves them to its second launch, which can load the
  // results of its reductions.
  bool Run() {
    may_guess_ = true;
    if (!AddTasks([](const Task& task) { return !IsScalar(task); })) return false;
    may_guess_ = false;
    return guessed() ? NoteGuessedBuffers() : AddTasks(IsScalar);
  }

  bool guessed() const { return !guesses_.empty(); }

  // Makes the second launch of `first`, which has guessed.
  bool RunAfter(const Attempt& first) {
    is_second_ = true;
    if (!AddTasks([&](const Task& task) { return !task.reduction || !IsOneNumber(task.label); }))
      return false;
    const StridedView anywhere = StridedView::Broadcast({}, kernel.dims);
    for (const auto& [test, guess] : first.guesses_) {
      const int right = Reach(test, anywhere);
      if (right == kFailed) return false;
      const int wrong = emitter_.Apply(Primitive::kBitwiseXor, DType::kBool, right,
                                       emitter_.Constant(true, DType::kBool));
      kernel.gate = kernel.gate < 0
                        ? wrong
                        : emitter_.Apply(Primitive::kBitwiseOr, DType::kBool, kernel.gate, wrong);
    }
    return !WaitsForAReduction(kernel, kernel.gate);
  }

  // What a second launch writes.
  std::set<int> deferred;
  // Its accesses name the plan's buffers.
  Kernel kernel;
  // After a failure.
  Composition failure;
  ValueId obstacle;

 private:
  static constexpr int kFailed = -1;

  static bool IsScalar(const Task& task) { return !task.reduction && Product(task.shape) == 1; }
  bool IsOneNumber(ValueId value) const { return graph_.type(value).numel() == 1; }

  template <typename F>
  bool AddTasks(const F& is_wanted) {
    for (size_t i = 0; i < tasks_.size(); ++i) {
      const Task& task = list_.tasks[tasks_[i]];
      if (is_wanted(task) && !AddTask(task, approaches_.empty() ? Approach() : approaches_[i]))
        return false;
    }
    return true;
  }

  // False if a second launch could not mend a wrong guess.
  bool NoteGuessedBuffers() {
    std::vector<int> guesses;
    guesses.reserve(guesses_.size());
    for (const auto& [test, guess] : guesses_) guesses.push_back(guess);
    const std::vector<bool> doubtful = Downstream(kernel, guesses);
    for (const Store& store : kernel.stores) {
      if (doubtful[store.value]) deferred.insert(store.access.buffer);
    }
    for (const int index : tasks_) {
      const Task& task = list_.tasks[index];
      if (list_.buffers[task.buffers[0]].input >= 0) return false;
      if (IsScalar(task)) deferred.insert(task.buffers[0]);
    }
    return std::ranges::none_of(kernel.reductions,
                                [&](const Reduction& one) { return doubtful[one.value]; });
  }

  bool Through(StridedView& at, const StridedView& view, ValueId blamed) {
    failure = Compose(at, view);
    obstacle = blamed;
    if (!failure.view) return false;
    at = *std::exchange(failure, {}).view;
    obstacle = {};
    return true;
  }

  static Access AccessOf(int buffer, const StridedView& at) {
    return {buffer, at.strides, at.offset};
  }

  int Load(int buffer, DType dtype, const StridedView& at) {
    return emitter_.Add(
        {.primitive = Primitive::kLoad, .dtype = dtype, .access = AccessOf(buffer, at)});
  }

  int Start(const Task& task, const StridedView& at) {
    if (task.base) return task.defines_base ? Expand(task.base, at) : Reach(task.base, at);
    return task.source >= 0 ? Load(task.source, task.dtype, at)
                            : emitter_.Constant(task.fill, task.dtype);
  }

  bool AddTask(const Task& task, const Approach& approach) {
    const int64_t numel = Product(task.shape);
    if (numel == 1) return AddTaskAt(task, StridedView::Broadcast({}, kernel.dims), {});
    if (numel == Product(kernel.dims))
      return AddTaskAt(task, StridedView::Dense(kernel.dims), approach);
    // It goes along with the results of a reduction, if any has as many.
    return std::ranges::any_of(std::vector(kernel.reductions), [&](const Reduction& reduction) {
      const Access& results = reduction.outputs[0].access;
      return kernel.Footprint(results, DType::kU8) == numel &&
             AddTaskAt(task, {kernel.dims, results.strides, results.offset},
                       ApproachOf(graph_, list_, task));
    });
  }

  bool AddTaskAt(const Task& task, StridedView at, const Approach& approach) {
    for (const StridedView& view : approach) {
      if (!Through(at, view, {})) return false;
    }
    StridedView target = at;
    for (const Task::Link& link : task.route) {
      if (!Through(target, link.view, link.from)) return false;
    }
    int value = Start(task, at);
    if (value == kFailed) return false;
    value = emitter_.Convert(value, task.dtype);
    if (!task.reduction) {
      kernel.stores.push_back({value, AccessOf(task.buffers[0], target)});
      return true;
    }
    Reduction reduction{.kind = *task.reduction,
                        .value = emitter_.Convert(value, ComputeDType(task.dtype)),
                        .correction = task.correction};
    for (int i = 0; i < std::ssize(task.buffers); ++i)
      reduction.outputs.push_back({i, task.dtype, AccessOf(task.buffers[i], target)});
    kernel.reductions.push_back(std::move(reduction));
    return true;
  }

  bool IsWrittenHere(int buffer) const {
    return std::ranges::any_of(tasks_, [&](int task) {
      return std::ranges::count(list_.tasks[task].buffers, buffer) > 0;
    });
  }

  int Reach(ValueId value, const StridedView& at) {
    const auto key = std::tuple(value, at.offset, at.strides);
    if (const auto known = reached_.find(key); known != reached_.end()) return known->second;
    const int buffer = list_.buffer_of[value.index];
    // What this very kernel writes is not in memory yet, so it is computed on the spot.
    const NodeId node = graph_.producer(value);
    const bool settled =
        is_second_ && node && IsReduction(OpOf(graph_, node)) && IsOneNumber(value);
    const bool load =
        buffer >= 0 && !list_.recomputed[value.index] && (settled || !IsWrittenHere(buffer));
    return reached_[key] = load ? Load(buffer, graph_.type(value).dtype, at) : Expand(value, at);
  }

  int Expand(ValueId value, StridedView at) {
    const NodeId node = graph_.producer(value);
    const Op op = OpOf(graph_, node);
    const TensorType& type = graph_.type(value);
    if (const std::optional<StridedView>& view = list_.views[value.index]) {
      return Through(at, *view, value) ? Reach(graph_.operand(node, 0), at) : kFailed;
    }
    if (IsReduction(op)) return ReachReduced(value, at);
    const Args args = graph_.args(node);
    if (op == Op::kFull) return emitter_.Constant(args[1], type.dtype);
    if (op == Op::kArange) return emitter_.Convert(Arange(args[0], args[2], at), type.dtype);
    if (op == Op::kTake) return Take(args[0].value(), args[1].value(), at);
    if (!graph_.op_def(node).pointwise) {
      if (list_.buffer_of[value.index] < 0) obstacle = value;
      return kFailed;
    }

    std::vector<int> operands(args.size(), -1);
    for (size_t i = 0; i < args.size(); ++i) {
      if (!args[i].is_value()) continue;
      StridedView inner = at;
      if (!Through(inner, StridedView::Broadcast(graph_.type(args[i].value()).shape, type.shape),
                   value))
        return kFailed;
      operands[i] = Reach(args[i].value(), inner);
      if (operands[i] == kFailed) return kFailed;
    }
    if (may_guess_ && GuessOf(graph_, node) && WaitsForAReduction(kernel, operands[2]))
      return guesses_[args[0].value()] = operands[1];
    return emitter_.Pointwise(op, Call(graph_, args), type.dtype, operands);
  }

  int Arange(const Arg& start, const Arg& step, const StridedView& at) {
    const int index = emitter_.Add(
        {.primitive = Primitive::kIndex, .dtype = DType::kI64, .access = AccessOf(-1, at)});
    if (start == 0 && step == 1) return index;
    const bool real = start.kind() == Arg::Kind::kFloat || step.kind() == Arg::Kind::kFloat;
    const DType wide = real ? DType::kF64 : DType::kI64;
    const int position = emitter_.Convert(index, wide);
    const int distance =
        emitter_.Apply(Primitive::kMul, wide, position, emitter_.Constant(step, wide));
    return emitter_.Apply(Primitive::kAdd, wide, distance, emitter_.Constant(start, wide));
  }

  // Any element of the source may be wanted, so an earlier step must have stored all of them.
  int Take(ValueId source, ValueId indices, const StridedView& at) {
    const TensorType& type = graph_.type(source);
    if (type.numel() == 0) return emitter_.Constant(0, type.dtype);
    const int buffer = list_.buffer_of[source.index];
    const int index = IsWrittenHere(buffer) ? kFailed : Reach(indices, at);
    if (index == kFailed) return kFailed;
    return emitter_.Add({.primitive = Primitive::kTake,
                         .dtype = type.dtype,
                         .operands = {index, -1, -1},
                         .access = {buffer, Ints(kernel.dims.size())},
                         .bits = static_cast<uint64_t>(type.numel() - 1)});
  }

  // A point can use only the result that it went into itself.
  int ReachReduced(ValueId value, const StridedView& at) {
    const Access wanted = AccessOf(list_.buffer_of[value.index], at);
    for (int i = 0; i < std::ssize(kernel.reductions); ++i) {
      for (const Reduction::Output& output : kernel.reductions[i].outputs) {
        if (output.access != wanted) continue;
        const int wide = emitter_.Add({.primitive = Primitive::kReduced,
                                       .dtype = ComputeDType(output.dtype),
                                       .reduction = i,
                                       .result = output.result});
        return emitter_.Convert(wide, output.dtype);
      }
    }
    return kFailed;
  }

  const Graph& graph_;
  const TaskList& list_;
  std::span<const int> tasks_;
  std::span<const Approach> approaches_;
  Emitter emitter_{kernel.instrs};
  std::map<std::tuple<ValueId, int64_t, Ints>, int> reached_;
  bool may_guess_ = false;
  bool is_second_ = false;
  std::map<ValueId, int> guesses_;  // by the test of whether it was right
};

// Gives the buffers the kernel's own numbers.
BuiltKernel Package(Kernel kernel) {
  BuiltKernel built;
  for (const Instr& instr : kernel.instrs) {
    if (instr.ReadsMemory()) built.read.push_back(instr.access.buffer);
  }
  ForEachAccess(kernel, [&](Access& access) {
    if (access.buffer < 0) return;
    const auto known = std::ranges::find(built.buffers, access.buffer);
    const auto number = static_cast<int>(known - built.buffers.begin());
    if (known == built.buffers.end()) {
      built.buffers.push_back(access.buffer);
      if (std::ranges::count(built.read, access.buffer) == 0)
        built.written.push_back(access.buffer);
    }
    access.buffer = number;
  });
  kernel.num_buffers = static_cast<int>(built.buffers.size());
  built.kernel = std::move(kernel);
  return built;
}

BuildOutcome WithSecondLaunch(Attempt& first, Attempt second, const TaskList& list,
                              const std::vector<bool>* live) {
  std::vector<bool> wanted(list.buffers.size());
  for (const int buffer : first.deferred) wanted[buffer] = live == nullptr || (*live)[buffer];
  if (!second.RunAfter(first) || !ScheduleKernel(second.kernel, &wanted, false, list.long_rows))
    return {};
  BuiltKernel later = Package(std::move(second.kernel));
  if (live != nullptr) wanted = *live;
  for (const int buffer : later.read) wanted[buffer] = true;
  if (!ScheduleKernel(first.kernel, live ? &wanted : nullptr, live == nullptr, list.long_rows))
    return {};
  return {Package(std::move(first.kernel)), {}, std::move(later)};
}

// Without approaches, each task goes through its value in that value's order.
BuildOutcome Build(const Graph& graph, const TaskList& list, std::span<const int> tasks,
                   std::span<const Approach> approaches, const std::vector<bool>* live) {
  Ints dims = list.tasks[tasks[0]].shape;
  if (!approaches.empty()) dims = {Product(dims)};
  dims.erase(std::remove(dims.begin(), dims.end(), 1), dims.end());
  while (true) {
    Attempt attempt(graph, list, tasks, dims, approaches);
    if (attempt.Run()) {
      if (attempt.guessed())
        return WithSecondLaunch(attempt, {graph, list, tasks, dims, approaches}, list, live);
      // Dropping dead writes can change the schedule, but must not turn a kernel down.
      if (!ScheduleKernel(attempt.kernel, live, live == nullptr && tasks.size() > 1,
                          list.long_rows))
        return {};
      return {Package(std::move(attempt.kernel))};
    }
    const auto [view, dim, size] = attempt.failure;
    if (dim < 0) return {std::nullopt, attempt.obstacle};
    dims[dim] /= size;
    dims.insert(dims.begin() + dim + 1, size);
  }
}

}  // namespace

BuildOutcome BuildKernel(const Graph& graph, const TaskList& list, std::span<const int> tasks,
                         const std::vector<bool>* live) {
  std::vector<Approach> approaches(tasks.size());
  bool differ = false;
  for (size_t i = 0; tasks.size() > 1 && i < tasks.size(); ++i) {
    const Task& task = list.tasks[tasks[i]];
    if (Product(task.shape) != Product(list.tasks[tasks[0]].shape)) continue;
    approaches[i] = ApproachOf(graph, list, task);
    differ = differ || approaches[i] != approaches[0];
  }
  if (!differ) return Build(graph, list, tasks, {}, live);
  // Tasks on a tensor and on its transpose share their loads only if both go in the tensor's order.
  BuildOutcome plain = Build(graph, list, tasks, {}, nullptr);
  BuildOutcome aligned = Build(graph, list, tasks, approaches, nullptr);
  const auto bytes = [](const BuildOutcome& one) {
    return one.built ? LeastTraffic(one.built->kernel).bytes_read : INT64_MAX;
  };
  if (bytes(plain) <= bytes(aligned)) approaches.clear();
  if (live != nullptr) return Build(graph, list, tasks, approaches, live);
  return approaches.empty() ? std::move(plain) : std::move(aligned);
}

}  // namespace graphopt
