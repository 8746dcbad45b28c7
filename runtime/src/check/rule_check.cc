#include "graphopt/runtime/rule_check.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "graphopt/ir/io.h"
#include "graphopt/ir/sizes.h"
#include "graphopt/runtime/executable.h"
#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/scalar_ranges.h"
#include "ir/internal/support/status.h"
#include "patterns/internal/driver.h"
#include "runtime/src/check/checker.h"
#include "runtime/src/check/instances.h"
#include "runtime/src/check/trial.h"
#include "runtime/src/check/variations.h"

namespace graphopt {
namespace {

constexpr int kWantedInstances = 200;
constexpr int kWantedForTypes = 20;
constexpr int kEnoughInstances = 10;
constexpr int kFewAttempts = 300;
constexpr int kMostAttempts = 20'000;
constexpr int kAttemptsPerExhaustiveType = 200;
constexpr int kAttemptsPerSize = 40;
// Graphs with a larger tensor are tried only where the search aims at a size.
constexpr int64_t kSmallTensor = 2048;
constexpr int64_t kLargeTensor = 1 << 20;
constexpr int64_t kOverflowsHalf = 30'001;  // as a sum of twos and threes
// A split into thousands of pieces shows nothing that a few do not.
constexpr uint32_t kMostValues = 500;
// Looking for loops costs more than the rest, and the built-in rules also meet in many tests.
constexpr int kLoopTests = 100;
constexpr int kBuiltInLoopTests = 10;
// Far more rewrites than rules that converge make in such a small graph.
constexpr int64_t kEndlessRewrites = 4000;

bool HasDeclaredOps(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(),
                             [&](NodeId node) { return DeclarationOf(graph, node) != nullptr; });
}

int64_t LargestTensor(const Graph& graph) {
  int64_t largest = 0;
  for (ValueId value{0}; value.index < graph.value_id_limit(); ++value.index)
    largest = std::max(largest, graph.type(value).numel());
  return largest;
}

// Whether the pattern leaves no dtype, size or constant open.
bool IsFixed(const Pattern& pattern) {
  using enum Pattern::Kind;
  const auto fixes = [&](Pattern::Kind part) {
    return std::ranges::any_of(pattern.children, [&](const Pattern& child) {
      return child.kind == part && child.children[0].kind == kLiteral;
    });
  };
  if (pattern.kind == kAll)
    return pattern.children[0].kind <= kName ? fixes(kDType) && fixes(kShape)
                                             : IsFixed(pattern.children[0]);
  return pattern.kind == kLiteral ||
         ((pattern.op || pattern.kind == kEither || pattern.kind == kList) &&
          std::ranges::all_of(pattern.children, IsFixed));
}

class Checker {
 public:
  Checker(const Registry& registry, const Rule& rule, uint64_t seed)
      : registry_(registry), rule_(rule), mentions_(MentionsOf(registry, rule)), random_(seed) {}

  absl::StatusOr<RuleCheck> Run() {
    GO_RETURN_IF_ERROR(TryExamples());
    GO_RETURN_IF_ERROR(TrySmallGraphs());
    if (!defines_) {
      GO_RETURN_IF_ERROR(TryHighRanks());
      GO_RETURN_IF_ERROR(TryLongDims());
      GO_RETURN_IF_ERROR(TryEveryValue());
    }
    const bool fixed =
        std::ranges::all_of(rule_.roots, [](const Root& root) { return IsFixed(root.pattern); });
    check_.too_few = Searching() && check_.instances < (fixed || defines_ ? 1 : kEnoughInstances);
    if (check_.summary.empty()) check_.summary = Summary();
    return check_;
  }

  absl::StatusOr<std::string> Confirm(const Suspect& suspect) {
    suspect_ = &suspect;
    if (CheckScalarRanges(suspect.graph).ok()) GO_RETURN_IF_ERROR(Try(suspect.graph).status());
    return check_.counterexample;
  }

 private:
  bool Searching() const { return check_.counterexample.empty(); }

  std::string Summary() const {
    if (!Searching()) return Cat("not ", rule_.info.numerics);
    if (check_.instances == 0)
      return Cat("it never fired", refusal_.empty() ? "; give it an 'example'" : refusal_);
    if (check_.too_few)
      return Cat("it fired on only ", check_.instances, " of the ", kEnoughInstances,
                 " graphs that a pass needs; give it more examples");
    return Cat(check_.instances, " instances",
               check_.exhaustive > 0 ? Cat(", ", check_.exhaustive, " on every input value") : "",
               rule_.info.numerics == Numerics::kLossy ? "; lossy, so only types were checked"
               : defines_ ? "; it defines its op, so only types were checked"
               : !undefined_.empty()
                   ? Cat("; ", undefined_, " has no 'means', so only types were checked")
                   : "");
  }

