// The CPU's short cuts must give the bits of the plain way.
#include <bit>
#include <cmath>
#include <cstring>

#include "graphopt/runtime/verify.h"
#include "ir/internal/core/dtypes.h"
#include "kernels/internal/cpu/block_program.h"
#include "kernels/internal/cpu/loops.h"
#include "kernels/internal/cpu/tables.h"
#include "runtime/src/backends/backend.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

constexpr int kCodes = 1 << 16;

std::vector<cpu::Isa> Isas() {
  std::vector<cpu::Isa> isas(static_cast<int>(cpu::BestIsa()) + 1);
  for (size_t i = 0; i < isas.size(); ++i) isas[i] = static_cast<cpu::Isa>(i);
  return isas;
}

Tensor Converted(const Tensor& from, DType dtype, cpu::Isa isa) {
  Tensor to({dtype, {from.numel()}});
  cpu::FindMapLoop(Primitive::kConvert, from.dtype(), dtype, isa)(
      to.data(), {{{from.data(), cpu::kLoopStep * SizeBytes(from.dtype())}}}, from.numel());
  return to;
}

// Element i has the low bits of i * step.
Tensor EveryCode(DType dtype, const Ints& shape, int step = 1) {
  Tensor tensor({dtype, shape});
  auto* codes = reinterpret_cast<uint16_t*>(tensor.data());
  for (int64_t i = 0; i < tensor.numel(); ++i) codes[i] = i * step;
  return tensor;
}

// Any NaN equals any other. `expected` is repeated if it is shorter.
void ExpectSameBits(const Tensor& got, const Tensor& expected, std::string_view name) {
  const int size = SizeBytes(got.dtype());
  const int64_t count = got.numel();
  const int64_t period = expected.numel();
  for (int64_t i = 0; i < count; ++i) {
    if (std::memcmp(got.data() + i * size, expected.data() + i % period * size, size) == 0)
      continue;
    ASSERT_TRUE(std::isnan(got.GetFloat(i)) && std::isnan(expected.GetFloat(i % period)))
        << name << "[" << i << "] is " << got.GetFloat(i) << ", not "
        << expected.GetFloat(i % period);
  }
}

void ExpectTheReferencesBits(const Graph& graph, const TensorMap& inputs) {
  const TensorMap expected = RunOn(Device::kReference, graph, inputs);
  for (const auto& [name, tensor] : RunOn(Device::kCpu, graph, inputs))
    ExpectSameBits(tensor, expected.at(name), name);
}

TEST(CpuLoops, NarrowAsTheReferenceDoesOnAndBesideEveryTie) {
  constexpr std::array<uint32_t, 6> kLowHalves = {0, 1, 0x1000, 0x3000, 0x8000, 0xFFFF};
  Tensor wide({DType::kF32, {kCodes * std::ssize(kLowHalves)}});
  auto* bits = reinterpret_cast<uint32_t*>(wide.data());
  const int64_t count = wide.numel();
  for (int64_t i = 0; i < count; ++i) bits[i] = i % kCodes << 16 | kLowHalves[i / kCodes];
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kE4M3FN, DType::kE5M2,
                            DType::kE4M3FNUZ, DType::kE5M2FNUZ}) {
    const Tensor baseline = Converted(wide, dtype, cpu::Isa::kBaseline);
    Tensor expected(baseline.type());
    const int size = SizeBytes(dtype);
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t code = EncodeNarrowFloat(dtype, std::bit_cast<float>(bits[i]));
      std::memcpy(expected.data() + i * size, &code, size);
    }
    ExpectSameBits(baseline, expected, Cat(dtype));
    for (const cpu::Isa isa : Isas())
      EXPECT_EQ(std::memcmp(Converted(wide, dtype, isa).data(), baseline.data(), count * size), 0);
  }
}

TEST(CpuLoops, WidenEveryHalfAlikeWithEveryInstructionSet) {
  const Tensor halves = EveryCode(DType::kF16, {kCodes});
  const Tensor baseline = Converted(halves, DType::kF32, cpu::Isa::kBaseline);
  for (const cpu::Isa isa : Isas())
    EXPECT_EQ(std::memcmp(Converted(halves, DType::kF32, isa).data(), baseline.data(), 4 * kCodes),
              0);
}

