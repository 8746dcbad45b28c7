#include "runtime/src/backends/cpu/cpu_convolution.h"

#include <algorithm>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "kernels/internal/cpu/product_loops.h"
#include "runtime/src/backends/cpu/finishing.h"

namespace graphopt {
namespace {

using cpu::Multiplication;
using cpu::OperandMatrix;
using enum Convolution::Role;

// Each phase of the input's gradient is a product of its own, with code and tables.
constexpr int64_t kMostPhases = 4096;

// How a grid of pixels meets some images along one dim: pixel i reads i * step + shift.
struct Reach {
  struct Tap {
    int64_t shift;
    int64_t place;  // in the weight
  };

  int64_t pixels;
  int64_t step;
  std::vector<Tap> taps = {};
};

class Describer {
 public:
  Describer(const Convolution& convolution, const Kernel* next)
      : problem_(convolution),
        next_(next),
        weight_(convolution.layout(kWeight)),
        filters_(convolution.IsDepthwise() && convolution.layout(kInput).strides[1] == 1 &&
                 convolution.layout(kOutput).strides[1] == 1),
        groups_(filters_ ? 1 : convolution.groups) {}

  Multiplication Forward() const {
    const StridedView output = problem_.layout(kOutput);
    return Convolved(kInput, ForwardReaches(), 0, output);
  }

  // The pixels at one offset within the strides are a convolution of the output's gradient.
  Multiplication InputGradient(int64_t phase) const {
    StridedView input = problem_.layout(kInput);
    std::vector<Reach> reaches;
    for (int dim = 0; dim < problem_.spatial_rank(); ++dim) {
      const int64_t step = problem_.stride[dim];
      const int64_t phases = std::min(step, input.shape[2 + dim]);
      const int64_t first = std::exchange(phase, phase / phases) % phases;
      input.offset += first * input.strides[2 + dim];
      input.shape[2 + dim] = CeilDiv(input.shape[2 + dim] - first, step);
      input.strides[2 + dim] *= phases;
      Reach& reach = reaches.emplace_back(Reach{input.shape[2 + dim], 1});
      for (int64_t place = weight_.shape[2 + dim]; place-- > 0;) {
        const int64_t distance = first + problem_.padding[dim] - place * problem_.dilation[dim];
        if (distance % step == 0) reach.taps.push_back({distance / step, place});
      }
    }
    return Convolved(kOutput, reaches, 1, input);
  }

  Multiplication WeightGradient() const {
    const StridedView output = problem_.layout(kOutput);
    OperandMatrix windows = Windows(kInput, ForwardReaches());
    std::vector<Reach> alone = ForwardReaches();
    for (Reach& reach : alone) reach = {reach.pixels, 1, {{0, 0}}};
    OperandMatrix grads = Windows(kOutput, alone);
    const int64_t pixels = Product(output.shape) / output.shape[1];
    Ints dims(weight_.shape.begin() + 2, weight_.shape.end());
    Ints strides(weight_.strides.begin() + 2, weight_.strides.end());
    const int64_t taps = Product(dims);
    dims.push_back(weight_.shape[filters_ ? 0 : 1]);
    strides.push_back(weight_.strides[filters_ ? 0 : 1]);
    if (filters_) {
      return {Multiplication::Form::kFilterGradient,
              1,
              taps,
              dims.back(),
              pixels,
              std::move(windows),
              Simplified(std::move(grads)),
              false,
              Finish(dims, problem_.spatial_rank(), {kWeight, strides})};
    }
    const int64_t channels = grads.width;
    const int64_t terms = Product(dims);
    if (problem_.weight_channels_last) dims = {terms}, strides = {1};
    dims.insert(dims.begin(), weight_.shape[0]);
    strides.insert(strides.begin(), weight_.strides[0]);
    grads.transposed = true;
    return {Multiplication::Form::kMatrices,
            groups_,
            channels,
            terms,
            pixels,
            Simplified(std::move(grads)),
            Simplified(std::move(windows)),
            false,
            Finish(dims, 1, {kWeight, strides})};
  }

 private:
  static OperandMatrix Simplified(OperandMatrix matrix) {
    matrix.Simplify();
    return matrix;
  }

  std::vector<Reach> ForwardReaches() const {
    std::vector<Reach> reaches;
    for (int dim = 0; dim < problem_.spatial_rank(); ++dim) {
      Reach& reach =
          reaches.emplace_back(Reach{problem_.shapes[kOutput][2 + dim], problem_.stride[dim]});
      for (int64_t place = 0; place < weight_.shape[2 + dim]; ++place)
        reach.taps.push_back({place * problem_.dilation[dim] - problem_.padding[dim], place});
    }
    return reaches;
  }

  // Each tap of the window, as `extend(tap, dim, along)` makes it from its parts.
  template <typename F>
  static std::vector<OperandMatrix::Tap> Taps(const std::vector<Reach>& reaches, const F& extend) {
    std::vector<OperandMatrix::Tap> taps(1);
    for (size_t dim = 0; dim < reaches.size(); ++dim) {
      for (const OperandMatrix::Tap& outer : std::exchange(taps, {})) {
        for (const Reach::Tap& along : reaches[dim].taps)
          extend(taps.emplace_back(outer), dim, along);
      }
    }
    return taps;
  }

