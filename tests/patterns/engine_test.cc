// What the engine guarantees whatever a rule says, and the library's interface to it.
#include "absl/strings/str_split.h"
#include "graphopt/runtime/rule_check.h"
#include "graphopt/runtime/verify.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

Registry With(std::string_view rules, Registry registry = Registry()) {
  Must(registry.AddRules(rules));
  return registry;
}

// Also checks that the graph is as it was.
std::string FirstRefusal(std::string_view rule, std::string_view text) {
  Graph graph = Parse(text);
  Report report = Must(Optimize(graph, With(Cat("rule r exact shared { ", rule, " }"))));
  EXPECT_EQ(Body(graph), Body(Parse(text)));
  return report.refusals["r"].first_reason;
}

TEST(Engine, RefusesAnUnsoundEdit) {
  EXPECT_EQ(FirstRefusal("match mul(x, 1) replace x", "graph(x: i32[2]) { return mul(x, 1.0) }"),
            "it gives i32[2] in place of f32[2]");
  EXPECT_EQ(FirstRefusal("match neg(x) as r replace abs(r)", "graph(x: f32[2]) { return neg(x) }"),
            "it uses a value that it replaces");
  EXPECT_EQ(FirstRefusal("match sin(x), mul(x, y) replace cos(y), x",
                         "graph(x: f32[2]) { return mul(x, exp(sin(x))) }"),
            "it would form a cycle");
  EXPECT_THAT(
      FirstRefusal("match neg(x) replace mm(abs(x), x)", "graph(x: f32[2]) { return neg(x) }"),
      HasSubstr("mm: expected two matrices"));
}

TEST(Engine, NamesTheRulesOfALoop) {
  Graph graph = Parse("graph(x: f32[2]) { return abs(abs(sin(x))) }");
  const Registry registry = With(R"(
    rule there exact { match sin(x) replace cos(x) }
    rule back exact { match cos(x) replace sin(x) }
    rule once exact { match abs(abs(x)) replace abs(x) })");
  EXPECT_THAT(Message(Optimize(graph, registry)),
              ::testing::EndsWith("these rules keep firing: back, there"));
  Must(Verify(graph));
}

TEST(Library, LetsOnlyAReplacementCallABuilder) {
  Registry registry;
  Must(registry.AddBuilder("twice", 1, [](Match& match, std::span<const Arg> args) {
    return match.Add(match.graph().ops().Find("add"), {args[0], args[0]});
  }));
  EXPECT_EQ(Rewritten("graph(x: f32[2]) { return mul(x, 2) }",
                      With("rule r exact { match mul(x, 2) replace twice(x) }", registry)),
            "add = add(x, x)\nreturn add\n");
  EXPECT_THAT(Message(registry.AddRules("rule r exact { match neg(x) where twice(x) replace x }")),
              HasSubstr("a check cannot add nodes"));
}

TEST(Engine, RemovesDeadAndRepeatedNodes) {
  EXPECT_EQ(Rewritten(R"(graph(x: f32[2], y: f32[2]) {
    dead = cos(sin(x))
    a = add(x, y)
    b = sub(x, y)
    c = sub(y, x)
    return a, add(y, x), b, c, sub(x, y) })",
                      Registry()),
            Lines(R"(
    a = add(x, y)
    b = sub(x, y)
    c = sub(y, x)
    return a, a, b, c, b)"));
}

TEST(Engine, ComesBackToAMatchThatADistantEditFrees) {
  // The first neg has a second user until the later rewrite removes it.
  EXPECT_EQ(Rewritten("graph(x: f32[2]) { n = neg(x) a = neg(n) b = cos(n) return a, b }", With(R"(
    rule twice exact { match neg(neg(x)) replace x }
    rule even exact shared { match cos(neg(x)) replace cos(x) })")),
            "b = cos(x)\nreturn x, b\n");
}

TEST(Engine, RemembersWhereANewNodeCameFrom) {
  Graph graph = Parse(R"(graph(x: f32[2], s: f32[]) {
    p = mul(x, s) @ "model.py:9"
    q = cast(p, e5m2) @ "model.py:10"
    return q })");
  Must(Optimize(graph, BuiltinRules()));
  EXPECT_EQ(graph.origin(graph.first()).source, "model.py:9, model.py:10");
  EXPECT_EQ(graph.origin(graph.first()).rule, "cast.quantize");
}

