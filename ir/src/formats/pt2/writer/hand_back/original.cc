#include "ir/src/formats/pt2/writer/hand_back/original.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/lineage.h"
#include "ir/internal/formats/recognition.h"
#include "ir/internal/ops/draws.h"
#include "ir/internal/ops/opaque.h"
#include "ir/internal/ops/ops.h"
#include "ir/src/formats/pt2/writer/hand_back/edits.h"
#include "ir/src/formats/pt2/writer/layouts.h"
#include "ir/src/formats/pt2/writer/program.h"

namespace graphopt::pt2 {
namespace {

// In the schema's MemoryFormat.
constexpr int64_t kPreserveFormat = 4;

// Above the numbers that the reader gives to tensors, and below those of new inputs.
constexpr uint32_t kFirstVersion = 1U << 29;

// Its weights have no elements, and are tied as the graph's are.
class BareArchive final : public Pt2Archive {
 public:
  BareArchive(const JsonValue& program, const Graph& graph, const Convention& convention)
      : program_(&program) {
    for (size_t i = 0; i < graph.inputs().size(); ++i)
      storages_[graph.inputs()[i].target] = graph.inputs()[convention.inputs[i].tied_to].target;
  }

  Json program() const override { return program_; }
  absl::StatusOr<StoredWeight> ReadWeight(std::string_view target) const override {
    const auto found = storages_.find(std::string(target));
    return StoredWeight{{}, found == storages_.end() ? std::string(target) : found->second};
  }

 private:
  Json program_;
  std::map<std::string, std::string> storages_;
};

bool HasOffset(const Original::Call& call) {
  return std::ranges::any_of(ItemsIn(Json(call.json)["inputs"]), [](const Json& input) {
    return TextOf(input["name"]) == "storage_offset" && !input["arg"]["as_none"];
  });
}

bool TakesOnlyTypes(const Original::Call& call) {
  const std::string_view name = OpName(call.target);
  return call.target.starts_with("torch.ops.aten.") &&
         (name.ends_with("_like") || name.starts_with("new_"));
}

class Student {
 public:
  Student(Original& original, Pt2Reading& reading, const Recognition& recognition)
      : original_(original), reading_(reading), recognition_(recognition) {}

  void Run(JsonValue& module, const Graph& graph) {
    edited_ = &graph;
    for (auto& [id, tensor] : reading_.tensors)
      static_cast<Pt2Reading::Tensor&>(original_.tensors[id]) = std::move(tensor);
    Original::Block& top = original_.blocks.emplace_back(Original::Block{&Member(module, "graph")});
    std::set<std::string_view> trained;
    std::set<std::string_view> weights;
    for (const Input& input : graph.inputs()) {
      if (input.data) weights.insert(input.name);
      if (input.kind <= Input::Kind::kParameter) trained.insert(input.name);
    }
    for (const uint32_t id : TensorsIn(top, Json(top.json)["inputs"])) {
      Original::Tensor& tensor = original_.tensors[id];
      tensor.differentiable =
          IsFloat(tensor.recorded.dtype) && trained.contains(tensor.recorded.name);
      original_.storages[tensor.storage].is_input = true;
      original_.storages[tensor.storage].is_weight = weights.contains(tensor.recorded.name);
      seen_.insert(id);
    }
    Walk(top);
    std::set<int64_t> wanted;
    const std::vector<Json> specs = ItemsIn(Json(&module)["signature"]["output_specs"]);
    const std::vector<Json> outputs = ItemsIn(Json(top.json)["outputs"]);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const bool is_mutation = specs[i].Choice()->key().ends_with("_mutation");
      original_.num_outputs += is_mutation ? 0 : 1;
      for (const uint32_t id : TensorsIn(top, outputs[i])) {
        ++original_.storages[original_.tensors[id].storage].outputs;
        original_.outputs.push_back(id);
        if (!is_mutation) wanted.insert(PlaceOf(id));
      }
    }
    // What is written into an input comes later still, and may be a caller's result too.
    for (const Json& spec : specs) {
      const Json held = *spec.Choice();
      if (!held.key().ends_with("_mutation")) continue;
      for (const Input& input : original_.graph.inputs()) {
        const std::string target = TextOf(held["buffer_name"]) + TextOf(held["parameter_name"]);
        if (target.empty() ? input.name != TextOf(held["user_input_name"]) : input.target != target)
          continue;
        const uint32_t id = original_.names[top.json][input.name];
        original_.storages[original_.tensors[id].storage].writes.push_back(INT64_MAX);
      }
    }
    FollowGradientsBack(wanted);
    for (const auto& [id, tensor] : original_.tensors)
      original_.storages[tensor.storage].tensors.push_back(id);
  }

