// torch 2.11 records the last states of a recurrent layer as [layers, 1, batch, hidden], though the
// op gives [layers, batch, hidden], and derives the later records from those. Until they agree with
// the ops again, the ops are right.
#include <algorithm>

#include "ir/internal/import/importer.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/sizes/size_expr.h"

namespace graphopt {
namespace {

void SetLayout(RecordedTensor& tensor, const StridedView& layout) {
  tensor.layout = {Evaluate(layout.shape), Evaluate(layout.strides), Evaluate(layout.offset)};
  tensor.symbolic = tensor.layout == layout ? std::nullopt : std::optional(layout);
}

StridedView RowMajor(const Ints& shape) {
  StridedView layout{shape, shape, 0};
  for (size_t dim = 0; dim < shape.size(); ++dim)
    layout.strides[dim] = Product(Ints(shape.begin() + dim + 1, shape.end()));
  return layout;
}

}  // namespace

absl::Status Importer::NoteMisrecorded(const RecordedCall& call, Spelling& spelling) {
  using Arguments = Spelling::Arguments;
  std::vector<ValueId> operands;
  for (const NamedArg& named : call.args)
    std::ranges::copy(ValuesIn(named.arg), std::back_inserter(operands));
  const bool recurrent = graph_.ops()[spelling.op].FindParam("num_layers") >= 0;
  const bool follows = std::ranges::any_of(
      operands, [&](ValueId operand) { return tensors_[operand.index].misrecorded; });
  // Pieces are cut to their recorded shapes, which then have to be right.
  if ((!recurrent && !follows) || spelling.arguments == Arguments::kPieces ||
      spelling.arguments == Arguments::kListViews)
    return absl::OkStatus();
  for (const ValueId result : call.results) {
    if (result) tensors_[result.index].misrecorded = follows || recorded(result).type().rank() == 4;
  }
  const bool fills = spelling.arguments == Arguments::kFill;
  if (!call.has_result() || (!fills && spelling.arguments != Arguments::kResultShape))
    return absl::OkStatus();

  // These calls are read by their recorded shapes.
  const auto is = [&](std::string_view part) {
    return call.target.find(part) != std::string::npos;
  };
  if (is("_like.") || is("_as.")) {
    SetLayout(tensors_[call.results[0].index].recorded,
              RowMajor(recorded(fills ? operands.front() : operands.back()).type().shape));
  } else if (is(".reshape.") || is(".flatten.")) {
    spelling.op = IdOf(is(".reshape.") ? Op::kReshape : Op::kFlatten);
    spelling.arguments = Arguments::kAsGiven;
  } else if (!fills) {
    return Unimplemented("the shape of a recurrent layer's last state is recorded wrongly; ",
                         "export the program again with a newer PyTorch");
  }
  return absl::OkStatus();
}

// A view of a row-major tensor has the strides of its op. Any other is taken to be row-major.
void Importer::Correct(Entry& entry, ValueId value) {
  const Ints& shape = graph_.type(value).shape;
  if (shape == entry.recorded.type().shape) return;
  const NodeId node = graph_.producer(value);
  const bool plain = node && SymbolicSizesIn(graph_, graph_.args(node)).empty();
  SetLayout(entry.recorded,
            (plain ? ViewOf(graph_, value) : std::nullopt).value_or(RowMajor(shape)));
}

}  // namespace graphopt
