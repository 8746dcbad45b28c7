// Size expressions in the text formats.
#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "ir/internal/sizes/size_expr.h"
#include "ir/internal/support/lexer.h"

namespace graphopt {
namespace {

absl::StatusOr<int64_t> Checked(const Lexer& lexer, const Token& first, SizeOp op, int64_t a,
                                int64_t b) {
  const int64_t size = Combine(op, a, b);
  if (size != kBadSize) return size;
  return At(WhyBadSize(a, b), lexer.Place(first));
}

absl::StatusOr<int64_t> ParseFloatBits(Lexer& lexer) {
  const Token first = lexer.peek();
  GO_ASSIGN_OR_RETURN(const Arg number, lexer.ExpectConstant());
  if (!number.is_number() || !(number.number() > 0))
    return lexer.Error(first, "expected a positive number, found ", number);
  return std::bit_cast<int64_t>(number.number());
}

absl::StatusOr<int64_t> ParseFactor(Lexer& lexer, const SymbolScope& symbols) {
  if (lexer.SeesConstant()) return lexer.ExpectInteger();
  const Token first = lexer.peek();
  const int64_t sign = lexer.Accept("-") ? -1 : 1;
  int64_t size = 0;
  using Function = std::pair<std::string_view, SizeOp>;
  constexpr auto kFunctions = std::to_array<Function>({{"mod", SizeOp::kMod},
                                                       {"min", SizeOp::kMin},
                                                       {"max", SizeOp::kMax},
                                                       {"eq", SizeOp::kEqual},
                                                       {"lt", SizeOp::kLess},
                                                       {"floor_mul", SizeOp::kTimesFloat},
                                                       {"floor_div", SizeOp::kOverFloat}});
  const auto* function = std::ranges::find(kFunctions, lexer.peek().text, &Function::first);
  if (function != kFunctions.end() && lexer.SeesSecond("(")) {
    lexer.Next();
    lexer.Next();
    GO_ASSIGN_OR_RETURN(const int64_t a, ParseSize(lexer, symbols));
    GO_RETURN_IF_ERROR(lexer.Expect(","));
    GO_ASSIGN_OR_RETURN(const int64_t b, TakesFloat(function->second) ? ParseFloatBits(lexer)
                                                                      : ParseSize(lexer, symbols));
    GO_RETURN_IF_ERROR(lexer.Expect(")"));
    GO_ASSIGN_OR_RETURN(size, Checked(lexer, first, function->second, a, b));
  } else if (lexer.Accept("(")) {
    GO_ASSIGN_OR_RETURN(size, ParseSize(lexer, symbols));
    GO_RETURN_IF_ERROR(lexer.Expect(")"));
  } else {
    const auto symbol = symbols.find(lexer.peek().text);
    if (!lexer.peek().is_name() || symbol == symbols.end())
      return lexer.Expected(symbols.empty() ? "an integer" : "an integer or a symbol");
    lexer.Next();
    size = symbol->second;
  }
  return Checked(lexer, first, SizeOp::kMul, size, sign);
}

absl::StatusOr<int64_t> ParseTerm(Lexer& lexer, const SymbolScope& symbols) {
  const Token first = lexer.peek();
  GO_ASSIGN_OR_RETURN(int64_t size, ParseFactor(lexer, symbols));
  while (lexer.Sees("*") || lexer.Sees("//")) {
    const SizeOp op = lexer.Next().text == "*" ? SizeOp::kMul : SizeOp::kFloorDiv;
    GO_ASSIGN_OR_RETURN(const int64_t factor, ParseFactor(lexer, symbols));
    GO_ASSIGN_OR_RETURN(size, Checked(lexer, first, op, size, factor));
  }
  return size;
}

}  // namespace

absl::StatusOr<int64_t> ParseSize(Lexer& lexer, const SymbolScope& symbols) {
  const Token first = lexer.peek();
  GO_ASSIGN_OR_RETURN(int64_t size, ParseTerm(lexer, symbols));
  while (lexer.Sees("+") || lexer.Sees("-")) {
    const int64_t sign = lexer.Next().text == "+" ? 1 : -1;
    GO_ASSIGN_OR_RETURN(int64_t term, ParseTerm(lexer, symbols));
    GO_ASSIGN_OR_RETURN(term, Checked(lexer, first, SizeOp::kMul, term, sign));
    GO_ASSIGN_OR_RETURN(size, Checked(lexer, first, SizeOp::kAdd, size, term));
  }
  return size;
}

}  // namespace graphopt
