#include "runtime/src/prove/terms/term.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <iterator>

#include "ir/internal/support/status.h"
#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/machine.h"
#include "runtime/src/prove/terms/polynomials.h"

namespace graphopt::prove {
namespace {

// Some twenty seconds, and a gigabyte. Counting, unlike a clock, gives one verdict everywhere.
constexpr int64_t kMostWork = 100'000'000;
constexpr size_t kMostNodes = 3'000'000;
constexpr int kLargestCommonInteger = 8;

thread_local Context* current = nullptr;

bool SameNumber(long double a, long double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

size_t Mixed(size_t hash, uint64_t part) {
  hash = (hash ^ part) * 0x9E37'79B9'7F4A'7C15;
  return hash ^ hash >> 29;
}

size_t Mixed(size_t hash, long double number) {
  return Mixed(hash, std::isnan(number) ? 1 : std::bit_cast<uint64_t>(static_cast<double>(number)));
}

uint8_t OwnDependence(const Node& node) {
  switch (node.kind) {
    case Kind::kVariable:
      if (node.tag == static_cast<int>(Role::kElement)) return kValues;
      return node.sort == Sort::kDType ? kDTypes : kSizes;
    case Kind::kIndex: return kSizes;
    case Kind::kBound: return kSizes | kBounds;
    case Kind::kRead:
    case Kind::kOpaque:
    case Kind::kReduce: return kValues;
    case Kind::kIf: return node.sort == Sort::kDType ? kDTypes : 0;
    default: return 0;
  }
}

bool OnMachine(Term a, Term b) { return a->sort >= Sort::kFloat || b->sort >= Sort::kFloat; }

}  // namespace

Context::Context(bool over_reals) : real(over_reals) {
  GO_CHECK(current == nullptr);
  current = this;
  for (const long double truth : {0, 1}) common_.push_back(Make({.number = truth}));
  for (int i = -1; i <= kLargestCommonInteger; ++i) common_.push_back(Number(i));
}

Context::~Context() { current = nullptr; }

Context& Current() { return *current; }

int Context::Place(int parent, const void* where, int item) {
  return places_.try_emplace({parent, where, item}, places_.size() + 1).first->second;
}

bool Context::ByContent::operator()(const Node* a, const Node* b) const {
  return a->kind == b->kind && a->sort == b->sort && a->tag == b->tag && a->args == b->args &&
         SameNumber(a->number, b->number) && a->weights == b->weights;
}

Term Make(Node node) {
  Context& context = *current;
  if (++context.work_ > kMostWork || context.nodes_.size() > kMostNodes) throw TooMuchWork{};
  size_t hash = Mixed(static_cast<size_t>(node.kind) << 40 | static_cast<size_t>(node.sort) << 32 |
                          static_cast<uint32_t>(node.tag),
                      node.number);
  for (const Term arg : node.args) hash = Mixed(hash, uint64_t{arg->id});
  for (const long double weight : node.weights) hash = Mixed(hash, weight);
  node.hash = hash;
  auto found = context.table_.find(&node);
  if (found == context.table_.end()) {
    node.id = context.nodes_.size();
    node.has = OwnDependence(node);
    node.indices = node.is(Kind::kIndex) ? uint64_t{1} << node.tag : 0;
    node.height = 0;
    node.size = 1;
    for (const Term arg : node.args) {
      node.has |= arg->has;
      node.indices |= arg->indices;
      node.height = std::max(node.height, arg->height);
      node.size = std::min(node.size + arg->size, 1 << 20);
    }
    if (node.is(Kind::kReduce)) node.height = node.args.back()->tag;
    found = context.table_.insert(&context.nodes_.emplace_back(std::move(node))).first;
  }
  const Term term(*found);
  if (context.known == nullptr || (term->sort != Sort::kBool && term->sort != Sort::kDType &&
                                   !term->is(Kind::kVariable) && !term->is(Kind::kIf)))
    return term;
  const auto known = context.known->find(term);
  return known == context.known->end() ? term : known->second;
}

Term::Term(int64_t integer)
    : Term(integer >= -1 && integer <= kLargestCommonInteger ? current->common_[integer + 3]
                                                             : Number(integer)) {}

Term::Term(double value) : Term(current->real ? Number(value) : FloatConstant(value)) {}

Term Bool(bool value) { return current->common_[value]; }

Term Variable(Sort sort, int place, Role role) {
  return Make({Kind::kVariable, sort, static_cast<int>(role), {}, static_cast<long double>(place)});
}

Term Not(Term a) {
  if (a->is_constant()) return Bool(a->number == 0);
  return a->is(Kind::kNot) ? a->args[0] : Make({Kind::kNot, Sort::kBool, 0, {a}});
}

Terms Conjuncts(Term condition) {
  if (condition == Bool(true)) return {};
  return condition->is(Kind::kAnd) ? condition->args : Terms{condition};
}

Term And(const Terms& all) {
  Terms parts;
  for (const Term one : all) {
    if (one == Bool(false)) return one;
    if (one->is(Kind::kAnd)) parts.insert(parts.end(), one->args.begin(), one->args.end());
    if (!one->is(Kind::kAnd) && !one->is_constant()) parts.push_back(one);
  }
  std::ranges::sort(parts);
  parts.erase(std::ranges::unique(parts).begin(), parts.end());
  for (const Term part : parts) {
    if (part->is(Kind::kNot) && std::ranges::binary_search(parts, part->args[0]))
      return Bool(false);
  }
  if (parts.size() < 2) return parts.empty() ? Bool(true) : parts[0];
  return Make({Kind::kAnd, Sort::kBool, 0, std::move(parts)});
}

Term Or(const Terms& any) {
  Terms negated;
  for (const Term one : any) negated.push_back(Not(one));
  return Not(And(negated));
}

Term If(Term condition, Term a, Term b) {
  if (condition->is_constant()) return condition->number != 0 ? a : b;
  if (condition->is(Kind::kNot)) return If(condition->args[0], b, a);
  if (a->is(Kind::kIf) && a->args[0] == condition) a = a->args[1];
  if (b->is(Kind::kIf) && b->args[0] == condition) b = b->args[2];
  if (a == b) return a;
  if (a->sort == Sort::kBool) {
    if (b == condition || b == Bool(false)) return And({condition, a});
    if (a == condition || a == Bool(true)) return Or({condition, b});
    if (a == Bool(false)) return And({Not(condition), b});
    return b == Bool(true) ? Or({Not(condition), a})
                           : Or({And({condition, a}), And({Not(condition), b})});
  }
  // The size that a dim of 1 broadcasts to, where it meets another 1.
  if (a->sort == Sort::kInt && b->sort == Sort::kInt && condition->is(Kind::kZero) &&
      Equal(a, b) == condition)
    return b;
  const Sort sort = a->sort == b->sort ? a->sort : OnMachine(a, b) ? Sort::kOpen : Sort::kReal;
  return Make({Kind::kIf, sort, 0, {condition, a, b}});
}

Term operator+(Term a, Term b) {
  return OnMachine(a, b) ? Machine(Op::kAdd, {a, b}) : Plus(a, b, 1);
}
Term operator-(Term a, Term b) {
  return OnMachine(a, b) ? Machine(Op::kSub, {a, b}) : Plus(a, b, -1);
}
Term operator-(Term a) { return OnMachine(a, a) ? Machine(Op::kNeg, {a}) : Plus(0, a, -1); }
Term operator*(Term a, Term b) { return OnMachine(a, b) ? Machine(Op::kMul, {a, b}) : Times(a, b); }

Term operator/(Term a, Term b) {
  return current->real ? Times(a, Inverse(b)) : Machine(Op::kDiv, {a, b});
}

Term Equal(Term a, Term b) {
  if (OnMachine(a, b)) return Compare(Comparison::kEqual, a, b);
  if (a == b) return Bool(true);
  if (a->sort == Sort::kBool) return If(a, b, Not(b));
  return a->sort == Sort::kDType ? Ask(Trait::kSame, {std::min(a, b), std::max(a, b)})
                                 : Zero(a - b);
}

Term Less(Term a, Term b) {
  return OnMachine(a, b) ? Compare(Comparison::kLess, a, b) : Positive(b - a);
}

const std::vector<Term>& VariablesOf(Term term) {
  auto& table = current->variables_;
  if (table.size() <= term->id) table.resize(current->nodes_.size());
  if (term->has == 0 || !table[term->id].empty()) return table[term->id];
  std::vector<Term> found;
  if (term->is(Kind::kVariable) || term->is(Kind::kIndex) || term->is(Kind::kBound) ||
      term->is(Kind::kRead) || term->is(Kind::kOpaque))
    found.push_back(term);
  for (const Term arg : term->args) std::ranges::copy(VariablesOf(arg), std::back_inserter(found));
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
  return table[term->id] = std::move(found);
}

Terms Related(const Terms& facts, const Terms& seeds, uint8_t kinds) {
  std::vector<Term> reached;
  const auto reach = [&](Term term) {
    for (const Term variable : VariablesOf(term)) {
      if ((OwnDependence(*variable.operator->()) & kinds) != 0 &&
          std::ranges::count(reached, variable) == 0)
        reached.push_back(variable);
    }
  };
  std::ranges::for_each(seeds, reach);
  Terms related;
  std::vector<bool> taken(facts.size());
  for (size_t next = 0; next < reached.size(); ++next) {
    for (size_t i = 0; i < facts.size(); ++i) {
      if (taken[i] || !std::ranges::binary_search(VariablesOf(facts[i]), reached[next])) continue;
      taken[i] = true;
      related.push_back(facts[i]);
      reach(facts[i]);
    }
  }
  return related;
}

}  // namespace graphopt::prove
