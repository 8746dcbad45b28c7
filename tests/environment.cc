// Keeps the tests out of the user's kernel cache.
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <string>

namespace graphopt::test {
namespace {

class TemporaryCache final : public ::testing::Environment {
  void SetUp() override {
    folder_ = ::testing::TempDir() + "graphopt-cache-XXXXXX";
    ASSERT_NE(::mkdtemp(folder_.data()), nullptr);
    ::setenv("GRAPHOPT_CACHE_DIR", folder_.c_str(), 1);
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::string folder_;
};

[[maybe_unused]] const auto* const kCache = ::testing::AddGlobalTestEnvironment(new TemporaryCache);

}  // namespace
}  // namespace graphopt::test
