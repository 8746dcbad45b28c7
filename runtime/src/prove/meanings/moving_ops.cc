// Views, joins and fills, as maps from a result's coordinates to an operand's.
#include <algorithm>
#include <numeric>

#include "runtime/src/prove/meanings/meanings.h"
#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/elements.h"
#include "runtime/src/prove/terms/polynomials.h"

namespace graphopt::prove {
namespace {

// `map` changes a result's coordinates into the operand's.
Array Viewed(const Array& array, Terms sizes, const std::function<void(Terms&)>& map) {
  return MakeArray({array->dtype, Shape::Of(std::move(sizes)), [=](Terms index) {
                      map(index);
                      return At(array, index);
                    }});
}

int ExistingDim(const Object& dim, const Terms& sizes) {
  if (sizes.empty()) throw Impossible{};
  return DimOf(dim.integer(), sizes.size());
}

// Resolves a size of -1.
Shape Fitted(Shape shape, Term numel) {
  for (Term& size : shape.sizes) {
    if (IsNonNegative(size)) continue;
    if (Decide(Equal(size, -1))) {
      size = 1;
      for (const Term other : shape.sizes) Require(Positive(other));
      size = Quotient(numel, shape.Numel());
      break;
    }
    Require(AtMost(0, size));
  }
  Require(Equal(shape.Numel(), numel));
  return shape;
}

Shape ReshapedShape(Op op, const Objects& args) {
  const Shape& whole = args[0].array()->shape;
  // Counted at the source, so that a size of -1 is one term all along a chain of views.
  const Array& source = args[0].array()->shuffled ? args[0].array()->shuffled : args[0].array();
  if (op == Op::kReshape || op == Op::kView) {
    const bool is_spelled_out = std::ranges::all_of(args[1].ints.sizes, IsNonNegative);
    return Fitted(args[1].ints, (is_spelled_out ? whole : source->shape).Numel());
  }
  Terms sizes = whole.Items();
  if (op == Op::kUnsqueeze) {
    sizes.insert(sizes.begin() + DimOf(args[1].integer(), sizes.size() + 1), 1);
  } else if (op == Op::kUnflatten) {
    const int dim = ExistingDim(args[1], sizes);
    const Terms parts = Fitted(Shape::Of(args[2].items()), sizes[dim]).sizes;
    sizes.insert(sizes.erase(sizes.begin() + dim), parts.begin(), parts.end());
  } else if (op == Op::kFlatten) {
    const int first = DimOf(args[1].integer(), sizes.size());
    const int last = DimOf(args[2].integer(), sizes.size());
    if (first > last) throw Impossible{};
    if (sizes.empty()) return Shape::Of({1});
    sizes[first] = Shape::Of({sizes.begin() + first, sizes.begin() + last + 1}).Numel();
    sizes.erase(sizes.begin() + first + 1, sizes.begin() + last + 1);
  } else {
    const std::vector<int> dims =
        args[1].is_none() ? std::vector<int>{} : DimsOf(args[1].items(), sizes.size());
    for (int dim = static_cast<int>(sizes.size()); dim-- > 0;) {
      if ((args[1].is_none() || std::ranges::count(dims, dim) > 0) && Decide(Equal(sizes[dim], 1)))
        sizes.erase(sizes.begin() + dim);
    }
  }
  return Shape::Of(sizes);
}

Array Expanded(const Array& array, Shape shape) {
  for (size_t dim = 0; dim < shape.sizes.size(); ++dim) {
    Term& size = shape.sizes[shape.sizes.size() - 1 - dim];
    if (!IsNonNegative(size) && Decide(Equal(size, -1))) {
      Require(Less(static_cast<int>(dim), array->shape.rank));
      size = array->shape.FromEnd(dim);
    }
    Require(AtMost(0, size));
  }
  RequireBroadcastsTo(array->shape, shape);
  return MakeArray(
      {array->dtype, shape, [=](const Terms& index) { return AtBroadcast(array, shape, index); }});
}

// Some of the positions of one dim.
struct Run {
  int dim;
  Term start;
  Term length;
  Term step = 1;
  bool drops_dim = false;
};

// These two read their arguments from position `at` on, which differs in the scatter ops.
Run SliceRun(const Terms& sizes, const Objects& args, int at) {
  const int dim = ExistingDim(args[at], sizes);
  const Term size = sizes[dim];
  const Term step = args[at + 3].integer();
  Require(Positive(step));
  const auto bound = [&](const Object& given, Term otherwise) -> Term {
    if (given.is_none()) return otherwise;
    const Term position = given.integer();
    if (Decide(Less(position, 0))) return Decide(Less(position + size, 0)) ? 0 : position + size;
    return Decide(Less(size, position)) ? size : position;
  };
  const Term start = bound(args[at + 1], 0);
  const Term end = bound(args[at + 2], size);
  return {dim, start, Decide(Less(start, end)) ? Quotient(end - start - 1, step) + 1 : 0, step};
}

Run SelectRun(const Terms& sizes, const Objects& args, int at) {
  const int dim = ExistingDim(args[at], sizes);
  const Term index = args[at + 1].integer();
  Require(And({AtMost(-sizes[dim], index), Less(index, sizes[dim])}));
  return {dim, If(Less(index, 0), index + sizes[dim], index), 1, 1, true};
}

Terms SizesOf(const Run& run, Terms sizes) {
  sizes[run.dim] = run.length;
  if (run.drops_dim) sizes.erase(sizes.begin() + run.dim);
  return sizes;
}

Array Picked(const Array& array, const Run& run) {
  return Viewed(array, SizesOf(run, array->shape.Items()), [=](Terms& index) {
    if (run.drops_dim) index.insert(index.begin() + run.dim, 0);
    index[run.dim] = run.start + index[run.dim] * run.step;
  });
}

Array Overwritten(const Array& array, const Array& source, const Run& run) {
  const Terms sizes = array->shape.Items();
  Require(SameShape(source->shape, Shape::Of(SizesOf(run, sizes))));
  return MakeArray({array->dtype, Shape::Of(sizes), [=](const Terms& index) {
                      const Term offset = index[run.dim] - run.start;
                      Terms inside = index;
                      const Term position = inside[run.dim] = Quotient(offset, run.step);
                      if (run.drops_dim) inside.erase(inside.begin() + run.dim);
                      return If(And({AtMost(0, offset), Less(position, run.length),
                                     Equal(position * run.step, offset)}),
                                Cast(source->dtype, array->dtype, At(source, inside)),
                                At(array, index));
                    }});
}

Arrays Pieces(Op op, const Objects& args) {
  const Terms sizes = args[0].array()->shape.Items();
  const int dim = ExistingDim(args.back(), sizes);
  const Term total = sizes[dim];
  Terms lengths;
  if (op == Op::kSplitWithSizes) {
    lengths = args[1].items();
    Current().reach.met_lists = true;
  } else if (op == Op::kUnbind) {
    lengths.assign(CountOf(total), 1);
  } else if (const Term given = args[1].integer(); Decide(Equal(total, 0))) {
    Require(AtMost(op == Op::kSplit ? 0 : 1, given));
    lengths.assign(op == Op::kSplit ? 1 : CountOf(given), 0);
  } else {
    Require(Positive(given));
    const Term length = op == Op::kChunk ? Quotient(total - 1, given) + 1 : given;
    const int count = CountOf(Quotient(total - 1, length) + 1);
    if (count == 0) throw Impossible{};
    lengths.assign(count, length);
    lengths.back() = total - length * (count - 1);
  }
  Arrays pieces;
  Term start = 0;
  for (const Term length : lengths) {
    Require(AtMost(0, length));
    pieces.push_back(Picked(args[0].array(), {dim, start, length, 1, op == Op::kUnbind}));
    start = start + length;
  }
  Require(Equal(start, total));
  return pieces;
}

Array Joined(Op op, const Objects& args) {
  Term dtype = NoDType();
  Arrays pieces;
  for (const Array& piece : args[0].arrays) {
    dtype = Ask(Trait::kPromoted, {dtype, piece->dtype});
    // PyTorch lets a tensor of shape [0] join tensors of any rank.
    if (op == Op::kStack || !Decide(SameShape(piece->shape, Shape::Of({0}))))
      pieces.push_back(piece);
  }
  Require(And({Bool(!args[0].arrays.empty()), Not(Equal(dtype, InvalidDType()))}));
  if (pieces.empty()) return Converted(args[0].arrays[0], dtype);
  Terms sizes = pieces[0]->shape.Items();
  const int dim =
      op == Op::kStack ? DimOf(args[1].integer(), sizes.size() + 1) : ExistingDim(args[1], sizes);
  Terms starts = {0};
  for (const Array& piece : pieces) {
    Terms own = sizes;
    if (op == Op::kCat) own[dim] = piece->shape.FromEnd(sizes.size() - 1 - dim);
    Require(SameShape(piece->shape, Shape::Of(own)));
    starts.push_back(starts.back() + (op == Op::kCat ? own[dim] : 1));
  }
  if (op == Op::kStack) sizes.insert(sizes.begin() + dim, 1);
  sizes[dim] = starts.back();
  return MakeArray({dtype, Shape::Of(sizes), [=](const Terms& index) {
                      Term element;
                      for (size_t i = pieces.size(); i-- > 0;) {
                        Terms own = index;
                        own[dim] = own[dim] - starts[i];
                        if (op == Op::kStack) own.erase(own.begin() + dim);
                        const Term value = Cast(pieces[i]->dtype, dtype, At(pieces[i], own));
                        element =
                            element ? If(Less(index[dim], starts[i + 1]), value, element) : value;
                      }
                      return element;
                    }});
}

Array Filled(const Shape& shape, const Object& number, Term dtype) {
  for (const Term size : shape.sizes) Require(AtMost(0, size));
  return MakeArray({dtype, shape, [=](const Terms&) { return number.CastTo(dtype); }});
}

// Two library ops whose lowering would hide what they do.
std::optional<Arrays> LibraryMeaning(const OpDef& def, const Objects& args) {
  if (def.name == "aten.flip.default") {
    const Terms sizes = args[0].array()->shape.Items();
    const std::vector<int> dims = DimsOf(args[1].items(), sizes.size());
    return Arrays{Viewed(args[0].array(), sizes, [=](Terms& index) {
      for (const int dim : sizes.empty() ? std::vector<int>{} : dims)
        index[dim] = sizes[dim] - 1 - index[dim];
    })};
  }
  if (def.name != "aten.repeat_interleave.self_int") return std::nullopt;
  const Array array = args[2].is_none()
                          ? Reshaped(args[0].array(), Shape::Of({args[0].array()->shape.Numel()}))
                          : args[0].array();
  Terms sizes = array->shape.Items();
  if (sizes.empty()) throw Impossible{};
  const int dim = args[2].is_none() ? 0 : ExistingDim(args[2], sizes);
  const Term count = args[1].integer();
  Require(AtMost(0, count));
  sizes[dim] = sizes[dim] * count;
  return Arrays{
      Viewed(array, sizes, [=](Terms& index) { index[dim] = Quotient(index[dim], count); })};
}

}  // namespace

Array Reshaped(const Array& array, const Shape& shape) {
  const auto element = [=](const Terms& index) {
    Term position = 0;
    for (size_t dim = 0; dim < index.size(); ++dim)
      position = position * shape.sizes[dim] + index[dim];
    // A remainder is written with its quotient, so that the next reshape finds `position` again.
    const Terms& sizes = array->shape.sizes;
    Terms own(sizes.size(), 0);
    Term outer = 0;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim] == 1) continue;
      const Term quotient =
          Quotient(position, Shape::Of({sizes.begin() + dim + 1, sizes.end()}).Numel());
      own[dim] = quotient - std::exchange(outer, quotient) * sizes[dim];
    }
    return At(array, shape.sizes == sizes ? index : own);
  };
  return MakeArray({array->dtype, shape, element, array->shuffled ? array->shuffled : array});
}

