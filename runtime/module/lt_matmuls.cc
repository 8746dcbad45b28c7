#include <algorithm>
#include <utility>

#include "runtime/module/module.h"

namespace graphopt::cuda {
namespace {

// What the manual advises for Hopper and later.
constexpr uint64_t kWorkspaceBytes = uint64_t{32} << 20;

absl::Status Check(cublasStatus_t status, std::string_view call) {
  return status == CUBLAS_STATUS_SUCCESS
             ? absl::OkStatus()
             : Internal(call, " gave status ", static_cast<int>(status));
}

// The setters check an attribute's size, so each value is passed in the type that the header names.
template <typename T>
absl::Status Set(cublasLtMatmulDesc_t description, cublasLtMatmulDescAttributes_t attribute,
                 T value) {
  return Check(cublasLtMatmulDescSetAttribute(description, attribute,
                                              static_cast<const void*>(&value), sizeof(T)),
               "cublasLtMatmulDescSetAttribute");
}
template <typename T>
absl::Status Set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute,
                 T value) {
  return Check(cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof value),
               "cublasLtMatrixLayoutSetAttribute");
}
template <typename T>
absl::Status Set(cublasLtMatmulPreference_t preference,
                 cublasLtMatmulPreferenceAttributes_t attribute, T value) {
  return Check(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value),
               "cublasLtMatmulPreferenceSetAttribute");
}

cudaDataType_t TypeOf(DType dtype) {
  switch (dtype) {
    case DType::kE4M3FN: return CUDA_R_8F_E4M3;
    case DType::kE5M2: return CUDA_R_8F_E5M2;
    case DType::kF16: return CUDA_R_16F;
    case DType::kBF16: return CUDA_R_16BF;
    case DType::kF64: return CUDA_R_64F;
    default: return CUDA_R_32F;
  }
}

absl::Status SetScales(cublasLtMatmulDesc_t description, const void* a, const void* b) {
  GO_RETURN_IF_ERROR(Set(description, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, a));
  return Set(description, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, b);
}

}  // namespace

absl::Status LtMatmuls::Describe(Prepared& prepared) const {
  const LtProblem& problem = prepared.problem;
  // Plain 32F, so that f32 never becomes TF32.
  const bool twice = problem.d.dtype == DType::kF64;
  GO_RETURN_IF_ERROR(Check(
      CreateInto(prepared.description, cublasLtMatmulDescCreate,
                 twice ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F, twice ? CUDA_R_64F : CUDA_R_32F),
      "cublasLtMatmulDescCreate"));
  cublasLtMatmulDesc_t description = prepared.description.get();
  GO_RETURN_IF_ERROR(Set<int32_t>(description, CUBLASLT_MATMUL_DESC_TRANSA,
                                  problem.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
  GO_RETURN_IF_ERROR(Set<int32_t>(description, CUBLASLT_MATMUL_DESC_TRANSB,
                                  problem.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
  if (problem.fast_accum)
    GO_RETURN_IF_ERROR(Set<int8_t>(description, CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1));
  // The heuristic should see that there will be scales. Their addresses come with each call.
  if (problem.scaled)
    GO_RETURN_IF_ERROR(SetScales(description, workspace_.get(), workspace_.get()));

  for (const auto& [layout, matrix] :
       {std::pair(&prepared.a, problem.a), std::pair(&prepared.b, problem.b),
        std::pair(&prepared.d, problem.d)}) {
    GO_RETURN_IF_ERROR(Check(CreateInto(*layout, cublasLtMatrixLayoutCreate, TypeOf(matrix.dtype),
                                        matrix.rows, matrix.columns, matrix.leading),
                             "cublasLtMatrixLayoutCreate"));
    if (problem.batch == 1) continue;
    GO_RETURN_IF_ERROR(Set(layout->get(), CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                           static_cast<int32_t>(problem.batch)));
    GO_RETURN_IF_ERROR(Set<int64_t>(layout->get(), CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                    matrix.batch_stride));
  }
  return absl::OkStatus();
}

absl::Status LtMatmuls::ChooseAlgorithm(Prepared& prepared) const {
  const LtProblem& problem = prepared.problem;
  Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference;
  GO_RETURN_IF_ERROR(Check(CreateInto(preference, cublasLtMatmulPreferenceCreate),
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
      handle_.get(), prepared.description.get(), prepared.a.get(), prepared.b.get(),
      prepared.d.get(), prepared.d.get(), preference.get(), 1, &best, &found);
  if (status != CUBLAS_STATUS_SUCCESS || found == 0)
    return Unimplemented("cuBLASLt has no kernel for it (status ", static_cast<int>(status), ")");
  prepared.algorithm = best.algo;
  return absl::OkStatus();
}

absl::StatusOr<int> LtMatmuls::Prepare(const LtProblem& problem) {
  const auto known = std::ranges::find(prepared_, problem, &Prepared::problem);
  if (known != prepared_.end()) return static_cast<int>(known - prepared_.begin());
  if (!handle_) GO_RETURN_IF_ERROR(Check(CreateInto(handle_, cublasLtCreate), "cublasLtCreate"));
  if (!workspace_)
    GO_RETURN_IF_ERROR(
        cuda::Check(CreateInto(workspace_, cudaMalloc, kWorkspaceBytes), "cudaMalloc"));
  Prepared prepared;
  prepared.problem = problem;
  GO_RETURN_IF_ERROR(Describe(prepared));
  GO_RETURN_IF_ERROR(ChooseAlgorithm(prepared));
  prepared_.push_back(std::move(prepared));
  return static_cast<int>(prepared_.size()) - 1;
}

absl::Status LtMatmuls::Run(int matmul, const LtOperands& operands, cudaStream_t stream) {
  const Prepared& prepared = prepared_[matmul];
  if (prepared.problem.scaled)
    GO_RETURN_IF_ERROR(SetScales(prepared.description.get(), operands.scale_a, operands.scale_b));
  const float one = 1;
  const double wide_one = 1;
  const double zero = 0;  // in either width
  const void* alpha =
      prepared.problem.d.dtype == DType::kF64 ? static_cast<const void*>(&wide_one) : &one;
  return Check(cublasLtMatmul(handle_.get(), prepared.description.get(), alpha, operands.a,
                              prepared.a.get(), operands.b, prepared.b.get(), &zero, operands.d,
                              prepared.d.get(), operands.d, prepared.d.get(), &prepared.algorithm,
                              workspace_.get(), kWorkspaceBytes, stream),
               "cublasLtMatmul");
}

}  // namespace graphopt::cuda