TEST(Engine, ObeysGlobsAndRefusesOneThatMatchesNothing) {
  constexpr std::string_view kGraph = "graph(x: f32[2, 3]) { y = t(clone(x)) return y }";
  EXPECT_EQ(Rewritten(kGraph, BuiltinRules(), {.only = {"view.*"}}), "y = t(x)\nreturn y\n");
  EXPECT_EQ(Rewritten(kGraph, BuiltinRules(), {.disable = {"view.*"}}),
            "clone = clone(x)\ny = permute(clone, [1, 0])\nreturn y\n");
  Graph graph = Parse(kGraph);
  EXPECT_EQ(Message(Optimize(graph, BuiltinRules(), {.only = {"veiw.*"}})),
            "no rule's name matches 'veiw.*'; did you mean 'view.*'?");
}

std::shared_ptr<OpTable> AcmeOps() {
  auto ops = std::make_shared<OpTable>();
  const auto same = [](const Call& call) -> absl::StatusOr<ResultTypes> {
    return ResultTypes{call.type(0)};
  };
  Must(ops->Register({.signature = "acme.axpy(Tensor x, Tensor y, Scalar a=1)", .infer = same}));
  Must(ops->Register({.signature = "acme.log(Tensor x)", .infer = same, .pure = false}));
  return ops;
}

TEST(Library, RegistersAReplacementFromFunctions) {
  Registry registry(AcmeOps());
  Must(registry.AddReplacement(
      {.name = "acme.fuse"}, {"x", "y", "a"},
      [](const Term& x, const Term& y, const Term& a) {
        return Terms{Term::Call("add", {Term::Call("mul", {x, a}), y})};
      },
      [](const Term& x, const Term& y, const Term& a) {
        return Terms{Term::Call("acme.axpy", {x, y, a})};
      },
      [](const Match& match) {
        return match["a"].is_number() && match.type("x") == match.type("y");
      }));
  EXPECT_EQ(Rewritten("graph(x: f32[2], y: f32[2]) { z = add(y, mul(x, 3)) return z }", registry),
            "z = acme.axpy(x, y, a=3)\nreturn z\n");
  EXPECT_EQ(
      WhyNot("acme.fuse", "graph(x: f32[2], y: f32[1]) { return add(y, mul(x, 3)) }", registry),
      "extra_check is false");
  EXPECT_FALSE(OpTable::Builtin()->Find("acme.axpy"));
}

TEST(Library, CallsRegisteredPredicates) {
  Registry registry;
  Must(registry.AddFunction("is_even", 1, [](const Match&, std::span<const Arg> args) {
    return Arg(args[0].integer() % 2 == 0);
  }));
  Must(
      registry.AddRules("rule r exact { match neg(x: _[N]) where is_even(N) replace mul(x, -1) }"));
  EXPECT_EQ(Rewritten("graph(x: f32[2], y: f32[3]) { return neg(x), neg(y) }", registry),
            "mul = mul(x, -1)\nneg = neg(y)\nreturn mul, neg\n");
  EXPECT_THAT(
      Message(Registry().AddRules("rule r exact { match neg(x) where is_even(1) replace x }")),
      HasSubstr("unknown op or function"));
}

TEST(Library, NeverRemovesMergesOrReordersAnImpureOp) {
  const Registry registry = Registry::Builtin(AcmeOps());
  EXPECT_EQ(Rewritten("graph(x: f32[2]) { a = acme.log(x) b = acme.log(x) return x }", registry),
            "a = acme.log(x)\nb = acme.log(x)\nreturn x\n");
  EXPECT_THAT(WhyNot("fp8.delayed_amax", R"(graph(x: f32[2], s: f32[]) {
    a = acme.log(max(abs(x)))
    return cast(mul(x, acme.log(s)), e5m2) })",
                     registry),
              HasSubstr("it would move an op that is not pure"));
}

TEST(Library, NamesEveryOpThatCannotRun) {
  const Registry registry = Registry::Builtin(AcmeOps());
  const Graph graph = Must(
      ParseGraph("graph(x: f32[2]) { return acme.log(acme.axpy(x, x)) }", "g", registry.ops()));
  EXPECT_THAT(Message(Executable::Compile(graph, registry, {.device = Device::kCpu})),
              ::testing::EndsWith("acme.axpy, acme.log"));
  Graph copy = graph;
  EXPECT_EQ(Message(Optimize(copy, BuiltinRules())),
            "the graph and the registry use different op tables");
}

RuleCheck Check(std::string_view rule) {
  return Must(CheckRule(With(Cat("rule r ", rule), BuiltinRules()), "r"));
}

