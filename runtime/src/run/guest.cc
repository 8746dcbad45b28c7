#include "runtime/internal/guest.h"

#include <algorithm>
#include <utility>

#include "ir/internal/core/graph_internals.h"
#include "ir/internal/support/out_of_memory.h"
#include "runtime/src/run/own_memory.h"

namespace graphopt {

absl::StatusOr<std::unique_ptr<Guest>> Guest::Make(const Graph& graph, const Registry& registry,
                                                   const GuestOptions& options) {
  GO_ASSIGN_OR_RETURN(ChosenDevice device, ChooseDevice(options.run, true,
                                                        {.asserts = options.follows_host,
                                                         .sizes_vary = HasSymbolicSizes(graph)}));
  ProgramOptions own{.plan = {.borrows = true,
                              .keeping_calls = options.keeping_calls.value_or(std::vector<bool>())},
                     .has_host = options.keeping_calls.has_value()};
  own.borrows_weights = options.borrows_weights;
  own.seed = options.follows_host ? std::nullopt : std::optional(options.run.seed);
  GO_ASSIGN_OR_RETURN(std::unique_ptr<Program> program,
                      Program::Make(graph, registry, std::move(device), std::move(own)));
  return std::make_unique<Guest>(std::move(program));
}

Guest::Guest(std::unique_ptr<Program> program) : program_(std::move(program)) {}
Guest::~Guest() = default;

const Graph& Guest::graph() const { return program_->graph(); }
Device Guest::device() const { return program_->device(); }

std::vector<std::string> Guest::warnings() const {
  const std::lock_guard lock(program_->mutex());
  return program_->backend().warnings();
}

absl::StatusOr<std::shared_ptr<const Contract>> Guest::PlanFor(const Shapes& shapes) try {
  return program_->PlanFor(shapes);
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

absl::StatusOr<TensorMap> Guest::GetState() { return program_->GetState(); }
absl::Status Guest::SetState(const TensorMap& state) { return program_->SetState(state); }

Guest::Run::Run(Guest& guest, std::shared_ptr<const Contract> contract, Host& host,
                std::optional<CudaStream> stream)
    : guest_(guest),
      plan_(std::static_pointer_cast<const LoadedPlan>(std::move(contract))),
      host_(host),
      stream_(stream),
      addresses_(plan_->addresses) {
  Program& program = *guest.program_;
  if (stream || program.backend().sees_host_memory()) return;
  std::ranges::fill(addresses_, nullptr);
  const std::lock_guard lock(program.mutex());
  copies_ =
      guest.spare_copies_ ? std::move(guest.spare_copies_) : std::make_unique<OwnMemory>(program);
  copies_->Begin(plan_);
}

Guest::Run::~Run() {
  if (!copies_) return;
  const std::lock_guard lock(guest_.program_->mutex());
  guest_.spare_copies_ = std::move(copies_);
}

void Guest::Run::Give(int block, void* address) {
  addresses_[block] = address;
  if (copies_) given_.push_back(block);
}

absl::StatusOr<int> Guest::Run::Advance() {
  Program& program = *guest_.program_;
  const std::vector<Step>& steps = plan_->plan.steps;
  size_t last = next_;
  while (last < steps.size() && !std::holds_alternative<HostCall>(steps[last].work)) ++last;
  const int number = last < steps.size() ? std::get<HostCall>(steps[last].work).number : -1;
  const auto take = [&] {
    return program.Take(*plan_, next_, last + 1, addresses_, host_, stream_);
  };
  if (stream_ && next_ == 0 && !plan_->constants.empty()) {
    const std::lock_guard lock(program.mutex());
    program.backend().UseStream(stream_);
    GO_RETURN_IF_ERROR(program.backend().KeepIfCaptured(plan_->constants));
  }
  if (copies_) {
    GO_RETURN_IF_ERROR(
        TakeOnCopies(last + 1, number < 0 ? plan_->outputs : plan_->host_steps[number].operands));
  } else if (stream_ && program.has_state()) {
    program.backend().UseStream(stream_);
    GO_RETURN_IF_ERROR(program.backend().TakeTurn({}, take));
  } else {
    GO_RETURN_IF_ERROR(take());
  }
  next_ = last + 1;
  return number;
}

// The host gets what it is to see, and the inputs as they then are.
absl::Status Guest::Run::TakeOnCopies(size_t end, const std::vector<Contract::Handed>& handed) {
  Program& program = *guest_.program_;
  Backend& backend = program.backend();
  const Plan& plan = plan_->plan;
  std::vector<int> wanted;
  for (const auto& [block, layout] : handed) {
    if (plan.buffers[block].kind != Buffer::Kind::kResult || addresses_[block] != nullptr) continue;
    GO_ASSIGN_OR_RETURN(addresses_[block], host_.Allocate(block));
    wanted.push_back(block);
  }
  for (int i = 0; end > plan.first_write && i < std::ssize(program.graph().inputs()); ++i) {
    if (plan.buffers[i].kind == Buffer::Kind::kState && !program.IsState(i)) wanted.push_back(i);
  }
  GO_RETURN_IF_ERROR(host_.BeforeStep(INT64_MAX, next_ <= plan.first_write));

  const std::lock_guard lock(program.mutex());
  backend.UseStream(std::nullopt);
  return backend.TakeTurn({}, [&]() -> absl::Status {
    for (const int block : std::exchange(given_, {})) {
      GO_ASSIGN_OR_RETURN(void* const copy, copies_->Allocate(block));
      GO_RETURN_IF_ERROR(backend.Upload(copy, addresses_[block], plan.buffers[block].size_bytes));
    }
    GO_RETURN_IF_ERROR(plan_->host_steps.empty() ? copies_->TakeAll(std::nullopt)
                                                 : copies_->Take(next_, end));
    for (const int block : wanted) {
      GO_ASSIGN_OR_RETURN(const void* const copy, copies_->Allocate(block));
      GO_RETURN_IF_ERROR(backend.Download(addresses_[block], copy, plan.buffers[block].size_bytes));
    }
    return backend.Finish();
  });
}

}  // namespace graphopt
