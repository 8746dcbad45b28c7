// A call of cuDNN's fused attention by its definition, in f64.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "runtime/src/backends/cuda/dnn_terms.h"
#include "runtime/src/backends/emulator/device.h"

namespace graphopt::cuda {
namespace {

class AttentionEvaluation {
 public:
  AttentionEvaluation(const Attention& problem, std::span<void* const> buffers,
                      const AccessCheck& may_access)
      : problem_(problem), buffers_(buffers), may_access_(may_access) {}

  absl::Status Run() {
    for (const Attention::Role role : Attention::kRoles) {
      if (!problem_.Has(role)) continue;
      if (reinterpret_cast<uintptr_t>(buffers_[problem_.buffer(role)]) % kDnnAlignment != 0)
        return Internal("a tensor of attention is less aligned than declared");
      const Attention::Dims shape = problem_.ShapeOf(role);
      values_[role].resize(shape[0] * shape[1] * shape[2] * shape[3]);
      if (!problem_.Writes(role) && !Move(role)) return absl::OkStatus();
    }
    for (int64_t row = 0; row < problem_.batch * problem_.heads * problem_.queries; ++row)
      Attend(row);
    for (const Attention::Role role : Attention::kRoles) {
      if (problem_.Writes(role) && !Move(role)) break;
    }
    return absl::OkStatus();
  }

 private:
  // Reads or writes a tensor, a row at a time.
  bool Move(Attention::Role role) {
    const Attention::Dims shape = problem_.ShapeOf(role);
    const Attention::Dims& strides = problem_.layouts[role].strides;
    const StridedView rows{{shape.begin(), shape.end() - 1}, {strides.begin(), strides.end() - 1}};
    const TensorType type{problem_.DTypeOf(role), {shape[3]}};
    const int size = SizeBytes(type.dtype);
    const bool write = problem_.Writes(role);
    double* value = values_[role].data();
    for (int64_t row = 0; row < Product(rows.shape); ++row) {
      auto* const start =
          static_cast<std::byte*>(buffers_[problem_.buffer(role)]) + rows.SourceIndex(row) * size;
      if (!may_access_(start, type.size_bytes(), size, role, write)) return false;
      Tensor memory = Tensor::Borrowing(type, {std::shared_ptr<void>(), start});
      for (int64_t i = 0; i < shape[3]; ++i, ++value) {
        if (write) {
          memory.SetFloat(i, *value);
        } else {
          *value = memory.GetFloat(i);
        }
      }
    }
    return true;
  }

  std::span<double> Row(Attention::Role role, int64_t row) {
    const int64_t width = problem_.ShapeOf(role)[3];
    return std::span(values_[role]).subspan(row * width, width);
  }
  static double Dot(std::span<const double> a, std::span<const double> b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }
  static void AddMultiple(std::span<double> sums, double factor, std::span<const double> terms) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += factor * terms[i];
  }

  // As in cuDNN, a query that sees no key gets an output of zeros and a sum of -inf.
  void Attend(int64_t row) {
    using enum Attention::Role;
    const int64_t first_key =
        row / problem_.queries / (problem_.heads / problem_.kv_heads) * problem_.keys;
    const int64_t seen =
        std::min(row % problem_.queries + problem_.lead.value_or(problem_.keys) + 1, problem_.keys);
    std::vector<double> scores(seen);
    double top = -HUGE_VAL;
    for (int64_t j = 0; j < seen; ++j) {
      scores[j] = problem_.scale * Dot(Row(kQuery, row), Row(kKey, first_key + j)) +
                  (problem_.mask ? Row(kMask, row)[j] : 0);
      top = std::max(top, scores[j]);
    }
    if (problem_.backward) {
      const double mean = Dot(Row(kOutputGrad, row), Row(kOutput, row));
      for (int64_t j = 0, key = first_key; j < seen; ++j, ++key) {
        const double share = std::exp(scores[j] - Row(kSums, row)[0]);
        const double pull =
            problem_.scale * share * (Dot(Row(kOutputGrad, row), Row(kValue, key)) - mean);
        AddMultiple(Row(kValueGrad, key), share, Row(kOutputGrad, row));
        AddMultiple(Row(kKeyGrad, key), pull, Row(kQuery, row));
        AddMultiple(Row(kQueryGrad, row), pull, Row(kKey, key));
      }
      return;
    }
    if (top == -HUGE_VAL) top = 0;
    double sum = 0;
    for (double& score : scores) sum += score = std::exp(score - top);
    for (int64_t j = 0; j < seen; ++j)
      AddMultiple(Row(kOutput, row), sum == 0 ? 0 : scores[j] / sum, Row(kValue, first_key + j));
    if (problem_.gives_sums) Row(kSums, row)[0] = top + std::log(sum);
  }

  const Attention& problem_;
  std::span<void* const> buffers_;
  const AccessCheck& may_access_;
  std::array<std::vector<double>, Attention::kRoles.size()> values_;  // by role, and dense
};

}  // namespace

absl::Status EvaluateByDefinition(const Attention& problem, std::span<void* const> buffers,
                                  const AccessCheck& may_access) {
  return AttentionEvaluation(problem, buffers, may_access).Run();
}

}  // namespace graphopt::cuda
