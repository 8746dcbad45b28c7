// graphopt.attend and graphopt.attend_backward nodes as a device sees them, and how they are fitted
// to what it can do.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/internal/core/views.h"
#include "ir/internal/ops/attend.h"
#include "runtime/src/plan/attention.h"
#include "runtime/src/plan/plan.h"

namespace graphopt {

// With every tensor dense in the order of its value. Results that nothing uses are left out, where
// the problem allows it.
Attention AttentionOf(const Graph& graph, NodeId node);
// The operand or result that has a role which is present.
ValueId ValueOf(const Graph& graph, NodeId node, Attention::Role role);
// The problem with one operand read from where its value lies, if a device could do so.
std::optional<Attention> WithLayout(Attention attention, Attention::Role role,
                                    const StridedView& layout);
// As in "attention(bf16[2, 8, 64, 32] on 2 x 64 keys, causal)".
std::string ToString(const Attention& attention);

// Rewrites each that the target refuses: to one with an additive mask, or else to products. Notes
// it for the products, and in `refused` if the refusal was unforeseen. Also takes attention in
// blocks of queries where a mask that kernels compute would be the greater part of its memory.
absl::Status LegalizeAttention(Graph& graph, Target& target, Fallbacks& fallbacks,
                               std::vector<std::string>& refused);

}  // namespace graphopt
