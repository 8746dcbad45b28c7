// Adds the nodes that replace one product, before it and with its source lines. Without a product
// they go last.
#pragma once

#include <string_view>

#include "ir/internal/ops/ops.h"
#include "ir/internal/support/status.h"

namespace graphopt::fp8 {

// Keeps the first error, so that calls can be nested. From then on it gives default ids.
class Builder {
 public:
  Builder(Graph& graph, NodeId product, std::string_view rule)
      : graph_(graph), product_(product), rule_(rule) {}

  ValueId operator()(Op op, Args args);
  // For a library op.
  ValueId operator()(std::string_view op, Args args);
  // An f32 without dims.
  ValueId Number(double number) {
    return Reshape((*this)(Op::kFull, {Ints{1}, number, DType::kF32}), {});
  }
  ValueId Cast(ValueId value, DType dtype);
  // These three take symbolic sizes, and add nothing where the shape is already right.
  ValueId Reshape(ValueId value, const Ints& shape);
  // With zeros after the elements.
  ValueId Pad(ValueId value, const Ints& shape);
  ValueId Crop(ValueId value, const Ints& shape);
  // Of a matrix, or of each in a stack.
  ValueId Transpose(ValueId matrices);

  // A buffer of f32 that holds `initial` everywhere. A number is added to a name that is taken.
  ValueId AddState(const std::string& target, const Ints& shape, double initial);
  void WriteState(ValueId state, ValueId value);

  const absl::Status& status() const { return status_; }

 private:
  ValueId Place(const absl::StatusOr<NodeId>& node);
  ValueId AddShaped(OpId op, Args args, const Ints& shape);
  bool Has(ValueId value, const Ints& shape) const;

  Graph& graph_;
  NodeId product_;
  std::string_view rule_;
  absl::Status status_;
};

}  // namespace graphopt::fp8
