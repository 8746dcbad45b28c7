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
#include "ir/src/formats/pt2_archive.h"
#include "ir/src/formats/pt2_convention.h"
#include "ir/src/formats/pt2_values.h"
#include "ir/src/lexer.h"

namespace graphopt {
namespace {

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
  Reader(const Pt2Archive& archive, std::shared_ptr<const OpTable> ops)
      : archive_(archive), graph_(std::move(ops)) {}

  absl::StatusOr<Graph> Run() {
    const Json program = archive_.program();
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
    KeepCallingConvention(program, graph_);
    return std::move(graph_);
  }

 private:
  using Scope = std::unordered_map<std::string_view, ValueId>;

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
    if (tag != "as_tensors" && tag != "as_optional_tensors")
      return Unimplemented("arguments of the kind '", tag, "' are not supported");
    GO_ASSIGN_OR_RETURN(const std::vector<Json> items, held.Items());
    std::vector<ValueId> values;
    for (const Json& item : items) {
      if (item["as_none"]) continue;
      GO_ASSIGN_OR_RETURN(values.emplace_back(),
                          ReadTensor(tag == "as_tensors" ? item : item["as_tensor"]));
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

      GO_ASSIGN_OR_RETURN(const StoredWeight weight,
                          At(archive_.ReadWeight(input.target), "weight '", input.target, "'"));
      input.data = weight.data;
      storage = weight.storage;
      importer_.SetOffset(arg.value(), weight.offset);
    }
    (input.target.empty() ? user_inputs_[input.name] : weight_inputs_[input.target]) = arg.value();
    return importer_.AddInput(std::move(input), arg.value(), storage);
  }

  absl::Status ReadCall(const Json& node, RecordedCall& call) {
    GO_ASSIGN_OR_RETURN(const std::vector<Json> inputs, node["inputs"].Items());
    GO_ASSIGN_OR_RETURN(const std::vector<Json> outputs, node["outputs"].Items());
    std::vector<NamedArg> derived;
    for (const Json& input : inputs) {
      GO_ASSIGN_OR_RETURN(const std::string_view name, input["name"].String());
      const Json arg = input["arg"];
      if (arg["as_floats"]) {
        GO_ASSIGN_OR_RETURN(const std::vector<Json> items, arg["as_floats"].Items());
        for (size_t i = 0; i < items.size(); ++i) {
          GO_ASSIGN_OR_RETURN(const Arg item, ReadFloat(items[i]));
          derived.push_back({Cat(name, ".", i), item});
        }
      } else if (arg["as_optional_tensors"]) {
        GO_ASSIGN_OR_RETURN(const std::vector<Json> items, arg["as_optional_tensors"].Items());
        Ints positions;
        for (int64_t i = 0; i < std::ssize(items); ++i) {
          if (!items[i]["as_none"]) positions.push_back(i);
        }
        derived.push_back({"positions", positions});
      }
      NamedArg& named = call.args.emplace_back(NamedArg{std::string(name), {}});
      if (!arg["as_floats"]) {
        GO_ASSIGN_OR_RETURN(named.arg, ReadArg(arg));
      }
      constexpr int64_t kKeyword = 2;
      if (input["kind"].Int().value_or(0) != kKeyword) ++call.num_positional;
    }
    call.args.insert(call.args.end(), derived.begin(), derived.end());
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

  const Pt2Archive& archive_;
  Graph graph_;
  Importer importer_{graph_};
  Scope tensors_;
  std::map<std::string, ValueId> user_inputs_;
  std::map<std::string, ValueId> weight_inputs_;
};

}  // namespace

absl::StatusOr<Graph> ReadProgram(const Pt2Archive& archive, std::shared_ptr<const OpTable> ops) {
  return Reader(archive, std::move(ops)).Run();
}

}  // namespace graphopt
