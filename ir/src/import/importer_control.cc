// Python's part in a recorded program: branches, assertions and arithmetic on scalars.
//
// A graph has no control flow. Both branches of a cond are computed, and all that leaves a branch,
// be it a result, a write or an assertion, passes through graphopt.cond.
#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/import/importer.h"
#include "ir/internal/ops/conds.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/sizes/size_expr.h"

namespace graphopt {
namespace {

// Whether autocast casts all the op's operands to its own dtype, on any device.
bool RunsInLowerPrecision(const OpDef& def) {
  constexpr auto kOps = std::to_array<std::string_view>(
      {"_addmm_activation", "_convolution", "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm",
       "chain_matmul", "einsum", "linalg_multi_dot", "linalg_vecdot", "linear", "matmul", "mm",
       "mv", "prelu", "scaled_dot_product_attention"});
  const std::string_view name =
      std::string_view(def.short_name).substr(0, def.short_name.find('.'));
  return name.starts_with("conv") || std::ranges::count(kOps, name) > 0;
}

}  // namespace

// A recorded tensor of one element, or a number, as a 0-D bool.
absl::StatusOr<ValueId> Importer::ReadTruth(const Arg& condition) {
  if (!condition.is_value()) return graph_.Add("builtin.full", {Ints{}, condition, DType::kBool});
  GO_ASSIGN_OR_RETURN(ValueId value, Read(condition.value()));
  GO_ASSIGN_OR_RETURN(value, graph_.Add("builtin.reshape", {value, Ints{}}));
  return graph_.Add("builtin.cast", {value, DType::kBool});
}

absl::Status Importer::EnterBranch(const Arg& predicate, bool when) {
  GO_ASSIGN_OR_RETURN(const ValueId truth, ReadTruth(predicate));
  branches_.push_back({truth, when, purifier_.AddStorage(truth)});
  return absl::OkStatus();
}

absl::StatusOr<ValueId> Importer::Pick(const Branch& branch, ValueId taken, ValueId otherwise) {
  if (!branch.when) std::swap(taken, otherwise);
  GO_ASSIGN_OR_RETURN(
      const NodeId node,
      graph_.AddNodeAs(CondOp(), {branch.predicate, taken, otherwise}, {graph_.type(taken)}));
  return graph_.result(node);
}

absl::Status Importer::JoinBranches(const Arg& predicate, const Args& if_true, const Args& if_false,
                                    const std::vector<ValueId>& results) {
  if (if_true.size() != results.size() || if_false.size() != results.size())
    return Invalid("the branches' outputs do not fit the call");
  GO_ASSIGN_OR_RETURN(const ValueId taken, ReadTruth(predicate));
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i] && if_true[i].is_none()) continue;
    if (!results[i] || !if_true[i].is_value() || !if_false[i].is_value() ||
        recorded(if_true[i].value()).type() != recorded(if_false[i].value()).type()) {
      return Unimplemented("both branches must give tensors, of the same types");
    }
    GO_ASSIGN_OR_RETURN(const Args both, ReadAll({if_true[i], if_false[i]}));
    GO_ASSIGN_OR_RETURN(const ValueId picked,
                        Pick({taken, true, {}}, both[0].value(), both[1].value()));
    GO_RETURN_IF_ERROR(Define(results[i], purifier_.AddStorage(picked)));
  }
  return absl::OkStatus();
}

absl::Status Importer::ImportAssertion(const RecordedCall& call) {
  if (call.target.find("_assert_tensor_metadata") != std::string_view::npos)
    return CheckMetadata(call);
  // A range comes with assertions of its own.
  if (call.target.find("sym_constrain_range") != std::string_view::npos) return absl::OkStatus();
  if (call.args.empty()) return Invalid("expected a condition");
  const Arg& message = call.args.back().arg;
  return AddGuard(call.args[0].arg,
                  message.kind() == Arg::Kind::kString ? message.text() : "an assertion failed");
}

absl::Status Importer::CheckMetadata(const RecordedCall& call) const {
  if (call.args.empty() || !call.args[0].arg.is_value()) return Invalid("expected a tensor");
  const RecordedTensor& tensor = recorded(call.args[0].arg.value());
  const Arg* dtype = call.Find("dtype");
  const Arg* size = call.Find("size");
  if ((dtype != nullptr && *dtype != tensor.dtype) ||
      (size != nullptr && EvaluateArg(*size) != tensor.layout.shape)) {
    return Invalid("the assertion fails: '", tensor.name, "' is ", tensor.type());
  }
  return absl::OkStatus();
}

absl::Status Importer::AddGuard(const Arg& holds, const std::string& message) {
  if (!holds.is_value() && branches_.empty()) {
    if (holds.is_number() && !IsSymbolicArg(holds) && holds.number() != 0) return absl::OkStatus();
    return graph_.AddNode(IdOf(Op::kAssertScalar), {holds, message}).status();
  }
  GO_ASSIGN_OR_RETURN(ValueId ok, ReadTruth(holds));
  for (const Branch& branch : std::views::reverse(branches_)) {
    GO_ASSIGN_OR_RETURN(const ValueId passed, ReadTruth(true));
    GO_ASSIGN_OR_RETURN(ok, Pick(branch, ok, passed));
  }
  assertions_.emplace_back(ok, message);
  return absl::OkStatus();
}

