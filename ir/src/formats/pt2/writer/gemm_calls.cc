#include "ir/src/formats/pt2/writer/gemm_calls.h"

#include <optional>
#include <utility>
#include <vector>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/formats/formats.h"
#include "ir/internal/ops/products.h"
#include "ir/internal/sizes/size_expr.h"
#include "ir/src/formats/pt2/writer/layouts.h"

namespace graphopt::pt2 {
namespace {

// Whether _scaled_mm takes the operands on CUDA. Symbolic sizes are given the benefit of the
// doubt. Only some GPUs have block scales, each kind in a layout of its own.
bool IsScaledMm(const TensorType& a, const TensorType& b, bool block_scales) {
  const auto known = [](DType dtype) { return dtype == DType::kE4M3FN || dtype == DType::kE5M2; };
  const auto aligned = [](int64_t size) { return IsSymbolic(size) || size % 16 == 0; };
  return known(a.dtype) && known(b.dtype) &&
         (a.dtype == DType::kE4M3FN || b.dtype == DType::kE4M3FN) && b.rank() == 2 &&
         aligned(b.shape[0]) && aligned(b.shape[1]) && !block_scales;
}

// Each part of the gemm is taken out of `args_` once it is written.
class GemmWriter {
 public:
  GemmWriter(Program& program, Args args, TensorType type, bool grouped)
      : program_(program), args_(std::move(args)), type_(std::move(type)) {
    if (!Has(gemm_arg::kScaleA)) return;
    scaled_ = {{TypeOf(gemm_arg::kA), TypeOf(gemm_arg::kB)},
               {TypeOf(gemm_arg::kScaleA), TypeOf(gemm_arg::kScaleB)},
               grouped};
  }

  // _scaled_grouped_mm has no kernel on the CPU, so FP8 is multiplied in f32.
  TensorId WriteGrouped() {
    const DType given = TypeOf(gemm_arg::kA).dtype;
    const DType dtype = given == type_.dtype && !IsFp8(given) ? given : ComputeDType(given);
    std::vector<Argument> arguments;
    for (const int side : {0, 1}) {
      const int rank = TypeOf(side).rank();
      const bool scales_first = scaled_ && scaled_->scales[side].rank() == rank;
      const TensorId operand = scales_first ? Dequantized(side) : Cast(program_, Take(side), dtype);
      arguments.push_back(
          {side == 0 ? "self" : "mat2", WithStrides(program_, operand, {}, Trust::kCertain)});
    }
    if (Has(kOffsArg))
      arguments.push_back({"offs", WithStrides(program_, Take(kOffsArg), {}, Trust::kCertain)});
    const TensorId product = program_.Call("_grouped_mm.default", std::move(arguments),
                                           Fresh({dtype, type_.shape}, Trust::kGuess));
    return Cast(program_, TimesScales(product), type_.dtype);
  }

  TensorId Write() {
    TensorId value = IsScaledMm(TypeOf(gemm_arg::kA), TypeOf(gemm_arg::kB), HasBlockScales())
                         ? ScaledMm()
                         : PlainProduct();
    value = TimesScales(value);
    if (HasAlpha()) value = Pointwise("mul.Tensor", value, {"other", args_[gemm_arg::kAlpha]});
    for (const int term : {gemm_arg::kBias, gemm_arg::kAddend}) {
      if (!Has(term)) continue;
      const TensorId other = Cast(program_, Take(term), program_[value].dtype);
      value = Pointwise("add.Tensor", value, {"other", other});
    }
    const std::string& activation = args_[gemm_arg::kActivation].text();
    if (activation == "gelu_tanh")
      value = Pointwise("gelu.default", value, {"approximate", "tanh"});
    if (activation == "relu") {
      value = program_.Call("relu.default", {{"self", value}},
                            Fresh(program_[value].type(), Trust::kGuess));
    }
    return Cast(program_, value, type_.dtype);
  }

 private:
  bool Has(int index) const { return args_[index].is_value(); }
  bool HasAlpha() const { return args_[gemm_arg::kAlpha].number() != 1; }
  TensorType TypeOf(int index) const { return program_[args_[index].value()].type(); }
  TensorId Take(int index) { return std::exchange(args_[index], {}).value(); }

  bool HasBlockScales() const { return scaled_ && scaled_->Kind() != ScaleKind::kOuter; }

  // Those that are still to be written.
  TensorId TimesScales(TensorId value) {
    for (const int factor : {gemm_arg::kScaleA, gemm_arg::kScaleB}) {
      if (Has(factor)) value = Pointwise("mul.Tensor", value, {"other", Take(factor)});
    }
    return value;
  }

  bool TermsHaveResultType() const {
    const auto has_it = [&](int term) { return !Has(term) || TypeOf(term).dtype == type_.dtype; };
    return !IsFp8(type_.dtype) && has_it(gemm_arg::kBias) && has_it(gemm_arg::kAddend);
  }

  TensorId Pointwise(std::string_view op, TensorId self, Argument other) {
    return program_.Call(op, {{"self", self}, std::move(other)},
                         Fresh(program_[self].type(), Trust::kGuess));
  }

