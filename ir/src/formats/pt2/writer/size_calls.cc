#include "ir/src/formats/pt2/writer/size_calls.h"

#include <algorithm>
#include <array>
#include <bit>
#include <set>

#include "ir/internal/sizes/size_expr.h"

namespace graphopt::pt2 {
namespace {

struct Operation {
  std::string_view sympy;
  std::string_view target;
};

// By SizeOp.
constexpr auto kOperations = std::to_array<Operation>({{"Add", "_operator.add"},
                                                       {"Mul", "_operator.mul"},
                                                       {"FloorDiv", "_operator.floordiv"},
                                                       {"PythonMod", "_operator.mod"},
                                                       {"Min", "torch.sym_min"},
                                                       {"Max", "torch.sym_max"},
                                                       {"Equality", "_operator.eq"},
                                                       {"StrictLessThan", "_operator.lt"},
                                                       {"Mul", "_operator.mul"},
                                                       {"FloatTrueDiv", "_operator.truediv"}});
constexpr Operation kUnequal = {"Unequality", "_operator.ne"};
constexpr Operation kAnd = {"And", "_operator.and_"};
constexpr Operation kNot = {"Not", "torch.sym_not"};

const Operation& OperationOf(SizeOp op) { return kOperations[static_cast<size_t>(op)]; }

// PyTorch tells the kinds of symbols apart by their names: "u3" depends on a tensor's values, and
// those that begin with 's' on the shapes of the inputs.
bool DependsOnData(const Symbol& symbol) {
  return symbol.name.size() > 1 && symbol.name[0] == 'u' &&
         symbol.name.find_first_not_of("0123456789", 1) == std::string::npos;
}

std::string SympyName(const Symbol& symbol) {
  return symbol.name.starts_with('s') || DependsOnData(symbol) ? symbol.name : "s_" + symbol.name;
}

bool Is(SizeOp op, int64_t size) {
  return IsSymbolic(size) && PartsOf(size).symbol == nullptr && PartsOf(size).op == op;
}

bool IsComparison(int64_t size) { return Is(SizeOp::kEqual, size) || Is(SizeOp::kLess, size); }

// Comparisons are 0 or 1, and their product is their conjunction.
bool IsTruth(int64_t size) {
  return IsComparison(size) ||
         (Is(SizeOp::kMul, size) && IsTruth(PartsOf(size).a) && IsTruth(PartsOf(size).b));
}

struct Test {
  Operation operation;
  Ints operands;
  bool logical = false;  // the operands are conditions too
};

// The plainest way to say that `size` is not 0.
Test AsTest(int64_t size) {
  if (!IsTruth(size)) return {kUnequal, {size, 0}};
  const SizeParts parts = PartsOf(size);
  if (parts.op == SizeOp::kMul) return {kAnd, {parts.a, parts.b}, true};
  const int64_t negated = parts.a == 0 ? parts.b : parts.b == 0 ? parts.a : 0;
  if (parts.op == SizeOp::kEqual && IsTruth(negated)) return {kNot, {negated}, true};
  return {OperationOf(parts.op), {parts.a, parts.b}};
}

std::string Srepr(int64_t size);

std::string FactorOf(const SizeParts& parts) {
  return ToString(Arg(std::bit_cast<double>(parts.b)));
}

// The float whose floor the size is.
std::string ScaledSrepr(const SizeParts& parts) {
  return Cat(OperationOf(parts.op).sympy, "(ToFloat(", Srepr(parts.a), "), Float('",
             FactorOf(parts), "', precision=53))");
}

std::string ConditionSrepr(int64_t size) {
  const Test test = AsTest(size);
  std::vector<std::string> operands;
  for (const int64_t operand : test.operands)
    operands.push_back(test.logical ? ConditionSrepr(operand) : Srepr(operand));
  return Cat(test.operation.sympy, "(", Join(operands), ")");
}

std::string Srepr(int64_t size) {
  if (!IsSymbolic(size)) return Cat("Integer(", size, ")");
  if (IsComparison(size)) return Cat("Where(", ConditionSrepr(size), ", Integer(1), Integer(0))");
  const SizeParts parts = PartsOf(size);
  if (parts.symbol != nullptr) {
    return Cat("Symbol('", SympyName(*parts.symbol), "', ",
               DependsOnData(*parts.symbol) ? "" : "positive=True, ", "integer=True)");
  }
  if (TakesFloat(parts.op)) return Cat("FloorToInt(", ScaledSrepr(parts), ")");
  return Cat(OperationOf(parts.op).sympy, "(", Srepr(parts.a), ", ", Srepr(parts.b), ")");
}

std::string Expression(const std::string& srepr, const std::string& hint) {
  return Tagged("as_expr", Object({{"expr_str", Quoted(srepr)}, {"hint", hint}}));
}

std::string Named(const std::string& name) { return Tagged("as_name", Quoted(name)); }

std::string TensorArgument(const std::string& name) {
  return Tagged("as_tensor", Tagged("name", Quoted(name)));
}

}  // namespace

std::string SizeJson(int64_t size) {
  std::string example = Tagged("as_int", Cat(Evaluate(size)));
  if (!IsSymbolic(size)) return example;
  std::set<Symbol> symbols;
  CollectSymbols(size, symbols);
  return Expression(Srepr(size), std::ranges::any_of(symbols, DependsOnData) ? "null" : example);
}

std::string RangeConstraintsJson(const std::vector<Symbol>& symbols) {
  Members ranges;
  for (const Symbol& symbol : symbols) {
    ranges.emplace_back(SympyName(symbol),
                        Object({{"min_val", Cat(symbol.min)},
                                {"max_val", symbol.max == INT64_MAX ? "null" : Cat(symbol.max)}}));
  }
  return Object(ranges);
}

void SizeCalls::AddSource(const std::string& tensor, const Ints& shape) {
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    if (IsSymbolic(shape[dim]) && sources_.try_emplace(shape[dim], tensor, dim).second)
      source_order_.push_back(shape[dim]);
  }
}

