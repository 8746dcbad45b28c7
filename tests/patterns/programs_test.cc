// Unknown ops, assertions and folding, and files and programs that must keep working.
#include "ir/internal/ops/opaque.h"
#include "ir/internal/support/file.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Not;

TEST(UnknownOps, StayInOrderWhileTheRestIsRewritten) {
  Graph graph = Must(LoadGraph(Fixtures() / "programs/unknown.pt2"));
  Report report = Must(Optimize(graph, BuiltinRules()));
  std::vector<std::string> targets;
  for (const NodeId node : graph.nodes()) {
    if (graph.op_def(node).name == "graphopt.opaque") targets.push_back(TargetOf(graph, node));
  }
  // The write through peek's result may reach its operand.
  EXPECT_THAT(targets, ElementsAre("acme.bump.default", "acme.peek.default", "aten.copy_.default",
                                   "aten.nonzero.default"));
  EXPECT_EQ(report.ops["aten.dropout.default"], 1);
  EXPECT_EQ(report.ops["acme.bump.default"], 1);
  EXPECT_EQ(report.ops["aten.permute.default"], 0);
  // The three y + 1 see three versions of y.
  EXPECT_EQ(report.ops["aten.add.Tensor"], 3);

  const std::string text = PrintGraph(graph, {.stored = true});
  EXPECT_EQ(PrintGraph(Parse(text), {.stored = true}), text);
  const std::filesystem::path path = ::testing::TempDir() + "unknown.pb";
  Must(SaveGraph(graph, path));
  EXPECT_EQ(PrintGraph(Must(LoadGraph(path)), {.stored = true}), text);

  for (const Device device : {Device::kReference, Device::kCpu}) {
    const std::string error =
        Message(Executable::Compile(graph, BuiltinRules(), {.device = device}));
    for (const std::string& target : targets) EXPECT_THAT(error, HasSubstr(target));
  }
}

TEST(UnknownOps, KeepTheirCondWhole) {
  const Graph graph = Must(LoadGraph(Fixtures() / "programs/unknown_branch.pt2"));
  EXPECT_THAT(Message(DescribePlan(graph, BuiltinRules(), {.device = Device::kCpu})),
              HasSubstr("higher_order.cond (it holds aten.special_i0.default)"));
}

TEST(Assertions, OnValuesFailTheRun) {
  const std::filesystem::path folder = Fixtures() / "cases/python_scalars";
  const Graph graph = Must(LoadGraph(folder / "model.pt2"));
  TensorMap inputs = Must(LoadTensors(folder / "inputs.safetensors"));
  inputs["x_1"] = Tensor({DType::kI32, {1}}, {5});
  Executable executable =
      Must(Executable::Compile(graph, BuiltinRules(), {.device = Device::kCpu}));
  EXPECT_THAT(Message(executable.Run(inputs)), HasSubstr("assertion failed"));
}

OptimizeOptions Folding() {
  return {.evaluate_constants = FoldOnCpu(BuiltinRules()), .freeze = true};
}

// The graph with ones in its weights, folded.
Graph Folded(std::string_view text) {
  Graph graph = Parse(text);
  for (int i = 0; i < std::ssize(graph.inputs()); ++i) {
    const TensorType& type = graph.type(graph.inputs()[i].value);
    if (graph.inputs()[i].kind != Input::Kind::kUser)
      Must(graph.SetData(i, Tensor(type, std::vector<double>(type.numel(), 1))));
  }
  const Graph original = graph;
  Must(Optimize(graph, BuiltinRules(), Folding()));
  Must(Verify(graph));
  EXPECT_THAT(Must(Optimize(graph, BuiltinRules(), Folding())).rules, IsEmpty());
  const TensorMap inputs = RandomInputs(graph, 0);
  ExpectClose(original, RunOn(Device::kReference, graph, inputs),
              RunOn(Device::kReference, original, inputs));
  return graph;
}

TEST(Folding, ReplacesAWeightByWhatIsComputedFromIt) {
  const Graph graph =
      Folded(R"(graph(w: f32[2, 3] = parameter("w"), n: f32[] = buffer("n"), x: f32[3, 2]) {
    write n = add(n, 1)
    return mul(x, exp(mul(t(w), 2))) })");
  EXPECT_EQ(Body(graph), Lines(R"(add = add(n, 1)
    permute = permute(c_folded_1, [1, 0])
    mul = mul(x, permute)
    write n = add
    return mul)"));
  EXPECT_EQ(graph.inputs().size(), 3);
}

