#include "ir/internal/ops/scalar_ranges.h"

#include "graphopt/ir/sizes.h"
#include "ir/internal/core/dtypes.h"
#include "ir/internal/support/status.h"

namespace graphopt {
namespace {

bool TakesResultDType(const OpDef& def, int param) {
  const auto is = [&](auto... stems) { return (def.short_name.starts_with(stems) || ...); };
  if (!def.name.starts_with("aten.")) return false;
  if (def.params[param].kind == Param::Kind::kScalar || def.params[param].name == "value")
    return !is("arange", "bucketize", "searchsorted", "logspace");
  return def.params[param].kind == Param::Kind::kOperand && param > 0 &&
         is("clamp", "where", "masked_fill", "copy", "pow");
}

bool Holds(ScalarRange range, const Arg& number) {
  if (number.kind() != Arg::Kind::kFloat)
    return number.integer() >= range.least && number.integer() <= range.most;
  const int64_t least = range.least == -range.most ? 0 : range.least;
  return number.number() >= static_cast<double>(least) &&
         number.number() <= static_cast<double>(range.most);
}

}  // namespace

std::optional<ScalarRange> RangeOfScalar(const OpDef& def, int param, DType result) {
  const DTypeInfo& info = Info(result);
  if (info.category != DTypeInfo::Category::kInteger || info.digits > 63 ||
      !TakesResultDType(def, param))
    return std::nullopt;
  const int64_t most = INT64_MAX >> (63 - info.digits);
  return ScalarRange{info.is_signed ? -most - 1 : -most, most};
}

absl::Status CheckScalarRanges(const Graph& graph) {
  for (const NodeId node : graph.nodes()) {
    if (graph.num_results(node) == 0) continue;
    const OpDef& def = graph.op_def(node);
    const DType dtype = graph.type(graph.result(node)).dtype;
    for (int i = 0; !IsFloat(dtype) && i < std::ssize(def.params); ++i) {
      const Arg* number = graph.constant_arg(node, i);
      if (number == nullptr || !number->is_number() || IsSymbolicArg(*number)) continue;
      if (const auto range = RangeOfScalar(def, i, dtype); range && !Holds(*range, *number)) {
        return Invalid(def.name, ": '", def.params[i].name, "' is ", *number, ", which ", dtype,
                       " cannot hold");
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace graphopt
