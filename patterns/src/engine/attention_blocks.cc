#include "patterns/internal/attention_blocks.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/node_writer.h"
#include "ir/internal/ops/attend.h"
#include "ir/internal/sizes/size_expr.h"

namespace graphopt {
namespace {

constexpr int64_t kBlockRows = 128;
// Each block has nodes of its own, so beyond this many the blocks grow instead.
constexpr int64_t kMaxBlocks = 512;

class BlockWriter {
 public:
  BlockWriter(Graph& graph, NodeId node) : graph_(graph), node_(node), add_(graph, node) {
    if (args_[at_.mask].is_none()) return;
    mask_shape_ = TypeOf(at_.mask).shape;
    mask_shape_.insert(mask_shape_.begin(), 4 - mask_shape_.size(), 1);
  }

  // With `whole_rows`, each block is attention on that many queries.
  absl::StatusOr<std::vector<NodeId>> Replace(std::optional<int64_t> whole_rows) {
    if (IsSymbolic(width_) && args_[at_.scale].is_none())
      return Unimplemented("attention of a symbolic width needs a scale");
    std::vector<ValueId> results;
    if (std::min({batch_, heads_, queries_, all_keys_}) == 0) {
      results = Zeros();
    } else {
      WriteBlocks(whole_rows);
      results = Results();
    }
    GO_RETURN_IF_ERROR(add_.status());
    for (int i = 0; i < std::ssize(results); ++i) {
      graph_.SetName(results[i], std::string(graph_.name(graph_.result(node_, i))));
      graph_.ReplaceUses(graph_.result(node_, i), results[i]);
    }
    graph_.Erase(node_);
    return std::move(firsts_);
  }

 private:
  // A key's or a value's gradient from the blocks so far: [groups, keys, width].
  struct Total {
    int64_t width;
    ValueId value = {};
  };

  TensorType TypeOf(int index) const { return graph_.type(args_[index].value()); }
  bool IsUsed(int result) const {
    return result < graph_.num_results(node_) && graph_.num_uses(graph_.result(node_, result)) > 0;
  }

  std::vector<ValueId> Zeros() {
    std::vector<ValueId> zeros(graph_.num_results(node_));
    for (int i = 0; i < std::ssize(zeros); ++i) {
      const TensorType type = graph_.type(graph_.result(node_, i));
      zeros[i] = add_(Op::kFull, {type.shape, 0, type.dtype});
    }
    return zeros;
  }

  void WriteBlocks(std::optional<int64_t> whole_rows) {
    const auto write = whole_rows     ? &BlockWriter::WriteWhole
                       : at_.backward ? &BlockWriter::WriteBackward
                                      : &BlockWriter::WriteForward;
    if (!args_[at_.lead].is_none()) lead_ = args_[at_.lead].integer();
    if (IsSymbolic(queries_) || IsSymbolic(all_keys_) || IsSymbolic(lead_.value_or(0)))
      return (this->*write)();
    if (lead_) lead_ = std::clamp(*lead_, -queries_, all_keys_);
    const int64_t block_rows = whole_rows.value_or(BlockRows(queries_, all_keys_));
    for (; first_ < queries_; first_ += block_rows) {
      rows_ = std::min(block_rows, queries_ - first_);
      keys_ = std::clamp<int64_t>(first_ + rows_ + lead_.value_or(all_keys_), 1, all_keys_);
      (this->*write)();
    }
  }

  // The last is left out if it is optional and nothing uses it.
  std::vector<ValueId> Results() {
    std::vector<ValueId> results = {Joined(by_query_, 1)};
    if (!at_.backward) {
      if (IsUsed(1)) results.push_back(Joined(sums_, 2));
      return results;
    }
    results.insert(results.end(), {Finished(key_grad_), Finished(value_grad_)});
    if (IsUsed(3)) {
      const TensorType mask = TypeOf(at_.mask);
      results.push_back(Reshape(Cast(Joined(mask_grads_, 2), mask.dtype), mask.shape));
    }
    return results;
  }

