// When the inputs that a graph writes may be written.
#pragma once

#include <vector>

#include "runtime/src/fuser/tasks.h"

namespace graphopt {

// Where an input's new contents are the old with some parts updated, drops the copies of the whole,
// and makes each update wait for the readers of what it overwrites, and for the verdict. Makes the
// other new contents wait for the verdict and the host steps, so that they too can go over the old.
// `reads` gives each task's buffers.
void OrderWrites(const Job& job, TaskList& list, std::vector<std::vector<int>>& reads);

}  // namespace graphopt
