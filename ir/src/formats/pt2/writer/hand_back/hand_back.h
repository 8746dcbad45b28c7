// The program that a graph was read from, changed only where the graph was improved.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graphopt/ir/graph.h"
#include "ir/internal/formats/pt2_convention.h"

namespace graphopt::pt2 {

// Gives the program's JSON, whose weights are the graph's. Nothing if there is no such program, or
// if it cannot take the changes. `notes` get what a user should know of either.
std::optional<std::string> HandBack(const Graph& graph, const Convention& convention,
                                    std::vector<std::string>& notes);

}  // namespace graphopt::pt2
