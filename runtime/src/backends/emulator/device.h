// A GPU on the host: its memory, the same kernels compiled for the host, and the libraries by their
// definitions. cuda-emu and the tests' stand-in for NVIDIA's libraries both run on it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "runtime/src/backends/cuda/cuda_backend.h"
#include "runtime/src/backends/emulator/block.h"

namespace graphopt::cuda {

// A kernel of a library that was compiled from EmuPlatform(). It keeps the library loaded.
struct EmuKernel {
  static absl::StatusOr<EmuKernel> Find(const std::shared_ptr<void>& library,
                                        const std::string& name);

  std::shared_ptr<void> library;
  void (*entry)(void* const*) = nullptr;
  EmuHost** host = nullptr;
};

// Does each piece of work at once; EmuStreams orders it. Not thread-safe.
class EmuDevice final : private EmuHost {
 public:
  explicit EmuDevice(EmulatorOptions options);

  // They may change between two calls, all but `reversed`.
  EmulatorOptions& options() { return options_; }
  const EmulatorOptions& options() const { return options_; }

  absl::StatusOr<std::byte*> Allocate(int64_t size_bytes);
  absl::Status Free(const void* start);
  int64_t allocated_bytes() const { return allocated_bytes_; }
  // The host's memory that counts as the device's, in place of any that was lent before.
  void Lend(std::span<const std::span<const std::byte>> memory);
  bool Holds(const void* address, size_t size_bytes) const;

  // Either side may be on the host.
  absl::Status Copy(void* to, bool to_device, const void* from, bool from_device,
                    size_t size_bytes) const;
  absl::Status Fill(void* to, int byte, size_t size_bytes) const;

  static absl::Status CheckShape(LaunchShape shape);
  absl::Status Launch(const EmuKernel& kernel, LaunchShape shape, std::span<void* const> pointers);

  // Unimplemented if the library has no kernel for the problem.
  absl::Status Accepts(const LtProblem& problem) const;
  absl::Status Accepts(const Convolution& problem) const;
  absl::Status Accepts(const Attention& problem) const;
  absl::Status Multiply(const LtProblem& problem, const LtOperands& operands);
  absl::Status Convolve(const Convolution& problem, std::span<void* const> buffers);
  absl::Status Attend(const Attention& problem, std::span<void* const> buffers);

 private:
  struct Allocation {
    std::shared_ptr<std::byte> memory;
    int64_t size_bytes = 0;
  };

  static EmuDevice& Self(EmuHost* host) { return *static_cast<EmuDevice*>(host); }
  bool Touch(const void* address, size_t size, unsigned alignment, int site, bool write);
  absl::Status EndStep();

  EmulatorOptions options_;
  std::map<const std::byte*, Allocation> allocations_;
  int64_t allocated_bytes_ = 0;
  std::vector<std::span<const std::byte>> lent_;
  // The last that held an access, since the next is likely there too.
  mutable std::span<const std::byte> recent_;
  std::unique_ptr<EmuBlock> block_;
  std::vector<std::tuple<bool, int, const void*, size_t>> touched_;
  absl::Status fault_;  // of the step that is running
};

// matmul.cc

// Says whether an access may happen. Each buffer of a call is a `site` of its own.
using AccessCheck =
    std::function<bool(const void* address, size_t size, unsigned alignment, int site, bool write)>;
// Computes D by the problem's definition, in f64 unless `options` say otherwise.
absl::Status EvaluateByDefinition(const LtProblem& problem, const LtOperands& operands,
                                  const EmulatorOptions& options, const AccessCheck& may_access);

// attention.cc

absl::Status EvaluateByDefinition(const Attention& problem, std::span<void* const> buffers,
                                  const AccessCheck& may_access);

}  // namespace graphopt::cuda
