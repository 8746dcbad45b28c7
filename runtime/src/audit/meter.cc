#include "runtime/src/audit/meter.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <ranges>
#include <utility>

#include "graphopt/ir/io.h"
#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/support/status.h"

namespace graphopt::audit {
namespace {

// Each plan that is kept holds its own memory.
constexpr int64_t kMostKeptBytes = int64_t{1} << 30;
// A shorter row or column may be near zero by chance, which says nothing of the cast.
constexpr int64_t kShortestLine = 16;
// A scale that takes the amax to the format's limit may overshoot it by a rounding of f32.
constexpr double kOvershoot = 1 + 4 * FLT_EPSILON;

// The outputs of a measuring graph. Squares are summed along each row, along each column, and along
// each row without its mean.
enum Figure : uint8_t {
  kRowErrors,
  kRowSquares,
  kColumnErrors,
  kColumnSquares,
  kCentredErrors,
  kCentredSquares,
  kCounts
};
constexpr int kCountsPerOperand = 3;

class Figures {
 public:
  explicit Figures(Graph& graph) : graph_(graph) {}

  void AddErrors(ValueId plain, ValueId converted) {
    const TensorType type = graph_.type(plain);
    const int64_t columns = type.rank() == 0 ? 1 : type.shape.back();
    const Ints shape = {type.numel() / columns, columns};
    const ValueId expected = Add(Op::kReshape, {Add(Op::kCast, {plain, DType::kF32}), shape});
    const ValueId got = Add(Op::kReshape, {Add(Op::kCast, {converted, DType::kF32}), shape});
    // Squares of small gradients would underflow.
    const ValueId unit = Add(Op::kClamp, {Add(Op::kAmax, {Add(Op::kAbs, {expected})}), FLT_MIN});
    const ValueId error = Add(Op::kDiv, {Add(Op::kSub, {got, expected}), unit});
    const ValueId signal = Add(Op::kDiv, {expected, unit});
    const auto give_squares = [&](ValueId x, int64_t dim) {
      Give(Add(Op::kSum, {Add(Op::kMul, {x, x}), Ints{dim}}));
    };
    for (const int64_t dim : {1, 0}) {
      for (const ValueId x : {error, signal}) give_squares(x, dim);
    }
    for (const ValueId x : {error, signal}) {
      const ValueId mean = Add(Op::kDiv, {Add(Op::kSum, {x, Ints{1}, true}), columns});
      give_squares(Add(Op::kSub, {x, mean}), 1);
    }
  }

  // Every recipe ends its cast with cast(clamp(scaled)), and then only moves the data.
  void AddCounts(ValueId data) {
    NodeId cast = graph_.producer(data);
    while (cast && graph_.num_operands(cast) > 0 &&
           IsFp8(graph_.type(graph_.operand(cast, 0)).dtype))
      cast = graph_.producer(graph_.operand(cast, 0));
    const NodeId clamp = cast && OpOf(graph_, cast) == Op::kCast
                             ? graph_.producer(graph_.operand(cast, 0))
                             : NodeId{};
    if (!clamp || OpOf(graph_, clamp) != Op::kClamp) {
      status_.Update(Internal("an FP8 operand comes from no saturating cast"));
      return;
    }
    const ValueId scaled = graph_.operand(clamp, 0);
    const ValueId rounded = Add(Op::kCast, {graph_.result(cast), DType::kF32});
    const ValueId nonzero = Add(Op::kNe, {scaled, 0});
    const double limit = Info(graph_.type(data).dtype).max_finite * kOvershoot;
    for (const ValueId counted :
         {nonzero, Add(Op::kBitwiseAnd, {nonzero, Add(Op::kEq, {rounded, 0})}),
          Add(Op::kGt, {Add(Op::kAbs, {scaled}), limit})})
      Give(Add(Op::kSum, {counted}));
  }

  const absl::Status& status() const { return status_; }

 private:
  ValueId Add(Op op, Args args) {
    if (!status_.ok()) return {};
    const absl::StatusOr<NodeId> node = graph_.AddNode(IdOf(op), std::move(args));
    status_ = node.status();
    return node.ok() ? graph_.result(*node) : ValueId{};
  }
  void Give(ValueId value) {
    if (status_.ok()) graph_.AddOutput({value});
  }

