// Matmuls on cuBLASLt.
#include <algorithm>
#include <bit>
#include <cmath>
#include <mutex>
#include <utility>

#include "graphopt/ir/tensor.h"
#include "runtime/module/module.h"

namespace graphopt::cuda {
namespace {

// What the manual advises for Hopper and later.
constexpr uint64_t kWorkspaceBytes = uint64_t{32} << 20;

absl::Status CheckLt(cublasStatus_t status, std::string_view call) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  const std::string message = Cat(call, ": ", cublasLtGetStatusString(status));
  return status == CUBLAS_STATUS_ALLOC_FAILED ? absl::ResourceExhaustedError(message)
                                              : absl::InternalError(message);
}

// The setters check an attribute's size, so each value is passed in the type that the header names.
template <typename T>
absl::Status Set(cublasLtMatmulDesc_t description, cublasLtMatmulDescAttributes_t attribute,
                 T value) {
  return CheckLt(cublasLtMatmulDescSetAttribute(description, attribute,
                                                static_cast<const void*>(&value), sizeof(T)),
                 "cublasLtMatmulDescSetAttribute");
}
template <typename T>
absl::Status Set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute,
                 T value) {
  return CheckLt(cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof value),
                 "cublasLtMatrixLayoutSetAttribute");
}
template <typename T>
absl::Status Set(cublasLtMatmulPreference_t preference,
                 cublasLtMatmulPreferenceAttributes_t attribute, T value) {
  return CheckLt(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value),
                 "cublasLtMatmulPreferenceSetAttribute");
}

cudaDataType_t LtTypeOf(DType dtype) {
  switch (dtype) {
    case DType::kE4M3FN: return CUDA_R_8F_E4M3;
    case DType::kE5M2: return CUDA_R_8F_E5M2;
    case DType::kF16: return CUDA_R_16F;
    case DType::kBF16: return CUDA_R_16BF;
    case DType::kF64: return CUDA_R_64F;
    default: return CUDA_R_32F;
  }
}

cublasLtEpilogue_t EpilogueOf(const LtProblem& problem) {
  switch (problem.activation) {
    case LtProblem::Activation::kRelu:
      return problem.bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    case LtProblem::Activation::kGelu:
      return problem.bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    default: return problem.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  }
}

// Setters accept any number, so a mode is set only if the library that was loaded knows it.
absl::Status SetScaleMode(cublasLtMatmulDesc_t description, const LtProblem& problem) {
  using enum LtProblem::ScaleMode;
  const auto set = [&](cublasLtMatmulMatrixScale_t a,
                       cublasLtMatmulMatrixScale_t b) -> absl::Status {
    GO_RETURN_IF_ERROR(Set<int32_t>(description, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, a));
    return Set<int32_t>(description, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, b);
  };
  if (problem.scale_mode <= kScalar) return absl::OkStatus();
  if (problem.scale_mode == kBlocksOf32) {
    return cublasLtGetVersion() >= 120800
               ? set(CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0,
                     CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0)
               : absl::FailedPreconditionError("block scales need cuBLAS 12.8");
  }
#if CUBLAS_VER_MAJOR * 100 + CUBLAS_VER_MINOR >= 1209
  const auto mode_of = [&](const LtProblem::Matrix& matrix) {
    if (problem.scale_mode == kOuterVector) return CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    return matrix.tile_scales ? CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F
                              : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
  };
  if (cublasLtGetVersion() >= 120900) return set(mode_of(problem.a), mode_of(problem.b));
#endif
  return absl::FailedPreconditionError(Cat(
      problem.scale_mode == kOuterVector ? "rowwise" : "blockwise", " scales need cuBLAS 12.9"));
}

// The addresses that are part of a description.
absl::Status SetAddresses(cublasLtMatmulDesc_t description, const LtProblem& problem,
                          const LtOperands& operands) {
  if (problem.bias)
    GO_RETURN_IF_ERROR(Set(description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands.bias));
  if (problem.scale_mode == LtProblem::ScaleMode::kNone) return absl::OkStatus();
  GO_RETURN_IF_ERROR(Set(description, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, operands.scale_a));
  return Set(description, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, operands.scale_b);
}

LtOperands AllFrom(const void* source, void* d) {
  return {source, source, d, source, source, source, source};
}

int64_t SpanBytes(const LtProblem::Matrix& matrix, int64_t batch) {
  return ((batch - 1) * matrix.batch_stride + matrix.columns * matrix.leading) *
         SizeBytes(matrix.dtype);
}

struct Prepared {
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  std::shared_ptr<cublasLtContext> handle;
  LtProblem problem;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> description;
  Layout a;
  Layout b;
  Layout d;
  cublasLtMatmulAlgo_t algorithm{};
  int64_t workspace_bytes = 0;
};

