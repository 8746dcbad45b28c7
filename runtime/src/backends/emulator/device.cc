#include "runtime/src/backends/emulator/device.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/src/backends/cuda/dnn_attention.h"
#include "runtime/src/run/host_memory.h"

namespace graphopt::cuda {
namespace {

// Fills memory that nothing has written. It is a NaN in every signed float type but the fnuz ones.
constexpr int kPoison = 0xFF;
// What a dry run reads back. It is a large number, and so the number of no failed check.
constexpr int kDryByte = 0x7F;
// Follows a block's shared memory, to show writes past its end.
constexpr int kSharedGuardBytes = 4096;

// Addresses with no memory behind them.
absl::StatusOr<std::shared_ptr<std::byte>> ReserveAddresses(int64_t size_bytes) {
  void* start = ::mmap(nullptr, size_bytes + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    return absl::ResourceExhaustedError(Cat("out of addresses for ", size_bytes, " bytes"));
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(start),
                                    [=](std::byte* memory) { ::munmap(memory, size_bytes + 1); });
}

bool IsWithin(std::span<const std::byte> memory, const void* address, size_t size_bytes) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(memory.data());
  return offset <= memory.size() && size_bytes <= memory.size() - offset;
}

}  // namespace

absl::StatusOr<EmuKernel> EmuKernel::Find(const std::shared_ptr<void>& library,
                                          const std::string& name) {
  EmuKernel kernel{library,
                   reinterpret_cast<void (*)(void* const*)>(dlsym(library.get(), name.c_str())),
                   static_cast<EmuHost**>(dlsym(library.get(), "graphopt_emu_host"))};
  if (kernel.host == nullptr) return Internal("the module lacks the emulator's platform");
  if (kernel.entry == nullptr) return Internal("the module has no kernel ", name);
  return kernel;
}

EmuDevice::EmuDevice(EmulatorOptions options) : EmuHost{}, options_(std::move(options)) {
  barrier = [](EmuHost* host) { Self(host).block_->Barrier(); };
  shuffle_xor = [](EmuHost* host, unsigned value, int mask) {
    return Self(host).block_->ShuffleXor(value, mask);
  };
  touch = [](EmuHost* host, const void* address, unsigned size, unsigned alignment, int site,
             bool write) { return Self(host).Touch(address, size, alignment, site, write); };
  abort = [](EmuHost* host, const char* message) {
    Self(host).fault_.Update(Internal("device-side assert: ", message));
  };
}

absl::StatusOr<std::byte*> EmuDevice::Allocate(int64_t size_bytes) {
  if (size_bytes > options_.memory_bytes - allocated_bytes_)
    return absl::ResourceExhaustedError(Cat("out of device memory for ", size_bytes, " bytes"));
  std::shared_ptr<std::byte> memory;
  if (options_.dry) {
    GO_ASSIGN_OR_RETURN(memory, ReserveAddresses(size_bytes));
  } else {
    GO_ASSIGN_OR_RETURN(memory, AllocateOnHost(size_bytes));
    std::memset(memory.get(), kPoison, size_bytes);
  }
  allocated_bytes_ += size_bytes;
  allocations_[memory.get()] = {memory, size_bytes};
  return memory.get();
}

absl::Status EmuDevice::Free(const void* start) {
  const auto found = allocations_.find(static_cast<const std::byte*>(start));
  if (found == allocations_.end()) return Invalid("no allocation starts at this address");
  allocated_bytes_ -= found->second.size_bytes;
  allocations_.erase(found);
  recent_ = {};
  return absl::OkStatus();
}

void EmuDevice::Lend(std::span<const std::span<const std::byte>> memory) {
  lent_.assign(memory.begin(), memory.end());
  recent_ = {};
}

bool EmuDevice::Holds(const void* address, size_t size_bytes) const {
  const auto holds = [&](std::span<const std::byte> memory) {
    return IsWithin(recent_ = memory, address, size_bytes);
  };
  if (holds(recent_)) return true;
  const auto after = allocations_.upper_bound(static_cast<const std::byte*>(address));
  if (after != allocations_.begin()) {
    const auto& [start, allocation] = *std::prev(after);
    if (holds({start, static_cast<size_t>(allocation.size_bytes)})) return true;
  }
  return std::ranges::any_of(lent_, holds);
}

absl::Status EmuDevice::Copy(void* to, bool to_device, const void* from, bool from_device,
                             size_t size_bytes) const {
  if (size_bytes == 0) return absl::OkStatus();
  if ((to_device && !Holds(to, size_bytes)) || (from_device && !Holds(from, size_bytes)))
    return Internal("a copy reaches outside device memory");
  if (!options_.dry || (!to_device && !from_device)) {
    std::memcpy(to, from, size_bytes);
  } else if (!to_device) {
    std::memset(to, kDryByte, size_bytes);
  }
  return absl::OkStatus();
}

absl::Status EmuDevice::Fill(void* to, int byte, size_t size_bytes) const {
  if (!Holds(to, size_bytes)) return Internal("a fill reaches outside device memory");
  if (!options_.dry) std::memset(to, byte, size_bytes);
  return absl::OkStatus();
}

