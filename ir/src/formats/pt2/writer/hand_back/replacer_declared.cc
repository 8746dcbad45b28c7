// Declared ops in a program that is handed back. Each node is called once, and in place where the
// program has no more use for a tensor, or wants the result in that very one.
#include <algorithm>
#include <iterator>
#include <utility>

#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/signature.h"
#include "ir/src/formats/pt2/writer/calls.h"
#include "ir/src/formats/pt2/writer/hand_back/replacer.h"
#include "ir/src/formats/pt2/writer/layouts.h"

namespace graphopt::pt2 {
namespace {

ValueId BehindReshapes(const Graph& graph, ValueId value) {
  while (graph.producer(value) && (OpOf(graph, graph.producer(value)) == Op::kReshape ||
                                   OpOf(graph, graph.producer(value)) == Op::kView))
    value = graph.operand(graph.producer(value), 0);
  return value;
}

// The operand of a declared op that this is the new version of, or a default id.
ValueId OlderVersion(const Graph& graph, ValueId version) {
  const NodeId node = graph.producer(version);
  if (!node || DeclarationOf(graph, node) == nullptr) return {};
  std::vector<ValueId> written;
  for (const int position : DeclarationOf(graph, node)->written)
    std::ranges::copy(ValuesIn(graph.arg(node, position)), std::back_inserter(written));
  const int64_t place = int64_t{version.index} - graph.result(node).index -
                        graph.num_results(node) + std::ssize(written);
  return place >= 0 ? written[place] : ValueId{};
}

// The graphopt.empty that a declared op has written to give this version, or a default id.
ValueId BufferOf(const Graph& graph, ValueId version) {
  const ValueId older = OlderVersion(graph, version);
  const ValueId buffer = older ? BehindReshapes(graph, older) : older;
  return buffer && graph.producer(buffer) && IsEmptyBuffer(graph, graph.producer(buffer))
             ? buffer
             : ValueId{};
}

bool OnlyViews(const Original& original, const Original::Call& call, uint32_t storage) {
  const auto is_view = [&](uint32_t id) { return original.tensors.at(id).storage == storage; };
  return call.is_plain && !call.is_declared && call.written.empty() &&
         std::ranges::all_of(call.results, is_view);
}

// Whether the call's replacement will put new contents into the storage.
bool Refills(const Handing& handing, const Original::Call& call, uint32_t storage) {
  return std::ranges::any_of(call.versions, [&](uint32_t id) {
    const auto value = handing.value_of.find(id);
    return handing.original.tensors.at(id).storage == storage &&
           (value == handing.value_of.end() || IsLive(handing.graph, value->second));
  });
}

}  // namespace

void FindDestinations(Handing& handing) {
  const Graph& graph = handing.graph;
  Original& original = handing.original;
  handing.has_declared = !DeclarationsIn(graph, false).empty();
  for (const auto& [id, tensor] : original.tensors) {
    const auto value = handing.value_of.find(id);
    if (!tensor.version_of || value == handing.value_of.end() || !IsLive(graph, value->second))
      continue;
    const ValueId version = BehindReshapes(graph, value->second);
    handing.destinations.emplace(version, id);
    const uint32_t root = *tensor.version_of;
    const Original::Call* maker = original.tensors.at(root).call;
    const Original::Storage& storage = original.storages.at(tensor.storage);
    if (maker == nullptr || !GivesEmptyTensor(maker->target) ||
        storage.writes.front() != tensor.time())
      continue;
    const ValueId buffer = BufferOf(graph, version);
    if (!buffer || graph.type(buffer) != tensor.recorded.type() ||
        handing.tensors_of.contains(buffer)) {
      if (storage.first_use == tensor.time() && maker->block == tensor.call->block &&
          ChangeOf(graph, handing.lineage, *handing.lineage.Find(tensor.key)) == Change::kRequired)
        handing.needless.insert(root);
      continue;
    }
    handing.value_of[root] = buffer;
    handing.tensors_of[buffer] = {root};
    handing.buffers.insert(root);
  }
  const auto& names = original.names[original.blocks[0].json];
  for (const auto& [input, value] : graph.write_backs()) {
    if (const auto id = names.find(graph.inputs()[input].name); id != names.end())
      handing.destinations.emplace(BehindReshapes(graph, value), id->second);
  }
}

std::string CheckDeclaredCalls(const Handing& handing) {
  const Graph& graph = handing.graph;
  const Original& original = handing.original;
  const auto is_seen = [&](uint32_t id) {
    return original.storages.at(original.tensors.at(id).storage).is_input ||
           std::ranges::count(original.outputs, id) > 0;
  };
  if (std::ranges::any_of(handing.stale, is_seen))
    return "it returns a tensor that is no longer computed";
  const auto is_call = [&](NodeId node) {
    return DeclarationOf(graph, node) != nullptr && !IsEmptyBuffer(graph, node);
  };
  return handing.declared_calls > std::ranges::count_if(graph.nodes(), is_call)
             ? "it would call a declared op twice"
             : "";
}

bool Replacer::IsMade(ValueId value, int64_t time) const {
  const auto made = made_.find(value);
  if (made == made_.end()) return false;
  const int owner = program_.MemoryOf(made->second.tensor).owner;
  return owner == Memory::kNobody ||
         (owner >= 0 && handing_.original.IsIntact(owner, made->second.time, time));
}

// A functionalized call copies what it writes. A buffer may have been written already. And a tensor
// may be made like one that is now there for nothing else.
bool Replacer::IsBetterAnew(const Original::Call& call) const {
  // New buffers are on the program's device.
  const auto is_elsewhere = [&](uint32_t id) {
    return handing_.original.tensors[id].recorded.device != program_.device();
  };
  if (std::ranges::any_of(call.results, is_elsewhere)) return false;
  if (call.is_functionalized) return !handing_.preserves_signatures;
  if (!handing_.has_declared || call.results.size() != 1 ||
      !handing_.value_of.contains(call.results[0]))
    return false;
  const auto is_gone = [&](uint32_t id) {
    const auto value = handing_.value_of.find(id);
    return value == handing_.value_of.end() || !IsLive(handing_.graph, value->second);
  };
  if (handing_.buffers.contains(call.results[0]) &&
      made_.contains(handing_.value_of.at(call.results[0])))
    return true;
  return !call.reads_data && std::ranges::any_of(call.operands, is_gone);
}

// Other calls may still ask for its type.
void Replacer::LeaveOutResult(uint32_t result) {
  handing_.stale.insert(result);
  // A later write to its storage would not reach a view that was made anew.
  if (!edit_.IsUsed(result) || handing_.original.tensors[result].is_view) return edit_.Omit(result);
  const RecordedTensor& recorded = handing_.original.tensors[result].recorded;
  const Ints strides = recorded.layout.IsDense() ? Ints{} : recorded.general_layout().strides;
  edit_.Redefine(result, program_[Empty(program_, recorded.type(), strides, recorded.device)].name,
                 true);
}

void Replacer::LeaveOutWrite(const Original::Call& call, uint32_t version) {
  Original& original = handing_.original;
  Original::Storage& storage = original.storages[original.tensors[version].storage];
  std::erase(storage.writes, call.time);
  for (const uint32_t id : storage.tensors) {
    if (original.tensors[id].time() <= call.time) handing_.stale.insert(id);
  }
}

// These two give false if collectives would run in another order than the graph's.
bool Replacer::NoteKept(const Original::Call& call) {
  handing_.declared_calls += call.is_declared ? 1 : 0;
  const std::vector<uint32_t>& ids = call.results.empty() ? call.versions : call.results;
  if (ids.empty() || call.body != nullptr || (call.is_plain && !call.is_declared)) return true;
  const auto value = handing_.value_of.find(ids[0]);
  if (value == handing_.value_of.end() || !IsLive(handing_.graph, value->second)) return true;
  const NodeId node = handing_.graph.producer(BehindReshapes(handing_.graph, value->second));
  return !node || NoteCollective(node);
}

bool Replacer::NoteCollective(NodeId node) {
  if (!IsCollective(handing_.graph, node)) return true;
  const NodeId last = std::exchange(handing_.last_collective, node);
  return !last || !handing_.graph.ComesBefore(node, last);
}

// All that one call is replaced by, in the graph's order, so that a write comes after the reads.
bool Replacer::WriteTogether(const Original::Call& call,
                             const std::vector<const Recipe*>& recipes) {
  const Graph& graph = handing_.graph;
  std::map<ValueId, TensorId> tensors;
  const auto bind = [&](ValueId value, TensorId tensor) {
    if (tensors.emplace(value, tensor).second) bindings_.Bind(value, tensor);
  };
  std::map<uint32_t, TensorId> by_storage;
  std::vector<NodeId> nodes;
  for (const Recipe* recipe : recipes) {
    for (const auto& [value, id] : recipe->leaves) {
      const TensorId leaf = Leaf(id);
      program_.NoteSharing(
          leaf, by_storage.emplace(handing_.original.tensors[id].storage, leaf).first->second);
      bind(value, leaf);
    }
    for (const ValueId value : recipe->made) bind(value, made_.at(value).tensor);
    nodes.insert(nodes.end(), recipe->nodes.begin(), recipe->nodes.end());
  }
  std::ranges::sort(nodes, [&](NodeId a, NodeId b) { return graph.ComesBefore(a, b); });
  nodes.erase(std::ranges::unique(nodes).begin(), nodes.end());

  for (const NodeId node : nodes) {
    const auto may_overwrite = [&](TensorId tensor, ValueId version) {
      const auto is_wanted = [&](const Recipe* recipe) {
        const auto found = tensors.find(recipe->value);
        return found != tensors.end() &&
               program_.FirstSharing(found->second) == program_.FirstSharing(tensor);
      };
      return std::ranges::none_of(recipes, is_wanted) && TakeMemory(call, node, tensor, version);
    };
    const bool is_declared = DeclarationOf(graph, node) != nullptr;
    const absl::StatusOr<TensorIds> results =
        is_declared
            ? WriteDeclaredCall(program_, graph, node, bindings_.ArgsOf(node), may_overwrite)
            : WriteNode(program_, graph, node, bindings_.ArgsOf(node));
    handing_.declared_calls += is_declared && !IsEmptyBuffer(graph, node) ? 1 : 0;
    if (!results.ok() || !NoteCollective(node)) return false;
    for (int i = 0; i < std::ssize(*results); ++i) {
      if (!(*results)[i]) continue;
      bind(graph.result(node, i), (*results)[i]);
      if (!is_declared) continue;
      made_[graph.result(node, i)] = {(*results)[i], call.time};
      SpareTemporary(call, graph.result(node, i));
    }
  }
  ready_ = std::move(tensors);
  return true;
}

// Whether a later call is sure not to be kept, and will ask for nothing but results of the node.
bool Replacer::IsTakenOver(const Original::Call& call, NodeId node) const {
  const Graph& graph = handing_.graph;
  const auto is_settled = [&](uint32_t id) {
    const auto value = handing_.value_of.find(id);
    return value != handing_.value_of.end() &&
           (!IsLive(graph, value->second) ||
            graph.producer(BehindReshapes(graph, value->second)) == node);
  };
  return call.block == &block_ && call.is_plain && call.updated.empty() &&
         std::ranges::all_of(call.results, is_settled) &&
         std::ranges::all_of(call.versions, is_settled) &&
         (ChangeOfCall(call) == Change::kRequired || (call.is_declared && IsDead(call)));
}

// Whether no call after this one, up to and with that at `until`, can tell that the node has
// written the storage. Only the last may put new contents there.
bool Replacer::IsFreeUntil(uint32_t storage, const Original::Call& call, int64_t until,
                           NodeId node) const {
  const Original& original = handing_.original;
  const Original::Storage& known = original.storages.at(storage);
  if (known.addressed || Refills(handing_, call, storage)) return false;
  for (const auto* times : {&known.reads, &known.writes}) {
    // The end of the program, where inputs are written back, has no call.
    const auto end = std::ranges::upper_bound(*times, std::min(until, std::ssize(original.calls)));
    for (auto time = std::ranges::upper_bound(*times, call.time); time < end; ++time) {
      const Original::Call& later = original.calls[*time - 1];
      if (OnlyViews(original, later, storage) && ChangeOfCall(later) != Change::kRequired) continue;
      if (!IsTakenOver(later, node) || (*time < until && Refills(handing_, later, storage)))
        return false;
    }
  }
  return true;
}

// A view that is taken before `until` was meant to show the contents that this write ends.
void Replacer::NoteWrite(uint32_t storage, int64_t time, int64_t until) {
  Original& original = handing_.original;
  Original::Storage& known = original.storages[storage];
  if (!std::ranges::binary_search(known.writes, time))
    known.writes.insert(std::ranges::upper_bound(known.writes, time), time);
  if (until == time) return;
  for (const uint32_t id : known.tensors) {
    Original::Tensor& tensor = original.tensors[id];
    tensor.is_overtaken |= tensor.time() > time && tensor.time() < until;
  }
}

// The version may belong in a tensor that the program is yet to make, for a call that is taken
// over. The version's memory then becomes that tensor.
void Replacer::SpareTemporary(const Original::Call& call, ValueId version) {
  Original& original = handing_.original;
  const auto destination = handing_.destinations.find(version);
  if (destination == handing_.destinations.end()) return;
  const Original::Tensor& wanted = original.tensors[destination->second];
  if (!wanted.version_of || handing_.buffers.contains(*wanted.version_of)) return;
  Original::Tensor& root = original.tensors[*wanted.version_of];
  const Original::Storage& storage = original.storages[wanted.storage];
  if (root.time() <= call.time || root.is_view || storage.first_use != wanted.time() ||
      storage.first_alias <= wanted.time() || storage.addressed)
    return;
  const Original::Call& maker = *root.call;
  if (maker.block != &block_ || !maker.is_plain || maker.is_declared || !maker.written.empty() ||
      maker.results.size() != 1 || !IsTakenOver(*wanted.call, handing_.graph.producer(version)))
    return;
  root.is_overtaken = true;
  handing_.needless.insert(*wanted.version_of);
}

// If the node may write the tensor in place, notes that it does.
bool Replacer::TakeMemory(const Original::Call& call, NodeId node, TensorId tensor,
                          ValueId version) {
  const Graph& graph = handing_.graph;
  // Asking forgets the values that are no longer read.
  const std::vector<ValueId> held = program_.MemoryOf(tensor).values;
  const int owner = program_.MemoryOf(tensor).owner;
  if (owner == Memory::kSeveral || !bindings_.ReadAfter(node, tensor).empty()) return false;
  const ValueId buffer = BufferOf(graph, version);
  if (owner != Memory::kNobody) {
    const Original::Storage& storage = handing_.original.storages[owner];
    const auto found = handing_.destinations.find(version);
    const Original::Tensor* destination =
        found == handing_.destinations.end() ? nullptr : &handing_.original.tensors[found->second];
    const bool belongs = destination != nullptr && std::cmp_equal(destination->storage, owner);
    if (belongs && (buffer || std::ranges::count(call.written, destination->storage) > 0)) {
      NoteWrite(owner, call.time, call.time);
    } else if (belongs && destination->time() > call.time) {
      // The node stands at an earlier call than the one that wrote the storage.
      const int64_t until = destination->time();
      if (storage.first_alias <= until || !IsFreeUntil(owner, call, until, node)) return false;
      NoteWrite(owner, call.time, until);
    } else {
      if (storage.is_shared || storage.outputs > 0 || (storage.is_input && !belongs) ||
          !IsFreeUntil(owner, call, INT64_MAX, node))
        return false;
      program_.MemoryOf(tensor).owner = Memory::kNobody;
      NoteWrite(owner, call.time, INT64_MAX);
    }
  }
  // The program may still have to give the buffer its name.
  for (const ValueId value : held) {
    if (value != buffer) made_.erase(value);
  }
  written_.clear();
  return true;
}

// Brings the new contents into the storages that the call wrote, unless they were made there.
bool Replacer::WriteVersions(const Recipes& versions) {
  std::vector<std::pair<TensorId, TensorId>> copies;
  for (const auto& [id, recipe] : versions) {
    const Original::Tensor& version = handing_.original.tensors[id];
    const Original::Storage& storage = handing_.original.storages[version.storage];
    for (const uint32_t tensor : storage.tensors) handing_.stale.erase(tensor);
    TensorId source = Write(recipe, false);
    if (!source) return false;
    const ProgramTensor known = program_[source];
    const int owner = program_.MemoryOf(source).owner;
    // A reshape of an input may copy, if the caller passes other strides.
    if (std::cmp_equal(owner, version.storage) && named_.contains(known.base) &&
        HasStrides(known.layout, version.recorded.general_layout().strides) &&
        (!storage.is_input || known.base == source))
      continue;
    if (owner != Memory::kNobody) source = CopyWithStrides(program_, source, {});
    copies.emplace_back(Detach(program_, Leaf(version.version_of.value_or(id))),
                        Detach(program_, source));
  }
  for (const auto& [target, source] : copies) CopyInto(program_, target, source);
  return true;
}

}  // namespace graphopt::pt2
