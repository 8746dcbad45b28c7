// Holds what the prover takes ops to mean to what the reference evaluator computes.
#include <gmock/gmock.h>

#include <cmath>
#include <map>
#include <set>

#include "graphopt/ir/io.h"
#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/scalar_ranges.h"
#include "runtime/src/check/instances.h"
#include "runtime/src/check/precision.h"
#include "runtime/src/check/values.h"
#include "runtime/src/check/variations.h"
#include "runtime/src/plan/lowering.h"
#include "runtime/src/prove/execution/execution.h"
#include "runtime/src/prove/solving/script.h"
#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/elements.h"
#include "runtime/src/prove/terms/machine.h"
#include "runtime/src/prove/terms/reductions.h"
#include "tests/support/support.h"

namespace graphopt::prove {
namespace {

using test::BuiltinRules;
using test::Must;

Term ElementOf(const Tensor& tensor, int64_t index) {
  return IsFloat(tensor.dtype()) || Current().real ? Term(tensor.GetFloat(index))
                                                   : BitsConstant(tensor.GetInt(index));
}

// Builds a graph with a variable for each size, dtype and number, as a proof would, follows the
// one case that the graph is in, and only then puts in the values.
class Replay {
 public:
  Replay(const Graph& graph, const TensorMap& inputs, bool real)
      : graph_(graph), inputs_(inputs), context_(real) {
    context_.reach = {.rank = 8, .items = 8};
  }

  // How many elements it compared.
  int CompareWith(const std::vector<Tensor>& expected) {
    int compared = 0;
    for (size_t output = 0; output < expected.size(); ++output) {
      const int64_t count = expected[output].numel();
      for (int64_t i = count == 0 ? -1 : 0; i < count; i += 1 + count / 4)
        compared += Compare(output, expected[output], i) ? 1 : 0;
    }
    return compared;
  }

 private:
  bool Compare(size_t output, const Tensor& expected, int64_t position) {
    for (Case current;;) {
      const Case::Entered entered(current);
      try {
        current.Normalize();
        const Array result = Build()[graph_.outputs()[output].arg.value().index];
        for (const Term fact : current.facts()) EXPECT_NE(Value(fact), Bool(false));
        EXPECT_EQ(DTypeOf(Value(result->dtype)), expected.dtype());
        EXPECT_EQ(Value(result->shape.rank)->number, expected.type().rank());
        Indices indices;
        for (const Term size : result->shape.sizes) indices.Add(size);
        for (int64_t dim = 0, rest = position; dim < expected.type().rank(); ++dim) {
          const int64_t size = expected.shape().rbegin()[dim];
          EXPECT_EQ(Value(result->shape.FromEnd(dim))->number, size);
          if (position < 0) continue;
          if (const Term index = indices.all.rbegin()[dim]; index != 0)
            values_[index] = rest % size;
          rest /= size;
        }
        return position >= 0 &&
               IsAsExpected(Value(At(result, indices.all)), ElementOf(expected, position));
      } catch (const Split& split) {
        const auto holds = std::ranges::find(split.alternatives, Bool(true),
                                             [&](Term fact) { return Value(fact); });
        if (holds == split.alternatives.end()) return false;
        current = current.With(*holds);
      } catch (const Impossible&) {
        ADD_FAILURE() << "the prover leaves out a valid call";
        return false;
      } catch (const OutOfReach&) {
        return false;
      }
    }
  }

  static bool IsAsExpected(Term got, Term expected) {
    if (!got->is_constant()) return false;
    if (Current().real) {
      EXPECT_NEAR(got->number, expected->number,
                  1e-7 * std::max(1.0L, std::fabs(expected->number)));
    } else {
      EXPECT_EQ(got, expected) << got->number << " against " << expected->number;
    }
    return true;
  }

  // The case may already know the variable's value.
  Term Unknown(Term variable, Term value) {
    if (variable->is(Kind::kVariable) && variable->number == places_) values_[variable] = value;
    return variable;
  }
  Term Integer(int64_t value, Role role) {
    return Unknown(Variable(Sort::kInt, ++places_, role), value);
  }
  Term Type(DType dtype) { return Unknown(Variable(Sort::kDType, ++places_), TypeTerm(dtype)); }

