// A fused kernel, as the fuser hands it to either back end.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "graphopt/ir/types.h"

namespace graphopt {

// The elements that share a scale in MXFP8, and under the blockwise recipe.
inline constexpr std::array kBlockSides = {32, 128};

enum class Primitive : uint8_t {
  kLoad,
  kConstant,
  kIndex,  // the address that `access` gives, as an i64
  // The element of a buffer that an i64 names, clamped to [0, bits]. Its access has strides of 0.
  kTake,
  kReduced,  // a result of a row reduction in an earlier pass
  // Between a narrow float and f32, between an integer and i64, and among i64, u64, f32 and f64.
  // Also from f32 and f64 to i32. A bool is a u8 that is 0 or 1.
  kConvert,
  kBitcast,
  // The greatest of the `block_side` f32s that are aligned along a row, or down a column, or of
  // such a square. Only in a kTile kernel, whose last dims, or last row dims, are that long.
  kMaxAcross,
  kMaxDown,
  kMaxOfSquare,
  kSelect,  // a bool, and two values of any one type
#define GO_PRIMITIVE(name, types) k##name,
#include "kernels/internal/primitives.def"
#undef GO_PRIMITIVE
};

// Element offset + sum(coordinates * strides) of one of the kernel's buffers.
struct Access {
  int buffer = -1;
  Ints strides = {};
  int64_t offset = 0;

  // Whether every point of the kernel has the same address.
  bool IsFixed() const;
  bool operator==(const Access&) const = default;
};

// Over how much of the kernel a value stays the same.
enum class Scope : uint8_t { kKernel, kRow, kElement };

struct Instr {
  Primitive primitive = Primitive::kConstant;
  DType dtype = DType::kF32;
  std::array<int, 3> operands = {-1, -1, -1};  // earlier instructions
  Access access = {};
  uint64_t bits = 0;  // of a constant, or a take's last index
  int reduction = -1;
  int result = 0;

  // Set by Analyze().
  Scope scope = Scope::kElement;
  int pass = 0;  // the first in which it can be computed

  bool ReadsMemory() const {
    return primitive == Primitive::kLoad || primitive == Primitive::kTake;
  }
  bool IsMaxOfRows() const {
    return primitive == Primitive::kMaxDown || primitive == Primitive::kMaxOfSquare;
  }
  bool IsBlockMax() const { return primitive == Primitive::kMaxAcross || IsMaxOfRows(); }
  bool operator==(const Instr&) const = default;
};

// Points with the same address have the same value, and only one of them need store it.
struct Store {
  int value;
  Access access;

  bool operator==(const Store&) const = default;
};

struct Reduction {
  // kVariance has two results: the variance, then the mean. So has kExpSum: the maximum, then the
  // sum of exp(x - maximum), which is NaN unless the maximum is finite. These two take no i64.
  enum class Kind : uint8_t { kSum, kMax, kMin, kVariance, kExpSum };
  // What one result covers.
  enum class Extent : uint8_t { kAll, kRow, kColumn };
  struct Output {
    int result;
    DType dtype;
    Access access;  // with strides of 0 along the reduced dims

    bool operator==(const Output&) const = default;
  };

  Kind kind = Kind::kSum;
  Extent extent = Extent::kAll;
  int value = -1;  // f32, f64 or i64
  double correction = 0;
  std::vector<Output> outputs = {};

  bool operator==(const Reduction&) const = default;
};

// The kernel visits each point of `dims`, which has no size of 0. The first `num_row_dims` dims
// number the rows and the rest, at least one, the columns.
//
//   kFlat  one row, and reductions over everything.
//   kRow   also reductions along each row, whose results a later pass over the row can use, and
//          beside those a few f32 sums or extremes along each column.
//   kTile  also reductions along each column, and accesses that run along the last row dim.
//
// Sums are added in an order that depends only on the kernel, so every run gives the same bits.
struct Kernel {
  enum class Schedule : uint8_t { kFlat, kRow, kTile };

  Schedule schedule = Schedule::kFlat;
  Ints dims;
  int num_row_dims = 0;
  std::vector<Instr> instrs;
  std::vector<Store> stores;
  std::vector<Reduction> reductions;
  int num_buffers = 0;
  int num_passes = 1;
  // A bool that is the same throughout, or -1. If it is false, as is expected, the kernel leaves
  // once it has made the stores whose address is fixed.
  int gate = -1;
  // One of kBlockSides, if an instruction takes a block's maximum.
  int block_side = 0;

  int64_t rows() const;
  int64_t columns() const;

  // Sets each instruction's scope and pass, and num_passes.
  void Analyze();
  // The element-scope instructions that the stores and reductions of a pass need, in order.
  std::vector<int> ElementInstrs(int pass) const;
  // Whether neighbours in memory are neighbours along the last row dim, and not along a row.
  bool IsTransposed(const Access& access) const;
  // The bytes of the different elements that an access touches.
  int64_t Footprint(const Access& access, DType dtype) const;
  // The same for a load or a take. A take's is the most that any indices could touch.
  int64_t BytesRead(int instr) const;
  bool ReducesColumns() const;
  // Whether a kRow kernel makes the store once for each row.
  bool IsPerRow(const Store& store) const;
  // Whether it only moves or fills data.
  bool IsCopy() const;
  // What comes before the gate, as a kernel of one point. It stores the gate in one more buffer.
  Kernel Opening() const;

  bool operator==(const Kernel&) const = default;
};

// Bytes of device memory that one run reads and writes.
struct Traffic {
  int64_t bytes_read = 0;
  int64_t bytes_written = 0;

  bool operator==(const Traffic&) const = default;
};

// With each load counted once, and with any gate shut.
Traffic LeastTraffic(const Kernel& kernel);

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t multiple) { return CeilDiv(a, multiple) * multiple; }

}  // namespace graphopt
