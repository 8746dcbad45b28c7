// Keeps the readings of each call, and sums them up by layer.
#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <ranges>
#include <utility>

#include "ir/internal/support/status.h"
#include "runtime/internal/audit.h"
#include "runtime/src/audit/advice.h"
#include "runtime/src/audit/meter.h"
#include "runtime/src/audit/prediction.h"
#include "runtime/src/audit/subject.h"

namespace graphopt {
namespace audit {

using Names = Auditor::Names;
using Readings = std::array<Reading, kNumRecipes>;

struct Instance {
  int graph = 0;
  std::vector<Readings> readings;  // by product
  int64_t calls = 0;
  // Of the latest.
  SizeBindings sizes = {};
  int64_t number = 0;
  bool was_finite = true;
};

namespace {

// One bit each for a NaN and the two infinities, in the order of kSpecials.
constexpr std::array kSpecials = {"nan", "inf", "-inf"};
unsigned SpecialsIn(double least, double most) {
  return (std::isnan(most) ? 1U : 0U) | (most == INFINITY ? 2U : 0U) |
         (least == -INFINITY ? 4U : 0U);
}

// Masks hold infinities on purpose. So one counts only where it arises without being written out.
unsigned NewSpecials(const std::vector<TensorRange>& ranges, const TensorRange& range) {
  if (range.is_input && range.most <= 0) return 0;
  unsigned given = 0;
  for (const size_t operand : range.operands)
    given |= SpecialsIn(ranges.at(operand).least, ranges.at(operand).most);
  for (const double number : range.numbers) given |= SpecialsIn(number, number);
  return SpecialsIn(range.least, range.most) & ~given;
}

class Summary {
 public:
  Summary(const std::vector<Subject>& subjects, const std::vector<Instance>& instances,
          const Names& names, Predictor& predictor)
      : subjects_(subjects), instances_(instances), names_(names), predictor_(predictor) {}

  absl::Status AddLayers(Audit& audit) {
    for (const int i : std::views::keys(names_)) {
      const Subject& subject = subjects_[instances_[i].graph];
      std::map<std::string, std::vector<size_t>> products;
      std::vector<std::string> order;
      for (size_t p = 0; p < subject.products().size(); ++p) {
        const std::string name = NameOf(i, subject.products()[p].entry.layer);
        if (!products.contains(name)) order.push_back(name);
        products[name].push_back(p);
      }
      for (const std::string& name : order) {
        if (!sums_.contains(name)) audit.layers.push_back({name});
        GO_RETURN_IF_ERROR(Add(instances_[i], products[name], sums_[name]));
      }
      for (const auto& [layer, reason] : subject.left_out())
        audit.left_out.try_emplace(NameOf(i, layer), reason);
    }
    for (Audit::Layer& layer : audit.layers) Fill(layer, sums_.at(layer.name));
    return absl::OkStatus();
  }

  absl::StatusOr<double> WholeSeconds(size_t recipe, const std::set<std::string>& skipped) {
    double total = 0;
    for (const int i : std::views::keys(names_)) {
      const Instance& instance = instances_[i];
      const Subject& subject = subjects_[instance.graph];
      std::set<std::string> layers;
      for (const Subject::Product& product : subject.products()) {
        if (!skipped.contains(NameOf(i, product.entry.layer))) layers.insert(product.entry.layer);
      }
      GO_ASSIGN_OR_RETURN(Excerpt whole,
                          subject.Whole(layers, layers.empty() ? kPlain : recipe, instance.sizes));
      GO_ASSIGN_OR_RETURN(const double seconds, predictor_.Seconds(std::move(whole)));
      total += seconds * static_cast<double>(instance.calls);
    }
    return total;
  }

  absl::StatusOr<double> LayersSeconds(size_t recipe, const std::set<std::string>& skipped) const {
    double total = 0;
    for (const auto& [name, sum] : sums_)
      total += sum.time.seconds[skipped.contains(name) ? kPlain : recipe];
    return total;
  }

 private:
  struct Time {
    double calls = 0;
    std::array<double, kNumRecipes + 1> seconds = {};

    double PerCall(size_t recipe) const { return seconds[recipe] / std::max(calls, 1.0); }
  };
  struct ProductSum {
    const Subject::Product* first = nullptr;
    Readings readings = {};
    Time time = {};
  };
  struct LayerSum {
    std::map<Fp8Report::Role, ProductSum> products;
    Time time;
  };

