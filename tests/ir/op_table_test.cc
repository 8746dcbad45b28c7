// A user's op that has the name of a built-in one.
#include "absl/strings/str_replace.h"
#include "ir/internal/formats/formats.h"
#include "ir/internal/ops/ops.h"
#include "ir/src/support/zip.h"
#include "tests/support/file_support.h"

namespace graphopt::test {
namespace {

OpSpec OpOfOneTensor(std::string_view name) {
  return {.signature = Cat(name, "(Tensor self)"),
          .infer = [](const Call& call) { return ResultTypes{call.type(0)}; }};
}

TEST(UsersOp, WinsInTextAndInTheUsersRules) {
  const auto ops = std::make_shared<OpTable>();
  Must(ops->Register(OpOfOneTensor("relu")));
  Registry registry = Registry::Builtin(ops);
  Must(registry.AddRules(
      "phase lower rule my.relu exact { match relu(x) replace builtin.relu(x) + 10 }"));
  const Graph graph =
      Must(ParseGraph("graph(x: f32[]) { return relu(relu(x)), builtin.relu(x) }", "g", ops));
  Executable executable = Must(Executable::Compile(graph, registry, {.device = Device::kCpu}));
  const TensorMap got = Must(executable.Run({{"x", Tensor({DType::kF32, {}}, {-2})}}));
  EXPECT_EQ(got.at("output_0").GetFloat(0), 20);
  EXPECT_EQ(got.at("output_1").GetFloat(0), 0);
}

TEST(UsersOp, CannotTakeAnotherUsersNameOrAQualifiedOne) {
  OpTable ops;
  Must(ops.Register(OpOfOneTensor("add")));
  EXPECT_THAT(Message(ops.Register(OpOfOneTensor("aten.add.default"))),
              ::testing::HasSubstr("already registered"));
  EXPECT_THAT(Message(ops.Register(OpOfOneTensor("builtin.add"))),
              ::testing::HasSubstr("mean built-in ops"));
}

TEST(UsersOp, WinsInAPt2) {
  const auto ops = std::make_shared<OpTable>();
  const OpId own = Must(ops->Register(OpOfOneTensor("aten.relu.default")));
  const Graph graph =
      Must(DecodePt2(Joined(Must(EncodePt2(Parse("graph(x: f32[2]) { return relu(x) }")))), ops));
  EXPECT_EQ(graph.op(graph.first()), own);
}

// The user's ops have every name that the file does not record.
class EveryNameTaken : public ::testing::TestWithParam<const char*> {
 protected:
  EveryNameTaken() {
    const ZipArchive archive =
        Must(ZipArchive::Open(Must(ReadFile(Fixtures() / "cases" / GetParam() / "model.pt2"))));
    std::string file;
    for (const std::string& member : archive.Names()) file += Must(archive.Read(member)).view();
    for (uint32_t i = 0; i < OpTable::Builtin()->size(); ++i) {
      const OpDef& def = (*OpTable::Builtin())[{i}];
      // Often the two are the same name.
      for (const std::string& name : {def.name, def.short_name}) {
        if (file.find(name) == std::string::npos) ops_->Register(OpOfOneTensor(name)).IgnoreError();
      }
    }
  }

  std::shared_ptr<OpTable> ops_ = std::make_shared<OpTable>();
};

TEST_P(EveryNameTaken, LeavesARecordedProgramItsMeaning) {
  const std::filesystem::path folder = Fixtures() / "cases" / GetParam();
  const TensorMap inputs = Must(LoadTensors(folder / "inputs.safetensors"));
  Graph graph = Must(LoadGraph(folder / "model.pt2", ops_));
  Graph usual = LoadCase(folder);

  const auto expect_usual = [&](const Graph& other) {
    EXPECT_EQ(absl::StrReplaceAll(Body(other), {{"builtin.", ""}}), Body(usual));
    for (const NodeId node : other.nodes()) ASSERT_NE(OpOf(other, node), Op::kCustom);
  };
  expect_usual(graph);
  expect_usual(Must(ParseGraph(PrintGraph(graph, {.stored = true}), "g", ops_)));
  expect_usual(Must(DecodeProto(Joined(Must(EncodeProto(graph))), ops_)));

  const Registry registry = Registry::Builtin(ops_);
  Must(Optimize(graph, registry));
  Must(Optimize(usual, BuiltinRules()));
  expect_usual(graph);
  Executable executable = Must(Executable::Compile(graph, registry, {.device = Device::kCpu}));
  ExpectClose(usual, Must(executable.Run(inputs)), RunOn(Device::kCpu, usual, inputs));
}

INSTANTIATE_TEST_SUITE_P(UsersOp, EveryNameTaken,
                         ::testing::Values("binary", "branches", "in_place", "indexing",
                                           "python_scalars", "torchao_mlp", "unary"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace graphopt::test
