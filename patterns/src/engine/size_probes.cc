#include "patterns/src/engine/size_probes.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "graphopt/ir/sizes.h"
#include "ir/internal/core/graph_internals.h"
#include "ir/internal/sizes/size_expr.h"
#include "ir/internal/support/status.h"

namespace graphopt {
namespace {

// A bound fails at an end of a range, a comparison of two symbols at opposite ends, and a test of
// divisibility at one of two neighbours.
std::vector<SizeBindings> ProbesOf(const std::vector<Symbol>& symbols) {
  // Beyond any 32-bit index; and a size of which the product of three does not overflow.
  constexpr int64_t kFarAlone = (int64_t{1} << 32) + 1;
  constexpr int64_t kFarTogether = int64_t{1} << 20;
  SizeBindings examples;
  SizeBindings lows;
  SizeBindings highs;
  for (const auto& [name, min, max, example] : symbols) {
    examples[name] = example;
    lows[name] = min;
    highs[name] = std::min(max, std::max(example, kFarTogether));
  }
  std::vector<SizeBindings> probes = {examples, lows, highs};
  for (const auto& [name, min, max, example] : symbols) {
    const int64_t next = example < max ? example + 1 : example;
    for (const int64_t size : {min, example - 1, next, max == INT64_MAX ? kFarAlone : max})
      probes.emplace_back(examples)[name] = std::clamp(size, min, max);
    probes.emplace_back(lows)[name] = highs[name];
    probes.emplace_back(highs)[name] = min;
  }
  return probes;
}

// Puts numbers in the place of symbolic sizes while it lives. Every id and reference stays valid.
class PlainSizes {
 public:
  PlainSizes(Graph& graph, std::span<Arg> bindings) {
    for (TensorType& type : GraphInternals::TypesOf(graph)) {
      if (IsSymbolic(type.shape)) shapes_.emplace_back(&type.shape, type.shape);
    }
    const auto note = [&](Arg& arg) {
      if (IsSymbolicArg(arg)) args_.emplace_back(&arg, arg);
    };
    std::ranges::for_each(GraphInternals::ConstantsOf(graph), note);
    std::ranges::for_each(bindings, note);
  }
  PlainSizes(const PlainSizes&) = delete;
  PlainSizes& operator=(const PlainSizes&) = delete;
  ~PlainSizes() {
    for (auto& [place, shape] : shapes_) *place = std::move(shape);
    for (auto& [place, arg] : args_) *place = std::move(arg);
  }

  void Set(const SizeBindings& sizes) {
    for (const auto& [place, shape] : shapes_) *place = Evaluate(shape, sizes);
    for (const auto& [place, arg] : args_) *place = EvaluateArg(arg, sizes);
  }

 private:
  std::vector<std::pair<Ints*, Ints>> shapes_;
  std::vector<std::pair<Arg*, Arg>> args_;
};

}  // namespace

std::optional<std::string> SizesWhereFalse(Graph& graph, std::span<Arg> bindings,
                                           absl::FunctionRef<bool()> holds) {
  if (!HasSymbolicSizes(graph)) return holds() ? std::nullopt : std::optional<std::string>("");
  PlainSizes plain(graph, bindings);
  for (const SizeBindings& sizes : ProbesOf(SymbolsOf(graph))) {
    plain.Set(sizes);
    if (holds()) continue;
    std::vector<std::string> parts;
    for (const auto& [name, size] : sizes) parts.push_back(Cat(name, " = ", size));
    return Join(parts);
  }
  return std::nullopt;
}

}  // namespace graphopt
