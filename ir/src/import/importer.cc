// The recorded tensors, from a program's inputs to its outputs and write-backs.
#include "ir/internal/import/importer.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/internal/core/lineage.h"
#include "ir/internal/ops/signature.h"

namespace graphopt {
namespace {

// The strides as a demand: empty if they are row-major.
Ints Demand(const RecordedTensor& tensor) {
  return tensor.layout.IsDense() ? Ints{} : tensor.general_layout().strides;
}

// Whether the bytes from the first element to the last of two tensors of one storage meet.
bool SpansMeet(const RecordedTensor& a, const RecordedTensor& b) {
  const auto starts_before_end = [](const RecordedTensor& one, const RecordedTensor& other) {
    const int64_t numel = Product(other.layout.shape);
    return numel > 0 && one.layout.offset * SizeBytes(one.dtype) <
                            (other.layout.SourceIndex(numel - 1) + 1) * SizeBytes(other.dtype);
  };
  return starts_before_end(a, b) && starts_before_end(b, a);
}

}  // namespace

const Arg* RecordedCall::Find(std::string_view name) const {
  const auto found = std::ranges::find(args, name, &NamedArg::name);
  return found == args.end() || found->arg.is_none() ? nullptr : &found->arg;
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
  input_order_.NoteUse(purifier_.Root(id));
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
  if (entry.misrecorded) Correct(entry, value);
  if (graph_.type(value) != entry.recorded.type()) {
    return Invalid("'", entry.recorded.name, "' is recorded as ", entry.recorded.type(),
                   " but its op gives ", graph_.type(value));
  }
  if (graph_.name(value).empty()) graph_.SetName(value, entry.recorded.name);
  entry.id = id;
  entry.key = Label(entry.recorded.name, value);
  roots_.emplace(purifier_.Root(id), tensor);
  return absl::OkStatus();
}

// A cond is handed back whole, so what is in its branches needs no label.
std::string Importer::Label(const std::string& name, ValueId value) {
  Lineage* lineage = branches_.empty() ? EditLineage(graph_) : nullptr;
  if (lineage == nullptr) return "";
  std::string key = scope + name;
  lineage->Add(key, {value});
  return key;
}

// As copy_ does, this casts and broadcasts.
absl::Status Importer::Write(ValueId tensor, ValueId value) {
  GO_ASSIGN_OR_RETURN(const Purifier::TensorId id, Find(tensor));
  if (graph_.type(value) != recorded(tensor).type()) {
    GO_ASSIGN_OR_RETURN(const ValueId old, purifier_.Read(id));
    GO_ASSIGN_OR_RETURN(value, graph_.Add("builtin.copy", {old, value}));
  }
  for (const Branch& branch : std::views::reverse(branches_)) {
    if (!(purifier_.Root(id) < branch.first)) break;
    GO_ASSIGN_OR_RETURN(const ValueId old, purifier_.Read(id));
    GO_ASSIGN_OR_RETURN(value, Pick(branch, value, old));
  }
  GO_RETURN_IF_ERROR(GuardFragileCopies(purifier_.Root(id)));
  if (may_be_.contains(purifier_.Root(id)) && !PossibleAliases({purifier_.Root(id)}).empty())
    return WriteInPlace(tensor, value);
  may_be_.erase(purifier_.Root(id));
  return Store(id, value);
}

absl::Status Importer::Store(Purifier::TensorId id, ValueId value) {
  input_order_.NoteWrite(purifier_.Root(id));
  written_.push_back(purifier_.Root(id));
  return purifier_.Write(id, value);
}

absl::Status Importer::AddInput(Input input, ValueId tensor, const std::string& storage) {
  const RecordedTensor& meta = recorded(tensor);
  input.strides = Demand(meta);
  const auto index = static_cast<int>(graph_.inputs().size());
  GO_ASSIGN_OR_RETURN(const ValueId value, graph_.AddInput(std::move(input), meta.type()));
  // Tied weights are one tensor under two names.
  std::vector<ValueId>& sharing = inputs_in_[storage];
  const auto twin = std::ranges::find_if(sharing, [&](ValueId other) {
    return recorded(other).layout == meta.layout && recorded(other).dtype == meta.dtype;
  });
  const Purifier::TensorId id =
      twin != sharing.end() ? tensors_[twin->index].id : purifier_.AddStorage(value);
  if (!storage.empty()) sharing.push_back(tensor);
  inputs_.push_back({index, tensor, storage});
  if (storage.empty()) input_order_.Follow(id, graph_.inputs()[index].name);
  tensors_[tensor.index].is_input = true;
  return Define(tensor, id);
}

void Importer::SetSources(NodeId after, std::string_view source) {
  for (NodeId node = graph_.last(); node != after; node = graph_.previous(node))
    graph_.SetOrigin(node, {source, ""});
}

absl::Status Importer::AddOutput(const Arg& arg) {
  if (arg.kind() == Arg::Kind::kValues) return Invalid("an output is a list of tensors");
  Output output{arg};
  if (arg.is_value()) {
    GO_ASSIGN_OR_RETURN(const ValueId value, Read(arg.value()));
    input_order_.NoteReturn(StorageOf(arg.value()));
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
    for (const ValueId other : inputs_in_[input.storage]) {
      if (tensors_[other.index].id != id && SpansMeet(recorded(input.tensor), recorded(other))) {
        return Unimplemented("'", recorded(input.tensor).name,
                             "' is written, and shares its memory with '", recorded(other).name,
                             "'");
      }
    }
    GO_ASSIGN_OR_RETURN(ValueId value, purifier_.Read(id));
    GO_ASSIGN_OR_RETURN(value, WithAssertions(value));
    GO_RETURN_IF_ERROR(graph_.AddWriteBack({input.index, value}));
  }
  input_order_.Keep(graph_);
  return absl::OkStatus();
}

}  // namespace graphopt
