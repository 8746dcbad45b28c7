#include "runtime/src/plan/chains.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace graphopt {
namespace {

// So many steps, such as those that fill the margins of a padding, may stand between the two.
constexpr size_t kMostStepsBetween = 8;

// A result that is a dense matrix, in the order in which it is computed.
struct Made {
  int position;  // among the step's buffers
  int64_t rows;
  int64_t columns;
};

std::optional<Made> MadeBy(const Work& work) {
  if (const auto* gemm = std::get_if<Gemm>(&work))
    return Made{Gemm::kResult, gemm->result_rows(), gemm->n};
  const auto* convolution = std::get_if<Convolution>(&work);
  if (convolution == nullptr || !convolution->images_channels_last ||
      (convolution->groups > 1 && !convolution->IsDepthwise()))
    return std::nullopt;
  const Convolution::Role result = convolution->result;
  if (result == Convolution::kWeight ||
      (result == Convolution::kInput && Product(convolution->stride) > 1))
    return std::nullopt;
  const Ints& shape = convolution->shapes[result];
  return Made{result, Product(shape) / shape[1], shape[1]};
}

template <typename F>
void ForEachAccess(Kernel& kernel, const F& visit) {
  for (Instr& instr : kernel.instrs) {
    if (!instr.access.strides.empty()) visit(instr.access);
  }
  for (Store& store : kernel.stores) visit(store.access);
}

// Makes its last dims the columns, and cuts one dim in two if it must.
bool SplitAt(Kernel& kernel, int64_t columns) {
  int dim = static_cast<int>(kernel.dims.size()) - 1;
  for (; dim > 0 && columns > kernel.dims[dim] && columns % kernel.dims[dim] == 0; --dim)
    columns /= kernel.dims[dim];
  if (kernel.dims[dim] % columns != 0) return false;
  if (kernel.dims[dim] > columns || dim == 0) {
    kernel.dims[dim] /= columns;
    kernel.dims.insert(kernel.dims.begin() + ++dim, columns);
    ForEachAccess(kernel, [&](Access& access) {
      const int64_t stride = access.strides[dim - 1];
      access.strides.insert(access.strides.begin() + dim - 1, stride * columns);
    });
  }
  kernel.num_row_dims = dim;
  return true;
}

bool Has(const std::vector<int>& buffers, int buffer) {
  return std::ranges::count(buffers, buffer) > 0;
}

bool Depend(const Step& one, const Step& other) {
  const auto touches = [](const Step& writer, const Step& user) {
    return std::ranges::any_of(writer.written,
                               [&](int buffer) { return Has(user.buffers, buffer); });
  };
  return touches(one, other) || touches(other, one);
}

class Chainer {
 public:
  explicit Chainer(Plan& plan) : plan_(plan), steps_(plan.steps), users_(plan.buffers.size()) {
    for (const Step& step : steps_) {
      for (const int buffer : step.buffers) ++users_[buffer];
    }
    for (const Plan::Result& result : plan.results) ++users_[result.buffer];
  }

  void Run() {
    for (size_t i = 0; i < steps_.size(); ++i) {
      const std::optional<Made> made = MadeBy(steps_[i].work);
      for (size_t next = i + 1; made && next < std::min(steps_.size(), i + 2 + kMostStepsBetween);
           ++next) {
        if (!Has(steps_[next].buffers, steps_[i].buffers[made->position])) continue;
        Join(i, next, *made);
        break;
      }
    }
    std::erase_if(
        steps_, [](const Step& step) { return std::holds_alternative<std::monostate>(step.work); });
  }

 private:
  // The memory of state is that of an input, under another number.
  bool WritesState(const Step& step) const {
    return std::ranges::any_of(step.written,
                               [&](int buffer) { return plan_.buffers[buffer].input >= 0; });
  }

  // The product moves down to the kernel.
  void Join(size_t first, size_t second, const Made& made) {
    Step& product = steps_[first];
    Step& next = steps_[second];
    const auto* given = std::get_if<Kernel>(&next.work);
    const auto is_in_the_way = [&](const Step& step) {
      return !std::holds_alternative<Kernel>(step.work) || WritesState(step) ||
             Depend(step, product);
    };
    const int result = product.buffers[made.position];
    if (given == nullptr || given->schedule != Kernel::Schedule::kFlat ||
        !given->reductions.empty() || given->gate >= 0 ||
        Product(given->dims) != made.rows * made.columns || WritesState(product) ||
        WritesState(next) ||
        std::ranges::any_of(next.written,
                            [&](int buffer) { return Has(product.buffers, buffer); }) ||
        std::any_of(&product + 1, &next, is_in_the_way)) {
      return;
    }
    Kernel kernel = *given;
    if (!SplitAt(kernel, made.columns)) return;
    const Ints dense = StridedView::Dense(kernel.dims).strides;
    int load = -1;
    for (int i = 0; i < std::ssize(kernel.instrs); ++i) {
      const Instr& instr = kernel.instrs[i];
      if (instr.access.buffer < 0 || next.buffers[instr.access.buffer] != result) continue;
      if (instr.primitive != Primitive::kLoad || instr.access.strides != dense ||
          instr.access.offset != 0 || load >= 0 ||
          SizeBytes(instr.dtype) * Product(kernel.dims) != plan_.buffers[result].size_bytes) {
        return;
      }
      load = i;
    }
    if (load < 0) return;
    const auto own = static_cast<int>(product.buffers.size());
    ForEachAccess(kernel, [&](Access& access) {
      if (access.buffer >= 0)
        access.buffer = next.buffers[access.buffer] == result ? made.position : access.buffer + own;
    });
    kernel.num_buffers += own;
    product.buffers.insert(product.buffers.end(), next.buffers.begin(), next.buffers.end());
    if (users_[result] > 2 || plan_.buffers[result].kind != Buffer::Kind::kTemporary) {
      kernel.stores.push_back({load, kernel.instrs[load].access});
      next.written.push_back(result);
    } else {
      plan_.buffers[result].kind = Buffer::Kind::kUnused;
      std::ranges::replace(product.buffers, result, next.written[0]);
    }
    const auto* gemm = std::get_if<Gemm>(&product.work);
    next.work = gemm != nullptr ? Chain{*gemm, std::move(kernel)}
                                : Chain{std::get<Convolution>(product.work), std::move(kernel)};
    next.buffers = std::move(product.buffers);
    next.description = Cat(product.description, ", then ", next.description);
    next.fallback = std::move(product.fallback);
    product.work = {};
  }

  Plan& plan_;
  std::vector<Step>& steps_;
  std::vector<int> users_;  // by buffer: steps and results
};

}  // namespace

void ChainSteps(Plan& plan) { Chainer(plan).Run(); }

}  // namespace graphopt
