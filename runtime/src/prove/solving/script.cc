#include "runtime/src/prove/solving/script.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/support/status.h"
#include "runtime/src/prove/solving/floats.h"
#include "runtime/src/prove/terms/machine.h"
#include "runtime/src/prove/terms/polynomials.h"

namespace graphopt::prove {
namespace {

std::string Numeral(long double whole) {
  std::string digits(400, '\0');
  digits.resize(std::snprintf(digits.data(), digits.size(), "%.0Lf", std::fabs(whole)));
  return whole < 0 ? Cat("(- ", digits, ")") : digits;
}

// A small fraction if it is close to one, as 1 / 3.0 is, and else exactly.
std::string Fraction(long double x) {
  constexpr int kLargestDenominator = 1000;
  for (int denominator = 1; denominator <= kLargestDenominator; ++denominator) {
    const long double numerator = std::nearbyint(x * denominator);
    if (std::fabs(numerator - x * denominator) <= std::fabs(numerator) * 0x1p-48L &&
        std::fabs(x) < 1e6L)
      return Cat("(/ ", Numeral(numerator), " ", denominator, ")");
  }
  const int shift = std::clamp(63 - std::ilogb(x), 0, 1200);
  return Cat("(/ ", Numeral(std::ldexp(x, shift)), " ", Numeral(std::ldexp(1.0L, shift)), ")");
}

// Reads "3", "(- 3)", "1.5" and "(- (/ 1.0 3.0))".
long double ParsedNumber(const std::string& text) {
  std::vector<long double> numbers;
  for (size_t at = 0; (at = text.find_first_of("0123456789", at)) != std::string::npos;) {
    const size_t end = std::min(text.find_first_not_of("0123456789", at), text.size());
    numbers.push_back(std::strtold(text.substr(at, end - at).c_str(), nullptr));
    at = text.find_first_not_of("0123456789.", end);
  }
  if (numbers.empty()) return 0;
  const long double magnitude =
      text.find('/') != std::string::npos ? numbers[0] / numbers.back() : numbers[0];
  return text.find('-') != std::string::npos ? -magnitude : magnitude;
}

class Script {
 public:
  Script(Theory theory, const absl::flat_hash_set<Term>& hidden)
      : theory_(theory), hidden_(hidden) {}

  void Assert(Term condition) { Assert(Name(condition)); }

  Solution Run(Z3& z3, bool wants_values) {
    const bool on_bits = theory_ == Theory::kMachine;
    const std::string_view tactic = on_bits                     ? "qffp"
                                    : theory_ == Theory::kReals ? "(then simplify qfnra-nlsat)"
                                                                : "(then simplify smt)";
    const int64_t effort = on_bits                                                   ? 20'000'000
                           : theory_ == Theory::kLinear || theory_ == Theory::kOrder ? 2'000'000
                                                                                     : 300'000;
    std::vector<std::string> wanted;
    for (const Term leaf : wants_values ? leaves_ : Terms{})
      wanted.push_back(Cat(names_.at(leaf), leaf->sort == Sort::kFloat ? "b" : ""));
    const Answer& answer =
        z3.Solve(Cat(text_, wants_values ? "; with values\n" : ""), tactic, effort, wanted);
    Solution solution{answer.kind};
    for (size_t i = 0; i < answer.values.size(); ++i)
      solution.values[leaves_[i]] = Parsed(leaves_[i], answer.values[i]);
    return solution;
  }

 private:
  void Assert(const std::string& condition) { Append(text_, "(assert ", condition, ")\n"); }

  Term Parsed(Term leaf, const std::string& text) const {
    if (leaf->sort == Sort::kBool) return Bool(text == "true");
    if (leaf->sort < Sort::kFloat) return Number(ParsedNumber(text));
    const uint64_t bits = text.starts_with("#x") ? std::strtoull(text.c_str() + 2, nullptr, 16) : 0;
    if (leaf->sort == Sort::kBits) return BitsConstant(static_cast<int64_t>(bits));
    return FloatConstant(machine_.IsSingle(leaf) ? std::bit_cast<float>(static_cast<uint32_t>(bits))
                                                 : std::bit_cast<double>(bits));
  }

  std::string SortName(Term term) const {
    switch (term->sort) {
      case Sort::kBool: return "Bool";
      case Sort::kFloat:
        return theory_ == Theory::kOrder ? "Int" : machine_.IsSingle(term) ? "Float32" : "Float64";
      case Sort::kBits: return "(_ BitVec 64)";
      default: return theory_ == Theory::kReals ? "Real" : "Int";
    }
  }

  std::string Constant(long double x) const {
    return theory_ == Theory::kReals ? Fraction(x) : Numeral(x);
  }

  std::string Name(Term term) {
    if (const auto found = names_.find(term); found != names_.end()) return found->second;
    const std::optional<std::string> definition =
        hidden_.contains(term) ? std::nullopt : Definition(term);
    std::string name = Cat("t", names_.size());
    names_[term] = name;
    if (definition) {
      Append(text_, "(define-fun ", name, " () ", SortName(term), " ", *definition, ")\n");
    } else {
      Declare(term, name);
    }
    return name;
  }

  std::string Applied(std::string_view function, const Terms& args) {
    std::string text = Cat("(", function);
    for (const Term arg : args) Append(text, " ", Name(arg));
    return text + ")";
  }

