// Imports the ops that give several views, as one view op for each.
#include <algorithm>
#include <utility>

#include "ir/src/formats/importer.h"
#include "ir/src/size_expr.h"

namespace graphopt {
namespace {

// The recorded argument, or else the implied one, or else None.
Arg ArgNamed(const Spelling& spelling, const RecordedCall& call, std::string_view name) {
  for (const std::vector<NamedArg>* args : {&call.args, &spelling.implied}) {
    const auto found = std::ranges::find(*args, name, &NamedArg::name);
    if (found != args->end()) return found->arg;
  }
  return {};
}

}  // namespace

absl::StatusOr<Purifier::TensorId> Importer::AddView(Purifier::TensorId viewed, Op op, Args args,
                                                     const TensorType& type) {
  GO_ASSIGN_OR_RETURN(const ValueId value, purifier_.Read(viewed));
  args.insert(args.begin(), value);
  GO_ASSIGN_OR_RETURN(const NodeId node, graph_.AddNodeAs(IdOf(op), std::move(args), {type}));
  return purifier_.AddView(viewed, graph_.result(node));
}

// Given indices are the pieces' bounds, and need not rise. Otherwise the pieces follow one another.
absl::Status Importer::ImportPieces(const Spelling& spelling, const RecordedCall& call) {
  const Arg self = ArgNamed(spelling, call, "self");
  const Arg given_dim = ArgNamed(spelling, call, "dim");
  const Arg indices = ArgNamed(spelling, call, "indices");
  const bool bounded = indices.kind() == Arg::Kind::kInts;
  if (!self.is_value() || given_dim.kind() != Arg::Kind::kInt ||
      std::ranges::count(call.results, ValueId{}) > 0 ||
      (bounded && indices.ints().size() + 1 != call.results.size())) {
    return Invalid("expected a tensor, a dim and a result for each piece");
  }
  GO_ASSIGN_OR_RETURN(const Purifier::TensorId whole, Find(self.value()));
  // hsplit cuts a vector along its only dim.
  const int rank = recorded(self.value()).type().rank();
  GO_ASSIGN_OR_RETURN(const int dim, WrapDim(rank == 1 ? 0 : given_dim.integer(), rank));
  int64_t start = 0;
  for (size_t i = 0; i < call.results.size(); ++i) {
    const TensorType type = recorded(call.results[i]).type();
    if (dim >= type.rank()) return Invalid("the piece ", type, " has no dim ", dim);
    const int64_t end = i + 1 == call.results.size() ? INT64_MAX
                        : bounded                    ? indices.ints()[i]
                                  : Combine(SizeOp::kAdd, start, type.shape[dim]);
    GO_ASSIGN_OR_RETURN(const Purifier::TensorId piece,
                        AddView(whole, Op::kSlice, {dim, std::exchange(start, end), end}, type));
    GO_RETURN_IF_ERROR(Define(call.results[i], piece));
  }
  return absl::OkStatus();
}

// With the argument 'indexing', each item first becomes an axis of a grid.
absl::Status Importer::ImportListViews(const Spelling& spelling, const RecordedCall& call) {
  const Arg tensors = ArgNamed(spelling, call, "tensors");
  const Arg indexing = ArgNamed(spelling, call, "indexing");
  const size_t count = call.results.size();
  if (tensors.kind() != Arg::Kind::kValues || tensors.values().size() != count ||
      std::ranges::count(call.results, ValueId{}) > 0) {
    return Invalid("expected a list of tensors and a result for each");
  }
  for (size_t i = 0; i < count; ++i) {
    const TensorType type = recorded(call.results[i]).type();
    GO_ASSIGN_OR_RETURN(Purifier::TensorId view, Find(tensors.values()[i]));
    if (!indexing.is_none()) {
      TensorType axis{type.dtype, Ints(count, 1)};
      axis.shape[indexing == "xy" && count > 1 && i < 2 ? 1 - i : i] =
          recorded(tensors.values()[i]).type().numel();
      GO_ASSIGN_OR_RETURN(view, AddView(view, Op::kReshape, {axis.shape}, axis));
    }
    GO_ASSIGN_OR_RETURN(view, AddView(view, OpOf(spelling.op), {type.shape}, type));
    GO_RETURN_IF_ERROR(Define(call.results[i], view));
  }
  return absl::OkStatus();
}

}  // namespace graphopt
