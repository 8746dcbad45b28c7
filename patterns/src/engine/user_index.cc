#include "patterns/src/engine/user_index.h"

#include <algorithm>

#include "absl/hash/hash.h"

namespace graphopt {
namespace {

// Scanning this many uses costs about as much as one miss in a large table.
constexpr int kManyUses = 12;

bool Commutes(const Graph& graph, NodeId node) {
  const auto commutes = graph.op_def(node).commutes;
  return commutes != nullptr && graph.value_arg(node, 0) && graph.value_arg(node, 1) &&
         commutes(graph, node);
}

// The operands, with the newer of a commuting pair first: it tends to have fewer users.
ValueId OrderedOperand(const Graph& graph, NodeId node, int index, bool commutes) {
  const bool swap = commutes && index < 2 && graph.operand(node, 0) < graph.operand(node, 1);
  return graph.operand(node, swap ? 1 - index : index);
}

bool Uses(const Graph& graph, NodeId node, ValueId value) {
  for (int i = 0; !graph.erased(node) && i < graph.num_operands(node); ++i) {
    if (graph.operand(node, i) == value) return true;
  }
  return false;
}

template <typename F>
void ForEachUser(const Graph& graph, ValueId value, const F& visit) {
  for (UseId use = graph.first_use(value); use; use = graph.next_use(use)) {
    if (const NodeId user = graph.user(use)) visit(user);
  }
}

}  // namespace

bool UserIndex::StartIndexing(ValueId value, Flag flag) {
  if (graph_.num_uses(value) < kManyUses || Has(value, flag)) return false;
  if (flags_.size() <= value.index) flags_.resize(graph_.value_id_limit());
  flags_[value.index] |= flag;
  return true;
}

void UserIndex::NoteUse(NodeId node, ValueId value) {
  if (Has(value, kByOp)) by_op_[{value.index, graph_.op(node).index}].push_back(node);
}

void UserIndex::AppendUsers(ValueId value, OpId op, Nodes& users) {
  if (StartIndexing(value, kByOp))
    ForEachUser(graph_, value, [&](NodeId user) { NoteUse(user, value); });
  if (!Has(value, kByOp)) {
    ForEachUser(graph_, value, [&](NodeId user) {
      if (graph_.op(user) == op) users.push_back(user);
    });
  } else if (const auto found = by_op_.find({value.index, op.index}); found != by_op_.end()) {
    std::erase_if(found->second, [&](NodeId user) { return !Uses(graph_, user, value); });
    users.insert(users.end(), found->second.begin(), found->second.end());
  }
}

bool UserIndex::AreTwins(NodeId a, NodeId b) const {
  if (a == b || graph_.op(a) != graph_.op(b) || graph_.erased(b) ||
      graph_.num_operands(a) != graph_.num_operands(b)) {
    return false;
  }
  for (int i = 0; i < std::ssize(graph_.op_def(a).params); ++i) {
    if (graph_.constant_arg(a, i) != graph_.constant_arg(b, i)) return false;
    const bool list = graph_.constant_arg(a, i) == nullptr && !graph_.value_arg(a, i);
    if (list && graph_.arg(a, i) != graph_.arg(b, i)) return false;
  }
  const bool commutes = Commutes(graph_, a);
  for (int i = 0; i < graph_.num_operands(a); ++i) {
    if (OrderedOperand(graph_, a, i, commutes) != OrderedOperand(graph_, b, i, commutes))
      return false;
  }
  return true;
}

uint64_t UserIndex::Hash(NodeId node) const {
  const bool commutes = Commutes(graph_, node);
  uint64_t hash = graph_.op(node).index;
  for (int i = 0; i < graph_.num_operands(node); ++i) {
    hash = absl::HashOf(hash, OrderedOperand(graph_, node, i, commutes).index);
  }
  for (int i = 0; i < std::ssize(graph_.op_def(node).params); ++i) {
    hash = absl::HashOf(hash, graph_.constant_arg(node, i));
  }
  return hash;
}

NodeId UserIndex::FindTwin(NodeId node) {
  if (graph_.num_operands(node) > 0) {
    const ValueId key = OrderedOperand(graph_, node, 0, Commutes(graph_, node));
    if (StartIndexing(key, kByContent)) {
      ForEachUser(graph_, key, [&](NodeId user) { by_content_[Hash(user)].push_back(user); });
    }
    if (!Has(key, kByContent)) {
      NodeId twin;
      ForEachUser(graph_, key, [&](NodeId user) {
        if (user != node && AreTwins(node, user)) twin = user;
      });
      return twin;
    }
  }
  // Whichever of two twins stays is asked about again, and enters itself then.
  auto& bucket = by_content_[Hash(node)];
  while (!bucket.empty() && !AreTwins(node, bucket.back())) bucket.pop_back();
  if (!bucket.empty()) return bucket.back();
  bucket.push_back(node);
  return {};
}

}  // namespace graphopt