  ValueId Reshape(ValueId value, const Ints& shape) {
    return value && graph_.type(value).shape == shape ? value : add_(Op::kReshape, {value, shape});
  }
  ValueId Cast(ValueId value, DType dtype) {
    return value && graph_.type(value).dtype == dtype ? value : add_(Op::kCast, {value, dtype});
  }
  ValueId Slice(ValueId value, int dim, int64_t first, int64_t count) {
    if (!value || graph_.type(value).shape[dim] == count) return value;
    return add_(Op::kSlice, {value, dim, first, first + count, 1});
  }
  ValueId Joined(const std::vector<ValueId>& parts, int dim) {
    return parts.size() == 1 ? parts[0] : add_(Op::kCat, {parts, dim});
  }
  ValueId ZeroExtended(ValueId value, int dim, int64_t size) {
    if (!value || graph_.type(value).shape[dim] == size) return value;
    TensorType zeros = graph_.type(value);
    zeros.shape[dim] = size - zeros.shape[dim];
    return Joined({value, add_(Op::kFull, {zeros.shape, 0, zeros.dtype})}, dim);
  }
  ValueId Scaled(ValueId value, double factor) {
    return factor == 1 ? value : add_(Op::kMul, {value, factor});
  }
  ValueId RowSums(ValueId value) { return add_(Op::kSum, {value, Ints{3}, true}); }
  ValueId HeadsSwapped(ValueId value) { return add_(Op::kPermute, {value, Ints{0, 2, 1, 3}}); }
  ValueId Transposed(ValueId value) { return add_(Op::kPermute, {value, Ints{0, 2, 1}}); }

  static bool IsByKey(int index) {
    return index == AttendArgs::kKey || index == AttendArgs::kValue;
  }

  // The block's share of an argument.
  ValueId Part(int index) {
    const ValueId whole = args_[index].value();
    if (IsByKey(index)) return Slice(whole, 1, 0, keys_);
    if (index != at_.mask) return Slice(whole, index == AttendArgs::kSums ? 2 : 1, first_, rows_);
    ValueId mask = Reshape(whole, mask_shape_);
    if (mask_shape_[2] != 1) mask = Slice(mask, 2, first_, rows_);
    return mask_shape_[3] != 1 ? Slice(mask, 3, 0, keys_) : mask;
  }

  // The heads that share one head of keys become more rows, so that no key is repeated.
  ValueId Grouped(ValueId by_head, int64_t width) {
    const int64_t sharing = Combine(SizeOp::kFloorDiv, heads_, kv_heads_);
    return Reshape(by_head, {groups_, Product({sharing, rows_}), width});
  }
  ValueId ByHead(ValueId grouped, int64_t width) {
    return Reshape(grouped, {batch_, heads_, rows_, width});
  }
  // An argument's share as one matrix for each group. If that takes a copy of the keys or the
  // values, all blocks share it.
  ValueId Matrices(int index) {
    const int64_t width = TypeOf(index).shape.back();
    if (!IsByKey(index)) return Grouped(HeadsSwapped(Part(index)), width);
    ValueId& whole = index == AttendArgs::kKey ? key_matrices_ : value_matrices_;
    if (!whole) whole = Reshape(HeadsSwapped(args_[index].value()), {groups_, all_keys_, width});
    return Slice(whole, 1, 0, keys_);
  }
  ValueId Multiply(ValueId a, ValueId b) { return add_(Op::kGemm, {a, b, real_}); }
  ValueId AsOperand(ValueId by_score) { return Grouped(Cast(by_score, dtype_), keys_); }

  // [rows, 1]: each query's position, plus `shift`.
  ValueId Positions(int64_t shift) {
    const int64_t start = Combine(SizeOp::kAdd, first_, shift);
    return Reshape(add_(Op::kArange, {start, Combine(SizeOp::kAdd, start, rows_)}), {rows_, 1});
  }

  // [batch, heads, rows, keys].
  ValueId Scores(ValueId queries, ValueId keys) {
    const ValueId products = Multiply(queries, Transposed(keys));
    if (products) firsts_.push_back(graph_.producer(products));
    ValueId scores = Scaled(ByHead(products, keys_), scale_);
    if (args_[at_.mask].is_value()) {
      ValueId bias = Part(at_.mask);
      if (TypeOf(at_.mask).dtype == DType::kBool) bias = add_(Op::kWhere, {bias, 0.0, -HUGE_VAL});
      scores = add_(Op::kAdd, {scores, Cast(bias, real_)});
    }
    if (!lead_) return scores;
    const ValueId seen = add_(Op::kLe, {add_(Op::kArange, {0, keys_}), Positions(*lead_)});
    return add_(Op::kWhere, {seen, scores, -HUGE_VAL});
  }

