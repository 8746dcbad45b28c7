// Convolutions as cuDNN sees them: the rules of its manual, and what a problem means.
#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "runtime/src/backends/cuda/cuda_backend.h"

namespace graphopt::cuda {
namespace {

using enum Convolution::Role;

bool ShapesFit(const Convolution& problem) {
  const auto& [input, weight, output] = problem.shapes;
  if (input[0] != output[0] || input[1] != weight[1] * problem.groups || output[1] != weight[0] ||
      weight[0] % problem.groups != 0) {
    return false;
  }
  for (int dim = 0; dim < problem.spatial_rank(); ++dim) {
    const int64_t window = (weight[2 + dim] - 1) * problem.dilation[dim] + 1;
    const int64_t slack = input[2 + dim] + 2 * problem.padding[dim] - window;
    if (slack < 0 || output[2 + dim] != slack / problem.stride[dim] + 1) return false;
  }
  return true;
}

// TF32 has the 10 highest bits of an f32's fraction.
double CutToTf32(double value) {
  constexpr uint32_t kKept = ~uint32_t{0} << 13;
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  return std::isnan(value) ? value : std::bit_cast<float>(bits & kKept);
}

// Positions in an image of the input, of the weight and of the output, by role, that multiply.
using Meeting = std::array<int64_t, 3>;

std::vector<Meeting> MeetingsOf(const Convolution& problem) {
  std::vector<Meeting> meetings = {{0, 0, 0}};
  for (int dim = 0; dim < problem.spatial_rank(); ++dim) {
    const auto size = [&](Convolution::Role role) { return problem.shapes[role][2 + dim]; };
    for (const Meeting& outer : std::exchange(meetings, {})) {
      for (int64_t out = 0; out < size(kOutput); ++out) {
        for (int64_t tap = 0; tap < size(kWeight); ++tap) {
          const int64_t in =
              out * problem.stride[dim] + tap * problem.dilation[dim] - problem.padding[dim];
          if (in < 0 || in >= size(kInput)) continue;
          meetings.push_back({outer[kInput] * size(kInput) + in,
                              outer[kWeight] * size(kWeight) + tap,
                              outer[kOutput] * size(kOutput) + out});
        }
      }
    }
  }
  return meetings;
}

}  // namespace

Convolution DescribeForDnn(Convolution convolution) {
  convolution.constant_weight = false;
  if (convolution.spatial_rank() > 1) return convolution;
  for (Ints& shape : convolution.shapes) shape.insert(shape.begin() + 2, 1);
  convolution.stride.insert(convolution.stride.begin(), 1);
  convolution.padding.insert(convolution.padding.begin(), 0);
  convolution.dilation.insert(convolution.dilation.begin(), 1);
  return convolution;
}

std::string BrokenRule(const Convolution& problem, int compute_capability) {
  using enum DType;
  const DType dtype = problem.dtype;
  if (dtype != kF16 && dtype != kBF16 && dtype != kF32 && dtype != kF64)
    return Cat("cuDNN does not convolve ", dtype);
  if (dtype == kBF16 && compute_capability < 80)
    return Cat("sm_", compute_capability, " has no bf16 convolution");
  if (problem.spatial_rank() != 2 && problem.spatial_rank() != 3)
    return "cuDNN takes two or three spatial dims";
  Ints numbers;
  for (const Ints& shape : problem.shapes) numbers.push_back(Product(shape));
  if (std::ranges::min(numbers) == 0) return "a tensor is empty";
  for (const Ints* list : {&problem.stride, &problem.padding, &problem.dilation})
    numbers.insert(numbers.end(), list->begin(), list->end());
  if (std::ranges::max(numbers) > INT32_MAX) return "a size is above 2^31";
  return ShapesFit(problem) ? "" : "the shapes do not fit together";
}

std::string ProblemText(const Convolution& problem) {
  constexpr std::array kResults = {"input's gradient", "weight's gradient", "output"};
  const auto& [input, weight, output] = problem.shapes;
  return Cat("cuDNN ", kResults[problem.result], " of ", TensorType{problem.dtype, input}, " by [",
             Join(weight), "], stride [", Join(problem.stride), "], padding [",
             Join(problem.padding), "], dilation [", Join(problem.dilation), "], groups ",
             problem.groups, problem.images_channels_last ? ", channels last" : "",
             problem.weight_channels_last ? ", weight with channels last" : "",
             problem.tf32 ? ", TF32" : "");
}

void EvaluateByDefinition(const Convolution& problem, std::array<Tensor, 3>& tensors) {
  std::array<std::vector<double>, 3> values;
  std::array<int64_t, 3> image_sizes;
  for (const Convolution::Role role : Convolution::kRoles) {
    const Tensor& tensor = tensors[role];
    values[role].resize(tensor.numel());
    const StridedView layout = problem.layout(role);
    for (int64_t i = 0; role != problem.result && i < std::ssize(values[role]); ++i) {
      const double value = tensor.GetFloat(layout.SourceIndex(i));
      values[role][i] = problem.tf32 ? CutToTf32(value) : value;
    }
    image_sizes[role] = tensor.numel() / tensor.shape()[0] / tensor.shape()[1];
  }
  const std::vector<Meeting> meetings = MeetingsOf(problem);
  const int sum = problem.result;
  const int left = (sum + 1) % 3;
  const int right = (sum + 2) % 3;
  const int64_t filters = problem.shapes[kWeight][0];
  const int64_t channels = problem.shapes[kWeight][1];
  for (int64_t n = 0; n < problem.shapes[kInput][0]; ++n) {
    for (int64_t k = 0; k < filters; ++k) {
      const int64_t group = k / (filters / problem.groups);
      for (int64_t c = 0; c < channels; ++c) {
        const std::array images = {(n * problem.groups + group) * channels + c, k * channels + c,
                                   n * filters + k};
        const auto image = [&](int role) {
          return &values[role][images[role] * image_sizes[role]];
        };
        double* sums = image(sum);
        const double* a = image(left);
        const double* b = image(right);
        for (const Meeting& at : meetings) sums[at[sum]] += a[at[left]] * b[at[right]];
      }
    }
  }
  const StridedView layout = problem.layout(problem.result);
  for (int64_t i = 0; i < std::ssize(values[sum]); ++i)
    tensors[sum].SetFloat(layout.SourceIndex(i), values[sum][i]);
}

}  // namespace graphopt::cuda
