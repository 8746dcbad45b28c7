// Families of graphs, of any size, that stress the rewriter in different ways.
#pragma once

#include <cstdint>
#include <string>

#include "graphopt/ir/graph.h"

namespace graphopt::bench {

struct StressGraph {
  Graph graph;
  // How often fp8.delayed_amax must fire.
  int64_t delayed_sites = 0;
};

// Blocks of 26 nodes: a delayed-scaling cast with its amax, a dynamic look-alike, a pair of
// transposes, a cast round trip and inert pointwise ops.
StressGraph Chain(int64_t nodes);

// One value with that many users, in four times as many nodes. Half of them are equal amaxes, which
// merge. The others are casts that could each fuse with that amax, and only the last may.
StressGraph FanOut(int64_t users);

// A scale at the end of a long chain feeds every site, at half of them through a node of the site's
// own. The scaled tensors form two more chains, which come first, so order decides nothing and a
// search from either end is long. The scale depends on all of one chain and on none of the other.
StressGraph FarScale(int64_t nodes);

// Layers of x + f(x), so the number of paths doubles with each. Every layer is a site, whose scale
// comes from the amax of the layer before.
StressGraph Residual(int64_t nodes);

// Every amax and its user come before the one scale, so each rewrite puts nodes just behind it.
StressGraph OnePoint(int64_t nodes);

// Rules that follow paths of Chain() from their roots, and differ from it only at their far ends.
std::string RulesThatMiss(int count);

}  // namespace graphopt::bench
