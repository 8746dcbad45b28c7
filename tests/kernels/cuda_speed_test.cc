// What the large kernels need to run at the speed of memory, as far as it shows without a GPU.
#include <map>
#include <regex>
#include <set>
#include <tuple>

#include "bench/workloads.h"
#include "graphopt/patterns/fp8.h"
#include "kernels/internal/cuda/generator.h"
#include "kernels/internal/cuda/integers.h"
#include "runtime/src/backends/cuda/cuda_backend.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

using bench::Workload;

std::vector<std::string> Matches(const std::string& text, const char* pattern) {
  const std::regex regex(pattern);
  std::vector<std::string> found;
  for (std::sregex_iterator next(text.begin(), text.end(), regex), end; next != end; ++next)
    found.push_back(next->str(1));
  return found;
}

// The most 16-byte loads that come with no store or barrier between them.
int LoadsInFlight(const std::string& ptx) {
  int most = 0;
  int count = 0;
  for (const std::string& word :
       Matches(ptx, R"(\b(ld\.global[.a-z]*\.v4\.[ubf]32|st\.global|st\.shared|bar\.sync))")) {
    count = word.starts_with("ld") ? count + 1 : 0;
    most = std::max(most, count);
  }
  return most;
}

Plan LargePlan(const std::string& text) {
  Graph graph = Optimized(Parse(text));
  Must(Lower(graph, BuiltinRules()));
  return Must(MakePlan(graph, *cuda::MakeBackend(cuda::MakeEmulator({}))));
}

cuda::Geometry GeometryOf(const Step& step) {
  return cuda::ChooseGeometry(cuda::NarrowIntegers(std::get<Kernel>(step.work)));
}

cuda::Module::Binary CompiledForH100(const Step& step) {
  const std::string source = cuda::GenerateSource(std::array{&step}).text;
  return Must(Must(cuda::LoadModule())->Compile(cuda::GpuPlatform() + source, 90));
}

