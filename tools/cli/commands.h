// The subcommands of `graphopt`. Results go to standard output, and messages to standard error.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "graphopt/patterns/optimize.h"
#include "graphopt/runtime/executable.h"
#include "ir/src/status.h"

namespace graphopt::cli {

struct Flags {
  std::string input;
  std::vector<std::string> rule_files;
  OptimizeOptions optimize;
  RunOptions run;
  std::string inputs;
  uint64_t seed = 0;
  bool no_opt = false;

  std::string output;
  std::string report;
  std::string rule;
  bool json = false;
  bool weights = false;
  bool text = false;
  bool bisect = false;
  std::optional<double> tolerance;
  size_t misses = 5;
};

// graph_commands.cc
OptimizeOptions WithFolding(const Flags& flags, const Registry& registry);
// The graph that the command line names, with the types that --inputs gives.
absl::StatusOr<Graph> LoadInputGraph(const Flags& flags);

absl::Status Print(const Flags& flags);
absl::Status Opt(const Flags& flags);
absl::Status Plan(const Flags& flags);
absl::Status Run(const Flags& flags);
absl::Status VerifyCommand(const Flags& flags);

// rule_commands.cc
absl::Status ListRules(const Flags& flags);
absl::Status CheckRulesCommand(const Flags& flags);
absl::Status ExplainCommand(const Flags& flags);

// The built-in rules, and those of --rules.
absl::StatusOr<Registry> LoadRegistry(const Flags& flags);

// Each writes one line.
void WriteResult(const std::string& line);
void WriteMessage(const std::string& line);

template <typename... Parts>
void Say(const Parts&... parts) {
  WriteResult(Cat(parts...));
}

inline std::string Padded(std::string text, size_t width) {
  text.resize(std::max(text.size() + 1, width), ' ');
  return text;
}

}  // namespace graphopt::cli
