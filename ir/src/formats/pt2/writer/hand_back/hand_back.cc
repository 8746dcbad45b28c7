#include "ir/src/formats/pt2/writer/hand_back/hand_back.h"

#include <algorithm>
#include <utility>

#include "ir/internal/formats/formats.h"
#include "ir/src/formats/pt2/writer/hand_back/replacer.h"
#include "ir/src/formats/pt2/writer/signature.h"

namespace graphopt::pt2 {
namespace {

class Hander {
 public:
  Hander(const Graph& graph, const Convention& convention, JsonDocument& document,
         Original& original)
      : graph_(graph),
        convention_(convention),
        edits_(document),
        document_(document),
        module_(Member(document, "graph_module")),
        handing_{graph, *LineageOf(graph), original} {}

  // Gives why it cannot, or nothing.
  std::string Run() {
    Original& original = handing_.original;
    if (std::ssize(graph_.outputs()) != original.num_outputs) return "its outputs were changed";
    for (const auto& [id, tensor] : original.tensors) {
      const Lineage::Label* label = handing_.lineage.Find(tensor.key);
      // The graph has zeros for torch.empty, whose result must not come to stand for them.
      if (label == nullptr || (tensor.call != nullptr && GivesEmptyTensor(tensor.call->target)))
        continue;
      handing_.tensors_of[label->value].push_back(id);
      handing_.value_of[id] = label->value;
    }
    FindDestinations(handing_);
    ReserveNames();
    Program program(convention_.device, names_);
    std::set<std::string> pinned;
    for (const Json& module : ItemsIn(Json(&module_)["module_call_graph"])) {
      handing_.preserves_signatures |=
          !TextOf(module["fqn"]).empty() && module["signature"]["in_spec"];
      for (const char* side : {"inputs", "outputs"}) {
        for (std::string& name : NamesIn(module["signature"][side])) pinned.insert(std::move(name));
      }
    }
    BlockEdit edit(original, original.blocks[0], edits_, program, nullptr, nullptr, pinned);
    if (!MatchInputs(edit)) return "its inputs were changed";
    if (!Edit(original.blocks[0], edit, program))
      return "it has no place for a change that was made";
    if (std::string obstacle = CheckDeclaredCalls(handing_); !obstacle.empty()) return obstacle;
    const std::set<std::string> live = edit.Finish(gone_);
    if (!edit.is_whole()) return "it has no place for a change that was made";
    for (const uint32_t id : gone_) {
      if (const std::string& name = original.tensors[id].recorded.name; live.contains(name))
        missed_.insert(name);
    }
    if (!missed_.empty()) return "it needs a weight that was removed";
    WriteInputs();
    if (!convention_.custom.empty()) AddCustomMetadata();
    if (!is_functional_) edits_.Set(document_, "verifiers", edits_.Parse(R"(["TRAINING"])"));
    return "";
  }

  const std::set<std::string>& missed() const { return missed_; }
  int64_t for_gradients() const { return handing_.for_gradients; }
  // The ops of raised layers that the program does not call.
  std::vector<NodeId> LayersLeftOut() const {
    static const std::set<std::string_view> kLayers = {"scaled_dot_product_attention",
                                                       "rms_norm",
                                                       "native_layer_norm",
                                                       "gelu",
                                                       "silu",
                                                       "softmax",
                                                       "log_softmax",
                                                       "cross_entropy_loss"};
    std::vector<NodeId> nodes = graph_.nodes();
    std::erase_if(nodes, [&](NodeId node) {
      if (handing_.written.contains(node) || !kLayers.contains(graph_.op_def(node).short_name))
        return true;
      const Origin origin = graph_.origin(node);
      return !origin.rule.starts_with("raise.") && !origin.rule.starts_with("affine.") &&
             !origin.rule.starts_with("attention.");
    });
    return nodes;
  }
  std::string Print() const { return edits_.Print(); }

 private:
  struct NewInput {
    Input::Kind kind;
    std::string argument;
    std::string spec;
  };

