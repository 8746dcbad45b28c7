#include "ir/internal/ops/signature.h"

#include <algorithm>
#include <array>

#include "graphopt/ir/graph.h"
#include "graphopt/ir/sizes.h"
#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/graph_internals.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/opaque.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/support/lexer.h"

namespace graphopt {
namespace {

// Indexed by Param::Kind.
constexpr auto kKindNames =
    std::to_array<std::string_view>({"Tensor", "Tensor[]", "Operand", "Scalar", "int", "float",
                                     "bool", "int[]", "bool[]", "dtype", "str"});

absl::StatusOr<Param> ParseParam(Lexer& lexer) {
  GO_ASSIGN_OR_RETURN(Token kind, lexer.ExpectName("a parameter's kind"));
  if (lexer.Accept("[")) {
    GO_RETURN_IF_ERROR(lexer.Expect("]"));
    kind.text += "[]";
  }
  const auto* found = std::ranges::find(kKindNames, kind.text);
  if (found == kKindNames.end()) {
    return lexer.Error(kind, "expected one of ", Join(kKindNames), ", found '", kind.text, "'");
  }
  Param param;
  param.kind = static_cast<Param::Kind>(found - kKindNames.begin());
  param.optional = lexer.Accept("?");
  GO_ASSIGN_OR_RETURN(const Token name, lexer.ExpectName("a parameter's name"));
  param.name = name.text;
  if (lexer.Accept("=")) {
    GO_ASSIGN_OR_RETURN(Arg value, lexer.ExpectConstant());
    GO_RETURN_IF_ERROR(At(Coerce(param, value), lexer.Place(name)));
    param.default_value = std::move(value);
  }
  return param;
}

bool Fit(Param::Kind kind, Arg& arg) {
  switch (kind) {
    case Param::Kind::kTensor: return arg.is_value();
    case Param::Kind::kTensors:
      if (arg == Ints{}) arg = std::vector<ValueId>{};
      return arg.kind() == Arg::Kind::kValues;
    case Param::Kind::kOperand: return arg.is_value() || arg.is_number();
    case Param::Kind::kScalar: return arg.is_number();
    case Param::Kind::kInt: return arg.kind() == Arg::Kind::kInt;
    case Param::Kind::kFloat:
      if (!arg.is_number() || IsSymbolicArg(arg)) return false;
      arg = arg.number();
      return true;
    case Param::Kind::kBool: return arg.kind() == Arg::Kind::kBool;
    case Param::Kind::kInts:
      if (arg.kind() == Arg::Kind::kInt) arg = Ints{arg.integer()};
      return arg.kind() == Arg::Kind::kInts;
    case Param::Kind::kBools: return arg.kind() == Arg::Kind::kInts;
    case Param::Kind::kDType: return arg.kind() == Arg::Kind::kDType;
    case Param::Kind::kString: return arg.kind() == Arg::Kind::kString;
  }
  return false;
}

bool IsLive(const Graph& graph, ValueId value) {
  return value.index < graph.value_id_limit() &&
         !(graph.producer(value) && graph.erased(graph.producer(value)));
}

absl::StatusOr<ResultTypes> Infer(const Graph& graph, const OpDef& def, Args& args,
                                  const ResultTypes* declared) {
  if (args.size() > def.params.size()) return Invalid("too many arguments");
  for (size_t i = 0; i < def.params.size(); ++i) {
    const Param& param = def.params[i];
    if (i == args.size()) {
      if (!param.default_value) return Invalid("'", param.name, "' is missing");
      args.push_back(*param.default_value);
      continue;
    }
    GO_RETURN_IF_ERROR(Coerce(param, args[i]));
    const auto live = [&](ValueId value) { return IsLive(graph, value); };
    if ((args[i].is_value() && !live(args[i].value())) ||
        (args[i].kind() == Arg::Kind::kValues && !std::ranges::all_of(args[i].values(), live))) {
      return Invalid("'", param.name, "' is not a value of this graph");
    }
  }
  const bool opaque = !def.pure && &def == &graph.ops()[IdOf(Op::kOpaque)];
  const Declaration* schema = DeclarationOf(def);
  const bool symbolic = HasSymbolicSizes(graph) ? !SymbolicSizesIn(graph, args).empty()
                                                : std::ranges::any_of(args, IsSymbolicArg);
  const bool given = declared != nullptr && !declared->empty();
  // A declared op's inference takes symbolic sizes as they are.
  return opaque                          ? CheckOpaque(Call(graph, args), declared)
         : schema != nullptr && given    ? schema->Check(Call(graph, args), *declared)
         : schema == nullptr && symbolic ? InferSymbolic(graph, def, args, declared)
                                         : def.infer(Call(graph, args));
}

}  // namespace

absl::Status ParseSignature(OpDef& def) {
  Lexer lexer(def.signature, "<signature>");
  GO_ASSIGN_OR_RETURN(const Token name, lexer.ExpectName("an op's name"));
  def.name = name.text;
  GO_RETURN_IF_ERROR(lexer.Expect("("));
  GO_RETURN_IF_ERROR(lexer.List(")", [&]() -> absl::Status {
    GO_ASSIGN_OR_RETURN(Param param, ParseParam(lexer));
    if (def.FindParam(param.name) >= 0)
      return Invalid("two parameters are named '", param.name, "'");
    def.params.push_back(std::move(param));
    return absl::OkStatus();
  }));
  return lexer.peek().kind == Token::Kind::kEnd ? absl::OkStatus() : lexer.Expected("nothing more");
}

absl::Status Coerce(const Param& param, Arg& arg) {
  if ((param.optional && arg.is_none()) || Fit(param.kind, arg)) return absl::OkStatus();
  return Invalid("expected ", kKindNames[static_cast<size_t>(param.kind)], " for '", param.name,
                 "', found ", arg.is_value() ? "a tensor" : ToString(arg));
}

absl::StatusOr<ResultTypes> CheckCall(const Graph& graph, const OpDef& def, Args& args,
                                      const ResultTypes* declared) {
  absl::StatusOr<ResultTypes> types = Infer(graph, def, args, declared);
  absl::Status status = types.status();
  for (size_t i = 0; status.ok() && i < types->size(); ++i) status = CheckType((*types)[i]);
  if (!status.ok()) types = At(status, def.short_name);
  return types;
}

}  // namespace graphopt
