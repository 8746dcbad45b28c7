// graphopt.gemm in ops that PyTorch runs on the CPU and on CUDA alike.
#pragma once

#include "ir/internal/ops/ops.h"
#include "ir/src/formats/pt2/writer/program.h"

namespace graphopt::pt2 {

// If all of a gemm's terms have its result's type, so has each op that is written, as in the model
// that it was fused from. Otherwise they compute in f32.
TensorId WriteGemm(Program& program, Op op, const Args& args, const TensorType& type);

}  // namespace graphopt::pt2
