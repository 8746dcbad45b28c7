// Registries, and the passes over a graph. Each gives a changed copy.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>

#include "graphopt/runtime/executable.h"
#include "graphopt/runtime/rule_proof.h"
#include "patterns/internal/driver.h"
#include "patterns/internal/fp8_products.h"
#include "python/src/views.h"

namespace graphopt::python {
namespace {

// Makes an enum among the options settable by its name.
template <typename Options, typename Enum>
void BindChoice(nb::class_<Options>& options, const char* name, Enum Options::* field, Enum last) {
  options.def_prop_rw(
      name, [=](const Options& self) { return ToString(self.*field); },
      [=](Options& self, const std::string& word) { self.*field = Choose(name, word, last); });
}

// The fields have the names of graphopt.Options.
void BindOptions(nb::module_& module) {
  nb::class_<OptimizeOptions> options(module, "OptimizeOptions");
  options.def(nb::init())
      .def_rw("only", &OptimizeOptions::only)
      .def_rw("disable", &OptimizeOptions::disable)
      .def_rw("freeze", &OptimizeOptions::freeze)
      .def_rw("max_rewrites", &OptimizeOptions::max_rewrites);
  BindChoice(options, "numerics", &OptimizeOptions::numerics, Numerics::kLossy);

  nb::class_<Fp8Options> fp8(module, "Fp8Options");
  fp8.def(nb::init())
      .def_rw("fp8_only", &Fp8Options::only)
      .def_rw("fp8_skip", &Fp8Options::skip)
      .def_rw("fp8_gradient", &Fp8Options::gradient_inputs)
      .def_rw("fp8_keep_weight_gradients", &Fp8Options::keep_weight_gradients)
      .def_rw("fp8_margin", &Fp8Options::margin)
      .def_rw("fp8_history", &Fp8Options::history_length);
  BindChoice(fp8, "fp8", &Fp8Options::recipe, Fp8Options::kLastRecipe);
  BindChoice(fp8, "fp8_format", &Fp8Options::format, Fp8Options::Format::kHybrid);
  BindChoice(fp8, "fp8_amax", &Fp8Options::amax_algorithm, Fp8Options::AmaxAlgorithm::kMostRecent);
  BindChoice(fp8, "fp8_mx_rounding", &Fp8Options::mx_rounding, Fp8Options::MxRounding::kFloor);
}

OptimizeOptions WithFolding(OptimizeOptions options, const Registry& registry) {
  options.evaluate_constants = FoldOnCpu(registry);
  return options;
}

// Calls `work` without the GIL.
template <typename Work>
auto Released(const Work& work) {
  const nb::gil_scoped_release released;
  return OrThrow(work());
}

nb::list ProductsToPython(const std::vector<Fp8Report::Product>& products) {
  nb::list list;
  for (const Fp8Report::Product& product : products) {
    const bool converted = product.reason.empty();
    list.append(nb::make_tuple(
        product.node, product.source, product.layer,
        product.layer.empty() ? "" : ToString(product.role), converted ? ToString(product.a) : "",
        converted ? ToString(product.b) : "", product.padded, product.reason, product.note));
  }
  return list;
}

nb::list SitesToPython(const std::vector<Explanation::Site>& sites) {
  nb::list list;
  for (const Explanation::Site& site : sites)
    list.append(nb::make_tuple(site.node, site.source, site.reason));
  return list;
}

nb::tuple ConvertedToFp8(Graph graph, const Fp8Options& options) {
  const Fp8Report report = Released([&] { return ConvertToFp8(graph, options); });
  return nb::make_tuple(std::move(graph), ProductsToPython(report.converted),
                        ProductsToPython(report.skipped));
}

// A choice is an objection, and whether the layer is named.
nb::tuple WithFp8Products(Draft& draft, const Fp8Options& options,
                          const std::map<std::string, std::pair<std::string, bool>>& given,
                          bool hinted, bool is_16_bit_model, bool picks_later) {
  Fp8Host host{.hinted = hinted, .is_16_bit_model = is_16_bit_model, .picks_later = picks_later};
  for (const auto& [layer, choice] : given) host.choices[layer] = {choice.first, choice.second};
  const auto [report, replacements, casts, parts, unclaimed] =
      OrThrow(AddFp8Products(draft.edit(), options, host));
  nb::list pairs;
  for (const auto& [old, value] : replacements)
    pairs.append(nb::make_tuple(old.index, value.index));
  nb::list hints;
  for (const auto& [layer, part, hint, amax] : casts)
    hints.append(nb::make_tuple(layer, part, hint.index, amax.index));
  return nb::make_tuple(ProductsToPython(report.converted), ProductsToPython(report.skipped), pairs,
                        hints);
}

nb::tuple WithFp8Weights(const Registry& registry, Graph graph) {
  const int64_t stored = Released([&] { return StoreFp8Weights(graph, FoldOnCpu(registry)); });
  return nb::make_tuple(std::move(graph), stored);
}

nb::tuple Optimized(const Registry& registry, Graph graph, const OptimizeOptions& options) {
  const Report report =
      Released([&] { return Optimize(graph, registry, WithFolding(options, registry)); });
  std::map<std::string, std::string> refused;
  for (const auto& [rule, refusals] : report.refusals) refused[rule] = refusals.first_reason;
  return nb::make_tuple(std::move(graph), report.rules, report.ops, refused);
}

nb::tuple Explained(const Registry& registry, const Graph& graph, const std::string& rule,
                    const OptimizeOptions& options) {
  const Explanation explanation =
      Released([&] { return Explain(graph, registry, rule, WithFolding(options, registry)); });
  return nb::make_tuple(explanation.disabled, SitesToPython(explanation.fired),
                        SitesToPython(explanation.misses));
}

// Those that `base` lacks, or with none, all.
nb::list Proofs(const Registry& registry, const Registry* base,
                const std::vector<std::string>& only, uint64_t seed) {
  const OptimizeOptions options = {.numerics = Numerics::kLossy,
                                   .only = only,
                                   .evaluate_constants = FoldOnCpu(registry),
                                   .for_gpu = true};
  OrThrow(CheckGlobs(options, registry));
  nb::list proofs;
  for (const auto& rule : RegistryContents::Of(registry).rules) {
    if (!WhyDisabled(rule->info, options).empty() ||
        (base != nullptr && std::ranges::count(RegistryContents::Of(*base).rules, rule) > 0))
      continue;
    const RuleProof proof = Released([&] { return ProveRule(registry, rule->info.name, seed); });
    proofs.append(nb::make_tuple(rule->info.name, ToString(proof.verdict), proof.method,
                                 proof.scope, proof.reason, proof.counterexample));
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  return proofs;
}

Registry WithFile(Registry registry, const std::filesystem::path& path) {
  OrThrow(registry.LoadRules(path));
  return registry;
}

}  // namespace

void BindRules(nb::module_& module) {
  BindOptions(module);
  nb::class_<Registry>(module, "Registry")
      .def_static(
          "builtin", [] { return Registry::Builtin(); }, WithoutGil())
      .def("with_file", &WithFile, WithoutGil())
      .def("optimize", &Optimized)
      .def("explain", &Explained)
      .def("prove", &Proofs, nb::arg("base").none(), nb::arg("only"), nb::arg("seed"))
      .def("store_fp8_weights", &WithFp8Weights);
  module.def("convert_to_fp8", &ConvertedToFp8);
  module.def("add_fp8_products", &WithFp8Products);
  module.def("fp8_history_step",
             [](const Fp8Options& options) { return OrThrow(Fp8HistoryStep(options)); });
  module.def("spells_a_layer", &SpellsALayer);
}

}  // namespace graphopt::python
