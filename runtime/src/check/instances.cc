#include "runtime/src/check/instances.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/support/status.h"
#include "patterns/internal/rule_index.h"

namespace graphopt {
namespace {

using Kind = Pattern::Kind;

// A call draws its new names again this often before the instance is given up.
constexpr int kTriesPerCall = 40;
constexpr int kTriesPerInstance = 200;

// A check that compares with a constant is best tested at that constant.
std::optional<Arg> Hint(const Mentions& mentions, bool (*fits)(const Arg&), Random& random) {
  std::vector<Arg> fitting;
  std::ranges::copy_if(mentions.literals, std::back_inserter(fitting), fits);
  return fitting.empty() || random.Chance(0.6) ? std::nullopt : std::optional(random.Pick(fitting));
}

// Builds bottom up. Each call is checked by its type inference, and tried again if that fails.
class Maker {
 public:
  Maker(const Registry& registry, const Rule& rule, const Mentions& mentions, const Theme& theme,
        Random& random)
      : graph_(registry.ops()),
        rule_(rule),
        mentions_(mentions),
        theme_(theme),
        random_(random),
        bound_(rule.names.size()) {}

  std::optional<Graph> Run() {
    for (const Root& root : rule_.roots) {
      const std::optional<Arg> top = Make(root.pattern, {});
      if (!top) return std::nullopt;
      for (const ValueId value : ValuesIn(*top)) {
        const NodeId node = graph_.producer(value);
        for (int i = 0; i < graph_.num_results(node); ++i) {
          if (root.result < 0 || root.result == i) graph_.AddOutput({graph_.result(node, i)});
        }
      }
    }
    return std::move(graph_);
  }

 private:
  // What is known of the place that a pattern is to fill.
  struct Want {
    Param::Kind kind = Param::Kind::kTensor;
    const Param* param = nullptr;
    const TensorType* subject = nullptr;  // the call's first tensor
    std::optional<DType> dtype = {};
    std::optional<Ints> shape = {};
  };

  std::optional<Arg> Make(const Pattern& pattern, const Want& want) {
    switch (pattern.kind) {
      case Kind::kLiteral: return pattern.literal;
      case Kind::kName:
        if (!bound_[pattern.slot]) bound_[pattern.slot] = Fresh(want, rule_.names[pattern.slot]);
        return bound_[pattern.slot];
      case Kind::kEither:
        return Make(pattern.children[random_.Between(0, std::ssize(pattern.children) - 1)], want);
      case Kind::kAll: return MakeConstrained(pattern, want);
      case Kind::kCall: return MakeCall(pattern, want);
      case Kind::kList: return MakeList(pattern, want);
      case Kind::kViews: return MakeViews(pattern, want);
      case Kind::kEach: return MakeEach(pattern, want);
      default: return Fresh(want, "arg");
    }
  }

  // The types are only wishes: the matcher decides whether the instance has them.
  std::optional<Arg> MakeConstrained(const Pattern& pattern, Want want) {
    const bool leaf =
        pattern.children[0].kind == Kind::kName || pattern.children[0].kind == Kind::kAny;
    for (const Pattern& part : pattern.children) {
      if (part.kind != Kind::kDType && part.kind != Kind::kShape) continue;
      want.kind = Param::Kind::kTensor;
      want.param = nullptr;
      const Pattern& inner = part.children[0];
      if (part.kind == Kind::kShape) {
        want.shape = MakeShape(inner);
      } else if (inner.kind == Kind::kName ? bound_[inner.slot].has_value()
                                           : inner.kind != Kind::kAny) {
        const Arg dtype = Make(inner, {Param::Kind::kDType}).value_or(Arg());
        if (dtype.kind() == Arg::Kind::kDType) want.dtype = dtype.dtype();
      }
    }
    std::optional<Arg> made = Make(pattern.children[0], want);
    for (size_t i = 1; made && i < pattern.children.size(); ++i) {
      const Pattern& part = pattern.children[i];
      const Pattern& name = part.kind == Kind::kDType ? part.children[0] : part;
      if (name.kind != Kind::kName || (leaf && !made->is_value() && &name != &part)) continue;
      if (&name == &part && bound_[name.slot]) return bound_[name.slot];
      if (!bound_[name.slot] && (&name == &part || made->is_value())) {
        bound_[name.slot] = &name == &part ? *made : Arg(graph_.type(made->value()).dtype);
      }
    }
    return made;
  }

