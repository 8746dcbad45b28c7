// Finds patterns that can never match, because a part asks for one kind of argument where there is
// always another.
#include <algorithm>
#include <array>
#include <utility>

#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/signature.h"
#include "patterns/src/language/analysis.h"

namespace graphopt {
namespace {

// A set of these, in the order of kWords.
using Kinds = unsigned;
constexpr Kinds kATensor = 1;
constexpr Kinds kANumber = 2;
constexpr Kinds kADType = 4;
constexpr Kinds kAString = 8;
constexpr Kinds kSomeInts = 16;
constexpr Kinds kSomeTensors = 32;
constexpr Kinds kNothing = 64;
constexpr Kinds kAnything = 127;

std::string Words(Kinds kinds) {
  constexpr auto kWords =
      std::to_array<std::string_view>({"a tensor", "a number", "a dtype", "a string",
                                       "a list of integers", "a list of tensors", "None"});
  std::vector<std::string_view> words;
  for (size_t i = 0; i < kWords.size(); ++i) {
    if ((kinds >> i & 1) != 0) words.push_back(kWords[i]);
  }
  return Join(words, " or ");
}

Kinds KindsOf(const Param& param) {
  // Indexed by Param::Kind.
  constexpr std::array kOfParam = {kATensor, kSomeTensors, kATensor | kANumber, kANumber,  kANumber,
                                   kANumber, kANumber,     kSomeInts,           kSomeInts, kADType,
                                   kAString};
  return kOfParam[static_cast<size_t>(param.kind)] | (param.optional ? kNothing : 0);
}

Kinds KindsOf(const Arg& constant) {
  // Indexed by Arg::Kind.
  constexpr std::array kOfArg = {kNothing, kATensor,  kANumber, kANumber,    kANumber,
                                 kADType,  kSomeInts, kAString, kSomeTensors};
  return kOfArg[static_cast<size_t>(constant.kind())];
}

// As far as the op alone tells.
int64_t MostResults(const OpTable& ops, OpId op) {
  const OpDef& def = ops[op];
  if (def.pointwise || (IsView(OpOf(op)) && !GivesList(OpOf(op)))) return 1;
  const Declaration* declaration = DeclarationOf(def);
  if (declaration == nullptr) return INT64_MAX;
  const auto is_list = [&](int position) {
    return def.params[position].kind == Param::Kind::kTensors;
  };
  if (std::ranges::count(declaration->results, Declaration::Result::kTensor) !=
          std::ssize(declaration->results) ||
      std::ranges::any_of(declaration->written, is_list))
    return INT64_MAX;
  return std::ssize(declaration->results) + std::ssize(declaration->written);
}

class KindChecker {
 public:
  KindChecker(const Rule& rule, const OpTable& ops)
      : rule_(rule), ops_(ops), names_(rule.names.size(), kAnything) {}

  absl::Status CheckRoot(Root& root) {
    const bool of_siblings = root.pattern.kind == Pattern::Kind::kEach;
    const Pattern* top = nullptr;
    ForEachTopCall(root.pattern, [&](const Pattern& call) { top = &call; });
    const Spot spot{top, nullptr};
    GO_RETURN_IF_ERROR(Check(root.pattern, of_siblings ? kSomeTensors : kATensor, spot).status());
    const auto is_tensor = [&](int slot) { return (names_[slot] & kATensor) != 0; };
    if (of_siblings && std::ranges::none_of(root.links, is_tensor))
      return Never(spot, "siblings must share a tensor, whose name does not follow 'for'");
    return absl::OkStatus();
  }

 private:
  // The nearest call around a pattern, and the parameter that it is in.
  struct Spot {
    const Pattern* call;
    const Param* param;
    bool is_part = false;  // of the argument, such as an item or its dtype
  };

  template <typename... Parts>
  absl::Status Never(const Spot& spot, const Parts&... why) const {
    return Invalid(rule_.file_name, ":", spot.call->line, ":", spot.call->column, ": ",
                   spot.param == nullptr
                       ? "this"
                       : Cat("'", spot.param->name, "' of ", ops_[spot.call->op].short_name),
                   " can never match: ", why...);
  }

  absl::StatusOr<Kinds> Narrow(Kinds possible, Kinds wanted, const Spot& spot,
                               std::string_view what = "the pattern asks for") const {
    if ((possible & wanted) != 0) return possible & wanted;
    return Never(spot, "expected ", Words(possible), ", but ", what, " ", Words(wanted));
  }

