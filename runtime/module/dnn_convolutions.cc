// Convolutions on cuDNN 9.
#include "runtime/module/module.h"

#ifdef GRAPHOPT_HAVE_CUDNN

#include <cudnn.h>
#include <dlfcn.h>

#include <algorithm>
#include <utility>

#include "ir/internal/core/views.h"

namespace graphopt::cuda {
namespace {

using enum Convolution::Role;

#define GO_DNN_FUNCTIONS(X)                    \
  X(Create)                                    \
  X(Destroy)                                   \
  X(SetStream)                                 \
  X(GetErrorString)                            \
  X(CreateTensorDescriptor)                    \
  X(SetTensorNdDescriptor)                     \
  X(DestroyTensorDescriptor)                   \
  X(CreateFilterDescriptor)                    \
  X(SetFilterNdDescriptor)                     \
  X(DestroyFilterDescriptor)                   \
  X(CreateConvolutionDescriptor)               \
  X(SetConvolutionNdDescriptor)                \
  X(SetConvolutionGroupCount)                  \
  X(SetConvolutionMathType)                    \
  X(DestroyConvolutionDescriptor)              \
  X(GetConvolutionNdForwardOutputDim)          \
  X(GetConvolutionForwardWorkspaceSize)        \
  X(GetConvolutionBackwardDataWorkspaceSize)   \
  X(GetConvolutionBackwardFilterWorkspaceSize) \
  X(ConvolutionForward)                        \
  X(ConvolutionBackwardData)                   \
  X(ConvolutionBackwardFilter)

struct Library {
#define GO_DECLARE(name) decltype(&cudnn##name) name = nullptr;
  GO_DNN_FUNCTIONS(GO_DECLARE)
#undef GO_DECLARE
};

// It is never unloaded. Its functions are found as if the module had linked it.
absl::StatusOr<Library> Load() {
  if (dlopen(Cat("libcudnn.so.", CUDNN_MAJOR).c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr)
    return absl::FailedPreconditionError(Cat("cuDNN did not load: ", dlerror()));
  Library library;
#define GO_FIND(name)                                                                          \
  library.name = reinterpret_cast<decltype(library.name)>(dlsym(RTLD_DEFAULT, "cudnn" #name)); \
  if (library.name == nullptr) return Internal("cuDNN lacks cudnn" #name);
  GO_DNN_FUNCTIONS(GO_FIND)
#undef GO_FIND
  return library;
}

const absl::StatusOr<Library>& Dnn() {
  static const auto* const kLibrary = new absl::StatusOr<Library>(Load());
  return *kLibrary;
}

absl::Status CheckDnn(cudnnStatus_t status, std::string_view call) {
  if (status == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  const std::string message = Cat(call, ": ", Dnn()->GetErrorString(status));
  switch (status) {
    case CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED:
    case CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED:
      return absl::ResourceExhaustedError(message);
    // These are about the installation, and not about the problem.
    case CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER:
    case CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDART:
    case CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING:
    case CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE: return absl::InternalError(message);
    default:
      return CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED
                 ? absl::UnimplementedError(message)
                 : absl::InternalError(message);
  }
}

#define GO_CALL(name, ...) CheckDnn(Dnn()->name(__VA_ARGS__), "cudnn" #name)
#define GO_CREATE(name, owner) CheckDnn(CreateInto(owner, Dnn()->name), "cudnn" #name)

template <auto Member, typename Handle>
void Release(Handle handle) {
  (*Dnn().*Member)(handle);
}
template <typename Handle, auto Member>
using DnnOwned = Owned<Handle, Release<Member, Handle>>;

cudnnDataType_t DnnTypeOf(DType dtype) {
  switch (dtype) {
    case DType::kF16: return CUDNN_DATA_HALF;
    case DType::kBF16: return CUDNN_DATA_BFLOAT16;
    case DType::kF64: return CUDNN_DATA_DOUBLE;
    default: return CUDNN_DATA_FLOAT;
  }
}

// BrokenRule() has seen that they fit.
std::vector<int> Narrowed(const Ints& numbers) { return {numbers.begin(), numbers.end()}; }

struct Description {
  using TensorDescriptor = DnnOwned<cudnnTensorDescriptor_t, &Library::DestroyTensorDescriptor>;

  TensorDescriptor input;
  DnnOwned<cudnnFilterDescriptor_t, &Library::DestroyFilterDescriptor> weight;
  TensorDescriptor output;
  DnnOwned<cudnnConvolutionDescriptor_t, &Library::DestroyConvolutionDescriptor> convolution;
};

absl::StatusOr<Description> Describe(const Convolution& problem) {
  Description described;
  const cudnnDataType_t type = DnnTypeOf(problem.dtype);
  const int rank = 2 + problem.spatial_rank();
  for (const auto& [tensor, role] :
       {std::pair(&described.input, kInput), std::pair(&described.output, kOutput)}) {
    const Ints& shape = problem.shapes[role];
    GO_RETURN_IF_ERROR(GO_CREATE(CreateTensorDescriptor, *tensor));
    GO_RETURN_IF_ERROR(GO_CALL(SetTensorNdDescriptor, tensor->get(), type, rank,
                               Narrowed(shape).data(),
                               Narrowed(StridedView::Dense(shape).strides).data()));
  }
  GO_RETURN_IF_ERROR(GO_CREATE(CreateFilterDescriptor, described.weight));
  GO_RETURN_IF_ERROR(GO_CALL(SetFilterNdDescriptor, described.weight.get(), type, CUDNN_TENSOR_NCHW,
                             rank, Narrowed(problem.shapes[kWeight]).data()));

  GO_RETURN_IF_ERROR(GO_CREATE(CreateConvolutionDescriptor, described.convolution));
  cudnnConvolutionDescriptor_t convolution = described.convolution.get();
  // The 16-bit types are summed in f32.
  GO_RETURN_IF_ERROR(GO_CALL(SetConvolutionNdDescriptor, convolution, problem.spatial_rank(),
                             Narrowed(problem.padding).data(), Narrowed(problem.stride).data(),
                             Narrowed(problem.dilation).data(), CUDNN_CROSS_CORRELATION,
                             type == CUDNN_DATA_DOUBLE ? type : CUDNN_DATA_FLOAT));
  GO_RETURN_IF_ERROR(
      GO_CALL(SetConvolutionGroupCount, convolution, static_cast<int>(problem.groups)));
  // The default would let f32 become TF32.
  const cudnnMathType_t math = type == CUDNN_DATA_FLOAT    ? CUDNN_FMA_MATH
                               : type == CUDNN_DATA_DOUBLE ? CUDNN_DEFAULT_MATH
                                                           : CUDNN_TENSOR_OP_MATH;
  GO_RETURN_IF_ERROR(GO_CALL(SetConvolutionMathType, convolution, math));
  return described;
}

// Of cuDNN's algorithms, only these are deterministic and also plain sums of products. The FFT and
// Winograd ones are less accurate and spread a NaN.
constexpr std::array kForwardAlgorithms = {CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
                                           CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM};
constexpr cudnnConvolutionBwdDataAlgo_t kInputAlgorithm = CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
constexpr cudnnConvolutionBwdFilterAlgo_t kWeightAlgorithm = CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1;

class Convolutions final : public DnnConvolutions {
 public:
  absl::Status Open() {
    const absl::Status status = GO_CREATE(Create, handle_);
    // No problem has been asked about, so this cannot be a refusal.
    return absl::IsUnimplemented(status) ? absl::InternalError(status.message()) : status;
  }

  absl::StatusOr<PreparedConvolution> Prepare(const Convolution& problem) override {
    const auto number = static_cast<int>(std::ranges::find(prepared_, problem, &Prepared::problem) -
                                         prepared_.begin());
    if (number == std::ssize(prepared_)) {
      GO_ASSIGN_OR_RETURN(Description description, Describe(problem));
      Prepared prepared{problem, std::move(description)};
      GO_RETURN_IF_ERROR(ChooseAlgorithm(prepared));
      prepared_.push_back(std::move(prepared));
    }
    return PreparedConvolution{number, static_cast<int64_t>(prepared_[number].workspace_bytes)};
  }

  absl::Status Run(int number, std::span<void* const> buffers, cudaStream_t stream) override {
    GO_RETURN_IF_ERROR(GO_CALL(SetStream, handle_.get(), stream));
    const auto& [problem, description, forward_algorithm, workspace_bytes] = prepared_[number];
    const auto& [input, weight, output, convolution] = description;
    const float one = 1;
    const double wide_one = 1;
    const double zero = 0;  // in either width
    const void* alpha = problem.dtype == DType::kF64 ? static_cast<const void*>(&wide_one) : &one;
    void* workspace = workspace_bytes > 0 ? buffers.back() : nullptr;
    if (problem.result == kOutput) {
      return GO_CALL(ConvolutionForward, handle_.get(), alpha, input.get(), buffers[kInput],
                     weight.get(), buffers[kWeight], convolution.get(), forward_algorithm,
                     workspace, workspace_bytes, &zero, output.get(), buffers[kOutput]);
    }
    if (problem.result == kInput) {
      return GO_CALL(ConvolutionBackwardData, handle_.get(), alpha, weight.get(), buffers[kWeight],
                     output.get(), buffers[kOutput], convolution.get(), kInputAlgorithm, workspace,
                     workspace_bytes, &zero, input.get(), buffers[kInput]);
    }
    return GO_CALL(ConvolutionBackwardFilter, handle_.get(), alpha, input.get(), buffers[kInput],
                   output.get(), buffers[kOutput], convolution.get(), kWeightAlgorithm, workspace,
                   workspace_bytes, &zero, weight.get(), buffers[kWeight]);
  }

 private:
  struct Prepared {
    Convolution problem;
    Description description;
    cudnnConvolutionFwdAlgo_t forward_algorithm = kForwardAlgorithms[0];
    size_t workspace_bytes = 0;
  };

  // Asking for an algorithm's workspace fails if it does not support the problem.
  absl::Status ChooseAlgorithm(Prepared& prepared) const {
    const auto& [input, weight, output, convolution] = prepared.description;
    size_t* bytes = &prepared.workspace_bytes;
    if (prepared.problem.result == kInput) {
      return GO_CALL(GetConvolutionBackwardDataWorkspaceSize, handle_.get(), weight.get(),
                     output.get(), convolution.get(), input.get(), kInputAlgorithm, bytes);
    }
    if (prepared.problem.result == kWeight) {
      return GO_CALL(GetConvolutionBackwardFilterWorkspaceSize, handle_.get(), input.get(),
                     output.get(), convolution.get(), weight.get(), kWeightAlgorithm, bytes);
    }
    absl::Status status;
    for (const cudnnConvolutionFwdAlgo_t algorithm : kForwardAlgorithms) {
      prepared.forward_algorithm = algorithm;
      status = GO_CALL(GetConvolutionForwardWorkspaceSize, handle_.get(), input.get(), weight.get(),
                       convolution.get(), output.get(), algorithm, bytes);
      if (!absl::IsUnimplemented(status)) break;
    }
    return status;
  }

  DnnOwned<cudnnHandle_t, &Library::Destroy> handle_;
  std::vector<Prepared> prepared_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<DnnConvolutions>> OpenDnn() {
  GO_RETURN_IF_ERROR(Dnn().status());
  auto convolutions = std::make_unique<Convolutions>();
  GO_RETURN_IF_ERROR(convolutions->Open());
  return convolutions;
}

absl::StatusOr<Ints> DnnOutputShape(const Convolution& problem) {
  GO_RETURN_IF_ERROR(Dnn().status());
  GO_ASSIGN_OR_RETURN(const Description described, Describe(problem));
  std::vector<int> shape(2 + problem.spatial_rank());
  GO_RETURN_IF_ERROR(GO_CALL(GetConvolutionNdForwardOutputDim, described.convolution.get(),
                             described.input.get(), described.weight.get(),
                             static_cast<int>(shape.size()), shape.data()));
  return Ints(shape.begin(), shape.end());
}

}  // namespace graphopt::cuda

#else

namespace graphopt::cuda {

constexpr const char* kMissing = "graphopt was built without cuDNN";

absl::StatusOr<std::unique_ptr<DnnConvolutions>> OpenDnn() {
  return absl::FailedPreconditionError(kMissing);
}

absl::StatusOr<Ints> DnnOutputShape(const Convolution& /*problem*/) {
  return absl::FailedPreconditionError(kMissing);
}

}  // namespace graphopt::cuda

#endif
