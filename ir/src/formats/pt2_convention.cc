#include "ir/src/formats/pt2_convention.h"

namespace graphopt {

// How the flat inputs and outputs nest in Python.
void KeepCallingConvention(const Json& program, Graph& graph) {
  const Json call_graph = program["graph_module"]["module_call_graph"];
  const std::vector<Json> modules = call_graph.Items().value_or(std::vector<Json>{});
  if (modules.empty()) return;
  const Json signature = modules[0]["signature"];
  for (const std::string_view key : {"in_spec", "out_spec"}) {
    if (const auto spec = signature[key].String(); spec.ok())
      graph.metadata()[Cat("torch.", key)] = *spec;
  }
  std::vector<std::string_view> names;
  for (const Json& name : signature["forward_arg_names"].Items().value_or(std::vector<Json>{})) {
    names.push_back(name.String().value_or(""));
  }
  if (!names.empty()) graph.metadata()["torch.forward_arg_names"] = Join(names, ",");
}

}  // namespace graphopt
