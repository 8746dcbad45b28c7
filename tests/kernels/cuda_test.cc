// The CUDA path without a GPU: NVRTC, the emulator's own checks, and the libraries' problems.
#include <utility>

#include "graphopt/ir/sizes.h"
#include "graphopt/runtime/verify.h"
#include "kernels/internal/cuda/generator.h"
#include "runtime/src/backends/cuda/cuda_backend.h"
#include "runtime/src/plan/lowering.h"
#include "tests/support/one_pass_graphs.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

// Every schedule, in one block and in many, at sizes that are no multiple of a tile.
constexpr std::string_view kEverySchedule = R"(
  graph(x: bf16[300, 520], long: f32[3, 20008], w: f32[16, 520], s: f32[]) {
    q, top = graphopt.quantize_amax(x, s, e5m2, min=-57344.0, max=57344.0)
    v, m = var_mean(long, dim=[1])
    p = cast(slice(w, 1, 0, 512), e4m3fn)
    return q, t(q), top, sum(cast(x, f32), dim=[0]), softmax(w, -1), softmax(slice(long, 1, 0, 16000), -1), v, m,
           amax(long), add(t(x), reshape(x, [520, 300])), _scaled_mm(p, t(p), s, s, out_dtype=bf16)
  })";

// Takes, every stage of every routine, and convolutions. Each take reads all of its source, and
// the put writes every row.
constexpr std::string_view kEveryOtherStep = R"(
  graph(x: f32[3, 5000], y: f64[70, 40], image: f16[2, 4, 7], w: f16[6, 2, 3]) {
    flipped = graphopt.take(x, reshape(arange(14999, -1, -1), [3, 5000]))
    out = graphopt.conv(image, w, [2], [1], [1], 2)
    return softmax(flipped, -1), graphopt.argsort(x, descending=True), graphopt.argsort(y), graphopt.scan(x),
           graphopt.scan(y, 'max'), graphopt.put(y, fmod(arange(0, 375), 70), reshape(cast(x, f64), [375, 40]), 'sum'),
           graphopt.conv_input_grad(out, w, [2, 4, 7], [2], [1], [1], 2),
           graphopt.conv_weight_grad(out, image, [6, 2, 3], [2], [1], [1], 2)
  })";

Plan CudaPlan(Graph& graph) {
  graph = Must(Lowered(std::move(graph), BuiltinRules(), Device::kCudaEmu, false));
  return Must(MakePlan(graph, *cuda::MakeBackend(cuda::MakeEmulator({}))));
}

std::string SourceOf(const Plan& plan) {
  std::vector<const Step*> steps;
  for (const std::vector<Step>* list : {&plan.setup, &plan.steps}) {
    for (const Step& step : *list) steps.push_back(&step);
  }
  return cuda::GenerateSource(steps).text;
}

void ExpectTheSameBitsInReverse(std::string_view text) {
  const Graph graph = Parse(text);
  const TensorMap inputs = RandomInputs(graph, 1);
  const TensorMap backward = Emulated(graph, {.reversed = true}).Run(inputs);
  for (const auto& [name, forward] : Emulated(graph, {}).Run(inputs))
    EXPECT_EQ(RelativeError(backward.at(name), forward), 0) << name;
  ExpectClose(graph, backward, RunOn(Device::kReference, graph, inputs));
}

TEST(Emulator, GivesTheSameBitsWithThreadsInReverse) {
  ExpectTheSameBitsInReverse(kEverySchedule);
  ExpectTheSameBitsInReverse(kEveryOtherStep);
}

void ExpectTheBytesOfThePlan(std::string_view text) {
  const Graph graph = Parse(text);
  std::vector<Traffic> counted;
  const Emulated emulated(graph, {.traffic = &counted});
  emulated.Run(RandomInputs(graph, 1));
  Plan plan = emulated.plan;
  plan.steps.insert(plan.steps.begin(), plan.setup.begin(), plan.setup.end());
  ASSERT_EQ(counted.size(), plan.steps.size());
  for (size_t i = 0; i < counted.size(); ++i) {
    EXPECT_EQ(counted[i].bytes_read, plan.steps[i].traffic.bytes_read) << plan.steps[i].description;
    EXPECT_EQ(counted[i].bytes_written, plan.steps[i].traffic.bytes_written)
        << plan.steps[i].description;
  }
}

// A gradient and its column sum, with scales by rows and with blocks both ways.
std::string CastsBothWays(const Ints& shape) {
  const auto named = [](const auto& all, std::string_view name) {
    return &*std::ranges::find_if(all, [&](const auto& one) { return one.name == name; });
  };
  OnePassGraph graph;
  for (const char* recipe : {"rowwise_both", "mx_both"}) {
    graph.Add(*named(Producers(), "gelu backward and bias gradient"), named(CastRecipes(), recipe),
              DType::kBF16, shape);
  }
  return graph.Text();
}

