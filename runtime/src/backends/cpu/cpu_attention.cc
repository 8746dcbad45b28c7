// The online softmax and its backward pass follow Dao, "FlashAttention-2: Faster Attention with
// Better Parallelism and Work Partitioning" (2023).
#include "runtime/src/backends/cpu/cpu_attention.h"

#include <omp.h>

#include <cmath>
#include <functional>
#include <utility>

#include "runtime/src/backends/cpu/attention_tiles.h"

namespace graphopt {
namespace cpu {
namespace {

// How the work is cut up.
struct Tiling {
  // Up to this many rows do not repay transposing the keys.
  static constexpr int64_t kFewRows = 8;
  // The rows that share one loading of each tile. More would push the tile out of the L2 cache.
  static constexpr int64_t kMostTaskRows = 384;
  // With fewer panels than this, a forward pass also cuts the keys into parts, as decoding needs.
  static constexpr int64_t kEnoughPanels = 32;
  static constexpr int64_t kLeastPartKeys = 1024;
  // Below this many multiplications, waking threads takes longer than the work.
  static constexpr double kLeastParallelWork = 1 << 16;

  Tiling(const Attention& attention, int most_threads)
      : groups(attention.batch * attention.kv_heads),
        rows(attention.heads / attention.kv_heads * attention.queries),
        few_rows(!attention.backward && rows <= kFewRows),
        panel_rows(std::min<int64_t>(rows, attention.backward ? 96 : 48)),
        tile_keys(std::min<int64_t>(Padded(attention.keys), few_rows             ? 64
                                                            : attention.backward ? 128
                                                                                 : 256)) {
    const double work = static_cast<double>(groups * rows) * static_cast<double>(attention.keys) *
                        static_cast<double>(attention.width + attention.value_width);
    threads = work < kLeastParallelWork ? 1 : most_threads;
    const int64_t panels = CeilDiv(rows, panel_rows);
    // Several tasks for each thread even out their lengths.
    const int64_t wanted = threads == 1 ? 1 : CeilDiv(int64_t{4} * threads, groups);
    blocks = std::min(panels, std::max(wanted, CeilDiv(rows, kMostTaskRows)));
    block_rows = CeilDiv(panels, blocks) * panel_rows;
    blocks = CeilDiv(rows, block_rows);
    if (attention.backward) {
      // One sweep over a group has five products, and two sweeps that threads can share have seven.
      two_sweeps = 7 * groups < 5 * RoundUp(groups, threads);
      parts = CeilDiv(attention.keys, tile_keys);
      tasks = two_sweeps ? groups * (parts + blocks) : groups;
    } else {
      parts = std::clamp<int64_t>(kEnoughPanels / (groups * panels), 1,
                                  CeilDiv(attention.keys, kLeastPartKeys));
      tasks = groups * blocks * parts;
    }
    part_keys = RoundUp(CeilDiv(attention.keys, parts), tile_keys);
    if (tasks == 1) threads = 1;
  }

  Range Block(int64_t block) const { return Range{0, rows}.Part(block * block_rows, block_rows); }

  int64_t groups;
  int64_t rows;  // of a group
  bool few_rows;
  int64_t panel_rows;
  int64_t tile_keys;
  // A task takes a block of a group's rows, a part of its keys, or both.
  int64_t blocks;
  int64_t block_rows;
  int64_t parts;
  int64_t part_keys;
  int64_t tasks;
  bool two_sweeps = false;
  int threads;
};

template <typename Real>
class ForwardPass {
 public:
  // What is known of some rows so far. The weights in the sum and the output are exp(score - top).
  struct Totals {
    Totals(const Attention& attention, const Tiling& tiling, Carver<Real>& scratch)
        : output(scratch.Take(tiling.block_rows * Pitch(attention.value_width))),
          tops(scratch.Take(tiling.block_rows)),
          sums(scratch.Take(tiling.block_rows)) {}

