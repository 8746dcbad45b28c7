// Patterns for all the results of a node, for each item of a list, and for any number of siblings.
#include "graphopt/runtime/rule_check.h"
#include "patterns/internal/explain.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

Registry WithOnly(std::string_view rules) {
  Registry registry;
  Must(registry.AddRules(rules));
  return registry;
}

Registry BuiltinAnd(std::string_view rules) {
  Registry registry = BuiltinRules();
  Must(registry.AddRules(rules, "my.rules"));
  return registry;
}

constexpr std::string_view kRejoin =
    "rule rejoin exact shared { match cat(split_with_sizes(x, _, dim=d), dim=d) replace x }";

std::string SplitAnd(std::string_view statements) {
  return Cat("graph(x: f32[2, 12]) { a, b, c = split_with_sizes(x, [4, 4, 4], dim=1) ", statements,
             " }");
}

TEST(AllResults, MatchAListOfThemInOrder) {
  const Registry registry = WithOnly(kRejoin);
  EXPECT_EQ(Rewritten(SplitAnd("y = neg(cat([a, b, c], dim=1)) return y"), registry),
            "y = neg(x)\nreturn y\n");
  for (const std::string_view items : {"[a, c, b]", "[a, b]", "[b, c]", "[a, b, c, c]"}) {
    EXPECT_EQ(WhyNot("rejoin", SplitAnd(Cat("y = cat(", items, ", dim=1) return y")), registry),
              "'tensors' of y: expected all the results, in order, of split_with_sizes, found a "
              "list of tensors");
  }
}

TEST(AllResults, MatchARunOfAList) {
  EXPECT_EQ(
      Rewritten(SplitAnd("y = cat([x, a, b, c], dim=1) return y"),
                WithOnly("rule r exact { match cat([first, *split_with_sizes(x, _, dim=d)], dim=d) "
                         "replace cat([first, x], dim=d) }")),
      "y = cat([x, x], dim=1)\nreturn y\n");
}

TEST(AllResults, AreAListInAReplacement) {
  EXPECT_EQ(
      Rewritten(
          SplitAnd("y = neg(a) return y"),
          WithOnly(
              "rule r exact { match neg(split_with_sizes(...) as p) replace results(p)[-1] }")),
      "a, b, c = split_with_sizes(x, [4, 4, 4], dim=1)\nreturn c\n");
}

constexpr std::string_view kHoist =
    "rule hoist exact { match cat([mul(x: T, s: T[]) for x], dim=d) where len(x) > 1 "
    "replace cat(x, dim=d) * s }";

std::string CatOf(std::string_view items, std::string_view more = "") {
  return Cat("graph(a: f32[2], b: f32[3], s: f32[], t: f32[]) { y = cat([", items, "]) return y",
             more, " }");
}

TEST(EachItem, BindsListsAndSharesTheOtherNames) {
  const Registry registry = WithOnly(kHoist);
  EXPECT_EQ(Rewritten(CatOf("mul(s, a), mul(b, s), mul(s, b)"), registry),
            "cat = cat([a, b, b])\ny = mul(cat, s)\nreturn y\n");
  EXPECT_THAT(WhyNot("hoist", CatOf("mul(a, s), mul(b, t)"), registry),
              HasSubstr("expected s, which is the input s, found the input t"));
  EXPECT_THAT(WhyNot("hoist", CatOf("mul(a, s), b"), registry),
              HasSubstr("expected mul, found the input b"));
  EXPECT_THAT(WhyNot("hoist", CatOf("mul(a, s), mul(b, s)", ", mul(b, s)"), registry),
              HasSubstr("does not let it be shared"));
}

TEST(EachItem, BindsIntegersAndGivesANamedPatternNewNames) {
  EXPECT_EQ(Rewritten(CatOf("mul(a, 2), mul(b, 5)"),
                      WithOnly("pattern scaled(x) = mul(x, factor) "
                               "rule r exact { match cat([scaled(x: _[n]) for x, n]) where n == "
                               "[2, 3] replace cat(x) }")),
            "y = cat([a, b])\nreturn y\n");
}

TEST(EachItem, DoesNotLetOnlySomeItemsBindAName) {
  EXPECT_EQ(
      WhyNot(
          "r", CatOf("neg(a), mul(b, s)"),
          WithOnly("rule r exact { match cat([neg(x) | mul(x: _[_], k) for x]) replace cat(x) }")),
      "only some items bind k");
}

