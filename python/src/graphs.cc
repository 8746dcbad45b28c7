// Reading, writing and looking at graphs. Python never changes one.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <map>
#include <tuple>

#include "graphopt/ir/io.h"
#include "graphopt/patterns/fused_ops.h"
#include "ir/internal/core/lineage.h"
#include "ir/internal/formats/formats.h"
#include "ir/internal/formats/pt2_convention.h"
#include "ir/internal/sizes/size_expr.h"
#include "python/src/bindings.h"

namespace graphopt::python {
namespace {

Graph InAten(Graph graph, const Registry& registry) {
  OrThrow(LowerFusedOps(graph, registry));
  return graph;
}

// For a graph from a live program, whose JSON is made only when it is needed.
Graph WithProgram(Graph graph, const std::string& json) {
  if (Lineage* lineage = EditLineage(graph)) lineage->program = json;
  return graph;
}

// Gives the notes.
std::vector<std::string> Save(const Graph& graph, const Registry& registry,
                              const std::filesystem::path& path) {
  std::vector<std::string> notes;
  if (!IsPt2Path(path)) {
    OrThrow(SaveGraph(graph, path));
    return notes;
  }
  OrThrow(
      WriteFiles({{path, OrThrow(At(EncodePt2(InAten(graph, registry), &notes), path.string()))}}));
  return notes;
}

// Gives the program's JSON, the sizes of the symbols, by qualified name each weight's elements and
// the first weight that is the same tensor, and the notes.
auto Describe(const Graph& original, const Registry& registry) {
  const Graph graph = OrThrow(WithWeightsToHandBack(InAten(original, registry)));
  std::vector<std::string> notes;
  std::string json = OrThrow(DescribeForPyTorch(graph, &notes));
  std::map<std::string, int64_t> symbols;
  for (const Symbol& symbol : SymbolsOf(graph)) symbols[symbol.name] = SizeOfHeld(symbol);
  const Convention convention = OrThrow(ConventionOf(graph));
  std::map<std::string, std::pair<Tensor, std::string>> weights;
  for (size_t i = 0; i < graph.inputs().size(); ++i) {
    const Input& input = graph.inputs()[i];
    if (input.data)
      weights[input.target] = {input.data, graph.inputs()[convention.inputs[i].tied_to].target};
  }
  return std::tuple(std::move(json), std::move(symbols), std::move(weights), std::move(notes));
}

// Those that a caller passes.
nb::list Inputs(const Graph& graph) {
  nb::list inputs;
  for (const Input& input : graph.inputs()) {
    if (input.data) continue;
    const char* kind = !input.value ? "fixed" : input.target.empty() ? "user" : "weight";
    inputs.append(nb::make_tuple(input.name, kind,
                                 input.value ? NameOf(graph.type(input.value).dtype) : "",
                                 ToPython(input.fixed)));
  }
  return inputs;
}

}  // namespace

void BindGraphs(nb::module_& module) {
  nb::class_<Graph>(module, "Graph")
      .def(
          "text", [](const Graph& graph) { return PrintGraph(graph); }, WithoutGil())
      .def("num_nodes", &Graph::num_nodes)
      .def("metadata", [](const Graph& graph) { return graph.metadata(); })
      .def("inputs", &Inputs)
      .def("with_program", &WithProgram)
      .def("save", &Save, WithoutGil())
      .def("describe", &Describe, WithoutGil());
  module.def(
      "load", [](const std::filesystem::path& path) { return OrThrow(LoadGraph(path)); },
      WithoutGil());
  module.def(
      "parse", [](const std::string& text) { return OrThrow(ParseGraph(text)); }, WithoutGil());
}

}  // namespace graphopt::python
