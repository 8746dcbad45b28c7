// Element types, tensor types and the ids that name the parts of a graph.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/container/inlined_vector.h"

namespace graphopt {

enum class DType : uint8_t {
  kBool,
  kU8,
  kI8,
  kI16,
  kI32,
  kI64,
  kU16,
  kU32,
  kU64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kE4M3FN,
  kE5M2,
  kE4M3FNUZ,
  kE5M2FNUZ,
  kE8M0,
};

int SizeBytes(DType dtype);
bool IsFloat(DType dtype);
// True for the four signed 8-bit float types. e8m0 holds only scales and is not one of them.
bool IsFp8(DType dtype);
// Whether a cast from `narrow` to `wide` keeps every value, with its infinities and signed zeros.
bool HoldsEveryValue(DType wide, DType narrow);

std::string ToString(DType dtype);
// Accepts graphopt's names ("bf16") and PyTorch's ("bfloat16", "torch.bfloat16").
std::optional<DType> ParseDType(std::string_view name);

using Ints = absl::InlinedVector<int64_t, 5>;

// These two also take symbolic sizes (sizes.h).
int64_t Product(const Ints& factors);
std::string ToString(const Ints& ints);

// A value has a dtype and a shape, and no layout.
struct TensorType {
  DType dtype = DType::kF32;
  Ints shape;

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t numel() const { return Product(shape); }
  int64_t size_bytes() const { return numel() * SizeBytes(dtype); }
  bool operator==(const TensorType&) const = default;
};

std::string ToString(const TensorType& type);

// An index into one of the arenas of a graph or an op table. A default id names nothing.
template <typename Tag>
struct Id {
  static constexpr uint32_t kNone = UINT32_MAX;
  uint32_t index = kNone;

  explicit operator bool() const { return index != kNone; }
  auto operator<=>(const Id&) const = default;
};

using NodeId = Id<struct NodeTag>;
using ValueId = Id<struct ValueTag>;
using UseId = Id<struct UseTag>;
using OpId = Id<struct OpTag>;

}  // namespace graphopt
