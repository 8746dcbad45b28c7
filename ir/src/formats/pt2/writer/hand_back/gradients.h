// Whether another way to compute a tensor gives it the same gradient.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>

#include "ir/src/formats/pt2/writer/hand_back/original.h"

namespace graphopt::pt2 {

// The other way is `nodes` of `graph`, those through which a gradient passes, and it starts from
// the tensors `leaves`. `value_of` gives the value that each tensor has in `graph`.
//
// Equal functions have equal derivatives where they have any. So it must start from all that the
// gradient reaches, look behind no detach, and have the same ops with corners, ties or steps.
bool KeepsGradient(const Original& original, const std::map<uint32_t, ValueId>& value_of,
                   const Original::Tensor& tensor, const std::set<uint32_t>& leaves,
                   const Graph& graph, std::span<const NodeId> nodes);

}  // namespace graphopt::pt2
