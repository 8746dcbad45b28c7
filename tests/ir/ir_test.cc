// Dtypes, type inference and editing graphs.
#include <algorithm>
#include <cmath>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/views.h"
#include "runtime/src/check/random.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

std::vector<DType> NarrowFloats() {
  std::vector<DType> found;
  for (const DTypeInfo& info : AllDTypes()) {
    if (IsFloat(info.dtype) && info.size_bytes <= 2) found.push_back(info.dtype);
  }
  return found;
}

uint32_t CodeCount(DType dtype) { return 1U << 8 * SizeBytes(dtype); }
bool Same(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

TEST(Casts, MatchPyTorchForEveryValueOfEveryNarrowFloat) {
  const TensorMap table = Must(LoadTensors(Fixtures() / "casts.safetensors"));
  ASSERT_GE(table.size(), 7 * 5);
  for (const auto& [key, expected] : table) {
    const DType from = ParseDType(key.substr(0, key.find("->"))).value();
    const DType to = ParseDType(key.substr(key.find("->") + 2)).value();
    const Tensor want = expected.As({to, {CodeCount(from)}});
    for (uint32_t code = 0; code < CodeCount(from); ++code) {
      ASSERT_PRED2(Same, RoundToFloat(to, DecodeNarrowFloat(from, code)), want.GetFloat(code))
          << key << " of code " << code;
    }
  }
}

TEST(Casts, RoundEveryMidpointToEvenAndItsNeighboursToNearest) {
  for (const DType dtype : NarrowFloats()) {
    if (dtype == DType::kE8M0) continue;
    for (uint32_t code = 0; DecodeNarrowFloat(dtype, code) < Info(dtype).max_finite; ++code) {
      const auto middle = static_cast<float>(
          (DecodeNarrowFloat(dtype, code) + DecodeNarrowFloat(dtype, code + 1)) / 2);
      ASSERT_EQ(EncodeNarrowFloat(dtype, middle), code + code % 2) << ToString(dtype);
      ASSERT_EQ(EncodeNarrowFloat(dtype, std::nextafter(middle, 0.0F)), code) << ToString(dtype);
      ASSERT_EQ(EncodeNarrowFloat(dtype, std::nextafter(middle, INFINITY)), code + 1)
          << ToString(dtype);
    }
  }
}

TEST(Casts, AreCalledLosslessExactlyWhenEveryValueSurvives) {
  for (const DTypeInfo& narrow : AllDTypes()) {
    if (narrow.size_bytes > 2) continue;
    const bool real = IsFloat(narrow.dtype);
    for (const DTypeInfo& wide : AllDTypes()) {
      bool survives = true;
      for (uint32_t code = 0; survives && code < CodeCount(narrow.dtype); ++code) {
        const Arg value = real ? Arg(DecodeNarrowFloat(narrow.dtype, code))
                               : Arg(WrapToInteger(narrow.dtype, code));
        survives = Same(CastNumber(value, wide.dtype).number(), value.number()) &&
                   (wide.dtype != DType::kU64 || value.number() >= 0);
      }
      EXPECT_EQ(HoldsEveryValue(wide.dtype, narrow.dtype), survives)
          << narrow.name << " in " << wide.name;
    }
  }
}

std::string TypeOf(std::string_view expression) {
  const auto graph = ParseGraph(Cat("graph(h: f16[2, 3], b: bf16[3], s: f32[], i: i8[2, 1], u: "
                                    "u8[3], q: e4m3fn[3]) { return ",
                                    expression, " }"),
                                "g");
  return graph.ok() ? ToString(graph->type(graph->outputs()[0].arg.value())) : Message(graph);
}

TEST(Inference, PromotesAndBroadcastsAsPyTorchDoes) {
  EXPECT_EQ(TypeOf("mul(h, s)"), "f16[2, 3]");
  EXPECT_EQ(TypeOf("add(h, b)"), "f32[2, 3]");
  EXPECT_EQ(TypeOf("add(i, u)"), "i16[2, 3]");
  EXPECT_EQ(TypeOf("mul(i, 2.5)"), "f32[2, 1]");
  EXPECT_EQ(TypeOf("div(u, 2)"), "f32[3]");
  EXPECT_EQ(TypeOf("sum(u)"), "i64[]");
}

TEST(Inference, SaysWhatIsWrong) {
  EXPECT_THAT(TypeOf("add(t(h), b)"), HasSubstr("add: shapes [3, 2] and [3] do not broadcast"));
  EXPECT_THAT(TypeOf("add(q, b)"), HasSubstr("no common dtype for e4m3fn and bf16"));
  EXPECT_THAT(TypeOf("permute(h, [0, 0])"), HasSubstr("dim 0 is repeated"));
  EXPECT_THAT(TypeOf("reshape(h, [4, -1])"), HasSubstr("shape [4, -1] does not fit 6 elements"));
  EXPECT_THAT(TypeOf("as_strided(h, [2, 2], [5, 1])"), HasSubstr("reach outside f16[2, 3]"));
  EXPECT_THAT(TypeOf("mm(h, h)"), HasSubstr("cannot multiply shapes [2, 3] and [2, 3]"));
  EXPECT_THAT(TypeOf("abs(2)"), HasSubstr("expected Tensor for 'self', found 2"));
  EXPECT_THAT(TypeOf("expand(s, [4294967296, 4294967296])"), HasSubstr("above the limit"));
}

TEST(Graph, KeepsOrderLabelsRightUnderRandomEdits) {
  Random random(1);
  Graph graph;
  const ValueId x = Must(graph.AddInput("x", {DType::kF32, {}}));
  std::vector<NodeId> naive;
  for (int step = 0; step < 6000; ++step) {
    // Mostly at one point, which uses gaps up fastest.
    const int64_t at = random.Chance(0.8) ? std::min<int64_t>(3, std::ssize(naive))
                                          : random.Between(0, std::ssize(naive));
    const NodeId before = at < std::ssize(naive) ? naive[at] : NodeId{};
    if (before && random.Chance(0.1)) {
      graph.MoveBefore(before, naive[0]);
      std::rotate(naive.begin(), naive.begin() + at, naive.begin() + at + 1);
    } else if (before && random.Chance(0.1)) {
      graph.Erase(before);
      naive.erase(naive.begin() + at);
    } else {
      naive.insert(naive.begin() + at, Must(graph.AddNode(graph.ops().Find("neg"), {x}, before)));
    }
  }
  EXPECT_EQ(graph.nodes(), naive);
  EXPECT_EQ(graph.num_uses(x), std::ssize(naive));
  EXPECT_EQ(Message(Verify(graph)), "no error");
}

TEST(Graph, FailsToVerifyWithANodeBeforeItsOperand) {
  Graph graph = Parse("graph(x: f32[2]) { a = neg(x) b = abs(a) return b }");
  graph.MoveBefore(graph.last(), graph.first());
  EXPECT_EQ(Message(Verify(graph)), "node 0 (aten.abs.default): 'a' is used before it is computed");
}

TEST(StridedView, ComposesAsItsElementsDo) {
  Random random(2);
  int composed = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const auto make = [&] {
      StridedView view{{}, {}, random.Between(0, 3)};
      for (int64_t rank = random.Between(1, 3); rank > 0; --rank) {
        view.shape.push_back(random.Between(1, 4));
        view.strides.push_back(random.Pick({0, 1, 1, 2, 3, 4, 8, 12}));
      }
      return view;
    };
    const StridedView inner = make();
    const StridedView outer = make();
    if (!outer.FitsIn(Product(inner.shape))) continue;
    const std::optional<StridedView> both = Compose(outer, inner).view;
    composed += both ? 1 : 0;
    for (int64_t i = 0; both && i < Product(outer.shape); ++i)
      ASSERT_EQ(both->SourceIndex(i), inner.SourceIndex(outer.SourceIndex(i)));
  }
  EXPECT_GT(composed, 300);
}

}  // namespace
}  // namespace graphopt::test
