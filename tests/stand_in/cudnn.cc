// cuDNN's handle and graph API. NVIDIA's library checks each descriptor, and proposes the engines
// that it has for an H100. Only compiling and running one is left out.
#include <utility>

#include "tests/stand_in/dnn_graphs.h"

namespace graphopt::stand_in {
namespace {

#define GO_DNN(function) GO_ORIGINAL(Cat("libcudnn.so.", CUDNN_MAJOR), function)

// As cuDNN stores a device's properties, to plan for it elsewhere.
constexpr std::string_view kH100Properties = R"({
  "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000, "cudaDeviceId": 0,
  "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": 132,
  "smCountOrigin": 0, "warpSize": 32, "maxCtasPerSM": 32, "maxThreadsPerSM": 2048,
  "maxThreadsPerBlock": 1024, "maxRegistersPerSM": 65536, "regsPerBlock": 65536,
  "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
  "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
  "reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0,
  "smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "memoryBusWidth": 5120,
  "l2CacheSize": 52428800, "totalGlobalMem": 85899345920})";

// What is noted of an engine's configuration that the heuristic gave.
constexpr cudnnBackendAttributeName_t kItsGraph = CUDNN_ATTR_ENGINE_OPERATION_GRAPH;
constexpr cudnnBackendAttributeName_t kItsWorkspace = CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE;
constexpr cudnnBackendAttributeName_t kUsesTensorCores = CUDNN_ATTR_ENGINE_NUMERICAL_NOTE;

auto& dnn_handles = *new Handles<cudnnHandle_t, cudaStream_t>;
auto& dnn_records = *new std::map<cudnnBackendDescriptor_t, std::shared_ptr<DnnRecord>>;

// NVIDIA's library calls its own functions too, and those calls are none of the caller's.
class InLibrary {
 public:
  InLibrary() { ++depth_; }
  ~InLibrary() { --depth_; }
  InLibrary(const InLibrary&) = delete;
  InLibrary& operator=(const InLibrary&) = delete;

  bool is_nested() const { return depth_ > 1; }

 private:
  static inline thread_local int depth_ = 0;
};

cudnnStatus_t RunDnn(std::string_view call, const std::function<absl::Status(Gpu&)>& body) {
  switch (Run(call, body).code()) {
    case absl::StatusCode::kOk: return CUDNN_STATUS_SUCCESS;
    case absl::StatusCode::kUnimplemented: return CUDNN_STATUS_NOT_SUPPORTED;
    case absl::StatusCode::kUnavailable: return CUDNN_STATUS_NOT_INITIALIZED;
    default: return CUDNN_STATUS_EXECUTION_FAILED;
  }
}

// Null for a descriptor that was destroyed, or that the library made for itself.
std::shared_ptr<DnnRecord> RecordOf(cudnnBackendDescriptor_t descriptor) {
  const std::scoped_lock lock(Gpu::Get().mutex);
  const auto found = dnn_records.find(descriptor);
  return found == dnn_records.end() ? nullptr : found->second;
}

size_t SizeOf(cudnnBackendAttributeType_t type) {
  switch (type) {
    case CUDNN_TYPE_BOOLEAN:
    case CUDNN_TYPE_CHAR: return 1;
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_DOUBLE:
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_VOID_PTR: return 8;
    default: return 4;
  }
}

template <typename T>
std::string BytesOf(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

void MustSucceed(cudnnStatus_t status) { GO_CHECK(status == CUDNN_STATUS_SUCCESS); }

cudnnStatus_t PlanForH100(cudnnBackendDescriptor_t heuristic) {
  static cudnnBackendDescriptor_t device = [] {
    cudnnBackendDescriptor_t made = nullptr;
    MustSucceed(cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &made));
    MustSucceed(cudnnBackendSetAttribute(made, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                         CUDNN_TYPE_CHAR, kH100Properties.size() + 1,
                                         kH100Properties.begin()));
    MustSucceed(cudnnBackendFinalize(made));
    return made;
  }();
  return cudnnBackendSetAttribute(heuristic, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP,
                                  CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, static_cast<void*>(&device));
}

bool UsesTensorCores(cudnnBackendDescriptor_t config) {
  cudnnBackendDescriptor_t engine = nullptr;
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  int64_t count = 0;
  MustSucceed(cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine));
  MustSucceed(cudnnBackendGetAttribute(config, CUDNN_ATTR_ENGINECFG_ENGINE,
                                       CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count,
                                       static_cast<void*>(&engine)));
  MustSucceed(cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                       CUDNN_TYPE_NUMERICAL_NOTE, std::ssize(notes), &count,
                                       notes.data()));
  MustSucceed(cudnnBackendDestroyDescriptor(engine));
  notes.resize(count);
  return std::ranges::count(notes, CUDNN_NUMERICAL_NOTE_TENSOR_CORE) > 0;
}