  Ints MakeShape(const Pattern& pattern) {
    if (pattern.kind == Kind::kLiteral) return pattern.literal.ints();
    const Ints& usual = theme_.type.shape;
    const auto size = [&] {
      return usual.empty() || usual.back() > kMaxRank ? 2 : random_.Pick(usual);
    };
    Ints shape;
    for (const Pattern& item : pattern.children) {
      if (item.kind == Kind::kRest) {
        for (int64_t count = random_.Between(0, std::max<int64_t>(2, std::ssize(usual) - 1));
             count > 0; --count)
          shape.push_back(size());
        continue;
      }
      if (item.kind == Kind::kName && !bound_[item.slot]) bound_[item.slot] = size();
      const Arg given =
          item.kind == Kind::kAny ? size() : Make(item, {Param::Kind::kInt}).value_or(Arg());
      shape.push_back(given.kind() == Arg::Kind::kInt ? given.integer() : size());
    }
    return shape;
  }

  std::optional<Arg> MakeList(const Pattern& pattern, const Want& want) {
    const bool tensors = want.kind == Param::Kind::kTensors;
    Ints ints;
    std::vector<ValueId> values;
    for (const Pattern& item : pattern.children) {
      const bool rest = item.kind == Kind::kRest;
      const std::optional<Arg> made =
          rest ? Make(item.children[0], want)
               : Make(item,
                      {tensors ? Param::Kind::kTensor : Param::Kind::kInt, nullptr, want.subject});
      if (!made) return std::nullopt;
      if (made->is_value()) values.push_back(made->value());
      if (made->kind() == Arg::Kind::kInt) ints.push_back(made->integer());
      if (made->kind() == Arg::Kind::kValues)
        values.insert(values.end(), made->values().begin(), made->values().end());
      if (made->kind() == Arg::Kind::kInts)
        ints.insert(ints.end(), made->ints().begin(), made->ints().end());
    }
    return tensors ? Arg(std::move(values)) : Arg(std::move(ints));
  }

  std::optional<Arg> MakeEach(const Pattern& each, const Want& want) {
    std::vector<ValueId> items;
    for (int64_t count = random_.Between(1, 3); count > 0; --count) {
      for (size_t i = 1; i < each.children.size(); i += 2) bound_[each.children[i].slot].reset();
      const std::optional<Arg> item =
          Make(each.children[0], {Param::Kind::kTensor, nullptr, want.subject});
      if (!item || !item->is_value()) return std::nullopt;
      items.push_back(item->value());
    }
    return items;
  }

  std::optional<Arg> MakeViews(const Pattern& pattern, const Want& want) {
    Pattern wrapped = pattern.children[0];
    for (int64_t count = random_.Between(0, 2); count > 0; --count) {
      const OpId op = IdOf(random_.Pick({Op::kPermute, Op::kReshape, Op::kSlice, Op::kExpand}));
      std::vector<Pattern> children(graph_.ops()[op].params.size());
      children[0] = std::move(wrapped);
      wrapped = {.kind = Kind::kCall, .children = std::move(children), .op = op};
    }
    return Make(wrapped, want);
  }

  // Any pointwise op, often behind permutes, since that is what rules on all of them look for.
  Pattern AnyPointwise(const Pattern& wildcard) {
    std::vector<OpId> ops;
    ForEachOp(graph_.ops(), wildcard, [&](OpId op) { ops.push_back(op); });
    Pattern call{.kind = Kind::kCall, .op = random_.Pick(ops)};
    Ints dims(theme_.type.shape.size());
    std::iota(dims.begin(), dims.end(), 0);
    random_.Shuffle(dims);
    for (const Param& param : graph_.ops()[call.op].params) {
      Pattern& child = call.children.emplace_back();
      if ((param.kind != Param::Kind::kTensor && param.kind != Param::Kind::kOperand) ||
          random_.Chance(0.3))
        continue;
      child = {.kind = Kind::kCall,
               .children = {{}, {.kind = Kind::kLiteral, .literal = dims}},
               .op = IdOf(Op::kPermute)};
    }
    return call;
  }

