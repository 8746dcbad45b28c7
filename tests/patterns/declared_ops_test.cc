// Ops that a rule file declares. python/tests/test_declared_ops.py has them in PyTorch's programs.
#include "graphopt/runtime/rule_check.h"
#include "graphopt/runtime/verify.h"
#include "ir/internal/formats/formats.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

constexpr std::string_view kKernels = R"rules(
op "acme::gate(Tensor x, str kind='silu') -> Tensor" {
  where rank(x) > 0 and (kind == "silu" or kind == "relu")
  let   half = size(x, -1) // 2
  gives dtype(x), shape(x)[:-1] + [half]
  let   first = slice(x, -1, 0, half)
  means (silu(first) if kind == "silu" else relu(first)) * slice(x, -1, half, 2 * half)
}
op "acme::shift(Tensor(a!) result, Tensor x, float eps) -> ()" {
  where same_type(result, x) and dtype(x) == f32
  means x + eps
}
op "acme::accumulate(Tensor(a!) total, Tensor x) -> ()" { means total + x }
op "acme::noise(Tensor x) -> Tensor" { gives dtype(x), shape(x) }
op "acme::reduce(Tensor x) -> Tensor" collective { gives dtype(x), shape(x) }
op "acme::reduce_add(Tensor x, Tensor y) -> Tensor" collective { gives dtype(x), shape(x) }
)rules";

constexpr std::string_view kShift = R"(
rule shift rounding {
  match   add(x: f32, eps)
  where   not is_tensor(eps) and eps < 1 and eps > 0
  replace acme.shift(graphopt.empty(shape(x), f32), x, eps)
})";

Registry KernelsAnd(std::string_view rules = "") {
  Registry registry = BuiltinRules();
  Must(registry.AddRules(Cat(kKernels, rules), "my.rules"));
  return registry;
}

Graph Fused(std::string_view text, const Registry& registry) {
  Graph graph = Must(ParseGraph(text, "<graph>", registry.ops()));
  Must(Optimize(graph, registry));
  return graph;
}

TEST(DeclaredOps, TakeEveryNumberFromOneRuleAndGetBuffersOfTheirOwn) {
  EXPECT_EQ(Rewritten("graph(x: f32[2]) { a = add(x, 1e-5) b = add(x, 0.25) return a, b }",
                      KernelsAnd(kShift)),
            Lines(R"(
      empty = graphopt.empty([2], dtype=f32)
      a = acme.shift(empty, x, 1e-05)
      empty_1 = graphopt.empty([2], dtype=f32)
      b = acme.shift(empty_1, x, 0.25)
      return a, b)"));
}

TEST(DeclaredOps, TakeEveryStringFromOneRule) {
  const Registry registry = KernelsAnd(
      "rule r lossy { match neg(acme.gate(x, kind)) where kind != \"silu\" replace acme.gate(-x, "
      "kind) }");
  EXPECT_EQ(
      Rewritten(
          R"(graph(x: f32[4]) { a = neg(acme.gate(x, "relu")) g = acme.gate(x) b = neg(g) return a, b })",
          registry, {.numerics = Numerics::kLossy}),
      "neg = neg(x)\na = acme.gate(neg, kind=\"relu\")\ng = acme.gate(x)\nb = neg(g)\nreturn a, "
      "b\n");
}

TEST(DeclaredOps, DieWhenUnusedButNeverMergeOrFold) {
  EXPECT_EQ(Rewritten("graph(x: f32[2]) { a = acme.noise(x) b = acme.noise(x) c = "
                      "acme.accumulate(a, b) return a, b }",
                      KernelsAnd()),
            "a = acme.noise(x)\nb = acme.noise(x)\nreturn a, b\n");
  EXPECT_THAT(WhyNot("r", "graph() { return neg(acme.noise(full([2], 1.0, f32))) }",
                     KernelsAnd("rule r exact { match neg(x) where is_constant(x) replace x }")),
              HasSubstr("is_constant(x) is false"));
}

TEST(DeclaredOps, MatchOnlyRowMajorCallsUnlessThePatternTakesStrides) {
  constexpr std::string_view kGraph =
      "graph(x: f32[2, 3]) { y = acme.noise(x, strides=[1, 2, 3, 1]) return y }";
  EXPECT_EQ(WhyNot("r", kGraph, KernelsAnd("rule r exact { match acme.noise(x) replace x }")),
            "'strides' of y: expected [], found [1, 2, 3, 1]");
  EXPECT_EQ(
      WhyNot("r", kGraph, KernelsAnd("rule r exact { match acme.noise(x, strides=_) replace x }")),
      "it fired");
}

TEST(DeclaredOps, GiveTypesWithSymbolicSizes) {
  const Graph graph = Fused(
      "symbol n in [1, inf] = 4 graph(x: bf16[n, 2*n]) { return acme.gate(x) }", KernelsAnd());
  EXPECT_EQ(ToString(graph.type(graph.outputs()[0].arg.value())), "bf16[n, n]");
}

TEST(DeclaredOps, RefuseACallThatFailsTheirChecks) {
  EXPECT_THAT(WhyNot("r", "graph(x: f32[2]) { return neg(x) }",
                     KernelsAnd("rule r exact { match neg(x) replace "
                                "acme.shift(graphopt.empty([3], f32), x, 1.0) }")),
              HasSubstr("acme.shift: same_type(result, x) is false"));
}

using DeclaredOpsOn = DeviceTest;

TEST_P(DeclaredOpsOn, RunByWhatTheyMean) {
  const Registry registry = KernelsAnd(kShift);
  const Graph graph = Fused(R"(graph(x: f32[3, 8], t: f32[3, 4]) {
      return acme.accumulate(t, add(acme.gate(x, "relu"), 0.5)) })",
                            registry);
  ASSERT_THAT(Body(graph), HasSubstr("acme.shift"));
  const Graph plain = Parse(R"(graph(x: f32[3, 8], t: f32[3, 4]) {
      return add(t, add(mul(relu(slice(x, 1, 0, 4)), slice(x, 1, 4, 8)), 0.5)) })");
  const TensorMap inputs = RandomInputs(plain, 0);
  ExpectClose(plain,
              Must(Must(Executable::Compile(graph, registry, {.device = GetParam()})).Run(inputs)),
              RunOn(Device::kReference, plain, inputs));
  EXPECT_THAT(
      Message(Executable::Compile(Fused("graph(x: f32[2]) { return acme.noise(x) }", registry),
                                  registry, {.device = GetParam()})),
      HasSubstr("acme.noise.default; a declared op runs only by the 'means' in its rule file"));
}

