// Making a term again from changed parts.
#include <algorithm>
#include <bit>

#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/elements.h"
#include "runtime/src/prove/terms/machine.h"
#include "runtime/src/prove/terms/polynomials.h"
#include "runtime/src/prove/terms/reductions.h"

namespace graphopt::prove {
namespace {

class Rebuilder {
 public:
  // With `everything`, it also makes again the terms in which nothing is replaced.
  Rebuilder(const TermMap& replacements, bool everything, TermMap opened = {})
      : replacements_(replacements), opened_(std::move(opened)), everything_(everything) {
    if (everything) has_ = kAnything;
    if (!opened_.empty()) has_ |= kBounds;
    for (const auto& [from, to] : replacements) {
      if (from->is(Kind::kIndex)) {
        indices_ |= uint64_t{1} << from->tag;
      } else {
        has_ |= from->is(Kind::kBound) ? uint8_t{kBounds} : from->has;
      }
    }
  }

  Term operator()(Term term) {
    if ((term->has & has_) == 0 && (term->indices & indices_) == 0) return term;
    if (const auto found = opened_.find(term); found != opened_.end()) return found->second;
    if (const auto found = replacements_.find(term); found != replacements_.end())
      return opened_.empty() ? found->second : Substitute(found->second, opened_);
    constexpr int kCheap = 8;
    if (term->size < kCheap) return Rebuilt(term);
    if (const auto found = done_.find(term); found != done_.end()) return found->second;
    const Term rebuilt = Rebuilt(term);
    return done_[term] = rebuilt;
  }

 private:
  Term Rebuilt(Term term) {
    if (term->is(Kind::kReduce)) return RebuiltReduce(term);
    Terms args;
    for (const Term arg : term->args) {
      args.push_back((*this)(arg));
      // The branch that is not taken may have no meaning.
      if (term->is(Kind::kIf) && args[0]->is_constant())
        return (*this)(term->args[args[0]->number != 0 ? 1 : 2]);
      if (term->is(Kind::kAnd) && args.back() == Bool(false)) return args.back();
    }
    if (args == term->args && !everything_) return term;
    const Term remade = Remake(term, args);
    // What the case knows of a variable may mention others that it has learned about since.
    return everything_ && term->is(Kind::kVariable) &&
                   !(remade->is(Kind::kVariable) && remade->number == term->number)
               ? (*this)(remade)
               : remade;
  }

  Term RebuiltReduce(Term reduce) {
    Indices indices;
    int& next = Current().open_indices;
    next = std::max<int>(next, std::bit_width(reduce->indices));
    for (const auto& [from, to] : replacements_)
      next = std::max<int>(next, std::bit_width(to->indices));
    TermMap inner = opened_;
    for (size_t i = 1; i < reduce->args.size(); ++i)
      inner[reduce->args[i]] = indices.Add((*this)(reduce->args[i]->args[0]));
    const Term body = Rebuilder(replacements_, everything_, std::move(inner))(reduce->args[0]);
    return Close(static_cast<Op>(reduce->tag), indices.all, body);
  }

  const TermMap& replacements_;
  const TermMap opened_;  // for each kBound of the enclosing reductions, its new coordinate
  const bool everything_;
  uint8_t has_ = 0;
  uint64_t indices_ = 0;
  TermMap done_;
};

}  // namespace

Term Remake(Term model, const Terms& args) {
  const auto op = static_cast<Op>(model->tag);
  const auto place = static_cast<int>(model->number);
  const auto rest = [&] { return Terms(args.begin() + 1, args.end()); };
  Term result;
  switch (model->kind) {
    case Kind::kVariable:
      return args.empty() ? Variable(model->sort, place, static_cast<Role>(model->tag))
                          : Element(place, args[0]);
    case Kind::kIndex:
    case Kind::kBound:
      return args[0] == 1 ? Term(0) : Make({model->kind, Sort::kInt, model->tag, args});
    case Kind::kNot: return Not(args[0]);
    case Kind::kAnd: return And(args);
    case Kind::kIf: return If(args[0], args[1], args[2]);
    case Kind::kZero: return Zero(args[0]);
    case Kind::kPositive: return Positive(args[0]);
    case Kind::kSum: {
      Weighted monomials;
      for (size_t i = 0; i < args.size(); ++i) {
        for (const auto& [monomial, weight] : MonomialsOf(args[i]))
          monomials.emplace_back(monomial, weight * model->weights[i]);
      }
      return SumOf(std::move(monomials));
    }
    case Kind::kProduct:
      result = 1;
      for (size_t i = 0; i < args.size(); ++i)
        result = result * Power(args[i], static_cast<int>(model->weights[i]));
      return result;
    case Kind::kWhole: return args[0];
    case Kind::kQuotient: return Quotient(args[0], args[1]);
    case Kind::kLarger: return Larger(args[0], args[1]);
    case Kind::kFunction: return Math(op, args);
    case Kind::kTrait:
      return static_cast<Trait>(model->tag) == Trait::kSame
                 ? Equal(args[0], args[1])
                 : Ask(static_cast<Trait>(model->tag), args);
    case Kind::kRead: return Read(place, args[0], rest());
    case Kind::kOpaque: return OpaqueElement(static_cast<Opaque>(model->tag), args);
    case Kind::kCast: return Cast(args[0], args[1], args[2]);
    case Kind::kApply: return Apply(op, place, args[0], rest());
    case Kind::kRound:
    case Kind::kToFloat:
    case Kind::kTruncate:
    case Kind::kWrap:
    case Kind::kDecode:
      return Conversion(model->kind, static_cast<DType>(model->tag), args[0], place != 0);
    case Kind::kMachine: return Machine(op, args);
    case Kind::kCompare: return Compare(static_cast<Comparison>(model->tag), args[0], args[1]);
    case Kind::kConstant:
    case Kind::kReduce: break;
  }
  return model;
}

Term Substitute(Term term, const TermMap& replacements) {
  return Rebuilder(replacements, false)(term);
}

Term Simplify(Term term) {
  const TermMap nothing;
  return Rebuilder(nothing, true)(term);
}

}  // namespace graphopt::prove
