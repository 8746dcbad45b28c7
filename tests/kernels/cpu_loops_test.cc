// The CPU's short cuts must give the bits of the plain way.
#include <bit>
#include <cmath>
#include <cstring>
#include <ranges>
#include <set>

#include "graphopt/runtime/verify.h"
#include "ir/internal/core/dtypes.h"
#include "kernels/internal/cpu/block_program.h"
#include "kernels/internal/cpu/loops.h"
#include "kernels/internal/cpu/product_loops.h"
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

// One primitive on every element, as a kernel does it with that instruction set.
Tensor Applied(Primitive primitive, const Tensor& from, DType dtype, cpu::Isa isa) {
  Kernel kernel{
      .dims = {from.numel()},
      .instrs = {{.primitive = Primitive::kLoad, .dtype = from.dtype(), .access = {0, {1}}},
                 {.primitive = primitive, .dtype = dtype, .operands = {0, -1, -1}}},
      .stores = {{1, {1, {1}}}},
      .reductions = {},
      .num_buffers = 2};
  kernel.Analyze();
  Tensor to({dtype, {from.numel()}});
  const cpu::BlockProgram program(std::move(kernel), isa);
  program.Run(std::array<void*, 2>{Tensor(from).data(), to.data()},
              Tensor({DType::kU8, {program.ScratchBytes(1)}}).data(), 1);
  return to;
}

Tensor Converted(const Tensor& from, DType dtype, cpu::Isa isa) {
  return Applied(Primitive::kConvert, from, dtype, isa);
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
    Tensor expected({dtype, {count}});
    const int size = SizeBytes(dtype);
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t code = EncodeNarrowFloat(dtype, std::bit_cast<float>(bits[i]));
      std::memcpy(expected.data() + i * size, &code, size);
    }
    for (const cpu::Isa isa : Isas())
      ExpectSameBits(Converted(wide, dtype, isa), expected, Cat(dtype));
  }
}

TEST(CpuLoops, WidenEveryCodeWithEveryInstructionSet) {
  const Tensor codes = EveryCode(DType::kU16, {kCodes});
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kE4M3FN, DType::kE5M2}) {
    const Tensor narrow = codes.As({dtype, {2 * kCodes / SizeBytes(dtype)}});
    Tensor expected({DType::kF32, narrow.shape()});
    for (int64_t i = 0; i < narrow.numel(); ++i) expected.SetFloat(i, narrow.GetFloat(i));
    for (const cpu::Isa isa : Isas()) {
      ExpectSameBits(Converted(narrow, DType::kF32, isa), expected, Cat(dtype));
      Tensor for_products(expected.type());
      cpu::FindProductLoops<float>(dtype, isa)
          .widen(for_products.data(), narrow.data(), narrow.numel());
      ExpectSameBits(for_products, expected, Cat(dtype, " in a product"));
    }
  }
}

// The arguments run through all exponents, with the infinities, NaNs and subnormal numbers.
TEST(CpuLoops, GiveTheirOwnFunctionsWithinThreeLastPlaces) {
  constexpr uint32_t kStep = 8191;
  Tensor x({DType::kF32, {int64_t{UINT32_MAX} / kStep}});
  for (uint32_t i = 0; i < x.numel(); ++i) reinterpret_cast<uint32_t*>(x.data())[i] = i * kStep;
  for (int i = 0; const double special : {-0.0, 1.0 * INFINITY, -1.0 * INFINITY})
    x.SetFloat(++i, special);
  using Exact = double (*)(double);
  for (const auto& [primitive, exact] : {std::pair<Primitive, Exact>(Primitive::kExp, std::exp),
                                         {Primitive::kTanh, std::tanh},
                                         {Primitive::kErf, std::erf}}) {
    for (const cpu::Isa isa : Isas() | std::views::drop(1)) {
      const Tensor y = Applied(primitive, x, DType::kF32, isa);
      for (int64_t i = 0; i < x.numel(); ++i) {
        const auto got = static_cast<float>(y.GetFloat(i));
        const auto expected = static_cast<float>(exact(x.GetFloat(i)));
        const int64_t places =
            int64_t{std::bit_cast<int32_t>(got)} - std::bit_cast<int32_t>(expected);
        ASSERT_TRUE(std::isnan(expected) ? std::isnan(got) : std::abs(places) <= 3)
            << x.GetFloat(i) << " gives " << got << ", not " << expected;
      }
    }
  }
}

