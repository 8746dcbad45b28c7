// The FP8 recipes for a host that has its own copy of the graph, and keeps the delayed state.
#pragma once

#include <array>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "graphopt/patterns/fp8.h"

namespace graphopt {

// What the user has said of a layer.
struct Fp8Choice {
  std::string objection = {};  // why it is to be left out
  // It was asked for by its own name, so it is converted even if it looks like a router.
  bool named = false;
};

// Whether a glob names what it matches, as "*.router" does, and "blocks.*" does not.
bool SpellsALayer(const std::string& glob);

struct Fp8Products {
  // A cast under delayed scaling. The hint is a new input, and both are an f32 without dims.
  struct HintedCast {
    std::string layer;
    std::string part;  // "input", "weight" or "grad"
    ValueId hint;
    ValueId amax;
  };

  Fp8Report report;
  // For each converted product, in the report's order: its result, and what is to replace that.
  std::vector<std::pair<ValueId, ValueId>> replacements;
  std::vector<HintedCast> casts;
  // In that order too: which part of its layer each operand is.
  std::vector<std::array<std::string, 2>> parts = {};
  // For each parameter in a product that belongs to no layer, such as a bmm by a stack of experts:
  // the name that its layer would have, and why it is skipped.
  std::vector<std::pair<std::string, std::string>> unclaimed = {};
};

// What a host knows of the program of which its graph is a piece.
struct Fp8Host {
  // By the names of inputs, in place of the options' globs. A plain input can be a weight only if
  // it is among them, and only on the right of a product.
  std::map<std::string, Fp8Choice> choices = {};
  bool hinted = false;  // whether it gives delayed scaling hints
  bool is_16_bit_model = false;
  bool picks_later = false;  // whether what follows the graph may pick by its outputs
};

// Only adds to the graph.
absl::StatusOr<Fp8Products> AddFp8Products(Graph& graph, const Fp8Options& options,
                                           const Fp8Host& host);
// The same for a whole program, whose layers the options' globs choose.
absl::StatusOr<Fp8Products> AddFp8Products(Graph& graph, const Fp8Options& options, bool hinted);

// Gives the new hints and histories of any number of casts, a row for each. It takes the old ones,
// this step's amaxes, and the largest numbers of their formats.
absl::StatusOr<Graph> Fp8HistoryStep(const Fp8Options& options);

}  // namespace graphopt
