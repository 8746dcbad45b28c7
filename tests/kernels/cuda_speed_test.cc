// What the large kernels need to run at the speed of memory, as far as it shows without a GPU.
#include <map>
#include <regex>
#include <set>
#include <tuple>

#include "bench/workloads.h"
#include "kernels/internal/cuda/generator.h"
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

void ExpectFastCode(const Workload& workload) {
  SCOPED_TRACE(workload.name);
  Graph graph = Optimized(Parse(workload.graph));
  Must(Lower(graph, BuiltinRules()));
  const Plan plan = Must(MakePlan(graph, *cuda::MakeBackend(cuda::MakeEmulator({}))));
  std::string all_ptx;
  for (const Step& step : plan.steps) {
    if (step.traffic.bytes_read < 1 << 20) continue;
    SCOPED_TRACE(step.description);
    const std::string source = cuda::GenerateSource(std::array{&step}).text;
    const cuda::Module::Binary binary =
        Must(Must(cuda::LoadModule())->Compile(cuda::GpuPlatform() + source, 90));
    EXPECT_THAT(binary.log,
                HasSubstr(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"));

    // An H100 delivers some 3 TB/s after some 600 ns, which is 14 KB for each multiprocessor to
    // have asked for. That is doubled, since a warp also spends time on other things.
    const int registers = std::stoi(Matches(binary.log, "Used ([0-9]+) registers").at(0));
    const int64_t blocks =
        std::min<int64_t>({8, 65536 / (RoundUp(registers, 8) * cuda::kBlockThreads),
                           CeilDiv(cuda::ChooseGeometry(std::get<Kernel>(step.work)).blocks, 132)});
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
