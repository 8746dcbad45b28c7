#include "graphopt/runtime/rule_check.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>
#include <ranges>
#include <set>
#include <utility>

#include "graphopt/ir/io.h"
#include "graphopt/runtime/executable.h"
#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/scalar_ranges.h"
#include "ir/internal/ops/signature.h"
#include "patterns/internal/driver.h"
#include "runtime/internal/interface.h"
#include "runtime/src/check/instances.h"
#include "runtime/src/check/tolerance.h"

namespace graphopt {
namespace {

constexpr int kWantedInstances = 200;
constexpr int kWantedForTypes = 20;
constexpr int kFewAttempts = 300;
constexpr int kMostAttempts = 20'000;
constexpr int kAttemptsPerExhaustiveType = 200;
constexpr int kRunsPerInstance = 6;
constexpr int64_t kShownElements = 32;

// The elements of a run's inputs.
enum class Values : uint8_t { kOrdinary, kNonFinite, kExtreme, kAll };

// A copy without dead nodes and unused inputs, and with short names.
Graph Tidied(const Graph& graph) {
  Graph live = graph;
  for (const std::vector<NodeId> nodes = live.nodes();
       const NodeId node : std::views::reverse(nodes)) {
    int uses = 0;
    for (int i = 0; i < live.num_results(node); ++i) uses += live.num_uses(live.result(node, i));
    if (uses == 0) live.Erase(node);
  }
  Graph tidy(graph.shared_ops());
  std::vector<ValueId> moved(live.value_id_limit());
  std::multiset<std::string> names;
  for (const Input& input : live.inputs()) {
    if (live.num_uses(input.value) == 0) continue;
    const std::string stem = input.name.substr(0, input.name.rfind('#'));
    moved[input.value.index] =
        *tidy.AddInput(Cat(stem, std::string(names.count(stem), '\'')), live.type(input.value));
    names.insert(stem);
  }
  for (const NodeId node : live.nodes()) {
    Args args = live.args(node);
    for (Arg& arg : args) {
      arg = *MapValues(
          arg, [&](ValueId value) -> absl::StatusOr<ValueId> { return moved[value.index]; });
    }
    const NodeId copy = *tidy.AddNode(live.op(node), std::move(args));
    for (int i = 0; i < live.num_results(node); ++i)
      moved[live.result(node, i).index] = tidy.result(copy, i);
  }
  for (const Output& output : live.outputs()) tidy.AddOutput({moved[output.arg.value().index]});
  return tidy;
}

void FillElement(Tensor& tensor, int64_t index, Values values, Random& random) {
  const int size = SizeBytes(tensor.dtype());
  if (values == Values::kAll ||
      (values == Values::kExtreme && random.Chance(0.3) && tensor.dtype() != DType::kBool)) {
    const uint64_t bits = values == Values::kAll ? index : random.Bits();
    std::memcpy(tensor.data() + index * size, &bits, size);
  } else if (!IsFloat(tensor.dtype())) {
    tensor.SetInt(index, random.Between(Info(tensor.dtype()).is_signed ? -3 : 0, 3));
  } else if (values == Values::kExtreme) {
    const double largest = Info(tensor.dtype()).max_finite;
    const double magnitude = random.Pick<double>(
        {0, 0, 1, 0.5, 2, 448, 449, 240, 57344, 61440, largest, 1 / largest, HUGE_VAL, NAN});
    tensor.SetFloat(index, random.Chance(0.5) ? magnitude : -magnitude);
  } else if (values == Values::kNonFinite && random.Chance(0.15)) {
    tensor.SetFloat(index, random.Pick<double>({HUGE_VAL, -HUGE_VAL, NAN, 0}));
  } else {
    tensor.SetFloat(index, (0.25 + 2 * random.Uniform()) * (random.Chance(0.7) ? 1 : -1));
  }
}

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

// The first element that breaks the promise, or -1. With `tolerance`, an error is measured against
// 1, which ordinary inputs are near, or the element itself if that is larger.
int64_t FindDifference(const Tensor& before, const Tensor& after, std::optional<double> tolerance) {
  for (int64_t i = 0, count = before.numel(); i < count; ++i) {
    if (SameBits(before, after, i)) continue;
    const double a = before.GetFloat(i);
    const double b = after.GetFloat(i);
    if (!tolerance || !IsFloat(before.dtype()) || !std::isfinite(a) || !std::isfinite(b)) return i;
    if (std::fabs(a - b) > 4 * *tolerance * std::max(1.0, std::fabs(a))) return i;
  }
  return -1;
}

bool HasDeclaredOps(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(),
                             [&](NodeId node) { return DeclarationOf(graph, node) != nullptr; });
}

// Fused attention may skip the keys that a mask hides, and so promises nothing for NaN or infinity.
bool FusesAttention(const Graph& before, const Graph& after) {
  const auto has_attention = [](const Graph& graph) {
    return std::ranges::any_of(graph.nodes(), [&](NodeId node) {
      return graph.op_def(node).short_name == "scaled_dot_product_attention";
    });
  };
  return has_attention(after) && !has_attention(before);
}

bool IsPointwise(const Graph& graph) {
  return std::ranges::all_of(graph.nodes(),
                             [&](NodeId node) { return graph.op_def(node).pointwise; });
}

// At least 1.
double LargestConstant(const Graph& graph) {
  double largest = 1;
  for (const NodeId node : graph.nodes()) {
    for (const Arg& arg : graph.args(node)) {
      if (arg.is_number() && std::isfinite(arg.number()))
        largest = std::max(largest, std::fabs(arg.number()));
    }
  }
  return largest;
}

// Whether `before` casts to a dtype that no node of `after` gives.
bool DropsACast(const Graph& before, const Graph& after) {
  std::set<DType> kept;
  for (const NodeId node : after.nodes()) {
    for (int i = 0; i < after.num_results(node); ++i)
      kept.insert(after.type(after.result(node, i)).dtype);
  }
  return std::ranges::any_of(before.nodes(), [&](NodeId node) {
    const Op op = OpOf(before, node);
    return (op == Op::kCast || op == Op::kQuantize) &&
           !kept.contains(before.type(before.result(node)).dtype);
  });
}

class Checker {
 public:
  Checker(const Registry& registry, const Rule& rule, uint64_t seed)
      : registry_(registry), rule_(rule), random_(seed) {}

