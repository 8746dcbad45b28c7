// What PyTorch's callers see of a program beyond its values. It travels in Graph::metadata, under
// keys that begin with "torch.", from the .pt2 reader through any format to the .pt2 writer.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "graphopt/ir/graph.h"

namespace graphopt {

struct Convention {
  struct InputTraits {
    std::string device;
    bool requires_grad = false;
    // The first input that is the same tensor, which is this one unless weights are tied.
    int tied_to = 0;
  };
  struct OutputTraits {
    std::string device;
    std::string kind;        // "user_output", or one of a joint graph, such as "loss_output"
    std::string target;      // what a gradient is for
    bool is_number = false;  // a Python scalar, even if the graph has a tensor for it
    // An input, or else the first output, whose memory it shares in the exported program.
    std::optional<int> shared_input;
    int shared_output = 0;
  };

  // How the flat inputs and outputs nest in Python, as pytree's JSON.
  std::string in_spec;
  std::string out_spec;
  std::vector<std::string> forward_arg_names;
  bool flat = false;  // the graph says nothing of its inputs, so each is an argument
  // The fields of the named tuples in the specs, by type.
  std::vector<std::pair<std::string, std::vector<std::string>>> named_tuples;
  std::string device;  // where the program computes: "cpu" or "cuda:0"
  // The module's meta["custom"] as JSON, or empty. It holds the FP8 recipe, for state files.
  std::string custom;
  std::vector<InputTraits> inputs;
  std::vector<OutputTraits> outputs;
};

// Stores what is neither a default nor empty. There are traits for each input and output.
void KeepConvention(const Convention& convention, Graph& graph);

// A graph that came from elsewhere takes its inputs by position and returns a flat tuple, on the
// CPU. Fails if the metadata does not fit the graph.
absl::StatusOr<Convention> ConventionOf(const Graph& graph);

// Whether it has parameters, and none of them requires a gradient.
bool IsFrozen(const Graph& graph);

}  // namespace graphopt
