// Running a registry's rules over a graph.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "graphopt/ir/graph.h"
#include "graphopt/patterns/registry.h"

namespace graphopt {

// A rewrite that is about to be committed. Valid only during the callback.
struct Rewrite {
  const RuleInfo& rule;
  std::span<const NodeId> matched;  // the first is a root
  std::span<const NodeId> added;
};

// Gives the outputs of a graph whose inputs all have data. The runtime's FoldOnCpu() is one.
using ConstantEvaluator = std::function<absl::StatusOr<std::vector<Tensor>>(const Graph&)>;

struct OptimizeOptions {
  // The weakest promise that a rule may make.
  Numerics numerics = Numerics::kRounding;
  // Globs over rule names. A glob that matches no rule is an error.
  std::vector<std::string> only = {};
  std::vector<std::string> disable = {};
  // Stop, without an error, after this many rewrites.
  std::optional<int64_t> max_rewrites = {};
  std::function<void(const Graph&, const Rewrite&)> on_rewrite = nullptr;
  // With one, fold.constants computes what depends only on weights that no run writes. The results
  // become constant inputs, and the parameters and constants that this leaves unused are removed.
  ConstantEvaluator evaluate_constants = nullptr;
  // Nobody will train or load the weights. Without this, parameters and buffers are folded only if
  // there are parameters, and none requires a gradient.
  bool freeze = false;
  // The graph will run on a GPU, even if it was not recorded on one.
  bool for_gpu = false;
};

struct Report {
  // Matches that passed their checks, but whose replacement was unsound or could not be built.
  struct Refusals {
    int64_t count = 0;
    std::string first_reason;
  };

  int64_t nodes_before = 0;
  int64_t nodes_after = 0;
  std::map<std::string, int64_t> rules;  // rewrites made, by rule
  std::map<std::string, int64_t> ops;    // nodes left, by op
  std::map<std::string, Refusals> refusals;
};

// Takes each phase before lowering to its fixpoint, and removes dead and repeated nodes. The graph
// must use the registry's ops, or lack only declared ones. After an error it computes the same.
absl::StatusOr<Report> Optimize(Graph& graph, const Registry& registry,
                                const OptimizeOptions& options = {});

// Runs the lowering rules, which leave the ops that the runtime executes.
absl::StatusOr<Report> Lower(Graph& graph, const Registry& registry);

struct Explanation {
  struct Site {
    std::string node;    // as the text form prints it
    std::string source;  // its source lines, if known
    std::string reason;  // for a miss, what failed
  };

  std::string disabled;  // if the options keep the rule from running, why
  std::vector<Site> fired;
  std::vector<Site> misses;  // nearest first
};

// Optimizes a copy of the graph, and says where one rule fired and where it nearly did.
absl::StatusOr<Explanation> Explain(const Graph& graph, const Registry& registry,
                                    std::string_view rule, const OptimizeOptions& options = {});

}  // namespace graphopt
