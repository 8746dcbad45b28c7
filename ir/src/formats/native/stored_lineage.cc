#include "ir/src/formats/native/stored_lineage.h"

#include <map>
#include <utility>

#include "ir/internal/core/lineage.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/support/json.h"

namespace graphopt {
namespace {

// The constants' targets. A file's has its path after this.
constexpr std::string_view kFile = "graphopt.archive/";
constexpr std::string_view kProgram = "graphopt.program";
constexpr std::string_view kLabels = "graphopt.labels";

// The inputs, and then the nodes' results.
std::vector<ValueId> ValuesInOrder(const Graph& graph) {
  std::vector<ValueId> values;
  for (const Input& input : graph.inputs()) {
    if (input.value) values.push_back(input.value);
  }
  for (const NodeId node : graph.nodes()) {
    for (int i = 0; i < graph.num_results(node); ++i) values.push_back(graph.result(node, i));
  }
  return values;
}

std::map<ValueId, int64_t> Positions(const Graph& graph) {
  std::map<ValueId, int64_t> positions;
  for (const ValueId value : ValuesInOrder(graph)) positions.emplace(value, positions.size());
  return positions;
}

// Of all but the names of values and the elements of weights. Arguments at their defaults are left
// out, so that an op may gain one.
int64_t Fingerprint(const Graph& graph) {
  const std::map<ValueId, int64_t> positions = Positions(graph);
  uint32_t crc = 0;
  const auto add = [&](const auto&... parts) { crc = Crc32(crc, Cat(parts..., ";")); };
  const auto add_arg = [&](const Arg& arg) {
    for (const ValueId value : ValuesIn(arg)) add("%", positions.at(value));
    if (ValuesIn(arg).empty()) add(arg);
  };
  for (const Input& input : graph.inputs()) {
    add(input.name, static_cast<int>(input.kind), input.target, input.strides, input.fixed);
    if (input.value) add(graph.type(input.value));
  }
  for (const NodeId node : graph.nodes()) {
    const OpDef& def = graph.op_def(node);
    add(def.name);
    for (int i = 0; i < std::ssize(def.params); ++i) {
      const Arg arg = graph.arg(node, i);
      if (def.params[i].default_value == arg) continue;
      add(i);
      add_arg(arg);
    }
  }
  for (const Output& output : graph.outputs()) {
    add(output.strides);
    add_arg(output.arg);
  }
  for (const WriteBack& write : graph.write_backs()) add(write.input, positions.at(write.value));
  for (const auto& [key, text] : graph.metadata()) {
    if (key.starts_with("torch.")) add(key, text);
  }
  return crc;
}

// A value that is gone has a position beyond those of the others.
std::string LabelsJson(const Graph& graph, const Lineage& lineage) {
  std::map<ValueId, int64_t> positions = Positions(graph);
  JsonWriter json;
  json.Object([&] {
    json.Field("fingerprint", Fingerprint(graph));
    json.Write("labels");
    json.Object([&] {
      for (const auto& [key, index] : lineage.keys()) {
        const auto& [value, change, follows] = *lineage.Find(key);
        const int64_t position = positions.emplace(value, positions.size()).first->second;
        json.ListField(key, Ints{position, static_cast<int64_t>(change), follows ? 1 : 0});
      }
    });
    std::string changes;
    for (const NodeId node : graph.nodes())
      Append(changes, static_cast<int>(lineage.ChangeOf(node)));
    json.Field("changes", changes);
  });
  return json.text();
}

absl::Status ReadLabels(const Graph& graph, std::string_view text, Lineage& lineage) {
  JsonDocument document;
  GO_ASSIGN_OR_RETURN(const Json root, ParseJson(text, document));
  GO_ASSIGN_OR_RETURN(const int64_t fingerprint, root["fingerprint"].Int());
  lineage.lost = fingerprint != Fingerprint(graph);
  if (lineage.lost) return absl::OkStatus();
  const auto change_from = [](int64_t number) {
    return static_cast<Change>(std::clamp<int64_t>(number, 0, 2));
  };
  const std::vector<ValueId> values = ValuesInOrder(graph);
  GO_ASSIGN_OR_RETURN(const std::vector<Json> labels, root["labels"].Items());
  for (const Json& label : labels) {
    GO_ASSIGN_OR_RETURN(const Ints fields, label.IntList(&Json::Int));
    if (fields.size() != 3 || fields[0] < 0 || fields[0] >= INT32_MAX)
      return Invalid("expected a label at '", label.key(), "'");
    // No graph has ids that high.
    const ValueId value = fields[0] < std::ssize(values)
                              ? values[fields[0]]
                              : ValueId{static_cast<uint32_t>(fields[0] + INT32_MAX)};
    lineage.Add(std::string(label.key()), {value, change_from(fields[1]), fields[2] != 0});
  }
  GO_ASSIGN_OR_RETURN(const std::string_view changes, root["changes"].String());
  const std::vector<NodeId> nodes = graph.nodes();
  for (size_t i = 0; i < std::min(nodes.size(), changes.size()); ++i)
    lineage.Mark(nodes[i], change_from(changes[i] - '0'));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Graph> WithStoredLineage(Graph graph) {
  const Lineage* lineage = LineageOf(graph);
  if (lineage == nullptr) return graph;
  std::vector<std::pair<std::string, Bytes>> parts;
  parts.reserve(lineage->files.size() + 2);
  for (const auto& [path, bytes] : lineage->files) parts.emplace_back(Cat(kFile, path), bytes);
  if (lineage->program.size() > 0)
    parts.emplace_back(kProgram, lineage->lost ? "" : lineage->program);
  if (lineage->program.size() > 0 && !lineage->lost)
    parts.emplace_back(kLabels, LabelsJson(graph, *lineage));
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto& [target, bytes] = parts[i];
    const TensorType type{DType::kU8, {static_cast<int64_t>(bytes.size())}};
    const Input input{.name = Cat("graphopt_origin_", i),
                      .kind = Input::Kind::kConstant,
                      .target = target,
                      .data = bytes.AsTensor(type)};
    GO_RETURN_IF_ERROR(graph.AddInput(input, type).status());
  }
  return graph;
}

absl::Status RestoreLineage(Graph& graph) {
  std::map<std::string, Bytes> parts;
  std::vector<int> positions;
  for (int i = 0; i < std::ssize(graph.inputs()); ++i) {
    const Input& input = graph.inputs()[i];
    if ((input.target.starts_with(kFile) || input.target == kProgram || input.target == kLabels) &&
        input.value && graph.num_uses(input.value) == 0 && !graph.IsWritten(input.value)) {
      parts[input.target] = input.data ? Bytes(input.data) : Bytes();
      positions.push_back(i);
    }
  }
  if (parts.empty()) return absl::OkStatus();
  graph.RemoveInputs(positions);
  Lineage& lineage = StartLineage(graph);
  for (const auto& [target, bytes] : parts) {
    if (target.starts_with(kFile)) lineage.files[target.substr(kFile.size())] = bytes;
  }
  lineage.program = parts[std::string(kProgram)];
  const std::string_view labels = parts[std::string(kLabels)].view();
  lineage.lost = labels.empty();
  return lineage.lost ? absl::OkStatus() : At(ReadLabels(graph, labels, lineage), kLabels);
}

}  // namespace graphopt