 private:
  bool IsErased(const Original::Tensor& tensor) const {
    const Lineage* lineage = LineageOf(*edited_);
    const Lineage::Label* label = lineage == nullptr ? nullptr : lineage->Find(tensor.key);
    return label == nullptr || label->value.index >= edited_->value_id_limit() ||
           (edited_->producer(label->value) && edited_->erased(edited_->producer(label->value)));
  }

  std::vector<uint32_t> TensorsIn(const Original::Block& block, const Json& arguments) {
    std::vector<uint32_t> ids;
    const auto& names = original_.names[block.json];
    for (const std::string& name : NamesIn(arguments)) {
      if (const auto found = names.find(name); found != names.end()) ids.push_back(found->second);
    }
    return ids;
  }

  // The reader has bounded the depth.
  void Walk(Original::Block& block) {
    for (const Json& node : ItemsIn(Json(block.json)["nodes"])) {
      Original::Call& call = original_.calls.emplace_back();
      static_cast<Pt2Reading::Call&>(call) = std::move(reading_.calls[node.raw()]);
      block.calls.push_back(&call);
      call.json = const_cast<JsonValue*>(node.raw());
      call.block = &block;
      call.target = TextOf(node["target"]);
      call.time = std::ssize(original_.calls);
      call.operands = TensorsIn(block, node["inputs"]);
      call.results = TensorsIn(block, node["outputs"]);
      if (OpName(call.target).starts_with("wrap_with_") && EnterBody(block, call)) continue;
      for (uint32_t& id : call.operands) id = LatestVersion(id);
      const bool is_unknown = NoteEffects(call);
      call.sets_layout = OpName(call.target) == "contiguous" ||
                         std::ranges::any_of(ItemsIn(node["inputs"]), [](const Json& input) {
                           return input["arg"]["as_memory_format"].Int().value_or(
                                      kPreserveFormat) != kPreserveFormat;
                         });
      NoteResults(block, call);
      NoteAccess(call, is_unknown);
    }
  }

  bool EnterBody(const Original::Block& outer, Original::Call& call) {
    const std::vector<Json> inputs = ItemsIn(Json(call.json)["inputs"]);
    const bool is_autocast = call.target.ends_with("autocast");
    const size_t position = is_autocast ? 4 : 1;
    if (inputs.size() <= position) return false;
    const JsonValue* json = inputs[position]["arg"]["as_graph"]["graph"].raw();
    if (!original_.names.contains(json)) return false;
    const bool enabled = inputs[is_autocast ? 2 : 0]["arg"]["as_bool"].Bool().value_or(true);
    call.body = &original_.blocks.emplace_back(
        Original::Block{.json = const_cast<JsonValue*>(json),
                        .first_operand = position + 1,
                        .has_gradients = is_autocast ? outer.has_gradients : enabled,
                        .has_autocast = is_autocast ? enabled : outer.has_autocast});
    Walk(*call.body);
    return true;
  }

  uint32_t LatestVersion(uint32_t tensor) {
    const auto latest = latest_.find(tensor);
    return latest != latest_.end() &&
                   original_.IsIntact(original_.tensors[latest->second], INT64_MAX)
               ? latest->second
               : tensor;
  }

  // Corrects what the reader has assumed of a graphopt.opaque node. Says whether it stays unknown.
  bool NoteRecognition(Original::Call& call, NodeId node) {
    using enum Recognition::Call::Kind;
    const auto found = recognition_.calls.find(node);
    if (found == recognition_.calls.end()) return true;
    const auto& [kind, written, writes_part] = found->second;
    if (kind != kCopy && !call.target.ends_with(TargetOf(original_.graph, node))) return true;
    call.is_declared = kind == kDirect || kind == kFunctionalized;
    call.is_functionalized = kind == kFunctionalized && !writes_part;
    for (const auto& [operand, root, storage, key] : reading_.versions[node]) {
      if (!written.contains(operand)) {
        call.written.erase(std::ranges::find(call.written, storage));
      } else if (kind == kDirect) {
        const uint32_t id = latest_[root] = kFirstVersion + num_versions_++;
        original_.tensors[id] = {{original_.tensors[root].recorded, key, storage}, &call};
        original_.tensors[id].version_of = root;
        call.versions.push_back(id);
      }
    }
    return kind == kUnknown;
  }

