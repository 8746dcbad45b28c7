// The most general arguments, for the names and the blanks of a pattern.
#include <algorithm>

#include "ir/internal/support/status.h"
#include "runtime/src/check/mentions.h"
#include "runtime/src/prove/execution/execution.h"
#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/elements.h"
#include "runtime/src/prove/terms/machine.h"

namespace graphopt::prove {
namespace {

// The unknowns of one place. Sizes and items follow.
enum Part : uint8_t { kAbsent, kForm, kLength, kType, kKind, kValue, kFill, kFirstItem };

int PartOf(int place, int part) { return Current().Place(place, nullptr, part); }

Shape UnknownList(int place, Role role) {
  const int most = Current().reach.rank;
  Shape list{Variable(Sort::kInt, PartOf(place, kLength), Role::kRank), {}};
  Require(AtMost(list.rank, most));
  const int length = list.rank->is_constant() ? static_cast<int>(list.rank->number) : most;
  for (int dim = length; dim-- > 0;) {
    const Term item =
        list.sizes.emplace_back(Variable(Sort::kInt, PartOf(place, kFirstItem + dim), role));
    if (!list.rank->is_constant()) Require(Or({Less(dim, list.rank), Equal(item, 1)}));
  }
  return list;
}

std::string UnknownString(const Param& param, int place) {
  std::vector<std::string> choices;
  if (param.name == "approximate") choices = {"none", "tanh"};
  if (param.name == "activation") choices = {"none", "relu", "gelu_tanh"};
  if (choices.empty()) throw OutOfReach{Cat("'", param.name, "' may be any string")};
  return choices[Choose(PartOf(place, kForm), static_cast<int>(choices.size()))];
}

}  // namespace

Term IsFill(const Array& unknown) { return Variable(Sort::kBool, PartOf(unknown->place, kFill)); }
Term FillOf(const Array& unknown) { return Element(unknown->place, unknown->dtype); }

Array UnknownArray(int place, const std::string& name) {
  const Term dtype = Variable(Sort::kDType, PartOf(place, kType));
  const bool is_fill = Variable(Sort::kBool, PartOf(place, kFill)) == Bool(true);
  return MakeArray({.dtype = dtype,
                    .shape = UnknownList(place, Role::kSize),
                    .element =
                        [=](const Terms& index) {
                          return is_fill ? Element(place, dtype) : Read(place, dtype, index);
                        },
                    .place = place,
                    .name = name});
}

Object OfAnyKind(const Object& number, int place) {
  Object any = number.AsNumber();
  const Term kind = any.number_kind = Variable(Sort::kDType, PartOf(place, kKind));
  Term is_integer = Bool(true);
  Term is_bool = Bool(true);
  if (Current().real && any.term->is_constant()) {
    is_integer = Bool(any.term->sort == Sort::kInt);
    is_bool = Bool(any.term == 0 || any.term == 1);
  } else if (!Current().real) {
    const auto is = [&](Term other) { return Compare(Comparison::kIdentical, any.term, other); };
    is_integer = And({is(Math(Op::kTrunc, {any.term})), Not(is(-0.0)),
                      Less(Math(Op::kAbs, {any.term}), 0x1p53)});
    is_bool = Or({is(0.0), is(1.0)});
  }
  Require(Or({Is(kind, DType::kF32), Is(kind, DType::kI64), Is(kind, DType::kBool)}));
  Require(And(
      {Or({Not(Is(kind, DType::kI64)), is_integer}), Or({Not(Is(kind, DType::kBool)), is_bool})}));
  return any;
}

Object Unknown(const Param& param, int place, const std::string& name) {
  using enum Param::Kind;
  if (param.optional && Choose(PartOf(place, kAbsent), 2) == 0) return {};
  const int value = PartOf(place, kValue);
  const auto number = [&] {
    return Object{Object::Kind::kNumber, Element(value, TypeTerm(DType::kF64)),
                  TypeTerm(DType::kF32)};
  };
  switch (param.kind) {
    case kOperand:
      if (Choose(PartOf(place, kForm), 2) == 0) return Object::Of(UnknownArray(place, name));
      [[fallthrough]];
    case kScalar: Current().reach.met_numbers = true; return OfAnyKind(number(), place);
    case kTensor: return Object::Of(UnknownArray(place, name));
    case kTensors: {
      Arrays items;
      Current().reach.met_lists = true;
      for (int i = Choose(PartOf(place, kLength), Current().reach.items + 1); i > 0; --i)
        items.push_back(UnknownArray(PartOf(place, kFirstItem + i), name));
      return Object::Of(std::move(items));
    }
    case kFloat: return number();
    case kInt: return Object::Of(Variable(Sort::kInt, value));
    case kBool: return Object::Of(Variable(Sort::kBool, value));
    case kDType: return Object::Of(Variable(Sort::kDType, value));
    case kInts:
    case kBools: {
      Object list = Object::Of(
          UnknownList(place, name.empty() && NamesShape(param) ? Role::kSize : Role::kFree));
      list.text = name.empty() ? "_" : "";
      return list;
    }
    case kString: break;
  }
  return {.kind = Object::Kind::kString, .text = UnknownString(param, place)};
}

Term IsPermuted(int place, size_t operand) {
  return Variable(Sort::kBool,
                  PartOf(PartOf(place, kFirstItem + static_cast<int>(operand)), kForm));
}

Objects UnknownOperands(int place) {
  constexpr int kMostOperands = 3;
  Current().reach.met_any_op = true;
  Objects operands;
  for (int i = 0, count = 1 + Choose(PartOf(place, kForm), kMostOperands); i < count; ++i) {
    Array operand = UnknownArray(PartOf(place, kFirstItem + i), "");
    if (IsPermuted(place, i) == Bool(true)) {
      const auto call = std::make_shared<const Application>(Application{
          IdOf(Op::kPermute),
          {Object::Of(operand), Object::Of(UnknownList(PartOf(place, kValue), Role::kFree))}});
      operand = ResultsOf({Permuted(operand, *PermutationOf(Op::kPermute, call->args))}, call)[0];
    }
    operands.push_back(Object::Of(operand));
  }
  return operands;
}

}  // namespace graphopt::prove
