#include "runtime/src/prove/terms/polynomials.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/elements.h"
#include "runtime/src/prove/terms/machine.h"

namespace graphopt::prove {
namespace {

// A few roundings of an f64.
constexpr long double kCloseness = 0x1p-48L;

// Adding 2^63 rounds to an integer, far faster than a conversion does.
bool IsWholeNumber(long double x) {
  return std::fabs(x) <= 0x1p63L && (std::fabs(x) + 0x1p63L) - 0x1p63L == std::fabs(x);
}

long double Snapped(long double x) {
  if (IsWholeNumber(x)) return x + 0.0L;
  const long double slack = std::fabs(x) * kCloseness;
  if (std::fabs(x - std::nearbyint(x)) <= slack && std::fabs(x) < 0x1p32L) return std::nearbyint(x);
  std::set<long double>& known = Current().coefficients;
  const auto near = known.lower_bound(std::fabs(x) - slack);
  if (near != known.end() && *near <= std::fabs(x) + slack) return std::copysign(*near, x);
  known.insert(std::fabs(x));
  return x;
}

// Sorts the items, adds the weights of equal ones, and drops those that cancel.
void Collect(Weighted& items) {
  std::ranges::sort(items, {}, [](const auto& item) { return item.first->id; });
  size_t kept = 0;
  for (size_t i = 0; i < items.size();) {
    const Term term = items[i].first;
    long double total = 0;
    long double inexact = 0;
    for (; i < items.size() && items[i].first == term; ++i) {
      total += items[i].second;
      if (!IsWholeNumber(items[i].second)) inexact = std::max(inexact, std::fabs(items[i].second));
    }
    if (std::fabs(total) > inexact * kCloseness) items[kept++] = {term, Snapped(total)};
  }
  items.resize(kept);
}

Term Gathered(Kind kind, const Weighted& items) {
  Node node{kind, Sort::kInt};
  node.weights.reserve(items.size());
  for (const auto& [term, weight] : items) {
    node.args.push_back(term);
    node.weights.push_back(weight);
    if (term->sort != Sort::kInt || !IsWholeNumber(weight) ||
        (kind == Kind::kProduct && weight < 0))
      node.sort = Sort::kReal;
  }
  return Make(std::move(node));
}

Weighted PartsOf(Term term) {
  Weighted parts;
  for (size_t i = 0; i < term->args.size(); ++i)
    parts.emplace_back(term->args[i], term->weights[i]);
  return parts;
}

bool IsKnownPositive(Term polynomial) {
  return Current().known != nullptr &&
         Make({Kind::kPositive, Sort::kBool, 0, {polynomial}}) == Bool(true);
}

bool IsPositive(Term a) {
  switch (a->kind) {
    case Kind::kConstant: return a->number > 0;
    case Kind::kSum: return IsNonNegative(a) && std::ranges::any_of(a->args, IsPositive);
    case Kind::kProduct: return std::ranges::all_of(a->args, IsPositive);
    case Kind::kFunction: return static_cast<Op>(a->tag) == Op::kExp || IsKnownPositive(a);
    case Kind::kIf: return (IsPositive(a->args[1]) && IsPositive(a->args[2])) || IsKnownPositive(a);
    default: return IsKnownPositive(a);
  }
}

// The monomial divided by another, if that leaves no negative exponent.
std::optional<Term> Divided(Term monomial, Term divisor) {
  Weighted factors = FactorsOf(monomial);
  for (const auto& [atom, exponent] : FactorsOf(divisor)) {
    const auto own = std::ranges::find(factors, atom, &Weighted::value_type::first);
    if (own == factors.end() || own->second < exponent) return std::nullopt;
    own->second -= exponent;
  }
  return ProductOf(std::move(factors));
}

// q and r with a = q * divisor + r, where the divisor has one monomial.
std::pair<Term, Term> Division(Term a, Term divisor) {
  const auto [unit, scale] = MonomialsOf(divisor)[0];
  Weighted quotient;
  Weighted rest;
  for (const auto& [monomial, weight] : MonomialsOf(a)) {
    const std::optional<Term> part = Divided(monomial, unit);
    part&& IsWholeNumber(weight / scale) ? quotient.emplace_back(*part, weight / scale)
                                         : rest.emplace_back(monomial, weight);
  }
  return {SumOf(std::move(quotient)), SumOf(std::move(rest))};
}

// Whether `a` is from 0 up to `limit` wherever its coordinates are within their extents.
bool IsBelow(Term a, Term limit) {
  if (!IsNonNegative(a)) return false;
  Term most = 0;
  for (const auto& [monomial, weight] : MonomialsOf(a)) {
    Term product = Number(weight);
    for (const auto& [atom, exponent] : FactorsOf(monomial)) {
      const bool coordinate = atom->is(Kind::kIndex) || atom->is(Kind::kBound);
      product = product * Power(coordinate ? atom->args[0] - 1 : atom, static_cast<int>(exponent));
    }
    most = most + product;
  }
  return IsNonNegative(limit - 1 - most);
}

// If `a` is a multiple of one kIf plus a constant, its condition and its value in each branch.
std::optional<std::array<Term, 3>> Branches(Term a) {
  const Weighted monomials = MonomialsOf(a);
  const auto [choice, weight] = monomials.back();
  if (!choice->is(Kind::kIf) || monomials.size() > (monomials[0].first == 1 ? 2 : 1))
    return std::nullopt;
  const Term rest = Plus(a, choice, -weight);
  return {
      {choice->args[0], Plus(rest, choice->args[1], weight), Plus(rest, choice->args[2], weight)}};
}

template <typename F>
Term OfEachFactor(Term monomial, const F& condition) {
  Terms all;
  for (const auto& [atom, exponent] : FactorsOf(monomial)) all.push_back(condition(atom));
  return And(all);
}

bool IsProductOfSizes(Term monomial) {
  return monomial->is(Kind::kProduct) && monomial->sort == Sort::kInt &&
         std::ranges::all_of(monomial->args, IsNonNegative);
}

Term Exponential(Term a) {
  Weighted factors;
  Term scale = 1;
  for (const auto& [monomial, weight] : MonomialsOf(a)) {
    const bool whole = IsWholeNumber(weight) && std::fabs(weight) <= 64;
    const Term part = whole ? monomial : Plus(0, monomial, std::fabs(weight));
    if (monomial == 1) {
      scale = Number(std::exp(weight));
    } else {
      factors.emplace_back(Make({Kind::kFunction, Sort::kReal, static_cast<int>(Op::kExp), {part}}),
                           whole ? weight : std::copysign(1.0L, weight));
    }
  }
  return scale * ProductOf(std::move(factors));
}

}  // namespace

Weighted MonomialsOf(Term polynomial) {
  if (polynomial->is(Kind::kSum)) return PartsOf(polynomial);
  if (!polynomial->is_constant()) return {{polynomial, 1}};
  return polynomial->number == 0 ? Weighted{} : Weighted{{1, polynomial->number}};
}

Weighted FactorsOf(Term monomial) {
  if (monomial->is(Kind::kProduct)) return PartsOf(monomial);
  return monomial == 1 ? Weighted{} : Weighted{{monomial, 1}};
}

Term SumOf(Weighted monomials) {
  Collect(monomials);
  if (monomials.empty()) return 0;
  if (monomials.size() == 1 && monomials[0].first == 1) return Number(monomials[0].second);
  if (monomials.size() == 1 && monomials[0].second == 1) return monomials[0].first;
  return Gathered(Kind::kSum, monomials);
}

Term ProductOf(Weighted factors) {
  Collect(factors);
  if (factors.empty()) return 1;
  return factors.size() == 1 && factors[0].second == 1 ? factors[0].first
                                                       : Gathered(Kind::kProduct, factors);
}

Term Number(long double value) {
  if (!std::isfinite(value)) throw OutOfReach{"an infinity or a NaN is no real number"};
  return Make({Kind::kConstant,
               IsWholeNumber(Snapped(value)) ? Sort::kInt : Sort::kReal,
               0,
               {},
               Snapped(value)});
}

Term Plus(Term a, Term b, long double weight) {
  if (b == 0) return a;
  Weighted monomials = MonomialsOf(a);
  for (const auto& [monomial, own] : MonomialsOf(b)) monomials.emplace_back(monomial, own * weight);
  return SumOf(std::move(monomials));
}

Term Times(Term a, Term b) {
  if (a == 1 || b == 1) return a == 1 ? b : a;
  Weighted monomials;
  for (const auto& [left, left_weight] : MonomialsOf(a)) {
    for (const auto& [right, right_weight] : MonomialsOf(b)) {
      Weighted factors = FactorsOf(left);
      for (const auto& factor : FactorsOf(right)) factors.push_back(factor);
      monomials.emplace_back(ProductOf(std::move(factors)), left_weight * right_weight);
    }
  }
  return SumOf(std::move(monomials));
}

Term Power(Term a, int exponent) {
  if (exponent < 0) return Power(Inverse(a), -exponent);
  Term power = 1;
  for (int i = 0; i < exponent; ++i) power = Times(power, a);
  return power;
}

Term Inverse(Term a) {
  if (a == 0) {
    Current().domain.push_back(Bool(false));
    return a;
  }
  const Weighted monomials = MonomialsOf(a);
  const long double scale = monomials[0].second;
  const Term unit = Plus(0, a, 1 / scale);
  if (monomials.size() > 1) {
    Current().domain.push_back(Not(Zero(unit)));
    return Plus(0, ProductOf({{Make({Kind::kWhole, Sort::kReal, 0, {unit}}), -1}}), 1 / scale);
  }
  Term inverse = Number(1 / scale);
  for (const auto& [atom, exponent] : FactorsOf(unit)) {
    if (exponent > 0) Current().domain.push_back(Not(Zero(atom)));
    inverse = inverse * (atom->is(Kind::kWhole) ? Power(atom->args[0], static_cast<int>(-exponent))
                                                : ProductOf({{atom, -exponent}}));
  }
  return inverse;
}

Term Quotient(Term a, Term divisor) {
  // Nothing reads an element of an empty tensor.
  if (divisor == 1 || divisor == 0 || a == 0) return a;
  if (a->is_constant() && divisor->is_constant())
    return Number(std::floor(a->number / divisor->number));
  if (IsBelow(a, divisor)) return 0;
  if (const Weighted parts = MonomialsOf(divisor); parts.size() == 1) {
    if (const auto [whole, rest] = Division(a, divisor); whole != 0)
      return whole + Quotient(rest, divisor);
    Weighted factors = FactorsOf(parts[0].first);
    if (parts[0].second > 1) factors.emplace_back(Number(parts[0].second), 1);
    for (const auto& [factor, exponent] : factors) {
      if (const auto [whole, rest] = Division(a, factor); whole != 0 && IsBelow(rest, factor))
        return Quotient(whole, Division(divisor, factor).first);
    }
  }
  for (const auto& [inner, weight] : MonomialsOf(a)) {
    if (inner->is(Kind::kQuotient) && weight == 1 && a->size < 200 &&
        std::ranges::count_if(
            MonomialsOf(a), [](const auto& part) { return part.first->is(Kind::kQuotient); }) == 1)
      return Quotient((a - inner) * inner->args[1] + inner->args[0], divisor * inner->args[1]);
  }
  return Make({Kind::kQuotient, Sort::kInt, 0, {a, divisor}});
}

Term Larger(Term a, Term b) {
  if (a == b || a == 0 || b == 0) return a == 0 ? b : a;
  if (a->is_constant() && b->is_constant()) return a->number > b->number ? a : b;
  for (const auto& [outer, inner] : {std::pair(a, b), std::pair(b, a)}) {
    if (outer->is(Kind::kLarger) && std::ranges::count(outer->args, inner) > 0) return outer;
  }
  return Make({Kind::kLarger, Sort::kInt, 0, {std::min(a, b), std::max(a, b)}});
}

Term Function(Op op, const Terms& args) {
  const Term a = args[0];
  if (op == Op::kExp) return Exponential(a);
  if (std::ranges::all_of(args, [](Term arg) { return arg->is_constant(); }))
    return Number(EvaluateFloatOp(op, a->number, args.back()->number));
  if (const int parity = ParityOf(op); parity != 0 && MonomialsOf(a).back().second < 0)
    return parity * Function(op, {-a});
  const Term result = Make({Kind::kFunction, Sort::kReal, static_cast<int>(op), args});
  if (op == Op::kSqrt) Current().domain.push_back(Not(Positive(-a)));
  if (op == Op::kLog) Current().domain.push_back(Positive(a));
  // These have a domain too, which only the same call on the other side is known to respect.
  for (const Op partial :
       {Op::kPow, Op::kAsin, Op::kAcos, Op::kAcosh, Op::kAtanh, Op::kFmod, Op::kLgamma}) {
    if (op == partial)
      Current().domain.push_back(
          Zero(OpaqueElement(Opaque::kOutsideDomain, {TypeTerm(DType::kBool), result})));
  }
  return result;
}

bool IsNonNegative(Term a) {
  switch (a->kind) {
    case Kind::kConstant: return a->number >= 0;
    case Kind::kIndex:
    case Kind::kBound:
    case Kind::kLarger: return true;
    case Kind::kVariable:
      if (static_cast<Role>(a->tag) == Role::kSize || static_cast<Role>(a->tag) == Role::kRank)
        return true;
      break;
    case Kind::kSum:
      return std::ranges::all_of(a->weights, [](long double weight) { return weight > 0; }) &&
             std::ranges::all_of(a->args, IsNonNegative);
    case Kind::kProduct:
      return std::ranges::all_of(FactorsOf(a), [](const auto& factor) {
        return std::fmod(factor.second, 2) == 0 || IsNonNegative(factor.first);
      });
    case Kind::kWhole:
    case Kind::kQuotient: return IsNonNegative(a->args[0]);
    case Kind::kIf:
      if (IsNonNegative(a->args[1]) && IsNonNegative(a->args[2])) return true;
      break;
    default: break;
  }
  return IsPositive(a) || (a->sort == Sort::kInt && IsKnownPositive(a + 1));
}

Term Zero(Term a) {
  if (a->is_constant()) return Bool(a->number == 0);
  Weighted monomials = MonomialsOf(a);
  const long double lead = monomials.back().second;
  if (const long double scale =
          a->sort == Sort::kInt && monomials.size() > 1 ? std::copysign(1.0L, lead) : lead;
      scale != 1)
    return Zero(Plus(0, a, 1 / scale));
  if (IsPositive(a)) return Bool(false);
  if (a->sort != Sort::kInt) return Make({Kind::kZero, Sort::kBool, 0, {a}});
  if (const auto branches = Branches(a))
    return If((*branches)[0], Zero((*branches)[1]), Zero((*branches)[2]));
  if (a->is(Kind::kLarger)) return And({Zero(a->args[0]), Zero(a->args[1])});
  if (IsProductOfSizes(a) || (a->is(Kind::kVariable) && static_cast<Role>(a->tag) == Role::kSize))
    return Not(Positive(a));
  if (monomials.size() == 2 && monomials[0].second == -monomials[1].second) {
    const Term left = monomials[0].first;
    const Term right = monomials[1].first;
    if (left == 1 && IsProductOfSizes(right))
      return OfEachFactor(right, [](Term size) { return Zero(size - 1); });
    for (const auto& [atom, exponent] : FactorsOf(left)) {
      if (const std::optional<Term> rest = Divided(right, atom); rest && IsPositive(atom))
        return Zero(*Divided(left, atom) - *rest);
    }
  }
  return Make({Kind::kZero, Sort::kBool, 0, {a}});
}

Term Positive(Term a) {
  if (a->is_constant()) return Bool(a->number > 0);
  const long double lead = MonomialsOf(a).back().second;
  if (a->sort == Sort::kInt && lead < 0) return Not(Positive(1 - a));
  if (IsPositive(a)) return Bool(true);
  if (a->sort != Sort::kInt) {
    if (IsNonNegative(-a)) return Bool(false);
    return Make({Kind::kPositive, Sort::kBool, 0, {Plus(0, a, 1 / std::fabs(lead))}});
  }
  if (const auto branches = Branches(a);
      branches && (*branches)[1]->is_constant() && (*branches)[2]->is_constant())
    return If((*branches)[0], Positive((*branches)[1]), Positive((*branches)[2]));
  if (lead != 1 && MonomialsOf(a).size() == 1) return Positive(Plus(0, a, 1 / lead));
  if (IsProductOfSizes(a)) return OfEachFactor(a, Positive);
  if (a->is(Kind::kLarger) || (a->is(Kind::kVariable) && static_cast<Role>(a->tag) == Role::kRank))
    return Not(Zero(a));
  return Make({Kind::kPositive, Sort::kBool, 0, {a}});
}

}  // namespace graphopt::prove
