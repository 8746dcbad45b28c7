// Walks a graph node by node, and hands each to the file for its family of ops.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "runtime/src/backends/reference/reference.h"

namespace graphopt::reference {
namespace {

void EvaluateBuiltin(const Frame& frame) {
  // An empty tensor's other dims may be far too long to walk.
  if (std::ranges::all_of(frame.results, [](const Tensor& one) { return one.numel() == 0; }))
    return;
  switch (frame.op) {
    case Op::kDequantize: return EvaluateDequantize(frame);
    case Op::kQuantize:
    case Op::kQuantizeAmax: return EvaluateQuantize(frame);
    case Op::kMm:
    case Op::kBmm:
    case Op::kMatmul:
    case Op::kLinear:
    case Op::kAddmm:
    case Op::kScaledMm:
    case Op::kGemm: return EvaluateMatmul(frame);
    case Op::kBatchNorm:
    case Op::kBatchNormBackward:
    case Op::kLayerNorm:
    case Op::kLayerNormBackward:
    case Op::kRmsNorm:
    case Op::kSoftmax: return EvaluateNorm(frame);
    case Op::kTake:
    case Op::kPut:
    case Op::kScan:
    case Op::kArgsort: return EvaluateIndexing(frame);
    case Op::kConv:
    case Op::kConvInputGrad:
    case Op::kConvWeightGrad: return EvaluateConvolution(frame);
    default: break;
  }
  if (IsReduction(frame.op)) return EvaluateReduction(frame);
  if (frame.call.graph().ops()[IdOf(frame.op)].pointwise) return EvaluatePointwise(frame);
  EvaluateMovement(frame);
}

class Evaluator final : public Engine {
 public:
  Evaluator(Graph graph, bool narrow_fp8_sums)
      : graph_(std::move(graph)), interface_(graph_), narrow_fp8_sums_(narrow_fp8_sums) {
    for (const Input& input : graph_.inputs()) kept_.push_back(input.data);
  }

  absl::Status SetInputs(std::span<const Tensor> inputs) override {
    inputs_ = inputs;
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Tensor>> Run(const std::vector<bool>& wanted) override {
    return RunWith(wanted, {});
  }

  absl::Status Repeat(const StepHook& after_step) override {
    return RunWith(std::vector<bool>(interface_.results.size()), after_step).status();
  }

  absl::StatusOr<std::vector<Tensor>> RunWith(const std::vector<bool>& wanted,
                                              const StepHook& after_step) {
    std::vector<Tensor> values(graph_.value_id_limit());
    std::vector<int> uses_left(values.size());
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Input& input = graph_.inputs()[i];
      if (input.value) values[input.value.index] = kept_[i] ? kept_[i] : inputs_[i];
    }
    for (NodeId node = graph_.first(); node; node = graph_.next(node)) {
      GO_RETURN_IF_ERROR(Evaluate(node, values));
      if (after_step) GO_RETURN_IF_ERROR(after_step());
      for (int i = 0; i < graph_.num_results(node); ++i) {
        uses_left[graph_.result(node, i).index] = graph_.num_uses(graph_.result(node, i));
      }
      for (int i = 0; i < graph_.num_operands(node); ++i) {
        const ValueId operand = graph_.operand(node, i);
        if (graph_.producer(operand) && --uses_left[operand.index] == 0) values[operand.index] = {};
      }
    }
    std::vector<Tensor> results;
    for (const Interface::Result& result : interface_.results) {
      results.push_back(wanted[results.size()] ? values[result.value.index].Clone() : Tensor());
      if (result.carried_to >= 0) kept_[result.carried_to] = values[result.value.index].Clone();
    }
    return results;
  }

  absl::StatusOr<Tensor> ReadState(size_t result) override {
    return kept_[interface_.results[result].carried_to].Clone();
  }

  absl::Status WriteState(size_t result, const Tensor& state) override {
    kept_[interface_.results[result].carried_to] = state.Clone();
    return absl::OkStatus();
  }

 private:
  absl::Status Evaluate(NodeId node, std::span<Tensor> values) const {
    const int count = graph_.num_results(node);
    const std::span<Tensor> results = values.subspan(graph_.result(node).index, count);
    for (int i = 0; i < count; ++i) results[i] = Tensor(graph_.type(graph_.result(node, i)));
    const Args args = graph_.args(node);
    const Call call(graph_, args);
    if (OpOf(graph_, node) == Op::kCheck) {
      results[0] = values[args[0].value().index];
      const bool fails =
          std::ranges::count(values[args[1].value().index].bytes(), std::byte{0}) > 0;
      return fails ? Invalid(args[2].text()) : absl::OkStatus();
    }
    if (OpOf(graph_, node) != Op::kCustom) {
      EvaluateBuiltin({OpOf(graph_, node), call, values, results, narrow_fp8_sums_});
      return absl::OkStatus();
    }
    std::vector<Tensor> operands(graph_.num_operands(node));
    for (int i = 0; i < std::ssize(operands); ++i)
      operands[i] = values[graph_.operand(node, i).index];
    const OpDef& def = graph_.op_def(node);
    GO_RETURN_IF_ERROR(At(def.evaluate(call, operands, results), def.name));
    for (int i = 0; i < count; ++i) {
      if (!results[i] || results[i].type() != graph_.type(graph_.result(node, i))) {
        return Invalid(def.name, ": 'evaluate' changed the type of result ", i);
      }
    }
    return absl::OkStatus();
  }

  Graph graph_;
  Interface interface_;
  bool narrow_fp8_sums_;
  std::span<const Tensor> inputs_;
  std::vector<Tensor> kept_;  // by input: its weight or its state, if any
};

}  // namespace

bool CanEvaluate(const Graph& graph, NodeId node) {
  const OpDef& def = graph.op_def(node);
  return (IsPrimaryOp(OpOf(graph, node)) && def.pure) || def.evaluate;
}

std::unique_ptr<Engine> MakeEngine(Graph graph, bool narrow_fp8_sums) {
  return std::make_unique<Evaluator>(std::move(graph), narrow_fp8_sums);
}

void CastElement(const Tensor& from, int64_t from_index, Tensor& to, int64_t to_index) {
  if (from.dtype() == to.dtype()) {
    const int size = SizeBytes(to.dtype());
    std::memcpy(to.data() + to_index * size, from.data() + from_index * size, size);
  } else if (IsFloat(from.dtype())) {
    to.SetFloat(to_index, from.GetFloat(from_index));
  } else if (from.dtype() == DType::kU64 && IsFloat(to.dtype())) {
    const auto value = static_cast<uint64_t>(from.GetInt(from_index));
    to.SetFloat(to_index,
                to.dtype() == DType::kF64 ? static_cast<double>(value) : static_cast<float>(value));
  } else {
    to.SetInt(to_index, from.GetInt(from_index));
  }
}

Tensor Cast(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  Tensor cast({dtype, tensor.shape()});
  for (int64_t i = 0, count = cast.numel(); i < count; ++i) CastElement(tensor, i, cast, i);
  return cast;
}

void Fill(const Arg& number, Tensor& result) {
  for (int64_t i = 0, count = result.numel(); i < count; ++i) {
    number.kind() == Arg::Kind::kFloat ? result.SetFloat(i, number.number())
                                       : result.SetInt(i, number.integer());
  }
}

double Extreme(bool largest, double a, double b) {
  if (std::isnan(a) || std::isnan(b)) return a + b;
  const bool b_is_larger = a == b ? std::signbit(a) : a < b;
  return b_is_larger == largest ? b : a;
}

}  // namespace graphopt::reference