  std::optional<Arg> MakeCall(const Pattern& pattern, const Want& outer) {
    if (!pattern.op) return MakeCall(AnyPointwise(pattern), outer);
    const OpDef& def = graph_.ops()[pattern.op];
    const std::vector<std::optional<Arg>> before = bound_;
    for (int attempt = 0; attempt < kTriesPerCall && tries_++ < kTriesPerInstance;
         ++attempt, bound_ = before) {
      Args args;
      Want want;
      for (size_t i = 0; i == args.size() && i < def.params.size(); ++i) {
        want.kind = def.params[i].kind;
        want.param = &def.params[i];
        if (std::optional<Arg> arg = Make(pattern.children[i], want))
          args.push_back(*std::move(arg));
        if (want.subject == nullptr && !args.empty() && args.back().is_value())
          want.subject = &graph_.type(args.back().value());
      }
      if (args.size() < def.params.size()) continue;
      if (def.commutes != nullptr && args[0].is_value() && args[1].is_value() &&
          random_.Chance(0.3))
        std::swap(args[0], args[1]);
      const absl::StatusOr<NodeId> node = graph_.AddNode(pattern.op, std::move(args));
      const int result = std::max(pattern.result, 0);
      if (!node.ok() || result >= graph_.num_results(*node)) continue;
      if (outer.kind != Param::Kind::kTensors) return graph_.result(*node, result);
      std::vector<ValueId> all(graph_.num_results(*node));
      for (int i = 0; i < std::ssize(all); ++i) all[i] = graph_.result(*node, i);
      return all;
    }
    return std::nullopt;
  }

  // Reusing a number makes "these two bounds are equal" likely.
  Arg Number() {
    if (!last_number_.is_none() && random_.Chance(0.3)) return last_number_;
    return last_number_ = RandomNumber(mentions_, random_);
  }

  // Large elements overflow intermediates, which only an exact rule must reproduce.
  Arg Element() {
    return rule_.info.numerics == Numerics::kExact ? Number() : random_.Pick<Arg>({0.5, 1, 2});
  }

  Ints RelatedShape(const Ints& shape) {
    Ints related = shape;
    switch (shape.empty() ? random_.Between(0, 1) : random_.Between(0, 6)) {
      case 0: return {};
      case 1: return {1};
      case 2: return {shape.back()};
      case 3: return {shape[std::min<size_t>(1, shape.size() - 1)]};
      case 4: related.back() = 1; return related;
      case 5: related[0] = 1; return related;
      default: random_.Shuffle(related); return related;
    }
  }

  std::optional<Arg> Tensor(const Want& want, const std::string& name) {
    const TensorType& like = want.subject != nullptr ? *want.subject : theme_.type;
    TensorType type = theme_.strict ? theme_.type : random_.Chance(0.7) ? like : theme_.type;
    if (!theme_.strict && random_.Chance(0.2))
      type.dtype = random_.Chance(0.5) ? DType::kF32 : RandomDType(random_);
    if (!theme_.strict && want.subject != nullptr && random_.Chance(0.5))
      type.shape = RelatedShape(like.shape);
    if (want.param != nullptr && (want.param->name == "mask" || want.param->name == "condition"))
      type.dtype = DType::kBool;
    type = {want.dtype.value_or(type.dtype), want.shape.value_or(type.shape)};
    const absl::StatusOr<ValueId> value =
        !theme_.strict && random_.Chance(0.1)
            ? graph_.Add("builtin.full", {type.shape, Element(), type.dtype})
            : graph_.AddInput(Cat(name, "#", graph_.inputs().size()), type);
    return value.ok() ? std::optional<Arg>(*value) : std::nullopt;
  }

  // Lists are mostly dims or shapes of the first operand.
  Ints List(const Ints& shape) {
    const auto rank = std::ssize(shape);
    Ints dims(rank);
    std::iota(dims.begin(), dims.end(), 0);
    random_.Shuffle(dims);
    for (int64_t& dim : dims) dim -= random_.Chance(0.15) ? rank : 0;
    Ints sizes = shape;
    switch (random_.Between(0, 7)) {
      case 0: return {};
      case 1: dims.resize(random_.Between(0, rank)); return dims;
      case 2: return {shape.begin() + random_.Between(0, rank), shape.end()};
      case 3: return random_.Chance(0.5) ? Ints{Product(shape)} : Ints{-1, 1};
      case 4: sizes.insert(sizes.begin(), random_.Between(1, 2)); return sizes;
      case 5: random_.Shuffle(sizes); return sizes;
      default: return dims;
    }
  }

