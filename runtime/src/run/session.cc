#include "runtime/src/run/session.h"

#include <algorithm>
#include <set>
#include <utility>

#include "runtime/src/backends/backend.h"

namespace graphopt {
namespace {

// "'a', 'b', 'c' and 2 more"
std::string Some(const std::vector<std::string>& names) {
  constexpr size_t kShown = 3;
  const std::span shown(names.data(), std::min(names.size(), kShown));
  return Cat("'", Join(shown, "', '"), "'",
             names.size() > kShown ? Cat(" and ", names.size() - kShown, " more") : "");
}

}  // namespace

std::string Interface::NameAfterRun(const Input& input) {
  if (input.kind == Input::Kind::kUser) return "input." + input.name;
  return input.name == kGenerator ? input.name : "state." + input.target;
}

Interface::Interface(const Graph& graph) {
  const std::vector<Output> outputs = graph.outputs();
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].arg.is_value()) results.push_back({Cat("output_", i), outputs[i].arg.value()});
  }
  std::vector<ValueId> written(graph.inputs().size());
  for (const WriteBack& write : graph.write_backs()) written[write.input] = write.value;
  for (int i = 0; i < std::ssize(written); ++i) {
    const Input& input = graph.inputs()[i];
    if (!written[i] && input.kind != Input::Kind::kBuffer) continue;
    const bool carried = written[i] && (input.data || IsCarried(graph, input));
    results.push_back(
        {NameAfterRun(input), written[i] ? written[i] : input.value, carried ? i : -1});
  }
}

bool Interface::IsCarried(const Graph& graph, const Input& input) {
  return graph.metadata().contains("carried " + input.name);
}

void Interface::MarkCarried(Graph& graph, const Input& input) {
  graph.metadata()["carried " + input.name];
}

absl::Status MarkCarriedInputs(Graph& graph, const TensorMap& carried) {
  for (const auto& [name, tensor] : carried) {
    const auto input = std::ranges::find(graph.inputs(), name, &Input::name);
    if (input == graph.inputs().end() || !Interface::IsSupplied(*input) ||
        !graph.IsWritten(input->value))
      return Invalid("cannot carry '", name, "': it is no input that runs take and write");
    if (!tensor) return Invalid("the input '", name, "' is missing");
    if (const TensorType& type = graph.type(input->value); tensor.type() != type)
      return Invalid("input '", name, "': expected ", type, ", found ", tensor.type());
    Interface::MarkCarried(graph, *input);
  }
  return absl::OkStatus();
}

Session::Session(const Graph& graph) : num_inputs_(graph.inputs().size()) {
  for (size_t i = 0; i < num_inputs_; ++i) {
    const Input& input = graph.inputs()[i];
    if (Interface::IsSupplied(input) && !Interface::IsCarried(graph, input))
      supplied_.push_back({input.name, i, graph.type(input.value)});
  }
  for (const Interface interface(graph); const Interface::Result& result : interface.results) {
    const TensorType& type = graph.type(result.value);
    if (result.carried_to >= 0) {
      carried_.push_back({result.name, names_.size(), type});
      state_of_input_[graph.inputs()[result.carried_to].name] = names_.size();
    }
    names_.push_back(result.name);
    types_.push_back(type);
    visible_.push_back(result.name != kGenerator);
    scalar_outputs_.push_back(result.name.starts_with("output_") && type.numel() == 1);
  }
}

