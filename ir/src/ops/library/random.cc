#include "ir/src/ops/library/random.h"

#include <cmath>
#include <map>

#include "ir/src/ops/library/math_checks.h"

namespace graphopt {
namespace {

struct Forms {
  OpId pure;
  OpId drawing;
  int probability;  // the positions of these arguments
  int train;        // or -1
};

const Forms* FormsOf(OpId op) {
  static const auto* const kForms = [] {
    const OpTable& ops = *OpTable::Builtin();
    auto* all = new std::map<OpId, Forms>;
    for (OpId id = IdOf(Op::kFirstLibraryOp); id.index < ops.size(); ++id.index) {
      const OpDef& def = ops[id];
      const int train = def.FindParam("train");
      const int probability = def.FindParam(train < 0 ? "dropout_p" : "p");
      if (def.pure || probability < 0) continue;
      // When they draw nothing, all kinds of dropout are the same.
      const OpId named = ops.Find(def.name);
      const Forms forms{named == id ? ops.Find("dropout") : named, id, probability, train};
      all->emplace(id, forms);
      all->emplace(named, forms);
    }
    return all;
  }();
  const auto found = kForms->find(op);
  return found == kForms->end() ? nullptr : &found->second;
}

bool Draws(const Arg& probability, const Arg& train) {
  return probability.number() > 0 && train != false;
}

}  // namespace

OpId FormOfCall(OpId op, const Args& args) {
  const Forms* forms = IsLibraryOp(OpOf(op)) ? FormsOf(op) : nullptr;
  if (forms == nullptr) return op;
  return Draws(args[forms->probability], forms->train < 0 ? Arg() : args[forms->train])
             ? forms->drawing
             : forms->pure;
}

OpId FormWithoutDraws(OpId op) {
  const Forms* forms = FormsOf(op);
  return forms == nullptr ? op : forms->pure;
}

OpId FormWithDraws(OpId op) {
  const Forms* forms = FormsOf(op);
  return forms == nullptr ? OpId{} : forms->drawing;
}

namespace infer {
namespace {

// `like` is a tensor or a list of sizes.
TensorType TypeLike(const Call& call, int like, int dtype, DType usual) {
  TensorType type = call[like].is_value() ? call.type(like) : TensorType{usual, call[like].ints()};
  type.dtype = DTypeOr(call[dtype], type.dtype);
  return type;
}

// PyTorch may draw into more types, so a file with one keeps its call as an unknown op.
absl::Status CannotDraw(DType dtype) { return Unimplemented("cannot draw numbers of ", dtype); }

Result OneNumber(const TensorType& type) {
  if (!CheckArithmetic(type.dtype).ok()) return CannotDraw(type.dtype);
  GO_RETURN_IF_ERROR(CheckType(type));
  return ResultTypes{type};
}

Result OneReal(const TensorType& type) {
  return IsFloat(type.dtype) ? OneNumber(type) : CannotDraw(type.dtype);
}

absl::Status CheckDeviation(const Arg& deviation) {
  if (deviation.is_value() || deviation.number() >= 0) return absl::OkStatus();
  return Invalid("expected a deviation of at least 0, found ", deviation);
}

Result IntegersIn(const TensorType& type, int64_t low, int64_t high) {
  if (low >= high) return Invalid("expected a range, found ", low, " to ", high);
  if (low < 0 && high > INT64_MAX + low) return Unimplemented("the range is beyond 2^63");
  for (const int64_t end : {low, high - 1}) {
    const Arg held = CastNumber(end, type.dtype);
    if (IsFloat(type.dtype) ? held.number() != static_cast<double>(end) : held.integer() != end)
      return Unimplemented(type.dtype, " does not hold ", end);
  }
  return OneNumber(type);
}

}  // namespace

absl::Status CheckProbability(const Arg& p) {
  if (p.number() >= 0 && p.number() <= 1) return absl::OkStatus();
  return Invalid("expected a probability, found ", p);
}

Result Dropout(Op /*op*/, const Call& call) {
  GO_RETURN_IF_ERROR(CheckProbability(call[1]));
  return Draws(call[1], call[2]) ? OneReal(call.type(0)) : ResultTypes{call.type(0)};
}

Result FeatureDropout(Op op, const Call& call) {
  if (Draws(call[1], call[2]) && call.type(0).rank() < 2)
    return Invalid("expected a batch and channels, found ", call.type(0));
  return Dropout(op, call);
}

Result NativeDropout(Op op, const Call& call) {
  GO_ASSIGN_OR_RETURN(ResultTypes types, Dropout(op, call));
  types.push_back({DType::kBool, call.type(0).shape});
  return types;
}

Result RandomReals(Op /*op*/, const Call& call) { return OneReal(call.type(0)); }

Result Bernoulli(Op /*op*/, const Call& call) {
  const TensorType& self = call.type(0);
  if (!call[1].is_value()) {
    GO_RETURN_IF_ERROR(CheckProbability(call[1]));
    return OneNumber(self);
  }
  GO_RETURN_IF_ERROR(CheckReal(call.type(1).dtype));
  GO_ASSIGN_OR_RETURN(const Ints shape, BroadcastShapes(self.shape, call.type(1).shape));
  if (shape != self.shape) return Invalid("cannot broadcast ", call.type(1), " to ", self);
  return OneNumber(self);
}

Result RandomOfSize(Op /*op*/, const Call& call) {
  return OneReal(TypeLike(call, 0, 1, DType::kF32));
}

Result Uniform(Op /*op*/, const Call& call) {
  const double width = call[2].number() - call[1].number();
  if (!(width >= 0) || std::isinf(width))
    return Invalid("expected a range, found ", call[1], " to ", call[2]);
  return OneReal(call.type(0));
}

Result Normal(Op op, const Call& call) {
  if (!call[0].is_value() && !call[1].is_value()) return Invalid("expected a tensor");
  GO_RETURN_IF_ERROR(CheckDeviation(call[1]));
  GO_ASSIGN_OR_RETURN(TensorType type, ElementwiseType(op, call));
  type.dtype = call.type(call[0].is_value() ? 0 : 1).dtype;
  return OneReal(type);
}

Result NormalOfSize(Op /*op*/, const Call& call) {
  GO_RETURN_IF_ERROR(CheckDeviation(call[1]));
  return OneReal(TypeLike(call, 2, 3, DType::kF32));
}

Result NormalLike(Op /*op*/, const Call& call) {
  GO_RETURN_IF_ERROR(CheckDeviation(call[2]));
  return OneReal(call.type(0));
}

Result Exponential(Op /*op*/, const Call& call) {
  if (!(call[1].number() > 0)) return Invalid("expected a rate above 0, found ", call[1]);
  return OneReal(call.type(0));
}

Result RandomIntegers(Op /*op*/, const Call& call) {
  return IntegersIn(TypeLike(call, 2, 3, DType::kI64), call[0].integer(), call[1].integer());
}

Result RandomIntegersLike(Op /*op*/, const Call& call) {
  return IntegersIn(TypeLike(call, 0, 3, DType::kI64), call[1].integer(), call[2].integer());
}

Result RandomPermutation(Op /*op*/, const Call& call) {
  const TensorType type{DTypeOr(call[1], DType::kI64), {call[0].integer()}};
  return call[0].integer() > 0 ? IntegersIn(type, 0, call[0].integer()) : OneNumber(type);
}

}  // namespace infer
}  // namespace graphopt
