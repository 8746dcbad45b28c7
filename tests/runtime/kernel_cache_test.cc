// The disk cache of compiled kernels.
#include "runtime/src/backends/cuda/kernel_cache.h"

#include <sys/stat.h>

#include <fstream>
#include <thread>

#include "ir/internal/support/file.h"
#include "runtime/src/backends/cuda/cuda_backend.h"
#include "tests/support/file_support.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

namespace fs = std::filesystem;
using cuda::KernelCache;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Sets a variable of the environment, or with null unsets it, for a while.
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    Set(value);
  }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { Set(old_ ? old_->c_str() : nullptr); }

 private:
  void Set(const char* value) const {
    value != nullptr ? ::setenv(name_, value, 1) : ::unsetenv(name_);
  }

  const char* name_;
  std::optional<std::string> old_;
};

class Cache : public FolderTest {
 protected:
  fs::path OnlyEntry() const {
    EXPECT_EQ(Names().size(), 1);
    return Path(*Names().begin());
  }

  struct Outcome {
    bool compiled;
    std::vector<std::string> warnings;
  };

  // Checks the result too.
  static Outcome Run(double factor, const fs::path& folder) {
    const Variable variable("GRAPHOPT_CACHE_DIR", folder.c_str());
    const Graph graph =
        Parse(Cat("graph(x: f32[1]) { return mul(x, ", std::to_string(factor), ") }"));
    std::vector<std::string> calls;
    const Emulated emulated(graph, {.calls = &calls});
    const TensorMap results = emulated.Run({{"x", Tensor({DType::kF32, {1}}, {2})}});
    EXPECT_EQ(results.at("output_0").GetFloat(0), 2 * factor);
    return {std::ranges::count(calls, "Compile") > 0, emulated.program->summary().warnings};
  }
};

TEST_F(Cache, LetsASecondRunCompileNothing) {
  EXPECT_TRUE(Run(3, Path("")).compiled);
  EXPECT_FALSE(Run(3, Path("")).compiled);
  fs::resize_file(OnlyEntry(), file_size(OnlyEntry()) - 1);
  EXPECT_TRUE(Run(3, Path("")).compiled);
  const Outcome repaired = Run(3, Path(""));
  EXPECT_FALSE(repaired.compiled);
  EXPECT_THAT(repaired.warnings, IsEmpty());
  EXPECT_TRUE(Run(5, Path("")).compiled);
}

TEST_F(Cache, IsKeyedByTheCompiler) {
  const auto toolchain = [&](std::string_view script) {
    std::ofstream(Path("c++")) << script;
    const Variable variable("GRAPHOPT_CXX", Path("c++").c_str());
    return cuda::MakeEmulator({})->toolchain();
  };
  EXPECT_NE(toolchain("one"), cuda::MakeEmulator({})->toolchain());
  EXPECT_NE(toolchain("one"), toolchain("another"));
  EXPECT_THAT(toolchain("one"), HasSubstr("-ffp-contract=off"));
}

TEST_F(Cache, CostsOnlyAWarningIfItCannotBeUsed) {
  std::ofstream(Path("file")) << "text";
  EXPECT_THAT(Run(3, Path("file/below")).warnings, ElementsAre(HasSubstr("cannot make")));
  EXPECT_THAT(Run(3, "none").warnings, IsEmpty());
  EXPECT_FALSE(fs::exists("none"));

  const KernelCache cache = Must(KernelCache::Open(Path("gone")));
  fs::remove(Path("gone"));
  EXPECT_THAT(Message(cache.Store("key", "binary")), HasSubstr("cannot write to"));
}

TEST_F(Cache, TakesEveryDamagedEntryForMissing) {
  const KernelCache cache = Must(KernelCache::Open(Path("")));
  Must(cache.Store("key", "binary"));
  EXPECT_EQ(cache.Find("key"), "binary");
  EXPECT_EQ(cache.Find("kez"), std::nullopt);
  const std::string whole = Must(ReadFile(OnlyEntry()));
  for (size_t i = 0; i < whole.size(); ++i) {
    std::string flipped = whole;
    flipped[i] ^= 1;
    for (const std::string& damaged : {flipped, whole.substr(0, i), whole + whole[i]}) {
      std::ofstream(OnlyEntry()) << damaged;
      EXPECT_EQ(cache.Find("key"), std::nullopt) << damaged;
    }
  }
  const fs::path entry = OnlyEntry();
  fs::remove(entry);
  ASSERT_EQ(::mkfifo(entry.c_str(), S_IRWXU), 0);
  EXPECT_EQ(cache.Find("key"), std::nullopt);
  Must(cache.Store("key", "binary"));
  EXPECT_EQ(cache.Find("key"), "binary");
}

TEST_F(Cache, TrustsNothingThatOthersCanWrite) {
  const KernelCache cache = Must(KernelCache::Open(Path("")));
  Must(cache.Store("key", "binary"));
  fs::permissions(OnlyEntry(), fs::perms::group_write, fs::perm_options::add);
  EXPECT_EQ(cache.Find("key"), std::nullopt);

  Must(KernelCache::Open(Path("new/folder")));
  EXPECT_EQ(fs::status(Path("new")).permissions(), fs::perms::owner_all);
  fs::permissions(Path("new/folder"), fs::perms::others_write, fs::perm_options::add);
  EXPECT_THAT(Message(KernelCache::Open(Path("new/folder"))), HasSubstr("other users can write"));
}

TEST_F(Cache, GivesWholeEntriesAmongConcurrentWriters) {
  const KernelCache cache = Must(KernelCache::Open(Path("")));
  constexpr size_t kSize = 20000;
  {
    std::vector<std::jthread> writers;
    for (const char letter : {'a', 'b', 'c', 'd'}) {
      writers.emplace_back([&, letter] {
        for (int i = 0; i < 50; ++i) {
          EXPECT_EQ(Message(cache.Store("key", std::string(kSize, letter))), "no error");
          const std::string found = cache.Find("key").value_or("?");
          EXPECT_TRUE(found == std::string(kSize, found[0]));
        }
      });
    }
  }
  EXPECT_EQ(Names().size(), 1);
}

TEST_F(Cache, RemovesWhatWasUsedLongestAgoAndNothingElse) {
  const std::string binary(1000, 'x');
  const KernelCache cache = Must(KernelCache::Open(Path(""), 2500));
  std::ofstream(Path("notes.txt")) << binary << binary << binary;
  Must(cache.Store("first", binary));
  Must(cache.Store("second", binary));
  for (const std::string& name : Names())
    last_write_time(Path(name), last_write_time(Path(name)) - std::chrono::hours(1));
  EXPECT_TRUE(cache.Find("first"));
  Must(cache.Store("third", binary));
  EXPECT_TRUE(cache.Find("first") && cache.Find("third"));
  EXPECT_FALSE(cache.Find("second"));
  EXPECT_TRUE(exists(Path("notes.txt")));
}

TEST_F(Cache, LiesInTheUsersCacheFolder) {
  const Variable chosen("GRAPHOPT_CACHE_DIR", nullptr);
  const Variable home("HOME", "/home/me");
  for (const auto& [caches, folder] : {std::pair("/caches", "/caches/graphopt/kernels"),
                                       std::pair("here", "/home/me/.cache/graphopt/kernels")}) {
    const Variable variable("XDG_CACHE_HOME", caches);
    EXPECT_EQ(Must(KernelCache::DefaultFolder()), folder);
  }
}

}  // namespace
}  // namespace graphopt::test
