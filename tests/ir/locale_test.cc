// A program that links graphopt may set any locale. Turkish has a decimal comma, groups digits, and
// pairs I with a dotless i. In ISO 8859-9, most bytes of a UTF-8 sequence are letters too.
#include <cctype>
#include <clocale>
#include <locale>

#include "absl/cleanup/cleanup.h"
#include "ir/internal/formats/formats.h"
#include "ir/internal/support/process.h"
#include "runtime/internal/state_file.h"
#include "tests/support/file_support.h"

namespace graphopt::test {
namespace {

constexpr std::string_view kGraph = R"(
  graph(IŞIK: f32[1234], ışık: f32[1234], i: i64[]) {
    İz = add(mul(IŞIK, 1234.5), mul(ışık, 1e-3))
    return clamp(İz, -inf, 0.75), mul(i, 1234567)
  })";

struct TurkishNumbers : std::numpunct<char> {
  char do_decimal_point() const override { return ','; }
  char do_thousands_sep() const override { return '.'; }
  std::string do_grouping() const override { return "\3"; }
};

class Locale : public FolderTest {
 protected:
  // What the readers, the writers, the rules, messages and generated kernels give, by name.
  std::map<std::string, std::string> Everything() const {
    std::map<std::string, std::string> results;
    Registry registry = Registry::Builtin();
    Must(registry.LoadRules(Fixtures() / "version1/everything.rules"));
    Must(registry.AddRules("rule İKİ lossy { match mul(x, 1234.5) replace mul(x, 2345.25) }"));
    std::map<std::string, Graph> graphs = {{"text", Parse(kGraph)}};
    for (const char* file :
         {"version1/everything.graph", "version1/everything.pb", "version2/symbolic_images.pb",
          "cases/thunder_attention/model.trace", "cases/saved_by_torch_2_6/model.pt2"}) {
      graphs.emplace(file, Must(LoadGraph(Fixtures() / file)));
    }
    for (auto& [name, graph] : graphs) {
      Must(Optimize(graph, registry, {.numerics = Numerics::kLossy}));
      results[name] = PrintGraph(graph, {.stored = true}) + Joined(Must(EncodeProto(graph)));
    }
    const Graph& graph = graphs.at("text");
    results["pt2"] = Joined(Must(EncodePt2(graph)));
    results["message"] = Message(ParseGraph("graph(x: f32[12345]) { return t(x, 0.5) }"));
    Must(WriteFiles(
        {{Path("state"),
          EncodeState({RunOn(Device::kCudaEmu, graph, RandomInputs(graph, 1)), 1234567})}}));
    results["state"] = Joined(EncodeState(Must(LoadState(Path("state")))));
    return results;
  }
};

TEST_F(Locale, ChangesNothingThatIsReadWrittenOrComputed) {
  const std::map<std::string, std::string> expected = Everything();
  ASSERT_THAT(expected.at("text"), HasSubstr("mul(IŞIK, 2345.25)"));

  // Debian's package `locales` has the sources.
  Must(RunProgram({"localedef", "-i", "tr_TR", "-f", "ISO-8859-9", Path("made_here")}));
  ::setenv("LOCPATH", Path("").c_str(), 1);
  const absl::Cleanup restore = [] {
    std::locale::global(std::locale::classic());
    ::unsetenv("LOCPATH");
  };
  ASSERT_NE(std::setlocale(LC_ALL, "made_here"), nullptr);
  std::locale::global(std::locale(std::locale::classic(), new TurkishNumbers));
  ASSERT_EQ(std::strtod("0,5", nullptr), 0.5);
  ASSERT_NE(std::tolower('I'), 'i');

  for (const auto& [name, result] : Everything()) EXPECT_EQ(result, expected.at(name)) << name;
}

}  // namespace
}  // namespace graphopt::test
