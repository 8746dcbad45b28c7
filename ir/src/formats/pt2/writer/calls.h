// Turns the nodes of a graph into the calls that PyTorch has for them.
#pragma once

#include "absl/functional/function_ref.h"
#include "graphopt/ir/graph.h"
#include "ir/src/formats/pt2/writer/bindings.h"

namespace graphopt::pt2 {

// False for the ops of graphopt's own that PyTorch has no form of.
bool CanWrite(const Graph& graph, NodeId node);

// In each of these, `args` are the node's, with the program's tensors for its values. They give a
// tensor for each result that has a use.
TensorIds WriteNode(Program& program, const Graph& graph, NodeId node, Args args);

// The same for a view whose results must share memory with its operand. That has the strides with
// which the view was recorded.
absl::StatusOr<TensorIds> WriteView(Program& program, const Graph& graph, NodeId node, Args args);

// Calls the ATen op of the node's own name.
TensorIds WriteAtenCall(Program& program, const Graph& graph, NodeId node, Args args);

// Format versions 1 and 2 do not record which tensors an unknown op got as aliases, and which as
// copies. Refuses such a graph if that could change a result.
absl::Status CheckThatSharingIsKnown(const Graph& graph);

// Gives a tensor for each result of a graphopt.opaque node. May bind other values to copies.
absl::StatusOr<TensorIds> WriteUnknownCall(Program& program, const Graph& graph, NodeId node,
                                           Bindings& bindings);

// Says whether the call may write the tensor itself, which is to become that result of the node. If
// not, it gets a copy.
using MayOverwrite = absl::FunctionRef<bool(TensorId, ValueId)>;
// Calls a declared op in place, with the layouts that the node has. Gives a tensor for each result.
absl::StatusOr<TensorIds> WriteDeclaredCall(Program& program, const Graph& graph, NodeId node,
                                            Args args, MayOverwrite may_overwrite);

inline bool IsUsed(const Graph& graph, NodeId node, int result) {
  return result < graph.num_results(node) && graph.num_uses(graph.result(node, result)) > 0;
}

}  // namespace graphopt::pt2