  // Says whether the op is unknown.
  bool NoteEffects(Original::Call& call) {
    const Graph& graph = original_.graph;
    bool is_unknown = false;
    for (const NodeId node : call.nodes)
      is_unknown |= OpOf(graph, node) == Op::kOpaque && NoteRecognition(call, node);
    const std::string_view name = OpName(call.target);
    // An in-place view, such as t_, writes nothing, but changes what its operand's name means.
    // torch.tensor(...) ends in a detach_, which has nothing to do.
    const bool is_idle = name == "detach_" && !call.operands.empty() &&
                         !original_.tensors[call.operands[0]].differentiable;
    const size_t changed = is_unknown ? call.operands.size()
                           : name.ends_with('_') && !is_idle && !call.is_declared ? 1
                                                                                  : 0;
    call.is_plain =
        call.is_declared ||
        (!call.results.empty() && changed == 0 && call.written.size() == call.updated.size() &&
         call.target.find(".higher_order.") == std::string::npos &&
         std::ranges::all_of(call.nodes, [&](NodeId node) { return graph.op_def(node).pure; }));
    call.is_plain_in_place = changed == 1 && !is_unknown && call.results.size() == 1 &&
                             call.updated.empty() && !call.nodes.empty() &&
                             std::ranges::all_of(call.nodes, [&](NodeId node) {
                               return graph.op_def(node).pointwise && graph.op_def(node).pure;
                             });
    call.is_absorbed_draw = changed == 0 && call.written.empty() &&
                            std::ranges::any_of(call.nodes,
                                                [&](NodeId node) {
                                                  return DrawsRandomNumbers(graph, node) &&
                                                         FormWithDraws(graph.op(node));
                                                }) &&
                            std::ranges::all_of(call.results, [&](uint32_t id) {
                              return IsErased(original_.tensors[id]);
                            });
    for (const uint32_t id : call.operands | std::views::take(changed))
      call.written.push_back(original_.tensors[id].storage);
    for (const uint32_t storage : call.written)
      original_.storages[storage].writes.push_back(call.time);
    for (const uint32_t id :
         name.starts_with("as_strided") ? call.operands : std::vector<uint32_t>{}) {
      Original::Storage& storage = original_.storages[original_.tensors[id].storage];
      const bool moves =
          storage.is_weight &&
          (HasOffset(call) || !DenseOrder(original_.tensors[id].recorded.general_layout()));
      (moves ? call.is_outdated : storage.addressed) = true;
    }
    call.reads_data =
        !TakesOnlyTypes(call) && !name.starts_with("sym_") && name != "_assert_tensor_metadata";
    return is_unknown;
  }

  void NoteAccess(const Original::Call& call, bool is_unknown) {
    bool reads_input = false;
    for (const uint32_t id : call.operands) {
      Original::Storage& storage = original_.storages[original_.tensors[id].storage];
      storage.first_use = std::min(storage.first_use, call.time);
      if (!call.reads_data) continue;
      storage.reads.push_back(call.time);
      storage.is_shared |= is_unknown;
      reads_input |= storage.is_input;
    }
    // With other strides than the recorded ones, these give a view.
    const std::string_view name = OpName(call.target);
    const bool may_view =
        reads_input && (call.sets_layout || name.starts_with("reshape") || name == "flatten");
    bool may_alias = is_unknown;
    for (const uint32_t id : call.results) {
      const Original::Tensor& result = original_.tensors[id];
      const bool is_shared = is_unknown || (may_view && !result.is_view && name != "clone");
      original_.storages[result.storage].is_shared |= is_shared;
      may_alias |= is_shared;
    }
    if (!may_alias) return;
    for (const auto* ids : {&call.operands, &call.results}) {
      for (const uint32_t id : *ids) {
        int64_t& first = original_.storages[original_.tensors[id].storage].first_alias;
        first = std::min(first, call.time);
      }
    }
  }