// A handle may serve any threads and streams, so all graphs on one GPU share it.
absl::StatusOr<std::shared_ptr<cublasLtContext>> SharedHandle() {
  static std::mutex mutex;
  static auto* const kHandles = new std::map<int, std::weak_ptr<cublasLtContext>>;
  int device = 0;
  GO_RETURN_IF_ERROR(Check(cudaGetDevice(&device), "cudaGetDevice"));
  const std::lock_guard lock(mutex);
  std::shared_ptr<cublasLtContext> handle = (*kHandles)[device].lock();
  if (handle) return handle;
  Owned<cublasLtHandle_t, cublasLtDestroy> created;
  GO_RETURN_IF_ERROR(CheckLt(CreateInto(created, cublasLtCreate), "cublasLtCreate"));
  (*kHandles)[device] = handle = std::move(created);
  return handle;
}

absl::Status Describe(Prepared& prepared) {
  const LtProblem& problem = prepared.problem;
  const cublasComputeType_t single =
      problem.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  const bool twice = problem.d.dtype == DType::kF64;
  GO_RETURN_IF_ERROR(
      CheckLt(CreateInto(prepared.description, cublasLtMatmulDescCreate,
                         twice ? CUBLAS_COMPUTE_64F : single, twice ? CUDA_R_64F : CUDA_R_32F),
              "cublasLtMatmulDescCreate"));
  cublasLtMatmulDesc_t description = prepared.description.get();
  GO_RETURN_IF_ERROR(Set<int32_t>(description, CUBLASLT_MATMUL_DESC_TRANSA,
                                  problem.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
  GO_RETURN_IF_ERROR(Set<int32_t>(description, CUBLASLT_MATMUL_DESC_TRANSB,
                                  problem.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
  if (problem.fast_accum)
    GO_RETURN_IF_ERROR(Set<int8_t>(description, CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1));
  GO_RETURN_IF_ERROR(SetScaleMode(description, problem));
  GO_RETURN_IF_ERROR(
      Set<uint32_t>(description, CUBLASLT_MATMUL_DESC_EPILOGUE, EpilogueOf(problem)));
  if (problem.bias) {
    GO_RETURN_IF_ERROR(
        Set<int32_t>(description, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, LtTypeOf(*problem.bias)));
  }
  // The heuristic looks at whether these are set, and at their alignment, which is the least that a
  // caller's tensor has. The real ones come with each call.
  const auto* const aligned = std::bit_cast<const void*>(uintptr_t{0x1010});
  GO_RETURN_IF_ERROR(SetAddresses(description, problem, AllFrom(aligned, nullptr)));

  for (const auto& [layout, matrix] :
       {std::pair(&prepared.a, problem.a), std::pair(&prepared.b, problem.b),
        std::pair(&prepared.d, problem.d)}) {
    GO_RETURN_IF_ERROR(
        CheckLt(CreateInto(*layout, cublasLtMatrixLayoutCreate, LtTypeOf(matrix.dtype), matrix.rows,
                           matrix.columns, matrix.leading),
                "cublasLtMatrixLayoutCreate"));
    if (problem.batch == 1) continue;
    GO_RETURN_IF_ERROR(Set(layout->get(), CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                           static_cast<int32_t>(problem.batch)));
    GO_RETURN_IF_ERROR(Set<int64_t>(layout->get(), CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                    matrix.batch_stride));
  }
  return absl::OkStatus();
}

absl::Status ChooseAlgorithm(Prepared& prepared) {
  const LtProblem& problem = prepared.problem;
  Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference;
  GO_RETURN_IF_ERROR(CheckLt(CreateInto(preference, cublasLtMatmulPreferenceCreate),
                             "cublasLtMatmulPreferenceCreate"));
  GO_RETURN_IF_ERROR(
      Set(preference.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes));
  // The other schemes add a split sum's parts in the result's type.
  GO_RETURN_IF_ERROR(Set<uint32_t>(preference.get(), CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                   CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
  GO_RETURN_IF_ERROR(
      Set(preference.get(), CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.a.alignment));
  GO_RETURN_IF_ERROR(
      Set(preference.get(), CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.b.alignment));
  GO_RETURN_IF_ERROR(
      Set(preference.get(), CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.d.alignment));
  GO_RETURN_IF_ERROR(
      Set(preference.get(), CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.d.alignment));
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      prepared.handle.get(), prepared.description.get(), prepared.a.get(), prepared.b.get(),
      prepared.d.get(), prepared.d.get(), preference.get(), 1, &best, &found);
  // The manual has all of these for a problem that is not supported.
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE ||
      status == CUBLAS_STATUS_ARCH_MISMATCH || (status == CUBLAS_STATUS_SUCCESS && found == 0))
    return Unimplemented("cuBLASLt has no kernel for it (", cublasLtGetStatusName(status), ")");
  GO_RETURN_IF_ERROR(CheckLt(status, "cublasLtMatmulAlgoGetHeuristic"));
  prepared.algorithm = best.algo;
  prepared.workspace_bytes = static_cast<int64_t>(best.workspaceSize);
  return absl::OkStatus();
}

absl::Status Multiply(const Prepared& prepared, const LtOperands& operands, cudaStream_t stream) {
  const LtProblem& problem = prepared.problem;
  GO_RETURN_IF_ERROR(SetAddresses(prepared.description.get(), problem, operands));
  const auto call = [&](auto alpha) {
    const decltype(alpha) beta = problem.c ? 1 : 0;
    return cublasLtMatmul(prepared.handle.get(), prepared.description.get(), &alpha, operands.a,
                          prepared.a.get(), operands.b, prepared.b.get(), &beta,
                          problem.c ? operands.c : operands.d, prepared.d.get(), operands.d,
                          prepared.d.get(), &prepared.algorithm, operands.workspace,
                          prepared.workspace_bytes, stream);
  };
  return CheckLt(problem.d.dtype == DType::kF64 ? call(problem.alpha)
                                                : call(static_cast<float>(problem.alpha)),
                 "cublasLtMatmul");
}

// The manual says only max(x, 0), which on a GPU often turns NaN into 0. So the chosen kernel is
// tried once, on operands that are all NaN.
absl::StatusOr<bool> ReluKeepsNan(const Prepared& prepared, cudaStream_t stream) {
  const LtProblem& problem = prepared.problem;
  const int64_t result_bytes = SpanBytes(problem.d, problem.batch);
  const int64_t largest = std::max(
      {SpanBytes(problem.a, problem.batch), SpanBytes(problem.b, problem.batch), result_bytes});
  // With room for block scales, which are padded by up to 127 lines.
  const int64_t source_bytes = largest + 128 * (problem.a.rows + 4);
  GO_ASSIGN_OR_RETURN(const DeviceMemory source, AllocateOnDevice(source_bytes));
  GO_ASSIGN_OR_RETURN(const DeviceMemory result, AllocateOnDevice(result_bytes));
  GO_ASSIGN_OR_RETURN(const DeviceMemory workspace, AllocateOnDevice(prepared.workspace_bytes));
  // All ones is a NaN in each type that cuBLASLt takes.
  GO_RETURN_IF_ERROR(
      Check(cudaMemsetAsync(source.get(), 0xFF, source_bytes, stream), "cudaMemsetAsync"));
  LtOperands operands = AllFrom(source.get(), result.get());
  operands.workspace = workspace.get();
  GO_RETURN_IF_ERROR(Multiply(prepared, operands, stream));
  Tensor first({problem.d.dtype, {}});
  GO_RETURN_IF_ERROR(Check(cudaMemcpyAsync(first.data(), result.get(), first.bytes().size(),
                                           cudaMemcpyDeviceToHost, stream),
                           "cudaMemcpyAsync"));
  GO_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream), "cudaStreamSynchronize"));
  return std::isnan(first.GetFloat(0));
}

}  // namespace

