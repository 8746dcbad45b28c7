#include "runtime/src/run/named_program.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "ir/internal/core/graph_internals.h"

namespace graphopt {
namespace {

bool HasElements(const Tensor& tensor) { return tensor && tensor.numel() > 0; }

// A run may write a result before it has read all that it needs.
absl::Status CheckApart(const Graph& graph, const TensorMap& inputs, const TensorMap& results) {
  struct Extent {
    const std::byte* start = nullptr;
    const std::byte* end = nullptr;
    std::string_view name;
    bool is_result = false;
  };
  std::vector<Extent> extents;
  extents.reserve(graph.inputs().size() + results.size());
  const auto add = [&](std::string_view name, const Tensor& tensor, bool is_result) {
    if (HasElements(tensor))
      extents.push_back({tensor.data(), tensor.data() + tensor.bytes().size(), name, is_result});
  };
  for (const Input& input : graph.inputs()) add(input.name, input.data, false);
  for (const auto& [name, tensor] : inputs) add(name, tensor, false);
  for (const auto& [name, tensor] : results) add(name, tensor, true);
  std::ranges::sort(extents, {}, &Extent::start);
  // Of those so far, the one that reaches farthest, and the last result.
  Extent farthest;
  Extent result;
  for (const Extent& extent : extents) {
    const Extent& other = extent.is_result ? farthest : result;
    if (std::less()(extent.start, other.end))
      return Invalid("'", other.name, "' and '", extent.name, "' overlap, and a run writes one");
    if (std::less()(farthest.end, extent.end)) farthest = extent;
    if (extent.is_result) result = extent;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<NamedProgram>> NamedProgram::Make(const Graph& graph,
                                                                 const Registry& registry,
                                                                 ChosenDevice device,
                                                                 ProgramOptions options) {
  GO_ASSIGN_OR_RETURN(std::unique_ptr<Program> program,
                      Program::Make(graph, registry, std::move(device), std::move(options)));
  auto named = std::make_unique<NamedProgram>(std::move(program));
  Shapes examples;
  for (const Symbol& symbol : SymbolsOf(graph)) examples.sizes[symbol.name] = symbol.example;
  GO_ASSIGN_OR_RETURN(named->plan_, named->program_->PlanFor(examples));
  return named;
}

NamedProgram::NamedProgram(std::unique_ptr<Program> program)
    : program_(std::move(program)),
      interface_(program_->graph()),
      symbolic_(HasSymbolicSizes(program_->graph())),
      inputs_(program_->graph().inputs().size()),
      memory_(*program_),
      held_(interface_.results.size()) {
  for (int i = 0; i < std::ssize(inputs_); ++i) {
    const Input& input = program_->graph().inputs()[i];
    if (Interface::IsSupplied(input) && !program_->IsState(i)) supplied_[input.name] = i;
  }
  for (size_t i = 0; i < held_.size(); ++i) visible_[interface_.results[i].name] = i;
  visible_.erase(kGenerator);
}

const PlanSummary& NamedProgram::summary() {
  if (std::exchange(summarized_, plan_.get()) != plan_.get()) summary_ = plan_->summary;
  summary_.warnings = program_->backend().warnings();
  return summary_;
}

absl::Status NamedProgram::Bind(const TensorMap& inputs) {
  const Graph& graph = program_->graph();
  if (symbolic_) {
    GO_ASSIGN_OR_RETURN(SizeBindings sizes, BindSizes(graph, inputs));
    GO_ASSIGN_OR_RETURN(std::shared_ptr<const LoadedPlan> plan,
                        program_->PlanFor({std::move(sizes)}));
    if (plan != plan_) summarized_ = nullptr;
    plan_ = std::move(plan);
  }
  std::ranges::fill(inputs_, nullptr);
  const auto is_supplied = [&](const Input& input) { return supplied_.contains(input.name); };
  for (const auto& [name, tensor] : inputs) {
    if (const auto position = supplied_.find(name); position != supplied_.end()) {
      if (tensor) inputs_[position->second] = &tensor;
      continue;
    }
    std::vector<std::string_view> names;
    for (const Input& input : graph.inputs()) {
      if (is_supplied(input)) names.push_back(input.name);
    }
    return Invalid("the graph takes no input named '", name, "'; it takes ",
                   names.empty() ? "none" : Join(names));
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Input& input = graph.inputs()[i];
    const TensorType& type = plan_->blocks[i].layout->type;
    if (inputs_[i] == nullptr && is_supplied(input))
      return Invalid("the input '", input.name, "' (", type, ") is missing");
    if (inputs_[i] != nullptr && inputs_[i]->type() != type)
      return Invalid("input '", input.name, "': expected ", type, ", found ", inputs_[i]->type());
  }
  return absl::OkStatus();
}

// A run changes no input, so one that it writes is first copied to where its result goes.
absl::Status NamedProgram::PlaceInput(int input, bool direct, bool is_first) {
  const Tensor& tensor = *inputs_[input];
  const bool written = plan_->plan.buffers[input].kind == Buffer::Kind::kState;
  if (direct && !written && HasElements(tensor)) {
    memory_.Lend(input, const_cast<std::byte*>(tensor.data()));
    return absl::OkStatus();
  }
  GO_ASSIGN_OR_RETURN(void* const own, memory_.Allocate(input));
  if (!is_first && !written) return absl::OkStatus();
  Backend& backend = program_->backend();
  const int64_t size_bytes = tensor.type().size_bytes();
  return direct ? backend.Copy(own, tensor.data(), size_bytes)
                : backend.Upload(own, tensor.data(), size_bytes);
}

// `results` has a tensor for each that is wanted.
absl::Status NamedProgram::RunOnce(std::span<Tensor> results, std::optional<CudaStream> stream,
                                   bool is_first) {
  Backend& backend = program_->backend();
  const Plan& plan = plan_->plan;
  const bool direct = stream || backend.sees_host_memory();
  memory_.Begin(plan_);
  for (size_t i = 0; direct && i < results.size(); ++i) {
    const int buffer = plan.results[i].buffer;
    const Buffer::Kind kind = plan.buffers[buffer].kind;
    if (HasElements(results[i]) && (kind == Buffer::Kind::kResult ||
                                    (kind == Buffer::Kind::kState && !program_->IsState(buffer))))
      memory_.Lend(buffer, results[i].data());
  }
  for (int i = 0; i < std::ssize(inputs_); ++i) {
    if (inputs_[i] != nullptr) GO_RETURN_IF_ERROR(PlaceInput(i, direct, is_first));
  }
  GO_RETURN_IF_ERROR(memory_.TakeAll(stream));
  // What is left is a weight, a state, or the same value as another result.
  for (size_t i = 0; i < results.size(); ++i) {
    if (!HasElements(results[i])) continue;
    GO_ASSIGN_OR_RETURN(const void* const from, memory_.Allocate(plan.results[i].buffer));
    if (from == results[i].data()) continue;
    const int64_t size_bytes = results[i].type().size_bytes();
    GO_RETURN_IF_ERROR(direct ? backend.Copy(results[i].data(), from, size_bytes)
                              : backend.Download(results[i].data(), from, size_bytes));
  }
  const auto is_wanted = [](const Tensor& result) { return static_cast<bool>(result); };
  return direct || std::ranges::none_of(results, is_wanted) ? absl::OkStatus() : backend.Finish();
}

absl::StatusOr<TensorMap> NamedProgram::Run(const TensorMap& inputs, int64_t steps,
                                            const Executable::StepCallback& after_step) {
  if (steps < 1) return Invalid("expected at least 1 step, found ", steps);
  GO_RETURN_IF_ERROR(Bind(inputs));
  Backend& backend = program_->backend();
  for (int64_t step = 1;; ++step) {
    std::vector<Tensor> results(held_.size());
    TensorMap named;
    TensorMap scalars;
    for (const auto& [name, i] : visible_) {
      const auto& [buffer, type] = plan_->plan.results[i];
      const bool reported = after_step && name.starts_with("output_") && type.numel() == 1;
      // On the CPU these are written anyway, and would else need memory of their own.
      const bool is_free = backend.sees_host_memory() && plan_->addresses[buffer] == nullptr;
      if (step < steps && !reported && !is_free) continue;
      if (!held_[i] || held_[i].shared() || held_[i].type() != type) held_[i] = Tensor(type);
      results[i] = held_[i];
      if (step == steps) named.emplace(name, results[i]);
      if (reported) scalars.emplace(name, results[i]);
    }
    backend.UseStream(std::nullopt);
    const absl::Status status =
        backend.TakeTurn({}, [&] { return RunOnce(results, std::nullopt, step == 1); });
    if (!status.ok()) return steps == 1 ? status : At(status, "step ", step);
    if (after_step) after_step(step, scalars);
    if (step == steps) return named;
  }
}

absl::Status NamedProgram::RunInto(const TensorMap& inputs, TensorMap& results,
                                   std::optional<CudaStream> stream) {
  GO_RETURN_IF_ERROR(Bind(inputs));
  std::vector<Tensor> targets(held_.size());
  for (const auto& [name, tensor] : results) {
    const auto position = visible_.find(name);
    if (position == visible_.end()) return Invalid("there is no result '", name, "'");
    if (!tensor) return Invalid("the tensor for the result '", name, "' is missing");
    if (const TensorType& type = plan_->plan.results[position->second].type; tensor.type() != type)
      return Invalid("result '", name, "': expected ", type, ", found ", tensor.type());
    targets[position->second] = tensor;
  }
  GO_RETURN_IF_ERROR(CheckApart(program_->graph(), inputs, results));
  Backend& backend = program_->backend();
  if (stream && backend.sees_host_memory()) return Invalid("only cuda and cuda-emu take a stream");
  std::vector<std::span<const std::byte>> memory;
  for (const TensorMap* tensors : {&inputs, &std::as_const(results)}) {
    for (const auto& [name, tensor] : *tensors) {
      if (!stream || !HasElements(tensor)) continue;
      if (reinterpret_cast<uintptr_t>(tensor.data()) % kLentAlignment != 0)
        return Invalid("a tensor in device memory must be aligned to ", kLentAlignment, " bytes");
      memory.push_back(tensor.bytes());
    }
  }
  backend.UseStream(stream);
  return backend.TakeTurn(memory, [&] { return RunOnce(targets, stream, true); });
}

}  // namespace graphopt
