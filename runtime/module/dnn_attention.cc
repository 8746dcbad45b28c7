// Attention as the graphs that cuDNN's fused engines recognize. They match these operations in this
// order and with these types, so an equal formula that is spelled otherwise may find no engine.
#include <cmath>
#include <optional>
#include <utility>

#include "runtime/module/dnn_graph.h"

namespace graphopt::cuda {
namespace {

StridedView Swapped(const StridedView& layout) { return layout.Permuted({0, 1, 3, 2}); }

class AttentionWriter {
 public:
  AttentionWriter(const Attention& problem, DnnGraph& graph) : problem_(problem), graph_(graph) {}

  void WriteForward() {
    const DnnTensor scores = Causal(Scores(Operand(Attention::kQuery), Keys()));
    const DnnTensor top = Reduce(CUDNN_REDUCE_TENSOR_MAX, scores, Value(by_query_));
    const DnnTensor weights =
        Apply(CUDNN_POINTWISE_EXP, {Apply(CUDNN_POINTWISE_SUB, {scores, top})});
    const DnnTensor sum = Reduce(CUDNN_REDUCE_TENSOR_ADD, weights, Value(by_query_));
    // The engines want the sums even if they go nowhere.
    Apply(CUDNN_POINTWISE_ADD, {top, Apply(CUDNN_POINTWISE_LOG, {sum})},
          problem_.gives_sums ? Operand(Attention::kSums) : Value(by_query_));
    const DnnTensor shares =
        Apply(CUDNN_POINTWISE_DIV, {weights, sum}, Value(by_score_, problem_.dtype));
    const DnnTensor values = Operand(Attention::kValue);
    Multiply(shares, values, Operand(Attention::kOutput));
  }

  // The queries' gradient is a product that goes straight to its result. That asks for the engines'
  // deterministic form, which keeps the scores' gradient in the workspace. The other form adds into
  // an f32 tensor with atomics, and carries no note that says so.
  void WriteBackward() {
    const DnnTensor queries = Operand(Attention::kQuery);
    const DnnTensor keys = Keys();
    const DnnTensor grad = Operand(Attention::kOutputGrad);
    const DnnTensor pulls = Apply(CUDNN_POINTWISE_MUL, {grad, Operand(Attention::kOutput)});
    const DnnTensor total = Reduce(CUDNN_REDUCE_TENSOR_ADD, pulls, Value(by_query_));
    const DnnTensor kept_share = graph_.Number(DType::kF32, 1);
    const DnnTensor mean =
        Apply(CUDNN_POINTWISE_MUL, {total, kept_share}, graph_.Scratch(DType::kF32, by_query_));

    const DnnTensor shifted =
        Apply(CUDNN_POINTWISE_SUB, {Scores(queries, keys), Operand(Attention::kSums)});
    const DnnTensor shares = Apply(CUDNN_POINTWISE_EXP, {Causal(shifted)});
    AddUpOverQueries(shares, grad, Attention::kValueGrad);

    const DnnTensor values = Operand(Attention::kValue, true);
    const DnnTensor of_shares = Multiply(grad, values, Value(by_score_));
    const DnnTensor of_scores =
        Apply(CUDNN_POINTWISE_MUL, {Apply(CUDNN_POINTWISE_SUB, {of_shares, mean}), shares});
    const DnnTensor of_products = Apply(CUDNN_POINTWISE_MUL, {of_scores, scale_});
    AddUpOverQueries(of_products, queries, Attention::kKeyGrad);
    const DnnTensor keys_by_row = Transpose(keys);
    Multiply(of_products, keys_by_row, Operand(Attention::kQueryGrad));
  }

 private:
  DnnTensor Operand(Attention::Role role, bool swapped = false) {
    const StridedView layout = DnnLayoutOf(problem_, role);
    return graph_.Buffer(problem_.buffer(role), problem_.DTypeOf(role),
                         swapped ? Swapped(layout) : layout);
  }
  DnnTensor Keys() { return Operand(Attention::kKey, true); }
  DnnTensor Value(const Ints& shape, DType dtype = DType::kF32) {
    return graph_.Virtual(dtype, StridedView::Dense(shape));
  }

  DnnTensor Pointwise(std::vector<DnnAttribute> settings, const std::vector<DnnTensor>& operands,
                      DnnTensor result) {
    constexpr std::array kOperands = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                      CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                      CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
    settings = {{CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR,
                 graph_.Describe(CUDNN_BACKEND_POINTWISE_DESCRIPTOR, settings)},
                {CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result.descriptor}};
    for (size_t i = 0; i < operands.size(); ++i)
      settings.emplace_back(kOperands[i], operands[i].descriptor);
    graph_.AddOperation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, settings);
    return result;
  }

  static std::vector<DnnAttribute> Settings(cudnnPointwiseMode_t mode, DType compute) {
    return {{CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode},
            {CUDNN_ATTR_POINTWISE_MATH_PREC, DnnTypeOf(compute)}};
  }

