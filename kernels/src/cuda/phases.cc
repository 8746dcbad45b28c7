#include "kernels/internal/cuda/phases.h"

#include <algorithm>

namespace graphopt::cuda {
namespace {

// Whether it is better to hold something that the value is only a cast or the magnitude of.
bool IsCheaplyRemade(const Kernel& kernel, const std::vector<bool>& by_vector, int index) {
  const int size = SizeBytes(kernel.instrs[index].dtype);
  for (const Instr* instr = &kernel.instrs[index];
       instr->primitive == Primitive::kConvert || instr->primitive == Primitive::kAbs;) {
    if (!by_vector[instr->operands[0]]) return false;
    instr = &kernel.instrs[instr->operands[0]];
    if (SizeBytes(instr->dtype) <= size) return true;
  }
  return false;
}

// Places all but the instructions that differ among a thread's vectors, which it marks.
std::vector<Phase> OrderMaxima(const Kernel& kernel, std::vector<bool>& by_vector) {
  std::vector<Phase> phases(1);
  std::vector<size_t> earliest(kernel.instrs.size());
  for (int i = 0; i < std::ssize(earliest); ++i) {
    const Instr& instr = kernel.instrs[i];
    bool differs = !instr.access.IsFixed();
    for (const int operand : instr.operands) {
      if (operand < 0) continue;
      earliest[i] = std::max(earliest[i], earliest[operand]);
      differs = differs || by_vector[operand];
    }
    if (instr.IsMaxOfRows()) {
      phases[earliest[i]++].maxima.push_back(i);
      phases.resize(std::max(phases.size(), earliest[i] + 1));
    } else if (!differs && earliest[i] > 0) {
      phases[earliest[i] - 1].follows.push_back(i);
    } else {
      by_vector[i] = instr.scope == Scope::kElement;
    }
  }
  return phases;
}

}  // namespace

std::vector<Phase> PhasesOf(const Kernel& kernel) {
  std::vector<bool> by_vector(kernel.instrs.size());
  std::vector<Phase> phases = OrderMaxima(kernel, by_vector);
  std::vector<Phase*> computed_in(kernel.instrs.size());
  for (Phase& phase : phases) {
    std::vector<bool> needed(kernel.instrs.size());
    for (const int maximum : phase.maxima) needed[kernel.instrs[maximum].operands[0]] = true;
    if (phase.maxima.empty()) {
      for (const Store& store : kernel.stores) needed[store.value] = true;
      for (const Reduction& reduction : kernel.reductions) needed[reduction.value] = true;
    }
    for (int i = static_cast<int>(needed.size()); i-- > 0;) {
      if (!needed[i] || !by_vector[i]) continue;
      phase.instrs.push_back(i);
      if (computed_in[i] != nullptr && !IsCheaplyRemade(kernel, by_vector, i)) {
        phase.recalled.push_back(i);
        if (std::ranges::count(computed_in[i]->held, i) == 0) computed_in[i]->held.push_back(i);
        continue;
      }
      if (computed_in[i] == nullptr) computed_in[i] = &phase;
      for (const int operand : kernel.instrs[i].operands) {
        if (operand >= 0) needed[operand] = true;
      }
    }
    std::ranges::reverse(phase.instrs);
  }
  return phases;
}

}  // namespace graphopt::cuda
