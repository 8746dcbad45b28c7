// Type inference for attention and the gradients of softmax.
#include <algorithm>

#include "ir/src/ops/library/math_checks.h"
#include "ir/src/ops/library/random.h"

namespace graphopt::infer {
namespace {

// Where an op has these arguments. The key and the value follow the query.
struct Positions {
  int query;
  int mask;
  int dropout = -1;  // if it must be 0
};

// With `grouped`, a head of the key or the value serves several of the query's.
absl::StatusOr<TensorType> Attended(const Call& call, const Positions& at, bool grouped) {
  const TensorType& query = call.type(at.query);
  const TensorType& key = call.type(at.query + 1);
  const TensorType& value = call.type(at.query + 2);
  if (at.dropout >= 0 && call[at.dropout].number() != 0)
    return Unimplemented("this kernel's dropout is not supported");
  GO_RETURN_IF_ERROR(CheckReal(query.dtype));
  const auto mismatch = [&] {
    return Invalid("the query ", query, ", key ", key, " and value ", value, " do not fit");
  };
  Ints shape;
  for (const TensorType* part : {&query, &key, &value}) {
    if (part->dtype != query.dtype || part->rank() < (grouped ? 3 : 2)) return mismatch();
    Ints batch(part->shape.begin(), part->shape.end() - 2);
    if (grouped && batch.back() > 0 && query.shape[query.rank() - 3] % batch.back() == 0) {
      batch.back() = query.shape[query.rank() - 3];
    }
    GO_ASSIGN_OR_RETURN(shape, BroadcastShapes(shape, batch));
  }
  const int64_t keys = key.shape[key.rank() - 2];
  if (key.shape.back() != query.shape.back() || value.shape[value.rank() - 2] != keys) {
    return mismatch();
  }
  shape.insert(shape.end(), {query.shape[query.rank() - 2], keys});
  if (call[at.mask].is_value()) {
    const TensorType& mask = call.type(at.mask);
    if (mask.dtype != DType::kBool) GO_RETURN_IF_ERROR(CheckReal(mask.dtype));
    GO_RETURN_IF_ERROR(CheckBroadcastsTo(mask.shape, shape));
  }
  shape.back() = value.shape.back();
  return TensorType{query.dtype, std::move(shape)};
}

// The output and the log of each row's sum. These ops broadcast nothing but heads and the mask.
Result FlashResults(const Call& call, const Positions& at) {
  GO_ASSIGN_OR_RETURN(const TensorType out, Attended(call, at, true));
  for (int i = at.query; i < at.query + 3; ++i) {
    const Ints& shape = call.type(i).shape;
    if (shape.size() != 4 || shape[0] != out.shape[0] ||
        (i == at.query && shape[1] != out.shape[1])) {
      return Invalid("expected [batch, heads, length, width], found ", call.type(i));
    }
  }
  return ResultTypes{out, {ComputeDType(out.dtype), {out.shape.begin(), out.shape.end() - 1}}};
}

// The shape in which one of PyTorch's CUDA kernels gives the logs of the sums.
absl::StatusOr<Ints> KernelSums(Ints rows, const Arg& kernel, bool wanted) {
  constexpr int64_t kEfficientBlock = 32;
  if (kernel == "efficient") {
    rows[2] = wanted ? (rows[2] + kEfficientBlock - 1) / kEfficientBlock * kEfficientBlock : 0;
  } else if (kernel == "cudnn") {
    rows.push_back(1);
  } else if (kernel != "flash") {
    return Invalid("expected 'flash', 'efficient' or 'cudnn' for 'kernel', found ", kernel);
  }
  return rows;
}

// `type` with its rows cut to `rows`.
absl::StatusOr<TensorType> FirstRows(TensorType type, int64_t rows) {
  int64_t& size = type.shape[type.rank() - 2];
  if (rows < 1 || rows > size) return Invalid("expected 1 to ", size, " rows, found ", rows);
  size = rows;
  return type;
}

}  // namespace

Result SoftmaxBackward(Op /*op*/, const Call& call) {
  const TensorType& grad = call.type(0);
  GO_RETURN_IF_ERROR(CheckReals(call, {0, 1}, grad.shape));
  GO_RETURN_IF_ERROR(WrapDim(call[2].integer(), grad.rank()).status());
  GO_RETURN_IF_ERROR(CheckReal(call[3].dtype()));
  // Only the gradient of a softmax from f16 to f32 changes its dtype.
  const bool narrows = grad.dtype == DType::kF32 && call[3] == DType::kF16;
  return One(narrows ? DType::kF16 : grad.dtype, grad.shape);
}

Result Attention(Op /*op*/, const Call& call) {
  GO_RETURN_IF_ERROR(CheckProbability(call[4]));
  return One(Attended(call, {.query = 0, .mask = 3}, call[7].flag()));
}

Result Absorbed(Op /*op*/, const Call& call) {
  const TensorType& query = call.type(0);
  const TensorType& mask = call.type(1);
  GO_RETURN_IF_ERROR(CheckReal(query.dtype));
  GO_RETURN_IF_ERROR(CheckReal(mask.dtype));
  if (query.rank() != 4 || mask.rank() != 4 || mask.shape[3] == 0)
    return Invalid("expected a query and a mask of four dims, and at least one key");
  if (call[2] != "unscored" && call[2] != "alike" && call[2] != "any")
    return Invalid("expected 'unscored', 'alike' or 'any' for 'rows', found ", call[2]);
  Ints rows = mask.shape;
  rows[3] = 1;
  GO_RETURN_IF_ERROR(CheckBroadcastsTo(rows, query.shape));
  return ResultTypes{query};
}

Result SeededAttention(Op op, const Call& call) {
  if (call[4].number() == 0 || call.type(8) != TensorType{DType::kI64, {}})
    return Invalid("expected dropout, and one i64 as its seed");
  return Attention(op, call);
}

Result FlashAttention(Op /*op*/, const Call& call) {
  return FlashResults(call, {.query = 0, .mask = 5, .dropout = 3});
}

Result FlashAttentionBackward(Op /*op*/, const Call& call) {
  GO_ASSIGN_OR_RETURN(const ResultTypes forward,
                      FlashResults(call, {.query = 1, .mask = 8, .dropout = 6}));
  GO_RETURN_IF_ERROR(CheckReals(call, {0, 4}, forward[0].shape));
  GO_RETURN_IF_ERROR(CheckReals(call, {5}, forward[1].shape));
  return ResultTypes{call.type(1), call.type(2), call.type(3)};
}

Result KernelAttention(Op /*op*/, const Call& call) {
  GO_ASSIGN_OR_RETURN(ResultTypes types, FlashResults(call, {.query = 0, .mask = 3, .dropout = 4}));
  GO_ASSIGN_OR_RETURN(types[1].shape, KernelSums(types[1].shape, call[7], call[8].flag()));
  return types;
}

Result KernelAttentionBackward(Op /*op*/, const Call& call) {
  GO_ASSIGN_OR_RETURN(const ResultTypes forward,
                      FlashResults(call, {.query = 1, .mask = 6, .dropout = 7}));
  GO_ASSIGN_OR_RETURN(const Ints sums, KernelSums(forward[1].shape, call[10], true));
  GO_RETURN_IF_ERROR(CheckReals(call, {0, 4}, forward[0].shape));
  GO_RETURN_IF_ERROR(CheckReals(call, {5}, sums));
  ResultTypes types = {call.type(1), call.type(2), call.type(3)};
  if (call[6].is_value() && IsFloat(call.type(6).dtype)) types.push_back(call.type(6));
  return types;
}

Result AttentionRows(Op /*op*/, const Call& call) {
  const bool has_heads =
      std::min({call.type(0).rank(), call.type(1).rank(), call.type(2).rank()}) > 2;
  GO_ASSIGN_OR_RETURN(const TensorType whole, Attended(call, {.query = 0, .mask = 3}, has_heads));
  GO_ASSIGN_OR_RETURN(const TensorType out, FirstRows(whole, call[6].integer()));
  return ResultTypes{out, {ComputeDType(out.dtype), {out.shape.begin(), out.shape.end() - 1}}};
}

Result AttentionRowsBackward(Op /*op*/, const Call& call) {
  GO_ASSIGN_OR_RETURN(const ResultTypes forward, FlashResults(call, {.query = 1, .mask = 6}));
  GO_RETURN_IF_ERROR(CheckReals(call, {0, 4}, forward[0].shape));
  GO_RETURN_IF_ERROR(CheckReals(call, {5}, forward[1].shape));
  const int64_t rows = call[9].integer();
  GO_ASSIGN_OR_RETURN(const TensorType query, FirstRows(call.type(1), rows));
  ResultTypes types = {query};
  int64_t keys = call.type(2).shape[2];
  if (!call[7].is_none())
    keys = std::min(keys, std::max<int64_t>(rows + std::min(call[7].integer(), keys), 1));
  for (const int i : {2, 3}) {
    GO_ASSIGN_OR_RETURN(const TensorType seen, FirstRows(call.type(i), keys));
    types.push_back({ComputeDType(seen.dtype), seen.shape});
  }
  if (call[6].is_value() && IsFloat(call.type(6).dtype)) {
    TensorType& mask = types.emplace_back(ComputeDType(query.dtype), call.type(6).shape);
    if (mask.rank() > 1 && mask.shape[mask.rank() - 2] > 1) mask.shape[mask.rank() - 2] = rows;
  }
  return types;
}

}  // namespace graphopt::infer