std::string SizeCalls::Integer(int64_t size) {
  if (!IsSymbolic(size)) return Tagged("as_int", Cat(size));
  if (!integers_.contains(size)) integers_.emplace(size, Compute(size));
  return integers_[size];
}

std::string SizeCalls::Condition(int64_t size) {
  if (!IsSymbolic(size)) return Tagged("as_bool", Flag(size != 0));
  if (!conditions_.contains(size)) {
    const Test test = AsTest(size);
    Members args;
    for (const int64_t operand : test.operands) {
      args.emplace_back(args.empty() ? "a" : "b", test.logical
                                                      ? Tagged("as_sym_bool", Condition(operand))
                                                      : Operand(operand));
    }
    conditions_.emplace(size, AddCall(test.operation.target, args, size, true));
  }
  return conditions_[size];
}

std::string SizeCalls::Operand(int64_t size) {
  return IsSymbolic(size) ? Tagged("as_sym_int", Integer(size)) : Integer(size);
}

std::string SizeCalls::Compute(int64_t size) {
  if (const auto source = sources_.find(size); source != sources_.end()) {
    const auto& [tensor, dim] = source->second;
    return AddCall("torch.ops.aten.sym_size.int",
                   {{"self", TensorArgument(tensor)}, {"dim", Operand(dim)}}, size, false);
  }
  if (IsComparison(size)) {
    return AddCall(
        "torch.sym_ite",
        {{"b", Tagged("as_sym_bool", Condition(size))}, {"t", Operand(1)}, {"f", Operand(0)}}, size,
        false);
  }
  const SizeParts parts = PartsOf(size);
  if (parts.symbol != nullptr) return Solve(*parts.symbol, size);
  if (TakesFloat(parts.op)) {
    const std::string scaled = FloatCall(OperationOf(parts.op).target, Operand(parts.a),
                                         FactorOf(parts), ScaledSrepr(parts));
    // A file cannot call math.floor.
    const std::string whole =
        FloatCall("_operator.floordiv", scaled, "1.0", Cat("ToFloat(", Srepr(size), ")"));
    return AddCall("math.trunc", {{"x", whole}}, size, false);
  }
  return AddCall(OperationOf(parts.op).target, {{"a", Operand(parts.a)}, {"b", Operand(parts.b)}},
                 size, false);
}

