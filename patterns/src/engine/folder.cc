#include "patterns/src/engine/folder.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ir/internal/core/lineage.h"
#include "ir/internal/formats/pt2_convention.h"
#include "ir/internal/ops/attend.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/signature.h"

namespace graphopt {
namespace {

// A result of this size is folded even if it is larger than its weights.
constexpr int64_t kSmallBytes = 4096;
// Folding reads weights and holds its results in memory. Beyond this it is left to the planner,
// which computes constants once, when a graph is compiled.
constexpr int64_t kBudgetBytes = int64_t{256} << 20;

// Whoever runs a graph with gradients is about to change its weights.
bool IsForTraining(const Graph& graph) {
  return graph.metadata().contains("training") ||
         std::ranges::any_of(graph.inputs(), [](const Input& input) {
           return input.kind == Input::Kind::kUser && input.name.starts_with("tangent");
         });
}

bool WidensFp8(const Graph& graph, NodeId node) {
  if (OpOf(graph, node) != Op::kCast) return OpOf(graph, node) == Op::kDequantize;
  const DType from = graph.type(graph.operand(node, 0)).dtype;
  return IsFloat(from) && SizeBytes(from) == 1;
}

}  // namespace

bool Folder::IsFixedWeight(ValueId value) const {
  const Input& input = *graph_.input(value);
  if (!input.data || graph_.IsWritten(value)) return false;
  if (!training_) training_ = IsForTraining(graph_) || (!freeze_ && !IsFrozen(graph_));
  return input.kind == Input::Kind::kConstant || training_ == false;
}

// For nearly all values, the first operands alone lead too far or to an input that varies. Nodes
// are asked about in order, so the answer for the first operand is mostly at hand.
bool Folder::PlainlyVaries(ValueId value) const {
  const uint32_t version =
      2 * graph_.node_id_limit() - static_cast<uint32_t>(graph_.num_nodes()) + 1;
  if (varied_at_.size() < graph_.value_id_limit())
    varied_at_.resize(size_t{2} * graph_.value_id_limit());
  ValueId first = value;
  for (size_t steps = 0; steps <= max_nodes_ && varied_at_[first.index] != version; ++steps) {
    const NodeId node = graph_.producer(first);
    if (node ? graph_.num_operands(node) == 0 : IsFixedWeight(first)) return false;
    if (!node) break;
    first = graph_.operand(node, 0);
  }
  varied_at_[value.index] = version;
  return true;
}

std::optional<Folder::Cone> Folder::ConeOf(ValueId value) const {
  if (PlainlyVaries(value)) return std::nullopt;
  Cone cone;
  const auto reach = [&](ValueId reached) {
    const NodeId node = graph_.producer(reached);
    if (!node && std::ranges::count(cone.weights, reached) == 0) cone.weights.push_back(reached);
    if (node && std::ranges::count(cone.nodes, node) == 0) cone.nodes.push_back(node);
    return node ? cone.nodes.size() <= max_nodes_ : IsFixedWeight(reached);
  };
  if (!reach(value)) return std::nullopt;
  // NOLINTNEXTLINE(modernize-loop-convert): the list grows.
  for (size_t next = 0; next < cone.nodes.size(); ++next) {
    const NodeId node = cone.nodes[next];
    // A declared op may be random.
    if (!graph_.op_def(node).pure || DeclarationOf(graph_, node) != nullptr) return std::nullopt;
    for (int i = 0; i < graph_.num_operands(node); ++i) {
      if (!reach(graph_.operand(node, i))) return std::nullopt;
    }
  }
  const auto varies = [&](NodeId node) {
    return !SymbolicSizesIn(graph_, graph_.args(node)).empty();
  };
  return std::ranges::any_of(cone.nodes, varies) ? std::nullopt : std::optional(std::move(cone));
}

int64_t Folder::ResultBytes(NodeId node) const {
  int64_t bytes = 0;
  for (int i = 0; i < graph_.num_results(node); ++i)
    bytes += graph_.type(graph_.result(node, i)).size_bytes();
  return bytes;
}

int64_t Folder::WeightBytes(const Cone& cone) const {
  int64_t bytes = 0;
  for (const ValueId weight : cone.weights) bytes += graph_.type(weight).size_bytes();
  return bytes;
}

bool Folder::IsWorthFolding(ValueId value) const {
  const std::optional<Cone> cone = ConeOf(value);
  if (!evaluate_ || !cone || cone->nodes.empty()) return false;
  const NodeId root = cone->nodes[0];
  const Op op = OpOf(graph_, root);
  // These cost nothing as they are.
  if (IsView(op) || op == Op::kFull || op == Op::kArange) return false;
  if (ResultBytes(root) > std::max(kSmallBytes, WeightBytes(*cone))) return false;
  return MayFold(*cone, root);
}

bool Folder::IsWorthJoining(const std::vector<ValueId>& values) const {
  size_t nodes = 1;
  int64_t bytes = bytes_spent_;
  for (const ValueId value : values) {
    const std::optional<Cone> cone = ConeOf(value);
    if (!evaluate_ || !cone || graph_.num_uses(value) > 1) return false;
    if (!cone->nodes.empty() && !MayFold(*cone, cone->nodes[0])) return false;
    nodes += cone->nodes.size();
    bytes += std::max(graph_.type(value).size_bytes(), WeightBytes(*cone));
  }
  return nodes <= max_nodes_ && bytes <= kBudgetBytes;
}

bool Folder::MayFold(const Cone& cone, NodeId root) const {
  for (const NodeId node : cone.nodes) {
    // The FP8 casts stay for the rules and reports that count them.
    const Op inner = OpOf(graph_, node);
    // Widening FP8 would only make the weight larger, and hide it from a matmul.
    if (WidensFp8(graph_, node) || graph_.op(node) == AbsorbedOp()) return false;
    if (inner == Op::kCustom || inner == Op::kQuantize || inner == Op::kQuantizeAmax ||
        bytes_spent_ + std::max(ResultBytes(node), WeightBytes(cone)) > kBudgetBytes)
      return false;
  }
  // A named weight must have no other user, even behind a view: its copy here would go stale.
  std::set<ValueId> named;
  for (const ValueId weight : cone.weights) {
    if (graph_.input(weight)->kind != Input::Kind::kConstant) named.insert(weight);
  }
  for (std::vector<ValueId> pending(named.begin(), named.end()); !pending.empty();) {
    const ValueId held = pending.back();
    pending.pop_back();
    for (UseId use = graph_.first_use(held); use; use = graph_.next_use(use)) {
      const NodeId user = graph_.user(use);
      if (std::ranges::count(cone.nodes, user) == 0) return false;
      for (int i = 0; user != root && i < graph_.num_results(user); ++i) {
        if (named.insert(graph_.result(user, i)).second) pending.push_back(graph_.result(user, i));
      }
    }
  }
  return true;
}

absl::StatusOr<Graph> Folder::Extract(Cone cone) const {
  Graph part(graph_.shared_ops());
  std::map<ValueId, ValueId> moved;
  for (const ValueId weight : cone.weights) {
    const Input& input = *graph_.input(weight);
    GO_ASSIGN_OR_RETURN(
        moved[weight],
        part.AddInput({.name = input.name, .kind = Input::Kind::kConstant, .data = input.data},
                      graph_.type(weight)));
  }
  // A root that a replacement has just added may still stand before its operands.
  std::ranges::rotate(cone.nodes, cone.nodes.begin() + 1);
  std::sort(cone.nodes.begin(), cone.nodes.end() - 1,
            [&](NodeId a, NodeId b) { return graph_.ComesBefore(a, b); });
  for (const NodeId node : cone.nodes) {
    Args args = graph_.args(node);
    for (Arg& arg : args)
      arg = *MapValues(arg,
                       [&](ValueId value) -> absl::StatusOr<ValueId> { return moved.at(value); });
    GO_ASSIGN_OR_RETURN(const NodeId copy, part.AddNode(graph_.op(node), std::move(args)));
    for (int i = 0; i < graph_.num_results(node); ++i) {
      moved[graph_.result(node, i)] = part.result(copy, i);
      if (node == cone.nodes.back()) part.AddOutput({part.result(copy, i)});
    }
  }
  return part;
}

absl::StatusOr<Arg> Folder::Fold(ValueId value) {
  const std::optional<Cone> cone = ConeOf(value);
  if (!evaluate_ || !cone || cone->nodes.empty()) return Invalid("it cannot be computed here");
  GO_ASSIGN_OR_RETURN(const Graph part, Extract(*cone));
  GO_ASSIGN_OR_RETURN(const std::vector<Tensor> results, evaluate_(part));
  bytes_spent_ += std::max(ResultBytes(cone->nodes[0]), WeightBytes(*cone));
  touched_.insert(cone->weights.begin(), cone->weights.end());
  std::vector<ValueId> inputs;
  for (const Tensor& result : results) {
    absl::StatusOr<ValueId> input;
    // An earlier pass may have taken a name.
    for (size_t tries = 0; !input.ok() && tries <= graph_.inputs().size(); ++tries) {
      const std::string name = Cat("folded_", next_name_++);
      input = graph_.AddInput(
          {.name = "c_" + name, .kind = Input::Kind::kConstant, .target = name, .data = result},
          result.type());
    }
    GO_ASSIGN_OR_RETURN(inputs.emplace_back(), input);
    touched_.insert(inputs.back());
  }
  made_.insert(inputs.begin(), inputs.end());
  return Arg(std::move(inputs));
}

void Folder::RemoveOrphans() {
  if (touched_.empty()) return;
  std::vector<int> orphans;
  for (int i = 0; i < std::ssize(graph_.inputs()); ++i) {
    const Input& input = graph_.inputs()[i];
    // A buffer is among the results of every run.
    if (touched_.contains(input.value) && input.kind != Input::Kind::kBuffer &&
        graph_.num_uses(input.value) == 0)
      orphans.push_back(i);
  }
  Lineage* const lineage = EditLineage(graph_);
  for (const int orphan : lineage == nullptr ? std::vector<int>{} : orphans) {
    if (!made_.contains(graph_.inputs()[orphan].value))
      lineage->folded.push_back(graph_.inputs()[orphan]);
  }
  graph_.RemoveInputs(orphans);
  touched_.clear();
}

}  // namespace graphopt