// The heuristic does not learn whether TF32 is allowed, so the settings must refuse neither form.
absl::Status Answer(const Gpu& gpu, const DnnRecord& graph) {
  for (const bool tensor_cores : {false, true}) {
    GO_ASSIGN_OR_RETURN(const std::string problem, CheckDnnGraph(gpu, graph, tensor_cores));
    GO_RETURN_IF_ERROR(gpu.Answer(problem));
  }
  return absl::OkStatus();
}

cudnnStatus_t NoteEngines(const DnnRecord& heuristic,
                          std::span<const cudnnBackendDescriptor_t> configs) {
  const DnnRecord::Pointer graph = heuristic.parts.at(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)[0];
  for (cudnnBackendDescriptor_t config : configs) {
    const std::shared_ptr<DnnRecord> record = RecordOf(config);
    int64_t bytes = 0;
    int64_t count = 0;
    MustSucceed(
        cudnnBackendGetAttribute(config, kItsWorkspace, CUDNN_TYPE_INT64, 1, &count, &bytes));
    record->parts[kItsGraph] = {graph};
    record->values[kItsWorkspace] = BytesOf(bytes);
    record->values[kUsesTensorCores] = BytesOf(UsesTensorCores(config));
  }
  return configs.empty() ? CUDNN_STATUS_SUCCESS
                         : RunDnn("cudnnEngines", [&](Gpu& gpu) { return Answer(gpu, *graph); });
}

