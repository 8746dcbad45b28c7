#include "ir/src/formats/importer.h"

#include <algorithm>
#include <utility>

#include "ir/src/signature.h"
#include "ir/src/size_expr.h"

namespace graphopt {
namespace {

bool IsAssertion(std::string_view target) {
  return target.starts_with("torch.ops.aten._assert_") ||
         target.starts_with("torch.ops.aten.sym_constrain_range");
}

const Arg* FindArg(const RecordedCall& call, std::string_view name) {
  const auto found = std::ranges::find(call.args, name, &NamedArg::name);
  return found == call.args.end() || found->arg.is_none() ? nullptr : &found->arg;
}

// The strides as a demand: empty if they are row-major.
Ints Demand(const RecordedTensor& tensor) {
  return tensor.layout.IsDense() ? Ints{} : tensor.general_layout().strides;
}

bool SameStrides(const StridedView& a, const StridedView& b) {
  if (a.shape != b.shape) return false;
  for (int i = 0; i < a.rank(); ++i) {
    if (a.shape[i] > 1 && a.strides[i] != b.strides[i]) return false;
  }
  return true;
}

// Whether an einsum of one operand only reorders dims or takes diagonals.
bool SumsNothing(std::string_view equation) {
  const size_t arrow = equation.find("->");
  return std::ranges::all_of(equation.substr(0, arrow), [&](char label) {
    if (label == ' ') return true;
    return arrow == std::string_view::npos
               ? label == '.' || std::ranges::count(equation, label) == 1
               : equation.find(label, arrow) != std::string_view::npos;
  });
}

// The operand of a call that computes in general, but for which PyTorch gives a view.
ValueId ViewedOperand(const Importer& importer, const RecordedCall& call) {
  if (call.args.size() < 2 || call.results.size() != 1 || !call.results[0]) return {};
  const Arg& first = call.args[0].arg;
  const std::vector<ValueId> listed = ValuesIn(call.args[1].arg);
  if (call.target.ends_with("aten.einsum.default") && first.kind() == Arg::Kind::kString &&
      listed.size() == 1 && SumsNothing(first.text()))
    return listed[0];
  const bool same =
      call.target.ends_with("aten.sum_to_size.default") && first.is_value() &&
      importer.recorded(first.value()).type() == importer.recorded(call.results[0]).type();
  return same ? first.value() : ValueId{};
}

bool IsNorm(Op op) {
  return op == Op::kBatchNorm || op == Op::kBatchNormBackward || op == Op::kLayerNorm ||
         op == Op::kLayerNormBackward;
}

}  // namespace

bool SpansMeet(const RecordedTensor& a, const RecordedTensor& b) {
  const auto starts_before_end = [](const RecordedTensor& one, const RecordedTensor& other) {
    const int64_t numel = Product(other.layout.shape);
    return numel > 0 && one.layout.offset * SizeBytes(one.dtype) <
                            (other.layout.SourceIndex(numel - 1) + 1) * SizeBytes(other.dtype);
  };
  return starts_before_end(a, b) && starts_before_end(b, a);
}

bool Importer::Knows(std::string_view target) const {
  return IsAssertion(target) || FindSpelling(graph_.ops(), target);
}

ValueId Importer::Declare(RecordedTensor tensor) {
  tensors_.push_back({std::move(tensor), {}});
  return {static_cast<uint32_t>(tensors_.size() - 1)};
}

absl::StatusOr<Purifier::TensorId> Importer::Find(ValueId tensor) const {
  if (const Purifier::TensorId id = tensors_[tensor.index].id) return id;
  return Invalid("'", recorded(tensor).name, "' is used before it is computed");
}

absl::StatusOr<ValueId> Importer::Read(ValueId tensor) {
  GO_ASSIGN_OR_RETURN(const Purifier::TensorId id, Find(tensor));
  return purifier_.Read(id);
}

absl::StatusOr<Args> Importer::ReadAll(Args args) {
  for (Arg& arg : args) {
    GO_ASSIGN_OR_RETURN(arg, MapValues(arg, [&](ValueId tensor) { return Read(tensor); }));
  }
  return args;
}

absl::Status Importer::Define(ValueId tensor, Purifier::TensorId id) {
  Entry& entry = tensors_[tensor.index];
  GO_ASSIGN_OR_RETURN(const ValueId value, purifier_.Read(id));
  if (graph_.type(value) != entry.recorded.type()) {
    return Invalid("'", entry.recorded.name, "' is recorded as ", entry.recorded.type(),
                   " but its op gives ", graph_.type(value));
  }
  if (graph_.name(value).empty()) graph_.SetName(value, entry.recorded.name);
  entry.id = id;
  roots_.emplace(purifier_.Root(id), tensor);
  return absl::OkStatus();
}

// As copy_ does, this casts and broadcasts.
absl::Status Importer::Write(ValueId tensor, ValueId value) {
  GO_ASSIGN_OR_RETURN(const Purifier::TensorId id, Find(tensor));
  if (graph_.type(value) != recorded(tensor).type()) {
    GO_ASSIGN_OR_RETURN(const ValueId old, purifier_.Read(id));
    GO_ASSIGN_OR_RETURN(value, graph_.Add("copy", {old, value}));
  }
  if (!branches_.empty() && purifier_.Root(id) < branches_.back().first) {
    GO_ASSIGN_OR_RETURN(const ValueId old, purifier_.Read(id));
    GO_ASSIGN_OR_RETURN(value, graph_.Add("where", {branches_.back().taken, value, old}));
  }
  GO_RETURN_IF_ERROR(GuardFragileCopies(purifier_.Root(id)));
  if (may_be_.contains(purifier_.Root(id)) && !PossibleAliases({purifier_.Root(id)}).empty())
    return WriteInPlace(tensor, value);
  return purifier_.Write(id, value);
}

absl::Status Importer::AddInput(Input input, ValueId tensor, const std::string& storage) {
  const RecordedTensor& meta = recorded(tensor);
  input.strides = Demand(meta);
  const auto index = static_cast<int>(graph_.inputs().size());
  GO_ASSIGN_OR_RETURN(const ValueId value, graph_.AddInput(std::move(input), meta.type()));
  // Tied weights are one tensor under two names.
  const auto twin =
      storage.empty() ? inputs_.end() : std::ranges::find_if(inputs_, [&](const InputEntry& other) {
        return other.storage == storage && recorded(other.tensor).layout == meta.layout &&
               recorded(other.tensor).dtype == meta.dtype;
      });
  const Purifier::TensorId id =
      twin != inputs_.end() ? tensors_[twin->tensor.index].id : purifier_.AddStorage(value);
  inputs_.push_back({index, tensor, storage});
  tensors_[tensor.index].is_input = true;
  return Define(tensor, id);
}

void Importer::SetSources(NodeId after, std::string_view source) {
  for (NodeId node = graph_.last(); node != after; node = graph_.previous(node))
    graph_.SetOrigin(node, {source, ""});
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
  if (const ValueId viewed = ViewedOperand(*this, call)) {
    const StridedView layout = recorded(call.results[0]).general_layout();
    const bool same = layout == recorded(viewed).general_layout();
    std::vector<NamedArg> args = {
        {"self", viewed}, {"size", layout.shape}, {"stride", layout.strides}};
    args.resize(same ? 1 : 3);
    return TryCall({same ? "torch.ops.aten.alias.default" : "torch.ops.aten.as_strided.default",
                    args, 1, call.results, call.source});
  }
  const std::optional<Spelling> spelling = FindSpelling(graph_.ops(), call.target);
  if (!spelling) return "unknown op";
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
  }
  SetSources(last, call.source);
  return "";
}

