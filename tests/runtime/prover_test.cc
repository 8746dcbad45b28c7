// The verdicts of the search and of the prover, on rules that are right and on subtly wrong ones.
#include "runtime/src/prove/prover.h"

#include <gmock/gmock.h>

#include "graphopt/runtime/rule_check.h"
#include "ir/internal/support/status.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

using testing::HasSubstr;

struct RuleCase {
  const char* name;
  const char* text;
};

void PrintTo(const RuleCase& rule, std::ostream* out) { *out << rule.name; }
std::string NameOfRule(const testing::TestParamInfo<RuleCase>& info) { return info.param.name; }

Registry WithRule(std::string_view text) {
  Registry registry = BuiltinRules();
  Must(registry.AddRules(Cat("rule r ", text)));
  return registry;
}

RuleProof Proof(std::string_view text) { return Must(ProveRule(WithRule(text), "r")); }

RuleProof ProofAlone(std::string_view text) {
  const Registry registry = WithRule(text);
  return Must(prove::Attempt(registry, *RegistryContents::Of(registry).rules_by_name.at("r")));
}

// clang-format off
constexpr RuleCase kRightRules[] = {
    {"DoubleNegation", "exact { match neg(neg(x: T)) where is_real(T) replace x }"},
    {"EvenFunction", "exact { match cos(neg(x: T) | abs(x: T)) where is_real(T) replace cos(x) }"},
    {"Doubling", "exact { match add(x: T, x) where is_real(T) replace x * 2.0 }"},
    {"Halving", "exact { match div(x: f32, 2.0) replace x * 0.5 }"},
    {"WrappingSums", "exact { match sub(add(a: i32, b: i32), b) as r where same_type(r, a) replace a }"},
    {"DeMorgan", "exact { match bitwise_not(bitwise_and(a: T, b: T)) replace bitwise_or(bitwise_not(a), bitwise_not(b)) }"},
    {"SwappedComparison", "exact { match gt(a: T, b: T) replace lt(b, a) }"},
    {"EveryValueOfAFunction", "exact { match relu(sigmoid(x: bf16)) replace sigmoid(x) }"},
    {"NestedSlices", "exact { match slice(slice(x, 0, a, None), 0, b, None) where a >= 0 and b >= 0 replace slice(x, 0, a + b) }"},
    {"NestedJoins", "exact { match cat([cat([a: f32, b: f32], 0), c: f32], 0) replace cat([a, b, c], 0) }"},
    {"JoinOfPieces", "exact { match cat(split_with_sizes(x, _, d), d) replace x }"},
    {"PointwiseThroughJoin", "exact { match cat([relu(a: T), relu(b: T)], d) replace relu(cat([a, b], d)) }"},
    {"NestedReshapes", "exact { match reshape(reshape(x, _), s) replace reshape(x, s) }"},
    {"LeakyRelu", "exact { match where(gt(x: f32, 0), x, mul(x, 0.01)) replace leaky_relu(x, 0.01) }"},
    {"LargeShape", "exact { match neg(neg(x: f32[8, 32, 768])) replace x }"},
    {"Flips", "exact { match flip(flip(x, [0]), [0]) replace x }"},
    {"LeastOfNegated", "exact { match amax(neg(x: f32), d, k) replace neg(amin(x, d, k)) }"},
    {"LastDim", "exact { match softmax(x: f32, -1) where rank(x) > 0 replace softmax(x, rank(x) - 1) }"},
    {"Thirds", "rounding { match div(x: f32, 3.0) replace x * (1.0 / 3.0) }"},
    {"Silu", "rounding { match mul(x: f32, sigmoid(x)) replace silu(x) }"},
    {"LinearSum", "rounding { match sum(add(a: f32, b: f32)) where same_type(a, b) replace sum(a) + sum(b) }"},
    {"Mean", "rounding { match div(sum(x: f32[_, N], [1]), N) replace mean(x, [1]) }"},
    {"RmsNorm", "rounding { match mul(x: f32[..., N], rsqrt(add(mean(pow(x, 2), [-1], True), 1e-6))) replace rms_norm(x, [N], None, 1e-6) }"},
    {"StableSoftmax", "rounding shared { match div(exp(sub(x: f32, amax(x, [-1], True))) as e, sum(e, [-1], True)) replace softmax(x, -1) }"},
    {"Gelu", "rounding { match mul(mul(x: f32, 0.5), add(erf(mul(x, 0.7071067811865476)), 1.0)) replace gelu(x) }"},
    {"Siblings", "rounding { match [mm(x: f32, w) for w] where len(w) > 1 replace split_with_sizes(mm(x, cat(w, 1)), [size(one, 1) for one in w], 1) }"},
};