    Real* output;
    Real* tops;
    Real* sums;
  };

  // Where the keys are in parts, each task leaves its totals for another thread to merge.
  static int64_t SharedCount(const Attention& attention, const Tiling& tiling) {
    return tiling.parts == 1 ? 0 : tiling.tasks * TotalsCount(attention, tiling);
  }

  ForwardPass(const Attention& attention, const Tiling& tiling, std::span<void* const> buffers,
              Isa isa, Carver<Real>& scratch)
      : attention_(attention),
        tiling_(tiling),
        tiles_(attention, buffers, isa, tiling.panel_rows, tiling.tile_keys, scratch),
        queries_(scratch.Take(tiling.block_rows * query_pitch_)),
        rows_(scratch.Take(tiling.tile_keys * std::max(query_pitch_, output_pitch_))),
        key_columns_(scratch.Take(tiling.few_rows ? 0 : attention.width * tiles_.pitch)),
        own_(attention, tiling, scratch) {}

  // Every thread of the team calls this.
  void Run(Real* shared) {
    const int64_t parts = tiling_.parts;
    const auto totals_of = [&](int64_t task) {
      if (parts == 1) return own_;
      Carver<Real> place(shared + task * TotalsCount(attention_, tiling_));
      return Totals(attention_, tiling_, place);
    };
    // The last blocks of a group see the most keys, so they go first.
    const auto start = [&](int64_t task) {
      tiles_.SetGroup(task / parts / tiling_.blocks);
      return tiling_.Block(tiling_.blocks - 1 - task / parts % tiling_.blocks);
    };
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < tiling_.tasks; ++task) {
      const Range rows = start(task);
      const Range seen{0, tiles_.KeysSeen(rows.end - 1)};
      Sweep(rows, seen.Part(task % parts * tiling_.part_keys, tiling_.part_keys), totals_of(task));
      if (parts == 1) Finish(rows, own_);
    }
    if (parts == 1) return;
#pragma omp for schedule(static)
    for (int64_t task = 0; task < tiling_.tasks; task += parts) {
      const Range rows = start(task);
      for (int64_t part = 1; part < parts; ++part)
        Merge(totals_of(task), totals_of(task + part), rows.size());
      Finish(rows, totals_of(task));
    }
  }

 private:
  static constexpr Real kHidden = Tiles<Real>::kHidden;

  static int64_t TotalsCount(const Attention& attention, const Tiling& tiling) {
    Carver<Real> measure;
    static_cast<void>(Totals(attention, tiling, measure));
    return measure.used();
  }

  // A row that has seen nothing yet must not compute -inf - -inf.
  static Real ShiftOf(Real top) { return top == kHidden ? 0 : top; }

  // Makes a row's totals relative to `top`, if that is higher than theirs.
  void Raise(const Totals& totals, int64_t row, Real top) const {
    if (top <= totals.tops[row]) return;
    const Real old = std::exchange(totals.tops[row], top);
    if (old == kHidden) return;
    const Real factor = std::exp(old - top);
    totals.sums[row] *= factor;
    tiles_.loops.scale(totals.output + row * output_pitch_, Padded(attention_.value_width), factor);
  }

