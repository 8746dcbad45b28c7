#include "runtime/src/check/trial.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>
#include <set>
#include <utility>

#include "graphopt/ir/io.h"
#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/ops.h"
#include "runtime/internal/interface.h"
#include "runtime/src/check/tolerance.h"
#include "runtime/src/plan/draws.h"
#include "runtime/src/plan/lowering.h"

namespace graphopt {
namespace {

constexpr int64_t kShownElements = 32;
// A difference is put down to rounding if it is within this many times the most that noise moved
// the element in so many runs.
constexpr double kSpreads = 4;
constexpr int kNoisyRuns = 24;

// With the fewest digits that tell it from its neighbours in f32, or in f64 if it needs that.
std::string ElementText(const Tensor& tensor, int64_t index) {
  if (!IsFloat(tensor.dtype())) return Cat(tensor.GetInt(index));
  double value = tensor.GetFloat(index);
  if (tensor.dtype() != DType::kF64) {
    std::array<char, 32> digits{};
    const char* end = std::to_chars(digits.begin(), digits.end(), static_cast<float>(value)).ptr;
    std::from_chars(digits.data(), end, value);
  }
  return ToString(Arg(value));
}

std::string TensorText(const Tensor& tensor) {
  std::vector<std::string> items(std::min(tensor.numel(), kShownElements));
  for (int64_t i = 0; i < std::ssize(items); ++i) items[i] = ElementText(tensor, i);
  return Cat("[", Join(items), tensor.numel() > kShownElements ? ", ...]" : "]");
}

bool SameBits(const Tensor& a, const Tensor& b, int64_t index) {
  if (IsFloat(a.dtype()) && std::isnan(a.GetFloat(index)) && std::isnan(b.GetFloat(index)))
    return true;
  const int size = SizeBytes(a.dtype());
  return std::memcmp(a.data() + index * size, b.data() + index * size, size) == 0;
}

// Those that are finite, but for 0 and 1, which every graph has among its defaults.
std::set<double> ConstantsOf(const Graph& graph) {
  std::set<double> constants;
  for (const NodeId node : graph.nodes()) {
    for (const Arg& arg : graph.args(node)) {
      if (arg.is_number() && std::isfinite(arg.number())) constants.insert(arg.number());
    }
  }
  std::erase_if(constants, [](double x) { return x == 0 || x == 1; });
  return constants;
}

// At least 1.
double LargestConstant(const Graph& graph) {
  double largest = 1;
  for (const double x : ConstantsOf(graph)) largest = std::max(largest, std::fabs(x));
  return largest;
}

std::set<DType> DTypesOf(const Graph& graph) {
  std::set<DType> dtypes;
  for (const NodeId node : graph.nodes()) {
    for (int i = 0; i < graph.num_results(node); ++i)
      dtypes.insert(graph.type(graph.result(node, i)).dtype);
  }
  return dtypes;
}

// Whether `before` narrows to a dtype that no node of `after` gives.
bool DropsACast(const Graph& before, const Graph& after) {
  const std::set<DType> kept = DTypesOf(after);
  return std::ranges::any_of(before.nodes(), [&](NodeId node) {
    const Op op = OpOf(before, node);
    if (op != Op::kCast && op != Op::kQuantize) return false;
    const DType to = before.type(before.result(node)).dtype;
    return !kept.contains(to) && !HoldsEveryValue(to, before.type(before.operand(node, 0)).dtype);
  });
}

// The `rounding` class lets fused attention skip hidden keys and keep its scores wide.
bool FusesAttention(const Graph& before, const Graph& after) {
  const auto has_attention = [](const Graph& graph) {
    return std::ranges::any_of(graph.nodes(), [&](NodeId node) {
      return graph.op_def(node).short_name == "scaled_dot_product_attention";
    });
  };
  return has_attention(after) && !has_attention(before);
}

// Makes finite the inputs that are multiplied: the query, the keys and the values, but no mask.
void KeepFactorsFinite(const Graph& graph, TensorMap& inputs) {
  std::set<ValueId> factors;
  for (NodeId node = graph.last(); node; node = graph.previous(node)) {
    const std::string& name = graph.op_def(node).short_name;
    const bool multiplies = name.ends_with("mm") || name == "matmul" || name == "einsum" ||
                            name == "mul" || name == "div";
    if (!multiplies && (name.ends_with("softmax") || !factors.contains(graph.result(node))))
      continue;
    for (int i = 0; i < graph.num_operands(node); ++i) factors.insert(graph.operand(node, i));
  }
  for (const Input& input : graph.inputs()) {
    if (!factors.contains(input.value) || !inputs.contains(input.name)) continue;
    Tensor& tensor = inputs.at(input.name);
    for (int64_t i = 0; i < tensor.numel(); ++i) {
      if (!std::isfinite(tensor.GetFloat(i))) tensor.SetFloat(i, 1);
    }
  }
}

// Whether every element is zero or has such a magnitude.
bool IsWithin(const TensorMap& inputs, double least, double most) {
  return std::ranges::all_of(inputs, [&](const auto& input) {
    for (int64_t i = 0, count = input.second.numel(); i < count; ++i) {
      const double magnitude = std::fabs(input.second.GetFloat(i));
      if (magnitude != 0 && !(magnitude >= least && magnitude <= most)) return false;
    }
    return true;
  });
}

DType CoarsestReal(const Graph& graph) {
  const std::set<DType> dtypes = DTypesOf(graph);
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    if (dtypes.contains(dtype)) return dtype;
  }
  return DType::kF64;
}

absl::StatusOr<Graph> Runnable(const Graph& graph, const Registry& registry) {
  GO_ASSIGN_OR_RETURN(Graph sized, Sized(graph, {}));
  GO_RETURN_IF_ERROR(AddGenerator(sized, 0));
  return Lowered(std::move(sized), registry, Device::kReference);
}

}  // namespace

