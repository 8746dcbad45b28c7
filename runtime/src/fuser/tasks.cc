#include "runtime/src/fuser/tasks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <utility>

#include "runtime/src/fuser/joins.h"
#include "runtime/src/plan/attentions.h"
#include "runtime/src/plan/block_scales.h"
#include "runtime/src/plan/convolutions.h"
#include "runtime/src/plan/gemms.h"

namespace graphopt {
namespace {

// Keeps a chain of joins, each of which has a buffer, from making a quadratic number of tasks.
constexpr int kMaxRepeatedJoins = 4;

class TaskMaker {
 public:
  TaskMaker(const Job& job, const Storage& storage, Target& target)
      : job_(job),
        graph_(job.graph),
        stored_(storage.stored),
        forced_(storage.forced),
        target_(target) {
    list_.recomputed = storage.recomputed;
    list_.buffer_of.assign(graph_.value_id_limit(), -1);
    list_.views.resize(graph_.value_id_limit());
  }

  TaskList Run() {
    AddInputs(job_.interface);
    for (NodeId node = graph_.first(); node; node = graph_.next(node)) {
      node_ = node;
      AddNode();
    }
    node_ = {};
    for (const auto& [name, value, written_to] : job_.interface.results) {
      int buffer = list_.buffer_of[value.index];
      const Buffer::Kind kind = list_.buffers[buffer].kind;
      if (written_to >= 0) {
        // An input's buffer may be overwritten before it is copied.
        if (kind == Buffer::Kind::kSupplied || kind == Buffer::Kind::kState) buffer = Copied(value);
      } else if (job_.options.borrows ||
                 (kind != Buffer::Kind::kWeight && kind != Buffer::Kind::kResult)) {
        buffer = OwnTensor(value);
      }
      list_.results.push_back(buffer);
    }
    if (const ValueId first_failed = job_.checks.first_failed)
      list_.verdict = AddEffect(job_.checks.verdict, {list_.buffer_of[first_failed.index]}, {});
    return std::move(list_);
  }

 private:
  void AddInputs(const Interface& interface) {
    for (const Input& input : graph_.inputs()) {
      Buffer buffer{Buffer::Kind::kUnused, 0, static_cast<int>(list_.buffers.size())};
      if (input.value) {
        buffer.kind = input.data ? Buffer::Kind::kWeight : Buffer::Kind::kSupplied;
        buffer.size_bytes = graph_.type(input.value).size_bytes();
        list_.buffer_of[input.value.index] = buffer.input;
      }
      list_.buffers.push_back(buffer);
      list_.writers.emplace_back();
    }
    for (const Interface::Result& result : interface.results) {
      if (result.written_to >= 0) list_.buffers[result.written_to].kind = Buffer::Kind::kState;
    }
    // Tied weights are in memory once.
    std::map<std::pair<const std::byte*, int64_t>, int> first_with;
    for (Buffer& buffer : list_.buffers) {
      if (buffer.kind != Buffer::Kind::kWeight) continue;
      const Input& input = graph_.inputs()[buffer.input];
      const auto [first, is_new] =
          first_with.try_emplace({input.data.data(), buffer.size_bytes}, buffer.input);
      list_.buffer_of[input.value.index] = first->second;
      if (!is_new) buffer.kind = Buffer::Kind::kUnused;
    }
  }

  int NewBuffer(ValueId value) {
    list_.buffers.push_back({Buffer::Kind::kTemporary, graph_.type(value).size_bytes()});
    list_.writers.emplace_back();
    return static_cast<int>(list_.buffers.size()) - 1;
  }

  int Define(ValueId value) { return list_.buffer_of[value.index] = NewBuffer(value); }

  int Copied(ValueId value) {
    const int buffer = NewBuffer(value);
    Write(value, graph_.type(value).dtype, StridedView::Dense(graph_.type(value).shape), buffer);
    return buffer;
  }

  // A result that holds the value, and shares its memory with no other tensor of the host's.
  int OwnTensor(ValueId value) {
    int buffer = list_.buffer_of[value.index];
    if (list_.buffers[buffer].kind != Buffer::Kind::kTemporary) buffer = Copied(value);
    list_.buffers[buffer].kind = Buffer::Kind::kResult;
    return buffer;
  }

