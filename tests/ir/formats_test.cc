#include "ir/internal/formats/formats.h"

#include "absl/strings/str_replace.h"
#include "ir/internal/support/file.h"
#include "runtime/src/check/random.h"
#include "tests/support/file_support.h"
#include "tests/support/random_graph.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

constexpr std::string_view kEverything = R"(version 3
graph(
    w: bf16[2] = parameter("layer.0.weight"),
    count: i64[] = buffer("steps", persistent=False),
    repeats = 3,
    `f32`: f32[2, 3] strides [1, 2],
    größe: e5m2[0]) {
  `a b`: f32[3, 2] = t(`f32`) @ "model \"x\".py:3" by "my.rule"
  by: f32[3, 2] = clamp(`a b`, min=-inf, max=1e-300)
  v: f32[2], m: f32[2] = var_mean(by, dim=[0], correction=0)
  joined: f32[4] = cat([v, w])
  next: i64[] = add(count, -9223372036854775808)
  zero: f32[4] = mul(joined, -0.0)
  write count = next
  return zero, None, 7, by strides [1, 3], größe
}
metadata "torch.in_spec" "line\nbreak"
data w "gD8AwA=="
)";

std::string Stored(const Graph& graph) { return PrintGraph(graph, {.stored = true}); }

void ExpectRoundTrips(const Graph& graph) {
  const std::string text = Stored(graph);
  const std::string bytes = Joined(Must(EncodeProto(graph)));
  EXPECT_EQ(Stored(Must(DecodeProto(bytes, OpTable::Builtin()))), text);
  EXPECT_EQ(Joined(Must(EncodeProto(Parse(text)))), bytes);
}

TEST(Formats, LoseNothingOfAGraphWithEveryFeature) {
  const Graph graph = Parse(kEverything);
  EXPECT_EQ(Stored(graph), kEverything);
  EXPECT_EQ(graph.inputs()[0].data.GetFloat(1), -2);
  ExpectRoundTrips(graph);
}

TEST(Formats, StillReadAStoredFileOfVersion1) {
  EXPECT_EQ(Stored(Must(LoadGraph(Fixtures() / "version1" / "everything.pb"))), kEverything);
}

TEST(Formats, RoundTripRandomAndExportedGraphs) {
  for (int seed = 0; seed < 30; ++seed) ExpectRoundTrips(RandomGraph(seed, 40));
  for (const std::filesystem::path& folder : Cases()) {
    Graph graph = LoadCase(folder);
    ExpectRoundTrips(graph);
    Must(Optimize(graph, BuiltinRules()));
    ExpectRoundTrips(graph);
  }
}

TEST(Text, ReadsTheSameAsEditorsSaveIt) {
  const std::string clean(kEverything);
  for (const std::string& variant :
       {absl::StrReplaceAll(clean, {{"\n", "\r\n"}}), "\xEF\xBB\xBF" + clean,
        absl::StrReplaceAll(clean, {{"\n  ", " # note\n\t"}}),
        absl::StrReplaceAll(clean, {{"\n  ", "\n\xC2\xA0"}}), clean.substr(0, clean.size() - 1)}) {
    EXPECT_EQ(Stored(Parse(variant)), kEverything);
  }
}

TEST(Text, PointsAtTheMistake) {
  const auto error = [](std::string_view text) { return Message(ParseGraph(text, "a.graph")); };
  EXPECT_EQ(error("graph(x: f17[2]) {}"), "a.graph:1:10: expected a dtype, found 'f17'");
  EXPECT_EQ(error("graph(x: f32[2]) {\n  return conv(x) }"),
            "a.graph:2:10: unknown op 'conv'; did you mean 'graphopt.conv'?");
  EXPECT_EQ(error("graph(x: f32[2]) { return y }"), "a.graph:1:27: 'y' is not defined");
  EXPECT_EQ(error("graph(x: f32[2]) { y: f16[2] = neg(x) return y }"),
            "a.graph:1:20: 'y' is f32[2], not f16[2]");
  EXPECT_EQ(error("graph(x: f32[2]) { return x"),
            "a.graph:1:28: expected ',' or '}', found the end of the file");
  EXPECT_THAT(error("version 4 graph() { return }"),
              HasSubstr("format version 4 needs a newer graphopt"));
  EXPECT_THAT(error({"g\0r\0", 4}), HasSubstr("UTF-16"));
  EXPECT_THAT(error("graph() { return " + std::string(100'000, '[')),
              HasSubstr("nested deeper than the limit of 200"));
}

TEST(Formats, RefuseEveryTruncatedFile) {
  const std::string proto = Joined(Must(EncodeProto(Parse(kEverything))));
  for (size_t size = 0; size < proto.size(); ++size)
    EXPECT_FALSE(DecodeProto(proto.substr(0, size), OpTable::Builtin()).ok()) << size;
  const std::string tensors = Joined(EncodeSafetensors({{"a", Tensor({DType::kF32, {3}})}}));
  for (size_t size = 0; size < tensors.size(); ++size)
    EXPECT_FALSE(DecodeSafetensors(tensors.substr(0, size)).ok()) << size;
  const std::string archive = Must(ReadFile(Cases()[0] / "model.pt2"));
  EXPECT_THAT(Message(DecodePt2(archive.substr(0, archive.size() / 2), OpTable::Builtin())),
              HasSubstr("truncated"));
}

TEST(Formats, GiveAValidGraphOrAnErrorForDamagedFiles) {
  Random random(1);
  const Graph graph = RandomGraph(5, 30);
  int refused = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const bool text = trial % 2 == 0;
    static const std::string kProto = Joined(Must(EncodeProto(Parse(kEverything))));
    std::string bytes = text ? PrintGraph(graph) : kProto;
    bytes[random.Between(0, std::ssize(bytes) - 1)] =
        static_cast<char>(random.Between(text ? '0' : 0, text ? 'z' : 255));
    const absl::StatusOr<Graph> read =
        text ? ParseGraph(bytes) : DecodeProto(bytes, OpTable::Builtin());
    if (read.ok()) Must(Verify(*read));
    refused += read.ok() ? 0 : 1;
  }
  EXPECT_GT(refused, 1000);
}

TEST(Safetensors, RoundTripAndAlignEveryTensor) {
  const TensorMap tensors = {{"a \"b\"", Tensor({DType::kE4M3FNUZ, {3}}, {1, 2, 240})},
                             {"empty", Tensor({DType::kBF16, {0, 2}})},
                             {"z", Tensor({DType::kF64, {}}, {0.1})}};
  const std::string bytes = Joined(EncodeSafetensors(tensors));
  EXPECT_THAT(bytes, HasSubstr(R"({"z":{"dtype":"F64","shape":[],"data_offsets":[0,8]})"));
  const TensorMap read = Must(DecodeSafetensors(bytes));
  ASSERT_EQ(read.size(), tensors.size());
  for (const auto& [name, tensor] : tensors) {
    EXPECT_EQ(read.at(name).type(), tensor.type());
    EXPECT_EQ(BytesOf(read.at(name)), BytesOf(tensor));
  }
}

}  // namespace
}  // namespace graphopt::test
