#include "runtime/src/prove/suspects.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "ir/internal/support/status.h"
#include "runtime/src/prove/execution/execution.h"
#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/machine.h"

namespace graphopt::prove {
namespace {

constexpr int64_t kMostElements = 1 << 22;

// Builds the pattern's graph with a value for every unknown.
class Witness {
 public:
  Witness(const Registry& registry, const Doubt& doubt, TermMap sizes)
      : suspect_{Graph(registry.ops()), {}},
        chosen_(std::move(sizes)),
        dtype_facts_(FactsOn(kDTypes, kValues)) {
    std::ranges::copy_if(doubt.choices, std::back_inserter(dtype_facts_),
                         [](Term choice) { return (choice->has & kDTypes) != 0; });
    std::vector<std::pair<Term, Term>> values(doubt.values.begin(), doubt.values.end());
    std::ranges::sort(values);
    for (const auto& [leaf, value] : values) {
      if ((leaf->is(Kind::kRead) || leaf->is(Kind::kVariable)) && (leaf->has & kValues) != 0)
        elements_[static_cast<int>(leaf->number)].push_back(value);
    }
  }

  Suspect Run(const Arrays& roots) {
    for (const Array& root : roots) suspect_.graph.AddOutput({ValueOf(root)});
    return std::move(suspect_);
  }

 private:
  Term Pick(Term variable) {
    if (variable->sort == Sort::kBool) return Bool(false);
    if (variable->sort == Sort::kInt)
      return static_cast<Role>(variable->tag) == Role::kFree ? 0 : 2;
    if (variable->sort != Sort::kDType) {
      const auto found = elements_.find(static_cast<int>(variable->number));
      return found != elements_.end()        ? found->second[0]
             : variable->sort == Sort::kBits ? BitsConstant(1)
                                             : 1.5;
    }
    const Term facts = Substitute(And(dtype_facts_), chosen_);
    for (const Term dtype : ValuesOf(variable)) {
      if (Satisfiable(Substitute(facts, {{variable, dtype}}))) return dtype;
    }
    throw Impossible{};
  }

  Term Constant(Term term) {
    // An element's variable changes with its dtype, which comes before it.
    while (!(term = Substitute(term, chosen_))->is_constant()) {
      const auto variable =
          std::ranges::find(VariablesOf(term), Kind::kVariable, [](Term one) { return one->kind; });
      if (variable == VariablesOf(term).end()) throw Impossible{};
      const Term value = Pick(*variable);
      chosen_[*variable] = value;
    }
    return term;
  }

  int64_t Integer(Term term) {
    return static_cast<int64_t>(std::clamp(Constant(term)->number, -0x1p56L, 0x1p56L));
  }

  static Arg NumberOf(Term value) {
    return value->sort == Sort::kBits ? Arg(CellOf(value).integer)
                                      : Arg(static_cast<double>(value->number));
  }

  Ints IntsOf(const Shape& shape) {
    Ints ints;
    for (int64_t dim = std::min<int64_t>(Integer(shape.rank), std::ssize(shape.sizes)); dim-- > 0;)
      ints.push_back(Integer(shape.FromEnd(dim)));
    return ints;
  }

  Arg ArgOf(const Object& object) {
    switch (object.kind) {
      case Object::Kind::kBool: return Integer(object.term) != 0;
      case Object::Kind::kInt: return Integer(object.term);
      case Object::Kind::kNumber:
        return graphopt::IsFloat(DTypeOf(Constant(object.number_kind))) ||
                       !std::isfinite(Constant(object.term)->number)
                   ? NumberOf(Constant(object.term))
                   : Arg(Integer(object.term));
      case Object::Kind::kDType: return DTypeOf(Constant(object.term));
      case Object::Kind::kString: return object.text;
      case Object::Kind::kInts: return IntsOf(object.ints);
      case Object::Kind::kArray: return ValueOf(object.array());
      case Object::Kind::kArrays: {
        std::vector<ValueId> values;
        values.reserve(object.arrays.size());
        for (const Array& array : object.arrays) values.push_back(ValueOf(array));
        return values;
      }
      default: return {};
    }
  }