  // A task needs a buffer to write, so it gets an empty one besides its results.
  int AddEffect(Work work, std::vector<int> operands, std::vector<int> results) {
    operands.insert(operands.end(), results.begin(), results.end());
    results.push_back(static_cast<int>(list_.buffers.size()));
    list_.buffers.push_back({Buffer::Kind::kUnused});
    list_.writers.emplace_back();
    return Push({.base = {},
                 .buffers = std::move(results),
                 .work = std::move(work),
                 .work_buffers = std::move(operands)});
  }

  void AddHostCall() {
    const HostCall call{num_host_calls_++, graph_.num_operands(node_)};
    const std::vector<bool>& keeping = job_.options.keeping_calls;
    const bool keeps = call.number >= std::ssize(keeping) || keeping[call.number];
    std::vector<int> operands = OperandBuffers();
    for (int i = 0; i < call.num_operands; ++i) {
      if (keeps || list_.buffers[operands[i]].kind == Buffer::Kind::kWeight)
        operands[i] = OwnTensor(graph_.operand(node_, i));
      list_.buffers[operands[i]].handed = true;
    }
    std::vector<int> results(graph_.num_results(node_) - call.num_operands);
    for (int i = 0; i < std::ssize(results); ++i) {
      results[i] = Define(graph_.result(node_, i));
      list_.buffers[results[i]].kind = Buffer::Kind::kGiven;
    }
    const int task = AddEffect(call, std::move(operands), std::move(results));
    if (list_.last_host_call >= 0) list_.tasks[task].after = {list_.last_host_call};
    list_.last_host_call = task;
  }

  // Gives the task's number, or -1 if there is nothing to do.
  int Push(Task task) {
    if (Product(task.shape) == 0) return -1;
    task.node = node_;
    for (const int buffer : task.buffers)
      list_.writers[buffer].push_back(static_cast<int>(list_.tasks.size()));
    list_.tasks.push_back(std::move(task));
    return static_cast<int>(list_.tasks.size()) - 1;
  }

  // Starts a task that takes `value` along `route`. Permutes and reshapes at the top of the value
  // become part of the route, so that tasks on one tensor run in one order and can share a kernel.
  Task Route(ValueId value, std::vector<Task::Link> route, bool defining = false) const {
    Task task{.base = value,
              .route = std::move(route),
              .dtype = graph_.type(value).dtype,
              .label = value};
    while (graph_.producer(task.base) &&
           ((defining && task.base == value) || !stored_[task.base.index])) {
      const NodeId node = graph_.producer(task.base);
      const std::optional<StridedView>& view = list_.views[task.base.index];
      if (!view) break;
      const ValueId source = graph_.operand(node, 0);
      const Args args = graph_.args(node);
      if (const std::optional<Ints> dims = PermutationOf(OpOf(graph_, node), Call(graph_, args))) {
        task.route.insert(
            task.route.begin(),
            {StridedView::Dense(view->shape).Permuted(InversePermutation(*dims)), source});
      } else if (!IsReshape(task.base)) {
        break;
      }
      task.base = source;
    }
    task.shape = graph_.type(task.base).shape;
    task.defines_base = defining && task.base == value;
    return task;
  }

  bool IsReshape(ValueId value) const {
    const std::optional<StridedView>& view = list_.views[value.index];
    return view && view->IsDense() &&
           Product(view->shape) == graph_.type(graph_.operand(graph_.producer(value), 0)).numel();
  }

  // Stores `value`, cast to `dtype`, at `layout` in a buffer.
  void Write(ValueId value, DType dtype, const StridedView& layout, int buffer) {
    WritePieces({{value, layout}}, dtype, value, buffer);
  }

