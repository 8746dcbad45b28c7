// From a pattern to the most general graph that matches it.
#include <algorithm>

#include "ir/internal/support/status.h"
#include "runtime/src/check/checker.h"
#include "runtime/src/prove/execution/execution.h"
#include "runtime/src/prove/terms/machine.h"

namespace graphopt::prove {
namespace {

using Form = Pattern::Kind;

// Whether the pattern says how its tensor is computed.
bool HasCall(const Pattern& pattern) {
  return pattern.kind == Form::kCall || pattern.kind == Form::kViews ||
         std::ranges::any_of(pattern.children, HasCall);
}

// Of the parts of a kAll, the one that is made. The others only constrain it.
const Pattern& Subject(const Pattern& all) {
  const auto found = std::ranges::find_if(all.children, HasCall);
  return found != all.children.end() ? *found : all.children[0];
}

const Pattern& Alternative(const Pattern& either, int place) {
  return either
      .children[Choose(Current().Place(place, &either), static_cast<int>(either.children.size()))];
}

Param Taking(Param::Kind kind) { return {"", kind, false, std::nullopt}; }

// A pattern compares numbers by their bits, whatever their kinds.
Term Matches(const Object& a, const Object& b, int place) {
  const bool floats = a.is(Object::Kind::kNumber) || b.is(Object::Kind::kNumber);
  if (Current().real || !floats || !a.is_number() || !b.is_number()) return Equals(a, b, place);
  return Compare(Comparison::kIdentical, a.AsNumber().term, b.AsNumber().term);
}

bool Holds(Term condition, bool assuming) {
  if (assuming) Require(condition);
  return assuming || Decide(condition);
}

}  // namespace

Arrays Execution::MakeRoots() {
  const Scoped in_pattern(Current().in_pattern, true);
  Arrays all;
  for (const Root& root : rule_.roots) {
    const Arrays results = MakeRoot(root.pattern, root.result, place_);
    all.insert(all.end(), results.begin(), results.end());
  }
  return all;
}

Arrays Execution::MakeRoot(const Pattern& pattern, int result, int place) {
  const Object made = Make(
      pattern, Taking(pattern.kind == Form::kEach ? Param::Kind::kTensors : Param::Kind::kTensor),
      place);
  Arrays results;
  for (const Array& first : made.arrays) {
    const Application& call = *first->source;
    if (call.op && DefinesOp(registry_, rule_, call.op))
      throw OutOfReach{
          Cat("it is the only definition of ", (*registry_.ops())[call.op].short_name)};
    const Arrays all =
        result >= 0 || !call.op ? Arrays{first} : Call(call.op, call.args, call.place);
    results.push_back(first);
    results.insert(results.end(), all.begin() + 1, all.end());
  }
  return results;
}

Object Execution::Make(const Pattern& pattern, const Param& param, int place) {
  const int own = Current().Place(place, &pattern);
  const bool takes_numbers =
      param.kind == Param::Kind::kOperand || param.kind == Param::Kind::kScalar;
  const auto matching = [&](const Object& object) {
    return takes_numbers && object.is_number() ? OfAnyKind(object, own) : object;
  };
  switch (pattern.kind) {
    case Form::kLiteral: return matching(Object::Of(pattern.literal));
    case Form::kName:
      if (frame_[pattern.slot]) return matching(*frame_[pattern.slot]);
      return *(frame_[pattern.slot] = Unknown(param, Current().Place(place, &rule_, pattern.slot),
                                              rule_.names[pattern.slot]));
    case Form::kEither: return Make(Alternative(pattern, place), param, place);
    case Form::kAll: {
      const Pattern& subject = Subject(pattern);
      const bool typed = std::ranges::count(pattern.children, Form::kDType, &Pattern::kind) > 0;
      Object made = subject.kind == Form::kAny && !typed
                        ? Unknown(param, own, "arg")
                        : Make(subject, typed ? Taking(Param::Kind::kTensor) : param, place);
      for (const Pattern& part : pattern.children) {
        if (&part != &subject) Fits(part, made, true, place);
      }
      return made;
    }
    case Form::kCall: {
      const Arrays results = MakeCall(pattern, place);
      if (param.kind == Param::Kind::kTensors && pattern.result < 0) return Object::Of(results);
      if (std::max(pattern.result, 0) >= std::ssize(results)) throw Impossible{};
      return Object::Of(results[std::max(pattern.result, 0)]);
    }
    case Form::kList: return MakeList(pattern, param, place);
    case Form::kEach: return MakeEach(pattern, place);
    case Form::kViews: throw OutOfReach{"views() matches any number of ops"};
    default: return Unknown(param, own, "");
  }
}

Object Execution::MakeList(const Pattern& list, const Param& param, int place) {
  const bool tensors = param.kind == Param::Kind::kTensors;
  Terms integers;
  Arrays arrays;
  for (const Pattern& item : list.children) {
    const bool is_rest = item.kind == Form::kRest;
    const Object made =
        is_rest ? Make(item.children[0], Taking(tensors ? param.kind : Param::Kind::kInts), place)
                : Make(item, Taking(tensors ? Param::Kind::kTensor : Param::Kind::kInt), place);
    if (tensors) {
      const Arrays& more =
          is_rest ? made.As(Object::Kind::kArrays).arrays : made.As(Object::Kind::kArray).arrays;
      arrays.insert(arrays.end(), more.begin(), more.end());
    } else {
      const Terms more = is_rest ? made.items() : Terms{made.integer()};
      integers.insert(integers.end(), more.begin(), more.end());
    }
  }
  return tensors ? Object::Of(std::move(arrays)) : Object::Of(Shape::Of(integers));
}

Object Execution::MakeEach(const Pattern& each, int place) {
  Current().reach.met_lists = true;
  const int own = Current().Place(place, &each);
  Arrays items;
  std::vector<Objects> lists(each.children.size());
  for (int count = 1 + Choose(own, Current().reach.items); count > 0; --count) {
    items.push_back(
        Make(each.children[0], Taking(Param::Kind::kTensor), Current().Place(own, &each, count))
            .array());
    for (size_t i = 1; i < each.children.size(); i += 2)
      lists[i].push_back(
          std::exchange(frame_[each.children[i].slot], std::nullopt).value_or(Object()));
  }
  for (size_t i = 1; i < each.children.size(); i += 2) {
    if (each.children[i + 1].kind == Form::kAny) continue;
    Object list = lists[i][0].is_array() ? Object::Of(Arrays{}) : Object::Of(Shape::Of({}));
    for (const Object& item : lists[i]) {
      if (list.is(Object::Kind::kArrays) ? !item.is_array() : !item.is(Object::Kind::kInt))
        throw OutOfReach{"a name after 'for' may be neither a tensor nor an integer"};
      item.is_array() ? list.arrays.push_back(item.array()) : list.ints.sizes.push_back(item.term);
    }
    list.ints = Shape::Of(list.ints.sizes);
    Fits(each.children[i + 1], list, true, place);
  }
  return Object::Of(std::move(items));
}

Arrays Execution::MakeCall(const Pattern& call, int place) {
  const int own = Current().Place(place, &call);
  if (call.any_op) throw OutOfReach{"any_op() matches ops that the prover does not know"};
  if (!call.op) {
    const auto any =
        std::make_shared<const Application>(Application{{}, UnknownOperands(own), own});
    return ResultsOf({AnyPointwise(own, any->args)}, any);
  }
  const OpDef& def = (*registry_.ops())[call.op];
  Objects args;
  for (size_t i = 0; i < def.params.size(); ++i)
    args.push_back(Make(call.children[i], def.params[i], place));
  return Call(call.op, std::move(args), own);
}

bool Execution::Fits(const Pattern& pattern, const Object& object, bool assuming, int place) {
  const int own = Current().Place(place, &pattern);
  const auto fits = [&](const Pattern& part, const Object& what) {
    return Fits(part, what, assuming, place);
  };
  switch (pattern.kind) {
    case Form::kAny: return true;
    case Form::kLiteral: return Holds(Matches(Object::Of(pattern.literal), object, own), assuming);
    case Form::kName:
      if (frame_[pattern.slot]) return Holds(Matches(*frame_[pattern.slot], object, own), assuming);
      frame_[pattern.slot] = object;
      return true;
    case Form::kAll:
      return std::ranges::all_of(pattern.children,
                                 [&](const Pattern& part) { return fits(part, object); });
    case Form::kEither:
      if (assuming && std::ranges::all_of(pattern.children, [](const Pattern& one) {
            return one.kind == Form::kLiteral;
          })) {
        Terms any;
        for (const Pattern& one : pattern.children)
          any.push_back(Matches(Object::Of(one.literal), object, own));
        return Holds(Or(any), true);
      }
      if (assuming) return fits(Alternative(pattern, place), object);
      return std::ranges::any_of(pattern.children, [&](const Pattern& one) {
        const Frame before = frame_;
        if (fits(one, object)) return true;
        frame_ = before;
        return false;
      });
    case Form::kDType:
    case Form::kShape:
      if (!object.is_array()) return Holds(Bool(false), assuming);
      if (pattern.kind == Form::kDType)
        return fits(pattern.children[0], Object::Of(object.array()->dtype));
      if (!object.array()->shape.rank)
        throw OutOfReach{"a lowering rule looks at the shape of its result"};
      return fits(pattern.children[0], Object::Of(object.array()->shape));
    case Form::kList: return FitsList(pattern, object, assuming, place);
    case Form::kCall:
      // Only the call that is being lowered is known for certain.
      if (assuming || !object.is_array() || object.array()->shape.rank) break;
      if (object.array()->source->op != pattern.op) return false;
      for (size_t i = 0; i < pattern.children.size(); ++i) {
        if (!fits(pattern.children[i], object.array()->source->args[i])) return false;
      }
      return true;
    default: break;
  }
  throw OutOfReach{"two parts of a pattern say how one tensor is computed"};
}

bool Execution::FitsList(const Pattern& list, const Object& object, bool assuming, int place) {
  if (!object.is(Object::Kind::kInts)) throw OutOfReach{"two parts of a pattern describe one list"};
  const auto rest = std::ranges::find(list.children, Form::kRest, &Pattern::kind);
  const bool is_open = rest != list.children.end();
  const int fixed = static_cast<int>(list.children.size()) - (is_open ? 1 : 0);
  const Shape& all = object.ints;
  if (!Holds(is_open ? AtMost(fixed, all.rank) : Equal(all.rank, fixed), assuming)) return false;
  // The last items are known whatever the length.
  const bool needs_length =
      is_open && (rest != list.children.begin() || rest->children[0].kind != Form::kAny);
  const Terms items = needs_length ? all.Items() : Terms{};
  for (auto item = list.children.begin(); item != list.children.end(); ++item) {
    const auto after = list.children.end() - item - 1;
    const auto before = item - list.children.begin();
    if (item == rest && !needs_length) continue;
    const bool fits =
        item == rest
            ? Fits(item->children[0],
                   Object::Of(Shape::Of({items.begin() + before, items.end() - after})), assuming,
                   place)
            : Fits(*item, Object::Of(is_open && item < rest ? items[before] : all.FromEnd(after)),
                   assuming, place);
    if (!fits) return false;
  }
  return true;
}

}  // namespace graphopt::prove
