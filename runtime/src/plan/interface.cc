#include "runtime/internal/interface.h"

namespace graphopt {

std::string Interface::NameAfterRun(const Input& input) {
  if (input.kind == Input::Kind::kUser) return "input." + input.name;
  return input.name == kGenerator ? input.name : "state." + input.target;
}

Interface::Interface(const Graph& graph, bool with_buffers) {
  const std::vector<Output> outputs = graph.outputs();
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].arg.is_value()) results.push_back({Cat("output_", i), outputs[i].arg.value()});
  }
  std::vector<ValueId> written(graph.inputs().size());
  for (const WriteBack& write : graph.write_backs()) written[write.input] = write.value;
  for (int i = 0; i < std::ssize(written); ++i) {
    const Input& input = graph.inputs()[i];
    if (written[i]) {
      results.push_back({NameAfterRun(input), written[i], i});
    } else if (with_buffers && input.kind == Input::Kind::kBuffer) {
      results.push_back({NameAfterRun(input), input.value});
    }
  }
}

}  // namespace graphopt
