// The archives that torch.export.save writes, from torch 2.9 on.
#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>

#include "ir/src/dtypes.h"
#include "ir/src/formats/formats.h"
#include "ir/src/formats/importer.h"
#include "ir/src/formats/json.h"
#include "ir/src/formats/zip.h"
#include "ir/src/lexer.h"

namespace graphopt {
namespace {

constexpr int kSchemaMajor = 8;

absl::Status SymbolicSizes() {
  return Unimplemented("symbolic sizes are not supported; export without dynamic_shapes");
}

absl::Status PickledWeights() {
  return Unimplemented(
      "saved by torch 2.8 or earlier, whose weights are pickled; "
      "save it again with torch 2.9 or later");
}

absl::StatusOr<int64_t> ReadSize(const Json& size) {
  GO_ASSIGN_OR_RETURN(const Json choice, size.Choice());
  if (choice.key() != "as_int") return SymbolicSizes();
  return choice.Int();
}

absl::StatusOr<DType> ReadDType(const Json& json) {
  GO_ASSIGN_OR_RETURN(const int64_t code, json.Int());
  const DTypeInfo* info = FindDTypeByCode(code);
  if (info == nullptr)
    return Unimplemented("dtype code ", code, " is not supported (9 to 11 are complex)");
  return info->dtype;
}

absl::StatusOr<Arg> ReadFloat(const Json& json) {
  const std::string_view word = json.String().value_or("");
  if (word == "NaN") return Arg(std::numeric_limits<double>::quiet_NaN());
  if (word == "Infinity") return Arg(std::numeric_limits<double>::infinity());
  if (word == "-Infinity") return Arg(-std::numeric_limits<double>::infinity());
  return json.Number();
}

absl::StatusOr<RecordedTensor> ReadTensorMeta(std::string_view name, const Json& meta) {
  RecordedTensor tensor;
  tensor.name = name;
  GO_ASSIGN_OR_RETURN(tensor.dtype, ReadDType(meta["dtype"]));
  GO_ASSIGN_OR_RETURN(tensor.layout.shape, meta["sizes"].IntList(ReadSize));
  GO_ASSIGN_OR_RETURN(tensor.layout.strides, meta["strides"].IntList(ReadSize));
  GO_ASSIGN_OR_RETURN(tensor.layout.offset, ReadSize(meta["storage_offset"]));
  GO_RETURN_IF_ERROR(CheckType(tensor.type()));
  constexpr int64_t kStridedLayout = 7;
  if (meta["layout"].Int().value_or(kStridedLayout) != kStridedLayout) {
    return Unimplemented("sparse tensors are not supported");
  }
  if (!tensor.layout.FitsIn(int64_t{1} << 56))
    return Invalid("bad strides ", tensor.layout.strides);
  tensor.device =
      Cat(meta["device"]["type"].String().value_or(""), meta["device"]["index"].Int().value_or(0));
  return tensor;
}

// "model.py:13" for the innermost frame of a Python stack trace.
std::string SourceLine(std::string_view trace) {
  constexpr std::string_view kFile = "File \"";
  constexpr std::string_view kLine = "\", line ";
  const size_t frame = trace.rfind(kFile);
  const size_t line = trace.find(kLine, frame);
  if (line == std::string_view::npos) return "";
  std::string_view path = trace.substr(frame, line - frame);
  path.remove_prefix(path.find_last_of("/\\\"") + 1);
  const std::string_view number = trace.substr(line + kLine.size());
  return Cat(path, ":", number.substr(0, number.find_first_not_of("0123456789")));
}

// The raw weights of one folder of the archive.
class WeightFolder {
 public:
  absl::Status Open(const ZipArchive& archive, const std::string& folder,
                    const std::string& config) {
    archive_ = &archive;
    folder_ = folder;
    GO_ASSIGN_OR_RETURN(const std::string text, archive.Read(folder + config));
    GO_ASSIGN_OR_RETURN(const Json root, ParseJson(text, document_));
    GO_ASSIGN_OR_RETURN(const std::vector<Json> entries, root["config"].Items());
    for (const Json& entry : entries) entries_.emplace(entry.key(), entry);
    return absl::OkStatus();
  }