TEST(RuleCheck, RejectsKnownWrongRules) {
  constexpr const char* kWrong = R"(
    exact { match add(x, 0.0) replace x }
    exact { match mul(x: T, 0) replace full(shape(x), 0, dtype=T) }
    rounding { match sub(x: T, x) replace full(shape(x), 0, dtype=T) }
    exact { match cast(cast(x: T, dtype=W), dtype=T) where bytes(W) >= bytes(T) replace x }
    exact { match cast(cast(x: f16, dtype=bf16), dtype=f16) replace x }
    rounding { match cast(cast(x: f32, dtype=bf16), dtype=f32) replace x }
    exact { match permute(permute(x, p), q) replace permute(x, pick(q, p)) }
    exact { match permute(permute(x, _), _) replace x }
    rounding { match permute(mm(a, b), [1, 0]) replace mm(permute(a, [1, 0]), permute(b, [1, 0])) }
    exact { match add(add(a, b), c) replace add(a, add(b, c)) }
    exact { match div(x, 3) replace mul(x, 1 / 3) }
    exact { match relu(x) replace where(gt(x, 0), x, 0) }
    rounding { match relu(x) replace where(gt(x, 0), x, 0) }
    exact { match cast(clamp(x, -57344.0, 57344.0), dtype=e5m2) replace cast(x, dtype=e5m2) }
    rounding { match rsqrt(add(x: f32, 1e-5)) replace rsqrt(x) }
    rounding { match gelu(x: f32) replace gelu(x, approximate='tanh') }
    rounding { match add(a, b, alpha=k) where k != 1 replace add(a, b) }
  )";
  for (const absl::string_view line : absl::StrSplit(kWrong, '\n', absl::SkipWhitespace())) {
    const std::string rule(line);
    EXPECT_THAT(Check(rule).counterexample, HasSubstr(" and is now ")) << rule;
  }
}

TEST(RuleCheck, FindsTheOneWrongValueOfA16BitType) {
  EXPECT_THAT(Check("exact { match neg(x: f16) replace where(eq(x, 1234.0), x, mul(x, -1)) }")
                  .counterexample,
              HasSubstr("was -1234.0 and is now 1234.0"));
}

TEST(RuleCheck, PassesRightRules) {
  EXPECT_TRUE(
      Check("rounding { match sub(sub(a: f32, b: f32), c: f32) replace sub(a, add(b, c)) }").ok());
  EXPECT_GT(Check("exact { match abs(neg(x: T)) where is_real(T) replace abs(x) }").exhaustive, 0);
}

TEST(RuleCheck, FailsARuleThatNeverFiresUnlessAnExampleShowsHow) {
  constexpr std::string_view kRare =
      "exact { match abs(abs(x)) where numel(x) * 3 - 1 == 230 and size(x, -1) > size(x, -2) + 3 "
      "and size(x, -2) > 1 replace abs(x) ";
  const RuleCheck alone = Check(Cat(kRare, "}"));
  EXPECT_FALSE(alone.ok());
  EXPECT_THAT(alone.summary, HasSubstr("it never fired"));
  EXPECT_TRUE(Check(Cat(kRare, "example graph(x: f32[7, 11]) { return abs(abs(x)) } }")).ok());
  EXPECT_FALSE(Check(Cat(kRare, "example graph(x: f32[7]) { return abs(abs(x)) } }")).ok());
}

TEST(Verify, AllowsForCancellationOnlyInTheResultThatHasIt) {
  const Graph graph = Parse(R"(graph(x: f32[300, 4]) {
    y, mean, invstd = batch_norm(x)
    return sum(y, dim=[0]), tanh(y) })");
  const auto verify = [&](const Registry& registry) {
    return Must(
        VerifyRewrites(graph, registry, RandomInputs(graph, 1), {.run = {.device = Device::kCpu}}));
  };
  const Verification right = verify(BuiltinRules());
  EXPECT_GT(right.results[0].error, 0.01);
  EXPECT_TRUE(right.ok());
  EXPECT_FALSE(
      verify(With("rule wrong rounding { match tanh(x) replace erf(x * 0.886) }", BuiltinRules()))
          .ok());
}

TEST(Bisect, NamesTheFirstRewriteThatChangesTheResults) {
  const Graph graph = Parse(R"(graph(x: f32[4, 3]) {
    a = t(t(x))
    b = relu(a) @ "model.py:7"
    return cast(mul(b, 2), e5m2) })");
  const VerifyOptions options{.run = {.device = Device::kCpu}, .bisect = true};
  EXPECT_TRUE(Must(VerifyRewrites(graph, BuiltinRules(), RandomInputs(graph, 1), options)).ok());
  const Registry registry =
      With("rule wrong exact { match relu(x) replace abs(x) }", BuiltinRules());
  const Verification verification =
      Must(VerifyRewrites(graph, registry, RandomInputs(graph, 1), options));
  EXPECT_FALSE(verification.ok());
  const Verification::Culprit culprit = verification.culprit.value();
  EXPECT_EQ(culprit.rule, "wrong");
  EXPECT_EQ(culprit.source, "model.py:7");
  EXPECT_EQ(culprit.matched, std::vector<std::string>{"b = relu(x)"});
}

}  // namespace
}  // namespace graphopt::test