  void ReserveNames() {
    for (const Original::Block& block : handing_.original.blocks) {
      for (const char* key :
           {"tensor_values", "sym_int_values", "sym_bool_values", "sym_float_values"}) {
        for (const Json& value : ItemsIn(Json(block.json)[key])) names_.Reserve(value.key());
      }
      for (const Original::Call* call : block.calls)
        names_.Reserve(TextOf(Json(call->json)["name"]));
    }
  }

  // What the user has put there stays.
  void AddCustomMetadata() {
    JsonDocument custom;
    if (!ParseJson(TextOf(Json(&module_)["metadata"]["custom"]), custom).ok()) custom.SetObject();
    Edits edits(custom);
    const JsonValue ours = edits.Parse(convention_.custom);
    for (const Json& entry : ItemsIn(Json(&ours)))
      edits.Set(custom, entry.key(), edits.Copy(*entry.raw()));
    if (!Json(&module_)["metadata"]) edits_.Set(module_, "metadata", edits_.Parse("{}"));
    edits_.Set(Member(module_, "metadata"), "custom", edits_.Text(edits.Print()));
  }

  // Weights may have come and gone.
  bool MatchInputs(BlockEdit& edit) {
    Original& original = handing_.original;
    std::map<std::string, const Input*> old;
    for (const Input& input : original.graph.inputs()) old[input.name] = &input;
    Program declared(convention_.device, names_);
    const Signature signature(declared, graph_, convention_);
    for (int i = 0; i < std::ssize(graph_.inputs()); ++i) {
      const Input& input = graph_.inputs()[i];
      if (old.erase(input.name) > 0) continue;
      if (!input.data) return false;
      const ProgramTensor& tensor = declared[signature.input(i)];
      const uint32_t id = kFirstNewTensor + i;
      original.tensors[id].recorded = {tensor.name, tensor.dtype, tensor.layout, tensor.device};
      original.tensors[id].storage = id;
      original.storages[id].is_input = true;
      handing_.tensors_of[input.value] = {id};
      edit.Introduce(id, tensor.name);
      edits_.Add(Member(*original.blocks[0].json, "tensor_values"), tensor.name,
                 edits_.Parse(TensorMetaJson(tensor)));
      const std::string argument = declared.ToJson(signature.input(i));
      added_.push_back({input.kind, argument, signature.InputSpec(i, argument)});
    }
    std::set<std::string> written;
    for (const WriteBack& write : original.graph.write_backs())
      written.insert(original.graph.inputs()[write.input].name);
    for (const auto& [position, value] : graph_.write_backs()) {
      const uint32_t id = kFirstNewTensor + position;
      if (written.contains(graph_.inputs()[position].name)) continue;
      if (!original.tensors.contains(id)) return false;
      writes_[id] = value;
      original.storages[id].writes.push_back(INT64_MAX);
    }
    for (const auto& [name, input] : old) {
      if (input->target.empty()) return false;
      gone_.insert(original.names[original.blocks[0].json].at(name));
    }
    return true;
  }

  // The reader has bounded the depth.
  bool Edit(const Original::Block& block, BlockEdit& edit, Program& program) {
    Replacer replacer(handing_, block, edit, program);
    for (const Original::Call* call : block.calls) {
      if (call->body != nullptr) {
        Program inner(convention_.device, names_);
        BlockEdit body(handing_.original, *call->body, edits_, inner, &edit, call, {});
        if (!Edit(*call->body, body, inner)) return false;
        body.Finish(gone_);
        if (!body.is_whole()) return false;
      }
      if (!replacer.Visit(*call)) return false;
    }
    replacer.ReleaseUnused();
    if (&block == &handing_.original.blocks[0] && !replacer.WriteBack(writes_)) return false;
    is_functional_ = is_functional_ && program.functional();
    return program.sizes().status().ok();
  }