  void Sweep(Range rows, Range keys, const Totals& totals) {
    std::fill_n(totals.output, rows.size() * output_pitch_, Real{0});
    std::fill_n(totals.tops, rows.size(), kHidden);
    std::fill_n(totals.sums, rows.size(), Real{0});
    tiles_.LoadRows(queries_, Attention::kQuery, rows);
    for (int64_t key = keys.first; key < keys.end; key += tiling_.tile_keys) {
      const Range tile = keys.Part(key, tiling_.tile_keys);
      bool loaded = false;
      for (int64_t row = rows.first; row < rows.end; row += tiling_.panel_rows) {
        const Range panel = rows.Part(row, tiling_.panel_rows);
        const Range columns = tiles_.Visible(panel, tile);
        if (columns.empty()) continue;
        const int64_t own = row - rows.first;
        if (!tiling_.few_rows && !std::exchange(loaded, true)) LoadTile(tile);
        Score(panel, queries_ + own * query_pitch_, tile, columns);
        Weigh(panel, own, tile, columns, totals);
        TileProduct<Real> product{panel.size(),          Padded(attention_.value_width),
                                  columns.size(),        tiles_.scores + columns.first,
                                  Grid{tiles_.pitch, 1}, rows_ + columns.first * output_pitch_,
                                  output_pitch_,         totals.output + own * output_pitch_,
                                  output_pitch_,         true};
        if (tiling_.few_rows) {
          product.n = attention_.value_width;
          tiles_.stored.multiply_in_order(
              InPlace(product, Attention::kValue, tile.first + columns.first));
        } else {
          tiles_.products.multiply(product);
        }
      }
    }
  }

  void LoadTile(Range tile) {
    tiles_.LoadKeys(rows_, Attention::kKey, tile);
    tiles_.Transpose(key_columns_, rows_, tile.size(), attention_.width);
    tiles_.LoadKeys(rows_, Attention::kValue, tile);
  }

  // Few rows read keys and values once, so they read them where they lie.
  TileProduct<Real> InPlace(TileProduct<Real> product, Attention::Role role, int64_t key) const {
    product.b = tiles_.KeyOf(role, key);
    product.b_stride = attention_.layouts[role].strides[2];
    return product;
  }

  void Score(Range panel, const Real* queries, Range tile, Range columns) {
    TileProduct<Real> product{panel.size(),          Padded(columns.size()),
                              attention_.width,      queries,
                              Grid{query_pitch_, 1}, key_columns_ + columns.first,
                              tiles_.pitch,          tiles_.scores + columns.first,
                              tiles_.pitch,          attention_.mask.has_value()};
    if (tiling_.few_rows) {
      product.n = columns.size();
      tiles_.stored.multiply_by_rows(InPlace(product, Attention::kKey, tile.first + columns.first));
    } else {
      tiles_.products.multiply(product);
    }
    tiles_.HideLateKeys(panel, tile, columns);
  }

  // Turns the scores into weights. The panel's totals start at row `own`.
  void Weigh(Range panel, int64_t own, Range tile, Range columns, const Totals& totals) {
    const AttentionLoops<Real>& loops = tiles_.loops;
    const int64_t count = Padded(columns.size());
    const auto scores = [&](int64_t i) { return tiles_.scores + i * tiles_.pitch + columns.first; };
    // In a loop of their own, the rows' maxima do not wait for one another.
    for (int64_t i = 0; i < panel.size(); ++i)
      Raise(totals, own + i, loops.largest(scores(i), count));
    for (int64_t i = 0; i < panel.size(); ++i) {
      totals.sums[own + i] += loops.exponentiate(scores(i), count, ShiftOf(totals.tops[own + i]));
      if (attention_.dropout > 0) {
        loops.weigh(scores(i), count, 0,
                    tiles_.Factors(panel.first + i, tile.first + columns.first, count));
      }
    }
  }

  void Merge(const Totals& into, const Totals& other, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) {
      Raise(into, row, other.tops[row]);
      Raise(other, row, into.tops[row]);
      into.sums[row] += other.sums[row];
      Real* const output = into.output + row * output_pitch_;
      std::transform(output, output + attention_.value_width, other.output + row * output_pitch_,
                     output, std::plus());
    }
  }