constexpr RuleCase kWrongRules[] = {
    {"OtherEpsilon", "rounding { match rsqrt(add(mul(x: f32, x), 1e-12)) replace rsqrt(x * x + 1e-10) }"},
    {"NormWithoutItsEpsilon", "rounding { match rms_norm(x: bf16, n, None, 1e-8) replace rms_norm(x, n) }"},
    {"GeluBySigmoid", "rounding { match gelu(x: f16) replace x * sigmoid(x * 1.702) }"},
    {"RoughConstant", "rounding { match div(x: bf16, 3.0) replace x * 0.3333 }"},
    {"FarClamp", "rounding { match clamp(x: f32, max=1e6) replace x * 1.0 }"},
    {"MidpointOverflows", "exact { match lt(sub(a: i16, b: i16), 0) replace lt(a, b) }"},
    {"LeastInteger", "exact { match ge(abs(x: i64), 0) replace eq(x, x) }"},
    {"WrapsUnderRounding", "rounding { match gt(mul(x: i32, 2), 0) replace gt(x, 0) }"},
    {"FromRankSeven", "exact { match amax(x: f32, [-1]) where rank(x) >= 6 replace amax(x, [5]) }"},
    {"AtOneSize", "exact { match relu(x: f32[N]) replace abs(x) if N == 5000 else clamp(x, min=0) }"},
    {"CountInBytes", "exact { match sum(x: bool[_]) replace cast(sum(x, dtype=i8), i64) }"},
    {"CountInShorts", "exact { match argmin(x: f32[_]) replace cast(cast(argmax(neg(x)), i16), i64) }"},
    {"OneStepAway", "exact { match le(x: f32, 0.1) replace lt(x, 0.1) }"},
    {"DoubleRounding", "exact { match cast(cast(x: f32, f16), bf16) replace cast(x, bf16) }"},
    {"PiecesInAnyOrder", "exact shared { match cat([chunk(x, _, 0)[0] as f, *rest], 0) as r where same_type(r, x) replace x "
                         "example graph(x: f32[3]) { a, b, c = chunk(x, 3) return cat([a, b, c]) } }"},
    {"SquareTranspose", "exact { match permute(x: _[N, N], [1, 0]) replace x }"},
    {"CommutedProduct", "rounding { match mm(a: f32[N, N], b) replace mm(b, a) }"},
    {"CountOfAllInShorts", "exact { match sum(x: bool[_]) replace cast(sum(x, dtype=i16), i64) }"},
    {"NewPole", "rounding { match relu(x: f32) replace relu(x) * (x - 3.0) / (x - 3.0) }"},
};
// clang-format on

class RightRule : public testing::TestWithParam<RuleCase> {};

TEST_P(RightRule, IsProved) {
  const RuleProof proof = Proof(GetParam().text);
  EXPECT_EQ(ToString(proof.verdict), "proved") << proof.reason << "\n" << proof.counterexample;
}

INSTANTIATE_TEST_SUITE_P(, RightRule, testing::ValuesIn(kRightRules), NameOfRule);

class WrongRule : public testing::TestWithParam<RuleCase> {};

TEST_P(WrongRule, IsRefutedBySearchAndNotProvedWithoutIt) {
  const RuleCheck check = Must(CheckRule(WithRule(GetParam().text), "r"));
  EXPECT_TRUE(check.refuted) << check.summary;
  EXPECT_NE(ToString(ProofAlone(GetParam().text).verdict), "proved");
}

INSTANTIATE_TEST_SUITE_P(, WrongRule, testing::ValuesIn(kWrongRules), NameOfRule);