absl::Status Importer::ImportAssertion(const RecordedCall& call) {
  if (call.target.find("_assert_tensor_metadata") != std::string_view::npos)
    return CheckMetadata(call);
  // A range comes with assertions of its own.
  if (call.target.find("sym_constrain_range") != std::string_view::npos) return absl::OkStatus();
  if (call.args.empty()) return Invalid("expected a condition");
  const Arg& message = call.args.back().arg;
  return AddGuard(call.args[0].arg,
                  message.kind() == Arg::Kind::kString ? message.text() : "an assertion failed");
}

absl::Status Importer::CheckMetadata(const RecordedCall& call) const {
  if (call.args.empty() || !call.args[0].arg.is_value()) return Invalid("expected a tensor");
  const RecordedTensor& tensor = recorded(call.args[0].arg.value());
  const Arg* dtype = FindArg(call, "dtype");
  const Arg* size = FindArg(call, "size");
  if ((dtype != nullptr && *dtype != tensor.dtype) ||
      (size != nullptr && EvaluateArg(*size) != tensor.layout.shape)) {
    return Invalid("the assertion fails: '", tensor.name, "' is ", tensor.type());
  }
  return absl::OkStatus();
}

absl::StatusOr<Args> Importer::Bind(const Spelling& spelling, const RecordedCall& call) const {
  using Arguments = Spelling::Arguments;
  const OpDef& def = graph_.ops()[spelling.op];
  const bool has_result = !call.results.empty() && call.results[0];
  if (spelling.arguments != Arguments::kAsGiven && !has_result) return Invalid("expected a result");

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
    binder.Set(spelling.arguments == Arguments::kFill ? 0 : 1,
               recorded(call.results[0]).type().shape);
  }
  if (spelling.arguments == Arguments::kResultDType || spelling.arguments == Arguments::kFill) {
    binder.Set(def.FindParam("dtype"), recorded(call.results[0]).dtype);
  }
  if (!spelling.sized_by_result.empty()) {
    const Ints shape = has_result ? recorded(call.results[0]).type().shape : Ints{};
    if (std::ssize(shape) < spelling.sized_dims) return Invalid("expected a result of higher rank");
    binder.Set(def.FindParam(spelling.sized_by_result),
               Ints(shape.end() - spelling.sized_dims, shape.end()));
  }
  return binder.Finish<Args>(DefaultOf);
}