void ExpectFastCode(const Workload& workload) {
  SCOPED_TRACE(workload.name);
  const Plan plan = LargePlan(workload.graph);
  std::string all_ptx;
  for (const Step& step : plan.steps) {
    if (step.traffic.bytes_read < 1 << 20) continue;
    SCOPED_TRACE(step.description);
    const cuda::Module::Binary binary = CompiledForH100(step);
    EXPECT_THAT(binary.log,
                HasSubstr(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"));

    // An H100 delivers some 3 TB/s after some 600 ns, which is 14 KB for each multiprocessor to
    // have asked for. That is doubled, since a warp also spends time on other things.
    const int registers = std::stoi(Matches(binary.log, "Used ([0-9]+) registers").at(0));
    const int64_t blocks =
        std::min<int64_t>({8, 65536 / (RoundUp(registers, 8) * cuda::kBlockThreads),
                           CeilDiv(GeometryOf(step).blocks.value, 132)});
    EXPECT_GE(blocks * cuda::kBlockThreads * LoadsInFlight(binary.ptx) * 16, 28000)
        << registers << " registers, " << blocks << " blocks";
    all_ptx += binary.ptx;
  }
  EXPECT_THAT(all_ptx,
              HasSubstr(workload.name.starts_with("batch_norm") ? "st.global.v4"
                                                                : "cvt.rn.satfinite.e4m3x2.f32"));
}

TEST(LargeKernels, LoadWideAndAheadConvertInPairsAndSpillNothing) {
#ifndef GRAPHOPT_HAVE_CUDA
  GTEST_SKIP() << "built without the CUDA Toolkit";
#endif
  for (const Workload& workload : bench::Fp8Workloads(4096, 4096)) ExpectFastCode(workload);
  for (const Workload& workload : bench::BatchNormWorkloads(64, 56)) ExpectFastCode(workload);
}

TEST(LargeKernels, HoldBlocksOf128InRegisters) {
#ifndef GRAPHOPT_HAVE_CUDA
  GTEST_SKIP() << "built without the CUDA Toolkit";
#endif
  Graph graph = Parse(R"(
    graph(x: bf16[4096, 4096], g: bf16[4096, 4096], u: bf16[4096, 4096], tangent: bf16[4096, 4096],
          v: bf16[4096, 4096] = parameter("v"), w: bf16[4096, 4096] = parameter("w")) {
      p = silu_backward(mul(tangent, u), g)
      q = mul(tangent, silu(g))
      return mm(p, v), mm(t(p), x), mm(q, w), mm(t(q), x), mm(x, t(v)), mm(x, t(w))
    })");
  Must(ConvertToFp8(graph, {.recipe = Fp8Options::Recipe::kBlockwise}));
  std::set<std::string> sources;
  for (const Plan plan = LargePlan(PrintGraph(graph)); const Step& step : plan.steps) {
    if (step.kind == "gemm" || !sources.insert(cuda::GenerateSource(std::array{&step}).text).second)
      continue;
    SCOPED_TRACE(step.description);
    const cuda::Module::Binary binary = CompiledForH100(step);
    EXPECT_THAT(binary.log, HasSubstr(" 0 bytes stack frame, 0 bytes spill stores"));
    EXPECT_GE(LoadsInFlight(binary.ptx), 8);
    // With a division for each element's scale there would be 64 more for each cast.
    EXPECT_LE(Matches(binary.ptx, R"(\b(div\.rn))").size(), step.written.size() > 4 ? 200 : 32);
  }
  // The input, a weight, and both gradients together.
  EXPECT_EQ(sources.size(), 3);
}

// From the first wide load to the barrier after it, which is one vector's work. That includes the
// divisions that only extreme values take. The assembler makes nothing of a move or of a sign.
TEST(LargeKernels, TakeFewInstructionsForTheGradientOfAGateInFp8) {
#ifndef GRAPHOPT_HAVE_CUDA
  GTEST_SKIP() << "built without the CUDA Toolkit";
#endif
  const Plan plan = LargePlan(R"(
    graph(d: bf16[8192, 14336], g: bf16[8192, 14336], u: bf16[8192, 14336], s: f32[], r: f32[]) {
      p, p_top = graphopt.quantize_amax(silu_backward(mul(d, u), g), s, e5m2, min=-57344.0, max=57344.0)
      q, q_top = graphopt.quantize_amax(mul(d, silu(g)), r, e5m2, min=-57344.0, max=57344.0)
      return p, t(p), p_top, q, t(q), q_top
    })");
  ASSERT_EQ(plan.steps.size(), 1);
  const std::string ptx = CompiledForH100(plan.steps[0]).ptx;
  const size_t start = ptx.find("ld.global.v4");
  std::vector<std::string> instructions = Matches(
      ptx.substr(start, ptx.find("bar.sync", start) - start), R"(\t(?:@!?%p\d+ )?([a-z][\w.]+)\s)");
  std::erase_if(instructions, [](const std::string& name) {
    return name.starts_with("mov.") || name == "neg.f32" || name == "abs.f32";
  });
  constexpr int kLanes = 8;
  EXPECT_EQ(std::ranges::count(instructions, "rcp.approx.ftz.f32"), kLanes);
  EXPECT_LE(instructions.size(), 47 * kLanes);
}

TEST(LargeKernels, KeepEightLanesBesideIndicesAndTargets) {
  for (const char* text : {
           R"(graph(x: bf16[32, 2048, 2048]) {
             return softmax(where(ge(unsqueeze(arange(0, 2048), 1), arange(0, 2048)), x, -inf), -1) })",
           R"(graph(x: bf16[32, 2048], position: i64[]) {
             return softmax(where(le(sub(arange(0, 2048), position), 0), x, -inf), -1) })",
           R"(graph(x: bf16[4096, 128256], target: i64[4096], d: f32[]) {
             logs = log_softmax(cast(x, f32), -1)
             loss, count = nll_loss_forward(logs, target, None, 1, -100)
             back = nll_loss_backward(d, logs, target, None, 1, -100, count)
             return loss, cast(_log_softmax_backward_data(back, logs, 1, f32), bf16) })",
           "graph(x: bf16[32, 128256]) { return argmax(x, 1) }"}) {
    int large = 0;
    for (const Step& step : LargePlan(text).steps) {
      if (step.traffic.bytes_read < 1 << 17 || step.traffic.bytes_read < step.traffic.bytes_written)
        continue;
      ++large;
      EXPECT_EQ(GeometryOf(step).lanes, 8) << step.description << " of " << text;
    }
    EXPECT_GT(large, 0) << text;
  }
}