  absl::StatusOr<RuleCheck> Run() {
    for (const auto& [text, line, column] : rule_.examples) {
      const std::string placed = std::string(line - 1, '\n') + std::string(column - 1, ' ') + text;
      GO_ASSIGN_OR_RETURN(const Graph example,
                          ParseGraph(placed, rule_.file_name, registry_.ops()));
      GO_ASSIGN_OR_RETURN(const bool fired, Try(example, false));
      if (!fired && Searching())
        check_.counterexample =
            Cat("it does not fire on its example", refusal_, "\n", PrintGraph(example));
    }
    // A rule that chance cannot meet is left to its examples.
    const int examples = check_.instances;
    const auto is_hopeless = [&] { return examples > 0 && check_.instances == examples; };
    for (int attempt = 0;
         attempt < (defines_ || is_hopeless() ? kFewAttempts : kMostAttempts) &&
         check_.instances < (defines_ ? kWantedForTypes : kWantedInstances) && Searching();
         ++attempt) {
      GO_RETURN_IF_ERROR(TryTheme(RandomTheme(random_)).status());
    }
    // A long vector seldom fits a pattern of products or norms, and each failure takes many tries.
    const bool wants_vectors =
        rule_.info.numerics == Numerics::kExact || met_pointwise_ || check_.instances == 0;
    for (const DTypeInfo& info : AllDTypes()) {
      if (info.size_bytes > 2 || defines_ || is_hopeless() || !wants_vectors) continue;
      const Theme every_value{
          {info.dtype, {info.dtype == DType::kBool ? 2 : 1 << 8 * info.size_bytes}}, true};
      // A rule may have several forms for one dtype, and the 8-bit ones cost little.
      int wanted = info.size_bytes == 1 ? 12 : 3;
      for (int attempt = 0; attempt < kAttemptsPerExhaustiveType && wanted > 0 && Searching();
           ++attempt) {
        GO_ASSIGN_OR_RETURN(const bool fired, TryTheme(every_value));
        wanted -= fired ? 1 : 0;
      }
    }
    check_.summary = Summary();
    return check_;
  }