  // The pieces of a join as they lie at the end of the task's route, if strides can say that.
  std::optional<std::vector<Piece>> PiecesAlong(const Task& task) const {
    const NodeId node = graph_.producer(task.base);
    std::optional<std::vector<Piece>> pieces;
    if (node && graph_.type(task.base).dtype == task.dtype) pieces = PiecesOf(graph_, node);
    if (!pieces) return pieces;
    for (Piece& piece : *pieces) {
      for (const Task::Link& link : task.route) {
        const std::optional<StridedView> place = Compose(piece.place, link.view).view;
        if (!place) return std::nullopt;
        piece.place = *place;
      }
    }
    return pieces;
  }

  // A piece that is itself a join is written piece by piece, so that its own buffer may never be
  // needed.
  void WritePieces(std::vector<Piece> pieces, DType dtype, ValueId label, int buffer) {
    int repeats = 0;
    for (std::ranges::reverse(pieces); !pieces.empty();) {
      const Piece piece = std::move(pieces.back());
      pieces.pop_back();
      Task task = piece.value ? Route(piece.value, {{piece.place, piece.value}})
                              : Task{.base = {},
                                     .fill = piece.fill,
                                     .shape = piece.place.shape,
                                     .route = {{piece.place, {}}},
                                     .label = label};
      task.dtype = dtype;
      task.buffers = {buffer};
      if (const auto inner = piece.value ? PiecesAlong(task) : std::nullopt;
          inner && (!stored_[task.base.index] || ++repeats <= kMaxRepeatedJoins)) {
        pieces.insert(pieces.end(), inner->rbegin(), inner->rend());
      } else {
        Push(std::move(task));
      }
    }
  }

  void AddNode() {
    const Op op = OpOf(graph_, node_);
    const Args args = graph_.args(node_);
    const Call call(graph_, args);
    if (IsView(op)) {
      uint32_t value = graph_.result(node_).index;
      for (auto views = ViewsOf(op, call); StridedView & view : *views)
        list_.views[value++] = std::move(view);
    }
    if (op == Op::kOpaque) return AddHostCall();
    if (IsGemm(op)) return AddGemm();
    if (IsConvolution(op)) return AddConvolution();
    if (IsAttention(op)) return AddAttention();
    if (HasOwnStep(op)) return AddRoutine(op, call);
    if (std::optional<std::vector<Piece>> pieces = PiecesOf(graph_, node_)) {
      if (const ValueId whole = graph_.result(node_); stored_[whole.index])
        WritePieces(*std::move(pieces), graph_.type(whole).dtype, whole, Define(whole));
      return;
    }
    if (op == Op::kSliceScatter || op == Op::kSelectScatter || op == Op::kAsStridedScatter)
      return AddScatter(op, call);
    for (int i = 0; i < graph_.num_results(node_); ++i) {
      // A convolution may have written a view of its result.
      if (const uint32_t value = graph_.result(node_, i).index;
          !stored_[value] || list_.buffer_of[value] >= 0) {
        continue;
      }
      if (IsReduction(op)) return AddReduction(op, call);
      AddValue(graph_.result(node_, i));
    }
  }

  void AddValue(ValueId value) {
    Task task = Route(value, {}, true);
    if (const int same = list_.views[value.index] ? WholeBufferOf(value, true) : -1; same >= 0) {
      list_.buffer_of[value.index] = same;
      return;
    }
    if (std::optional<std::vector<Piece>> pieces = PiecesAlong(task))
      return WritePieces(*std::move(pieces), task.dtype, value, Define(value));
    task.buffers = {Define(value)};
    Push(std::move(task));
  }

  // Stores the node's first operand as its result, and then lets `update` write over a part.
  void AddUpdate(Task update) {
    const ValueId old = graph_.operand(node_, 0);
    const TensorType& type = graph_.type(old);
    const int buffer = Define(graph_.result(node_));
    Task whole = Route(old, {{StridedView::Dense(type.shape), old}});
    whole.buffers = update.buffers = {buffer};
    whole.carries = WholeBufferOf(old);
    update.dtype = type.dtype;
    if (update.work) update.work_buffers.push_back(buffer);
    update.after = {Push(std::move(whole))};
    if (type.numel() > 0) Push(std::move(update));
  }