absl::StatusOr<LtMatmuls::Chosen> LtMatmuls::Prepare(const LtProblem& problem, Seam& seam) {
  if (!handle_) {
    GO_ASSIGN_OR_RETURN(handle_, SharedHandle());
  }
  const auto prepared = std::make_shared<Prepared>();
  prepared->handle = handle_;
  prepared->problem = problem;
  GO_RETURN_IF_ERROR(Describe(*prepared));
  GO_RETURN_IF_ERROR(ChooseAlgorithm(*prepared));
  if (problem.activation == LtProblem::Activation::kRelu) {
    const std::string key = Cat(Join(prepared->algorithm.data), problem.a.dtype, problem.d.dtype,
                                problem.bias ? "+" : "");
    if (!keeps_nan_.contains(key)) {
      GO_ASSIGN_OR_RETURN(void* const stream, seam.Stream());
      GO_ASSIGN_OR_RETURN(const bool keeps,
                          ReluKeepsNan(*prepared, static_cast<cudaStream_t>(stream)));
      keeps_nan_[key] = keeps;
    }
    if (!keeps_nan_[key]) return absl::FailedPreconditionError(Cat(kReluDropsNan));
  }
  return Chosen{prepared->workspace_bytes,
                [prepared](const LtOperands& operands, cudaStream_t stream) {
                  return Multiply(*prepared, operands, stream);
                }};
}

}  // namespace graphopt::cuda