  std::string NameOf(int instance, const std::string& layer) const {
    const auto& names = names_.at(instance);
    return names.contains(layer) ? names.at(layer) : layer;
  }

  absl::Status AddTime(const Instance& instance, const std::vector<ValueId>& products, Time& time) {
    const auto calls = static_cast<double>(instance.calls);
    time.calls += calls;
    for (size_t recipe = 0; recipe <= kPlain; ++recipe) {
      GO_ASSIGN_OR_RETURN(Excerpt part,
                          subjects_[instance.graph].ToTime(products, recipe, instance.sizes));
      GO_ASSIGN_OR_RETURN(const double seconds, predictor_.Seconds(std::move(part)));
      time.seconds[recipe] += seconds * calls;
    }
    return absl::OkStatus();
  }

  absl::Status Add(const Instance& instance, const std::vector<size_t>& products, LayerSum& layer) {
    std::vector<ValueId> all;
    std::map<Fp8Report::Role, std::vector<ValueId>> by_role;
    for (const size_t p : products) {
      const Subject::Product& product = subjects_[instance.graph].products()[p];
      all.push_back(product.result);
      by_role[product.entry.role].push_back(product.result);
      ProductSum& sum = layer.products[product.entry.role];
      if (sum.first == nullptr) sum.first = &product;
      for (size_t recipe = 0; recipe < kNumRecipes; ++recipe) {
        Reading reading = instance.readings[p][recipe];
        if (product.parts != sum.first->parts) std::swap(reading.operands[0], reading.operands[1]);
        sum.readings[recipe].Join(reading);
      }
    }
    for (const auto& [role, results] : by_role)
      GO_RETURN_IF_ERROR(AddTime(instance, results, layer.products[role].time));
    return AddTime(instance, all, layer.time);
  }

  static void Fill(Audit::Layer& layer, const LayerSum& sums) {
    layer.plain_seconds = sums.time.PerCall(kPlain);
    for (size_t recipe = 0; recipe < kNumRecipes; ++recipe)
      layer.seconds.push_back(sums.time.PerCall(recipe));
    for (const auto& [role, sum] : sums.products) {
      Audit::Product product{role, sum.first->entry.source, sum.time.PerCall(kPlain)};
      for (size_t recipe = 0; recipe < kNumRecipes; ++recipe) {
        const Reading& reading = sum.readings[recipe];
        Audit::Outcome outcome{reading.error, reading.norm_error, {}, sum.time.PerCall(recipe)};
        for (size_t side = 0; side < outcome.operands.size(); ++side) {
          const Reading::Counts& counts = reading.operands[side];
          const double all = std::max(counts.nonzero, 1.0);
          outcome.operands[side] = {sum.first->parts[side], counts.underflowed / all,
                                    counts.saturated / all};
        }
        product.outcomes.push_back(std::move(outcome));
      }
      layer.products.push_back(std::move(product));
    }
  }

  const std::vector<Subject>& subjects_;
  const std::vector<Instance>& instances_;
  const Names& names_;
  Predictor& predictor_;
  std::map<std::string, LayerSum> sums_;
};

absl::Status AddTotals(Audit& audit, const Timing& seconds) {
  GO_ASSIGN_OR_RETURN(audit.plain_seconds, seconds(kPlain, {}));
  audit.seconds.resize(kNumRecipes);
  for (size_t recipe = 0; recipe < kNumRecipes; ++recipe) {
    GO_ASSIGN_OR_RETURN(audit.seconds[recipe], seconds(recipe, {}));
  }
  GO_ASSIGN_OR_RETURN(audit.advice, Advise(audit, seconds));
  return absl::OkStatus();
}

}  // namespace
}  // namespace audit

double Audit::Layer::Error(size_t recipe) const {
  double worst = 0;
  for (const Product& product : products)
    worst = std::max(worst, product.outcomes[recipe].error.value_or(0));
  return worst;
}

struct Auditor::State {
  State(const Registry& rules, AuditOptions given)
      : registry(rules),
        options(std::move(given)),
        meter(registry, options.run),
        predictor(registry, options) {}

