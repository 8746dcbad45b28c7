// The ops of control.def: their type inference.
#pragma once

#include "ir/src/ops/infer.h"

namespace graphopt::infer {

Function Cond;

}  // namespace graphopt::infer
