// Makes small graphs that have the form of a rule's pattern.
#pragma once

#include <optional>

#include "patterns/internal/rule.h"
#include "runtime/src/check/random.h"

namespace graphopt {

// Most tensors of an instance have this type, and the rest one that is related to it.
struct Theme {
  TensorType type;
  // No tensor strays from the type, so that a rule on one tensor can be run on all its values.
  bool strict = false;
};

Theme RandomTheme(Random& random);

// Nothing if the choices that it made do not fit together. The rule's checks may still fail.
std::optional<Graph> MakeInstance(const Registry& registry, const Rule& rule, const Theme& theme,
                                  Random& random);

}  // namespace graphopt
