#include "runtime/src/check/precision.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/signature.h"
#include "runtime/internal/interface.h"
#include "runtime/src/backends/reference/reference.h"

namespace graphopt {
namespace {

// Rounding to 8 bits is part of what a graph computes.
bool IsReal(DType dtype) { return IsFloat(dtype) && SizeBytes(dtype) > 1; }

bool Rounds(Op op) {
  return IsInexact(op) || op == Op::kAdd || op == Op::kSub || op == Op::kRsub || op == Op::kMul ||
         op == Op::kDiv || op == Op::kSqrt || op == Op::kSquare || op == Op::kReciprocal ||
         op == Op::kDequantize;
}

class Widener {
 public:
  Widener(const Graph& graph, bool rounds_numbers)
      : from_(graph), to_(graph.shared_ops()), rounds_numbers_(rounds_numbers) {}

  absl::StatusOr<Graph> Run() {
    for (Input input : from_.inputs()) {
      if (!input.value) continue;
      const ValueId old = input.value;
      TensorType type = from_.type(old);
      if (IsReal(type.dtype)) type.dtype = DType::kF64;
      if (input.data) input.data = reference::Cast(input.data, type.dtype);
      GO_ASSIGN_OR_RETURN(moved_[old.index], to_.AddInput(std::move(input), type));
    }
    for (const NodeId node : from_.nodes()) {
      if (const DType dtype = from_.type(from_.result(node)).dtype;
          Rounds(OpOf(from_, node)) && IsFloat(dtype) && !IsReal(dtype))
        return Unimplemented("it does arithmetic in ", dtype);
      if (OpOf(from_, node) == Op::kCustom)
        return Unimplemented("a user's function may not compute in f64");
      absl::StatusOr<NodeId> copy = Copy(node, DType::kF64);
      if (!copy.ok()) copy = Copy(node, DType::kF32);
      // A fill is the rounded number, to rules as to devices.
      if (!copy.ok() || OpOf(from_, node) == Op::kFull) copy = Copy(node, std::nullopt);
      GO_RETURN_IF_ERROR(copy.status());
      for (int i = 0; i < from_.num_results(node); ++i)
        moved_[from_.result(node, i).index] = As(to_.result(*copy, i), DType::kF64);
    }
    for (const Interface interface(from_); const Interface::Result& result : interface.results)
      to_.AddOutput({moved_[result.value.index]});
    return std::move(to_);
  }

 private:
  ValueId As(ValueId value, DType dtype) {
    const DType own = to_.type(value).dtype;
    if (own == dtype || !IsReal(own)) return value;
    return to_.result(*to_.AddNode(IdOf(Op::kCast), {value, dtype}));
  }

  void RoundNumbers(NodeId node, Args& args) const {
    const Op op = OpOf(from_, node);
    if (op < Op::kAdd || op > Op::kMaskedFill) return;
    const Args given = args;
    const Call call(from_, given);
    const DType common = CommonDType(op, call);
    for (int i = 0; IsReal(common) && i < call.size(); ++i) {
      if (call[i].is_number() && !SkipsCommonDType(op, call, i))
        args[i] = CastNumber(call[i], common);
    }
  }

  // With all its reals in `dtype`, or else as they were.
  absl::StatusOr<NodeId> Copy(NodeId node, std::optional<DType> dtype) {
    Args args = from_.args(node);
    if (rounds_numbers_) RoundNumbers(node, args);
    // This default depends on the dtype.
    if (OpOf(from_, node) == Op::kRmsNorm && args[3].is_none())
      args[3] = from_.type(args[0].value()).dtype == DType::kF64 ? DBL_EPSILON : FLT_EPSILON;
    for (Arg& arg : args) {
      if (dtype && arg.kind() == Arg::Kind::kDType && IsReal(arg.dtype())) arg = *dtype;
      arg = *MapValues(arg, [&](ValueId value) -> absl::StatusOr<ValueId> {
        return As(moved_[value.index], dtype.value_or(from_.type(value).dtype));
      });
    }
    return to_.AddNode(from_.op(node), std::move(args));
  }

