#include "tests/stand_in/dnn_graphs.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "runtime/src/backends/cuda/dnn_attention.h"

namespace graphopt::stand_in {
namespace {

using Addresses = std::map<int64_t, void*>;

struct Described {
  explicit Described(const DnnRecord& tensor)
      : id(tensor.One<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID)),
        dtype(*DTypeOf(tensor.One<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE),
                       {{CUDNN_DATA_HALF, DType::kF16},
                        {CUDNN_DATA_BFLOAT16, DType::kBF16},
                        {CUDNN_DATA_FLOAT, DType::kF32},
                        {CUDNN_DATA_DOUBLE, DType::kF64},
                        {CUDNN_DATA_INT32, DType::kI32},
                        {CUDNN_DATA_BOOLEAN, DType::kBool}})),
        layout{tensor.Numbers(CUDNN_ATTR_TENSOR_DIMENSIONS),
               tensor.Numbers(CUDNN_ATTR_TENSOR_STRIDES)},
        alignment(tensor.One<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)),
        is_virtual(tensor.One<bool>(CUDNN_ATTR_TENSOR_IS_VIRTUAL)),
        by_value(tensor.One<bool>(CUDNN_ATTR_TENSOR_IS_BY_VALUE)) {}

  // Its memory, with any gaps.
  TensorType Span() const { return {dtype, {layout.SourceIndex(Product(layout.shape) - 1) + 1}}; }

  int64_t id;
  DType dtype;
  StridedView layout;
  int64_t alignment;
  bool is_virtual;
  bool by_value;
};

struct Operation {
  const DnnRecord* record;
  std::vector<Described> operands = {};
  std::optional<Described> result = {};
  int mode = -1;  // of a pointwise operation or a reduction

  bool Is(cudnnPointwiseMode_t wanted) const {
    return record->type == CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR && mode == wanted;
  }
};

// Each has its operands, and then its result. A convolution's operands are in the order of roles.
std::vector<cudnnBackendAttributeName_t> TensorsOf(cudnnBackendDescriptorType_t type) {
#define GO_NAME(name) CUDNN_ATTR_OPERATION_##name
  switch (type) {
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR:
      return {GO_NAME(CONVOLUTION_FORWARD_X), GO_NAME(CONVOLUTION_FORWARD_W),
              GO_NAME(CONVOLUTION_FORWARD_Y)};
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:
      return {GO_NAME(CONVOLUTION_BWD_DATA_W), GO_NAME(CONVOLUTION_BWD_DATA_DY),
              GO_NAME(CONVOLUTION_BWD_DATA_DX)};
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR:
      return {GO_NAME(CONVOLUTION_BWD_FILTER_X), GO_NAME(CONVOLUTION_BWD_FILTER_DY),
              GO_NAME(CONVOLUTION_BWD_FILTER_DW)};
    case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR:
      return {GO_NAME(POINTWISE_XDESC), GO_NAME(POINTWISE_BDESC), GO_NAME(POINTWISE_TDESC),
              GO_NAME(POINTWISE_YDESC)};
    case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
      return {GO_NAME(MATMUL_ADESC), GO_NAME(MATMUL_BDESC), GO_NAME(MATMUL_CDESC)};
    case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
      return {GO_NAME(REDUCTION_XDESC), GO_NAME(REDUCTION_YDESC)};
    case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR:
      return {GO_NAME(RESHAPE_XDESC), GO_NAME(RESHAPE_YDESC)};
    default: return {};
  }
#undef GO_NAME
}

