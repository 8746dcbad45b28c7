// Written inputs change where they lie, and only once nothing can fail.
#include <algorithm>

#include "runtime/src/check/random.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

class InPlace : public DeviceTest {
 protected:
  // Checks the values, and gives the bytes that a run moves.
  int64_t Moved(std::string_view text, const TensorMap& given = {}) const {
    const Graph graph = Parse(text);
    TensorMap inputs = RandomInputs(graph, 1);
    for (const auto& [name, tensor] : given) inputs[name] = tensor;
    ExpectLikeReference(GetParam(), graph, inputs);
    return BytesMoved(Must(DescribePlan(graph, BuiltinRules(), {.device = GetParam()})));
  }

  static Tensor Index(const std::vector<double>& items) {
    return Tensor({DType::kI64, {std::ssize(items)}}, items);
  }
};

// Each cache below has at least this many bytes.
constexpr int64_t kCacheBytes = 16 * 1024;

TEST_P(InPlace, WritesRowsOfACacheAlongAnyDim) {
  for (const auto& [dim, rows] :
       {std::pair(0, "[2, 16, 16]"), {1, "[16, 2, 16]"}, {2, "[16, 16, 2]"}}) {
    EXPECT_LT(Moved(Cat("graph(cache: f32[16, 16, 16], at: i64[2], rows: f32", rows, ") {\n",
                        "write cache = index_copy(cache, ", dim, ", at, rows)\n return }"),
                    {{"at", Index({9, 3})}}),
              kCacheBytes);
  }
}

TEST_P(InPlace, WritesAPartOfAPart) {
  EXPECT_LT(Moved(R"(graph(cache: f32[4, 2, 64, 8], at: i64[1], row: f32[2, 1, 8], run: f32[3, 8]) {
    first = select_scatter(cache, index_copy(select(cache, 0, 1), 1, at, row), 0, 1)
    layer = select(first, 0, 3)
    head = slice_scatter(select(layer, 0, 0), run, 0, 5, 8)
    write cache = select_scatter(first, select_scatter(layer, head, 0, 0), 0, 3)
    return })",
                  {{"at", Index({63})}}),
            kCacheBytes / 8);
}

TEST_P(InPlace, LetsEachVersionBeReadBeforeTheNextWrite) {
  EXPECT_LT(Moved(R"(graph(cache: f32[64, 64], x: f32[64]) {
    before = mul(select(cache, 0, 2), 2.0)
    once = select_scatter(cache, add(select(cache, 0, 2), x), 0, 2)
    between = sum(slice(once, 0, 0, 4), [0])
    write cache = select_scatter(once, between, 0, 3)
    return before, between })"),
            kCacheBytes / 2);
}

TEST_P(InPlace, CopiesWhatIsStillNeededOrMoves) {
  for (const std::string_view body :
       {"write x = slice_scatter(x, slice(x, 0, 0, 63), 0, 1, 64)\n return",
        "new = select_scatter(x, y, 0, 0)\n write x = new\n return sub(new, x)",
        "new = select_scatter(x, y, 0, 0)\n write x = new\n return x, new",
        "write x = select_scatter(x, select(x, 1, 0), 0, 5)\n return"})
    EXPECT_GT(Moved(Cat("graph(x: f32[64, 64], y: f32[64]) {", body, " }")), kCacheBytes);
}

TEST_P(InPlace, WritesNothingIfACheckFails) {
  const Graph graph = Parse(R"(graph(cache: f32[64, 64], w: f32[64, 128], at: i64[1], other: i64[1],
                                     row: f32[1, 64]) {
    write cache = index_copy(cache, 0, at, row)
    write w = mul(w, 0.5)
    return index_select(row, 1, other) })");
  TensorMap inputs = RandomInputs(graph, 1);
  const TensorMap first = {{"cache", inputs.extract("cache").mapped()},
                           {"w", inputs.extract("w").mapped()}};
  Executable executable =
      Must(Executable::CompileCarrying(graph, BuiltinRules(), first, {.device = GetParam()}));
  EXPECT_LT(BytesMoved(executable.plan()), 4 * kCacheBytes + kCacheBytes / 4);
  inputs["at"] = Index({5});
  inputs["other"] = Index({64});
  for (int run = 0; run < 3; ++run)
    EXPECT_EQ(Message(executable.Run(inputs)), "an index is out of range");
  for (const auto& [name, tensor] : first)
    EXPECT_TRUE(SameBytes(Must(executable.GetState()).at("input." + name), tensor)) << name;
}

TEST_P(InPlace, WritesNothingIfACheckOfTheNewContentsFails) {
  const Graph graph = Parse(R"(graph(places: i64[4], x: f32[3], next: i64[]) {
    new = select_scatter(places, next, 0, 1)
    write places = new
    return index_select(x, 0, new) })");
  Executable executable = Must(Executable::CompileCarrying(
      graph, BuiltinRules(), {{"places", Index({0, 1, 2, 0})}}, {.device = GetParam()}));
  EXPECT_FALSE(
      executable.Run({{"x", Tensor({DType::kF32, {3}})}, {"next", Tensor({DType::kI64, {}}, {3})}})
          .ok());
  EXPECT_EQ(Must(executable.GetState()).at("input.places").GetInt(1), 1);
}

INSTANTIATE_TEST_SUITE_P(On, InPlace, EveryBackend(), DeviceName);

// Updates of one or two levels, each from a row of some earlier version.
TEST(InPlaceUpdates, AgreeWithTheReferenceInRandomOrders) {
  for (int seed = 0; seed < NumSeeds(60); ++seed) {
    Random random(seed);
    std::string body;
    std::vector<std::string> outputs;
    const int64_t count = random.Between(1, 4);
    for (int64_t i = 0; i < count; ++i) {
      const std::string old = Cat("x", i);
      const std::string read = Cat("select(x", random.Chance(0.8) ? i : random.Between(0, i), ", ",
                                   random.Between(0, 2), ", ", random.Between(0, 3), ")");
      const std::string place = Cat(random.Between(0, 2), ", ", random.Between(0, 3));
      const std::string part = Cat("select(", old, ", ", place, ")");
      const std::string rows =
          Cat("slice(mul(", random.Chance(0.5) ? read : "y", ", 2.0), 0, 0, 2)");
      const std::string inner = random.Pick<std::string>(
          {Cat("add(", part, ", y)"), read, Cat("slice_scatter(", part, ", ", rows, ", 0, 1, 3)"),
           Cat("index_copy(", part, ", 0, at, ", rows, ")")});
      Append(body, "x", i + 1, " = select_scatter(", old, ", ", inner, ", ", place, ")\n");
      if (random.Chance(0.3)) outputs.push_back(Cat("neg(", read, ")"));
    }
    const std::string text = Cat("graph(x0: f32[4, 4, 4], y: f32[4, 4], at: i64[2]) {\n", body,
                                 "write x0 = x", count, "\nreturn ", Join(outputs), " }");
    SCOPED_TRACE(text);
    const Graph graph = Parse(text);
    TensorMap inputs = RandomInputs(graph, seed);
    inputs["at"] = Tensor({DType::kI64, {2}}, {3, 1});
    ExpectLikeReference(Device::kCpu, graph, inputs);
  }
}

}  // namespace
}  // namespace graphopt::test
