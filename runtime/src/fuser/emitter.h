// Writes a kernel's instructions: the arithmetic of the core pointwise ops, without repeats.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "ir/internal/ops/ops.h"
#include "kernels/internal/kernel.h"

namespace graphopt {

// Every function gives an instruction's number.
class Emitter {
 public:
  explicit Emitter(std::vector<Instr>& instrs) : instrs_(instrs) {}

  int Add(Instr instr);
  int Apply(Primitive primitive, DType dtype, int a, int b = -1, int c = -1);
  int Constant(const Arg& number, DType dtype);
  // Casts as the graph's cast does, in as many steps as that takes.
  int Convert(int value, DType dtype);
  // `operands` has an instruction for each argument that is a tensor, by position.
  int Pointwise(Op op, const Call& call, DType result, std::span<const int> operands);

 private:
  DType TypeOf(int value) const { return instrs_[value].dtype; }
  bool MayBeAnyByte(int value) const;
  // A bool as 0 or 1.
  int Truth(int value, DType dtype);

  std::vector<Instr>& instrs_;
  // For a narrowed value that lost nothing, what it was before.
  std::map<int, int> unrounded_;
};

}  // namespace graphopt
