// The terms of machine.h in SMT-LIB's floats and bit vectors.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "runtime/src/prove/terms/term.h"

namespace graphopt::prove {

// The dtype of the fewest values that certainly holds an f64 or an i64.
DType NarrowestType(Term value);

struct MachineText {
  // Without it, only comparing and choosing are spelled out. A float is then an integer: its place
  // in the order of all f64s, with -0 at -1.
  bool arithmetic;
  std::function<std::string(Term)> name;

  // Whether a float is a Float32 to Z3, which is far cheaper in arithmetic.
  bool IsSingle(Term value) const;
  // Nothing for a variable, and for a function such as exp.
  std::optional<std::string> Definition(Term term) const;
  // For a float, this also declares its bits, as the name with a "b".
  std::string Declaration(Term term, const std::string& own_name) const;
  std::string Identical(Term a, Term b) const;

 private:
  std::string InFormat(Term value, bool single) const;
  std::string Operation(std::string_view operation, Term term, bool single) const;
  std::optional<std::string> OfPlaces(Term term) const;
  std::optional<std::string> FloatOp(Term term) const;
  std::optional<std::string> IntegerOp(Term term) const;
  std::optional<std::string> Converted(Term term) const;
  std::string Compared(Term term) const;
};

}  // namespace graphopt::prove