  std::optional<Arg> Fresh(const Want& want, const std::string& name) {
    if (want.param != nullptr && want.param->default_value && random_.Chance(0.3))
      return want.param->default_value;
    if (want.param != nullptr && want.param->optional && random_.Chance(0.2)) return Arg();
    const Ints& shape = (want.subject != nullptr ? *want.subject : theme_.type).shape;
    if (want.param != nullptr && want.param->name == "split_sizes" && !shape.empty()) {
      const int64_t whole = random_.Pick(shape);
      const int64_t first = random_.Between(0, whole);
      return whole <= kMaxRank && random_.Chance(0.4) ? Ints(whole, 1) : Ints{first, whole - first};
    }
    switch (want.kind) {
      case Param::Kind::kOperand:
        if (want.subject != nullptr && (theme_.strict || random_.Chance(0.5))) return Number();
        [[fallthrough]];
      case Param::Kind::kTensor: return Tensor(want, name);
      case Param::Kind::kTensors: {
        std::vector<ValueId> values;
        // The other pieces of a split, in any order.
        if (const NodeId last = graph_.last();
            last && GivesList(OpOf(graph_, last)) && random_.Chance(0.7)) {
          for (int i = 1; i < graph_.num_results(last); ++i)
            values.push_back(graph_.result(last, i));
          random_.Shuffle(values);
          return values;
        }
        for (int64_t count = random_.Between(1, 3); count > 0; --count) {
          if (const std::optional<Arg> item = Tensor({}, name)) values.push_back(item->value());
        }
        return values;
      }
      case Param::Kind::kScalar: return Number();
      case Param::Kind::kInt: return random_.Between(-std::ssize(shape), std::ssize(shape));
      case Param::Kind::kFloat: return random_.Pick({1e-5, 0.1, 0.3});
      case Param::Kind::kBool: return random_.Chance(0.5);
      case Param::Kind::kInts: return List(shape);
      case Param::Kind::kBools: return Ints{1, 1, 1};
      case Param::Kind::kDType:
        return random_.Chance(0.1) ? theme_.type.dtype : RandomDType(random_);
      case Param::Kind::kString: break;
    }
    return RandomString(mentions_, random_);
  }

  Graph graph_;
  const Rule& rule_;
  const Mentions& mentions_;
  const Theme& theme_;
  Random& random_;
  std::vector<std::optional<Arg>> bound_;
  Arg last_number_;
  int tries_ = 0;
};

}  // namespace

int HighestRank(const Mentions& mentions) { return std::clamp(mentions.rank + 2, 6, kMaxRank); }

// Square shapes hide no mistake behind a type error.
Theme RandomTheme(const Mentions& mentions, Random& random) {
  if (random.Chance(0.12)) {
    constexpr int64_t kLongDims = 7;
    Ints shape(random.Between(5, HighestRank(mentions)), 1);
    std::fill_n(shape.rbegin(), std::min(std::ssize(shape), kLongDims), 2);
    if (random.Chance(0.5)) random.Shuffle(shape);
    return {{RandomDType(random), shape}};
  }
  // Two draws in one call would come in an order that depends on the compiler.
  const int64_t side = random.Between(2, 3);
  Ints shape(random.Pick({0, 1, 2, 2, 2, 3, 3, 4}), side);
  for (const bool square = random.Chance(0.6); int64_t& size : shape)
    size = square ? size : random.Pick({1, 2, 3, 4, 5, 5, 0});
  return {{RandomDType(random), shape}};
}

DType RandomDType(Random& random) {
  using enum DType;
  if (random.Chance(0.5)) return random.Pick({kF32, kF32, kBF16, kF16, kF64});
  return random.Chance(0.4) ? random.Pick({kE4M3FN, kE5M2, kE4M3FNUZ, kE5M2FNUZ})
                            : random.Pick(AllDTypes()).dtype;
}

Arg RandomNumber(const Mentions& mentions, Random& random) {
  const double infinity = HUGE_VAL;
  if (std::optional<Arg> hint =
          Hint(mentions, [](const Arg& arg) { return arg.is_number(); }, random)) {
    const double number = hint->number();
    if (random.Chance(0.7)) return *hint;
    return random.Pick({number, -number, number + 1, number - 1, number * 1.25, number * 0.75});
  }
  return random.Pick<Arg>({0, 1, -1, 2, 3, 0.0, -0.0, 1.0, 0.5, -0.5, 0.1, 1.5, -2.0, 448.0, -448.0,
                           240.0, 57344.0, infinity, -infinity});
}

Arg RandomString(const Mentions& mentions, Random& random) {
  const auto is_string = [](const Arg& arg) { return arg.kind() == Arg::Kind::kString; };
  if (std::optional<Arg> hint = Hint(mentions, is_string, random)) return *hint;
  return random.Pick<Arg>({"none", "tanh"});
}

std::optional<Graph> MakeInstance(const Registry& registry, const Rule& rule,
                                  const Mentions& mentions, const Theme& theme, Random& random) {
  return Maker(registry, rule, mentions, theme, random).Run();
}

}  // namespace graphopt
