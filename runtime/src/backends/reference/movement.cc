// Ops that make tensors or move their elements.
#include <cmath>

#include "ir/internal/core/views.h"
#include "runtime/src/backends/reference/reference.h"

namespace graphopt::reference {
namespace {

void Gather(const Tensor& source, const StridedView& view, Tensor& result) {
  for (int64_t i = 0, count = result.numel(); i < count; ++i)
    CastElement(source, view.SourceIndex(i), result, i);
}

int64_t ElementsFrom(const Ints& shape, int dim) {
  return Product(Ints(shape.begin() + dim, shape.end()));
}

// For cat and stack alike: below `dim`, the result is a run of each piece in turn.
void Join(const Frame& frame) {
  Tensor& result = frame.results[0];
  const int64_t period =
      ElementsFrom(result.shape(), *WrapDim(frame.call[1].integer(), result.type().rank()));
  const int64_t periods = result.numel() / period;
  int64_t start = 0;
  for (const ValueId value : frame.call[0].values()) {
    const Tensor& piece = frame.values[value.index];
    const int64_t run = piece.numel() / periods;
    for (int64_t i = 0; i < run * periods; ++i)
      CastElement(piece, i, result, i / run * period + start + i % run);
    start += run;
  }
}

void Roll(const Frame& frame) {
  Tensor& result = frame.results[0];
  const Ints& shifts = frame.call[1].ints();
  const bool flat = frame.call[2].ints().empty();
  const Ints shape = flat ? Ints{result.numel()} : result.shape();
  for (int64_t i = 0, count = result.numel(); i < count; ++i) {
    int64_t target = i;
    for (size_t k = 0; k < shifts.size(); ++k) {
      const int dim = flat ? 0 : *WrapDim(frame.call[2].ints()[k], result.type().rank());
      const int64_t stride = ElementsFrom(shape, dim + 1);
      const int64_t at = target / stride % shape[dim];
      target += ((at + shifts[k] % shape[dim] + shape[dim]) % shape[dim] - at) * stride;
    }
    CastElement(frame.tensor(0), i, result, target);
  }
}

}  // namespace

void EvaluateMovement(const Frame& frame) {
  const Call& call = frame.call;
  if (IsView(frame.op)) {
    const std::vector<StridedView> views = *ViewsOf(frame.op, call);
    for (size_t i = 0; i < views.size(); ++i) Gather(frame.tensor(0), views[i], frame.results[i]);
    return;
  }
  Tensor& result = frame.results[0];
  switch (frame.op) {
    case Op::kFull: return Fill(call[1], result);
    case Op::kArange:
      for (int64_t i = 0, count = result.numel(); i < count; ++i) {
        // For integers, PyTorch drops the fractions of the start and of the step.
        const auto term = [&](int index) {
          return IsFloat(result.dtype()) ? call[index].number() : std::trunc(call[index].number());
        };
        result.SetFloat(i, term(0) + static_cast<double>(i) * term(2));
      }
      return;
    case Op::kCopy:
      if (!call[1].is_value()) return Fill(call[1], result);
      return Gather(frame.tensor(1), StridedView::Broadcast(call.type(1).shape, result.shape()),
                    result);
    case Op::kCat:
    case Op::kStack: return Join(frame);
    case Op::kRoll: return Roll(frame);
    default: break;
  }
  const StridedView target = *ScatterTarget(frame.op, call);
  result = frame.tensor(0).Clone();
  for (int64_t i = 0, count = frame.tensor(1).numel(); i < count; ++i)
    CastElement(frame.tensor(1), i, result, target.SourceIndex(i));
}

}  // namespace graphopt::reference
