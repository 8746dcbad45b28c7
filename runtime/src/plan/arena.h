// Packs temporary buffers into one block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/src/plan/plan.h"

namespace graphopt {

// The first and the last step that use a buffer.
struct Life {
  size_t first = SIZE_MAX;
  size_t last = 0;

  bool empty() const { return first == SIZE_MAX; }
};

// Adds the arena to the plan's buffers, if any of `temporaries` needs it. The largest choose first,
// each the lowest place that is free during its life, so that small ones fill the gaps and do not
// make them. With `results_lend`, a large result lends its memory until it is written.
void PlaceInArena(Plan& plan, const std::vector<Life>& lives, std::vector<int> temporaries,
                  bool results_lend);

}  // namespace graphopt
