#include "runtime/src/run/constants.h"

#include <algorithm>
#include <ranges>

namespace graphopt {
namespace {

absl::StatusOr<Memory> Zeroed(int64_t size_bytes, Backend& backend) {
  GO_ASSIGN_OR_RETURN(Memory memory, backend.Allocate(size_bytes));
  GO_ASSIGN_OR_RETURN(const Selection clearing, backend.Select(Clearing{size_bytes}));
  GO_RETURN_IF_ERROR(clearing.launches[0].start(std::array<void*, 1>{memory.get()}));
  return memory;
}

absl::StatusOr<Memory> Uploaded(const Tensor& weight, Backend& backend) {
  if (backend.sees_host_memory()) {
    const auto held = std::make_shared<Tensor>(weight);
    return Memory(held, held->data());
  }
  GO_ASSIGN_OR_RETURN(Memory memory, backend.Allocate(weight.type().size_bytes()));
  GO_RETURN_IF_ERROR(backend.Upload(memory.get(), weight.data(), weight.type().size_bytes()));
  return memory;
}

absl::StatusOr<Memory> Made(const Graph& graph, const Buffer& buffer, Backend& backend) {
  if (buffer.kind == Buffer::Kind::kWeight)
    return Uploaded(graph.inputs()[buffer.input].data, backend);
  return buffer.kind == Buffer::Kind::kZeroed ? Zeroed(buffer.size_bytes, backend)
                                              : backend.Allocate(buffer.size_bytes);
}

// By buffer: whether a run uses it.
std::vector<bool> UsedByRuns(const Plan& plan) {
  std::vector<bool> used(plan.buffers.size());
  for (const Step& step : plan.steps) {
    for (const int buffer : step.buffers) used[buffer] = true;
  }
  for (const Plan::Result& result : plan.results) used[result.buffer] = true;
  return used;
}

}  // namespace

// A weight's number is negative, and that of memory that nothing has written 0.
std::vector<int64_t> Constants::Identify(const Plan& plan) {
  std::vector<int64_t> numbers(plan.buffers.size());
  std::ranges::transform(plan.buffers, numbers.begin(),
                         [](const Buffer& buffer) { return -1 - buffer.input; });
  for (const Step& step : plan.setup) {
    std::vector<int64_t> key(2);
    for (const int buffer : step.buffers) key.push_back(numbers[buffer]);
    for (const int buffer : step.written) {
      key[0] = std::ranges::find(step.buffers, buffer) - step.buffers.begin();
      key[1] = plan.buffers[buffer].size_bytes;
      auto& known = numbers_[key];
      auto same = std::ranges::find(known, step.work, &std::pair<Work, int64_t>::first);
      if (same == known.end()) same = known.emplace(same, step.work, ++num_numbers_);
      numbers[buffer] = same->second;
    }
  }
  return numbers;
}

absl::StatusOr<std::vector<Memory>> Constants::SetUp(const Graph& graph, const Plan& plan,
                                                     Backend& backend) {
  std::erase_if(held_, [](const auto& entry) { return entry.second.expired(); });
  const std::vector<int64_t> numbers = Identify(plan);
  std::vector<Memory> found(plan.buffers.size());
  for (size_t i = 0; i < found.size(); ++i) {
    if (const auto held = held_.find(numbers[i]); held != held_.end())
      found[i] = held->second.lock();
  }
  const std::vector<bool> kept = UsedByRuns(plan);
  std::vector<bool> needed = kept;
  std::vector<const Step*> steps;
  for (const Step& step : std::views::reverse(plan.setup)) {
    if (std::ranges::none_of(step.written, [&](int one) { return needed[one] && !found[one]; }))
      continue;
    steps.push_back(&step);
    for (const int buffer : step.buffers) needed[buffer] = true;
  }

  // A step that also writes what was found writes that elsewhere, since it may write only a part.
  std::vector<Memory> made(plan.buffers.size());
  const auto make = [&](int index) -> absl::Status {
    if (made[index]) return absl::OkStatus();
    GO_ASSIGN_OR_RETURN(made[index], Made(graph, plan.buffers[index], backend));
    return absl::OkStatus();
  };
  for (const Step* step : std::views::reverse(steps)) {
    std::vector<void*> arguments;
    for (const int buffer : step->buffers) {
      if (found[buffer] && std::ranges::count(step->written, buffer) == 0) {
        arguments.push_back(found[buffer].get());
      } else {
        GO_RETURN_IF_ERROR(make(buffer));
        arguments.push_back(made[buffer].get());
      }
    }
    GO_RETURN_IF_ERROR(At(step->start(arguments), step->description));
  }

  std::vector<Memory> memory(found.size());
  for (int i = 0; i < std::ssize(found); ++i) {
    using enum Buffer::Kind;
    const Buffer::Kind kind = plan.buffers[i].kind;
    if (!kept[i] || (kind != kWeight && kind != kConstant && kind != kZeroed)) continue;
    if (!found[i]) GO_RETURN_IF_ERROR(make(i));
    memory[i] = found[i] ? found[i] : made[i];
    if (numbers[i] != 0) held_[numbers[i]] = memory[i];
  }
  if (std::ranges::count(made, nullptr) < std::ssize(made)) GO_RETURN_IF_ERROR(backend.Finish());
  return memory;
}

}  // namespace graphopt
