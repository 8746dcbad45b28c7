// The audit of a graph that graphopt runs itself. What the auditor must see becomes an output.
#include <utility>

#include "ir/internal/ops/conds.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/support/status.h"
#include "patterns/internal/driver.h"
#include "runtime/internal/audit.h"

namespace graphopt {
namespace {

class TappedGraph {
 public:
  explicit TappedGraph(const Graph& graph) : graph_(graph), num_outputs_(graph.outputs().size()) {}

  const Graph& graph() const { return graph_; }

  void Tap(ValueId value) {
    if (FixedData(value) || !taps_.try_emplace(value, num_outputs_).second) return;
    graph_.AddOutput({value});
    ++num_outputs_;
  }

  Tensor Read(ValueId value, const TensorMap& results) const {
    return taps_.contains(value) ? results.at(Cat("output_", taps_.at(value))) : FixedData(value);
  }

  absl::Status TapRanges() {
    // The branch of a cond that is not taken may hold anything, and must not fail the run.
    std::vector<NodeId> nodes = graph_.nodes();
    const std::vector<bool> conditional = ConditionalNodes(graph_);
    std::erase_if(nodes, [&](NodeId node) { return conditional[node.index]; });
    for (const Input& input : graph_.inputs()) {
      const std::string& name = input.target.empty() ? input.name : input.target;
      if (input.value)
        GO_RETURN_IF_ERROR(TapRange(input.value, {.name = name, .source = "", .is_input = true}));
    }
    for (const NodeId node : nodes) GO_RETURN_IF_ERROR(TapResults(node));
    return absl::OkStatus();
  }

  const std::vector<TensorRange>& ReadRanges(const TensorMap& results) {
    for (size_t i = 0; i < ranges_.size(); ++i) {
      ranges_[i].least = Read(bounds_[i].first, results).GetFloat(0);
      ranges_[i].most = Read(bounds_[i].second, results).GetFloat(0);
    }
    return ranges_;
  }

 private:
  Tensor FixedData(ValueId value) const {
    const Input* input = graph_.input(value);
    return input == nullptr || graph_.IsWritten(value) ? Tensor() : input->data;
  }

  absl::Status TapResults(NodeId node) {
    TensorRange range{"", std::string(graph_.origin(node).source)};
    for (int i = 0; i < graph_.num_operands(node); ++i) {
      if (const auto found = positions_.find(graph_.operand(node, i)); found != positions_.end())
        range.operands.push_back(found->second);
    }
    for (const Arg& arg : graph_.args(node)) {
      if (arg.kind() == Arg::Kind::kFloat) range.numbers.push_back(arg.number());
    }
    for (int i = 0; i < graph_.num_results(node); ++i) {
      const ValueId result = graph_.result(node, i);
      range.name =
          graph_.name(result).empty() ? graph_.op_def(node).short_name : graph_.name(result);
      if (IsView(OpOf(graph_, node)) && range.operands.size() == 1) {
        positions_[result] = range.operands[0];
      } else {
        GO_RETURN_IF_ERROR(TapRange(result, range));
      }
    }
    return absl::OkStatus();
  }

  absl::Status TapRange(ValueId value, TensorRange range) {
    const TensorType& type = graph_.type(value);
    if (!IsFloat(type.dtype) || type.numel() == 0) return absl::OkStatus();
    const DType wide = type.dtype == DType::kF64 ? DType::kF64 : DType::kF32;
    GO_ASSIGN_OR_RETURN(const NodeId cast, graph_.AddNode(IdOf(Op::kCast), {value, wide}));
    GO_ASSIGN_OR_RETURN(const NodeId least, graph_.AddNode(IdOf(Op::kAmin), {graph_.result(cast)}));
    GO_ASSIGN_OR_RETURN(const NodeId most, graph_.AddNode(IdOf(Op::kAmax), {graph_.result(cast)}));
    bounds_.emplace_back(graph_.result(least), graph_.result(most));
    Tap(graph_.result(least));
    Tap(graph_.result(most));
    positions_[value] = ranges_.size();
    ranges_.push_back(std::move(range));
    return absl::OkStatus();
  }

  Graph graph_;
  size_t num_outputs_;
  std::map<ValueId, size_t> taps_;  // the number of each one's output
  std::vector<TensorRange> ranges_;
  std::vector<std::pair<ValueId, ValueId>> bounds_;  // of each range
  std::map<ValueId, size_t> positions_;              // among the ranges
};

}  // namespace

absl::StatusOr<Audit> AuditGraph(const Graph& graph, const Registry& registry,
                                 const TensorMap& inputs, int64_t steps, double tolerance,
                                 const AuditOptions& options) {
  // Without dead and repeated nodes, as the conversion finds it.
  Graph tidy = graph;
  GO_RETURN_IF_ERROR(RunRules(tidy, {}, {}).status());
  Auditor auditor(registry, options);
  GO_ASSIGN_OR_RETURN(const int number, auditor.AddGraph(tidy));
  const int instance = auditor.AddInstance(number);
  const std::vector<Auditor::Probe> probes = auditor.probes(number);
  TappedGraph tapped(tidy);
  GO_RETURN_IF_ERROR(tapped.TapRanges());
  for (const Auditor::Probe& probe : probes) {
    for (const ValueId operand : probe.operands) tapped.Tap(operand);
  }
  TensorMap given = inputs;
  TensorMap carried;
  for (const WriteBack& write : tidy.write_backs()) {
    const Input& input = tidy.inputs()[write.input];
    if (!input.data) carried.insert(given.extract(input.name));
  }
  GO_ASSIGN_OR_RETURN(Executable executable,
                      Executable::CompileCarrying(tapped.graph(), registry, carried, options.run));
  for (int64_t step = 0; step < steps; ++step) {
    GO_ASSIGN_OR_RETURN(const TensorMap results, executable.Run(given));
    auditor.CountCall(instance, {}, step + 1);
    auditor.NoteRanges(instance, tapped.ReadRanges(results));
    for (size_t i = 0; i < probes.size(); ++i) {
      std::vector<Tensor> operands;
      for (const ValueId operand : probes[i].operands)
        operands.push_back(tapped.Read(operand, results));
      GO_RETURN_IF_ERROR(auditor.Measure(instance, i, {}, operands));
    }
  }
  return auditor.Finish({{instance, {}}}, tolerance);
}

}  // namespace graphopt
