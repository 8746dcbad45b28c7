// Weights, and what setup steps compute. Each exists once, however many plans need it.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "runtime/src/backends/backend.h"

namespace graphopt {

class Constants {
 public:
  // Gives the plan's weights, constants and zeroed memory by buffer, as far as its runs use them.
  // Each lives while some plan holds it. Takes only the setup steps that it must.
  absl::StatusOr<std::vector<Memory>> SetUp(const Graph& graph, const Plan& plan, Backend& backend);

 private:
  std::vector<int64_t> Identify(const Plan& plan);

  // Equal numbers stand for equal contents. Each is by the step that made it, which is found by
  // the position and the size of the buffer, and the numbers of the step's buffers before it.
  std::map<std::vector<int64_t>, std::vector<std::pair<Work, int64_t>>> numbers_;
  int64_t num_numbers_ = 0;
  std::map<int64_t, std::weak_ptr<std::byte>> held_;
};

}  // namespace graphopt
