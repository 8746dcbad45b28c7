#include "patterns/src/fp8/delayed.h"

#include <cfloat>
#include <cmath>

#include "graphopt/ir/sizes.h"
#include "ir/internal/core/dtypes.h"
#include "patterns/internal/fp8_products.h"

namespace graphopt {
namespace fp8 {
namespace {

// A hint may be this many times too small. That moves normally distributed values by 2e-5, beside
// e4m3's own error of 3e-2.
constexpr double kMostSlack = 16;

ValueId PowerOfTwoBelow(Builder& add, ValueId value) {
  constexpr int kExponentBits = 0x7F800000;
  const ValueId bits = add(Op::kBitcast, {value, DType::kI32});
  return add(Op::kBitcast, {add(Op::kBitwiseAnd, {bits, kExponentBits}), DType::kF32});
}

}  // namespace

ValueId FittedScale(Builder& add, ValueId amax, ValueId limit) {
  ValueId scale = add(Op::kDiv, {limit, amax});
  // Its reciprocal is a normal number too.
  scale = PowerOfTwoBelow(add, add(Op::kClamp, {scale, FLT_MIN, 1 / FLT_MIN}));
  return add(Op::kWhere, {add(Op::kLe, {amax, FLT_MAX}), scale, NAN});
}

HintedScale CheckHint(Builder& add, ValueId hint, ValueId amax, DType dtype) {
  const double limit = Info(dtype).max_finite;
  const ValueId fitted = FittedScale(add, amax, add.Number(limit));
  // Stored state may hold any number.
  hint = PowerOfTwoBelow(add, hint);
  const ValueId fits = add(Op::kLe, {add(Op::kMul, {amax, hint}), limit});
  const ValueId fills = add(Op::kGe, {add(Op::kMul, {hint, kMostSlack}), fitted});
  // Any scale serves a tensor of zeros, if it has a reciprocal.
  const ValueId is_moot = add(Op::kBitwiseAnd, {add(Op::kEq, {amax, 0}), add(Op::kGt, {hint, 0})});
  const ValueId suits = add(Op::kBitwiseAnd, {fits, add(Op::kBitwiseOr, {fills, is_moot})});
  const ValueId scale = add(Op::kWhere, {suits, hint, fitted});
  return {scale, add(Op::kWhere, {add(Op::kEq, {scale, hint}), hint, scale})};
}

History Advanced(Builder& add, const History& old, const Ints& shape, ValueId amax, ValueId limit,
                 const Fp8Options& options) {
  Ints kept = shape;
  --kept.back();
  const ValueId amaxes =
      kept.back() == 0 ? amax : add(Op::kCat, {std::vector{amax, add.Crop(old.amaxes, kept)}, -1});
  // A hint for more than this would fail as soon as the amax fell a little.
  const ValueId most = add(Op::kMul, {amax, kMostSlack / 2});
  ValueId largest = amax;
  if (options.amax_algorithm == Fp8Options::AmaxAlgorithm::kMax) {
    // After a spike, every step would otherwise cast twice until that had left the history.
    const ValueId counts = add(Op::kLe, {amaxes, most});
    largest = add(Op::kAmax, {add(Op::kWhere, {counts, amaxes, 0.0}), Ints{-1}, true});
  }
  if (options.margin > 0)
    largest = add(Op::kMinimum, {add(Op::kMul, {largest, std::ldexp(1.0, options.margin)}), most});
  const ValueId tells =
      add(Op::kBitwiseAnd, {add(Op::kGt, {largest, 0}), add(Op::kLe, {largest, FLT_MAX})});
  return {add(Op::kWhere, {tells, FittedScale(add, largest, limit), old.hint}), amaxes};
}

}  // namespace fp8

absl::StatusOr<Graph> Fp8HistoryStep(const Fp8Options& options) {
  GO_ASSIGN_OR_RETURN(const int64_t casts, SizeOf(Symbol{"casts", 1, INT32_MAX, 2}));
  const Ints shape = {casts, options.history_length};
  Graph graph;
  std::vector<ValueId> inputs;
  for (const char* name : {"hints", "histories", "amaxes", "limits"}) {
    const TensorType type{DType::kF32, inputs.size() == 1 ? shape : Ints{casts, 1}};
    GO_ASSIGN_OR_RETURN(inputs.emplace_back(), graph.AddInput(std::string(name), type));
  }
  fp8::Builder add(graph, {}, "");
  const auto [hints, histories] =
      fp8::Advanced(add, {inputs[0], inputs[1]}, shape, inputs[2], inputs[3], options);
  GO_RETURN_IF_ERROR(add.status());
  graph.AddOutput({hints});
  graph.AddOutput({histories});
  return graph;
}

}  // namespace graphopt
