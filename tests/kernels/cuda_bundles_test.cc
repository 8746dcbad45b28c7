// Many kernels in one launch.
#include <algorithm>

#include "kernels/internal/bundle.h"
#include "kernels/internal/cuda/generator.h"
#include "runtime/src/backends/cuda/kernel_library.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

// Its buffers are x, a scale, their product, and the product's sum and maximum. Some more, which it
// leaves alone, fill a launch's arguments with fewer members.
Bundle ScalingBundle(const std::vector<int64_t>& sizes) {
  const auto total = [](Reduction::Kind kind, int buffer) {
    return Reduction{.kind = kind, .value = 2, .outputs = {{0, DType::kF32, {buffer, {0}}}}};
  };
  Bundle bundle{{.dims = {std::ranges::max(sizes)},
                 .instrs = {{.primitive = Primitive::kLoad, .access = {0, {1}}},
                            {.primitive = Primitive::kLoad, .access = {1, {0}}},
                            {.primitive = Primitive::kMul, .operands = {0, 1, -1}}},
                 .stores = {{2, {2, {1}}}},
                 .reductions = {total(Reduction::Kind::kSum, 3), total(Reduction::Kind::kMax, 4)},
                 .num_buffers = 80},
                {}};
  bundle.kernel.Analyze();
  // Each member's x and product start where the last one's ended, but aligned.
  int64_t start = 0;
  for (const int64_t size : sizes) {
    const int64_t own = 4 * std::ssize(bundle.members);
    bundle.members.push_back({size, {start, own, start, own, own}});
    bundle.members.back().offsets_bytes.resize(bundle.kernel.num_buffers);
    start += RoundUp(4 * size, 16);
  }
  return bundle;
}

TEST(Bundles, RunMembersOfAnySizeInAFewLaunchesOfOneKernel) {
  // Less than a vector, whole vectors, a rest, and several blocks. One launch cannot take them all.
  std::vector<int64_t> sizes(60, 3);
  std::ranges::copy(Ints{1, 4, 9001, 1027, 8192}, sizes.begin());
  sizes.back() = 12290;
  const Bundle bundle = ScalingBundle(sizes);
  std::vector<Traffic> counted;
  const std::unique_ptr<cuda::Seam> seam = cuda::MakeEmulator({.traffic = &counted});
  cuda::KernelLibrary library;
  const Selection selection = library.Select(bundle);
  ASSERT_EQ(selection.launches.size(), 2);
  EXPECT_EQ(library.PendingSource().names.size(), 1);
  Must(library.Compile(*seam, [](const absl::Status& status) { Must(status); }));

  // Small integers, so that sums are exact in any order. The gaps must keep them.
  const int64_t count = bundle.members.back().offsets_bytes[0] / 4 + sizes.back() + 2;
  std::vector<float> start(count);
  for (int64_t i = 0; i < count; ++i) start[i] = static_cast<float>(i * 7 % 11 - 3);
  std::vector<Memory> memory;
  for (int i = 0; i < bundle.kernel.num_buffers; ++i) {
    memory.push_back(Must(seam->Allocate(4 * count)));
    Must(seam->Upload(memory.back().get(), start.data(), 4 * count));
  }
  std::vector<void*> buffers(sizes.size() * memory.size());
  for (size_t i = 0; i < buffers.size(); ++i) buffers[i] = memory[i % memory.size()].get();
  const Memory scratch = Must(seam->Allocate(selection.scratch_bytes));
  const Memory counters = Must(seam->Allocate(selection.zeroed_bytes));
  Must(seam->Clear(counters.get(), selection.zeroed_bytes));
  buffers.insert(buffers.end(), {scratch.get(), counters.get()});
  for (const Selection::Launch& launch : selection.launches) {
    Must(launch.start(buffers));
    EXPECT_EQ(counted.back(), launch.traffic);
  }

  std::vector<std::vector<float>> expected(memory.size(), start);
  for (size_t i = 0; i < sizes.size(); ++i) {
    const int64_t first = bundle.members[i].offsets_bytes[0] / 4;
    expected[3][i] = 0;
    expected[4][i] = -1000;
    for (int64_t at = first; at < first + sizes[i]; ++at) {
      expected[3][i] += expected[2][at] = start[at] * start[i];
      expected[4][i] = std::max(expected[4][i], expected[2][at]);
    }
  }
  for (size_t i = 0; i < memory.size(); ++i) {
    std::vector<float> got(count);
    Must(seam->Download(got.data(), memory[i].get(), 4 * count));
    EXPECT_EQ(got, expected[i]) << "buffer " << i;
  }
}

TEST(Bundles, ReadTheirArgumentsInPlace) {
#ifndef GRAPHOPT_HAVE_CUDA
  GTEST_SKIP() << "built without the CUDA Toolkit";
#endif
  cuda::KernelLibrary library;
  library.Select(ScalingBundle(std::vector<int64_t>(60, 50000)));
  const cuda::Module::Binary binary = Must(
      Must(cuda::LoadModule())->Compile(cuda::GpuPlatform() + library.PendingSource().text, 75));
  EXPECT_THAT(binary.log, HasSubstr(" 0 bytes stack frame, 0 bytes spill stores"));
  EXPECT_THAT(binary.ptx, HasSubstr("ld.global.v4"));
}

}  // namespace
}  // namespace graphopt::test
