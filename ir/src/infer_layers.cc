// Type inference for matrix products and normalizations.
#include <algorithm>
#include <initializer_list>

#include "ir/src/dtypes.h"
#include "ir/src/infer.h"
#include "ir/src/library/math_checks.h"
#include "ir/src/status.h"

namespace graphopt::infer {
namespace {

// By matmul's rules: vectors gain a dim and lose it again, and leading dims broadcast.
absl::StatusOr<Ints> ProductShape(const Ints& a, const Ints& b) {
  if (a.empty() || b.empty() || a.back() != b[b.size() == 1 ? 0 : b.size() - 2]) {
    return Invalid("cannot multiply shapes ", a, " and ", b);
  }
  const auto batch = [](const Ints& shape) {
    return Ints(shape.begin(), shape.end() - std::min<ptrdiff_t>(std::ssize(shape), 2));
  };
  GO_ASSIGN_OR_RETURN(Ints shape, BroadcastShapes(batch(a), batch(b)));
  if (a.size() > 1) shape.push_back(a[a.size() - 2]);
  if (b.size() > 1) shape.push_back(b.back());
  return shape;
}

// For two matrices (rank 2) or two batches of the same length (rank 3).
absl::StatusOr<Ints> StrictProductShape(const TensorType& a, const TensorType& b, int rank) {
  if (a.rank() != rank || b.rank() != rank || (rank == 3 && a.shape[0] != b.shape[0])) {
    return Invalid("expected two ", rank == 2 ? "matrices" : "batches of as many matrices",
                   ", found ", a, " and ", b);
  }
  return ProductShape(a.shape, b.shape);
}

absl::Status CheckSameDType(const TensorType& a, const TensorType& b) {
  if (a.dtype == b.dtype && a.dtype != DType::kU64) return absl::OkStatus();
  return Invalid("cannot multiply ", a.dtype, " by ", b.dtype);
}

const std::string& ParamName(Op op, const Call& call, int index) {
  return call.graph().ops()[IdOf(op)].params[index].name;
}

// Each of these arguments must be absent, or a float tensor of `shape`.
absl::Status CheckFloats(Op op, const Call& call, std::initializer_list<int> indices,
                         const Ints& shape) {
  for (const int i : indices) {
    if (call[i].is_value() && (call.type(i).shape != shape || !IsFloat(call.type(i).dtype))) {
      return Invalid("expected floats of shape ", shape, " for '", ParamName(op, call, i),
                     "', found ", call.type(i));
    }
    // The op computes in its input's precision, which is f32 for all but f64.
    const DType input =
        call.type(op == Op::kBatchNormBackward || op == Op::kLayerNormBackward ? 1 : 0).dtype;
    if (call[i].is_value() && call.type(i).dtype == DType::kF64 && input != DType::kF64) {
      return Invalid("'", ParamName(op, call, i), "' is f64, but the input is ", input);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckPresent(Op op, const Call& call, std::initializer_list<int> indices) {
  for (const int i : indices) {
    if (call[i].is_none()) return Invalid("'", ParamName(op, call, i), "' is needed here");
  }
  return absl::OkStatus();
}

absl::Status CheckScale(const TensorType& scale, const Ints& vector_shape) {
  if (scale.dtype == DType::kF32 && scale.rank() <= 2 &&
      (scale.numel() == 1 || scale.shape == vector_shape)) {
    return absl::OkStatus();
  }
  return Unimplemented("expected a scale of one f32 or f32", vector_shape, ", found ", scale);
}

// One scale for each operand, for each of its rows or columns, or for each block of the sum.
absl::Status CheckGemmScales(const TensorType& a, const TensorType& b, const TensorType& scale_a,
                             const TensorType& scale_b) {
  const bool matrices = a.rank() == 2;
  if (scale_a.dtype != DType::kE8M0 || !matrices) {
    GO_RETURN_IF_ERROR(CheckScale(scale_a, matrices ? Ints{a.shape[0], 1} : Ints{}));
    return CheckScale(scale_b, matrices ? Ints{1, b.shape[1]} : Ints{});
  }
  const int64_t blocks = a.shape[1] / kMxBlockSize;
  if (a.shape[1] % kMxBlockSize == 0 && scale_a.shape == Ints{a.shape[0], blocks} &&
      scale_b == TensorType{DType::kE8M0, {blocks, b.shape[1]}}) {
    return absl::OkStatus();
  }
  return Invalid("expected an e8m0 scale for every ", kMxBlockSize, " terms of ", a, " x ", b,
                 ", found ", scale_a, " and ", scale_b);
}

absl::Status CheckEpilogue(Op op, const Call& call, const Ints& shape) {
  const std::string& activation = call[gemm_arg::kActivation].text();
  if (activation != "none" && activation != "relu" && activation != "gelu_tanh")
    return Invalid("expected 'none', 'relu' or 'gelu_tanh', found '", activation, "'");
  if (!IsFloat(call.type(0).dtype) &&
      (call[gemm_arg::kAlpha].number() != 1 || activation != "none" ||
       call[gemm_arg::kBias].is_value() || call[gemm_arg::kAddend].is_value()))
    return Invalid("only a product of floats has an epilogue");
  GO_RETURN_IF_ERROR(CheckFloats(op, call, {gemm_arg::kBias}, {shape.back()}));
  return CheckFloats(op, call, {gemm_arg::kAddend}, shape);
}

absl::StatusOr<Ints> ChannelShape(const TensorType& input) {
  GO_RETURN_IF_ERROR(CheckFloat(input.dtype));
  if (input.rank() < 2) return Invalid("expected batch and channel dims, found ", input);
  return Ints{input.shape[1]};
}

DType DTypeOr(const Call& call, int index, DType otherwise) {
  return call[index].is_value() ? call.type(index).dtype : otherwise;
}

}  // namespace

absl::StatusOr<TensorType> RowStatistic(const TensorType& input, const Ints& normalized) {
  GO_RETURN_IF_ERROR(CheckFloat(input.dtype));
  if (normalized.empty() || normalized.size() > input.shape.size() ||
      !std::equal(normalized.rbegin(), normalized.rend(), input.shape.rbegin())) {
    return Invalid(input, " does not end in the normalized shape ", normalized);
  }
  TensorType statistic{ComputeDType(input.dtype), input.shape};
  std::fill_n(statistic.shape.rbegin(), normalized.size(), 1);
  return statistic;
}

Result Matmul(Op op, const Call& call) {
  const TensorType& a = call.type(0);
  const TensorType& b = call.type(1);
  GO_RETURN_IF_ERROR(CheckSameDType(a, b));
  GO_ASSIGN_OR_RETURN(Ints shape, op == Op::kMatmul
                                      ? ProductShape(a.shape, b.shape)
                                      : StrictProductShape(a, b, op == Op::kMm ? 2 : 3));
  return One(a.dtype, std::move(shape));
}

Result Linear(Op /*op*/, const Call& call) {
  const TensorType& weight = call.type(1);
  GO_RETURN_IF_ERROR(CheckSameDType(call.type(0), weight));
  if (weight.rank() > 2) return Invalid("expected at most 2 dims for 'weight', found ", weight);
  GO_ASSIGN_OR_RETURN(Ints shape, ProductShape(call.type(0).shape,
                                               Ints(weight.shape.rbegin(), weight.shape.rend())));
  if (call[2].is_value()) {
    GO_RETURN_IF_ERROR(CheckSameDType(call.type(2), weight));
    GO_RETURN_IF_ERROR(CheckBroadcastsTo(call.type(2).shape, shape));
  }
  return One(weight.dtype, std::move(shape));
}

Result Addmm(Op /*op*/, const Call& call) {
  GO_RETURN_IF_ERROR(CheckSameDType(call.type(1), call.type(2)));
  GO_RETURN_IF_ERROR(CheckSameDType(call.type(0), call.type(2)));
  GO_ASSIGN_OR_RETURN(Ints shape, StrictProductShape(call.type(1), call.type(2), 2));
  GO_RETURN_IF_ERROR(CheckBroadcastsTo(call.type(0).shape, shape));
  return One(call.type(0).dtype, std::move(shape));
}

Result Gemm(Op op, const Call& call) {
  const TensorType& a = call.type(0);
  const TensorType& b = call.type(1);
  if (!IsFp8(a.dtype) || !IsFp8(b.dtype)) GO_RETURN_IF_ERROR(CheckSameDType(a, b));
  GO_ASSIGN_OR_RETURN(Ints shape, StrictProductShape(a, b, a.rank() == 3 ? 3 : 2));
  if (IsFloat(a.dtype) != IsFloat(call[2].dtype()) ||
      (call[2] == DType::kF64 && a.dtype != DType::kF64)) {
    return Invalid("a product of ", a.dtype, " cannot give ", call[2]);
  }
  if (call[3].is_value() || call[4].is_value()) {
    GO_RETURN_IF_ERROR(CheckPresent(op, call, {3, 4}));
    if (!IsFp8(a.dtype)) return Invalid("only FP8 operands take scales");
    GO_RETURN_IF_ERROR(CheckGemmScales(a, b, call.type(3), call.type(4)));
  }
  GO_RETURN_IF_ERROR(CheckEpilogue(op, call, shape));
  return One(call[2].dtype(), std::move(shape));
}

Result BatchNorm(Op op, const Call& call) {
  const TensorType& input = call.type(0);
  GO_ASSIGN_OR_RETURN(const Ints channels, ChannelShape(input));
  GO_RETURN_IF_ERROR(CheckFloats(op, call, {1, 2, 3, 4}, channels));
  if (!call[5].flag() || call[3].is_value() || call[4].is_value()) {
    GO_RETURN_IF_ERROR(CheckPresent(op, call, {3, 4}));
  }
  const TensorType statistic{ComputeDType(input.dtype), channels};
  if (call[3].is_none()) return ResultTypes{input, statistic, statistic};
  return ResultTypes{input, statistic, statistic, call.type(3), call.type(4)};
}

Result BatchNormBackward(Op op, const Call& call) {
  const TensorType& input = call.type(1);
  GO_ASSIGN_OR_RETURN(const Ints channels, ChannelShape(input));
  GO_RETURN_IF_ERROR(CheckFloats(op, call, {0}, input.shape));
  const int mean = call[7].flag() ? 5 : 3;
  GO_RETURN_IF_ERROR(CheckPresent(op, call, {mean, mean + 1}));
  GO_RETURN_IF_ERROR(CheckFloats(op, call, {2, mean, mean + 1}, channels));
  const TensorType parameter{DTypeOr(call, 2, ComputeDType(input.dtype)), channels};
  return ResultTypes{input, parameter, parameter};
}

Result LayerNorm(Op op, const Call& call) {
  GO_ASSIGN_OR_RETURN(const TensorType statistic, RowStatistic(call.type(0), call[1].ints()));
  GO_RETURN_IF_ERROR(CheckFloats(op, call, {2, 3}, call[1].ints()));
  return ResultTypes{call.type(0), statistic, statistic};
}

Result LayerNormBackward(Op op, const Call& call) {
  const TensorType& input = call.type(1);
  const Ints& normalized = call[2].ints();
  GO_ASSIGN_OR_RETURN(const TensorType statistic, RowStatistic(input, normalized));
  GO_RETURN_IF_ERROR(CheckFloats(op, call, {0}, input.shape));
  GO_RETURN_IF_ERROR(CheckFloats(op, call, {3, 4}, statistic.shape));
  GO_RETURN_IF_ERROR(CheckFloats(op, call, {5, 6}, normalized));
  return ResultTypes{input,
                     {DTypeOr(call, 5, input.dtype), normalized},
                     {DTypeOr(call, 6, input.dtype), normalized}};
}

Result RmsNorm(Op op, const Call& call) {
  GO_RETURN_IF_ERROR(RowStatistic(call.type(0), call[1].ints()).status());
  GO_RETURN_IF_ERROR(CheckFloats(op, call, {2}, call[1].ints()));
  return ResultTypes{call.type(0)};
}

Result Softmax(Op /*op*/, const Call& call) {
  GO_RETURN_IF_ERROR(WrapDim(call[1].integer(), call.type(0).rank()).status());
  const DType dtype = call[2].is_none() ? call.type(0).dtype : call[2].dtype();
  GO_RETURN_IF_ERROR(CheckFloat(dtype));
  return One(dtype, call.type(0).shape);
}

}  // namespace graphopt::infer
