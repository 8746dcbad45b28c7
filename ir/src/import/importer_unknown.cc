// Ops that we do not know. Each may write the storages of its operands, and its results may alias
// them.
#include <algorithm>
#include <utility>

#include "graphopt/ir/io.h"
#include "ir/internal/core/lineage.h"
#include "ir/internal/import/importer.h"
#include "ir/internal/ops/signature.h"
#include "ir/src/formats/pt2/writer/json_text.h"

namespace graphopt {
namespace {

// How the tensors that a call names come from the operands of its node: the "views" of opaque.h.
class OperandViews {
 public:
  explicit OperandViews(const Graph& graph) : graph_(graph), views_(graph.shared_ops()) {}

  // The values of the graph that the views start from, and those that they select by.
  const std::vector<ValueId>& operands() const { return operands_; }

  absl::StatusOr<ValueId> AddOperand(ValueId value) {
    operands_.push_back(value);
    return views_.AddInput(Cat("operand_", operands_.size() - 1), graph_.type(value));
  }

  absl::Status AddView(size_t operand, const std::vector<ValueId>& recipes, Ints strides) {
    ValueId view = views_.inputs()[operand].value;
    for (const ValueId recipe : recipes) {
      Args args = graph_.args(graph_.producer(recipe));
      args[0] = view;
      for (size_t i = 1; i < args.size(); ++i) {
        GO_ASSIGN_OR_RETURN(args[i],
                            MapValues(args[i], [&](ValueId index) { return AddOperand(index); }));
      }
      GO_ASSIGN_OR_RETURN(view, AddLike(views_, graph_, recipe, std::move(args)));
    }
    views_.AddOutput({view, std::move(strides)});
    return absl::OkStatus();
  }

  // Adds nothing if the call names the operands themselves.
  void Describe(pt2::Members& members, Ints& sizes) const {
    if (views_.num_nodes() == 0 && views_.outputs().size() == operands_.size()) return;
    members.emplace_back("views", pt2::Quoted(PrintGraph(views_, {.stored = true})));
    for (const Symbol& symbol : SymbolsOf(views_)) sizes.push_back(SizeOfHeld(symbol));
  }

