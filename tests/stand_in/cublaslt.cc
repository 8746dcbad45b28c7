// cuBLASLt's handle, heuristic and matmul. The problem is read back from NVIDIA's descriptors.
#include <cublasLt.h>

#include <tuple>
#include <utility>

#include "tests/stand_in/stand_in.h"

namespace graphopt::stand_in {
namespace {

using cuda::LtProblem;

#define GO_LT(function) GO_ORIGINAL(Cat("libcublasLt.so.", CUBLAS_VER_MAJOR), function)

auto& lt_handles = *new Handles<cublasLtHandle_t, char>;
// What the heuristic was asked, and allowed as a workspace. An algorithm is a position here.
auto& chosen = *new std::vector<std::pair<LtProblem, uint64_t>>;

cublasStatus_t RunLt(std::string_view call, const std::function<absl::Status(Gpu&)>& body) {
  switch (Run(call, body).code()) {
    case absl::StatusCode::kOk: return CUBLAS_STATUS_SUCCESS;
    case absl::StatusCode::kUnimplemented: return CUBLAS_STATUS_NOT_SUPPORTED;
    case absl::StatusCode::kUnavailable: return CUBLAS_STATUS_NOT_INITIALIZED;
    default: return CUBLAS_STATUS_EXECUTION_FAILED;
  }
}

template <typename T, typename Getter, typename Object, typename Attribute>
T Fetch(Getter getter, Object object, Attribute attribute) {
  T value{};
  size_t size = 0;
  GO_CHECK(getter(object, attribute, static_cast<void*>(&value), sizeof(T), &size) ==
           CUBLAS_STATUS_SUCCESS);
  return value;
}
template <typename T>
T Get(cublasLtMatmulDesc_t description, cublasLtMatmulDescAttributes_t attribute) {
  return Fetch<T>(GO_LT(cublasLtMatmulDescGetAttribute), description, attribute);
}
template <typename T>
T Get(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute) {
  return Fetch<T>(GO_LT(cublasLtMatrixLayoutGetAttribute), layout, attribute);
}
template <typename T>
T Get(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute) {
  return Fetch<T>(GO_LT(cublasLtMatmulPreferenceGetAttribute), preference, attribute);
}

absl::StatusOr<DType> LtDType(int code) {
  using enum DType;
  return DTypeOf(code, {{CUDA_R_8F_E4M3, kE4M3FN},
                        {CUDA_R_8F_E5M2, kE5M2},
                        {CUDA_R_16F, kF16},
                        {CUDA_R_16BF, kBF16},
                        {CUDA_R_32F, kF32},
                        {CUDA_R_64F, kF64}});
}

absl::StatusOr<LtProblem::Matrix> MatrixOf(cublasLtMatrixLayout_t layout, int32_t operation,
                                           int64_t batch) {
  if (Get<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_ORDER) != CUBLASLT_ORDER_COL ||
      Get<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) != batch)
    return Internal("expected column-major matrices with one count of batches");
  GO_ASSIGN_OR_RETURN(const DType dtype,
                      LtDType(Get<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_TYPE)));
  return LtProblem::Matrix{dtype,
                           Get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_ROWS),
                           Get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_COLS),
                           Get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_LD),
                           Get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET),
                           operation == CUBLAS_OP_T};
}

cuda::LtOperands AddressesIn(cublasLtMatmulDesc_t description) {
  return {.scale_a = Get<const void*>(description, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER),
          .scale_b = Get<const void*>(description, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER),
          .bias = Get<const void*>(description, CUBLASLT_MATMUL_DESC_BIAS_POINTER)};
}

absl::Status ReadScaleMode(cublasLtMatmulDesc_t description, LtProblem& problem) {
  using enum LtProblem::ScaleMode;
  const cuda::LtOperands addresses = AddressesIn(description);
  // By their numbers, since older headers lack the last three names.
  constexpr int kTiles = 5;
  const std::map<int, LtProblem::ScaleMode> modes = {
      {0, kScalar}, {2, kBlocksOf32}, {3, kOuterVector}, {4, kBlocksOf128}, {kTiles, kBlocksOf128}};
  const auto of_a = Get<int32_t>(description, CUBLASLT_MATMUL_DESC_A_SCALE_MODE);
  const auto of_b = Get<int32_t>(description, CUBLASLT_MATMUL_DESC_B_SCALE_MODE);
  for (const int mode : {of_a, of_b}) {
    if (!modes.contains(mode)) return Internal("the scale mode ", mode, " is not modelled");
  }
  if (modes.at(of_a) != modes.at(of_b) ||
      (addresses.scale_a == nullptr) != (addresses.scale_b == nullptr))
    return Internal("expected the same kind of scale for A and B");
  problem.scale_mode = addresses.scale_a == nullptr ? kNone : modes.at(of_a);
  problem.a.tile_scales = of_a == kTiles;
  problem.b.tile_scales = of_b == kTiles;
  return absl::OkStatus();
}

absl::Status ReadEpilogue(cublasLtMatmulDesc_t description, LtProblem& problem) {
  const auto epilogue = Get<uint32_t>(description, CUBLASLT_MATMUL_DESC_EPILOGUE);
  switch (epilogue & ~CUBLASLT_EPILOGUE_BIAS) {
    case 0:
    case CUBLASLT_EPILOGUE_DEFAULT: break;
    case CUBLASLT_EPILOGUE_RELU: problem.activation = LtProblem::Activation::kRelu; break;
    case CUBLASLT_EPILOGUE_GELU: problem.activation = LtProblem::Activation::kGelu; break;
    default: return Internal("the epilogue ", epilogue, " is not modelled");
  }
  if ((epilogue & CUBLASLT_EPILOGUE_BIAS) != 0) {
    GO_ASSIGN_OR_RETURN(problem.bias,
                        LtDType(Get<int32_t>(description, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE)));
  }
  return absl::OkStatus();
}