  Object ObjectOf(const Param& param, const Arg& arg, const Arrays& arrays) {
    Object object = arg.is_value() ? Object::Of(arrays[arg.value().index]) : Object::Of(arg);
    if (arg.kind() == Arg::Kind::kValues) {
      for (const ValueId value : arg.values()) object.arrays.push_back(arrays[value.index]);
    }
    if (arg.kind() == Arg::Kind::kDType) object.term = Type(arg.dtype());
    if (arg.kind() == Arg::Kind::kFloat && !context_.real)
      object.term = Unknown(Element(++places_, TypeTerm(DType::kF64)), object.term);
    if (NamesDims(param)) return object;
    if (param.kind == Param::Kind::kInt && arg.is_number())
      object.term = Integer(arg.integer(), Role::kFree);
    for (Term& item : object.ints.sizes)
      item = Integer(static_cast<int64_t>(item->number), Role::kFree);
    return object;
  }

  Arrays Build() {
    places_ = kFirstPlace;
    Arrays arrays(graph_.value_id_limit());
    for (const Input& input : graph_.inputs()) {
      const TensorType& type = graph_.type(input.value);
      Terms sizes;
      for (const int64_t size : type.shape) sizes.push_back(Integer(size, Role::kSize));
      const Term dtype = Type(type.dtype);
      const int place = ++places_;
      tensors_[place] = inputs_.at(input.name);
      arrays[input.value.index] = MakeArray(
          {dtype, Shape::Of(sizes), [=](const Terms& index) { return Read(place, dtype, index); }});
    }
    const Rule none;
    for (const NodeId node : graph_.nodes()) {
      Objects args;
      for (const Arg& arg : graph_.args(node))
        args.push_back(ObjectOf(graph_.op_def(node).params[args.size()], arg, arrays));
      const Arrays results = Execution(BuiltinRules(), none).Call(graph_.op(node), args, ++places_);
      if (std::ssize(results) != graph_.num_results(node)) throw Impossible{};
      std::ranges::copy(results, arrays.begin() + graph_.result(node).index);
    }
    return arrays;
  }

  Term Value(Term term) {
    const Scoped knowing_nothing(context_.known, nullptr);
    return Evaluated(term, {});
  }

  Term Evaluated(Term term, const TermMap& bound) {
    if (term->is_constant()) return term;
    if (const auto found = bound.find(term); found != bound.end()) return found->second;
    if (const auto found = values_.find(term); found != values_.end()) return found->second;
    if (term->is(Kind::kReduce)) return Unrolled(term, 1, bound, {});
    Terms args;
    for (const Term arg : term->args) {
      args.push_back(Evaluated(arg, bound));
      if (term->is(Kind::kIf) && args[0]->is_constant())
        return Evaluated(term->args[args[0]->number != 0 ? 1 : 2], bound);
    }
    if (!term->is(Kind::kRead)) {
      const Term remade = Remake(term, args);
      return remade->is_constant() || remade == term || !remade->is(Kind::kIf)
                 ? remade
                 : Evaluated(remade, bound);
    }
    const Tensor& tensor = tensors_.at(static_cast<int>(term->number));
    int64_t position = 0;
    for (size_t dim = 0; dim < tensor.shape().size(); ++dim) {
      const auto coordinate = static_cast<int64_t>(args[dim + 1]->number);
      if (coordinate < 0 || coordinate >= tensor.shape()[dim]) throw Impossible{};
      position = position * tensor.shape()[dim] + coordinate;
    }
    return ElementOf(tensor, position);
  }

