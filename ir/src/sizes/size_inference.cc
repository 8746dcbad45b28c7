// Type inference with symbolic sizes. An op's own inference knows only numbers, so it runs at
// several sizes, and each dim of a result is the expression that gives all the answers.
// Specialize() checks every type again at the size that is run.
#include <algorithm>
#include <array>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/graph_internals.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/sizes/size_expr.h"

namespace graphopt {
namespace {

struct Probe {
  SizeBindings bindings;
  ResultTypes types;
};

// Multiples of the examples keep what divides them. The steps reach other remainders, and the
// last two the ends of the ranges. Each symbol moves differently.
std::vector<SizeBindings> OtherSizes(const std::set<Symbol>& symbols) {
  constexpr int64_t kFar = 1009;
  std::vector<SizeBindings> all(7);
  int64_t k = 0;
  for (const auto& [name, min, max, example] : symbols) {
    // PyTorch records a graph as if no size were 0 or 1.
    const int64_t least = std::min(std::max<int64_t>(min, 2), max);
    const int64_t base = std::min(example, int64_t{1} << 40);
    const std::array sizes = {base * (2 + k),
                              base * (5 + 2 * k),
                              base + 1 + 2 * k,
                              base + 2 + 4 * k,
                              base + 7 + 6 * k,
                              least,
                              std::min(max, (base + k) * kFar)};
    for (size_t i = 0; i < sizes.size(); ++i)
      all[i][name] =
          sizes[i] <= max ? std::max(sizes[i], least) : least + sizes[i] % (max - least + 1);
    ++k;
  }
  return all;
}

class Fitter {
 public:
  // The `own` sizes are the call's, and go before a plain number. The `others` go after it.
  Fitter(std::vector<Probe> probes, std::vector<int64_t> own, std::vector<int64_t> others)
      : probes_(std::move(probes)), candidates_(std::move(own)), others_(std::move(others)) {}

  // Fills in the shapes that are not settled. `numel` is that of the first operand, for a reshape
  // with a free size.
  absl::StatusOr<ResultTypes> Run(ResultTypes types, const std::vector<bool>& settled,
                                  int64_t numel) {
    for (const Probe& probe : probes_) {
      if (!std::ranges::equal(probe.types, types, {}, &TensorType::rank, &TensorType::rank))
        return absl::OutOfRangeError(
            "the number of results, or a rank, depends on a symbolic size");
    }
    for (result_ = 0; result_ < types.size(); ++result_) {
      Ints& shape = types[result_].shape;
      if (settled[result_]) {
        candidates_.insert(candidates_.begin(), shape.begin(), shape.end());
        continue;
      }
      for (dim_ = 0; dim_ < shape.size(); ++dim_) shape[dim_] = Fit();
      dim_ = std::ranges::find(shape, kBadSize) - shape.begin();
      if (dim_ == shape.size()) continue;
      shape[dim_] = 1;
      shape[dim_] = Combine(SizeOp::kFloorDiv, numel, Product(shape));
      if (!Fits(shape[dim_])) {
        return absl::OutOfRangeError(
            Cat("no expression was found for dim ", dim_, " of the result; give its type"));
      }
    }
    return types;
  }

 private:
  int64_t Answer(const Probe& probe) const { return probe.types[result_].shape[dim_]; }

  bool Fits(int64_t size) const {
    return std::ranges::all_of(probes_, [&](const Probe& probe) {
      return Evaluate(size, probe.bindings) == Answer(probe);
    });
  }

  // A candidate, a number, or (scale * candidate + shift) // step.
  int64_t Fit() const {
    const auto same = std::ranges::find_if(candidates_, [&](int64_t size) { return Fits(size); });
    if (same != candidates_.end()) return *same;
    const int64_t answer = Answer(probes_[0]);
    if (Fits(answer)) return answer;
    const auto other = std::ranges::find_if(others_, [&](int64_t size) { return Fits(size); });
    if (other != others_.end()) return *other;
    constexpr int64_t kLargestStep = 4;
    for (const int64_t size : candidates_) {
      const int64_t rise = Answer(probes_.back()) - answer;
      const int64_t run = SubtractSizes(Evaluate(size, probes_.back().bindings), Evaluate(size));
      for (int64_t step = 1; run != 0 && step <= kLargestStep; ++step) {
        const int64_t scaled = step == 1 ? Combine(SizeOp::kMul, size, rise / run) : size;
        for (int64_t left = 0; left < step; ++left) {
          const int64_t shift = SubtractSizes(answer * step + left, Evaluate(scaled));
          const int64_t guess =
              Combine(SizeOp::kFloorDiv, Combine(SizeOp::kAdd, scaled, shift), step);
          if (Fits(guess)) return guess;
        }
      }
    }
    return kBadSize;
  }

