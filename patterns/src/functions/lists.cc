// The functions on lists, such as shapes and dims.
#include <algorithm>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/limits.h"
#include "ir/internal/core/views.h"
#include "ir/internal/sizes/size_expr.h"
#include "patterns/src/functions/definition.h"
#include "patterns/src/functions/functions.h"

namespace graphopt {
namespace {

using Result = absl::StatusOr<Arg>;

Result Pick(const Match& /*match*/, const Ints& items, const Ints& indices) {
  Ints picked;
  for (const int64_t index : indices) {
    if (index < -std::ssize(items) || index >= std::ssize(items))
      return Invalid("no item ", index, " in ", items);
    picked.push_back(items[index < 0 ? index + items.size() : index]);
  }
  return Arg(std::move(picked));
}

Result Range(const Match& /*match*/, int64_t first, int64_t end) {
  if (IsSymbolic(first) || IsSymbolic(end)) return NeedsNumbers();
  Ints items;
  for (int64_t item = first; item < end; ++item) {
    if (items.size() == kMaxRank) return AboveLimit("a range", kMaxRank, "items");
    items.push_back(item);
  }
  return Arg(std::move(items));
}

Result Length(const Match& /*match*/, const Arg& list) {
  if (list.kind() == Arg::Kind::kInts) return Arg(std::ssize(list.ints()));
  if (list.kind() == Arg::Kind::kValues) return Arg(std::ssize(list.values()));
  return Invalid("expected a list");
}

Result Size(const Match& match, const TensorType& type, int64_t dim) {
  GO_ASSIGN_OR_RETURN(const Arg sizes, Pick(match, type.shape, {dim}));
  return Arg(sizes.ints()[0]);
}

Result Total(Match& match, const Arg& list) {
  if (list.kind() == Arg::Kind::kInts) {
    int64_t total = 0;
    for (const int64_t item : list.ints()) total = Combine(SizeOp::kAdd, total, item);
    return total == kBadSize ? Result(Invalid("integer overflow")) : Arg(total);
  }
  if (list.kind() != Arg::Kind::kValues || list.values().empty()) return Invalid("expected a list");
  Arg total = list.values()[0];
  for (size_t i = 1; i < list.values().size(); ++i) {
    GO_ASSIGN_OR_RETURN(total, match.Add(IdOf(Op::kAdd), {total, list.values()[i]}));
  }
  return total;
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

// `shape` with dims of size 1 added, so that they stand at `dims`.
Result WithUnitDims(const Match& /*match*/, const Ints& shape, const Ints& dims) {
  GO_ASSIGN_OR_RETURN(Ints added, WrapDims(dims, static_cast<int>(shape.size() + dims.size())));
  std::ranges::sort(added);
  Ints grown = shape;
  for (const int64_t dim : added) grown.insert(grown.begin() + dim, 1);
  return Arg(std::move(grown));
}

Result PositionsOf(const Match& /*match*/, const Ints& items, int64_t wanted) {
  Ints positions;
  for (int64_t i = 0; i < std::ssize(items); ++i) {
    if (items[i] == wanted) positions.push_back(i);
  }
  return Arg(std::move(positions));
}

}  // namespace

void AddListFunctions(RegistryContents& contents) {
  DefineFunction(contents, "len", Length, kTakesSymbols);
  DefineFunction(contents, "range", Range, kTakesSymbols);
  DefineFunction(contents, "pick", Pick, kTakesSymbols);
  DefineFunction(contents, "size", Size, kTakesSymbols);
  DefineFunction(contents, "total", Total, kTakesSymbols);
  DefineFunction(
      contents, "product", [](const Match&, const Ints& items) -> Arg { return Product(items); },
      kTakesSymbols);
  DefineFunction(contents, "without", Without);
  DefineFunction(contents, "positions_of", PositionsOf);
  DefineFunction(contents, "strides", Strides);
  DefineFunction(contents, "with_unit_dims", WithUnitDims);
}

}  // namespace graphopt
