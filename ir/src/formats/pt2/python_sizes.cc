#include "ir/internal/formats/python_sizes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "absl/strings/numbers.h"
#include "ir/internal/support/lexer.h"

namespace graphopt {
namespace {

int64_t Times(int64_t a, int64_t b) { return Combine(SizeOp::kMul, a, b); }
int64_t Not(int64_t a) { return Combine(SizeOp::kEqual, a, 0); }

// A size times or over a positive factor, rounded to a double.
struct Rounded {
  SizeOp op = SizeOp::kTimesFloat;
  int64_t size = 0;
  double factor = 1;
};

// Sizes pass through floats on their way to floor or ceil, as when an image is scaled by 1.5. This
// is (above + rounded) / below, where `below` is positive.
struct Ratio {
  int64_t above = 0;
  int64_t below = 1;
  Rounded rounded = {};

  bool is_exact() const { return rounded.size == 0; }
  // Whether a double holds it, and scaling by `below` commutes with rounding.
  bool is_binary() const { return below > 0 && std::has_single_bit(static_cast<uint64_t>(below)); }
};
using Result = absl::StatusOr<Ratio>;

// At most one of the two has a rounded part.
Ratio Sum(Ratio a, Ratio b) {
  if (a.is_exact() && !b.is_exact()) std::swap(a, b);
  a.rounded.size = Times(a.rounded.size, b.below);
  return {Combine(SizeOp::kAdd, Times(a.above, b.below), Times(b.above, a.below)),
          Times(a.below, b.below), a.rounded};
}
Ratio Negated(Ratio a) {
  a.rounded.size = Times(a.rounded.size, -1);
  return {Times(a.above, -1), a.below, a.rounded};
}
int64_t Floor(Ratio a) {
  const auto& [op, size, factor] = a.rounded;
  const int64_t whole = Combine(op, size, std::bit_cast<int64_t>(factor));
  return Combine(SizeOp::kFloorDiv, Combine(SizeOp::kAdd, a.above, whole), a.below);
}
int64_t Ceil(Ratio a) { return Times(Floor(Negated(a)), -1); }

// A tie goes to the even integer.
int64_t Round(Ratio a) {
  const int64_t up = Floor(Sum(a, {1, 2}));
  const int64_t down = Ceil(Sum(a, {-1, 2}));
  return SubtractSizes(up, Times(SubtractSizes(up, down), Combine(SizeOp::kMod, up, 2)));
}

// Exact for a number whose products with sizes a double holds exactly.
Ratio FloatRatio(double number) {
  constexpr int64_t kScale = 1 << 12;
  for (int64_t below = 1; below <= kScale && std::fabs(number) < kScale; below *= 2) {
    const double above = number * static_cast<double>(below);
    if (above == std::floor(above)) return Ratio{static_cast<int64_t>(above), below};
  }
  return {0, 1, {SizeOp::kTimesFloat, number < 0 ? -1 : 1, std::fabs(number)}};
}

// Of two of which one or both have a rounded part. A second rounding cannot be expressed.
Result RoundedBinary(std::string_view name, Ratio a, Ratio b) {
  const auto is = [&](auto... names) { return ((name == names) || ...); };
  const auto is_factor = [](const Ratio& x) {
    return x.above == 0 && x.below == 1 && x.rounded.op == SizeOp::kTimesFloat &&
           std::abs(x.rounded.size) == 1;
  };
  if ((a.is_exact() || b.is_exact()) && a.is_binary() && b.is_binary()) {
    const bool multiplies = is("Mul", "*");
    if (multiplies && b.is_exact()) std::swap(a, b);
    if ((multiplies || is("FloatTrueDiv", "/")) && is_factor(b)) {
      return Ratio{0,
                   a.below,
                   {multiplies ? SizeOp::kTimesFloat : SizeOp::kOverFloat,
                    Times(a.above, b.rounded.size), b.rounded.factor}};
    }
    // Adding a number rounds again, but past an integer only if that drops bits of the product.
    // A half, which is how Python code rounds, does not.
    const Ratio& exact = a.is_exact() ? a : b;
    if (is("Add", "+") && exact.above == 1 && exact.below == 2) return Sum(a, b);
    const Ratio difference = Sum(a, Negated(b));
    const int64_t less = Combine(SizeOp::kLess, Floor(difference), 0);
    const int64_t greater = Combine(SizeOp::kLess, 0, Ceil(difference));
    if (is("StrictLessThan", "<")) return Ratio{less};
    if (is("StrictGreaterThan", ">")) return Ratio{greater};
    if (is("GreaterThan", ">=")) return Ratio{Not(less)};
    if (is("LessThan", "<=")) return Ratio{Not(greater)};
    if (is("Equality", "Eq", "==")) return Ratio{Times(Not(less), Not(greater))};
    if (is("Unequality", "Ne", "!=")) return Ratio{Combine(SizeOp::kAdd, less, greater)};
  }
  return Unimplemented("'", name, "' of a float that has been rounded is not supported");
}

Result ExactBinary(std::string_view name, Ratio a, Ratio b) {
  const auto is = [&](auto... names) { return ((name == names) || ...); };
  const int64_t left = Times(a.above, b.below);
  const int64_t right = Times(b.above, a.below);
  const int64_t common = Times(a.below, b.below);
  const auto whole = [&](SizeOp op) { return Ratio{Combine(op, left, right)}; };
  if (is("Add", "+")) return Sum(a, b);
  if (is("-")) return Sum(a, Negated(b));
  if (is("Mul", "*", "And", "and")) return Ratio{Times(a.above, b.above), common};
  if (is("Or", "or")) return Ratio{Not(Times(Not(a.above), Not(b.above)))};
  if (is("FloorDiv", "CleanDiv", "//")) return whole(SizeOp::kFloorDiv);
  if (is("CeilDiv")) return Ratio{Ceil({left, right})};
  if (is("Mod", "PythonMod", "%")) return Ratio{Combine(SizeOp::kMod, left, right), common};
  if (is("Min", "min", "torch.sym_min")) return Ratio{Combine(SizeOp::kMin, left, right), common};
  if (is("Max", "max", "torch.sym_max")) return Ratio{Combine(SizeOp::kMax, left, right), common};
  if (is("Equality", "Eq", "==")) return whole(SizeOp::kEqual);
  if (is("Unequality", "Ne", "!=")) return Ratio{Not(whole(SizeOp::kEqual).above)};
  if (is("StrictLessThan", "<")) return whole(SizeOp::kLess);
  if (is("GreaterThan", ">=")) return Ratio{Not(whole(SizeOp::kLess).above)};
  if (is("StrictGreaterThan", ">")) return ExactBinary("<", b, a);
  if (is("LessThan", "<=")) return ExactBinary(">=", b, a);
  if (is("IntTrueDiv", "FloatTrueDiv", "Rational", "/") && Decide(SizeOp::kLess, right, 0) == false)
    return Ratio{left, right};
  constexpr int64_t kHighestPower = 16;
  if (is("Pow", "PowByNatural", "**") && b.below == 1 && b.above >= 0 && b.above <= kHighestPower)
    return Ratio{Product(Ints(b.above, a.above)), Product(Ints(b.above, a.below))};
  return Unimplemented("'", name, "' is not supported here");
}

Result Binary(std::string_view name, Ratio a, Ratio b) {
  if (!a.is_exact() || !b.is_exact()) return RoundedBinary(name, a, b);
  Result result = ExactBinary(name, a, b);
  if (result.ok() && result->above == kBadSize) return WhyBadSize(a.above, b.above);
  return result;
}

Result Apply(std::string_view name, const std::vector<Ratio>& args) {
  const auto is = [&](auto... names) { return ((name == names) || ...); };
  if (args.empty()) return Invalid("'", name, "' has no arguments");
  Ratio a = args[0];
  if (args.size() == 1) {
    if (is("Integer", "Float", "ToFloat", "Identity", "float", "torch.sym_float")) return a;
    if (is("Not", "torch.sym_not") && a.is_exact()) return Ratio{Not(a.above)};
    if (is("RoundToInt", "round")) return Ratio{Round(a)};
    if (is("FloorToInt", "floor", "math.floor")) return Ratio{Floor(a)};
    if (is("CeilToInt", "ceiling", "math.ceil")) return Ratio{Ceil(a)};
    if (is("neg")) return Negated(a);
    if (is("Abs", "abs")) return Binary("Max", a, Negated(a));
    if (!is("TruncToInt", "TruncToFloat", "math.trunc", "int", "torch.sym_int"))
      return Unimplemented("'", name, "' is not supported");
    return Ratio{Combine(SizeOp::kAdd, Combine(SizeOp::kMax, Floor(a), 0),
                         Combine(SizeOp::kMin, Ceil(a), 0))};
  }
  if (is("Where", "torch.sym_ite") && args.size() == 3 &&
      std::ranges::all_of(args, &Ratio::is_exact)) {
    return Sum({Times(a.above, args[1].above), args[1].below},
               {Times(Not(a.above), args[2].above), args[2].below});
  }
  for (size_t i = 1; i < args.size(); ++i) {
    GO_ASSIGN_OR_RETURN(a, Binary(is("ModularIndexing") ? i == 1 ? "//" : "%" : name, a, args[i]));
  }
  return a;
}

// Both texts are Python expressions.
class SizeParser {
 public:
  SizeParser(std::string_view text, SymbolFinder symbol_of, ShapeFinder shape_of)
      : lexer_(text, "<size>"), symbol_of_(std::move(symbol_of)), shape_of_(std::move(shape_of)) {}

