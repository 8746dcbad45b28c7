// What `opt` tells a model's author: which layers it recognized, and which it nearly did.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tools/cli/commands.h"

namespace graphopt::cli {

struct Summary {
  struct Row {
    std::string what;
    int64_t count = 0;
    // Of the results in between, which an op at a time would write and read again.
    int64_t bytes_saved = 0;
  };
  struct Miss {
    std::string what;
    Explanation::Site site;
    int64_t count = 0;  // of the places with this source line
  };

  std::vector<Row> rows;
  std::vector<Miss> misses;
};

// Rewrites a copy of `loaded` with these options, unless the `report` of such a run shows that
// there is nothing to tell.
absl::StatusOr<Summary> Summarize(const Graph& loaded, const Registry& registry,
                                  OptimizeOptions options, const Report& report);

void PrintSummary(const Summary& summary, size_t most_misses);
void WriteSummaryJson(const Summary& summary, JsonWriter& json);

}  // namespace graphopt::cli
