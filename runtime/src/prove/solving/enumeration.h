// Deciding a condition on floats and integers by trying every value.
#pragma once

#include "runtime/src/prove/solving/script.h"

namespace graphopt::prove {

// How many bits its inputs have together.
int BitsOfInputs(Term condition);
// The first values, of up to 32 bits together, that make it true.
Solution Enumerate(Term condition);

}  // namespace graphopt::prove
