// Parses the expressions of checks and replacements. Operators bind as in Python.
#include <array>
#include <utility>

#include "ir/internal/ops/draws.h"
#include "patterns/src/language/parser.h"

namespace graphopt {
namespace {

using ExprKind = Expr::Kind;

struct Operator {
  std::string_view symbol;
  ExprKind kind;
  int level;  // higher binds tighter
};

// Each part of an expression keeps its text for messages.
constexpr size_t kShownBytes = 500;

constexpr int kNotLevel = 2;
constexpr int kComparisonLevel = 3;
constexpr int kNegateLevel = 6;
constexpr auto kOperators = std::to_array<Operator>({
    {"or", ExprKind::kOr, 0},
    {"and", ExprKind::kAnd, 1},
    {"==", ExprKind::kEqual, kComparisonLevel},
    {"!=", ExprKind::kNotEqual, kComparisonLevel},
    {"<", ExprKind::kLess, kComparisonLevel},
    {"<=", ExprKind::kLessEqual, kComparisonLevel},
    {">", ExprKind::kGreater, kComparisonLevel},
    {">=", ExprKind::kGreaterEqual, kComparisonLevel},
    {"+", ExprKind::kAdd, 4},
    {"-", ExprKind::kSubtract, 4},
    {"*", ExprKind::kMultiply, 5},
    {"/", ExprKind::kDivide, 5},
    {"//", ExprKind::kFloorDivide, 5},
});

template <typename... Children>
Expr Make(ExprKind kind, Children... children) {
  Expr expr{kind};
  (expr.children.push_back(std::move(children)), ...);
  return expr;
}

const Operator* NextOperator(const Lexer& lexer, int lowest_level) {
  const char first = lexer.peek().text[0];
  for (const Operator& op : kOperators) {
    if (op.symbol[0] == first && op.level >= lowest_level && lexer.Sees(op.symbol)) return &op;
  }
  return nullptr;
}

// The name after 'for', if the list that starts here has the form [item for name in list].
std::optional<Token> LoopName(Lexer lexer) {
  lexer.Next();
  for (int depth = 0; depth >= 0 && (depth > 0 || !lexer.Sees(",")); lexer.Next()) {
    if (lexer.peek().kind == Token::Kind::kEnd || lexer.peek().kind == Token::Kind::kError) break;
    if (depth == 0 && lexer.Accept("for"))
      return lexer.peek().is_name() && lexer.SeesSecond("in") ? std::optional(lexer.peek())
                                                              : std::nullopt;
    if (lexer.Sees("(") || lexer.Sees("[")) ++depth;
    if (lexer.Sees(")") || lexer.Sees("]")) --depth;
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<Expr> RuleParser::ParseFor(const Token& name) {
  lexer_.Next();
  GO_ASSIGN_OR_RETURN(const int slot, NewName(name));
  GO_ASSIGN_OR_RETURN(Expr item, ParseExpr());
  // The name is bound in the item alone.
  names_[slot].clear();
  GO_RETURN_IF_ERROR(lexer_.Expect("for"));
  lexer_.Next();
  GO_RETURN_IF_ERROR(lexer_.Expect("in"));
  GO_ASSIGN_OR_RETURN(Expr list, ParseExpr());
  GO_RETURN_IF_ERROR(lexer_.Expect("]"));
  Expr loop = Make(ExprKind::kFor, std::move(list), std::move(item));
  loop.slot = slot;
  return loop;
}

// Most expressions pass through here and through ParsePostfix() as they are. With one named result,
// they are not moved on the way.
absl::StatusOr<Expr> RuleParser::ParseExpr() {
  const Token first = {.text = {}, .offset = lexer_.peek().offset};
  absl::StatusOr<Expr> expr = ParseOperators(0);
  if (expr.ok() && lexer_.Accept("if")) {
    expr = ParseConditional(*std::move(expr));
    if (expr.ok()) expr->text = lexer_.TextSince(first).substr(0, kShownBytes);
  }
  return expr;
}

absl::StatusOr<Expr> RuleParser::ParseConditional(Expr then) {
  GO_ASSIGN_OR_RETURN(Expr condition, ParseOperators(0));
  GO_RETURN_IF_ERROR(lexer_.Expect("else"));
  GO_ASSIGN_OR_RETURN(Expr otherwise, ParseExpr());
  return Make(ExprKind::kIf, std::move(condition), std::move(then), std::move(otherwise));
}

// Takes the operators of `level` and above.
absl::StatusOr<Expr> RuleParser::ParseOperators(int level) {
  GO_RETURN_IF_ERROR(Spend(1));
  const Token first = lexer_.peek();
  Expr left;
  const bool negate = lexer_.Sees("-") && !lexer_.SeesConstant();
  if (negate || (level <= kNotLevel && lexer_.Sees("not"))) {
    lexer_.Next();
    GO_ASSIGN_OR_RETURN(Expr operand, ParseOperators(negate ? kNegateLevel : kNotLevel));
    left = Make(negate ? ExprKind::kNegate : ExprKind::kNot, std::move(operand));
  } else {
    GO_ASSIGN_OR_RETURN(left, ParsePostfix());
  }
  bool compared = false;
  while (true) {
    if (left.kind != ExprKind::kLiteral) left.text = lexer_.TextSince(first).substr(0, kShownBytes);
    const Operator* op = NextOperator(lexer_, level);
    if (op == nullptr) return left;
    if (op->level == kComparisonLevel && std::exchange(compared, true)) {
      return lexer_.Error(lexer_.peek(), "comparisons do not chain; join them with 'and'");
    }
    lexer_.Next();
    GO_ASSIGN_OR_RETURN(Expr right, ParseOperators(op->level + 1));
    left = Make(op->kind, std::move(left), std::move(right));
  }
}

absl::StatusOr<Expr> RuleParser::ParsePostfix() {
  absl::StatusOr<Expr> expr = ParsePrimary();
  if (expr.ok() && lexer_.Sees("[")) expr = ParseSubscripts(*std::move(expr));
  return expr;
}

absl::StatusOr<Expr> RuleParser::ParseSubscripts(Expr expr) {
  while (lexer_.Accept("[")) {
    GO_RETURN_IF_ERROR(Spend(1));
    GO_ASSIGN_OR_RETURN(Expr start, lexer_.Sees(":") ? Expr{} : ParseExpr());
    if (lexer_.Accept(":")) {
      GO_ASSIGN_OR_RETURN(Expr end, lexer_.Sees("]") ? Expr{} : ParseExpr());
      expr = Make(ExprKind::kSlice, std::move(expr), std::move(start), std::move(end));
    } else {
      expr = Make(ExprKind::kIndex, std::move(expr), std::move(start));
    }
    GO_RETURN_IF_ERROR(lexer_.Expect("]"));
  }
  return expr;
}

absl::StatusOr<std::vector<Expr>> RuleParser::ParseExprList(std::string_view close) {
  std::vector<Expr> items;
  lexer_.Next();
  GO_RETURN_IF_ERROR(lexer_.List(close, [&]() -> absl::Status {
    GO_ASSIGN_OR_RETURN(items.emplace_back(), ParseExpr());
    return absl::OkStatus();
  }));
  return items;
}

absl::StatusOr<Expr> RuleParser::ParsePrimary() {
  Expr expr;
  if (lexer_.Accept("(")) {
    GO_ASSIGN_OR_RETURN(expr, ParseExpr());
    GO_RETURN_IF_ERROR(lexer_.Expect(")"));
  } else if (lexer_.Sees("[")) {
    if (const std::optional<Token> name = LoopName(lexer_)) return ParseFor(*name);
    expr.kind = ExprKind::kList;
    GO_ASSIGN_OR_RETURN(expr.children, ParseExprList("]"));
  } else if (lexer_.SeesConstant()) {
    GO_ASSIGN_OR_RETURN(expr.literal, lexer_.ExpectConstant());
  } else if (lexer_.peek().is_name() && lexer_.SeesSecond("(")) {
    return ParseCall();
  } else {
    GO_ASSIGN_OR_RETURN(const Token name, lexer_.ExpectName("an expression"));
    expr.kind = ExprKind::kName;
    expr.slot = FindName(name.text);
    if (expr.slot < 0)
      return lexer_.Error(name, "'", name.text, "' is not bound by the pattern or a 'let'");
  }
  return expr;
}

absl::StatusOr<Expr> RuleParser::ParseCall() {
  const Token name = lexer_.Next();
  Expr call;
  if (const OpId op = FormWithoutDraws(contents_.FindOp(name.text))) {
    if (!(*contents_.ops)[op].pure)
      return lexer_.Error(name, "a rule cannot add '", name.text, "', which is not pure");
    call.kind = ExprKind::kOp;
    call.op = op;
    builds_ = true;
    GO_ASSIGN_OR_RETURN(call.children, ParseArguments<Expr>(name, op, [&] { return ParseExpr(); }));
    return call;
  }
  int arity = 0;
  if (const auto found = contents_.functions.find(name.text); found != contents_.functions.end()) {
    call.kind = ExprKind::kFunction;
    call.function = found->second;
    arity = call.function->arity;
    builds_ = builds_ || call.function->builds;
  } else if (const auto defined = contents_.definitions.find(name.text);
             defined != contents_.definitions.end()) {
    call.kind = ExprKind::kDefinition;
    call.definition = defined->second;
    arity = call.definition->arity;
    builds_ = builds_ || call.definition->builds;
    GO_RETURN_IF_ERROR(Spend(call.definition->size));
  } else {
    return UnknownCall(name);
  }
  GO_ASSIGN_OR_RETURN(call.children, ParseExprList(")"));
  if (std::ssize(call.children) != arity) {
    return lexer_.Error(name, "'", name.text, "' takes ", arity, " arguments, found ",
                        call.children.size());
  }
  return call;
}

}  // namespace graphopt