  template <typename T>
  static T Valid(absl::StatusOr<T> made) {
    if (!made.ok()) throw Impossible{};
    return *made;
  }

  ValueId ValueOf(const Array& array) {
    Graph& graph = suspect_.graph;
    const int place = array->source ? array->source->place : array->place;
    if (!first_values_.contains(place)) {
      const ValueId first = array->source ? graph.result(NodeOf(*array->source)) : InputOf(array);
      if (graph.type(first).numel() > kMostElements) throw Impossible{};
      first_values_[place] = first;
    }
    const ValueId first = first_values_[place];
    if (array->result > 0 && array->result >= graph.num_results(graph.producer(first)))
      throw Impossible{};
    return {first.index + array->result};
  }

  NodeId NodeOf(const Application& call) {
    if (!call.op) throw Impossible{};
    Args args;
    for (const Object& arg : call.args) args.push_back(ArgOf(arg));
    const NodeId node = Valid(suspect_.graph.AddNode(call.op, std::move(args)));
    if (suspect_.graph.num_results(node) == 0) throw Impossible{};
    return node;
  }

  ValueId InputOf(const Array& array) {
    Graph& graph = suspect_.graph;
    const TensorType type{DTypeOf(Constant(array->dtype)), IntsOf(array->shape)};
    if (const Term element = At(array, {}); !element->is(Kind::kRead))
      return graph.result(Valid(
          graph.AddNode(IdOf(Op::kFull), {type.shape, NumberOf(Constant(element)), type.dtype})));
    std::string name = array->name.empty() ? "arg" : array->name.substr(array->name.rfind(' ') + 1);
    while (std::ranges::count(graph.inputs(), name, &Input::name) > 0) name += '_';
    for (const Term element : elements_[array->place])
      suspect_.elements[name].push_back(NumberOf(element));
    return Valid(graph.AddInput(name, type));
  }

  Suspect suspect_;
  TermMap chosen_;
  Terms dtype_facts_;
  std::map<int, Terms> elements_;  // by place
  std::map<int, ValueId> first_values_;
};

}  // namespace

std::vector<Suspect> SuspectsOf(const Registry& registry, Z3& z3, const Arrays& roots,
                                const Doubt& doubt) {
  Terms facts = FactsOn(kSizes, kDTypes | kValues);
  std::ranges::copy_if(doubt.choices, std::back_inserter(facts),
                       [](Term choice) { return choice->only_sizes(); });
  std::vector<Suspect> suspects;
  const Scoped knowing_nothing(Current().known, nullptr);
  // A dim of 1 hides many mistakes, and a small graph shows the rest best.
  for (const auto& [least, most] : {std::pair{2, 3}, {1, 3}, {0, 8}, {0, 1 << 10}, {0, 1 << 20}}) {
    Terms conditions = facts;
    Terms sizes;
    for (const Term variable : VariablesOf(And(facts))) {
      if (!variable->is(Kind::kVariable) || static_cast<Role>(variable->tag) != Role::kSize)
        continue;
      conditions.push_back(And({AtMost(least, variable), AtMost(variable, most)}));
      sizes.push_back(variable);
    }
    Solution solution = Solve(z3, Theory::kIntegers, conditions, true);
    if (solution.kind != Answer::Kind::kSome) continue;
    // Those that need not be long are not.
    for (const Term size : most > 8 ? sizes : Terms{}) {
      conditions.push_back(AtMost(size, 2));
      const Solution shorter = Solve(z3, Theory::kIntegers, conditions, true);
      shorter.kind == Answer::Kind::kSome ? void(solution = shorter) : conditions.pop_back();
    }
    try {
      suspects.push_back(Witness(registry, doubt, solution.values).Run(roots));
    } catch (const Stop&) {
      continue;
    }
    if (most >= 8) break;
  }
  return suspects;
}

}  // namespace graphopt::prove
