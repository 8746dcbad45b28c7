#include "graphopt/ir/arg.h"

#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <memory>
#include <stdexcept>

#include "absl/hash/hash.h"
#include "absl/strings/escaping.h"
#include "graphopt/ir/graph.h"
#include "ir/internal/sizes/size_expr.h"
#include "ir/internal/support/status.h"

namespace graphopt {
namespace {

// The shortest text that reads back as the same double, and never as an integer.
std::string FloatToString(double number) {
  if (std::isnan(number)) return std::signbit(number) ? "-nan" : "nan";
  std::array<char, 32> buffer{};
  std::string text(buffer.data(), std::to_chars(buffer.begin(), buffer.end(), number).ptr);
  if (text.find_first_of(".en") == std::string::npos) text += ".0";
  return text;
}

uint64_t Bits(const Arg& arg) { return std::bit_cast<uint64_t>(arg.number()); }

}  // namespace

void Arg::CopyItems(const Arg& other) {
  if (kind_ == Kind::kInts) std::construct_at(&ints_, other.ints_);
  if (kind_ == Kind::kString) std::construct_at(&text_, other.text_);
  if (kind_ == Kind::kValues) std::construct_at(&values_, other.values_);
}

void Arg::MoveItems(Arg& other) noexcept {
  if (kind_ == Kind::kInts) std::construct_at(&ints_, std::move(other.ints_));
  if (kind_ == Kind::kString) std::construct_at(&text_, std::move(other.text_));
  if (kind_ == Kind::kValues) std::construct_at(&values_, std::move(other.values_));
}

void Arg::DestroyItems() noexcept {
  if (kind_ == Kind::kInts) std::destroy_at(&ints_);
  if (kind_ == Kind::kString) std::destroy_at(&text_);
  if (kind_ == Kind::kValues) std::destroy_at(&values_);
}

bool Arg::SameItems(const Arg& other) const {
  if (kind_ == Kind::kInts) return ints_ == other.ints_;
  return kind_ == Kind::kString ? text_ == other.text_ : values_ == other.values_;
}

// Only a bug gets here. As with std::get, a host such as Python survives it.
void Arg::WrongKind() { throw std::logic_error("an argument was read as one of another kind"); }

bool SameValue(const Arg& a, const Arg& b) {
  if (a.kind() == b.kind() || !a.is_number() || !b.is_number()) return a == b;
  // Past 2^53 a double stands for several integers.
  return Bits(a) == Bits(b) && std::fabs(a.number()) < 0x1p53;
}

std::string ToString(const Arg& arg) {
  switch (arg.kind()) {
    case Arg::Kind::kNone: return "None";
    case Arg::Kind::kValue: return Cat("%", arg.value().index);
    case Arg::Kind::kBool: return arg.flag() ? "True" : "False";
    case Arg::Kind::kInt: return SizeText(arg.integer());
    case Arg::Kind::kFloat: return FloatToString(arg.number());
    case Arg::Kind::kDType: return ToString(arg.dtype());
    case Arg::Kind::kInts: return ToString(arg.ints());
    case Arg::Kind::kString: return Cat('"', absl::Utf8SafeCEscape(arg.text()), '"');
    case Arg::Kind::kValues: break;
  }
  return Cat("[", Join(std::vector<Arg>(arg.values().begin(), arg.values().end())), "]");
}

size_t Graph::ContentHash::operator()(const Arg& arg) const {
  switch (arg.kind()) {
    case Arg::Kind::kNone: return 0;
    case Arg::Kind::kValue: return absl::HashOf(arg.value().index);
    // Numbers that are the SameValue hash alike.
    case Arg::Kind::kBool:
    case Arg::Kind::kInt:
    case Arg::Kind::kFloat: return absl::HashOf(Bits(arg));
    case Arg::Kind::kDType: return absl::HashOf(arg.kind(), arg.dtype());
    case Arg::Kind::kInts: return absl::HashOf(arg.ints());
    case Arg::Kind::kString: return absl::HashOf(arg.text());
    case Arg::Kind::kValues: break;
  }
  size_t hash = 0;
  for (const ValueId value : arg.values()) hash = absl::HashOf(hash, value.index);
  return hash;
}

size_t Graph::ContentHash::operator()(const TensorType& type) const {
  return absl::HashOf(type.dtype, type.shape);
}

size_t Graph::ContentHash::operator()(std::string_view text) const {
  return absl::HashOf(absl::string_view(text.data(), text.size()));
}

}  // namespace graphopt