absl::Status Execute(Gpu& gpu, cudnnHandle_t handle, const DnnRecord& plan, const DnnRecord& pack) {
  GO_ASSIGN_OR_RETURN(const auto stream, dnn_handles.Find(handle));
  const DnnRecord& config = plan.Part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  auto* const workspace = pack.One<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
  const auto workspace_bytes = config.One<int64_t>(kItsWorkspace);
  if (workspace_bytes > 0 && !gpu.device.Holds(workspace, workspace_bytes))
    return Invalid("the workspace is too small, or not on the device");
  const auto ids = pack.List<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const auto pointers = pack.List<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  std::map<int64_t, void*> addresses;
  for (size_t i = 0; i < ids.size(); ++i) addresses[ids[i]] = pointers.at(i);
  GO_ASSIGN_OR_RETURN(EmuStreams::Work work,
                      BindDnnGraph(gpu, config.parts.at(kItsGraph)[0], addresses,
                                   config.One<bool>(kUsesTensorCores)));
  // An engine may write all over its workspace.
  return gpu.Launch(*stream, [=, &gpu, work = std::move(work)] {
    if (workspace_bytes > 0) GO_RETURN_IF_ERROR(gpu.device.Fill(workspace, 0xFF, workspace_bytes));
    return work();
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return RunDnn(__func__, [&](Gpu& gpu) {
    GO_RETURN_IF_ERROR(gpu.streams.CheckMayAllocate("cudnnCreate"));
    *handle = dnn_handles.Add(std::make_shared<cudaStream_t>());
    return absl::OkStatus();
  });
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return RunDnn(__func__, [&](Gpu&) { return dnn_handles.Remove(handle); });
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return RunDnn(__func__, [&](Gpu&) -> absl::Status {
    GO_ASSIGN_OR_RETURN(const auto held, dnn_handles.Find(handle));
    *held = stream;
    return absl::OkStatus();
  });
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  const InLibrary scope;
  static const auto kOriginal = GO_DNN(cudnnBackendCreateDescriptor);
  const cudnnStatus_t status = kOriginal(type, descriptor);
  if (status != CUDNN_STATUS_SUCCESS || scope.is_nested()) return status;
  const std::scoped_lock lock(Gpu::Get().mutex);
  dnn_records[*descriptor] = std::make_shared<DnnRecord>(DnnRecord{type});
  return status;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  const InLibrary scope;
  static const auto kOriginal = GO_DNN(cudnnBackendDestroyDescriptor);
  if (!scope.is_nested()) {
    const std::scoped_lock lock(Gpu::Get().mutex);
    dnn_records.erase(descriptor);
  }
  return kOriginal(descriptor);
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  const InLibrary scope;
  static const auto kOriginal = GO_DNN(cudnnBackendSetAttribute);
  if (scope.is_nested()) return kOriginal(descriptor, name, type, count, values);
  // The library would not know the stand-in's handle.
  if (type == CUDNN_TYPE_HANDLE) {
    return RunDnn(__func__, [&](Gpu&) {
      return dnn_handles.Find(*static_cast<const cudnnHandle_t*>(values)).status();
    });
  }
  if (const cudnnStatus_t status = kOriginal(descriptor, name, type, count, values);
      status != CUDNN_STATUS_SUCCESS) {
    return status;
  }
  const std::shared_ptr<DnnRecord> record = RecordOf(descriptor);
  if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    record->values[name].assign(static_cast<const char*>(values), count * SizeOf(type));
    return CUDNN_STATUS_SUCCESS;
  }
  for (cudnnBackendDescriptor_t part :
       std::span(static_cast<const cudnnBackendDescriptor_t*>(values), count))
    record->parts[name].push_back(RecordOf(part));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  const InLibrary scope;
  static const auto kOriginal = GO_DNN(cudnnBackendFinalize);
  if (scope.is_nested()) return kOriginal(descriptor);
  const cudnnBackendDescriptorType_t type = RecordOf(descriptor)->type;
  const bool is_plan = type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR;
  cudnnStatus_t status = RunDnn(__func__, [&](Gpu& gpu) {
    if (is_plan) ++gpu.counts["cudnn_plans"];
    return absl::OkStatus();
  });
  if (status == CUDNN_STATUS_SUCCESS && type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
    status = PlanForH100(descriptor);
  return status != CUDNN_STATUS_SUCCESS || is_plan ? status : kOriginal(descriptor);
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t* count, void* values) {
  const InLibrary scope;
  static const auto kOriginal = GO_DNN(cudnnBackendGetAttribute);
  if (scope.is_nested()) return kOriginal(descriptor, name, type, room, count, values);
  if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    *count = 1;
    *static_cast<int64_t*>(values) = RecordOf(descriptor)
                                         ->Part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
                                         .One<int64_t>(kItsWorkspace);
    return CUDNN_STATUS_SUCCESS;
  }
  const cudnnStatus_t status = kOriginal(descriptor, name, type, room, count, values);
  if (status != CUDNN_STATUS_SUCCESS || name != CUDNN_ATTR_ENGINEHEUR_RESULTS) return status;
  return NoteEngines(*RecordOf(descriptor), {static_cast<const cudnnBackendDescriptor_t*>(values),
                                             static_cast<size_t>(std::min(room, *count))});
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t pack) {
  const std::shared_ptr<DnnRecord> its_plan = RecordOf(plan);
  const std::shared_ptr<DnnRecord> its_pack = RecordOf(pack);
  return RunDnn(__func__, [&](Gpu& gpu) {
    return its_plan && its_pack ? Execute(gpu, handle, *its_plan, *its_pack)
                                : Invalid("a descriptor is not valid");
  });
}

// cuDNN proposes no engine that it compiles itself unless the driver has these. None is called.
int StandInLacksCall() { return cudaErrorNotSupported; }
#define GO_LACKING(name) \
  int lacking_##name() __asm__(#name) __attribute__((alias("StandInLacksCall")));
GO_LACKING(cuCtxGetCurrent)
GO_LACKING(cuCtxGetLimit)
GO_LACKING(cuCtxPopCurrent)
GO_LACKING(cuCtxPushCurrent)
GO_LACKING(cuDeviceGet)
GO_LACKING(cuDeviceGetCount)
GO_LACKING(cuDriverGetVersion)
GO_LACKING(cuGetErrorName)
GO_LACKING(cuGetErrorString)
GO_LACKING(cuKernelGetAttribute)
GO_LACKING(cuKernelSetAttribute)
GO_LACKING(cuLaunchCooperativeKernel)
GO_LACKING(cuLaunchKernel)
GO_LACKING(cuLaunchKernelEx)
GO_LACKING(cuLibraryGetKernel)
GO_LACKING(cuLibraryLoadData)
GO_LACKING(cuLibraryLoadFromFile)
GO_LACKING(cuLibraryUnload)
GO_LACKING(cuLinkAddData)
GO_LACKING(cuLinkComplete)
GO_LACKING(cuLinkCreate)
GO_LACKING(cuLinkDestroy)
GO_LACKING(cuOccupancyMaxPotentialClusterSize)
GO_LACKING(cuStreamGetCtx)
#undef GO_LACKING

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
}  // namespace graphopt::stand_in