  // PyTorch lists parameters, buffers and constants, and then what callers pass.
  void WriteInputs() {
    const Original& original = handing_.original;
    JsonValue& inputs = Member(*original.blocks[0].json, "inputs");
    JsonValue& specs = Member(Member(module_, "signature"), "input_specs");
    std::set<std::string> gone;
    for (const uint32_t id : gone_) gone.insert(original.tensors.at(id).recorded.name);
    JsonValue new_inputs(rapidjson::kArrayType);
    JsonValue new_specs(rapidjson::kArrayType);
    std::ranges::stable_sort(added_, {}, &NewInput::kind);
    auto next = added_.begin();
    for (rapidjson::SizeType i = 0; i <= inputs.Size(); ++i) {
      const Input* input = i < inputs.Size() ? &original.graph.inputs()[i] : nullptr;
      const bool is_weight = input != nullptr && !input->target.empty();
      for (; next != added_.end() && (!is_weight || next->kind < input->kind); ++next) {
        edits_.Push(new_inputs, edits_.Parse(next->argument));
        edits_.Push(new_specs, edits_.Parse(next->spec));
      }
      if (input == nullptr || gone.contains(input->name)) continue;
      edits_.Push(new_inputs, std::move(inputs[i]));
      edits_.Push(new_specs, std::move(specs[i]));
    }
    inputs = new_inputs;
    specs = new_specs;
  }

  const Graph& graph_;
  const Convention& convention_;
  Edits edits_;
  JsonDocument& document_;
  JsonValue& module_;
  Handing handing_;
  Names names_;
  std::vector<NewInput> added_;
  std::set<uint32_t> gone_;
  std::set<std::string> missed_;  // the names of those that are still read
  std::map<uint32_t, ValueId> writes_;
  bool is_functional_ = true;
};

absl::StatusOr<std::string> Edited(const Graph& graph, const Convention& convention,
                                   std::vector<std::string>& notes, std::set<std::string>& missed) {
  if (LineageOf(graph)->lost) return Invalid("the graph was edited");
  JsonDocument document;
  GO_RETURN_IF_ERROR(ParseJson(LineageOf(graph)->program.view(), document).status());
  GO_ASSIGN_OR_RETURN(const std::unique_ptr<Original> original, Study(document, graph, convention));
  Hander hander(graph, convention, document, *original);
  const std::string obstacle = hander.Run();
  missed = hander.missed();
  if (!obstacle.empty()) return Invalid(obstacle);
  if (hander.for_gradients() > 0) {
    notes.push_back(
        Cat(hander.for_gradients(),
            " of the rewritten calls are written as they came, to keep their gradients"));
  }
  if (const std::vector<NodeId> left = hander.LayersLeftOut(); !left.empty()) {
    const Origin origin = graph.origin(left[0]);
    notes.push_back(
        Cat(left.size(),
            " of the recognized layers stay written out, since the program detaches their "
            "tensors or writes them in place. The first is ",
            graph.op_def(left[0]).short_name, origin.source.empty() ? "" : " at ", origin.source));
  }
  return hander.Print();
}

}  // namespace

std::optional<std::string> HandBack(const Graph& graph, const Convention& convention,
                                    std::vector<std::string>& notes) {
  const Lineage* lineage = LineageOf(graph);
  if (lineage == nullptr || (lineage->program.size() == 0 && !lineage->lost)) return std::nullopt;
  std::set<std::string> missed;
  absl::StatusOr<std::string> program = Edited(graph, convention, notes, missed);
  if (program.ok()) return *std::move(program);
  notes.push_back(Cat("the original program cannot be handed back: ", program.status().message(),
                      ". This one has the graph's own ops, without detach, no_grad or modules"));
  return std::nullopt;
}

}  // namespace graphopt::pt2

absl::StatusOr<graphopt::Graph> graphopt::WithWeightsToHandBack(Graph graph) {
  const Lineage* lineage = LineageOf(graph);
  if (lineage == nullptr || lineage->folded.empty() || lineage->program.size() == 0) return graph;
  GO_ASSIGN_OR_RETURN(const Convention convention, ConventionOf(graph));
  std::vector<std::string> notes;
  std::set<std::string> missed;
  // Any other obstacle is told when the program is written.
  pt2::Edited(graph, convention, notes, missed).IgnoreError();
  for (const Input& weight : std::exchange(EditLineage(graph)->folded, {})) {
    if (missed.contains(weight.name))
      GO_RETURN_IF_ERROR(graph.AddInput(weight, weight.data.type()).status());
  }
  return graph;
}
