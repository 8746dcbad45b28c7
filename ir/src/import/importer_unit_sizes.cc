// PyTorch records a program as if no symbolic size were 0 or 1. Where such a size would change what
// an op does, and not only its shapes, a guard refuses that size.
#include <algorithm>

#include "ir/internal/import/importer.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/sizes/size_expr.h"

namespace graphopt {
namespace {

int64_t IsNot(int64_t size, int64_t number) {
  return Combine(SizeOp::kEqual, Combine(SizeOp::kEqual, size, number), 0);
}

StridedView LayoutAt(const StridedView& layout, const SizeBindings& sizes) {
  return {Evaluate(layout.shape, sizes), Evaluate(layout.strides, sizes), 0};
}

}  // namespace

absl::Status Importer::GuardSqueeze(const Args& args) {
  if (!args[0].is_value()) return absl::OkStatus();
  const Ints& shape = graph_.type(args[0].value()).shape;
  const Arg dims = args[1].kind() == Arg::Kind::kInt ? Ints{args[1].integer()} : args[1];
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    const auto names_it = [&](int64_t given) {
      return given == dim || given == dim - std::ssize(shape);
    };
    if (IsSymbolic(shape[dim]) && Evaluate(shape[dim]) != 1 &&
        (dims.kind() != Arg::Kind::kInts || std::ranges::any_of(dims.ints(), names_it))) {
      GO_RETURN_IF_ERROR(
          AddGuard(IsNot(shape[dim], 1), Cat("squeeze would remove the dim of size ",
                                             SizeText(shape[dim]), ", which the export kept")));
    }
  }
  return absl::OkStatus();
}

// x[:2] is recorded with two rows, and what follows may have that number built in.
absl::Status Importer::GuardClampedShape(NodeId view) {
  const Op op = OpOf(graph_, view);
  if (op != Op::kSlice && op != Op::kDiagonal) return absl::OkStatus();
  const Args args = graph_.args(view);
  std::set<Symbol> symbols;
  for (const int64_t size : SymbolicSizesIn(graph_, args)) CollectSymbols(size, symbols);
  for (const Symbol& symbol : symbols) {
    for (int64_t size = symbol.min; size < 2; ++size) {
      const SizeBindings sizes = {{symbol.name, size}};
      const absl::StatusOr<ResultTypes> types = InferAt(graph_, graph_.op_def(view), args, sizes);
      const TensorType& type = graph_.type(graph_.result(view));
      if (!types.ok() || types->front().shape == Evaluate(type.shape, sizes)) continue;
      GO_RETURN_IF_ERROR(
          AddGuard(IsNot(SizeOfHeld(symbol), size),
                   Cat("with ", symbol.name, " = ", size, ", ", graph_.op_def(view).short_name,
                       " would not give the shape that the export recorded, ", type.shape)));
    }
  }
  return absl::OkStatus();
}

void Importer::NoteFragileCopy(const Spelling& spelling, const RecordedCall& call, ValueId source) {
  const RecordedTensor& from = recorded(source);
  if (spelling.aliasing == Spelling::Aliasing::kNever || !from.symbolic || !call.has_one_result() ||
      from.dtype != recorded(call.results[0]).dtype || OpOf(spelling.op) == Op::kCast)
    return;
  std::set<Symbol> symbols;
  for (const int64_t size : from.general_layout().shape) CollectSymbols(size, symbols);
  for (const Symbol& symbol : symbols) {
    const StridedView before = LayoutAt(from.general_layout(), {{symbol.name, 1}});
    const StridedView after =
        LayoutAt(recorded(call.results[0]).general_layout(), {{symbol.name, 1}});
    const auto is_real = [](int64_t size) { return size > 0 && !IsSymbolic(size); };
    if (symbol.min > 1 || !std::ranges::all_of(before.shape, is_real) ||
        !before.FitsIn(INT64_MAX / 2) || Product(before.shape) != Product(after.shape))
      continue;
    const bool viewable = spelling.aliasing == Spelling::Aliasing::kIfViewable;
    if (viewable ? !Compose(StridedView::Dense(after.shape), before).view : !before.IsDense())
      continue;
    for (const ValueId tensor : {source, call.results[0]})
      fragile_[StorageOf(tensor)].insert(symbol);
  }
}

absl::Status Importer::GuardFragileCopies(Purifier::TensorId written) {
  const auto entry = fragile_.extract(written);
  for (const Symbol& symbol : entry ? entry.mapped() : std::set<Symbol>()) {
    GO_RETURN_IF_ERROR(AddGuard(
        IsNot(SizeOfHeld(symbol), 1),
        Cat("with ", symbol.name, " = 1, a copy that the program writes would be a view")));
  }
  return absl::OkStatus();
}

}  // namespace graphopt
