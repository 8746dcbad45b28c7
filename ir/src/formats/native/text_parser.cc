// Text to graphs. docs/formats.md has the grammar.
#include <map>
#include <unordered_map>
#include <utility>

#include "absl/strings/escaping.h"
#include "graphopt/ir/io.h"
#include "ir/internal/core/limits.h"
#include "ir/internal/formats/formats.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/sizes/size_expr.h"
#include "ir/internal/support/lexer.h"
#include "ir/internal/support/out_of_memory.h"
#include "ir/internal/support/suggestions.h"

namespace graphopt {
namespace {

class Parser {
 public:
  Parser(std::string_view text, std::string_view file_name, std::shared_ptr<const OpTable> ops)
      : lexer_(text, file_name), graph_(std::move(ops)) {}

  absl::StatusOr<Graph> Run() {
    if (const Token first = lexer_.peek(); lexer_.Accept("version")) {
      GO_ASSIGN_OR_RETURN(const int64_t version, lexer_.ExpectInteger());
      GO_RETURN_IF_ERROR(At(CheckFormatVersion(version), lexer_.Place(first)));
    }
    while (lexer_.Accept("op")) {
      const std::string place = lexer_.Place(lexer_.peek());
      GO_ASSIGN_OR_RETURN(const std::string schema, lexer_.ExpectString());
      GO_RETURN_IF_ERROR(At(DeclareStored(graph_, schema, lexer_.Accept("collective")), place));
    }
    while (lexer_.Accept("symbol")) GO_RETURN_IF_ERROR(ParseSymbol());
    GO_RETURN_IF_ERROR(lexer_.Expect("graph"));
    GO_RETURN_IF_ERROR(lexer_.Expect("("));
    GO_RETURN_IF_ERROR(lexer_.List(")", [&] { return ParseInput(); }));
    GO_RETURN_IF_ERROR(lexer_.Expect("{"));
    while (!lexer_.Accept("return")) {
      GO_RETURN_IF_ERROR(lexer_.Accept("write") ? ParseWrite() : ParseNode());
    }
    GO_RETURN_IF_ERROR(lexer_.List("}", [&] { return ParseOutput(); }));
    while (lexer_.peek().kind != Token::Kind::kEnd) GO_RETURN_IF_ERROR(ParseStoredData());
    return std::move(graph_);
  }

 private:
  // name in [min, max] = example
  absl::Status ParseSymbol() {
    GO_ASSIGN_OR_RETURN(const Token name, lexer_.ExpectName("a symbol's name"));
    Symbol symbol{name.text};
    for (const std::string_view word : {"in", "["}) GO_RETURN_IF_ERROR(lexer_.Expect(word));
    GO_ASSIGN_OR_RETURN(symbol.min, lexer_.ExpectInteger());
    GO_RETURN_IF_ERROR(lexer_.Expect(","));
    GO_ASSIGN_OR_RETURN(symbol.max, lexer_.Accept("inf") ? INT64_MAX : lexer_.ExpectInteger());
    for (const std::string_view word : {"]", "="}) GO_RETURN_IF_ERROR(lexer_.Expect(word));
    GO_ASSIGN_OR_RETURN(symbol.example, lexer_.ExpectInteger());
    GO_ASSIGN_OR_RETURN(const int64_t size, At(SizeOf(symbol, holds_), lexer_.Place(name)));
    symbols_[name.text] = size;
    return Define(name, size);
  }

  absl::StatusOr<Ints> ParseSizes() {
    if (symbols_.empty()) return lexer_.ExpectInts();
    Ints sizes;
    GO_RETURN_IF_ERROR(lexer_.Expect("["));
    GO_RETURN_IF_ERROR(lexer_.List("]", [&]() -> absl::Status {
      GO_ASSIGN_OR_RETURN(sizes.emplace_back(), ParseSize(lexer_, symbols_));
      return absl::OkStatus();
    }));
    return sizes;
  }

  absl::StatusOr<TensorType> ParseType() {
    TensorType type;
    GO_ASSIGN_OR_RETURN(type.dtype, lexer_.ExpectDType());
    GO_ASSIGN_OR_RETURN(type.shape, ParseSizes());
    return type;
  }

  absl::StatusOr<Ints> ParseStrides() { return lexer_.Accept("strides") ? ParseSizes() : Ints{}; }

  absl::Status ParseWeight(Input& input) {
    for (const auto kind :
         {Input::Kind::kParameter, Input::Kind::kBuffer, Input::Kind::kConstant}) {
      if (input.kind == Input::Kind::kUser && lexer_.Accept(KindName(kind))) input.kind = kind;
    }
    if (input.kind == Input::Kind::kUser) return lexer_.Expected("parameter, buffer or constant");
    GO_RETURN_IF_ERROR(lexer_.Expect("("));
    GO_ASSIGN_OR_RETURN(input.target, lexer_.ExpectString());
    if (lexer_.Accept(",")) {
      GO_RETURN_IF_ERROR(lexer_.Expect("persistent"));
      GO_RETURN_IF_ERROR(lexer_.Expect("="));
      input.persistent = lexer_.Accept("True");
      if (!input.persistent) GO_RETURN_IF_ERROR(lexer_.Expect("False"));
    }
    return lexer_.Expect(")");
  }