// A symbol that no tensor has as a size comes from one of the form scale * symbol + shift.
std::string SizeCalls::Solve(const Symbol& symbol, int64_t size) {
  for (const int64_t source : source_order_) {
    const int64_t shift = Evaluate(source, {{symbol.name, 0}});
    const int64_t scale = SubtractSizes(Evaluate(source, {{symbol.name, 1}}), shift);
    const int64_t scaled = Combine(SizeOp::kMul, size, scale);
    if (scale == 0 || Combine(SizeOp::kAdd, scaled, shift) != source) continue;
    std::string known = Integer(source);
    if (shift != 0) {
      known =
          AddCall("_operator.sub", {{"a", Operand(source)}, {"b", Operand(shift)}}, scaled, false);
    }
    if (scale == 1) return known;
    return AddCall("_operator.floordiv",
                   {{"a", Tagged("as_sym_int", known)}, {"b", Operand(scale)}}, size, false);
  }
  status_.Update(Invalid("no input's shape gives the size ", symbol.name));
  return Integer(symbol.example);
}

std::string SizeCalls::AddCall(std::string_view target, const Members& args, int64_t size,
                               bool condition) {
  const std::string name = names_.ForValue(condition ? "condition" : "size");
  if (condition) {
    condition_values_.emplace_back(name, Expression(ConditionSrepr(size), "null"));
  } else {
    integer_values_.emplace_back(name, SizeJson(size));
  }
  AddNode(target, args, name, condition ? "as_sym_bool" : "as_sym_int");
  return Named(name);
}

std::string SizeCalls::FloatCall(std::string_view target, const std::string& operand,
                                 const std::string& number, const std::string& srepr) {
  const std::string name = names_.ForValue("scaled");
  float_values_.emplace_back(name, Expression(srepr, "null"));
  AddNode(target, {{"a", operand}, {"b", Tagged("as_float", number)}}, name, "as_sym_float");
  return Tagged("as_sym_float", Named(name));
}

std::string SizeCalls::Item(const std::string& tensor, bool is_float) {
  // Far above the numbers of the symbols that PyTorch has given out.
  constexpr size_t kFirstNumber = 1'000'000;
  const std::string name = names_.ForValue("item");
  Members& values = is_float ? float_values_ : integer_values_;
  const size_t number = kFirstNumber + values.size();
  values.emplace_back(name, Expression(is_float ? Cat("Symbol('zuf", number, "', real=True)")
                                                : Cat("Symbol('u", number, "', integer=True)"),
                                       "null"));
  const std::string_view tag = is_float ? "as_sym_float" : "as_sym_int";
  AddNode("torch.ops.aten.item.default", {{"self", TensorArgument(tensor)}}, name, tag);
  return Tagged(tag, Named(name));
}

void SizeCalls::AddNode(std::string_view target, const Members& args, const std::string& name,
                        std::string_view tag) {
  const auto input = [](const auto& arg) {
    return Object({{"name", Quoted(arg.first)}, {"arg", arg.second}});
  };
  calls_.push_back(Object({{"target", Quoted(target)},
                           {"name", Quoted(name)},
                           {"inputs", List(args, input)},
                           {"outputs", List({Tagged(tag, Named(name))})},
                           {"metadata", "{}"}}));
}

}  // namespace graphopt::pt2