  std::vector<Probe> probes_;
  std::vector<int64_t> candidates_;
  std::vector<int64_t> others_;
  size_t result_ = 0;
  size_t dim_ = 0;
};

}  // namespace

std::vector<int64_t> SymbolicSizesIn(const Graph& graph, const Args& args) {
  std::vector<int64_t> sizes;
  const auto add = [&](const Ints& more) {
    std::ranges::copy_if(more, std::back_inserter(sizes),
                         [](int64_t size) { return IsSymbolic(size); });
  };
  for (const Arg& arg : args) {
    if (arg.kind() == Arg::Kind::kInt) add({arg.integer()});
    if (arg.kind() == Arg::Kind::kInts) add(arg.ints());
    for (const ValueId value : ValuesIn(arg)) add(graph.type(value).shape);
  }
  return sizes;
}

absl::StatusOr<ResultTypes> InferAt(const Graph& graph, const OpDef& def, Args args,
                                    const SizeBindings& bindings) {
  Graph scratch(graph.shared_ops());
  const auto stand_in = [&](ValueId value) {
    const TensorType& type = graph.type(value);
    return scratch.AddInput(Cat(scratch.inputs().size()),
                            {type.dtype, Evaluate(type.shape, bindings)});
  };
  for (Arg& arg : args) {
    arg = EvaluateArg(arg, bindings);
    if (IsSymbolicArg(arg)) return Invalid("a size overflows or divides by zero");
    GO_ASSIGN_OR_RETURN(arg, MapValues(arg, stand_in));
  }
  GO_ASSIGN_OR_RETURN(ResultTypes types, def.infer(Call(scratch, args)));
  for (const TensorType& type : types) GO_RETURN_IF_ERROR(CheckType(type));
  return types;
}

absl::StatusOr<ResultTypes> InferSymbolic(const Graph& graph, const OpDef& def, const Args& args,
                                          const ResultTypes* declared) {
  GO_ASSIGN_OR_RETURN(ResultTypes example, InferAt(graph, def, args, {}));
  // A declared shape stands if it is right at the example. Where it is not, the caller will see.
  ResultTypes types = example;
  std::vector<bool> settled(types.size());
  for (size_t i = 0; declared != nullptr && i < std::min(types.size(), declared->size()); ++i) {
    settled[i] = Evaluate((*declared)[i].shape) == example[i].shape;
    if (settled[i]) types[i].shape = (*declared)[i].shape;
  }
  if (std::ranges::count(settled, false) == 0) return types;
  std::vector<int64_t> candidates = SymbolicSizesIn(graph, args);
  std::set<Symbol> symbols;
  for (const int64_t size : candidates) CollectSymbols(size, symbols);
  std::vector<Probe> probes = {{{}, std::move(example)}};
  absl::Status refusal;
  for (SizeBindings& bindings : OtherSizes(symbols)) {
    absl::StatusOr<ResultTypes> there = InferAt(graph, def, args, bindings);
    refusal.Update(there.status());
    if (there.ok()) probes.push_back({std::move(bindings), *std::move(there)});
  }
  // A few may fail: the graph's guards can rule out sizes within the ranges.
  if (probes.size() < 3)
    return absl::OutOfRangeError(Cat("at other sizes than the example: ", refusal.message()));

  std::vector<int64_t> others;
  for (const int64_t size : GraphInternals::SymbolicSizes(graph)) {
    std::set<Symbol> own;
    CollectSymbols(size, own);
    if (std::ranges::includes(symbols, own)) others.push_back(size);
  }
  const std::vector<ValueId> first = args.empty() ? std::vector<ValueId>{} : ValuesIn(args[0]);
  int64_t numel = 0;
  for (const ValueId value : first) numel = Combine(SizeOp::kAdd, numel, graph.type(value).numel());
  return Fitter(std::move(probes), std::move(candidates), std::move(others))
      .Run(std::move(types), settled, numel);
}

}  // namespace graphopt
