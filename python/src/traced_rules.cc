// Rules that call back into Python, for graphopt.pattern_matcher.
#include <memory>

#include "ir/internal/ops/declared.h"
#include "patterns/internal/rule.h"
#include "patterns/internal/traced_rule.h"
#include "python/src/views.h"

namespace graphopt::python {
namespace {

// The names of the built-in rules that begin to run in this phase.
std::vector<std::string> RulesFirstIn(Phase phase) {
  static const auto* const kRules = new auto(Registry::Builtin().rules());
  std::vector<std::string> names;
  for (const RuleInfo& rule : *kRules) {
    if (std::ranges::min(rule.phases) == phase) names.push_back(rule.name);
  }
  return names;
}

// Python may keep it beyond the callback, when it refuses to be read.
class LiveMatch : public View {
 public:
  LiveMatch(const Match& match, Match* building) : match_(&match), building_(building) {
    graph_ = &match.graph();
  }

  void Close() { graph_ = nullptr; }
  const Match& match() const { return graph(), *match_; }
  Match& building() const {
    if (graph(); building_ == nullptr) throw Failure(Invalid("a check cannot add nodes"));
    return *building_;
  }

 private:
  const Match* match_;
  Match* building_;
};

// A Python function that any thread may copy, call and drop.
class Callback {
 public:
  explicit Callback(nb::object function)
      : function_(new nb::object(std::move(function)), [](nb::object* held) {
          const nb::gil_scoped_acquire gil;
          delete held;
        }) {}

  // Its exception passes through the rewriter, which has not yet edited the graph for a check.
  template <typename Result>
  Result Call(const Match& match, Match* building) const {
    const nb::gil_scoped_acquire gil;
    const nb::object live = nb::cast(LiveMatch(match, building));
    const std::unique_ptr<LiveMatch, void (*)(LiveMatch*)> closer(
        nb::cast<LiveMatch*>(live), [](LiveMatch* open) { open->Close(); });
    return nb::cast<Result>((*function_)(live));
  }

 private:
  std::shared_ptr<nb::object> function_;
};

// `build` gives the roots' new values, and why it cannot, or an empty text.
Registry WithTracedRule(Registry registry, const std::string& name, const std::string& numerics,
                        const std::string& pattern, nb::object check, nb::object build) {
  TracedRule rule{name, Choose("numerics", numerics, Numerics::kLossy), true, pattern, {}, {}};
  rule.check = [callback = Callback(std::move(check))](const Match& match) {
    return callback.Call<bool>(match, nullptr);
  };
  rule.build = [callback = Callback(std::move(build))](
                   Match& match) -> absl::StatusOr<std::vector<ValueId>> {
    const auto [ids, refusal] = callback.Call<std::pair<Ids, std::string>>(match, &match);
    if (!refusal.empty()) return Invalid(refusal);
    return LiveMatch(match, nullptr).Values(ids);
  };
  OrThrow(AddTracedRule(registry, rule));
  return registry;
}

void BindMatch(nb::module_& module) {
  nb::class_<LiveMatch, View>(module, "LiveMatch")
      .def("bound", [](const LiveMatch& self,
                       const std::string& name) { return Encode(name, self.match()[name]); })
      .def("matched", [](const LiveMatch& self) { return IdsOf(self.match().nodes()); })
      .def("depends_on",
           [](const LiveMatch& self, uint32_t value, uint32_t source) {
             return self.match().DependsOn(self.Value(value), self.Value(source));
           })
      .def("explain",
           [](const LiveMatch& self, const std::string& reason) { self.match().Explain(reason); })
      .def("inline", [](const LiveMatch& self, const View& function, const Ids& values,
                        const Ids& arguments) {
        return IdsOf(OrThrow(Inline(function.graph(), function.Values(values),
                                    self.Values(arguments), self.building())));
      });
}

}  // namespace

void BindTracedRules(nb::module_& module) {
  BindViews(module);
  BindMatch(module);
  BindMirrors(module);
  module.def("builtin_rules", [](const std::string& phase) {
    return RulesFirstIn(Choose("phase", phase, Phase::kLower));
  });
  module.def("with_traced_rule", &WithTracedRule);
  module.def("with_op", [](Registry registry, const std::string& schema) {
    OrThrow(Declare(RegistryContents::Of(registry).ops, OrThrow(SpecOfSchema(schema))));
    return registry;
  });
}

}  // namespace graphopt::python