absl::Status EmuDevice::CheckShape(LaunchShape shape) {
  if (shape.blocks >= 1 && shape.blocks <= INT32_MAX && shape.shared_bytes <= kMaxSharedBytes)
    return absl::OkStatus();
  return Internal("cannot launch ", shape.blocks, " blocks with ", shape.shared_bytes,
                  " bytes of shared memory");
}

absl::Status EmuDevice::Launch(const EmuKernel& kernel, LaunchShape shape,
                               std::span<void* const> pointers) {
  GO_RETURN_IF_ERROR(CheckShape(shape));
  if (options_.dry) return absl::OkStatus();
  if (!block_) block_ = std::make_unique<EmuBlock>(static_cast<EmuHost&>(*this), options_.reversed);
  GO_ASSIGN_OR_RETURN(const HostMemory memory,
                      AllocateOnHost(shape.shared_bytes + kSharedGuardBytes));
  *kernel.host = this;
  shared = reinterpret_cast<char*>(memory.get());
  const std::function<void()> body = [&] { kernel.entry(pointers.data()); };
  for (int64_t i = 0; i < shape.blocks && fault_.ok(); ++i) {
    block = options_.reversed ? shape.blocks - 1 - i : i;
    std::memset(shared, kPoison, shape.shared_bytes + kSharedGuardBytes);
    fault_.Update(block_->Run(body));
    if (std::count(shared + shape.shared_bytes, shared + shape.shared_bytes + kSharedGuardBytes,
                   static_cast<char>(kPoison)) != kSharedGuardBytes) {
      fault_.Update(Internal("a write past the end of shared memory"));
    }
  }
  return EndStep();
}

absl::Status EmuDevice::Accepts(const LtProblem& problem) const {
  const std::string rule = BrokenRule(problem, options_.compute_capability);
  if (!rule.empty()) return Unimplemented(rule);
  return options_.lacks_kernel && options_.lacks_kernel(problem)
             ? Unimplemented("cuBLASLt has no kernel for it")
             : absl::OkStatus();
}

absl::Status EmuDevice::Accepts(const Convolution& problem) const {
  const std::string rule = BrokenRule(problem, options_.compute_capability);
  return rule.empty() ? absl::OkStatus() : Unimplemented(rule);
}

absl::Status EmuDevice::Accepts(const Attention& problem) const {
  const std::string rule = BrokenRule(problem, options_.compute_capability);
  return rule.empty() ? absl::OkStatus() : Unimplemented(rule);
}

absl::Status EmuDevice::Multiply(const LtProblem& problem, const LtOperands& operands) {
  if (options_.dry) return absl::OkStatus();
  fault_.Update(
      EvaluateByDefinition(problem, operands, options_, std::bind_front(&EmuDevice::Touch, this)));
  return EndStep();
}

absl::Status EmuDevice::Convolve(const Convolution& problem, std::span<void* const> buffers) {
  if (options_.dry) return absl::OkStatus();
  std::array<Tensor, 3> tensors;
  for (const Convolution::Role role : Convolution::kRoles) {
    tensors[role] = Tensor({problem.dtype, problem.shapes[role]});
    const size_t size = tensors[role].bytes().size();
    if (!Touch(buffers[role], size, 16, role, role == problem.result)) return EndStep();
    std::memcpy(tensors[role].data(), buffers[role], size);
  }
  EvaluateByDefinition(problem, tensors);
  const Tensor& result = tensors[problem.result];
  std::memcpy(buffers[problem.result], result.data(), result.bytes().size());
  return EndStep();
}

absl::Status EmuDevice::Attend(const Attention& problem, std::span<void* const> buffers) {
  if (options_.dry) return absl::OkStatus();
  if (const int64_t bytes = EstimatedWorkspaceBytes(problem); bytes > 0)
    GO_RETURN_IF_ERROR(Fill(buffers[problem.num_buffers()], kPoison, bytes));
  fault_.Update(EvaluateByDefinition(problem, buffers, std::bind_front(&EmuDevice::Touch, this)));
  return EndStep();
}

bool EmuDevice::Touch(const void* address, size_t size, unsigned alignment, int site, bool write) {
  const bool aligned = reinterpret_cast<uintptr_t>(address) % alignment == 0;
  if (!aligned || !Holds(address, size)) {
    fault_.Update(Internal(write ? "a write of " : "a read of ", size, " bytes is ",
                           aligned ? "outside device memory" : "misaligned"));
    return false;
  }
  if (options_.watch) {
    options_.watch(
        {block, static_cast<int>(thread), site, write, reinterpret_cast<uintptr_t>(address), size});
  }
  if (options_.traffic != nullptr) touched_.emplace_back(write, site, address, size);
  return true;
}

absl::Status EmuDevice::EndStep() {
  if (options_.traffic != nullptr) {
    std::ranges::sort(touched_);
    touched_.erase(std::ranges::unique(touched_).begin(), touched_.end());
    Traffic& traffic = options_.traffic->emplace_back();
    for (const auto& [write, site, address, size] : touched_)
      (write ? traffic.bytes_written : traffic.bytes_read) += size;
    touched_.clear();
  }
  return std::exchange(fault_, {});
}

}  // namespace graphopt::cuda
