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

// Every product, in the graph's order. The graph has no repeated nodes.
std::vector<Site> FindLayers(const Graph& graph, const std::vector<Provenance>& provenance);

}  // namespace graphopt::fp8