  void AddScatter(Op op, const Call& call) {
    AddUpdate(Route(call[1].value(), {{*ScatterTarget(op, call), call[1].value()}}));
  }

  // Takes each element of a reduction's operand to the number of its result.
  Task::Link ReductionLink(NodeId node) const {
    const Args args = graph_.args(node);
    const Call call(graph_, args);
    Ints kept = call.type(0).shape;
    for (const ReducedDims reduced = *ReducedDimsOf(OpOf(graph_, node), call);
         const int64_t dim : reduced.dims)
      kept[dim] = 1;
    return {StridedView::Broadcast(kept, call.type(0).shape), args[0].value()};
  }

  void AddReduction(Op op, const Call& call) {
    const ValueId result = graph_.result(node_);
    const TensorType& type = graph_.type(result);
    std::vector<int> buffers(graph_.num_results(node_));
    for (int i = 0; i < std::ssize(buffers); ++i) buffers[i] = Define(graph_.result(node_, i));
    if (call.type(0).numel() == 0) {
      for (const int buffer : buffers) {
        Push({.base = {},
              .fill = op == Op::kSum ? 0.0 : NAN,
              .shape = type.shape,
              .dtype = type.dtype,
              .buffers = {buffer},
              .label = result});
      }
      return;
    }
    std::vector<Task::Link> route = {ReductionLink(node_)};
    while (!stored_[route[0].from.index] &&
           IsReduction(OpOf(graph_, graph_.producer(route[0].from)))) {
      route.insert(route.begin(), ReductionLink(graph_.producer(route[0].from)));
    }
    const ValueId operand = route[0].from;
    Task task = Route(operand, std::move(route));
    task.dtype = type.dtype;
    task.buffers = std::move(buffers);
    task.label = result;
    if (op == Op::kVarMean) {
      task.reduction = Reduction::Kind::kVariance;
      task.correction = call[2].is_none() ? 1 : call[2].number();
    } else if (op == Op::kMaxExpSum) {
      task.reduction = Reduction::Kind::kExpSum;
    } else if (op == Op::kSum && type.dtype != DType::kBool) {
      task.reduction = Reduction::Kind::kSum;
    } else {
      task.reduction = op == Op::kAmin ? Reduction::Kind::kMin : Reduction::Kind::kMax;
    }
    Push(std::move(task));
  }

  // Where a value lies if it is a strided view of a stored one.
  std::optional<std::pair<int, StridedView>> FindInMemory(ValueId value,
                                                          bool defining = false) const {
    StridedView layout = StridedView::Dense(graph_.type(value).shape);
    for (; std::exchange(defining, false) || !stored_[value.index];
         value = graph_.operand(graph_.producer(value), 0)) {
      const std::optional<StridedView>& view = list_.views[value.index];
      const std::optional<StridedView> composed = view ? Compose(layout, *view).view : std::nullopt;
      if (!composed) return std::nullopt;
      layout = *composed;
    }
    return std::pair(list_.buffer_of[value.index], layout);
  }

  // The buffer that holds just the value's elements, in their order, or -1.
  int WholeBufferOf(ValueId value, bool defining = false) const {
    const auto found = FindInMemory(value, defining);
    const bool whole = found && found->first >= 0 && found->second.IsDense() &&
                       list_.buffers[found->first].size_bytes == graph_.type(value).size_bytes();
    return whole ? found->first : -1;
  }

  // What only one copy reads is computed by that copy, and so never stored in its own order.
  void ComputeInCopy(ValueId value) {
    while (graph_.num_uses(value) == 1 && !stored_[value.index])
      value = graph_.operand(graph_.producer(value), 0);
    const NodeId node = graph_.producer(value);
    if (graph_.num_uses(value) == 1 && node && graph_.op_def(node).pointwise &&
        !forced_[value.index])
      list_.recomputed[value.index] = true;
  }

