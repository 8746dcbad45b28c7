// The _foreach ops. A call on lists is the op of the same name on each item in turn.
#include <algorithm>
#include <array>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/import/importer.h"
#include "ir/internal/ops/signature.h"

namespace graphopt {
namespace {

// The items of each argument that is a list, by its name.
using ListItems = std::map<std::string, std::vector<Arg>, std::less<>>;

ListItems ItemsOfLists(const RecordedCall& call) {
  ListItems lists;
  for (const auto& [name, arg] : call.args) {
    if (const size_t dot = name.find('.'); dot != std::string::npos) {
      lists[name.substr(0, dot)].push_back(arg);
    } else if (arg.kind() == Arg::Kind::kValues) {
      lists[name].assign(arg.values().begin(), arg.values().end());
    } else if (arg.kind() == Arg::Kind::kInts) {
      lists[name].assign(arg.ints().begin(), arg.ints().end());
    }
  }
  return lists;
}

// The op's own name for an argument. One that it lacks stands for the first that is not given.
std::string ItemParam(const OpDef& def, const RecordedCall& call, const std::string& name,
                      const std::vector<NamedArg>& taken) {
  if (FindRecordedParam(def, name, INT32_MAX) != -1) return name;
  for (const Param& param : def.params) {
    if (std::ranges::count(call.args, param.name, &NamedArg::name) == 0 &&
        std::ranges::count(taken, param.name, &NamedArg::name) == 0)
      return param.name;
  }
  return name;
}

}  // namespace

std::optional<Spelling> Importer::FindListSpelling(std::string_view target) {
  constexpr std::string_view kPrefix = "torch.ops.aten._foreach_";
  if (!target.starts_with(kPrefix) || target.ends_with("out")) return std::nullopt;
  std::string_view name = target.substr(kPrefix.size());
  name = name.substr(0, name.find('.'));
  const bool in_place = name.ends_with('_');
  if (in_place) name.remove_suffix(1);
  using Pair = std::pair<std::string_view, std::string_view>;
  constexpr auto kOthers = std::to_array<Pair>({{"norm", "linalg_vector_norm"},
                                                {"powsum", "linalg__powsum"},
                                                {"maximum", "clamp_min"},
                                                {"minimum", "clamp_max"}});
  if (const auto* other = std::ranges::find(kOthers, name, &Pair::first); other != kOthers.end())
    name = other->second;
  std::optional<Spelling> spelling =
      FindSpelling(*OpTable::Builtin(), Cat("torch.ops.aten.", name));
  if (!spelling || (IsView(OpOf(spelling->op)) && spelling->aliasing != Spelling::Aliasing::kNever))
    return std::nullopt;
  spelling->in_place = in_place;
  return spelling;
}

absl::StatusOr<std::vector<RecordedCall>> Importer::CallsOnItems(const Spelling& spelling,
                                                                 const RecordedCall& call) const {
  const ListItems lists = ItemsOfLists(call);
  if (lists.empty()) return Invalid("expected a list of tensors");
  const size_t count = lists.begin()->second.size();
  for (const auto& [name, items] : lists) {
    if (items.size() != count)
      return Invalid("expected ", count, " items in '", name, "', found ", items.size());
  }
  const bool gives = call.has_result() || !spelling.in_place;
  if (gives && (call.results.size() != count || std::ranges::count(call.results, ValueId{}) > 0))
    return Invalid("expected ", count, " results");

  std::vector<NamedArg> shared;
  std::vector<const std::vector<Arg>*> items;
  for (const auto& [name, arg] : call.args) {
    if (name.find('.') != std::string::npos) continue;
    const auto list = lists.find(name);
    items.push_back(list == lists.end() ? nullptr : &list->second);
    shared.push_back({ItemParam(graph_.ops()[spelling.op], call, name, shared),
                      list == lists.end() ? arg : Arg()});
  }
  std::vector<RecordedCall> calls(count, {call.target, shared, 0, {}, ""});
  for (size_t i = 0; i < count; ++i) {
    if (gives) calls[i].results = {call.results[i]};
    for (size_t k = 0; k < items.size(); ++k) {
      if (items[k] == nullptr) continue;
      Arg& item = calls[i].args[k].arg = (*items[k])[i];
      // A list of bools is recorded as integers, which would promote a tensor of bools.
      const Arg typed = gives ? call.results[i] : calls[i].args[0].arg;
      if ((item == 0 || item == 1) && typed.is_value() &&
          recorded(typed.value()).dtype == DType::kBool)
        item = item == 1;
    }
  }
  return calls;
}

// addcmul or addcdiv, with element `index` of a tensor for its number.
absl::StatusOr<NodeId> Importer::AddScaledByElement(OpId op, const Args& tensors, int64_t index) {
  GO_ASSIGN_OR_RETURN(Args args, ReadAll(tensors));
  const Arg factors = std::exchange(args[3], 1);
  GO_ASSIGN_OR_RETURN(const ResultTypes types, CheckCall(graph_, graph_.ops()[op], args));
  GO_ASSIGN_OR_RETURN(args[3], graph_.Add("builtin.select", {factors, 0, index}));
  for (Arg& arg : args) {
    GO_ASSIGN_OR_RETURN(arg, graph_.Add("builtin.cast", {arg, ComputeDType(types[0].dtype)}));
  }
  GO_ASSIGN_OR_RETURN(args[1], graph_.Add("builtin.mul", {args[1], std::exchange(args[3], 1)}));
  GO_ASSIGN_OR_RETURN(const NodeId wide, graph_.AddNode(op, std::move(args)));
  return graph_.AddNode(IdOf(Op::kCast), {graph_.result(wide), types[0].dtype});
}

absl::StatusOr<std::string> Importer::TryListCall(const Spelling& spelling,
                                                  const RecordedCall& call) {
  GO_ASSIGN_OR_RETURN(const std::vector<RecordedCall> calls, CallsOnItems(spelling, call));
  const Arg* factors = call.Find("scalars");
  std::vector<Args> tensors(calls.size());
  const auto add_node = [&](size_t i) -> absl::StatusOr<NodeId> {
    GO_ASSIGN_OR_RETURN(tensors[i], Bind(spelling, calls[i]));
    if (factors != nullptr && factors->is_value() && tensors[i].size() == 4)
      return AddScaledByElement(spelling.op, tensors[i], static_cast<int64_t>(i));
    return AddNodeFor(spelling, calls[i], tensors[i]);
  };
  // Nothing is written until every item is known to be supported.
  std::vector<NodeId> nodes(calls.size());
  for (size_t i = 0; i < calls.size(); ++i) {
    const absl::StatusOr<NodeId> node = add_node(i);
    if (absl::IsUnimplemented(node.status())) return Cat(node.status().message());
    GO_ASSIGN_OR_RETURN(nodes[i], node);
  }
  std::set<Purifier::TensorId> written;
  const auto is_stale = [&](const Arg& arg) {
    if (!arg.is_value()) return false;
    const Purifier::TensorId storage = StorageOf(arg.value());
    return written.contains(storage) || (!written.empty() && may_be_.contains(storage));
  };
  for (size_t i = 0; i < calls.size(); ++i) {
    if (!spelling.in_place) {
      GO_RETURN_IF_ERROR(DefineResults(spelling, calls[i], nodes[i], {}));
      continue;
    }
    if (!tensors[i][0].is_value()) return Invalid("an in-place op takes tensors");
    // An item sees what the items before it wrote.
    if (std::ranges::any_of(tensors[i], is_stale)) {
      GO_ASSIGN_OR_RETURN(nodes[i], add_node(i));
    }
    const ValueId self = tensors[i][0].value();
    GO_RETURN_IF_ERROR(Write(self, graph_.result(nodes[i])));
    written.insert(StorageOf(self));
    if (calls[i].has_result())
      GO_RETURN_IF_ERROR(Define(calls[i].results[0], tensors_[self.index].id));
  }
  return "";
}

}  // namespace graphopt
