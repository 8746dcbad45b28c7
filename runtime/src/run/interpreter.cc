// Walks a plan on a back end.
#include <utility>

#include "runtime/src/backends/backend.h"

namespace graphopt {
namespace {

class Interpreter final : public Engine {
 public:
  Interpreter(Plan plan, std::unique_ptr<Backend> backend)
      : plan_(std::move(plan)),
        backend_(std::move(backend)),
        addresses_(plan_.buffers.size()),
        own_(plan_.buffers.size()),
        held_(plan_.buffers.size()) {}

  absl::Status SetUp(const Graph& graph) {
    GO_ASSIGN_OR_RETURN(std::byte* const arena, backend_->Allocate(plan_.arena_bytes));
    for (size_t i = 0; i < addresses_.size(); ++i) {
      GO_ASSIGN_OR_RETURN(addresses_[i], Place(graph, i, arena));
    }
    for (const Step& step : plan_.setup) steps_.push_back(&step);
    for (const Step& step : plan_.steps) steps_.push_back(&step);
    GO_ASSIGN_OR_RETURN(launchers_, backend_->Prepare(steps_));
    GO_RETURN_IF_ERROR(Launch(0, plan_.setup.size()));
    return backend_->Finish();
  }

  absl::Status SetInputs(std::span<const Tensor> inputs) override {
    const bool direct = backend_->sees_host_memory();
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (plan_.buffers[i].kind != Buffer::Kind::kSupplied) continue;
      if (direct) addresses_[i] = const_cast<std::byte*>(inputs[i].data());
      if (direct) continue;
      GO_RETURN_IF_ERROR(UseOwnMemory(i));
      GO_RETURN_IF_ERROR(backend_->Upload(addresses_[i], inputs[i]));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Tensor>> Run(const std::vector<bool>& wanted) override {
    // The result beyond the interface's is that of the checks.
    const auto is_wanted = [&](size_t i) { return i == wanted.size() || wanted[i]; };
    std::vector<Tensor> results(plan_.results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      const auto& [buffer, type] = plan_.results[i];
      if (plan_.buffers[buffer].kind == Buffer::Kind::kWeight) continue;
      if (plan_.buffers[buffer].kind == Buffer::Kind::kResult && !IsWrittenDirectly(buffer))
        GO_RETURN_IF_ERROR(UseOwnMemory(buffer));
      if (!is_wanted(i) && !IsWrittenDirectly(buffer)) continue;
      if (!held_[buffer] || held_[buffer].shared()) held_[buffer] = Tensor(type);
      if (IsWrittenDirectly(buffer)) addresses_[buffer] = held_[buffer].data();
    }
    GO_RETURN_IF_ERROR(Repeat({}));
    bool waits = false;
    for (size_t i = 0; i < results.size(); ++i) {
      if (!is_wanted(i)) continue;
      waits = true;
      const auto& [buffer, type] = plan_.results[i];
      if (plan_.buffers[buffer].kind == Buffer::Kind::kWeight) {
        results[i] = held_[buffer].Clone().As(type);
        continue;
      }
      if (!IsWrittenDirectly(buffer))
        GO_RETURN_IF_ERROR(backend_->Download(held_[buffer], addresses_[buffer]));
      results[i] = held_[buffer].As(type);
    }
    if (waits) GO_RETURN_IF_ERROR(backend_->Finish());
    if (plan_.checks.empty()) return results;
    GO_RETURN_IF_ERROR(Verdict(results.back()));
    results.pop_back();
    return results;
  }

  absl::Status RunInto(std::span<const Tensor> inputs, std::span<Tensor> results,
                       std::optional<CudaStream> stream) override {
    if (!stream) {
      return backend_->sees_host_memory() ? RunInPlace(inputs, results)
                                          : Engine::RunInto(inputs, results, stream);
    }
    std::vector<std::span<const std::byte>> memory;
    for (const std::span<const Tensor> tensors : {inputs, std::span<const Tensor>(results)}) {
      for (const Tensor& tensor : tensors) {
        if (HasElements(tensor)) memory.push_back(tensor.bytes());
      }
    }
    return backend_->OnStream(*stream, memory, [&] { return RunInPlace(inputs, results); });
  }

  absl::StatusOr<Tensor> ReadState(size_t result) override {
    Tensor state(plan_.results[result].type);
    GO_RETURN_IF_ERROR(backend_->Download(state, addresses_[plan_.results[result].buffer]));
    GO_RETURN_IF_ERROR(backend_->Finish());
    return state;
  }

  absl::Status WriteState(size_t result, const Tensor& state) override {
    GO_RETURN_IF_ERROR(backend_->Upload(addresses_[plan_.results[result].buffer], state));
    return backend_->Finish();
  }

  absl::Status Repeat(const StepHook& after_step) override {
    if (plan_.steps.empty()) return absl::OkStatus();
    if (!after_step)
      return backend_->TakeSteps([this] { return Launch(plan_.setup.size(), steps_.size()); },
                                 addresses_);
    for (size_t i = plan_.setup.size(); i < steps_.size(); ++i) {
      GO_RETURN_IF_ERROR(Launch(i, i + 1));
      GO_RETURN_IF_ERROR(after_step());
    }
    return absl::OkStatus();
  }

  Backend* backend() const override { return backend_.get(); }

 private:
  static bool HasElements(const Tensor& tensor) { return tensor && tensor.numel() > 0; }

  absl::Status Verdict(const Tensor& first_failed) const {
    const int64_t failed = first_failed.GetInt(0);
    return failed < std::ssize(plan_.checks) ? Invalid(plan_.checks[failed]) : absl::OkStatus();
  }

  // Allocated late, since a caller who brings memory for every input and result needs none.
  absl::Status UseOwnMemory(size_t buffer) {
    if (own_[buffer] == nullptr) {
      GO_ASSIGN_OR_RETURN(own_[buffer], backend_->Allocate(plan_.buffers[buffer].size_bytes));
    }
    addresses_[buffer] = own_[buffer];
    return absl::OkStatus();
  }

  // The tensors are in memory that steps can use.
  absl::Status RunInPlace(std::span<const Tensor> inputs, std::span<Tensor> results) {
    std::vector<void*> lent(plan_.buffers.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (HasElements(inputs[i])) lent[i] = const_cast<std::byte*>(inputs[i].data());
    }
    for (size_t i = 0; i < results.size(); ++i) {
      const int buffer = plan_.results[i].buffer;
      if (HasElements(results[i]) && plan_.buffers[buffer].kind == Buffer::Kind::kResult)
        lent[buffer] = results[i].data();
    }
    for (size_t i = 0; i < lent.size(); ++i) {
      const Buffer::Kind kind = plan_.buffers[i].kind;
      if (kind != Buffer::Kind::kSupplied && kind != Buffer::Kind::kResult) continue;
      addresses_[i] = lent[i];
      if (lent[i] == nullptr) GO_RETURN_IF_ERROR(UseOwnMemory(i));
    }
    GO_RETURN_IF_ERROR(Repeat({}));
    // What is left is an input, a weight, a state, or the same value as another result.
    for (size_t i = 0; i < results.size(); ++i) {
      const void* from = addresses_[plan_.results[i].buffer];
      if (HasElements(results[i]) && from != results[i].data())
        GO_RETURN_IF_ERROR(backend_->Copy(results[i].data(), from, results[i].type().size_bytes()));
    }
    if (plan_.checks.empty()) return absl::OkStatus();
    GO_ASSIGN_OR_RETURN(const Tensor first_failed, ReadState(plan_.results.size() - 1));
    return Verdict(first_failed);
  }

  bool IsWrittenDirectly(size_t buffer) const {
    return backend_->sees_host_memory() && plan_.buffers[buffer].kind == Buffer::Kind::kResult;
  }

  // Null for a buffer whose address comes with each run.
  absl::StatusOr<void*> Place(const Graph& graph, size_t index, std::byte* arena) {
    const Buffer& buffer = plan_.buffers[index];
    const bool direct = backend_->sees_host_memory();
    switch (buffer.kind) {
      case Buffer::Kind::kUnused: return nullptr;
      case Buffer::Kind::kTemporary: return buffer.host < 0 ? arena + buffer.offset : nullptr;
      case Buffer::Kind::kInPlace: return addresses_[buffer.input];
      case Buffer::Kind::kSupplied:
      case Buffer::Kind::kResult: return nullptr;
      case Buffer::Kind::kWeight:
        held_[index] = graph.inputs()[index].data;
        if (direct) return held_[index].data();
        break;
      default: break;
    }
    GO_ASSIGN_OR_RETURN(std::byte* const address, backend_->Allocate(buffer.size_bytes));
    if (index < graph.inputs().size() && graph.inputs()[index].data) {
      GO_RETURN_IF_ERROR(backend_->Upload(address, graph.inputs()[index].data));
    }
    return address;
  }

  void* AddressOf(int index) const {
    const Buffer& buffer = plan_.buffers[index];
    if (buffer.host < 0) return addresses_[index];
    return static_cast<std::byte*>(addresses_[buffer.host]) + buffer.offset;
  }

  absl::Status Launch(size_t first, size_t end) {
    for (size_t i = first; i < end; ++i) {
      arguments_.clear();
      for (const int buffer : steps_[i]->buffers) arguments_.push_back(AddressOf(buffer));
      GO_RETURN_IF_ERROR(At(launchers_[i](arguments_), steps_[i]->description));
    }
    return absl::OkStatus();
  }

  const Plan plan_;
  const std::unique_ptr<Backend> backend_;
  std::vector<const Step*> steps_;
  std::vector<Backend::Launcher> launchers_;
  // By buffer: its address on the device, our memory there for an input or a result, and on the
  // host its weight or its latest result.
  std::vector<void*> addresses_;
  std::vector<void*> own_;
  std::vector<Tensor> held_;
  std::vector<void*> arguments_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> MakeInterpreter(const Graph& graph, Plan plan,
                                                        std::unique_ptr<Backend> backend) {
  auto interpreter = std::make_unique<Interpreter>(std::move(plan), std::move(backend));
  GO_RETURN_IF_ERROR(interpreter->SetUp(graph));
  return interpreter;
}

}  // namespace graphopt
