// Views, copies and casts that the writer adds to a program, each of which keeps track of strides.
// None adds a call that it knows to change nothing.
#pragma once

#include <optional>
#include <string>

#include "ir/src/formats/pt2/writer/program.h"

namespace graphopt::pt2 {

Argument DeviceArgument(const std::string& device);

// A tensor with row-major memory of its own, to be the result of a call.
ProgramTensor Fresh(const TensorType& type, Trust trust);
// The same for a view of `tensor`.
ProgramTensor Viewing(const ProgramTensor& tensor, StridedView layout);

StridedView RowMajor(const Ints& shape);
// Strides count only in dims that have several elements. Empty `strides` are row-major.
bool HasStrides(const StridedView& layout, const Ints& strides);
bool HasSymbols(const StridedView& layout);
// The dims from the slowest in memory to the fastest, if the elements fill it without overlap.
std::optional<Ints> DenseOrder(const StridedView& layout);

TensorId Permute(Program& program, TensorId tensor, Ints dims);
TensorId Reshape(Program& program, TensorId tensor, const Ints& shape);
TensorId Expand(Program& program, TensorId tensor, const Ints& shape);
TensorId Slice(Program& program, TensorId tensor, int dim, int64_t start, int64_t end);
// The first element along each dim in which `strides` are 0.
TensorId Unexpand(Program& program, TensorId tensor, const Ints& strides);
// A new name for the tensor, out of autograd's sight if `detach`.
TensorId Alias(Program& program, TensorId tensor, bool detach);
TensorId Detach(Program& program, TensorId tensor);
TensorId Cast(Program& program, TensorId tensor, DType dtype);
TensorId Move(Program& program, TensorId tensor, const std::string& device);
TensorId Full(Program& program, const TensorType& type, const Arg& number);
// Empty `strides` are row-major.
TensorId Empty(Program& program, const TensorType& type, const Ints& strides,
               const std::string& device);
// Writes in place.
void CopyInto(Program& program, TensorId target, TensorId source);

// The same elements with these strides. Short of the `needed` trust, PyTorch is asked to copy only
// if it finds other strides, wherever it can.
TensorId WithStrides(Program& program, TensorId tensor, const Ints& strides, Trust needed);
// The same for certain, for an op that only reads it. All such ops share one copy.
TensorId ForReading(Program& program, TensorId tensor, const Ints& strides);
// The same, in new memory.
TensorId CopyWithStrides(Program& program, TensorId tensor, const Ints& strides);
// The same elements with a stride of 1 in the last dim.
TensorId WithDenseRows(Program& program, TensorId tensor);

}  // namespace graphopt::pt2
