// The tests that change the stand-in's settings, or read its counts.
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <string>

#include "graphopt/runtime/verify.h"
#include "tests/stand_in/control.h"
#include "tests/support/support.h"

namespace graphopt::test {

class StandIn : public ::testing::Test {
 protected:
  void SetUp() override {
    if (set_ == nullptr && std::getenv("GRAPHOPT_REQUIRE_GPU") == nullptr)
      GTEST_SKIP() << "the stand-in is not loaded";
    ASSERT_NE(set_, nullptr);
    set_("");
  }
  void TearDown() override {
    if (set_ != nullptr) set_("");
  }

  void Set(const std::string& settings) const { set_(settings.c_str()); }
  int64_t Count(const char* name) const { return count_(name); }

  static absl::StatusOr<TensorMap> TryToRun(const Graph& graph) {
    GO_ASSIGN_OR_RETURN(Executable executable,
                        Executable::Compile(graph, BuiltinRules(), {.device = Device::kCuda}));
    return executable.Run(RandomInputs(graph, 1));
  }

 private:
  const decltype(&StandInSet) set_ =
      reinterpret_cast<decltype(&StandInSet)>(dlsym(RTLD_DEFAULT, "StandInSet"));
  const decltype(&StandInCount) count_ =
      reinterpret_cast<decltype(&StandInCount)>(dlsym(RTLD_DEFAULT, "StandInCount"));
};

}  // namespace graphopt::test
