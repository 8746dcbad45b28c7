// Symbolic sizes: their algebra, rules that meet them, and running one graph at many sizes.
#include "graphopt/ir/sizes.h"

#include "graphopt/runtime/verify.h"
#include "ir/internal/formats/formats.h"
#include "ir/internal/sizes/size_expr.h"
#include "ir/internal/support/lexer.h"
#include "runtime/src/check/random.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

constexpr std::string_view kSymbols = "symbol b in [1, 8] = 4\nsymbol n in [2, inf] = 4\n";

std::string WithSymbols(std::string_view text) { return Cat(kSymbols, text); }

// Each expression is built twice: from symbols, and from their values at one point.
TEST(Sizes, AgreeWithArithmeticOnNumbers) {
  const SymbolScope scope = {{"a", Must(SizeOf({"a", 0, 9, 3}))}, {"c", Must(SizeOf({"c", 2}))}};
  Random random(1);
  int symbolic = 0;
  for (int round = 0; round < 300; ++round) {
    const SizeBindings at = {{"a", random.Between(0, 9)}, {"c", random.Between(2, 30)}};
    std::vector<std::pair<int64_t, int64_t>> made = {{scope.at("a"), at.at("a")},
                                                     {scope.at("c"), at.at("c")}};
    for (const int64_t number : {-3, 1, 2, 4}) made.emplace_back(number, number);
    for (int step = 0; step < 8; ++step) {
      const auto [a, a_value] = made[random.Between(0, std::ssize(made) - 1)];
      const auto [b, b_value] = made[random.Between(0, std::ssize(made) - 1)];
      const auto op = static_cast<SizeOp>(random.Between(0, 7));
      const int64_t value = Combine(op, a_value, b_value);
      if (value == kBadSize) continue;
      const int64_t size = Combine(op, a, b);
      const std::string text = SizeText(size);
      ASSERT_EQ(Evaluate(size, at), value) << text;
      Lexer lexer(text, "size");
      ASSERT_EQ(Must(ParseSize(lexer, scope)), size) << text;
      ASSERT_EQ(Decide(SizeOp::kLess, a, b).value_or(a_value < b_value), a_value < b_value) << text;
      if (const SizeParts parts = IsSymbolic(size) ? PartsOf(size) : SizeParts{.a = size};
          parts.symbol == nullptr) {
        ASSERT_EQ(Combine(parts.op, parts.a, parts.b), size) << text;
      }
      symbolic += IsSymbolic(size) ? 1 : 0;
      made.emplace_back(size, value);
    }
  }
  EXPECT_GT(symbolic, 500);
}

