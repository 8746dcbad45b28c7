// The reference device's plans, which store every value and fuse nothing.
#include <algorithm>
#include <utility>

#include "ir/internal/ops/opaque.h"
#include "runtime/internal/interface.h"
#include "runtime/internal/plan_limits.h"
#include "runtime/src/backends/reference/reference.h"
#include "runtime/src/plan/memory.h"

namespace graphopt::reference {
namespace {

// What the steps of one plan share.
struct Evaluation {
  // The buffers are the node's operands and then its results.
  absl::Status Run(NodeId node, std::span<void* const> buffers) {
    const int num_operands = graph.num_operands(node);
    for (int i = 0; i < num_operands; ++i) {
      const TensorType& type = graph.type(graph.operand(node, i));
      const std::shared_ptr<std::byte> memory(std::shared_ptr<void>(),
                                              static_cast<std::byte*>(buffers[i]));
      values[graph.operand(node, i).index] =
          type.numel() == 0 ? Tensor(type) : Tensor::Borrowing(type, memory);
    }
    GO_RETURN_IF_ERROR(EvaluateNode(graph, node, values, narrow_fp8_sums));
    for (int i = 0; i < graph.num_results(node); ++i) {
      const Tensor result = std::exchange(values[graph.result(node, i).index], {});
      std::ranges::copy(result.bytes(), static_cast<std::byte*>(buffers[num_operands + i]));
    }
    return absl::OkStatus();
  }

  Graph graph;
  bool narrow_fp8_sums;
  std::vector<Tensor> values = std::vector<Tensor>(graph.value_id_limit());
};

class NodePlanner {
 public:
  explicit NodePlanner(std::shared_ptr<Evaluation> evaluation)
      : evaluation_(std::move(evaluation)),
        graph_(evaluation_->graph),
        buffer_of_(graph_.value_id_limit()) {}

  Plan Run(bool borrows) {
    for (const Input& input : graph_.inputs()) {
      const Buffer::Kind kind = !input.value                    ? Buffer::Kind::kUnused
                                : graph_.IsWritten(input.value) ? Buffer::Kind::kState
                                : input.data                    ? Buffer::Kind::kWeight
                                                                : Buffer::Kind::kSupplied;
      const auto position = static_cast<int>(plan_.buffers.size());
      plan_.buffers.push_back(
          {kind, input.value ? graph_.type(input.value).size_bytes() : 0, position});
      if (input.value) buffer_of_[input.value.index] = position;
    }
    for (const NodeId node : graph_.nodes()) AddStep(node);
    const Interface interface(graph_, !borrows);
    for (const auto& [name, value, written_to] : interface.results) {
      const auto kind = written_to < 0 ? Buffer::Kind::kResult : Buffer::Kind::kTemporary;
      plan_.results.push_back({Copied(value, kind), graph_.type(value)});
    }
    // Every input is read before any is written.
    for (size_t i = 0; i < plan_.results.size(); ++i) {
      if (const int input = interface.results[i].written_to; input >= 0)
        AddCopy(std::exchange(plan_.results[i].buffer, input), input);
    }
    return std::move(plan_);
  }

 private:
  int NewBuffer(ValueId value, Buffer::Kind kind) {
    plan_.buffers.push_back({kind, graph_.type(value).size_bytes()});
    return static_cast<int>(plan_.buffers.size()) - 1;
  }

  void AddCopy(int from, int to) {
    Step& step = plan_.steps.emplace_back(Step{{}, {from, to}, {to}, "copy"});
    step.start = [size_bytes = plan_.buffers[from].size_bytes](std::span<void* const> buffers) {
      std::copy_n(static_cast<const std::byte*>(buffers[0]), size_bytes,
                  static_cast<std::byte*>(buffers[1]));
      return absl::OkStatus();
    };
  }

  int Copied(ValueId value, Buffer::Kind kind) {
    const int buffer = NewBuffer(value, kind);
    AddCopy(buffer_of_[value.index], buffer);
    return buffer;
  }

  void AddStep(NodeId node) {
    const bool on_host = OpOf(graph_, node) == Op::kOpaque;
    const int num_operands = graph_.num_operands(node);
    Step step{{}, {}, {}, TargetOf(graph_, node)};
    for (int i = 0; i < num_operands; ++i) {
      const ValueId operand = graph_.operand(node, i);
      step.buffers.push_back(on_host ? Copied(operand, Buffer::Kind::kResult)
                                     : buffer_of_[operand.index]);
      step.traffic.bytes_read += graph_.type(operand).size_bytes();
    }
    for (int i = 0; i < graph_.num_results(node) - (on_host ? num_operands : 0); ++i) {
      const ValueId result = graph_.result(node, i);
      buffer_of_[result.index] =
          NewBuffer(result, on_host ? Buffer::Kind::kGiven : Buffer::Kind::kTemporary);
      step.buffers.push_back(step.written.emplace_back(buffer_of_[result.index]));
      step.traffic.bytes_written += graph_.type(result).size_bytes();
    }
    step.kind = on_host ? "host" : IsView(OpOf(graph_, node)) ? "copy" : "kernel";
    if (on_host) {
      step.work = HostCall{num_host_calls_++, num_operands};
    } else {
      step.start = std::bind_front(&Evaluation::Run, evaluation_, node);
    }
    plan_.steps.push_back(std::move(step));
  }

  const std::shared_ptr<Evaluation> evaluation_;
  const Graph& graph_;
  std::vector<int> buffer_of_;  // by value
  Plan plan_;
  int num_host_calls_ = 0;
};

}  // namespace

absl::StatusOr<Plan> PlanNodes(Graph graph, bool borrows, bool narrow_fp8_sums) {
  Plan plan =
      NodePlanner(std::make_shared<Evaluation>(Evaluation{std::move(graph), narrow_fp8_sums}))
          .Run(borrows);
  for (const Buffer& buffer : plan.buffers) GO_RETURN_IF_ERROR(CheckStoredBytes(buffer.size_bytes));
  PlanMemory(plan, borrows);
  return plan;
}

}  // namespace graphopt::reference
