// Products that are taken in parts: a group, or a block of terms that share their scales, at a
// time.
#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <vector>

#include "ir/internal/ops/products.h"
#include "runtime/src/backends/fp8_sums.h"
#include "runtime/src/backends/reference/reference.h"

namespace graphopt::reference {
namespace {

// One operand, whose lines are a's rows or b's columns.
class Lines {
 public:
  Lines(const Frame& frame, int side) : side_(side) {
    const Tensor& data = frame.tensor(side);
    const Ints& shape = data.shape();
    count_ = shape[shape.size() - 2 + side];
    terms_ = shape[shape.size() - 1 - side];
    item_stride_ = shape.size() == 3 ? count_ * terms_ : 0;
    values_.resize(data.numel());
    for (int64_t i = 0; i < data.numel(); ++i) {
      const int64_t down = i - i % (count_ * terms_) + i % terms_ * count_ + i / terms_ % count_;
      values_[i] = data.GetFloat(side == 0 ? i : down);
    }
    if (frame.call[gemm_arg::kScaleA].is_none()) return;
    scales_ = &frame.tensor(gemm_arg::kScaleA + side);
    block_ = TypesOfProduct(frame.op, frame.call).Block(side);
  }

  int64_t count() const { return count_; }
  int64_t terms() const { return terms_; }
  int64_t terms_per_scale() const { return scales_ == nullptr ? terms_ : block_[1 - side_]; }

  std::span<const double> Terms(int64_t item, int64_t line, int64_t begin, int64_t end) const {
    return std::span(values_).subspan(item * item_stride_ + line * terms_ + begin, end - begin);
  }

  double Scale(int64_t item, int64_t line, int64_t term) const {
    if (scales_ == nullptr) return 1;
    const Ints& shape = scales_->shape();
    const int64_t row =
        (shape.size() == 3 ? item * shape[1] : 0) + (side_ == 0 ? line : term) / block_[0];
    return scales_->GetFloat(row * shape.back() + (side_ == 0 ? term : line) / block_[1]);
  }

 private:
  int side_;
  int64_t count_;
  int64_t terms_;
  int64_t item_stride_;
  std::vector<double> values_;
  const Tensor* scales_ = nullptr;
  std::array<int64_t, 2> block_ = {};
};

// Groups go on from where the one before ended. Without a cut, they are the items of a batch.
std::vector<double> SumsOfGroups(const Frame& frame, GroupCut cut, const Ints& ends) {
  std::vector<double> sums(frame.results[0].numel());
  if (sums.empty()) return sums;
  const Lines a(frame, 0);
  const Lines b(frame, 1);
  const ScaleKind kind = ScaleKindOf(frame.op, frame.call);
  const bool narrow =
      frame.narrow_fp8_sums && IsFp8(frame.call.type(0).dtype) && kind != ScaleKind::kMx;
  const bool fast = frame.call[gemm_arg::kFastAccum].flag() && kind != ScaleKind::kBlockwise;
  const int64_t item_stride = frame.results[0].shape().size() == 3 ? a.count() * b.count() : 0;
  const int64_t run = a.terms_per_scale();
  for (int64_t item = 0; item < std::ssize(ends); ++item) {
    const auto range = [&](GroupCut dim, int64_t size) {
      return dim == cut ? std::pair(item == 0 ? 0 : ends[item - 1], ends[item])
                        : std::pair(int64_t{0}, size);
    };
    const auto [first_row, end_row] = range(GroupCut::kRows, a.count());
    const auto [first_column, end_column] = range(GroupCut::kColumns, b.count());
    const auto [first_term, end_term] = range(GroupCut::kSum, a.terms());
    for (int64_t i = first_row; i < end_row; ++i) {
      for (int64_t j = first_column; j < end_column; ++j) {
        for (int64_t begin = first_term, end = 0; begin < end_term; begin = end) {
          end = std::min(begin - begin % run + run, end_term);
          const std::span<const double> row = a.Terms(item, i, begin, end);
          const std::span<const double> column = b.Terms(item, j, begin, end);
          const double sum = narrow
                                 ? NarrowFp8Sum(row, column, fast)
                                 : std::inner_product(row.begin(), row.end(), column.begin(), 0.0);
          sums[item * item_stride + i * b.count() + j] +=
              sum * a.Scale(item, i, begin) * b.Scale(item, j, begin);
        }
      }
    }
  }
  return sums;
}

}  // namespace

std::vector<double> SumsByBlocks(const Frame& frame) {
  return SumsOfGroups(frame, GroupCut::kNone, {0});
}

absl::Status EvaluateGroupedGemm(const Frame& frame) {
  const Ints& a = frame.call.type(0).shape;
  const Ints& b = frame.call.type(1).shape;
  Tensor& result = frame.results[0];
  const GroupCut cut = CutOf(static_cast<int>(a.size()), static_cast<int>(b.size()));
  if (cut == GroupCut::kNone && result.numel() == 0) return absl::OkStatus();
  const int64_t size = cut == GroupCut::kRows ? a[0] : cut == GroupCut::kSum ? b[0] : b.back();
  Ints ends(cut == GroupCut::kNone ? a[0] : frame.tensor(kOffsArg).numel());
  for (int64_t i = 0; cut != GroupCut::kNone && i < std::ssize(ends); ++i) {
    ends[i] = frame.tensor(kOffsArg).GetInt(i);
    if (ends[i] < (i == 0 ? 0 : ends[i - 1]) || ends[i] > size) return Invalid(kBadOffsets);
  }
  const std::vector<double> sums = SumsOfGroups(frame, cut, ends);
  for (int64_t i = 0; i < std::ssize(sums); ++i) result.SetFloat(i, sums[i]);
  return absl::OkStatus();
}

}  // namespace graphopt::reference
