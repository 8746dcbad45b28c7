// What the rule language computes with, when sizes, dtypes and numbers are terms.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "graphopt/ir/arg.h"
#include "runtime/src/prove/terms/case.h"

namespace graphopt::prove {

// A shape, or any other list of integers. Until its length is settled, `sizes` is as long as it can
// be, and begins with ones. So broadcasting and reshaping need no case for each rank.
struct Shape {
  Term rank;
  Terms sizes;

  static Shape Of(Terms sizes);
  // 1 where there is no such dim. The last dim is 0.
  Term FromEnd(size_t dim) const;
  Term Numel() const;
  // Splits the case on the rank.
  Terms Items() const;
};

Term SameShape(const Shape& a, const Shape& b);

struct Application;
struct ArrayData;
// A tensor.
using Array = std::shared_ptr<const ArrayData>;

struct ArrayData {
  Term dtype;
  Shape shape;
  // Takes a coordinate for each of `shape.sizes`. Use At().
  std::function<Term(const Terms&)> element;
  // If not null, a simpler tensor that has the same elements in another order.
  Array shuffled = nullptr;

  // The call that gives it, or null for a tensor that a name of the pattern stands for.
  std::shared_ptr<const Application> source = nullptr;
  int result = 0;
  int place = 0;
  std::string name = {};

  mutable std::map<Terms, Term> elements = {};
};

Array MakeArray(ArrayData data);
// Coordinates in front may be left out or added, since they are 0.
Term At(const Array& array, Terms index);
// The element that `index` reads once the array is broadcast to `shape`.
Term AtBroadcast(const Array& array, const Shape& shape, const Terms& index);
// The coordinate, or 0 in a dim of size 1.
Term Clipped(Term size, Term coordinate);

struct Object {
  enum class Kind : uint8_t {
    kNone,
    kBool,
    kInt,
    kNumber,
    kDType,
    kString,
    kInts,
    kArray,
    kArrays,
    kUnknown,  // what could not be computed, with the reason in `text`
  };

  Kind kind = Kind::kNone;
  Term term = {};
  // Of a kNumber, whose `term` is an f64: the dtype bool or i64, or f32 for a float.
  Term number_kind = {};
  Terms domain = {};  // what its arithmetic needed
  std::string text = {};
  Shape ints = {};
  std::vector<Array> arrays = {};

  static Object Of(const Arg& constant);
  static Object Of(Array array) { return {.kind = Kind::kArray, .arrays = {std::move(array)}}; }
  static Object Of(Shape ints) { return {.kind = Kind::kInts, .ints = std::move(ints)}; }
  static Object Of(std::vector<Array> arrays) {
    return {.kind = Kind::kArrays, .arrays = std::move(arrays)};
  }
  // A bool, an integer or a dtype.
  static Object Of(Term term);

  bool is(Kind other) const { return kind == other; }
  bool is_none() const { return kind == Kind::kNone; }
  bool is_array() const { return kind == Kind::kArray; }
  bool is_number() const { return kind >= Kind::kBool && kind <= Kind::kNumber; }

  // Where the engine would refuse the object, these throw Impossible.
  const Object& As(Kind wanted) const;
  const Array& array() const { return As(Kind::kArray).arrays[0]; }
  Term integer() const { return As(Kind::kInt).term; }
  Terms items() const { return As(Kind::kInts).ints.Items(); }
  bool flag() const { return Decide(As(Kind::kBool).term); }
  Object AsNumber() const;
  // A number as an element of that dtype.
  Term CastTo(Term dtype) const;
};

using Objects = std::vector<Object>;

struct Application {
  OpId op;  // none for a call of any pointwise op
  Objects args;
  int place = 0;
};

// Resolves a dim, or a position in a list, that may count from the end. A 0-D tensor has dim 0.
int DimOf(Term dim, size_t rank);
// The same for a list without repeats.
std::vector<int> DimsOf(const Terms& dims, size_t rank);
// An integer that only ranks and choices decide.
int Fixed(Term integer);
// How many tensors a list has.
int CountOf(Term count);

}  // namespace graphopt::prove