absl::StatusOr<std::vector<Operation>> OperationsOf(const DnnRecord& graph) {
  std::vector<Operation> operations;
  for (const DnnRecord::Pointer& record : graph.parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS)) {
    Operation& operation = operations.emplace_back(Operation{record.get()});
    for (const cudnnBackendAttributeName_t name : TensorsOf(record->type)) {
      if (record->parts.contains(name)) operation.operands.emplace_back(record->Part(name));
    }
    if (operation.operands.empty())
      return Internal("the operation ", static_cast<int>(record->type), " is not modelled");
    operation.result = operation.operands.back();
    operation.operands.pop_back();
    if (record->type == CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR) {
      operation.mode = record->Part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR)
                           .One<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE);
    } else if (record->type == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR) {
      operation.mode = record->Part(CUDNN_ATTR_OPERATION_REDUCTION_DESC)
                           .One<cudnnReduceTensorOp_t>(CUDNN_ATTR_REDUCTION_OPERATOR);
    }
  }
  return operations;
}

struct ReadConvolution {
  Convolution problem;
  std::vector<Described> tensors;  // by role
};

absl::StatusOr<ReadConvolution> ConvolutionIn(const Operation& operation, bool tensor_cores) {
  const DnnRecord& record = *operation.record;
  ReadConvolution read{{}, operation.operands};
  auto& [problem, tensors] = read;
  // These follow one another in each of the three operations.
  int alpha = CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA;
  if (record.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR) {
    problem.result = Convolution::kInput;
    alpha = CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA;
  } else if (record.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR) {
    problem.result = Convolution::kWeight;
    alpha = CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA;
  } else if (record.type != CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR) {
    return Internal("a graph of one operation is modelled only for a convolution");
  }
  const auto name = [&](int after) {
    return static_cast<cudnnBackendAttributeName_t>(alpha + after);
  };
  tensors.insert(tensors.begin() + problem.result, *operation.result);
  problem.dtype = tensors[0].dtype;
  problem.tf32 = tensor_cores && problem.dtype == DType::kF32;
  const auto factor = [&](int after) {
    return problem.dtype == DType::kF64 ? record.One<double>(name(after))
                                        : record.One<float>(name(after));
  };
  const DnnRecord& how = record.Part(name(2));
  problem.stride = how.Numbers(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
  problem.padding = how.Numbers(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
  problem.dilation = how.Numbers(CUDNN_ATTR_CONVOLUTION_DILATIONS);
  if (factor(0) != 1 || factor(1) != 0 ||
      how.One<cudnnConvolutionMode_t>(CUDNN_ATTR_CONVOLUTION_CONV_MODE) !=
          CUDNN_CROSS_CORRELATION ||
      how.Numbers(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS) != problem.padding) {
    return Internal("expected a plain cross-correlation that is padded alike on both sides");
  }
  for (const Convolution::Role role : Convolution::kRoles) {
    problem.shapes[role] = tensors[role].layout.shape;
    if (tensors[role].layout == StridedView::Dense(problem.shapes[role])) continue;
    (role == Convolution::kWeight ? problem.weight_channels_last : problem.images_channels_last) =
        true;
  }
  problem.groups = problem.shapes[Convolution::kInput][1] / problem.shapes[Convolution::kWeight][1];
  for (const Convolution::Role role : Convolution::kRoles) {
    if (tensors[role].layout != problem.layout(role) || tensors[role].dtype != problem.dtype)
      return Internal("expected dense tensors of one type, with the channels first or last");
  }
  return read;
}

// cuDNN's own matcher has found the graph to be attention. So each tensor in memory has its role by
// where it is first named.
absl::StatusOr<Attention> AttentionIn(const std::vector<Operation>& operations) {
  using enum Attention::Role;
  Attention problem{.backward = operations[0].Is(CUDNN_POINTWISE_MUL)};
  std::vector<Described> stored;
  int shifts = 0;
  for (const Operation& operation : operations) {
    for (const Described& tensor : operation.operands) {
      if (tensor.is_virtual || tensor.by_value ||
          std::ranges::count(stored, tensor.id, &Described::id) > 0)
        continue;
      stored.push_back(tensor);
      if (operation.Is(CUDNN_POINTWISE_ADD)) problem.mask = tensor.dtype;
    }
    if (!operation.result->is_virtual) stored.push_back(*operation.result);
    if (operation.Is(CUDNN_POINTWISE_ADD) && !operation.result->is_virtual)
      problem.gives_sums = true;
    if (operation.Is(CUDNN_POINTWISE_GEN_INDEX)) {
      problem.lead = 0;
    } else if (operation.result->dtype == DType::kI32) {
      ++shifts;
    }
  }
  std::vector roles = {kQuery, kKey, kMask, kSums, kValue, kOutput};
  if (problem.backward) {
    // The third is the mean of each query's gradient, which is no tensor of the step's.
    stored.erase(stored.begin() + 2);
    roles = {kOutputGrad, kOutput,    kQuery, kKey,     kMask,
             kSums,       kValueGrad, kValue, kKeyGrad, kQueryGrad};
  }
  std::erase_if(roles, [&](Attention::Role role) { return !problem.Has(role); });
  if (roles.size() != stored.size()) return Internal("this form of attention is not modelled");
  for (size_t i = 0; i < roles.size(); ++i) {
    StridedView layout = stored[i].layout;
    if (roles[i] == kKey || (roles[i] == kValue && problem.backward))
      layout = layout.Permuted({0, 1, 3, 2});
    for (int dim = 0; dim < 4; ++dim) {
      problem.layouts[roles[i]].strides[dim] =
          roles[i] == kMask && layout.shape[dim] == 1 ? 0 : layout.strides[dim];
    }
    const Ints& shape = layout.shape;
    if (roles[i] == kQuery) {
      problem.dtype = stored[i].dtype;
      std::tie(problem.batch, problem.heads, problem.queries, problem.width) =
          std::tie(shape[0], shape[1], shape[2], shape[3]);
    } else if (roles[i] == kValue) {
      std::tie(problem.kv_heads, problem.keys, problem.value_width) =
          std::tie(shape[1], shape[2], shape[3]);
    }
  }
  // How far a diagonal is shifted comes only with a call.
  if (shifts > 0) problem.lead = shifts == 2 ? problem.keys - problem.queries : problem.keys;
  return problem;
}

// Computes in f64, and rounds each result to its declared type.
class GraphInterpreter {
 public:
  GraphInterpreter(Gpu& gpu, const Addresses& addresses, std::map<int64_t, Tensor> numbers)
      : gpu_(gpu), addresses_(addresses), memory_(std::move(numbers)) {}

  absl::Status Run(const std::vector<Operation>& operations) {
    for (const Operation& operation : operations) {
      const Described& result = *operation.result;
      std::vector<Values> operands;
      for (const Described& operand : operation.operands) {
        GO_ASSIGN_OR_RETURN(operands.emplace_back(), Read(operand));
      }
      Values values{result.layout.shape, std::vector<double>(Product(result.layout.shape))};
      switch (operation.record->type) {
        case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
          Multiply(operands[0], operands[1], values);
          break;
        case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
          GO_RETURN_IF_ERROR(Reduce(operation.mode, operands[0], values));
          break;
        case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR:
          values = Gathered(memory_.at(operation.operands[0].id), result.layout);
          break;
        default: GO_RETURN_IF_ERROR(Apply(operation, operands, values));
      }
      GO_RETURN_IF_ERROR(Write(result, values));
    }
    return absl::OkStatus();
  }

 private:
  struct Values {
    Ints shape;
    std::vector<double> elements;
  };

  static Values Gathered(const Tensor& memory, const StridedView& layout) {
    Values values{layout.shape, std::vector<double>(Product(layout.shape))};
    for (int64_t i = 0; i < std::ssize(values.elements); ++i)
      values.elements[i] = memory.GetFloat(layout.SourceIndex(i));
    return values;
  }

  absl::Status Load(const Described& tensor) {
    const TensorType span = tensor.Span();
    if (tensor.is_virtual) {
      memory_[tensor.id] = Tensor(span);
      return absl::OkStatus();
    }
    auto* const address = static_cast<std::byte*>(addresses_.at(tensor.id));
    if (!gpu_.device.Holds(address, span.size_bytes()))
      return Internal("a tensor of cuDNN's reaches outside device memory");
    memory_[tensor.id] = Tensor::Borrowing(span, {std::shared_ptr<void>(), address});
    return absl::OkStatus();
  }

  absl::StatusOr<Values> Read(const Described& tensor) {
    if (!memory_.contains(tensor.id)) {
      if (tensor.is_virtual) return Internal("a virtual tensor is read before it is written");
      GO_RETURN_IF_ERROR(Load(tensor));
    }
    return Gathered(memory_.at(tensor.id), tensor.layout);
  }

  absl::Status Write(const Described& tensor, const Values& values) {
    if (tensor.layout.MayOverlap()) return Internal("a result of cuDNN's overlaps itself");
    GO_RETURN_IF_ERROR(Load(tensor));
    Tensor& memory = memory_.at(tensor.id);
    for (int64_t i = 0; i < std::ssize(values.elements); ++i)
      memory.SetFloat(tensor.layout.SourceIndex(i), values.elements[i]);
    return absl::OkStatus();
  }

  // For each element of `large`, the one of `small` that belongs to it. In a dim where that has
  // fewer, as the heads of keys are, each stands for a run of neighbours.
  static int64_t Counterpart(int64_t index, const Ints& large, const Ints& small) {
    int64_t place = 0;
    int64_t step = 1;
    for (int64_t back = 1; back <= std::ssize(small); ++back) {
      const int64_t size = large.end()[-back];
      place += index % size / (size / small.end()[-back]) * step;
      index /= size;
      step *= small.end()[-back];
    }
    return place;
  }

  static void Multiply(const Values& a, const Values& b, Values& result) {
    const auto outer = [](const Values& values) { return Ints{values.shape[0], values.shape[1]}; };
    const int64_t rows = a.shape[2];
    const int64_t inner = a.shape[3];
    const int64_t columns = b.shape[3];
    for (int64_t item = 0; item < Product(outer(result)); ++item) {
      const double* left = &a.elements[Counterpart(item, outer(result), outer(a)) * rows * inner];
      const double* right =
          &b.elements[Counterpart(item, outer(result), outer(b)) * inner * columns];
      for (int64_t i = 0; i < rows * inner; ++i) {
        double* sums = &result.elements[(item * rows + i / inner) * columns];
        for (int64_t j = 0; j < columns; ++j) sums[j] += left[i] * right[i % inner * columns + j];
      }
    }
  }

  absl::Status Reduce(int mode, const Values& operand, Values& result) const {
    if (mode != CUDNN_REDUCE_TENSOR_ADD && mode != CUDNN_REDUCE_TENSOR_MAX)
      return Internal("the reduction ", mode, " is not modelled");
    const bool adds = mode == CUDNN_REDUCE_TENSOR_ADD;
    // The fused engines do not shift a row of -inf by its maximum.
    const double least = gpu_.masked_rows_nan ? -HUGE_VAL : -Info(DType::kF32).max_finite;
    std::ranges::fill(result.elements, adds ? 0 : least);
    for (int64_t i = 0; i < std::ssize(operand.elements); ++i) {
      double& total = result.elements[Counterpart(i, operand.shape, result.shape)];
      total = adds ? total + operand.elements[i] : std::max(total, operand.elements[i]);
    }
    return absl::OkStatus();
  }

  static absl::Status Apply(const Operation& operation, const std::vector<Values>& operands,
                            Values& result) {
    const auto axis = operation.record->Part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR)
                          .One<int64_t>(CUDNN_ATTR_POINTWISE_AXIS);
    StridedView position{result.shape, Ints(result.shape.size())};
    position.strides[axis] = 1;
    for (int64_t i = 0; i < std::ssize(result.elements); ++i) {
      std::array<double, 3> in = {};
      for (size_t k = 0; k < operands.size(); ++k) {
        const auto& [shape, elements] = operands[k];
        in[k] = elements[elements.size() == result.elements.size()
                             ? i
                             : Counterpart(i, result.shape, shape)];
      }
      const auto [x, b, t] = in;
      double& y = result.elements[i];
      switch (operation.mode) {
        case CUDNN_POINTWISE_ADD: y = x + b; break;
        case CUDNN_POINTWISE_SUB: y = x - b; break;
        case CUDNN_POINTWISE_MUL: y = x * b; break;
        // Nor do they divide its weights by their sum of 0.
        case CUDNN_POINTWISE_DIV: y = b == 0 ? x : x / b; break;
        case CUDNN_POINTWISE_EXP: y = std::exp(x); break;
        case CUDNN_POINTWISE_LOG: y = std::log(x); break;
        case CUDNN_POINTWISE_CMP_GE: y = x >= b ? 1 : 0; break;
        case CUDNN_POINTWISE_BINARY_SELECT: y = t != 0 ? x : b; break;
        case CUDNN_POINTWISE_GEN_INDEX: y = static_cast<double>(position.SourceIndex(i)); break;
        default: return Internal("the pointwise mode ", operation.mode, " is not modelled");
      }
    }
    return absl::OkStatus();
  }

  Gpu& gpu_;
  const Addresses& addresses_;
  std::map<int64_t, Tensor> memory_;  // by id
};

}  // namespace

