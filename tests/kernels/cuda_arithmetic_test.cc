// The generated code's cheaper ways to a value must give exactly that value.
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "runtime/src/check/random.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

// Any NaN equals any other, and zeros differ by their sign.
void ExpectExactly(const Graph& graph, const TensorMap& inputs,
                   const std::vector<std::string>& calls) {
  const Emulated emulated(graph, {});
  std::vector<const Step*> steps;
  steps.reserve(emulated.plan.steps.size());
  for (const Step& step : emulated.plan.steps) steps.push_back(&step);
  const std::string source = cuda::GenerateSource(steps).text;
  for (const std::string& call : calls)
    EXPECT_THAT(source.substr(source.find("GO_KERNEL(kernel_0")), HasSubstr(call));

  const TensorMap expected = RunOn(Device::kReference, graph, inputs);
  for (const auto& [name, got] : emulated.Run(inputs)) {
    if (!IsFloat(got.type().dtype)) {
      EXPECT_TRUE(SameBytes(got, expected.at(name))) << name;
      continue;
    }
    for (int64_t i = 0; i < got.numel(); ++i) {
      const double a = got.GetFloat(i);
      const double b = expected.at(name).GetFloat(i);
      ASSERT_TRUE(std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b))
          << name << "[" << i << "] is " << a << " and not " << b;
    }
  }
}

template <typename Bits, typename Make>
Tensor FromBits(DType dtype, int64_t count, const Make& make) {
  Tensor tensor({dtype, {count}});
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = static_cast<Bits>(make(i));
    std::memcpy(tensor.data() + i * sizeof bits, &bits, sizeof bits);
  }
  return tensor;
}

TEST(CudaArithmetic, SharesAReciprocalAmongDivisions) {
  constexpr int64_t kCount = 1 << 15;
  Random random(1);
  // A thread's lanes have one exponent, so that no neighbour sends a value down the slow path.
  const auto floats = [&](int64_t period) {
    return FromBits<uint32_t>(DType::kF32, kCount, [&](int64_t i) {
      const int64_t fraction =
          std::array{int64_t{0}, int64_t{0x7FFFFF}, random.Between(0, 0x7FFFFF),
                     random.Between(0, 0x7FFFFF)}[random.Between(0, 3)];
      return random.Between(0, 1) << 31 | (i / 4 * period / 32 % 256) << 23 | fraction;
    });
  };
  ExpectExactly(Parse("graph(x: f32[32768], d: f32[32768]) { return div(x, d), reciprocal(d) }"),
                {{"x", floats(251)}, {"d", floats(1)}}, {".Divide(", ".reciprocals"});
}

TEST(CudaArithmetic, MultipliesAndSaturatesEveryBf16) {
  Random random(1);
  const Graph graph = Parse(R"(graph(x: bf16[65536], y: bf16[65536]) {
    wide = cast(x, f32)
    return mul(x, y), cast(clamp(wide, -448.0, 448.0), e4m3fn),
           cast(clamp(wide, -57344.0, 57344.0), e5m2), cast(clamp(wide, -57344.0, 70000.0), e5m2) })");
  ExpectExactly(graph,
                {{"x", FromBits<uint16_t>(DType::kBF16, 65536, [](int64_t i) { return i; })},
                 {"y", FromBits<uint16_t>(DType::kBF16, 65536,
                                          [&](int64_t) { return random.Between(0, 65535); })}},
                {"RoundedProduct(", "Saturate<E4M3FN>", "Saturate<E5M2>", "ConvertLanes<E5M2>"});
}

TEST(CudaArithmetic, NarrowsOnlyTheIntegersThatFit) {
  const Graph graph = Parse(R"(graph(target: i64[8], small: i32[64]) {
    i = sub(arange(0, 64), 32)
    edge = mul(i, 67108864)
    clamped = clamp(unsqueeze(target, 1), -5, 5)
    return edge, neg(edge), abs(edge), sub(edge, 1), mul(edge, i), graphopt.quotient(edge, -1),
           fmod(edge, i), graphopt.quotient(edge, i), bitwise_xor(edge, i), bitwise_and(edge, -8),
           add(cast(small, i64), i), cast(edge, f32), amax(mul(i, 3)), amin(edge),
           eq(i, unsqueeze(target, 1)), lt(i, unsqueeze(target, 1)), ge(edge, unsqueeze(target, 1)),
           gt(i, 4294967296), mul(clamped, i) })");
  const Ints targets = {
      3,         -32,      (int64_t{1} << 32) + 3, -(int64_t{1} << 32), INT32_MIN, INT32_MIN - 1L,
      INT64_MIN, INT64_MAX};
  ExpectExactly(
      graph,
      {{"target", FromBits<int64_t>(DType::kI64, 8, [&](int64_t i) { return targets[i]; })},
       {"small", FromBits<int32_t>(DType::kI32, 64,
                                   [](int64_t i) { return i < 32 ? INT32_MIN : INT32_MAX; })}},
      {"Indices<I32", "Fold<Maximum, I32>", "Map<ClampMax>"});
}

}  // namespace
}  // namespace graphopt::test
