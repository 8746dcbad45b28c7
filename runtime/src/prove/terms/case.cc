#include "runtime/src/prove/terms/case.h"

#include <algorithm>
#include <cmath>

#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/polynomials.h"

namespace graphopt::prove {
namespace {

thread_local Case* current_case = nullptr;

Term AtomOf(Term fact) { return fact->is(Kind::kNot) ? fact->args[0] : fact; }
bool Mentions(Term term, Term variable) {
  return std::ranges::binary_search(VariablesOf(term), variable);
}
bool IsAboutDTypes(Term fact) { return (fact->has & (kDTypes | kValues)) == kDTypes; }

// A variable and its value, if the fact says that much.
std::pair<Term, Term> Solution(Term fact) {
  const Term atom = AtomOf(fact);
  if (atom->is(Kind::kVariable)) return {atom, Bool(atom == fact)};
  if (fact->is(Kind::kTrait) && static_cast<Trait>(fact->tag) == Trait::kSame) {
    for (const int side : {1, 0}) {
      const Term other = fact->args[1 - side];
      if (fact->args[side]->is(Kind::kVariable) && !Mentions(other, fact->args[side]))
        return {fact->args[side], other};
    }
  }
  if (atom != fact && atom->is(Kind::kPositive) && atom->args[0]->is(Kind::kVariable) &&
      static_cast<Role>(atom->args[0]->tag) == Role::kSize)
    return {atom->args[0], 0};
  if (!fact->is(Kind::kZero) || fact->indices != 0 || (fact->has & kDTypes) != 0) return {};
  std::pair<Term, Term> best;
  int best_merit = -1;
  for (const auto& [variable, weight] : MonomialsOf(fact->args[0])) {
    if (!variable->is(Kind::kVariable)) continue;
    const Term value = Plus(variable, fact->args[0], -1 / weight);
    if (Mentions(value, variable) || (variable->sort == Sort::kInt && value->sort != Sort::kInt))
      continue;
    const auto role = static_cast<Role>(variable->tag);
    // A free integer goes first, and a size only for what is no less plainly a size.
    const int merit = role == Role::kFree || role == Role::kElement ? 2
                      : IsNonNegative(value)                        ? 1
                                                                    : -2;
    if (merit < best_merit) continue;
    best = {variable, value};
    best_merit = merit;
  }
  return best;
}

// A promoted dtype or a broadcast size, and the simpler one that the fact says it is.
std::pair<Term, Term> Shortcut(Term fact) {
  if (fact->is(Kind::kTrait) && static_cast<Trait>(fact->tag) == Trait::kSame) {
    const auto [simple, complex] =
        std::ranges::minmax({fact->args[0], fact->args[1]}, {}, [](Term one) { return one->size; });
    return complex->size > simple->size ? std::pair(complex, simple) : std::pair<Term, Term>();
  }
  if (!fact->is(Kind::kZero) || fact->has != kSizes || fact->indices != 0) return {};
  const Term difference = fact->args[0];
  const auto parts = MonomialsOf(difference);
  const auto [choice, weight] =
      std::ranges::max(parts, {}, [](const auto& part) { return part.first->size; });
  if (!choice->is(Kind::kIf) || parts.size() != 2 || std::fabs(weight) != 1) return {};
  return {choice, Plus(choice, difference, -weight)};
}

// Whether it is the size that two others broadcast to, and the case knows that they do.
bool IsBroadcastSize(Term size) {
  if (!size->is(Kind::kIf) || size->sort != Sort::kInt) return false;
  const Term a = size->args[2];
  const Term b = size->args[1];
  return size->args[0] == Equal(a, 1) && Or({Equal(a, 1), Equal(b, 1), Equal(a, b)}) == Bool(true);
}

// What follows from a fact on products of sizes, which Z3 is slow to see.
Term Consequence(Term fact) {
  const Term inner = fact->args.empty() ? fact : fact->args[0];
  if (fact->is(Kind::kPositive) && IsBroadcastSize(inner))
    return And({Positive(inner->args[1]), Positive(inner->args[2])});
  if (!fact->is(Kind::kZero) || inner->sort != Sort::kInt || !inner->is(Kind::kSum) ||
      inner->args.size() != 2 || inner->weights[0] != -inner->weights[1])
    return Bool(true);
  Terms all;
  for (const int side : {0, 1}) {
    const Term product = inner->args[side];
    const Term other = inner->args[1 - side];
    if (Positive(product) != Bool(true)) continue;
    all.push_back(Positive(other));
    // A broadcast that adds no element changes no size.
    for (const auto& [operand, adds_dims] :
         {std::pair{1, false}, {2, false}, {1, true}, {2, true}}) {
      TermMap unbroadcast;
      Terms unchanged;
      for (const auto& [size, exponent] : FactorsOf(product)) {
        const bool is_added = adds_dims && std::ranges::count(FactorsOf(other), size,
                                                              &Weighted::value_type::first) == 0;
        const Term least = IsBroadcastSize(size) ? size->args[operand] : is_added ? 1 : size;
        if (least == size) continue;
        unbroadcast[size] = least;
        unchanged.push_back(Equal(size, least));
      }
      const bool are_sizes = std::ranges::all_of(
          FactorsOf(product), [](const auto& factor) { return IsNonNegative(factor.first); });
      if (!unchanged.empty() && are_sizes &&
          Equal(Substitute(product, unbroadcast), other) == Bool(true))
        all.push_back(And(unchanged));
    }
  }
  return And(all);
}

}  // namespace

Case::Entered::Entered(Case& entered)
    : case_(current_case, &entered), known_(Current().known, &entered.known_) {}

Case& CurrentCase() { return *current_case; }

Case Case::With(Term fact) const {
  Case grown = *this;
  grown.pending_ = fact;
  grown.decided_.push_back(fact);
  ++grown.depth_;
  grown.only_asking = false;
  return grown;
}

bool Case::Solve(Term fact) {
  const auto [variable, value] = Solution(fact);
  if (!variable) return false;
  const bool is_size =
      variable->sort == Sort::kInt && static_cast<Role>(variable->tag) != Role::kFree;
  const Term in_range = is_size                          ? AtMost(0, value)
                        : variable->sort == Sort::kDType ? Not(Equal(value, InvalidDType()))
                                                         : Bool(true);
  known_[variable] = value;
  solved_.push_back(variable);
  has_new_values_ = true;
  Add(in_range);
  return true;
}

void Case::Add(Term fact) {
  if (has_new_values_) fact = Simplify(fact);
  if (fact == Bool(false)) throw Impossible{};
  if (fact == Bool(true)) return;
  has_grown_ = true;
  if (fact->is(Kind::kAnd)) {
    for (const Term part : fact->args) Add(part);
    return;
  }
  if (Solve(fact)) return;
  const auto [entry, is_new] = known_.try_emplace(AtomOf(fact), Bool(AtomOf(fact) == fact));
  if (entry->second != Bool(AtomOf(fact) == fact)) throw Impossible{};
  if (!is_new) return;
  facts_.push_back(fact);
  if (const auto [choice, size] = Shortcut(fact); choice) {
    known_[choice] = size;
    has_new_values_ = true;
  }
}

void Case::Normalize() {
  has_new_values_ = true;
  if (pending_) Add(std::exchange(pending_, {}));
  constexpr int kMostRounds = 8;
  bool changed = true;
  for (int round = 0; changed && round < kMostRounds; ++round) {
    has_new_values_ = changed = false;
    const Terms old = facts_;
    facts_.clear();
    for (const Term fact : old) {
      known_.erase(AtomOf(fact));
      if (const Term choice = Shortcut(fact).first) known_.erase(choice);
      const Term simpler = Simplify(fact);
      const size_t solved = solved_.size();
      Add(simpler);
      changed = changed || (simpler != fact && simpler != Bool(true)) || solved_.size() > solved;
    }
    const size_t count = facts_.size();
    for (size_t i = 0; i < count; ++i) Add(Consequence(facts_[i]));
    changed = changed || facts_.size() > count;
  }
  for (const Term variable : solved_) {
    const Term value = Simplify(known_[variable]);
    known_[variable] = value;
  }
  has_grown_ = has_new_values_ = false;
  if (!Allows(Bool(true))) throw Impossible{};
}

bool Case::Allows(Term condition) const {
  const Scoped knowing_nothing(Current().known, nullptr);
  Terms about_dtypes;
  std::ranges::copy_if(facts_, std::back_inserter(about_dtypes), IsAboutDTypes);
  if (!condition->is_constant()) about_dtypes = Related(about_dtypes, {condition}, kDTypes);
  about_dtypes.push_back(condition);
  return Satisfiable(And(about_dtypes));
}

void Require(Term condition) {
  if (condition == Bool(true)) return;
  if (!current_case->only_asking) return current_case->Add(condition);
  if (!Decide(condition)) throw Impossible{};
}

bool Decide(Term condition) {
  if (condition->is_constant()) return condition->number != 0;
  const Case& own = *current_case;
  if (std::ranges::count(own.decided_, condition) > 0) return true;
  if (std::ranges::count(own.decided_, Not(condition)) > 0) return false;
  const Term simpler = own.has_grown_ ? Simplify(condition) : condition;
  if (simpler->is_constant()) return simpler->number != 0;
  if (IsAboutDTypes(simpler)) {
    if (!own.Allows(Not(simpler))) return true;
    if (!own.Allows(simpler)) return false;
  }
  throw Split({condition, Not(condition)});
}

int Settled(Term integer, int least, int most) {
  if (!integer->is_constant()) integer = Simplify(integer);
  if (integer->is_constant()) {
    if (integer->number < least || integer->number > most) throw Impossible{};
    return static_cast<int>(integer->number);
  }
  if (integer->is(Kind::kLarger)) {
    const int first = Settled(integer->args[0], 0, most);
    return Settled(std::max(first, Settled(integer->args[1], 0, most)), least, most);
  }
  Require(And({AtMost(least, integer), AtMost(integer, most)}));
  if (integer->is(Kind::kIf))
    return Settled(integer->args[Decide(integer->args[0]) ? 1 : 2], least, most);
  if (!integer->is(Kind::kVariable)) {
    while (least < most && !Decide(Equal(integer, least))) ++least;
    return least;
  }
  Terms alternatives;
  for (int value = least; value <= most; ++value) {
    if (const Term fact = Equal(integer, value); fact != Bool(false)) alternatives.push_back(fact);
  }
  throw Split{std::move(alternatives)};
}

DType Settled(Term dtype) {
  dtype = Simplify(dtype);
  if (dtype->is_constant()) return DTypeOf(dtype);
  Terms alternatives;
  for (const Term value : ValuesOf(dtype)) {
    const Term fact = Equal(dtype, value);
    if (fact == Bool(true)) return DTypeOf(value);
    if (current_case->Allows(fact)) alternatives.push_back(fact);
  }
  throw Split{std::move(alternatives)};
}

int Choose(int place, int count) {
  const Term choice = Variable(Sort::kInt, place);
  if (choice->is_constant() || count == 1) return count == 1 ? 0 : static_cast<int>(choice->number);
  Terms alternatives;
  for (int value = 0; value < count; ++value) alternatives.push_back(Equal(choice, value));
  throw Split{std::move(alternatives)};
}

}  // namespace graphopt::prove