// A check lives only as long as something uses its value.
absl::StatusOr<ValueId> Importer::WithAssertions(ValueId value) {
  for (const auto& [ok, message] : std::exchange(assertions_, {})) {
    GO_ASSIGN_OR_RETURN(value, graph_.Add("builtin.graphopt.check", {value, ok, message}));
  }
  return value;
}

absl::StatusOr<ValueId> Importer::AddScalar(std::string_view op, const RecordedCall& call,
                                            std::string_view name, DType dtype) {
  const NodeId last = graph_.last();
  bool real = dtype == DType::kF64;
  for (const auto& [keyword, arg] : call.args) {
    real = real || arg.kind() == Arg::Kind::kFloat ||
           (arg.is_value() && IsFloat(recorded(arg.value()).dtype));
  }
  Args args;
  for (const auto& [keyword, arg] : call.args) {
    const bool truth = arg.is_value() ? recorded(arg.value()).dtype == DType::kBool
                                      : arg.kind() == Arg::Kind::kBool;
    const bool logical = truth && (dtype == DType::kBool || (op == "where" && args.empty()));
    const DType wide = logical ? DType::kBool : real ? DType::kF64 : DType::kI64;
    GO_ASSIGN_OR_RETURN(const Args read, ReadAll({arg}));
    GO_ASSIGN_OR_RETURN(args.emplace_back(), arg.is_value()
                                                 ? graph_.Add("builtin.cast", {read[0], wide})
                                                 : graph_.Add("builtin.full", {Ints{}, arg, wide}));
  }
  if (op == "where" && !args.empty()) {
    GO_ASSIGN_OR_RETURN(args[0], graph_.Add("builtin.cast", {args[0], DType::kBool}));
  }
  GO_ASSIGN_OR_RETURN(ValueId value, graph_.Add(Cat("builtin.", op), std::move(args)));
  GO_ASSIGN_OR_RETURN(value, graph_.Add("builtin.cast", {value, dtype}));
  const ValueId tensor = Declare({std::string(name), dtype, {}, ""});
  tensors_[tensor.index].is_scalar = true;
  GO_RETURN_IF_ERROR(Define(tensor, purifier_.AddStorage(value)));
  SetSources(last, call.source);
  return tensor;
}

// The innermost block for the device of the call's result decides.
bool Importer::IsAutocast(const RecordedCall& call) const {
  for (const Autocast& block : std::views::reverse(autocasts_)) {
    if (call.has_result() && recorded(call.results[0]).device.starts_with(block.device))
      return block.enabled;
  }
  return false;
}

// Autocast's casts are not recorded, and a Python scalar promotes less than a tensor does. Either
// shows as a result of another dtype than the op would give, and then the operands take that one.
// A cast to lower precision need not show, as that of attention's mask does not.
absl::Status Importer::CastToResult(const OpDef& def, const Args& tensors, Args& args,
                                    const ResultTypes& declared, bool autocast) {
  const auto is_scalar = [&](ValueId tensor) { return tensors_[tensor.index].is_scalar; };
  const auto has_scalar = [&](const Arg& arg) { return arg.is_value() && is_scalar(arg.value()); };
  if (declared.empty() || (!autocast && std::ranges::none_of(tensors, has_scalar)))
    return absl::OkStatus();
  const DType wanted = declared[0].dtype;
  if (!autocast || SizeBytes(wanted) != 2 || !RunsInLowerPrecision(def)) {
    Args trial = args;
    const absl::StatusOr<ResultTypes> natural = CheckCall(graph_, def, trial, &declared);
    if (natural.ok() && (natural->empty() || natural->front().dtype == wanted))
      return absl::OkStatus();
  }
  for (size_t i = 0; i < args.size(); ++i) {
    GO_ASSIGN_OR_RETURN(
        args[i], MapValues(args[i], [&](ValueId value) -> absl::StatusOr<ValueId> {
          const DType dtype = graph_.type(value).dtype;
          const bool eligible = autocast && dtype != wanted && IsFloat(wanted) && IsFloat(dtype) &&
                                dtype != DType::kF64 && SizeBytes(dtype) > 1;
          // A factor is not rounded to 16 bits. The caller rounds the product.
          const bool factor = i == 1 && (def.short_name == "mul" || def.short_name == "div");
          if (has_scalar(tensors[i]))
            return graph_.Add("builtin.cast", {value, factor ? ComputeDType(wanted) : wanted});
          return eligible ? graph_.Add("builtin.cast", {value, wanted}) : value;
        }));
  }
  return absl::OkStatus();
}

}  // namespace graphopt