  const Graph& from_;
  Graph to_;
  const bool rounds_numbers_;
  std::vector<ValueId> moved_ = std::vector<ValueId>(from_.value_id_limit());
};

template <typename F>
bool AnyElement(const Tensor& tensor, const F& test) {
  for (int64_t i = 0, count = IsFloat(tensor.dtype()) ? tensor.numel() : 0; i < count; ++i) {
    if (test(tensor.GetFloat(i))) return true;
  }
  return false;
}

bool Overflows(const Graph& graph, NodeId node, std::span<const Tensor> values) {
  const Op op = OpOf(graph, node);
  const bool has_pole = op != Op::kExp && op != Op::kMul && op != Op::kCast && op != Op::kAdd;
  const auto explains = [&](double x) { return std::isinf(x) || (has_pole && x == 0); };
  return op != Op::kFull && std::ranges::none_of(graph.args(node), [&](const Arg& arg) {
           if (arg.is_number()) return arg.kind() == Arg::Kind::kFloat && explains(arg.number());
           return std::ranges::any_of(ValuesIn(arg), [&](ValueId value) {
             return AnyElement(values[value.index], explains);
           });
         });
}

double LeastValue(DType dtype) {
  return std::ldexp(1.0, 2 - Info(dtype).bias - Info(dtype).digits);
}

// `underflow` is an absolute error, which zeros have too.
Tensor Disturbed(const Tensor& tensor, DType precision, double underflow, Random& random) {
  if (tensor.dtype() != DType::kF64) return tensor;
  const double step = std::ldexp(1.0, -Info(precision).digits);
  Tensor disturbed(tensor.type());
  for (int64_t i = 0, count = tensor.numel(); i < count; ++i) {
    const double x = tensor.GetFloat(i);
    const double floor = precision == DType::kF16 && x != 0 ? LeastValue(precision) : underflow;
    const double error = (step * std::fabs(x) + floor) * (2 * random.Uniform() - 1);
    disturbed.SetFloat(i, std::isfinite(x) ? x + (x == 0 ? std::fabs(error) : error) : x);
  }
  return disturbed;
}

absl::Status RunWithNoise(const Graph& graph, NodeId node, std::vector<Tensor>& values,
                          const Noise& noise) {
  const Op op = OpOf(graph, node);
  std::vector<Tensor> seen = values;
  // What a large op rounds inside acts like an error in its operands.
  const bool large = op == Op::kQuantize || (IsInexact(op) && !graph.op_def(node).pointwise);
  for (int i = 0; large && i < graph.num_operands(node); ++i) {
    const uint32_t operand = graph.operand(node, i).index;
    seen[operand] = Disturbed(values[operand], noise.precision, 0, noise.random);
  }
  GO_RETURN_IF_ERROR(reference::EvaluateNode(graph, node, seen, false));
  std::optional<DType> precision;
  double underflow = IsInexact(op) ? DBL_MIN : 0;
  if (Rounds(op) || (op == Op::kCast && noise.precision != DType::kF32))
    precision = noise.precision;
  // An op that could not be widened has rounded its result.
  if (const NodeId source = op == Op::kCast ? graph.producer(graph.operand(node, 0)) : NodeId{};
      source && OpOf(graph, source) != Op::kFull) {
    const DType narrow = graph.type(graph.operand(node, 0)).dtype;
    if (IsReal(narrow) && Info(narrow).digits <= Info(noise.precision).digits) {
      precision = narrow;
      underflow = LeastValue(narrow);
    }
  }
  for (int i = 0; i < graph.num_results(node); ++i) {
    const uint32_t result = graph.result(node, i).index;
    values[result] =
        precision ? Disturbed(seen[result], *precision, underflow, noise.random) : seen[result];
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Graph> Widened(const Graph& graph, bool rounds_numbers) {
  return Widener(graph, rounds_numbers).Run();
}

absl::StatusOr<Outcome> RunNodes(const Graph& graph, const TensorMap& inputs, const Noise* noise) {
  std::vector<Tensor> values(graph.value_id_limit());
  for (const Input& input : graph.inputs()) {
    if (!input.value) continue;
    values[input.value.index] = reference::Cast(input.data ? input.data : inputs.at(input.name),
                                                graph.type(input.value).dtype);
  }
  Outcome outcome;
  for (NodeId node = graph.first(); node; node = graph.next(node)) {
    if (graph.num_results(node) == 0) continue;
    GO_RETURN_IF_ERROR(noise != nullptr ? RunWithNoise(graph, node, values, *noise)
                                        : reference::EvaluateNode(graph, node, values, false));
    if (!AnyElement(values[graph.result(node).index], [](double x) { return std::isinf(x); }))
      continue;
    outcome.met_infinity = true;
    outcome.overflowed = outcome.overflowed || Overflows(graph, node, values);
  }
  for (const Interface interface(graph); const Interface::Result& result : interface.results)
    outcome.results.push_back(values[result.value.index]);
  return outcome;
}

}  // namespace graphopt