  Graph& graph_;
  absl::Status status_;
};

NodeId Fp8ProductIn(const Graph& graph) {
  for (const std::vector<NodeId> nodes = graph.nodes();
       const NodeId node : std::views::reverse(nodes)) {
    if (HasOwnStep(OpOf(graph, node)) && graph.num_operands(node) >= 2 &&
        IsFp8(graph.type(graph.operand(node, 0)).dtype))
      return node;
  }
  return {};
}

double Total(const Tensor& terms) {
  double total = 0;
  for (int64_t i = 0; i < terms.numel(); ++i) total += terms.GetFloat(i);
  return total;
}

// A result that is lost, or is not finite, has an error of 1.
double RelativeNorm(double errors, double squares) {
  if (errors == 0) return 0;
  return errors < squares ? std::sqrt(errors / squares) : 1;
}

double MeanOverLines(const Tensor& errors, const Tensor& squares) {
  double sum = 0;
  double lines = 0;
  for (int64_t i = 0; i < errors.numel(); ++i) {
    if (squares.GetFloat(i) == 0) continue;
    sum += RelativeNorm(errors.GetFloat(i), squares.GetFloat(i));
    ++lines;
  }
  return sum / std::max(lines, 1.0);
}

}  // namespace

void Reading::Join(const Reading& other) {
  if (!other.error) return;
  error = std::max(error.value_or(0), *other.error);
  norm_error = std::max(norm_error, other.norm_error);
  for (size_t side = 0; side < operands.size(); ++side) {
    operands[side].nonzero += other.operands[side].nonzero;
    operands[side].underflowed += other.operands[side].underflowed;
    operands[side].saturated += other.operands[side].saturated;
  }
}

absl::StatusOr<TensorMap> Meter::Run(const Graph& graph, const TensorMap& inputs) {
  std::string text = PrintGraph(graph);
  if (const auto known = kept_.find(text); known != kept_.end()) return known->second.Run(inputs);
  GO_ASSIGN_OR_RETURN(Executable executable, Executable::Compile(graph, registry_, run_));
  GO_ASSIGN_OR_RETURN(TensorMap results, executable.Run(inputs));
  const int64_t bytes = executable.plan().peak_bytes;
  if (bytes > kMostKeptBytes) return results;
  if (kept_bytes_ + bytes > kMostKeptBytes) {
    kept_.clear();
    kept_bytes_ = 0;
  }
  kept_bytes_ += bytes;
  kept_.emplace(std::move(text), std::move(executable));
  return results;
}

absl::StatusOr<Reading> Meter::Read(Excerpt both, const TensorMap& inputs) {
  Graph& graph = both.graph;
  if (graph.type(both.results[0]).numel() == 0) return Reading{};
  const NodeId product = Fp8ProductIn(graph);
  if (!product) return Internal("a recipe made no FP8 product");
  Figures figures(graph);
  figures.AddErrors(both.results[0], both.results[1]);
  for (const int side : {0, 1}) figures.AddCounts(graph.operand(product, side));
  GO_RETURN_IF_ERROR(figures.status());
  GO_ASSIGN_OR_RETURN(const TensorMap results, Run(graph, inputs));
  const auto figure = [&](int number) -> const Tensor& {
    return results.at(Cat("output_", number));
  };

  Reading reading;
  const double squares = Total(figure(kRowSquares));
  if (!std::isfinite(squares)) return reading;
  // One huge row or column would hide from the norm that all the others are lost.
  double error = reading.norm_error = RelativeNorm(Total(figure(kRowErrors)), squares);
  // So would an offset of a whole row, which a softmax or a layer norm takes away. GPT-2's logits
  // have a large one.
  if (figure(kColumnErrors).numel() >= kShortestLine) {
    error = std::max({error, MeanOverLines(figure(kRowErrors), figure(kRowSquares)),
                      MeanOverLines(figure(kCentredErrors), figure(kCentredSquares))});
  }
  if (figure(kRowErrors).numel() >= kShortestLine)
    error = std::max(error, MeanOverLines(figure(kColumnErrors), figure(kColumnSquares)));
  reading.error = error;
  for (const int side : {0, 1}) {
    const int first = kCounts + side * kCountsPerOperand;
    reading.operands[side] = {Total(figure(first)), Total(figure(first + 1)),
                              Total(figure(first + 2))};
  }
  return reading;
}

}  // namespace graphopt::audit
