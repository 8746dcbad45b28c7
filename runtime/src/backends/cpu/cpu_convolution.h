// Convolutions on oneDNN.
#pragma once

#include <oneapi/dnnl/dnnl.h>

#include <array>
#include <map>
#include <memory>
#include <span>
#include <utility>

#include "runtime/src/plan/plan.h"
#include "runtime/src/run/host_memory.h"

namespace graphopt {

// The reordered copy of a constant weight, which the plans of all sizes share. It is reordered
// again if a plan's kernel wants another layout than the last one did.
struct KeptWeight {
  HostMemory memory;
  int64_t size_bytes = 0;
  dnnl_memory_desc_t from = {};
  dnnl_memory_desc_t to = {};
};
// By the weight's address, and by what is computed with it. A plan holds its weights as long as it
// holds its steps, so no other weight can come to the address of one that is still here.
using KeptWeights = std::map<std::pair<const void*, Convolution::Role>, std::weak_ptr<KeptWeight>>;

// Images with their channels last are taken as they lie. Otherwise oneDNN picks the layouts that
// suit its kernel, and a tensor is reordered to or from its layout in the step's scratch memory.
class CpuConvolution {
 public:
  // Picks the kernel and its layouts, without generating code. Unimplemented if there is none.
  static absl::StatusOr<std::shared_ptr<CpuConvolution>> Choose(const Convolution& problem,
                                                                int threads);
  // For Choose() alone.
  CpuConvolution(Convolution problem, int threads);

  const Cost& cost() const { return cost_; }
  // Once, before the first run.
  absl::Status Compile();
  absl::Status Run(std::span<void* const> buffers, KeptWeights& all);

 private:
  struct Destroyer {
    void operator()(dnnl_engine_t engine) const { dnnl_engine_destroy(engine); }
    void operator()(dnnl_stream_t stream) const { dnnl_stream_destroy(stream); }
    void operator()(dnnl_memory_t memory) const { dnnl_memory_destroy(memory); }
    void operator()(dnnl_primitive_t primitive) const { dnnl_primitive_destroy(primitive); }
    void operator()(dnnl_primitive_desc_t choice) const { dnnl_primitive_desc_destroy(choice); }
    void operator()(dnnl_primitive_attr_t options) const { dnnl_primitive_attr_destroy(options); }
  };
  template <typename T>
  using Owned = std::unique_ptr<T, Destroyer>;

  struct Operand {
    dnnl_memory_desc_t dense_layout;
    dnnl_memory_desc_t chosen_layout;
    bool reordered = false;
    int64_t scratch_offset = 0;
    Owned<dnnl_memory> dense;
    Owned<dnnl_memory> chosen;
    Owned<dnnl_primitive> reorder;
  };

  template <typename T, typename Function, typename... Args>
  static absl::Status Create(Owned<T>& owner, std::string_view what, Function create, Args... args);

  absl::Status ChooseKernel();
  void PlanScratch();
  bool IsKept(Convolution::Role role) const;
  absl::Status CompileReorder(Convolution::Role role);
  absl::Status Reorder(Convolution::Role role);
  void ShareWeight(const void* address, KeptWeights& all);
  absl::Status RunPart(std::span<void* const> buffers, int64_t part);

  const int64_t parts_;        // of the batch, which run in turn
  const Convolution problem_;  // one of those
  const int threads_;
  Cost cost_;
  Owned<dnnl_engine> engine_;
  Owned<dnnl_primitive_desc> choice_;
  Owned<dnnl_stream> stream_;
  Owned<dnnl_primitive> primitive_;
  Owned<dnnl_memory> scratchpad_;         // at the start of the scratch memory
  std::array<Operand, 3> operands_ = {};  // by role
  std::shared_ptr<KeptWeight> kept_;
  bool weight_is_ready_ = false;
};

}  // namespace graphopt
