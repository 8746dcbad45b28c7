// The CUDA module beside a caller that has streams of its own, and when things go wrong. The tests
// of `StandIn` need the stand-in, and the others run on it or on a GPU.
#include <cmath>
#include <thread>

#include "graphopt/runtime/run_into.h"
#include "graphopt/runtime/verify.h"
#include "runtime/src/backends/fp8_sums.h"
#include "tests/support/run_support.h"
#include "tests/support/stand_in.h"

namespace graphopt::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr std::string_view kKernelAndLibraries = R"(
  graph(x: f32[16, 16], image: f32[1, 1, 4]) {
    return exp(mm(x, x)), graphopt.conv(image, image, [1], [1], [1], 1) })";

// Another user of the GPU, with a stream and memory.
struct Caller {
  Tensor Empty(const TensorType& type) const {
    return Tensor::Borrowing(type, Must(seam->Allocate(type.size_bytes())));
  }
  void Write(Tensor& to, const Tensor& from) const {
    Must(seam->Upload(to.data(), from.data(), from.bytes().size()));
  }
  Tensor Read(const Tensor& from) const {
    Tensor copy(from.type());
    Must(seam->Download(copy.data(), from.data(), copy.bytes().size()));
    Must(seam->Synchronize());
    return copy;
  }
  CudaStream stream() const { return {Must(seam->Stream())}; }
  // Puts the later work of one stream after the earlier work of another.
  absl::Status Order(CudaStream first, CudaStream second) const {
    seam->UseStream(first.handle);
    absl::Status status = seam->Signal();
    seam->UseStream(second.handle);
    status.Update(seam->AwaitSignal());
    seam->UseStream(std::nullopt);
    return status;
  }

  std::shared_ptr<cuda::Seam> seam = Must(cuda::OpenGpu());
};

Graph Fp8Product(int64_t k, bool fast_accum) {
  return Parse(Cat("graph(a: e4m3fn[16, ", k, "], w: e4m3fn[16, ", k, "], s: f32[]) {\n",
                   "return _scaled_mm(a, t(w), s, s, out_dtype=f32, use_fast_accum=",
                   fast_accum ? "True" : "False", ") }"));
}

class OnGpu : public DeviceTest {};

TEST_P(OnGpu, TakesItsPlaceInEachOfTwoSideStreams) {
  const Graph graph = Parse("graph(x: f32[128, 128]) { return sum(mm(tanh(x), x), [1]) }");
  Executable executable = Compiled(graph, Device::kCuda);
  const std::array<Caller, 2> callers;
  std::array<TensorMap, 2> inputs;
  std::array<TensorMap, 2> results;
  for (const int i : {0, 1}) {
    inputs[i]["x"] = callers[i].Empty({DType::kF32, {128, 128}});
    results[i]["output_0"] = callers[i].Empty({DType::kF32, {128}});
  }
  // Nothing waits between the two callers' runs.
  for (int round = 0; round < 3; ++round) {
    for (const int i : {0, 1}) {
      callers[i].Write(inputs[i]["x"], RandomInputs(graph, 2 * round + i).at("x"));
      Must(RunInto(executable, inputs[i], results[i], callers[i].stream()));
    }
    for (const int i : {1, 0}) {
      ExpectClose(graph, {{"output_0", callers[i].Read(results[i]["output_0"])}},
                  RunOn(Device::kReference, graph, RandomInputs(graph, 2 * round + i)));
    }
  }
  EXPECT_THAT(executable.plan().warnings, IsEmpty());
}

// It has a product, a sum over many blocks, a check, state and random numbers.
TEST_P(OnGpu, CanBeCapturedByItsCaller) {
  const Graph graph = Parse(R"(graph(x: f32[128, 128], rows: i64[2]) {
    return sum(mm(x, x)), index_select(x, 0, rows), dropout(x, 0.5, True) })");
  Executable executable = Compiled(graph, Device::kCuda);
  Executable expected = Compiled(graph, Device::kReference);
  const Caller caller;
  TensorMap inputs;
  TensorMap results;
  std::function<absl::Status()> replay;
  for (int run = 0; run < 3; ++run) {
    TensorMap values = RandomInputs(graph, run);
    values["rows"] = Tensor({DType::kI64, {2}}, {run + 1.0, 0});
    const TensorMap wanted = Must(expected.Run(values));
    for (const auto& [name, tensor] : values) {
      if (run == 0) inputs[name] = caller.Empty(tensor.type());
      caller.Write(inputs[name], tensor);
    }
    for (const auto& [name, tensor] : wanted) {
      if (run == 0) results[name] = caller.Empty(tensor.type());
    }
    if (run == 1) Must(caller.seam->BeginCapture());
    if (run < 2) Must(RunInto(executable, inputs, results, caller.stream()));
    if (run == 1) replay = Must(caller.seam->EndCapture());
    if (run > 0) Must(replay());
    TensorMap got;
    for (const auto& [name, tensor] : results) got[name] = caller.Read(tensor);
    ExpectClose(graph, got, wanted);
  }
}

