// What a rule spells out, which is where it is most likely to be wrong.
#pragma once

#include <vector>

#include "patterns/internal/rule.h"

namespace graphopt {

struct Mentions {
  // Each constant once: of the pattern, of the expressions, of the definitions that they call, and
  // of what the pattern's declared ops mean.
  std::vector<Arg> literals;
  // The integers among them that a dim of a small graph can be, and their neighbours.
  Ints sizes;
  // The highest rank that a shape, a dim or a comparison with a rank or a length speaks of.
  int rank = 0;
  // The same for lengths alone.
  int items = 0;
};

Mentions MentionsOf(const Registry& registry, const Rule& rule);

// The name of the built-in function that an expression calls, or else an empty string.
std::string_view BuiltinFunctionOf(const Registry& registry, const Expr& expr);

// Whether the parameter's integers count dims, or are the sizes of dims.
bool NamesDims(const Param& param);
bool NamesShape(const Param& param);

}  // namespace graphopt
