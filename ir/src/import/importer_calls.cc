// Calls of the ops that we know: from recorded arguments to a node, and from that to its results.
#include <algorithm>
#include <utility>

#include "ir/internal/import/importer.h"
#include "ir/internal/ops/signature.h"

namespace graphopt {
namespace {

bool IsAssertion(std::string_view target) {
  return target.starts_with("torch.ops.aten._assert_") ||
         target.starts_with("torch.ops.aten.sym_constrain_range");
}

bool IsNorm(Op op) {
  return op == Op::kBatchNorm || op == Op::kBatchNormBackward || op == Op::kLayerNorm ||
         op == Op::kLayerNormBackward;
}

}  // namespace

bool Importer::Knows(std::string_view target) const {
  return IsAssertion(target) || FindSpelling(graph_.ops(), target) || FindListSpelling(target);
}

absl::Status Importer::AddCall(const RecordedCall& call) {
  GO_ASSIGN_OR_RETURN(const std::string why, TryCall(call));
  return why.empty() ? absl::OkStatus() : Unimplemented(why);
}

absl::StatusOr<std::string> Importer::TryCall(const RecordedCall& call) {
  const NodeId last = graph_.last();
  if (IsAssertion(call.target)) {
    GO_RETURN_IF_ERROR(ImportAssertion(call));
    return "";
  }
  if (const std::optional<RecordedCall> view = AsView(call)) return TryCall(*view);
  std::optional<Spelling> spelling = FindSpelling(graph_.ops(), call.target);
  if (!spelling) {
    const std::optional<Spelling> of_items = FindListSpelling(call.target);
    absl::StatusOr<std::string> why = of_items ? TryListCall(*of_items, call) : "unknown op";
    SetSources(last, call.source);
    return why;
  }
  GO_RETURN_IF_ERROR(NoteMisrecorded(call, *spelling));
  const bool pieces = spelling->arguments == Spelling::Arguments::kPieces;
  const bool views = pieces || spelling->arguments == Spelling::Arguments::kListViews;
  const absl::StatusOr<Args> tensors = views ? Args() : Bind(*spelling, call);
  const Op op = OpOf(spelling->op);
  if (views) {
    GO_RETURN_IF_ERROR(pieces ? ImportPieces(*spelling, call) : ImportListViews(*spelling, call));
  } else if (tensors.ok() && (op == Op::kAsStrided || op == Op::kAsStridedScatter)) {
    GO_RETURN_IF_ERROR(ImportAsStrided(*spelling, call, *tensors));
  } else {
    const absl::StatusOr<NodeId> node =
        tensors.ok() ? AddNodeFor(*spelling, call, *tensors) : tensors.status();
    if (absl::IsUnimplemented(node.status())) return Cat(node.status().message());
    GO_RETURN_IF_ERROR(node.status());
    GO_RETURN_IF_ERROR(ImportCall(call, *spelling, *tensors, *node));
    if (op == Op::kFull && GivesEmptyTensor(call.target)) blanks_.insert(graph_.result(*node));
  }
  SetSources(last, call.source);
  return "";
}

absl::StatusOr<Args> Importer::Bind(const Spelling& spelling, const RecordedCall& call) const {
  using Arguments = Spelling::Arguments;
  const OpDef& def = graph_.ops()[spelling.op];
  if (spelling.arguments != Arguments::kAsGiven && !call.has_result())
    return Invalid("expected a result");

  ArgBinder<Arg> binder(def);
  for (const NamedArg& implied : spelling.implied)
    binder.Set(def.FindParam(implied.name), implied.arg);
  for (int i = 0; i < std::ssize(call.args); ++i) {
    const auto& [recorded_name, arg] = call.args[i];
    const auto renamed = std::ranges::find(spelling.renamed, recorded_name,
                                           &std::pair<std::string, std::string>::first);
    const std::string& name = renamed == spelling.renamed.end() ? recorded_name : renamed->second;
    if (name.empty()) continue;
    if (spelling.arguments == Arguments::kResultShape && i > 0) break;
    if (spelling.arguments == Arguments::kFill && name != "fill_value" && name != "s") continue;
    const std::optional<int> index =
        FindRecordedParam(def, name, i < call.num_positional ? i : INT32_MAX);
    if (index == -1) return Unimplemented("the argument '", name, "' is not supported");
    if (index) binder.Set(*index, arg);
  }
  if (spelling.arguments == Arguments::kResultShape || spelling.arguments == Arguments::kFill) {
    // The recorded shape may be wrong where a symbol is 0, which a given size then shows.
    const bool fills = spelling.arguments == Arguments::kFill;
    const Arg* size = fills ? call.Find("size") : nullptr;
    binder.Set(fills ? 0 : 1, size != nullptr && IsSymbolicArg(*size)
                                  ? *size
                                  : Arg(recorded(call.results[0]).type().shape));
  }
  if (spelling.arguments == Arguments::kResultDType || spelling.arguments == Arguments::kFill) {
    binder.Set(def.FindParam("dtype"), recorded(call.results[0]).dtype);
  }
  if (!spelling.sized_by_result.empty()) {
    const Ints shape = call.has_result() ? recorded(call.results[0]).type().shape : Ints{};
    if (std::ssize(shape) < spelling.sized_dims) return Invalid("expected a result of higher rank");
    binder.Set(def.FindParam(spelling.sized_by_result),
               Ints(shape.end() - spelling.sized_dims, shape.end()));
  }
  return binder.Finish<Args>(DefaultOf);
}

absl::StatusOr<NodeId> Importer::AddNodeFor(const Spelling& spelling, const RecordedCall& call,
                                            const Args& tensors) {
  const Op op = OpOf(spelling.op);
  const OpDef& def = graph_.ops()[spelling.op];
  if (const Arg* out = spelling.in_place ? call.Find("out") : nullptr;
      out != nullptr && out->is_value() && call.has_result() &&
      recorded(out->value()).type() != recorded(call.results[0]).type())
    return Unimplemented("it resizes 'out'");
  const bool autocast = IsAutocast(call);
  // Autocast reaches the products inside these, which the dtype of their results does not show.
  for (const std::string_view layer : {"gru", "lstm", "rnn_", "bilinear"}) {
    if (autocast && def.short_name.starts_with(layer)) return Unimplemented("it is under autocast");
  }
  GO_ASSIGN_OR_RETURN(Args args, ReadAll(tensors));
  if (call.has_result())
    GO_RETURN_IF_ERROR(CheckVaryingScalars(def, tensors, args, recorded(call.results[0]).dtype));
  if (op == Op::kSqueeze) GO_RETURN_IF_ERROR(GuardSqueeze(args));
  if (op == Op::kFull && args[1].is_value()) {
    GO_ASSIGN_OR_RETURN(const ValueId fill, graph_.Add("builtin.cast", {args[1], args[2]}));
    return graph_.AddNode(IdOf(Op::kExpand), {fill, args[0]});
  }
  if (op == Op::kSelect && args[0].is_value() && args[1].kind() == Arg::Kind::kInt &&
      args[2].is_value()) {
    GO_ASSIGN_OR_RETURN(const int dim,
                        WrapDim(args[1].integer(), graph_.type(args[0].value()).rank()));
    args = {args[0], std::vector{args[2].value()}, Ints{dim}};
    return graph_.AddNode(OpTable::Builtin()->Find("index.Tensor"), std::move(args));
  }
  for (size_t i = 0; i < args.size(); ++i) {
    const Param::Kind kind = def.params[i].kind;
    if ((args[i].is_value() && tensors_[tensors[i].value().index].is_scalar &&
         kind > Param::Kind::kOperand) ||
        (kind == Param::Kind::kFloat && IsSymbolicArg(args[i]))) {
      return Unimplemented("'", def.params[i].name, "' must be a constant");
    }
    const bool backward = op == Op::kBatchNormBackward || op == Op::kLayerNormBackward;
    const Statistic* statistic =
        backward && args[i].is_value() ? FindStatistic(args[i].value()) : nullptr;
    if (statistic != nullptr) args[i] = statistic->precise;
  }
  // A result that was not recorded has a shape that fits nothing.
  ResultTypes declared;
  for (int i = 0; i < std::ssize(call.results); ++i) {
    const int64_t index = i < std::ssize(spelling.results) ? spelling.results[i] : i;
    if (!call.results[i] || index < 0) continue;
    declared.resize(std::max<size_t>(declared.size(), index + 1), {DType::kF32, {-1}});
    declared[index] = recorded(call.results[i]).type();
  }
  GO_RETURN_IF_ERROR(CastToDefault(def, tensors, args, declared));
  if (!spelling.in_place && call.has_result())
    GO_RETURN_IF_ERROR(CastToResult(def, tensors, args, declared, autocast));
  GO_ASSIGN_OR_RETURN(const NodeId node, graph_.AddNodeAs(spelling.op, std::move(args), declared));
  GO_RETURN_IF_ERROR(GuardClampedShape(node));
  const bool by_scalar = (op == Op::kMul || op == Op::kDiv) && tensors[1].is_value() &&
                         tensors_[tensors[1].value().index].is_scalar;
  if (!by_scalar || declared.empty()) return node;
  return graph_.AddNode(IdOf(Op::kCast), {graph_.result(node), declared[0].dtype});
}

absl::Status Importer::ImportCall(const RecordedCall& call, const Spelling& spelling,
                                  const Args& tensors, NodeId node) {
  const Arg* out = spelling.in_place ? call.Find("out") : nullptr;
  const Arg first = out != nullptr ? *out : tensors.empty() ? Arg() : tensors[0];
  const ValueId self = first.is_value() ? first.value() : ValueId{};
  // A dropout gives its operand only if it draws nothing.
  const bool aliases = self && graph_.op_def(node).pure && Aliases(spelling, call, self);
  if (spelling.writes_statistics && tensors[5] == true && tensors[3].is_value()) {
    for (const int i : {3, 4}) {
      GO_RETURN_IF_ERROR(Write(tensors[i].value(), graph_.result(node, i)));
      const std::string name = Cat(call.has_result() ? recorded(call.results[0]).name : "", "=", i);
      updated_.emplace_back(tensors[i].value(), Label(name, graph_.result(node, i)));
    }
  }
  if (!spelling.in_place) {
    GO_RETURN_IF_ERROR(DefineResults(spelling, call, node,
                                     aliases ? tensors_[self.index].id : Purifier::TensorId{}));
    if (self && !aliases && graph_.op_def(node).pure) NoteFragileCopy(spelling, call, self);
    return absl::OkStatus();
  }
  if (!self || !call.has_one_result() || graph_.num_results(node) != 1) {
    return Invalid("an in-place op takes and gives one tensor");
  }
  // An in-place view, such as t_, changes only how its operand is seen.
  if (aliases) return DefineResults(spelling, call, node, tensors_[self.index].id);
  GO_RETURN_IF_ERROR(Write(self, graph_.result(node)));
  return Define(call.results[0], tensors_[self.index].id);
}

absl::Status Importer::DefineResults(const Spelling& spelling, const RecordedCall& call,
                                     NodeId node, Purifier::TensorId viewed) {
  for (int i = 0; i < std::ssize(call.results); ++i) {
    if (!call.results[i]) continue;
    const TensorType type = recorded(call.results[i]).type();
    const int64_t index = i < std::ssize(spelling.results) ? spelling.results[i] : i;
    if (index >= graph_.num_results(node)) return Invalid("too many results");
    ValueId value = index < 0 ? ValueId{} : graph_.result(node, static_cast<int>(index));
    // On CUDA, log_sigmoid_forward leaves its second result empty.
    const bool left_empty = !viewed && IsLibraryOp(OpOf(spelling.op)) && type.shape == Ints{0};
    if (!value || (i > 0 && (left_empty || IsNorm(OpOf(spelling.op))))) {
      GO_ASSIGN_OR_RETURN(value, FitNormResult(node, value, type));
    }
    if (spelling.crops_vectors && type.rank() == 1 && graph_.type(value) != type) {
      GO_ASSIGN_OR_RETURN(value, graph_.Add("builtin.slice", {value, 0, 0, type.shape[0]}));
    }
    GO_RETURN_IF_ERROR(Define(
        call.results[i], viewed ? purifier_.AddView(viewed, value) : purifier_.AddStorage(value)));
  }
  return absl::OkStatus();
}

}  // namespace graphopt