// An expression may be refused for overflow, but one that is kept is right and can be read back.
TEST(Sizes, AreRightOrRefusedAtTheEndsOfTheIntegers) {
  const int64_t symbol = Must(SizeOf({"a", 0, 9, 3}));
  const SizeBindings at = {{"a", 1}};
  std::vector<std::pair<int64_t, int64_t>> made = {{symbol, 1}};
  for (const int64_t number : Ints{INT64_MIN, INT64_MIN + 1, INT64_MIN / 2, -1, 2, INT64_MAX})
    made.emplace_back(number, number);
  for (int depth = 0; depth < 2; ++depth) {
    const std::set operands(made.begin(), made.end());
    for (const auto& [a, a_value] : operands) {
      for (const auto& [b, b_value] : operands) {
        for (int op = 0; op <= static_cast<int>(SizeOp::kLess); ++op) {
          const int64_t size = Combine(static_cast<SizeOp>(op), a, b);
          const int64_t value = Combine(static_cast<SizeOp>(op), a_value, b_value);
          if (size == kBadSize || value == kBadSize) continue;
          const std::string text = SizeText(size);
          ASSERT_THAT(Evaluate(size, at), ::testing::AnyOf(value, kBadSize)) << text;
          Lexer lexer(text, "size");
          ASSERT_EQ(Must(ParseSize(lexer, {{"a", symbol}})), size) << text;
          made.emplace_back(size, value);
        }
      }
    }
  }
  EXPECT_GT(made.size(), 10'000);
  EXPECT_EQ(Combine(SizeOp::kAdd, INT64_MIN, symbol), kBadSize);
}

TEST(Sizes, AreInferredAndStored) {
  const Graph graph = Parse(WithSymbols(R"(graph(x: f32[b, n, 6], y: f32[b, 3, 6]) {
    return reshape(x, [-1, 3]), cat([x, y], dim=1), slice(x, 1, 1), slice(x, 1, step=2), t(sum(x, dim=2)),
           arange(0, 2*n + 1), n*b })"));
  std::vector<std::string> types;
  for (const Output& output : graph.outputs())
    types.push_back(output.arg.is_value() ? Cat(graph.type(output.arg.value())) : Cat(output.arg));
  EXPECT_EQ(Join(types, " "),
            "f32[2*b*n, 3] f32[b, n + 3, 6] f32[b, n - 1, 6] f32[b, (n + 1)//2, 6] f32[n, b] "
            "i64[2*n + 1] b*n");
  const std::string text = PrintGraph(graph, {.stored = true});
  EXPECT_THAT(text, ::testing::StartsWith(Cat("version 3\n", kSymbols)));
  EXPECT_EQ(PrintGraph(Parse(text), {.stored = true}), text);
  const std::filesystem::path path = ::testing::TempDir() + "sizes.pb";
  Must(SaveGraph(graph, path));
  EXPECT_EQ(PrintGraph(Must(LoadGraph(path)), {.stored = true}), text);
  EXPECT_THAT(Message(ParseGraph(WithSymbols("graph(x: f32[b], y: f32[n]) { return add(x, y) }"))),
              HasSubstr("do not broadcast"));
}

TEST(Sizes, LetAProductTakeItsEpilogue) {
  EXPECT_THAT(
      Rewritten(WithSymbols(R"(graph(x: f32[b, n, 4], w: f32[4, 4], c: f32[4], z: f32[b, n, 4]) {
    return relu(add(linear(x, w, c), z)) })")),
      ::testing::ContainsRegex("gemm.*bias=c, addend=.*relu"));
}

TEST(Sizes, LetARuleFireOnlyIfItIsRightForAll) {
  // At the example, both of these keep their shapes.
  EXPECT_THAT(Rewritten(WithSymbols("graph(x: f32[b, n]) { return reshape(x, [n, b]) }")),
              HasSubstr("reshape(x, [n, b])"));
  EXPECT_THAT(
      Rewritten(WithSymbols("graph(x: f32[n]) { y: f32[min(4, n)] = slice(x, 0, 0, 4) return y }")),
      HasSubstr("slice(x"));
  EXPECT_THAT(
      Rewritten(WithSymbols("graph(x: f32[b, n]) { return view(flatten(t(t(x))), [b, -1]) }")),
      ::testing::Eq("return x\n"));

  const auto fires = [](std::string_view check) {
    Registry registry;
    Must(registry.AddRules(Cat("rule r lossy { match neg(x) where ", check, " replace x }")));
    Graph graph = Parse(WithSymbols("graph(x: f32[b, n]) { return neg(x) }"));
    return !Must(Optimize(graph, registry, {.numerics = Numerics::kLossy})).rules.empty();
  };
  for (const std::string_view check : {"size(x, 0) <= 8", "size(x, 1) != 1", "numel(x) > 1",
                                       "numel(x) // size(x, 0) == size(x, 1)"})
    EXPECT_TRUE(fires(check)) << check;
  for (const std::string_view check :
       {"size(x, 0) > 1", "not size(x, 0) == 1", "size(x, 0) != size(x, 1)", "shape(x) != [4, 4]",
        "size(x, 1) / 2 > 1", "rounded(numel(x), f32) > 0"})
    EXPECT_FALSE(fires(check)) << check;
}

TEST(Sizes, AreNeverShownToACallback) {
  Registry registry;
  Must(registry.AddFunction("is_long", 1, [](const Match& match, std::span<const Arg> args) {
    return Arg(match.graph().type(args[0].value()).numel() > 100);
  }));
  Must(registry.AddRules("rule r exact { match neg(neg(x)) where is_long(x) replace x }"));
  EXPECT_THAT(WhyNot("r", WithSymbols("graph(x: f32[n]) { return neg(neg(x)) }"), registry),
              HasSubstr("is_long(x) cannot take symbolic sizes"));
}

class Resizing : public DeviceTest {};

TEST_P(Resizing, CarriesStateFromShapeToShape) {
  Graph graph = Parse(WithSymbols(R"(graph(total: f32[] = buffer("total"), x: f32[b], y: f32[2*b]) {
    write total = add(total, sum(x))
    return mul(y, b) })"));
  Must(graph.SetData(0, Tensor({DType::kF32, {}})));
  Executable executable = Compiled(graph, GetParam());
  const auto run = [&](int64_t x, int64_t y) {
    return executable.Run({{"x", Tensor({DType::kF32, {x}}, std::vector<double>(x, 1))},
                           {"y", Tensor({DType::kF32, {y}}, std::vector<double>(y, 1))}});
  };
  double total = 0;
  for (const int64_t size : {1, 8, 1}) {
    const TensorMap results = Must(run(size, 2 * size));
    EXPECT_EQ(results.at("state.total").GetFloat(0), total += static_cast<double>(size));
    EXPECT_EQ(results.at("output_0").GetFloat(2 * size - 1), size);
  }
  EXPECT_THAT(Message(run(9, 18)), HasSubstr("b is 9, but must be from 1 to 8"));
  EXPECT_THAT(Message(run(2, 5)), HasSubstr("expected f32[2*b] with b = 2, found f32[5]"));
}

INSTANTIATE_TEST_SUITE_P(, Resizing, EveryDevice(), DeviceName);

TEST(Sizes, RefuseAOneThatWouldChangeTheProgram) {
  for (const auto& [name, reason] :
       {std::pair("squeezed", "squeeze would remove"), std::pair("written", "would be a view")}) {
    const Graph graph = Must(LoadGraph(Fixtures() / Cat("programs/", name, ".pt2")));
    const std::string symbol = SymbolsOf(graph).at(0).name;
    EXPECT_EQ(Message(Specialize(graph, {{symbol, 2}})), "no error");
    EXPECT_THAT(Message(Specialize(graph, {{symbol, 1}})), HasSubstr(reason));
  }
}

TEST(Sizes, KeepPyTorchsGuards) {
  Graph graph = Must(LoadGraph(Fixtures() / "programs/guarded.pt2"));
  Must(Optimize(graph, BuiltinRules()));
  Executable executable = Compiled(graph, Device::kCpu);
  const auto run = [&](int64_t rows) {
    return executable.Run({{"x", Tensor({DType::kF32, {rows, 3}})}});
  };
  EXPECT_EQ(Must(run(6)).at("output_0").GetFloat(0), 1);
  EXPECT_THAT(Message(run(5)), HasSubstr("the program was exported for"));
}

TEST(SizeExpressions, GoWithTheLastGraphThatHasTheirSymbols) {
  constexpr std::string_view kText = R"(
    symbol passing in [1, 100] = 8
    graph(x: f32[3*passing + 1]) { return x })";
  std::optional<Graph> loaded = Parse(kText);
  const TensorType type = loaded->type(loaded->inputs()[0].value);
  std::optional<Graph> other = Graph();
  Must(other->AddInput("y", type));
  loaded.reset();
  EXPECT_EQ(SizeText(type.shape[0]), "3*passing + 1");
  other.reset();
  EXPECT_FALSE(IsSymbolic(type.shape));
  EXPECT_FALSE(Graph().AddInput("y", type).ok());

  loaded = Parse(kText);
  const int64_t size = loaded->type(loaded->inputs()[0].value).shape[0];
  Must(SizeOf(SymbolsOf(*loaded)[0]));
  loaded.reset();
  EXPECT_EQ(SizeText(size), "3*passing + 1");
}

}  // namespace
}  // namespace graphopt::test
