// Attention as calls of cuDNN's fused engines, and the rules that those keep to.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/src/backends/cuda/dnn_terms.h"

namespace graphopt::cuda {

// The backward pass needs a workspace that grows with the square of the length. To bound it, a few
// items of the batch, or a few heads, are done at a time.
struct AttentionCalls {
  Attention problem;               // of each call, with offsets of 0
  std::vector<Ints> offset_bytes;  // by call, then by buffer
};
// By default a call's workspace is at most a few times the tensors, or else that of one key head.
AttentionCalls DescribeForDnn(const Attention& attention,
                              std::optional<int64_t> workspace_bytes = {});
Traffic LeastTraffic(const AttentionCalls& calls);

// Which of cuDNN's documented rules, or known faults, stands in the way, or an empty string.
std::string BrokenRule(const Attention& problem, int compute_capability);
std::string BrokenRule(const AttentionCalls& calls, int compute_capability);
// All that the heuristic is told, and so neither the scale nor how far a diagonal is shifted.
std::string ProblemText(const Attention& problem);

// About what cuDNN asks for on an H100.
int64_t EstimatedWorkspaceBytes(const Attention& problem);

// cuDNN gives a sum of -inf for a query that sees no key, which its own backward pass would turn
// into NaN. This kernel, whose one buffer has the sums, makes those 0.
Kernel MendSums(const Attention& attention);

}  // namespace graphopt::cuda