 private:
  bool Searching() const { return check_.counterexample.empty(); }

  std::string Summary() const {
    if (!Searching())
      return check_.instances == 0 ? "a wrong example" : Cat("not ", rule_.info.numerics);
    if (check_.instances == 0)
      return Cat("it never fired", refusal_.empty() ? "; give it an 'example'" : refusal_);
    return Cat(check_.instances, " instances",
               check_.exhaustive > 0 ? Cat(", ", check_.exhaustive, " on every input value") : "",
               rule_.info.numerics == Numerics::kLossy ? "; lossy, so only types were checked"
               : defines_ ? "; it defines its op, so only types were checked"
               : !undefined_.empty()
                   ? Cat("; ", undefined_, " has no 'means', so only types were checked")
                   : "");
  }

  absl::StatusOr<bool> TryTheme(const Theme& theme) {
    const std::optional<Graph> made = MakeInstance(registry_, rule_, theme, random_);
    if (!made) return false;
    const Graph graph = Tidied(*made);
    // PyTorch would refuse it, so no rule ever meets it.
    if (!CheckScalarRanges(graph).ok()) return false;
    if (theme.strict &&
        (graph.inputs().size() != 1 || graph.type(graph.inputs()[0].value) != theme.type))
      return false;
    // A row of 65,536 elements against a column of as many is no small graph.
    for (ValueId value{0}; value.index < graph.value_id_limit(); ++value.index) {
      if (graph.type(value).numel() > (int64_t{1} << 17)) return false;
    }
    if (!seen_.insert(PrintGraph(graph)).second) return false;
    return Try(graph, theme.strict);
  }

  // Says whether the rule fired.
  absl::StatusOr<bool> Try(const Graph& before, bool exhaustive) {
    Graph after = before;
    const auto note_root = [&](const Graph& graph, const Rewrite& rewrite) {
      const NodeId root = rewrite.matched[0];
      defines_ =
          DeclarationOf(graph, root) != nullptr
              ? RegistryContents::Of(registry_).LoweringOf(graph.op(root)) == &rule_
              : IsLibraryOp(OpOf(graph, root)) && rule_.built_in && rule_.InPhase(Phase::kLower);
    };
    GO_ASSIGN_OR_RETURN(const Report report,
                        RunRules(after, {&rule_},
                                 {.max_rewrites = 1,
                                  .on_rewrite = note_root,
                                  .evaluate_constants = FoldOnCpu(registry_)}));
    if (!report.refusals.empty())
      refusal_ = Cat(": ", report.refusals.begin()->second.first_reason);
    if (report.rules.empty()) return false;
    ++check_.instances;
    met_pointwise_ = met_pointwise_ || IsPointwise(before);
    if (rule_.info.numerics == Numerics::kLossy) return true;
    // The reference device would run the first graph by this very rule.
    if (defines_ || HasUndefinedOp(before) || HasUndefinedOp(after)) return true;

    constexpr RunOptions kReference{.device = Device::kReference};
    absl::StatusOr<Executable> compiled = Executable::Compile(before, registry_, kReference);
    // Chance gives a declared op arguments for which it means nothing.
    if (absl::IsUnimplemented(compiled.status()) && HasDeclaredOps(before)) {
      refusal_ = Cat(": ", compiled.status().message());
      --check_.instances;
      return false;
    }
    GO_ASSIGN_OR_RETURN(Executable original, std::move(compiled));
    GO_ASSIGN_OR_RETURN(Executable rewritten, Executable::Compile(after, registry_, kReference));
    // An intermediate's overflow may come and go under `rounding`, so extremes prove nothing there.
    const bool exact = rule_.info.numerics == Numerics::kExact;
    check_.exhaustive += exhaustive && exact ? 1 : 0;
    for (int run = 0; run < (exhaustive ? 1 : kRunsPerInstance) && Searching(); ++run) {
      const Values hard = exact && run >= 2               ? Values::kExtreme
                          : FusesAttention(before, after) ? Values::kOrdinary
                                                          : Values::kNonFinite;
      const TensorMap inputs = MakeInputs(before, exhaustive && exact ? Values::kAll
                                                  : run == 0          ? Values::kOrdinary
                                                                      : hard);
      const absl::StatusOr<TensorMap> expected = original.Run(inputs);
      // Inputs that the graph refuses, such as an index out of range, show nothing.
      if (absl::IsInvalidArgument(expected.status())) continue;
      GO_RETURN_IF_ERROR(expected.status());
      GO_ASSIGN_OR_RETURN(const TensorMap got, rewritten.Run(inputs));
      Compare(before, after, inputs, *expected, got);
    }
    return true;
  }

