#include "runtime/src/prove/meanings/objects.h"

#include <algorithm>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/elements.h"

namespace graphopt::prove {

Shape Shape::Of(Terms sizes) {
  const Term rank = std::ssize(sizes);
  return {rank, std::move(sizes)};
}

Term Shape::FromEnd(size_t dim) const {
  return dim < sizes.size() ? sizes[sizes.size() - 1 - dim] : 1;
}

Term Shape::Numel() const {
  Term numel = 1;
  for (const Term size : sizes) numel = numel * size;
  return numel;
}

Terms Shape::Items() const {
  return {sizes.end() - Settled(rank, 0, static_cast<int>(sizes.size())), sizes.end()};
}

Term SameShape(const Shape& a, const Shape& b) {
  Terms all = {Equal(a.rank, b.rank)};
  for (size_t dim = 0; dim < std::max(a.sizes.size(), b.sizes.size()); ++dim)
    all.push_back(Equal(a.FromEnd(dim), b.FromEnd(dim)));
  return And(all);
}

Array MakeArray(ArrayData data) { return std::make_shared<const ArrayData>(std::move(data)); }

Term At(const Array& array, Terms index) {
  const size_t length = array->shape.sizes.size();
  if (index.size() < length) index.insert(index.begin(), length - index.size(), 0);
  index.erase(index.begin(), index.end() - static_cast<ptrdiff_t>(length));
  for (size_t dim = 0; dim < length; ++dim)
    index[dim] = array->shape.sizes[dim] == 1 ? 0 : index[dim];
  if (const auto found = array->elements.find(index); found != array->elements.end())
    return found->second;
  const Term element = array->element(index);
  return array->elements[index] = element;
}

Term Clipped(Term size, Term coordinate) {
  const bool is_its_own = coordinate->is(Kind::kIndex) && coordinate->args[0] == size;
  return is_its_own || coordinate == 0 ? coordinate : If(Equal(size, 1), 0, coordinate);
}

Term AtBroadcast(const Array& array, const Shape& shape, const Terms& index) {
  Terms own = index;
  for (size_t dim = 0; dim < own.size(); ++dim) {
    Term& coordinate = own[own.size() - 1 - dim];
    const Term size = array->shape.FromEnd(dim);
    if (size == shape.FromEnd(dim)) continue;
    // Where the result has size 1, so has the operand.
    for (size_t branch = 1; coordinate->is(Kind::kIf) && branch <= 2; ++branch) {
      if (const Term inner = coordinate->args[branch];
          Clipped(shape.FromEnd(dim), inner) == coordinate) {
        coordinate = inner;
        break;
      }
    }
    coordinate = Clipped(size, coordinate);
  }
  return At(array, own);
}

Object Object::Of(Term term) {
  return {term->sort == Sort::kBool    ? Kind::kBool
          : term->sort == Sort::kDType ? Kind::kDType
                                       : Kind::kInt,
          term};
}

Object Object::Of(const Arg& constant) {
  switch (constant.kind()) {
    case Arg::Kind::kBool: return Of(Bool(constant.flag()));
    case Arg::Kind::kInt: return Of(Term(constant.integer()));
    case Arg::Kind::kFloat: return {Kind::kNumber, constant.number(), TypeTerm(DType::kF32)};
    case Arg::Kind::kDType: return Of(TypeTerm(constant.dtype()));
    case Arg::Kind::kInts: return Of(Shape::Of({constant.ints().begin(), constant.ints().end()}));
    case Arg::Kind::kString: return {.kind = Kind::kString, .text = constant.text()};
    case Arg::Kind::kValues: return Of(std::vector<Array>{});
    default: return {};
  }
}

const Object& Object::As(Kind wanted) const {
  if (kind == wanted) return *this;
  if (kind == Kind::kUnknown) throw OutOfReach{text};
  if (is_number() && (wanted == Kind::kInt || wanted == Kind::kBool))
    throw OutOfReach{"it uses a number as an integer or a bool"};
  throw Impossible{};
}

Object Object::AsNumber() const {
  if (kind == Kind::kBool) return {Kind::kNumber, If(term, 1.0, 0.0), TypeTerm(DType::kBool)};
  if (kind == Kind::kInt) return {Kind::kNumber, ValueOfSize(term), TypeTerm(DType::kI64)};
  return As(Kind::kNumber);
}

Term Object::CastTo(Term dtype) const {
  const Object number = AsNumber();
  Current().domain.insert(Current().domain.end(), domain.begin(), domain.end());
  return CastNumber(number.number_kind, number.term, dtype);
}

int DimOf(Term dim, size_t rank) {
  const int range = std::max(static_cast<int>(rank), 1);
  if (CurrentCase().has_grown()) dim = Simplify(dim);
  // Both spellings of a dim are one case, until the rule tells them apart.
  if (dim->is(Kind::kVariable) && static_cast<Role>(dim->tag) == Role::kFree) {
    const Term from_end =
        Variable(Sort::kBool, Current().Place(static_cast<int>(dim->number), nullptr, -1));
    Terms alternatives;
    for (int value = 0; value < range; ++value)
      alternatives.push_back(Equal(dim, If(from_end, value - range, value)));
    throw Split{std::move(alternatives)};
  }
  if (dim->is(Kind::kIf) && dim->args[2]->is_constant() && dim->args[2] - dim->args[1] == range)
    return Settled(dim->args[2], 0, range - 1);
  return (Settled(dim, -range, range - 1) + range) % range;
}

std::vector<int> DimsOf(const Terms& dims, size_t rank) {
  std::vector<int> resolved;
  for (const Term given : dims) {
    const int dim = DimOf(given, rank);
    if (std::ranges::count(resolved, dim) > 0) throw Impossible{};
    resolved.push_back(dim);
  }
  return resolved;
}

int Fixed(Term integer) {
  integer = Simplify(integer);
  for (const Term variable : VariablesOf(integer)) {
    if (variable->sort == Sort::kBool) Decide(variable);
    if (variable->is(Kind::kVariable) && static_cast<Role>(variable->tag) == Role::kRank)
      Settled(variable, 0, Current().reach.rank);
  }
  constexpr int kLargest = 1 << 16;
  if (!integer->is_constant() || integer->number > kLargest || integer->number < -kLargest)
    throw OutOfReach{"the length of a list depends on a size"};
  return static_cast<int>(integer->number);
}

int CountOf(Term count) {
  Context& context = Current();
  if (count->is_constant() && count->number <= kMaxRank) return static_cast<int>(count->number);
  if (context.in_pattern) context.reach.met_lists = true;
  if (!context.in_pattern && !Decide(AtMost(count, context.reach.items)))
    throw OutOfReach{"its replacement makes a list of any length"};
  return Settled(count, 0, context.reach.items);
}

}  // namespace graphopt::prove