TEST(Emulator, CountsTheBytesThatThePlanGives) {
  ExpectTheBytesOfThePlan(CastsBothWays({544, 96}));
  ExpectTheBytesOfThePlan(kEverySchedule);
  ExpectTheBytesOfThePlan(kEveryOtherStep);
}

// Runs `source`, whose one kernel takes an input, a result, scratch memory and counters.
absl::StatusOr<Tensor> Launch(const std::string& source, cuda::LaunchShape shape,
                              const Tensor& input, const TensorType& type, bool reversed = false) {
  const std::unique_ptr<cuda::Seam> seam = cuda::MakeEmulator({.reversed = reversed});
  Tensor result(type);
  const Memory from = Must(seam->Allocate(input.type().size_bytes()));
  const Memory to = Must(seam->Allocate(type.size_bytes()));
  const std::vector<void*> pointers = {from.get(), to.get(), nullptr, nullptr};
  Must(seam->Upload(pointers[0], input.data(), input.bytes().size()));
  const auto kernels =
      Must(seam->Load(Must(seam->Compile(cuda::EmuPlatform() + source)), {"kernel_0"}));
  GO_RETURN_IF_ERROR(kernels[0](shape, pointers));
  Must(seam->Download(result.data(), pointers[1], result.bytes().size()));
  return result;
}

TEST(Emulator, CatchesADroppedBarrier) {
  // The barriers between staging a tile and storing it, and between a block's warps in a sum.
  for (const auto& [text, marker] :
       {std::pair("graph(x: f32[64, 64]) { return t(x) }", "GO_KERNEL(kernel_0"),
        std::pair("graph(x: f32[8192]) { return sum(x) }", "R* by_warp")}) {
    Graph graph = Parse(text);
    const Plan plan = CudaPlan(graph);
    const cuda::Geometry geometry = cuda::ChooseGeometry(std::get<Kernel>(plan.steps.at(0).work));
    const TensorMap inputs = RandomInputs(graph, 1);
    const Tensor expected = RunOn(Device::kReference, graph, inputs).at("output_0");
    const auto error = [&](const std::string& source, bool reversed) {
      return RelativeError(Must(Launch(source, {geometry.blocks.value, geometry.shared_bytes},
                                       inputs.at("x"), expected.type(), reversed)),
                           expected);
    };
    std::string source = SourceOf(plan);
    EXPECT_LT(error(source, false), 1e-5) << text;
    constexpr std::string_view kBarrier = "Barrier();";
    source.erase(source.find(kBarrier, source.find(marker)), kBarrier.size());
    EXPECT_GT(std::max(error(source, false), error(source, true)), 0.1) << text;
  }
}

TEST(Emulator, CatchesWhatAGpuWouldFaultOrHangOn) {
  const auto outcome = [](std::string_view body) {
    const Tensor input({DType::kF32, {8}});
    return Message(Launch(
        Cat(cuda::Skeletons(), "GO_KERNEL(kernel_0, 4) { F32* in = static_cast<F32*>(args.at[0]); ",
            body, " }"),
        {1, 16}, input, input.type()));
  };
  EXPECT_EQ(outcome("Load<4>(in + 4, 0); Barrier();"), "no error");
  EXPECT_EQ(outcome("Load<4>(in + 1, 0);"), "a read of 16 bytes is misaligned");
  EXPECT_EQ(outcome("Store<1>(in + 8, Vec<F32>{}, 0);"),
            "a write of 4 bytes is outside device memory");
  EXPECT_EQ(outcome("SharedMemory()[16] = 0;"), "a write past the end of shared memory");
  EXPECT_EQ(outcome("if (ThreadIndex() < 64) Barrier();"),
            "only 64 threads of a block reach a barrier");
  EXPECT_EQ(outcome("if (ThreadIndex() > 2) ShuffleXor(0, 1);"),
            "only 29 lanes of a warp reach a shuffle");
}

TEST(CublasLt, SeesARowMajorProductWithItsOperandsSwapped) {
  const cuda::LtProblem problem = cuda::DescribeForLt({.m = 3,
                                                       .n = 32,
                                                       .k = 16,
                                                       .a = {DType::kE5M2, false, 16},
                                                       .b = {DType::kE4M3FN, true, 16},
                                                       .result = DType::kBF16,
                                                       .scaling = Gemm::Scaling::kTensor});
  using Matrix = cuda::LtProblem::Matrix;
  EXPECT_EQ(problem.a, (Matrix{DType::kE4M3FN, 16, 32, 16, 0, true}));
  EXPECT_EQ(problem.b, (Matrix{DType::kE5M2, 16, 3, 16, 0, false}));
  EXPECT_EQ(problem.d, (Matrix{DType::kBF16, 32, 3, 32, 0, false}));
  EXPECT_EQ(cuda::BrokenRule(problem, 89), "");
  cuda::LtProblem misaligned = problem;
  misaligned.b.alignment = 8;
  EXPECT_EQ(cuda::BrokenRule(misaligned, 90), "FP8 needs rows aligned to 16 bytes");
}

