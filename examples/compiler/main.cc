// Checks the compiler's rules, builds a gated MLP, optimizes it and runs it on the CPU. Fails
// unless the result is what the original graph gives on the reference device.
#include <cstdlib>
#include <iostream>
#include <string>
#include <utility>

#include "graphopt/ir/io.h"
#include "graphopt/patterns/optimize.h"
#include "graphopt/runtime/executable.h"
#include "graphopt/runtime/rule_check.h"
#include "graphopt/runtime/verify.h"
#include "swiglu.h"

namespace {

using graphopt::Device;
using graphopt::Graph;
using graphopt::Registry;
using graphopt::ValueId;

void Require(bool condition, const std::string& complaint) {
  if (condition) return;
  std::cerr << "error: " << complaint << "\n";
  std::exit(1);
}

template <typename T>
T OrExit(absl::StatusOr<T> result) {
  Require(result.ok(), result.status().ToString());
  return *std::move(result);
}

Graph BuildMlp(const Registry& registry) {
  constexpr auto kF32 = graphopt::DType::kF32;
  Graph graph(registry.ops());
  const ValueId x = OrExit(graph.AddInput("x", {kF32, {8, 32}}));
  const ValueId w_gate = OrExit(graph.AddInput("w_gate", {kF32, {32, 64}}));
  const ValueId w_up = OrExit(graph.AddInput("w_up", {kF32, {32, 64}}));
  const ValueId gate = OrExit(graph.Add("silu", {OrExit(graph.Add("mm", {x, w_gate}))}));
  const ValueId up = OrExit(graph.Add("mm", {x, w_up}));
  graph.AddOutput({OrExit(graph.Add("mul", {up, gate}))});
  return graph;
}

graphopt::Tensor Run(const Graph& graph, const Registry& registry, Device device) {
  auto executable = OrExit(graphopt::Executable::Compile(graph, registry, {.device = device}));
  return OrExit(executable.Run(graphopt::RandomInputs(graph, 0))).at("output_0");
}

}  // namespace

int main() {
  const Registry registry = OrExit(acme::MakeRegistry());
  for (const char* rule : {"acme.fuse", "acme.lower"}) {
    const graphopt::RuleCheck check = OrExit(graphopt::CheckRule(registry, rule));
    std::cout << rule << ": " << check.summary << "\n";
    Require(check.ok(), "the rule failed its check\n" + check.counterexample);
  }

  const Graph original = BuildMlp(registry);
  Graph optimized = original;
  const graphopt::Report report = OrExit(graphopt::Optimize(optimized, registry));
  std::cout << graphopt::PrintGraph(optimized);
  Require(report.rules.contains("acme.fuse"), "acme.fuse did not fire");

  // Some tens of f32 roundings, for sums of 32 terms.
  constexpr double kTolerance = 1e-5;
  const double error = graphopt::RelativeError(Run(optimized, registry, Device::kCpu),
                                               Run(original, registry, Device::kReference));
  std::cout << "relative error on the cpu: " << error << "\n";
  Require(error <= kTolerance, "the result differs from the reference");
  return 0;
}
