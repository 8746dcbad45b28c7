// graphopt run.
#include <algorithm>
#include <cstdio>
#include <utility>

#include "absl/strings/str_cat.h"
#include "ir/internal/formats/formats.h"
#include "runtime/internal/interface.h"
#include "runtime/internal/state_file.h"
#include "tools/cli/commands.h"

namespace graphopt::cli {
namespace {

std::string Preview(const Tensor& tensor) {
  constexpr int64_t kShown = 6;
  std::vector<std::string> items;
  for (int64_t i = 0; i < std::min(tensor.numel(), kShown); ++i) {
    items.push_back(IsFloat(tensor.dtype()) ? absl::StrCat(tensor.GetFloat(i))
                                            : Cat(tensor.GetInt(i)));
  }
  if (tensor.numel() > kShown) items.emplace_back("...");
  return Join(items);
}

void PrintStep(int64_t step, const TensorMap& scalars) {
  std::string line = Cat("step ", step);
  for (const auto& [name, tensor] : scalars) Append(line, "  ", name, " = ", Preview(tensor));
  WriteResult(line);
  std::fflush(stdout);
}

// What a run without --state-in starts from, or else that file. A resumed run keeps the saved seed
// unless it is given another.
absl::StatusOr<SavedState> StartingState(const Flags& flags, const Graph& graph) {
  SavedState state;
  if (!flags.state_in.empty()) {
    GO_ASSIGN_OR_RETURN(state, LoadState(flags.state_in));
  }
  const std::string recipe = RecipeOf(graph);
  if (state.recipe && *state.recipe != recipe) {
    return Invalid(flags.state_in, ": the state was saved under the FP8 recipe '", *state.recipe,
                   "', and this run's is '", recipe, "'");
  }
  state.recipe = recipe;
  if (flags.has_seed || !state.seed) state.seed = flags.seed;
  return state;
}

// Takes the inputs that the graph writes out of `inputs`. The saved state stands in for a missing
// one.
TensorMap TakeWrittenInputs(const Graph& graph, const TensorMap& saved, TensorMap& inputs) {
  TensorMap taken;
  for (const WriteBack& write : graph.write_backs()) {
    const Input& input = graph.inputs()[write.input];
    if (input.data) continue;
    if (auto given = inputs.extract(input.name)) {
      taken.insert(std::move(given));
    } else if (const auto state = saved.find(Interface::NameAfterRun(input));
               state != saved.end()) {
      taken[input.name] = state->second;
    }
  }
  return taken;
}

}  // namespace

absl::Status Run(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(Rewritten rewritten, LoadAndRewrite(flags));
  Graph& graph = rewritten.graph;
  GO_ASSIGN_OR_RETURN(SavedState state, StartingState(flags, graph));
  Flags seeded = flags;
  seeded.seed = seeded.run.seed = state.seed.value_or(0);
  GO_ASSIGN_OR_RETURN(TensorMap inputs, LoadInputs(seeded, graph));
  const bool carries = flags.steps > 1 || !flags.state_in.empty() || !flags.state_out.empty();
  const TensorMap carried = carries ? TakeWrittenInputs(graph, state.tensors, inputs) : TensorMap();
  TensorMap all = inputs;
  all.insert(carried.begin(), carried.end());
  GO_RETURN_IF_ERROR(FitSizes(graph, all));

  ShowProgress("compiling");
  GO_ASSIGN_OR_RETURN(Executable executable,
                      Executable::CompileCarrying(graph, rewritten.registry, carried, seeded.run));
  if (!flags.state_in.empty())
    GO_RETURN_IF_ERROR(At(executable.SetState(std::exchange(state.tensors, {})), flags.state_in));
  Executable::StepCallback after_step;
  if (flags.print_steps) {
    after_step = [&](int64_t step, const TensorMap& scalars) {
      PrintStep(state.steps + step, scalars);
    };
  }
  ShowProgress(flags.steps == 1 ? "running" : Cat("running ", flags.steps, " steps"));
  GO_ASSIGN_OR_RETURN(const TensorMap results,
                      executable.RunSteps(inputs, flags.steps, after_step));

  std::vector<FileContents> files;
  if (!flags.results.empty()) files.push_back({flags.results, EncodeSafetensors(results)});
  // The state goes last: if only the results got there, the same command can be run again.
  if (!flags.state_out.empty()) {
    GO_ASSIGN_OR_RETURN(state.tensors, executable.GetState());
    state.steps += flags.steps;
    files.push_back({flags.state_out, EncodeState(state)});
  }
  GO_RETURN_IF_ERROR(WriteFiles(files));
  Announce(flags, executable.plan());
  for (const auto& [name, tensor] : results) Say(name, ": ", tensor.type(), " = ", Preview(tensor));
  return absl::OkStatus();
}

}  // namespace graphopt::cli