  bool Has(std::string_view target) const { return entries_.contains(target); }

  // Gives the tensor, and sets `storage` to the name of its file.
  absl::StatusOr<Tensor> Read(std::string_view target, std::string& storage) const {
    const auto entry = entries_.find(target);
    if (entry == entries_.end()) return Invalid("the archive has no data for it");
    if (entry->second["use_pickle"].Bool().value_or(false)) {
      return Unimplemented(
          "it is pickled, as tensor subclasses are; only plain tensors are supported");
    }
    GO_ASSIGN_OR_RETURN(const RecordedTensor meta,
                        ReadTensorMeta(target, entry->second["tensor_meta"]));
    GO_ASSIGN_OR_RETURN(const std::string_view file, entry->second["path_name"].String());
    storage = Cat(folder_, file);
    GO_ASSIGN_OR_RETURN(const std::string bytes, archive_->Read(storage));
    const int size = SizeBytes(meta.dtype);
    const int64_t numel = meta.type().numel();
    if (!meta.layout.FitsIn(std::ssize(bytes) / size))
      return Invalid(storage, " is too short for ", meta.type());
    if (numel == 0) return Tensor(meta.type());
    if (meta.layout.IsDense()) {
      return TensorFromBytes(
          meta.type(), std::string_view(bytes).substr(meta.layout.offset * size, numel * size));
    }
    std::string gathered(numel * size, '\0');
    for (int64_t i = 0; i < numel; ++i) {
      std::memcpy(&gathered[i * size], &bytes[meta.layout.SourceIndex(i) * size], size);
    }
    return TensorFromBytes(meta.type(), gathered);
  }

 private:
  const ZipArchive* archive_ = nullptr;
  std::string folder_;
  rapidjson::Document document_;
  std::map<std::string_view, Json> entries_;
};

struct Wrapper {
  Json graph;
  std::vector<Json> operands;
};

// A call of a subgraph under a mode that changes no value: no_grad, or autocast switched off.
std::optional<Wrapper> AsIdleWrapper(const Json& node) {
  const std::string_view target = node["target"].String().value_or("");
  const bool autocast = target == "torch.ops.higher_order.wrap_with_autocast";
  if (!autocast && target != "torch.ops.higher_order.wrap_with_set_grad_enabled")
    return std::nullopt;
  // The subgraph follows (enabled), or (device, dtype, enabled, cache_enabled).
  const int position = autocast ? 4 : 1;
  const std::vector<Json> inputs = node["inputs"].Items().value_or(std::vector<Json>{});
  if (std::ssize(inputs) <= position ||
      (autocast && inputs[2]["arg"]["as_bool"].Bool().value_or(true)))
    return std::nullopt;
  Wrapper wrapper{inputs[position]["arg"]["as_graph"]["graph"], {}};
  for (size_t i = position + 1; i < inputs.size(); ++i)
    wrapper.operands.push_back(inputs[i]["arg"]);
  return wrapper;
}

class Reader {
 public:
  explicit Reader(std::shared_ptr<const OpTable> ops) : graph_(std::move(ops)) {}

  absl::StatusOr<Graph> Run(const ZipArchive& archive) {
    GO_ASSIGN_OR_RETURN(const Json program, OpenProgram(archive));
    const Json module = program["graph_module"];
    GO_ASSIGN_OR_RETURN(const std::vector<Json> nodes, module["graph"]["nodes"].Items());
    GO_RETURN_IF_ERROR(DeclareTensors(module["graph"]));
    GO_RETURN_IF_ERROR(CheckOpsAreKnown(nodes));

    GO_ASSIGN_OR_RETURN(const auto inputs,
                        Paired(module["signature"]["input_specs"], module["graph"]["inputs"]));
    for (const auto& [spec, arg] : inputs) GO_RETURN_IF_ERROR(ReadInput(spec, arg));
    for (const Json& node : nodes) GO_RETURN_IF_ERROR(ReadNode(node));
    GO_ASSIGN_OR_RETURN(const auto outputs,
                        Paired(module["signature"]["output_specs"], module["graph"]["outputs"]));
    for (const auto& [spec, arg] : outputs) GO_RETURN_IF_ERROR(At(ReadOutput(spec, arg), "output"));
    GO_RETURN_IF_ERROR(importer_.Finish());
    KeepCallingConvention(module["module_call_graph"]);
    return std::move(graph_);
  }

