// Which products of a graph belong to which linear layer, and as which of its three.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "patterns/internal/fp8_products.h"
#include "patterns/src/fp8/products.h"
#include "patterns/src/fp8/provenance.h"

namespace graphopt::fp8 {

struct Site {
  MatrixProduct product;
  // Empty if it belongs to no layer. The product then has an obstacle.
  std::string layer = {};
  Fp8Report::Role role = Fp8Report::Role::kForward;
  // What each operand is to the layer: "input", "weight" or "grad".
  std::string a_is = {};
  std::string b_is = {};
};

// The weight's qualified name without ".weight", or the name of a plain input.
std::string LayerName(const Input& weight);

// The value behind casts and views, which autocast and packed projections put on a weight.
ValueId Uncovered(const Graph& graph, ValueId value);

// Every product, in the graph's order. Without a host, the graph is the whole program.
std::vector<Site> FindLayers(const Graph& graph, const std::vector<Provenance>& provenance,
                             const Fp8Host* host);

// filter.cc

using Choices = std::map<std::string, Fp8Choice>;    // by layer
using Reasons = std::map<std::string, std::string>;  // by layer

absl::StatusOr<Choices> ChooseByGlobs(const Graph& graph, const Fp8Options& options,
                                      const std::vector<Site>& sites);

// Gives an obstacle to the products of each layer that has an objection, or is delicate and not
// named.
void LeaveOut(const Choices& choices, const Reasons& delicate, std::vector<Site>& sites);

// delicate_layers.cc

// The layers whose model wants more precision than FP8 has.
Reasons FindDelicateLayers(const Graph& graph, const std::vector<Provenance>& provenance,
                           const std::vector<Site>& sites, const Fp8Host& host);

}  // namespace graphopt::fp8