  Registry registry;
  AuditOptions options;
  audit::Meter meter;
  audit::Predictor predictor;
  std::vector<audit::Subject> subjects;
  std::vector<audit::Instance> instances;
  // The first of each instance, as they came.
  std::vector<std::pair<int, Audit::NonFinite>> non_finite;
};

Auditor::Auditor(const Registry& registry, AuditOptions options)
    : state_(std::make_unique<State>(registry, std::move(options))) {}
Auditor::~Auditor() = default;

absl::StatusOr<int> Auditor::AddGraph(const Graph& graph, const Fp8Host* host,
                                      const std::vector<ValueId>& known) {
  GO_ASSIGN_OR_RETURN(audit::Subject subject,
                      audit::Subject::Make(graph, state_->options.fp8, host, known));
  state_->subjects.push_back(std::move(subject));
  return static_cast<int>(state_->subjects.size()) - 1;
}

std::vector<Auditor::Probe> Auditor::probes(int graph) const {
  std::vector<Probe> probes;
  for (const audit::Subject::Product& product : state_->subjects.at(graph).products())
    probes.push_back({product.result, product.operands});
  return probes;
}

std::vector<std::string> Auditor::layers(int graph) const {
  const audit::Subject& subject = state_->subjects.at(graph);
  std::set<std::string> layers;
  for (const audit::Subject::Product& product : subject.products())
    layers.insert(product.entry.layer);
  for (const auto& [layer, reason] : subject.left_out()) layers.insert(layer);
  return {layers.begin(), layers.end()};
}

int Auditor::AddInstance(int graph) {
  const size_t products = state_->subjects.at(graph).products().size();
  state_->instances.push_back({graph, std::vector<audit::Readings>(products)});
  return static_cast<int>(state_->instances.size()) - 1;
}

void Auditor::CountCall(int instance, const SizeBindings& sizes, int64_t number) {
  ++state_->instances.at(instance).calls;
  state_->instances[instance].sizes = sizes;
  state_->instances[instance].number = number;
}

absl::Status Auditor::Measure(int instance, size_t probe, const SizeBindings& sizes,
                              const std::vector<Tensor>& operands) {
  audit::Instance& measured = state_->instances.at(instance);
  const audit::Subject& subject = state_->subjects[measured.graph];
  const audit::Subject::Product& product = subject.products().at(probe);
  for (size_t recipe = 0; recipe < audit::kNumRecipes; ++recipe) {
    GO_ASSIGN_OR_RETURN(std::optional<audit::Excerpt> both,
                        subject.ToMeasure(product, recipe, sizes));
    if (!both) continue;
    TensorMap inputs;
    for (size_t i = 0; i < both->sources.size(); ++i) {
      const auto found = std::ranges::find(product.operands, both->sources[i]);
      inputs[both->graph.inputs()[i].name] = operands.at(found - product.operands.begin());
    }
    GO_ASSIGN_OR_RETURN(const audit::Reading reading,
                        At(state_->meter.Read(*std::move(both), inputs), product.entry.node));
    measured.readings[probe][recipe].Join(reading);
  }
  return absl::OkStatus();
}

void Auditor::NoteRanges(int instance, const std::vector<TensorRange>& ranges) {
  audit::Instance& seen = state_->instances.at(instance);
  for (size_t i = 0; i < ranges.size() && seen.was_finite; ++i) {
    const unsigned found = audit::NewSpecials(ranges, ranges[i]);
    if (found == 0) continue;
    seen.was_finite = false;
    state_->non_finite.emplace_back(
        instance, Audit::NonFinite{ranges[i].name, ranges[i].source,
                                   audit::kSpecials[std::countr_zero(found)], seen.number});
  }
}

absl::StatusOr<Audit> Auditor::Finish(const Names& names, double tolerance) {
  Audit result;
  for (size_t recipe = 0; recipe < audit::kNumRecipes; ++recipe)
    result.recipes.push_back(ToString(static_cast<Fp8Options::Recipe>(recipe)));
  result.asked = static_cast<size_t>(state_->options.fp8.recipe);
  result.tolerance = tolerance;
  for (const int instance : std::views::keys(names))
    result.calls = std::max(result.calls, state_->instances.at(instance).number);
  for (const auto& [instance, found] : state_->non_finite) {
    if (!result.non_finite && names.contains(instance)) result.non_finite = found;
  }
  audit::Summary summary(state_->subjects, state_->instances, names, state_->predictor);
  GO_RETURN_IF_ERROR(summary.AddLayers(result));
  const absl::Status whole =
      audit::AddTotals(result, std::bind_front(&audit::Summary::WholeSeconds, &summary));
  if (whole.ok()) return result;
  result.notes.push_back(
      Cat("the totals are of the layers alone, since the rest has no plan: ", whole.message()));
  GO_RETURN_IF_ERROR(
      audit::AddTotals(result, std::bind_front(&audit::Summary::LayersSeconds, &summary)));
  return result;
}

}  // namespace graphopt