  void NoteResults(const Original::Block& block, const Original::Call& call) {
    bool tracked = false;
    bool stopped = false;
    const std::string_view name = OpName(call.target);
    for (const uint32_t id : TakesOnlyTypes(call) ? std::vector<uint32_t>{} : call.operands) {
      const Original::Tensor& operand = original_.tensors[id];
      tracked |= operand.differentiable || original_.storages[operand.storage].differentiable;
      stopped |= operand.stopped;
    }
    const bool passes = tracked && block.has_gradients && !IsDetach(call);
    for (const uint32_t id : call.results) {
      if (!seen_.insert(id).second) continue;
      Original::Tensor& result = original_.tensors[id];
      result.call = &call;
      result.is_view = original_.storages.contains(result.storage) && !call.operands.empty() &&
                       std::ranges::any_of(call.operands, [&](uint32_t operand) {
                         return original_.tensors[operand].storage == result.storage;
                       });
      const bool is_statistic =
          id != call.results[0] && name.find("batch_norm") != std::string::npos;
      result.differentiable = passes && !is_statistic && IsFloat(result.recorded.dtype);
      result.stopped =
          !result.differentiable && (tracked || stopped) && IsFloat(result.recorded.dtype);
      original_.storages.try_emplace(result.storage);
    }
    for (const uint32_t storage : call.updated.empty() ? call.written : std::vector<uint32_t>{})
      original_.storages[storage].differentiable |= passes;
  }

  // A gradient may reach one view of a storage by way of a write to another.
  int64_t PlaceOf(uint32_t tensor) {
    const uint32_t storage = original_.tensors[tensor].storage;
    return original_.storages[storage].differentiable ? ~int64_t{storage} : tensor;
  }

  void FollowGradientsBack(std::set<int64_t>& wanted) {
    for (const Original::Call& call : std::views::reverse(original_.calls)) {
      if (call.body != nullptr) continue;
      bool passes = std::ranges::any_of(
          call.written, [&](uint32_t storage) { return wanted.contains(~int64_t{storage}); });
      for (const uint32_t id : call.results) {
        Original::Tensor& result = original_.tensors[id];
        result.reaches_output = result.differentiable && wanted.contains(PlaceOf(id));
        passes |= result.reaches_output;
      }
      for (const uint32_t id : passes ? call.operands : std::vector<uint32_t>{})
        wanted.insert(PlaceOf(id));
    }
  }

  Original& original_;
  Pt2Reading& reading_;
  const Recognition& recognition_;
  const Graph* edited_ = nullptr;
  std::set<uint32_t> seen_;
  std::map<uint32_t, uint32_t> latest_;  // the last version of a tensor
  uint32_t num_versions_ = 0;
};

}  // namespace

bool IsDetach(const Original::Call& call) { return OpName(call.target).starts_with("detach"); }

bool Original::IsIntact(const Tensor& tensor, int64_t time) const {
  return !tensor.is_overtaken && IsIntact(tensor.storage, tensor.time(), time);
}

bool Original::IsIntact(uint32_t storage, int64_t since, int64_t time) const {
  const std::vector<int64_t>& writes = storages.at(storage).writes;
  const auto next = std::ranges::upper_bound(writes, since);
  return next == writes.end() || *next >= time;
}

bool Original::MayChangeAfter(uint32_t storage, int64_t time) const {
  const Storage& found = storages.at(storage);
  // The next call may write a weight before this one's backward pass reads it.
  return found.addressed ||
         (!found.writes.empty() && (found.is_weight || found.writes.back() >= time));
}

absl::StatusOr<std::unique_ptr<Original>> Study(JsonValue& program, const Graph& graph,
                                                const Convention& convention) {
  GO_ASSIGN_OR_RETURN(Pt2Reading reading,
                      Reread(BareArchive(program, graph, convention), graph.shared_ops()));
  Graph recognized = reading.graph;
  GO_ASSIGN_OR_RETURN(const Recognition recognition, RecognizeDeclaredCalls(recognized));
  auto original = std::make_unique<Original>(Original{std::move(reading.graph)});
  original->names = std::move(reading.names);
  Student(*original, reading, recognition).Run(Member(program, "graph_module"), graph);
  return original;
}

}  // namespace graphopt::pt2