 private:
  const Graph& graph_;
  Graph views_;
  std::vector<ValueId> operands_;
};

}  // namespace

// The storages whose memory any of these may be.
std::set<Purifier::TensorId> Importer::MemoryOf(const Storages& storages) const {
  std::set<Purifier::TensorId> memory(storages.begin(), storages.end());
  for (const Purifier::TensorId storage : storages) {
    const auto known = may_be_.find(storage);
    if (known != may_be_.end()) memory.insert(known->second.begin(), known->second.end());
  }
  return memory;
}

// The other storages that may be the same memory, and that are still needed.
Importer::Storages Importer::PossibleAliases(const Storages& storages) const {
  const std::set<Purifier::TensorId> memory = MemoryOf(storages);
  std::set<Purifier::TensorId> others;
  for (const auto& [storage, own] : may_be_) {
    if (std::ranges::any_of(own, [&](Purifier::TensorId id) { return memory.contains(id); }))
      others.insert(storage);
  }
  for (const Purifier::TensorId storage : storages) others.erase(storage);
  Storages needed;
  for (size_t i = 0; i < tensors_.size() && !others.empty(); ++i) {
    const Entry& entry = tensors_[i];
    if (entry.id && (entry.is_input || entry.last_use >= position_) &&
        others.erase(purifier_.Root(entry.id)) > 0)
      needed.push_back(purifier_.Root(entry.id));
  }
  return needed;
}

// Also gives the storage of each operand, or none for an index that a view selects by.
absl::StatusOr<OpaqueCall> Importer::OpaqueCallFor(const UnknownCall& call, const Storages& named,
                                                   Storages& operands) {
  OperandViews views(graph_);
  for (const Purifier::TensorId storage : named) {
    GO_ASSIGN_OR_RETURN(const ValueId value, Read(roots_.at(storage)));
    GO_RETURN_IF_ERROR(views.AddOperand(value).status());
  }
  std::vector<std::string> offset;
  for (size_t i = 0; i < call.operands.size(); ++i) {
    const ValueId tensor = call.operands[i];
    const StridedView& layout = recorded(tensor).general_layout();
    if (layout.offset != 0) offset.push_back(Cat(i));
    GO_RETURN_IF_ERROR(views.AddView(std::ranges::find(named, StorageOf(tensor)) - named.begin(),
                                     purifier_.Recipes(tensors_[tensor.index].id),
                                     recorded(tensor).layout.IsDense() ? Ints{} : layout.strides));
  }
  constexpr std::string_view kPrefix = "torch.ops.";
  OpaqueCall opaque{.target = std::string(
                        call.target.substr(call.target.starts_with(kPrefix) ? kPrefix.size() : 0)),
                    .operands = views.operands(),
                    .sizes = call.sizes};
  operands = named;
  operands.resize(opaque.operands.size());
  // The call does not name these, but through an alias it may read or write them.
  for (const Purifier::TensorId alias : PossibleAliases(named)) {
    operands.push_back(alias);
    GO_ASSIGN_OR_RETURN(opaque.operands.emplace_back(), Read(roots_.at(alias)));
  }

  std::vector<std::string> same;
  std::vector<std::string> empty;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (may_be_.contains(operands[i])) same.push_back(Cat(i));
    if (blanks_.contains(opaque.operands[i])) empty.push_back(Cat(i));
    opaque.strides.push_back(operands[i] ? recorded(roots_.at(operands[i])).general_layout().strides
                                         : Ints{});
  }
  for (const ValueId tensor : call.results) {
    opaque.strides.push_back(recorded(tensor).general_layout().strides);
    opaque.results.push_back(recorded(tensor).type());
  }
  pt2::Members members = {
      {"node", call.text}, {"same", pt2::List(same)}, {"empty", pt2::List(empty)}};
  if (!offset.empty()) members.emplace_back("offset", pt2::List(offset));
  views.Describe(members, opaque.sizes);
  opaque.call = pt2::Object(members);
  return opaque;
}

absl::Status Importer::ImportUnknown(const UnknownCall& call) {
  if (!branches_.empty())
    return Unimplemented("an op that graphopt cannot run is not supported inside cond",
                         call.reason.empty() ? "" : ": ", call.reason);
  Storages named;
  for (const ValueId tensor : call.operands) {
    GO_RETURN_IF_ERROR(Find(tensor).status());
    if (std::ranges::count(named, StorageOf(tensor)) == 0) named.push_back(StorageOf(tensor));
  }
  Storages operands;
  GO_ASSIGN_OR_RETURN(const OpaqueCall opaque, OpaqueCallFor(call, named, operands));
  GO_ASSIGN_OR_RETURN(const NodeId node, AddOpaque(graph_, opaque));
  if (!call.reason.empty()) graph_.metadata().emplace(ReasonKey(opaque.target), call.reason);

  const auto own = static_cast<int>(call.results.size());
  for (int i = 0; i < std::ssize(operands); ++i) {
    if (!operands[i]) continue;
    const ValueId version = graph_.result(node, own + i);
    GO_RETURN_IF_ERROR(Store(operands[i], version));
    const ValueId root = roots_.at(operands[i]);
    std::string key;
    if (Lineage* lineage = EditLineage(graph_); lineage != nullptr && i < std::ssize(named)) {
      key = Cat(KeyOf(root), "=", opaque.target);
      Append(key, "#", version_counts_[key]++);
      lineage->Add(key, {version});
    }
    versions_[node].push_back(
        {static_cast<size_t>(i), root.index, operands[i].index, std::move(key)});
  }
  std::set<Purifier::TensorId> memory = MemoryOf(named);
  for (const Purifier::TensorId storage : named) may_be_.try_emplace(storage, std::set{storage});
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
