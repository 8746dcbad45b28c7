#include "runtime/src/resizer.h"

#include <algorithm>

#include "ir/src/status.h"

namespace graphopt {
namespace {

// Each has its own arena, and on a GPU its own weights.
constexpr size_t kKeptShapes = 8;

}  // namespace

Resizer::Resizer(Graph graph, const Registry& registry, const RunOptions& options)
    : graph_(std::move(graph)), registry_(registry), options_(options) {
  for (const WriteBack& write : graph_.write_backs()) {
    const Input& input = graph_.inputs()[write.input];
    if (!input.data) continue;
    state_[input.name] = input.data;
    GO_CHECK(graph_.SetData(write.input, Tensor()).ok());
  }
}

absl::Status Resizer::Select(const SizeBindings& sizes) {
  const auto known =
      std::ranges::find(executables_, sizes, &std::pair<SizeBindings, Executable>::first);
  if (known != executables_.end()) {
    executables_.splice(executables_.begin(), executables_, known);
    return absl::OkStatus();
  }
  GO_ASSIGN_OR_RETURN(const Graph sized, Specialize(graph_, sizes));
  if (executables_.size() == kKeptShapes) executables_.pop_back();
  GO_ASSIGN_OR_RETURN(Executable executable, Executable::Compile(sized, registry_, options_));
  executables_.emplace_front(sizes, std::move(executable));
  return absl::OkStatus();
}

absl::StatusOr<TensorMap> Resizer::Run(const TensorMap& inputs) {
  TensorMap all = inputs;
  for (const auto& [name, tensor] : state_) {
    if (!all.emplace(name, tensor).second)
      return Invalid("the graph takes no input named '", name, "'");
  }
  GO_ASSIGN_OR_RETURN(const SizeBindings sizes, BindSizes(graph_, inputs));
  GO_RETURN_IF_ERROR(Select(sizes));
  GO_ASSIGN_OR_RETURN(TensorMap results, executables_.front().second.Run(all));
  for (const Input& input : graph_.inputs()) {
    // The caller may write to its results.
    if (state_.contains(input.name))
      state_[input.name] = results.at("state." + input.target).Clone();
  }
  return results;
}

}  // namespace graphopt
