// Adds built-in ops to a graph.
#pragma once

#include <utility>

#include "ir/internal/ops/ops.h"
#include "ir/internal/support/status.h"

namespace graphopt {

// Keeps the first error, so that calls can be nested. From then on it gives default ids, which are
// good only as arguments to it.
class NodeWriter {
 public:
  // A default `before` means the end.
  NodeWriter(Graph& graph, NodeId before) : graph_(graph), before_(before) {}

  ValueId operator()(Op op, Args args) { return (*this)(IdOf(op), std::move(args)); }
  ValueId operator()(OpId op, Args args) {
    if (!status_.ok()) return {};
    const absl::StatusOr<NodeId> node = graph_.AddNode(op, std::move(args), before_);
    status_ = node.status();
    return node.ok() ? graph_.result(*node) : ValueId{};
  }

  const absl::Status& status() const { return status_; }

 private:
  Graph& graph_;
  NodeId before_;
  absl::Status status_;
};

}  // namespace graphopt