  absl::StatusOr<int64_t> Run() {
    GO_ASSIGN_OR_RETURN(const Ratio ratio, ParseLevel(0));
    if (lexer_.peek().kind != Token::Kind::kEnd) return lexer_.Expected("nothing more");
    const int64_t size = Floor(ratio);
    if (size == kBadSize || !ratio.is_exact() || Times(size, ratio.below) != ratio.above)
      return Unimplemented("it is not an integer, or is too large");
    return size;
  }

 private:
  Result ParseLevel(size_t level) {
    using Operators = std::array<std::string_view, 6>;
    constexpr auto kLevels = std::to_array<Operators>(
        {{"or"}, {"and"}, {"==", "!=", "<", "<=", ">", ">="}, {"+", "-"}, {"*", "/", "//", "%"}});
    constexpr size_t kComparisons = 2;
    if (level == kLevels.size()) return ParsePower();
    const bool negated = level == kComparisons && lexer_.Accept("not");
    GO_ASSIGN_OR_RETURN(Ratio left, ParseLevel(level + 1));
    const auto is_next = [&](std::string_view symbol) { return lexer_.Sees(symbol); };
    // A chain of comparisons means something else, and is left over.
    for (bool more = true; more && std::ranges::any_of(kLevels[level], is_next);
         more = level != kComparisons) {
      const Token symbol = lexer_.Next();
      GO_ASSIGN_OR_RETURN(const Ratio right, ParseLevel(level + 1));
      GO_ASSIGN_OR_RETURN(left, Binary(symbol.text, left, right));
    }
    return negated ? Ratio{Not(left.above)} : left;
  }

