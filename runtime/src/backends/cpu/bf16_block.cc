#include "runtime/src/backends/cpu/bf16_block.h"

#include <omp.h>

#include <array>
#include <string_view>

#include "absl/cleanup/cleanup.h"
#include "kernels/internal/cpu/fused_loops.h"

namespace graphopt::cpu {
namespace {

absl::Status Check(dnnl_status_t status) {
  if (status == dnnl_success) return absl::OkStatus();
  const std::string message =
      Cat("oneDNN gave status ", static_cast<int>(status), " for a product");
  return status == dnnl_out_of_memory ? absl::ResourceExhaustedError(message) : Internal(message);
}

template <typename T, typename Function, typename... Args>
absl::StatusOr<std::shared_ptr<T>> Create(dnnl_status_t (*destroy)(T*), Function create,
                                          Args... args) {
  T* handle = nullptr;
  GO_RETURN_IF_ERROR(Check(create(&handle, args...)));
  return std::shared_ptr<T>(handle, destroy);
}

// oneDNN divides its work among omp_get_max_threads() threads, both when it chooses a kernel and
// when it runs one.
auto OnThisThreadAlone() {
  absl::Cleanup restore = [before = omp_get_max_threads()] { omp_set_num_threads(before); };
  omp_set_num_threads(1);
  return restore;
}

}  // namespace

bool Bf16Block::IsAvailable(Isa isa) {
  const auto has_kernel = [] {
    if ((dnnl_get_effective_cpu_isa() & dnnl_cpu_isa_avx512_core_bf16) !=
        dnnl_cpu_isa_avx512_core_bf16)
      return false;
    const absl::StatusOr<Bf16Block> trial = Choose({kPanel, kPanel, kPanel, true});
    const char* name = "";
    if (trial.ok())
      dnnl_primitive_desc_query(trial->choice_.get(), dnnl_query_impl_info_str, 0,
                                static_cast<void*>(&name));
    return std::string_view(name).starts_with("brg");
  };
  if (isa != Isa::kAvx512 || !CanGenerateCode()) return false;
  static const bool available = has_kernel();
  return available;
}

absl::StatusOr<Bf16Block> Bf16Block::Choose(const Shape& shape) {
  const auto alone = OnThisThreadAlone();
  std::array<dnnl_memory_desc_t, 3> layouts;
  const auto describe = [&](int index, std::array<int64_t, 2> dims, dnnl_data_type_t type,
                            dnnl_format_tag_t tag) {
    return Check(dnnl_memory_desc_init_by_tag(&layouts[index], 2, dims.data(), type, tag));
  };
  GO_RETURN_IF_ERROR(describe(0, {shape.rows, shape.depth}, dnnl_bf16, dnnl_ab));
  GO_RETURN_IF_ERROR(describe(1, {shape.depth, shape.columns}, dnnl_bf16, dnnl_BA16a64b2a));
  GO_RETURN_IF_ERROR(describe(2, {shape.rows, shape.columns}, dnnl_f32, dnnl_ab));
  dnnl_matmul_desc_t description;
  GO_RETURN_IF_ERROR(Check(
      dnnl_matmul_desc_init(&description, layouts.data(), &layouts[1], nullptr, &layouts[2])));
  GO_ASSIGN_OR_RETURN(const auto options,
                      Create(dnnl_primitive_attr_destroy, dnnl_primitive_attr_create));
  GO_RETURN_IF_ERROR(
      Check(dnnl_primitive_attr_set_scratchpad_mode(options.get(), dnnl_scratchpad_mode_user)));
  if (shape.accumulates) {
    GO_ASSIGN_OR_RETURN(const auto after, Create(dnnl_post_ops_destroy, dnnl_post_ops_create));
    GO_RETURN_IF_ERROR(Check(dnnl_post_ops_append_sum(after.get(), 1)));
    GO_RETURN_IF_ERROR(Check(dnnl_primitive_attr_set_post_ops(options.get(), after.get())));
  }
  Bf16Block block;
  GO_ASSIGN_OR_RETURN(block.engine_, Create(dnnl_engine_destroy, dnnl_engine_create, dnnl_cpu, 0));
  GO_ASSIGN_OR_RETURN(block.choice_,
                      Create(dnnl_primitive_desc_destroy, dnnl_primitive_desc_create, &description,
                             options.get(), block.engine_.get(), nullptr));
  return block;
}

int64_t Bf16Block::ScratchBytes() const {
  return static_cast<int64_t>(dnnl_memory_desc_get_size(
      dnnl_primitive_desc_query_md(choice_.get(), dnnl_query_scratchpad_md, 0)));
}

absl::Status Bf16Block::Compile() {
  const auto alone = OnThisThreadAlone();
  GO_ASSIGN_OR_RETURN(primitive_,
                      Create(dnnl_primitive_destroy, dnnl_primitive_create, choice_.get()));
  return absl::OkStatus();
}

absl::Status Bf16Block::Run(const void* a, const void* b, float* sums, void* scratch) const {
  constexpr std::array kNames = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_SCRATCHPAD};
  const auto alone = OnThisThreadAlone();
  const std::array<const void*, 4> addresses = {a, b, sums, scratch};
  std::array<std::shared_ptr<dnnl_memory>, 4> tensors;
  std::array<dnnl_exec_arg_t, 4> arguments;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const dnnl_memory_desc_t* layout =
        dnnl_primitive_desc_query_md(choice_.get(), dnnl_query_exec_arg_md, kNames[i]);
    GO_ASSIGN_OR_RETURN(tensors[i], Create(dnnl_memory_destroy, dnnl_memory_create, layout,
                                           engine_.get(), const_cast<void*>(addresses[i])));
    arguments[i] = {kNames[i], tensors[i].get()};
  }
  GO_ASSIGN_OR_RETURN(const auto stream, Create(dnnl_stream_destroy, dnnl_stream_create,
                                                engine_.get(), dnnl_stream_default_flags));
  GO_RETURN_IF_ERROR(Check(
      dnnl_primitive_execute(primitive_.get(), stream.get(), arguments.size(), arguments.data())));
  return Check(dnnl_stream_wait(stream.get()));
}

}  // namespace graphopt::cpu
