// cuDNN 9's graph API: operations on tensors, the engine that does them, and its calls.
#pragma once

#include <cudnn_graph.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "ir/internal/core/views.h"
#include "runtime/module/module.h"

namespace graphopt::cuda {

// Loads cuDNN at the first call. FailedPrecondition if it is missing, or older than
// `least_version`, as CUDNN_VERSION counts. All else here needs a call of this that succeeded.
absl::Status LoadDnn(int least_version);

void DestroyDnnHandle(cudnnHandle_t handle);
using DnnHandle = Owned<cudnnHandle_t, DestroyDnnHandle>;
absl::StatusOr<DnnHandle> CreateDnnHandle();

// A descriptor must outlive those that name it.
using DnnDescriptor = std::shared_ptr<void>;

// What is set in a descriptor.
struct DnnAttribute {
  template <typename T>
  DnnAttribute(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
               const std::vector<T>& values)
      : name(name), type(type), count(std::ssize(values)), bytes(values.size() * sizeof(T)) {
    std::memcpy(bytes.data(), static_cast<const void*>(values.data()), bytes.size());
  }
  template <typename T>
  DnnAttribute(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, T value)
      // NOLINTNEXTLINE(bugprone-sizeof-expression): a descriptor is passed as its pointer.
      : name(name), type(type), count(1), bytes(sizeof(T)) {
    static_assert(std::is_scalar_v<T>);
    std::memcpy(bytes.data(), static_cast<const void*>(&value), bytes.size());
  }
  DnnAttribute(cudnnBackendAttributeName_t name, const Ints& numbers)
      : DnnAttribute(name, CUDNN_TYPE_INT64, std::vector(numbers.begin(), numbers.end())) {}
  DnnAttribute(cudnnBackendAttributeName_t name, cudnnDataType_t dtype)
      : DnnAttribute(name, CUDNN_TYPE_DATA_TYPE, dtype) {}
  DnnAttribute(cudnnBackendAttributeName_t name, cudnnBackendDescriptor_t descriptor)
      : DnnAttribute(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, descriptor) {}

  cudnnBackendAttributeName_t name;
  cudnnBackendAttributeType_t type;
  int64_t count;
  std::vector<std::byte> bytes;
};

cudnnDataType_t DnnTypeOf(DType dtype);

struct DnnTensor {
  cudnnBackendDescriptor_t descriptor = nullptr;
  StridedView layout;
};

// It is written, then given an engine, then compiled, and then run any number of times. While it is
// written it keeps the first error, so that calls can be nested.
class DnnGraph {
 public:
  // One of the buffers of Run().
  DnnTensor Buffer(int position, DType dtype, const StridedView& layout);
  // One that an engine needs in memory, and that so is a part of the workspace.
  DnnTensor Scratch(DType dtype, const Ints& shape);
  DnnTensor Virtual(DType dtype, const StridedView& layout);
  // An f32 or an i32 that is passed by value, for an operation on tensors of four dims.
  DnnTensor Number(DType dtype, double value);

  cudnnBackendDescriptor_t Describe(cudnnBackendDescriptorType_t type,
                                    const std::vector<DnnAttribute>& attributes);
  void AddOperation(cudnnBackendDescriptorType_t type, const std::vector<DnnAttribute>& attributes);

  // Takes the first that cuDNN proposes with none of the `shunned` notes, and with no more than
  // `most_workspace_bytes`. Unimplemented if there is none.
  absl::Status ChooseEngine(cudnnHandle_t handle,
                            std::span<const cudnnBackendNumericalNote_t> shunned,
                            int64_t most_workspace_bytes);
  int64_t workspace_bytes() const { return scratch_bytes_ + engine_bytes_; }
  // Does nothing a second time.
  absl::Status Compile();
  // The workspace follows the buffers, if there is any.
  absl::Status Run(std::span<void* const> buffers, cudaStream_t stream) const;

 private:
  struct Binding {
    enum class Kind : uint8_t { kBuffer, kScratch, kNumber };

    int64_t id;
    Kind kind;
    int64_t place;  // a position among the buffers, an offset in the workspace, or a number's bits
  };

  DnnTensor AddTensor(DType dtype, const StridedView& layout, bool is_virtual, bool by_value);
  absl::Status AddCandidates(cudnnBackendDescriptor_t graph, cudnnBackendHeurMode_t mode,
                             std::span<const cudnnBackendNumericalNote_t> shunned,
                             int64_t most_workspace_bytes);

  absl::Status status_;
  std::vector<DnnDescriptor> descriptors_;
  std::vector<cudnnBackendDescriptor_t> operations_;
  std::vector<Binding> bindings_;
  int64_t num_tensors_ = 0;
  int num_buffers_ = 0;
  int64_t scratch_bytes_ = 0;
  int64_t engine_bytes_ = 0;
  cudnnHandle_t handle_ = nullptr;
  // The chosen engine, and those after it that fit its workspace, in case it does not compile.
  std::vector<DnnDescriptor> candidates_;
  DnnDescriptor plan_;
};

// dnn_convolutions.cc

absl::StatusOr<std::shared_ptr<DnnGraph>> WriteGraph(const Convolution& problem,
                                                     cudnnHandle_t handle);

// dnn_attention.cc

absl::StatusOr<std::shared_ptr<DnnGraph>> WriteGraph(const Attention& problem,
                                                     cudnnHandle_t handle);
// The small problem that shows what the engine of a masked one makes of a query that sees no key.
Attention MaskTrialFor(const Attention& problem);
// Runs it and waits. FailedPrecondition if the outcome is not one that graphopt can use.
absl::Status RunMaskTrial(const Attention& trial, cudnnHandle_t handle, cudaStream_t stream);

}  // namespace graphopt::cuda