bool Importer::Aliases(const Spelling& spelling, const RecordedCall& call, ValueId operand) const {
  using Aliasing = Spelling::Aliasing;
  if (spelling.aliasing == Aliasing::kAlways) return true;
  if (spelling.aliasing == Aliasing::kNever || call.results.empty() || !call.results[0])
    return false;
  const RecordedTensor& from = recorded(operand);
  const RecordedTensor& to = recorded(call.results[0]);
  if (spelling.aliasing == Aliasing::kIfDense) return from.layout.IsDense();
  if (spelling.aliasing == Aliasing::kIfViewable) {
    return Product(from.layout.shape) == Product(to.layout.shape) &&
           Compose(StridedView::Dense(to.layout.shape), from.layout).view;
  }
  // `to` may copy only to change the strides of dims of size 1, which `contiguous` ignores.
  if (OpOf(spelling.op) == Op::kCast && from.layout.strides != to.layout.strides) return false;
  const Arg* copy = FindArg(call, "copy");
  return (copy == nullptr || *copy == false) && from.dtype == to.dtype &&
         from.device == to.device && SameStrides(from.layout, to.layout);
}

absl::StatusOr<NodeId> Importer::AddNodeFor(const Spelling& spelling, const RecordedCall& call,
                                            const Args& tensors) {
  const Op op = OpOf(spelling.op);
  const OpDef& def = graph_.ops()[spelling.op];
  if (const Arg* out = spelling.in_place ? FindArg(call, "out") : nullptr;
      out != nullptr && out->is_value() && !call.results.empty() && call.results[0] &&
      recorded(out->value()).type() != recorded(call.results[0]).type())
    return Unimplemented("it resizes 'out'");
  // Autocast reaches the products inside these, which the dtype of their results does not show.
  for (const std::string_view layer : {"gru", "lstm", "rnn_", "bilinear"}) {
    if (autocast_depth > 0 && def.short_name.starts_with(layer))
      return Unimplemented("it is under autocast");
  }
  GO_ASSIGN_OR_RETURN(Args args, ReadAll(tensors));
  if (op == Op::kSqueeze) GO_RETURN_IF_ERROR(GuardSqueeze(args));
  if (op == Op::kFull && args[1].is_value()) {
    GO_ASSIGN_OR_RETURN(const ValueId fill, graph_.Add("cast", {args[1], args[2]}));
    return graph_.AddNode(IdOf(Op::kExpand), {fill, args[0]});
  }
  if (op == Op::kSelect && args[0].is_value() && args[1].kind() == Arg::Kind::kInt &&
      args[2].is_value()) {
    GO_ASSIGN_OR_RETURN(const int dim,
                        WrapDim(args[1].integer(), graph_.type(args[0].value()).rank()));
    args = {args[0], std::vector{args[2].value()}, Ints{dim}};
    const OpId index = OpTable::Builtin()->Find("index.Tensor");
    GO_RETURN_IF_ERROR(MaskRiskyOperands(graph_.ops()[index], args));
    return graph_.AddNode(index, std::move(args));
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
  if (!spelling.in_place && !call.results.empty() && call.results[0])
    GO_RETURN_IF_ERROR(CastToResult(def, tensors, args, declared));
  GO_RETURN_IF_ERROR(MaskRiskyOperands(def, args));
  GO_ASSIGN_OR_RETURN(const NodeId node, graph_.AddNodeAs(spelling.op, std::move(args), declared));
  const bool by_scalar = (op == Op::kMul || op == Op::kDiv) && tensors[1].is_value() &&
                         tensors_[tensors[1].value().index].is_scalar;
  if (!by_scalar || declared.empty()) return node;
  return graph_.AddNode(IdOf(Op::kCast), {graph_.result(node), declared[0].dtype});
}

absl::Status Importer::ImportCall(const RecordedCall& call, const Spelling& spelling,
                                  const Args& tensors, NodeId node) {
  const Arg* out = spelling.in_place ? FindArg(call, "out") : nullptr;
  const Arg first = out != nullptr ? *out : tensors.empty() ? Arg() : tensors[0];
  const ValueId self = first.is_value() ? first.value() : ValueId{};
  // A dropout gives its operand only if it draws nothing.
  const bool aliases = self && graph_.op_def(node).pure && Aliases(spelling, call, self);
  if (spelling.writes_statistics && tensors[5] == true && tensors[3].is_value()) {
    for (const int i : {3, 4})
      GO_RETURN_IF_ERROR(Write(tensors[i].value(), graph_.result(node, i)));
  }
  if (!spelling.in_place) {
    GO_RETURN_IF_ERROR(DefineResults(spelling, call, node,
                                     aliases ? tensors_[self.index].id : Purifier::TensorId{}));
    if (self && !aliases && graph_.op_def(node).pure) NoteFragileCopy(spelling, call, self);
    return absl::OkStatus();
  }
  if (!self || call.results.size() != 1 || !call.results[0] || graph_.num_results(node) != 1) {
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
      GO_ASSIGN_OR_RETURN(value, graph_.Add("slice", {value, 0, 0, type.shape[0]}));
    }
    GO_RETURN_IF_ERROR(Define(
        call.results[i], viewed ? purifier_.AddView(viewed, value) : purifier_.AddStorage(value)));
  }
  return absl::OkStatus();
}

