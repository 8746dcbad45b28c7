#include "runtime/src/backends/cpu/cpu_gemm.h"

#include <utility>

#include "ir/internal/core/dtypes.h"
#include "kernels/internal/cpu/product_loops.h"
#include "runtime/src/backends/cpu/finishing.h"

namespace graphopt {
namespace {

using enum Primitive;

cpu::OperandMatrix MatrixOf(const Gemm::Operand& operand, int buffer, int64_t rows,
                            int64_t columns) {
  const int64_t lines = operand.column_major ? columns : rows;
  return {.dtype = operand.dtype,
          .buffer = buffer,
          .offset = operand.offset,
          .batch_stride = operand.batch_stride,
          .axes = {{lines, operand.leading_stride}},
          .width = operand.column_major ? rows : columns,
          .transposed = operand.column_major};
}

// Whether the scales depend on more than an element's row and column.
bool ScalesEachBlock(const Gemm& gemm) {
  return gemm.scaling == Gemm::Scaling::kBlockwise ||
         (gemm.scaling == Gemm::Scaling::kRow && (gemm.batch > 1 || gemm.cut != GroupCut::kNone));
}

Kernel FinishOf(const Gemm& gemm, const Kernel* next) {
  const DType real = ComputeDType(gemm.a.dtype);
  cpu::Finishing finish(next != nullptr
                            ? *next
                            : cpu::BareKernel({gemm.result_rows(), gemm.n}, 1, gemm.num_buffers()),
                        real);
  Emitter& emit = finish.emit();
  const auto apply = [&](Primitive primitive, int a, int b = -1) {
    return emit.Apply(primitive, real, a, b);
  };
  const auto times = [&](int a, double number) {
    return apply(kMul, a, emit.Constant(number, real));
  };
  int value = finish.sums();
  if (gemm.scaling != Gemm::Scaling::kNone && !ScalesEachBlock(gemm)) {
    const int64_t step = gemm.scaling == Gemm::Scaling::kRow ? 1 : 0;
    const int of_a = finish.Load(DType::kF32, finish.Strided(Gemm::kScaleA, step, 0));
    const int of_b = finish.Load(DType::kF32, finish.Strided(Gemm::kScaleB, 0, step));
    // With the smaller scale first, nothing overflows unless the result does.
    for (const Primitive pick : {kClampMax, kClampMin})
      value = apply(kMul, value, apply(pick, of_a, of_b));
  }
  if (gemm.alpha != 1) value = times(value, gemm.alpha);
  if (gemm.bias)
    value = apply(kAdd, value, finish.Load(*gemm.bias, finish.Strided(gemm.bias_buffer(), 0, 1)));
  if (gemm.addend)
    value = apply(kAdd, value, finish.Load(*gemm.addend, finish.Dense(gemm.addend_buffer())));
  if (gemm.activation == Gemm::Activation::kRelu)
    value = apply(kClampMin, value, emit.Constant(0, real));
  if (gemm.activation == Gemm::Activation::kGeluTanh) {
    const int cubic =
        apply(kAdd, value, times(apply(kMul, apply(kMul, value, value), value), 0.044715));
    const int weight =
        apply(kAdd, apply(kTanh, times(cubic, 0.7978845608028654)), emit.Constant(1, real));
    value = apply(kMul, times(value, 0.5), weight);
  }
  return finish.Done(emit.Convert(value, gemm.result), finish.Dense(Gemm::kResult));
}

// Of a kernel with one column.
Kernel AsOneRow(Kernel kernel) {
  const auto shift = [&](Ints& by_dim, int64_t first) {
    if (by_dim.empty()) return;
    by_dim.resize(kernel.num_row_dims);
    by_dim.insert(by_dim.begin(), first);
  };
  shift(kernel.dims, 1);
  for (Instr& instr : kernel.instrs) shift(instr.access.strides, 0);
  for (Store& store : kernel.stores) shift(store.access.strides, 0);
  kernel.num_row_dims = 1;
  kernel.Analyze();
  return kernel;
}

}  // namespace

std::string CpuRefusal(const Gemm& gemm) {
  for (const DType dtype : {gemm.a.dtype, gemm.b.dtype}) {
    if (!cpu::HasProductLoops(dtype)) return Cat("the CPU has no product of ", dtype);
  }
  return gemm.scaling == Gemm::Scaling::kMx ? "the CPU's product takes no block scales of e8m0"
                                            : "";
}

cpu::Multiplication MultiplicationOf(const Gemm& gemm, const Kernel* next) {
  if (gemm.n == 1 && gemm.batch == 1 && gemm.cut == GroupCut::kNone && !ScalesEachBlock(gemm)) {
    // One column lies as one row would, which reads the large operand where it is.
    cpu::Multiplication flipped{.n = gemm.m,
                                .k = gemm.k,
                                .a = MatrixOf(gemm.b, Gemm::kB, gemm.k, 1),
                                .b = MatrixOf(gemm.a, Gemm::kA, gemm.m, gemm.k),
                                .finish = FinishOf(gemm, next)};
    for (cpu::OperandMatrix* matrix : {&flipped.a, &flipped.b})
      matrix->transposed = !matrix->transposed;
    flipped.finish = AsOneRow(std::move(flipped.finish));
    return flipped;
  }
  return {.batch = gemm.batch,
          .m = gemm.m,
          .n = gemm.n,
          .k = gemm.k,
          .a = MatrixOf(gemm.a, Gemm::kA, gemm.m, gemm.k),
          .b = MatrixOf(gemm.b, Gemm::kB, gemm.k, gemm.n),
          .constant_b = gemm.constant_b,
          .finish = FinishOf(gemm, next),
          .cut = gemm.cut,
          .offsets_buffer = gemm.offsets_buffer(),
          .scales = ScalesEachBlock(gemm) ? std::vector{ScaleLayout(gemm, 0), ScaleLayout(gemm, 1)}
                                          : std::vector<ScaleLayout>{}};
}

}  // namespace graphopt
