#include "ir/internal/sizes/size_expr.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <mutex>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "ir/internal/core/limits.h"
#include "ir/internal/support/lexer.h"
#include "ir/internal/support/status.h"

namespace graphopt {
namespace {

// Bounds the work on one expression, and the depth to which anything recurses over it.
constexpr size_t kMaxText = 2000;

// The coefficient of each product of atoms. An atom is a symbol or an operation other than + and *.
using Factors = std::vector<int64_t>;
using Polynomial = std::map<Factors, int64_t>;

struct Bounds {
  long double low = -HUGE_VALL;
  long double high = HUGE_VALL;
};

struct Entry {
  Polynomial polynomial;  // empty for an atom
  std::optional<Symbol> symbol = {};
  SizeOp op = SizeOp::kAdd;
  int64_t a = 0;
  int64_t b = 0;
  std::string text = {};
  Bounds bounds = {};
  std::set<int64_t> symbols = {};  // all that it depends on
};

// An entry never changes, and goes only with one of its symbols. So whoever holds those may keep a
// reference to it without a lock. No integer is ever used for a second entry.
class Table {
 public:
  static Table& Instance() {
    static auto* const kTable = new Table;
    return *kTable;
  }

  bool Has(int64_t size) {
    const std::scoped_lock lock(mutex_);
    return entries_.contains(size);
  }

  const Entry& operator[](int64_t size) {
    const std::scoped_lock lock(mutex_);
    return entries_.at(size);
  }

  int64_t Intern(Entry entry) {
    if (entry.text.size() > kMaxText) return kBadSize;
    const std::scoped_lock lock(mutex_);
    const auto [known, added] = sizes_.try_emplace(KeyOf(entry), next_);
    if (!added) return known->second;
    Ints parts = {entry.a, entry.b};
    for (const auto& [factors, coefficient] : entry.polynomial)
      parts.insert(parts.end(), factors.begin(), factors.end());
    for (const int64_t part : parts) {
      if (const auto inner = entries_.find(part); inner != entries_.end())
        entry.symbols.insert(inner->second.symbols.begin(), inner->second.symbols.end());
    }
    if (entry.symbol) entry.symbols.insert(next_);
    for (const int64_t symbol : entry.symbols) uses_[symbol].sizes.insert(next_);
    entries_.emplace(next_, std::move(entry));
    return next_++;
  }

  // In one go, so that no other thread lets go of the symbol in between.
  int64_t InternAndHold(Entry entry, SymbolHolds& holds) {
    const std::scoped_lock lock(mutex_);
    const int64_t size = Intern(std::move(entry));
    Hold(size, holds);
    return size;
  }

  void Hold(int64_t size, SymbolHolds& holds) {
    const std::scoped_lock lock(mutex_);
    for (const int64_t symbol : entries_.at(size).symbols) {
      if (holds.contains(symbol)) continue;
      std::weak_ptr<const void>& known = uses_.at(symbol).hold;
      std::shared_ptr<const void> hold = known.lock();
      if (!hold) known = hold = {this, [symbol](Table* table) { table->Free(symbol); }};
      holds.emplace(symbol, std::move(hold));
    }
  }

  void HoldForever(int64_t size) { Hold(size, forever_); }

 private:
  using Key = std::tuple<Polynomial, std::optional<Symbol>, SizeOp, int64_t, int64_t>;
  struct Uses {
    std::weak_ptr<const void> hold;
    std::set<int64_t> sizes;
  };

  static Key KeyOf(const Entry& entry) {
    return {entry.polynomial, entry.symbol, entry.op, entry.a, entry.b};
  }

  void Free(int64_t symbol) {
    const std::scoped_lock lock(mutex_);
    // Another thread may have taken it up again.
    const auto found = uses_.find(symbol);
    if (found == uses_.end() || !found->second.hold.expired()) return;
    const auto uses = uses_.extract(found);
    for (const int64_t size : uses.mapped().sizes) {
      auto freed = entries_.extract(size);
      Entry& entry = freed.mapped();
      for (const int64_t other : entry.symbols) {
        if (other != symbol) uses_.at(other).sizes.erase(size);
      }
      // Moving allocates nothing, and this runs in destructors.
      sizes_.erase(
          Key(std::move(entry.polynomial), std::move(entry.symbol), entry.op, entry.a, entry.b));
    }
  }

