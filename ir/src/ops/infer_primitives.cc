// Type inference for the executed ops that indexing, sorting and convolution are lowered to.
#include <algorithm>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/opaque.h"
#include "ir/internal/support/status.h"
#include "ir/src/ops/infer.h"

namespace graphopt::infer {
namespace {

absl::Status CheckIndex(const TensorType& index) {
  if (index.dtype == DType::kI64) return absl::OkStatus();
  return Invalid("expected indices in i64, found ", index);
}

absl::Status CheckComputeDType(DType dtype) {
  if (ComputeDType(dtype) == dtype) return absl::OkStatus();
  return Invalid("expected f32, f64 or i64, found ", dtype);
}

absl::Status CheckReduce(const Arg& reduce) {
  if (reduce == "sum" || reduce == "prod" || reduce == "max" || reduce == "min")
    return absl::OkStatus();
  return Invalid("expected 'sum', 'prod', 'max' or 'min', found ", reduce);
}

}  // namespace

Result Check(Op /*op*/, const Call& call) {
  if (call.type(1).dtype != DType::kBool) return Invalid("expected bools, found ", call.type(1));
  return ResultTypes{call.type(0)};
}

Result Take(Op /*op*/, const Call& call) {
  GO_RETURN_IF_ERROR(CheckIndex(call.type(1)));
  return One(call.type(0).dtype, call.type(1).shape);
}

Result Put(Op /*op*/, const Call& call) {
  const TensorType& self = call.type(0);
  const TensorType& index = call.type(1);
  GO_RETURN_IF_ERROR(CheckIndex(index));
  Ints values = self.shape;
  const bool ranks_fit = (self.rank() == 2 || self.rank() == 3) && index.rank() == 1;
  if (ranks_fit) {
    values.erase(values.end() - 2);
    values.insert(values.begin(), index.shape[0]);
  }
  if (!ranks_fit || call.type(2) != TensorType{self.dtype, values}) {
    return Invalid("expected T[R, C], i64[M] and T[M, C], or T[B, R, C], i64[M] and T[M, B, C], ",
                   "found ", self, ", ", index, " and ", call.type(2));
  }
  if (call[3] != "set") {
    GO_RETURN_IF_ERROR(CheckReduce(call[3]));
    GO_RETURN_IF_ERROR(CheckComputeDType(self.dtype));
  }
  return ResultTypes{self};
}

Result AlongRows(Op op, const Call& call) {
  const TensorType& self = call.type(0);
  GO_RETURN_IF_ERROR(CheckComputeDType(self.dtype));
  if (self.rank() == 0) return Invalid("a 0-D tensor has no last dim");
  if (op == Op::kScan) GO_RETURN_IF_ERROR(CheckReduce(call[1]));
  return One(op == Op::kScan ? self.dtype : DType::kI64, self.shape);
}

absl::StatusOr<Ints> ConvolvedShape(const Ints& input, const Ints& weight, const Ints& stride,
                                    const Ints& padding, const Ints& dilation, int64_t groups) {
  // Keeps the arithmetic below from overflowing.
  constexpr int64_t kLargest = int64_t{1} << 30;
  const size_t dims = stride.size();
  if (dims < 1 || dims > 3 || input.size() != dims + 2 || weight.size() != dims + 2 ||
      padding.size() != dims || dilation.size() != dims) {
    return Invalid("expected 1 to 3 spatial dims, the same in the input ", input, ", the weight ",
                   weight, ", and the stride, padding and dilation");
  }
  if (groups < 1 || weight[0] % groups != 0 || input[1] % groups != 0 ||
      input[1] / groups != weight[1]) {
    return Invalid("the input ", input, " and the weight ", weight, " do not make ", groups,
                   " groups");
  }
  Ints shape = {input[0], weight[0]};
  for (size_t i = 0; i < dims; ++i) {
    const int64_t taps = weight[i + 2];
    if (std::min({stride[i], dilation[i], taps, padding[i] + (padding[i] < 1 ? 1 : 0)}) < 1 ||
        std::max({stride[i], dilation[i], taps, padding[i]}) > kLargest) {
      return Invalid("bad stride ", stride, ", padding ", padding, ", dilation ", dilation,
                     " or weight ", weight);
    }
    const int64_t room = input[i + 2] + 2 * padding[i] - dilation[i] * (taps - 1) - 1;
    if (room < 0) return Invalid("the weight ", weight, " is larger than the padded input ", input);
    shape.push_back(room / stride[i] + 1);
  }
  return shape;
}

Result Conv(Op op, const Call& call) {
  const DType dtype = call.type(0).dtype;
  if (call.type(1).dtype != dtype || dtype == DType::kBool || dtype == DType::kU64 ||
      IsByteFloat(dtype)) {
    return Invalid("cannot convolve ", dtype, " with ", call.type(1).dtype);
  }
  const int at = call.size() - 4;
  const auto convolved = [&](const Ints& input, const Ints& weight) {
    return ConvolvedShape(input, weight, call[at].ints(), call[at + 1].ints(), call[at + 2].ints(),
                          call[at + 3].integer());
  };
  const Ints& other = call.type(1).shape;
  if (op == Op::kConv) {
    GO_ASSIGN_OR_RETURN(Ints shape, convolved(call.type(0).shape, other));
    return One(dtype, std::move(shape));
  }
  const Ints& size = call[2].ints();
  GO_RETURN_IF_ERROR(CheckType({dtype, size}));
  GO_ASSIGN_OR_RETURN(const Ints shape,
                      op == Op::kConvInputGrad ? convolved(size, other) : convolved(other, size));
  if (shape != call.type(0).shape)
    return Invalid("expected a gradient of shape ", shape, ", found ", call.type(0));
  return One(dtype, size);
}

Result Opaque(Op /*op*/, const Call& call) { return CheckOpaque(call, nullptr); }

Result Nothing(Op /*op*/, const Call& /*call*/) { return ResultTypes{}; }

}  // namespace graphopt::infer
