#include "kernels/internal/cuda/specializer.h"

#include <algorithm>
#include <utility>

#include "kernels/internal/cuda/bundles.h"
#include "kernels/internal/cuda/generator.h"
#include "kernels/internal/cuda/integers.h"
#include "kernels/internal/cuda/stages.h"

namespace graphopt::cuda {
namespace {

Launches KernelLaunches(const Kernel& kernel, const std::vector<bool>& varies, bool sizes_vary) {
  const Variation variation(kernel, varies, sizes_vary);
  const Geometry geometry = ChooseGeometry(kernel, variation);
  Launches launches{.scratch_bytes = geometry.scratch_bytes, .num_counters = geometry.num_counters};
  Launch& launch = launches.list.emplace_back(Launch{GenerateKernel(kernel, geometry, variation),
                                                     {},
                                                     geometry.blocks.value,
                                                     geometry.shared_bytes,
                                                     geometry.traffic});
  launch.PassInOrder(kernel.num_buffers + (geometry.num_counters > 0 ? 2 : 0));
  return launches;
}

// A kernel near this one whose varying sizes, strides and offsets allow the widest vectors.
Kernel Aligned(const Kernel& kernel, const std::vector<bool>& varies) {
  constexpr int64_t kMostLanes = 16;
  std::vector<int64_t> numbers = NumbersOf(kernel);
  for (size_t i = 0; i < numbers.size(); ++i) {
    // A constant's bits may be any, so this must not overflow.
    if (varies[i]) numbers[i] = std::max(numbers[i] / kMostLanes, int64_t{1}) * kMostLanes;
  }
  Kernel aligned = WithNumbers(kernel, numbers);
  for (size_t i = 0; i < kernel.instrs.size(); ++i) aligned.instrs[i].bits = kernel.instrs[i].bits;
  return aligned;
}

void AddLikely(Launches& launches, Launches other) {
  for (Launch& launch : other.list) launches.likely.push_back(std::move(launch.code.text));
}

}  // namespace

History::Lesson Specializer::Observe(std::vector<int64_t> structure,
                                     const std::vector<int64_t>& numbers) {
  if (!sizes_vary_) return {std::vector<bool>(numbers.size())};
  return history_.Observe(std::move(structure), numbers);
}

Launches Specializer::Of(const Kernel& kernel) {
  const Kernel narrow = NarrowIntegers(kernel);
  const auto [varies, earlier] = Observe(StructureOf(narrow), NumbersOf(narrow));
  Launches launches = KernelLaunches(narrow, varies, sizes_vary_);
  if (std::ssize(launches.list[0].code.words) > kMostWords)
    return KernelLaunches(narrow, std::vector<bool>(varies.size()), sizes_vary_);
  if (earlier.empty()) return launches;
  // Of two lengths in a row, one needs single lanes if any does.
  AddLikely(launches, KernelLaunches(WithNumbers(narrow, earlier), varies, true));
  AddLikely(launches, KernelLaunches(Aligned(narrow, varies), varies, true));
  return launches;
}

Launches Specializer::Of(const Bundle& bundle) {
  const Kernel narrow = NarrowIntegers(bundle.kernel);
  std::vector<bool> varies = Observe(StructureOf(narrow), NumbersOf(narrow)).varies;
  // The first number is the size, which differs among the members.
  varies[0] = true;
  return BundleLaunches(bundle, narrow, Variation(narrow, varies, sizes_vary_));
}

Launches Specializer::Of(const Routine& routine) {
  // No kernel's structure is so short.
  const auto [varies, earlier] =
      Observe({static_cast<int64_t>(routine.kind), static_cast<int64_t>(routine.dtype),
               static_cast<int64_t>(routine.merge), routine.descending ? 1 : 0},
              {routine.columns, routine.updates, routine.rows, routine.outer});
  Launches launches = RoutineLaunches(routine, std::ranges::count(varies, true) > 0);
  if (earlier.empty()) return launches;
  // So long a row or index takes every kind of launch.
  constexpr int64_t kLong = 1 << 23;
  Routine longer = routine;
  longer.rows = longer.outer = 1;
  if (varies[0]) longer.columns = kLong;
  if (varies[1]) longer.updates = kLong;
  AddLikely(launches, RoutineLaunches(longer, true));
  return launches;
}

}  // namespace graphopt::cuda
