#include "graphopt/runtime/benchmark.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "ir/internal/support/out_of_memory.h"
#include "runtime/src/run/named_program.h"

namespace graphopt {
namespace {

using Action = Backend::Action;

// Enough for clocks to rise, pages to be mapped and threads to wake.
constexpr double kWarmUpMs = 100;
constexpr double kMeasuredMs = 1000;
constexpr int kLeastRuns = 3;
constexpr int kMostRuns = 1000;

Timing TimingOf(std::vector<double> times_ms) {
  std::ranges::sort(times_ms);
  const size_t count = times_ms.size();
  return {times_ms[0], (times_ms[(count - 1) / 2] + times_ms[count / 2]) / 2};
}

// Queues many before it waits, so that a GPU does not idle between them.
absl::StatusOr<Timing> Time(Backend& device, int count, const Action& action) {
  std::vector<double> times_ms;
  while (std::ssize(times_ms) < count) {
    GO_RETURN_IF_ERROR(device.Mark());
    for (int64_t left = std::min<int64_t>(count - std::ssize(times_ms), kMostRuns); left > 0;
         --left) {
      GO_RETURN_IF_ERROR(action());
      GO_RETURN_IF_ERROR(device.Mark());
    }
    GO_ASSIGN_OR_RETURN(const std::vector<double> intervals, device.TakeIntervalsMs());
    times_ms.insert(times_ms.end(), intervals.begin(), intervals.end());
  }
  return TimingOf(std::move(times_ms));
}

int CountThatFits(double budget_ms, double each_ms, int least) {
  return each_ms * kMostRuns <= budget_ms ? kMostRuns
                                          : std::max(static_cast<int>(budget_ms / each_ms), least);
}

// Gives about how long the action takes.
absl::StatusOr<double> WarmUp(Backend& device, const Action& action) {
  GO_ASSIGN_OR_RETURN(Timing timing, Time(device, 1, action));
  if (const int more = CountThatFits(kWarmUpMs, timing.min_ms, 0); more > 0) {
    GO_ASSIGN_OR_RETURN(timing, Time(device, more, action));
  }
  return timing.median_ms;
}

absl::StatusOr<std::vector<Timing>> TimeSteps(NamedProgram& program, int runs) {
  Backend& device = program.program().backend();
  const std::vector<Step>& steps = program.plan().steps;
  const size_t num_steps = program.summary().steps.size();
  std::vector<std::vector<double>> times_ms(num_steps);
  for (int run = 0; run < runs; ++run) {
    // On a GPU, this keeps the device busy while the host queues the steps.
    if (!device.sees_host_memory())
      GO_RETURN_IF_ERROR(program.memory().TakeAll(std::nullopt, false));
    GO_RETURN_IF_ERROR(device.Mark());
    for (size_t i = 0; i < steps.size(); ++i) {
      if (std::holds_alternative<Verdict>(steps[i].work)) continue;
      GO_RETURN_IF_ERROR(program.memory().Take(i, i + 1));
      if (!steps[i].kind.empty()) GO_RETURN_IF_ERROR(device.Mark());
    }
    GO_ASSIGN_OR_RETURN(const std::vector<double> intervals, device.TakeIntervalsMs());
    GO_CHECK(intervals.size() == num_steps);
    for (size_t i = 0; i < num_steps; ++i) times_ms[i].push_back(intervals[i]);
  }
  std::vector<Timing> timings(num_steps);
  std::ranges::transform(times_ms, timings.begin(), TimingOf);
  return timings;
}

// As large as the largest step, so that both meet the same level of cache.
int64_t CopyBytes(const PlanSummary& plan) {
  int64_t bytes = 2 << 20;
  for (const PlanSummary::Step& step : plan.steps)
    bytes = std::max(bytes, step.bytes_read + step.bytes_written);
  return RoundUp(std::min<int64_t>(bytes, 1 << 30), 2 * kBufferAlignment);
}

absl::StatusOr<Timing> TimeCopy(Backend& device, int64_t size_bytes) {
  GO_ASSIGN_OR_RETURN(const Memory memory, device.Allocate(2 * size_bytes));
  std::byte* const from = memory.get();
  std::byte* const to = from + size_bytes;
  // Pages that were never written are all one page of zeros, which stays in the cache.
  if (device.sees_host_memory()) std::memset(from, 1, size_bytes);
  const Action copy = [&] { return device.Copy(to, from, size_bytes); };
  GO_ASSIGN_OR_RETURN(const double each_ms, WarmUp(device, copy));
  return Time(device, CountThatFits(kWarmUpMs, each_ms, kLeastRuns), copy);
}

}  // namespace

absl::StatusOr<BenchmarkResult> Benchmark(Executable& executable, const TensorMap& inputs,
                                          const BenchmarkOptions& options) try {
  if (options.runs < 0) return Invalid("expected a number of runs, found ", options.runs);
  // This gives the results their memory, and reports a failed check of the graph's.
  GO_RETURN_IF_ERROR(executable.Run(inputs).status());
  NamedProgram& program = ExecutableInternals::Of(executable);
  Backend& device = program.program().backend();

  BenchmarkResult result;
  const Action run = [&] { return program.memory().TakeAll(std::nullopt, false); };
  GO_ASSIGN_OR_RETURN(const double each_ms, WarmUp(device, run));
  result.runs = options.runs > 0 ? options.runs : CountThatFits(kMeasuredMs, each_ms, kLeastRuns);
  GO_ASSIGN_OR_RETURN(result.whole, Time(device, result.runs, run));
  if (!options.per_step) return result;

  const PlanSummary& plan = executable.plan();
  GO_ASSIGN_OR_RETURN(result.steps, TimeSteps(program, result.runs));
  result.copy_bytes = CopyBytes(plan);
  GO_ASSIGN_OR_RETURN(result.copy, TimeCopy(device, result.copy_bytes / 2));
  return result;
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

}  // namespace graphopt
