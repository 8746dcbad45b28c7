#include "runtime/src/backends/cpu/cpu_convolution.h"

#include <algorithm>
#include <future>
#include <utility>

#include "ir/internal/core/views.h"
#include "runtime/src/backends/cpu/library_threads.h"

namespace graphopt {
namespace {

using enum Convolution::Role;

// oneDNN's names for a tensor, and for its gradient.
struct Names {
  dnnl_query_t query;
  int argument;
};

Names NamesOf(Convolution::Role role, Convolution::Role result) {
  constexpr std::array<Names, 3> kTensors = {{{dnnl_query_src_md, DNNL_ARG_SRC},
                                              {dnnl_query_weights_md, DNNL_ARG_WEIGHTS},
                                              {dnnl_query_dst_md, DNNL_ARG_DST}}};
  constexpr std::array<Names, 3> kGradients = {{{dnnl_query_diff_src_md, DNNL_ARG_DIFF_SRC},
                                                {dnnl_query_diff_weights_md, DNNL_ARG_DIFF_WEIGHTS},
                                                {dnnl_query_diff_dst_md, DNNL_ARG_DIFF_DST}}};
  return result != kOutput && (role == result || role == kOutput) ? kGradients[role]
                                                                  : kTensors[role];
}

absl::Status Check(dnnl_status_t status, std::string_view what) {
  if (status == dnnl_success) return absl::OkStatus();
  const std::string message = Cat("oneDNN gave status ", static_cast<int>(status), " for ", what);
  if (status == dnnl_out_of_memory) return absl::ResourceExhaustedError(message);
  return status == dnnl_unimplemented ? Unimplemented(message) : Internal(message);
}

// oneDNN's kernels count in 32 bits.
bool IsTooLarge(const Convolution& problem) {
  const auto is_large = [](int64_t number) { return number > INT32_MAX / 4; };
  return std::ranges::any_of(problem.shapes,
                             [&](const Ints& shape) {
                               return is_large(Product(shape) / shape[0]) || is_large(shape[0]);
                             }) ||
         std::ranges::any_of(problem.stride, is_large) ||
         std::ranges::any_of(problem.padding, is_large) ||
         std::ranges::any_of(problem.dilation, is_large);
}

// A few images at a time keep the reordered tensors small, and in the cache. A weight's gradient
// sums over all of them.
int64_t CountParts(const Convolution& problem, int threads) {
  constexpr int64_t kBytesPerThread = int64_t{2} << 20;
  if (problem.result == kWeight) return 1;
  const int64_t images = problem.shapes[kInput][0];
  const int64_t image_bytes = (problem.size_bytes(kInput) + problem.size_bytes(kOutput)) / images;
  const int64_t most = std::clamp<int64_t>(kBytesPerThread * threads / image_bytes, 1, images);
  // Parts are equal. Much smaller ones would starve the threads.
  for (int64_t size = most; 2 * size >= most && size > 0; --size) {
    if (images % size == 0) return images / size;
  }
  return 1;
}

// oneDNN's last resort is far slower than a reorder and another kernel.
bool IsReferenceKernel(const_dnnl_primitive_desc_t choice) {
  const char* name = "";
  dnnl_primitive_desc_query(choice, dnnl_query_impl_info_str, 0, static_cast<void*>(&name));
  return std::string_view(name).starts_with("ref");
}

Convolution PartOf(Convolution problem, int64_t parts) {
  for (const Convolution::Role role : {kInput, kOutput}) problem.shapes[role][0] /= parts;
  return problem;
}

// The direct algorithm, since Winograd's is less accurate and spreads a NaN.
absl::Status Describe(const Convolution& problem, Convolution::Role result,
                      const std::array<dnnl_memory_desc_t, 3>& layouts,
                      dnnl_convolution_desc_t& description) {
  // oneDNN counts the gaps between a window's elements.
  Ints gaps = problem.dilation;
  for (int64_t& gap : gaps) --gap;
  const int64_t* stride = problem.stride.data();
  const int64_t* padding = problem.padding.data();
  const auto& [input, weight, output] = layouts;
  constexpr dnnl_alg_kind_t kDirect = dnnl_convolution_direct;
  dnnl_status_t status = dnnl_success;
  if (result == kOutput) {
    const dnnl_prop_kind_t use =
        problem.result == kOutput ? dnnl_forward_inference : dnnl_forward_training;
    status = dnnl_dilated_convolution_forward_desc_init(&description, use, kDirect, &input, &weight,
                                                        nullptr, &output, stride, gaps.data(),
                                                        padding, padding);
  } else if (result == kInput) {
    status = dnnl_dilated_convolution_backward_data_desc_init(
        &description, kDirect, &input, &weight, &output, stride, gaps.data(), padding, padding);
  } else {
    status = dnnl_dilated_convolution_backward_weights_desc_init(&description, kDirect, &input,
                                                                 &weight, nullptr, &output, stride,
                                                                 gaps.data(), padding, padding);
  }
  return Check(status, "the convolution's shapes");
}

}  // namespace

template <typename T, typename Function, typename... Args>
absl::Status CpuConvolution::Create(Owned<T>& owner, std::string_view what, Function create,
                                    Args... args) {
  T* handle = nullptr;
  GO_RETURN_IF_ERROR(Check(create(&handle, args...), what));
  owner.reset(handle);
  return absl::OkStatus();
}

CpuConvolution::CpuConvolution(Convolution problem, int threads)
    : parts_(CountParts(problem, threads)),
      problem_(PartOf(std::move(problem), parts_)),
      threads_(threads) {}

absl::StatusOr<std::shared_ptr<CpuConvolution>> CpuConvolution::Choose(const Convolution& problem,
                                                                       int threads) {
  if (problem.dtype != DType::kF32) return Unimplemented("the CPU's library convolves only f32");
  if (IsTooLarge(problem)) return Unimplemented("a size is above 2^29");
  GO_RETURN_IF_ERROR(CheckRoomForOneDnn(0));
  const LibraryThreads scope(threads);
  auto chosen = std::make_shared<CpuConvolution>(problem, GrantedThreads(threads));
  GO_RETURN_IF_ERROR(chosen->ChooseKernel());
  chosen->PlanScratch();
  return chosen;
}

absl::Status CpuConvolution::ChooseKernel() {
  std::array<dnnl_memory_desc_t, 3> open_layouts;
  for (const Convolution::Role role : Convolution::kRoles) {
    auto [shape, strides, offset] = problem_.layout(role);
    if (role == kWeight && problem_.groups > 1) {
      shape[0] /= problem_.groups;
      strides.insert(strides.begin(), shape[0] * strides[0]);
      shape.insert(shape.begin(), problem_.groups);
    }
    const auto rank = static_cast<int>(shape.size());
    GO_RETURN_IF_ERROR(
        Check(dnnl_memory_desc_init_by_strides(&operands_[role].dense_layout, rank, shape.data(),
                                               dnnl_f32, strides.data()),
              "a layout"));
    GO_RETURN_IF_ERROR(Check(dnnl_memory_desc_init_by_tag(&open_layouts[role], rank, shape.data(),
                                                          dnnl_f32, dnnl_format_tag_any),
                             "a layout"));
  }
  GO_RETURN_IF_ERROR(Create(engine_, "its engine", dnnl_engine_create, dnnl_cpu, 0));
  Owned<dnnl_primitive_attr> options;
  GO_RETURN_IF_ERROR(Create(options, "its options", dnnl_primitive_attr_create));
  GO_RETURN_IF_ERROR(
      Check(dnnl_primitive_attr_set_scratchpad_mode(options.get(), dnnl_scratchpad_mode_user),
            "its options"));
  // Otherwise an environment variable could let it compute in bf16.
  GO_RETURN_IF_ERROR(Check(
      dnnl_primitive_attr_set_fpmath_mode(options.get(), dnnl_fpmath_mode_strict), "its options"));

  const auto choose = [&](Convolution::Role result, const_dnnl_primitive_desc_t forward,
                          const std::array<dnnl_memory_desc_t, 3>& layouts,
                          Owned<dnnl_primitive_desc>& choice) {
    dnnl_convolution_desc_t description;
    GO_RETURN_IF_ERROR(Describe(problem_, result, layouts, description));
    return Create(choice, "the convolution", dnnl_primitive_desc_create, &description,
                  options.get(), engine_.get(), forward);
  };
  // A gradient is chosen to suit the forward kernel.
  const auto choose_for = [&](const std::array<dnnl_memory_desc_t, 3>& layouts) {
    Owned<dnnl_primitive_desc> forward;
    if (problem_.result != kOutput) GO_RETURN_IF_ERROR(choose(kOutput, nullptr, layouts, forward));
    return choose(problem_.result, forward.get(), layouts, choice_);
  };
  if (problem_.images_channels_last) {
    const absl::Status as_they_lie = choose_for(
        {operands_[kInput].dense_layout, open_layouts[kWeight], operands_[kOutput].dense_layout});
    if (as_they_lie.ok() ? !IsReferenceKernel(choice_.get()) : !absl::IsUnimplemented(as_they_lie))
      return as_they_lie;
  }
  return choose_for(open_layouts);
}

bool CpuConvolution::IsKept(Convolution::Role role) const {
  return role == kWeight && problem_.constant_weight;
}

void CpuConvolution::PlanScratch() {
  const auto layout_of = [&](dnnl_query_t query) {
    return dnnl_primitive_desc_query_md(choice_.get(), query, 0);
  };
  cost_ = {LeastTraffic(problem_),
           static_cast<int64_t>(dnnl_memory_desc_get_size(layout_of(dnnl_query_scratchpad_md)))};
  for (const Convolution::Role role : Convolution::kRoles) {
    Operand& operand = operands_[role];
    operand.chosen_layout = *layout_of(NamesOf(role, problem_.result).query);
    operand.reordered = dnnl_memory_desc_equal(&operand.chosen_layout, &operand.dense_layout) == 0;
    if (!operand.reordered || IsKept(role)) continue;
    const auto size_bytes = static_cast<int64_t>(dnnl_memory_desc_get_size(&operand.chosen_layout));
    operand.scratch_offset = RoundUp(cost_.scratch_bytes, kBufferAlignment);
    cost_.scratch_bytes = operand.scratch_offset + size_bytes;
    cost_.traffic.bytes_read += size_bytes;
    cost_.traffic.bytes_written += size_bytes;
  }
  cost_.traffic.bytes_read *= parts_;
  cost_.traffic.bytes_written *= parts_;
}

absl::Status CpuConvolution::CompileReorder(Convolution::Role role) {
  Operand& operand = operands_[role];
  GO_RETURN_IF_ERROR(Create(operand.dense, "a tensor", dnnl_memory_create, &operand.dense_layout,
                            engine_.get(), nullptr));
  const dnnl_memory_desc_t* from = &operand.dense_layout;
  const dnnl_memory_desc_t* to = &operand.chosen_layout;
  if (role == problem_.result) std::swap(from, to);
  Owned<dnnl_primitive_desc> choice;
  GO_RETURN_IF_ERROR(Create(choice, "a reorder", dnnl_reorder_primitive_desc_create, from,
                            engine_.get(), to, engine_.get(), nullptr));
  if (IsKept(role)) {
    // So that no run can fail for want of it. It is never touched if another has the weight.
    const auto size_bytes = static_cast<int64_t>(dnnl_memory_desc_get_size(to));
    GO_ASSIGN_OR_RETURN(HostMemory memory, AllocateOnHost(size_bytes));
    kept_ = std::make_shared<KeptWeight>(KeptWeight{std::move(memory), size_bytes});
  }
  return Create(operand.reorder, "a reorder", dnnl_primitive_create, choice.get());
}

absl::Status CpuConvolution::Compile() {
  const LibraryThreads scope(threads_);
  GO_RETURN_IF_ERROR(
      Create(stream_, "its stream", dnnl_stream_create, engine_.get(), dnnl_stream_default_flags));
  GO_RETURN_IF_ERROR(Create(primitive_, "the convolution", dnnl_primitive_create, choice_.get()));
  GO_RETURN_IF_ERROR(
      Create(scratchpad_, "its scratchpad", dnnl_memory_create,
             dnnl_primitive_desc_query_md(choice_.get(), dnnl_query_scratchpad_md, 0),
             engine_.get(), nullptr));
  for (const Convolution::Role role : Convolution::kRoles) {
    Operand& operand = operands_[role];
    GO_RETURN_IF_ERROR(Create(operand.chosen, "a tensor", dnnl_memory_create,
                              &operand.chosen_layout, engine_.get(), nullptr));
    if (operand.reordered) GO_RETURN_IF_ERROR(CompileReorder(role));
  }
  return absl::OkStatus();
}

absl::Status CpuConvolution::Reorder(Convolution::Role role) {
  const Operand& operand = operands_[role];
  if (!operand.reordered || (role == kWeight && weight_is_ready_)) return absl::OkStatus();
  std::array<dnnl_exec_arg_t, 2> arguments = {
      {{DNNL_ARG_FROM, operand.dense.get()}, {DNNL_ARG_TO, operand.chosen.get()}}};
  if (role == problem_.result) std::swap(arguments[0].memory, arguments[1].memory);
  return Check(dnnl_primitive_execute(operand.reorder.get(), stream_.get(), arguments.size(),
                                      arguments.data()),
               "a reorder");
}

void CpuConvolution::ShareWeight(const void* address, KeptWeights& all) {
  std::weak_ptr<KeptWeight>& known = all[{address, problem_.result}];
  if (const std::shared_ptr<KeptWeight> shared = known.lock(); shared && shared != kept_) {
    if (shared->size_bytes < kept_->size_bytes) *shared = std::move(*kept_);
    kept_ = shared;
  }
  known = kept_;
}

absl::Status CpuConvolution::Run(std::span<void* const> buffers, KeptWeights& all) {
  // A kernel needs the team that it was made for. Inside the caller's parallel region, only a
  // thread that is no part of it can have one.
  if (GrantedThreads(threads_) < threads_) {
    GO_RETURN_IF_ERROR(CheckRoomForOneDnn(threads_));
    const auto run = [&] {
      omp_set_max_active_levels(1);
      return GrantedThreads(threads_) < threads_
                 ? absl::FailedPreconditionError("OpenMP now grants too few threads")
                 : Run(buffers, all);
    };
    return std::async(std::launch::async, run).get();
  }
  const LibraryRun scope(threads_);
  const Operand& weight = operands_[kWeight];
  if (kept_) ShareWeight(buffers[kWeight], all);
  weight_is_ready_ = kept_ && dnnl_memory_desc_equal(&kept_->from, &weight.dense_layout) != 0 &&
                     dnnl_memory_desc_equal(&kept_->to, &weight.chosen_layout) != 0;
  if (kept_) kept_->to = {};
  for (int64_t part = 0; part < parts_; ++part) {
    GO_RETURN_IF_ERROR(RunPart(buffers, part));
    weight_is_ready_ = true;
  }
  if (kept_) {
    kept_->from = weight.dense_layout;
    kept_->to = weight.chosen_layout;
  }
  return absl::OkStatus();
}

absl::Status CpuConvolution::RunPart(std::span<void* const> buffers, int64_t part) {
  const auto bind = [](const Owned<dnnl_memory>& memory, void* address) {
    return Check(dnnl_memory_set_data_handle(memory.get(), address), "a tensor's address");
  };
  auto* scratch = static_cast<std::byte*>(cost_.scratch_bytes > 0 ? buffers.back() : nullptr);
  GO_RETURN_IF_ERROR(bind(scratchpad_, scratch));
  std::array<dnnl_exec_arg_t, 4> arguments = {};
  arguments.back() = {DNNL_ARG_SCRATCHPAD, scratchpad_.get()};
  for (const Convolution::Role role : Convolution::kRoles) {
    const Operand& operand = operands_[role];
    arguments[role] = {NamesOf(role, problem_.result).argument, operand.chosen.get()};
    const int64_t offset = role == kWeight ? 0 : part * problem_.size_bytes(role);
    GO_RETURN_IF_ERROR(bind(operand.reordered ? operand.dense : operand.chosen,
                            static_cast<std::byte*>(buffers[role]) + offset));
    if (operand.reordered)
      GO_RETURN_IF_ERROR(bind(
          operand.chosen, IsKept(role) ? kept_->memory.get() : scratch + operand.scratch_offset));
    if (role != problem_.result) GO_RETURN_IF_ERROR(Reorder(role));
  }
  GO_RETURN_IF_ERROR(Check(
      dnnl_primitive_execute(primitive_.get(), stream_.get(), arguments.size(), arguments.data()),
      "the convolution"));
  GO_RETURN_IF_ERROR(Reorder(problem_.result));
  return Check(dnnl_stream_wait(stream_.get()), "its stream");
}

}  // namespace graphopt