  // Reads an operand where it is if the library can, and else from a copy in the preferred layout.
  int PlaceOperand(int index, Gemm& gemm) {
    const ValueId value = graph_.operand(node_, index);
    const TensorType& type = graph_.type(value);
    const auto found = FindInMemory(value);
    if (const auto operand = found ? AsOperand(type.dtype, found->second) : std::nullopt) {
      Gemm in_place = gemm;
      (index == 0 ? in_place.a : in_place.b) = *operand;
      if (target_.Ask(in_place).empty()) {
        gemm = in_place;
        return found->first;
      }
    }
    return CopyOf(value, PreferredLayout(type.shape, index));
  }

  int PlaceOperand(Attention::Role role, Attention& attention) {
    const ValueId value = ValueOf(graph_, node_, role);
    const auto found = FindInMemory(value);
    const auto in_place = found ? WithLayout(attention, role, found->second) : std::nullopt;
    if (!in_place || (*in_place != attention && !target_.Ask(*in_place).empty()))
      return CopyOf(value, StridedView::Dense(graph_.type(value).shape));
    attention = *in_place;
    return found->first;
  }

  int PlaceBlockwiseScales(int side, const Gemm& gemm) {
    const ValueId value = graph_.value_arg(node_, gemm_arg::kScaleA + side);
    const ScaleLayout place(gemm, side);
    StridedView layout{graph_.type(value).shape, {place.line_stride, place.block_stride}};
    if (side == 1) std::ranges::reverse(layout.strides);
    if (layout.rank() == 3) layout.strides.insert(layout.strides.begin(), place.item_stride);
    const auto found = FindInMemory(value);
    bool is_there = found && found->second.offset == 0 &&
                    list_.buffers[found->first].size_bytes >= place.size_bytes;
    for (int dim = 0; is_there && dim < layout.rank(); ++dim)
      is_there = layout.shape[dim] == 1 || layout.strides[dim] == found->second.strides[dim];
    if (is_there) return found->first;
    const int copy = CopyOf(value, layout);
    list_.buffers[copy].size_bytes = std::max(list_.buffers[copy].size_bytes, place.size_bytes);
    return copy;
  }

  // The value's producer also stores it in this layout, once for all the steps that want that.
  int CopyOf(ValueId value, const StridedView& layout) {
    const auto found = FindInMemory(value);
    const auto key = [&](const StridedView& source) {
      const Ints order = StorageOrder(layout.strides);
      const StridedView in_order = source.Permuted(order);
      return std::vector{in_order.shape, in_order.strides, layout.Permuted(order).strides,
                         Ints{found->first, in_order.offset}};
    };
    const std::vector<Ints> by_value = {Ints{value.index}, layout.strides};
    int& known = copies_.try_emplace(found ? key(found->second) : by_value, -1).first->second;
    if (known < 0) {
      ComputeInCopy(value);
      known = NewBuffer(value);
      Write(value, graph_.type(value).dtype, layout, known);
    }
    return known;
  }

  // `operands` are the step's buffers but for the result's, which goes in at `position`.
  void AddWork(Work work, std::vector<int> operands, size_t position) {
    const ValueId result = graph_.result(node_);
    const int buffer = Define(result);
    operands.insert(operands.begin() + position, buffer);
    Push({.base = {},
          .shape = graph_.type(result).shape,
          .buffers = {buffer},
          .work = std::move(work),
          .work_buffers = std::move(operands),
          .label = result});
  }

  std::vector<int> OperandBuffers() const {
    std::vector<int> buffers(graph_.num_operands(node_));
    for (int i = 0; i < std::ssize(buffers); ++i)
      buffers[i] = list_.buffer_of[graph_.operand(node_, i).index];
    return buffers;
  }

  void AddConvolution() {
    const auto [problem, stored] = PlaceConvolution(graph_, node_);
    const ValueId result = stored[problem.result];
    const int buffer = Define(result);
    std::vector<int> buffers;
    buffers.reserve(stored.size());
    for (const ValueId value : stored) buffers.push_back(list_.buffer_of[value.index]);
    Push({.base = {},
          .shape = graph_.type(result).shape,
          .buffers = {buffer},
          .work = problem,
          .work_buffers = std::move(buffers),
          .label = result});
  }

