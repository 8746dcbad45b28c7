// The rule language: what patterns match, and what loading refuses.
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

Registry Only(std::string_view rules) {
  Registry registry;
  Must(registry.AddRules(rules));
  return registry;
}

// Whether the head of a rule matches anywhere in a graph that returns `results`.
bool HeadMatches(std::string_view head, std::string_view results, std::string_view before = "") {
  Graph graph = Parse(
      Cat("graph(a: f32[2, 3], b: f32[2, 3], h: bf16[3, 4], s: f32[]) { return ", results, " }"));
  const Registry registry = Only(Cat(before, " rule r lossy { match ", head, " replace None }"));
  // A replacement that changes nothing is refused, which shows that all before it passed.
  return !Must(Optimize(graph, registry, {.numerics = Numerics::kLossy})).refusals.empty();
}

TEST(Patterns, TakeAnOmittedArgumentAsItsDefault) {
  EXPECT_TRUE(HeadMatches("add(x, y)", "add(a, b, alpha=1.0)"));
  EXPECT_FALSE(HeadMatches("add(x, y)", "add(a, b, alpha=2)"));
  EXPECT_TRUE(HeadMatches("add(x, ...)", "add(a, b, alpha=2)"));
  EXPECT_FALSE(HeadMatches("add(x, 0.0)", "add(a, -0.0)"));
}

TEST(Patterns, RetryTheOtherOperandOrderAfterAFailedCheck) {
  EXPECT_TRUE(HeadMatches("mul(x, y) where rank(x) == 0", "mul(a, s)"));
  EXPECT_TRUE(HeadMatches("sub(add(x, y), mul(x, _))", "sub(add(a, b), mul(s, b))"));
  EXPECT_FALSE(HeadMatches("sub(x, y) where rank(x) == 0", "sub(a, s)"));
  EXPECT_FALSE(HeadMatches("add(x, y, alpha=_) where rank(x) == 0", "add(a, s, alpha=2)"));
  // Here PyTorch rounds the scale on one side only.
  EXPECT_FALSE(HeadMatches("mul(x, y) where rank(x) == 0", "mul(h, s)"));
}

TEST(Patterns, TakeARepeatedNameAsEqual) {
  EXPECT_TRUE(HeadMatches("sub(x, x)", "sub(a, a)"));
  EXPECT_FALSE(HeadMatches("sub(x, x)", "sub(a, b)"));
  EXPECT_TRUE(HeadMatches("mm(x: T[..., K], y: T[K, *rest]) where K == 3 and rest == [4]",
                          "mm(a, cast(h, f32))"));
  EXPECT_FALSE(HeadMatches("mul(x: _[N, _], y: _[_, N])", "mul(a, b)"));
  EXPECT_FALSE(HeadMatches("mul(x: T, y: T)", "mul(h, s)"));
}

TEST(Patterns, HaveAlternativesWrappersViewsAndLists) {
  EXPECT_TRUE(HeadMatches("neg(sin(x) | cos(x) as c) where c != None", "neg(cos(a))"));
  EXPECT_FALSE(HeadMatches("neg(sin(x) | cos(x))", "neg(tanh(a))"));
  EXPECT_TRUE(HeadMatches("neg(cast?(abs(x), dtype=D)) where D == f16", "neg(cast(abs(a), f16))"));
  EXPECT_TRUE(HeadMatches("neg(cast?(abs(x), dtype=D)) where D == None", "neg(abs(a))"));
  EXPECT_TRUE(HeadMatches("neg(views(abs(x)))", "neg(t(slice(unsqueeze(abs(a), 0), 1, 1)))"));
  EXPECT_FALSE(HeadMatches("neg(views(abs(x)))", "neg(t(relu(abs(a))))"));
  EXPECT_TRUE(
      HeadMatches("cat([neg(x), *middle, x]) where len(middle) == 2", "cat([neg(a), b, b, a])"));
  EXPECT_FALSE(HeadMatches("cat([x, y])", "cat([a, b, a])"));
  EXPECT_TRUE(HeadMatches("sum(pointwise(...))", "sum(tanh(a))"));
}

