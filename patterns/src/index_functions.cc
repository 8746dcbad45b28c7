// The functions that the rules for indexing, windows and resampling call. docs/rule-language.md
// lists them.
#include <algorithm>

#include "ir/src/dtypes.h"
#include "ir/src/ops.h"
#include "ir/src/status.h"
#include "ir/src/views.h"
#include "patterns/src/function_table.h"
#include "patterns/src/functions.h"

namespace graphopt {
namespace {

using Result = absl::StatusOr<Arg>;

absl::StatusOr<NodeId> Producer(const Match& match, ValueId value) {
  if (const NodeId node = match.graph().producer(value)) return node;
  return Invalid("expected the result of an op, found an input");
}

Result Argument(const Match& match, ValueId value, const Arg& name) {
  GO_ASSIGN_OR_RETURN(const NodeId node, Producer(match, value));
  if (name.kind() != Arg::Kind::kString) return Invalid("expected a parameter's name");
  const int index = match.graph().op_def(node).FindParam(name.text());
  return index < 0 ? Arg() : match.graph().arg(node, index);
}

Result SpatialDims(const Match& match, ValueId value) {
  GO_ASSIGN_OR_RETURN(const NodeId node, Producer(match, value));
  const std::string& name = match.graph().op_def(node).name;
  const size_t digit = name.find_first_of("123");
  if (digit == std::string::npos) return Invalid("'", name, "' names no number of dims");
  return Arg(name[digit] - '0');
}

Result Strides(const Match& /*match*/, const Ints& shape) {
  GO_RETURN_IF_ERROR(CheckType({DType::kBool, shape}));
  return Arg(StridedView::Dense(shape).strides);
}

Arg Without(const Match& /*match*/, const Ints& items, const Ints& positions) {
  Ints kept;
  for (int64_t i = 0; i < std::ssize(items); ++i) {
    if (std::ranges::count(positions, i) == 0) kept.push_back(items[i]);
  }
  return kept;
}

// A view of a range costs a kernel no load, and no arithmetic beyond that of an address.
Result Lattice(Match& match, const Ints& shape, const Ints& strides) {
  GO_RETURN_IF_ERROR(CheckType({DType::kI64, shape}));
  const StridedView view{shape, strides};
  if (!view.FitsIn(INT64_MAX)) return Invalid("strides ", strides, " do not fit shape ", shape);
  const int64_t count = Product(shape);
  GO_ASSIGN_OR_RETURN(
      const Arg range,
      match.Add(IdOf(Op::kArange), {0, count == 0 ? 0 : view.SourceIndex(count - 1) + 1}));
  return match.Add(IdOf(Op::kAsStrided), {range, shape, strides});
}

Result ViewScatter(Match& match, ValueId value, ValueId source) {
  const std::optional<StridedView> view = ViewOf(match.graph(), value);
  if (!view) return Invalid("expected the result of a view op");
  const ValueId base = match.graph().operand(match.graph().producer(value), 0);
  return match.Add(IdOf(Op::kAsStridedScatter),
                   {base, source, view->shape, view->strides, view->offset});
}

Result MergeLeading(Match& match, ValueId value, int64_t dims, const Arg& reduce) {
  // Up to a window of 3 by 3, a pointwise kernel with a load for each tap beats a reduction.
  constexpr int64_t kMostUnrolled = 9;
  const Ints shape = match.graph().type(value).shape;
  if (dims < 1 || dims > std::ssize(shape) ||
      (reduce != "sum" && reduce != "max" && reduce != "min")) {
    return Invalid("cannot merge ", dims, " dims of shape ", shape, " by ", reduce);
  }
  const auto [whole, pairwise] = reduce == "sum"   ? std::pair(Op::kSum, Op::kAdd)
                                 : reduce == "max" ? std::pair(Op::kAmax, Op::kMaximum)
                                                   : std::pair(Op::kAmin, Op::kMinimum);
  const Ints rest(shape.begin() + dims, shape.end());
  const int64_t count = Product(Ints(shape.begin(), shape.begin() + dims));
  if (count == 0 || count > kMostUnrolled) {
    Ints leading;
    for (int64_t dim = 0; dim < dims; ++dim) leading.push_back(dim);
    return match.Add(IdOf(whole), {value, leading});
  }
  Arg merged;
  for (int64_t i = 0; i < count; ++i) {
    GO_ASSIGN_OR_RETURN(const Arg tap, match.Add(IdOf(Op::kAsStrided),
                                                 {value, rest, StridedView::Dense(rest).strides,
                                                  i * Product(rest)}));
    GO_ASSIGN_OR_RETURN(merged, i == 0 ? tap : match.Add(IdOf(pairwise), {merged, tap}));
  }
  return merged;
}

// Every search takes as many steps as the longest; one that has ended keeps its bounds. As in
// PyTorch, a comparison with NaN moves a search to the right.
Result Bisect(Match& match, ValueId sorted, const Arg& values, ValueId first, const Arg& right) {
  const Ints shape = match.graph().type(sorted).shape;
  if (shape.empty()) return Invalid("a 0-D tensor has no rows");
  Result last = Arg(first);
  const auto add = [&](Op op, Args args) {
    if (last.ok()) last = match.Add(IdOf(op), std::move(args));
    return last.value_or(Arg());
  };
  Arg low = first;
  Arg high = add(Op::kAdd, {first, shape.back()});
  for (auto left = static_cast<uint64_t>(shape.back()); left > 0; left /= 2) {
    const Arg middle = add(Op::kShiftRight, {add(Op::kAdd, {low, high}), 1});
    const Arg found = add(Op::kTake, {sorted, middle});
    const Arg beyond = add(right == true ? Op::kGt : Op::kGe, {found, values});
    const Arg next = add(Op::kMinimum, {add(Op::kAdd, {middle, 1}), high});
    low = add(Op::kWhere, {beyond, low, next});
    high = add(Op::kWhere, {beyond, middle, high});
  }
  add(Op::kSub, {low, first});
  return last;
}

}  // namespace

void AddIndexFunctions(Registry::Contents& contents) {
  DefineFunction(contents, "argument", Argument, true, true);
  DefineFunction(contents, "spatial_dims", SpatialDims);
  DefineFunction(contents, "strides", Strides);
  DefineFunction(contents, "without", Without);
  DefineFunction(contents, "lattice", Lattice);
  DefineFunction(contents, "view_scatter", ViewScatter);
  DefineFunction(contents, "merge_leading", MergeLeading);
  DefineFunction(contents, "bisect", Bisect);
}

}  // namespace graphopt
