// Planning and running, as graphopt._core offers them.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/unique_ptr.h>

#include "python/src/calls.h"

namespace graphopt::python {
namespace {

nb::list StepsToPython(const std::vector<PlanSummary::Step>& steps) {
  nb::list list;
  for (const PlanSummary::Step& step : steps) {
    list.append(nb::make_tuple(step.kind, step.description, step.bytes_read, step.bytes_written,
                               step.fallback));
  }
  return list;
}

nb::tuple PlanOf(const Function& function) {
  const PlanSummary& plan = function.plan();
  return nb::make_tuple(ToString(plan.device), plan.device_name, StepsToPython(plan.setup),
                        StepsToPython(plan.steps), plan.peak_bytes, function.guest().warnings());
}

// `settings` is a graphopt._plans.Settings.
std::unique_ptr<Function> Compile(const Graph& graph, const Registry& registry,
                                  const nb::object& settings, nb::object hooks,
                                  std::optional<std::vector<bool>> keeping_calls) {
  const bool has_host = keeping_calls.has_value();
  const GuestOptions options{
      {.device =
           Choose("device", nb::cast<std::string>(settings.attr("device")), Device::kReference),
       .threads = nb::cast<int>(settings.attr("threads")),
       .compute_capability = nb::cast<int>(settings.attr("sm")),
       .seed = nb::cast<uint64_t>(settings.attr("seed")),
       .tf32_products = nb::cast<bool>(settings.attr("tf32_products")),
       .tf32_convolutions = nb::cast<bool>(settings.attr("tf32_convolutions"))},
      std::move(keeping_calls),
      has_host,
      nb::cast<bool>(settings.attr("borrows_weights"))};
  auto function =
      std::make_unique<Function>(OrThrow(Guest::Make(graph, registry, options)), std::move(hooks));
  function->PlanExamples();
  return function;
}

// False only if it is certain. It takes whatever a captured graph does, such as numbers.
bool MayOverlap(const nb::sequence& arguments, const std::vector<bool>& written,
                const nb::type_object& tensor_type) try {
  static const nb::handle kDataPtr = PyUnicode_InternFromString("data_ptr");
  static const nb::handle kBytes = PyUnicode_InternFromString("nbytes");
  static const nb::handle kIsContiguous = PyUnicode_InternFromString("is_contiguous");
  std::vector<Extent> extents;
  size_t position = 0;
  for (const nb::handle argument : arguments) {
    const bool is_written = written.at(position++);
    if (!nb::isinstance(argument, tensor_type)) continue;
    const auto start = nb::cast<uintptr_t>(argument.attr(kDataPtr)());
    auto size_bytes = nb::cast<int64_t>(argument.attr(kBytes));
    if (size_bytes > 0 && !argument.attr(kIsContiguous)().is(Py_True)) {
      const auto shape = nb::cast<std::vector<int64_t>>(nb::tuple(argument.attr("shape")));
      const auto strides = nb::cast<std::vector<int64_t>>(argument.attr("stride")());
      const Layout layout{{DType::kU8, {shape.begin(), shape.end()}},
                          {strides.begin(), strides.end()}};
      size_bytes = size_bytes / layout.type.numel() * layout.span();
    }
    extents.push_back({start, start + size_bytes, is_written});
  }
  return AnyWrittenOverlap(std::move(extents));
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_RuntimeError)) throw;
  return true;
}

}  // namespace

void BindExecutables(nb::module_& module) {
  nb::class_<Library>(module, "Library").def(nb::init<nb::object>());
  nb::class_<Invocation>(module, "Call").def("advance", &Invocation::Advance);
  nb::class_<Function>(module, "Function")
      .def("run",
           [](Function& self, Library& library, const nb::list& arguments,
              const std::vector<int64_t>& sizes) {
             return Invocation(self, library, arguments, sizes).Advance(nb::list());
           })
      .def(
          "start",
          [](Function& self, Library& library, const nb::list& arguments,
             const std::vector<int64_t>& sizes) {
            return std::make_unique<Invocation>(self, library, arguments, sizes);
          },
          nb::keep_alive<0, 1>(), nb::keep_alive<0, 2>())
      .def("arguments",
           [](const Function& self) {
             nb::list arguments;
             for (size_t i = 0; i < self.arguments().size(); ++i)
               arguments.append(nb::make_tuple(self.NameOf(i), self.arguments()[i].written));
             return arguments;
           })
      .def("written_weights",
           [](const Function& self) {
             nb::list targets;
             const Graph& graph = self.guest().graph();
             for (const Input& input : graph.inputs()) {
               if (input.data && graph.IsWritten(input.value)) targets.append(input.target);
             }
             return targets;
           })
      .def("symbols",
           [](const Function& self) {
             nb::list names;
             for (const Symbol& symbol : self.symbols()) names.append(symbol.name);
             return names;
           })
      .def("plan", &PlanOf)
      .def(
          "get_state", [](Function& self) { return OrThrow(self.guest().GetState()); },
          WithoutGil())
      .def(
          "set_state",
          [](Function& self, const TensorMap& state) { OrThrow(self.guest().SetState(state)); },
          WithoutGil());
  module.def("compile", &Compile, nb::arg("graph"), nb::arg("registry"), nb::arg("settings"),
             nb::arg("hooks"), nb::arg("keeping_calls").none());
  module.def(
      "with_own_weights",
      [](Graph graph) {
        OwnWeights(graph);
        return graph;
      },
      WithoutGil());
  module.def("may_overlap", &MayOverlap);
  module.def(
      "check_runnable",
      [](const Graph& graph, const Registry& registry) {
        OrThrow(DescribePlan(graph, registry, {.device = Device::kCpu}));
      },
      WithoutGil());
}

}  // namespace graphopt::python
