#include "ir/src/formats/pt2/writer/program.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/strings/numbers.h"
#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/signature.h"

namespace graphopt::pt2 {
namespace {

constexpr std::string_view kNone = R"({"as_none":true})";

}  // namespace

std::string_view OpName(std::string_view target) {
  constexpr std::string_view kPrefix = "torch.ops.";
  if (target.starts_with(kPrefix)) target.remove_prefix(kPrefix.size());
  target.remove_prefix(target.find('.') + 1);
  return target.substr(0, target.find('.'));
}

std::string DeviceJson(std::string_view device) {
  const std::string_view type = device.substr(0, device.find(':'));
  int index = 0;
  const bool indexed =
      type != device && absl::SimpleAtoi(std::string(device.substr(type.size() + 1)), &index);
  return Object({{"type", Quoted(type)}, {"index", indexed ? Cat(index) : "null"}});
}

std::string TensorMetaJson(const ProgramTensor& tensor) {
  constexpr int kStridedLayout = 7;
  return Object({{"dtype", Cat(Info(tensor.dtype).pt2_code)},
                 {"sizes", List(tensor.layout.shape, SizeJson)},
                 {"requires_grad", Flag(tensor.requires_grad)},
                 {"device", DeviceJson(tensor.device)},
                 {"strides", List(tensor.layout.strides, SizeJson)},
                 {"storage_offset", SizeJson(tensor.layout.offset)},
                 {"layout", Cat(kStridedLayout)}});
}

TensorId Program::AddTensor(ProgramTensor tensor, bool is_input) {
  const TensorId id{static_cast<uint32_t>(tensors_.size())};
  if (!is_input) tensor.name = names_.ForValue(tensor.name);
  if (tensor.device.empty()) tensor.device = device_;
  tensor.origin = tensor.base ? (*this)[tensor.base].origin : id;
  if (!tensor.base) tensor.base = id;
  memories_.push_back({tensor.base.index, {}});
  tensors_.push_back(std::move(tensor));
  return id;
}

TensorId Program::FirstSharing(TensorId tensor) {
  uint32_t index = tensor.index;
  while (memories_[index].parent != index)
    index = memories_[index].parent = memories_[memories_[index].parent].parent;
  return {index};
}

void Program::NoteSharing(TensorId a, TensorId b) {
  const auto [first, second] = std::minmax({FirstSharing(a).index, FirstSharing(b).index});
  if (first == second) return;
  Memory from = std::move(memories_[second].memory);
  memories_[second].parent = first;
  Memory& to = memories_[first].memory;
  if (to.values.size() < from.values.size()) std::swap(to.values, from.values);
  to.values.insert(to.values.end(), from.values.begin(), from.values.end());
  to.read_only = to.read_only || from.read_only;
  to.overwritten = to.overwritten || from.overwritten;
  to.vacated = to.vacated || from.vacated;
  if (from.owner != Memory::kNobody && from.owner != to.owner)
    to.owner = to.owner == Memory::kNobody ? from.owner : Memory::kSeveral;
}

void Program::NotePossibleView(TensorId result, TensorId operand) {
  NoteSharing(result, operand);
  (*this)[result].origin = (*this)[operand].origin;
}

void Program::AddSizeCalls() {
  for (std::string& json : sizes_.TakeCalls()) nodes_.push_back({std::move(json), {}, {}, false});
}

void Program::AddNode(std::string json, TensorIds operands, TensorIds results, bool pure) {
  AddSizeCalls();
  std::erase(results, TensorId{});
  const bool differentiable = std::ranges::any_of(
      operands, [&](TensorId operand) { return (*this)[operand].differentiable; });
  for (const TensorId result : results)
    (*this)[result].differentiable = differentiable && IsFloat((*this)[result].dtype);
  nodes_.push_back({std::move(json), std::move(operands), std::move(results), pure});
}

void Program::AddCall(const ProgramCall& call) {
  TensorIds operands;
  const std::string inputs = List(call.args, [&](const Argument& argument) {
    std::ranges::copy(ValuesIn(argument.arg), std::back_inserter(operands));
    return Object({{"name", Quoted(argument.name)}, {"arg", ArgumentJson(argument)}});
  });
  const std::string outputs =
      !call.outputs.empty() ? call.outputs
      : call.returns_list
          ? List({ToJson(call.results)})
          : List(call.results, [&](TensorId id) { return id ? ToJson(id) : std::string(kNone); });
  // Left to itself, the loader would make up names that collide with later ones.
  const bool single = call.results.size() == 1 && outputs.starts_with(R"([{"as_tensor":)");
  const std::string name =
      single ? (*this)[call.results[0]].name : names_.ForValue(OpName(call.target));
  if (OpName(call.target).ends_with('_')) NoteWriting();
  AddNode(Object({{"target", Quoted(call.target)},
                  {"name", Quoted(name)},
                  {"inputs", inputs},
                  {"outputs", outputs},
                  {"metadata", "{}"}}),
          std::move(operands), call.results, call.pure);
}

TensorId Program::Call(std::string_view op, std::vector<Argument> args, ProgramTensor result) {
  const std::string target = Cat("torch.ops.aten.", op);
  result.name = OpName(target);
  const TensorId id = AddTensor(std::move(result));
  AddCall({target, std::move(args), {id}});
  return id;
}

std::string Program::ToJson(const Arg& arg) {
  const auto integer = [&](int64_t size) { return sizes_.Integer(size); };
  switch (arg.kind()) {
    case Arg::Kind::kNone: break;
    case Arg::Kind::kValue: return Tagged("as_tensor", NameJson(arg.value()));
    case Arg::Kind::kValues:
      return Tagged("as_tensors", List(arg.values(), [&](TensorId id) { return NameJson(id); }));
    case Arg::Kind::kBool: return Tagged("as_bool", Flag(arg.flag()));
    case Arg::Kind::kFloat: return Tagged("as_float", Float(arg.number()));
    case Arg::Kind::kDType: return Tagged("as_scalar_type", Cat(Info(arg.dtype()).pt2_code));
    case Arg::Kind::kString: return Tagged("as_string", Quoted(arg.text()));
    case Arg::Kind::kInt:
      return IsSymbolicArg(arg) ? Tagged("as_sym_int", integer(arg.integer()))
                                : integer(arg.integer());
    case Arg::Kind::kInts:
      return IsSymbolicArg(arg) ? Tagged("as_sym_ints", List(arg.ints(), integer))
                                : Tagged("as_ints", Cat("[", Join(arg.ints(), ","), "]"));
  }
  return std::string(kNone);
}

std::vector<std::string> Program::TakeNodes() {
  AddSizeCalls();
  std::vector<std::string> nodes;
  for (Node& node : std::exchange(nodes_, {})) nodes.push_back(std::move(node.json));
  return nodes;
}

std::string Program::Finish(const std::vector<std::string>& inputs,
                            const std::vector<Argument>& outputs) {
  const std::string outputs_json =
      List(outputs, [&](const Argument& output) { return ArgumentJson(output); });
  AddSizeCalls();

  std::vector<bool> needed(tensors_.size());
  for (const Argument& output : outputs) {
    if (output.arg.is_value()) needed[output.arg.value().index] = true;
  }
  std::vector<bool> recorded(tensors_.size(), true);
  std::vector<std::string> nodes;
  for (Node& node : std::views::reverse(nodes_)) {
    if (node.pure &&
        std::ranges::none_of(node.results, [&](TensorId id) { return needed[id.index]; })) {
      for (const TensorId result : node.results) recorded[result.index] = false;
      continue;
    }
    for (const TensorId operand : node.operands) needed[operand.index] = true;
    nodes.push_back(std::move(node.json));
  }
  std::ranges::reverse(nodes);

  Members metas;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (recorded[i]) metas.emplace_back(tensors_[i].name, TensorMetaJson(tensors_[i]));
  }
  return Object({{"inputs", List(inputs)},
                 {"outputs", outputs_json},
                 {"nodes", List(nodes)},
                 {"tensor_values", Object(metas)},
                 {"sym_int_values", Object(sizes_.integer_values())},
                 {"sym_bool_values", Object(sizes_.condition_values())},
                 {"sym_float_values", Object(sizes_.float_values())}});
}

}  // namespace graphopt::pt2
