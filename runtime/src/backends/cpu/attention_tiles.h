// What both passes of the CPU's attention do with a tile: loading, masking and scoring it.
//
// A *group* is one batch's head of keys and values. Its *rows* are the queries of all the heads
// that share it, query by query. A *panel* of rows meets a *tile* of keys. Where panels and tiles
// start depends on the shapes alone, and so do the bits.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <span>
#include <utility>

#include "ir/internal/ops/attend.h"
#include "kernels/internal/cpu/attention_loops.h"
#include "kernels/internal/cpu/product_loops.h"
#include "runtime/src/plan/attention.h"

namespace graphopt::cpu {

struct Range {
  int64_t first;
  int64_t end;

  int64_t size() const { return end - first; }
  bool empty() const { return end <= first; }
  // The part that starts at `start`.
  Range Part(int64_t start, int64_t most) const { return {start, std::min(start + most, end)}; }
};

// Cuts scratch memory into arrays that start on cache lines. Without memory, it only measures.
template <typename Real>
class Carver {
 public:
  explicit Carver(Real* memory = nullptr) : memory_(memory) {}

  Real* Take(int64_t count) {
    used_ += Padded(count);
    return memory_ == nullptr ? nullptr : memory_ + used_ - Padded(count);
  }
  int64_t used() const { return used_; }

 private:
  Real* memory_;
  int64_t used_ = 0;
};

// One thread's view of the step's buffers, and its panel of scores. `Real` is the compute type.
template <typename Real>
class Tiles {
 public:
  using Role = Attention::Role;
  static constexpr int64_t kMostPanelRows = 96;
  static constexpr int64_t kMostTileKeys = 256;
  static constexpr Real kHidden = -std::numeric_limits<Real>::infinity();

  Tiles(const Attention& attention, std::span<void* const> buffers, Isa isa, int64_t panel_rows,
        int64_t tile_keys, Carver<Real>& scratch)
      : loops(FindAttentionLoops<Real>(isa)),
        products(FindProductLoops<Real>(kReal, isa)),
        stored(FindProductLoops<Real>(attention.dtype, isa)),
        pitch(Pitch(tile_keys)),
        scores(scratch.Take(panel_rows * pitch)),
        attention_(attention),
        transpose_(FindCopyLoop(kReal, isa)),
        gather_(FindCopyLoop(attention.DTypeOf(Attention::kMask), isa)),
        factors_(scratch.Take(tile_keys)),
        narrowed_(reinterpret_cast<std::byte*>(
            scratch.Take(std::max(attention.width, attention.value_width)))) {
    if (attention.dtype != kReal)
      narrow_ = FindMapLoop(Primitive::kConvert, kReal, attention.dtype, isa);
    for (const Role role : Attention::kRoles) {
      if (buffers.empty() || !attention.Has(role)) continue;
      sizes_[role] = SizeBytes(attention.DTypeOf(role));
      data_[role] = static_cast<std::byte*>(buffers[attention.buffer(role)]) +
                    attention.layouts[role].offset * sizes_[role];
    }
  }

  void SetGroup(int64_t group) {
    batch_ = group / attention_.kv_heads;
    kv_head_ = group % attention_.kv_heads;
  }

  // A row of a tensor that has one for each query, or for each key.
  std::byte* RowOf(Role role, int64_t row) const {
    return At(role, kv_head_ * sharing_ + row % sharing_, row / sharing_);
  }
  std::byte* KeyOf(Role role, int64_t key) const { return At(role, kv_head_, key); }

  // How many keys a row sees. That never falls from one row to the next.
  int64_t KeysSeen(int64_t row) const {
    if (!attention_.lead) return attention_.keys;
    return std::clamp<int64_t>(row / sharing_ + *attention_.lead + 1, 0, attention_.keys);
  }

  // Widens elements of the attention's dtype, and pads them with zeros.
  void Load(Real* to, const std::byte* from, int64_t count) const {
    stored.widen(to, from, count);
    std::fill(to + count, to + Padded(count), Real{0});
  }
  // `from` is padded.
  void Store(std::byte* to, Real* from, int64_t count) const {
    std::array<Operand, 2> operands = {{{narrowed_}, {reinterpret_cast<std::byte*>(from)}}};
    if (narrow_ != nullptr) narrow_(operands.data(), 1, Padded(count));
    std::memcpy(to, narrow_ != nullptr ? narrowed_ : static_cast<void*>(from), count * size_);
  }

  // These two write rows that are a Pitch() apart.
  void LoadRows(Real* to, Role role, Range rows) const {
    const int64_t width = attention_.ShapeOf(role).back();
    for (int64_t row = rows.first; row < rows.end; ++row, to += Pitch(width)) {
      Load(to, RowOf(role, row), width);
      if (role == Attention::kQuery) loops.scale(to, Padded(width), attention_.scale);
    }
  }
  void LoadKeys(Real* to, Role role, Range keys) const {
    const int64_t width = attention_.ShapeOf(role).back();
    for (int64_t key = keys.first; key < keys.end; ++key, to += Pitch(width))
      Load(to, KeyOf(role, key), width);
  }

