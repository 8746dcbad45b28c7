// Parses what follows 'match'.
#include <algorithm>
#include <utility>

#include "ir/internal/ops/draws.h"
#include "patterns/src/language/parser.h"

namespace graphopt {
namespace {

using Kind = Pattern::Kind;

// Joins the parts of a name that a rule cannot spell.
constexpr std::string_view kOfHiddenName = "'s ";

// Says whether the pattern had the name.
bool Rename(Pattern& pattern, int from, int to) {
  bool found = pattern.kind == Kind::kName && pattern.slot == from;
  if (found) pattern.slot = to;
  for (Pattern& child : pattern.children) found = Rename(child, from, to) || found;
  return found;
}

Pattern Wrap(Kind kind, Pattern child) {
  Pattern pattern{kind};
  pattern.children.push_back(std::move(child));
  return pattern;
}

Pattern Unwrapped(Pattern group) {
  return group.children.size() == 1 ? std::move(group.children[0]) : std::move(group);
}

bool LooksLikeDType(std::string_view word) {
  for (const std::string_view stem :
       {"f", "bf", "fp", "i", "u", "float", "bfloat", "int", "uint"}) {
    const std::string_view bits = word.substr(word.starts_with(stem) ? stem.size() : word.size());
    const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
    if (bits == "8" || (bits.size() == 2 && std::ranges::all_of(bits, is_digit))) return true;
  }
  return word.starts_with("e4m") || word.starts_with("e5m") || word.starts_with("e8m") ||
         word.starts_with("float8_") || word.starts_with("torch.");
}

// Applies `change` to the calls at the top of a pattern, and says whether there were any.
template <typename F>
bool ChangeTopCalls(Pattern& pattern, const F& change) {
  bool found = pattern.kind == Kind::kCall || pattern.kind == Kind::kViews;
  if (found) change(pattern);
  if (pattern.kind == Kind::kAll || pattern.kind == Kind::kEither) {
    for (Pattern& child : pattern.children) found = ChangeTopCalls(child, change) || found;
  }
  return found;
}

}  // namespace

absl::StatusOr<Pattern> RuleParser::ParsePattern() {
  Pattern either{Kind::kEither};
  do {
    GO_ASSIGN_OR_RETURN(either.children.emplace_back(), ParseConstrained());
  } while (lexer_.Accept("|"));
  return Unwrapped(std::move(either));
}

// atom [result] : dtype [shape] as name
absl::StatusOr<Pattern> RuleParser::ParseConstrained() {
  Pattern all{Kind::kAll};
  GO_ASSIGN_OR_RETURN(all.children.emplace_back(), ParseAtom());
  if (const Token bracket = lexer_.peek(); lexer_.Accept("[")) {
    GO_ASSIGN_OR_RETURN(const int64_t result, lexer_.ExpectInteger());
    GO_RETURN_IF_ERROR(lexer_.Expect("]"));
    const auto pick = [&](Pattern& call) { call.result = static_cast<int>(result); };
    if (result < 0 || result > INT32_MAX || !ChangeTopCalls(all.children[0], pick)) {
      return lexer_.Error(bracket, "expected the number of a result, after a call");
    }
  }
  if (lexer_.Accept(":")) {
    const Token first = lexer_.peek();
    GO_ASSIGN_OR_RETURN(Pattern dtype, lexer_.Sees("(") ? ParseAtom() : ParseLeaf());
    if (dtype.kind == Kind::kLiteral && dtype.literal.kind() != Arg::Kind::kDType) {
      return lexer_.Error(first, "expected a dtype, found '", first.text, "'");
    }
    all.children.push_back(Wrap(Kind::kDType, std::move(dtype)));
    if (lexer_.Sees("[")) {
      GO_ASSIGN_OR_RETURN(Pattern shape, ParseListPattern());
      all.children.push_back(Wrap(Kind::kShape, std::move(shape)));
    }
  }
  while (lexer_.Accept("as")) {
    if (lexer_.SeesConstant()) return lexer_.Expected("a name");
    GO_ASSIGN_OR_RETURN(all.children.emplace_back(), ParseLeaf());
  }
  return Unwrapped(std::move(all));
}

absl::StatusOr<Pattern> RuleParser::ParseAtom() {
  if (lexer_.Sees("[")) return ParseListPattern();
  if (lexer_.Accept("(")) {
    GO_ASSIGN_OR_RETURN(Pattern inner, ParsePattern());
    GO_RETURN_IF_ERROR(lexer_.Expect(")"));
    return inner;
  }
  const bool call = lexer_.peek().is_name() && (lexer_.SeesSecond("(") || lexer_.SeesSecond("?"));
  return call ? ParseCallPattern() : ParseLeaf();
}

absl::StatusOr<Pattern> RuleParser::ParseLeaf() {
  GO_RETURN_IF_ERROR(Spend(1));
  if (lexer_.Accept("_")) return Pattern{};
  if (lexer_.SeesConstant()) {
    GO_ASSIGN_OR_RETURN(Arg literal, lexer_.ExpectConstant());
    return Pattern{.kind = Kind::kLiteral, .literal = std::move(literal)};
  }
  GO_ASSIGN_OR_RETURN(const Token name, lexer_.ExpectName("a pattern"));
  Pattern pattern{.kind = Kind::kName, .slot = FindName(name.text)};
  if (pattern.slot >= 0) return pattern;
  // A new name would match anything, which hides a slip such as f17 or e4m3.
  if (name.kind == Token::Kind::kName && LooksLikeDType(name.text)) {
    return lexer_.Error(name, "expected a dtype, found '", name.text, "'");
  }
  GO_ASSIGN_OR_RETURN(pattern.slot, NewName(name));
  return pattern;
}

absl::StatusOr<Pattern> RuleParser::ParseListPattern() {
  const Token first = lexer_.Next();
  const size_t names_before = names_.size();
  Pattern list{Kind::kList};
  GO_RETURN_IF_ERROR(lexer_.List("]", [&]() -> absl::Status {
    if (lexer_.Accept("...")) {
      list.children.push_back(Wrap(Kind::kRest, {}));
    } else if (lexer_.Accept("*")) {
      GO_ASSIGN_OR_RETURN(Pattern rest, ParsePattern());
      list.children.push_back(Wrap(Kind::kRest, std::move(rest)));
    } else {
      GO_ASSIGN_OR_RETURN(list.children.emplace_back(), ParsePattern());
      if (list.children.size() == 1 && lexer_.Accept("for")) return ParseEach(list, names_before);
    }
    return absl::OkStatus();
  }));
  if (list.kind == Kind::kEach) return list;
  if (std::ranges::count(list.children, Kind::kRest, &Pattern::kind) > 1) {
    return lexer_.Error(first, "a list can have only one '...' or '*name'");
  }
  Ints ints;
  for (const Pattern& item : list.children) {
    const Arg::Kind kind = item.literal.kind();
    if (kind != Arg::Kind::kInt && kind != Arg::Kind::kBool) return list;
    ints.push_back(item.literal.integer());
  }
  return Pattern{.kind = Kind::kLiteral, .literal = std::move(ints)};
}

// The names after 'for' go on to mean lists, so the item gets others in their place.
absl::Status RuleParser::ParseEach(Pattern& each, size_t names_before) {
  each.kind = Kind::kEach;
  for (size_t slot = names_before; slot < names_.size(); ++slot) {
    if (names_[slot].find(kOfHiddenName) == std::string::npos) continue;
    each.children.push_back({.kind = Kind::kName, .slot = static_cast<int>(slot)});
    each.children.emplace_back();
  }
  if (lexer_.Accept("_")) return absl::OkStatus();
  do {
    GO_ASSIGN_OR_RETURN(const Token name, lexer_.ExpectName("a name"));
    const int list = FindName(name.text);
    const auto item = static_cast<int>(names_.size());
    if (!Rename(each.children[0], list, item))
      return lexer_.Error(name, "expected a name of the item's pattern, found '", name.text, "'");
    GO_RETURN_IF_ERROR(Spend(2));
    names_.push_back(Cat("an item", kOfHiddenName, name.text));
    each.children.push_back({.kind = Kind::kName, .slot = item});
    each.children.push_back({.kind = Kind::kName, .slot = list});
  } while (lexer_.Accept(","));
  return absl::OkStatus();
}

absl::StatusOr<Pattern> RuleParser::ParseCallPattern() {
  GO_RETURN_IF_ERROR(Spend(1));
  const Token name = lexer_.Next();
  if (const OpId op = FormWithoutDraws(contents_.FindOp(name.text)))
    return ParseOpPattern(name, op);
  if (const auto named = contents_.patterns.find(name.text); named != contents_.patterns.end()) {
    return ParseNamedUse(name, *named->second);
  }
  const bool sharing = name.text == "shared" || name.text == "single";
  const bool wildcard = name.text == "pointwise" || name.text == "any_op";
  if (!sharing && !wildcard && name.text != "views" && name.text != "drawing")
    return UnknownCall(name);

  Pattern pattern{.kind = Kind::kCall, .line = name.line, .column = name.column};
  GO_RETURN_IF_ERROR(lexer_.Expect("("));
  if (wildcard) {
    pattern.any_op = name.text == "any_op";
    GO_RETURN_IF_ERROR(lexer_.Expect("..."));
  } else {
    GO_ASSIGN_OR_RETURN(pattern, ParsePattern());
  }
  GO_RETURN_IF_ERROR(lexer_.Expect(")"));
  if (name.text == "views") return Wrap(Kind::kViews, std::move(pattern));
  if (name.text == "drawing") {
    pattern.op = pattern.kind == Kind::kCall && pattern.op ? FormWithDraws(pattern.op) : OpId{};
    if (!pattern.op) return lexer_.Error(name, "drawing() needs a dropout or an attention inside");
    pattern.sharing = Pattern::Sharing::kSingle;
    return pattern;
  }
  const auto choose = [&](Pattern& call) {
    call.sharing = name.text == "shared" ? Pattern::Sharing::kShared : Pattern::Sharing::kSingle;
  };
  if (sharing && !ChangeTopCalls(pattern, choose))
    return lexer_.Error(name, name.text, "() needs a call inside");
  return pattern;
}

absl::StatusOr<Pattern> RuleParser::ParseOpPattern(const Token& name, OpId op) {
  const bool optional = lexer_.Accept("?");
  const Pattern any;
  Pattern call{.kind = Kind::kCall, .op = op, .line = name.line, .column = name.column};
  const int size_before = size_;
  GO_ASSIGN_OR_RETURN(call.children,
                      ParseArguments(name, op, [&] { return ParsePattern(); }, &any));
  if (!optional) return call;
  if (call.children.empty()) return lexer_.Error(name, "an optional op needs an operand");
  GO_RETURN_IF_ERROR(Spend(size_ - size_before));
  Pattern either = Wrap(Kind::kEither, call);
  either.children.push_back(std::move(call.children[0]));
  return either;
}

absl::StatusOr<Pattern> RuleParser::ParseNamedUse(const Token& name, const NamedPattern& named) {
  std::vector<Pattern> meanings;
  GO_RETURN_IF_ERROR(lexer_.Expect("("));
  GO_RETURN_IF_ERROR(lexer_.List(")", [&]() -> absl::Status {
    GO_ASSIGN_OR_RETURN(meanings.emplace_back(), ParsePattern());
    return absl::OkStatus();
  }));
  if (std::ssize(meanings) != named.arity) {
    return lexer_.Error(name, "'", name.text, "' takes ", named.arity, " arguments, found ",
                        meanings.size());
  }
  // The pattern's own names are new at each use, and hidden from the rule.
  for (size_t local = meanings.size(); local < named.names.size(); ++local) {
    meanings.push_back({.kind = Kind::kName, .slot = static_cast<int>(names_.size())});
    names_.push_back(Cat(name.text, kOfHiddenName, named.names[local]));
  }
  return Instantiate(named.pattern, meanings, name);
}

// Copies `pattern`, with each name replaced by its meaning, if meanings are given.
absl::StatusOr<Pattern> RuleParser::Instantiate(const Pattern& pattern,
                                                const std::vector<Pattern>& meanings,
                                                const Token& use) {
  GO_RETURN_IF_ERROR(Spend(1));
  if (pattern.kind == Kind::kName && !meanings.empty())
    return Instantiate(meanings[pattern.slot], {}, use);
  Pattern copy{pattern.kind,   {},
               pattern.slot,   pattern.literal,
               pattern.op,     pattern.any_op,
               pattern.result, pattern.sharing,
               use.line,       use.column};
  for (const Pattern& child : pattern.children) {
    GO_ASSIGN_OR_RETURN(copy.children.emplace_back(), Instantiate(child, meanings, use));
  }
  return copy;
}

}  // namespace graphopt