TEST_P(OnGpu, VerifiesALongFp8ProductAndNotOneThatIsOffByAFiftieth) {
  Registry wrong = Registry::Builtin();
  Must(
      wrong.AddRules("rule wrong.scale rounding { match abs(x) replace maximum(x, neg(x)) * 1.02 }",
                     "wrong.rules"));
  for (const bool fast_accum : {false, true}) {
    Graph graph = Fp8Product(4096, fast_accum);
    graph.AddOutput({Must(graph.Add("abs", {graph.outputs()[0].arg}))});
    const Verification verification = Must(
        VerifyRewrites(graph, wrong, RandomInputs(graph, 1), {.run = {.device = Device::kCuda}}));
    EXPECT_TRUE(verification.results.at(0).ok()) << verification.results[0].error;
    EXPECT_FALSE(verification.results.at(1).ok()) << verification.results[1].tolerance;
  }
}

// Each kind of operand with each epilogue, at a decoding step's sizes and at a training step's. The
// answers go to the log, and a refusal fails the test.
TEST_P(OnGpu, TakesEveryProductThatItsManualAllows) {
  using enum DType;
  const std::unique_ptr<Backend> backend = cuda::MakeBackend(Must(cuda::OpenGpu()));
  std::vector<Gemm> products(1);
  // Multiplies the list by the choices for one field.
  const auto vary = [&]<typename T>(std::initializer_list<T> choices, const auto& set) {
    for (const Gemm& product : std::exchange(products, {})) {
      for (const T& choice : choices) set(products.emplace_back(product), choice);
    }
  };
  using Sizes = std::array<int64_t, 3>;
  vary({Sizes{1, 64, 32}, Sizes{40, 48, 64}, Sizes{8192, 14336, 4096}},
       [](Gemm& gemm, Sizes sizes) { std::tie(gemm.m, gemm.n, gemm.k) = std::tuple_cat(sizes); });
  vary({std::pair(kF32, kF32),
        {kF16, kF16},
        {kBF16, kBF16},
        {kE4M3FN, kE4M3FN},
        {kE5M2, kE4M3FN},
        {kE4M3FN, kE5M2}},
       [](Gemm& gemm, auto types) { std::tie(gemm.a.dtype, gemm.b.dtype) = types; });
  vary({kF32, kF16, kBF16}, [](Gemm& gemm, DType dtype) { gemm.result = dtype; });
  vary({0, 1, 2, 3}, [](Gemm& gemm, int layout) {
    gemm.a = {gemm.a.dtype, layout / 2 == 1, layout / 2 == 1 ? gemm.m : gemm.k};
    gemm.b = {gemm.b.dtype, layout % 2 == 1, layout % 2 == 1 ? gemm.k : gemm.n};
  });
  // The last two have tiles on one side.
  vary({0, 1, 2, 3, 4, 5, 6}, [](Gemm& gemm, int kind) {
    gemm.scaling = static_cast<Gemm::Scaling>(std::min(kind, 4));
    gemm.tiled = {kind == 5, kind == 6};
  });
  vary({false, true}, [](Gemm& gemm, bool fast) { gemm.fast_accum = fast; });
  vary({false, true}, [](Gemm& gemm, bool bias) {
    if (bias) gemm.bias = IsFp8(gemm.a.dtype) && gemm.result == kF32 ? kBF16 : gemm.result;
  });
  vary({0, 1, 2},
       [](Gemm& gemm, int kind) { gemm.activation = static_cast<Gemm::Activation>(kind); });
  int taken = 0;
  for (const Gemm& gemm : products) {
    // A relu is tried by running it, and FP8 without scales is never asked for.
    if ((gemm.activation == Gemm::Activation::kRelu && gemm.m > 64) ||
        (IsFp8(gemm.a.dtype) && gemm.scaling == Gemm::Scaling::kNone))
      continue;
    taken += backend->Ask(gemm).empty() ? 1 : 0;
  }
  Must(backend->TakeFailure());
  EXPECT_GT(taken, 100);
}

