// The nodes of a .pt2 file, and their arguments.
#include <algorithm>
#include <utility>

#include "ir/internal/formats/python_sizes.h"
#include "ir/internal/ops/signature.h"
#include "ir/src/formats/pt2/pt2_reader.h"
#include "ir/src/formats/pt2/pt2_values.h"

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

}  // namespace

absl::StatusOr<Arg> Pt2Reader::Lookup(const Json& name) const {
  GO_ASSIGN_OR_RETURN(const std::string_view text, name.String());
  const auto found = scope_.names.find(text);
  if (found == scope_.names.end()) return Invalid("no type is recorded for '", text, "'");
  return found->second;
}

// The signature refers to tensors by name, so those names must hold.
absl::Status Pt2Reader::Define(std::string_view name, const Arg& result) {
  Arg& meaning = scope_.names[name];
  if (meaning.is_value() && (!result.is_value() || inputs_.contains(meaning.value())))
    return Invalid("'", name, "' already names a tensor");
  meaning = result;
  return absl::OkStatus();
}

absl::StatusOr<Arg> Pt2Reader::ReadArg(const Json& arg) const {
  GO_ASSIGN_OR_RETURN(const Json held, arg.Choice());
  const std::string_view tag = held.key();
  if (tag == "as_tensor") return Lookup(held["name"]);
  if (tag == "as_device" || tag == "as_layout" || tag == "as_memory_format") return Arg();
  if (tag == "as_sym_int" || tag == "as_sym_bool" || tag == "as_sym_float") {
    if (held["as_name"]) return Lookup(held["as_name"]);
    return held["as_float"] ? ReadFloat(held["as_float"]) : sizes_.Read(held);
  }
  if (tag == "as_sym_ints" || tag == "as_tensors" || tag == "as_optional_tensors")
    return ReadList(held);
  return ReadConstant(held);
}

// Leaves out a None.
absl::StatusOr<Arg> Pt2Reader::ReadList(const Json& list) const {
  GO_ASSIGN_OR_RETURN(const std::vector<Json> items, list.Items());
  const bool of_sizes = list.key() == "as_sym_ints";
  Ints sizes;
  std::vector<ValueId> tensors;
  for (const Json& item : items) {
    if (item["as_none"]) continue;
    const Json name =
        of_sizes ? item["as_name"] : (item["name"] ? item : item["as_tensor"])["name"];
    GO_ASSIGN_OR_RETURN(const Arg arg, of_sizes && !name ? sizes_.Read(item) : Lookup(name));
    if (of_sizes && arg.is_value())
      return Unimplemented("a size depends on a tensor's values, through '", *name.String(), "'");
    if (of_sizes ? arg.kind() != Arg::Kind::kInt : !arg.is_value())
      return Invalid("a list mixes tensors and numbers");
    of_sizes ? sizes.push_back(arg.integer()) : tensors.push_back(arg.value());
  }
  return of_sizes ? Arg(std::move(sizes)) : Arg(std::move(tensors));
}

absl::Status Pt2Reader::ReadArguments(const Json& node, RecordedCall& call) const {
  GO_ASSIGN_OR_RETURN(const std::vector<Json> inputs, node["inputs"].Items());
  std::vector<NamedArg> derived;
  for (const Json& input : inputs) {
    GO_ASSIGN_OR_RETURN(const std::string_view name, input["name"].String());
    GO_ASSIGN_OR_RETURN(const Json held, input["arg"].Choice());
    NamedArg& named = call.args.emplace_back(NamedArg{std::string(name), {}});
    if (held.key() == "as_floats") {
      GO_ASSIGN_OR_RETURN(const std::vector<Json> items, held.Items());
      for (size_t i = 0; i < items.size(); ++i) {
        GO_ASSIGN_OR_RETURN(const Arg item, ReadFloat(items[i]));
        derived.push_back({Cat(name, ".", i), item});
      }
    } else {
      GO_ASSIGN_OR_RETURN(named.arg, ReadArg(input["arg"]));
    }
    if (held.key() == "as_optional_tensors") {
      GO_ASSIGN_OR_RETURN(const std::vector<Json> items, held.Items());
      Ints positions;
      for (int64_t i = 0; i < std::ssize(items); ++i) {
        if (!items[i]["as_none"]) positions.push_back(i);
      }
      derived.push_back({"positions", positions});
    }
    constexpr int64_t kKeyword = 2;
    if (input["kind"].Int().value_or(0) != kKeyword) ++call.num_positional;
  }
  call.args.insert(call.args.end(), derived.begin(), derived.end());
  return absl::OkStatus();
}

