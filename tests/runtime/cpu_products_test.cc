// Gemms and convolutions on the CPU, by each method and with each instruction set.
#include <cmath>
#include <random>
#include <set>

#include "graphopt/runtime/verify.h"
#include "runtime/src/backends/backend.h"
#include "runtime/src/backends/cpu/cpu_gemm.h"
#include "runtime/src/backends/cpu/product_program.h"
#include "runtime/src/plan/gemms.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

// Small integers, which every dtype holds, and whose sums are exact in any order.
Tensor Integers(const TensorType& type, std::mt19937& random) {
  Tensor tensor(type);
  for (int64_t i = 0; i < tensor.numel(); ++i)
    tensor.SetFloat(i, static_cast<double>(random() % 7) - 3);
  return tensor;
}

// Gives the method that it took.
cpu::Blocking::Method ExpectTheDefinition(const Gemm& gemm, cpu::Isa isa, int threads,
                                          std::mt19937& random) {
  const auto [batch, m, n, k] = std::array{gemm.batch, gemm.m, gemm.n, gemm.k};
  std::array tensors = {Integers({gemm.a.dtype, {batch * m * k}}, random),
                        Integers({gemm.b.dtype, {batch * k * n}}, random),
                        Tensor({gemm.result, {batch * m * n}}),
                        Integers({gemm.result, {n}}, random)};
  auto& [a, b, result, bias] = tensors;
  auto program = Must(cpu::ProductProgram::Make(MultiplicationOf(gemm, nullptr), isa, threads));
  Must(program.Compile());
  Tensor scratch({DType::kU8, {program.ScratchBytes()}});
  std::fill_n(scratch.data(), scratch.numel(), std::byte{0xFF});
  Tensor packed({DType::kU8, {program.PackedBytes()}});
  if (packed.numel() > 0) program.Pack(b.data(), packed.data(), scratch.data());
  Must(program.Run(std::array<void*, 4>{a.data(), packed.numel() > 0 ? packed.data() : b.data(),
                                        result.data(), bias.data()},
                   scratch.data()));
  const auto at = [](const Tensor& tensor, const Gemm::Operand& operand, int64_t item, int64_t row,
                     int64_t column) {
    if (operand.column_major) std::swap(row, column);
    return tensor.GetFloat(item * operand.batch_stride + row * operand.leading_stride + column);
  };
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t place =
        trial == 0 ? result.numel() - 1 : static_cast<int64_t>(random() % result.numel());
    double sum = 0;
    for (int64_t term = 0; term < k; ++term)
      sum += at(a, gemm.a, place / n / m, place / n % m, term) *
             at(b, gemm.b, place / n / m, term, place % n);
    EXPECT_EQ(result.GetFloat(place), sum / 2 + bias.GetFloat(place % n))
        << ToString(gemm) << " at " << place;
  }
  return cpu::Blocking(program.problem(), isa, threads).method;
}

TEST(CpuProducts, MatchTheDefinitionAroundEveryBlockSize) {
  std::mt19937 random(1);
  const auto pick = [&](const auto& choices) { return choices[random() % choices.size()]; };
  std::set<cpu::Blocking::Method> methods;
  for (int trial = 0; trial < 150 && !HasFailure(); ++trial) {
    const DType dtype = pick(std::array{DType::kF32, DType::kF64, DType::kBF16, DType::kF16,
                                        DType::kE4M3FN, DType::kE5M2});
    Gemm gemm{.batch = pick(Ints{1, 1, 2}),
              .m = pick(Ints{1, 3, 8, 15, 53, 131, 1200}),
              .n = pick(Ints{1, 5, 48, 67, 290}),
              .a = {},
              .b = {}};
    gemm.k = pick(gemm.m * gemm.n > 9000  ? Ints{1, 17, 40}
                  : gemm.m + gemm.n > 150 ? Ints{7, 32, 391}
                                          : Ints{16, 391, 1570, 9001});
    const auto operand = [&](int64_t rows, int64_t columns) {
      const bool column_major = random() % 2 == 0;
      return Gemm::Operand{dtype, column_major, column_major ? rows : columns, rows * columns};
    };
    gemm.a = operand(gemm.m, gemm.k);
    gemm.b = operand(gemm.k, gemm.n);
    gemm.bias = gemm.result = dtype == DType::kF64 ? dtype : DType::kF32;
    gemm.alpha = 0.5;
    gemm.constant_b = random() % 2 == 0;
    const int isa = std::min(static_cast<int>(random() % 4), static_cast<int>(cpu::BestIsa()));
    methods.insert(ExpectTheDefinition(gemm, static_cast<cpu::Isa>(isa), 1 + trial % 3, random));
  }
  EXPECT_EQ(methods.size(), cpu::Bf16Block::IsAvailable(cpu::BestIsa()) ? 4 : 3);
}