INSTANTIATE_TEST_SUITE_P(, OnGpu, ::testing::Values(Device::kCuda), DeviceName);

TEST(NarrowFp8Sum, KeepsFourteenBitsBesideTheLargestTerm) {
  const auto sum = [](size_t count, double small, bool fast_accum) {
    std::vector<double> terms(count, small);
    terms[0] = 1;
    return NarrowFp8Sum(terms, std::vector<double>(count, 1), fast_accum);
  };
  EXPECT_EQ(sum(33, 0x1p-13, true), 1 + 32 * 0x1p-13);
  EXPECT_EQ(sum(33, 0x1p-14, true), 1);
  EXPECT_EQ(sum(32, -0x1.8p-13, true), 1 - 31 * 0x1p-13);
  EXPECT_EQ(sum(256, 0x1p-14, true), 1);
  EXPECT_EQ(sum(256, 0x1p-14, false), 1 + 128 * 0x1p-14);
  EXPECT_TRUE(std::isnan(sum(40, NAN, false)));
  EXPECT_EQ(sum(40, INFINITY, true), INFINITY);
}

TEST_F(StandIn, CountsADryRunThatNoHostHasTheMemoryFor) {
  Set("dry");
  const TensorType type{DType::kBF16, {65536, 131072}};
  Executable executable = Compiled(
      Parse("graph(x: bf16[65536, 131072]) { return tanh(mm(mm(x, t(x)), x)) }"), Device::kCuda);
  EXPECT_EQ(Count("compilations"), 1);
  const Caller caller;
  const TensorMap inputs = {{"x", caller.Empty(type)}};
  TensorMap results = {{"output_0", caller.Empty(type)}};
  Must(RunInto(executable, inputs, results, caller.stream()));
  EXPECT_GE(Count("peak_bytes"), executable.plan().peak_bytes);
  EXPECT_GT(Count("allocations"), 2);
  for (int run = 0; run < 3; ++run) {
    Set("dry");
    Must(RunInto(executable, inputs, results, caller.stream()));
    EXPECT_EQ(Count("launches"), 3);
    EXPECT_EQ(Count("allocations") + Count("waits") + Count("compilations"), 0);
  }
  Must(caller.seam->Synchronize());
  EXPECT_EQ(Count("waits"), 1);
}

TEST_F(StandIn, MakesEveryFailedCallAnError) {
  const Graph graph = Parse(kKernelAndLibraries);
  for (const std::string call :
       {"nvrtcCompileProgram", "cudaGetDeviceProperties", "cudaStreamCreateWithFlags", "cudaMalloc",
        "cudaMemcpyAsync", "cudaStreamSynchronize", "cudaLibraryLoadData", "cudaLibraryGetKernel",
        "cudaLaunchKernel", "cublasLtCreate", "cublasLtMatmulAlgoGetHeuristic", "cublasLtMatmul",
        "cudnnCreate", "cudnnSetStream", "cudnnBackendFinalize", "cudnnBackendExecute"}) {
    Set("dry;fail=" + call);
    const int64_t held = Count("bytes");
    EXPECT_THAT(Message(TryToRun(graph)), HasSubstr(call));
    EXPECT_EQ(Count("bytes"), held) << call;
  }
}

TEST_F(StandIn, DoesNotTakeAGpuThatFailsForNoGpu) {
  Set("fail=cudaGetDeviceProperties");
  EXPECT_THAT(Message(DescribePlan(Parse(kKernelAndLibraries), BuiltinRules(), {})),
              HasSubstr("cudaGetDeviceProperties"));
}

TEST_F(StandIn, ReportsALackOfMemoryWhereverItComes) {
  // cuBLASLt's workspace, the trial of its relu, the arena, the input and the result.
  const Graph graph =
      Optimized(Parse("graph(x: f32[1024, 1024]) { return exp(relu(mm(mm(x, x), x))) }"));
  Set("dry");
  Must(TryToRun(graph));
  const int64_t needed = Count("peak_bytes") - Count("bytes");
  for (int64_t memory = needed - 1; memory > 0; memory -= 2 << 20) {
    Set(Cat("dry;memory=", memory));
    EXPECT_EQ(TryToRun(graph).status().code(), absl::StatusCode::kResourceExhausted) << memory;
  }
  Set(Cat("dry;memory=", needed));
  Must(TryToRun(graph));
}

