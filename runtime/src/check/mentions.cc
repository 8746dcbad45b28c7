#include "runtime/src/check/mentions.h"

#include <algorithm>
#include <optional>
#include <set>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/declared.h"

namespace graphopt {
namespace {

constexpr int64_t kLongestDim = 1 << 20;

// The value of an integer, or of a sum or a product of them.
std::optional<int64_t> IntegerOf(const Expr& expr) {
  using enum Expr::Kind;
  if (expr.kind == kLiteral && expr.literal.kind() == Arg::Kind::kInt)
    return expr.literal.integer();
  if (expr.kind != kAdd && expr.kind != kSubtract && expr.kind != kMultiply) return std::nullopt;
  const std::optional<int64_t> a = IntegerOf(expr.children[0]);
  const std::optional<int64_t> b = IntegerOf(expr.children[1]);
  if (!a || !b || std::max(*a, *b) > INT32_MAX || std::min(*a, *b) < INT32_MIN) return std::nullopt;
  return expr.kind == kAdd ? *a + *b : expr.kind == kSubtract ? *a - *b : *a * *b;
}

class Collector {
 public:
  explicit Collector(const Registry& registry) : registry_(registry) {}

  Mentions Run(const Rule& rule) {
    for (const Root& root : rule.roots) Visit(root.pattern, false);
    VisitBody(rule);
    std::set<int64_t> sizes;
    for (const Arg& literal : found_.literals) {
      if (literal.kind() != Arg::Kind::kInt) continue;
      if (const int64_t size = literal.integer(); size > 2 && size <= kLongestDim)
        sizes.insert({size - 1, size, size + 1});
    }
    found_.sizes.assign(sizes.begin(), sizes.end());
    return found_;
  }

 private:
  // The slots that hold a rank or a length, or something computed from one.
  using Ranks = std::set<int>;

  void AddRank(int64_t rank) { found_.rank = std::max<int64_t>(found_.rank, rank); }
  // A dim speaks of the least rank that has it.
  void AddDim(int64_t dim) {
    if (dim >= -kMaxRank && dim < kMaxRank) AddRank(dim < 0 ? -dim : dim + 1);
  }

  void Add(const Arg& literal, bool is_dim) {
    if (literal.kind() == Arg::Kind::kInts) {
      AddRank(std::min<int64_t>(std::ssize(literal.ints()), kMaxRank));
      for (const int64_t item : literal.ints()) Add(item, is_dim);
    } else if (std::ranges::count(found_.literals, literal) == 0) {
      found_.literals.push_back(literal);
    }
    if (is_dim && literal.kind() == Arg::Kind::kInt) AddDim(literal.integer());
  }

  void Visit(const Pattern& pattern, bool is_dim) {
    if (pattern.kind == Pattern::Kind::kLiteral) Add(pattern.literal, is_dim);
    if (pattern.kind == Pattern::Kind::kList) AddRank(std::ssize(pattern.children));
    const OpDef* def = pattern.op ? &(*registry_.ops())[pattern.op] : nullptr;
    for (size_t i = 0; i < pattern.children.size(); ++i)
      Visit(pattern.children[i], def != nullptr ? NamesDims(def->params[i]) : is_dim);
    // Only its meaning tells which strings a declared op takes.
    if (def == nullptr || DeclarationOf(*def) == nullptr) return;
    if (const Rule* meaning = RegistryContents::Of(registry_).LoweringOf(pattern.op))
      VisitBody(*meaning);
  }

  void VisitBody(const Rule& rule) {
    Ranks ranks;
    Visit(rule.checks, ranks);
    Visit(rule.lets, ranks);
    for (const Expr& expr : rule.replacements) Visit(expr, ranks, false);
  }

  void Visit(const std::vector<Statement>& statements, Ranks& ranks) {
    for (const Statement& statement : statements) {
      if (Visit(statement.expr, ranks, false))
        ranks.insert(statement.slots.begin(), statement.slots.end());
    }
  }

  // Says whether the expression is a rank or a length, or is computed from one.
  bool Visit(const Expr& expr, const Ranks& ranks, bool is_dim) {
    using enum Expr::Kind;
    if (expr.kind == kLiteral) Add(expr.literal, is_dim);
    if (const std::optional<int64_t> integer = IntegerOf(expr)) Add(*integer, is_dim);
    const std::string_view function = BuiltinFunctionOf(registry_, expr);
    counts_items_ = counts_items_ || function == "len";
    Ranks operands;
    for (int i = 0; i < std::ssize(expr.children); ++i) {
      const bool position =
          i > 0 && (expr.kind == kIndex || expr.kind == kSlice || function == "size");
      if (Visit(expr.children[i], ranks,
                expr.kind == kOp ? NamesDims((*registry_.ops())[expr.op].params[i])
                                 : position || (is_dim && expr.kind == kList)))
        operands.insert(i);
    }
    if (expr.kind == kDefinition) {
      Visit(expr.definition->lets, operands);
      return Visit(expr.definition->result, operands, is_dim);
    }
    if (expr.kind < kAdd || operands.empty())
      return function == "rank" || function == "len" ||
             (expr.kind == kName && ranks.contains(expr.slot));
    for (const Expr& child : expr.children) {
      const std::optional<int64_t> integer = IntegerOf(child);
      if (!integer || *integer > kMaxRank) continue;
      AddRank(*integer);
      if (counts_items_) found_.items = std::max<int64_t>(found_.items, *integer);
    }
    return expr.kind < kEqual;
  }

  const Registry& registry_;
  Mentions found_;
  bool counts_items_ = false;
};

}  // namespace

Mentions MentionsOf(const Registry& registry, const Rule& rule) {
  return Collector(registry).Run(rule);
}

std::string_view BuiltinFunctionOf(const Registry& registry, const Expr& expr) {
  // A user's function is never local, and never takes symbolic sizes.
  if (!expr.function || (!expr.function->local && !expr.function->takes_symbols)) return "";
  for (const auto& [name, function] : RegistryContents::Of(registry).functions) {
    if (function == expr.function) return name;
  }
  return "";
}

bool NamesDims(const Param& param) {
  return param.name.starts_with("dim") || param.name.ends_with("_dim") || param.name == "source" ||
         param.name == "destination";
}

bool NamesShape(const Param& param) {
  return param.kind == Param::Kind::kInts &&
         (param.name == "shape" || param.name == "size" || param.name == "input_sizes");
}

}  // namespace graphopt
