#include "graphopt/runtime/verify.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

#include "ir/internal/formats/formats.h"
#include "ir/internal/formats/recognition.h"
#include "ir/internal/support/out_of_memory.h"
#include "runtime/internal/interface.h"
#include "runtime/src/check/random.h"
#include "runtime/src/check/tolerance.h"

namespace graphopt {
namespace {

bool IsAllNaN(const Tensor& tensor) {
  for (int64_t i = 0, count = tensor.numel(); i < count; ++i) {
    if (!std::isnan(tensor.GetFloat(i))) return false;
  }
  return tensor.numel() > 0;
}

// Moves each ordinary f32 and f64 element to a neighbouring value.
TensorMap Nudged(TensorMap inputs) {
  Random random(0);
  for (auto& [name, tensor] : inputs) {
    if (tensor.dtype() != DType::kF32 && tensor.dtype() != DType::kF64) continue;
    tensor = tensor.Clone();
    const double step = tensor.dtype() == DType::kF32 ? FLT_EPSILON : DBL_EPSILON;
    for (int64_t i = 0, count = tensor.numel(); i < count; ++i) {
      tensor.SetFloat(i, tensor.GetFloat(i) * (random.Chance(0.5) ? 1 + step : 1 - step));
    }
  }
  return inputs;
}

bool Agrees(const Verification& verification) {
  return std::ranges::all_of(verification.results, &Verification::Result::ok);
}

class Verifier {
 public:
  Verifier(const Graph& graph, const Registry& registry, const TensorMap& inputs,
           const VerifyOptions& options)
      : graph_(graph), registry_(registry), inputs_(inputs), options_(options) {}

  absl::StatusOr<Verification> Run() {
    GO_ASSIGN_OR_RETURN(expected_, RunOriginal(inputs_));
    GO_ASSIGN_OR_RETURN(Verification verification, Try(options_.optimize.max_rewrites));
    if (!options_.bisect || Agrees(verification)) return verification;

    // Rewriting is deterministic, so the first n rewrites are always the same ones.
    int64_t good = -1;
    int64_t bad = 0;
    for (const auto& [rule, count] : verification.report.rules) bad += count;
    while (bad - good > 1) {
      const int64_t middle = (good + bad) / 2;
      GO_ASSIGN_OR_RETURN(const Verification partial, Try(middle));
      (Agrees(partial) ? good : bad) = middle;
    }
    if (bad > 0) {
      GO_ASSIGN_OR_RETURN(verification.culprit, Describe(bad));
    }
    return verification;
  }

 private:
  absl::StatusOr<TensorMap> RunOriginal(const TensorMap& inputs) const {
    GO_ASSIGN_OR_RETURN(Executable oracle, Executable::Compile(graph_, registry_,
                                                               {.device = Device::kReference,
                                                                .seed = options_.run.seed}));
    return oracle.Run(inputs);
  }

  // No device can be held closer to a result than the result holds still when the inputs move by
  // their last bit. That matters where sums cancel.
  absl::StatusOr<double> NoiseIn(const std::string& result) {
    if (nudged_.empty()) {
      GO_ASSIGN_OR_RETURN(nudged_, RunOriginal(Nudged(inputs_)));
    }
    const double moved = RelativeError(nudged_.at(result), expected_.at(result));
    return std::isfinite(moved) ? 4 * moved : 0;
  }