bool IsPointwise(const Graph& graph) {
  return std::ranges::all_of(graph.nodes(),
                             [&](NodeId node) { return graph.op_def(node).pointwise; });
}

absl::StatusOr<Trial> Trial::Make(const Registry& registry, Numerics numerics, const Graph& before,
                                  const Graph& after, Random& random) {
  GO_ASSIGN_OR_RETURN(Graph original, Runnable(before, registry));
  GO_ASSIGN_OR_RETURN(Graph rewritten, Runnable(after, registry));
  return Trial(numerics, {before, after}, {std::move(original), std::move(rewritten)}, random);
}

Trial::Trial(Numerics numerics, Pair shown, Pair runnable, Random& random)
    : numerics_(numerics),
      shown_(std::move(shown)),
      runnable_(std::move(runnable)),
      random_(&random) {
  const auto& [before, after] = runnable_;
  // Constants that the rule has folded are rounded for good.
  if (numerics_ == Numerics::kExact || after.inputs().size() > before.inputs().size()) return;
  // A rule may compute with a constant as it is written, or as a 16-bit op rounds it.
  for (const bool rounds_numbers : {false, true}) {
    if (rounds_numbers && SizeBytes(CoarsestReal(before)) > 2) break;
    absl::StatusOr<Graph> original = Widened(before, rounds_numbers);
    absl::StatusOr<Graph> rewritten = Widened(after, rounds_numbers);
    if (original.ok() && rewritten.ok())
      widened_.push_back({*std::move(original), *std::move(rewritten)});
  }
}

absl::StatusOr<std::string> Trial::Search(const std::vector<Arg>& hints, int rounds) {
  using enum Values;
  std::vector<Arg> numbers;
  std::ranges::copy_if(hints, std::back_inserter(numbers), &Arg::is_number);
  for (const Graph* graph : {&runnable_.before, &runnable_.after}) {
    for (const double constant : ConstantsOf(*graph)) numbers.emplace_back(constant);
  }
  numbers.insert(numbers.end(), {0.0, 1.0});
  const bool exact = numerics_ == Numerics::kExact;
  const bool has_integers = std::ranges::any_of(before().inputs(), [&](const Input& input) {
    return input.value && !IsFloat(before().type(input.value).dtype);
  });
  for (int round = 0; round < std::max(rounds, 1); ++round) {
    std::vector<Values> runs = {kOrdinary, kNonFinite, kScaled, kNear};
    runs.insert(runs.end(), {exact ? kExtreme : kScaled, exact ? kExtreme : kNonFinite});
    if (!exact && has_integers) runs.push_back(kExtremeIntegers);
    if (rounds == 0) runs = {kOrdinary, kScaled};
    for (const Values values : runs) {
      TensorMap inputs = DrawInputs(before(), values, numbers, *random_);
      if (!exact && FusesAttention(shown_.before, shown_.after))
        KeepFactorsFinite(shown_.before, inputs);
      GO_ASSIGN_OR_RETURN(std::string found, Try(inputs, values));
      if (!found.empty()) return found;
    }
  }
  return "";
}

