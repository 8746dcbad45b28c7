#include "runtime/src/backends/cuda/dnn_attention.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/internal/support/status.h"

namespace graphopt::cuda {
namespace {

// So that memory grows with the length and not with its square. Small problems are never split.
int64_t WorkspaceAllowedFor(const Traffic& tensors) {
  return std::max(int64_t{8} << 20, 4 * (tensors.bytes_read + tensors.bytes_written));
}

// The largest divisor of `count` that is at most `most`, or else 1.
int64_t LargestShare(int64_t count, int64_t most) {
  int64_t share = std::clamp<int64_t>(most, 1, count);
  while (count % share != 0) --share;
  return share;
}

std::string BrokenLayoutRule(const Attention& problem, Attention::Role role) {
  const StridedView layout = DnnLayoutOf(problem, role);
  if (!layout.FitsIn(INT32_MAX)) return "a tensor spans more than 2^31 elements";
  if (role == Attention::kSums) return layout.IsDense() ? "" : "cuDNN reads only dense sums";
  if (layout.strides.back() != 1) return "cuDNN needs a stride of 1 along each row";
  const auto is_whole = [&](int64_t stride) {
    return stride > 0 && stride * SizeBytes(problem.dtype) % kDnnAlignment == 0;
  };
  return role == Attention::kMask ||
                 std::all_of(layout.strides.begin(), layout.strides.end() - 1, is_whole)
             ? ""
             : "cuDNN needs rows that lie a multiple of 16 bytes apart";
}

std::string BrokenBackwardRule(const Attention& problem) {
  if (problem.gives_mask_grad) return "cuDNN is not asked for a mask's gradient";
  // In both cases it scores the padding of a tile as 0, and overflows if the real scores are low.
  if (problem.queries == 1) return "cuDNN's gradient for a single query can be NaN";
  if (problem.mask && problem.keys % 128 == 64)
    return "cuDNN's gradient with a mask can be NaN if the keys are an odd multiple of 64";
  return "";
}

}  // namespace

// The scores' gradient, in whole tiles, and the keys' and values' gradients for each head.
int64_t EstimatedWorkspaceBytes(const Attention& problem) {
  if (!problem.backward) return 0;
  const int64_t shared =
      problem.heads == problem.kv_heads ? 0 : problem.keys * (problem.width + problem.value_width);
  // As a double, so that no size can overflow it.
  const double by_head = 2.0 * RoundUp(problem.queries, 64) * RoundUp(problem.keys, 128) +
                         2.0 * shared + 4.0 * problem.queries;
  return static_cast<int64_t>(std::min(by_head * problem.batch * problem.heads, 0x1p62));
}

AttentionCalls DescribeForDnn(const Attention& attention, std::optional<int64_t> workspace_bytes) {
  const int64_t most_workspace_bytes =
      workspace_bytes.value_or(WorkspaceAllowedFor(LeastTraffic(attention)));
  Attention problem = attention;
  // Before the first key that it may not see, a single query needs no causal mask.
  if (!problem.backward && problem.queries == 1 && problem.lead && *problem.lead >= 0) {
    problem.keys = std::min(problem.keys, *problem.lead + 1);
    problem.lead.reset();
  }
  const int64_t group = attention.heads / attention.kv_heads;
  if (EstimatedWorkspaceBytes(problem) > most_workspace_bytes) {
    problem.batch = problem.kv_heads = 1;
    problem.heads = group;
    const int64_t groups = most_workspace_bytes / EstimatedWorkspaceBytes(problem);
    problem.batch = LargestShare(attention.batch, groups / attention.kv_heads);
    problem.kv_heads = LargestShare(attention.kv_heads, groups);
    problem.heads = problem.kv_heads * group;
    problem.layouts[Attention::kSums].strides[0] =
        problem.batch == 1 ? problem.heads * problem.queries
                           : attention.layouts[Attention::kSums].strides[0];
  }
  AttentionCalls calls;
  for (int64_t item = 0; item < attention.batch; item += problem.batch) {
    for (int64_t kv_head = 0; kv_head < attention.kv_heads; kv_head += problem.kv_heads) {
      Ints& offsets = calls.offset_bytes.emplace_back();
      for (const Attention::Role role : Attention::kRoles) {
        if (!attention.Has(role)) continue;
        const auto& [strides, offset] = attention.layouts[role];
        const int64_t head = kv_head * (attention.ShapeOf(role)[1] / attention.kv_heads);
        offsets.push_back((offset + item * strides[0] + head * strides[1]) *
                          SizeBytes(attention.DTypeOf(role)));
      }
    }
  }
  for (Attention::Layout& layout : problem.layouts) layout.offset = 0;
  calls.problem = problem;
  return calls;
}

Traffic LeastTraffic(const AttentionCalls& calls) {
  const Traffic each = LeastTraffic(calls.problem);
  const int64_t count = std::ssize(calls.offset_bytes);
  return {each.bytes_read * count, each.bytes_written * count};
}

std::string BrokenRule(const Attention& problem, int compute_capability) {
  // Items and heads are dims of a launch's grid.
  constexpr int64_t kMostBlocks = 65535;
  if (problem.dtype != DType::kF16 && problem.dtype != DType::kBF16)
    return "cuDNN's fused attention takes only f16 and bf16";
  if (compute_capability < 80) return Cat("sm_", compute_capability, " has no fused attention");
  if (problem.dropout > 0) return "cuDNN's dropout would draw other numbers";
  if (problem.mask == DType::kBool) return "cuDNN takes no boolean mask";
  if (problem.lead && *problem.lead < 0) return "cuDNN needs the first query to see a key";
  // Its engines scale the maximum of the scores, and not each score.
  if (const auto scale = static_cast<float>(problem.scale); !std::isnormal(scale) || scale < 0)
    return "cuDNN needs a positive scale";
  const int64_t widest = compute_capability / 10 == 9 ? 256 : 128;
  for (const int64_t width : {problem.width, problem.value_width}) {
    if (width % 8 != 0 || width > widest)
      return Cat("cuDNN needs heads whose width is a multiple of 8, up to ", widest);
  }
  if (std::max(problem.batch, problem.heads) > kMostBlocks)
    return Cat("cuDNN takes at most ", kMostBlocks, " items or heads");
  for (const Attention::Role role : Attention::kRoles) {
    if (!problem.Has(role) || role == Attention::kMaskGrad) continue;
    if (std::string rule = BrokenLayoutRule(problem, role); !rule.empty()) return rule;
  }
  return problem.backward ? BrokenBackwardRule(problem) : "";
}

std::string BrokenRule(const AttentionCalls& calls, int compute_capability) {
  if (std::string rule = BrokenRule(calls.problem, compute_capability); !rule.empty()) return rule;
  if (EstimatedWorkspaceBytes(calls.problem) > WorkspaceAllowedFor(LeastTraffic(calls)))
    return "cuDNN's deterministic gradient would need far more memory than the tensors";
  for (const Ints& offsets : calls.offset_bytes) {
    if (std::ranges::any_of(offsets, [](int64_t offset) { return offset % kDnnAlignment != 0; }))
      return "cuDNN needs tensors that are aligned to 16 bytes";
  }
  return "";
}

std::string ProblemText(const Attention& problem) {
  constexpr std::array kDiagonals = {"", ", causal", ", causal from the end", ", shifted causal"};
  constexpr std::array kNames = {"query",      "key",      "value",      "mask",
                                 "",           "output",   "sums",       "grad",
                                 "query grad", "key grad", "value grad", "mask grad"};
  std::string text = Cat("cuDNN attention", problem.backward ? "'s gradient" : "",
                         kDiagonals[static_cast<size_t>(DiagonalOf(problem))]);
  for (const Attention::Role role : Attention::kRoles) {
    if (!problem.Has(role)) continue;
    const StridedView layout = DnnLayoutOf(problem, role);
    Append(text, ", ", kNames[role], " ", TensorType{problem.DTypeOf(role), layout.shape}, " by [",
           Join(layout.strides), "]");
  }
  return text;
}

Kernel MendSums(const Attention& attention) {
  const Access sums{0, {1}, attention.layouts[Attention::kSums].offset};
  Kernel kernel;
  kernel.dims = {attention.batch * attention.heads * attention.queries};
  kernel.num_buffers = 1;
  kernel.instrs = {{.primitive = Primitive::kLoad, .access = sums},
                   {.bits = std::bit_cast<uint32_t>(-HUGE_VALF)},
                   {.bits = 0},
                   {.primitive = Primitive::kEq, .dtype = DType::kBool, .operands = {0, 1, -1}},
                   {.primitive = Primitive::kSelect, .operands = {3, 2, 0}}};
  kernel.stores = {{4, sums}};
  kernel.Analyze();
  return kernel;
}

}  // namespace graphopt::cuda
