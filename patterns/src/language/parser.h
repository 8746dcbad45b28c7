// The parser of the rule language, shared by the files that parse its parts.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/support/lexer.h"
#include "patterns/internal/rule.h"

namespace graphopt {

class RuleParser {
 public:
  // Adds what it parses to `contents`, also before an error.
  RuleParser(std::string_view text, std::string_view file_name, RegistryContents& contents)
      : lexer_(text, file_name), file_name_(file_name), contents_(contents) {}

  // Every rule gets `extra_check`.
  absl::Status ParseFile(const ExtraCheck& extra_check = nullptr);

 private:
  // parser.cc
  absl::Status ParsePhases();
  absl::StatusOr<std::string> ParseHead();
  absl::Status ParseNamedPattern();
  absl::Status ParseDefinition();
  absl::Status ParseRule(const ExtraCheck& extra_check);
  absl::Status StartRule(Rule& rule, const Token& name);
  absl::Status FinishRule(Rule rule, const Token& first);
  absl::Status ParseRuleHead(RuleInfo& info, const Token& name);
  absl::Status ParseRoots(Rule& rule);
  absl::Status ParseStatements(Rule& rule);
  absl::StatusOr<Statement> ParseLet();
  absl::StatusOr<Example> ParseExample();
  absl::StatusOr<int> NewName(const Token& name);
  int FindName(std::string_view name) const;
  // Bounds the size, and so the depth, of what the matcher and the evaluator recurse over.
  absl::Status Spend(int nodes);
  absl::Status UnknownCall(const Token& name) const;

  // As At(), but it spells the place out only for an error.
  template <typename Result>
  Result AtToken(Result result, const Token& token) const {
    if (result.ok()) return result;
    return At(std::move(result), lexer_.Place(token));
  }

  // Parses "(arguments)" into schema order. `parse()` parses one argument. With `any_rest`
  // set, "..." may end the list, and `*any_rest` stands for all that is left out.
  template <typename T, typename F>
  absl::StatusOr<std::vector<T>> ParseArguments(const Token& name, OpId op, const F& parse,
                                                const T* any_rest = nullptr) {
    const OpDef& def = (*contents_.ops)[op];
    ArgBinder<T> binder(def);
    bool open = false;
    GO_RETURN_IF_ERROR(lexer_.Expect("("));
    GO_RETURN_IF_ERROR(lexer_.List(")", [&]() -> absl::Status {
      if (any_rest != nullptr && lexer_.Accept("...")) {
        open = true;
        return absl::OkStatus();
      }
      const Token first = {.text = {}, .line = lexer_.peek().line, .column = lexer_.peek().column};
      GO_ASSIGN_OR_RETURN(const int index, AtToken(binder.Place(lexer_.AcceptKeyword()), first));
      GO_ASSIGN_OR_RETURN(T item, parse());
      if (item.kind == T::Kind::kLiteral) {
        GO_RETURN_IF_ERROR(AtToken(Coerce(def.params[index], item.literal), first));
      }
      binder.Set(index, std::move(item));
      return absl::OkStatus();
    }));
    const auto missing = [&](const Param& param) -> std::optional<T> {
      if (open) return *any_rest;
      if (!param.default_value) return std::nullopt;
      return T{.kind = T::Kind::kLiteral, .literal = *param.default_value};
    };
    return AtToken(binder.template Finish<std::vector<T>>(missing), name);
  }

  // op_parser.cc
  absl::Status ParseOp();
  absl::StatusOr<OpSpec> ParseSchema();
  absl::StatusOr<std::vector<Expr>> ParseResultTypes(const Declaration& declaration);
  absl::Status DeclareEmpty();

  // pattern_parser.cc
  absl::StatusOr<Pattern> ParsePattern();
  absl::StatusOr<Pattern> ParseConstrained();
  absl::StatusOr<Pattern> ParseAtom();
  absl::StatusOr<Pattern> ParseLeaf();
  absl::StatusOr<Pattern> ParseListPattern();
  absl::Status ParseEach(Pattern& each, size_t names_before);
  absl::StatusOr<Pattern> ParseCallPattern();
  absl::StatusOr<Pattern> ParseOpPattern(const Token& name, OpId op);
  absl::StatusOr<Pattern> ParseNamedUse(const Token& name, const NamedPattern& named);
  absl::StatusOr<Pattern> Instantiate(const Pattern& pattern, const std::vector<Pattern>& meanings,
                                      const Token& use);

  // expr_parser.cc
  absl::StatusOr<Expr> ParseExpr();
  absl::StatusOr<Expr> ParseConditional(Expr then);
  absl::StatusOr<Expr> ParseOperators(int level);
  absl::StatusOr<Expr> ParsePostfix();
  absl::StatusOr<Expr> ParseSubscripts(Expr expr);
  absl::StatusOr<Expr> ParsePrimary();
  absl::StatusOr<Expr> ParseCall();
  absl::StatusOr<Expr> ParseFor(const Token& name);
  absl::StatusOr<std::vector<Expr>> ParseExprList(std::string_view close);

  Lexer lexer_;
  std::string file_name_;
  RegistryContents& contents_;
  std::vector<Phase> phases_ = {Phase::kRewrite};

  std::set<std::string> defined_;

  // Of the rule or definition being parsed.
  std::vector<std::string> names_;
  int size_ = 0;
  bool builds_ = false;
};

}  // namespace graphopt
