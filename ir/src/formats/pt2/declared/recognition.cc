// Importing had to assume that a call writes all its operands, and may return aliases of them. This
// takes those assumptions back, for the call and for all that followed from them.
#include "ir/internal/formats/recognition.h"

#include <algorithm>
#include <optional>

#include "ir/internal/core/graph_internals.h"
#include "ir/internal/core/lineage.h"
#include "ir/internal/formats/pt2_convention.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/ops.h"
#include "ir/src/formats/pt2/declared/pure_call.h"
#include "ir/src/formats/pt2/writer/hand_back/edits.h"
#include "ir/src/formats/pt2/writer/json_text.h"

namespace graphopt {
namespace pt2 {
namespace {

bool HasDeclaredOps(const OpTable& ops) {
  for (OpId op{kNumBuiltinOps}; op.index < ops.size(); ++op.index) {
    if (DeclarationOf(ops[op]) != nullptr) return true;
  }
  return false;
}

// A default id unless that op is declared.
OpId FindDeclared(const OpTable& ops, const std::string& target) {
  for (const std::string& name : {target, "torch." + target}) {
    const OpId op = ops.Find(name);
    if (op && DeclarationOf(ops[op]) != nullptr && DeclarationOf(ops[op])->target == target)
      return op;
  }
  return {};
}

class Recognizer {
 public:
  explicit Recognizer(Graph& graph) : graph_(graph) {}

  absl::StatusOr<Recognition> Run() {
    const std::vector<WriteBack> writes = graph_.write_backs();
    for (const NodeId node : graph_.nodes()) {
      if (graph_.erased(node) || OpOf(graph_, node) != Op::kOpaque) continue;
      const std::string_view source = graph_.origin(node).source;
      GO_RETURN_IF_ERROR(
          At(Visit(node), TargetOf(graph_, node), source.empty() ? "" : " at ", source));
    }
    if (!recognition_.calls.empty()) GO_RETURN_IF_ERROR(RemoveIdleWrites(writes));
    return std::move(recognition_);
  }

 private:
  // Numbers for the pieces of memory that a value may be. Only an unknown op's results have any.
  using Memory = std::set<ValueId>;

  absl::Status Visit(NodeId node) {
    const OpaqueCall call = ReadOpaque(graph_, node);
    JsonDocument document;
    // A host's own steps, and calls from a trace, have no record.
    const absl::StatusOr<Json> json = ParseJson(call.call, document);
    if (!json.ok()) return absl::OkStatus();
    const std::string callee = CalleeOf(call, *json);
    const OpId op = FindDeclared(graph_.ops(), callee);
    if (!(*json)["node"]) {
      // Only a whole program has a calling convention. A host keeps its calls on purpose.
      if (op && (*json)["inputs"] && graph_.origin(node).rule.empty() &&
          graph_.metadata().contains("torch.in_spec"))
        Refuse(callee, "format versions 1 and 2 do not record aliases; read the .pt2 again");
      return absl::OkStatus();
    }
    GO_ASSIGN_OR_RETURN(Sharing sharing, ReadSharing(*json, graph_, call));
    const RecordedOpaque recorded{call, *json, std::move(sharing)};
    if (op || (!recognition_.calls.empty() && IsCopyInPlace(call))) {
      const absl::Status status = MakePure(node, recorded, op);
      if (!absl::IsUnimplemented(status))
        return op ? At(status, "it does not fit the declaration of ", callee) : status;
      if (op) Refuse(callee, Cat(status.message()));
    }
    return Keep(node, recorded, document);
  }

  void Refuse(const std::string& callee, const std::string& reason) {
    recognition_.refusals.emplace_back(callee, reason);
    graph_.metadata()[ReasonKey(callee)] = reason;
  }

  const Memory& MemoryOf(const RecordedOpaque& recorded, size_t operand) const {
    const auto found = memories_.find(recorded.call.operands[operand]);
    return found != memories_.end() && recorded.sharing.same.contains(operand) ? found->second
                                                                               : none_;
  }

  static bool Meet(const Memory& a, const Memory& b) {
    return std::ranges::any_of(a, [&](ValueId piece) { return b.contains(piece); });
  }

  absl::Status MakePure(NodeId node, const RecordedOpaque& recorded, OpId op) {
    const NodeId last = graph_.last();
    absl::StatusOr<PureCall> pure = AddPureCall(graph_, recorded, op);
    for (const size_t written : pure.ok() ? pure->summary.written : std::set<size_t>{}) {
      for (size_t other = 0; other < recorded.call.operands.size(); ++other) {
        if (other != written && Meet(MemoryOf(recorded, written), MemoryOf(recorded, other)))
          pure = Unimplemented(
              "it writes a tensor of which an op that is not declared may have made an alias");
      }
    }
    if (!pure.ok()) {
      while (graph_.last() != last) graph_.Erase(graph_.last());
      return pure.status();
    }
    Replace(node, last, pure->results);
    recognition_.calls[node] = std::move(pure->summary);
    return absl::OkStatus();
  }