Array Permuted(const Array& array, const std::vector<int>& dims) {
  const Terms sizes = array->shape.Items();
  Terms permuted;
  for (const int dim : dims) permuted.push_back(sizes[dim]);
  const auto element = [=](const Terms& index) {
    Terms own = index;
    for (size_t i = 0; i < dims.size(); ++i) own[dims[i]] = index[i];
    return At(array, own);
  };
  return MakeArray(
      {array->dtype, Shape::Of(permuted), element, array->shuffled ? array->shuffled : array});
}

std::optional<std::vector<int>> PermutationOf(Op op, const Objects& args) {
  if (op != Op::kPermute && op != Op::kTranspose && op != Op::kT && op != Op::kMovedim)
    return std::nullopt;
  if (op == Op::kPermute) Require(Equal(args[1].ints.rank, args[0].array()->shape.rank));
  const size_t rank = args[0].array()->shape.Items().size();
  if (op == Op::kPermute) return DimsOf(args[1].items(), rank);
  std::vector<int> dims(rank);
  std::iota(dims.begin(), dims.end(), 0);
  if (op == Op::kT) {
    std::ranges::reverse(dims);
  } else if (op == Op::kTranspose) {
    const int a = DimOf(args[1].integer(), rank);
    if (const int b = DimOf(args[2].integer(), rank); a != b) std::swap(dims[a], dims[b]);
  } else {
    Require(Equal(args[1].ints.rank, args[2].ints.rank));
    const std::vector<int> from = DimsOf(args[1].items(), rank);
    const std::vector<int> to = DimsOf(args[2].items(), rank);
    for (int dim = 0, unmoved = 0; dim < std::ssize(dims); ++dim) {
      while (std::ranges::count(from, unmoved) > 0) ++unmoved;
      const auto moved = std::ranges::find(to, dim);
      dims[dim] = moved != to.end() ? from[moved - to.begin()] : unmoved++;
    }
  }
  return dims;
}

