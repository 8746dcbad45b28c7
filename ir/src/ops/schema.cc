// From the text of a PyTorch schema to the signature of a declared op.
#include <algorithm>
#include <array>
#include <utility>

#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/support/lexer.h"

namespace graphopt {
namespace {

// The signature's kind for each of PyTorch's types that has one, without its '?'.
constexpr auto kKinds = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"Tensor", "Tensor"},
    {"Tensor[]", "Tensor[]"},
    {"Tensor?[]", "Tensor[]"},
    {"Scalar", "Scalar"},
    {"int", "int"},
    {"SymInt", "int"},
    {"int[]", "int[]"},
    {"SymInt[]", "int[]"},
    {"float", "float"},
    {"bool", "bool"},
    {"bool[]", "bool[]"},
    {"str", "str"},
    {"ScalarType", "dtype"},
});

struct SchemaType {
  std::string text;  // without alias annotations and lengths
  bool written = false;
  bool annotated = false;
};

// Takes tokens up to one of `ends` that is outside brackets. Gives whether one of them was '!'.
absl::StatusOr<bool> SkipTo(Lexer& lexer, std::string_view ends) {
  bool writes = false;
  for (int depth = 0;; lexer.Next()) {
    const Token& token = lexer.peek();
    if (token.kind == Token::Kind::kEnd || token.kind == Token::Kind::kError)
      return lexer.Expected(Cat("'", ends.back(), "'"));
    if (token.kind != Token::Kind::kSymbol) continue;
    if (depth == 0 && ends.find(token.text) != std::string_view::npos) return writes;
    if (token.text == "(" || token.text == "[") ++depth;
    if (token.text == ")" || token.text == "]") --depth;
    writes = writes || token.text == "!";
  }
}

absl::StatusOr<SchemaType> ParseType(Lexer& lexer) {
  GO_ASSIGN_OR_RETURN(const Token name, lexer.ExpectName("a type"));
  SchemaType type{name.text};
  while (true) {
    if (lexer.Accept("?")) {
      type.text += '?';
    } else if (lexer.Accept("!")) {
      type.written = true;
    } else if (const bool list = lexer.Accept("["); list || lexer.Accept("(")) {
      GO_ASSIGN_OR_RETURN(const bool writes, SkipTo(lexer, list ? "]" : ")"));
      lexer.Next();
      type.written = type.written || writes;
      type.annotated = type.annotated || !list;
      if (list) type.text += "[]";
    } else {
      return type;
    }
  }
}

bool IsSignature(const std::string& text) {
  OpDef def;
  def.signature = text;
  return ParseSignature(def).ok();
}

// Null for a type that a signature lacks.
const std::string_view* KindOfType(const SchemaType& type) {
  const std::string_view stem(type.text.data(),
                              type.text.size() - (type.text.ends_with('?') ? 1 : 0));
  const auto* kind = std::ranges::find(kKinds, stem, [](const auto& pair) { return pair.first; });
  return kind == kKinds.end() ? nullptr : &kind->second;
}

// As a signature spells it. A default that it cannot hold, such as an enum's name, is left out.
absl::StatusOr<std::string> ParseParam(Lexer& lexer, const SchemaType& type) {
  GO_ASSIGN_OR_RETURN(const Token name, lexer.ExpectName("a parameter's name"));
  const bool optional = type.text.ends_with('?');
  const std::string_view* kind = KindOfType(type);
  const bool known = kind != nullptr;
  std::string param =
      Cat(known ? *kind : "str", optional || !known ? "? " : " ", SpellName(name.text));
  if (!lexer.Accept("=")) return param;
  const Token first = lexer.peek();
  GO_RETURN_IF_ERROR(SkipTo(lexer, ",)").status());
  if (!known) return param + "=None";
  const std::string with_default = Cat(param, "=", lexer.TextSince(first));
  return IsSignature(Cat("op(", with_default, ")")) ? with_default : param;
}

absl::Status ParseResults(Lexer& lexer, std::vector<Declaration::Result>& results) {
  const auto parse_one = [&]() -> absl::Status {
    using enum Declaration::Result;
    if (lexer.Accept("...")) {
      results.push_back(kOther);
      return absl::OkStatus();
    }
    // A result may be a tuple itself.
    const bool tuple = lexer.Sees("(");
    GO_ASSIGN_OR_RETURN(const SchemaType type, tuple ? SchemaType() : ParseType(lexer));
    if (tuple) GO_RETURN_IF_ERROR(SkipTo(lexer, ",)").status());
    if (lexer.peek().is_name()) lexer.Next();
    const bool is_new = !type.written && !type.annotated;
    results.push_back(is_new && type.text == "Tensor"     ? kTensor
                      : is_new && type.text == "Tensor[]" ? kTensors
                                                          : kOther);
    return absl::OkStatus();
  };
  GO_RETURN_IF_ERROR(lexer.Accept("(") ? lexer.List(")", parse_one) : parse_one());
  return lexer.peek().kind == Token::Kind::kEnd ? absl::OkStatus() : lexer.Expected("nothing more");
}

absl::StatusOr<ResultTypes> EmptyType(const Call& call) {
  return ResultTypes{{call[1].dtype(), call[0].ints()}};
}

}  // namespace

absl::StatusOr<OpSpec> SpecOfSchema(std::string_view schema) {
  Lexer lexer(schema, "<schema>");
  GO_ASSIGN_OR_RETURN(const Token space, lexer.ExpectName("a namespace"));
  if (!lexer.Accept(":") || !lexer.Accept(":")) return lexer.Expected("'::' after the namespace");
  GO_ASSIGN_OR_RETURN(const Token name, lexer.ExpectName("an op's name"));
  const bool has_overload = name.text.find('.') != std::string::npos;
  Declaration declaration{.schema = std::string(schema),
                          .target = Cat(space.text, ".", name.text, has_overload ? "" : ".default"),
                          .written = {}};
  std::vector<std::string> params;
  GO_RETURN_IF_ERROR(lexer.Expect("("));
  GO_RETURN_IF_ERROR(lexer.List(")", [&]() -> absl::Status {
    if (lexer.Accept("*")) return absl::OkStatus();
    GO_ASSIGN_OR_RETURN(const SchemaType type, ParseType(lexer));
    if (type.written) declaration.written.push_back(static_cast<int>(params.size()));
    if (KindOfType(type) == nullptr)
      declaration.verbatim.push_back(static_cast<int>(params.size()));
    GO_ASSIGN_OR_RETURN(params.emplace_back(), ParseParam(lexer, type));
    return absl::OkStatus();
  }));
  if (!lexer.Accept("->") && !(lexer.Accept("-") && lexer.Accept(">")))
    return lexer.Expected("'->' and the results");

  GO_RETURN_IF_ERROR(ParseResults(lexer, declaration.results));
  declaration.collective = NamesCollective(declaration.target);
  // The schema may use the name itself.
  std::string strides = "strides";
  const auto is_taken = [&](const std::string& param) {
    return (param + "=").find(Cat(" ", strides, "=")) != std::string::npos;
  };
  while (std::ranges::any_of(params, is_taken)) strides += '_';
  params.push_back(Cat("int[] ", strides, "=[]"));
  if (schema == kEmptySchema) declaration.own_results = EmptyType;
  const bool built_in = static_cast<bool>(OpTable::Builtin()->Find(declaration.target));
  return OpSpec{
      .signature = Cat(built_in ? "torch." : "", declaration.target, "(", Join(params), ")"),
      .infer = std::move(declaration)};
}

}  // namespace graphopt
