// Which products of a graph belong to which linear layer, and as which of its three.
#pragma once

#include <string>
#include <vector>

#include "graphopt/patterns/fp8.h"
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

// Every product, in the graph's order. The graph has no repeated nodes.
std::vector<Site> FindLayers(const Graph& graph, const std::vector<Provenance>& provenance);

// filter.cc

// Gives an obstacle to the products of the layers that the options leave out.
absl::Status FilterLayers(const Graph& graph, const Fp8Options& options, std::vector<Site>& sites);

}  // namespace graphopt::fp8