  DnnTensor Apply(cudnnPointwiseMode_t mode, const std::vector<DnnTensor>& operands,
                  const std::optional<DnnTensor>& result = {}) {
    return Pointwise(Settings(mode, DType::kF32), operands,
                     result ? *result : Value(operands[0].layout.shape));
  }

  DnnTensor Compute(cudnnPointwiseMode_t mode, const std::vector<DnnTensor>& operands,
                    DType dtype) {
    return Pointwise(Settings(mode, dtype), operands, Value(by_score_, dtype));
  }

  DnnTensor Positions(const DnnTensor& scores, int64_t dim) {
    std::vector<DnnAttribute> settings = Settings(CUDNN_POINTWISE_GEN_INDEX, DType::kF32);
    settings.emplace_back(CUDNN_ATTR_POINTWISE_AXIS, Ints{dim});
    return Pointwise(std::move(settings), {scores}, Value(by_score_, DType::kI32));
  }

  DnnTensor Reduce(cudnnReduceTensorOp_t how, const DnnTensor& operand, DnnTensor result) {
    graph_.AddOperation(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR,
                        {{CUDNN_ATTR_OPERATION_REDUCTION_DESC,
                          graph_.Describe(CUDNN_BACKEND_REDUCTION_DESCRIPTOR,
                                          {{CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_DATA_FLOAT},
                                           {CUDNN_ATTR_REDUCTION_OPERATOR,
                                            CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, how}})},
                         {CUDNN_ATTR_OPERATION_REDUCTION_XDESC, operand.descriptor},
                         {CUDNN_ATTR_OPERATION_REDUCTION_YDESC, result.descriptor}});
    return result;
  }

  DnnTensor Multiply(const DnnTensor& a, const DnnTensor& b, DnnTensor result) {
    graph_.AddOperation(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR,
                        {{CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.descriptor},
                         {CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.descriptor},
                         {CUDNN_ATTR_OPERATION_MATMUL_CDESC, result.descriptor},
                         {CUDNN_ATTR_OPERATION_MATMUL_DESC,
                          graph_.Describe(CUDNN_BACKEND_MATMUL_DESCRIPTOR,
                                          {{CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_DATA_FLOAT}})}});
    return result;
  }

  // A reshape gives the same memory other sizes and strides.
  DnnTensor Transpose(const DnnTensor& operand) {
    DnnTensor result = graph_.Virtual(problem_.dtype, Swapped(operand.layout));
    graph_.AddOperation(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR,
                        {{CUDNN_ATTR_OPERATION_RESHAPE_XDESC, operand.descriptor},
                         {CUDNN_ATTR_OPERATION_RESHAPE_YDESC, result.descriptor}});
    return result;
  }

  DnnTensor Scores(const DnnTensor& queries, const DnnTensor& keys) {
    DnnTensor scores =
        Apply(CUDNN_POINTWISE_MUL, {Multiply(queries, keys, Value(by_score_)), scale_});
    if (problem_.mask) scores = Apply(CUDNN_POINTWISE_ADD, {scores, Operand(Attention::kMask)});
    return scores;
  }

  // The engines skip the hidden blocks of a mask that has one of these forms.
  DnnTensor Causal(const DnnTensor& scores) {
    if (!problem_.lead) return scores;
    DnnTensor last_seen = Positions(scores, 2);
    const DnnTensor key = Positions(scores, 3);
    const auto move = [&](cudnnPointwiseMode_t mode, int64_t by) {
      const DnnTensor number = graph_.Number(DType::kI32, static_cast<double>(by));
      last_seen = Compute(mode, {last_seen, number}, DType::kI32);
    };
    if (const Diagonal diagonal = DiagonalOf(problem_); diagonal == Diagonal::kBottomRight) {
      move(CUDNN_POINTWISE_ADD, problem_.keys);
      move(CUDNN_POINTWISE_SUB, problem_.queries);
    } else if (diagonal == Diagonal::kShifted) {
      move(CUDNN_POINTWISE_ADD, *problem_.lead);
    }
    const DnnTensor seen = Compute(CUDNN_POINTWISE_CMP_GE, {last_seen, key}, DType::kBool);
    return Apply(CUDNN_POINTWISE_BINARY_SELECT,
                 {scores, graph_.Number(DType::kF32, -HUGE_VAL), seen});
  }

  // A key's or a value's gradient, also summed over the heads that share it.
  void AddUpOverQueries(const DnnTensor& by_score, const DnnTensor& rows, Attention::Role role) {
    const DnnTensor by_key = Transpose(by_score);
    const DnnTensor result = Operand(role);
    if (problem_.heads == problem_.kv_heads) {
      Multiply(by_key, rows, result);
      return;
    }
    Ints by_head = result.layout.shape;
    by_head[1] = problem_.heads;
    Reduce(CUDNN_REDUCE_TENSOR_ADD, Multiply(by_key, rows, Value(by_head, problem_.dtype)), result);
  }

