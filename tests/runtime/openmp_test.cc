// A caller's parallel region leaves a plan one thread, whatever it was planned for.
#include <omp.h>

#include "tests/support/support.h"

namespace graphopt::test {
namespace {

TEST(OpenMp, APlanRunsInsideTheCallersParallelRegion) {
  const Graph graph = Parse(R"(
    graph(a: f32[300, 400], b: f32[400, 300], x: f32[4, 16, 20, 20], w: f32[16, 16, 1, 1]) {
      dx, dw, db = convolution_backward(x, x, w, [16], [1, 1], [0, 0], [1, 1], False, [0, 0], 1,
                                        [1, 1, 1])
      return mm(a, b), dx, dw
    })");
  TensorMap ones = RandomInputs(graph, 0);
  for (auto& [name, tensor] : ones) {
    for (int64_t i = 0; i < tensor.numel(); ++i) tensor.SetFloat(i, 1);
  }
  const auto compile = [&] {
    return Must(Executable::Compile(graph, BuiltinRules(), {.device = Device::kCpu, .threads = 4}));
  };
  const auto expect_right = [&](Executable& executable) {
    const TensorMap results = Must(executable.Run(ones));
    for (const auto& [name, sum] :
         {std::pair("output_0", 400), {"output_1", 16}, {"output_2", 1600}}) {
      const Tensor& result = results.at(name);
      for (int64_t i = 0; i < result.numel(); ++i) ASSERT_EQ(result.GetFloat(i), sum) << name;
    }
  };
  Executable made_outside = compile();
#pragma omp parallel num_threads(2)
  if (omp_get_thread_num() == 1) {
    expect_right(made_outside);
    Executable made_inside = compile();
    expect_right(made_inside);
  }
}

}  // namespace
}  // namespace graphopt::test