  absl::Status TryExamples() {
    for (const auto& [text, line, column] : rule_.examples) {
      const std::string placed = std::string(line - 1, '\n') + std::string(column - 1, ' ') + text;
      GO_ASSIGN_OR_RETURN(const Graph example,
                          ParseGraph(placed, rule_.file_name, registry_.ops()));
      if (!Searching()) continue;
      seen_.insert(PrintGraph(Tidied(example)));
      most_for_variations_ =
          std::max(most_for_variations_, 2 * LargestTensor(Specialize(example).value_or(Graph())));
      GO_ASSIGN_OR_RETURN(const bool fired, Try(example));
      if (fired) continue;
      check_.summary = "a wrong example";
      check_.counterexample =
          Cat("it does not fire on its example", refusal_, "\n", PrintGraph(example));
    }
    return absl::OkStatus();
  }

  // New graphs from the pattern, and changed ones from those on which the rule has fired.
  absl::Status TrySmallGraphs() {
    for (int attempt = 0;
         Searching() &&
         attempt < (defines_ && check_.instances > 0 ? kFewAttempts : kMostAttempts) &&
         check_.instances < (defines_ ? kWantedForTypes : kWantedInstances);
         ++attempt) {
      // A rule that chance cannot meet is left to its examples.
      const bool hopeless = attempt > kFewAttempts && !met_by_chance_;
      if (!fired_.empty() && (hopeless || (attempt > kFewAttempts / 6 && random_.Chance(0.3)))) {
        std::optional<Graph> graph = Varied(AnyFired(), mentions_, random_);
        if (graph && random_.Chance(0.3)) graph = Varied(*graph, mentions_, random_);
        GO_RETURN_IF_ERROR(
            TryNew(graph, check_.instances < kEnoughInstances ? most_for_variations_ : kSmallTensor)
                .status());
        continue;
      }
      std::optional<Graph> graph = Fresh();
      if (graph && attempt > kFewAttempts && random_.Chance(0.3))
        graph = Varied(*graph, mentions_, random_);
      // The pattern itself may ask for large tensors.
      const bool is_short = attempt > kFewAttempts && check_.instances < kEnoughInstances;
      GO_ASSIGN_OR_RETURN(const bool fired, TryNew(graph, is_short ? kLargeTensor : kSmallTensor));
      if (fired) most_for_variations_ = std::max(most_for_variations_, 2 * LargestTensor(*graph));
      met_by_chance_ = met_by_chance_ || fired;
    }
    return absl::OkStatus();
  }

  std::optional<Graph> Fresh() {
    const std::optional<Graph> made =
        MakeInstance(registry_, rule_, mentions_, RandomTheme(mentions_, random_), random_);
    return made ? std::optional(Tidied(*made)) : std::nullopt;
  }

  // The first few, which are the examples, are the most varied in form.
  const Graph& AnyFired() {
    const int64_t count = std::ssize(fired_);
    return fired_[random_.Between(0,
                                  (random_.Chance(0.3) ? std::min<int64_t>(count, 4) : count) - 1)];
  }

  absl::Status TryHighRanks() {
    constexpr int kClimbs = 6;
    for (int climb = 0; climb < kClimbs && !fired_.empty(); ++climb) {
      Graph graph = AnyFired();
      for (int attempt = 0; attempt < 2 * HighestRank(mentions_) && Searching(); ++attempt) {
        const std::optional<Graph> deeper = Deepened(graph, random_);
        GO_ASSIGN_OR_RETURN(const bool fired, TryNew(deeper, kSmallTensor));
        if (!fired) continue;
        graph = *deeper;
        if (graph.type(ValueId{0}).rank() >= HighestRank(mentions_)) break;
      }
    }
    return absl::OkStatus();
  }

  // Sizes around those that the rule names, and beyond what its narrow dtypes can count.
  absl::Status TryLongDims() {
    std::set<int64_t> sizes(mentions_.sizes.begin(), mentions_.sizes.end());
    sizes.insert({0, 1, 33, 601});
    for (const Arg& literal : mentions_.literals) {
      if (literal.kind() == Arg::Kind::kDType && Info(literal.dtype()).digits <= 16)
        sizes.insert((int64_t{1} << Info(literal.dtype()).digits) * 9 / 8 + 1);
      if (literal == DType::kF16 && !met_pointwise_) sizes.insert(kOverflowsHalf);
    }
    for (const int64_t size : sizes) {
      int wanted = size > kSmallTensor ? 2 : 4;
      for (int attempt = 0; attempt < kAttemptsPerSize && wanted > 0 && Searching(); ++attempt) {
        // The rule may fire only at this size.
        std::optional<Graph> graph = fired_.empty() || attempt % 4 == 3 ? Fresh() : AnyFired();
        if (graph) graph = Resized(*graph, size, random_);
        if (graph && LargestTensor(*graph) < size) continue;
        GO_ASSIGN_OR_RETURN(const bool fired, TryNew(graph, std::max(kSmallTensor, 4 * size)));
        wanted -= fired ? 1 : 0;
      }
    }
    return absl::OkStatus();
  }

