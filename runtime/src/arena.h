// Lets temporary buffers whose lives do not overlap share memory.
#pragma once

#include "runtime/src/plan.h"

namespace graphopt {

// Sets each temporary's arena_offset, and arena_bytes. The largest buffers choose first, each the
// lowest place that is free from its first step to its last, so that small ones fill the gaps and
// do not make them.
void PlaceInArena(Plan& plan);

}  // namespace graphopt
