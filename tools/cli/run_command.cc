// graphopt run.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "graphopt/ir/io.h"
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

}  // namespace

absl::Status Run(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(Rewritten rewritten, LoadAndRewrite(flags));
  GO_ASSIGN_OR_RETURN(const TensorMap inputs, LoadInputs(flags, rewritten.graph));
  GO_RETURN_IF_ERROR(FitSizes(rewritten.graph, inputs));
  GO_ASSIGN_OR_RETURN(Executable executable,
                      Executable::Compile(rewritten.graph, rewritten.registry, flags.run));
  GO_ASSIGN_OR_RETURN(const TensorMap results, executable.Run(inputs));
  if (!flags.output.empty()) GO_RETURN_IF_ERROR(SaveTensors(results, flags.output));
  Announce(flags, executable.plan());
  for (const auto& [name, tensor] : results) Say(name, ": ", tensor.type(), " = ", Preview(tensor));
  return absl::OkStatus();
}

}  // namespace graphopt::cli