  TensorId ScaledMm() {
    const auto is_vector = [&](int index) { return Has(index) && TypeOf(index).numel() != 1; };
    // Both scales must be of one kind.
    const bool rowwise = is_vector(gemm_arg::kScaleA) || is_vector(gemm_arg::kScaleB);
    const auto scale = [&](int index, const Ints& shape) {
      if (!Has(index)) return Full(program_, {DType::kF32, {}}, 1);
      if (!rowwise) return Reshape(program_, Take(index), {});
      return WithStrides(program_, Expand(program_, Take(index), shape), {}, Trust::kCertain);
    };
    const DType dtype = TermsHaveResultType() && !HasAlpha() ? type_.dtype : DType::kF32;
    const int64_t inner = TypeOf(gemm_arg::kB).shape[0];
    std::vector<Argument> arguments = {
        {"self", WithStrides(program_, Take(gemm_arg::kA), {}, Trust::kCertain)},
        {"mat2", WithStrides(program_, Take(gemm_arg::kB), {1, inner}, Trust::kCertain)},
        {"scale_a", scale(gemm_arg::kScaleA, {type_.shape[0], 1})},
        {"scale_b", scale(gemm_arg::kScaleB, {1, type_.shape[1]})}};
    // CUDA refuses a bias with an f32 result.
    if (Has(gemm_arg::kBias) && dtype != DType::kF32)
      arguments.push_back(
          {"bias", WithStrides(program_, Take(gemm_arg::kBias), {}, Trust::kCertain)});
    arguments.push_back({"out_dtype", dtype});
    arguments.push_back({"use_fast_accum", args_[gemm_arg::kFastAccum]});
    return program_.Call("_scaled_mm.default", std::move(arguments),
                         Fresh({dtype, type_.shape}, Trust::kCertain));
  }

  // Operand 0 or 1 in f32, times its scales.
  TensorId Dequantized(int side) {
    const Ints shape = TypeOf(side).shape;
    TensorId scales = Cast(program_, Take(gemm_arg::kScaleA + side), DType::kF32);
    for (int i = 0; HasBlockScales() && i < 2; ++i) {
      const int dim = static_cast<int>(shape.size()) - 2 + i;
      const int64_t block = scaled_->Block(side)[i];
      if (block == 1) continue;
      Ints spread = program_[scales].layout.shape;
      Ints split = spread;
      split.insert(split.begin() + dim + 1, 1);
      scales = Reshape(program_, scales, split);
      split[dim + 1] = block;
      spread[dim] = Combine(SizeOp::kMul, spread[dim], block);
      scales = Reshape(program_, Expand(program_, scales, split), spread);
      if (spread[dim] != shape[dim]) scales = Slice(program_, scales, dim, 0, shape[dim]);
    }
    return Pointwise("mul.Tensor", Cast(program_, Take(side), DType::kF32), {"other", scales});
  }

  TensorId PlainProduct() {
    const DType given = TypeOf(gemm_arg::kA).dtype;
    const DType dtype = given == type_.dtype && TermsHaveResultType() ? given : ComputeDType(given);
    const bool blocks = HasBlockScales();
    const TensorId a = blocks ? Dequantized(0) : Cast(program_, Take(gemm_arg::kA), dtype);
    const TensorId b = blocks ? Dequantized(1) : Cast(program_, Take(gemm_arg::kB), dtype);
    const bool batch = type_.rank() == 3;
    ProgramTensor result = Fresh({dtype, type_.shape}, Trust::kCertain);
    const int term = Has(gemm_arg::kBias) ? gemm_arg::kBias : gemm_arg::kAddend;
    // With an alpha of zero, addmm would not look at the operands' NaNs.
    if (Has(gemm_arg::kScaleA) || (!Has(term) && !HasAlpha()) ||
        args_[gemm_arg::kAlpha].number() == 0) {
      return program_.Call(batch ? "bmm.default" : "mm.default", {{"self", a}, {"mat2", b}},
                           std::move(result));
    }
    // Alpha alone also goes here, where it acts before the product is rounded or overflows.
    const int beta = Has(term) ? 1 : 0;
    const TensorId self =
        Has(term) ? Cast(program_, Take(term), dtype) : Full(program_, {dtype, {}}, 0);
    return program_.Call(batch ? "baddbmm.default" : "addmm.default",
                         {{"self", self},
                          {batch ? "batch1" : "mat1", a},
                          {batch ? "batch2" : "mat2", b},
                          {"beta", beta},
                          {"alpha", std::exchange(args_[gemm_arg::kAlpha], 1)}},
                         std::move(result));
  }

  Program& program_;
  Args args_;
  const TensorType type_;
  std::optional<ProductTypes> scaled_;
};

}  // namespace

TensorId WriteGemm(Program& program, Op op, const Args& args, const TensorType& type) {
  GemmWriter writer(program, args, type, op == Op::kGroupedGemm);
  return op == Op::kGroupedGemm ? writer.WriteGrouped() : writer.Write();
}

bool IsWrittenWithoutFp8(const Graph& graph, NodeId node) {
  const Op op = OpOf(graph, node);
  if (op != Op::kGemm && op != Op::kGroupedGemm) return false;
  const Args args = graph.args(node);
  const Call call(graph, args);
  const bool block_scales = ScaleKindOf(op, call) > ScaleKind::kOuter;
  return IsFp8(call.type(0).dtype) &&
         (op == Op::kGroupedGemm || !IsScaledMm(call.type(0), call.type(1), block_scales));
}

}  // namespace graphopt::pt2
