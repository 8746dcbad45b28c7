// The signature of the program that torch.export.save writes: its inputs, guards and outputs.
#include <utility>

#include "ir/internal/core/lineage.h"
#include "ir/src/formats/pt2/pt2_reader.h"
#include "ir/src/formats/pt2/pt2_values.h"

namespace graphopt {
namespace {

// Each spec's choice, with its argument.
absl::StatusOr<std::vector<std::pair<Json, Json>>> Paired(const Json& spec_list,
                                                          const Json& arg_list) {
  GO_ASSIGN_OR_RETURN(const std::vector<Json> specs, spec_list.Items());
  GO_ASSIGN_OR_RETURN(const std::vector<Json> args, arg_list.Items());
  if (specs.size() != args.size())
    return Invalid(spec_list.key(), " and ", arg_list.key(), " differ in length");
  std::vector<std::pair<Json, Json>> pairs;
  for (size_t i = 0; i < specs.size(); ++i) {
    GO_ASSIGN_OR_RETURN(const Json spec, specs[i].Choice());
    pairs.emplace_back(spec, args[i]);
  }
  return pairs;
}

std::vector<Json> ItemsOf(const Json& list) { return list.Items().value_or(std::vector<Json>{}); }

std::vector<std::string> StringsOf(const Json& list) {
  std::vector<std::string> texts;
  for (const Json& text : ItemsOf(list)) texts.emplace_back(text.String().value_or(""));
  return texts;
}

Convention NestingOf(const Json& module) {
  Convention nesting;
  nesting.custom = module["metadata"]["custom"].String().value_or("");
  const std::vector<Json> modules = ItemsOf(module["module_call_graph"]);
  if (modules.empty()) return nesting;
  const Json signature = modules[0]["signature"];
  nesting.in_spec = signature["in_spec"].String().value_or("");
  nesting.out_spec = signature["out_spec"].String().value_or("");
  nesting.forward_arg_names = StringsOf(signature["forward_arg_names"]);
  for (const Json& type : ItemsOf(module["treespec_namedtuple_fields"]))
    nesting.named_tuples.emplace_back(type.key(), StringsOf(type["field_names"]));
  return nesting;
}

}  // namespace

absl::StatusOr<Graph> Pt2Reader::Run() {
  StartLineage(graph_);
  const Json program = archive_.program();
  const Json module = program["graph_module"];
  GO_RETURN_IF_ERROR(sizes_.Declare(program));
  GO_RETURN_IF_ERROR(EnterGraph(module["graph"]));
  top_names_ = scope_.names;
  GO_ASSIGN_OR_RETURN(const auto inputs,
                      Paired(module["signature"]["input_specs"], module["graph"]["inputs"]));
  for (const auto& [spec, arg] : inputs) GO_RETURN_IF_ERROR(ReadInput(spec, arg));
  for (const Json& guard : ItemsOf(program["guards_code"])) {
    GO_ASSIGN_OR_RETURN(const std::string_view text, guard.String());
    GO_RETURN_IF_ERROR(importer_.AddInputGuard(text, sizes_.symbols()));
  }
  GO_RETURN_IF_ERROR(ReadNodes(0));
  NoteNames();
  if (reading_ != nullptr) reading_->versions = importer_.versions();
  GO_ASSIGN_OR_RETURN(const auto outputs,
                      Paired(module["signature"]["output_specs"], module["graph"]["outputs"]));
  for (const auto& [spec, arg] : outputs) GO_RETURN_IF_ERROR(At(ReadOutput(spec, arg), "output"));
  GO_RETURN_IF_ERROR(importer_.FinishProgram(NestingOf(module)));
  for (const Symbol& symbol : SymbolsOf(graph_)) {
    if (!sized_.contains(symbol))
      return Unimplemented("the size ", symbol.name, " depends on a tensor's values");
  }
  return std::move(graph_);
}

absl::Status Pt2Reader::EnterGraph(const Json& graph) {
  scope_ = {graph};
  GO_ASSIGN_OR_RETURN(const std::vector<Json> metas, graph["tensor_values"].Items());
  for (const Json& meta : metas) {
    GO_ASSIGN_OR_RETURN(RecordedTensor tensor,
                        At(ReadTensorMeta(meta.key(), meta, &sizes_), "'", meta.key(), "'"));
    const ValueId declared = importer_.DeclareTensor(std::move(tensor));
    scope_.names[meta.key()] = declared;
    if (meta["requires_grad"].Bool().value_or(false)) requiring_grad_.insert(declared);
  }
  return absl::OkStatus();
}

void Pt2Reader::NoteNames() {
  if (reading_ == nullptr) return;
  auto& names = reading_->names[scope_.graph.raw()];
  // A Python number may be a value of the graph too.
  for (const Json& meta : scope_.graph["tensor_values"].Items().value_or(std::vector<Json>{})) {
    const std::string_view name = meta.key();
    const Arg& meaning = scope_.names.at(name);
    if (!meaning.is_value() || importer_.KeyOf(meaning.value()).empty()) continue;
    const ValueId tensor = meaning.value();
    names[std::string(name)] = tensor.index;
    reading_->tensors[tensor.index] = {importer_.recorded(tensor), importer_.KeyOf(tensor),
                                       importer_.StorageOf(tensor).index};
  }
}

absl::Status Pt2Reader::ReadInput(const Json& spec, const Json& recorded) {
  if (spec.key() == "user_input" && !recorded["as_tensor"] &&
      recorded.Choice().value_or(recorded)["as_name"]) {
    return Unimplemented("an input is a number that may vary; pass it as a tensor, or fix it");
  }
  GO_ASSIGN_OR_RETURN(const Arg arg, At(ReadArg(recorded), "input"));
  if (!arg.is_value())
    return importer_.AddFixedInput(std::string(spec["name"].String().value_or("")), arg);
  const RecordedTensor& tensor = importer_.recorded(arg.value());
  for (const int64_t size : tensor.type().shape) CollectSymbols(size, sized_);
  Input input;
  std::string storage;
  bool requires_grad = requiring_grad_.contains(arg.value());
  if (spec.key() == "parameter" || spec.key() == "buffer" || spec.key() == "tensor_constant") {
    const std::string key = Cat(spec.key(), "_name");
    GO_ASSIGN_OR_RETURN(input.target, spec[key].String());
    input.persistent = spec["persistent"].Bool().value_or(true);
    GO_ASSIGN_OR_RETURN(const StoredWeight weight,
                        At(archive_.ReadWeight(input.target), "weight '", input.target, "'"));
    input.data = weight.data;
    storage = weight.storage;
    // The program records a weight as the trace left it, and a write may have given it a history.
    requires_grad = weight.requires_grad.value_or(requires_grad && spec.key() == "parameter");
    if (weight.data) importer_.SetOffset(arg.value(), weight.offset);
  }
  inputs_.insert(arg.value());
  return importer_.AddTensorInput(spec.key(), std::move(input), arg.value(), storage,
                                  requires_grad);
}

absl::Status Pt2Reader::ReadOutput(const Json& spec, const Json& recorded) {
  GO_ASSIGN_OR_RETURN(const Arg arg, ReadArg(recorded));
  std::string target;
  for (const std::string_view key : {"buffer_name", "parameter_name", "user_input_name"})
    target += spec[key].String().value_or("");
  return importer_.AddResult(spec.key(), target, arg);
}

absl::StatusOr<Graph> ReadProgram(const Pt2Archive& archive, std::shared_ptr<const OpTable> ops) {
  return Pt2Reader(archive, std::move(ops), nullptr).Run();
}

absl::StatusOr<Pt2Reading> Reread(const Pt2Archive& archive, std::shared_ptr<const OpTable> ops) {
  Pt2Reading reading{Graph(ops)};
  GO_ASSIGN_OR_RETURN(reading.graph, Pt2Reader(archive, std::move(ops), &reading).Run());
  return reading;
}

}  // namespace graphopt
