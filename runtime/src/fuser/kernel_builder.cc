// Pulls each task's value from memory through its pointwise ops and views. A value is reached by
// a StridedView from the kernel's points to the numbers of its elements, so a reshape costs
// nothing, and other views compose. Where they do not, a dim of the kernel is split and it starts
// over.
#include "runtime/src/fuser/kernel_builder.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "ir/src/dtypes.h"
#include "runtime/src/fuser/emitter.h"

namespace graphopt {
namespace {

class Attempt {
 public:
  Attempt(const Graph& graph, const TaskList& list, std::span<const int> tasks, const Ints& dims)
      : graph_(graph), list_(list), tasks_(tasks) {
    kernel.dims = dims;
  }

  bool Run() {
    return std::ranges::all_of(tasks_, [&](int task) { return AddTask(list_.tasks[task]); });
  }

  // Its accesses name the plan's buffers.
  Kernel kernel;
  // After a failure.
  Composition failure;
  ValueId obstacle;

 private:
  static constexpr int kFailed = -1;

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

  bool AddTask(const Task& task) {
    const bool single = Product(task.shape) == 1;
    const StridedView at =
        single ? StridedView::Broadcast({}, kernel.dims) : StridedView::Dense(kernel.dims);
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
    const bool load = buffer >= 0 && !list_.recomputed[value.index] && !IsWrittenHere(buffer);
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
    if (!graph_.op_def(node).pointwise) return kFailed;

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
  Emitter emitter_{kernel.instrs};
  std::map<std::tuple<ValueId, int64_t, Ints>, int> reached_;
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

}  // namespace

BuildOutcome BuildKernel(const Graph& graph, const TaskList& list, std::span<const int> tasks,
                         const std::vector<bool>* live) {
  Ints dims = list.tasks[tasks[0]].shape;
  dims.erase(std::remove(dims.begin(), dims.end(), 1), dims.end());
  while (true) {
    Attempt attempt(graph, list, tasks, dims);
    if (attempt.Run()) {
      // Dropping dead writes can change the schedule, but must not turn a kernel down.
      if (!ScheduleKernel(attempt.kernel, live, live == nullptr && tasks.size() > 1)) return {};
      return {Package(std::move(attempt.kernel))};
    }
    const auto [view, dim, size] = attempt.failure;
    if (dim < 0) return {std::nullopt, attempt.obstacle};
    dims[dim] /= size;
    dims.insert(dims.begin() + dim + 1, size);
  }
}

}  // namespace graphopt
