#include "kernels/internal/bundle.h"

namespace graphopt {

Traffic LeastTraffic(const Bundle& bundle) {
  Traffic total;
  Kernel kernel = bundle.kernel;
  for (const Bundle::Member& member : bundle.members) {
    kernel.dims[0] = member.size;
    const Traffic traffic = LeastTraffic(kernel);
    total.bytes_read += traffic.bytes_read;
    total.bytes_written += traffic.bytes_written;
  }
  return total;
}

}  // namespace graphopt