  absl::StatusOr<Verification> Try(std::optional<int64_t> max_rewrites) {
    Verification verification;
    OptimizeOptions optimize = options_.optimize;
    optimize.max_rewrites = max_rewrites;
    // An inexact rule may change the last bits of ops that are themselves exact.
    bool all_inexact = false;
    optimize.on_rewrite = [&](const Graph& /*graph*/, const Rewrite& rewrite) {
      all_inexact = all_inexact || rewrite.rule.numerics != Numerics::kExact;
    };
    Graph optimized = graph_;
    GO_ASSIGN_OR_RETURN(verification.report, Optimize(optimized, registry_, optimize));
    GO_ASSIGN_OR_RETURN(Executable executable,
                        Executable::Compile(optimized, registry_, options_.run));
    GO_ASSIGN_OR_RETURN(const TensorMap got, executable.Run(inputs_));
    verification.plan = executable.plan();
    const std::vector<double> tolerances = Tolerances(graph_, all_inexact);
    for (const Interface interface(graph_); const Interface::Result& result : interface.results) {
      verification.results.push_back({result.name,
                                      RelativeError(got.at(result.name), expected_.at(result.name)),
                                      options_.tolerance.value_or(tolerances[result.value.index]),
                                      IsAllNaN(expected_.at(result.name))});
      Verification::Result& compared = verification.results.back();
      if (compared.ok() || options_.tolerance || compared.tolerance == 0) continue;
      GO_ASSIGN_OR_RETURN(const double noise, NoiseIn(result.name));
      compared.tolerance = std::max(compared.tolerance, noise);
    }
    if (Agrees(verification) || options_.tolerance || !verification.plan.narrow_fp8_sums)
      return verification;
    GO_ASSIGN_OR_RETURN(const auto of_sums,
                        TolerancesOfNarrowSums(optimized, registry_, inputs_, options_.run.seed));
    for (Verification::Result& result : verification.results)
      result.tolerance += of_sums.at(result.name);
    return verification;
  }

  absl::StatusOr<Verification::Culprit> Describe(int64_t number) const {
    Verification::Culprit culprit;
    OptimizeOptions optimize = options_.optimize;
    optimize.max_rewrites = number;
    optimize.on_rewrite = [&](const Graph& graph, const Rewrite& rewrite) {
      if (++culprit.number != number) return;
      const std::vector<std::string> names = UniqueNames(graph);
      std::vector<NodeId> matched(rewrite.matched.begin(), rewrite.matched.end());
      std::ranges::sort(matched, [&](NodeId a, NodeId b) { return graph.ComesBefore(a, b); });
      matched.erase(std::ranges::unique(matched).begin(), matched.end());
      for (const NodeId node : matched) culprit.matched.push_back(PrintNode(graph, node, names));
      for (const NodeId node : rewrite.added)
        culprit.added.push_back(PrintNode(graph, node, names));
      culprit.rule = rewrite.rule.name;
      culprit.source = graph.origin(rewrite.matched[0]).source;
    };
    Graph copy = graph_;
    GO_RETURN_IF_ERROR(Optimize(copy, registry_, optimize).status());
    return culprit;
  }

  const Graph& graph_;
  const Registry& registry_;
  const TensorMap& inputs_;
  const VerifyOptions& options_;
  TensorMap expected_;
  TensorMap nudged_;
};

}  // namespace

double RelativeError(const Tensor& got, const Tensor& expected) {
  if (got.type() != expected.type()) return HUGE_VAL;
  // The squares of f64's extremes fit a long double.
  long double error = 0;
  long double norm = 0;
  const bool real = IsFloat(got.dtype());
  for (int64_t i = 0, count = got.numel(); i < count; ++i) {
    const long double a = real ? got.GetFloat(i) : static_cast<long double>(got.GetInt(i));
    const long double b =
        real ? expected.GetFloat(i) : static_cast<long double>(expected.GetInt(i));
    if (std::isfinite(a) && std::isfinite(b)) {
      error += (a - b) * (a - b);
      norm += b * b;
    } else if (a != b && !(std::isnan(a) && std::isnan(b))) {
      return HUGE_VAL;
    }
  }
  return error == 0 ? 0 : static_cast<double>(std::sqrt(error / norm));
}

bool Verification::ok() const { return Agrees(*this) && plan.refused.empty(); }

absl::StatusOr<Verification> VerifyRewrites(const Graph& graph, const Registry& registry,
                                            const TensorMap& inputs,
                                            const VerifyOptions& options) try {
  // Until its ops are known, the graph seems to write all their operands.
  Graph known = graph;
  GO_RETURN_IF_ERROR(UseDeclaredOps(known, registry.ops()));
  return Verifier(known, registry, inputs, options).Run();
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

}  // namespace graphopt
