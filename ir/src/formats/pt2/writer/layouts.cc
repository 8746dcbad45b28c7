#include "ir/src/formats/pt2/writer/layouts.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/sizes/size_expr.h"

namespace graphopt::pt2 {
namespace {

constexpr std::string_view kContiguousFormat = R"({"as_memory_format":1})";

int64_t Times(int64_t a, int64_t b) { return Combine(SizeOp::kMul, a, b); }

Ints Iota(int rank) {
  Ints dims(rank);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

ProgramTensor FreshLike(const ProgramTensor& tensor, Trust trust) {
  ProgramTensor fresh = Fresh(tensor.type(), trust);
  fresh.device = tensor.device;
  return fresh;
}

// What _to_copy gives: it keeps a dense layout.
ProgramTensor Converted(const ProgramTensor& tensor) {
  ProgramTensor result = FreshLike(tensor, Trust::kGuess);
  if (DenseOrder(tensor.layout)) {
    result.layout.strides = tensor.layout.strides;
    result.trust = tensor.trust;
  }
  return result;
}

TensorId Contiguous(Program& program, TensorId tensor) {
  const ProgramTensor from = program[tensor];
  ProgramTensor to = HasStrides(from.layout, {}) ? Viewing(from, from.layout) : FreshLike(from, {});
  to.trust = Trust::kCertain;
  const TensorId result = program.Call("contiguous.default", {{"self", tensor}}, std::move(to));
  if (from.trust != Trust::kCertain) {
    program.NotePossibleView(result, tensor);
    program[result].base = result;
  }
  return result;
}

TensorId Clone(Program& program, TensorId tensor) {
  return program.Call("clone.default",
                      {{"self", tensor}, {"memory_format", {}, std::string(kContiguousFormat)}},
                      FreshLike(program[tensor], Trust::kCertain));
}

TensorId Relaid(Program& program, TensorId tensor, Ints strides, bool copy) {
  const Ints shape = program[tensor].layout.shape;
  if (strides.empty()) strides = RowMajor(shape).strides;
  // Elements that are to share their place are equal, so the first stands for all.
  tensor = Unexpand(program, tensor, strides);
  const StridedView wanted{program[tensor].layout.shape, strides};
  if (const std::optional<Ints> order = DenseOrder(wanted)) {
    tensor = Permute(program, tensor, *order);
    tensor = copy ? Clone(program, tensor) : Contiguous(program, tensor);
    tensor = Permute(program, tensor, InversePermutation(*order));
  } else {
    const TensorId source = tensor;
    tensor = Empty(program, program[source].type(), strides, std::string(program[source].device));
    CopyInto(program, tensor, source);
  }
  return Expand(program, tensor, shape);
}

}  // namespace

Argument DeviceArgument(const std::string& device) {
  return {"device", {}, Tagged("as_device", DeviceJson(device))};
}

ProgramTensor Fresh(const TensorType& type, Trust trust) {
  return {"", type.dtype, RowMajor(type.shape), trust};
}

ProgramTensor Viewing(const ProgramTensor& tensor, StridedView layout) {
  return {"", tensor.dtype, std::move(layout), tensor.trust, tensor.device, tensor.base};
}

StridedView RowMajor(const Ints& shape) {
  StridedView layout{shape, Ints(shape.size(), 1)};
  for (int i = layout.rank() - 1; i > 0; --i)
    layout.strides[i - 1] = shape[i] == 0 ? layout.strides[i] : Times(layout.strides[i], shape[i]);
  return layout;
}

bool HasStrides(const StridedView& layout, const Ints& strides) {
  if (std::ranges::count(layout.shape, 0) > 0) return true;
  const Ints wanted = strides.empty() ? RowMajor(layout.shape).strides : strides;
  for (int i = 0; i < layout.rank(); ++i) {
    if (layout.shape[i] != 1 && layout.strides[i] != wanted[i]) return false;
  }
  return true;
}

bool HasSymbols(const StridedView& layout) {
  return IsSymbolic(layout.shape) || IsSymbolic(layout.strides);
}

std::optional<Ints> DenseOrder(const StridedView& layout) {
  if (HasStrides(layout, {})) return Iota(layout.rank());
  // Builds the order from its end: each dim's stride is the product of the sizes after it. Where a
  // symbolic size may be 0, PyTorch records max(1, size) as the factor.
  Ints left = Iota(layout.rank());
  Ints order;
  int64_t stride = 1;
  int64_t padded = 1;
  while (!left.empty()) {
    const auto next = std::find_if(left.rbegin(), left.rend(), [&](int64_t dim) {
      return layout.shape[dim] == 1 || layout.strides[dim] == stride ||
             layout.strides[dim] == padded;
    });
    if (next == left.rend()) return std::nullopt;
    stride = Times(stride, layout.shape[*next]);
    padded = Times(padded, Combine(SizeOp::kMax, layout.shape[*next], 1));
    order.insert(order.begin(), *next);
    left.erase(next.base() - 1);
  }
  return order;
}

TensorId Permute(Program& program, TensorId tensor, Ints dims) {
  if (std::ranges::is_sorted(dims)) return tensor;
  if (program[tensor].unpermuted) {
    for (int64_t& dim : dims) dim = program[tensor].dims[dim];
    tensor = program[tensor].unpermuted;
  }
  if (std::ranges::is_sorted(dims)) return tensor;
  ProgramTensor result = Viewing(program[tensor], program[tensor].layout.Permuted(dims));
  result.unpermuted = tensor;
  result.dims = dims;
  return program.Call("permute.default", {{"self", tensor}, {"dims", dims}}, std::move(result));
}

TensorId Reshape(Program& program, TensorId tensor, const Ints& shape) {
  const ProgramTensor from = program[tensor];
  if (from.layout.shape == shape) return tensor;
  std::optional<StridedView> view;
  const bool decidable = !HasSymbols(from.layout) || HasStrides(from.layout, {});
  if (HasStrides(from.layout, {})) {
    view = {shape, RowMajor(shape).strides, from.layout.offset};
  } else if (decidable) {
    view = Compose(RowMajor(shape), from.layout).view;
  }
  ProgramTensor to = Viewing(from, view.value_or(RowMajor(shape)));
  if (!view) to.base = {};
  if (!decidable) to.trust = Trust::kGuess;
  const TensorId result = program.Call("reshape.default", {{"self", tensor}, {"shape", shape}}, to);
  if (to.trust != Trust::kCertain) program.NotePossibleView(result, tensor);
  return result;
}

TensorId Expand(Program& program, TensorId tensor, const Ints& shape) {
  const StridedView from = program[tensor].layout;
  if (from.shape == shape) return tensor;
  StridedView layout{shape, Ints(shape.size()), from.offset};
  const size_t added = shape.size() - from.shape.size();
  for (size_t i = 0; i < from.shape.size(); ++i) {
    if (from.shape[i] == shape[added + i]) layout.strides[added + i] = from.strides[i];
  }
  return program.Call("expand.default", {{"self", tensor}, {"size", shape}},
                      Viewing(program[tensor], std::move(layout)));
}

TensorId Slice(Program& program, TensorId tensor, int dim, int64_t start, int64_t end) {
  StridedView layout = program[tensor].layout;
  const int64_t size = SubtractSizes(end, start);
  if (std::exchange(layout.shape[dim], size) == size) return tensor;
  layout.offset = Combine(SizeOp::kAdd, layout.offset, Times(start, layout.strides[dim]));
  return program.Call("slice.Tensor",
                      {{"self", tensor}, {"dim", dim}, {"start", start}, {"end", end}},
                      Viewing(program[tensor], std::move(layout)));
}

TensorId Unexpand(Program& program, TensorId tensor, const Ints& strides) {
  for (int dim = 0; dim < std::ssize(strides); ++dim) {
    if (strides[dim] == 0 && program[tensor].layout.shape[dim] != 0)
      tensor = Slice(program, tensor, dim, 0, 1);
  }
  return tensor;
}

TensorId Alias(Program& program, TensorId tensor, bool detach) {
  const TensorId result =
      program.Call(detach ? "detach.default" : "alias.default", {{"self", tensor}},
                   Viewing(program[tensor], program[tensor].layout));
  if (detach) program[result].differentiable = false;
  return result;
}

TensorId Detach(Program& program, TensorId tensor) {
  return program[tensor].differentiable ? Alias(program, tensor, true) : tensor;
}

TensorId Cast(Program& program, TensorId tensor, DType dtype) {
  if (program[tensor].dtype == dtype) return tensor;
  ProgramTensor result = Converted(program[tensor]);
  result.dtype = dtype;
  return program.Call("_to_copy.default", {{"self", tensor}, {"dtype", dtype}}, std::move(result));
}

TensorId Move(Program& program, TensorId tensor, const std::string& device) {
  if (program[tensor].device == device) return tensor;
  ProgramTensor result = Converted(program[tensor]);
  result.device = device;
  return program.Call("_to_copy.default", {{"self", tensor}, DeviceArgument(device)},
                      std::move(result));
}

TensorId Full(Program& program, const TensorType& type, const Arg& number) {
  // PyTorch refuses a number that the dtype cannot hold, where a cast would overflow.
  return program.Call(
      "full.default",
      {{"size", type.shape},
       {"fill_value", IsSymbolicArg(number) ? number : CastNumber(number, type.dtype)},
       {"dtype", type.dtype},
       DeviceArgument(program.device())},
      Fresh(type, Trust::kCertain));
}

TensorId Empty(Program& program, const TensorType& type, const Ints& strides,
               const std::string& device) {
  ProgramTensor result = Fresh(type, Trust::kCertain);
  result.device = device;
  std::vector<Argument> args = {
      {"size", type.shape}, {"dtype", type.dtype}, DeviceArgument(device)};
  if (strides.empty()) return program.Call("empty.memory_format", args, result);
  result.layout.strides = strides;
  args.insert(args.begin() + 1, {"stride", strides});
  return program.Call("empty_strided.default", args, result);
}

void CopyInto(Program& program, TensorId target, TensorId source) {
  ProgramTensor result = Viewing(program[target], program[target].layout);
  result.name = "copy_";
  program.AddCall({.target = "torch.ops.aten.copy_.default",
                   .args = {{"self", target}, {"src", source}},
                   .results = {program.AddTensor(std::move(result))},
                   .pure = false});
  program[target].differentiable = program[source].differentiable;
}

TensorId WithStrides(Program& program, TensorId tensor, const Ints& strides, Trust needed) {
  const ProgramTensor& known = program[tensor];
  const bool single = std::ranges::all_of(known.layout.shape, [](int64_t n) { return n == 1; });
  const std::optional<Ints> order =
      strides.empty() ? std::nullopt : DenseOrder({known.layout.shape, strides});
  const bool has_them =
      order ? HasStrides(known.layout.Permuted(*order), {}) : HasStrides(known.layout, strides);
  if (single || (has_them && known.trust >= needed)) return tensor;
  return Relaid(program, tensor, strides, false);
}

TensorId ForReading(Program& program, TensorId tensor, const Ints& strides) {
  const auto known = program.relaid().find({tensor, strides});
  if (known != program.relaid().end()) return known->second;
  const TensorId result = WithStrides(program, tensor, strides, Trust::kCertain);
  program.relaid()[{tensor, strides}] = result;
  return result;
}

TensorId CopyWithStrides(Program& program, TensorId tensor, const Ints& strides) {
  return Relaid(program, tensor, strides, true);
}

TensorId WithDenseRows(Program& program, TensorId tensor) {
  const ProgramTensor known = program[tensor];
  const bool dense_rows = known.layout.rank() == 0 || known.layout.strides.back() == 1;
  if (dense_rows && known.trust == Trust::kCertain) return tensor;
  // Asking for the order that it likely has makes a copy unlikely.
  const bool keep_order = dense_rows && DenseOrder(known.layout);
  return ForReading(program, tensor, keep_order ? known.layout.strides : Ints{});
}

}  // namespace graphopt::pt2