// More values and operands than there are registers, in rows that end within a vector.
TEST(CpuLoops, GiveThePlainLoopsBitsInEveryGeneratedOne) {
  Graph graph = Parse(
      R"(graph(a: f32[9, 83], b: f32[9, 83], h: f16[9, 1], i: i64[9, 83], j: i64[83], k: i8[9, 83], p: bf16[9, 83], m: bool[9, 83]) {
    c = sub(mul(i, 3000000019), j)
    return maximum(a, b), minimum(a, h), clamp(a, b, p), floor(a), ceil(b), round(p), trunc(a), sqrt(b), div(a, b),
      neg(p), abs(a), le(a, b), ne(a, a), gt(p, h), where(m, p, neg(p)), where(lt(a, b), c, j), maximum(c, i), minimum(c, j),
      ge(c, j), lt(c, i), eq(i, j), add(c, k), cast(c, i16), cast(k, f32), cast(a, i32), bitwise_xor(c, i),
      bitwise_and(m, ge(a, 0)), cast(a, f16), cast(b, e5m2), add(a, m) })");
  TensorMap inputs = RandomInputs(graph, 5);
  inputs["p"] = EveryCode(DType::kBF16, {9, 83}, 128);
  for (int64_t at = 0; at < 100; ++at) {
    constexpr std::array kSpecial = {0.0, -0.0, double{NAN}, double{INFINITY}, -2.5, 1e-40, 3e9};
    inputs["a"].SetFloat(at, kSpecial[at % 7]);
    inputs["b"].SetFloat(at, kSpecial[at / 7 % 7]);
    inputs["k"].SetInt(at, -at);
  }
  const Plan plan = Must(MakePlan(graph, *MakeCpuBackend(1)));
  const auto run = [&](cpu::Isa isa) {
    std::vector<Tensor> buffers;
    buffers.reserve(plan.buffers.size());
    for (const Buffer& buffer : plan.buffers)
      buffers.push_back(buffer.input >= 0 ? inputs.at(graph.inputs()[buffer.input].name)
                                          : Tensor({DType::kU8, {buffer.size_bytes}}));
    for (const Step& step : plan.steps) {
      std::vector<void*> addresses(step.buffers.size());
      std::ranges::transform(step.buffers, addresses.begin(),
                             [&](int buffer) { return buffers[buffer].data(); });
      const cpu::BlockProgram program(std::get<Kernel>(step.work), isa);
      program.Run(addresses, Tensor({DType::kU8, {program.ScratchBytes(1)}}).data(), 1);
    }
    return buffers;
  };
  const std::vector<Tensor> plain = run(cpu::Isa::kBaseline);
  for (const cpu::Isa isa : Isas()) {
    const std::vector<Tensor> got = run(isa);
    for (const auto& [buffer, type] : plan.results)
      ExpectSameBits(got[buffer].As(type), plain[buffer].As(type), Cat("buffer ", buffer));
  }
}

TEST(CpuLoops, SortOnlyAsMuchAsATopKNeeds) {
  Graph graph = Parse(R"(graph(x: f32[3, 1000]) {
    a, i = topk(x, 5)
    b, j = topk(x, 70, largest=False)
    c, k = kthvalue(neg(x), 990)
    return a, i, b, j, c, k })");
  TensorMap inputs = RandomInputs(graph, 6);
  for (int64_t i = 0; i < 1000; ++i) {
    inputs["x"].SetFloat(i, static_cast<double>(i));
    inputs["x"].SetFloat(1000 + i, i % 300 == 1 || i < 200 ? NAN : i % 4);
  }
  ExpectTheReferencesBits(graph, inputs);
  std::multiset<int64_t> needed;
  Must(Lower(graph, BuiltinRules()));
  for (const Plan plan = Must(MakePlan(graph, *MakeCpuBackend(1))); const Step& step : plan.steps) {
    if (const auto* routine = std::get_if<Routine>(&step.work)) needed.insert(routine->needed);
  }
  EXPECT_THAT(needed, ::testing::ElementsAre(5, 70, 990));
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
        return tanh(x), mul(cast(y, f32), add(erf(w), exp(neg(w)))), tanh(mul(x, y)) })"));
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

}  // namespace
}  // namespace graphopt::test
