// What a check or a function sees of a match.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "graphopt/ir/graph.h"

namespace graphopt {

// Valid only during the call that receives it.
class Match {
 public:
  virtual ~Match() = default;

  virtual const Graph& graph() const = 0;
  // What the pattern bound to a name. None if it bound nothing, or has no such name.
  virtual const Arg& operator[](std::string_view name) const = 0;
  // The same for a name that is bound to a tensor.
  ValueId value(std::string_view name) const { return (*this)[name].value(); }
  const TensorType& type(std::string_view name) const { return graph().type(value(name)); }
  // Every node that the pattern matched, its roots included.
  virtual std::span<const NodeId> nodes() const = 0;

  // Whether `value` is `source` or is computed from it, at any distance.
  virtual bool DependsOn(ValueId value, ValueId source) const = 0;

  // Whether someone will read Explain(), so that its text is worth building.
  virtual bool explaining() const = 0;
  // Says why the check in progress gives the answer that it does.
  virtual void Explain(std::string reason) const = 0;

  // Adds a node to the replacement, and gives its result or the list of its results. If the
  // rewrite is refused later, the node is removed again.
  virtual absl::StatusOr<Arg> Add(OpId op, Args args) = 0;
};

}  // namespace graphopt
