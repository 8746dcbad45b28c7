#include "ir/internal/formats/program_importer.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/ascii.h"
#include "ir/internal/formats/python_sizes.h"

namespace graphopt {
namespace {

// The op that does to 0-D tensors what a function does to Python's scalars.
std::string_view TensorOpFor(std::string_view function) {
  using Pair = std::pair<std::string_view, std::string_view>;
  constexpr auto kOps = std::to_array<Pair>({{"_operator.truediv", "div"},
                                             {"_operator.floordiv", "floor_divide"},
                                             {"_operator.mod", "remainder"},
                                             {"_operator.and_", "bitwise_and"},
                                             {"_operator.or_", "bitwise_or"},
                                             {"_operator.pos", "clone"},
                                             {"torch.sym_not", "logical_not"},
                                             {"torch.sym_max", "maximum"},
                                             {"torch.sym_min", "minimum"},
                                             {"torch.sym_ite", "where"},
                                             {"torch.sym_sqrt", "sqrt"},
                                             {"torch._sym_sqrt", "sqrt"},
                                             {"torch.sym_float", "clone"},
                                             {"torch.sym_int", "clone"},
                                             {"math.trunc", "clone"},
                                             {"torch.ops.aten.item.default", "amax"},
                                             {"torch.ops.aten._local_scalar_dense.default", "amax"},
                                             {"torch.ops.aten.is_nonzero.default", "amax"}});
  if (const auto* found = std::ranges::find(kOps, function, &Pair::first); found != kOps.end())
    return found->second;
  constexpr std::string_view kOperator = "_operator.";
  return function.starts_with(kOperator) ? function.substr(kOperator.size()) : "";
}

// PyTorch names an input after its path among the arguments, in lower case and joined by '_'.
std::string Letters(std::string name) {
  std::erase_if(name, [](char c) { return !absl::ascii_isalnum(c); });
  return absl::AsciiStrToLower(name);
}

}  // namespace

ValueId ProgramImporter::DeclareTensor(RecordedTensor tensor) {
  if (device_ == "cpu" && !tensor.device.empty()) device_ = tensor.device;
  return Declare(std::move(tensor));
}

absl::Status ProgramImporter::AddTensorInput(std::string_view kind, Input input, ValueId tensor,
                                             const std::string& storage, bool requires_grad) {
  if (kind == "parameter") input.kind = Input::Kind::kParameter;
  if (kind == "buffer") input.kind = Input::Kind::kBuffer;
  if (kind == "tensor_constant") input.kind = Input::Kind::kConstant;
  if (input.kind == Input::Kind::kUser && kind != "user_input")
    return Unimplemented("inputs of the kind '", kind, "' are not supported");
  const auto position = static_cast<int>(input_tensors_.size());
  input.name = recorded(tensor).name;
  (input.kind == Input::Kind::kUser ? user_inputs_[input.name] : weights_[input.target]) = position;
  GO_RETURN_IF_ERROR(AddInput(std::move(input), tensor, storage));
  for (const int64_t size : recorded(tensor).type().shape) CollectSymbols(size, input_symbols_);
  input_tensors_.push_back(tensor);
  input_traits_.push_back({recorded(tensor).device, requires_grad,
                           first_inputs_.emplace(StorageOf(tensor), position).first->second});
  return absl::OkStatus();
}

absl::Status ProgramImporter::AddFixedInput(const std::string& name, const Arg& value) {
  if (value.kind() == Arg::Kind::kValues) return Invalid("an input is a list of tensors");
  const Input input{.name = name.empty() ? Cat("input_", input_tensors_.size()) : name,
                    .kind = Input::Kind::kFixed,
                    .fixed = value};
  input_tensors_.emplace_back();
  input_traits_.emplace_back();
  return built_.AddInput(input, {}).status();
}

const Ints* ProgramImporter::ShapeAt(std::span<const std::string> path) const {
  const std::string name = Letters(Join(path));
  const Ints* found = nullptr;
  int64_t position = 0;
  for (const Input& input : built_.inputs()) {
    if (input.kind != Input::Kind::kUser && input.kind != Input::Kind::kFixed) continue;
    if (input.value && (name == Letters(input.name) || name == Cat("flatargs", position))) {
      if (found != nullptr) return nullptr;
      found = &built_.type(input.value).shape;
    }
    ++position;
  }
  return found;
}

absl::Status ProgramImporter::AddInputGuard(std::string_view text, const SymbolScope& symbols) {
  // The others are about fixed inputs and layouts, which a run cannot vary.
  if (input_symbols_.empty() || text.find(".size()") == std::string_view::npos ||
      text.find(".stride()") != std::string_view::npos ||
      text.find(".storage_offset()") != std::string_view::npos)
    return absl::OkStatus();
  // An input that came through **kwargs is L['kwargs']['x'] in a guard, but only x in the graph.
  const auto shape_of = [&](std::span<const std::string> path) {
    const Ints* shape = ShapeAt(path);
    return shape != nullptr || path.size() < 2 ? shape : ShapeAt(path.subspan(1));
  };
  if (const absl::StatusOr<int64_t> holds = ParsePythonSize(text, symbols, shape_of); holds.ok())
    return AddGuard(*holds, Cat("the program was exported for ", text));
  for (const Symbol& symbol : input_symbols_) {
    GO_RETURN_IF_ERROR(AddGuard(
        Combine(SizeOp::kEqual, SizeOfHeld(symbol), symbol.example),
        Cat("only the example sizes can be run, since this guard is not understood: ", text)));
  }
  return absl::OkStatus();
}

absl::StatusOr<ValueId> ProgramImporter::AddNumber(const RecordedCall& call, std::string_view name,
                                                   DType dtype) {
  const std::string_view op = TensorOpFor(call.target);
  if (!OpTable::Builtin()->Find(op))
    return Unimplemented("unknown ops that give a number are not supported");
  return AddScalar(op, call, name, dtype);
}

absl::Status ProgramImporter::AddResult(std::string_view kind, const std::string& target,
                                        const Arg& arg) {
  if (kind.ends_with("_mutation")) {
    const auto& inputs = kind == "user_input_mutation" ? user_inputs_ : weights_;
    const auto input = inputs.find(target);
    if (input == inputs.end() || !arg.is_value()) return Invalid("cannot write to '", target, "'");
    written_to_[arg.value()] = input->second;
    return AddMutation(input_tensors_[input->second], arg.value());
  }
  if (kind.starts_with("gradient_to_")) built_.metadata()["training"] = "true";
  GO_RETURN_IF_ERROR(AddOutput(arg));
  const auto position = static_cast<int>(output_traits_.size());
  Convention::OutputTraits& traits = output_traits_.emplace_back();
  traits.shared_output = position;
  if (!arg.is_value()) return absl::OkStatus();
  traits.device = recorded(arg.value()).device;
  traits.is_number = traits.device.empty();
  if (traits.is_number) return absl::OkStatus();
  traits.kind = kind;
  traits.target = target;
  // PyTorch returns an input in place of the tensor that is written to it.
  const Purifier::TensorId storage = StorageOf(arg.value());
  if (const auto written = written_to_.find(arg.value()); written != written_to_.end()) {
    traits.shared_input = written->second;
  } else if (const auto input = first_inputs_.find(storage); input != first_inputs_.end()) {
    traits.shared_input = input->second;
  } else {
    traits.shared_output = first_outputs_.emplace(storage, position).first->second;
  }
  return absl::OkStatus();
}

absl::Status ProgramImporter::FinishProgram(Convention nesting) {
  GO_RETURN_IF_ERROR(Finish());
  // With gradients among the outputs, PyTorch still records the nesting of the forward pass.
  if (built_.metadata().contains("training")) nesting.out_spec.clear();
  nesting.device = device_;
  nesting.inputs = std::move(input_traits_);
  nesting.outputs = std::move(output_traits_);
  KeepConvention(nesting, built_);
  return absl::OkStatus();
}

}  // namespace graphopt