// Without alpha, beta and the alignments, which are in none of these.
absl::StatusOr<LtProblem> ProblemOf(cublasLtMatmulDesc_t description, cublasLtMatrixLayout_t a,
                                    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
                                    cublasLtMatrixLayout_t d) {
  const auto get = [&](auto attribute) { return Get<int32_t>(description, attribute); };
  LtProblem problem;
  problem.batch = Get<int32_t>(d, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
  GO_ASSIGN_OR_RETURN(problem.a, MatrixOf(a, get(CUBLASLT_MATMUL_DESC_TRANSA), problem.batch));
  GO_ASSIGN_OR_RETURN(problem.b, MatrixOf(b, get(CUBLASLT_MATMUL_DESC_TRANSB), problem.batch));
  GO_ASSIGN_OR_RETURN(problem.d, MatrixOf(d, CUBLAS_OP_N, problem.batch));
  GO_ASSIGN_OR_RETURN(const LtProblem::Matrix addend, MatrixOf(c, CUBLAS_OP_N, problem.batch));
  const bool twice = problem.d.dtype == DType::kF64;
  const int32_t compute = get(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE);
  problem.tf32 = problem.a.dtype == DType::kF32 && compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  if (addend != problem.d || get(CUBLASLT_MATMUL_DESC_POINTER_MODE) != CUBLASLT_POINTER_MODE_HOST ||
      (!problem.tf32 && compute != (twice ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F)) ||
      get(CUBLASLT_MATMUL_DESC_SCALE_TYPE) != (twice ? CUDA_R_64F : CUDA_R_32F))
    return Internal("expected C like D, alpha on the host, and sums in f32 or f64");
  problem.fast_accum = Get<int8_t>(description, CUBLASLT_MATMUL_DESC_FAST_ACCUM) != 0;
  GO_RETURN_IF_ERROR(ReadScaleMode(description, problem));
  GO_RETURN_IF_ERROR(ReadEpilogue(description, problem));
  return problem;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return RunLt(__func__, [&](Gpu& gpu) {
    GO_RETURN_IF_ERROR(gpu.streams.CheckMayAllocate("cublasLtCreate"));
    *handle = lt_handles.Add(std::make_shared<char>());
    return absl::OkStatus();
  });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return RunLt(__func__, [&](Gpu&) { return lt_handles.Remove(handle); });
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t description, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t preference, int /*num_wanted*/,
    cublasLtMatmulHeuristicResult_t results[], int* num_found) {
  *num_found = 0;
  return RunLt(__func__, [&](Gpu& gpu) -> absl::Status {
    GO_RETURN_IF_ERROR(lt_handles.Find(handle).status());
    GO_ASSIGN_OR_RETURN(LtProblem problem, ProblemOf(description, a, b, c, d));
    problem.a.alignment = Get<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES);
    problem.b.alignment = Get<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES);
    problem.d.alignment =
        std::max(Get<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES),
                 Get<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES));
    GO_RETURN_IF_ERROR(gpu.device.Accepts(problem));
    GO_RETURN_IF_ERROR(gpu.Answer(cuda::ProblemText(problem)));
    results[0] = {};
    results[0].workspaceSize = Get<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
    chosen.emplace_back(problem, results[0].workspaceSize);
    results[0].algo.data[0] = chosen.size();
    *num_found = 1;
    return absl::OkStatus();
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  return RunLt(__func__, [&](Gpu& gpu) -> absl::Status {
    GO_RETURN_IF_ERROR(lt_handles.Find(handle).status());
    GO_ASSIGN_OR_RETURN(LtProblem problem,
                        ProblemOf(description, a_layout, b_layout, c_layout, d_layout));
    if (algorithm == nullptr || algorithm->data[0] - 1 >= chosen.size())
      return Invalid("the algorithm is not from the heuristic");
    const auto& [asked, needed_bytes] = chosen[algorithm->data[0] - 1];
    std::tie(problem.a.alignment, problem.b.alignment, problem.d.alignment) =
        std::tie(asked.a.alignment, asked.b.alignment, asked.d.alignment);
    if (problem != asked) return Invalid("the algorithm is for another problem");
    if (workspace_bytes < needed_bytes || reinterpret_cast<uintptr_t>(workspace) % 256 != 0 ||
        !gpu.device.Holds(workspace, workspace_bytes))
      return Invalid("the workspace is too small, misaligned, or not on the device");

    const auto number = [&](const void* held) -> double {
      return problem.d.dtype == DType::kF64 ? *static_cast<const double*>(held)
                                            : *static_cast<const float*>(held);
    };
    if (number(beta) != 0 && number(beta) != 1) return Internal("this beta is not modelled");
    problem.alpha = number(alpha);
    if (number(beta) == 1) problem.c = problem.d.dtype;
    GO_RETURN_IF_ERROR(gpu.device.Accepts(problem));
    cuda::LtOperands operands = AddressesIn(description);
    std::tie(operands.a, operands.b, operands.c, operands.d) = std::tie(a, b, c, d);
    return gpu.Launch(stream, [=, &gpu] {
      gpu.device.options().relu_drops_nan = gpu.DropsNan(cuda::ProblemText(problem));
      return gpu.device.Multiply(problem, operands);
    });
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
}  // namespace graphopt::stand_in
