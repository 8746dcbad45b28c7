// The memory that a CPU kernel works in: how much, and that its old contents do not matter.
#include <cfenv>

#include "kernels/internal/cpu/block_program.h"
#include "runtime/src/backends/backend.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

Plan PlanOfOneKernel(std::string_view text) {
  Graph graph = Parse(text);
  Plan plan = Must(MakePlan(graph, *MakeCpuBackend(1)));
  EXPECT_EQ(plan.steps.size(), 1) << text;
  return plan;
}

TEST(CpuScratch, DoesNotGrowWithTheNumberOfShortRowsOrColumns) {
  for (const char* text : {"graph(x: u8[16777216, 3]) { return amax(x, [1]) }",
                           "graph(x: u8[3, 16777216]) { return amax(x, [0]) }",
                           "graph(x: f32[200, 1048576]) { return sum(x, [0]) }",
                           "graph(x: f32[16777216, 3]) { return sub(x, amax(x, [1], True)) }"}) {
    const cpu::BlockProgram program(std::get<Kernel>(PlanOfOneKernel(text).steps[0].work),
                                    cpu::BestIsa());
    EXPECT_LT(program.ScratchBytes(4), 1 << 20) << text;
  }
}

TEST(CpuScratch, FinishesManyShortRowsAndColumns) {
  ExpectLikeReference(Device::kCpu, Parse(R"(graph(x: f32[9001, 3], y: f32[301, 100]) {
    top = amax(y, [1], True)
    return sum(x, [1]), sum(reshape(x, [3, 9001]), [0]), top, sum(sub(y, top), [1]), sum(y, [0]) })"));
}

// Arithmetic on a signalling NaN raises a flag, even in a lane whose result is dropped.
TEST(CpuScratch, IsNeverComputedWithBeforeItIsWritten) {
  constexpr uint32_t kSignallingNaN = 0x7FA00000;
  for (const char* text :
       {"graph(x: f32[5]) { return div(x, sqrt(x)) }",
        "graph(x: f32[7, 9], r: f32[7, 1]) { return div(x, mul(sum(x, [1], True), sqrt(r))) }",
        "graph(x: f32[33, 17], y: f32[17, 33]) { return mul(x, permute(y, [1, 0])) }"}) {
    const Plan plan = PlanOfOneKernel(text);
    std::vector<std::vector<float>> buffers;
    std::vector<void*> addresses;
    for (const int buffer : plan.steps[0].buffers)
      addresses.push_back(buffers.emplace_back(plan.buffers[buffer].size_bytes / 4, 2.0F).data());
    const cpu::BlockProgram program(std::get<Kernel>(plan.steps[0].work), cpu::BestIsa());
    Tensor scratch({DType::kU32, {program.ScratchBytes(1) / 4}});
    std::fill_n(reinterpret_cast<uint32_t*>(scratch.data()), scratch.numel(), kSignallingNaN);
    std::feclearexcept(FE_ALL_EXCEPT);
    program.Run(addresses, scratch.data(), 1);
    EXPECT_EQ(std::fetestexcept(FE_INVALID | FE_DIVBYZERO), 0) << text;
  }
}

}  // namespace
}  // namespace graphopt::test
