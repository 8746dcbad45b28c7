#include "runtime/src/check/values.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ir/internal/core/dtypes.h"
#include "runtime/internal/interface.h"

namespace graphopt {
namespace {

// Moves a float by so many steps of its own dtype, and adds as much to an integer.
void Nudge(Tensor& tensor, int64_t index, int64_t steps) {
  if (tensor.dtype() == DType::kBool) return;
  const int size = SizeBytes(tensor.dtype());
  uint64_t bits = 0;
  std::memcpy(&bits, tensor.data() + index * size, size);
  bits += steps;
  std::memcpy(tensor.data() + index * size, &bits, size);
}

class Drawer {
 public:
  Drawer(Values values, std::span<const Arg> numbers, Random& random)
      : values_(values), numbers_(numbers), random_(random) {}

  void Fill(Tensor& tensor, double largest) {
    // Each of these choices holds for all inputs of some runs, and differs among those of others.
    if (first_ || varies_) {
      share_positive_ =
          values_ == Values::kOrdinary ? 0.7 : random_.Pick({0.7, 0.7, 0.5, 1.0, 0.0});
      const double most = std::min(std::pow(largest, 0.25) / 2, 1e9);
      scale_ = values_ == Values::kScaled ? std::pow(most, 2 * random_.Uniform() - 1) : 1;
      if (values_ == Values::kScaled && random_.Chance(0.4))
        scale_ = std::min(random_.Pick({1e-3, 3.0, 8.0, 60.0, 1e3}), most);
    }
    first_ = false;
    // A long sum should be as large as it can be, and its extremes should lie at its far end.
    constexpr int64_t kLong = 512;
    if (tensor.numel() > kLong && values_ == Values::kScaled) {
      for (int64_t i = 0, count = tensor.numel(); i < count; ++i)
        tensor.SetFloat(i, 2 + random_.Uniform());
      tensor.SetFloat(tensor.numel() - 1, 4);
      tensor.SetFloat(tensor.numel() - 2, 1);
      return;
    }
    for (int64_t i = 0, count = tensor.numel(); i < count; ++i) Set(tensor, i);
  }

 private:
  double Signed(double magnitude) {
    return random_.Chance(share_positive_) ? magnitude : -magnitude;
  }
  double Number() { return random_.Pick(numbers_).number(); }

  void Set(Tensor& tensor, int64_t index) {
    const DTypeInfo& info = Info(tensor.dtype());
    const bool extreme = info.dtype != DType::kBool &&
                         (values_ == Values::kExtreme ||
                          (values_ == Values::kExtremeIntegers && !IsFloat(info.dtype)));
    if (values_ == Values::kEvery || (extreme && random_.Chance(0.3))) {
      const uint64_t bits = extreme ? random_.Bits() : index;
      std::memcpy(tensor.data() + index * info.size_bytes, &bits, info.size_bytes);
    } else if (values_ == Values::kNear && !numbers_.empty() && random_.Chance(0.8)) {
      SetNear(tensor, index);
    } else if (extreme) {
      SetAtLimit(tensor, index);
    } else if (!IsFloat(info.dtype)) {
      const int64_t most = info.dtype == DType::kBool ? 1 : 3;
      tensor.SetInt(index, random_.Between(info.is_signed ? -most : 0, most));
    } else if (values_ == Values::kNonFinite && random_.Chance(0.15)) {
      tensor.SetFloat(index, random_.Pick<double>({HUGE_VAL, -HUGE_VAL, NAN, 0}));
    } else {
      tensor.SetFloat(index, Signed(scale_ * (0.25 + 2 * random_.Uniform())));
    }
  }

  void SetNear(Tensor& tensor, int64_t index) {
    if (random_.Chance(0.5)) {
      SetElement(tensor, index, random_.Pick(numbers_));
    } else {
      const double a = Number();
      const double b = Number();
      tensor.SetFloat(index, random_.Pick({-a, 1 / a, a * b, a / b, a + b, a - b, a + 1, a - 1,
                                           a / 2, a * 2, a * 1.01, a * 0.99, a * 16, -a * 16, a * a,
                                           std::sqrt(std::fabs(a)), std::log(std::fabs(a))}));
    }
    if (random_.Chance(0.3)) Nudge(tensor, index, random_.Pick({-1, 1}));
  }

  // The limits of narrower types matter too, since a rule may cast to one.
  void SetAtLimit(Tensor& tensor, int64_t index) {
    const DTypeInfo& own = Info(tensor.dtype());
    const DTypeInfo& other = random_.Chance(0.7) ? own : Info(random_.Pick(AllDTypes()).dtype);
    if (IsFloat(own.dtype)) {
      const double largest =
          IsFloat(other.dtype) ? other.max_finite : std::ldexp(1.0, other.digits);
      const double normal = std::ldexp(1.0, 1 - other.bias);
      tensor.SetFloat(index, Signed(random_.Pick<double>(
                                 {0, 0, 1, 0.5, 2, 448, 449, 240, 57344, 61440, largest, normal,
                                  std::ldexp(normal, 1 - other.digits), std::sqrt(largest),
                                  std::ldexp(1.0, other.digits), HUGE_VAL, NAN})));
    } else {
      const int bit = random_.Pick({other.digits, other.digits, own.digits / 2 + 1, 0}) % 64;
      const uint64_t power = uint64_t{1} << bit;
      tensor.SetInt(index, static_cast<int64_t>(random_.Pick({power, power - 1, -power})));
    }
    if (random_.Chance(0.2)) Nudge(tensor, index, random_.Pick({-1, 1}));
  }

  const Values values_;
  const std::span<const Arg> numbers_;
  Random& random_;
  const bool varies_ = random_.Chance(0.4);
  bool first_ = true;
  double share_positive_ = 0;
  double scale_ = 1;
};

}  // namespace

void SetElement(Tensor& tensor, int64_t index, const Arg& number) {
  number.kind() == Arg::Kind::kFloat ? tensor.SetFloat(index, number.number())
                                     : tensor.SetInt(index, number.integer());
}

TensorMap DrawInputs(const Graph& graph, Values values, std::span<const Arg> numbers,
                     Random& random) {
  // The narrowest type that arithmetic is done in.
  double largest = Info(DType::kF32).max_finite;
  for (ValueId value{0}; value.index < graph.value_id_limit(); ++value.index) {
    if (graph.type(value).dtype == DType::kF16) largest = Info(DType::kF16).max_finite;
  }
  Drawer drawer(values, numbers, random);
  TensorMap inputs;
  Tensor last;
  for (const Input& input : graph.inputs()) {
    if (!Interface::IsSupplied(input)) continue;
    Tensor tensor(graph.type(input.value));
    drawer.Fill(tensor, IsFp8(tensor.dtype()) ? Info(DType::kF16).max_finite : largest);
    // Chance alone seldom makes two inputs equal.
    if (values >= Values::kNear && last && last.type() == tensor.type() && random.Chance(0.15))
      tensor = last;
    last = inputs[input.name] = tensor;
  }
  return inputs;
}

}  // namespace graphopt
