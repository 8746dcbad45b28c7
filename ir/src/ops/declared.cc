#include "ir/internal/ops/declared.h"

#include <algorithm>
#include <utility>

#include "ir/internal/core/graph_internals.h"
#include "ir/internal/core/limits.h"
#include "ir/internal/core/lineage.h"
#include "ir/internal/ops/opaque.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/signature.h"

namespace graphopt {
namespace {

ResultTypes WrittenTypes(const Declaration& declaration, const Call& call) {
  ResultTypes types;
  for (const int position : declaration.written) {
    for (const ValueId value : ValuesIn(call[position])) types.push_back(call.graph().type(value));
  }
  return types;
}

bool HaveSameParams(const OpDef& a, const OpDef& b) {
  const auto same = [](const Param& one, const Param& other) {
    return one.name == other.name && one.kind == other.kind;
  };
  return DeclarationOf(a) != nullptr && DeclarationOf(b) != nullptr &&
         DeclarationOf(a)->written == DeclarationOf(b)->written &&
         std::ranges::equal(a.params, b.params, same);
}

}  // namespace

absl::StatusOr<ResultTypes> Declaration::operator()(const Call& call) const {
  if (!own_results) return Invalid("the types of its results are not known");
  GO_ASSIGN_OR_RETURN(ResultTypes types, own_results(call));
  for (TensorType& type : WrittenTypes(*this, call)) types.push_back(std::move(type));
  return Check(call, types);
}

absl::StatusOr<ResultTypes> Declaration::Check(const Call& call, const ResultTypes& given) const {
  const ResultTypes versions = WrittenTypes(*this, call);
  if (given.empty() || given.size() < versions.size() ||
      !std::equal(versions.rbegin(), versions.rend(), given.rbegin()))
    return Invalid("expected a type for each result, and for each tensor that it writes");
  int64_t dims = 0;
  for (int i = 0; i < call.size(); ++i) {
    for (const ValueId value : ValuesIn(call[i])) dims += call.graph().type(value).rank();
  }
  for (size_t i = 0; i + versions.size() < given.size(); ++i) dims += given[i].rank();
  const Arg& strides = call[call.size() - 1];
  if (!strides.ints().empty() && std::ssize(strides.ints()) != dims)
    return Invalid("expected ", dims, " strides, found ", strides);
  return given;
}

std::string Declaration::WhyNotCallable() const {
  if (std::ranges::count(results, Result::kOther) > 0)
    return "expected results that are new tensors or lists of them, and no aliases";
  if (std::ranges::count(results, Result::kTensors) > 1) return "it gives several lists";
  return results.empty() && written.empty() ? "it neither gives nor writes a tensor" : "";
}

bool Declaration::Gives(size_t count) const {
  const size_t singles = std::ranges::count(results, Result::kTensor);
  return singles == results.size() ? count == singles : count >= singles;
}

const Declaration* DeclarationOf(const Graph& graph, NodeId node) {
  return OpOf(graph, node) == Op::kCustom ? DeclarationOf(graph.op_def(node)) : nullptr;
}

bool NamesCollective(std::string_view target) {
  return (target.starts_with("_c10d_functional") || target.starts_with("c10d") ||
          target.starts_with("_dtensor.") || target.starts_with("symm_mem.")) &&
         target.find(".wait_tensor") == std::string_view::npos;
}

bool IsCollective(const Graph& graph, NodeId node) {
  if (OpOf(graph, node) == Op::kOpaque) return NamesCollective(TargetOf(graph, node));
  const Declaration* declaration = DeclarationOf(graph, node);
  return declaration != nullptr && declaration->collective;
}

bool IsEmptyBuffer(const Graph& graph, NodeId node) {
  const Declaration* declaration = DeclarationOf(graph, node);
  return declaration != nullptr && declaration->schema == kEmptySchema;
}

std::vector<const Declaration*> DeclarationsIn(const Graph& graph, bool to_store) {
  std::vector<const Declaration*> all;
  if (graph.ops().size() == kNumBuiltinOps) return all;
  std::vector<bool> called(graph.ops().size());
  for (NodeId node = graph.first(); node; node = graph.next(node))
    called[graph.op(node).index] = true;
  const Lineage* lineage = to_store ? LineageOf(graph) : nullptr;
  const std::string_view program = lineage != nullptr ? lineage->program.view() : "";
  for (OpId op{kNumBuiltinOps}; op.index < called.size(); ++op.index) {
    const Declaration* declaration = DeclarationOf(graph.ops()[op]);
    if (declaration != nullptr &&
        (called[op.index] ||
         program.find(Cat("\"torch.ops.", declaration->target, '"')) != std::string_view::npos))
      all.push_back(declaration);
  }
  return all;
}

absl::StatusOr<OpId> Declare(std::shared_ptr<const OpTable>& ops, const OpSpec& spec) {
  OpDef def;
  static_cast<OpSpec&>(def) = spec;
  GO_RETURN_IF_ERROR(ParseSignature(def));
  if (const OpId old = ops->Find(def.name); old && OpOf(old) == Op::kCustom) {
    if (HaveSameParams(def, (*ops)[old])) return old;
    return Invalid("'", def.name,
                   "' is already known with other parameters: ", (*ops)[old].signature);
  }
  auto wider = std::make_shared<OpTable>(*ops);
  GO_ASSIGN_OR_RETURN(const OpId op, wider->Register(spec));
  ops = std::move(wider);
  return op;
}

absl::StatusOr<OpId> Declare(Graph& graph, const OpSpec& spec) {
  return Declare(GraphInternals::OpsOf(graph), spec);
}

absl::Status DeclareStored(Graph& graph, std::string_view schema, bool collective) {
  // Each declaration copies the table.
  constexpr int64_t kMostOps = 4096;
  if (graph.ops().size() >= kNumBuiltinOps + kMostOps)
    return AboveLimit("the graph", kMostOps, "declared ops");
  GO_ASSIGN_OR_RETURN(OpSpec spec, SpecOfSchema(schema));
  spec.infer.target<Declaration>()->collective |= collective;
  return Declare(graph, spec).status();
}

absl::Status AdoptOps(Graph& graph, const std::shared_ptr<const OpTable>& ops) {
  if (graph.shared_ops() == ops) return absl::OkStatus();
  const OpTable& own = graph.ops();
  const auto has = [](const OpTable& table, const OpDef& def) {
    const OpId op = table.Find(def.name);
    return DeclarationOf(def) != nullptr || (op && &table[op] == &def);
  };
  for (const auto& [one, other] : {std::pair(&own, ops.get()), std::pair(ops.get(), &own)}) {
    for (OpId op{kNumBuiltinOps}; op.index < one->size(); ++op.index) {
      if (!has(*other, (*one)[op]))
        return Invalid("the graph and the registry use different op tables");
    }
  }
  std::shared_ptr<const OpTable> joined = ops;
  std::vector<OpId> ids;
  for (OpId op{kNumBuiltinOps}; op.index < own.size(); ++op.index) {
    ids.push_back(joined->Find(own[op].name));
    if (DeclarationOf(own[op]) == nullptr) continue;
    GO_ASSIGN_OR_RETURN(ids.back(), Declare(joined, own[op]));
  }
  GraphInternals::RenumberOps(graph, kNumBuiltinOps, ids);
  GraphInternals::OpsOf(graph) = std::move(joined);
  return absl::OkStatus();
}

}  // namespace graphopt
