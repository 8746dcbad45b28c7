#include "patterns/src/fp8/builder.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "ir/internal/sizes/size_expr.h"

namespace graphopt::fp8 {

ValueId Builder::Place(const absl::StatusOr<NodeId>& node) {
  status_ = node.status();
  if (!node.ok()) return {};
  if (product_) {
    graph_.MoveBefore(*node, product_);
    graph_.SetOrigin(*node, {graph_.origin(product_).source, rule_});
  }
  return graph_.result(*node);
}

ValueId Builder::operator()(Op op, Args args) {
  return status_.ok() ? Place(graph_.AddNode(IdOf(op), std::move(args))) : ValueId{};
}

ValueId Builder::operator()(std::string_view op, Args args) {
  return status_.ok() ? Place(graph_.AddNode(OpTable::Builtin()->Find(op), std::move(args)))
                      : ValueId{};
}

ValueId Builder::Transpose(ValueId matrices) {
  const bool is_stack = status_.ok() && graph_.type(matrices).rank() == 3;
  return (*this)(Op::kPermute, {matrices, is_stack ? Ints{0, 2, 1} : Ints{1, 0}});
}

// Inference cannot find a symbolic size that is new, so it is told.
ValueId Builder::AddShaped(OpId op, Args args, const Ints& shape) {
  const DType dtype = graph_.type(args[0].value()).dtype;
  return Place(graph_.AddNodeAs(op, std::move(args), {{dtype, shape}}));
}

bool Builder::Has(ValueId value, const Ints& shape) const {
  return !status_.ok() || graph_.type(value).shape == shape;
}

ValueId Builder::Cast(ValueId value, DType dtype) {
  if (!status_.ok() || graph_.type(value).dtype == dtype) return value;
  return (*this)(Op::kCast, {value, dtype});
}

ValueId Builder::Reshape(ValueId value, const Ints& shape) {
  return Has(value, shape) ? value : AddShaped(IdOf(Op::kReshape), {value, shape}, shape);
}

ValueId Builder::Pad(ValueId value, const Ints& shape) {
  if (Has(value, shape)) return value;
  Ints amounts;
  for (size_t dim = shape.size(); dim-- > 0;)
    amounts.insert(amounts.end(), {0, SubtractSizes(shape[dim], graph_.type(value).shape[dim])});
  return AddShaped(OpTable::Builtin()->Find("constant_pad_nd"), {value, amounts}, shape);
}

ValueId Builder::Crop(ValueId value, const Ints& shape) {
  for (int dim = 0; !Has(value, shape); ++dim) {
    Ints cropped = graph_.type(value).shape;
    if (std::exchange(cropped[dim], shape[dim]) != shape[dim])
      value = AddShaped(IdOf(Op::kSlice), {value, dim, 0, shape[dim]}, cropped);
  }
  return value;
}

ValueId Builder::AddState(const std::string& target, const Ints& shape, double initial) {
  if (!status_.ok()) return {};
  const TensorType type{DType::kF32, shape};
  Input state{.name = "", .kind = Input::Kind::kBuffer};
  const auto clashes = [&](const Input& other) {
    return other.name == state.name || other.target == state.target;
  };
  for (int number = 1; number == 1 || std::ranges::any_of(graph_.inputs(), clashes); ++number) {
    state.target = number == 1 ? target : Cat(target, "_", number);
    state.name = Cat("b_", state.target);
    std::ranges::replace_if(state.name, [](char c) { return !absl::ascii_isalnum(c); }, '_');
  }
  state.data = Tensor(type, std::vector(type.numel(), initial));
  const absl::StatusOr<ValueId> value = graph_.AddInput(std::move(state), type);
  status_ = value.status();
  return value.value_or(ValueId{});
}

void Builder::WriteState(ValueId state, ValueId value) {
  if (!status_.ok()) return;
  const auto position = static_cast<int>(graph_.input(state) - graph_.inputs().data());
  status_ = graph_.AddWriteBack({position, value});
}

}  // namespace graphopt::fp8