TEST(LargeKernels, HaveNoMoreTilesThanAreResident) {
  for (const int64_t columns : {1088, 4096, 14336, 40000}) {
    const Plan plan = LargePlan(Cat("graph(x: bf16[8192, ", columns, "]) { return neg(x), t(x) }"));
    const int64_t blocks = GeometryOf(plan.steps.at(0)).blocks.value;
    EXPECT_LE(blocks, cuda::kResidentBlocks) << columns;
    EXPECT_GT(blocks, cuda::kResidentBlocks / 2) << columns;
  }
}

struct Accesses {
  // Of the 32-byte sectors that each store of a warp touches, the share that it fills.
  double sectors_filled;
  // Of the bytes loaded, the share that come 16 to an instruction.
  double loaded_wide;
};

Accesses Watch(const Workload& workload) {
  using Access = cuda::EmulatorOptions::Access;
  std::map<std::tuple<int, int64_t, int, int>, int> times_at_site;
  std::set<std::tuple<int, int64_t, int, int, int, uintptr_t>> sectors;
  double stored = 0;
  double loaded = 0;
  double wide = 0;
  std::vector<Traffic> launches;
  const auto count = [&](const Access& access) {
    const auto bytes = static_cast<double>(access.size_bytes);
    (access.write ? stored : loaded) += bytes;
    if (!access.write && access.size_bytes == 16) wide += bytes;
    if (!access.write) return;
    const int launch = static_cast<int>(launches.size());
    const int turn = times_at_site[{launch, access.block, access.thread, access.site}]++;
    sectors.emplace(launch, access.block, access.thread / 32, access.site, turn,
                    access.address / 32);
  };
  const Graph graph = Optimized(Parse(workload.graph));
  Emulated(graph, {.traffic = &launches, .watch = count}).Run(RandomInputs(graph, 1));
  return {stored / (32.0 * static_cast<double>(sectors.size())), wide / loaded};
}

// What is missing of 100% are the scale, which each thread loads, and the results of reductions.
TEST(LargeKernels, LoadWideAndStoreWholeSectorsInBothOrientations) {
  for (const Workload& workload : bench::Fp8Workloads(64, 1024)) {
    const Accesses accesses = Watch(workload);
    EXPECT_GT(accesses.sectors_filled, 0.97) << workload.name;
    EXPECT_GT(accesses.loaded_wide, 0.85) << workload.name;
  }
}

TEST(LargeKernels, TransposeFp8InWholeWords) {
  const Accesses accesses = Watch({"", "graph(q: e4m3fn[128, 192]) { return contiguous(t(q)) }"});
  EXPECT_EQ(accesses.sectors_filled, 1);
  EXPECT_EQ(accesses.loaded_wide, 1);
}

// Batches that end inside a row and inside a tile, beside loads that are broadcast.
TEST(LargeKernels, GiveTheReferencesValuesWhenLoadsGoAhead) {
  const Graph graph = Parse(R"(
    graph(x: bf16[37, 1208], w: bf16[1208], y: f32[333, 100], q: e4m3fn[208, 176]) {
      return mul(x, w), amax(x, [1]), neg(y), t(y), t(q), cast(cast(q, f32), e5m2), sum(cast(q, f32))
    })");
  ExpectLikeReference(Device::kCudaEmu, graph);
}

TEST(LargeKernels, StoreWholeSectorsOfF32) {
  EXPECT_GT(Watch(bench::BatchNormWorkloads(2, 24)[0]).sectors_filled, 0.9);
  EXPECT_EQ(Watch({"", "graph(x: f32[64, 128]) { return neg(x), t(x) }"}).sectors_filled, 1);
  // The measures see accesses that are scattered.
  const Accesses odd = Watch({"", "graph(x: f32[4095]) { return stack([x, neg(x)], 1) }"});
  EXPECT_LT(odd.sectors_filled, 0.6);
  EXPECT_EQ(odd.loaded_wide, 0);
}

}  // namespace
}  // namespace graphopt::test