TEST(EachItem, TakesAVeryLongList) {
  Graph graph;
  std::vector<ValueId> items(50'000);
  for (size_t i = 0; i < items.size(); ++i)
    items[i] = Must(graph.Add("neg", {Must(graph.AddInput(Cat("x", i), {DType::kF32, {1}}))}));
  graph.AddOutput({Must(graph.Add("cat", {items}))});
  Must(Optimize(graph, WithOnly("rule r exact { match cat([neg(x) for x]) replace -cat(x) }")));
  EXPECT_EQ(graph.num_nodes(), 2);
}

constexpr std::string_view kMerge =
    "rule merge rounding { match [mm(x: f32, w) for w] where len(w) > 1 "
    "replace split_with_sizes(mm(x, cat(w, dim=1)), [size(one, 1) for one in w], dim=1) }";

TEST(Siblings, AreAllReplacedAtOnceInTheGraphsOrder) {
  EXPECT_EQ(Rewritten(R"(graph(x: f32[2, 3], u: f32[3, 4], v: f32[3, 5], z: f32[2, 3]) {
      q = mm(x, u)
      r = relu(q)
      k = mm(x, v)
      other = mm(z, v)
      late = neg(u)
      p = mm(x, late)
      return r, k, other, p })",
                      WithOnly(kMerge)),
            Lines(R"(
      other = mm(z, v)
      late = neg(u)
      cat = cat([u, v, late], dim=1)
      mm = mm(x, cat)
      q, k, p = split_with_sizes(mm, [4, 5, 4], dim=1)
      r = relu(q)
      return r, k, other, p)"));
}

TEST(Siblings, AreLeftIfOneNeedsAnother) {
  EXPECT_THAT(WhyNot("merge", "graph(x: f32[3, 3], u: f32[3, 3]) { return mm(x, relu(mm(x, u))) }",
                     WithOnly(kMerge)),
              HasSubstr("it would form a cycle"));
}

TEST(Siblings, MayStandBesideAnotherRoot) {
  EXPECT_EQ(Rewritten("graph(x: f32[2]) { a = mul(x, 2) n = neg(x) b = mul(x, 3) return a, n, b }",
                      WithOnly("rule r exact { match neg(x), [mul(x, k) for k] where k == [2, 3] "
                               "replace abs(x), [div(x, i) for i in k] }")),
            "n = abs(x)\na = div(x, 2)\nb = div(x, 3)\nreturn a, n, b\n");
}

TEST(Structure, IsCheckedOnGraphsMadeFromThePattern) {
  const Registry registry = BuiltinAnd(
      Cat(kRejoin, kMerge, "rule right exact { match cat([neg(x: f32) for x]) replace -cat(x) }",
          "rule wrong exact { match cat([neg(x: f32) for x]) replace cat(x) }"));
  for (const char* rule : {"rejoin", "merge", "right"}) {
    const RuleCheck check = Must(CheckRule(registry, rule));
    EXPECT_TRUE(check.ok()) << rule << ": " << check.summary << "\n" << check.counterexample;
  }
  EXPECT_EQ(Must(CheckRule(registry, "wrong")).summary, "not exact");
}

std::string LoadingError(std::string_view pattern) {
  Registry registry = BuiltinRules();
  return Message(
      registry.AddRules(Cat("rule r exact { match ", pattern, " replace None }"), "my.rules"));
}

TEST(NeverMatching, IsRefusedOnLoading) {
  EXPECT_EQ(
      LoadingError("sum(x, dim=neg(y))"),
      "my.rules:1:22: 'dim' of sum can never match: expected a list of integers or None, but the "
      "pattern asks for a tensor or a list of tensors");
  const std::map<std::string_view, std::string_view> causes = {
      {"neg([a, b])", "expected a tensor, but the pattern asks for a list"},
      {"cat(x: f32)", "expected a list of tensors, but the pattern asks for a tensor"},
      {"cat([x, 1])", "expected a tensor, but the pattern asks for a number"},
      {"cat(split(x, _)[1])", "expected a list of tensors, but the pattern asks for a tensor"},
      {"cast(x, x)", "expected a dtype or None, but 'x' is a tensor"},
      {"neg(1 | f32)", "expected a tensor, but the pattern asks for a number"},
      {"abs(neg(x)[1])", "it asks for result 1, but the last of neg is 0"},
      {"abs(neg(x) as x)", "'x' would be computed from itself"},
      {"neg([abs(x) for x])", "expected a tensor, but the pattern asks for a list of tensors"},
      {"cat([cast(x, T) for x, T])", "is a dtype"},
      {"cat([neg(x) for y])", "expected a name of the item's pattern, found 'y'"},
      {"[neg(x) for x]", "siblings must share a tensor"},
      {"cat([t(x) for x])", "'t' can never match"}};
  for (const auto& [pattern, cause] : causes)
    EXPECT_THAT(LoadingError(pattern), HasSubstr(cause)) << pattern;
  EXPECT_EQ(LoadingError("neg(1 | abs(x))"), "no error");
}

