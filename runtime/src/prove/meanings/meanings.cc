#include "runtime/src/prove/meanings/meanings.h"

#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/elements.h"

namespace graphopt::prove {

std::optional<Arrays> Meaning(const OpDef& def, Op op, const Objects& args) {
  switch (op) {
    case Op::kCustom:
    case Op::kRandomBits:
    case Op::kMaxExpSum:
    case Op::kLayerNormBackward: return std::nullopt;
    case Op::kQuantizeAmax:
      return Arrays{PointwiseMeaning(def, Op::kQuantize, args)[0],
                    LargestMagnitude(args[0].array())};
    case Op::kMm:
    case Op::kBmm:
    case Op::kMatmul:
    case Op::kLinear:
    case Op::kAddmm:
    case Op::kScaledMm:
    case Op::kGemm: return Arrays{ProductMeaning(op, args)};
    case Op::kBatchNorm:
    case Op::kBatchNormBackward:
    case Op::kLayerNorm:
    case Op::kRmsNorm:
    case Op::kSoftmax: return NormMeaning(op, args);
    default: break;
  }
  if (IsPrimaryOp(op) && def.pointwise) return PointwiseMeaning(def, op, args);
  if (IsPrimaryOp(op) && IsReduction(op)) return ReducingMeaning(def, op, args);
  return MovingMeaning(def, op, args);
}

Term Wide(const Array& array, const Terms& index) {
  return Cast(array->dtype, TypeTerm(DType::kF64), At(array, index));
}

Term Wide(const Object& number) { return number.CastTo(TypeTerm(DType::kF64)); }

}  // namespace graphopt::prove
