#include "runtime/module/dnn_graph.h"

#include <dlfcn.h>

#include <array>
#include <bit>
#include <utility>

namespace graphopt::cuda {
namespace {

#define GO_DNN_FUNCTIONS(X)   \
  X(GetVersion)               \
  X(GetErrorString)           \
  X(GetLastErrorString)       \
  X(Create)                   \
  X(Destroy)                  \
  X(SetStream)                \
  X(BackendCreateDescriptor)  \
  X(BackendDestroyDescriptor) \
  X(BackendSetAttribute)      \
  X(BackendGetAttribute)      \
  X(BackendFinalize)          \
  X(BackendExecute)

struct DnnLibrary {
#define GO_DECLARE(name) decltype(&cudnn##name) name = nullptr;
  GO_DNN_FUNCTIONS(GO_DECLARE)
#undef GO_DECLARE
};

// It is never unloaded. Its functions are found as if the module had linked it.
absl::StatusOr<DnnLibrary> OpenLibrary() {
  if (dlopen(Cat("libcudnn.so.", CUDNN_MAJOR).c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr)
    return absl::FailedPreconditionError(Cat("cuDNN did not load: ", dlerror()));
  DnnLibrary library;
#define GO_FIND(name)                                                                          \
  library.name = reinterpret_cast<decltype(library.name)>(dlsym(RTLD_DEFAULT, "cudnn" #name)); \
  if (library.name == nullptr) return Internal("cuDNN lacks cudnn" #name);
  GO_DNN_FUNCTIONS(GO_FIND)
#undef GO_FIND
  return library;
}

const absl::StatusOr<DnnLibrary>& Library() {
  static const auto* const kLibrary = new absl::StatusOr<DnnLibrary>(OpenLibrary());
  return *kLibrary;
}

absl::Status CheckDnn(cudnnStatus_t status, std::string_view call) {
  if (status == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  std::array<char, 256> detail = {};
  Library()->GetLastErrorString(detail.data(), detail.size());
  // It may go into a line of the library log.
  std::ranges::replace_if(detail, [](char c) { return c == '\n' || c == '\t'; }, ' ');
  const std::string message = Cat(call, ": ", Library()->GetErrorString(status),
                                  detail[0] != '\0' ? Cat(" (", detail.data(), ")") : "");
  switch (status) {
    case CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED:
    case CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED:
      return absl::ResourceExhaustedError(message);
    // These are about the installation, and not about the problem.
    case CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER:
    case CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDART:
    case CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING:
    case CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE: return absl::InternalError(message);
    default:
      return CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED
                 ? absl::UnimplementedError(message)
                 : absl::InternalError(message);
  }
}

#define GO_CALL(name, ...) CheckDnn(Library()->name(__VA_ARGS__), "cudnn" #name)

// For a call that asks nothing about a problem, or about one that was taken.
absl::Status NeverARefusal(const absl::Status& status) {
  return absl::IsUnimplemented(status) ? absl::InternalError(status.message()) : status;
}

absl::StatusOr<DnnDescriptor> Blank(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t created = nullptr;
  GO_RETURN_IF_ERROR(GO_CALL(BackendCreateDescriptor, type, &created));
  return DnnDescriptor(created, Library()->BackendDestroyDescriptor);
}

absl::StatusOr<DnnDescriptor> Finalized(cudnnBackendDescriptorType_t type,
                                        const std::vector<DnnAttribute>& attributes) {
  GO_ASSIGN_OR_RETURN(DnnDescriptor descriptor, Blank(type));
  for (const auto& [name, kind, count, bytes] : attributes)
    GO_RETURN_IF_ERROR(
        GO_CALL(BackendSetAttribute, descriptor.get(), name, kind, count, bytes.data()));
  GO_RETURN_IF_ERROR(GO_CALL(BackendFinalize, descriptor.get()));
  return descriptor;
}

// Gives how many values there are.
absl::StatusOr<int64_t> Get(const DnnDescriptor& descriptor, cudnnBackendAttributeName_t name,
                            cudnnBackendAttributeType_t type, int64_t room, void* values) {
  int64_t count = 0;
  GO_RETURN_IF_ERROR(
      GO_CALL(BackendGetAttribute, descriptor.get(), name, type, room, &count, values));
  return count;
}

absl::StatusOr<int64_t> GetInteger(const DnnDescriptor& descriptor,
                                   cudnnBackendAttributeName_t name) {
  int64_t value = 0;
  GO_RETURN_IF_ERROR(Get(descriptor, name, CUDNN_TYPE_INT64, 1, &value).status());
  return value;
}

absl::StatusOr<std::vector<cudnnBackendNumericalNote_t>> NotesOf(const DnnDescriptor& config) {
  GO_ASSIGN_OR_RETURN(const DnnDescriptor engine, Blank(CUDNN_BACKEND_ENGINE_DESCRIPTOR));
  cudnnBackendDescriptor_t filled = engine.get();
  GO_RETURN_IF_ERROR(Get(config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                         static_cast<void*>(&filled))
                         .status());
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  GO_ASSIGN_OR_RETURN(const int64_t count,
                      Get(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                          std::ssize(notes), notes.data()));
  notes.resize(std::min(count, std::ssize(notes)));
  return notes;
}

}  // namespace

absl::Status LoadDnn(int least_version) {
  GO_RETURN_IF_ERROR(Library().status());
  if (Library()->GetVersion() >= static_cast<size_t>(least_version)) return absl::OkStatus();
  return absl::FailedPreconditionError(
      Cat("cuDNN is older than ", least_version / 10000, ".", least_version / 100 % 100));
}

void DestroyDnnHandle(cudnnHandle_t handle) { Library()->Destroy(handle); }

absl::StatusOr<DnnHandle> CreateDnnHandle() {
  DnnHandle handle;
  GO_RETURN_IF_ERROR(NeverARefusal(CheckDnn(CreateInto(handle, Library()->Create), "cudnnCreate")));
  return handle;
}

cudnnDataType_t DnnTypeOf(DType dtype) {
  switch (dtype) {
    case DType::kF16: return CUDNN_DATA_HALF;
    case DType::kBF16: return CUDNN_DATA_BFLOAT16;
    case DType::kF64: return CUDNN_DATA_DOUBLE;
    case DType::kI32: return CUDNN_DATA_INT32;
    case DType::kBool: return CUDNN_DATA_BOOLEAN;
    default: return CUDNN_DATA_FLOAT;
  }
}

cudnnBackendDescriptor_t DnnGraph::Describe(cudnnBackendDescriptorType_t type,
                                            const std::vector<DnnAttribute>& attributes) {
  if (!status_.ok()) return nullptr;
  absl::StatusOr<DnnDescriptor> descriptor = Finalized(type, attributes);
  status_ = descriptor.status();
  return status_.ok() ? descriptors_.emplace_back(*std::move(descriptor)).get() : nullptr;
}

void DnnGraph::AddOperation(cudnnBackendDescriptorType_t type,
                            const std::vector<DnnAttribute>& attributes) {
  operations_.push_back(Describe(type, attributes));
}

DnnTensor DnnGraph::AddTensor(DType dtype, const StridedView& layout, bool is_virtual,
                              bool by_value) {
  return {Describe(CUDNN_BACKEND_TENSOR_DESCRIPTOR,
                   {{CUDNN_ATTR_TENSOR_DATA_TYPE, DnnTypeOf(dtype)},
                    {CUDNN_ATTR_TENSOR_DIMENSIONS, layout.shape},
                    {CUDNN_ATTR_TENSOR_STRIDES, layout.strides},
                    {CUDNN_ATTR_TENSOR_UNIQUE_ID, Ints{++num_tensors_}},
                    {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Ints{kDnnAlignment}},
                    {CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, is_virtual},
                    {CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, by_value}}),
          layout};
}

DnnTensor DnnGraph::Buffer(int position, DType dtype, const StridedView& layout) {
  num_buffers_ = std::max(num_buffers_, position + 1);
  bindings_.push_back({num_tensors_ + 1, Binding::Kind::kBuffer, position});
  return AddTensor(dtype, layout, false, false);
}

DnnTensor DnnGraph::Scratch(DType dtype, const Ints& shape) {
  // What follows it is as aligned as the workspace is.
  constexpr int64_t kAlignment = 256;
  bindings_.push_back({num_tensors_ + 1, Binding::Kind::kScratch, scratch_bytes_});
  scratch_bytes_ += RoundUp(TensorType{dtype, shape}.size_bytes(), kAlignment);
  return AddTensor(dtype, StridedView::Dense(shape), false, false);
}

DnnTensor DnnGraph::Virtual(DType dtype, const StridedView& layout) {
  return AddTensor(dtype, layout, true, false);
}

DnnTensor DnnGraph::Number(DType dtype, double value) {
  static_assert(std::endian::native == std::endian::little);
  const int32_t bits = dtype == DType::kI32 ? static_cast<int32_t>(value)
                                            : std::bit_cast<int32_t>(static_cast<float>(value));
  bindings_.push_back({num_tensors_ + 1, Binding::Kind::kNumber, bits});
  return AddTensor(dtype, StridedView::Dense({1, 1, 1, 1}), false, true);
}

absl::Status DnnGraph::AddCandidates(cudnnBackendDescriptor_t graph, cudnnBackendHeurMode_t mode,
                                     std::span<const cudnnBackendNumericalNote_t> shunned,
                                     int64_t most_workspace_bytes) {
  GO_ASSIGN_OR_RETURN(const DnnDescriptor heuristic,
                      Finalized(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
                                {{CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph},
                                 {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode}}));
  const auto results = [&](int64_t room, void* configs) {
    return Get(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, room,
               configs);
  };
  GO_ASSIGN_OR_RETURN(int64_t count, results(0, nullptr));
  if (count == 0) return absl::OkStatus();
  std::vector<DnnDescriptor> configs(count);
  std::vector<cudnnBackendDescriptor_t> filled;
  for (DnnDescriptor& config : configs) {
    GO_ASSIGN_OR_RETURN(config, Blank(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
    filled.push_back(config.get());
  }
  GO_ASSIGN_OR_RETURN(count, results(count, static_cast<void*>(filled.data())));
  configs.resize(std::min(count, std::ssize(configs)));
  for (DnnDescriptor& config : configs) {
    GO_ASSIGN_OR_RETURN(const auto notes, NotesOf(config));
    if (std::ranges::find_first_of(notes, shunned) != notes.end()) continue;
    GO_ASSIGN_OR_RETURN(const int64_t bytes,
                        GetInteger(config, CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE));
    if (bytes > (candidates_.empty() ? most_workspace_bytes : engine_bytes_)) continue;
    if (candidates_.empty()) engine_bytes_ = bytes;
    candidates_.push_back(std::move(config));
  }
  return absl::OkStatus();
}

// Newer releases can do without the handle here and in the plan, but older ones cannot, and PyTorch
// passes it to all.
absl::Status DnnGraph::ChooseEngine(cudnnHandle_t handle,
                                    std::span<const cudnnBackendNumericalNote_t> shunned,
                                    int64_t most_workspace_bytes) {
  handle_ = handle;
  cudnnBackendDescriptor_t graph =
      Describe(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
               {{CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, operations_},
                {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle}});
  GO_RETURN_IF_ERROR(status_);
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    const absl::Status asked = AddCandidates(graph, mode, shunned, most_workspace_bytes);
    if (!absl::IsUnimplemented(asked)) GO_RETURN_IF_ERROR(asked);
  }
  return candidates_.empty() ? Unimplemented("cuDNN has no engine for it") : absl::OkStatus();
}

absl::Status DnnGraph::Compile() {
  absl::Status first_error;
  for (size_t i = 0; !plan_ && i < candidates_.size(); ++i) {
    absl::StatusOr<DnnDescriptor> plan =
        Finalized(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
                  {{CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, candidates_[i].get()},
                   {CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle_}});
    const absl::StatusOr<int64_t> bytes =
        plan.ok() ? GetInteger(*plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) : plan.status();
    if (bytes.ok() && *bytes <= engine_bytes_) {
      plan_ = *std::move(plan);
      candidates_ = {candidates_[i]};
    }
    first_error.Update(bytes.ok() ? Internal("cuDNN wants more workspace than it announced")
                                  : bytes.status());
  }
  return plan_ ? absl::OkStatus() : NeverARefusal(first_error);
}

absl::Status DnnGraph::Run(std::span<void* const> buffers, cudaStream_t stream) const {
  if (!plan_) return Internal("cuDNN's plan was not compiled");
  auto* const workspace =
      static_cast<std::byte*>(workspace_bytes() > 0 ? buffers[num_buffers_] : nullptr);
  Ints ids;
  std::vector<const void*> addresses;
  for (const auto& [id, kind, place] : bindings_) {
    ids.push_back(id);
    addresses.push_back(kind == Binding::Kind::kBuffer    ? buffers[place]
                        : kind == Binding::Kind::kScratch ? workspace + place
                                                          : static_cast<const void*>(&place));
    // An engine relies on this without a check.
    if (kind == Binding::Kind::kBuffer &&
        reinterpret_cast<uintptr_t>(addresses.back()) % kDnnAlignment != 0)
      return Internal("a tensor for cuDNN is not aligned to ", kDnnAlignment, " bytes");
  }
  const auto run = [&]() -> absl::Status {
    GO_ASSIGN_OR_RETURN(
        const DnnDescriptor pack,
        Finalized(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
                  {{CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses},
                   {CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids},
                   {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR,
                    engine_bytes_ > 0 ? workspace + scratch_bytes_ : nullptr}}));
    GO_RETURN_IF_ERROR(GO_CALL(SetStream, handle_, stream));
    return GO_CALL(BackendExecute, handle_, plan_.get(), pack.get());
  };
  return NeverARefusal(run());
}

}  // namespace graphopt::cuda
