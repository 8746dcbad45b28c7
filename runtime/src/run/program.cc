#include "runtime/src/run/program.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "ir/internal/core/graph_internals.h"
#include "ir/internal/core/views.h"
#include "ir/internal/formats/recognition.h"
#include "runtime/internal/interface.h"
#include "runtime/src/backends/reference/reference.h"
#include "runtime/src/plan/draws.h"
#include "runtime/src/plan/edges.h"
#include "runtime/src/plan/lowering.h"
#include "runtime/src/run/host_memory.h"

namespace graphopt {
namespace {

// A plan holds no memory of the device's but its constants.
constexpr size_t kKeptPlans = 64;

absl::Status CheckCarried(const Graph& graph, const TensorMap& carried) {
  for (const auto& [name, tensor] : carried) {
    const auto input = std::ranges::find(graph.inputs(), name, &Input::name);
    if (input == graph.inputs().end() || !Interface::IsSupplied(*input) ||
        !graph.IsWritten(input->value))
      return Invalid("cannot carry '", name, "': it is no input that runs take and write");
    if (!tensor) return Invalid("the input '", name, "' is missing");
    if (const TensorType& type = graph.type(input->value); tensor.type() != type)
      return Invalid("input '", name, "': expected ", type, ", found ", tensor.type());
  }
  return absl::OkStatus();
}

// "'a', 'b', 'c' and 2 more"
std::string Some(const std::vector<std::string>& names) {
  constexpr size_t kShown = 3;
  const std::span shown(names.data(), std::min(names.size(), kShown));
  return Cat("'", Join(shown, "', '"), "'",
             names.size() > kShown ? Cat(" and ", names.size() - kShown, " more") : "");
}

// A block has the layout of the last tensor that it is said to hold.
void DescribeBlocks(LoadedPlan& loaded, const std::vector<Layout>& inputs, const Edges& edges) {
  const Plan& plan = loaded.plan;
  for (const Buffer& buffer : plan.buffers) loaded.blocks.push_back({buffer.size_bytes});
  const auto handed = [&](int index, const Layout& layout) {
    const Buffer& buffer = plan.buffers[index];
    if (buffer.input < 0) loaded.blocks[index].layout = layout;
    return Contract::Handed{buffer.input >= 0                      ? buffer.input
                            : buffer.kind == Buffer::Kind::kUnused ? -1
                                                                   : index,
                            layout};
  };
  for (size_t i = 0; i < inputs.size(); ++i) loaded.blocks[i].layout = inputs[i];
  for (const Step& step : plan.steps) {
    const auto* call = std::get_if<HostCall>(&step.work);
    if (call == nullptr) continue;
    Contract::HostStep& host_step = loaded.host_steps.emplace_back();
    for (int i = 0; i < std::ssize(step.buffers); ++i) {
      (i < call->num_operands ? host_step.operands : host_step.results)
          .push_back(handed(step.buffers[i], edges.calls[call->number][i]));
    }
  }
  // A tensor that the host made keeps the layout that it came with.
  for (const Contract::HostStep& host_step : loaded.host_steps) {
    for (const auto& [block, layout] : host_step.results) {
      if (block >= 0) loaded.blocks[block].layout = layout;
    }
  }
  for (size_t i = 0; i < edges.outputs.size(); ++i)
    loaded.outputs.push_back(handed(plan.results[i].buffer, edges.outputs[i]));
}

// Whether anything that comes from a weight is kept from one run to the next.
bool WorksAheadOnWeights(const Plan& plan, const Backend& backend) {
  const auto is_weight = [&](int one) { return plan.buffers[one].kind == Buffer::Kind::kWeight; };
  const auto reads_weight = [&](const Step& step) {
    return std::ranges::any_of(step.buffers, is_weight);
  };
  return !backend.sees_host_memory() || std::ranges::any_of(plan.setup, reads_weight);
}

std::vector<Layout> InputLayouts(const Graph& graph, const Shapes& shapes) {
  std::vector<Layout> layouts(graph.inputs().size());
  for (int i = 0; i < std::ssize(layouts); ++i) {
    if (!graph.inputs()[i].value) continue;
    const TensorType& type = graph.type(graph.inputs()[i].value);
    const auto given = shapes.strides.find(i);
    layouts[i] = {type, given != shapes.strides.end() ? given->second
                                                      : StridedView::Dense(type.shape).strides};
  }
  return layouts;
}

}  // namespace

void OwnWeights(Graph& graph) {
  // Tied weights stay one. The originals live meanwhile, so that no address comes again.
  std::map<std::pair<const void*, size_t>, std::pair<Tensor, Tensor>> copies;
  for (int i = 0; i < std::ssize(graph.inputs()); ++i) {
    const Tensor weight = graph.inputs()[i].data;
    if (!weight) continue;
    auto& [original, copy] = copies[{weight.data(), weight.bytes().size()}];
    if (!copy) std::tie(original, copy) = std::pair(weight, weight.Clone());
    GO_CHECK(graph.SetData(i, copy.As(weight.type())).ok());
  }
}

absl::StatusOr<std::unique_ptr<Program>> Program::Make(Graph graph, const Registry& registry,
                                                       ChosenDevice device,
                                                       ProgramOptions options) {
  GO_RETURN_IF_ERROR(Verify(graph));
  GO_RETURN_IF_ERROR(UseDeclaredOps(graph, registry.ops()));
  GO_RETURN_IF_ERROR(CheckCarried(graph, options.carried));
  GO_RETURN_IF_ERROR(AddGenerator(graph, options.seed));
  const auto has_data = [](const Input& input) { return static_cast<bool>(input.data); };
  options.plan.keeps_patterns = !options.plan.borrows || !HasSymbolicSizes(graph) ||
                                std::ranges::any_of(graph.inputs(), has_data);
  options.plan.packs_weights = !options.borrows_weights;
  return std::make_unique<Program>(std::move(graph), registry, std::move(device),
                                   std::move(options));
}

Program::Program(Graph graph, const Registry& registry, ChosenDevice device, ProgramOptions options)
    : graph_(std::move(graph)),
      registry_(registry),
      device_(std::move(device)),
      options_(std::move(options)),
      borrows_weights_(options_.borrows_weights) {
  for (const WriteBack& write : graph_.write_backs()) {
    const Input& input = graph_.inputs()[write.input];
    const auto carried = options_.carried.find(input.name);
    if (input.data || carried != options_.carried.end())
      state_[write.input] = input.data ? input.data : carried->second;
  }
}

absl::StatusOr<std::shared_ptr<LoadedPlan>> Program::Draft(const Shapes& shapes) {
  const std::lock_guard lock(mutex_);
  backend().UseStream(std::nullopt);
  GO_ASSIGN_OR_RETURN(Graph graph, Sized(graph_, shapes.sizes));
  const std::vector<Layout> inputs = InputLayouts(graph, shapes);
  Edges edges;
  if (options_.plan.borrows) {
    GO_ASSIGN_OR_RETURN(edges, LayOutEdges(std::move(graph), shapes.strides));
    graph = std::move(edges.graph);
  }
  GO_ASSIGN_OR_RETURN(graph, Lowered(std::move(graph), registry_, device(), options_.has_host));
  auto loaded = std::make_shared<LoadedPlan>();
  GO_ASSIGN_OR_RETURN(
      loaded->plan,
      device() == Device::kReference
          ? reference::PlanNodes(std::move(graph), options_.plan.borrows, options_.narrow_fp8_sums)
          : MakePlan(graph, backend(), options_.plan));
  DescribeBlocks(*loaded, inputs, edges);
  PlanSummary& summary = loaded->summary = Summarize(loaded->plan);
  summary.device = device();
  summary.device_name = device_.name;
  summary.warnings = backend().warnings();
  summary.narrow_fp8_sums = backend().has_narrow_fp8_sums();
  return loaded;
}

absl::StatusOr<void*> Program::StateMemory(int input) {
  if (!state_memory_.contains(input)) {
    const Tensor& first = state_.at(input);
    GO_ASSIGN_OR_RETURN(Memory memory, backend().Allocate(first.type().size_bytes()));
    GO_RETURN_IF_ERROR(backend().Upload(memory.get(), first.data(), first.type().size_bytes()));
    GO_RETURN_IF_ERROR(backend().Finish());
    state_memory_[input] = std::move(memory);
  }
  return state_memory_[input].get();
}

absl::Status Program::Load(LoadedPlan& loaded) {
  GO_RETURN_IF_ERROR(backend().Prepare());
  GO_ASSIGN_OR_RETURN(loaded.constants, constants_.SetUp(graph_, loaded.plan, backend()));
  for (const Memory& memory : loaded.constants) loaded.addresses.push_back(memory.get());
  std::erase(loaded.constants, nullptr);
  for (const auto& [input, first] : state_) {
    GO_ASSIGN_OR_RETURN(loaded.addresses[input], StateMemory(input));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const LoadedPlan>> Program::PlanFor(const Shapes& shapes) {
  const std::lock_guard lock(mutex_);
  const auto known = std::ranges::find(plans_, shapes, &decltype(plans_)::value_type::first);
  if (known != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, known);
    return known->second;
  }
  GO_ASSIGN_OR_RETURN(const std::shared_ptr<LoadedPlan> loaded, Draft(shapes));
  if (borrows_weights_ && WorksAheadOnWeights(loaded->plan, backend())) {
    OwnWeights(graph_);
    borrows_weights_ = false;
    constants_ = {};
    plans_.clear();
  }
  GO_RETURN_IF_ERROR(Load(*loaded));
  if (plans_.size() == kKeptPlans) plans_.pop_back();
  return plans_.emplace_front(shapes, loaded).second;
}

// The host is called without the lock, since it may need one of its own.
absl::Status Program::Take(const LoadedPlan& loaded, size_t first, size_t end,
                           std::span<void*> addresses, Host& host,
                           std::optional<CudaStream> stream) {
  const Plan& plan = loaded.plan;
  for (size_t now = first; now < end; ++now) {
    for (const int block : plan.exchanges[now].released) host.Release(block);
    for (const int block : plan.exchanges[now].acquired) {
      GO_ASSIGN_OR_RETURN(addresses[block], host.Allocate(block));
    }
    if (now == plan.steps.size() || !plan.steps[now].start) continue;
    const Step& step = plan.steps[now];
    const bool may_wait = stream && std::holds_alternative<Verdict>(step.work);
    GO_RETURN_IF_ERROR(
        host.BeforeStep(may_wait ? INT64_MAX : step.traffic.bytes_read + step.traffic.bytes_written,
                        now <= plan.first_write));

    const std::lock_guard lock(mutex_);
    arguments_.clear();
    for (const int index : step.buffers) {
      const Buffer& buffer = plan.buffers[index];
      arguments_.push_back(buffer.block < 0
                               ? addresses[index]
                               : static_cast<std::byte*>(addresses[buffer.block]) + buffer.offset);
    }
    backend().UseStream(stream);
    const absl::Status status = step.start(arguments_);
    // A failed check is the graph's own message.
    if (!status.ok())
      return absl::IsInvalidArgument(status) ? status : At(status, step.description);
  }
  return absl::OkStatus();
}

absl::StatusOr<TensorMap> Program::GetState() {
  const std::lock_guard lock(mutex_);
  TensorMap state;
  if (state_.empty()) return state;
  backend().UseStream(std::nullopt);
  GO_RETURN_IF_ERROR(backend().TakeTurn({}, [&]() -> absl::Status {
    for (const auto& [input, first] : state_) {
      Tensor& copy = state[Interface::NameAfterRun(graph_.inputs()[input])] = Tensor(first.type());
      GO_ASSIGN_OR_RETURN(const void* const memory, StateMemory(input));
      GO_RETURN_IF_ERROR(backend().Download(copy.data(), memory, copy.type().size_bytes()));
    }
    return backend().Finish();
  }));
  return state;
}

absl::Status Program::SetState(const TensorMap& state) {
  std::map<std::string, int> inputs;
  std::vector<std::string> missing;
  for (const auto& [input, first] : state_) {
    const std::string name = Interface::NameAfterRun(graph_.inputs()[input]);
    inputs[name] = input;
    const auto given = state.find(name);
    if (given == state.end() || !given->second) {
      missing.push_back(name);
    } else if (given->second.type() != first.type()) {
      return Invalid("state '", name, "': expected ", first.type(), ", found ",
                     given->second.type());
    }
  }
  std::vector<std::string> extra;
  for (const auto& [name, tensor] : state) {
    if (!inputs.contains(name)) extra.push_back(name);
  }
  std::vector<std::string> faults;
  if (!missing.empty()) faults.push_back("lacks " + Some(missing));
  if (!extra.empty()) faults.push_back(Cat("has ", Some(extra), ", which no run writes"));
  if (!faults.empty()) return Invalid("the state ", Join(faults, ", and "));
  if (state.empty()) return absl::OkStatus();

  const std::lock_guard lock(mutex_);
  backend().UseStream(std::nullopt);
  return backend().TakeTurn({}, [&]() -> absl::Status {
    for (const auto& [name, tensor] : state) {
      GO_ASSIGN_OR_RETURN(void* const memory, StateMemory(inputs.at(name)));
      GO_RETURN_IF_ERROR(backend().Upload(memory, tensor.data(), tensor.type().size_bytes()));
    }
    return backend().Finish();
  });
}

}  // namespace graphopt