  Result ParsePower() {
    const bool negative = lexer_.Accept("-");
    GO_ASSIGN_OR_RETURN(Ratio base, ParseAtom());
    if (lexer_.Sees("*") && lexer_.SeesSecond("*")) {
      lexer_.Next();
      lexer_.Next();
      GO_ASSIGN_OR_RETURN(const Ratio exponent, ParseAtom());
      GO_ASSIGN_OR_RETURN(base, Binary("**", base, exponent));
    }
    return negative ? Negated(base) : base;
  }

  Result ParseAtom() {
    if (lexer_.Accept("(")) {
      GO_ASSIGN_OR_RETURN(const Ratio inner, ParseLevel(0));
      GO_RETURN_IF_ERROR(lexer_.Expect(")"));
      return inner;
    }
    if (lexer_.SeesConstant() && !lexer_.SeesSecond("(")) {
      GO_ASSIGN_OR_RETURN(const Arg constant, lexer_.ExpectConstant());
      double number = constant.is_number() ? constant.number() : 0;
      if (constant.is_number() && constant.kind() != Arg::Kind::kFloat)
        return Ratio{constant.integer()};
      if (constant.is_number() ||
          (constant.kind() == Arg::Kind::kString && absl::SimpleAtod(constant.text(), &number)))
        return FloatRatio(number);
      return Invalid("expected a number, found ", constant);
    }
    GO_ASSIGN_OR_RETURN(Token name, lexer_.ExpectName("a size"));
    if (name.text == "true" || name.text == "false") return Ratio{name.text == "true" ? 1 : 0};
    if (name.text == "L" && shape_of_) return ParseInputSize();
    std::vector<Ratio> args;
    const bool symbol = name.text == "Symbol";
    const bool called = lexer_.Accept("(");
    if (called) {
      GO_RETURN_IF_ERROR(lexer_.List(")", [&]() -> absl::Status {
        if (!lexer_.AcceptKeyword().empty()) return lexer_.ExpectConstant().status();
        if (symbol) {
          GO_ASSIGN_OR_RETURN(name.text, lexer_.ExpectString());
        } else {
          GO_ASSIGN_OR_RETURN(args.emplace_back(), ParseLevel(0));
        }
        return absl::OkStatus();
      }));
    }
    if (called && !symbol) return Apply(name.text, args);
    GO_ASSIGN_OR_RETURN(const int64_t size, symbol_of_(name.text));
    return Ratio{size};
  }

