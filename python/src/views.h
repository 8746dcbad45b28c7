// Graphs as Python reads them, a node at a time. Ids and symbolic sizes pass as integers.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <memory>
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

inline Ints IntsOf(const Sizes& sizes) { return {sizes.begin(), sizes.end()}; }

Argument Encode(const std::string& name, const Arg& arg);
// Ids must be below `id_limit`.
Arg Decode(const Argument& argument, uint32_t id_limit);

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

// A view of a graph of its own, which Python builds.
class Draft : public View {
 public:
  explicit Draft(Graph graph = Graph()) : own_(std::make_shared<Graph>(std::move(graph))) {
    graph_ = own_.get();
  }

  Graph& edit() { return *own_; }

 private:
  std::shared_ptr<Graph> own_;
};

void BindViews(nb::module_& module);
void BindMirrors(nb::module_& module);
void BindImporter(nb::module_& module);

}  // namespace graphopt::python