Convolution OneDimensional(DType dtype) {
  return {.dtype = dtype,
          .shapes = {Ints{2, 4, 11}, Ints{6, 2, 3}, Ints{2, 6, 5}},
          .stride = {2},
          .padding = {1},
          .dilation = {2},
          .groups = 2};
}

TEST(Cudnn, HasItsRulesCheckedWithoutAGpu) {
  EXPECT_EQ(cuda::BrokenRule(OneDimensional(DType::kF32), 90),
            "cuDNN takes two or three spatial dims");
  Convolution problem = cuda::DescribeForDnn(OneDimensional(DType::kBF16));
  EXPECT_EQ(cuda::BrokenRule(problem, 80), "");
  EXPECT_EQ(cuda::BrokenRule(problem, 75), "sm_75 has no bf16 convolution");
  problem.padding.back() = 0;
  EXPECT_EQ(cuda::BrokenRule(problem, 80), "the shapes do not fit together");
}

class Nvrtc : public ::testing::Test {
 protected:
  void SetUp() override {
#ifndef GRAPHOPT_HAVE_CUDA
    GTEST_SKIP() << "built without the CUDA Toolkit";
#endif
  }

  static std::string GpuSource(Graph graph) {
    return cuda::GpuPlatform() + SourceOf(CudaPlan(graph));
  }

  // Gives the PTX for the last architecture.
  static std::string ExpectNoSpills(const std::string& source) {
    const auto count = [](std::string_view text, std::string_view part) {
      int found = 0;
      for (size_t at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1))
        ++found;
      return found;
    };
    std::string ptx;
    for (const int architecture : {89, 90, 100}) {
      const cuda::Module::Binary binary =
          Must(Must(cuda::LoadModule())->Compile(source, architecture));
      EXPECT_FALSE(binary.cubin.empty());
      const int reports = count(binary.log, " bytes spill stores");
      EXPECT_GE(reports, count(source, "GO_KERNEL(kernel_")) << binary.log;
      EXPECT_EQ(count(binary.log, " 0 bytes spill stores, 0 bytes spill loads"), reports)
          << binary.log;
      ptx = binary.ptx;
    }
    return ptx;
  }
};

TEST_F(Nvrtc, CompilesEveryKernelOfTheCasesWithoutSpills) {
  for (const std::filesystem::path& folder : Cases()) {
    SCOPED_TRACE(folder.filename().string());
    Graph graph = LoadCase(folder);
    graph = Must(Specialize(graph));
    Must(Optimize(graph, BuiltinRules()));
    ExpectNoSpills(GpuSource(graph));
  }
}

TEST_F(Nvrtc, CompilesTakesAndRoutinesWithoutFloatAtomics) {
  const std::string ptx = ExpectNoSpills(GpuSource(Parse(kEveryOtherStep)));
  EXPECT_THAT(ptx, Not(::testing::ContainsRegex("(atom|red)\\.[.a-z]*\\.f(32|64)")));
}

TEST_F(Nvrtc, CompilesReductionsBothWaysWithoutSpills) {
  ExpectNoSpills(GpuSource(Parse(CastsBothWays({4096, 8192}))));
  ExpectNoSpills(GpuSource(Parse(R"(graph(d: bf16[4096, 8192], x: bf16[4096, 8192], m: f32[4096, 1],
                                          r: f32[4096, 1], g: bf16[8192]) {
    dx, dg, db = native_layer_norm_backward(d, x, [8192], m, r, g, g, [True, True, True])
    return dx, dg, db })")));
}

TEST_F(Nvrtc, CompilesEveryPrimitive) {
  std::string text =
      "graph(x: f32[8], y: f64[8], n: i64[8]) { return graphopt.quotient(n, neg(n)), fmod(n, "
      "neg(n))";
  for (const char* x : {"x", "y"}) {
    for (const char* op : {"tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
                           "log10", "erfc", "lgamma"})
      Append(text, ", ", op, "(", x, ")");
    Append(text, ", atan2(", x, ", x), fmod(", x, ", x)");
  }
  EXPECT_THAT(ExpectNoSpills(GpuSource(Parse(text + " }"))), HasSubstr(".entry kernel_0"));
}

TEST_F(Nvrtc, CompilesEveryScheduleToWideLoadsAndPairedCasts) {
  const std::string ptx = ExpectNoSpills(GpuSource(Parse(kEverySchedule)));
  EXPECT_THAT(ptx, HasSubstr("cvt.rn.satfinite.e5m2x2.f32"));
  EXPECT_THAT(ptx, ::testing::ContainsRegex("ld\\.global[.a-z]*\\.v4\\.[ubf]32"));
}

}  // namespace
}  // namespace graphopt::test