TEST(Folding, LeavesWhatMayChangeOrWouldGrow) {
  for (
      const std::string_view text : {
          R"(graph(w: f32[2] = buffer("w"), x: f32[2]) { write w = x return exp(w) })",
          R"(graph(w: f32[2] = parameter("w"), x: f32[2]) { return exp(w), mul(w, x) })",
          R"(graph(w: f32[2, 2] = parameter("w"), x: f32[2, 2]) { v = t(w) return exp(v), mm(v, x) })",
          R"(graph(w: f32[2] = parameter("w"), tangent: f32[2]) { return mul(exp(w), tangent) })",
          R"(graph(w: f32[99] = parameter("w")) { return exp(expand(w, [99, 99])) })",
      }) {
    EXPECT_THAT(Body(Folded(text)), Not(HasSubstr("folded"))) << text;
  }
}

TEST(Folding, TakesBatchNormIntoTheLayerBeforeIt) {
  const std::filesystem::path folder = Fixtures() / "cases/frozen_norms";
  const Graph original = Must(LoadGraph(folder / "model.pt2"));
  Graph graph = original;
  Report report = Must(Optimize(graph, BuiltinRules(), Folding()));
  EXPECT_EQ(report.rules["fold.batch_norm_into_convolution"], 3);
  EXPECT_EQ(report.rules["fold.batch_norm_into_linear"], 1);
  EXPECT_EQ(report.rules["batch_norm.inference"], 1);
  EXPECT_EQ(report.ops["aten.rsqrt.default"], 0);
  std::vector<std::string> kept;
  for (const Input& input : graph.inputs()) {
    if (input.kind == Input::Kind::kParameter && graph.type(input.value).rank() > 1)
      kept.push_back(input.target);
  }
  EXPECT_THAT(kept, ElementsAre("layers.shared.weight", "layers.last.weight"));
  const TensorMap inputs = Must(LoadTensors(folder / "inputs.safetensors"));
  ExpectClose(original, RunOn(Device::kCpu, graph, inputs),
              Must(LoadTensors(folder / "expected.safetensors")));
}

TEST(FormatVersion2, KeepsLoading) {
  const Graph images = Must(LoadGraph(Fixtures() / "version2/symbolic_images.pb"));
  const std::filesystem::path folder = Fixtures() / "cases/symbolic_images";
  ExpectClose(images, RunOn(Device::kCpu, images, Must(LoadTensors(folder / "inputs.safetensors"))),
              Must(LoadTensors(folder / "expected.safetensors")));
  const std::filesystem::path unknown = Fixtures() / "version2/unknown.graph";
  EXPECT_EQ(PrintGraph(Must(LoadGraph(unknown)), {.stored = true}),
            Must(ReadFile(unknown)).replace(0, 9, "version 3"));
}

TEST(FormatVersion3, KeepsLoading) {
  const std::filesystem::path stored = Fixtures() / "version3/unknown_view.graph";
  EXPECT_EQ(PrintGraph(Must(LoadGraph(stored)), {.stored = true}), Must(ReadFile(stored)));
}

TEST(Library, LosesARuleToAUsersOfItsNameUnlessThatDoesNotLoad) {
  constexpr std::string_view kRule = "rule cast.merge exact { match neg(neg(x)) replace x }";
  constexpr std::string_view kGraph =
      "graph(x: f16[2]) { return neg(neg(x)), cast(cast(x, f32), f64) }";
  const auto body = [](const Registry& registry, std::string_view text) {
    return Rewritten(text, registry, {.only = {"cast.merge"}});
  };
  Registry registry = Registry::Builtin();
  const std::string built_in = body(registry, kGraph);
  EXPECT_THAT(built_in, ::testing::AllOf(HasSubstr("neg("), Not(HasSubstr("f32"))));
  EXPECT_THAT(Message(registry.AddRules(Cat(kRule, kRule))), HasSubstr("already defined"));
  EXPECT_EQ(body(registry, kGraph), built_in);
  Must(registry.AddRules(kRule));
  EXPECT_THAT(body(registry, kGraph), ::testing::AllOf(Not(HasSubstr("neg(")), HasSubstr("f32")));
  EXPECT_EQ(registry.rules().size(), BuiltinRules().rules().size());
}

TEST(Library, GivesWayToAUsersOpAndRuleOfTheSameName) {
  auto ops = std::make_shared<OpTable>();
  Must(ops->Register({.signature = "aten.elu.default(Tensor self, int times)",
                      .infer = [](const Call& call) { return ResultTypes{call.type(0)}; }}));
  Registry registry = Registry::Builtin(ops);
  Must(registry.AddRules("phase lower rule lower.elu exact { match elu(x, k) replace x * k }"));
  const Graph graph = Must(ParseGraph("graph(x: f32[]) { return elu(x, 3) }", "g", ops));
  Executable executable = Must(Executable::Compile(graph, registry, {.device = Device::kCpu}));
  EXPECT_EQ(
      Must(executable.Run({{"x", Tensor({DType::kF32, {}}, {-2})}})).at("output_0").GetFloat(0),
      -6);
}

}  // namespace
}  // namespace graphopt::test