absl::StatusOr<std::string> CheckDnnGraph(const Gpu& gpu, const DnnRecord& graph,
                                          bool tensor_cores) {
  GO_ASSIGN_OR_RETURN(const std::vector<Operation> operations, OperationsOf(graph));
  if (operations.size() == 1) {
    GO_ASSIGN_OR_RETURN(const ReadConvolution read, ConvolutionIn(operations[0], tensor_cores));
    GO_RETURN_IF_ERROR(gpu.device.Accepts(read.problem));
    return cuda::ProblemText(read.problem);
  }
  GO_ASSIGN_OR_RETURN(const Attention problem, AttentionIn(operations));
  GO_RETURN_IF_ERROR(gpu.device.Accepts(problem));
  return cuda::ProblemText(problem);
}

absl::StatusOr<EmuStreams::Work> BindDnnGraph(Gpu& gpu, const DnnRecord::Pointer& graph,
                                              const Addresses& addresses, bool tensor_cores) {
  GO_ASSIGN_OR_RETURN(const std::vector<Operation> operations, OperationsOf(*graph));
  std::map<int64_t, Tensor> numbers;
  std::set<int64_t> bound;
  for (Operation operation : operations) {
    operation.operands.push_back(*operation.result);
    for (const Described& tensor : operation.operands) {
      if (tensor.is_virtual) continue;
      const auto address = addresses.find(tensor.id);
      if (address == addresses.end()) return Invalid("tensor ", tensor.id, " has no address");
      bound.insert(tensor.id);
      if (tensor.by_value) {
        Tensor& number = numbers[tensor.id] = Tensor(tensor.Span());
        std::memcpy(number.data(), address->second, number.bytes().size());
      } else if (reinterpret_cast<uintptr_t>(address->second) % tensor.alignment != 0) {
        return Invalid("tensor ", tensor.id, " is less aligned than declared");
      }
    }
  }
  if (bound.size() != addresses.size()) return Invalid("an address belongs to no tensor");
  if (operations.size() == 1) {
    GO_ASSIGN_OR_RETURN(const ReadConvolution read, ConvolutionIn(operations[0], tensor_cores));
    std::vector<void*> buffers;
    buffers.reserve(read.tensors.size());
    for (const Described& tensor : read.tensors) buffers.push_back(addresses.at(tensor.id));
    return EmuStreams::Work(
        [&gpu, read, buffers] { return gpu.device.Convolve(read.problem, buffers); });
  }
  // The operations point into the graph.
  return EmuStreams::Work([&gpu, graph, operations, addresses, numbers] {
    return gpu.device.options().dry ? absl::OkStatus()
                                    : GraphInterpreter(gpu, addresses, numbers).Run(operations);
  });
}

}  // namespace graphopt::stand_in