  // Whether dropout keeps each weight, if there is dropout.
  ValueId Kept() {
    if (dropout_ == 0) return {};
    const ValueId heads =
        Reshape(add_(Op::kArange, {0, Product({batch_, heads_})}), {batch_, heads_, 1, 1});
    const ValueId row = add_(Op::kAdd, {add_(Op::kMul, {heads, queries_}), Positions(0)});
    const ValueId start = add_(Op::kAdd, {add_(Op::kMul, {row, all_keys_}), args_[at_.counter]});
    const ValueId counters = add_(Op::kAdd, {start, add_(Op::kArange, {0, keys_})});
    const ValueId bits = add_(Op::kRandomBits, {counters, args_[at_.seed]});
    const ValueId drawn = add_(Op::kBitwiseAnd, {bits, (int64_t{1} << kChanceBits) - 1});
    return add_(Op::kLt, {drawn, ChanceBound(1 - dropout_)});
  }
  ValueId Thinned(ValueId by_score, ValueId kept) {
    return kept ? add_(Op::kMul, {by_score, kept}) : by_score;
  }

  // Dividing after the second product keeps small weights from underflowing in 16 bits.
  void WriteForward() {
    const ValueId queries = Matrices(AttendArgs::kQuery);
    const ValueId scores = Scores(queries, Matrices(AttendArgs::kKey));
    const ValueId top = add_(Op::kAmax, {scores, Ints{3}, true});
    const ValueId shift = add_(Op::kWhere, {add_(Op::kEq, {top, -HUGE_VAL}), 0.0, top});
    const ValueId weights = add_(Op::kExp, {add_(Op::kSub, {scores, shift})});
    const ValueId added = RowSums(weights);
    const ValueId sum = add_(Op::kWhere, {add_(Op::kEq, {added, 0}), 1.0, added});
    const ValueId thinned = AsOperand(Thinned(weights, Kept()));
    const ValueId mixed = ByHead(Multiply(thinned, Matrices(AttendArgs::kValue)), value_width_);
    const ValueId output = Scaled(add_(Op::kDiv, {mixed, sum}), KeptScale(dropout_));
    by_query_.push_back(HeadsSwapped(Cast(output, dtype_)));
    if (!IsUsed(1)) return;
    const ValueId log_sum = add_(Op::kAdd, {shift, add_(Op::kLog, {sum})});
    sums_.push_back(Reshape(log_sum, {batch_, heads_, rows_}));
  }

  void WriteBackward() {
    const ValueId queries = Matrices(AttendArgs::kQuery);
    const ValueId keys = Matrices(AttendArgs::kKey);
    const ValueId grads = Matrices(AttendArgs::kGrad);
    const ValueId scores = Scores(queries, keys);
    const ValueId weights =
        add_(Op::kExp, {add_(Op::kSub, {scores, ByHead(Part(AttendArgs::kSums), 1)})});
    const ValueId kept = Kept();
    const auto dropped = [&](ValueId by_score) {
      return Scaled(Thinned(by_score, kept), KeptScale(dropout_));
    };
    const ValueId of_weights =
        dropped(ByHead(Multiply(grads, Transposed(Matrices(AttendArgs::kValue))), keys_));
    const auto wide = [&](int index) { return Cast(HeadsSwapped(Part(index)), real_); };
    const ValueId mean = RowSums(add_(Op::kMul, {wide(AttendArgs::kGrad), wide(AttendArgs::kOut)}));
    const ValueId of_scores = add_(Op::kMul, {weights, add_(Op::kSub, {of_weights, mean})});
    const ValueId scaled = AsOperand(Scaled(of_scores, scale_));
    by_query_.push_back(HeadsSwapped(Cast(ByHead(Multiply(scaled, keys), width_), dtype_)));
    AddProduct(key_grad_, Transposed(scaled), queries);
    AddProduct(value_grad_, Transposed(AsOperand(dropped(weights))), grads);
    if (IsUsed(3)) AddMaskGradient(of_scores);
  }

  // Several blocks add up in the compute type.
  void AddProduct(Total& total, ValueId a, ValueId b) {
    Args args = {a, b, rows_ == queries_ ? dtype_ : real_};
    if (total.value)
      args.insert(args.end(), {Arg(), Arg(), false, 1, Arg(), ZeroExtended(total.value, 1, keys_)});
    total.value = add_(Op::kGemm, std::move(args));
  }

