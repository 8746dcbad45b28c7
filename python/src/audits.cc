// The audit, for the back end, which runs the graphs itself.
#include <nanobind/stl/map.h>

#include <tuple>

#include "ir/internal/support/json.h"
#include "python/src/views.h"
#include "runtime/internal/audit.h"
#include "runtime/internal/page.h"

namespace graphopt::python {
namespace {

using GivenSizes = std::map<std::string, int64_t>;
// The fields of a TensorRange.
using GivenRange = std::tuple<std::string, std::string, double, double, bool, std::vector<size_t>,
                              std::vector<double>>;

void MakeAuditor(Auditor* self, const Registry& registry, const Fp8Options& fp8,
                 const std::string& device, bool tf32) {
  AuditOptions options{.fp8 = fp8, .host_multiplies_groups = true};
  options.run.device = Choose("device", device, Device::kReference);
  options.run.tf32_products = tf32;
  new (self) Auditor(registry, std::move(options));
}

// Gives the graph's number, its probes, and its layers. Frozen weights get data, which only marks
// them as constants.
nb::tuple AddAuditedGraph(Auditor& auditor, const Draft& draft, const Ids& known,
                          const std::map<std::string, std::pair<std::string, bool>>& choices,
                          bool frozen, bool is_16_bit_model, bool picks_later) {
  Fp8Host host{.hinted = true, .is_16_bit_model = is_16_bit_model, .picks_later = picks_later};
  for (const auto& [layer, choice] : choices) host.choices[layer] = {choice.first, choice.second};
  Graph graph = draft.graph();
  std::map<std::string, Tensor> zeros;
  for (int i = 0; frozen && i < std::ssize(graph.inputs()); ++i) {
    const Input& input = graph.inputs()[i];
    const TensorType& type = graph.type(input.value);
    if (input.kind != Input::Kind::kUser && !IsSymbolic(type.shape))
      OrThrow(graph.SetData(i, zeros.try_emplace(ToString(type), type).first->second));
  }
  const int number = OrThrow(auditor.AddGraph(graph, &host, draft.Values(known)));
  nb::list probes;
  for (const Auditor::Probe& probe : auditor.probes(number))
    probes.append(nb::make_tuple(probe.result.index, IdsOf(probe.operands)));
  return nb::make_tuple(number, probes, auditor.layers(number));
}

void MeasureProbe(Auditor& auditor, int instance, size_t probe, const GivenSizes& sizes,
                  const std::vector<Tensor>& operands) {
  const nb::gil_scoped_release released;
  OrThrow(auditor.Measure(instance, probe, {sizes.begin(), sizes.end()}, operands));
}

void NoteGivenRanges(Auditor& auditor, int instance, const std::vector<GivenRange>& given) {
  std::vector<TensorRange> ranges;
  ranges.reserve(given.size());
  for (const auto& [name, source, least, most, is_input, operands, numbers] : given)
    ranges.push_back({name, source, least, most, is_input, operands, numbers});
  auditor.NoteRanges(instance, ranges);
}

std::string AuditAsJson(const Audit& audit) {
  JsonWriter json;
  WriteAuditJson(audit, json);
  return json.text();
}

std::string AuditAsPage(const Audit& audit, const std::string& title) {
  JsonWriter json;
  json.Object([&] {
    json.Field("file", title);
    json.Write("audit");
    WriteAuditJson(audit, json);
  });
  return FillPage(json);
}

}  // namespace

void BindAudits(nb::module_& module) {
  nb::class_<Audit>(module, "Audit")
      .def_rw("options", &Audit::options)
      .def_rw("left_out", &Audit::left_out)
      .def_rw("notes", &Audit::notes)
      .def("text", [](const Audit& audit) { return ToString(audit); })
      .def("json", &AuditAsJson)
      .def("page", &AuditAsPage);
  nb::class_<Auditor>(module, "Auditor")
      .def("__init__", &MakeAuditor)
      .def("add_graph", &AddAuditedGraph)
      .def("add_instance", &Auditor::AddInstance)
      .def("count_call",
           [](Auditor& auditor, int instance, const GivenSizes& sizes, int64_t number) {
             auditor.CountCall(instance, {sizes.begin(), sizes.end()}, number);
           })
      .def("measure", &MeasureProbe)
      .def("note_ranges", &NoteGivenRanges)
      .def("finish", [](Auditor& auditor, const Auditor::Names& names, double tolerance) {
        return OrThrow(auditor.Finish(names, tolerance));
      });
  module.attr("usual_audit_tolerance") = kUsualAuditTolerance;
}

}  // namespace graphopt::python
