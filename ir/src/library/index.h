// Type inference for the ops of index.def.
#pragma once

#include "ir/src/infer.h"

namespace graphopt::infer {}  // namespace graphopt::infer