  void Finish(Range rows, const Totals& totals) const {
    for (int64_t i = 0; i < rows.size(); ++i) {
      const Real sum = totals.sums[i] == 0 ? 1 : totals.sums[i];
      Real* const output = totals.output + i * output_pitch_;
      tiles_.loops.scale(output, Padded(attention_.value_width), 1 / sum);
      tiles_.Store(tiles_.RowOf(Attention::kOutput, rows.first + i), output,
                   attention_.value_width);
      if (attention_.gives_sums) {
        *reinterpret_cast<Real*>(tiles_.RowOf(Attention::kSums, rows.first + i)) =
            ShiftOf(totals.tops[i]) + std::log(sum);
      }
    }
  }

  const Attention& attention_;
  const Tiling& tiling_;
  const int64_t query_pitch_ = Pitch(attention_.width);
  const int64_t output_pitch_ = Pitch(attention_.value_width);
  Tiles<Real> tiles_;
  Real* const queries_;
  Real* const rows_;  // of keys, and then of values
  Real* const key_columns_;
  const Totals own_;
};

// A query's gradient adds up tile after tile, and a key's panel after panel. One sweep can do both.
// Two sweeps, of which each does one, add the same terms in the same order.
template <typename Real>
class BackwardPass {
 public:
  static int64_t SharedCount(const Attention& /*attention*/, const Tiling& /*tiling*/) { return 0; }

  BackwardPass(const Attention& attention, const Tiling& tiling, std::span<void* const> buffers,
               Isa isa, Carver<Real>& scratch)
      : attention_(attention),
        tiling_(tiling),
        tiles_(attention, buffers, isa, tiling.panel_rows, tiling.tile_keys, scratch),
        score_grads_(scratch.Take(tiling.panel_rows * tiles_.pitch)),
        queries_(scratch.Take(tiling.panel_rows * query_pitch_)),
        grads_(scratch.Take(tiling.panel_rows * output_pitch_)),
        output_(scratch.Take(output_pitch_)),
        keys_(scratch.Take(tiling.tile_keys * std::max(query_pitch_, output_pitch_))),
        key_columns_(scratch.Take(attention.width * tiles_.pitch)),
        value_columns_(scratch.Take(attention.value_width * tiles_.pitch)),
        key_grads_(scratch.Take(tiling.tile_keys * query_pitch_)),
        value_grads_(scratch.Take(tiling.tile_keys * output_pitch_)),
        query_grads_(
            scratch.Take((tiling.two_sweeps ? tiling.block_rows : tiling.rows) * query_pitch_)),
        means_(scratch.Take(tiling.rows)) {}

  // Every thread of the team calls this.
  void Run(Real* /*shared*/) {
    const Range rows{0, tiling_.rows};
    const Range keys{0, attention_.keys};
    const int64_t per_group = tiling_.tasks / tiling_.groups;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < tiling_.tasks; ++task) {
      const int64_t own = task % per_group;
      SetGroup(task / per_group);
      if (!tiling_.two_sweeps) {
        Sweep(rows, keys, {.queries = true, .keys = true});
      } else if (own < tiling_.blocks) {
        Sweep(tiling_.Block(tiling_.blocks - 1 - own), keys, {.queries = true});
      } else {
        const int64_t key = (own - tiling_.blocks) * tiling_.part_keys;
        Sweep(rows, keys.Part(key, tiling_.part_keys), {.keys = true});
      }
    }
  }

 private:
  // Which gradients a sweep gives. Those of the values go with the keys'.
  struct Wanted {
    bool queries = false;
    bool keys = false;
  };

  // The mean of the gradients of a row's weights, by those weights, is its output times the
  // output's gradient.
  void SetGroup(int64_t group) {
    if (std::exchange(group_, group) == group) return;
    tiles_.SetGroup(group);
    for (int64_t row = 0; row < tiling_.rows; ++row) {
      tiles_.LoadRows(grads_, Attention::kOutputGrad, {row, row + 1});
      tiles_.LoadRows(output_, Attention::kOutput, {row, row + 1});
      tiles_.products.multiply_by_rows({1, 1, Padded(attention_.value_width), grads_, Grid{0, 1},
                                        output_, 0, means_ + row, 0, false});
    }
  }

