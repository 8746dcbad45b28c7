#include "runtime/src/fuser/row_blocks.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>
#include <vector>

#include "ir/internal/core/node_writer.h"
#include "ir/internal/core/views.h"
#include "patterns/internal/attention_blocks.h"

namespace graphopt {
namespace {

// Bounds the search, and the depth to which it recurses.
constexpr size_t kMaxValuesSeen = 128;

// The work between the two products. Every value in it has its rows in the last dim but one.
class RowChain {
 public:
  RowChain(Graph& graph, NodeId last)
      : graph_(graph), last_(last), scores_(graph.type(graph.operand(last, 0)).shape) {}

  bool Find() {
    if (block_rows() == rows() || !IsUnscaled(last_)) return false;
    if (!FromScores(graph_.operand(last_, 0))) return false;
    // The chain starts at the first products, so their operands are outside it.
    std::map<ValueId, int> uses = {{graph_.operand(last_, 0), 1}};
    for (const NodeId node : nodes_) {
      for (int i = 0; OpOf(graph_, node) != Op::kGemm && i < graph_.num_operands(node); ++i)
        ++uses[graph_.operand(node, i)];
    }
    const auto is_private = [&](NodeId node) {
      return uses[graph_.result(node)] == graph_.num_uses(graph_.result(node));
    };
    const auto reduces = [&](NodeId node) { return IsReduction(OpOf(graph_, node)); };
    return std::ranges::all_of(nodes_, is_private) && std::ranges::any_of(nodes_, reduces);
  }

  absl::Status Split() {
    NodeWriter add(graph_, last_);
    nodes_.push_back(last_);
    std::vector<ValueId> blocks;
    for (int64_t start = 0; start < rows(); start += block_rows()) {
      std::map<ValueId, ValueId> parts;
      for (const NodeId node : nodes_) {
        const ValueId part = AddPart(add, node, start, parts);
        parts[graph_.result(node)] = part;
      }
      blocks.push_back(parts[graph_.result(last_)]);
    }
    const ValueId whole = add(Op::kCat, {std::move(blocks), -2});
    GO_RETURN_IF_ERROR(add.status());
    graph_.ReplaceUses(graph_.result(last_), whole);
    for (const NodeId node : std::views::reverse(nodes_)) graph_.Erase(node);
    return absl::OkStatus();
  }

 private:
  int64_t rows() const { return scores_[scores_.size() - 2]; }
  int64_t block_rows() const { return BlockRows(rows(), scores_.back()); }
  bool HasRows(ValueId value) const {
    const Ints& shape = graph_.type(value).shape;
    return shape.size() > 1 && shape[shape.size() - 2] == rows();
  }
  bool IsUnscaled(NodeId gemm) const {
    return graph_.arg(gemm, gemm_arg::kScaleA).is_none() &&
           graph_.arg(gemm, gemm_arg::kScaleB).is_none();
  }

  // Whether each row of the result is made of the same row of each operand.
  bool KeepsRowsApart(NodeId node) const {
    if (graph_.op_def(node).pointwise) return true;
    const Op op = OpOf(graph_, node);
    if (!IsReduction(op) && !IsView(op)) return false;
    const TensorType& from = graph_.type(graph_.operand(node, 0));
    const TensorType& to = graph_.type(graph_.result(node));
    if (!HasRows(graph_.operand(node, 0))) return false;
    if (IsView(op)) {
      return from.numel() == to.numel() && from.shape.back() == to.shape.back() &&
             ViewOf(graph_, graph_.result(node))->IsDense();
    }
    const Args args = graph_.args(node);
    return from.rank() == to.rank() &&
           ReducedDimsOf(op, Call(graph_, args))->dims == Ints{from.rank() - 1};
  }

  // Notes the nodes that lead from a first product to `value`, each after its operands.
  bool FromScores(ValueId value) {
    if (const auto known = seen_.find(value); known != seen_.end()) return known->second;
    const NodeId node = graph_.producer(value);
    if (!node || graph_.num_results(node) != 1 || !HasRows(value) || seen_.size() == kMaxValuesSeen)
      return false;
    bool& found = seen_[value];
    if (OpOf(graph_, node) == Op::kGemm) {
      // Blocks would save little if its operands were as large as its result.
      found = IsUnscaled(node) && graph_.type(value).shape.back() == scores_.back() &&
              graph_.type(graph_.operand(node, 0)).shape.back() < scores_.back();
    } else if (KeepsRowsApart(node)) {
      for (int i = 0; i < graph_.num_operands(node); ++i)
        found = FromScores(graph_.operand(node, i)) || found;
    }
    if (found) nodes_.push_back(node);
    return found;
  }

  ValueId AddPart(NodeWriter& add, NodeId node, int64_t start,
                  const std::map<ValueId, ValueId>& parts) const {
    const int64_t end = std::min(start + block_rows(), rows());
    const Op op = OpOf(graph_, node);
    Args args = graph_.args(node);
    for (size_t i = 0; i < args.size(); ++i) {
      if (!args[i].is_value() || (op == Op::kGemm && i == 1)) continue;
      const ValueId operand = args[i].value();
      if (parts.contains(operand)) {
        args[i] = parts.at(operand);
      } else if (HasRows(operand)) {
        args[i] = add(Op::kSlice, {operand, -2, start, end, 1});
      }
    }
    if (!IsView(op)) return add(op, std::move(args));
    Ints shape = graph_.type(graph_.result(node)).shape;
    shape[shape.size() - 2] = end - start;
    return add(Op::kReshape, {args[0], std::move(shape)});
  }

  Graph& graph_;
  NodeId last_;
  Ints scores_;
  std::map<ValueId, bool> seen_;
  std::vector<NodeId> nodes_;
};

}  // namespace

absl::Status SplitIntoRowBlocks(Graph& graph) {
  // A split erases only nodes that have been passed.
  for (const NodeId node : graph.nodes()) {
    if (OpOf(graph, node) != Op::kGemm) continue;
    if (RowChain chain(graph, node); chain.Find()) GO_RETURN_IF_ERROR(chain.Split());
  }
  return absl::OkStatus();
}

}  // namespace graphopt