absl::StatusOr<std::string> Trial::Try(const TensorMap& inputs, Values values) {
  const bool exact = numerics_ == Numerics::kExact;
  // That promise holds while the scores are within 10^4.
  constexpr double kLargestOperand = 16;
  if (!exact && values != Values::kNonFinite && FusesAttention(shown_.before, shown_.after) &&
      !IsWithin(inputs, 0, kLargestOperand))
    return "";
  // At other values, rounding and overflow may do anything to a right rule.
  if (exact || values <= Values::kScaled || values == Values::kExtremeIntegers) {
    absl::StatusOr<Outcome> expected = RunNodes(runnable_.before, inputs);
    // Inputs that the graph refuses, such as an index out of range, show nothing.
    if (absl::IsInvalidArgument(expected.status())) return "";
    GO_RETURN_IF_ERROR(expected.status());
    GO_ASSIGN_OR_RETURN(Outcome got, RunNodes(runnable_.after, inputs));
    const Runs runs{inputs, *std::move(expected), std::move(got)};
    GO_ASSIGN_OR_RETURN(std::string found,
                        exact ? CompareBits(runs) : CompareRounded(runs, values));
    if (!found.empty()) return found;
  }
  // Even f64 underflows on the smallest inputs.
  if (values == Values::kNonFinite || !IsWithin(inputs, 1e-100, 1e100)) return "";
  std::string first;
  for (const Pair& widened : widened_) {
    GO_ASSIGN_OR_RETURN(const std::string found, CompareWidened(widened, inputs));
    if (found.empty()) return "";
    if (first.empty()) first = found;
  }
  return first;
}

absl::StatusOr<std::string> Trial::CompareBits(const Runs& runs) const {
  for (size_t result = 0; result < runs.before.results.size(); ++result) {
    const Tensor& want = runs.before.results[result];
    for (int64_t i = 0, count = want.numel(); i < count; ++i) {
      if (!SameBits(want, runs.after.results[result], i)) return Describe(runs, result, i);
    }
  }
  return "";
}

absl::StatusOr<std::string> Trial::CompareRounded(const Runs& runs, Values values) {
  if (runs.before.overflowed && values != Values::kScaled) return "";
  // Each result may be off by the coarsest rounding on the way to it, but a cast that the rule has
  // dropped is no excuse.
  const bool attends = FusesAttention(shown_.before, shown_.after);
  const Graph& measure =
      !attends && DropsACast(shown_.before, shown_.after) ? shown_.after : shown_.before;
  const std::vector<double> tolerances = Tolerances(measure, true);
  const Interface interface(measure);
  for (size_t result = 0; result < interface.results.size(); ++result) {
    const Tensor& want = runs.before.results[result];
    const Tensor& got = runs.after.results[result];
    if (values == Values::kExtremeIntegers && IsFloat(want.dtype())) continue;
    double tolerance =
        std::max(tolerances[interface.results[result].value.index], ToleranceOf(want.dtype()));
    // Without a sum, f32 is off by a few roundings of the largest number involved.
    if (IsPointwise(shown_.before) && tolerance == ToleranceOf(DType::kF32))
      tolerance = std::min(tolerance, 0x1p-21 * LargestConstant(shown_.before));
    std::vector<int64_t> differing;
    for (int64_t i = 0, count = want.numel(); i < count; ++i) {
      if (SameBits(want, got, i)) continue;
      const double a = want.GetFloat(i);
      const double b = got.GetFloat(i);
      // At other magnitudes this looks only for a new overflow.
      if (values == Values::kScaled) {
        if (std::fabs(a) < std::sqrt(Info(want.dtype()).max_finite) && !std::isfinite(b))
          return Describe(runs, result, i);
      } else if (!std::isfinite(a) || !std::isfinite(b)) {
        // With a factor taken out of a sum, infinities of both signs no longer meet.
        const bool cancelled = std::isnan(a) && std::isinf(b) && runs.before.met_infinity;
        if (!cancelled && !(attends && std::isnan(a) && runs.before.met_infinity))
          return Describe(runs, result, i);
      } else if (std::fabs(a - b) > 4 * tolerance * std::max(1.0, std::fabs(a))) {
        differing.push_back(i);
      }
    }
    if (const auto element = Unexplained(runs, result, differing, CoarsestReal(measure), false))
      return Describe(runs, result, *element);
  }
  return "";
}