  void AddMaskGradient(ValueId of_scores) {
    Ints spread;
    for (int dim = 0; dim < 4; ++dim) {
      if (mask_shape_[dim] == 1) spread.push_back(dim);
    }
    const ValueId summed = spread.empty() ? of_scores : add_(Op::kSum, {of_scores, spread, true});
    const ValueId own = ZeroExtended(summed, 3, mask_shape_[3]);
    if (mask_shape_[2] != 1 || mask_grads_.empty()) {
      mask_grads_.push_back(own);
    } else {
      mask_grads_[0] = add_(Op::kAdd, {mask_grads_[0], own});
    }
  }

  void WriteWhole() {
    Args args;
    for (int i = 0; i <= at_.mask; ++i) args.emplace_back(Part(i));
    args.insert(args.end(), {lead_ ? Arg(*lead_ + first_) : Arg(), scale_});
    const ValueId first = add_(OpOf(graph_, node_), std::move(args));
    if (!first) return;
    const NodeId block = firsts_.emplace_back(graph_.producer(first));
    by_query_.push_back(first);
    if (!at_.backward) return sums_.push_back(graph_.result(block, 1));
    for (const auto& [total, index] : {std::pair(&key_grad_, 1), std::pair(&value_grad_, 2)}) {
      const ValueId by_head = HeadsSwapped(Cast(graph_.result(block, index), real_));
      const ValueId own = Reshape(by_head, {groups_, keys_, total->width});
      total->value =
          total->value ? add_(Op::kAdd, {ZeroExtended(total->value, 1, keys_), own}) : own;
    }
  }

  ValueId Finished(const Total& total) {
    const ValueId all = ZeroExtended(Cast(total.value, dtype_), 1, all_keys_);
    return HeadsSwapped(Reshape(all, {batch_, kv_heads_, all_keys_, total.width}));
  }

  Graph& graph_;
  const NodeId node_;
  NodeWriter add_;
  const AttendArgs at_{OpOf(graph_, node_)};
  const Args args_ = graph_.args(node_);
  const DType dtype_ = TypeOf(AttendArgs::kQuery).dtype;
  const DType real_ = ComputeDType(dtype_);
  const int64_t batch_ = TypeOf(AttendArgs::kQuery).shape[0];
  const int64_t queries_ = TypeOf(AttendArgs::kQuery).shape[1];
  const int64_t heads_ = TypeOf(AttendArgs::kQuery).shape[2];
  const int64_t width_ = TypeOf(AttendArgs::kQuery).shape[3];
  const int64_t all_keys_ = TypeOf(AttendArgs::kValue).shape[1];
  const int64_t kv_heads_ = TypeOf(AttendArgs::kValue).shape[2];
  const int64_t value_width_ = TypeOf(AttendArgs::kValue).shape[3];
  const int64_t groups_ = Product({batch_, kv_heads_});
  const double scale_ = at_.ScaleOf(Call(graph_, args_));
  const double dropout_ = args_[at_.dropout].number();
  std::optional<int64_t> lead_;
  Ints mask_shape_;  // in four dims
  ValueId key_matrices_;
  ValueId value_matrices_;
  // The current block: its first query, and how many queries and keys it has.
  int64_t first_ = 0;
  int64_t rows_ = queries_;
  int64_t keys_ = all_keys_;
  std::vector<ValueId> by_query_;  // the output, or the query's gradient
  std::vector<ValueId> sums_;
  std::vector<ValueId> mask_grads_;
  Total key_grad_{width_};
  Total value_grad_{value_width_};
  std::vector<NodeId> firsts_;
};

}  // namespace

int64_t BlockRows(int64_t rows, int64_t columns) {
  // With few rows or few columns, all scores together take no more room than two blocks of them.
  if (std::min(rows, columns) <= 2 * kBlockRows) return rows;
  return ((rows - 1) / (kMaxBlocks * kBlockRows) + 1) * kBlockRows;
}

absl::StatusOr<std::vector<NodeId>> ReplaceWithProducts(Graph& graph, NodeId node) {
  return BlockWriter(graph, node).Replace(std::nullopt);
}

absl::StatusOr<std::vector<NodeId>> SplitAttention(Graph& graph, NodeId node, int64_t block_rows) {
  return BlockWriter(graph, node).Replace(block_rows);
}

}  // namespace graphopt
