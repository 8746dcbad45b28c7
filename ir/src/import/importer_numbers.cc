// What PyTorch does with Python's numbers, and no recorded argument shows.
#include <algorithm>
#include <array>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/import/importer.h"
#include "ir/internal/ops/scalar_ranges.h"
#include "ir/internal/ops/signature.h"

namespace graphopt {
namespace {

bool ComparesOperands(const OpDef& def) {
  const std::string_view name = def.short_name;
  return std::ranges::count(std::to_array<std::string_view>({"eq", "ne", "lt", "le", "gt", "ge",
                                                             "isin", "searchsorted", "bucketize"}),
                            name.substr(0, name.find('.'))) > 0;
}

}  // namespace

// A call without a float tensor takes its floats in PyTorch's default dtype, and an op here in f32.
absl::Status Importer::CastToDefault(const OpDef& def, const Args& tensors, Args& args,
                                     const ResultTypes& declared) {
  bool has_float = false;
  bool has_varying_float = false;
  for (const Arg& arg : tensors) {
    has_float = has_float || arg.kind() == Arg::Kind::kFloat;
    for (const ValueId tensor : ValuesIn(arg)) {
      if (!IsFloat(recorded(tensor).dtype)) continue;
      if (!tensors_[tensor.index].is_scalar) return absl::OkStatus();
      has_varying_float = true;
    }
  }
  if (ComparesOperands(def)) {
    if (!has_varying_float && (!has_float || default_dtype == DType::kF32)) return absl::OkStatus();
  } else {
    if (declared.empty() || !IsFloat(declared[0].dtype) || declared[0].dtype == DType::kF32)
      return absl::OkStatus();
    Args trial = args;
    const absl::StatusOr<ResultTypes> natural = CheckCall(graph_, def, trial, &declared);
    if (!natural.ok() || natural->empty() || natural->front().dtype != DType::kF32)
      return absl::OkStatus();
    default_dtype = declared[0].dtype;
    if (const int dtype = def.FindParam("dtype"); dtype >= 0) {
      args[dtype] = default_dtype;
      return absl::OkStatus();
    }
  }
  const auto is_operand = [&](size_t i) {
    const Param& param = def.params[i];
    return (param.kind == Param::Kind::kTensor || param.kind == Param::Kind::kOperand) &&
           param.name != "condition" && param.name != "sorter";
  };
  bool decided = false;
  for (size_t i = 0; i < args.size(); ++i) {
    if (!is_operand(i) || !args[i].is_value()) continue;
    GO_ASSIGN_OR_RETURN(args[i], graph_.Add("builtin.cast", {args[i], default_dtype}));
    decided = true;
  }
  for (size_t i = 0; !decided && i < args.size(); ++i) {
    if (!is_operand(i) || !args[i].is_number()) continue;
    GO_ASSIGN_OR_RETURN(args[i], graph_.Add("builtin.full", {Ints{}, args[i], default_dtype}));
  }
  return absl::OkStatus();
}

// A number that varies is known only to a run. PyTorch takes a fill that is a tensor as a number.
absl::Status Importer::CheckVaryingScalars(const OpDef& def, const Args& tensors, Args& args,
                                           DType result) {
  for (int i = 0; i < std::ssize(args); ++i) {
    if (!args[i].is_value() ||
        !(tensors_[tensors[i].value().index].is_scalar || def.params[i].name == "value"))
      continue;
    const DType given = graph_.type(args[i].value()).dtype;
    const std::optional<ScalarRange> range = RangeOfScalar(def, i, result);
    if (!range || HoldsEveryValue(result, given)) continue;
    GO_ASSIGN_OR_RETURN(const ValueId wide,
                        graph_.Add("builtin.cast", {args[i], ComputeDType(given)}));
    GO_ASSIGN_OR_RETURN(const ValueId held,
                        graph_.Add("builtin.clamp", {wide, range->least, range->most}));
    GO_ASSIGN_OR_RETURN(ValueId ok, graph_.Add("builtin.eq", {held, wide}));
    const std::string message =
        Cat(def.name, ": '", def.params[i].name, "' is a number that ", result, " cannot hold");
    GO_ASSIGN_OR_RETURN(args[i], graph_.Add("builtin.graphopt.check", {args[i], ok, message}));
  }
  return absl::OkStatus();
}

}  // namespace graphopt
