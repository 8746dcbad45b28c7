// Type inference for matrix products.
#include <algorithm>

#include "ir/internal/ops/products.h"
#include "ir/internal/support/status.h"
#include "ir/src/ops/infer.h"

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

// `groups` is the number of those of a grouped product.
bool HasFittingScales(const ProductTypes& types, int side, int64_t groups) {
  const TensorType& operand = types.operands[side];
  const TensorType& scale = types.scales[side];
  const ScaleKind kind = types.Kind();
  if (scale.dtype != (kind == ScaleKind::kMx ? DType::kE8M0 : DType::kF32)) return false;
  if (!types.grouped && kind == ScaleKind::kOuter && scale.numel() == 1) return scale.rank() <= 2;
  if (!types.grouped && operand.rank() == 3) return false;
  Ints shape = operand.shape;
  int64_t& lines = shape[shape.size() - 2 + side];
  int64_t& terms = shape[shape.size() - 1 - side];
  if (kind == ScaleKind::kOuter) {
    terms = 1;
    if (types.grouped && types.operands[0].rank() + types.operands[1].rank() == 4)
      shape.insert(shape.begin(), groups);
    return scale.shape == shape;
  }
  const int64_t block = kind == ScaleKind::kMx ? kMxBlockSize : kBlockwiseSide;
  if (kind == ScaleKind::kMx && terms % block != 0) return false;
  terms = (terms + block - 1) / block;
  if (scale.shape == shape) return true;
  lines = (lines + block - 1) / block;
  return kind == ScaleKind::kBlockwise && scale.shape == shape;
}

// Of a gemm or a grouped one.
absl::Status CheckDTypesAndScales(Op op, const Call& call, int64_t groups) {
  const TensorType& a = call.type(0);
  const TensorType& b = call.type(1);
  if (!IsFp8(a.dtype) || !IsFp8(b.dtype)) GO_RETURN_IF_ERROR(CheckSameDType(a, b));
  if (IsFloat(a.dtype) != IsFloat(call[2].dtype()) ||
      (call[2] == DType::kF64 && a.dtype != DType::kF64)) {
    return Invalid("a product of ", a.dtype, " cannot give ", call[2]);
  }
  if (call[3].is_none() && call[4].is_none()) return absl::OkStatus();
  GO_RETURN_IF_ERROR(CheckPresent(op, call, {3, 4}));
  if (!IsFp8(a.dtype)) return Invalid("only FP8 operands take scales");
  const ProductTypes types = TypesOfProduct(op, call);
  if (HasFittingScales(types, 0, groups) && HasFittingScales(types, 1, groups))
    return absl::OkStatus();
  if (types.Kind() == ScaleKind::kMx) {
    return Invalid("expected an e8m0 scale for every ", kMxBlockSize, " terms of ", a, " x ", b,
                   ", found ", types.scales[0], " and ", types.scales[1]);
  }
  return Unimplemented("expected f32 scales for ", types.grouped ? "" : "the whole, ",
                       "the rows and columns, or blocks of ", kBlockwiseSide, " of ", a, " x ", b,
                       ", found ", types.scales[0], " and ", types.scales[1]);
}

struct GroupedShape {
  int64_t groups;
  Ints shape;
};

absl::StatusOr<GroupedShape> ShapeOfGroups(const Call& call, int offs_index) {
  const TensorType& a = call.type(0);
  const TensorType& b = call.type(1);
  if (std::min(a.rank(), b.rank()) < 2 || std::max(a.rank(), b.rank()) > 3 ||
      a.shape.back() != b.shape[b.rank() - 2])
    return Invalid("cannot multiply ", a, " by ", b, " in groups");
  GO_RETURN_IF_ERROR(CheckFloat(a.dtype));
  const GroupCut cut = CutOf(a.rank(), b.rank());
  if (call[offs_index].is_value() == (cut == GroupCut::kNone))
    return Invalid("expected 'offs' just if an operand has two dims");
  const TensorType& counted = cut == GroupCut::kNone ? a : call.type(offs_index);
  if (cut != GroupCut::kNone && (counted.dtype != DType::kI32 || counted.rank() != 1))
    return Invalid("expected a vector of i32 for 'offs', found ", counted);
  GroupedShape result{counted.shape[0], {a.shape[a.rank() - 2], b.shape.back()}};
  for (const TensorType* operand : {&a, &b}) {
    if (operand->rank() == 3 && operand->shape[0] != result.groups)
      return Invalid("expected a matrix for each of ", result.groups, " groups, found ", *operand);
  }
  if (a.rank() == b.rank()) result.shape.insert(result.shape.begin(), result.groups);
  return result;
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

}  // namespace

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
  GO_ASSIGN_OR_RETURN(Ints shape, StrictProductShape(a, call.type(1), a.rank() == 3 ? 3 : 2));
  GO_RETURN_IF_ERROR(CheckDTypesAndScales(op, call, 1));
  GO_RETURN_IF_ERROR(CheckEpilogue(op, call, shape));
  return One(call[2].dtype(), std::move(shape));
}

Result GroupedGemm(Op op, const Call& call) {
  GO_ASSIGN_OR_RETURN(GroupedShape result, ShapeOfGroups(call, kOffsArg));
  GO_RETURN_IF_ERROR(CheckDTypesAndScales(op, call, result.groups));
  return One(call[2].dtype(), std::move(result.shape));
}

Result GroupedMm(Op /*op*/, const Call& call) {
  const DType dtype = call.type(0).dtype;
  GO_ASSIGN_OR_RETURN(GroupedShape result, ShapeOfGroups(call, 2));
  GO_RETURN_IF_ERROR(CheckSameDType(call.type(0), call.type(1)));
  if (call[3].is_value()) return Invalid("a grouped product takes no bias");
  if (IsByteFloat(dtype) || DTypeOr(call[4], dtype) != dtype)
    return Invalid("a grouped product of ", dtype, " cannot give ", DTypeOr(call[4], dtype));
  return One(dtype, std::move(result.shape));
}

Result ScaledGroupedMm(Op /*op*/, const Call& call) {
  GO_ASSIGN_OR_RETURN(GroupedShape result, ShapeOfGroups(call, 4));
  if (call[5].is_value() || call[6].is_value())
    return Invalid("a grouped product takes no bias, and no scale for its result");
  const bool cuts_sum = call.type(0).rank() + call.type(1).rank() == 4;
  for (const int side : {0, 1}) {
    const TensorType& operand = call.type(side);
    if (!IsFp8(operand.dtype)) return Invalid("expected FP8, found ", operand);
    const int64_t lines = operand.shape[operand.rank() - 2 + side];
    const TensorType scale{DType::kF32, operand.rank() == 3 ? Ints{result.groups, lines}
                                        : cuts_sum          ? Ints{Product({result.groups, lines})}
                                                            : Ints{lines}};
    if (call.type(2 + side) != scale)
      return Unimplemented("expected the rowwise scales ", scale, ", found ", call.type(2 + side));
  }
  const DType dtype = DTypeOr(call[7], DType::kBF16);
  if (dtype != DType::kBF16) return Invalid("a grouped product of FP8 gives bf16, not ", dtype);
  return One(dtype, std::move(result.shape));
}

}  // namespace graphopt::infer