TensorMap RunWith(int threads, const Graph& graph, const TensorMap& inputs) {
  return Must(
      Must(Executable::Compile(graph, BuiltinRules(), {.device = Device::kCpu, .threads = threads}))
          .Run(inputs));
}

TEST(CpuProducts, GiveTheSameBitsWithAnyNumberOfThreads) {
  const Graph graph = Parse(
      R"(graph(a: f32[50, 3000], b: f32[3000, 70], x: f32[4, 20, 24, 24], w: f32[20, 20, 3, 3]) {
    dx, dw, db = convolution_backward(x, x, w, [20], [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [1, 1, 1])
    return mm(a, b), mm(slice(a, 0, 0, 2), b), dx, dw })");
  const TensorMap inputs = RandomInputs(graph, 2);
  const TensorMap alone = RunWith(1, graph, inputs);
  for (const auto& [name, tensor] : RunWith(5, graph, inputs))
    EXPECT_TRUE(std::ranges::equal(tensor.bytes(), alone.at(name).bytes())) << name;
}

TEST(CpuProducts, ConvolveAndDifferentiateWithEveryKindOfGroup) {
  std::mt19937 random(3);
  for (const auto& [dtype, channels, outputs, groups, stride] : {std::tuple("f32", 50, 70, 1, 1),
                                                                 {"bf16", 40, 48, 1, 2},
                                                                 {"f64", 6, 9, 3, 3},
                                                                 {"f32", 87, 87, 87, 1},
                                                                 {"bf16", 21, 21, 21, 2},
                                                                 {"f16", 5, 10, 5, 1}}) {
    const std::string settings = Cat("[", stride, ", 1], [1, 2], [1, 2], False, [0, 0], ", groups);
    const Graph graph = Parse(Cat(
        "graph(x: ", dtype, Ints{2, channels, 7, 9}, ", w: ", dtype,
        Ints{outputs, channels / groups, 2, 3}, ", g: ", dtype, Ints{2, outputs, 7 / stride + 1, 9},
        ") {\n dx, dw, db = convolution_backward(g, x, w, None, ", settings,
        ", [1, 1, 0])\n return clamp(convolution(x, w, None, ", settings, "), 0, 6), dx, dw }"));
    TensorMap inputs = RandomInputs(graph, 0);
    for (auto& [name, tensor] : inputs) tensor = Integers(tensor.type(), random);
    const TensorMap expected = RunOn(Device::kReference, graph, inputs);
    for (const auto& [name, tensor] : RunWith(2, graph, inputs))
      EXPECT_EQ(RelativeError(tensor, expected.at(name)), 0)
          << name << " with " << groups << " groups";
  }
}

TEST(CpuProducts, KeepANetworksChannelsLastAndFinishEachLayerInItsStep) {
  Graph graph = Parse(
      R"(graph(u: f32[16, 3, 3, 3] = parameter("u"), v: f32[16, 1, 3, 3] = parameter("v"), w: f32[16, 16, 1, 1] = parameter("w"),
                               b: f32[16] = parameter("b"), x: f32[2, 3, 20, 20]) {
    first = hardtanh(conv2d(x, u, b), 0, 6)
    second = silu(conv2d(first, v, b, padding=[1, 1], groups=16))
    return amax(add(first, conv2d(second, w)), [2, 3]) })");
  std::mt19937 random(4);
  for (int i = 0; i < 4; ++i)
    Must(graph.SetData(i, Integers(graph.type(graph.inputs()[i].value), random)));
  TensorMap inputs = RandomInputs(graph, 1);
  inputs["x"].SetFloat(0, NAN);
  Executable executable =
      Must(Executable::Compile(graph, BuiltinRules(), {.device = Device::kCpu}));
  ExpectClose(graph, Must(executable.Run(inputs)), RunOn(Device::kReference, graph, inputs));
  std::vector<std::string> kinds;
  for (const PlanSummary::Step& step : executable.plan().steps) kinds.push_back(step.kind);
  EXPECT_THAT(kinds, ::testing::ElementsAre("copy", "library", "library", "library", "kernel"));
}

}  // namespace
}  // namespace graphopt::test
