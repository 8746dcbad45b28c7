// Fits each graphopt.grouped_gemm to a device.
#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "runtime/src/plan/block_scales.h"
#include "runtime/src/plan/gemms.h"

namespace graphopt {
namespace {

class GroupLegalizer {
 public:
  GroupLegalizer(Graph& graph, NodeId node, Target& target, Fallbacks& fallbacks)
      : graph_(graph),
        node_(node),
        target_(target),
        fallbacks_(fallbacks),
        add_(graph, node),
        args_(graph.args(node)),
        dtype_(args_[gemm_arg::kOutDType].dtype()) {}

  absl::Status Run() {
    const ValueId old = graph_.result(node_);
    const TensorType type = graph_.type(old);
    const GroupCut cut = CutOf(TypeOf(0).rank(), TypeOf(1).rank());
    if (cut == GroupCut::kColumns) SwapOperands();
    GO_RETURN_IF_ERROR(add_.status());
    if (cut != GroupCut::kNone) CheckOffsets(TypeOf(0).shape[cut == GroupCut::kSum ? 1 : 0]);
    ValueId result;
    if (type.numel() == 0 || TypeOf(0).numel() == 0 || TypeOf(1).numel() == 0) {
      result = add_(Op::kFull, {type.shape, 0, type.dtype});
    } else {
      result = Multiply();
      if (cut == GroupCut::kColumns) result = Transposed(add_, result, 2);
    }
    GO_RETURN_IF_ERROR(add_.status());
    graph_.SetName(result, std::string(graph_.name(old)));
    graph_.ReplaceUses(old, result);
    graph_.Erase(node_);
    return absl::OkStatus();
  }

 private:
  ValueId Value(int index) const { return args_[index].value(); }
  TensorType TypeOf(int index) const { return graph_.type(Value(index)); }
  bool IsScaled() const { return args_[gemm_arg::kScaleA].is_value(); }
  ValueId Range(int64_t size, const Ints& shape) {
    return add_(Op::kReshape, {add_(Op::kArange, {0, size}), shape});
  }

  void SwapOperands() {
    for (const int first : {gemm_arg::kA, gemm_arg::kScaleA}) {
      if (args_[first].is_none()) continue;
      std::swap(args_[first], args_[first + 1]);
      for (const int i : {first, first + 1})
        args_[i] = Transposed(add_, Value(i), TypeOf(i).rank());
    }
  }

  void CheckOffsets(int64_t size) {
    const auto check = [&](ValueId ok) {
      args_[kOffsArg] = add_(Op::kCheck, {Value(kOffsArg), ok, std::string(kBadOffsets)});
    };
    const ValueId offs = add_(Op::kCast, {Value(kOffsArg), DType::kI64});
    // One before the first is the first again.
    const ValueId groups = add_(Op::kArange, {0, TypeOf(kOffsArg).numel()});
    const ValueId before = add_(Op::kTake, {Value(kOffsArg), add_(Op::kSub, {groups, 1})});
    const ValueId least = add_(Op::kClamp, {add_(Op::kCast, {before, DType::kI64}), 0});
    check(add_(Op::kBitwiseAnd, {add_(Op::kGe, {offs, least}), add_(Op::kLe, {offs, size})}));
  }

  // Gives the product if the target takes it as it is now, and else notes why not.
  ValueId TryWhole() {
    const ValueId whole = add_(Op::kGroupedGemm, args_);
    if (!whole) return {};
    gemm_ = PreferredGemm(graph_, graph_.producer(whole));
    refusal_ = target_.Ask(gemm_).reason;
    if (refusal_.empty()) return whole;
    graph_.Erase(graph_.producer(whole));
    return {};
  }

  ValueId Multiply() {
    if (const ValueId whole = TryWhole(); whole || !add_.status().ok()) return whole;
    std::string note = Cat(gemm_.a.dtype, " x ", gemm_.b.dtype, " in groups");
    if (gemm_.ScalesInsideSum()) {
      const DType wide = gemm_.scaling == Gemm::Scaling::kMx ? DType::kBF16 : DType::kF32;
      const ProductTypes types = TypesOfProduct(Op::kGroupedGemm, Call(graph_, args_));
      for (const int side : {0, 1}) {
        args_[side] = Dequantized(add_, args_, types, side, wide);
        args_[gemm_arg::kScaleA + side] = {};
      }
      Append(note, " is dequantized to ", wide);
      const std::string reason = refusal_;
      if (const ValueId whole = TryWhole(); whole || !add_.status().ok()) {
        if (whole) fallbacks_[graph_.producer(whole)] = Cat(note, ": ", reason);
        return whole;
      }
      note += ", and";
    }
    note_ = Cat(note, " runs as a batched product",
                gemm_.cut == GroupCut::kNone ? "" : " of padded groups", ": ", refusal_);
    const ValueId result = gemm_.cut == GroupCut::kRows ? ByChunksOfRows()
                           : gemm_.cut == GroupCut::kSum
                               ? Scaled(ByChunksOfTerms())
                               : Scaled(Batched(Value(0), Value(1), WideResult()));
    return add_(Op::kCast, {result, dtype_});
  }

