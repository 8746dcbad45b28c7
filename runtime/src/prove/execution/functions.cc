// The rule language's functions, on terms. They follow patterns/src/functions.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/support/status.h"
#include "runtime/src/check/mentions.h"
#include "runtime/src/prove/execution/execution.h"
#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/elements.h"
#include "runtime/src/prove/terms/polynomials.h"

namespace graphopt::prove {
namespace {

using Maybe = std::optional<Object>;

Term DTypeIn(const Object& object) { return object.As(Object::Kind::kDType).term; }
Object IntegerList(const std::vector<int>& items) {
  return Object::Of(Shape::Of({items.begin(), items.end()}));
}

// The Python number that has an element's value.
Object NumberOf(Term element, Term dtype) {
  const Term i64 = TypeTerm(DType::kI64);
  return {Object::Kind::kNumber,
          Cast(If(IsFloat(dtype), dtype, i64), TypeTerm(DType::kF64), element),
          If(IsFloat(dtype), TypeTerm(DType::kF32), If(Is(dtype, DType::kBool), dtype, i64))};
}

Object CastConstant(const Object& number, Term dtype) {
  if (number.is_none()) return number;
  const Scoped domain(Current().domain, {});
  Object cast = NumberOf(number.CastTo(dtype), dtype);
  cast.domain = Current().domain;
  return cast;
}

Object SplatOf(const Object& object) {
  if (object.is(Object::Kind::kUnknown)) throw OutOfReach{object.text};
  if (!object.is_array()) return object.is_number() ? object : Object();
  const Array& array = object.array();
  if (!array->source && array->place == 0) throw OutOfReach{"splat() looks behind reshaped()"};
  if (array->source && array->source->op == IdOf(Op::kSqrt))
    throw OutOfReach{"splat() looks behind a sqrt"};
  if (array->source && array->source->op != IdOf(Op::kFull)) return {};
  if ((!array->source && !Decide(IsFill(array))) || Decide(Is(array->dtype, DType::kU64)))
    return {};
  if (array->source) return CastConstant(array->source->args[1], array->dtype);
  Current().reach.met_numbers = true;
  Object number = NumberOf(FillOf(array), array->dtype);
  number.term = Cast(array->dtype, TypeTerm(DType::kF64), FillOf(array));
  if (!Current().real)
    Require(Or({Not(Is(array->dtype, DType::kI64)), Less(Math(Op::kAbs, {number.term}), 0x1p53)}));
  return number;
}

Maybe OnTypes(std::string_view name, const Objects& args) {
  const auto shape = [&](int i) -> const Shape& { return args[i].array()->shape; };
  if (name == "dtype") return Object::Of(args[0].array()->dtype);
  if (name == "shape") return Object::Of(shape(0));
  if (name == "rank") return Object::Of(shape(0).rank);
  if (name == "numel") return Object::Of(shape(0).Numel());
  if (name == "same_type")
    return Object::Of(And(
        {Equal(args[0].array()->dtype, args[1].array()->dtype), SameShape(shape(0), shape(1))}));
  for (const auto& [word, trait] : {std::pair{"is_float", Trait::kIsFloat},
                                    {"is_fp8", Trait::kIsFp8},
                                    {"bytes", Trait::kBytes},
                                    {"compute_type", Trait::kComputeType}}) {
    if (name == word) return Object::Of(Ask(trait, {DTypeIn(args[0])}));
  }
  if (name == "holds_every_value")
    return Object::Of(Ask(Trait::kHolds, {DTypeIn(args[0]), DTypeIn(args[1])}));
  if (name == "epsilon")
    return Object::Of(Arg(std::ldexp(1.0, 1 - Info(Settled(DTypeIn(args[0]))).digits)));
  if (name == "max_finite") return Object::Of(Arg(Info(Settled(DTypeIn(args[0]))).max_finite));
  if (name != "keeps_order") return std::nullopt;
  const Terms sizes = shape(0).Items();
  int last = -1;
  for (const int dim : DimsOf(args[1].items(), sizes.size())) {
    if (!sizes.empty() && !Decide(Equal(sizes[dim], 1)) && std::exchange(last, dim) > dim)
      return Object::Of(Bool(false));
  }
  return Object::Of(Bool(true));
}

Maybe OnNumbers(std::string_view name, const Objects& args, int place) {
  if (name == "splat") return SplatOf(args[0]);
  if (name == "convert" && args[0].is_array()) return std::nullopt;
  // Over the reals a cast changes nothing, but a check must still see that it rounds.
  if (name == "rounded" && Current().real && !args[0].is_none()) {
    const Term dtype = DTypeIn(args[1]);
    return NumberOf(OpaqueElement(Opaque::kCast, {dtype, args[0].AsNumber().term}), dtype);
  }
  if (name == "rounded" || name == "convert") return CastConstant(args[0], DTypeIn(args[1]));
  if (name == "raised") {
    const Scoped domain(Current().domain, {});
    const Term exponent = Wide(args[1]);
    const Term base = Wide(args[0]);
    const Term power = Current().real ? Apply(Op::kPow, kSquares, TypeTerm(DType::kF64),
                                              {base, exponent, exponent})
                                      : Math(Op::kPow, {base, exponent});
    return Object{Object::Kind::kNumber, power, TypeTerm(DType::kF32), Current().domain};
  }
  if (name != "known_equal") return std::nullopt;
  // Among symbolic sizes it may be false of equal things, so false says nothing.
  const Term equal = Equals(args[0], args[1], place);
  const bool floats = args[0].is(Object::Kind::kNumber) || args[1].is(Object::Kind::kNumber);
  return Object::Of(
      equal->is_constant() && !floats
          ? equal
          : And({Variable(Sort::kBool, place),
                 floats && !Current().real ? Or({equal, Not(Equals(args[0], args[0], place))})
                                           : equal}));
}

Maybe OnLists(std::string_view name, const Objects& args) {
  const auto pick = [](const Shape& list, Term index) {
    if (index->is_constant() && index->number < 0) {
      Require(AtMost(-index, list.rank));
      return list.FromEnd(static_cast<size_t>(-(index->number + 1)));
    }
    const Terms items = list.Items();
    if (items.empty()) throw Impossible{};
    return items[DimOf(index, items.size())];
  };
  const auto list = [&](int i) -> const Shape& { return args[i].As(Object::Kind::kInts).ints; };
  if (name == "size") return Object::Of(pick(args[0].array()->shape, args[1].integer()));
  if (name == "product") return Object::Of(list(0).Numel());
  if (name == "len")
    return Object::Of(args[0].is(Object::Kind::kArrays) ? Term(std::ssize(args[0].arrays))
                                                        : list(0).rank);
  Terms items;
  if (name == "total" && args[0].is(Object::Kind::kInts)) {
    items = args[0].items();
    return Object::Of(std::accumulate(items.begin(), items.end(), Term(0)));
  }
  if (name == "pick") {
    for (const Term index : args[1].items()) items.push_back(pick(list(0), index));
  } else if (name == "range") {
    for (int item = Fixed(args[0].integer()), end = Fixed(args[1].integer()); item < end; ++item)
      items.push_back(item);
  } else if (name == "without" || name == "positions_of") {
    const Terms all = args[0].items();
    for (int i = 0; i < std::ssize(all); ++i) {
      const auto is_here = [&](Term position) { return Decide(Equal(position, i)); };
      if (name == "without" && std::ranges::none_of(args[1].items(), is_here))
        items.push_back(all[i]);
      if (name != "without" && Decide(Equal(all[i], args[1].integer()))) items.push_back(i);
    }
  } else if (name == "with_unit_dims") {
    items = args[0].items();
    std::vector<int> dims = DimsOf(args[1].items(), items.size() + args[1].items().size());
    std::ranges::sort(dims);
    for (const int dim : dims) items.insert(items.begin() + dim, 1);
  } else {
    return std::nullopt;
  }
  return Object::Of(Shape::Of(items));
}

// False tells nothing. True means that some operands are one permute, in the whole shape, and that
// each of the others has at most one dim that is not 1.
bool CanSinkPermute(const Array& result, int place) {
  const Application& call = *result->source;
  if (!Decide(Variable(Sort::kBool, place))) return false;
  bool has_permute = false;
  for (size_t i = 0; i < call.args.size(); ++i)
    has_permute = Decide(IsPermuted(call.place, i)) || has_permute;
  Require(Bool(has_permute));
  for (size_t i = 0; i < call.args.size(); ++i) {
    const Array& operand = call.args[i].array();
    if (operand->source) {
      Require(SameShape(operand->shape, result->shape));
      continue;
    }
    const int count = static_cast<int>(operand->shape.sizes.size());
    const int long_dim =
        Choose(Current().Place(place, nullptr, static_cast<int>(i)), Current().reach.rank + 1);
    for (int dim = 0; dim < std::max(count, long_dim + 1); ++dim) {
      const Term is_one = Equal(operand->shape.FromEnd(dim), 1);
      Require(dim == long_dim && dim < Current().reach.rank ? Not(is_one) : is_one);
    }
  }
  return true;
}

Array SunkPermute(const Array& result) {
  const Application& call = *result->source;
  const auto permuted = std::ranges::find_if(
      call.args, [](const Object& arg) { return arg.array()->source != nullptr; });
  if (permuted == call.args.end()) throw OutOfReach{"sink_permute() follows no can_sink_permute()"};
  const std::vector<int> dims = *PermutationOf(Op::kPermute, permuted->array()->source->args);
  Objects operands = call.args;
  for (Object& operand : operands) {
    const Array array = operand.array();
    if (array->source) {
      operand = array->source->args[0];
    } else if (!Decide(Equal(array->shape.Numel(), 1))) {
      Terms sizes(dims.size());
      for (size_t i = 0; i < dims.size(); ++i)
        sizes[dims[i]] = array->shape.FromEnd(dims.size() - 1 - i);
      Require(Positive(array->shape.rank));
      operand = Object::Of(Reshaped(array, Shape::Of(sizes)));
    }
  }
  const Array whole = AnyPointwise(call.place, operands);
  Require(Equal(whole->shape.rank, std::ssize(dims)));
  const Shape shape =
      Shape::Of({whole->shape.sizes.end() - std::ssize(dims), whole->shape.sizes.end()});
  return Permuted(
      MakeArray({whole->dtype, shape, [=](const Terms& index) { return At(whole, index); }}), dims);
}

}  // namespace

std::optional<Object> Execution::AskProducer(std::string_view name, const Objects& args) {
  if (name != "argument" && name != "results" && name != "folded" && name != "permutation" &&
      name != "reduced_dims" && name != "kept_shape" && name != "common_type")
    return std::nullopt;
  const std::shared_ptr<const Application>& call = args[0].array()->source;
  if (!call || !call->op) throw OutOfReach{Cat(name, "() looks beyond the pattern")};
  const OpDef& def = (*registry_.ops())[call->op];
  const Op op = OpOf(call->op);
  // Folding gives the same values, as constants.
  if (name == "results" || name == "folded")
    return Object::Of(Call(call->op, call->args, call->place));
  if (name == "argument") {
    int index = def.FindParam(args[1].As(Object::Kind::kString).text);
    if (index < 0) return Object();
    // A blank stands for sizes, or for a set of dims, however they are spelled.
    if (call->args[index].is(Object::Kind::kInts) && call->args[index].text == "_")
      throw OutOfReach{"argument() looks at a list that the pattern leaves blank"};
    if (index < 2 && def.commutes != nullptr && call->args[0].is_array() &&
        call->args[1].is_array() &&
        Decide(Variable(Sort::kBool, Current().Place(call->place, &def))))
      index = 1 - index;
    return call->args[index];
  }
  if (name == "permutation") {
    const std::optional<std::vector<int>> dims = PermutationOf(op, call->args);
    if (!dims) throw Impossible{};
    return IntegerList(*dims);
  }
  if (!IsPrimaryOp(op) || op == Op::kCast || op == Op::kBitcast || op == Op::kQuantize ||
      op == Op::kDequantize)
    throw OutOfReach{Cat("the prover does not know ", name, "() of ", def.short_name)};
  if (name == "common_type" ? !def.pointwise : !IsReduction(op)) throw Impossible{};
  if (name == "common_type") return Object::Of(CommonTypeOf(def, op, call->args));
  const std::vector<int> dims = ReducedDimsOf(def, call->args);
  Terms sizes = call->args[0].array()->shape.Items();
  for (const int dim : dims) sizes[dim] = 1;
  return name == "reduced_dims" ? IntegerList(dims) : Object::Of(Shape::Of(sizes));
}

Object Execution::CallFunction(const Expr& call, const Objects& args, int place) {
  const std::string_view name = BuiltinFunctionOf(registry_, call);
  const auto unknown = [&] {
    return OutOfReach{name.empty() ? "it calls a function of yours"
                                   : Cat("the prover does not know ", name, "()")};
  };
  if (name.empty()) throw unknown();
  for (const Object& arg : args) {
    if (arg.is(Object::Kind::kUnknown)) throw OutOfReach{arg.text};
  }
  // These look at the rest of the graph, and so may give any answer.
  for (const char* const far : {"depends_on", "is_constant", "is_stored", "is_symbolic",
                                "worth_folding", "worth_joining"}) {
    if (name == far) return Object::Of(Variable(Sort::kBool, place));
  }
  if (name == "uses") return Object::Of(Variable(Sort::kInt, place));
  if (name == "is_tensor") return Object::Of(Bool(args[0].is_array()));
  if (Maybe answer = OnTypes(name, args)) return *std::move(answer);
  if (Maybe answer = OnNumbers(name, args, place)) return *std::move(answer);
  if (Maybe answer = OnLists(name, args)) return *std::move(answer);
  if (Maybe answer = AskProducer(name, args)) return *std::move(answer);
  if (name == "convert") {
    if (args[0].array()->dtype == DTypeIn(args[1])) return args[0];
    return Object::Of(Call(IdOf(Op::kCast), args, place)[0]);
  }
  if (name == "total" && !args[0].As(Object::Kind::kArrays).arrays.empty()) {
    Object total = Object::Of(args[0].arrays[0]);
    for (size_t i = 1; i < args[0].arrays.size(); ++i)
      total = Arithmetic(Expr::Kind::kAdd, {total, Object::Of(args[0].arrays[i])}, place);
    return total;
  }
  if (!name.ends_with("sink_permute") || !args[0].array()->source || args[0].array()->source->op)
    throw unknown();
  return name == "sink_permute" ? Object::Of(SunkPermute(args[0].array()))
                                : Object::Of(Bool(CanSinkPermute(args[0].array(), place)));
}

}  // namespace graphopt::prove
