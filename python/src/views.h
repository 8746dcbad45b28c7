// Graphs as Python reads them, a node at a time. Ids and symbolic sizes pass as integers.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <tuple>

#include "graphopt/ir/graph.h"
#include "python/src/bindings.h"

namespace graphopt::python {

using Ids = std::vector<uint32_t>;
using Sizes = std::vector<int64_t>;
using Type = std::pair<std::string, Sizes>;
// A parameter's name, a word of kKinds, and what the argument holds.
using Argument = std::tuple<std::string, std::string, nb::object>;

template <typename Range>
Ids IdsOf(const Range& ids) {
  Ids indices(ids.size());
  std::ranges::transform(ids, indices.begin(), [](auto id) { return id.index; });
  return indices;
}

Argument Encode(const std::string& name, const Arg& arg);

class View {
 public:
  const Graph& graph() const {
    if (graph_ == nullptr) throw Failure(Invalid("a match can be read only during its check"));
    return *graph_;
  }
  ValueId Value(uint32_t id) const {
    if (id >= graph().value_id_limit()) throw Failure(Invalid("there is no value ", id));
    return {id};
  }
  NodeId Node(uint32_t id) const {
    if (id >= graph().node_id_limit()) throw Failure(Invalid("there is no node ", id));
    return {id};
  }
  std::vector<ValueId> Values(const Ids& ids) const {
    std::vector<ValueId> values(ids.size());
    std::ranges::transform(ids, values.begin(), [&](uint32_t id) { return Value(id); });
    return values;
  }

 protected:
  const Graph* graph_ = nullptr;
};

// Also binds Draft, a view of a graph that Python builds.
void BindViews(nb::module_& module);

}  // namespace graphopt::python
