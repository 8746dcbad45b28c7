// A convolution and its two gradients are sums over the same triples of elements.
#include <array>
#include <vector>

#include "runtime/src/backends/reference/reference.h"

namespace graphopt::reference {
namespace {

enum Role : uint8_t { kInput, kWeight, kOutput };
using Triple = std::array<int64_t, 3>;

// The places within one channel of the input, the weight and the output that meet.
std::vector<Triple> Meetings(const std::array<Ints, 3>& shapes, const Ints& stride,
                             const Ints& padding, const Ints& dilation) {
  std::vector<Triple> meetings(1);
  for (size_t dim = 2; dim < shapes[kInput].size(); ++dim) {
    const Triple sizes = {shapes[kInput][dim], shapes[kWeight][dim], shapes[kOutput][dim]};
    std::vector<Triple> longer;
    for (const Triple& outer : meetings) {
      for (int64_t out = 0; out < sizes[kOutput]; ++out) {
        for (int64_t tap = 0; tap < sizes[kWeight]; ++tap) {
          const int64_t in = out * stride[dim - 2] - padding[dim - 2] + tap * dilation[dim - 2];
          // Padding is a zero, which still turns an infinite weight into NaN.
          const bool inside = outer[kInput] >= 0 && in >= 0 && in < sizes[kInput];
          longer.push_back({inside ? outer[kInput] * sizes[kInput] + in : -1,
                            outer[kWeight] * sizes[kWeight] + tap,
                            outer[kOutput] * sizes[kOutput] + out});
        }
      }
    }
    meetings = std::move(longer);
  }
  return meetings;
}

template <typename T>
void Convolve(const Frame& frame, T (*read)(const Tensor&, int64_t)) {
  const Role wanted = frame.op == Op::kConv            ? kOutput
                      : frame.op == Op::kConvInputGrad ? kInput
                                                       : kWeight;
  const Role first = wanted == kOutput ? kInput : kOutput;
  const Role second = wanted == kWeight ? kInput : kWeight;
  Tensor& result = frame.results[0];
  if (frame.tensor(0).numel() == 0) return;
  std::array<Ints, 3> shapes;
  std::array<std::vector<T>, 3> elements;
  shapes[wanted] = result.shape();
  elements[wanted].resize(result.numel());
  for (const int operand : {0, 1}) {
    const Role role = operand == 0 ? first : second;
    shapes[role] = frame.tensor(operand).shape();
    for (int64_t i = 0, count = Product(shapes[role]); i < count; ++i)
      elements[role].push_back(read(frame.tensor(operand), i));
  }
  const Call& call = frame.call;
  const int at = call.size() - 4;
  const std::vector<Triple> meetings =
      Meetings(shapes, call[at].ints(), call[at + 1].ints(), call[at + 2].ints());
  const auto start = [&](Role role, int64_t outer, int64_t channel) {
    const Ints& shape = shapes[role];
    return (outer * shape[1] + channel) * Product({shape.begin() + 2, shape.end()});
  };
  const int64_t filters = shapes[kWeight][0];
  const int64_t channels = shapes[kWeight][1];
  for (int64_t i = 0; i < shapes[kInput][0] * filters * channels; ++i) {
    const int64_t item = i / (filters * channels);
    const int64_t filter = i / channels % filters;
    const int64_t group = filter / (filters / call[at + 3].integer());
    const Triple base = {start(kInput, item, group * channels + i % channels),
                         start(kWeight, filter, i % channels), start(kOutput, item, filter)};
    for (const Triple& meeting : meetings) {
      const auto element = [&](Role role) {
        return meeting[role] < 0 ? T{0} : elements[role][base[role] + meeting[role]];
      };
      if (meeting[wanted] >= 0)
        elements[wanted][base[wanted] + meeting[wanted]] += element(first) * element(second);
    }
  }
  for (int64_t i = 0, count = result.numel(); i < count; ++i) {
    IsFloat(result.dtype()) ? result.SetFloat(i, static_cast<double>(elements[wanted][i]))
                            : result.SetInt(i, static_cast<int64_t>(elements[wanted][i]));
  }
}

}  // namespace

void EvaluateConvolution(const Frame& frame) {
  if (IsFloat(frame.results[0].dtype()))
    return Convolve<double>(frame, [](const Tensor& x, int64_t i) { return x.GetFloat(i); });
  Convolve<uint64_t>(frame,
                     [](const Tensor& x, int64_t i) { return static_cast<uint64_t>(x.GetInt(i)); });
}

}  // namespace graphopt::reference