  std::recursive_mutex mutex_;
  std::unordered_map<int64_t, Entry> entries_ = {{kBadSize, {.polynomial = {}, .text = "?"}}};
  std::map<Key, int64_t> sizes_;
  std::map<int64_t, Uses> uses_;  // by symbol
  SymbolHolds forever_;
  int64_t next_ = kBadSize + 1;
};

const Entry& EntryOf(int64_t size) { return Table::Instance()[size]; }

Bounds BoundsOf(int64_t size) {
  const auto number = static_cast<long double>(size);
  return IsSymbolic(size) ? EntryOf(size).bounds : Bounds{number, number};
}

Bounds Multiply(Bounds a, Bounds b) {
  const auto times = [](long double x, long double y) { return x == 0 || y == 0 ? 0 : x * y; };
  const auto [low, high] = std::minmax(
      {times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  return {low, high};
}

Polynomial PolynomialOf(int64_t size) {
  if (!IsSymbolic(size)) return size == 0 ? Polynomial{} : Polynomial{{{}, size}};
  const Polynomial& polynomial = EntryOf(size).polynomial;
  return polynomial.empty() ? Polynomial{{{size}, 1}} : polynomial;
}

// Gives false on overflow.
bool AddTerm(Polynomial& sum, Factors factors, int64_t coefficient) {
  std::ranges::sort(factors);
  int64_t& total = sum[factors];
  if (__builtin_add_overflow(total, coefficient, &total)) return false;
  if (total == 0) sum.erase(factors);
  return true;
}

std::string Grouped(int64_t size) {
  const std::string text = SizeText(size);
  return text.find_first_of(" *-/") == std::string::npos ? text : Cat("(", text, ")");
}

// The order of the text, which unlike that of the integers is the same in every process.
std::vector<std::pair<std::string, const Polynomial::value_type*>> InOrder(const Polynomial& sum) {
  std::vector<std::pair<std::string, const Polynomial::value_type*>> terms;
  for (const auto& term : sum) {
    std::vector<std::string> factors;
    factors.reserve(term.first.size());
    const bool alone = term.first.size() == 1 && term.second == 1;
    for (const int64_t atom : term.first) factors.push_back(alone ? SizeText(atom) : Grouped(atom));
    std::ranges::sort(factors);
    terms.emplace_back(Join(factors, "*"), &term);
  }
  std::ranges::sort(terms, {}, [](const auto& term) {
    return std::pair(term.first.empty(), std::string_view(term.first));
  });
  return terms;
}

int64_t SizeOfPolynomial(Polynomial sum) {
  if (sum.empty()) return 0;
  const auto& [first, first_coefficient] = *sum.begin();
  if (sum.size() == 1 && first.empty()) return first_coefficient;
  if (sum.size() == 1 && first.size() == 1 && first_coefficient == 1) return first[0];
  Entry entry{.polynomial = {}, .bounds = {0, 0}};
  for (const auto& [product, term] : InOrder(sum)) {
    if (term->second == INT64_MIN) return kBadSize;  // its magnitude cannot be written
    const int64_t magnitude = std::abs(term->second);
    if (term->second < 0 || !entry.text.empty())
      entry.text += entry.text.empty() ? "-" : term->second < 0 ? " - " : " + ";
    entry.text += product.empty()  ? Cat(magnitude)
                  : magnitude == 1 ? product
                                   : Cat(magnitude, "*", product);
    Bounds bounds = BoundsOf(term->second);
    for (const int64_t atom : term->first) bounds = Multiply(bounds, BoundsOf(atom));
    entry.bounds = {entry.bounds.low + bounds.low, entry.bounds.high + bounds.high};
  }
  entry.polynomial = std::move(sum);
  return Table::Instance().Intern(std::move(entry));
}

int64_t MakeAtom(SizeOp op, int64_t a, int64_t b, Bounds bounds) {
  if (bounds.low == bounds.high)
    return std::abs(bounds.low) < kFirstSymbolicSize ? static_cast<int64_t>(bounds.low) : kBadSize;
  constexpr std::array kNames = {"",    "",   "",   "mod",       "min",
                                 "max", "eq", "lt", "floor_mul", "floor_div"};
  const std::string second = TakesFloat(op) ? ToString(Arg(std::bit_cast<double>(b))) : SizeText(b);
  return Table::Instance().Intern(
      {.polynomial = {},
       .op = op,
       .a = a,
       .b = b,
       .text = op == SizeOp::kFloorDiv
                   ? Cat(Grouped(a), "//", Grouped(b))
                   : Cat(kNames[static_cast<size_t>(op)], "(", SizeText(a), ", ", second, ")"),
       .bounds = bounds});
}

int64_t CombineNumbers(SizeOp op, int64_t a, int64_t b) {
  int64_t result = 0;
  switch (op) {
    case SizeOp::kAdd: return __builtin_add_overflow(a, b, &result) ? kBadSize : result;
    case SizeOp::kMul: return __builtin_mul_overflow(a, b, &result) ? kBadSize : result;
    case SizeOp::kMin: return std::min(a, b);
    case SizeOp::kMax: return std::max(a, b);
    case SizeOp::kEqual: return a == b ? 1 : 0;
    case SizeOp::kLess: return a < b ? 1 : 0;
    default: break;
  }
  if (b == 0 || (a == INT64_MIN && b == -1)) return kBadSize;
  const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
  return op == SizeOp::kMod ? a % b + (rounded_up ? b : 0) : a / b - (rounded_up ? 1 : 0);
}

int64_t AddOrMultiply(SizeOp op, int64_t a, int64_t b) {
  const Polynomial left = PolynomialOf(a);
  Polynomial result = op == SizeOp::kAdd ? left : Polynomial{};
  for (const auto& [factors, coefficient] : PolynomialOf(b)) {
    if (op == SizeOp::kAdd && !AddTerm(result, factors, coefficient)) return kBadSize;
    for (auto term = left.begin(); op == SizeOp::kMul && term != left.end(); ++term) {
      Factors both = factors;
      both.insert(both.end(), term->first.begin(), term->first.end());
      int64_t product = 0;
      if (__builtin_mul_overflow(coefficient, term->second, &product) ||
          !AddTerm(result, both, product))
        return kBadSize;
    }
  }
  return SizeOfPolynomial(std::move(result));
}

// The terms of `a` that `b` divides leave the division: (q*b + r)//b is q + r//b.
int64_t Divide(SizeOp op, int64_t a, int64_t b) {
  if (b == 0) return kBadSize;
  const Polynomial divisor = PolynomialOf(b);
  const auto& [atoms, scale] = *divisor.begin();
  Polynomial quotient;
  Polynomial rest;
  for (const auto& [factors, coefficient] : PolynomialOf(a)) {
    if (divisor.size() > 1 || scale < 0 || !std::ranges::includes(factors, atoms) ||
        (coefficient % scale != 0 && !factors.empty())) {
      AddTerm(rest, factors, coefficient);
      continue;
    }
    Factors others;
    std::ranges::set_difference(factors, atoms, std::back_inserter(others));
    AddTerm(quotient, others, CombineNumbers(SizeOp::kFloorDiv, coefficient, scale));
    AddTerm(rest, factors, CombineNumbers(SizeOp::kMod, coefficient, scale));
  }
  const int64_t whole = SizeOfPolynomial(std::move(quotient));
  a = SizeOfPolynomial(std::move(rest));
  if (a == 0 || a == b)
    return op == SizeOp::kMod ? 0 : Combine(SizeOp::kAdd, whole, a == 0 ? 0 : 1);
  const Bounds top = BoundsOf(a);
  const Bounds bottom = BoundsOf(b);
  if (op == SizeOp::kMod) {
    if (top.low >= 0 && top.high < bottom.low) return a;
    return MakeAtom(op, a, b, bottom.low >= 0 ? Bounds{0, bottom.high - 1} : Bounds{});
  }
  Bounds bounds;
  if (bottom.low >= 0 && top.low >= 0) {
    bounds = {std::floor(top.low / bottom.high),
              std::floor(top.high / std::max<long double>(bottom.low, 1))};
  }
  return Combine(SizeOp::kAdd, whole, MakeAtom(op, a, b, bounds));
}

// Rounding keeps order, so the bounds are those of `a`, scaled alike.
int64_t Scale(SizeOp op, int64_t a, int64_t bits) {
  const auto factor = std::bit_cast<double>(bits);
  // The bits of a much larger one could pass for a symbolic size.
  if (!(factor >= 0x1p-64 && factor <= 0x1p64)) return kBadSize;
  const auto scaled = [&](long double size) {
    const auto real = static_cast<double>(size);
    return std::floor(op == SizeOp::kTimesFloat ? real * factor : real / factor);
  };
  return MakeAtom(op, a, bits, {scaled(BoundsOf(a).low), scaled(BoundsOf(a).high)});
}

}  // namespace

bool IsSymbolic(int64_t size) { return size >= kFirstSymbolicSize && Table::Instance().Has(size); }

bool IsSymbolic(const Ints& sizes) {
  return std::ranges::any_of(sizes, [](int64_t size) { return IsSymbolic(size); });
}

bool IsSymbolicArg(const Arg& arg) {
  return arg.kind() == Arg::Kind::kInt ? IsSymbolic(arg.integer())
                                       : arg.kind() == Arg::Kind::kInts && IsSymbolic(arg.ints());
}

absl::StatusOr<int64_t> SizeOf(const Symbol& symbol) {
  SymbolHolds holds;
  GO_ASSIGN_OR_RETURN(const int64_t size, SizeOf(symbol, holds));
  Table::Instance().HoldForever(size);
  return size;
}

int64_t SizeOfHeld(const Symbol& symbol) {
  SymbolHolds holds;
  return *SizeOf(symbol, holds);
}

void HoldSymbols(int64_t size, SymbolHolds& holds) { Table::Instance().Hold(size, holds); }

absl::StatusOr<int64_t> SizeOf(const Symbol& symbol, SymbolHolds& holds) {
  if (!IsPlainName(symbol.name) || NamedConstant(symbol.name) || symbol.name.size() > kMaxText)
    return Invalid("'", symbol.name, "' cannot name a symbol");
  constexpr int64_t kLargestExample = int64_t{1} << 56;
  if (symbol.min < 0 || symbol.example < symbol.min ||
      symbol.example > std::min(symbol.max, kLargestExample)) {
    return Invalid("expected 0 <= min <= example <= max for the symbol ", symbol.name, ", found ",
                   symbol.min, ", ", symbol.example, " and ", symbol.max);
  }
  return Table::Instance().InternAndHold(
      {.polynomial = {},
       .symbol = symbol,
       .text = symbol.name,
       .bounds = {static_cast<long double>(symbol.min),
                  symbol.max == INT64_MAX ? HUGE_VALL : static_cast<long double>(symbol.max)}},
      holds);
}

int64_t Combine(SizeOp op, int64_t a, int64_t b) {
  if (a == kBadSize || b == kBadSize) return kBadSize;
  if (TakesFloat(op)) return Scale(op, a, b);
  if (!IsSymbolic(a) && !IsSymbolic(b)) return CombineNumbers(op, a, b);
  if (op == SizeOp::kAdd || op == SizeOp::kMul) return AddOrMultiply(op, a, b);
  if (op == SizeOp::kFloorDiv || op == SizeOp::kMod) return Divide(op, a, b);
  if (op != SizeOp::kLess && SizeText(b) < SizeText(a)) std::swap(a, b);
  if (op == SizeOp::kEqual || op == SizeOp::kLess) {
    const std::optional<bool> known = Decide(op, a, b);
    return known ? static_cast<int64_t>(*known) : MakeAtom(op, a, b, {0, 1});
  }
  const bool least = op == SizeOp::kMin;
  if (Decide(SizeOp::kLess, a, b) == false) return least ? b : a;
  if (Decide(SizeOp::kLess, b, a) == false) return least ? a : b;
  const auto pick = [&](long double x, long double y) { return (x < y) == least ? x : y; };
  return MakeAtom(
      op, a, b, {pick(BoundsOf(a).low, BoundsOf(b).low), pick(BoundsOf(a).high, BoundsOf(b).high)});
}

absl::Status WhyBadSize(int64_t a, int64_t b) {
  if (b == 0) return Invalid("the size divides by zero");
  const auto weight = [](int64_t size) {
    double sum = 1;
    for (const auto& term : PolynomialOf(size)) sum += std::fabs(static_cast<double>(term.second));
    return sum;
  };
  if (weight(a) * weight(b) >= 0x1p62 || (!IsSymbolic(a) && !IsSymbolic(b)))
    return Invalid("the size overflows");
  return AboveLimit("the size expression, multiplied out,", kMaxText, "characters");
}

SizeParts PartsOf(int64_t size) {
  const Entry& entry = EntryOf(size);
  if (entry.polynomial.empty())
    return {entry.symbol ? &*entry.symbol : nullptr, entry.op, entry.a, entry.b};
  auto [factors, coefficient] = *InOrder(entry.polynomial).back().second;
  if (entry.polynomial.size() > 1) {
    const int64_t last = SizeOfPolynomial({{factors, coefficient}});
    return {nullptr, SizeOp::kAdd, SubtractSizes(size, last), last};
  }
  const int64_t last = coefficient != 1 ? coefficient : std::ranges::max(factors, {}, SizeText);
  Factors others = factors;
  if (coefficient == 1) others.erase(std::ranges::find(others, last));
  return {nullptr, SizeOp::kMul, SizeOfPolynomial({{others, 1}}), last};
}

std::optional<bool> Decide(SizeOp comparison, int64_t a, int64_t b) {
  if (a == kBadSize || b == kBadSize) return std::nullopt;
  // The difference cancels what the two share, but may overflow.
  const Bounds shared = BoundsOf(SubtractSizes(a, b));
  const long double low = std::max(shared.low, BoundsOf(a).low - BoundsOf(b).high);
  const long double high = std::min(shared.high, BoundsOf(a).high - BoundsOf(b).low);
  if (comparison == SizeOp::kLess)
    return high < 0 || low >= 0 ? std::optional(high < 0) : std::nullopt;
  if (low > 0 || high < 0) return false;
  return low == high ? std::optional(true) : std::nullopt;
}

std::optional<bool> SameSizes(const Ints& a, const Ints& b) {
  if (a.size() != b.size()) return false;
  std::optional<bool> same = true;
  for (size_t i = 0; i < a.size(); ++i) {
    const std::optional<bool> equal = Decide(SizeOp::kEqual, a[i], b[i]);
    if (equal == false) return false;
    if (!equal) same.reset();
  }
  return same;
}

int64_t Evaluate(int64_t size, const SizeBindings& bindings) {
  if (!IsSymbolic(size) || size == kBadSize) return size;
  const Entry& entry = EntryOf(size);
  if (entry.symbol) {
    const auto bound = bindings.find(entry.symbol->name);
    return bound == bindings.end() ? entry.symbol->example : bound->second;
  }
  if (entry.polynomial.empty())
    return Combine(entry.op, Evaluate(entry.a, bindings), Evaluate(entry.b, bindings));
  int64_t sum = 0;
  for (const auto& [factors, coefficient] : entry.polynomial) {
    int64_t term = coefficient;
    for (const int64_t atom : factors) term = Combine(SizeOp::kMul, term, Evaluate(atom, bindings));
    sum = Combine(SizeOp::kAdd, sum, term);
  }
  return sum;
}

Ints Evaluate(Ints sizes, const SizeBindings& bindings) {
  for (int64_t& size : sizes) size = Evaluate(size, bindings);
  return sizes;
}

Arg EvaluateArg(const Arg& arg, const SizeBindings& bindings) {
  if (arg.kind() == Arg::Kind::kInt) return Evaluate(arg.integer(), bindings);
  return arg.kind() == Arg::Kind::kInts ? Arg(Evaluate(arg.ints(), bindings)) : arg;
}

void CollectSymbols(int64_t size, std::set<Symbol>& symbols) {
  if (!IsSymbolic(size)) return;
  const Entry& entry = EntryOf(size);
  if (entry.symbol) symbols.insert(*entry.symbol);
  CollectSymbols(entry.a, symbols);
  CollectSymbols(entry.b, symbols);
  for (const auto& [factors, coefficient] : entry.polynomial) {
    for (const int64_t atom : factors) CollectSymbols(atom, symbols);
  }
}

std::string SizeText(int64_t size) { return IsSymbolic(size) ? EntryOf(size).text : Cat(size); }

}  // namespace graphopt