 private:
  using Scope = std::unordered_map<std::string_view, ValueId>;

  absl::StatusOr<Json> OpenProgram(const ZipArchive& archive) {
    // The root folder is named after the file as it was saved.
    constexpr std::string_view kModel = "/models/model.json";
    const std::vector<std::string> names = archive.Names();
    const auto find = [&](std::string_view end) {
      return std::ranges::find_if(names,
                                  [&](const std::string& name) { return name.ends_with(end); });
    };
    if (find("serialized_exported_program.json") != names.end() ||
        find("/data/weights/model.pt") != names.end()) {
      return PickledWeights();
    }
    const auto model = find(kModel);
    if (model == names.end())
      return Invalid("no exported program in this archive; write one with torch.export.save");
    const std::string root = model->substr(0, model->size() - kModel.size());
    GO_ASSIGN_OR_RETURN(const std::string text, archive.Read(*model));
    GO_ASSIGN_OR_RETURN(const Json program, At(ParseJson(text, document_), *model));
    GO_ASSIGN_OR_RETURN(const int64_t major, program["schema_version"]["major"].Int());
    if (major != kSchemaMajor)
      return Unimplemented("export schema ", major, " is not supported, only ", kSchemaMajor);
    GO_RETURN_IF_ERROR(
        weights_.Open(archive, root + "/data/weights/", "model_weights_config.json"));
    GO_RETURN_IF_ERROR(
        constants_.Open(archive, root + "/data/constants/", "model_constants_config.json"));
    return program;
  }

  absl::Status DeclareTensors(const Json& graph) {
    GO_ASSIGN_OR_RETURN(const std::vector<Json> metas, graph["tensor_values"].Items());
    for (const Json& meta : metas) {
      GO_ASSIGN_OR_RETURN(RecordedTensor tensor,
                          At(ReadTensorMeta(meta.key(), meta), "'", meta.key(), "'"));
      tensors_[meta.key()] = importer_.Declare(std::move(tensor));
    }
    return absl::OkStatus();
  }

  absl::Status CheckOpsAreKnown(std::vector<Json> nodes) const {
    std::set<std::string_view> targets;
    for (size_t i = 0; i < nodes.size(); ++i) {
      GO_ASSIGN_OR_RETURN(const std::string_view target, nodes[i]["target"].String());
      if (const std::optional<Wrapper> wrapper = AsIdleWrapper(nodes[i])) {
        GO_ASSIGN_OR_RETURN(const std::vector<Json> inner, wrapper->graph["nodes"].Items());
        nodes.insert(nodes.end(), inner.begin(), inner.end());
      } else {
        targets.insert(target);
      }
    }
    constexpr std::string_view kPrefix = "torch.ops.";
    std::vector<std::string_view> unknown;
    for (const std::string_view target : targets) {
      if (!importer_.Knows(target))
        unknown.push_back(target.substr(target.starts_with(kPrefix) ? kPrefix.size() : 0));
    }
    return unknown.empty() ? absl::OkStatus() : Unimplemented("unsupported ops: ", Join(unknown));
  }

  // Each spec's choice, with its argument.
  static absl::StatusOr<std::vector<std::pair<Json, Json>>> Paired(const Json& spec_list,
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

  absl::StatusOr<ValueId> ReadTensor(const Json& tensor) const {
    GO_ASSIGN_OR_RETURN(const std::string_view name, tensor["name"].String());
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) return Invalid("no type is recorded for '", name, "'");
    return found->second;
  }