std::optional<Arrays> MovingMeaning(const OpDef& def, Op op, const Objects& args) {
  if (IsLibraryOp(op)) return LibraryMeaning(def, args);
  if (op == Op::kFull)
    return Arrays{
        Filled(args[0].ints, args[1], args[2].is_none() ? args[1].number_kind : args[2].term)};
  if (op == Op::kCat || op == Op::kStack) return Arrays{Joined(op, args)};
  if (args.empty() || !args[0].is_array()) return std::nullopt;
  const Array& array = args[0].array();
  if (const auto dims = PermutationOf(op, args)) return Arrays{Permuted(array, *dims)};
  switch (op) {
    case Op::kClone:
    case Op::kAlias:
    case Op::kContiguous: return Arrays{array};
    case Op::kReshape:
    case Op::kView:
    case Op::kFlatten:
    case Op::kUnflatten:
    case Op::kSqueeze:
    case Op::kUnsqueeze: return Arrays{Reshaped(array, ReshapedShape(op, args))};
    case Op::kExpand: return Arrays{Expanded(array, args[1].ints)};
    case Op::kSlice: return Arrays{Picked(array, SliceRun(array->shape.Items(), args, 1))};
    case Op::kSelect: return Arrays{Picked(array, SelectRun(array->shape.Items(), args, 1))};
    case Op::kNarrow: {
      const Terms sizes = array->shape.Items();
      const int dim = ExistingDim(args[1], sizes);
      const Term start = args[2].integer() + (Decide(Less(args[2].integer(), 0)) ? sizes[dim] : 0);
      const Term length = args[3].integer();
      Require(And({AtMost(0, start), AtMost(0, length), AtMost(start + length, sizes[dim])}));
      return Arrays{Picked(array, {dim, start, length})};
    }
    case Op::kSplit:
    case Op::kSplitWithSizes:
    case Op::kChunk:
    case Op::kUnbind: return Pieces(op, args);
    case Op::kSliceScatter:
      return Arrays{Overwritten(array, args[1].array(), SliceRun(array->shape.Items(), args, 2))};
    case Op::kSelectScatter:
      return Arrays{Overwritten(array, args[1].array(), SelectRun(array->shape.Items(), args, 2))};
    case Op::kCopy:
      return Arrays{args[1].is_array()
                        ? Expanded(Converted(args[1].array(), array->dtype), array->shape)
                        : Filled(array->shape, args[1], array->dtype)};
    default: return std::nullopt;
  }
}

}  // namespace graphopt::prove
