// The expressions behind symbolic sizes: polynomials over symbols and the operations that have no
// normal form. Every function here also takes plain numbers.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "graphopt/ir/sizes.h"

namespace graphopt {

class Lexer;

// Symbolic sizes count up from here, far above any real size.
inline constexpr int64_t kFirstSymbolicSize = 0x5359'4D00'0000'0000;
// What an overflow, a division by zero or too large an expression gives. It spreads like NaN, no
// type may hold it, and nothing about it can be proved.
inline constexpr int64_t kBadSize = kFirstSymbolicSize;

// Division and remainder are Python's. The comparisons give 0 or 1. The last two are floor(a * b)
// and floor(a / b) in doubles, where `b` is the bits of a positive one.
enum class SizeOp : uint8_t {
  kAdd,
  kMul,
  kFloorDiv,
  kMod,
  kMin,
  kMax,
  kEqual,
  kLess,
  kTimesFloat,
  kOverFloat
};

inline bool TakesFloat(SizeOp op) { return op >= SizeOp::kTimesFloat; }

int64_t Combine(SizeOp op, int64_t a, int64_t b);
// Names the cause, given that combining these two good sizes gave kBadSize.
absl::Status WhyBadSize(int64_t a, int64_t b);
inline int64_t SubtractSizes(int64_t a, int64_t b) {
  return Combine(SizeOp::kAdd, a, Combine(SizeOp::kMul, b, -1));
}

// One level of a symbolic size: a symbol, or `op` of two smaller sizes.
struct SizeParts {
  const Symbol* symbol = nullptr;
  SizeOp op = SizeOp::kAdd;
  int64_t a = 0;
  int64_t b = 0;
};
SizeParts PartsOf(int64_t size);

// Whether kEqual or kLess holds throughout the symbols' ranges, or nowhere. Nothing if unproved.
std::optional<bool> Decide(SizeOp comparison, int64_t a, int64_t b);

std::optional<bool> SameSizes(const Ints& a, const Ints& b);

// Symbols without a value take their examples.
int64_t Evaluate(int64_t size, const SizeBindings& bindings = {});
Ints Evaluate(Ints sizes, const SizeBindings& bindings = {});
Arg EvaluateArg(const Arg& arg, const SizeBindings& bindings = {});

// A symbol, and every expression with it, is freed when nothing holds it any more. A graph holds
// those that it has, and whoever makes sizes for a graph must hold theirs until then.
using SymbolHolds = std::map<int64_t, std::shared_ptr<const void>>;
absl::StatusOr<int64_t> SizeOf(const Symbol& symbol, SymbolHolds& holds);
// For a symbol that something else holds.
int64_t SizeOfHeld(const Symbol& symbol);
// Those of a symbolic size.
void HoldSymbols(int64_t size, SymbolHolds& holds);

void CollectSymbols(int64_t size, std::set<Symbol>& symbols);

// As the text form spells it, for example "2*s0 + (s1 + 1)//2".
std::string SizeText(int64_t size);

// specialize.cc

// The values for which each size equals its number, as far as one symbol at a time can be solved.
SizeBindings SolveSizes(const std::vector<std::pair<int64_t, int64_t>>& equations);

// size_inference.cc

// The types that a call would give at these sizes.
absl::StatusOr<ResultTypes> InferAt(const Graph& graph, const OpDef& def, Args args,
                                    const SizeBindings& bindings);

// size_parser.cc

// Each symbol's size, by name.
using SymbolScope = std::map<std::string, int64_t, std::less<>>;
// Reads what SizeText() writes.
absl::StatusOr<int64_t> ParseSize(Lexer& lexer, const SymbolScope& symbols);

}  // namespace graphopt