absl::StatusOr<std::string> Trial::CompareWidened(const Pair& widened, const TensorMap& inputs) {
  absl::StatusOr<Outcome> expected = RunNodes(widened.before, inputs);
  if (!expected.ok() || expected->overflowed) return "";
  GO_ASSIGN_OR_RETURN(Outcome got, RunNodes(widened.after, inputs));
  const Runs runs{inputs, *std::move(expected), std::move(got)};
  for (size_t result = 0; result < runs.before.results.size(); ++result) {
    std::vector<int64_t> differing;
    for (int64_t i = 0, count = runs.before.results[result].numel(); i < count; ++i) {
      const double a = runs.before.results[result].GetFloat(i);
      const double b = runs.after.results[result].GetFloat(i);
      // Whether an overflow is new shows in the graph's own dtypes.
      if (!std::isfinite(a) || (runs.after.overflowed && !std::isfinite(b))) continue;
      // A constant may be known only as f32 holds it.
      if (!(std::fabs(a - b) <= 0x1p-23 * std::fabs(a))) differing.push_back(i);
    }
    if (const auto element = Unexplained(runs, result, differing, DType::kF32, true))
      return Describe(runs, result, *element, "computed in f64, ");
  }
  return "";
}

std::optional<int64_t> Trial::Unexplained(const Runs& runs, size_t result,
                                          std::vector<int64_t> elements, DType precision,
                                          bool on_both_sides) {
  if (elements.empty()) return std::nullopt;
  if (widened_.empty()) return elements[0];
  const Noise noise{precision, *random_};
  for (const Graph* graph : {&widened_[0].before, &widened_[0].after}) {
    if (graph == &widened_[0].after && !on_both_sides) break;
    const absl::StatusOr<Outcome> calm = RunNodes(*graph, runs.inputs);
    for (int run = 0; calm.ok() && run < kNoisyRuns && !elements.empty(); ++run) {
      const absl::StatusOr<Outcome> noisy = RunNodes(*graph, runs.inputs, &noise);
      std::erase_if(elements, [&](int64_t i) {
        const double steady = calm->results[result].GetFloat(i);
        const double moved =
            noisy.ok() ? std::fabs(noisy->results[result].GetFloat(i) - steady) : 0;
        const double difference =
            runs.before.results[result].GetFloat(i) - runs.after.results[result].GetFloat(i);
        return std::isfinite(steady) &&
               (!std::isfinite(moved) || std::fabs(difference) <= kSpreads * moved);
      });
    }
  }
  return elements.empty() ? std::nullopt : std::optional(elements[0]);
}

std::string Trial::Describe(const Runs& runs, size_t result, int64_t element,
                            std::string_view how) const {
  constexpr PrintOptions kPlain{.origins = false};
  std::string text =
      Cat(PrintGraph(shown_.before, kPlain), "becomes\n", PrintGraph(shown_.after, kPlain));
  const Tensor& want = runs.before.results[result];
  const bool pointwise = IsPointwise(shown_.before);
  for (const auto& [name, tensor] : runs.inputs) {
    const bool lined_up =
        tensor.shape() == want.shape() && (pointwise || tensor.numel() > kShownElements);
    text += lined_up ? Cat(name, "[", element, "] = ", ElementText(tensor, element), "\n")
                     : Cat(name, " = ", TensorText(tensor), "\n");
  }
  Append(text, how, Interface(runnable_.before).results[result].name, "[", element, "] was ",
         ElementText(want, element), " and is now ",
         ElementText(runs.after.results[result], element), "\n");
  return text;
}

}  // namespace graphopt