  OperandMatrix Windows(Convolution::Role role, const std::vector<Reach>& reaches) const {
    const StridedView images = problem_.layout(role);
    OperandMatrix matrix{
        .dtype = problem_.dtype, .buffer = role, .axes = {{images.shape[0], images.strides[0]}}};
    matrix.width = images.shape[1] / groups_;
    matrix.stride = images.strides[1];
    matrix.batch_stride = matrix.width * matrix.stride;
    for (size_t dim = 0; dim < reaches.size(); ++dim)
      matrix.axes.push_back({reaches[dim].pixels, reaches[dim].pixels > 1
                                                      ? reaches[dim].step * images.strides[2 + dim]
                                                      : 0});
    matrix.taps = Taps(reaches, [&](OperandMatrix::Tap& tap, size_t dim, const Reach::Tap& along) {
      const auto reaching = [&](int64_t place) {
        return place <= along.shift ? 0 : (place - along.shift - 1) / reaches[dim].step + 1;
      };
      tap.first[1 + dim] = reaching(0);
      tap.end[1 + dim] = reaching(images.shape[2 + dim]);
      tap.offset += along.shift * images.strides[2 + dim];
    });
    return matrix;
  }

  // `kept` is the weight's dim that runs along the result's channels.
  Multiplication Convolved(Convolution::Role role, const std::vector<Reach>& reaches, int kept,
                           const StridedView& result) const {
    OperandMatrix windows = Windows(role, reaches);
    const int64_t channels = result.shape[1] / groups_;
    OperandMatrix weights{
        .dtype = problem_.dtype,
        .buffer = kWeight,
        .batch_stride = weight_.shape[0] / groups_ * weight_.strides[0],
        .axes = {{channels, weight_.strides[filters_ ? 0 : kept]}},
        .taps = Taps(reaches,
                     [&](OperandMatrix::Tap& tap, size_t dim, const Reach::Tap& along) {
                       tap.offset += along.place * weight_.strides[2 + dim];
                     }),
        .width = filters_ ? 1 : windows.width,
        .stride = weight_.strides[1 - kept],
        .transposed = true};
    const int64_t terms = std::ssize(weights.taps) * weights.width;
    Ints dims = {groups_};
    Ints strides = {channels * result.strides[1]};
    for (const int64_t dim : ChannelsLastDims(result.rank())) {
      const int64_t size = dim == 1 ? channels : result.shape[dim];
      if (dim != 1 && dims.size() > 1 && strides.back() == size * result.strides[dim]) {
        dims.back() *= size;
        strides.back() = result.strides[dim];
      } else {
        dims.push_back(size);
        strides.push_back(result.strides[dim]);
      }
    }
    if (terms > 0) {
      weights.Simplify();
      if (!filters_) windows.Simplify();
    }
    return {filters_ ? Multiplication::Form::kFilter : Multiplication::Form::kMatrices,
            groups_,
            Product(result.shape) / result.shape[1],
            channels,
            terms,
            std::move(windows),
            std::move(weights),
            problem_.constant_weight,
            Finish(dims, static_cast<int>(dims.size()) - 1,
                   {problem_.result, strides, result.offset}, terms == 0)};
  }

  Kernel Finish(const Ints& dims, int num_row_dims, const Access& place,
                bool is_zero = false) const {
    cpu::Finishing finish(
        next_ != nullptr ? *next_ : cpu::BareKernel(dims, num_row_dims, Convolution::kRoles.size()),
        ComputeDType(problem_.dtype));
    Emitter& emit = finish.emit();
    return finish.Done(
        is_zero ? emit.Constant(0, problem_.dtype) : emit.Convert(finish.sums(), problem_.dtype),
        place);
  }

  const Convolution& problem_;
  const Kernel* next_;
  const StridedView weight_;
  const bool filters_;
  const int64_t groups_;  // that are items of a batch
};

int64_t CountPhases(const Convolution& convolution) {
  int64_t phases = 1;
  for (int dim = 0; convolution.result == kInput && dim < convolution.spatial_rank(); ++dim)
    phases *= std::min(convolution.stride[dim], convolution.shapes[kInput][2 + dim]);
  return phases;
}

}  // namespace

std::string CpuRefusal(const Convolution& convolution) {
  if (!cpu::HasProductLoops(convolution.dtype) || SizeBytes(convolution.dtype) == 1)
    return Cat("the CPU has no convolution of ", convolution.dtype);
  const auto is_large = [](int64_t number) { return number > INT32_MAX; };
  if (std::ranges::any_of(convolution.padding, is_large) ||
      std::ranges::any_of(convolution.dilation, is_large))
    return "its padding or dilation is above 2^31";
  return CountPhases(convolution) > kMostPhases ? "its strides' product is above 4,096" : "";
}

std::vector<Multiplication> MultiplicationsOf(const Convolution& convolution, const Kernel* next) {
  const Describer describer(convolution, next);
  if (convolution.result == kOutput) return {describer.Forward()};
  if (convolution.result == kWeight) return {describer.WeightGradient()};
  std::vector<Multiplication> phases(CountPhases(convolution));
  for (int64_t i = 0; i < std::ssize(phases); ++i) phases[i] = describer.InputGradient(i);
  return phases;
}

}  // namespace graphopt
