// Reductions, and the norms that are made of them.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "runtime/src/prove/meanings/meanings.h"
#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/elements.h"
#include "runtime/src/prove/terms/polynomials.h"
#include "runtime/src/prove/terms/reductions.h"

namespace graphopt::prove {
namespace {

constexpr size_t kMostDimsToChoose = 16;

using Member = std::function<Term(const Terms&)>;

// The elements whose coordinates differ from `index` only in `dims`.
struct Group {
  Terms sizes;
  std::vector<int> dims;
  Terms index;

  Terms Extents() const {
    Terms extents;
    for (const int dim : dims) extents.push_back(sizes[dim]);
    return extents;
  }
  Term Count() const { return ValueOfSize(Shape::Of(Extents()).Numel()); }

  Term Fold(Op op, const Member& member) const {
    return Reduce(op, Extents(), [&](const Terms& within) {
      Terms own = index;
      for (size_t i = 0; i < dims.size(); ++i) own[dims[i]] = within[i];
      return member(own);
    });
  }
  Term Sum(const Member& member) const { return Fold(Op::kAdd, member); }
  Term Mean(const Member& member) const { return Sum(member) / Count(); }
  Term Squares(const Member& member, Term center) const {
    return Sum([&](const Terms& at) { return (member(at) - center) * (member(at) - center); });
  }
  Term Variance(const Member& member, Term correction) const {
    const Term freedom = Count() - correction;
    // Over the reals, a count below the correction divides by zero, which the domain rules out.
    const Term is_negative = Less(freedom, 0);
    const Term squares = Squares(member, Mean(member));
    if (!Current().real) return squares / If(is_negative, 0.0, freedom);
    Current().domain.push_back(Not(is_negative));
    return squares / freedom;
  }
};

Member WideMember(const Array& array) {
  return [=](const Terms& index) { return Wide(array, index); };
}

std::vector<int> DimsFrom(size_t first, size_t end) {
  std::vector<int> dims(end - first);
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

// Nothing if the call reduces all dims without naming them.
std::optional<Terms> NamedDims(const OpDef& def, const Objects& args) {
  const int at = def.FindParam("dim");
  if (at < 0 || args[at].is_none()) return std::nullopt;
  if (args[at].is(Object::Kind::kInt)) return Terms{args[at].term};
  const Shape& list = args[at].ints;
  if (Decide(Equal(list.rank, 0))) return std::nullopt;
  if (args[at].text != "_" || list.rank->is_constant()) return list.Items();
  // One spelling of each set will do for a list that no name of the pattern has.
  const size_t rank = std::max<size_t>(args[0].array()->shape.Items().size(), 1);
  if (rank > kMostDimsToChoose) throw TooMuchWork{};
  Terms alternatives;
  for (uint32_t set = 1; set < 1U << rank; ++set) {
    Terms dims;
    for (int dim = 0; dim < static_cast<int>(rank); ++dim) {
      if ((set >> dim & 1) != 0) dims.push_back(dim);
    }
    alternatives.push_back(SameShape(list, Shape::Of(dims)));
  }
  throw Split(std::move(alternatives));
}

// Where a reduction's result lies in its operand.
struct Layout {
  Terms sizes;
  std::vector<int> dims;
  Shape shape;
  bool keeps = false;

  Group GroupAt(Terms index) const {
    for (const int dim : keeps ? std::vector<int>{} : dims) index.insert(index.begin() + dim, 0);
    return {sizes, dims, index};
  }
};

// If order does not matter to a whole reduction, `array` becomes a simpler one.
Layout LayoutOf(Array& array, const std::optional<std::vector<int>>& dims, bool keeps,
                bool in_any_order) {
  if (!dims || dims->size() == array->shape.Items().size()) {
    const Shape shape =
        keeps ? Shape{array->shape.rank, Terms(array->shape.sizes.size(), 1)} : Shape::Of({});
    if (in_any_order && array->shuffled) array = Array(array->shuffled);
    return {array->shape.sizes, DimsFrom(0, array->shape.sizes.size()), shape};
  }
  const Terms sizes = array->shape.Items();
  Terms kept;
  for (int dim = 0; dim < std::ssize(sizes); ++dim) {
    const bool reduced = std::ranges::count(*dims, dim) > 0;
    if (keeps || !reduced) kept.push_back(reduced ? 1 : sizes[dim]);
  }
  return {sizes, *dims, Shape::Of(kept), keeps};
}

Array Reduced(Term dtype, const Layout& layout, const std::function<Term(const Group&)>& of_group) {
  return MakeArray({dtype, layout.shape, [=](const Terms& index) {
                      return of_group(layout.GroupAt(
                          layout.dims.size() == layout.sizes.size() ? Terms{} : index));
                    }});
}

Array Extremes(Op op, const Array& array, const Layout& layout) {
  for (const int dim : layout.dims) Require(Positive(layout.sizes[dim]));
  return Reduced(array->dtype, layout, [=](const Group& group) {
    return group.Fold(op, [&](const Terms& index) { return At(array, index); });
  });
}

Array Unknowable(const Shape& shape) {
  return MakeArray({TypeTerm(DType::kI64), shape, [](const Terms&) -> Term {
                      throw OutOfReach{"the prover does not follow the position of an extreme"};
                    }});
}

Array VectorNorm(const Array& array, const Object& order, const Layout& layout) {
  const Term dtype = array->dtype;
  if (!Current().real && Decide(Equal(order.term, HUGE_VAL)))
    return Extremes(Op::kMaximum, Magnitudes(array), layout);
  return Reduced(dtype, layout, [=](const Group& group) {
    const Member x = WideMember(array);
    if (Decide(Equal(order.term, 1)))
      return Stored(dtype, true,
                    group.Sum([&](const Terms& at) { return Math(Op::kAbs, {x(at)}); }));
    if (!Decide(Equal(order.term, 2)))
      throw OutOfReach{"the prover knows only the norms of order 1, 2 and inf"};
    return Stored(dtype, true,
                  Math(Op::kSqrt, {group.Sum([&](const Terms& at) { return x(at) * x(at); })}));
  });
}

// Floats of exactly this shape, if the argument is given.
void RequireFloats(const Object& arg, const Terms& sizes) {
  if (arg.is_none()) return;
  Require(And({IsFloat(arg.array()->dtype), SameShape(arg.array()->shape, Shape::Of(sizes))}));
}

Term WideOr(const Object& arg, const Terms& index, double otherwise) {
  return arg.is_none() ? otherwise : Wide(arg.array(), index);
}

Array Computed(Term dtype, const Terms& sizes, const Member& formula) {
  return MakeArray({dtype, Shape::Of(sizes),
                    [=](const Terms& index) { return Stored(dtype, true, formula(index)); }});
}

Term InverseRoot(Term x) { return 1 / Math(Op::kSqrt, {x}); }

Array Softmax(const Objects& args) {
  const Term dtype = args[2].is_none() ? args[0].array()->dtype : args[2].term;
  Require(IsFloat(dtype));
  const Terms sizes = args[0].array()->shape.Items();
  std::vector<int> dims = {DimOf(args[1].integer(), sizes.size())};
  if (sizes.empty()) dims.clear();
  const Member x = WideMember(Converted(args[0].array(), dtype));
  return Computed(dtype, sizes, [=](const Terms& index) {
    const Group group{sizes, dims, index};
    const Term top = Current().real ? 0.0 : group.Fold(Op::kMaximum, x);
    const Member power = [&](const Terms& at) { return Math(Op::kExp, {x(at) - top}); };
    return power(index) / group.Sum(power);
  });
}

Arrays RowNorm(Op op, const Objects& args) {
  const Array& array = args[0].array();
  const Terms sizes = array->shape.Items();
  const Terms row = args[1].items();
  if (row.empty() || row.size() > sizes.size()) throw Impossible{};
  const Terms last(sizes.end() - std::ssize(row), sizes.end());
  Require(And({IsFloat(array->dtype), SameShape(Shape::Of(row), Shape::Of(last))}));
  const bool centers = op == Op::kLayerNorm;
  RequireFloats(args[2], last);
  if (centers) RequireFloats(args[3], last);
  const Member x = WideMember(array);
  const std::vector<int> dims = DimsFrom(sizes.size() - row.size(), sizes.size());
  const Member mean = [=](const Terms& index) {
    return centers ? Group{sizes, dims, index}.Mean(x) : 0.0;
  };
  const Member rstd = [=](const Terms& index) {
    const Group group{sizes, dims, index};
    const Term eps = !args.back().is_none()                  ? Wide(args.back())
                     : Decide(Is(array->dtype, DType::kF64)) ? DBL_EPSILON
                                                             : double{FLT_EPSILON};
    return InverseRoot(group.Squares(x, mean(index)) / group.Count() + eps);
  };
  const Array normed = Computed(array->dtype, sizes, [=](const Terms& index) {
    const Term y = (x(index) - mean(index)) * rstd(index) * WideOr(args[2], index, 1);
    return centers ? y + WideOr(args[3], index, -0.0) : y;
  });
  if (!centers) return {normed};
  Terms per_row = sizes;
  std::fill_n(per_row.rbegin(), row.size(), 1);
  const Term wide = Ask(Trait::kComputeType, {array->dtype});
  return {normed, Computed(wide, per_row, mean), Computed(wide, per_row, rstd)};
}

// Gives the group of a channel.
std::function<Group(Term)> Channels(const Array& array) {
  const Terms sizes = array->shape.Items();
  if (sizes.size() < 2) throw Impossible{};
  Require(IsFloat(array->dtype));
  std::vector<int> dims = DimsFrom(1, sizes.size());
  dims[0] = 0;
  return [=](Term channel) { return Group{sizes, dims, Terms(sizes.size(), channel)}; };
}

Arrays BatchNorm(const Objects& args) {
  const Array& array = args[0].array();
  const auto channel = Channels(array);
  const Terms sizes = array->shape.Items();
  for (const int i : {1, 2, 3, 4}) RequireFloats(args[i], {sizes[1]});
  const bool training = args[5].flag();
  if (args[3].is_none() != args[4].is_none() || (!training && args[3].is_none()))
    throw Impossible{};
  const Member x = WideMember(array);
  const Member mean = [=](const Terms& c) {
    return training ? channel(c[0]).Mean(x) : Wide(args[3].array(), c);
  };
  const Member invstd = [=](const Terms& c) {
    return InverseRoot((training ? channel(c[0]).Variance(x, 0.0) : Wide(args[4].array(), c)) +
                       Wide(args[7]));
  };
  const Term wide = Ask(Trait::kComputeType, {array->dtype});
  Arrays results = {Computed(array->dtype, sizes,
                             [=](const Terms& index) {
                               const Terms c = {index[1]};
                               return (x(index) - mean(c)) * invstd(c) * WideOr(args[1], c, 1) +
                                      WideOr(args[2], c, -0.0);
                             }),
                    Computed(wide, {sizes[1]}, mean), Computed(wide, {sizes[1]}, invstd)};
  for (int i = 3; i <= 4 && !args[3].is_none(); ++i) {
    const Array& running = args[i].array();
    results.push_back(MakeArray(
        {running->dtype, running->shape, [=](const Terms& index) {
           const Group group = channel(index.back());
           if (!training || Decide(Equal(Shape::Of(group.Extents()).Numel(), 0)))
             return At(running, index);
           const Term current = i == 3 ? mean({index.back()}) : group.Variance(x, 1.0);
           return Stored(running->dtype, true,
                         (1 - Wide(args[6])) * Wide(running, index) + Wide(args[6]) * current);
         }}));
  }
  return results;
}

Arrays BatchNormBackward(const Objects& args) {
  const Array& array = args[1].array();
  const auto channel = Channels(array);
  const Terms sizes = array->shape.Items();
  const bool training = args[7].flag();
  const Array& center = args[training ? 5 : 3].array();
  const Array& spread = args[training ? 6 : 4].array();
  RequireFloats(args[0], sizes);
  for (const Object& one : {args[2], Object::Of(center), Object::Of(spread)})
    RequireFloats(one, {sizes[1]});
  const Member dy = WideMember(args[0].array());
  const Member centered = [=](const Terms& index) {
    return Wide(array, index) - Wide(center, {index[1]});
  };
  const Member invstd = [=](const Terms& c) {
    return training ? Wide(spread, c) : InverseRoot(Wide(spread, c) + Wide(args[8]));
  };
  const Member total = [=](const Terms& c) { return channel(c[0]).Sum(dy); };
  const Member moment = [=](const Terms& c) {
    return channel(c[0]).Sum([&](const Terms& at) { return dy(at) * centered(at); });
  };
  const Term dtype =
      args[2].is_none() ? Ask(Trait::kComputeType, {array->dtype}) : args[2].array()->dtype;
  return {Computed(array->dtype, sizes,
                   [=](const Terms& index) {
                     const Terms c = {index[1]};
                     const Term n = channel(c[0]).Count();
                     const Term free =
                         training
                             ? dy(index) - centered(index) * moment(c) * invstd(c) * invstd(c) / n -
                                   total(c) / n
                             : dy(index);
                     return free * invstd(c) * WideOr(args[2], c, 1);
                   }),
          Computed(dtype, {sizes[1]}, [=](const Terms& c) { return moment(c) * invstd(c); }),
          Computed(dtype, {sizes[1]}, total)};
}

}  // namespace

std::vector<int> ReducedDimsOf(const OpDef& def, const Objects& args) {
  const size_t rank = args[0].array()->shape.Items().size();
  const std::optional<Terms> named = NamedDims(def, args);
  std::vector<int> dims = named ? DimsOf(*named, rank) : std::vector<int>{};
  std::ranges::sort(dims);
  return named && rank > 0 ? dims : DimsFrom(0, rank);
}

Array LargestMagnitude(const Array& array) {
  Array magnitudes = Magnitudes(array);
  const Layout layout = LayoutOf(magnitudes, std::nullopt, false, true);
  return Extremes(Op::kMaximum, magnitudes, layout);
}

Arrays ReducingMeaning(const OpDef& def, Op op, const Objects& args) {
  Array array = args[0].array();
  Require(Not(Is(array->dtype, DType::kU64)));
  const bool extreme = op >= Op::kAmax && op <= Op::kArgmin;
  const Term dtype = args.back().is(Object::Kind::kDType) ? args.back().term
                     : op == Op::kSum
                         ? If(IsFloat(array->dtype), array->dtype, TypeTerm(DType::kI64))
                         : array->dtype;
  if (!extreme) array = Converted(array, dtype);
  const int keepdim = def.FindParam("keepdim");
  const bool in_any_order =
      extreme || Current().real || (op == Op::kVectorNorm && Decide(Equal(args[1].term, HUGE_VAL)));
  const Layout layout =
      LayoutOf(array, NamedDims(def, args) ? std::optional(ReducedDimsOf(def, args)) : std::nullopt,
               keepdim >= 0 && args[keepdim].flag(), in_any_order);
  if (extreme) {
    const bool largest =
        op == Op::kAmax || op == Op::kMax || op == Op::kMaxDim || op == Op::kArgmax;
    const Array values = Extremes(largest ? Op::kMaximum : Op::kMinimum, array, layout);
    if (op >= Op::kArgmax) return {Unknowable(layout.shape)};
    return op >= Op::kMaxDim ? Arrays{values, Unknowable(layout.shape)} : Arrays{values};
  }
  if (op == Op::kSum) {
    return {Reduced(dtype, layout, [=](const Group& group) {
      const bool is_float = Decide(IsFloat(dtype));
      const Term wide = TypeTerm(is_float ? DType::kF64 : DType::kI64);
      return Stored(dtype, is_float,
                    group.Sum([&](const Terms& at) { return Cast(dtype, wide, At(array, at)); }));
    })};
  }
  Require(IsFloat(dtype));
  if (op == Op::kVectorNorm) return {VectorNorm(array, args[1], layout)};
  const Array mean = Reduced(dtype, layout, [=](const Group& group) {
    return Stored(dtype, true, group.Mean(WideMember(array)));
  });
  if (op == Op::kMean) return {mean};
  const Array variance = Reduced(dtype, layout, [=](const Group& group) {
    return Stored(dtype, true,
                  group.Variance(WideMember(array), args[2].is_none() ? 1.0 : Wide(args[2])));
  });
  return op == Op::kVar ? Arrays{variance} : Arrays{variance, mean};
}

Arrays NormMeaning(Op op, const Objects& args) {
  switch (op) {
    case Op::kBatchNorm: return BatchNorm(args);
    case Op::kBatchNormBackward: return BatchNormBackward(args);
    case Op::kSoftmax: return {Softmax(args)};
    default: return RowNorm(op, args);
  }
}

}  // namespace graphopt::prove
