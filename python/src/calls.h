// One call of a Function, with Python as the plan's host.
#pragma once

#include <chrono>
#include <cstdlib>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "python/src/functions.h"
#include "python/src/host_scratch.h"

namespace graphopt::python {

class Invocation final : private Host {
 public:
  // Empties `arguments`, so that one which nobody else holds is freed after its last use. `sizes`
  // has a value for each symbol, or is empty if the shapes are to give them.
  Invocation(Function& function, Library& library, nb::list arguments,
             const std::vector<int64_t>& sizes);

  // Takes the results of the host step that the call stopped at, if any, out of their list, and
  // goes on to the next. Gives that one's operands, or at the end the outputs.
  nb::object Advance(nb::list results);

 private:
  using Clock = std::chrono::steady_clock;

  absl::StatusOr<void*> Allocate(int block) override;
  void Release(int block) override;
  absl::Status BeforeStep(int64_t bytes, bool may_stop) override;

  struct Given {
    nb::object array;
    void* address = nullptr;
  };

  bool ReadAsBefore(std::span<Given> given, const nb::list& arguments,
                    const std::vector<int64_t>& sizes);
  void ReadAnew(std::span<Given> given, const nb::list& arguments,
                const std::vector<int64_t>& sizes);
  void* ReadArgument(size_t position, nb::object& array, std::vector<int64_t>& signature);
  void TakeResult(const Contract::Handed& result, nb::object array);
  nb::object ArrayOf(const Contract::Handed& handed) const;
  nb::object Finish();
  void HoldGil();

  Function& function_;
  Library& library_;
  std::shared_ptr<Binding> binding_;
  // By block.
  std::vector<nb::object> arrays_;
  std::vector<HostScratch> scratch_;
  // The written arguments that the plan has copies of, with their blocks.
  std::vector<std::pair<nb::object, int>> originals_;
  std::optional<Guest::Run> run_;
  int host_step_ = -1;
  PyThreadState* without_gil_ = nullptr;
  Clock::time_point polled_ = {};
};

// Whether one of the ranges of bytes that are `written` meets another.
struct Extent {
  uintptr_t start;
  uintptr_t end;
  bool written;
};
bool AnyWrittenOverlap(std::vector<Extent> extents);

}  // namespace graphopt::python