absl::Status Pt2Reader::ReadResults(const Json& node, RecordedCall& call) const {
  GO_ASSIGN_OR_RETURN(const std::vector<Json> outputs, node["outputs"].Items());
  for (const Json& output : outputs) {
    const bool tensors =
        output["as_tensor"] || output["as_tensors"] || output["as_optional_tensors"];
    GO_ASSIGN_OR_RETURN(const Arg result, tensors ? ReadArg(output) : Arg());
    if (!tensors) call.results.emplace_back();
    std::ranges::copy(ValuesIn(result), std::back_inserter(call.results));
  }
  return absl::OkStatus();
}

// A Python scalar is a size if the tensors' sizes decide it, and else a 0-D tensor.
absl::Status Pt2Reader::ReadScalar(const Json& node, const Json& result, RecordedCall& call) {
  GO_ASSIGN_OR_RETURN(const std::string_view name, result["as_name"].String());
  const std::string_view kind = result.key().substr(std::string_view("as_").size());
  if (kind != "sym_float") {
    // The range of a tensor's value is only asserted, so it must not simplify anything.
    const absl::StatusOr<int64_t> size =
        sizes_.Read(scope_.graph[Cat(kind, "_values")][name], &sized_);
    if (size.ok()) {
      Ints operands;
      const auto is_size = [&](const NamedArg& named) {
        if (!named.arg.is_number() || named.arg.kind() == Arg::Kind::kFloat) return false;
        operands.push_back(named.arg.integer());
        return true;
      };
      const bool of_sizes =
          ReadArguments(node, call).ok() && std::ranges::all_of(call.args, is_size);
      return Define(name, of_sizes ? SizeOfCall(call.target, operands, *size) : *size);
    }
    if (absl::IsResourceExhausted(size.status())) return size.status();
  }
  GO_RETURN_IF_ERROR(ReadArguments(node, call));
  const DType dtype = kind == "sym_int"    ? DType::kI64
                      : kind == "sym_bool" ? DType::kBool
                                           : DType::kF64;
  GO_ASSIGN_OR_RETURN(const ValueId scalar, importer_.AddNumber(call, name, dtype));
  return Define(name, scalar);
}

absl::Status Pt2Reader::ReadNode(const Json& node, RecordedCall& call, int depth) {
  const std::string_view target = call.target;
  if (target == "torch.ops.higher_order.cond") return ReadCond(node, call, depth);
  if (target == "torch.ops.higher_order.wrap_with_autocast") return ReadWrapper(node, true, depth);
  if (target == "torch.ops.higher_order.wrap_with_set_grad_enabled")
    return ReadWrapper(node, false, depth);
  GO_ASSIGN_OR_RETURN(const std::vector<Json> outputs, node["outputs"].Items());
  if (outputs.size() == 1) {
    GO_ASSIGN_OR_RETURN(const Json result, outputs[0].Choice());
    if (result.key().starts_with("as_sym_") && result["as_name"])
      return ReadScalar(node, result, call);
  }
  GO_RETURN_IF_ERROR(ReadResults(node, call));
  absl::Status refusal = importer_.Knows(target) ? ReadArguments(node, call) : Unimplemented("");
  if (refusal.ok()) {
    GO_ASSIGN_OR_RETURN(const std::string why, importer_.TryCall(call));
    if (why.empty()) return absl::OkStatus();
    refusal = Unimplemented(why);
  }
  return absl::IsUnimplemented(refusal) ? ReadUnknown(node, call, refusal) : refusal;
}

// The others say how far the graph and the importer's lists had come before the call.
void Pt2Reader::NoteCall(const Json& node, NodeId after, size_t written, size_t updated) {
  Pt2Reading::Call& call = reading_->calls[node.raw()];
  for (NodeId made = graph_.last(); made != after; made = graph_.previous(made))
    call.nodes.push_back(made);
  for (const Purifier::TensorId storage : std::span(importer_.written()).subspan(written))
    call.written.push_back(storage.index);
  for (const auto& [tensor, key] : std::span(importer_.updated()).subspan(updated))
    call.updated.emplace_back(tensor.index, key);
}

absl::Status Pt2Reader::ReadNodes(int depth) {
  GO_ASSIGN_OR_RETURN(const std::vector<Json> nodes, scope_.graph["nodes"].Items());
  int64_t position = 0;
  for (const Json& node : nodes) {
    RecordedCall call;
    GO_ASSIGN_OR_RETURN(call.target, node["target"].String());
    call.source = SourceLine(node["metadata"]["stack_trace"].String().value_or(""));
    const NodeId last = graph_.last();
    const size_t written = importer_.written().size();
    const size_t updated = importer_.updated().size();
    GO_RETURN_IF_ERROR(At(ReadNode(node, call, depth), call.target,
                          call.source.empty() ? "" : " at ", call.source));
    if (reading_ != nullptr) NoteCall(node, last, written, updated);
    if (depth == 0) importer_.SetPosition(++position);
  }
  return absl::OkStatus();
}

}  // namespace graphopt