TEST(Patterns, GiveANamedPatternItsOwnNamesAtEachUse) {
  constexpr std::string_view kScaled = "pattern scaled(x) = mul(x, factor)";
  EXPECT_TRUE(HeadMatches("sub(scaled(p), scaled(p))", "sub(mul(a, 2), mul(a, 3))", kScaled));
  EXPECT_FALSE(HeadMatches("sub(scaled(p), scaled(p))", "sub(mul(a, 2), mul(b, 3))", kScaled));
}

TEST(Patterns, FindSeveralRootsThroughWhatTheyShare) {
  EXPECT_TRUE(HeadMatches("sin(neg(x) as n), cos(n)", "cos(neg(a)), sin(neg(a))"));
  EXPECT_TRUE(HeadMatches("sin(x), sum(views(x)), add(x, y)", "sum(t(t(a))), add(b, a), sin(a)"));
  EXPECT_FALSE(HeadMatches("sin(x), cos(x)", "sin(a), cos(b)"));
}

TEST(Patterns, ShareInnerValuesOnlyIfAsked) {
  EXPECT_FALSE(HeadMatches("neg(abs(x))", "neg(abs(a)), abs(a)"));
  EXPECT_TRUE(HeadMatches("neg(shared(abs(x)))", "neg(abs(a)), abs(a)"));
  EXPECT_TRUE(HeadMatches("mul(abs(x) as y, y)", "mul(abs(a), abs(a))"));
  EXPECT_EQ(WhyNot("r", "graph(x: f32[2]) { n = neg(x) c = cos(n) return neg(n), c }",
                   Only("rule r exact { match neg(neg(x)) replace x }")),
            "n is also used by c = cos(n), and the rule does not let it be shared");
}

TEST(Checks, ExplainThemselvesInTheirAuthorsWords) {
  const Registry registry = Only(R"(rule r exact { match neg(neg(x))
      where True if rank(x) == 2 else False else "it is no matrix"
      where size(x, 0) == 1
      replace x })");
  EXPECT_EQ(WhyNot("r", "graph(x: f32[2]) { return neg(neg(x)) }", registry), "it is no matrix");
  EXPECT_EQ(WhyNot("r", "graph(x: f32[2, 2]) { return neg(neg(x)) }", registry),
            "size(x, 0) == 1 is false (size(x, 0) is 2)");
  EXPECT_THAT(
      Registry().AddRules("rule r exact { match neg(x) where True else 1 replace x }").message(),
      testing::HasSubstr("expected a reason in quotes"));
}

TEST(Rules, GoByPriorityAndThenByOrder) {
  constexpr std::string_view kGraph = "graph(x: f32[2]) { y = neg(x) return y }";
  constexpr std::string_view kFirst = "rule a exact { match neg(x) replace mul(x, -1) }";
  EXPECT_EQ(
      Rewritten(kGraph, Only(Cat(kFirst, "rule b exact { match neg(x) replace div(x, -1) }"))),
      "y = mul(x, -1)\nreturn y\n");
  EXPECT_EQ(
      Rewritten(kGraph,
                Only(Cat(kFirst, "rule b exact priority 1 { match neg(x) replace div(x, -1) }"))),
      "y = div(x, -1)\nreturn y\n");
}

TEST(Expressions, ComputeAsPythonDoes) {
  EXPECT_TRUE(HeadMatches(
      "neg(x) where -7 // 2 == -4 and 1 + 2 * 3 - 1 == 6 and 1 / 2 == 0.5 and not 1 > 2",
      "neg(a)"));
  EXPECT_TRUE(
      HeadMatches("neg(x) where (shape(x) + [9] * 2)[1:-1] == [3, 9] and twice(shape(x)[-1]) == 6",
                  "neg(a)", "def twice(n) = n + n"));
  EXPECT_FALSE(HeadMatches("neg(x) where 1 // 0 == 0", "neg(a)"));
}