TEST(CpuLoops, TransposeAndStreamAtAnySizeAndAlignment) {
  for (const DType dtype : {DType::kU8, DType::kI16, DType::kI32, DType::kI64}) {
    for (const auto [rows, columns, offset] :
         {std::array<int64_t, 3>{64, 128, 0}, {3, 5, 1}, {35, 83, 3}, {48, 17, 0}}) {
      Tensor from({dtype, {rows, columns}});
      for (int64_t i = 0; i < rows * columns; ++i) from.SetInt(i, 1 + i % 251);
      for (const cpu::Grid grid : {cpu::Grid{1, rows}, {1, rows + 1}, {columns + 1, 1}}) {
        Tensor expected({dtype, {(rows + 1) * (columns + 1) + offset}});
        for (int64_t i = 0; i < rows * columns; ++i) {
          expected.SetInt(offset + i / columns * grid.row_stride + i % columns * grid.column_stride,
                          1 + i % 251);
        }
        for (const bool streaming : {false, true}) {
          Tensor to(expected.type());
          cpu::FindCopyLoop(dtype, cpu::BestIsa(), streaming)(to.data() + offset * SizeBytes(dtype),
                                                              grid, from.data(), {columns, 1}, rows,
                                                              columns);
          cpu::FinishStreaming();
          ExpectSameBits(to, expected, Cat(dtype, " ", rows, " x ", columns));
        }
      }
    }
  }
}

TEST(CpuLoops, RoundInFusedLoopsWhereverTheGraphDoes) {
  const Graph graph = Parse(R"(graph(p: bf16[4100], q: bf16[4100], a: f32[4100], b: f32[4100]) {
    w = cast(p, f32)
    scaled = cast(clamp(mul(w, 3.3), -448.0, 448.0), e4m3fn)
    gradient = cast(clamp(mul(a, b), -57344.0, 57344.0), e5m2)
    crossed = cast(clamp(w, 2.0, -2.0), e4m3fn)
    return scaled, gradient, crossed, add(p, q), sub(q, p), mul(p, q), cast(sub(w, a), bf16),
      cast(sub(b, w), bf16), sub(b, mul(w, a)), sub(mul(a, 0.7), b), sub(w, sub(a, b)),
      mul(add(a, 0.1), b), clamp(add(a, w), min=0.0), clamp(w, -0.0, 0.0), clamp(w, nan, 1.0),
      clamp(w, 1.0, nan), amax(abs(p)), amax(abs(a)) })");
  TensorMap inputs = RandomInputs(graph, 1);
  ExpectTheReferencesBits(graph, inputs);
  inputs["p"] = EveryCode(DType::kBF16, {4100}, 16);
  inputs["q"] = EveryCode(DType::kBF16, {4100}, 4099);
  ExpectTheReferencesBits(graph, inputs);
}

TEST(CpuLoops, MoveTransposedOperandsThroughPanelsWithRaggedEdges) {
  const Graph graph = Parse(R"(graph(x: f16[67, 530], y: f32[530, 67], s: f32[67, 1]) {
    z = mul(add(x, permute(y, [1, 0])), s)
    q = cast(z, e5m2)
    return q, permute(q, [1, 0]), amax(abs(x), dim=[0]) })");
  ExpectTheReferencesBits(graph, RandomInputs(graph, 2));
}