  absl::Status TryEveryValue() {
    if (!met_by_chance_ || (rule_.info.numerics != Numerics::kExact && !met_pointwise_))
      return absl::OkStatus();
    every_value_ = true;
    for (const DTypeInfo& info : AllDTypes()) {
      if (info.size_bytes > 2) continue;
      const Theme theme{{info.dtype, {info.dtype == DType::kBool ? 2 : 1 << 8 * info.size_bytes}},
                        true};
      // A rule may have several forms for one dtype, and the 8-bit ones cost little.
      int wanted = info.size_bytes == 1 ? 12 : rule_.info.numerics == Numerics::kExact ? 3 : 1;
      for (int attempt = 0; attempt < kAttemptsPerExhaustiveType && wanted > 0 && Searching();
           ++attempt) {
        std::optional<Graph> graph = MakeInstance(registry_, rule_, mentions_, theme, random_);
        if (graph) graph = Tidied(*graph);
        if (!graph || graph->inputs().size() != 1 ||
            graph->type(graph->inputs()[0].value) != theme.type)
          continue;
        GO_ASSIGN_OR_RETURN(const bool fired, TryNew(graph, 2 * theme.type.numel()));
        wanted -= fired ? 1 : 0;
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<bool> TryNew(const std::optional<Graph>& made, int64_t most_elements) {
    // PyTorch would refuse a number out of range, so no rule ever meets one.
    if (!made || made->value_id_limit() > kMostValues || LargestTensor(*made) > most_elements ||
        !CheckScalarRanges(*made).ok())
      return false;
    const Graph graph = Tidied(*made);
    return seen_.insert(PrintGraph(graph)).second ? Try(graph) : false;
  }

  // Says whether the rule fired.
  absl::StatusOr<bool> Try(const Graph& before) {
    Graph after = before;
    const auto note_root = [&](const Graph& graph, const Rewrite& rewrite) {
      defines_ = DefinesOp(registry_, rule_, graph.op(rewrite.matched[0]));
    };
    GO_ASSIGN_OR_RETURN(
        const Report report,
        RunRules(after, {&rule_},
                 {.max_rewrites = 1, .on_rewrite = note_root, .evaluate_constants = fold_}));
    if (!report.refusals.empty())
      refusal_ = Cat(": ", report.refusals.begin()->second.first_reason);
    if (report.rules.empty()) return false;
    // The reference device would run the first graph by the very rule that defines its op.
    if (rule_.info.numerics != Numerics::kLossy && !defines_ && !HasUndefinedOp(before) &&
        !HasUndefinedOp(after)) {
      absl::StatusOr<Trial> trial =
          Trial::Make(registry_, rule_.info.numerics, before, after, random_);
      // Chance gives a declared op arguments for which it means nothing.
      if (absl::IsUnimplemented(trial.status()) && HasDeclaredOps(before)) {
        refusal_ = Cat(": ", trial.status().message());
        return false;
      }
      GO_RETURN_IF_ERROR(trial.status());
      GO_ASSIGN_OR_RETURN(check_.counterexample, Compare(*trial));
      check_.refuted = !Searching();
    }
    ++check_.instances;
    met_pointwise_ = met_pointwise_ || IsPointwise(before);
    if (every_value_ || suspect_ != nullptr) return true;
    if (Searching() && check_.instances <= (rule_.built_in ? kBuiltInLoopTests : kLoopTests))
      LookForLoop(before);
    if (absl::StatusOr<Graph> plain = Specialize(before);
        plain.ok() && (fired_.empty() || LargestTensor(*plain) <= kSmallTensor / 8))
      fired_.push_back(*std::move(plain));
    return true;
  }

  absl::StatusOr<std::string> Compare(Trial& trial) {
    if (every_value_) {
      TensorMap inputs = DrawInputs(trial.before(), Values::kEvery, {}, random_);
      if (rule_.info.numerics == Numerics::kExact) {
        ++check_.exhaustive;
      } else {
        Tensor& all = inputs.begin()->second;
        for (int64_t i = 0; i < all.numel(); ++i) {
          if (!std::isfinite(all.GetFloat(i))) all.SetFloat(i, 1);
        }
      }
      return trial.Try(inputs, Values::kEvery);
    }
    constexpr int kRoundsForSuspect = 8;
    for (int round = 0; suspect_ != nullptr && round < kRoundsForSuspect; ++round) {
      TensorMap inputs = DrawInputs(trial.before(), Values::kOrdinary, {}, random_);
      for (auto& [name, tensor] : inputs) {
        const auto given = suspect_->elements.find(name);
        for (int64_t i = 0; given != suspect_->elements.end() && i < tensor.numel(); ++i)
          SetElement(tensor, i, round == 0 ? given->second[0] : random_.Pick(given->second));
      }
      GO_ASSIGN_OR_RETURN(std::string found, trial.Try(inputs, Values::kNear));
      if (!found.empty()) return found;
    }
    // Where there are few graphs to try, each gets more runs.
    const int64_t largest = LargestTensor(trial.before());
    const bool is_early = largest <= kSmallTensor / 8 && check_.instances < kEnoughInstances;
    return trial.Search(mentions_.literals, is_early ? 8 : largest > 8 * kSmallTensor ? 0 : 1);
  }

  // Alone, and then with the other rules as `opt` or lowering runs them.
  void LookForLoop(const Graph& instance) {
    for (const bool alone : {true, false}) {
      std::set<std::string> last_rules;
      int64_t rewrites = 0;
      const OptimizeOptions options = {
          .numerics = std::max(rule_.info.numerics, Numerics::kRounding),
          .max_rewrites = kEndlessRewrites,
          .on_rewrite =
              [&](const Graph&, const Rewrite& rewrite) {
                if (++rewrites > kEndlessRewrites / 2) last_rules.insert(rewrite.rule.name);
              },
          .evaluate_constants = fold_};
      Graph graph = instance;
      const bool lowers = rule_.info.phases == std::vector{Phase::kLower};
      const absl::StatusOr<Report> report =
          alone    ? RunRules(graph, {&rule_}, options)
          : lowers ? RunPhases(graph, registry_, Phase::kLower, Phase::kLower, options)
                   : Optimize(graph, registry_, options);
      if (rewrites < kEndlessRewrites || last_rules.erase(rule_.info.name) == 0) continue;
      check_.summary = last_rules.empty() ? "it loops" : Cat("it loops with ", Join(last_rules));
      check_.counterexample =
          Cat(PrintGraph(instance), "has no fixpoint after ", rewrites, " rewrites\n");
      return;
    }
  }

  bool HasUndefinedOp(const Graph& graph) {
    for (const NodeId node : graph.nodes()) {
      if (DeclarationOf(graph, node) != nullptr &&
          RegistryContents::Of(registry_).LoweringOf(graph.op(node)) == nullptr)
        undefined_ = graph.op_def(node).short_name;
    }
    return !undefined_.empty();
  }

  const Registry& registry_;
  const Rule& rule_;
  const Mentions mentions_;
  const ConstantEvaluator fold_ = FoldOnCpu(registry_);
  Random random_;
  RuleCheck check_;
  std::set<std::string> seen_;
  std::vector<Graph> fired_;
  std::string refusal_;
  const Suspect* suspect_ = nullptr;

  int64_t most_for_variations_ = kSmallTensor;  // some rules fire only on large tensors
  bool defines_ = false;
  std::string undefined_;  // a declared op that cannot be run
  bool met_pointwise_ = false;
  bool met_by_chance_ = false;
  bool every_value_ = false;
};

}  // namespace

bool DefinesOp(const Registry& registry, const Rule& rule, OpId op) {
  if (DeclarationOf((*registry.ops())[op]) != nullptr)
    return RegistryContents::Of(registry).LoweringOf(op) == &rule;
  return IsLibraryOp(OpOf(op)) && rule.built_in && rule.InPhase(Phase::kLower);
}

absl::StatusOr<const Rule*> FindRule(const Registry& registry, std::string_view name) {
  const auto found = RegistryContents::Of(registry).rules_by_name.find(name);
  if (found == RegistryContents::Of(registry).rules_by_name.end())
    return Invalid("there is no rule named '", name, "'", SuggestRule(registry, name));
  return found->second.get();
}

absl::StatusOr<std::string> Confirm(const Registry& registry, const Rule& rule,
                                    const Suspect& suspect) {
  return Checker(registry, rule, 0).Confirm(suspect);
}

absl::StatusOr<RuleCheck> CheckRule(const Registry& registry, std::string_view rule,
                                    uint64_t seed) {
  GO_ASSIGN_OR_RETURN(const Rule* found, FindRule(registry, rule));
  return At(Checker(registry, *found, seed).Run(), rule);
}

}  // namespace graphopt
