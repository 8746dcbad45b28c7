// Many independent kernels with one body, which a back end runs together: an optimizer's update of
// each parameter, for instance.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/internal/kernel.h"

namespace graphopt {

// Its buffers are kernel.num_buffers for each member in turn. No member reads or writes a byte that
// another writes, so they may run in any order, or at once. Within a member, a store may go over a
// load of the same elements, as in any kernel.
//
// It is one launch, unless a device cannot take so many arguments in one.
struct Bundle {
  struct Member {
    int64_t size = 1;  // in place of kernel.dims[0]
    // Added to the address of each of its buffers. A multiple of 16, unless the kernel has only
    // fixed accesses to that buffer.
    Ints offsets_bytes;

    bool operator==(const Member&) const = default;
  };

  // A kFlat kernel of one dim, which is the size of the largest member. Every stride is 0 or 1, and
  // every offset 0. It has no kIndex, kTake or kReduced, and its reductions are kAll: one result
  // for each member.
  Kernel kernel;
  std::vector<Member> members;

  bool operator==(const Bundle&) const = default;
};

// The sum over the members.
Traffic LeastTraffic(const Bundle& bundle);

}  // namespace graphopt