  void Sweep(Range rows, Range keys, Wanted wanted) {
    if (wanted.queries) std::fill_n(query_grads_, rows.size() * query_pitch_, Real{0});
    for (int64_t key = keys.first; key < keys.end; key += tiling_.tile_keys)
      SweepTile(rows, keys.Part(key, tiling_.tile_keys), wanted);
    for (int64_t i = 0; wanted.queries && i < rows.size(); ++i) {
      Real* const row = query_grads_ + i * query_pitch_;
      tiles_.loops.scale(row, Padded(attention_.width), attention_.scale);
      tiles_.Store(tiles_.RowOf(Attention::kQueryGrad, rows.first + i), row, attention_.width);
    }
  }

  void SweepTile(Range rows, Range tile, Wanted wanted) {
    if (wanted.keys) {
      std::fill_n(key_grads_, tile.size() * query_pitch_, Real{0});
      std::fill_n(value_grads_, tile.size() * output_pitch_, Real{0});
    }
    bool loaded = false;
    for (int64_t row = rows.first; row < rows.end; row += tiling_.panel_rows) {
      const Range panel = rows.Part(row, tiling_.panel_rows);
      const Range columns = tiles_.Visible(panel, tile);
      if (columns.empty()) continue;
      if (!std::exchange(loaded, true)) LoadTile(tile);
      Differentiate(panel, tile, columns);
      if (wanted.keys) {
        AddToKeys(value_grads_, tiles_.scores, grads_, attention_.value_width, panel, columns);
        AddToKeys(key_grads_, score_grads_, queries_, attention_.width, panel, columns);
      }
      if (wanted.queries) {
        tiles_.products.multiply(
            {panel.size(), Padded(attention_.width), columns.size(), score_grads_ + columns.first,
             Grid{tiles_.pitch, 1}, keys_ + columns.first * query_pitch_, query_pitch_,
             query_grads_ + (row - rows.first) * query_pitch_, query_pitch_, true});
      }
    }
    for (int64_t i = 0; wanted.keys && i < tile.size(); ++i) {
      tiles_.Store(tiles_.KeyOf(Attention::kKeyGrad, tile.first + i), key_grads_ + i * query_pitch_,
                   attention_.width);
      tiles_.Store(tiles_.KeyOf(Attention::kValueGrad, tile.first + i),
                   value_grads_ + i * output_pitch_, attention_.value_width);
    }
  }

  void LoadTile(Range tile) {
    tiles_.LoadKeys(keys_, Attention::kValue, tile);
    tiles_.Transpose(value_columns_, keys_, tile.size(), attention_.value_width);
    tiles_.LoadKeys(keys_, Attention::kKey, tile);
    tiles_.Transpose(key_columns_, keys_, tile.size(), attention_.width);
  }

  // Leaves the weights, after dropout, in place of the scores, and the scores' gradients.
  void Differentiate(Range panel, Range tile, Range columns) {
    const AttentionLoops<Real>& loops = tiles_.loops;
    const int64_t count = Padded(columns.size());
    const int64_t pitch = tiles_.pitch;
    tiles_.LoadRows(queries_, Attention::kQuery, panel);
    tiles_.products.multiply({panel.size(), count, attention_.width, queries_,
                              Grid{query_pitch_, 1}, key_columns_ + columns.first, pitch,
                              tiles_.scores + columns.first, pitch, attention_.mask.has_value()});
    tiles_.HideLateKeys(panel, tile, columns);
    tiles_.LoadRows(grads_, Attention::kOutputGrad, panel);
    tiles_.products.multiply({panel.size(), count, attention_.value_width, grads_,
                              Grid{output_pitch_, 1}, value_columns_ + columns.first, pitch,
                              score_grads_ + columns.first, pitch, false});
    for (int64_t i = 0; i < panel.size(); ++i) {
      const int64_t row = panel.first + i;
      Real* const weights = tiles_.scores + i * pitch + columns.first;
      Real* const grads = score_grads_ + i * pitch + columns.first;
      loops.exponentiate(weights, count,
                         *reinterpret_cast<const Real*>(tiles_.RowOf(Attention::kSums, row)));
      const Real* const factors =
          attention_.dropout > 0 ? tiles_.Factors(row, tile.first + columns.first, count) : nullptr;
      if (factors != nullptr) loops.weigh(grads, count, 0, factors);
      loops.weigh(grads, count, means_[row], weights);
      if (factors != nullptr) loops.weigh(weights, count, 0, factors);
    }
  }

