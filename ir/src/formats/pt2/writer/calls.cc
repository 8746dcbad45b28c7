// The nodes that PyTorch needs spelled with other ops than their own.
#include "ir/src/formats/pt2/writer/calls.h"

#include <algorithm>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/import/purifier.h"
#include "ir/internal/ops/attend.h"
#include "ir/internal/ops/conds.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/sizes/size_expr.h"
#include "ir/src/formats/pt2/writer/gemm_calls.h"
#include "ir/src/formats/pt2/writer/layouts.h"

namespace graphopt::pt2 {
namespace {

TensorId Pointwise(Program& program, std::string_view op, std::vector<Argument> args) {
  const TensorType type = program[args[0].arg.value()].type();
  return program.Call(op, std::move(args), Fresh(type, Trust::kGuess));
}

// The permutation does not depend on the sizes.
Ints DimsOf(const Graph& graph, NodeId node) {
  Graph scratch(graph.shared_ops());
  Args args = graph.args(node);
  args[0] = *scratch.AddInput("x", {DType::kBool, Ints(graph.type(args[0].value()).rank(), 1)});
  return *PermutationOf(OpOf(graph, node), Call(scratch, args));
}

TensorId WriteCopy(Program& program, const TensorType& type, const Arg& source) {
  if (!source.is_value()) return Full(program, type, source);
  return Expand(program, Cast(program, source.value(), type.dtype), type.shape);
}

TensorId ViewAs(Program& program, TensorId tensor, const TensorType& type) {
  const ProgramTensor& from = program[tensor];
  const bool same_size = SizeBytes(from.dtype) == SizeBytes(type.dtype);
  ProgramTensor result = Viewing(from, same_size ? from.layout : RowMajor(type.shape));
  if (!same_size && !HasStrides(from.layout, {})) result.trust = Trust::kGuess;
  result.dtype = type.dtype;
  return program.Call("view.dtype", {{"self", tensor}, {"dtype", type.dtype}}, std::move(result));
}

TensorId WriteBitcast(Program& program, TensorId tensor, const TensorType& type) {
  // To change the size of its elements, a view needs them in order and its start aligned.
  const bool same_size = SizeBytes(program[tensor].dtype) == SizeBytes(type.dtype);
  return ViewAs(program, same_size ? tensor : CopyWithStrides(program, tensor, {}), type);
}

// By way of its bits, since run_decompositions() drops a detach.
TensorId StopGradient(Program& program, TensorId tensor) {
  if (!program[tensor].differentiable) return tensor;
  const TensorType type = program[tensor].type();
  const int bytes = SizeBytes(type.dtype);
  const DType bits = bytes == 8   ? DType::kI64
                     : bytes == 4 ? DType::kI32
                     : bytes == 2 ? DType::kI16
                                  : DType::kI8;
  const TensorId integers = ViewAs(program, tensor, {bits, type.shape});
  program[integers].differentiable = false;
  const TensorId result = ViewAs(program, integers, type);
  program[result].differentiable = false;
  return result;
}

int64_t OffsetIn(const Args& args) { return args[3].is_none() ? 0 : args[3].integer(); }

// Without an `offset`, PyTorch counts from the tensor's own.
TensorId CallAsStrided(Program& program, TensorId tensor, const Args& args, const Arg& offset) {
  const int64_t start = offset.is_none() ? program[tensor].layout.offset : offset.integer();
  return program.Call(
      "as_strided.default",
      {{"self", tensor}, {"size", args[1]}, {"stride", args[2]}, {"storage_offset", offset}},
      Viewing(program[tensor], {args[1].ints(), args[2].ints(), start}));
}

// For a row-major tensor, whose place in its storage is never certain.
TensorId ViewByStrides(Program& program, TensorId tensor, const Args& args) {
  if (const int64_t offset = OffsetIn(args); offset != 0) {
    const int64_t numel = program[tensor].type().numel();
    tensor = Slice(program, Reshape(program, tensor, {numel}), 0,
                   Combine(SizeOp::kMin, offset, numel), numel);
  }
  return CallAsStrided(program, tensor, args, {});
}

// PyTorch's strides and offset index the storage, so the operand's elements must lie there in
// row-major order.
TensorId WriteAsStrided(Program& program, TensorId tensor, const Args& args) {
  // Symbolic views do not keep track of their offsets, which a reader of the file needs.
  if (HasSymbols(program[program[tensor].base].layout) || HasSymbols(program[tensor].layout) ||
      IsSymbolic(OffsetIn(args))) {
    return CallAsStrided(program, CopyWithStrides(program, tensor, {}), args, OffsetIn(args));
  }
  return ViewByStrides(program, WithStrides(program, tensor, {}, Trust::kCertain), args);
}

// An index by one 0-D tensor, as a view.
TensorId SelectByItem(Program& program, TensorId tensor, int64_t dim, TensorId index) {
  StridedView layout = program[tensor].layout;
  layout.shape.erase(layout.shape.begin() + dim);
  layout.strides.erase(layout.strides.begin() + dim);
  const std::string item = program.sizes().Item(program[index].name, false);
  return program.Call("select.int", {{"self", tensor}, {"dim", dim}, {"index", index, item}},
                      Viewing(program[tensor], std::move(layout)));
}

// as_strided_scatter has no way to count from its operand's offset.
TensorId AtStartOfStorage(Program& program, TensorId tensor) {
  // Only a call that allocates gives a tensor whose memory no earlier one may share.
  const ProgramTensor& known = program[tensor];
  const bool there = known.trust == Trust::kCertain && HasStrides(known.layout, {}) &&
                     program.FirstSharing(tensor) == tensor;
  return there ? tensor : CopyWithStrides(program, tensor, {});
}

// Where an unknown op takes a view and not its storage, as in graphs that earlier releases stored,
// the graph scatters the view's new version into the old value of the whole. If the op wrote the
// view in place, the whole has it already, and must stay the alias that it may be.
TensorId WrittenInPlace(const Program& program, const Graph& graph, NodeId node, const Args& args) {
  const ProgramTensor& saved = program[args[0].value()];
  const ProgramTensor& part = program[args[1].value()];
  if (!saved.copy_of || saved.exposed_to != part.exposed_to) return {};
  const ProgramTensor& whole = program[saved.copy_of];
  const Args given = graph.args(node);
  if (whole.base != part.base || HasSymbols(whole.layout) || !SymbolicSizesIn(graph, given).empty())
    return {};
  const std::optional<StridedView> target =
      Compose(*ScatterTarget(OpOf(graph, node), Call(graph, given)), whole.layout).view;
  const bool same = target && target->offset == part.layout.offset && part.dtype == whole.dtype &&
                    HasStrides(part.layout, target->strides);
  return same ? saved.copy_of : TensorId{};
}

// PyTorch has a form for each of inference, training, and training without running statistics.
TensorIds WriteBatchNorm(Program& program, const Graph& graph, NodeId node, Args args) {
  const bool training = args[5].flag();
  const bool running = args[3].is_value();
  const TensorIds statistics = running ? TensorIds{args[3].value(), args[4].value()} : TensorIds{};
  const auto type = [&](int i) { return graph.type(graph.result(node, i)); };
  // In one float type throughout, every device gives the types that are recorded here.
  const DType wide = type(1).dtype;
  std::vector<Argument> arguments;
  for (int i = 0; i < std::ssize(args); ++i) {
    const bool is_statistic = i == 3 || i == 4;
    if ((is_statistic && !running) || (i == 5 && !training)) continue;
    if (args[i].is_value()) {
      const TensorId tensor = is_statistic ? Detach(program, args[i].value()) : args[i].value();
      args[i] = Cast(program, tensor, wide);
    }
    arguments.push_back({graph.op_def(node).params[i].name, args[i]});
  }
  TensorIds results;
  for (int i = 0; i < (training && running ? 5 : 3); ++i) {
    ProgramTensor result =
        Fresh({wide, i > 0 && !training ? Ints{0} : type(i).shape}, Trust::kGuess);
    result.name = "batch_norm";
    results.push_back(program.AddTensor(std::move(result)));
  }
  program.AddCall({Cat("torch.ops.aten._native_batch_norm_legit", !training ? "_no_training.default"
                                                                  : running ? "_functional.default"
                                                                            : ".no_stats"),
                   std::move(arguments), results});
  if (!training) {
    const TensorId padded =
        Pointwise(program, "add.Tensor", {{"self", args[4]}, {"other", args[7]}});
    results = {results[0], args[3].value(), Pointwise(program, "rsqrt.default", {{"self", padded}}),
               statistics[0], statistics[1]};
  }
  for (int i = 0; i < std::ssize(results); ++i)
    results[i] = Cast(program, results[i], type(i).dtype);
  return results;
}

void WriteCheck(Program& program, const Args& args) {
  const TensorId all =
      program.Call("all.default", {{"self", args[1]}}, Fresh({DType::kBool, {}}, Trust::kCertain));
  program.AddCall({.target = "torch.ops.aten._assert_async.msg",
                   .args = {{"self", all}, {"assert_msg", args[2]}},
                   .results = {},
                   .pure = false});
}

void WriteGuard(Program& program, const Args& args) {
  Argument condition{"self", args[0].number() != 0};
  if (IsSymbolicArg(args[0]))
    condition.json = Tagged("as_sym_bool", program.sizes().Condition(args[0].integer()));
  program.AddCall({.target = "torch.ops.aten._assert_scalar.default",
                   .args = {condition, {"assert_msg", args[1]}},
                   .results = {},
                   .pure = false});
}

}  // namespace

bool CanWrite(const Graph& graph, NodeId node) {
  const Op op = OpOf(graph, node);
  return !graph.op_def(node).name.starts_with("graphopt.") || op == Op::kGemm ||
         op == Op::kGroupedGemm || op == Op::kCheck || op == Op::kOpaque ||
         graph.op(node) == CondOp() || graph.op(node) == StopGradientOp() ||
         DeclarationOf(graph, node) != nullptr;
}

TensorIds WriteNode(Program& program, const Graph& graph, NodeId node, Args args) {
  const Op op = OpOf(graph, node);
  if (op == Op::kAssertScalar) WriteGuard(program, args);
  if (graph.num_results(node) == 0 && (op != Op::kCustom || graph.op_def(node).pure)) return {};
  const TensorId self = !args.empty() && args[0].is_value() ? args[0].value() : TensorId{};
  const auto type = [&] { return graph.type(graph.result(node)); };
  if (graph.op(node) == StopGradientOp()) return {StopGradient(program, self)};
  if (graph.op(node) == CondOp()) {
    return {program.Call("where.self", {{"condition", self}, {"self", args[1]}, {"other", args[2]}},
                         Fresh(type(), Trust::kGuess))};
  }
  switch (op) {
    case Op::kClone:
    case Op::kAlias:
    case Op::kContiguous: return {self};
    // A view fails on the wrong strides, where a reshape copies.
    case Op::kReshape:
    case Op::kView:
    case Op::kFlatten:
    case Op::kUnflatten:
    case Op::kSqueeze:
    case Op::kUnsqueeze: return {Reshape(program, self, type().shape)};
    case Op::kPermute:
    case Op::kTranspose:
    case Op::kT:
    case Op::kMovedim: return {Permute(program, self, DimsOf(graph, node))};
    case Op::kExpand: return {Expand(program, self, type().shape)};
    case Op::kCast: return {Cast(program, self, type().dtype)};
    case Op::kBitcast: return {WriteBitcast(program, self, type())};
    case Op::kAsStrided: return {WriteAsStrided(program, self, args)};
    case Op::kFull: return {Full(program, type(), args[1])};
    // aten.copy has no derivative.
    case Op::kCopy: return {WriteCopy(program, type(), args[1])};
    case Op::kBatchNorm: return WriteBatchNorm(program, graph, node, std::move(args));
    case Op::kGemm:
    case Op::kGroupedGemm: return {WriteGemm(program, op, args, type())};
    case Op::kCheck: WriteCheck(program, args); return {self};
    // Its overload for a tensor takes only one without dims.
    case Op::kMaskedFill:
      if (!args[2].is_value() || program[args[2].value()].layout.rank() == 0) break;
      return {program.Call("where.self",
                           {{"condition", args[1]},
                            {"self", Cast(program, args[2].value(), type().dtype)},
                            {"other", self}},
                           Fresh(type(), Trust::kGuess))};
    case Op::kSliceScatter:
    case Op::kSelectScatter:
    case Op::kAsStridedScatter:
      if (const TensorId whole = WrittenInPlace(program, graph, node, args)) return {whole};
      if (op == Op::kAsStridedScatter) args[0] = AtStartOfStorage(program, self);
      break;
    default: break;
  }
  return WriteAtenCall(program, graph, node, std::move(args));
}

absl::StatusOr<TensorIds> WriteView(Program& program, const Graph& graph, NodeId node, Args args) {
  const Op op = OpOf(graph, node);
  if (op == Op::kBitcast)
    return TensorIds{ViewAs(program, args[0].value(), graph.type(graph.result(node)))};
  if (op == Op::kAsStrided) return TensorIds{ViewByStrides(program, args[0].value(), args)};
  if (IsView(op)) return WriteNode(program, graph, node, std::move(args));
  if (!IsViewRecipe(graph, node)) return Invalid(graph.op_def(node).short_name, " is no view");
  return TensorIds{SelectByItem(program, args[0].value(), args[2].ints()[0], args[1].values()[0])};
}

}  // namespace graphopt::pt2