TEST(CpuLoops, LookUpWhatTheyWouldComputeForEveryArgument) {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    const auto run = [&](int64_t count, size_t num_tables) {
      Graph graph = Parse(Cat("graph(x: ", dtype, "[", count, "], y: ", dtype, "[", count, R"(]) {
        w = cast(x, f32)
        return tanh(x), mul(cast(y, f32), add(erf(w), exp(neg(w)))), exp(mul(x, y)) })"));
      const TensorMap inputs = {{"x", EveryCode(dtype, {count})},
                                {"y", EveryCode(dtype, {count}, 77)}};
      TensorMap results = RunOn(Device::kCpu, graph, inputs);
      size_t found = 0;
      const Plan plan = Must(MakePlan(graph, *MakeCpuBackend(1)));
      for (const Step& step : plan.steps)
        found += cpu::MakeTables(std::get<Kernel>(step.work), cpu::BestIsa()).size();
      EXPECT_EQ(found, num_tables);
      return results;
    };
    const TensorMap computed = run(kCodes, 0);
    for (const auto& [name, tensor] : run(8 * kCodes, 3))
      ExpectSameBits(tensor, computed.at(name), name);
  }
}

TEST(CpuLoops, LookUpAnArgumentBeforeAStoreGoesOverIt) {
  Graph graph = Parse(R"(graph(x: bf16[524288], y: f32[524288]) {
    t = tanh(x)
    return t, mul(cast(t, f32), y) })");
  TensorMap inputs = RandomInputs(graph, 4);
  const TensorMap expected = RunOn(Device::kCpu, graph, inputs);
  const Plan plan = Must(MakePlan(graph, *MakeCpuBackend(1)));
  ASSERT_EQ(plan.steps.size(), 1);
  Tensor product(expected.at("output_1").type());
  std::vector<void*> addresses;
  for (const int buffer : plan.steps[0].buffers) {
    Tensor& tensor =
        buffer == plan.results[1].buffer ? product : inputs.at(buffer == 1 ? "y" : "x");
    addresses.push_back(tensor.data());
  }
  const cpu::BlockProgram program(std::get<Kernel>(plan.steps[0].work), cpu::BestIsa());
  program.Run(addresses, Tensor({DType::kU8, {program.ScratchBytes(1)}}).data(), 1);
  ExpectSameBits(inputs.at("x"), expected.at("output_0"), "t");
  ExpectSameBits(product, expected.at("output_1"), "product");
}

// Small integers, so that every order of a sum gives the same bits.
TensorMap IntegerInputs(const Graph& graph) {
  TensorMap inputs = RandomInputs(graph, 3);
  for (auto& [name, tensor] : inputs) {
    auto* values = reinterpret_cast<float*>(tensor.data());
    for (float& value : std::span(values, tensor.numel())) value = std::round(3 * value) + 0.0F;
  }
  return inputs;
}

TEST(CpuLoops, MultiplyFewRowsByAWideMatrixInEveryLayout) {
  const Graph graph = Parse(R"(graph(a: f32[9, 261], at: f32[261, 9], b: f32[261, 203],
                                     bt: f32[203, 261], bias: f32[203]) {
    return mm(a, b), linear(a, bt, bias), addmm(bias, permute(at, [1, 0]), b, alpha=2) })");
  ExpectTheReferencesBits(graph, IntegerInputs(graph));
}

TEST(CpuLoops, ConvolveALargeBatchInParts) {
  const Graph graph = Parse(R"(graph(x: f32[4, 2, 400, 400], w: f32[1, 2, 1, 1]) {
    return conv2d(x, w) })");
  auto executable =
      Must(Executable::Compile(graph, BuiltinRules(), {.device = Device::kCpu, .threads = 1}));
  TensorMap inputs = IntegerInputs(graph);
  const auto* x = reinterpret_cast<const float*>(inputs.at("x").data());
  constexpr int64_t kPixels = int64_t{400} * 400;
  for (const float factor : {2.0F, 5.0F}) {
    inputs["w"] = Tensor(inputs.at("w").type(), {1, factor});
    Tensor expected({DType::kF32, {4 * kPixels}});
    auto* sums = reinterpret_cast<float*>(expected.data());
    for (int64_t i = 0; i < 4 * kPixels; ++i) {
      const float* pixel = x + i / kPixels * kPixels + i;
      sums[i] = pixel[0] + factor * pixel[kPixels];
    }
    ExpectSameBits(Must(executable.Run(inputs)).at("output_0"), expected, "conv");
  }
}

}  // namespace
}  // namespace graphopt::test