  // What follows the L of L['batch']['ids'][0].size()[1].
  Result ParseInputSize() {
    std::vector<std::string> path;
    while (path.empty() || !lexer_.Sees("(")) {
      if (lexer_.Accept(".")) {
        GO_ASSIGN_OR_RETURN(const Token field, lexer_.ExpectName("a field"));
        path.push_back(field.text);
        continue;
      }
      GO_RETURN_IF_ERROR(lexer_.Expect("["));
      GO_ASSIGN_OR_RETURN(const Arg key, lexer_.ExpectConstant());
      GO_RETURN_IF_ERROR(lexer_.Expect("]"));
      path.push_back(key.kind() == Arg::Kind::kString ? key.text() : ToString(key));
    }
    constexpr std::string_view kSize = ".size";
    if (path.back() == "size") {
      path.pop_back();
    } else if (path.back().ends_with(kSize)) {
      path.back().resize(path.back().size() - kSize.size());
    } else {
      return Unimplemented("only sizes are supported");
    }
    for (const std::string_view symbol : {"(", ")"}) GO_RETURN_IF_ERROR(lexer_.Expect(symbol));
    GO_ASSIGN_OR_RETURN(const Ints dim, lexer_.ExpectInts());
    const Ints* shape = shape_of_(path);
    if (shape == nullptr || dim.size() != 1 || dim[0] < 0 || dim[0] >= std::ssize(*shape))
      return Invalid("no such input or dim");
    return Ratio{(*shape)[dim[0]]};
  }

  Lexer lexer_;
  SymbolFinder symbol_of_;
  ShapeFinder shape_of_;
};

}  // namespace

absl::StatusOr<int64_t> ParsePythonSize(std::string_view text, const SymbolFinder& symbol_of,
                                        const ShapeFinder& shape_of) {
  return SizeParser(text, symbol_of, shape_of).Run();
}

absl::StatusOr<int64_t> ParsePythonSize(std::string_view text, const SymbolScope& symbols,
                                        const ShapeFinder& shape_of) {
  const auto symbol_of = [&](const std::string& name) -> absl::StatusOr<int64_t> {
    if (symbols.contains(name)) return symbols.at(name);
    return Invalid("unknown name '", name, "'");
  };
  return ParsePythonSize(text, symbol_of, shape_of);
}

int64_t SizeOfCall(std::string_view function, const Ints& operands, int64_t recorded) {
  using Pair = std::pair<std::string_view, std::string_view>;
  constexpr auto kOperators = std::to_array<Pair>({{"add", "+"},
                                                   {"sub", "-"},
                                                   {"mul", "*"},
                                                   {"floordiv", "//"},
                                                   {"mod", "%"},
                                                   {"pow", "**"},
                                                   {"eq", "=="},
                                                   {"ne", "!="},
                                                   {"lt", "<"},
                                                   {"le", "<="},
                                                   {"gt", ">"},
                                                   {"ge", ">="},
                                                   {"and_", "and"},
                                                   {"or_", "or"},
                                                   {"neg", "neg"}});
  for (const auto& [name, symbol] : kOperators) {
    if (function == Cat("_operator.", name)) function = symbol;
  }
  std::vector<Ratio> args;
  args.reserve(operands.size());
  std::set<Symbol> symbols;
  for (const int64_t operand : operands) {
    args.push_back({operand});
    CollectSymbols(operand, symbols);
    // On other integers, these two work bit by bit.
    if ((function == "and" || function == "or") &&
        (Decide(SizeOp::kLess, operand, 0) != false || Decide(SizeOp::kLess, operand, 2) != true))
      return recorded;
  }
  const Result computed = Apply(function, args);
  if (!computed.ok() || computed->below != 1) return recorded;
  for (const int64_t small : {0, 1}) {
    SizeBindings all;
    for (const Symbol& symbol : symbols) {
      if (symbol.min > small) continue;
      all[symbol.name] = small;
      for (const SizeBindings& sizes : {all, SizeBindings{{symbol.name, small}}}) {
        const int64_t value = Evaluate(computed->above, sizes);
        if (value != kBadSize && value != Evaluate(recorded, sizes)) return computed->above;
      }
    }
  }
  return recorded;
}

}  // namespace graphopt
