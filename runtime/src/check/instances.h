// Makes small graphs that have the form of a rule's pattern.
#pragma once

#include <optional>

#include "runtime/src/check/mentions.h"
#include "runtime/src/check/random.h"

namespace graphopt {

// Most tensors of an instance have this type, and the rest one that is related to it.
struct Theme {
  TensorType type;
  // No tensor strays from the type, so that a rule on one tensor can be run on all its values.
  bool strict = false;
};

// The search goes two ranks beyond those that the rule mentions, and at least to 6.
int HighestRank(const Mentions& mentions);

Theme RandomTheme(const Mentions& mentions, Random& random);
DType RandomDType(Random& random);
Arg RandomNumber(const Mentions& mentions, Random& random);
Arg RandomString(const Mentions& mentions, Random& random);

// Nothing if the choices that it made do not fit together. The rule's checks may still fail.
std::optional<Graph> MakeInstance(const Registry& registry, const Rule& rule,
                                  const Mentions& mentions, const Theme& theme, Random& random);

}  // namespace graphopt
