// graphopt.attend and its backward pass, one query at a time.
#include <algorithm>
#include <cmath>
#include <vector>

#include "ir/internal/core/views.h"
#include "ir/internal/ops/attend.h"
#include "runtime/src/backends/reference/reference.h"
#include "runtime/src/backends/reference/threefry.h"

namespace graphopt::reference {
namespace {

class Attender {
 public:
  explicit Attender(const Frame& frame) : frame_(frame) {
    for (const Tensor& result : frame.results) totals_.emplace_back(result.numel());
    if (frame.call[at_.mask].is_value()) {
      mask_places_ =
          StridedView::Broadcast(frame.tensor(at_.mask).shape(), {batch_, heads_, queries_, keys_});
    }
  }

  void Run() {
    for (row_ = 0; row_ < Product({batch_, heads_, queries_}); ++row_) {
      const int64_t batch = row_ / queries_ / heads_;
      const int64_t head = row_ / queries_ % heads_;
      query_line_ = (batch * queries_ + row_ % queries_) * heads_ + head;
      first_key_line_ = batch * keys_ * kv_heads_ + head / (heads_ / kv_heads_);
      at_.backward ? Backward(Scores()) : Forward(Scores());
    }
    for (size_t i = 0; i < totals_.size(); ++i) {
      for (int64_t j = 0; j < std::ssize(totals_[i]); ++j)
        frame_.results[i].SetFloat(j, totals_[i][j]);
    }
  }

 private:
  using Numbers = std::vector<double>;

  Numbers Elements(int index) const {
    const Tensor& tensor = frame_.tensor(index);
    Numbers numbers(tensor.numel());
    for (int64_t i = 0; i < std::ssize(numbers); ++i) numbers[i] = tensor.GetFloat(i);
    return numbers;
  }
  int64_t Size(int index, int dim) const { return frame_.tensor(index).shape()[dim]; }

  // A line is the last dim of a tensor, at one place in the others.
  int64_t KeyLine(int64_t key) const { return first_key_line_ + key * kv_heads_; }
  static double Dot(const Numbers& a, int64_t a_line, const Numbers& b, int64_t b_line,
                    int64_t width) {
    double sum = 0;
    for (int64_t i = 0; i < width; ++i) sum += a[a_line * width + i] * b[b_line * width + i];
    return sum;
  }
  static void AddLine(Numbers& to, int64_t to_line, double factor, const Numbers& from,
                      int64_t from_line, int64_t width) {
    for (int64_t i = 0; i < width; ++i)
      to[to_line * width + i] += factor * from[from_line * width + i];
  }

  int64_t MaskPlace(int64_t key) const { return mask_places_.SourceIndex(row_ * keys_ + key); }

  // For the keys that the lead does not hide.
  Numbers Scores() const {
    const Arg& lead = frame_.call[at_.lead];
    const int64_t beyond = lead.is_none() ? keys_ : std::clamp(lead.integer(), -queries_, keys_);
    Numbers scores(std::clamp<int64_t>(row_ % queries_ + beyond + 1, 0, keys_));
    for (int64_t key = 0; key < std::ssize(scores); ++key) {
      double& score = scores[key] = scale_ * Dot(query_, query_line_, key_, KeyLine(key), width_);
      if (frame_.call[at_.mask].is_none()) continue;
      const Tensor& mask = frame_.tensor(at_.mask);
      if (mask.dtype() == DType::kBool) {
        score += mask.GetInt(MaskPlace(key)) != 0 ? 0 : -HUGE_VAL;
      } else {
        score += mask.GetFloat(MaskPlace(key));
      }
      // As in PyTorch, a mask such as -1e9 leaves nothing of an f32 score.
      if (frame_.tensor(AttendArgs::kQuery).dtype() != DType::kF64)
        score = static_cast<float>(score);
    }
    return scores;
  }

  double DropoutFactor(int64_t key) const {
    const double p = frame_.call[at_.dropout].number();
    if (p == 0) return 1;
    const uint64_t counter =
        static_cast<uint64_t>(frame_.call[at_.counter].integer()) + row_ * keys_ + key;
    const uint64_t bits = Threefry(counter, frame_.tensor(at_.seed).GetInt(0));
    const auto drawn = static_cast<int64_t>(bits % (uint64_t{1} << kChanceBits));
    return drawn < ChanceBound(1 - p) ? KeptScale(p) : 0;
  }

  void Forward(const Numbers& scores) {
    double top = -HUGE_VAL;
    for (const double score : scores) top = Extreme(true, top, score);
    if (top == -HUGE_VAL) return;
    double sum = 0;
    for (const double score : scores) sum += std::exp(score - top);
    totals_[1][row_] = top + std::log(sum);
    for (int64_t key = 0; key < std::ssize(scores); ++key) {
      const double weight = std::exp(scores[key] - top) / sum * DropoutFactor(key);
      AddLine(totals_[0], query_line_, weight, value_, KeyLine(key), value_width_);
    }
  }

  void Backward(const Numbers& scores) {
    const double mean = Dot(grad_, query_line_, out_, query_line_, value_width_);
    const double log_sum = frame_.tensor(AttendArgs::kSums).GetFloat(row_);
    for (int64_t key = 0; key < std::ssize(scores); ++key) {
      const int64_t line = KeyLine(key);
      const double weight = std::exp(scores[key] - log_sum);
      const double factor = DropoutFactor(key);
      const double of_weight = factor * Dot(grad_, query_line_, value_, line, value_width_);
      const double of_score = weight * (of_weight - mean);
      AddLine(totals_[0], query_line_, scale_ * of_score, key_, line, width_);
      AddLine(totals_[1], line, scale_ * of_score, query_, query_line_, width_);
      AddLine(totals_[2], line, weight * factor, grad_, query_line_, value_width_);
      if (totals_.size() > 3) totals_[3][MaskPlace(key)] += of_score;
    }
  }

  const Frame& frame_;
  const AttendArgs at_{frame_.op};
  const double scale_ = at_.ScaleOf(frame_.call);
  const int64_t batch_ = Size(AttendArgs::kQuery, 0);
  const int64_t queries_ = Size(AttendArgs::kQuery, 1);
  const int64_t heads_ = Size(AttendArgs::kQuery, 2);
  const int64_t width_ = Size(AttendArgs::kQuery, 3);
  const int64_t keys_ = Size(AttendArgs::kValue, 1);
  const int64_t kv_heads_ = Size(AttendArgs::kValue, 2);
  const int64_t value_width_ = Size(AttendArgs::kValue, 3);
  const Numbers query_ = Elements(AttendArgs::kQuery);
  const Numbers key_ = Elements(AttendArgs::kKey);
  const Numbers value_ = Elements(AttendArgs::kValue);
  const Numbers grad_ = at_.backward ? Elements(AttendArgs::kGrad) : Numbers();
  const Numbers out_ = at_.backward ? Elements(AttendArgs::kOut) : Numbers();
  StridedView mask_places_;
  std::vector<Numbers> totals_;  // by result
  // The current query: its place in [batch, heads, queries], its line, and that of its first key.
  int64_t row_ = 0;
  int64_t query_line_ = 0;
  int64_t first_key_line_ = 0;
};

}  // namespace

void EvaluateAttention(const Frame& frame) { Attender(frame).Run(); }

}  // namespace graphopt::reference
