#include "runtime/src/prove/solving/enumeration.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "ir/internal/core/dtypes.h"
#include "runtime/src/prove/solving/floats.h"
#include "runtime/src/prove/terms/machine.h"

namespace graphopt::prove {
namespace {

constexpr uint64_t kBlock = 256;
constexpr int kBitsForThreads = 24;

bool IsInput(Term term) {
  if (term->is(Kind::kIf)) return false;
  return !term->is_constant() && !term->is(Kind::kNot) && !term->is(Kind::kAnd) &&
         (term->kind < Kind::kRound || term->kind > Kind::kCompare);
}

DType TypeOfInput(Term input) {
  return input->sort == Sort::kBool ? DType::kBool : NarrowestType(input);
}
int BitsOf(DType dtype) { return dtype == DType::kBool ? 1 : 8 * SizeBytes(dtype); }

// The terms of a condition, each after its operands.
class Program {
 public:
  explicit Program(Term condition) { Add(condition); }

  int bits() const { return bits_; }

  // Gives the first of a block's numbers whose bits, as inputs, make the condition true.
  std::optional<uint64_t> Run(uint64_t first, uint64_t count, std::vector<Cell>& cells) const {
    const bool is_new = cells.empty();
    cells.resize(steps_.size() * kBlock);
    for (size_t i = 0; i < steps_.size(); ++i) {
      const Step& step = steps_[i];
      Cell* results = &cells[i * kBlock];
      absl::InlinedVector<const Cell*, 4> operands;
      for (const size_t operand : step.operands) operands.push_back(&cells[operand * kBlock]);
      if (step.term->is_constant()) {
        if (is_new) std::fill_n(results, kBlock, CellOf(step.term));
      } else if (step.shift < 0) {
        Evaluate(*step.term.operator->(), operands, results, count);
      } else {
        SetInput(step, first, count, results);
      }
    }
    const Cell* truths = &cells[(steps_.size() - 1) * kBlock];
    const Cell* found =
        std::find_if(truths, truths + count, [](Cell truth) { return truth.integer != 0; });
    return found == truths + count ? std::nullopt : std::optional(first + (found - truths));
  }

  TermMap InputsAt(uint64_t number) const {
    TermMap values;
    for (const Step& step : steps_) {
      if (step.shift < 0) continue;
      Cell cell{};
      SetInput(step, number, 1, &cell);
      values[step.term] = ConstantOf(step.term->sort, cell);
    }
    return values;
  }

 private:
  struct Step {
    Term term;
    std::vector<size_t> operands = {};
    // For an input: where its bits lie in the number of a try, and what decodes them.
    int shift = -1;
    Node decoding = {};
  };

  static void SetInput(const Step& step, uint64_t first, uint64_t count, Cell* results) {
    const uint64_t mask = (uint64_t{1} << BitsOf(static_cast<DType>(step.decoding.tag))) - 1;
    // The higher inputs are the same throughout a block.
    const uint64_t distinct = (uint64_t{1} << step.shift) >= kBlock ? 1 : count;
    for (uint64_t i = 0; i < distinct; ++i)
      results[i].integer = static_cast<int64_t>((first + i) >> step.shift & mask);
    Evaluate(step.decoding, std::array<const Cell*, 1>{results}, results, distinct);
    std::fill(results + distinct, results + count, results[0]);
  }

  size_t Add(Term term) {
    if (const auto found = positions_.find(term); found != positions_.end()) return found->second;
    Step step{term};
    if (IsInput(term)) {
      const DType dtype = TypeOfInput(term);
      step.decoding = {IsFloat(dtype) ? Kind::kDecode : Kind::kWrap, term->sort,
                       static_cast<int>(dtype)};
      step.shift = std::exchange(bits_, bits_ + BitsOf(dtype));
    } else {
      for (const Term arg : term->args) step.operands.push_back(Add(arg));
    }
    steps_.push_back(std::move(step));
    return positions_[term] = steps_.size() - 1;
  }

  std::vector<Step> steps_;
  absl::flat_hash_map<Term, size_t> positions_;
  int bits_ = 0;
};

}  // namespace

int BitsOfInputs(Term condition) { return Program(condition).bits(); }

Solution Enumerate(Term condition) {
  const Program program(condition);
  const uint64_t tries = uint64_t{1} << program.bits();
  const uint64_t count = std::min(tries, kBlock);
  std::atomic<uint64_t> first = tries;
#pragma omp parallel if (program.bits() >= kBitsForThreads)
  {
    std::vector<Cell> cells;
#pragma omp for schedule(dynamic, 1024)
    for (uint64_t start = 0; start < tries; start += count) {
      const std::optional<uint64_t> found =
          start < first ? program.Run(start, count, cells) : std::nullopt;
      for (uint64_t old = first; found && *found < old;) first.compare_exchange_weak(old, *found);
    }
  }
  if (first == tries) return {Answer::Kind::kNone};
  return {Answer::Kind::kSome, program.InputsAt(first)};
}

}  // namespace graphopt::prove