absl::Status Session::Start(std::unique_ptr<Engine> engine, const TensorMap& carried) {
  engine_ = std::move(engine);
  for (const auto& [name, tensor] : carried)
    GO_RETURN_IF_ERROR(engine_->WriteState(state_of_input_.at(name), tensor));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Tensor>> Session::InOrder(const TensorMap& inputs) const {
  for (const auto& [name, tensor] : inputs) {
    if (std::ranges::count(supplied_, name, &Slot::name) > 0) continue;
    std::vector<std::string_view> names;
    names.reserve(supplied_.size());
    for (const Slot& slot : supplied_) names.push_back(slot.name);
    return Invalid("the graph takes no input named '", name, "'; it takes ",
                   names.empty() ? "none" : Join(names));
  }
  std::vector<Tensor> ordered(num_inputs_);
  for (const auto& [name, position, type] : supplied_) {
    const auto given = inputs.find(name);
    if (given == inputs.end() || !given->second)
      return Invalid("the input '", name, "' (", type, ") is missing");
    if (given->second.type() != type)
      return Invalid("input '", name, "': expected ", type, ", found ", given->second.type());
    ordered[position] = given->second;
  }
  return ordered;
}

absl::StatusOr<BoundEngine> Session::Bind(const TensorMap& inputs) {
  GO_ASSIGN_OR_RETURN(std::vector<Tensor> ordered, InOrder(inputs));
  GO_RETURN_IF_ERROR(engine_->SetInputs(ordered));
  // Moving a vector leaves its elements where they are.
  return BoundEngine{engine_.get(), std::move(ordered)};
}

std::vector<std::string> Session::warnings() const {
  return engine_->backend() != nullptr ? engine_->backend()->warnings()
                                       : std::vector<std::string>();
}

absl::StatusOr<TensorMap> Session::Run(const TensorMap& inputs, int64_t steps,
                                       const Executable::StepCallback& after_step) {
  if (steps < 1) return Invalid("expected at least 1 step, found ", steps);
  GO_ASSIGN_OR_RETURN(const BoundEngine bound, Bind(inputs));
  const std::vector<bool> between = after_step ? scalar_outputs_ : std::vector<bool>(names_.size());
  for (int64_t step = 1;; ++step) {
    const absl::StatusOr<std::vector<Tensor>> results =
        bound.engine->Run(step == steps ? visible_ : between);
    if (!results.ok()) return steps == 1 ? results.status() : At(results.status(), "step ", step);
    const auto named = [&](const std::vector<bool>& chosen) {
      TensorMap tensors;
      for (size_t i = 0; i < chosen.size(); ++i) {
        if (chosen[i]) tensors[names_[i]] = (*results)[i];
      }
      return tensors;
    };
    if (after_step) after_step(step, named(scalar_outputs_));
    if (step == steps) return named(visible_);
  }
}

absl::Status Session::RunInto(const TensorMap& inputs, TensorMap& results,
                              std::optional<CudaStream> stream) {
  GO_ASSIGN_OR_RETURN(const std::vector<Tensor> ordered, InOrder(inputs));
  std::vector<Tensor> targets(names_.size());
  for (const auto& [name, tensor] : results) {
    const size_t i = std::ranges::find(names_, name) - names_.begin();
    if (i == names_.size() || !visible_[i]) return Invalid("there is no result '", name, "'");
    if (!tensor) return Invalid("the tensor for the result '", name, "' is missing");
    if (tensor.type() != types_[i])
      return Invalid("result '", name, "': expected ", types_[i], ", found ", tensor.type());
    targets[i] = tensor;
  }
  return engine_->RunInto(ordered, targets, stream);
}

absl::StatusOr<TensorMap> Session::GetState() {
  TensorMap state;
  for (const Slot& slot : carried_) {
    GO_ASSIGN_OR_RETURN(state[slot.name], engine_->ReadState(slot.position));
  }
  return state;
}

absl::Status Session::SetState(const TensorMap& state) {
  std::vector<std::string> missing;
  std::set<std::string_view> known;
  for (const auto& [name, position, type] : carried_) {
    known.insert(name);
    const auto given = state.find(name);
    if (given == state.end() || !given->second) {
      missing.push_back(name);
    } else if (given->second.type() != type) {
      return Invalid("state '", name, "': expected ", type, ", found ", given->second.type());
    }
  }
  std::vector<std::string> extra;
  for (const auto& [name, tensor] : state) {
    if (!known.contains(name)) extra.push_back(name);
  }
  std::vector<std::string> faults;
  if (!missing.empty()) faults.push_back("lacks " + Some(missing));
  if (!extra.empty()) faults.push_back(Cat("has ", Some(extra), ", which no run writes"));
  if (!faults.empty()) return Invalid("the state ", Join(faults, ", and "));
  for (const Slot& slot : carried_)
    GO_RETURN_IF_ERROR(engine_->WriteState(slot.position, state.at(slot.name)));
  return absl::OkStatus();
}

}  // namespace graphopt
