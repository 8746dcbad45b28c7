#include "ir/src/formats/pt2/writer/hand_back/replacer.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/attend.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/draws.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/signature.h"
#include "ir/src/formats/pt2/writer/calls.h"
#include "ir/src/formats/pt2/writer/hand_back/gradients.h"
#include "ir/src/formats/pt2/writer/layouts.h"

namespace graphopt::pt2 {
namespace {

// These keep the work linear. Each is several times what the largest built-in rewrite takes.
constexpr size_t kMostAncestors = 256;
constexpr size_t kMostNodes = 1024;

bool OnlyCopies(const Original& original, const Original::Call& call) {
  const auto copies = [&](NodeId node) {
    const Op op = OpOf(original.graph, node);
    return op == Op::kClone || op == Op::kContiguous || op == Op::kAlias ||
           (op == Op::kCast && original.graph.type(original.graph.operand(node, 0)) ==
                                   original.graph.type(original.graph.result(node)));
  };
  return std::ranges::all_of(call.nodes, copies);
}

}  // namespace

// Nothing if the graph was stored without a word on what the call writes.
std::optional<Change> Replacer::ChangeOfCall(const Original::Call& call) const {
  Change change = call.is_outdated ? Change::kRequired : Change::kNone;
  if (call.body != nullptr) return change;
  for (const auto* ids : {&call.results, &call.versions}) {
    for (const uint32_t id : *ids) {
      const Lineage::Label* label = handing_.lineage.Find(handing_.original.tensors[id].key);
      if (label == nullptr && ids == &call.versions) return std::nullopt;
      if (label != nullptr)
        change = std::max(change, ChangeOf(handing_.graph, handing_.lineage, *label));
    }
  }
  return call.is_declared && change != Change::kRequired ? Change::kNone : change;
}

// Whether the graph has no use for anything that the call gives or writes.
bool Replacer::IsDead(const Original::Call& call) const {
  const auto is_gone = [&](uint32_t id) {
    const auto value = handing_.value_of.find(id);
    return value != handing_.value_of.end() && !IsLive(handing_.graph, value->second);
  };
  return call.is_plain && call.updated.empty() && std::ranges::all_of(call.results, is_gone) &&
         std::ranges::all_of(call.versions, is_gone);
}

bool Replacer::Visit(const Original::Call& call) {
  const std::optional<Change> change = ChangeOfCall(call);
  if (!change) return false;
  if (call.body == nullptr && call.results.size() == 1 &&
      handing_.needless.contains(call.results[0])) {
    edit_.Pass(call, false);
    return true;
  }
  const bool is_dead = IsDead(call);
  const Change wanted = IsBetterAnew(call) ? Change::kRequired : *change;
  const bool replaced = wanted != Change::kNone && call.is_plain && !is_dead && !IsDetach(call) &&
                        TryToReplace(call, wanted);
  ready_.clear();
  const auto is_stale = [&](uint32_t id) { return handing_.stale.contains(id); };
  const bool reads_stale =
      call.body == nullptr && call.reads_data && std::ranges::any_of(call.operands, is_stale);
  // A call that would be wrong may yet be one that nothing needs.
  const bool omitted =
      !replaced && (change == Change::kRequired || reads_stale || (is_dead && call.is_declared));
  if (omitted && !is_dead && (!call.is_plain || !call.written.empty())) return false;
  if (omitted) {
    for (const uint32_t id : call.results) is_dead ? LeaveOutResult(id) : edit_.Omit(id);
    for (const uint32_t id : call.versions) LeaveOutWrite(call, id);
  }
  if (!replaced && !omitted && !NoteKept(call)) return false;
  if (replaced) replaced_.insert(call.results.begin(), call.results.end());
  // What stands for its operand now may be a view, which PyTorch does not detach in place.
  if (call.is_plain && IsDetach(call) && replaced_.contains(call.operands.at(0)))
    (*call.json)["target"].SetString("torch.ops.aten.detach.default");
  edit_.TakeNodes(&call);
  edit_.Pass(call, !replaced && !omitted);
  if (!call.written.empty()) {
    written_.clear();
    program_.relaid().clear();
  }
  return true;
}

void Replacer::ReleaseUnused() {
  const Original& original = handing_.original;
  const auto is_dead = [&](const Original::Call& call) {
    return call.is_absorbed_draw || IsDead(call);
  };
  std::set<uint32_t> saved;
  const auto is_saved = [&](uint32_t id) { return saved.contains(id); };
  for (const Original::Call* call : std::views::reverse(block_.calls)) {
    const auto was_replaced = [&](uint32_t id) { return replaced_.contains(id); };
    if (std::ranges::none_of(call->results, was_replaced) &&
        std::ranges::none_of(call->results, is_saved))
      continue;
    for (const uint32_t id : call->operands) {
      const Original::Call* maker = original.tensors.at(id).call;
      if (maker != nullptr && is_dead(*maker)) saved.insert(id);
    }
  }
  for (const Original::Call* call : block_.calls) {
    if (std::ranges::none_of(call->operands, is_saved) || !is_dead(*call)) continue;
    saved.insert(call->results.begin(), call->results.end());
    for (const uint32_t id : call->results) edit_.Release(id);
  }
}

// A tensor that the call depends on, for each value.
std::map<ValueId, uint32_t> Replacer::Ancestors(const Original::Call* call, Leaves leaves) const {
  std::map<ValueId, uint32_t> found;
  std::vector<const Original::Call*> calls(call == nullptr ? 0 : 1, call);
  for (size_t next = 0; next < calls.size(); ++next) {
    for (const uint32_t id : calls[next]->operands) {
      if (!edit_.Sees(id)) continue;
      if (const auto value = handing_.value_of.find(id); value != handing_.value_of.end()) {
        uint32_t& known = found.emplace(value->second, id).first->second;
        const auto& tensors = handing_.original.tensors;
        if (leaves == Leaves::kFarthest && tensors.at(id).time() < tensors.at(known).time())
          known = id;
      }
      const Original::Call* maker = handing_.original.tensors[id].call;
      if (maker != nullptr && calls.size() < kMostAncestors &&
          std::ranges::count(calls, maker) == 0)
        calls.push_back(maker);
    }
  }
  return found;
}

// A draw that a rule made is written once, or else its users would see different numbers.
bool Replacer::MayDraw(NodeId node) const {
  const auto cached = written_.lower_bound({node, {}});
  return DrawsRandomNumbers(handing_.graph, node) && !handing_.graph.origin(node).rule.empty() &&
         (!drawn_.contains(node) || (cached != written_.end() && cached->first.first == node));
}

// Two tensors with one value may differ in their gradients. So unless any will do, a tensor that
// has one serves only those that were computed from it.
std::optional<Replacer::Recipe> Replacer::RecipeFor(ValueId value, const Original::Call* call,
                                                    Leaves leaves) const {
  const Graph& graph = handing_.graph;
  const Original& original = handing_.original;
  const int64_t time = call == nullptr ? INT64_MAX : call->time;
  const std::map<ValueId, uint32_t> ancestors = Ancestors(call, leaves);
  const auto is_at_hand = [&](uint32_t id) {
    const Original::Tensor& tensor = original.tensors.at(id);
    return edit_.Sees(id) && original.IsIntact(tensor, time) &&
           (leaves == Leaves::kAny || tensor.call == nullptr ||
            (!tensor.differentiable && !tensor.stopped));
  };
  Recipe recipe{value};
  std::set<NodeId> nodes;
  // Of several tensors with one value, only that in which a version belongs saves a copy.
  std::set<uint32_t> destinations;
  const auto is_destination = [&](uint32_t id) {
    return destinations.contains(original.tensors.at(id).storage) && is_at_hand(id);
  };
  const auto first_with = [&](ValueId wanted, const auto& fits) -> std::optional<uint32_t> {
    const auto given = handing_.tensors_of.find(wanted);
    if (given == handing_.tensors_of.end()) return std::nullopt;
    const auto id = std::ranges::find_if(given->second, fits);
    return id == given->second.end() ? std::nullopt : std::optional(*id);
  };
  for (std::vector pending = {value}; !pending.empty();) {
    const ValueId wanted = pending.back();
    pending.pop_back();
    const auto near = ancestors.find(wanted);
    std::optional<uint32_t> leaf = first_with(wanted, is_destination);
    // An ancestor yields to it, unless that would start or stop a gradient.
    if (near != ancestors.end() &&
        (!leaf || original.tensors.at(*leaf).differentiable !=
                      original.tensors.at(near->second).differentiable)) {
      if (!original.IsIntact(original.tensors.at(near->second), time)) return std::nullopt;
      leaf = near->second;
    }
    if (!leaf) leaf = first_with(wanted, is_at_hand);
    if (leaf) {
      recipe.leaves.emplace(wanted, *leaf);
      continue;
    }
    if (IsMade(wanted, time)) {
      recipe.made.push_back(wanted);
      recipe.has_declared = true;
      continue;
    }
    const NodeId node = IsLive(graph, wanted) ? graph.producer(wanted) : NodeId{};
    if (!node || !(graph.op_def(node).pure || MayDraw(node)) || !CanWrite(graph, node) ||
        nodes.size() > kMostNodes)
      return std::nullopt;
    if (!nodes.insert(node).second) continue;
    if (DeclarationOf(graph, node) != nullptr) {
      recipe.has_declared = true;
      for (int i = 0; i < graph.num_results(node); ++i) {
        const auto found = handing_.destinations.find(graph.result(node, i));
        if (found != handing_.destinations.end())
          destinations.insert(original.tensors.at(found->second).storage);
      }
    }
    for (int i = 0; i < graph.num_operands(node); ++i) pending.push_back(graph.operand(node, i));
  }
  recipe.nodes.assign(nodes.begin(), nodes.end());
  std::ranges::sort(recipe.nodes, [&](NodeId a, NodeId b) { return graph.ComesBefore(a, b); });
  return recipe;
}

bool Replacer::KeepsGradientOf(const Original::Tensor& tensor, const Recipe& recipe) const {
  const Graph& graph = handing_.graph;
  std::set<uint32_t> leaves;
  std::set<ValueId> tracked;
  for (const auto& [value, id] : recipe.leaves) {
    leaves.insert(id);
    if (handing_.original.tensors[id].differentiable) tracked.insert(value);
  }
  std::vector<NodeId> passed;
  for (const NodeId node : recipe.nodes) {
    bool passes = false;
    for (int i = 0; i < graph.num_operands(node); ++i)
      passes |= tracked.contains(graph.operand(node, i));
    if (!passes || !IsFloat(graph.type(graph.result(node)).dtype) ||
        graph.op(node) == StopGradientOp())
      continue;
    passed.push_back(node);
    for (int i = 0; i < graph.num_results(node); ++i) tracked.insert(graph.result(node, i));
  }
  return KeepsGradient(handing_.original, handing_.value_of, tensor, leaves, graph, passed);
}

TensorId Replacer::Leaf(uint32_t tensor) {
  TensorId& leaf = leaves_[tensor];
  if (leaf) return leaf;
  const Original::Tensor& known = handing_.original.tensors[tensor];
  leaf = program_.AddTensor({.name = edit_.NameOf(tensor),
                             .dtype = known.recorded.dtype,
                             .layout = known.recorded.general_layout(),
                             .trust = Trust::kExpected,
                             .device = known.recorded.device,
                             .differentiable = known.differentiable && block_.has_gradients},
                            true);
  program_.MemoryOf(leaf).owner = static_cast<int>(known.storage);
  program_.sizes().AddSource(program_[leaf].name, known.recorded.type().shape);
  named_.insert(leaf);
  return leaf;
}

TensorId Replacer::Write(const Recipe& recipe, bool detached) {
  if (const auto ready = ready_.find(recipe.value); ready != ready_.end())
    return detached ? Detach(program_, ready->second) : ready->second;
  const Graph& graph = handing_.graph;
  std::map<ValueId, TensorId> tensors;
  for (const auto& [value, id] : recipe.leaves) {
    const TensorId leaf = detached ? Detach(program_, Leaf(id)) : Leaf(id);
    tensors[value] = recipe.nodes.empty() ? leaf : Move(program_, leaf, program_.device());
  }
  for (const NodeId node : recipe.nodes) {
    Args args = graph.args(node);
    TensorIds operands;
    for (Arg& arg : args) {
      arg = *MapValues(arg, [&](ValueId value) -> absl::StatusOr<TensorId> {
        return operands.emplace_back(tensors.at(value));
      });
    }
    const auto [entry, is_new] = written_.try_emplace({node, operands});
    if (!graph.op_def(node).pure) drawn_.insert(node);
    handing_.written.insert(node);
    if (is_new) entry->second = WriteNode(program_, graph, node, std::move(args));
    for (int i = 0; i < std::ssize(entry->second); ++i)
      tensors.emplace(graph.result(node, i), entry->second[i]);
  }
  return tensors[recipe.value];
}

// PyTorch then has no reason to give a result another order.
bool Replacer::IsAllRowMajor(const Recipe& recipe) const {
  const auto reorders = [&](NodeId node) {
    const Op op = OpOf(handing_.graph, node);
    return IsView(op) && op != Op::kReshape;
  };
  const auto is_dense = [&](const auto& leaf) {
    return handing_.original.tensors[leaf.second].recorded.layout.IsDense();
  };
  return !recipe.has_declared && std::ranges::none_of(recipe.nodes, reorders) &&
         std::ranges::all_of(recipe.leaves, is_dense);
}

// It has the tensor's strides, and shares memory only where nobody can tell. Null if that would
// take a copy where the change was only to save one.
TensorId Replacer::StandIn(const Original::Tensor& tensor, const Recipe& recipe, Change change) {
  const Original& original = handing_.original;
  const int64_t time = tensor.time();
  const Original::Storage& storage = original.storages.at(tensor.storage);
  const bool changes = original.MayChangeAfter(tensor.storage, time + 1);
  TensorId result = Write(recipe, !tensor.differentiable && IsFloat(tensor.recorded.dtype));
  if (!result) return {};
  const bool computes = std::ranges::any_of(
      recipe.nodes, [&](NodeId node) { return !IsView(OpOf(handing_.graph, node)); });
  const Ints strides =
      tensor.recorded.layout.IsDense() ? Ints{} : tensor.recorded.general_layout().strides;
  const bool optional = change == Change::kImproved;
  const bool is_folded = recipe.nodes.empty() && !recipe.leaves.empty() &&
                         recipe.leaves.begin()->second >= kFirstNewTensor;
  // What shares a tracked tensor's memory is tracked too, even under no_grad.
  const bool would_track = !tensor.is_view && !block_.has_gradients &&
                           std::ranges::any_of(recipe.leaves, [&](const auto& leaf) {
                             return original.tensors.at(leaf.second).differentiable;
                           });
  if (optional && !computes && !is_folded &&
      (would_track || !HasStrides(program_[result].layout, strides)))
    return {};
  if (computes && block_.has_autocast) {
    ProgramTensor same = Viewing(program_[result], program_[result].layout);
    result = program_.Call("to.dtype", {{"self", result}, {"dtype", same.dtype}}, same);
  }
  result = Move(program_, result, tensor.recorded.device);
  result = WithStrides(program_, result, strides,
                       IsAllRowMajor(recipe) ? Trust::kGuess : Trust::kExpected);

  const int owner = program_.MemoryOf(result).owner;
  const bool stays = tensor.is_view && std::cmp_equal(owner, tensor.storage) && !changes;
  const bool is_seen =
      changes || (storage.outputs > 0 && (storage.is_input || storage.outputs > 1));
  if (tensor.is_view && !stays && is_seen) return {};
  const bool may_share = owner == Memory::kNobody || stays ||
                         (!changes && storage.outputs == 0 && owner != Memory::kSeveral &&
                          !original.MayChangeAfter(owner, time));
  if (!may_share) {
    if (optional && !is_folded && OnlyCopies(original, *tensor.call)) return {};
    result = CopyWithStrides(program_, result, strides);
  } else if (owner >= 0 && !stays) {
    handing_.original.storages[owner].is_shared = true;
    handing_.original.storages[tensor.storage].is_shared = true;
  }
  if (program_.MemoryOf(result).owner == Memory::kNobody)
    program_.MemoryOf(result).owner = static_cast<int>(tensor.storage);
  return result;
}

// A module whose signature is preserved must keep a call for its result, and take only its inputs.
bool Replacer::KeepsStructure(const Original::Call& call, uint32_t result,
                              const Recipe& recipe) const {
  if (call.sets_layout && OnlyCopies(handing_.original, call)) return false;
  if (!handing_.preserves_signatures) return true;
  const auto is_own = [&](const auto& leaf) {
    return leaf.second >= kFirstNewTensor || std::ranges::count(call.operands, leaf.second) > 0;
  };
  return std::ranges::all_of(recipe.leaves, is_own) &&
         (!recipe.nodes.empty() || !edit_.IsPinned(result));
}

bool Replacer::TryToReplace(const Original::Call& call, Change change) {
  const bool required = change == Change::kRequired;
  Recipes results;
  Recipes updates;
  Recipes versions;
  std::vector<uint32_t> unwanted;
  for (const uint32_t id : call.results) {
    if (!edit_.IsUsed(id)) continue;
    const Original::Tensor& tensor = handing_.original.tensors[id];
    const auto value = handing_.value_of.find(id);
    if (required && value != handing_.value_of.end() && !IsLive(handing_.graph, value->second)) {
      unwanted.push_back(id);
      continue;
    }
    std::optional<Recipe> recipe;
    if (value != handing_.value_of.end())
      recipe = RecipeFor(value->second, &call, required ? Leaves::kAny : Leaves::kNearest);
    if (!recipe || (!required && !KeepsStructure(call, id, *recipe))) return false;
    if (!required && tensor.differentiable && !KeepsGradientOf(tensor, *recipe)) {
      const bool computes = !recipe->nodes.empty();
      // One tensor in two roles, as key and value, may have a copy for each.
      recipe = computes ? RecipeFor(value->second, &call, Leaves::kFarthest) : std::nullopt;
      if (!recipe || !KeepsStructure(call, id, *recipe) || !KeepsGradientOf(tensor, *recipe)) {
        handing_.for_gradients += computes ? 1 : 0;
        return false;
      }
    }
    results.emplace_back(id, *std::move(recipe));
  }
  for (const auto& [id, key] : call.updated) {
    const Lineage::Label* label = handing_.lineage.Find(key);
    std::optional<Recipe> recipe;
    if (label != nullptr) recipe = RecipeFor(label->value, &call, Leaves::kAny);
    if (!recipe) return false;
    updates.emplace_back(id, *std::move(recipe));
  }

  for (const uint32_t id : call.versions) {
    const ValueId value = handing_.value_of.at(id);
    if (!IsLive(handing_.graph, value)) {
      LeaveOutWrite(call, id);
      continue;
    }
    std::optional<Recipe> recipe = RecipeFor(value, &call, Leaves::kAny);
    const uint32_t root = handing_.original.tensors[id].version_of.value_or(id);
    if (!recipe || !edit_.Sees(root)) return false;
    (handing_.needless.erase(root) > 0 ? results : versions).emplace_back(id, *std::move(recipe));
  }
  std::vector<const Recipe*> all;
  for (const Recipes* some : {&results, &updates, &versions}) {
    for (const auto& [id, recipe] : *some) all.push_back(&recipe);
  }
  if (all.empty()) return false;
  // A call of a declared op cannot be taken back, so no change that may be left out makes one.
  if (std::ranges::any_of(all, &Recipe::has_declared) && !(required && WriteTogether(call, all)))
    return false;

  TensorIds made;
  for (const auto& [id, recipe] : results) {
    if (!made.emplace_back(StandIn(handing_.original.tensors[id], recipe, change))) return false;
  }
  for (const auto& [id, recipe] : updates) {
    if (!made.emplace_back(Write(recipe, false))) return false;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const uint32_t id =
        handing_.original.tensors[results[i].first].version_of.value_or(results[i].first);
    if (named_.contains(made[i]) && edit_.IsPinned(id)) made[i] = Alias(program_, made[i], false);
    edit_.Redefine(id, program_[made[i]].name, named_.insert(made[i]).second);
    if (handing_.buffers.contains(id)) leaves_[id] = made[i];
  }
  for (size_t i = 0; i < updates.size(); ++i)
    CopyInto(program_, Leaf(updates[i].first), Detach(program_, made[results.size() + i]));
  for (const uint32_t id : unwanted) LeaveOutResult(id);
  return WriteVersions(versions);
}

bool Replacer::WriteBack(const std::map<uint32_t, ValueId>& writes) {
  std::map<uint32_t, TensorId> sources;
  for (const auto& [input, value] : writes) {
    const std::optional<Recipe> recipe = RecipeFor(value, nullptr, Leaves::kAny);
    const TensorId source = recipe && !recipe->has_declared ? Write(*recipe, false) : TensorId{};
    if (!source) return false;
    const bool is_own = program_.MemoryOf(source).owner == Memory::kNobody;
    sources[input] = Detach(program_, is_own ? source : CopyWithStrides(program_, source, {}));
  }
  for (const auto& [input, source] : sources) CopyInto(program_, Leaf(input), source);
  edit_.TakeNodes(nullptr);
  return true;
}

}  // namespace graphopt::pt2