  // sums += transpose(by_score) @ rows, where `rows` are the panel's.
  void AddToKeys(Real* sums, const Real* by_score, const Real* rows, int64_t width, Range panel,
                 Range columns) const {
    tiles_.products.multiply({columns.size(), Padded(width), panel.size(), by_score + columns.first,
                              Grid{1, tiles_.pitch}, rows, Pitch(width),
                              sums + columns.first * Pitch(width), Pitch(width), true});
  }

  const Attention& attention_;
  const Tiling& tiling_;
  const int64_t query_pitch_ = Pitch(attention_.width);
  const int64_t output_pitch_ = Pitch(attention_.value_width);
  Tiles<Real> tiles_;
  // Of the panel. The queries are scaled.
  Real* const score_grads_;
  Real* const queries_;
  Real* const grads_;
  Real* const output_;  // one row
  // Of the tile.
  Real* const keys_;
  Real* const key_columns_;
  Real* const value_columns_;
  Real* const key_grads_;
  Real* const value_grads_;
  // Of the sweep, and of the group.
  Real* const query_grads_;
  Real* const means_;
  int64_t group_ = -1;
};

// Gives the bytes of scratch memory, and runs the pass if there are buffers.
template <template <typename> typename Pass, typename Real>
int64_t MeasureAndRunPass(const Attention& attention, std::span<void* const> buffers, int threads,
                          Isa isa) {
  const Tiling tiling(attention, threads);
  Carver<Real> measure;
  static_cast<void>(Pass<Real>(attention, tiling, {}, isa, measure));
  const int64_t shared = Pass<Real>::SharedCount(attention, tiling);
  if (!buffers.empty()) {
    Real* const scratch = static_cast<Real*>(buffers[attention.num_buffers()]);
#pragma omp parallel num_threads(tiling.threads)
    {
      Carver<Real> own(scratch + shared + omp_get_thread_num() * measure.used());
      Pass<Real>(attention, tiling, buffers, isa, own).Run(scratch);
    }
  }
  return (shared + tiling.threads * measure.used()) * int64_t{sizeof(Real)};
}

int64_t MeasureAndRun(const Attention& attention, std::span<void* const> buffers, int threads,
                      Isa isa) {
  const bool wide = attention.dtype == DType::kF64;
  const auto forward =
      wide ? MeasureAndRunPass<ForwardPass, double> : MeasureAndRunPass<ForwardPass, float>;
  const auto backward =
      wide ? MeasureAndRunPass<BackwardPass, double> : MeasureAndRunPass<BackwardPass, float>;
  return (attention.backward ? backward : forward)(attention, buffers, threads, isa);
}

}  // namespace
}  // namespace cpu

std::string CpuRefusal(const Attention& attention) {
  return attention.gives_mask_grad ? "the CPU's kernel gives no gradient for a mask" : "";
}

int64_t CpuScratchBytes(const Attention& attention, int threads) {
  return cpu::MeasureAndRun(attention, {}, threads, cpu::Isa::kBaseline);
}

void RunOnCpu(const Attention& attention, std::span<void* const> buffers, int threads,
              cpu::Isa isa) {
  cpu::MeasureAndRun(attention, buffers, threads, isa);
}

}  // namespace graphopt