  // `total` with the terms of the dims from this one on.
  Term Unrolled(Term reduce, size_t dim, TermMap bound, Term total) {
    const auto op = static_cast<Op>(reduce->tag);
    if (op == Op::kAdd && !total) total = reduce->sort == Sort::kBits ? BitsConstant(0) : 0.0;
    if (dim == reduce->args.size()) {
      const Term element = Evaluated(reduce->args[0], bound);
      return !total ? element : op == Op::kAdd ? total + element : Math(op, {total, element});
    }
    for (int i = 0; i < Evaluated(reduce->args[dim]->args[0], bound)->number; ++i) {
      bound[reduce->args[dim]] = i;
      total = Unrolled(reduce, dim + 1, bound, total);
    }
    return total;
  }

  // Above those that the context gives out.
  static constexpr int kFirstPlace = 1'000'000;

  const Graph& graph_;
  const TensorMap& inputs_;
  Context context_;
  TermMap values_;
  std::map<int, Tensor> tensors_;
  int places_ = 0;
};

// Gives the number of elements that were compared, bit for bit and as reals.
std::array<int, 2> CompareInstances(const std::string& pattern, int wanted) {
  Registry registry = BuiltinRules();
  Must(registry.AddRules(Cat("phase lower rule r exact { match (", pattern, ") as r replace r }")));
  const Rule& rule = *RegistryContents::Of(registry).rules_by_name.at("r");
  Random random(1);
  std::array<int, 2> compared{};
  for (int attempt = 0;
       attempt < 40 * wanted && compared[0] < 3 * wanted && !testing::Test::HasFailure();
       ++attempt) {
    Theme theme = RandomTheme({}, random);
    if (theme.type.rank() > 4) continue;
    const std::optional<Graph> made = MakeInstance(registry, rule, {}, theme, random);
    if (!made || !CheckScalarRanges(*made).ok()) continue;
    for (const bool real : {false, true}) {
      const absl::StatusOr<Graph> graph = real ? Widened(Tidied(*made), false) : Tidied(*made);
      const absl::StatusOr<Graph> lowered =
          graph.ok() ? Lowered(*graph, BuiltinRules(), Device::kReference) : graph;
      if (!lowered.ok()) continue;
      SCOPED_TRACE(PrintGraph(*graph));
      const TensorMap inputs = DrawInputs(
          *graph, real || random.Chance(0.3) ? Values::kOrdinary : Values::kExtreme, {}, random);
      // A widened graph may keep an op in f32.
      const bool rounds = PrintGraph(*graph).find("f32") != std::string::npos ||
                          PrintGraph(*graph).find("f16") != std::string::npos;
      const absl::StatusOr<Outcome> expected = RunNodes(*lowered, inputs);
      if (expected.ok() && (!real || !rounds))
        compared[real] += Replay(*graph, inputs, real).CompareWith(expected->results);
    }
  }
  return compared;
}

TEST(ProverMeanings, AreTheReferencesForEachOp) {
  const OpTable& ops = *OpTable::Builtin();
  // The test after this has _scaled_mm, which chance does not make.
  const std::set<std::string> left_out = {"diagonal",
                                          "unfold",
                                          "as_strided",
                                          "arange",
                                          "roll",
                                          "as_strided_scatter",
                                          "argmax",
                                          "argmin",
                                          "graphopt.max_exp_sum",
                                          "native_layer_norm_backward",
                                          "_scaled_mm",
                                          "graphopt.random_bits"};
  for (OpId op{0}; OpOf(op) <= Op::kRandomBits; ++op.index) {
    if (!ops[op].pure || left_out.contains(ops[op].short_name) || OpOf(op) == Op::kGroupedGemm)
      continue;
    SCOPED_TRACE(ops[op].name);
    EXPECT_GT(CompareInstances(Cat(ops[op].short_name, "(...)"), 8)[0], 0);
  }
}

TEST(ProverMeanings, AreTheReferencesForChainsOfOps) {
  for (const char* pattern :
       {"reshape(permute(reshape(_, _), _), _)", "reshape(add(reshape(_, _), _), _)",
        "cast(cast(cast(_, _), _), _)", "cast(mul(neg(cast(_, _)), _), _)", "cos(neg(abs(_)))",
        "sum(mul(sum(_, ...), _), ...)", "amax(abs(reshape(amax(_, ...), _)), ...)",
        "sum(reshape(permute(_, _), _), ...)", "mm(reshape(_, _), mm(_, _))",
        "cat([slice(_, ...), expand(_, _)], _)", "div(exp(sub(_, _)), add(_, _))", "flip(_, _)",
        "repeat_interleave(_, _, _)", "relu6(_)",
        "_scaled_mm(_: e4m3fn[2, 3], _: e5m2[3, 2], _: f32[2, 1], _: f32[], None, None, f32, _)",
        "graphopt.gemm(_: e4m3fn[1, 64], _: e4m3fn[64, 2], f32, _: e8m0[1, 2], _: e8m0[2, 2])",
        "graphopt.gemm(_: e4m3fn[2, 130], _: e4m3fn[130, 2], f32, _: f32[2, 2], _: f32[2, 1])"}) {
    SCOPED_TRACE(pattern);
    const bool has_scales = std::string_view(pattern).find("e4m3fn") != std::string_view::npos;
    const auto [bits, reals] = CompareInstances(pattern, has_scales ? 2 : 20);
    EXPECT_GT(bits, 3);
    EXPECT_TRUE(reals > 3 || has_scales);
  }
}

// Z3 must compute what the prover's own evaluation does.
TEST(ProverMeanings, AreTheSameToZ3) {
  const std::unique_ptr<Z3> z3 = Must(Z3::Open());
  Context context(false);
  Random random(2);
  const auto agrees = [&](Theory theory, DType from, const std::function<Term(Term, Term)>& f) {
    Graph graph;
    Must(graph.AddInput("x", {from, {25}}));
    const Tensor values = DrawInputs(graph, Values::kExtreme, {}, random).at("x");
    Terms facts;
    Terms differences;
    const auto variable = [&](int i) { return Element(i, TypeTerm(from)); };
    for (int i = 0; i < values.numel(); ++i) {
      facts.push_back(Compare(Comparison::kIdentical, variable(i), ElementOf(values, i)));
      if (i == 0) continue;
      differences.push_back(Not(Compare(Comparison::kIdentical, f(variable(i), variable(i - 1)),
                                        f(ElementOf(values, i), ElementOf(values, i - 1)))));
    }
    const bool possible = Solve(*z3, theory, facts).kind == Answer::Kind::kSome;
    facts.push_back(Or(differences));
    return possible && Solve(*z3, theory, facts).is_none();
  };
  for (const DType from : {DType::kF32, DType::kF64, DType::kI32}) {
    for (const DTypeInfo& to : AllDTypes()) {
      EXPECT_TRUE(agrees(Theory::kMachine, from, [&](Term x, Term) {
        return Cast(TypeTerm(from), TypeTerm(to.dtype), x);
      })) << Cat(from, " to ", to.dtype);
    }
    for (const Op op : {Op::kAdd, Op::kMul, Op::kAbs, Op::kNeg, Op::kMaximum, Op::kMinimum, Op::kLe,
                        Op::kEq, Op::kFloor, Op::kRound, Op::kSign}) {
      const auto apply = [&](Term a, Term b) { return Apply(op, 0, TypeTerm(from), {a, b, b}); };
      EXPECT_TRUE(agrees(Theory::kMachine, from, apply)) << Cat(from, " ", static_cast<int>(op));
      if (op == Op::kAdd || op == Op::kMul || op == Op::kFloor || op == Op::kRound) continue;
      EXPECT_TRUE(agrees(Theory::kOrder, from, apply))
          << Cat(from, " ", static_cast<int>(op), " by order");
    }
  }
  for (const Op op : {Op::kFmod, Op::kQuotient, Op::kShiftLeft, Op::kShiftRight, Op::kBitwiseXor,
                      Op::kBitwiseNot}) {
    EXPECT_TRUE(agrees(Theory::kMachine, DType::kI8, [&](Term a, Term b) {
      return Apply(op, 0, TypeTerm(DType::kI8), {a, b});
    })) << static_cast<int>(op);
  }
}

}  // namespace
}  // namespace graphopt::prove