TEST(Prover, FindsCounterexamplesThatTheSearchMisses) {
  for (const auto& [text, shown] :
       {std::pair{"exact { match neg(x: i32) replace where(eq(x * 40503, 1), x, x * -1) }", "] = "},
        {"exact { match neg(x: f32[N]) replace abs(x) if N * 7 - N // 3 == 6667 else x * -1.0 }",
         "f32[1000]"}}) {
    EXPECT_TRUE(Must(CheckRule(WithRule(text), "r")).ok()) << text;
    const RuleProof proof = Proof(text);
    EXPECT_EQ(ToString(proof.verdict), "refuted") << proof.reason;
    EXPECT_THAT(proof.counterexample, HasSubstr(shown));
  }
}

// It also matches 0.0, which makes the sum a float.
TEST(Prover, KnowsThatANumberMatchesInEveryKind) {
  EXPECT_EQ(
      ToString(ProofAlone("exact { match gt(add(x: i32, 0), y: i32) replace gt(x, y) }").verdict),
      "refuted");
}

TEST(Prover, NeedsTheSearchForAnIdentityThatFloatsSpoil) {
  for (const char* text :
       {"rounding { match sigmoid(x: f32) replace exp(x) / (exp(x) + 1.0) }",
        "rounding { match mean(x: f16[_, N], [1]) replace sum(x, [1]) / N }",
        "rounding { match neg(neg(x: f32)) replace x + 1e6 - 1e6 }",
        "rounding { match gt(cast(x: i32, f32), cast(y: i32, f32)) replace gt(x, y) }"}) {
    EXPECT_EQ(ToString(ProofAlone(text).verdict), "proved") << text;
    EXPECT_EQ(ToString(Proof(text).verdict), "refuted") << text;
  }
  EXPECT_EQ(ToString(Proof("rounding { match softplus(x: f32) replace log1p(exp(x)) }").verdict),
            "refuted");
}

TEST(Prover, GoesBeyondTheRanksThatARuleMentions) {
  EXPECT_THAT(
      Proof("exact { match neg(neg(x: f32)) let n = rank(x) where n != 6 replace x }").scope,
      HasSubstr("up to rank 7"));
}

TEST(Prover, SaysWhyARuleIsOnlyTested) {
  for (const auto& [text, reason] :
       {std::pair{"lossy { match tanh(x: f32) replace x }", "lossy"},
        {"exact { match pointwise(...) as r replace sink_permute(r) }", "can_sink_permute"},
        {"exact { match argmax(neg(x: f32[_])) replace argmin(x) }", "position of an extreme"},
        {"exact { match neg(neg(x: f32)) where numel(x) < 0 replace x }", "never fired"}}) {
    const RuleProof proof = Proof(text);
    EXPECT_EQ(ToString(proof.verdict), "tested");
    EXPECT_THAT(proof.reason, HasSubstr(reason));
  }
}

TEST(Prover, TakesRulesFromCxxFunctions) {
  Registry registry = BuiltinRules();
  const auto neg = [](const Term& x) { return Term::Call("neg", {x}); };
  ASSERT_TRUE(registry
                  .AddReplacement(
                      {.name = "r"}, {"x"}, [&](const Term& x) { return Terms{neg(neg(neg(x)))}; },
                      [&](const Term& x) { return Terms{neg(x)}; })
                  .ok());
  EXPECT_EQ(ToString(Must(ProveRule(registry, "r")).verdict), "proved");
}

TEST(Search, DoesNotPassARuleOnTooFewGraphs) {
  const RuleCheck few =
      Must(CheckRule(WithRule("exact { match neg(neg(x: f32[N])) where N == 7 replace x }"), "r"));
  EXPECT_TRUE(few.too_few && !few.ok() && few.counterexample.empty()) << few.summary;
  EXPECT_TRUE(Must(CheckRule(WithRule("exact { match neg(neg(x: f32[7])) replace x }"), "r")).ok());
}

TEST(Search, ReportsLoops) {
  EXPECT_EQ(Must(CheckRule(WithRule("exact { match tanh(x: f32) replace neg(tanh(neg(x))) }"), "r"))
                .summary,
            "it loops");
  const RuleCheck with_others =
      Must(CheckRule(WithRule("exact { match mm(a, b) replace matmul(a, b) }"), "r"));
  EXPECT_EQ(with_others.summary, "it loops with matmul.of_matrices");
  EXPECT_FALSE(with_others.ok() || with_others.refuted);
}

}  // namespace
}  // namespace graphopt::test