  // From the rows that LoadKeys() wrote, to a column of `pitch` elements for each key.
  void Transpose(Real* to, Real* rows, int64_t keys, int64_t width) const {
    std::fill(rows + keys * Pitch(width), rows + Padded(keys) * Pitch(width), Real{0});
    transpose_(to, {pitch, 1}, rows, {1, Pitch(width)}, width, Padded(keys));
  }

  // The columns of a tile that any row of the panel may see. They start on a whole step. This also
  // starts the scores off with the mask.
  Range Visible(Range panel, Range tile) {
    const int64_t count = std::min(tile.end, KeysSeen(panel.end - 1)) - tile.first;
    if (count <= 0 || !attention_.mask) return {0, count};
    Columns visible{Padded(count), 0};
    const std::byte* last = nullptr;
    for (int64_t i = 0; i < panel.size(); ++i) {
      Real* const bias = scores + i * pitch;
      const std::byte* const row = RowOf(Attention::kMask, panel.first + i);
      if (row == std::exchange(last, row)) {
        std::copy_n(bias - pitch, Padded(count), bias);
      } else {
        LoadMask(bias, row, {tile.first, tile.first + count});
        visible = loops.include_visible(bias, Padded(count), visible);
      }
    }
    return {visible.first, std::min(visible.end, count)};
  }

  // After the product: hides the padding, and the keys that come too late for a row.
  void HideLateKeys(Range panel, Range tile, Range columns) {
    const int64_t end = Padded(columns.end);
    for (int64_t i = 0; i < panel.size(); ++i) {
      const int64_t seen =
          std::clamp(KeysSeen(panel.first + i) - tile.first, columns.first, columns.end);
      if (seen == end) return;
      std::fill(scores + i * pitch + seen, scores + i * pitch + end, kHidden);
    }
  }

  // What dropout multiplies a row's weights by, from `key` on.
  const Real* Factors(int64_t row, int64_t key, int64_t count) {
    const int64_t head = batch_ * attention_.heads + kv_head_ * sharing_ + row % sharing_;
    const uint64_t query = head * attention_.queries + row / sharing_;
    Draws draws{static_cast<int64_t>(query * attention_.keys + key + attention_.first_counter), 0,
                (int64_t{1} << kChanceBits) - 1, ChanceBound(1 - attention_.dropout)};
    std::memcpy(&draws.key, data_[Attention::kSeed], sizeof draws.key);
    loops.draw(factors_, count, draws, KeptScale(attention_.dropout));
    return factors_;
  }

  const AttentionLoops<Real> loops;
  const ProductLoops<Real> products;
  const ProductLoops<Real> stored;  // for the attention's dtype
  const int64_t pitch;
  Real* const scores;

 private:
  static constexpr DType kReal = sizeof(Real) == 4 ? DType::kF32 : DType::kF64;

  std::byte* At(Role role, int64_t head, int64_t row) const {
    const Attention::Dims& strides = attention_.layouts[role].strides;
    return data_[role] +
           (batch_ * strides[0] + head * strides[1] + row * strides[2]) * sizes_[role];
  }

  void LoadMask(Real* bias, const std::byte* row, Range keys) const {
    const int64_t stride = attention_.layouts[Attention::kMask].strides.back();
    const std::byte* from = row + keys.first * stride * sizes_[Attention::kMask];
    alignas(kLineBytes) std::array<std::byte, kMostTileKeys * sizeof(Real)> gathered;
    if (stride != 1) {
      gather_(gathered.data(), {0, 1}, from, {0, stride}, 1, keys.size());
      from = gathered.data();
    }
    if (attention_.mask == DType::kBool) {
      loops.bias_of_flags(bias, reinterpret_cast<const uint8_t*>(from), keys.size());
    } else if (attention_.mask == kReal) {
      std::memcpy(bias, from, keys.size() * sizeof(Real));
    } else {
      Load(bias, from, keys.size());
    }
    std::fill(bias + keys.size(), bias + Padded(keys.size()), kHidden);
  }

  const Attention& attention_;
  const int64_t sharing_ = attention_.heads / attention_.kv_heads;
  const int64_t size_ = SizeBytes(attention_.dtype);
  const CopyLoop transpose_;
  const CopyLoop gather_;
  Real* const factors_;
  std::byte* const narrowed_;
  MapLoop narrow_ = nullptr;
  std::array<std::byte*, Attention::kRoles.size()> data_ = {};
  std::array<int64_t, Attention::kRoles.size()> sizes_ = {};
  int64_t batch_ = 0;
  int64_t kv_head_ = 0;
};

}  // namespace graphopt::cpu