INSTANTIATE_TEST_SUITE_P(On, DeclaredOpsOn,
                         ::testing::Values(Device::kReference, Device::kCpu, Device::kCudaEmu,
                                           Device::kCuda),
                         DeviceName);

TEST(DeclaredOps, AreCheckedByWhatTheyMean) {
  const Registry registry = KernelsAnd(Cat(kShift, R"(
      rule doubled rounding { match acme.gate(x: f32, kind) replace acme.gate(x * 2, kind) }
      rule unset rounding { match mul(x: f32, 1) replace acme.accumulate(graphopt.empty(shape(x), f32), x) }
      rule noisy rounding { match neg(x) replace acme.noise(x) })"));
  const auto summary = [&](std::string_view rule) {
    return Must(CheckRule(registry, rule)).summary;
  };
  EXPECT_THAT(summary("shift"), ::testing::EndsWith(" instances"));
  EXPECT_EQ(summary("doubled"), "not rounding");
  EXPECT_EQ(summary("unset"), "not rounding");
  EXPECT_THAT(summary("noisy"), HasSubstr("acme.noise has no 'means', so only types were checked"));
  EXPECT_THAT(summary("op.acme.gate"), HasSubstr("it defines its op"));
}

TEST(DeclaredOps, AreStoredWithTheGraph) {
  const Registry registry = KernelsAnd(kShift);
  const Graph graph = Fused("graph(x: f32[2]) { return acme.reduce(add(x, 0.5)) }", registry);
  const std::string text = PrintGraph(graph, {.stored = true});
  EXPECT_THAT(text, HasSubstr("op \"acme::reduce(Tensor x) -> Tensor\" collective\n"));
  EXPECT_EQ(PrintGraph(Parse(text), {.stored = true}), text);
  std::string bytes;
  for (const Bytes& piece : Must(EncodeProto(graph))) bytes += piece.view();
  Graph decoded = Must(DecodeProto(bytes, OpTable::Builtin()));
  EXPECT_EQ(PrintGraph(decoded, {.stored = true}), text);
  Must(Optimize(decoded, BuiltinRules()));
  EXPECT_EQ(Body(decoded), Body(graph));

  Registry other;
  Must(other.AddRules(R"(op "acme::reduce(Tensor x, int group) -> Tensor" { gives f32, [] })"));
  EXPECT_THAT(Message(Optimize(decoded, other)),
              HasSubstr("is already known with other parameters"));
}

TEST(Collectives, KeepTheirOrder) {
  const Registry registry =
      KernelsAnd("rule r rounding { match sub(acme.reduce(x), y) replace acme.reduce_add(x, -y) }");
  const auto graph = [](std::string_view other) {
    return Cat("graph(x: f32[2], z: f32[2]) { a = acme.reduce(x) b = acme.reduce(z) y = sub(a, ",
               other, ") return y, b }");
  };
  EXPECT_EQ(Rewritten(graph("z"), registry),
            "neg = neg(z)\ny = acme.reduce_add(x, neg)\nb = acme.reduce(z)\nreturn y, b\n");
  EXPECT_THAT(WhyNot("r", graph("b"), registry),
              HasSubstr("it would change the order of collectives"));
  EXPECT_THAT(WhyNot("r",
                     "graph(x: f32[2], z: f32[2]) { a = acme.reduce(sin(x)) return a, atan2(x, "
                     "acme.reduce(z)) }",
                     KernelsAnd("rule r exact { match sin(x), atan2(x, y) replace x + y, None }")),
              HasSubstr("it would move a collective"));
}

TEST(DeclaredOps, AreRefusedWithTheirPlaceAndLeaveTheRegistryAsItWas) {
  const std::map<std::string_view, std::string_view> causes = {
      {R"(op "f(Tensor x) -> Tensor" {})",
       "my.rules:1:4: <schema>:1:2: expected '::' after the namespace"},
      {R"(op "a::f(Tensor x) -> Tensor" {})",
       "my.rules:1:32: expected a 'gives' for each of the schema's 1 results, found 0"},
      {R"(op "a::f(Tensor x) -> int" {})",
       "a.f.default cannot be declared: expected results that are new tensors"},
      {R"x(op "a::f(Tensor(a!) x) -> Tensor(a!)" {})x", "and no aliases"},
      {R"x(op "a::f(Tensor x) -> ()" {})x", "it neither gives nor writes a tensor"},
      {R"(op "a::f(Tensor x) -> Tensor" { gives f32 })", "expected ',' and the result's shape"},
      {R"(op "a::f(Tensor x) -> Tensor" { gives f32, shape(neg(x)) })", "'gives' cannot add nodes"},
      {R"(op "a::f(Tensor x) -> Tensor" { gives f32, [] means y })", "'y' is not bound"},
      {R"(op "a::f(Tensor x) -> Tensor" { gives f32, [] } op "a::f(Tensor x) -> Tensor" {})",
       "a.f.default is already declared"},
      {R"(op "a::f(Tensor x) -> Tensor" { gives f32, [] } rule r exact { match a.f(x)[1] replace x })",
       "the last of a.f is 0"}};
  for (const auto& [text, cause] : causes) {
    Registry registry = BuiltinRules();
    EXPECT_THAT(Message(registry.AddRules(text, "my.rules")), HasSubstr(cause));
    EXPECT_EQ(registry.ops(), BuiltinRules().ops());
    EXPECT_EQ(registry.rules().size(), BuiltinRules().rules().size());
  }
}

TEST(DeclaredOps, TakeBackTheWritesAndAliasesThatWereAssumedOfThem) {
  constexpr std::string_view kStored = R"graph(graph(x: f32[2]) {
    y: f32[2], x1: f32[2] = graphopt.opaque("acme.noise.default", [x], strides=[1, 1],
      call="{\"node\":{\"inputs\":[{\"name\":\"x\",\"arg\":{\"as_tensor\":{\"name\":\"%0\"}}}],\"outputs\":[{\"as_tensor\":{\"name\":\"=0\"}}]},\"same\":[]}")
    n = neg(y)
    own: f32[2], y1: f32[2], n1: f32[2], x2: f32[2] = graphopt.opaque("aten.copy_.default", [y, n, x1], strides=[1, 1, 1, 1],
      call="{\"node\":{\"inputs\":[{\"name\":\"self\",\"arg\":{\"as_tensor\":{\"name\":\"%0\"}},\"kind\":1},{\"name\":\"src\",\"arg\":{\"as_tensor\":{\"name\":\"%1\"}},\"kind\":1}],\"outputs\":[{\"as_tensor\":{\"name\":\"=0\"}}]},\"same\":[0,2]}")
    write x = x2
    sum = add(y1, x2)
    return sum
  })graph";
  EXPECT_EQ(Rewritten(kStored, KernelsAnd()),
            "y = acme.noise(x)\nn = neg(y)\nsum = add(n, x)\nreturn sum\n");
}

TEST(DeclaredOps, StayUnknownWhereAnEarlierReleaseStoredTooLittle) {
  Registry registry = BuiltinRules();
  Must(registry.AddRules(
      R"(op "acme::peek(Tensor x) -> Tensor" { gives dtype(x), [1, size(x, 1)] })"));
  Graph graph = Must(LoadGraph(Fixtures() / "version3" / "unknown_view.graph"));
  const std::string before = Body(graph);
  const Report report = Must(Optimize(graph, registry));
  EXPECT_EQ(Body(graph), before);
  EXPECT_THAT(report.refusals.at("op acme.peek.default").first_reason,
              HasSubstr("read the .pt2 again"));
}

}  // namespace
}  // namespace graphopt::test
