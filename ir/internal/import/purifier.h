// Turns a program with views and in-place writes into a pure graph.
#pragma once

#include <vector>

#include "graphopt/ir/graph.h"
#include "ir/internal/support/status.h"

namespace graphopt {

// A tensor of the impure program is a storage, or a view of another tensor. A storage holds one
// graph value at a time. Reading a view replays its ops on that value, and writing undoes them.
class Purifier {
 public:
  using TensorId = Id<struct ImpureTensorTag>;

  explicit Purifier(Graph& graph) : graph_(graph) {}

  // A tensor with a storage of its own.
  TensorId AddStorage(ValueId value);
  // `value` must be a result of a view, a bitcast, a cast or dropout that changes nothing, or an
  // index by one 0-D tensor, of Read(parent).
  TensorId AddView(TensorId parent, ValueId value);

  // The tensor whose storage this one views.
  TensorId Root(TensorId tensor) const { return tensors_[tensor.index].root; }
  bool WasWritten(TensorId tensor) const { return tensors_[Root(tensor).index].version > 0; }
  // The first value of each view on the way from the root to the tensor, but for casts and
  // dropouts.
  std::vector<ValueId> Recipes(TensorId tensor) const;
  // The row-major index in the root of the first element of a tensor that has one.
  absl::StatusOr<int64_t> FirstElement(TensorId tensor) const;

  absl::StatusOr<ValueId> Read(TensorId tensor);
  // `value` has the tensor's type.
  absl::Status Write(TensorId tensor, ValueId value);

 private:
  struct ImpureTensor {
    TensorId root;
    TensorId parent;
    // As of `version`. A root's version counts the writes to its storage.
    ValueId value;
    int version = 0;
    // The first value of a view, whose producer says how to take it.
    ValueId recipe;
  };

  absl::StatusOr<ValueId> WriteIntoParent(ValueId recipe, ValueId parent, ValueId value);
  absl::StatusOr<ValueId> WriteIntoSymbolic(ValueId recipe, ValueId parent, ValueId value);

  Graph& graph_;
  std::vector<ImpureTensor> tensors_;
};

// Whether the node can be among a tensor's Recipes().
bool IsViewRecipe(const Graph& graph, NodeId node);

// Adds to `graph` the node that computes `value` in `from`, with other arguments.
absl::StatusOr<ValueId> AddLike(Graph& graph, const Graph& from, ValueId value, Args args);

}  // namespace graphopt
