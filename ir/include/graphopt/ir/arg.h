// An argument of an op: a tensor value, a list of them, or a constant.
#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "graphopt/ir/types.h"

namespace graphopt {

// Converts implicitly from everything that it can hold, so that calls read `{x, 2.0, DType::kF32}`.
// A default Arg is Python's None. An accessor requires the matching kind.
class Arg {
 public:
  enum class Kind : uint8_t { kNone, kValue, kBool, kInt, kFloat, kDType, kInts, kString, kValues };

  Arg() : bits_(0) {}
  Arg(ValueId value) : kind_(Kind::kValue), bits_(value.index) {}
  Arg(bool flag) : kind_(Kind::kBool), bits_(flag ? 1 : 0) {}
  Arg(int number) : Arg(int64_t{number}) {}
  Arg(int64_t number) : kind_(Kind::kInt), bits_(number) {}
  Arg(double number) : kind_(Kind::kFloat), bits_(std::bit_cast<int64_t>(number)) {}
  Arg(DType dtype) : kind_(Kind::kDType), bits_(static_cast<int64_t>(dtype)) {}
  Arg(Ints ints) : kind_(Kind::kInts), ints_(std::move(ints)) {}
  Arg(std::string text) : kind_(Kind::kString), text_(std::move(text)) {}
  Arg(const char* text) : Arg(std::string(text)) {}
  Arg(std::vector<ValueId> values) : kind_(Kind::kValues), values_(std::move(values)) {}

  Arg(const Arg& other) : kind_(other.kind_) {
    if (is_plain()) {
      bits_ = other.bits_;
    } else {
      CopyItems(other);
    }
  }
  Arg(Arg&& other) noexcept { Take(other); }
  Arg& operator=(Arg other) noexcept {
    if (!is_plain()) DestroyItems();
    Take(other);
    return *this;
  }
  ~Arg() {
    if (!is_plain()) DestroyItems();
  }

  Kind kind() const { return kind_; }
  bool is_none() const { return kind() == Kind::kNone; }
  bool is_value() const { return kind() == Kind::kValue; }
  // A bool, an integer or a float.
  bool is_number() const { return kind() >= Kind::kBool && kind() <= Kind::kFloat; }

  ValueId value() const { return {static_cast<uint32_t>(As(Kind::kValue).bits_)}; }
  bool flag() const { return As(Kind::kBool).bits_ != 0; }
  // A bool or an integer.
  int64_t integer() const { return kind() == Kind::kBool ? bits_ : As(Kind::kInt).bits_; }
  // Any number.
  double number() const {
    return kind() == Kind::kFloat ? std::bit_cast<double>(bits_) : static_cast<double>(integer());
  }
  DType dtype() const { return static_cast<DType>(As(Kind::kDType).bits_); }
  const Ints& ints() const { return As(Kind::kInts).ints_; }
  const std::string& text() const { return As(Kind::kString).text_; }
  const std::vector<ValueId>& values() const { return As(Kind::kValues).values_; }

  // The same kind and the same bits: 1 differs from 1.0, and NaN equals itself.
  bool operator==(const Arg& other) const {
    return kind_ == other.kind_ && (is_plain() ? bits_ == other.bits_ : SameItems(other));
  }

 private:
  // Rules copy and compare little else than these kinds, for which a std::variant makes a call.
  bool is_plain() const { return kind_ < Kind::kInts; }
  const Arg& As(Kind kind) const {
    if (kind_ != kind) WrongKind();
    return *this;
  }
  // For an Arg that holds nothing.
  void Take(Arg& other) noexcept {
    kind_ = other.kind_;
    if (is_plain()) {
      bits_ = other.bits_;
    } else {
      MoveItems(other);
    }
  }
  void CopyItems(const Arg& other);
  void MoveItems(Arg& other) noexcept;
  void DestroyItems() noexcept;
  bool SameItems(const Arg& other) const;
  [[noreturn]] static void WrongKind();

  Kind kind_ = Kind::kNone;
  union {
    int64_t bits_;  // of the plain kinds
    Ints ints_;
    std::string text_;
    std::vector<ValueId> values_;
  };
};

using Args = absl::InlinedVector<Arg, 4>;

// As ==, except that numbers compare across kinds: 1 is 1.0, but 0.0 is not -0.0.
bool SameValue(const Arg& a, const Arg& b);

// A constant as the text formats spell it. A value prints as its id.
std::string ToString(const Arg& arg);

}  // namespace graphopt