TEST_F(StandIn, WarnsOfEachRefusalAndDoesNotVerifyItsFallback) {
  const Graph graph = Parse(kKernelAndLibraries);
  const auto verify = [&] {
    return Must(VerifyRewrites(graph, BuiltinRules(), RandomInputs(graph, 1),
                               {.run = {.device = Device::kCuda}}));
  };
  EXPECT_TRUE(verify().ok());
  EXPECT_EQ(Count("cublasLtMatmul"), 1);
  EXPECT_EQ(Count("cudnnBackendExecute"), 1);
  for (const auto& [library, fallback] : {std::pair("cuBLASLt", "is summed in a kernel"),
                                          std::pair("cuDNN", "is a product of its windows")}) {
    Set(Cat("refuse=", library, " *"));
    const Verification verification = verify();
    EXPECT_TRUE(std::ranges::all_of(verification.results, &Verification::Result::ok));
    EXPECT_FALSE(verification.ok());
    EXPECT_THAT(verification.plan.refused, ElementsAre(HasSubstr(fallback)));
    EXPECT_THAT(verification.plan.warnings, Contains(HasSubstr(library)));
  }
}

TEST_F(StandIn, VerifiesAProductWhoseEpilogueAloneWasRefused) {
  Set("refuse=*gelu");
  const Graph graph = Parse("graph(x: f32[16, 16]) { return gelu(mm(x, x), approximate='tanh') }");
  const Verification verification = Must(VerifyRewrites(
      graph, BuiltinRules(), RandomInputs(graph, 1), {.run = {.device = Device::kCuda}}));
  EXPECT_TRUE(verification.ok());
  EXPECT_THAT(verification.plan.warnings, ElementsAre(HasSubstr("gelu")));
}

TEST_F(StandIn, KeepsNanWhereTheLibrarysReluWouldDropIt) {
  const Graph graph =
      Optimized(Parse("graph(a: f32[2, 3], b: f32[3, 4]) { return relu(mm(a, b)) }"));
  TensorMap inputs = RandomInputs(graph, 1);
  inputs.at("a").SetFloat(0, NAN);
  Set("relu_drops_nan");
  Executable executable = Compiled(graph, Device::kCuda);
  EXPECT_TRUE(std::isnan(Must(executable.Run(inputs)).at("output_0").GetFloat(0)));
  EXPECT_THAT(executable.plan().steps.at(0).fallback, HasSubstr("drops NaN"));
}

TEST_F(StandIn, SumsFp8AsHopperDoesAndOnlyAGpuIsAllowedThat) {
  const Graph graph = Fp8Product(4096, true);
  const auto verified = [&](Device device) {
    return Must(VerifyRewrites(graph, BuiltinRules(), RandomInputs(graph, 1),
                               {.run = {.device = device}}))
        .results.at(0);
  };
  EXPECT_GT(verified(Device::kCuda).error, 1e-3);
  EXPECT_EQ(verified(Device::kCpu).tolerance, 1e-4);
  EXPECT_EQ(verified(Device::kCudaEmu).tolerance, 1e-4);
}

TEST_F(StandIn, ShowsAMissingWaitBetweenStreams) {
  const Caller writer;
  const Caller reader;
  Tensor memory = writer.Empty({DType::kF32, {1}});
  writer.Write(memory, Tensor(memory.type(), {7}));
  EXPECT_TRUE(std::isnan(reader.Read(memory).GetFloat(0)));
  Must(reader.Order(writer.stream(), reader.stream()));
  EXPECT_EQ(reader.Read(memory).GetFloat(0), 7);
}

TEST_F(StandIn, HoldsACaptureToItsRules) {
  const Caller caller;
  const Caller other;
  Tensor memory = caller.Empty({DType::kF32, {1}});
  const auto survives = [&](const std::function<absl::Status()>& action) {
    Must(caller.seam->BeginCapture());
    action().IgnoreError();
    return caller.seam->EndCapture().ok();
  };
  const auto allocate = [&] { return other.seam->Allocate(1).status(); };
  EXPECT_FALSE(survives(allocate));
  EXPECT_TRUE(survives([&] {
    std::thread([&] { Must(allocate()); }).join();
    return absl::OkStatus();
  }));
  EXPECT_FALSE(survives([&] { return caller.seam->Synchronize(); }));
  EXPECT_FALSE(survives([&] { return caller.Order(other.stream(), caller.stream()); }));
  for (const bool joins : {false, true}) {
    EXPECT_EQ(joins, survives([&] {
                Must(caller.Order(caller.stream(), other.stream()));
                Must(other.seam->Copy(memory.data(), memory.data(), 4));
                return joins ? other.Order(other.stream(), caller.stream()) : absl::OkStatus();
              }));
  }
}

}  // namespace
}  // namespace graphopt::test
