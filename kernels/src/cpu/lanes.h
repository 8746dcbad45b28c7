// The body of a generated loop: straight-line code on vectors of 32-bit lanes.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "kernels/internal/cpu/loops.h"

namespace graphopt::cpu {

enum class LaneOp : uint8_t {
  kConstant,
  // `number` is a position among the loop's operands. Integers are widened with zeros, and must fit
  // where they are stored.
  kLoad,
  kStore,
  kPrefetch,
  // On f32. The least and the greatest give their second operand for NaNs and for equal values.
  kAdd,
  kSub,
  kMul,
  kDiv,
  kFma,
  kSqrt,
  kLeast,
  kGreatest,
  kRound,  // `number` is x86's rounding mode
  kScale,  // by a power of two, only with AVX-512
  // On i32. Shifts are by `number`.
  kAnd,
  kOr,
  kXor,
  kIntAdd,
  kIntSub,
  kIntLeast,
  kIntGreatest,
  kShiftLeft,
  kShiftRight,
  kShiftRightSigned,
  kToFloat,
  kTruncate,
  // An f16 is not in a lane of its own: its vector is half as long, as in memory.
  kFromHalves,
  kToHalves,
  // An i64 takes two lanes, so a value is two vectors. kWiden gives number `number` of those for an
  // i32, and kNarrow their low halves.
  kLongAdd,
  kLongSub,
  kWiden,
  kNarrow,
  kSelect,  // the third operand where the first two pass the Test `number`, or else the fourth
};

// Those on floats are x86's predicates, and raise no flag for a quiet NaN.
enum class Test : uint8_t {
  kEq = 0,
  kUnordered = 3,
  kNe = 4,
  kLt = 0x11,
  kLe = 0x12,
  kIntEq = 0x20,
  kIntGt = 0x21,
  kLongEq = 0x22,
  kLongGt = 0x23,
};

struct LaneInstr {
  LaneOp op = LaneOp::kConstant;
  std::array<int, 4> operands = {-1, -1, -1, -1};
  int32_t number = 0;
  // Of what is loaded or stored.
  DType dtype = DType::kF32;
  bool uniform = false;
  // Which of an i64's vectors is loaded or stored, or the high half of such a constant.
  int32_t part = 0;

  auto operator<=>(const LaneInstr&) const = default;
};

// Every load comes before every store, so that a result may go over an operand.
using LaneProgram = std::vector<LaneInstr>;

// The same program gives the same code, for as long as anyone holds it.
std::shared_ptr<const void> Assemble(const LaneProgram& program, Isa isa);

class LaneWriter;

// A value of the program that is being written.
struct Lanes {
  LaneWriter* writer = nullptr;
  int index = -1;
};

// A value, or a constant to stand beside one.
struct LaneArg {
  // NOLINTBEGIN(google-explicit-constructor)
  LaneArg(Lanes lanes) : index(lanes.index) {}
  LaneArg(int32_t number) : bits(number) {}
  LaneArg(float number) : bits(std::bit_cast<int32_t>(number)) {}
  // NOLINTEND(google-explicit-constructor)

  int index = -1;
  int32_t bits = 0;
};

class LaneWriter {
 public:
  // Equal instructions are written once.
  Lanes Write(const LaneInstr& instr) {
    const auto [known, is_new] = known_.try_emplace(instr, static_cast<int>(program_.size()));
    if (is_new) program_.push_back(instr);
    return {this, known->second};
  }
  Lanes Write(LaneOp op, std::initializer_list<LaneArg> args, int32_t number = 0) {
    LaneInstr instr{.op = op, .number = number};
    for (size_t i = 0; const LaneArg& arg : args)
      instr.operands[i++] = arg.index >= 0 ? arg.index : Write({.number = arg.bits}).index;
    return Write(instr);
  }

  const LaneInstr& operator[](int index) const { return program_[index]; }
  const LaneProgram& program() const { return program_; }

 private:
  LaneProgram program_;
  std::map<LaneInstr, int> known_;
};

// Arithmetic operators are those of f32.
inline Lanes operator+(Lanes a, LaneArg b) { return a.writer->Write(LaneOp::kAdd, {a, b}); }
inline Lanes operator-(Lanes a, LaneArg b) { return a.writer->Write(LaneOp::kSub, {a, b}); }
inline Lanes operator*(Lanes a, LaneArg b) { return a.writer->Write(LaneOp::kMul, {a, b}); }
inline Lanes operator/(Lanes a, LaneArg b) { return a.writer->Write(LaneOp::kDiv, {a, b}); }
inline Lanes operator&(Lanes a, LaneArg b) { return a.writer->Write(LaneOp::kAnd, {a, b}); }
inline Lanes operator|(Lanes a, LaneArg b) { return a.writer->Write(LaneOp::kOr, {a, b}); }
inline Lanes operator^(Lanes a, LaneArg b) { return a.writer->Write(LaneOp::kXor, {a, b}); }
inline Lanes operator<<(Lanes a, int bits) {
  return a.writer->Write(LaneOp::kShiftLeft, {a}, bits);
}
inline Lanes operator>>(Lanes a, int bits) {
  return a.writer->Write(LaneOp::kShiftRight, {a}, bits);
}
inline Lanes Apply(LaneOp op, Lanes a, int32_t number = 0) {
  return a.writer->Write(op, {a}, number);
}
inline Lanes Combine(LaneOp op, Lanes a, LaneArg b) { return a.writer->Write(op, {a, b}); }
inline Lanes Plus(Lanes a, LaneArg b) { return Combine(LaneOp::kIntAdd, a, b); }
inline Lanes Fma(Lanes a, LaneArg b, LaneArg c) { return a.writer->Write(LaneOp::kFma, {a, b, c}); }
inline Lanes Where(Lanes a, Test test, LaneArg b, LaneArg then, LaneArg otherwise) {
  return a.writer->Write(LaneOp::kSelect, {a, b, then, otherwise}, static_cast<int32_t>(test));
}

}  // namespace graphopt::cpu
