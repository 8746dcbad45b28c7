// A program's signal handlers may run at any time during a run.
#include <pthread.h>
#include <sys/time.h>

#include <array>
#include <atomic>
#include <csignal>

#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

struct Handled {
  pthread_t thread;
  uintptr_t frame;
};
std::array<Handled, 100> handled;
std::atomic<size_t> num_handled;

void NoteFrame(int /*signal*/) {
  if (const size_t i = num_handled++; i < handled.size())
    handled[i] = {pthread_self(), reinterpret_cast<uintptr_t>(__builtin_frame_address(0))};
}

bool IsOnItsStack(const Handled& one) {
  pthread_attr_t attributes;
  void* start = nullptr;
  size_t size_bytes = 0;
  pthread_getattr_np(one.thread, &attributes);
  pthread_attr_getstack(&attributes, &start, &size_bytes);
  pthread_attr_destroy(&attributes);
  return one.frame - reinterpret_cast<uintptr_t>(start) < size_bytes;
}

TEST(Signals, AreHandledOnTheStackDuringAProduct) {
  const Graph graph = Parse("graph(a: f32[512, 512], b: f32[512, 512]) { return mm(a, b) }");
  const TensorMap inputs = RandomInputs(graph, 1);
  Executable executable =
      Must(Executable::Compile(graph, BuiltinRules(), {.device = Device::kCpu, .threads = 2}));
  Must(executable.Run(inputs));

  const itimerval often = {{0, 500}, {0, 500}};
  const itimerval never = {};
  std::signal(SIGALRM, NoteFrame);
  setitimer(ITIMER_REAL, &often, nullptr);
  for (int i = 0; i < 1000 && num_handled < handled.size(); ++i) Must(executable.Run(inputs));
  setitimer(ITIMER_REAL, &never, nullptr);
  std::signal(SIGALRM, SIG_IGN);

  ASSERT_GE(num_handled, handled.size());
  EXPECT_TRUE(std::ranges::all_of(handled, IsOnItsStack));
}

}  // namespace
}  // namespace graphopt::test