  const Attention& problem_;
  DnnGraph& graph_;
  const Ints by_score_ = {problem_.batch, problem_.heads, problem_.queries, problem_.keys};
  const Ints by_query_ = {problem_.batch, problem_.heads, problem_.queries, 1};
  const DnnTensor scale_ = graph_.Number(DType::kF32, problem_.scale);
};

}  // namespace

absl::StatusOr<std::shared_ptr<DnnGraph>> WriteGraph(const Attention& problem,
                                                     cudnnHandle_t handle) {
  auto graph = std::make_shared<DnnGraph>();
  AttentionWriter writer(problem, *graph);
  problem.backward ? writer.WriteBackward() : writer.WriteForward();
  constexpr std::array kShunned = {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC};
  GO_RETURN_IF_ERROR(graph->ChooseEngine(handle, kShunned, INT64_MAX));
  return graph;
}

// A single query has engines of its own. Each item of the batch has a mask of one value.
Attention MaskTrialFor(const Attention& problem) {
  Attention trial{.dtype = problem.dtype,
                  .batch = 3,
                  .queries = problem.queries == 1 ? 1 : 128,
                  .keys = 128,
                  .width = problem.width,
                  .value_width = problem.value_width,
                  .mask = problem.mask,
                  .gives_sums = true};
  for (const Attention::Role role : Attention::kRoles) {
    const Attention::Dims shape = trial.ShapeOf(role);
    std::ranges::copy(StridedView::Dense({shape.begin(), shape.end()}).strides,
                      trial.layouts[role].strides.begin());
  }
  return trial;
}

absl::Status RunMaskTrial(const Attention& trial, cudnnHandle_t handle, cudaStream_t stream) {
  GO_ASSIGN_OR_RETURN(const std::shared_ptr<DnnGraph> graph, WriteGraph(trial, handle));
  GO_RETURN_IF_ERROR(graph->Compile());
  const std::array masks = {0.0, -HUGE_VAL, -Info(*trial.mask).max_finite};
  std::vector<Tensor> tensors;
  std::vector<DeviceMemory> memory;
  std::vector<void*> buffers;
  const auto allocate = [&](int64_t size_bytes) -> absl::Status {
    GO_ASSIGN_OR_RETURN(memory.emplace_back(), AllocateOnDevice(size_bytes));
    buffers.push_back(memory.back().get());
    return absl::OkStatus();
  };
  for (const Attention::Role role : Attention::kRoles) {
    if (!trial.Has(role)) continue;
    const Attention::Dims shape = trial.ShapeOf(role);
    Tensor& tensor =
        tensors.emplace_back(TensorType{trial.DTypeOf(role), {shape.begin(), shape.end()}});
    // Queries and keys are 0 and values are 1. The results start as what no right one is.
    const double fill = role == Attention::kValue ? 1 : trial.Writes(role) ? 2 : 0;
    for (int64_t i = 0, count = tensor.numel(); i < count; ++i)
      tensor.SetFloat(i, role == Attention::kMask ? masks[i * trial.batch / count] : fill);
    GO_RETURN_IF_ERROR(allocate(tensor.type().size_bytes()));
    GO_RETURN_IF_ERROR(Check(cudaMemcpyAsync(buffers.back(), tensor.data(), tensor.bytes().size(),
                                             cudaMemcpyHostToDevice, stream),
                             "cudaMemcpyAsync"));
  }
  GO_RETURN_IF_ERROR(allocate(graph->workspace_bytes()));
  GO_RETURN_IF_ERROR(graph->Run(buffers, stream));
  for (const Attention::Role role : {Attention::kOutput, Attention::kSums}) {
    Tensor& tensor = tensors[trial.buffer(role)];
    GO_RETURN_IF_ERROR(Check(cudaMemcpyAsync(tensor.data(), buffers[trial.buffer(role)],
                                             tensor.bytes().size(), cudaMemcpyDeviceToHost, stream),
                             "cudaMemcpyAsync"));
  }
  GO_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream), "cudaStreamSynchronize"));

  const auto first_of = [&](Attention::Role role, int64_t item) {
    const Tensor& tensor = tensors[trial.buffer(role)];
    return tensor.GetFloat(item * tensor.numel() / trial.batch);
  };
  const double hidden_sum = first_of(Attention::kSums, 1);
  // The lowest finite mask may overflow. A NaN then shows, as in PyTorch, and a zero would not.
  const double lowest = first_of(Attention::kOutput, 2);
  if (first_of(Attention::kOutput, 0) == 1 && first_of(Attention::kOutput, 1) == 0 &&
      (hidden_sum == 0 || hidden_sum == -HUGE_VAL) && (lowest == 1 || std::isnan(lowest))) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(Cat(kMaskedRowsDiffer));
}

}  // namespace graphopt::cuda