  void AddAttention() {
    Attention attention = AttentionOf(graph_, node_);
    Task task{.base = {}, .label = graph_.result(node_)};
    task.shape = graph_.type(task.label).shape;
    for (const Attention::Role role : Attention::kRoles) {
      if (attention.Writes(role)) {
        task.work_buffers.push_back(
            task.buffers.emplace_back(Define(ValueOf(graph_, node_, role))));
      } else if (attention.Has(role)) {
        task.work_buffers.push_back(PlaceOperand(role, attention));
      }
    }
    task.work = attention;
    Push(std::move(task));
  }

  // Of the first columns of a matrix, as a top k reads them.
  int64_t ColumnsRead(ValueId value, int64_t columns) const {
    int64_t most = 1;
    for (UseId use = graph_.first_use(value); use; use = graph_.next_use(use)) {
      const NodeId user = graph_.user(use);
      if (!user || columns == 0 || graph_.num_results(user) != 1) return columns;
      const std::optional<StridedView> view = ViewOf(graph_, graph_.result(user));
      if (!view) return columns;
      int64_t end = view->offset % columns + 1;
      for (int dim = 0; dim < view->rank(); ++dim)
        end += view->strides[dim] % columns * (view->shape[dim] - 1);
      most = std::max(most, end);
    }
    return std::min(most, columns);
  }

  void AddRoutine(Op op, const Call& call) {
    const TensorType& type = call.type(0);
    Routine routine{.dtype = type.dtype, .columns = type.shape.empty() ? 1 : type.shape.back()};
    routine.rows = type.numel() / std::max<int64_t>(routine.columns, 1);
    const Arg& option = call[call.size() - 1];
    if (op == Op::kArgsort) {
      routine.descending = option.flag();
      routine.needed = ColumnsRead(graph_.result(node_), routine.columns);
    } else {
      constexpr std::array kNames = {"set", "sum", "prod", "max", "min"};
      routine.kind = op == Op::kPut ? Routine::Kind::kPut : Routine::Kind::kScan;
      routine.merge =
          static_cast<Routine::Merge>(std::ranges::find(kNames, option.text()) - kNames.begin());
    }
    std::vector<int> operands = OperandBuffers();
    if (op != Op::kPut) return AddWork(routine, std::move(operands), 1);
    routine.rows = type.shape[type.rank() - 2];
    routine.outer = type.rank() == 3 ? type.shape[0] : 1;
    routine.updates = call.type(1).numel();
    AddUpdate({.base = {},
               .shape = call.type(2).shape,
               .work = routine,
               .work_buffers = {operands[1], operands[2]},
               .label = graph_.result(node_)});
  }

  void AddGemm() {
    Gemm gemm = PreferredGemm(graph_, node_);
    std::vector<int> operands = OperandBuffers();
    for (const int i : {0, 1}) operands[i] = PlaceOperand(i, gemm);
    for (int i = 2; gemm.scaling == Gemm::Scaling::kMx && i < 4; ++i)
      operands[i] = list_.buffer_of[TilesOf(graph_, graph_.operand(node_, i)).index];
    for (int side = 0; gemm.scaling == Gemm::Scaling::kBlockwise && side < 2; ++side)
      operands[2 + side] = PlaceBlockwiseScales(side, gemm);
    AddWork(gemm, std::move(operands), Gemm::kResult);
  }

  const Job& job_;
  const Graph& graph_;
  const std::vector<bool>& stored_;
  const std::vector<bool>& forced_;
  Target& target_;
  TaskList list_;
  NodeId node_;
  int num_host_calls_ = 0;
  std::map<std::vector<Ints>, int> copies_;
};

}  // namespace

TaskList MakeTasks(const Job& job, const Storage& storage, Target& target) {
  TaskList list = TaskMaker(job, storage, target).Run();
  list.long_rows = storage.long_rows;
  return list;
}

Task CopyTask(const Graph& graph, ValueId value, int from, int to) {
  const TensorType& type = graph.type(value);
  return {.base = {},
          .source = from,
          .shape = {type.numel()},
          .dtype = type.dtype,
          .buffers = {to},
          .label = value};
}

}  // namespace graphopt