// The types of a norm's side results depend on PyTorch's device and release. Statistics are kept
// in f32 for the backward pass, whatever was recorded.
absl::StatusOr<ValueId> Importer::FitNormResult(NodeId node, ValueId value,
                                                const TensorType& type) {
  if (!value || type.numel() == 0) return graph_.Add("full", {type.shape, 0, type.dtype});
  const DType dtype = graph_.type(value).dtype;
  if (dtype == type.dtype) return value;
  GO_ASSIGN_OR_RETURN(const ValueId rounded, graph_.Add("cast", {value, type.dtype}));
  // Given f32 parameters, eager PyTorch returns f32 statistics although export records 16 bits.
  bool mixed = false;
  for (int i = 1; i < graph_.num_operands(node); ++i) {
    mixed = mixed || graph_.type(graph_.operand(node, i)).dtype == dtype;
  }
  const Op op = OpOf(graph_, node);
  if (op == Op::kBatchNorm || op == Op::kLayerNorm) statistics_[rounded] = {value, mixed};
  return rounded;
}

const Importer::Statistic* Importer::FindStatistic(ValueId value) const {
  while (graph_.producer(value) && OpOf(graph_, graph_.producer(value)) == Op::kAlias) {
    value = graph_.operand(graph_.producer(value), 0);
  }
  const auto found = statistics_.find(value);
  return found == statistics_.end() ? nullptr : &found->second;
}

absl::Status Importer::AddOutput(const Arg& arg) {
  if (arg.kind() == Arg::Kind::kValues) return Invalid("an output is a list of tensors");
  Output output{arg};
  if (arg.is_value()) {
    GO_ASSIGN_OR_RETURN(const ValueId value, Read(arg.value()));
    const Statistic* statistic = FindStatistic(value);
    GO_ASSIGN_OR_RETURN(
        output.arg,
        WithAssertions(statistic != nullptr && statistic->returned_precise ? statistic->precise
                                                                           : value));
    output.strides = Demand(recorded(arg.value()));
  }
  graph_.AddOutput(std::move(output));
  return absl::OkStatus();
}

absl::Status Importer::AddMutation(ValueId input, ValueId tensor) {
  // The write waits for Finish(), because another mutation may read this input's old value.
  GO_ASSIGN_OR_RETURN(const ValueId value, Read(tensor));
  mutations_.emplace_back(input, value);
  return absl::OkStatus();
}

absl::Status Importer::Finish() {
  // A functional program writes when all its reading is done, so no alias can tell.
  may_be_.clear();
  fragile_.clear();
  for (const auto& [input, value] : mutations_) GO_RETURN_IF_ERROR(Write(input, value));
  for (const InputEntry& input : inputs_) {
    const Purifier::TensorId id = tensors_[input.tensor.index].id;
    if (!purifier_.WasWritten(id)) continue;
    for (const InputEntry& other : inputs_) {
      if (!input.storage.empty() && other.storage == input.storage &&
          tensors_[other.tensor.index].id != id &&
          SpansMeet(recorded(input.tensor), recorded(other.tensor))) {
        return Unimplemented("'", recorded(input.tensor).name,
                             "' is written, and shares its memory with '",
                             recorded(other.tensor).name, "'");
      }
    }
    GO_ASSIGN_OR_RETURN(ValueId value, purifier_.Read(id));
    GO_ASSIGN_OR_RETURN(value, WithAssertions(value));
    GO_RETURN_IF_ERROR(graph_.AddWriteBack({input.index, value}));
  }
  return absl::OkStatus();
}

}  // namespace graphopt
