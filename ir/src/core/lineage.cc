#include "ir/internal/core/lineage.h"

#include <algorithm>
#include <set>
#include <utility>

#include "ir/internal/core/graph_internals.h"

namespace graphopt {

void Lineage::Add(const std::string& key, const Label& label) {
  if (!keys_.try_emplace(key, labels_.size()).second) return;
  by_value_[label.value.index].push_back(labels_.size());
  labels_.push_back(label);
}

const Lineage::Label* Lineage::Find(const std::string& key) const {
  const auto found = keys_.find(key);
  return found == keys_.end() ? nullptr : &labels_[found->second];
}

Change Lineage::ChangeOf(NodeId node) const {
  const auto found = changes_.find(node.index);
  return found == changes_.end() ? Change::kNone : found->second;
}

void Lineage::Mark(NodeId node, Change change) {
  if (node && change > ChangeOf(node)) changes_[node.index] = change;
}

void Lineage::NoteReplacement(const Graph& graph, ValueId from, ValueId to) {
  const NodeId old = graph.producer(from);
  if (!old) {
    lost = true;
    return;
  }
  const bool is_new = !IsLabelled(to);
  if (is_new) Mark(graph.producer(to), cause);
  auto moved = by_value_.extract(from.index);
  if (moved.empty()) {
    // What the importer made for a part of a call is no reason to write that call anew.
    const bool counts =
        cause == Change::kRequired || !graph.origin(old).rule.empty() || !graph.producer(to);
    for (UseId use = graph.first_use(from); counts && use; use = graph.next_use(use))
      Mark(graph.user(use), cause);
    return;
  }
  const bool did_nothing = graph.num_operands(old) > 0 && graph.operand(old, 0) == to;
  std::vector<size_t>& held = by_value_[to.index];
  for (const size_t index : moved.mapped()) {
    Label& label = labels_[index];
    if (!label.follows) label.change = std::max({label.change, cause, ChangeOf(old)});
    label.follows = label.follows || (did_nothing && !is_new);
    label.value = to;
    held.push_back(index);
  }
}

Change ChangeOf(const Graph& graph, const Lineage& lineage, const Lineage::Label& label) {
  // This keeps the work linear. It is several times what the largest built-in rewrite takes.
  constexpr size_t kMostNodes = 1024;
  Change change = label.change;
  std::set<NodeId> seen;
  for (std::vector pending = {label.value}; !pending.empty() && !label.follows;) {
    const ValueId value = pending.back();
    pending.pop_back();
    const NodeId node = value.index < graph.value_id_limit() ? graph.producer(value) : NodeId{};
    if (!node || graph.erased(node) || seen.size() > kMostNodes || !seen.insert(node).second)
      continue;
    change = std::max(change, lineage.ChangeOf(node));
    for (int i = 0; i < graph.num_operands(node); ++i) {
      if (!lineage.IsLabelled(graph.operand(node, i))) pending.push_back(graph.operand(node, i));
    }
  }
  return change;
}

const Lineage* LineageOf(const Graph& graph) { return GraphInternals::LineageOf(graph).get(); }

// Copies of a graph share one until they are edited.
Lineage* EditLineage(Graph& graph) {
  std::shared_ptr<Lineage>& lineage = GraphInternals::LineageOf(graph);
  if (lineage.use_count() > 1) lineage = std::make_shared<Lineage>(*lineage);
  return lineage.get();
}

Lineage& StartLineage(Graph& graph) {
  return *(GraphInternals::LineageOf(graph) = std::make_shared<Lineage>());
}

void DropLineage(Graph& graph) { GraphInternals::LineageOf(graph).reset(); }

}  // namespace graphopt