TEST(NeverMatching, SaysWhatToWriteInstead) {
  EXPECT_THAT(LoadingError("relu(conv2d(x, w))"),
              ::testing::EndsWith(
                  "first turns it into calls of constant_pad_nd, convolution, select, unsqueeze"));
  Registry registry = WithOnly(
      "phase canonicalize rule c exact { match neg(x) replace x if rank(x) == 0 else abs(x) }");
  EXPECT_THAT(Message(registry.AddRules("rule r exact { match neg(x) replace x }")),
              ::testing::EndsWith("first turns it into x if rank(x) == 0 else abs(x)"));
}

TEST(Alternatives, ConvertTheirConstantsAsACallDoes) {
  EXPECT_EQ(WhyNot("r", "graph(x: f32[2, 2]) { return sum(x, dim=1) }",
                   WithOnly("rule r exact { match sum(x, dim=(0 | 1)) replace amax(x, [1]) }")),
            "it fired");
}

TEST(Explaining, JudgesTheGraphAsTheRulesPhaseLeftIt) {
  constexpr std::string_view kGraph =
      "graph(x: f32[2, 3, 4], w: f32[4, 4], b: f32[4]) { y = gelu(linear(x, w, b)) return y }";
  constexpr std::string_view kReason = R"('approximate' of y: expected "tanh", found "none")";
  const Registry registry = BuiltinAnd(
      R"(rule act rounding { match gelu(linear(x, w, b), approximate="tanh") replace linear(x, w, b) })");
  ASSERT_THAT(Rewritten(kGraph, registry), HasSubstr("graphopt.gemm"));
  EXPECT_EQ(WhyNot("act", kGraph, registry), kReason);
  const std::vector<NearMisses> misses = Must(FindNearMisses(Parse(kGraph), registry, {}));
  ASSERT_FALSE(misses.empty());
  EXPECT_EQ(misses[0].sites[0].reason, kReason);
}

TEST(Explaining, LooksFurtherIfOnlyALaterPhaseMakesTheRoot) {
  EXPECT_EQ(WhyNot("r", "graph(x: f32[2]) { return neg(x) }",
                   WithOnly("rule r exact { match mul(x, k) where k > 0 replace x } "
                            "phase decompose rule d exact { match neg(x) replace x * -1 }")),
            "k > 0 is false (k is -1)");
}

std::string WithSymbolicRows(const ExtraCheck& check, std::string_view range = "[1, 256]") {
  Registry registry;
  Must(registry.AddReplacement(
      {.name = "r"}, {"x", "dims"},
      [](const Term& x, const Term& dims) -> Terms { return {Term::Call("view", {x, dims})}; },
      [](const Term& x, const Term& dims) -> Terms { return {Term::Call("reshape", {x, dims})}; },
      check));
  const std::string text =
      Cat("symbol n in ", range,
          " = 16 graph(x: f32[n, 32]) { y: f32[2*n, 16] = view(x, [2*n, 16]) return y }");
  const std::string why = WhyNot("r", text, registry);
  if (why == "it fired") {
    EXPECT_EQ(Rewritten(text, registry), "y = reshape(x, [2*n, 16])\nreturn y\n");
  }
  return why;
}

TEST(ExtraCheck, MustHoldThroughoutTheRangeOfASymbolicSize) {
  const auto rows = [](const Match& match) { return match.type("x").shape[0]; };
  const auto few = [&](const Match& match) { return rows(match) <= 256; };
  EXPECT_EQ(WithSymbolicRows([](const Match& match) { return match.type("x").shape[1] % 16 == 0; }),
            "it fired");
  EXPECT_EQ(WithSymbolicRows(
                [&](const Match& match) { return match["dims"].ints()[0] == 2 * rows(match); }),
            "it fired");
  EXPECT_EQ(WithSymbolicRows(few), "it fired");
  EXPECT_EQ(WithSymbolicRows(few, "[1, 257]"), "extra_check is false at n = 257");
  EXPECT_THAT(WithSymbolicRows(few, "[1, inf]"), HasSubstr("extra_check is false at n = "));
  EXPECT_EQ(WithSymbolicRows([&](const Match& match) { return rows(match) >= 16; }),
            "extra_check is false at n = 1");
  EXPECT_EQ(WithSymbolicRows([&](const Match& match) { return rows(match) % 16 == 0; }, "[16, 64]"),
            "extra_check is false at n = 17");
}

}  // namespace
}  // namespace graphopt::test
