#include "runtime/src/fuser/families.h"

#include <algorithm>
#include <map>
#include <utility>

namespace graphopt {
namespace {

// Fewer tasks are likely to find room in kernels that run anyway, and a bundle takes a launch.
constexpr size_t kLeastFamily = 8;

}  // namespace

std::vector<bool> FindFamilies(const TaskList& list, const std::vector<std::vector<int>>& reads,
                               std::vector<Ints> bodies) {
  // By buffer: the length of the longest chain of tasks that ends in it.
  std::vector<int> depths(list.buffers.size());
  std::map<std::pair<int, Ints>, std::vector<int>> alike;
  for (int task = 0; task < std::ssize(list.tasks); ++task) {
    int depth = 0;
    for (const int buffer : reads[task]) depth = std::max(depth, depths[buffer]);
    for (const int buffer : list.tasks[task].buffers)
      depths[buffer] = std::max(depths[buffer], depth + 1);
    if (!bodies[task].empty()) alike[{depth, std::move(bodies[task])}].push_back(task);
  }
  std::vector<bool> in_family(list.tasks.size());
  for (const auto& [key, tasks] : alike) {
    for (const int task : tasks) in_family[task] = tasks.size() >= kLeastFamily;
  }
  return in_family;
}

}  // namespace graphopt