  absl::Status ParseInput() {
    GO_ASSIGN_OR_RETURN(const Token name, lexer_.ExpectName("an input's name"));
    Input input{.name = name.text};
    TensorType type;
    if (lexer_.Accept("=")) {
      input.kind = Input::Kind::kFixed;
      GO_ASSIGN_OR_RETURN(input.fixed, lexer_.ExpectConstant());
    } else {
      GO_RETURN_IF_ERROR(lexer_.Expect(":"));
      GO_ASSIGN_OR_RETURN(type, ParseType());
      GO_ASSIGN_OR_RETURN(input.strides, ParseStrides());
      if (lexer_.Accept("=")) GO_RETURN_IF_ERROR(ParseWeight(input));
    }
    const Arg fixed = input.fixed;
    inputs_[name.text] = static_cast<int>(graph_.inputs().size());
    GO_ASSIGN_OR_RETURN(const ValueId value,
                        At(graph_.AddInput(std::move(input), type), lexer_.Place(name)));
    return Define(name, value ? Arg(value) : fixed);
  }

  absl::Status Define(const Token& name, Arg meaning) {
    if (name.kind == Token::Kind::kName && NamedConstant(name.text)) {
      return lexer_.Error(name, "'", name.text,
                          "' is a constant; put it in backquotes to use it as a name");
    }
    if (!scope_.emplace(name.text, std::move(meaning)).second) {
      return lexer_.Error(name, "'", name.text, "' is already defined");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<NodeId> ParseCall(const ResultTypes& declared = {}) {
    GO_ASSIGN_OR_RETURN(const Token name, lexer_.ExpectName("an op"));
    const OpId op = graph_.ops().Find(name.text);
    if (!op) {
      const std::string hint = DidYouMean(name.text, NamesOf(graph_.ops()));
      return At(Unimplemented("unknown op '", name.text, "'", hint), lexer_.Place(name));
    }
    ArgBinder<Arg> binder(graph_.ops()[op]);
    GO_RETURN_IF_ERROR(lexer_.Expect("("));
    GO_RETURN_IF_ERROR(lexer_.List(")", [&]() -> absl::Status {
      const Token first = lexer_.peek();
      GO_ASSIGN_OR_RETURN(const int index,
                          At(binder.Place(lexer_.AcceptKeyword()), lexer_.Place(first)));
      GO_ASSIGN_OR_RETURN(Arg arg, ParseExpression());
      binder.Set(index, std::move(arg));
      return absl::OkStatus();
    }));
    GO_ASSIGN_OR_RETURN(Args args, At(binder.Finish<Args>(DefaultOf), lexer_.Place(name)));
    return At(graph_.AddNodeAs(op, std::move(args), declared), lexer_.Place(name));
  }

  absl::StatusOr<Arg> ParseList() {
    Ints ints;
    std::vector<ValueId> values;
    GO_RETURN_IF_ERROR(lexer_.List("]", [&]() -> absl::Status {
      const Token first = lexer_.peek();
      GO_ASSIGN_OR_RETURN(const Arg item, ParseExpression());
      if (item.is_value() && ints.empty()) {
        values.push_back(item.value());
      } else if (item.is_number() && item.kind() != Arg::Kind::kFloat && values.empty()) {
        ints.push_back(item.integer());
      } else {
        return lexer_.Error(first, "a list holds either integers or tensors");
      }
      return absl::OkStatus();
    }));
    return values.empty() ? Arg(std::move(ints)) : Arg(std::move(values));
  }

  absl::StatusOr<Arg> ParseExpression() {
    if (lexer_.Accept("[")) return ParseList();
    if (!symbols_.empty()) {
      // Only trying tells the size min(n, 8) from the op min(x).
      Lexer ahead = lexer_;
      const absl::StatusOr<int64_t> size = ParseSize(ahead, symbols_);
      if (absl::IsResourceExhausted(size.status())) return size.status();
      if (size.ok() && IsSymbolic(*size)) {
        lexer_ = ahead;
        return Arg(*size);
      }
    }
    if (lexer_.SeesConstant()) return lexer_.ExpectConstant();
    if (lexer_.peek().is_name() && lexer_.SeesSecond("(")) {
      const Token first = lexer_.peek();
      GO_ASSIGN_OR_RETURN(const NodeId node, ParseCall());
      if (graph_.num_results(node) != 1) {
        return lexer_.Error(first, first.text, " has ", graph_.num_results(node),
                            " results; name them in a statement");
      }
      return Arg(graph_.result(node));
    }
    GO_ASSIGN_OR_RETURN(const Token name, lexer_.ExpectName("a value"));
    const auto found = scope_.find(name.text);
    if (found == scope_.end()) return lexer_.Error(name, "'", name.text, "' is not defined");
    return found->second;
  }

  absl::Status ParseNode() {
    struct Result {
      Token name;
      std::optional<TensorType> type;
    };
    std::vector<Result> results;
    const Token first = lexer_.peek();
    if (!lexer_.SeesSecond("(")) {
      do {
        Result& result = results.emplace_back();
        GO_ASSIGN_OR_RETURN(result.name, lexer_.ExpectName("a statement or 'return'"));
        if (lexer_.Accept(":")) {
          GO_ASSIGN_OR_RETURN(result.type, ParseType());
        }
      } while (lexer_.Accept(","));
      GO_RETURN_IF_ERROR(lexer_.Expect("="));
    }
    ResultTypes declared;
    for (size_t i = 0; i < results.size() && results[i].type; ++i)
      declared.push_back(results[i].type.value_or(TensorType{}));
    GO_ASSIGN_OR_RETURN(const NodeId node, ParseCall(declared));
    if (!results.empty() && std::ssize(results) != graph_.num_results(node)) {
      return lexer_.Error(first, "expected ", graph_.num_results(node),
                          " names for the results of ", graph_.op_def(node).short_name, ", found ",
                          results.size());
    }
    for (int i = 0; i < std::ssize(results); ++i) {
      const auto& [name, type] = results[i];
      const ValueId value = graph_.result(node, i);
      if (type && *type != graph_.type(value)) {
        return lexer_.Error(name, "'", name.text, "' is ", graph_.type(value), ", not ", *type);
      }
      graph_.SetName(value, name.text);
      GO_RETURN_IF_ERROR(Define(name, value));
    }
    return ParseOrigin(node);
  }

  absl::Status ParseOrigin(NodeId node) {
    std::string source;
    std::string rule;
    if (lexer_.Accept("@")) {
      GO_ASSIGN_OR_RETURN(source, lexer_.ExpectString());
    }
    // The next statement may define a value named "by".
    const bool defines = lexer_.SeesSecond("=") || lexer_.SeesSecond(":") || lexer_.SeesSecond(",");
    if (!defines && lexer_.Accept("by")) {
      GO_ASSIGN_OR_RETURN(rule, lexer_.ExpectString());
    }
    graph_.SetOrigin(node, {source, rule});
    return absl::OkStatus();
  }

  absl::StatusOr<int> ParseInputName() {
    GO_ASSIGN_OR_RETURN(const Token name, lexer_.ExpectName("an input's name"));
    const auto found = inputs_.find(name.text);
    if (found == inputs_.end()) return lexer_.Error(name, "'", name.text, "' is not an input");
    return found->second;
  }

  absl::Status ParseWrite() {
    const Token first = lexer_.peek();
    GO_ASSIGN_OR_RETURN(const int input, ParseInputName());
    GO_RETURN_IF_ERROR(lexer_.Expect("="));
    GO_ASSIGN_OR_RETURN(const Arg value, ParseExpression());
    if (!value.is_value()) return lexer_.Error(first, "expected a tensor to write, found ", value);
    return At(graph_.AddWriteBack({input, value.value()}), lexer_.Place(first));
  }

  absl::Status ParseOutput() {
    const Token first = lexer_.peek();
    Output output;
    GO_ASSIGN_OR_RETURN(output.arg, ParseExpression());
    GO_ASSIGN_OR_RETURN(output.strides, ParseStrides());
    GO_RETURN_IF_ERROR(At(CheckOutput(graph_, output), lexer_.Place(first)));
    graph_.AddOutput(std::move(output));
    return absl::OkStatus();
  }

  absl::Status ParseStoredData() {
    if (lexer_.Accept("metadata")) {
      GO_ASSIGN_OR_RETURN(const std::string key, lexer_.ExpectString());
      GO_ASSIGN_OR_RETURN(graph_.metadata()[key], lexer_.ExpectString());
      return absl::OkStatus();
    }
    if (!lexer_.Accept("data")) return lexer_.Expected("'data', 'metadata' or the end of the file");
    const Token first = lexer_.peek();
    GO_ASSIGN_OR_RETURN(const int index, ParseInputName());
    const Input& input = graph_.inputs()[index];
    GO_ASSIGN_OR_RETURN(const std::string encoded, lexer_.ExpectString());
    std::string bytes;
    if (!absl::Base64Unescape(encoded, &bytes))
      return lexer_.Error(first, "the data is not base64");
    if (!input.value) return lexer_.Error(first, "'", input.name, "' is not a weight");
    GO_ASSIGN_OR_RETURN(Tensor data, At(TensorFromBytes(graph_.type(input.value), std::move(bytes)),
                                        lexer_.Place(first)));
    return At(graph_.SetData(index, std::move(data)), lexer_.Place(first));
  }

  Lexer lexer_;
  Graph graph_;
  std::unordered_map<std::string, Arg> scope_;
  std::map<std::string, int> inputs_;
  SymbolScope symbols_;
  SymbolHolds holds_;
};

}  // namespace

absl::StatusOr<Graph> ParseGraph(std::string_view text, std::string_view file_name,
                                 std::shared_ptr<const OpTable> ops) try {
  GO_RETURN_IF_ERROR(At(CheckCallCount(text), file_name));
  return Parser(text, file_name, std::move(ops)).Run();
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

}  // namespace graphopt