  // Gives those of the `possible` kinds that the pattern may match.
  absl::StatusOr<Kinds> Check(Pattern& pattern, Kinds possible, const Spot& spot) {
    using enum Pattern::Kind;
    const Spot part{spot.call, spot.param, true};
    switch (pattern.kind) {
      case kAny: return possible;
      case kName:
        if ((possible & names_[pattern.slot]) != 0) return names_[pattern.slot] &= possible;
        return Narrow(possible, names_[pattern.slot], spot,
                      Cat("'", rule_.names[pattern.slot], "' is"));
      case kLiteral:
        if (spot.param != nullptr && !spot.is_part)
          Coerce(*spot.param, pattern.literal).IgnoreError();
        return Narrow(possible, KindsOf(pattern.literal), spot);
      case kCall: return CheckCallPattern(pattern, possible, spot);
      case kAll: return CheckAll(pattern, possible, spot);
      case kEither: return CheckEither(pattern, possible, spot);
      case kDType:
      case kShape:
        GO_RETURN_IF_ERROR(
            Check(pattern.children[0], pattern.kind == kDType ? kADType : kSomeInts, part)
                .status());
        return Narrow(possible, kATensor, spot);
      case kList: return CheckList(pattern, possible, part);
      case kRest:
      case kViews: return Check(pattern.children[0], possible, spot);
      case kEach: return CheckEach(pattern, possible, part);
    }
    return possible;
  }

  absl::StatusOr<Kinds> CheckCallPattern(Pattern& call, Kinds possible, const Spot& spot) {
    if (call.op && call.result >= MostResults(ops_, call.op)) {
      return Never({&call, nullptr}, "it asks for result ", call.result, ", but the last of ",
                   ops_[call.op].short_name, " is ", MostResults(ops_, call.op) - 1);
    }
    for (size_t i = 0; i < call.children.size(); ++i) {
      const Param& param = ops_[call.op].params[i];
      // The first two may be swapped.
      const bool swaps = i < 2 && ops_[call.op].commutes != nullptr;
      const Kinds kinds = KindsOf(param) | (swaps ? KindsOf(ops_[call.op].params[1 - i]) : 0);
      GO_RETURN_IF_ERROR(Check(call.children[i], kinds, {&call, &param}).status());
    }
    return Narrow(possible, call.result < 0 ? kATensor | kSomeTensors : kATensor, spot);
  }

  absl::StatusOr<Kinds> CheckAll(Pattern& all, Kinds possible, const Spot& spot) {
    for (Pattern& child : all.children) {
      GO_ASSIGN_OR_RETURN(possible, Check(child, possible, spot));
    }
    for (const Pattern& name : all.children) {
      if (name.kind != Pattern::Kind::kName) continue;
      names_[name.slot] &= possible;
      if (all.children[0].kind == Pattern::Kind::kCall && AlwaysBinds(all.children[0], name.slot))
        return Never(spot, "'", rule_.names[name.slot], "' would be computed from itself");
    }
    return possible;
  }

  // One alternative that can match is enough, and none says anything about a name.
  absl::StatusOr<Kinds> CheckEither(Pattern& either, Kinds possible, const Spot& spot) {
    const std::vector<Kinds> before = names_;
    Kinds matched = 0;
    absl::Status first_fault;
    for (Pattern& child : either.children) {
      const absl::StatusOr<Kinds> kinds = Check(child, possible, spot);
      matched |= kinds.value_or(0);
      first_fault.Update(kinds.status());
      names_ = before;
    }
    return matched != 0 ? absl::StatusOr<Kinds>(matched) : first_fault;
  }

  absl::StatusOr<Kinds> CheckList(Pattern& list, Kinds possible, const Spot& spot) {
    GO_ASSIGN_OR_RETURN(possible, Narrow(possible, kSomeInts | kSomeTensors, spot));
    const Kinds items = ((possible & kSomeInts) != 0 ? kANumber : 0) |
                        ((possible & kSomeTensors) != 0 ? kATensor : 0);
    for (Pattern& child : list.children)
      GO_RETURN_IF_ERROR(
          Check(child, child.kind == Pattern::Kind::kRest ? possible : items, spot).status());
    return possible;
  }

  absl::StatusOr<Kinds> CheckEach(Pattern& each, Kinds possible, const Spot& spot) {
    GO_RETURN_IF_ERROR(Check(each.children[0], kATensor, spot).status());
    for (size_t i = 1; i < each.children.size(); i += 2) {
      if (each.children[i + 1].kind == Pattern::Kind::kAny) continue;
      GO_RETURN_IF_ERROR(Check(each.children[i], kATensor | kANumber, spot).status());
      GO_RETURN_IF_ERROR(Check(each.children[i + 1], kSomeInts | kSomeTensors, spot).status());
    }
    return Narrow(possible, kSomeTensors, spot);
  }

  const Rule& rule_;
  const OpTable& ops_;
  std::vector<Kinds> names_;  // by slot: what it may be in every match
};

}  // namespace

absl::Status CheckKinds(Rule& rule, const OpTable& ops) {
  KindChecker checker(rule, ops);
  for (Root& root : rule.roots) GO_RETURN_IF_ERROR(checker.CheckRoot(root));
  return absl::OkStatus();
}

}  // namespace graphopt
