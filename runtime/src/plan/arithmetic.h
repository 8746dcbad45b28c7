// The multiplications and additions of a step's products.
#pragma once

#include "runtime/src/plan/work.h"

namespace graphopt {

struct Arithmetic {
  double operations = 0;
  DType dtype = DType::kF32;  // of the operands
};

Arithmetic ArithmeticOf(const Work& work);

}  // namespace graphopt
