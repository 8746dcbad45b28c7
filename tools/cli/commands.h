// The subcommands of `graphopt`. Results go to standard output, and messages to standard error.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "graphopt/patterns/fp8.h"
#include "graphopt/patterns/optimize.h"
#include "graphopt/runtime/benchmark.h"
#include "graphopt/runtime/executable.h"
#include "ir/internal/support/status.h"

namespace graphopt {
class JsonWriter;
}  // namespace graphopt

namespace graphopt::cli {

struct Flags {
  std::string input;
  std::vector<std::string> rule_files;
  OptimizeOptions optimize;
  RunOptions run;
  BenchmarkOptions bench;
  std::string inputs;
  uint64_t seed = 0;
  bool has_seed = false;
  bool no_opt = false;
  bool convert_to_fp8 = false;
  Fp8Options fp8;
  bool store_fp8_weights = false;
  // Whether the subcommand lists the FP8 products itself.
  bool lists_fp8 = false;

  std::string output;
  std::string report;
  std::string html;
  std::string rule;
  bool json = false;
  bool weights = false;
  bool text = false;
  bool bisect = false;
  std::optional<double> tolerance;
  size_t misses = 5;

  int64_t steps = 1;
  std::string results;
  std::string state_in;
  std::string state_out;
  bool print_steps = false;
};

struct Rewritten {
  Registry registry;
  Graph graph;
  Fp8Report fp8 = {};
  Report report = {};
  double load_seconds = 0;
  double rewrite_seconds = 0;
};

// loading.cc
// The built-in rules, and those of --rules.
absl::StatusOr<Registry> LoadRegistry(const Flags& flags);
OptimizeOptions WithFolding(const Flags& flags, const Registry& registry);
// The graph that the command line names, with the types that --inputs gives, and after --fp8.
absl::StatusOr<Rewritten> Load(const Flags& flags);
absl::Status RewriteLoaded(const Flags& flags, Rewritten& loaded);
absl::StatusOr<Rewritten> LoadAndRewrite(const Flags& flags);
// Those of --inputs, or else random ones.
absl::StatusOr<TensorMap> LoadInputs(const Flags& flags, const Graph& graph);
// At the sizes of the inputs, or without any, at the example sizes.
absl::Status FitSizes(Graph& graph, const TensorMap& inputs);
void WarnOfRefusals(const Report& report);
// Says what the user did not ask for: the device that `auto` took, and where a GPU falls back.
void Announce(const Flags& flags, const PlanSummary& plan);

// destinations.cc
// Refuses an output that cannot be written, or would replace an input or another output. Only a
// graph and a state may replace the one that they were made from.
absl::Status CheckDestinations(const Flags& flags);
// The same for an input that only the graph names. An empty path passes.
absl::Status CheckWeightsSpared(const Flags& flags, const std::string& weights_file);

// fp8.cc
absl::StatusOr<Fp8Report> ApplyFp8(const Flags& flags, const Registry& registry, Graph& graph);
// Without --fp8, these three write nothing. The first gives totals as messages.
void AnnounceFp8(const Flags& flags, const Fp8Report& report);
void PrintFp8(const Flags& flags, const Fp8Report& report);
void WriteFp8Json(const Flags& flags, const Fp8Report& report, JsonWriter& json);

// *_command.cc
absl::Status Print(const Flags& flags);
absl::Status Opt(const Flags& given);
absl::Status Plan(const Flags& flags);
void WritePlanJson(const PlanSummary& plan, JsonWriter& json);
absl::Status Run(const Flags& flags);
absl::Status Bench(const Flags& flags);
absl::Status VerifyCommand(const Flags& flags);
absl::Status AuditCommand(const Flags& flags);

// rule_commands.cc
absl::Status ListRules(const Flags& flags);
absl::Status CheckRulesCommand(const Flags& flags);
absl::Status ProveRulesCommand(const Flags& flags);
absl::Status ExplainCommand(const Flags& flags);

// console.cc
// Each writes one line.
void WriteResult(const std::string& line);
void WriteMessage(const std::string& line);
// If this output is where standard output goes, later results go to standard error instead.
void LeaveRoomFor(const std::string& output);
// Names the work in hand, which a terminal shows if it takes long.
void ShowProgress(std::string stage);

template <typename... Parts>
void Say(const Parts&... parts) {
  WriteResult(Cat(parts...));
}

inline std::string Padded(std::string text, size_t width) {
  text.resize(std::max(text.size() + 1, width), ' ');
  return text;
}

}  // namespace graphopt::cli