  absl::StatusOr<Arg> ReadArg(const Json& arg) const {
    GO_ASSIGN_OR_RETURN(const Json held, arg.Choice());
    const std::string_view tag = held.key();
    if (tag == "as_tensor") return ReadTensor(held);
    if (tag == "as_none" || tag == "as_device" || tag == "as_layout" || tag == "as_memory_format")
      return Arg();
    if (tag == "as_int") return held.Int();
    if (tag == "as_bool") return held.Bool();
    if (tag == "as_float") return ReadFloat(held);
    if (tag == "as_scalar_type") return ReadDType(held);
    if (tag == "as_sym_int") return ReadSize(held);
    if (tag == "as_ints") return held.IntList(&Json::Int);
    if (tag == "as_sym_ints") return held.IntList(ReadSize);
    if (tag == "as_bools") return held.IntList(&Json::Bool);
    if (tag == "as_string") {
      GO_ASSIGN_OR_RETURN(const std::string_view text, held.String());
      return Arg(std::string(text));
    }
    if (tag != "as_tensors")
      return Unimplemented("arguments of the kind '", tag, "' are not supported");
    GO_ASSIGN_OR_RETURN(const std::vector<Json> items, held.Items());
    std::vector<ValueId> values;
    for (const Json& item : items) {
      GO_ASSIGN_OR_RETURN(values.emplace_back(), ReadTensor(item));
    }
    return Arg(std::move(values));
  }

  absl::Status ReadInput(const Json& spec, const Json& recorded) {
    GO_ASSIGN_OR_RETURN(const Arg arg, At(ReadArg(recorded), "input"));
    if (!arg.is_value()) {
      if (arg.kind() == Arg::Kind::kValues) return Invalid("an input is a list of tensors");
      const std::string name(spec["name"].String().value_or(""));
      return graph_
          .AddInput({.name = name.empty() ? Cat("input_", graph_.inputs().size()) : name,
                     .kind = Input::Kind::kFixed,
                     .fixed = arg},
                    {})
          .status();
    }
    Input input{.name = importer_.recorded(arg.value()).name};
    std::string storage;
    if (spec.key() != "user_input") {
      if (spec.key() == "parameter") input.kind = Input::Kind::kParameter;
      if (spec.key() == "buffer") input.kind = Input::Kind::kBuffer;
      if (spec.key() == "tensor_constant") input.kind = Input::Kind::kConstant;
      if (input.kind == Input::Kind::kUser)
        return Unimplemented("inputs of the kind '", spec.key(), "' are not supported");
      const std::string key = Cat(spec.key(), "_name");
      GO_ASSIGN_OR_RETURN(input.target, spec[key].String());
      input.persistent = spec["persistent"].Bool().value_or(true);
      const WeightFolder& folder = weights_.Has(input.target) ? weights_ : constants_;
      GO_ASSIGN_OR_RETURN(input.data,
                          At(folder.Read(input.target, storage), "weight '", input.target, "'"));
    }
    (input.target.empty() ? user_inputs_[input.name] : weight_inputs_[input.target]) = arg.value();
    return importer_.AddInput(std::move(input), arg.value(), storage);
  }

  absl::Status ReadCall(const Json& node, RecordedCall& call) {
    GO_ASSIGN_OR_RETURN(const std::vector<Json> inputs, node["inputs"].Items());
    GO_ASSIGN_OR_RETURN(const std::vector<Json> outputs, node["outputs"].Items());
    for (const Json& input : inputs) {
      NamedArg& named = call.args.emplace_back();
      GO_ASSIGN_OR_RETURN(named.name, input["name"].String());
      GO_ASSIGN_OR_RETURN(named.arg, ReadArg(input["arg"]));
      constexpr int64_t kKeyword = 2;
      if (input["kind"].Int().value_or(0) != kKeyword) ++call.num_positional;
    }
    for (const Json& output : outputs) {
      GO_ASSIGN_OR_RETURN(const Arg result, ReadArg(output));
      if (result.kind() == Arg::Kind::kValues) {
        call.results.insert(call.results.end(), result.values().begin(), result.values().end());
      } else {
        call.results.push_back(result.is_value() ? result.value() : ValueId{});
      }
    }
    return importer_.AddCall(call);
  }

  // Gives the tensors of `from`, in the current scope, the names of `to` in `scope`.
  absl::Status Pass(const std::vector<Json>& from, const Json& to, Scope& scope) const {
    GO_ASSIGN_OR_RETURN(const std::vector<Json> names, to.Items());
    if (names.size() != from.size())
      return Invalid("a subgraph's ", to.key(), " do not fit its call");
    for (size_t i = 0; i < from.size(); ++i) {
      GO_ASSIGN_OR_RETURN(const Arg arg, ReadArg(from[i]));
      if (!arg.is_value()) continue;
      GO_ASSIGN_OR_RETURN(const std::string_view name, names[i]["as_tensor"]["name"].String());
      scope[name] = arg.value();
    }
    return absl::OkStatus();
  }

