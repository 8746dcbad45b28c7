// Finds the tasks that come in lists, as those of an optimizer do.
#pragma once

#include <vector>

#include "runtime/src/fuser/tasks.h"

namespace graphopt {

// By task: whether it is one of many that have one body, and cannot depend on each other. They end
// up in a bundle, if the small ones are not first packed into kernels with unrelated work.
// `bodies` has BodyOf() each task's own kernel, and is empty where no bundle could hold that.
std::vector<bool> FindFamilies(const TaskList& list, const std::vector<std::vector<int>>& reads,
                               std::vector<Ints> bodies);

}  // namespace graphopt
