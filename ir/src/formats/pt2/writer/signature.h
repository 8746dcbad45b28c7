// Where a program meets its caller: inputs, outputs and write-backs.
#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "graphopt/ir/graph.h"
#include "ir/internal/formats/pt2_convention.h"
#include "ir/src/formats/pt2/writer/bindings.h"

namespace graphopt::pt2 {

class Signature {
 public:
  // Declares the inputs in `program`.
  Signature(Program& program, const Graph& graph, const Convention& convention);

  // A default id for a fixed input.
  TensorId input(int index) const { return inputs_[index]; }

  // `arg` is the input as an argument.
  std::string InputSpec(int index, const std::string& arg) const;

  // Comes after every node. Gives the "graph_module" of model.json.
  std::string Finish(const Bindings& tensors);

 private:
  struct Write {
    int input;
    ValueId value;
    TensorId source;  // none if the input holds the value already
  };

  void DeclareInput(int index);
  std::vector<Write> PlanWrites(const Bindings& tensors);
  TensorId DeliverOutput(int index, const Output& output, TensorId tensor);
  TensorId Mutate(const Write& write);
  void Return(const Convention::OutputTraits& traits, const Arg& arg);
  std::string CallGraphJson() const;

  Program& program_;
  const Graph& graph_;
  const Convention& convention_;
  std::vector<std::string> names_;
  TensorIds inputs_;
  // By tensor, owner and strides, so that an output that is repeated is one object.
  std::map<std::tuple<TensorId, int, Ints>, TensorId> delivered_;
  std::vector<Argument> outputs_;
  std::vector<std::string> output_specs_;
};

}  // namespace graphopt::pt2
