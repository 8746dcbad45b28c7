#include "runtime/src/plan/arithmetic.h"

#include <algorithm>
#include <initializer_list>

namespace graphopt {
namespace {

// Two for each term of a sum. The count may be too large for an integer.
double OperationsFor(std::initializer_list<int64_t> sizes) {
  double operations = 2;
  for (const int64_t size : sizes) operations *= static_cast<double>(size);
  return operations;
}

struct ArithmeticCounter {
  Arithmetic operator()(const Gemm& gemm) const {
    // Groups share their rows or their terms out among them.
    const int64_t batch = gemm.cut == GroupCut::kNone ? gemm.batch : 1;
    return {OperationsFor({batch, gemm.m, gemm.n, gemm.k}), gemm.a.dtype};
  }
  Arithmetic operator()(const Convolution& convolution) const {
    const Ints& weight = convolution.shapes[Convolution::kWeight];
    const int64_t terms = Product(Ints(weight.begin() + 1, weight.end()));
    return {OperationsFor({Product(convolution.shapes[Convolution::kOutput]), terms}),
            convolution.dtype};
  }
  // The backward pass computes the scores again, and then four gradients.
  Arithmetic operator()(const Attention& attention) const {
    const int64_t widths = attention.backward ? 3 * attention.width + 2 * attention.value_width
                                              : attention.width + attention.value_width;
    const int64_t middle = attention.lead.value_or(attention.keys) + (attention.queries + 1) / 2;
    const int64_t seen = std::clamp<int64_t>(middle, 1, attention.keys);
    return {OperationsFor({attention.batch, attention.heads, attention.queries, seen, widths}),
            attention.dtype};
  }
  Arithmetic operator()(const Chain& chain) const { return std::visit(*this, chain.product); }
  Arithmetic operator()(const auto& /*other*/) const { return {}; }
};

}  // namespace

Arithmetic ArithmeticOf(const Work& work) { return std::visit(ArithmeticCounter(), work); }

}  // namespace graphopt
