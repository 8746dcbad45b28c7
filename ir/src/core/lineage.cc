#include "ir/internal/core/lineage.h"

#include <algorithm>
#include <set>
#include <utility>

#include "ir/internal/core/graph_internals.h"

namespace graphopt {

void Lineage::Add(const std::string& key, const Label& label) {
  if (keys_.use_count() > 1) keys_ = std::make_shared<std::map<std::string, size_t>>(*keys_);
  if (!keys_->try_emplace(key, labels_.size()).second) return;
  labels_.push_back(label);
  next_labels_.push_back(kNoLabel);
  // A stored label of a value that is gone has an id beyond those of any graph.
  if (label.value.index < INT32_MAX) Link(static_cast<uint32_t>(labels_.size() - 1), label.value);
}

void Lineage::Link(uint32_t label, ValueId value) {
  if (value.index >= first_labels_.size())
    first_labels_.resize(value.index + value.index / 2 + 1, kNoLabel);
  next_labels_[label] = std::exchange(first_labels_[value.index], label);
}

const Lineage::Label* Lineage::Find(const std::string& key) const {
  const auto found = keys_->find(key);
  return found == keys_->end() ? nullptr : &labels_[found->second];
}

void Lineage::Mark(NodeId node, Change change) {
  if (!node || change <= ChangeOf(node)) return;
  if (node.index >= changes_.size()) changes_.resize(node.index + node.index / 2 + 1);
  changes_[node.index] = change;
}

void Lineage::NoteReplacement(const Graph& graph, ValueId from, ValueId to) {
  const NodeId old = graph.producer(from);
  if (!old) {
    lost = true;
    return;
  }
  const bool is_new = !IsLabelled(to);
  if (is_new) Mark(graph.producer(to), cause);
  if (!IsLabelled(from)) {
    // What the importer made for a part of a call is no reason to write that call anew.
    const bool counts =
        cause == Change::kRequired || !graph.origin(old).rule.empty() || !graph.producer(to);
    for (UseId use = graph.first_use(from); counts && use; use = graph.next_use(use))
      Mark(graph.user(use), cause);
    return;
  }
  const bool did_nothing = graph.num_operands(old) > 0 && graph.operand(old, 0) == to;
  for (uint32_t next = std::exchange(first_labels_[from.index], kNoLabel); next != kNoLabel;) {
    const uint32_t index = std::exchange(next, next_labels_[next]);
    Label& label = labels_[index];
    if (!label.follows) label.change = std::max({label.change, cause, ChangeOf(old)});
    label.follows = label.follows || (did_nothing && !is_new);
    label.value = to;
    Link(index, to);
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
