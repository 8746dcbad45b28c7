// Symbolic sizes. An integer in a shape, a list of strides or an argument may stand for an
// expression over symbols, such as 2*batch + 1. Equal expressions have equal integers, so == on
// them means "provably equal". Of all other arithmetic, only Product() knows about them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "graphopt/ir/graph.h"

namespace graphopt {

struct Symbol {
  std::string name;
  int64_t min = 0;
  int64_t max = INT64_MAX;  // for no bound
  int64_t example = 2;      // the size at which the graph was recorded

  auto operator<=>(const Symbol&) const = default;
};

// The size that stands for a symbol, in every graph and thread until the process ends. The sizes of
// a graph that was loaded or parsed last only while some graph has their symbols.
absl::StatusOr<int64_t> SizeOf(const Symbol& symbol);

bool IsSymbolic(int64_t size);
bool IsSymbolic(const Ints& sizes);
// Whether an integer, or an item of a list of them, is.
bool IsSymbolicArg(const Arg& arg);

// The symbols of a graph, by name.
std::vector<Symbol> SymbolsOf(const Graph& graph);

// A value for each symbol, by name.
using SizeBindings = std::map<std::string, int64_t, std::less<>>;

// The values that the shapes of `inputs` give the symbols. Those of other inputs keep their
// examples. Refuses a shape that does not fit, or is out of range.
absl::StatusOr<SizeBindings> BindSizes(const Graph& graph, const TensorMap& inputs);

// A copy with plain sizes, which shares the weights. Symbols without a value take their examples.
absl::StatusOr<Graph> Specialize(const Graph& graph, const SizeBindings& bindings = {});

}  // namespace graphopt
