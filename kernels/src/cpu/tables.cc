#include "kernels/internal/cpu/tables.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "graphopt/ir/tensor.h"
#include "kernels/internal/cpu/block_program.h"

namespace graphopt::cpu {
namespace {

constexpr int64_t kCodes = int64_t{1} << 16;
constexpr int64_t kLeastElements = 8 * kCodes;

// What a value is a function of, when that is not one 16-bit instruction.
constexpr int kConstants = -1;
constexpr int kOthers = -2;

struct Function {
  int argument = kConstants;
  int cost = 0;  // in vector instructions, with what is used twice counted twice
};

int CostOf(Primitive primitive) {
  if (primitive == Primitive::kExp) return 15;
  const bool calls = (primitive > Primitive::kExp && primitive <= Primitive::kLgamma) ||
                     primitive == Primitive::kPow || primitive == Primitive::kAtan2 ||
                     primitive == Primitive::kFmod;
  return calls ? 30 : 0;
}

// Looking up a vector's elements takes as long as this many instructions.
int LookupCost(Isa isa) { return isa == Isa::kAvx512 ? 25 : 12; }

std::vector<Function> FindFunctions(const Kernel& kernel) {
  std::vector<Function> functions(kernel.instrs.size());
  for (int i = 0; i < std::ssize(functions); ++i) {
    const Instr& instr = kernel.instrs[i];
    if (instr.primitive == Primitive::kConstant) continue;
    Function& function = functions[i] = {kConstants, CostOf(instr.primitive)};
    if (instr.operands[0] < 0 || instr.ReadsMemory() || instr.IsBlockMax())
      function.argument = kOthers;
    for (const int operand : instr.operands) {
      if (operand < 0 || functions[operand].argument == kConstants) continue;
      const int argument = functions[operand].argument;
      const bool agrees = function.argument == kConstants || function.argument == argument;
      function = {agrees ? argument : kOthers,
                  std::min(function.cost + functions[operand].cost, 1000)};
    }
    const bool is_half = instr.dtype == DType::kBF16 || instr.dtype == DType::kF16;
    if (function.argument == kOthers && is_half && instr.scope == Scope::kElement)
      function = {i, 0};
  }
  return functions;
}

Table Tabulate(const Kernel& kernel, const std::vector<Function>& functions, int root, Isa isa) {
  const int argument = functions[root].argument;
  Kernel whole{.dims = {kCodes}, .instrs = {}, .stores = {}, .reductions = {}, .num_buffers = 2};
  std::vector<int> moved(root + 1, -1);
  for (int i = 0; i <= root; ++i) {
    if (functions[i].argument != argument && functions[i].argument != kConstants) continue;
    Instr instr = kernel.instrs[i];
    if (i == argument)
      instr = {.primitive = Primitive::kLoad, .dtype = instr.dtype, .access = {0, {1}}};
    for (int& operand : instr.operands) operand = operand < 0 ? operand : moved[operand];
    moved[i] = static_cast<int>(whole.instrs.size());
    whole.instrs.push_back(std::move(instr));
  }
  whole.stores = {{moved[root], {1, {1}}}};
  whole.Analyze();

  std::vector<uint16_t> codes(kCodes);
  std::iota(codes.begin(), codes.end(), 0);
  Table table{argument, std::vector<std::byte>(kCodes * SizeBytes(kernel.instrs[root].dtype))};
  const BlockProgram program(std::move(whole), isa);
  Tensor scratch({DType::kU8, {program.ScratchBytes(1)}});
  program.Run(std::array<void*, 2>{codes.data(), table.results.data()}, scratch.data(), 1);
  return table;
}

}  // namespace

std::map<int, Table> MakeTables(const Kernel& kernel, Isa isa) {
  std::map<int, Table> tables;
  if (Product(kernel.dims) < kLeastElements) return tables;
  const std::vector<Function> functions = FindFunctions(kernel);
  const auto leaves_function = [&](int value) {
    if (functions[value].argument >= 0 && functions[value].cost > LookupCost(isa) &&
        !tables.contains(value))
      tables.emplace(value, Tabulate(kernel, functions, value, isa));
  };
  for (int i = 0; i < std::ssize(functions); ++i) {
    for (const int operand : kernel.instrs[i].operands) {
      if (operand >= 0 && functions[operand].argument != functions[i].argument)
        leaves_function(operand);
    }
  }
  for (const Store& store : kernel.stores) leaves_function(store.value);
  for (const Reduction& reduction : kernel.reductions) leaves_function(reduction.value);
  return tables;
}

}  // namespace graphopt::cpu