  bool HasUndefinedOp(const Graph& graph) {
    for (const NodeId node : graph.nodes()) {
      if (DeclarationOf(graph, node) != nullptr &&
          RegistryContents::Of(registry_).LoweringOf(graph.op(node)) == nullptr)
        undefined_ = graph.op_def(node).short_name;
    }
    return !undefined_.empty();
  }

  TensorMap MakeInputs(const Graph& graph, Values values) {
    TensorMap inputs = RandomInputs(graph, 0);
    for (auto& [name, tensor] : inputs) {
      for (int64_t i = 0, count = tensor.numel(); i < count; ++i)
        FillElement(tensor, i, values, random_);
    }
    return inputs;
  }

  void Compare(const Graph& before, const Graph& after, const TensorMap& inputs,
               const TensorMap& expected, const TensorMap& got) {
    // Each result may be off by the coarsest rounding on the way to it, but a cast that the rule
    // has dropped is no excuse.
    const bool pointwise = IsPointwise(before);
    const Graph& measure = DropsACast(before, after) ? after : before;
    const std::vector<double> tolerances = Tolerances(measure, true);
    for (const Interface interface(measure); const Interface::Result& result : interface.results) {
      const Tensor& want = expected.at(result.name);
      std::optional<double> tolerance;
      if (rule_.info.numerics == Numerics::kRounding)
        tolerance = std::max(tolerances[result.value.index], ToleranceOf(want.dtype()));
      // Without a sum, f32 is off by a few roundings of the largest number involved.
      if (pointwise && tolerance == ToleranceOf(DType::kF32)) {
        tolerance = std::min(ToleranceOf(DType::kF32), 0x1p-21 * LargestConstant(before));
      }
      const int64_t index = FindDifference(want, got.at(result.name), tolerance);
      if (index < 0) continue;
      constexpr PrintOptions kPlain{.origins = false};
      std::string& text = check_.counterexample =
          Cat(PrintGraph(before, kPlain), "becomes\n", PrintGraph(after, kPlain));

      for (const auto& [name, tensor] : inputs) {
        const bool lined_up =
            tensor.shape() == want.shape() && (pointwise || tensor.numel() > kShownElements);
        text += lined_up ? Cat(name, "[", index, "] = ", ElementText(tensor, index), "\n")
                         : Cat(name, " = ", TensorText(tensor), "\n");
      }
      Append(text, result.name, "[", index, "] was ", ElementText(want, index), " and is now ",
             ElementText(got.at(result.name), index), "\n");
      return;
    }
  }

  const Registry& registry_;
  const Rule& rule_;
  Random random_;
  RuleCheck check_;
  std::set<std::string> seen_;
  std::string refusal_;

  // Whether the rule replaces a library op, which has no other meaning.
  bool defines_ = false;
  std::string undefined_;  // a declared op that cannot be run
  bool met_pointwise_ = false;
};

}  // namespace

absl::StatusOr<RuleCheck> CheckRule(const Registry& registry, std::string_view rule,
                                    uint64_t seed) {
  const auto found = RegistryContents::Of(registry).rules_by_name.find(rule);
  if (found == RegistryContents::Of(registry).rules_by_name.end())
    return Invalid("there is no rule named '", rule, "'", SuggestRule(registry, rule));
  return At(Checker(registry, *found->second, seed).Run(), rule);
}

}  // namespace graphopt
