#include "runtime/src/run/resizer.h"

#include <algorithm>

#include "ir/internal/support/status.h"

namespace graphopt {
namespace {

// Each has its own arena, and on a GPU its own weights.
constexpr size_t kKeptShapes = 8;

}  // namespace

Resizer::Resizer(Graph graph, const Registry& registry, TensorMap carried,
                 const RunOptions& options)
    : graph_(std::move(graph)),
      registry_(registry),
      carried_(std::move(carried)),
      options_(options) {}

absl::Status Resizer::Select(const SizeBindings& sizes) {
  auto chosen = std::ranges::find(executables_, sizes, &std::pair<SizeBindings, Executable>::first);
  if (chosen == executables_.end()) {
    GO_ASSIGN_OR_RETURN(const Graph sized, Specialize(graph_, sizes));
    if (executables_.size() == kKeptShapes) executables_.pop_back();
    GO_ASSIGN_OR_RETURN(Executable executable,
                        Executable::CompileCarrying(sized, registry_, carried_, options_));
    chosen = executables_.emplace(executables_.end(), sizes, std::move(executable));
  }
  if (chosen == executables_.begin()) return absl::OkStatus();
  GO_ASSIGN_OR_RETURN(const TensorMap state, current().GetState());
  GO_RETURN_IF_ERROR(chosen->second.SetState(state));
  executables_.splice(executables_.begin(), executables_, chosen);
  return absl::OkStatus();
}

absl::Status Resizer::SelectFor(const TensorMap& inputs) {
  GO_ASSIGN_OR_RETURN(const SizeBindings sizes, BindSizes(graph_, inputs));
  return Select(sizes);
}

}  // namespace graphopt