  // Reads the subgraph in its place. It has names of its own.
  absl::Status Inline(const Json& node, const Wrapper& wrapper, int depth) {
    if (depth > kMaxNesting)
      return Invalid("subgraphs are nested deeper than the limit of ", kMaxNesting);
    Scope operands;
    GO_RETURN_IF_ERROR(Pass(wrapper.operands, wrapper.graph["inputs"], operands));
    Scope outer = std::exchange(tensors_, {});
    GO_RETURN_IF_ERROR(DeclareTensors(wrapper.graph));
    for (const auto& [name, tensor] : operands) tensors_[name] = tensor;
    GO_ASSIGN_OR_RETURN(const std::vector<Json> nodes, wrapper.graph["nodes"].Items());
    for (const Json& inner : nodes) GO_RETURN_IF_ERROR(ReadNode(inner, depth + 1));
    GO_ASSIGN_OR_RETURN(const std::vector<Json> results, wrapper.graph["outputs"].Items());
    GO_RETURN_IF_ERROR(Pass(results, node["outputs"], outer));
    tensors_ = std::move(outer);
    return absl::OkStatus();
  }

  absl::Status ReadNode(const Json& node, int depth = 0) {
    if (const std::optional<Wrapper> wrapper = AsIdleWrapper(node))
      return Inline(node, *wrapper, depth);
    RecordedCall call;
    GO_ASSIGN_OR_RETURN(call.target, node["target"].String());
    call.source = SourceLine(node["metadata"]["stack_trace"].String().value_or(""));
    return At(ReadCall(node, call), call.target, call.source.empty() ? "" : " at ", call.source);
  }

  absl::Status ReadOutput(const Json& spec, const Json& recorded) {
    GO_ASSIGN_OR_RETURN(const Arg arg, ReadArg(recorded));
    constexpr std::string_view kMutation = "_mutation";
    if (!spec.key().ends_with(kMutation)) return importer_.AddOutput(arg);
    const std::string key =
        Cat(spec.key().substr(0, spec.key().size() - kMutation.size()), "_name");
    GO_ASSIGN_OR_RETURN(const std::string_view name, spec[key].String());
    const auto& inputs = spec.key() == "user_input_mutation" ? user_inputs_ : weight_inputs_;
    const auto input = inputs.find(std::string(name));
    if (input == inputs.end() || !arg.is_value()) return Invalid("cannot write to '", name, "'");
    return importer_.AddMutation(input->second, arg.value());
  }

  // How the flat inputs and outputs nest in Python.
  void KeepCallingConvention(const Json& call_graph) {
    const std::vector<Json> modules = call_graph.Items().value_or(std::vector<Json>{});
    if (modules.empty()) return;
    const Json signature = modules[0]["signature"];
    for (const std::string_view key : {"in_spec", "out_spec"}) {
      if (const auto spec = signature[key].String(); spec.ok())
        graph_.metadata()[Cat("torch.", key)] = *spec;
    }
    std::vector<std::string_view> names;
    for (const Json& name : signature["forward_arg_names"].Items().value_or(std::vector<Json>{})) {
      names.push_back(name.String().value_or(""));
    }
    if (!names.empty()) graph_.metadata()["torch.forward_arg_names"] = Join(names, ",");
  }

  Graph graph_;
  Importer importer_{graph_};
  rapidjson::Document document_;
  WeightFolder weights_;
  WeightFolder constants_;
  Scope tensors_;
  std::map<std::string, ValueId> user_inputs_;
  std::map<std::string, ValueId> weight_inputs_;
};

}  // namespace

absl::StatusOr<Graph> DecodePt2(std::string_view bytes, std::shared_ptr<const OpTable> ops) {
  GO_ASSIGN_OR_RETURN(const ZipArchive archive, ZipArchive::Open(bytes));
  return Reader(std::move(ops)).Run(archive);
}

}  // namespace graphopt
