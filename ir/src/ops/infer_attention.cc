// Type inference for the ops that every spelling of attention is lowered to.
#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/attend.h"
#include "ir/internal/support/status.h"
#include "ir/src/ops/infer.h"

namespace graphopt::infer {
namespace {

absl::Status CheckAttendType(const Call& call, int index, const TensorType& expected) {
  if (call.type(index) == expected) return absl::OkStatus();
  return Invalid("expected ", expected, " for argument ", index + 1, ", found ", call.type(index));
}

absl::Status CheckAttendOptions(const Call& call, const AttendArgs& at, const Ints& scores) {
  const DType dtype = call.type(AttendArgs::kQuery).dtype;
  if (call[at.mask].is_value()) {
    const TensorType& mask = call.type(at.mask);
    if (mask.dtype != DType::kBool && mask.dtype != dtype && mask.dtype != ComputeDType(dtype))
      return Invalid("a mask of ", mask.dtype, " does not fit a query of ", dtype);
    GO_RETURN_IF_ERROR(CheckBroadcastsTo(mask.shape, scores));
  }
  const double p = call[at.dropout].number();
  if (std::isnan(p) || p < 0 || p > 1) return Invalid("expected a probability, found ", p);
  if ((p > 0) != call[at.seed].is_value())
    return Invalid("expected a seed with dropout, and none without");
  return p > 0 ? CheckAttendType(call, at.seed, {DType::kI64, {}}) : absl::OkStatus();
}

}  // namespace

Result Attend(Op op, const Call& call) {
  const AttendArgs at(op);
  const TensorType& query = call.type(AttendArgs::kQuery);
  const TensorType& key = call.type(AttendArgs::kKey);
  const TensorType& value = call.type(AttendArgs::kValue);
  if (!IsFloat(query.dtype) || IsByteFloat(query.dtype) || query.rank() != 4 || key.rank() != 4 ||
      value.rank() != 4) {
    return Invalid("expected floats of [batch, length, heads, width], found ", query, ", ", key,
                   " and ", value);
  }
  const int64_t batch = query.shape[0];
  const int64_t queries = query.shape[1];
  const int64_t heads = query.shape[2];
  const int64_t keys = key.shape[1];
  const int64_t kv_heads = key.shape[2];
  GO_RETURN_IF_ERROR(CheckAttendType(call, AttendArgs::kKey,
                                     {query.dtype, {batch, keys, kv_heads, query.shape[3]}}));
  GO_RETURN_IF_ERROR(CheckAttendType(call, AttendArgs::kValue,
                                     {query.dtype, {batch, keys, kv_heads, value.shape[3]}}));
  if (heads != 0 && (kv_heads == 0 || heads % kv_heads != 0))
    return Invalid(heads, " heads cannot share ", kv_heads, " heads of keys");
  GO_RETURN_IF_ERROR(CheckAttendOptions(call, at, {batch, heads, queries, keys}));

  const TensorType out{query.dtype, {batch, queries, heads, value.shape[3]}};
  const TensorType sums{ComputeDType(query.dtype), {batch, heads, queries}};
  if (!at.backward) return ResultTypes{out, sums};
  GO_RETURN_IF_ERROR(CheckAttendType(call, AttendArgs::kGrad, out));
  GO_RETURN_IF_ERROR(CheckAttendType(call, AttendArgs::kOut, out));
  GO_RETURN_IF_ERROR(CheckAttendType(call, AttendArgs::kSums, sums));
  ResultTypes gradients = {query, key, value};
  if (!call[AttendArgs::kMaskGrad].flag()) return gradients;
  if (call[at.mask].is_none() || !IsFloat(call.type(at.mask).dtype))
    return Invalid("only a mask of floats has a gradient");
  gradients.push_back(call.type(at.mask));
  return gradients;
}

}  // namespace graphopt::infer
