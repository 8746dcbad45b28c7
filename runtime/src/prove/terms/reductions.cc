#include "runtime/src/prove/terms/reductions.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "runtime/src/prove/terms/polynomials.h"

namespace graphopt::prove {
namespace {

uint64_t MaskOf(const Terms& indices) {
  uint64_t mask = 0;
  for (const Term index : indices) mask |= uint64_t{1} << index->tag;
  return mask;
}

// A hash of how `index` is used, which does not depend on the numbers of any indices.
size_t Signature(Term term, Term index) {
  if (term == index) return 1;
  if (term->indices == 0) return term->hash;
  const bool unordered = term->is(Kind::kSum) || term->is(Kind::kProduct) || term->is(Kind::kAnd) ||
                         term->is(Kind::kMachine);
  size_t hash = static_cast<size_t>(term->kind) + 64 * static_cast<size_t>(term->number);
  for (const Term arg : term->args) {
    const size_t part = std::rotl(Signature(arg, index) * 0x9E37'79B9'7F4A'7C15, 23);
    hash = unordered ? hash + part : hash * 31 + part;
  }
  return hash;
}

// Levels count from the inside, so a term's names do not depend on what surrounds it.
Term Bind(Op op, const Terms& indices, Term body) {
  if (indices.empty()) return body;
  Terms args = {body};
  TermMap names;
  for (const Term index : indices) {
    const int level = body->height + static_cast<int>(args.size());
    args.push_back(names[index] = Make({Kind::kBound, Sort::kInt, level, index->args}));
  }
  args[0] = Substitute(body, names);
  return Make(
      {Kind::kReduce, Current().real ? Sort::kReal : body->sort, static_cast<int>(op), args});
}

Term BindInAnyOrder(Op op, Terms indices, Term body) {
  if (indices.size() > 1)
    std::ranges::stable_sort(indices, {}, [&](Term index) { return Signature(body, index); });
  return Bind(op, indices, body);
}

bool Reduces(Term term, Op op) {
  return term->is(Kind::kReduce) && static_cast<Op>(term->tag) == op;
}

// The sum of a monomial is a product: of the factors that no index reaches, of the extents that no
// factor needs, and of one kReduce for each group of factors that share indices.
Term SumOfMonomial(Terms indices, Term monomial) {
  Weighted factors = FactorsOf(monomial);
  for (const auto& [atom, exponent] : factors) {
    if (!Reduces(atom, Op::kAdd) || exponent != 1 || (atom->indices & MaskOf(indices)) == 0)
      continue;
    Indices inner;
    const Term body = Substitute(atom->args[0], inner.Open(atom));
    indices.insert(indices.end(), inner.all.begin(), inner.all.end());
    return Close(Op::kAdd, indices, body * monomial * ProductOf({{atom, -1}}));
  }
  Term product = 1;
  for (uint64_t left = MaskOf(indices); left != 0;) {
    uint64_t group = left & -left;
    for (size_t round = 0; round < factors.size(); ++round) {
      for (const auto& [atom, exponent] : factors)
        group |= (atom->indices & group) != 0 ? atom->indices & left : 0;
    }
    left &= ~group;
    const auto inside = std::ranges::partition(
        factors, [&](const auto& factor) { return (factor.first->indices & group) == 0; });
    Terms own;
    std::ranges::copy_if(indices, std::back_inserter(own),
                         [&](Term index) { return (MaskOf({index}) & group) != 0; });
    product =
        product * (inside.empty()
                       ? own[0]->args[0]
                       : BindInAnyOrder(Op::kAdd, own, ProductOf({inside.begin(), inside.end()})));
    factors.erase(inside.begin(), inside.end());
  }
  return product * ProductOf(factors);
}

}  // namespace

Term Indices::Add(Term extent) {
  int& next = Current().open_indices;
  if (next == 64) throw OutOfReach{"its reductions nest too deeply"};
  return all.emplace_back(extent == 1 ? Term(0)
                                      : Make({Kind::kIndex, Sort::kInt, next++, {extent}}));
}

TermMap Indices::Open(Term reduce) {
  int& next = Current().open_indices;
  next = std::max<int>(next, std::bit_width(reduce->indices));
  TermMap names;
  for (size_t i = 1; i < reduce->args.size(); ++i)
    names[reduce->args[i]] = Add(reduce->args[i]->args[0]);
  return names;
}

Term Reduce(Op op, const Terms& extents, absl::FunctionRef<Term(const Terms&)> element) {
  Indices indices;
  for (const Term extent : extents) indices.Add(extent);
  return Close(op, indices.all, element(indices.all));
}

Term Close(Op op, Terms indices, Term body) {
  indices.erase(std::remove(indices.begin(), indices.end(), Term(0)), indices.end());
  if (op == Op::kAdd && Current().real) {
    Term sum = 0;
    for (const auto& [monomial, weight] : MonomialsOf(body)) {
      if (std::ranges::none_of(indices, [](Term index) { return index->args[0] == 0; }))
        sum = Plus(sum, SumOfMonomial(indices, monomial), weight);
    }
    return sum;
  }
  if (op == Op::kAdd) return indices.empty() ? 0 + body : Bind(op, indices, body);
  // An extreme is never over an empty dim.
  Indices inner;
  if (Reduces(body, op)) body = Substitute(body->args[0], inner.Open(body));
  indices.insert(indices.end(), inner.all.begin(), inner.all.end());
  const auto is_unused = [&](Term index) { return (body->indices & MaskOf({index})) == 0; };
  indices.erase(std::remove_if(indices.begin(), indices.end(), is_unused), indices.end());
  return BindInAnyOrder(op, indices, body);
}

}  // namespace graphopt::prove