  DType WideResult() const { return ComputeDType(gemm_.a.dtype); }

  ValueId Batched(ValueId a, ValueId b, DType dtype) {
    const ValueId product = add_(Op::kGemm, {a, b, dtype, Arg(), Arg(), gemm_.fast_accum});
    if (product) fallbacks_[graph_.producer(product)] = note_;
    return product;
  }

  // With the smaller scale first, nothing overflows unless the result does.
  ValueId Scaled(ValueId product) {
    if (!IsScaled()) return product;
    for (const Op pick : {Op::kMinimum, Op::kMaximum}) {
      const ValueId scale = add_(pick, {Value(gemm_arg::kScaleA), Value(gemm_arg::kScaleB)});
      product = add_(Op::kMul, {product, scale});
    }
    return product;
  }

  // Chunks of about a mean group's size at most double the work, whatever the groups are.
  AlignedGroups Align(int64_t size) {
    constexpr int64_t kLeastChunk = 16;
    const auto mean = static_cast<uint64_t>(size / gemm_.batch);
    chunk_ = std::max(kLeastChunk, static_cast<int64_t>(std::bit_floor(mean)));
    chunks_ = size / chunk_ + std::min(size, gemm_.batch);
    return AlignGroups(std::ref(add_), Value(kOffsArg), {gemm_.batch, chunk_, chunks_, false});
  }

  // Of `source`, seen as rows of `width` elements. The result has a last dim more than `positions`.
  ValueId RowsAt(ValueId source, ValueId positions, int64_t width) {
    const ValueId starts = add_(Op::kUnsqueeze, {add_(Op::kMul, {positions, width}), -1});
    return add_(Op::kTake, {source, add_(Op::kAdd, {starts, add_(Op::kArange, {0, width})})});
  }

  ValueId ZeroUnless(ValueId mask, ValueId rows, DType dtype) {
    const ValueId zero = add_(Op::kFull, {Ints{1}, 0, dtype});
    return add_(Op::kWhere, {add_(Op::kUnsqueeze, {mask, -1}), rows, zero});
  }

  ValueId ByChunksOfRows() {
    const auto [m, n, k] = std::array{gemm_.m, gemm_.n, gemm_.k};
    const AlignedGroups aligned = Align(m);
    const ValueId weights = RowsAt(Transposed(add_, Value(1), 3), aligned.owners, n * k);
    const DType dtype = IsScaled() ? WideResult() : dtype_;
    const ValueId products =
        Batched(RowsAt(Value(0), aligned.sources, k),
                Transposed(add_, add_(Op::kReshape, {weights, Ints{chunks_, n, k}}), 3), dtype);
    const ValueId passed =
        add_(Op::kLe, {add_(Op::kCast, {Value(kOffsArg), DType::kI64}), Range(m, {m, 1})});
    const ValueId groups = add_(Op::kSum, {add_(Op::kCast, {passed, DType::kI64}), Ints{1}});
    const ValueId positions =
        add_(Op::kAdd, {add_(Op::kArange, {0, m}), add_(Op::kTake, {aligned.shifts, groups})});
    if (IsScaled()) args_[gemm_arg::kScaleB] = RowsAt(Value(gemm_arg::kScaleB), groups, n);
    return ZeroUnless(add_(Op::kLt, {groups, gemm_.batch}), Scaled(RowsAt(products, positions, n)),
                      dtype);
  }

  ValueId ByChunksOfTerms() {
    const auto [m, n] = std::pair(gemm_.m, gemm_.n);
    const AlignedGroups aligned = Align(gemm_.k);
    const auto terms = [&](ValueId source, int64_t width, DType dtype) {
      return ZeroUnless(aligned.filled, RowsAt(source, aligned.sources, width), dtype);
    };
    const ValueId products =
        Batched(Transposed(add_, terms(Transposed(add_, Value(0), 2), m, gemm_.a.dtype), 3),
                terms(Value(1), n, gemm_.b.dtype), WideResult());
    const ValueId sums = add_(
        Op::kPut, {add_(Op::kFull, {Ints{gemm_.batch, m * n}, 0, WideResult()}), aligned.owners,
                   add_(Op::kReshape, {products, Ints{chunks_, m * n}}), "sum"});
    return add_(Op::kReshape, {sums, Ints{gemm_.batch, m, n}});
  }

  Graph& graph_;
  const NodeId node_;
  Target& target_;
  Fallbacks& fallbacks_;
  NodeWriter add_;
  Args args_;
  const DType dtype_;
  // What the target was last asked, and its answer.
  Gemm gemm_;
  std::string refusal_;
  std::string note_;
  int64_t chunk_ = 0;
  int64_t chunks_ = 0;
};

}  // namespace

absl::Status LegalizeGroupedGemms(Graph& graph, Target& target, Fallbacks& fallbacks) {
  for (const NodeId node : graph.nodes()) {
    if (OpOf(graph, node) == Op::kGroupedGemm)
      GO_RETURN_IF_ERROR(GroupLegalizer(graph, node, target, fallbacks).Run());
  }
  return absl::OkStatus();
}

}  // namespace graphopt
