#include "ir/src/formats/pt2/writer/hand_back/block_edit.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/internal/ops/declared.h"
#include "ir/src/formats/pt2/writer/layouts.h"

namespace graphopt::pt2 {
namespace {

bool ChecksMetadata(const Original::Call& call) {
  return OpName(call.target) == "_assert_tensor_metadata";
}

bool WritesInPlace(const OpTable& ops, std::string_view target) {
  const OpId op = ops.Find(target);
  const Declaration* declaration = op ? DeclarationOf(ops[op]) : nullptr;
  return declaration != nullptr ? !declaration->written.empty() : OpName(target).ends_with('_');
}

std::string TensorJson(const std::string& name) {
  return Tagged("as_tensor", Tagged("name", Quoted(name)));
}

}  // namespace

BlockEdit::BlockEdit(Original& original, const Original::Block& block, Edits& edits,
                     Program& program, BlockEdit* outer, const Original::Call* call,
                     std::set<std::string> pinned)
    : original_(original),
      block_(block),
      edits_(edits),
      program_(program),
      outer_(outer),
      call_(call),
      pinned_(std::move(pinned)) {
  const Json json(block.json);
  for (std::string& name : NamesIn(json["outputs"])) pinned_.insert(std::move(name));
  used_ = computed_with_ = pinned_;
  const auto& names = original.names[block.json];
  const auto note_names = [&](const Json& arguments, bool defined) {
    for (const std::string& name : NamesIn(arguments)) {
      const auto found = names.find(name);
      if (found == names.end() || !own_names_.try_emplace(found->second, name).second || !defined)
        continue;
      defined_.insert(found->second);
      program.sizes().AddSource(name, original.tensors[found->second].recorded.type().shape);
    }
  };
  note_names(json["inputs"], true);
  for (const Original::Call* one : block.calls) {
    for (std::string& name : NamesIn(Json(one->json)["inputs"])) {
      if (!ChecksMetadata(*one)) computed_with_.insert(name);
      used_.insert(std::move(name));
    }
    note_names(Json(one->json)["outputs"], false);
  }
}

bool BlockEdit::Sees(uint32_t tensor) const {
  return defined_.contains(tensor) || (outer_ != nullptr && outer_->Sees(tensor));
}

const std::string& BlockEdit::NameOf(uint32_t tensor) {
  if (const std::optional<uint32_t> root = original_.tensors[tensor].version_of)
    return NameOf(*root);
  if (defined_.contains(tensor)) return own_names_.at(tensor);
  const std::string& outside = outer_->NameOf(tensor);
  const std::string& name = own_names_[tensor] = program_.names().ForValue(outside);
  defined_.insert(tensor);
  used_.insert(name);
  edits_.Push(
      Member(*call_->json, "inputs"),
      edits_.Parse(Object({{"name", Quoted("")}, {"arg", TensorJson(outside)}, {"kind", "1"}})));
  edits_.Push(Member(*block_.json, "inputs"), edits_.Parse(TensorJson(name)));
  edits_.Add(Member(*block_.json, "tensor_values"), name,
             edits_.Copy(*Json(outer_->block_.json)["tensor_values"][outside].raw()));
  return name;
}

void BlockEdit::Introduce(uint32_t tensor, const std::string& name) {
  own_names_[tensor] = name;
  defined_.insert(tensor);
}

void BlockEdit::TakeNodes(const Original::Call* like) {
  const Json metadata = like == nullptr ? Json(nullptr) : Json(like->json)["metadata"];
  for (const std::string& text : program_.TakeNodes()) {
    JsonValue node = edits_.Parse(text);
    if (metadata) edits_.Set(node, "metadata", edits_.Copy(*metadata.raw()));
    for (std::string& name : NamesIn(Json(&node)["outputs"])) new_names_.insert(std::move(name));
    entries_.push_back({std::move(node), nullptr});
  }
}

void BlockEdit::Pass(const Original::Call& call, bool kept) {
  defined_.insert(call.results.begin(), call.results.end());
  for (const uint32_t id : call.versions) {
    if (Sees(original_.tensors[id].version_of.value_or(id))) defined_.insert(id);
  }
  if (kept) entries_.push_back({std::move(*call.json), &call});
}

const std::string& BlockEdit::Renamed(const std::string& name) const {
  const auto found = renames_.find(name);
  return found == renames_.end() ? name : found->second;
}

void BlockEdit::Redefine(uint32_t tensor, const std::string& name, bool fresh) {
  const std::string& own = own_names_.at(tensor);
  if (fresh) {
    renames_[name] = own;
  } else {
    renames_[own] = Renamed(name);
  }
}

// PyTorch saves a block that only writes, but cannot load it.
void BlockEdit::GiveAResult() {
  const ProgramTensor result = program_[Full(program_, {DType::kBool, {}}, false)];
  const std::string outside = program_.names().ForValue(result.name);
  TakeNodes(call_);
  pinned_.insert(result.name);
  edits_.Push(Member(*block_.json, "outputs"), edits_.Parse(TensorJson(result.name)));
  edits_.Set(*call_->json, "outputs", edits_.Parse(List({TensorJson(outside)})));
  edits_.Add(Member(*outer_->block_.json, "tensor_values"), outside,
             edits_.Parse(TensorMetaJson(result)));
}

std::set<std::string> BlockEdit::Finish(const std::set<uint32_t>& gone) {
  if (outer_ != nullptr && ItemsIn(Json(block_.json)["outputs"]).empty()) GiveAResult();
  const auto rename = [&](JsonValue& name) { name = edits_.Text(Renamed(TextOf(Json(&name)))); };
  std::set<std::string> doomed;
  for (const uint32_t tensor : gone) {
    if (defined_.contains(tensor)) doomed.insert(own_names_.at(tensor));
  }
  const auto any_in = [](const std::vector<std::string>& names, const std::set<std::string>& set) {
    return std::ranges::any_of(names, [&](const std::string& name) { return set.contains(name); });
  };
  for (auto& [json, call] : entries_) {
    ForEachName(Member(json, "inputs"), rename);
    if (call == nullptr) {
      ForEachName(Member(json, "outputs"), rename);
      rename(Member(json, "name"));
    }
    if (!any_in(NamesIn(Json(&json)["inputs"]), doomed)) continue;
    for (std::string& name : NamesIn(Json(&json)["outputs"])) doomed.insert(std::move(name));
  }

  std::set<std::string> live = pinned_;
  std::set<std::string> dropped = omitted_;
  std::vector<Entry*> kept;
  for (Entry& entry : std::views::reverse(entries_)) {
    const Json node(&entry.json);
    const std::vector<std::string> results = NamesIn(node["outputs"]);
    const std::string target = TextOf(node["target"]);
    const Original::Call* call = entry.call;
    const bool may_go = call == nullptr
                            ? !results.empty() && !WritesInPlace(original_.graph.ops(), target)
                            : (call->is_plain || call->is_absorbed_draw) && call->written.empty() &&
                                  call->updated.empty() &&
                                  (any_in(results, used_) || any_in(results, doomed));
    const bool is_idle_write = call != nullptr && call->is_plain_in_place &&
                               any_in(results, used_) && !IsRead(*call, live);
    if ((may_go || is_idle_write) && !any_in(results, live)) {
      dropped.insert(results.begin(), results.end());
      continue;
    }
    kept.push_back(&entry);
    // A check of a tensor's type goes when the tensor's other users have gone.
    const std::vector<std::string> operands = NamesIn(node["inputs"]);
    if (call != nullptr && ChecksMetadata(*call) &&
        (any_in(operands, computed_with_) || any_in(operands, doomed)))
      continue;
    live.insert(operands.begin(), operands.end());
  }
  JsonValue nodes(rapidjson::kArrayType);
  for (Entry* entry : std::views::reverse(kept)) {
    if (entry->call != nullptr && ChecksMetadata(*entry->call)) {
      std::vector<std::string> checked = NamesIn(Json(&entry->json)["inputs"]);
      if (any_in(checked, dropped) || any_in(checked, doomed)) continue;
      live.insert(checked.begin(), checked.end());
    }
    edits_.Push(nodes, std::move(entry->json));
  }
  edits_.Set(*block_.json, "nodes", std::move(nodes));
  if (outer_ != nullptr) DropOperands(live, doomed);
  WriteTypes(dropped);
  is_whole_ =
      std::ranges::none_of(omitted_, [&](const std::string& name) { return live.contains(name); });
  return live;
}

// Whether anyone may see what the call writes, given the names that are read after it.
bool BlockEdit::IsRead(const Original::Call& call, const std::set<std::string>& live) const {
  const Original::Storage& storage =
      original_.storages.at(original_.tensors.at(call.results[0]).storage);
  if (storage.is_input || storage.outputs > 0 || storage.addressed || storage.is_shared ||
      storage.first_alias != INT64_MAX)
    return true;
  return std::ranges::any_of(storage.tensors, [&](uint32_t id) {
    const Original::Call* maker = original_.tensors.at(id).call;
    const auto name = own_names_.find(id);
    return maker == nullptr || maker->block != &block_ || name == own_names_.end() ||
           live.contains(name->second) || renames_.contains(name->second);
  });
}

void BlockEdit::DropOperands(const std::set<std::string>& live,
                             const std::set<std::string>& doomed) {
  JsonValue& inputs = Member(*block_.json, "inputs");
  JsonValue& operands = Member(*call_->json, "inputs");
  for (rapidjson::SizeType i = inputs.Size(); i-- > 0;) {
    const std::string name = TextOf(Json(&inputs[i])["as_tensor"]["name"]);
    if (live.contains(name) || !(used_.contains(name) || doomed.contains(name))) continue;
    inputs.Erase(inputs.Begin() + i);
    operands.Erase(operands.Begin() + block_.first_operand + i);
  }
}

// A new tensor that took an old name has the type that was recorded for that.
void BlockEdit::WriteTypes(const std::set<std::string>& dropped) {
  JsonValue types(rapidjson::kObjectType);
  for (auto& [key, type] : Member(*block_.json, "tensor_values").GetObject()) {
    const std::string name = TextOf(Json(&key));
    if (!dropped.contains(name) && !renames_.contains(name))
      edits_.Add(types, name, std::move(type));
  }
  for (TensorId id{0}; id.index < program_.num_tensors(); ++id.index) {
    const std::string& name = program_[id].name;
    if (new_names_.contains(name) && !dropped.contains(name) && !renames_.contains(name))
      edits_.Add(types, name, edits_.Parse(TensorMetaJson(program_[id])));
  }
  edits_.Set(*block_.json, "tensor_values", std::move(types));
  const SizeCalls& sizes = program_.sizes();
  for (const auto& [key, values] : {std::pair("sym_int_values", &sizes.integer_values()),
                                    {"sym_bool_values", &sizes.condition_values()},
                                    {"sym_float_values", &sizes.float_values()}}) {
    if (!values->empty() && !Json(block_.json)[key])
      edits_.Set(*block_.json, key, edits_.Parse("{}"));
    for (const auto& [name, json] : *values) {
      if (!dropped.contains(name)) edits_.Add(Member(*block_.json, key), name, edits_.Parse(json));
    }
  }
}

}  // namespace graphopt::pt2