TEST(Expressions, AddNodesInALetAfterTheLastCheck) {
  EXPECT_EQ(Rewritten("graph(x: f32[2]) { y = square(x) return y }",
                      Only("rule r exact { match square(x) let twice = x * x replace twice }")),
            "y = mul(x, x)\nreturn y\n");
}

TEST(Loading, PointsAtTheMistakeAndLeavesTheRegistryAsItWas) {
  const auto error = [](std::string_view text) {
    Registry registry = BuiltinRules();
    const std::string message = Message(registry.AddRules(
        Cat("rule fine exact { match neg(neg(x)) replace x }\n", text), "my.rules"));
    EXPECT_EQ(registry.rules().size(), BuiltinRules().rules().size());
    return message;
  };
  EXPECT_EQ(error("rule r exact { match nag(x) replace x }"),
            "my.rules:2:22: unknown op or function 'nag'; did you mean 'neg'?");
  EXPECT_EQ(error("rule r exact { match neg(x) replace y }"),
            "my.rules:2:37: 'y' is not bound by the pattern or a 'let'");
  EXPECT_EQ(error("rule fine exact {"),
            "my.rules:2:6: a rule named 'fine' is already defined at my.rules:1:1");
  EXPECT_EQ(error("rule r exact { match neg(x: f17) replace x }"),
            "my.rules:2:29: expected a dtype, found 'f17'");
  EXPECT_EQ(error("rule r { match"),
            "my.rules:2:8: expected one of exact, rounding, lossy, found '{'");
  EXPECT_EQ(error("rule r exact { match neg(t(x)) replace x }"),
            "my.rules:2:26: 't' can never match, because transpose.spelling first turns it into "
            "permute(x, permutation(r))");
  EXPECT_THAT(error("rule r exact { match neg(x, dim=1) replace x }"),
              HasSubstr("2:29: no parameter 'dim'"));
  EXPECT_THAT(error("rule r exact { match x replace x }"),
              HasSubstr("2:22: a root must be a call"));
  EXPECT_THAT(error("rule r exact { match sin(x), cos(y) replace x, y }"),
              HasSubstr("the roots must be joined"));
  EXPECT_THAT(error("rule r exact { match neg(x) where rank(abs(x)) == 1 replace x }"),
              HasSubstr("a check cannot add nodes"));
  EXPECT_THAT(error("rule r exact { match neg(x) where rank(x, 1) replace x }"),
              HasSubstr("'rank' takes 1 arguments, found 2"));
  EXPECT_THAT(error("def f(x) = " + std::string(100'000, '-') + "x"), HasSubstr("above the limit"));
}

TEST(Loading, LetsAFileTakeABuiltInNameForItself) {
  Registry registry = BuiltinRules();
  Must(
      registry.AddRules("def wide(x) = x pattern clamp(x) = neg(neg(x)) rule r exact { match "
                        "clamp(x) replace wide(x) }"));
  EXPECT_EQ(Rewritten("graph(x: bf16[2]) { y = clamp_min(neg(neg(x)), 1) return y }", registry),
            "y = clamp(x, min=1)\nreturn y\n");
  EXPECT_THAT(Message(registry.AddRules("def f(x) = x def f(y) = y")),
              HasSubstr("1:18: 'f' is already defined in this file"));
}

TEST(Loading, ReadsAFileAsWindowsSavesIt) {
  const std::string text =
      "\xEF\xBB\xBF# Größe\r\nrule größe exact {\r\n\tmatch neg(neg(x))\r\n\treplace x\r\n}";
  EXPECT_EQ(Rewritten("graph(x: f32[2]) { return neg(neg(x)) }", Only(text)), "return x\n");
}

}  // namespace
}  // namespace graphopt::test
