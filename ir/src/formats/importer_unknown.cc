// Ops that we do not know. Each may write its operands, and its results may alias them.
#include <algorithm>
#include <utility>

#include "ir/src/formats/importer.h"
#include "ir/src/opaque.h"

namespace graphopt {
namespace {

constexpr std::string_view kCopyInPlace =
    R"({"inputs":[{"name":"self","arg":{"as_tensor":{"name":"%0"}},"kind":1},)"
    R"({"name":"src","arg":{"as_tensor":{"name":"%1"}},"kind":1}],)"
    R"("outputs":[{"as_tensor":{"name":"=0"}}]})";

DType IntegerLike(DType dtype) {
  const int size = SizeBytes(dtype);
  return size == 1 ? DType::kU8 : size == 2 ? DType::kI16 : size == 4 ? DType::kI32 : DType::kI64;
}

}  // namespace

// The first tensors of the other storages that may be the same memory, and that are still needed.
std::vector<ValueId> Importer::PossibleAliases(const std::set<Purifier::TensorId>& storages) const {
  std::set<Purifier::TensorId> memory;
  for (const Purifier::TensorId storage : storages) {
    const auto known = may_be_.find(storage);
    if (known != may_be_.end()) memory.insert(known->second.begin(), known->second.end());
  }
  std::set<Purifier::TensorId> others;
  for (const auto& [storage, own] : may_be_) {
    if (!storages.contains(storage) && std::ranges::find_first_of(own, memory) != own.end())
      others.insert(storage);
  }
  std::vector<ValueId> needed;
  for (size_t i = 0; i < tensors_.size() && !others.empty(); ++i) {
    const Entry& entry = tensors_[i];
    if (entry.id && (entry.is_input || entry.last_use >= position_) &&
        others.erase(purifier_.Root(entry.id)) > 0)
      needed.push_back(roots_.at(purifier_.Root(entry.id)));
  }
  return needed;
}

// Where two operands are views of one storage, each changes only the elements that the op did.
absl::Status Importer::WriteVersion(ValueId tensor, ValueId before, ValueId after, bool overlaps) {
  const Purifier::TensorId id = tensors_[tensor.index].id;
  if (overlaps) {
    const DType bits = IntegerLike(recorded(tensor).dtype);
    GO_ASSIGN_OR_RETURN(const ValueId old_bits, graph_.Add("bitcast", {before, bits}));
    GO_ASSIGN_OR_RETURN(const ValueId new_bits, graph_.Add("bitcast", {after, bits}));
    GO_ASSIGN_OR_RETURN(const ValueId changed, graph_.Add("ne", {old_bits, new_bits}));
    GO_ASSIGN_OR_RETURN(const ValueId current, purifier_.Read(id));
    GO_ASSIGN_OR_RETURN(after, graph_.Add("where", {changed, after, current}));
  }
  return purifier_.Write(id, after);
}

absl::Status Importer::ImportUnknown(const UnknownCall& call) {
  if (!branches_.empty())
    return Unimplemented("an op that graphopt cannot run is not supported inside cond",
                         call.reason.empty() ? "" : ": ", call.reason);
  std::vector<ValueId> operands = call.operands;
  std::set<Purifier::TensorId> storages;
  for (const ValueId tensor : operands) {
    GO_ASSIGN_OR_RETURN(const Purifier::TensorId id, Find(tensor));
    storages.insert(purifier_.Root(id));
  }
  // The call does not name these, but through an alias it may read or write them.
  std::ranges::copy(PossibleAliases(storages), std::back_inserter(operands));

  constexpr std::string_view kPrefix = "torch.ops.";
  OpaqueCall opaque{
      std::string(call.target.substr(call.target.starts_with(kPrefix) ? kPrefix.size() : 0)),
      {},
      call.text,
      call.sizes};
  for (const ValueId tensor : operands) {
    GO_ASSIGN_OR_RETURN(opaque.operands.emplace_back(), Read(tensor));
    opaque.strides.push_back(recorded(tensor).general_layout().strides);
  }
  for (const ValueId tensor : call.results) {
    opaque.strides.push_back(recorded(tensor).general_layout().strides);
    opaque.results.push_back(recorded(tensor).type());
  }
  GO_ASSIGN_OR_RETURN(const NodeId node, AddOpaque(graph_, opaque));
  if (!call.reason.empty()) graph_.metadata().emplace(ReasonKey(opaque.target), call.reason);

  const auto own = static_cast<int>(call.results.size());
  for (int i = 0; i < std::ssize(operands); ++i) {
    const ValueId tensor = operands[i];
    // PyTorch refuses to write a tensor whose elements overlap.
    if (recorded(tensor).layout.MayOverlap() && roots_.at(StorageOf(tensor)) != tensor) continue;
    const bool overlaps = std::any_of(operands.begin(), operands.begin() + i, [&](ValueId other) {
      return StorageOf(other) == StorageOf(tensor) && SpansMeet(recorded(other), recorded(tensor));
    });
    GO_RETURN_IF_ERROR(
        WriteVersion(tensor, opaque.operands[i], graph_.result(node, own + i), overlaps));
  }

  std::set<Purifier::TensorId> memory;
  for (const Purifier::TensorId storage : storages) {
    const auto& known = may_be_.try_emplace(storage, std::set{storage}).first->second;
    memory.insert(known.begin(), known.end());
  }
  for (int i = 0; i < own; ++i) {
    const Purifier::TensorId storage = purifier_.AddStorage(graph_.result(node, i));
    GO_RETURN_IF_ERROR(Define(call.results[i], storage));
    memory.insert(storage);
    may_be_[storage] = memory;
  }
  return absl::OkStatus();
}

absl::Status Importer::AddUnknownCall(const UnknownCall& call) {
  const NodeId last = graph_.last();
  GO_RETURN_IF_ERROR(ImportUnknown(call));
  SetSources(last, call.source);
  return absl::OkStatus();
}

// Only PyTorch will know what else changes, so the write stays an in-place op.
absl::Status Importer::WriteInPlace(ValueId tensor, ValueId value) {
  RecordedTensor meta = recorded(tensor);
  meta.name.clear();
  const ValueId result = Declare(meta);
  meta.layout = StridedView::Dense(meta.layout.shape);
  if (meta.symbolic) meta.symbolic->strides.clear();
  const ValueId source = Declare(meta);
  tensors_[result.index].last_use = tensors_[source.index].last_use = -1;
  GO_RETURN_IF_ERROR(Define(source, purifier_.AddStorage(value)));
  return ImportUnknown({.target = "aten.copy_.default",
                        .text = std::string(kCopyInPlace),
                        .operands = {tensor, source},
                        .results = {result}});
}

}  // namespace graphopt
