#include "tests/support/support.h"

#include <algorithm>
#include <cstdlib>
#include <functional>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "ir/internal/support/file.h"
#include "runtime/src/backends/cuda/cuda_backend.h"
#include "runtime/src/backends/cuda/library_log.h"

namespace graphopt::test {

const Registry& BuiltinRules() {
  static const Registry kRegistry = Registry::Builtin();
  return kRegistry;
}

Graph Parse(std::string_view text) { return Must(ParseGraph(text)); }

std::string Lines(std::string_view text) {
  std::string lines;
  for (const absl::string_view line :
       absl::StrSplit(std::string(text), '\n', absl::SkipWhitespace())) {
    Append(lines, absl::StripAsciiWhitespace(line), "\n");
  }
  return lines;
}

std::string Body(const Graph& graph) {
  const std::string text = PrintGraph(graph, {.types = false, .origins = false});
  const size_t start = text.find("{\n") + 1;
  return Lines(text.substr(start, text.rfind('}') - start));
}

std::string Rewritten(std::string_view text, const Registry& registry,
                      const OptimizeOptions& options) {
  Graph graph = Must(ParseGraph(text, "<graph>", registry.ops()));
  Must(Optimize(graph, registry, options));
  Must(Verify(graph));
  const std::string body = Body(graph);
  EXPECT_THAT(Must(Optimize(graph, registry, options)).rules, ::testing::IsEmpty());
  EXPECT_EQ(Body(graph), body);
  return body;
}

std::string WhyNot(std::string_view rule, std::string_view text, const Registry& registry) {
  const Explanation explanation =
      Must(Explain(Must(ParseGraph(text, "<graph>", registry.ops())), registry, rule));
  if (!explanation.fired.empty()) return "it fired";
  return explanation.misses.empty() ? "no miss" : explanation.misses[0].reason;
}

TensorMap RunOn(Device device, const Graph& graph, const TensorMap& inputs) {
  return Must(Must(Executable::Compile(graph, BuiltinRules(), {.device = device})).Run(inputs));
}

std::filesystem::path Fixtures() {
  const char* moved = std::getenv("GRAPHOPT_FIXTURES");
  return moved != nullptr ? moved : GRAPHOPT_FIXTURES;
}

std::vector<std::filesystem::path> Cases() {
  const char* folder = std::getenv("GRAPHOPT_CASES");
  std::vector<std::filesystem::path> cases;
  for (const auto& entry :
       std::filesystem::recursive_directory_iterator(folder != nullptr ? folder : Fixtures())) {
    if (entry.path().filename() == "case.json") cases.push_back(entry.path().parent_path());
  }
  if (cases.empty()) throw std::runtime_error("no case.json was found");
  std::ranges::sort(cases);
  return cases;
}

Graph LoadCase(const std::filesystem::path& folder) {
  if (!exists(folder / "model.trace")) return Must(LoadGraph(folder / "model.pt2"));
  return Must(LoadGraph(folder / "model.trace", OpTable::Builtin(),
                        Must(LoadTensors(folder / "inputs.safetensors"))));
}

namespace {

std::vector<cuda::LibraryAnswer> LoggedAnswers() {
  const std::filesystem::path log = std::getenv("GRAPHOPT_LIBRARY_LOG");
  return Must(cuda::ParseLibraryLog(exists(log) ? Must(ReadFile(log)) : ""));
}

}  // namespace

void TestOnDevice::SetUp() {
  logged_before_ = LoggedAnswers().size();
  if (device() != Device::kCuda) return;
  const absl::Status gpu = cuda::OpenGpu().status();
  if (std::getenv("GRAPHOPT_REQUIRE_GPU") != nullptr) Must(gpu);
  if (!gpu.ok()) GTEST_SKIP() << gpu.message();
}

void TestOnDevice::TearDown() {
  const std::vector<cuda::LibraryAnswer> answers = LoggedAnswers();
  for (const cuda::LibraryAnswer& answer : std::span(answers).subspan(logged_before_)) {
    if (answer.verdict == cuda::LibraryAnswer::Verdict::kRefused)
      ADD_FAILURE() << "an unforeseen refusal of " << answer.problem << ": " << answer.reason;
  }
}

std::string PathName(const ::testing::TestParamInfo<std::filesystem::path>& info) {
  std::string name =
      Cat(info.param.parent_path().filename().string(), "_", info.param.filename().string());
  std::ranges::replace_if(name, std::not_fn(absl::ascii_isalnum), '_');
  return name;
}

std::string DeviceName(const ::testing::TestParamInfo<Device>& info) {
  std::string name = ToString(info.param);
  std::ranges::replace(name, '-', '_');
  return name;
}

}  // namespace graphopt::test
