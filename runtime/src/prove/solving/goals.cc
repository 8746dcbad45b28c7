#include "runtime/src/prove/solving/goals.h"

#include <algorithm>
#include <map>

#include "runtime/src/prove/terms/case.h"
#include "runtime/src/prove/terms/elements.h"

namespace graphopt::prove {
namespace {

// Calls `visit` once for each part, and goes inside those for which it gives true.
template <typename F>
void ForEachPart(const Terms& roots, const F& visit) {
  absl::flat_hash_set<Term> seen;
  for (std::vector<Term> pending(roots.rbegin(), roots.rend()); !pending.empty();) {
    const Term term = pending.back();
    pending.pop_back();
    if (term->has != 0 && seen.insert(term).second && visit(term))
      pending.insert(pending.end(), term->args.rbegin(), term->args.rend());
  }
}

// Which conditions on sizes to split on: those that choose between pieces of a tensor, also those
// that choose how an element is cast, and also those that choose a coordinate.
enum class Choices : uint8_t { kOfPieces, kOfCasts, kOfCoordinates };

void SplitOn(Choices choices, const Terms& roots) {
  ForEachPart(roots, [&](Term term) {
    if (term->is(Kind::kIf) && term->args[0]->has == kSizes && term->sort != Sort::kDType &&
        (choices > Choices::kOfPieces || term->args[0]->indices != 0))
      Decide(choices == Choices::kOfCoordinates ? Conjuncts(term->args[0])[0] : term->args[0]);
    const bool is_coordinate =
        term->is(Kind::kRead) || term->is(Kind::kIndex) || term->is(Kind::kBound) ||
        (term->is(Kind::kOpaque) && static_cast<Opaque>(term->tag) == Opaque::kSize);
    return choices == Choices::kOfCoordinates || !is_coordinate;
  });
}

Terms BoundsIn(Term term) {
  Terms bounds;
  std::ranges::copy_if(VariablesOf(term), std::back_inserter(bounds),
                       [](Term one) { return one->is(Kind::kBound); });
  return bounds;
}

}  // namespace

Terms FactsOn(uint8_t any, uint8_t none) {
  Terms facts;
  std::ranges::copy_if(CurrentCase().facts(), std::back_inserter(facts), [&](Term fact) {
    return (fact->has & any) != 0 && (fact->has & none) == 0;
  });
  return facts;
}

Solution GoalProver::SolveSizes(const Terms& conditions) {
  Solution solution = Solve(z3_, Theory::kLinear, conditions);
  if (!solution.is_none()) solution = Solve(z3_, Theory::kIntegers, conditions);
  if (solution.is_none()) methods_.insert("Z3 on sizes");
  return solution;
}

bool GoalProver::SameInteger(Term a, Term b) {
  const Term differ = Not(Equal(a, b));
  if (differ->is_constant()) return differ->number == 0;
  Terms conditions = Related(FactsOn(kSizes, kDTypes | kValues), {differ}, kSizes);
  conditions.push_back(differ);
  const Solution solution = SolveSizes(conditions);
  gave_up_ = gave_up_ || solution.kind == Answer::Kind::kUnknown;
  if (!solution.is_none()) unmerged_.push_back(differ);
  return solution.is_none();
}

// Spells alike the extents, and then the reads, that are the same in this case.
void GoalProver::MergeCoordinates(Term& a, Term& b) {
  for (const Kind kind : {Kind::kBound, Kind::kRead}) {
    Terms found;
    ForEachPart({a, b}, [&](Term term) {
      const Term part = kind == Kind::kBound && term->is(kind) ? term->args[0] : term;
      if (term->is(kind) && std::ranges::count(found, part) == 0) found.push_back(part);
      return true;
    });
    std::ranges::stable_sort(
        found, {}, [](Term term) { return std::pair(BoundsIn(term).size(), term->size); });
    const auto same = [&](Term kept, Term other) {
      if (kind == Kind::kBound) return SameInteger(kept, other);
      // What holds of a bound coordinate holds only where it is bound.
      return kept->number == other->number &&
             std::ranges::includes(BoundsIn(other), BoundsIn(kept)) &&
             std::equal(kept->args.begin() + 1, kept->args.end(), other->args.begin() + 1,
                        [&](Term x, Term y) { return SameInteger(x, y); });
    };
    Terms kept;
    TermMap merged;
    for (const Term term : found) {
      const auto twin = std::ranges::find_if(kept, [&](Term one) { return same(one, term); });
      twin == kept.end() ? kept.push_back(term) : void(merged[term] = *twin);
    }
    a = Substitute(a, merged);
    b = Substitute(b, merged);
    if (kind == Kind::kBound) unmerged_.clear();
    if (a == b) return;
  }
}

std::optional<Doubt> GoalProver::ProveBits(Term a, Term b) {
  // Without their coordinates, the goals of many cases are one.
  TermMap numbered;
  ForEachPart({a, b}, [&](Term term) {
    if (!term->is(Kind::kRead)) return !term->is(Kind::kReduce);
    const Term number = std::ssize(numbered);
    numbered[term] = Read(static_cast<int>(term->number), term->args[0], {-1, number});
    return false;
  });
  const auto prove = [&](bool thorough) {
    return bits_.ProveSame(FactsOn(kDTypes | kValues, 0), Substitute(a, numbered),
                           Substitute(b, numbered), thorough);
  };
  if (!prove(false) || !HasSizes()) return std::nullopt;
  SplitOn(Choices::kOfCasts, {a, b});
  return prove(true);
}

std::optional<Doubt> GoalProver::ProveReal(Term claim, const Terms& given,
                                           std::string_view failure) {
  if (claim == Bool(true) || std::ranges::count(given, claim) > 0) return std::nullopt;
  Terms facts = FactsOn(kAnything, 0);
  // A read mentions its dtype, and is a variable all the same.
  facts.erase(
      std::remove_if(facts.begin(), facts.end(),
                     [](Term fact) { return (fact->has & (kDTypes | kValues)) == kDTypes; }),
      facts.end());
  facts.insert(facts.end(), given.begin(), given.end());
  Solution solution;
  for (const uint8_t kinds : {uint8_t{kValues}, uint8_t{kValues | kSizes}}) {
    Terms conditions = claim->is_constant() ? facts : Related(facts, {claim}, kinds);
    conditions.push_back(Not(claim));
    solution = Solve(z3_, Theory::kReals, conditions, true);
    if (!solution.is_none()) continue;
    methods_.insert("Z3 on reals");
    return std::nullopt;
  }
  return Doubt{
      std::string(solution.kind == Answer::Kind::kSome ? failure : "Z3 gave up on the reals"),
      {},
      solution.values};
}

bool GoalProver::HasSizes() {
  Terms facts = FactsOn(kSizes, kDTypes | kValues);
  while (!facts.empty()) {
    const Terms related = Related(facts, {facts[0]}, kSizes);
    if (SolveSizes(related).is_none()) return false;
    facts.erase(std::remove_if(facts.begin(), facts.end(),
                               [&](Term fact) { return std::ranges::count(related, fact) > 0; }),
                facts.end());
  }
  return true;
}

bool GoalProver::IsPossible() {
  if (!HasSizes()) return false;
  if (FactsOn(kValues, 0).empty()) return true;
  return Current().real ? ProveReal(Bool(false), {}, "").has_value()
                        : !bits_.Contradict(FactsOn(kDTypes | kValues, 0));
}

std::optional<Doubt> GoalProver::Prove(Term a, Term b, const Terms& given, const Terms& needed) {
  unmerged_.clear();
  gave_up_ = false;
  std::optional<Doubt> doubt;
  if (a != b) {
    SplitOn(Current().real ? Choices::kOfCasts : Choices::kOfPieces, {a, b});
    // An empty sum is zero, and the sizes of one that is not empty can be cancelled.
    ForEachPart({a, b}, [](Term term) {
      if (term->is(Kind::kBound)) Decide(Less(0, term->args[0]));
      return true;
    });
    MergeCoordinates(a, b);
    doubt = Current().real
                ? ProveReal(Equal(a, b), given, "the two sides may be different functions")
                : ProveBits(a, b);
  }
  for (const Term condition : needed) {
    if (!doubt)
      doubt =
          ProveReal(condition, given, "the replacement may be undefined where the match is not");
  }
  if (!doubt || !IsPossible()) return std::nullopt;
  for (const Term choice : doubt->choices) {
    if (choice->only_sizes()) Decide(choice);
  }
  if (gave_up_ || Current().real) SplitOn(Choices::kOfCoordinates, {a, b});
  if (gave_up_) doubt->reason = "Z3 gave up on the sizes";
  if (!gave_up_ && !unmerged_.empty() && !Current().real)
    doubt->reason = "the two sides may read different elements";
  if (!unmerged_.empty()) doubt->choices.push_back(Or(unmerged_));
  return doubt;
}

}  // namespace graphopt::prove