  // Nothing for a term that stays a variable.
  std::optional<std::string> Definition(Term term) {
    const Terms& args = term->args;
    const bool on_bits = theory_ >= Theory::kOrder;
    if (term->is(Kind::kNot) || term->is(Kind::kAnd))
      return Applied(term->is(Kind::kNot) ? "not" : "and", args);
    if (term->sort == Sort::kBool && term->is_constant())
      return term->number != 0 ? "true" : "false";
    if (term->sort >= Sort::kFloat || term->is(Kind::kCompare)) {
      if (!on_bits) return std::nullopt;
      return machine_.Definition(term);
    }
    if (on_bits) return std::nullopt;
    std::string text;
    switch (term->kind) {
      case Kind::kConstant: return Constant(term->number);
      case Kind::kIf: return Applied("ite", args);
      case Kind::kWhole: return Name(args[0]);
      case Kind::kZero: return Cat("(= ", Name(args[0]), " 0)");
      case Kind::kPositive:
        return Cat(args[0]->sort == Sort::kInt ? "(>= " : "(> ", Name(args[0]),
                   args[0]->sort == Sort::kInt ? " 1)" : " 0)");
      case Kind::kLarger:
        return Cat("(ite ", Applied("<", args), " ", Name(args[1]), " ", Name(args[0]), ")");
      case Kind::kQuotient:
        if (theory_ == Theory::kIntegers || (theory_ == Theory::kLinear && args[1]->is_constant()))
          return Applied("div", args);
        return std::nullopt;
      case Kind::kSum:
        for (size_t i = 0; i < args.size(); ++i)
          Append(text, " (* ", Constant(term->weights[i]), " ", Name(args[i]), ")");
        return Cat("(+ 0", text, ")");
      case Kind::kProduct:
        if (theory_ == Theory::kLinear) return std::nullopt;
        for (const auto& [atom, exponent] : FactorsOf(term)) {
          const std::string factor = exponent > 0 ? Name(atom) : Reciprocal(atom);
          for (int i = 0; i < std::fabs(exponent); ++i) Append(text, " ", factor);
        }
        return Cat("(* 1", text, ")");
      default: return std::nullopt;
    }
  }

  std::string Reciprocal(Term atom) {
    const std::string name = Name(atom);
    if (inverted_.insert(atom).second) {
      Append(text_, "(declare-const ", name, "r Real)\n");
      Assert(Cat("(or (= ", name, " 0) (= (* ", name, " ", name, "r) 1))"));
    }
    return name + "r";
  }

  void Declare(Term term, const std::string& name) {
    if (term->sort >= Sort::kFloat) {
      text_ += machine_.Declaration(term, name);
    } else {
      Append(text_, "(declare-const ", name, " ", SortName(term), ")\n");
    }
    if (term->is(Kind::kVariable) || term->is(Kind::kRead)) leaves_.push_back(term);
    if (term->sort == Sort::kInt || term->sort == Sort::kReal) {
      const Scoped knowing_nothing(Current().known, nullptr);
      if (IsNonNegative(term)) Assert(Cat("(>= ", name, " 0)"));
    }
    if (term->is(Kind::kIndex) || term->is(Kind::kBound))
      Assert(Cat("(<= (+ ", name, " 1) ", Name(term->args[0]), ")"));
    const auto op = static_cast<Op>(term->tag);
    if (term->is(Kind::kFunction) && op == Op::kExp) Assert(Cat("(> ", name, " 0)"));
    if (term->is(Kind::kFunction) && op == Op::kSqrt) {
      const std::string square = Name(term->args[0]);
      Assert(Cat("(or (< ", square, " 0) (and (>= ", name, " 0) (= (* ", name, " ", name, ") ",
                 square, ")))"));
    }
    if (term->is(Kind::kReduce) && theory_ == Theory::kReals && op == Op::kAdd) {
      const Scoped knowing_nothing(Current().known, nullptr);
      if (IsNonNegative(term->args[0])) Assert(Cat("(>= ", name, " 0)"));
    }
    const bool is_function =
        term->is(Kind::kFunction) || (term->kind >= Kind::kRound && term->kind <= Kind::kMachine);
    if (is_function && !hidden_.contains(term)) Relate(term);
  }

  // To the calls of the same function before it.
  void Relate(Term call) {
    for (const Term other : Terms(calls_)) {
      if (other->kind != call->kind || other->tag != call->tag || other->number != call->number ||
          other->args[0]->sort != call->args[0]->sort)
        continue;
      const auto same = [&](Term a, Term b) {
        if (a->sort >= Sort::kFloat) return machine_.Identical(a, b);
        const std::string first = Name(a);
        return Cat("(= ", first, " ", Name(b), ")");
      };
      std::string alike;
      for (size_t i = 0; i < call->args.size(); ++i)
        Append(alike, " ", same(call->args[i], other->args[i]));
      Assert(Cat("(=> (and true", alike, ") ", same(call, other), ")"));
    }
    calls_.push_back(call);
  }

  const Theory theory_;
  const absl::flat_hash_set<Term>& hidden_;
  const MachineText machine_{theory_ == Theory::kMachine, [this](Term term) { return Name(term); }};
  std::string text_;
  absl::flat_hash_map<Term, std::string> names_;
  absl::flat_hash_set<Term> inverted_;
  Terms leaves_;
  Terms calls_;
};

}  // namespace

Solution Solve(Z3& z3, Theory theory, const Terms& conditions, bool wants_values,
               const absl::flat_hash_set<Term>& hidden) {
  Script script(theory, hidden);
  for (const Term condition : conditions) script.Assert(condition);
  return script.Run(z3, wants_values);
}

}  // namespace graphopt::prove