  // The nodes after `last` take the place of `node`.
  void Replace(NodeId node, NodeId last, const std::vector<ValueId>& results) {
    std::vector<NodeId> added;
    for (NodeId next = graph_.next(last); next; next = graph_.next(next)) added.push_back(next);
    for (const NodeId one : added) {
      graph_.SetOrigin(one, graph_.origin(node));
      graph_.MoveBefore(one, node);
    }
    Lineage* lineage = EditLineage(graph_);
    if (lineage != nullptr) lineage->cause = Change::kNone;
    for (int i = 0; i < graph_.num_results(node); ++i)
      graph_.ReplaceUses(graph_.result(node, i), results[i]);
    if (lineage != nullptr) lineage->cause = Change::kRequired;
    graph_.Erase(node);
  }

  // An unknown op loses the operands that were there only as possible aliases, and are none.
  absl::Status Keep(NodeId node, const RecordedOpaque& recorded, JsonDocument& document) {
    const OpaqueCall& call = recorded.call;
    const size_t reached = recorded.sharing.views ? recorded.sharing.views->inputs().size()
                                                  : CountNamed(recorded.json["node"]["inputs"]);
    const auto own = static_cast<int>(call.results.size());
    Memory named;
    OpaqueCall kept = call;
    kept.operands.clear();
    kept.strides.clear();
    std::vector<size_t> positions;
    std::vector<Memory> memories;
    std::vector<std::string> same;
    for (size_t i = 0; i < call.operands.size(); ++i) {
      Memory memory = MemoryOf(recorded, i);
      if (i >= reached && !Meet(memory, named)) continue;
      if (!memory.empty()) same.push_back(Cat(positions.size()));
      if (memory.empty()) memory = {graph_.result(node, own + static_cast<int>(i))};
      if (i < reached) named.insert(memory.begin(), memory.end());
      positions.push_back(i);
      memories.push_back(std::move(memory));
      kept.operands.push_back(call.operands[i]);
      kept.strides.push_back(call.strides[i]);
    }
    kept.strides.insert(kept.strides.end(), call.strides.end() - own, call.strides.end());

    if (!recognition_.calls.empty() && same.size() < recorded.sharing.same.size()) {
      Edits edits(document);
      edits.Set(document, "same", edits.Parse(List(same)));
      kept.call = edits.Print();
      recognition_.calls[node].written = {positions.begin(), positions.end()};
      GO_ASSIGN_OR_RETURN(node, Rebuild(node, kept, positions));
    }
    for (size_t i = 0; i < memories.size(); ++i) {
      const size_t place = graph_.num_operands(node) == std::ssize(positions) ? i : positions[i];
      memories_[graph_.result(node, own + static_cast<int>(place))] = std::move(memories[i]);
    }
    for (int i = 0; i < own; ++i) {
      named.insert(graph_.result(node, i));
      memories_[graph_.result(node, i)] = named;
    }
    return absl::OkStatus();
  }

  // How many distinct tensors the arguments name.
  static size_t CountNamed(const Json& inputs) {
    std::set<std::string> names;
    for (std::string& name : NamesIn(inputs)) {
      if (name.starts_with('%')) names.insert(std::move(name));
    }
    return names.size();
  }

  // `positions` are those that the operands of `kept` had.
  absl::StatusOr<NodeId> Rebuild(NodeId node, const OpaqueCall& kept,
                                 const std::vector<size_t>& positions) {
    const NodeId last = graph_.last();
    GO_ASSIGN_OR_RETURN(const NodeId again, AddOpaque(graph_, kept));
    const auto own = static_cast<int>(kept.results.size());
    std::vector<ValueId> results(graph_.num_results(node));
    for (int i = 0; i < std::ssize(results); ++i)
      results[i] = i < own ? graph_.result(again, i) : graph_.operand(node, i - own);
    for (int i = 0; i < std::ssize(positions); ++i)
      results[own + positions[i]] = graph_.result(again, own + i);
    Replace(node, last, results);
    return again;
  }

  // Those that have come to store into an input what it, or a weight that is tied to it, holds.
  absl::Status RemoveIdleWrites(const std::vector<WriteBack>& before) {
    GO_ASSIGN_OR_RETURN(const Convention convention, ConventionOf(graph_));
    const std::vector<WriteBack> after = graph_.write_backs();
    for (size_t i = 0; i < after.size(); ++i) {
      const auto [position, value] = after[i];
      const Input* source = graph_.input(value);
      if (source == nullptr || value == before[i].value ||
          convention.inputs[source - graph_.inputs().data()].tied_to !=
              convention.inputs[position].tied_to)
        continue;
      GraphInternals::RemoveWriteBack(graph_, position);
      graph_.metadata().erase(Cat("torch.input.", graph_.inputs()[position].name, ".first_write"));
    }
    return absl::OkStatus();
  }

  Graph& graph_;
  Recognition recognition_;
  std::map<ValueId, Memory> memories_;
  const Memory none_;
};

}  // namespace
}  // namespace pt2

absl::StatusOr<Recognition> RecognizeDeclaredCalls(Graph& graph) {
  if (!pt2::HasDeclaredOps(graph.ops())) return Recognition();
  return pt2::Recognizer(graph).Run();
}

absl::Status UseDeclaredOps(Graph& graph, const std::shared_ptr<const OpTable>& ops) {
  if (!pt2::HasDeclaredOps(*ops)) return absl::OkStatus();
  GO_RETURN_IF_ERROR(AdoptOps(graph, ops));
  return RecognizeDeclaredCalls(graph).status();
}

}  // namespace graphopt
