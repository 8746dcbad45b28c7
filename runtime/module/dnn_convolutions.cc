// A convolution or one of its gradients as a graph of one operation.
#include "runtime/module/dnn_graph.h"

namespace graphopt::cuda {
namespace {

// cuDNN's names in one of its three operations.
struct ConvolutionNames {
  cudnnBackendDescriptorType_t operation;
  std::array<cudnnBackendAttributeName_t, 3> tensors;  // by role
  cudnnBackendAttributeName_t convolution;
  cudnnBackendAttributeName_t alpha;
  cudnnBackendAttributeName_t beta;
};

#define GO_NAMES(operation, kind, input, weight, output)          \
  ConvolutionNames {                                              \
    CUDNN_BACKEND_OPERATION_CONVOLUTION_##operation##_DESCRIPTOR, \
        {CUDNN_ATTR_OPERATION_CONVOLUTION_##kind##_##input,       \
         CUDNN_ATTR_OPERATION_CONVOLUTION_##kind##_##weight,      \
         CUDNN_ATTR_OPERATION_CONVOLUTION_##kind##_##output},     \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##kind##_CONV_DESC,      \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##kind##_ALPHA,          \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##kind##_BETA            \
  }
// By the role of the result.
constexpr std::array kConvolutionNames = {GO_NAMES(BACKWARD_DATA, BWD_DATA, DX, W, DY),
                                          GO_NAMES(BACKWARD_FILTER, BWD_FILTER, X, DW, DY),
                                          GO_NAMES(FORWARD, FORWARD, X, W, Y)};
#undef GO_NAMES

// Enough to transpose and pad each tensor, but not to write out every window of a large image.
int64_t MostWorkspaceBytes(const Convolution& problem) {
  const Traffic traffic = LeastTraffic(problem);
  return (int64_t{256} << 20) + 4 * (traffic.bytes_read + traffic.bytes_written);
}

}  // namespace

absl::StatusOr<std::shared_ptr<DnnGraph>> WriteGraph(const Convolution& problem,
                                                     cudnnHandle_t handle) {
  auto graph = std::make_shared<DnnGraph>();
  const bool wide = problem.dtype == DType::kF64;
  const ConvolutionNames& names = kConvolutionNames[problem.result];
  const auto factor = [&](cudnnBackendAttributeName_t name, float value) {
    return wide ? DnnAttribute(name, CUDNN_TYPE_DOUBLE, double{value})
                : DnnAttribute(name, CUDNN_TYPE_FLOAT, value);
  };
  // The groups follow from the channels of the input and of the weight.
  std::vector<DnnAttribute> attributes = {
      {names.convolution,
       graph->Describe(
           CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
           {{CUDNN_ATTR_CONVOLUTION_COMP_TYPE, wide ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT},
            {CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE,
             CUDNN_CROSS_CORRELATION},
            {CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Ints{problem.spatial_rank()}},
            {CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, problem.padding},
            {CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, problem.padding},
            {CUDNN_ATTR_CONVOLUTION_DILATIONS, problem.dilation},
            {CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, problem.stride}})}};
  for (const Convolution::Role role : Convolution::kRoles) {
    attributes.emplace_back(names.tensors[role],
                            graph->Buffer(role, problem.dtype, problem.layout(role)).descriptor);
  }
  attributes.insert(attributes.end(), {factor(names.alpha, 1), factor(names.beta, 0)});
  graph->AddOperation(names.operation, attributes);

  // The FFT and Winograd's method are less accurate than plain sums, and spread a NaN.
  std::vector shunned = {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
                         CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
                         CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
                         CUDNN_NUMERICAL_NOTE_FFT,
                         CUDNN_NUMERICAL_NOTE_WINOGRAD,
                         CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4,
                         CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6,
                         CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13};
  if (problem.dtype == DType::kF32 && !problem.tf32)
    shunned.push_back(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
  GO_RETURN_IF_ERROR(graph->ChooseEngine(handle, shunned, MostWorkspaceBytes(problem)));
  return graph;
}

}  // namespace graphopt::cuda
