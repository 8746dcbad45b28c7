#include "kernels/internal/cuda/phases.h"

#include <algorithm>

namespace graphopt::cuda {
namespace {

bool IsInPhase(const Instr& instr) {
  return instr.scope == Scope::kElement && !instr.IsMaxOfRows();
}

// Whether it is better to hold something that the value is only a cast or the magnitude of.
bool IsCheaplyRemade(const Kernel& kernel, int index) {
  const int size = SizeBytes(kernel.instrs[index].dtype);
  for (const Instr* instr = &kernel.instrs[index];
       instr->primitive == Primitive::kConvert || instr->primitive == Primitive::kAbs;) {
    instr = &kernel.instrs[instr->operands[0]];
    if (!IsInPhase(*instr)) return false;
    if (SizeBytes(instr->dtype) <= size) return true;
  }
  return false;
}

// With only their maxima.
std::vector<Phase> OrderMaxima(const Kernel& kernel) {
  std::vector<Phase> phases(1);
  std::vector<size_t> earliest(kernel.instrs.size());
  for (int i = 0; i < std::ssize(earliest); ++i) {
    for (const int operand : kernel.instrs[i].operands) {
      if (operand >= 0) earliest[i] = std::max(earliest[i], earliest[operand]);
    }
    if (!kernel.instrs[i].IsMaxOfRows()) continue;
    phases[earliest[i]++].maxima.push_back(i);
    phases.resize(std::max(phases.size(), earliest[i] + 1));
  }
  return phases;
}

}  // namespace

std::vector<Phase> PhasesOf(const Kernel& kernel) {
  std::vector<Phase> phases = OrderMaxima(kernel);
  std::vector<Phase*> computed_in(kernel.instrs.size());
  for (Phase& phase : phases) {
    std::vector<bool> needed(kernel.instrs.size());
    for (const int maximum : phase.maxima) needed[kernel.instrs[maximum].operands[0]] = true;
    if (phase.maxima.empty()) {
      for (const Store& store : kernel.stores) needed[store.value] = true;
      for (const Reduction& reduction : kernel.reductions) needed[reduction.value] = true;
    }
    for (int i = static_cast<int>(needed.size()); i-- > 0;) {
      if (!needed[i] || !IsInPhase(kernel.instrs[i])) continue;
      phase.instrs.push_back(i);
      if (computed_in[i] != nullptr && !IsCheaplyRemade(kernel, i)) {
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
