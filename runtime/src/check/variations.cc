#include "runtime/src/check/variations.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <set>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/signature.h"
#include "runtime/src/check/instances.h"

namespace graphopt {
namespace {

// How a copy differs. Arguments still name the values of the original.
struct Changes {
  std::function<void(ValueId, TensorType&)> input = [](ValueId, TensorType&) {};
  std::function<void(NodeId, Args&)> node = [](NodeId, Args&) {};
  // Where an operand gains a dim in front, the size of that dim.
  std::optional<int64_t> new_dim = {};
};

// Keeps the meaning of a call whose first operand has one more dim in front.
void MakeRoomForDim(const OpDef& def, int64_t size, Args& args) {
  const auto shifted = [](int64_t dim) { return dim < 0 ? dim : dim + 1; };
  for (size_t i = 0; i < args.size(); ++i) {
    const Param& param = def.params[i];
    if (args[i].kind() == Arg::Kind::kInt && NamesDims(param)) args[i] = shifted(args[i].integer());
    if (args[i].kind() != Arg::Kind::kInts) continue;
    Ints items = args[i].ints();
    if (NamesDims(param)) std::ranges::transform(items, items.begin(), shifted);
    if (NamesShape(param)) items.insert(items.begin(), size);
    if (def.short_name == "permute") items.insert(items.begin(), 0);
    args[i] = items;
  }
}

std::optional<Graph> Copied(const Graph& graph, const Changes& changes) {
  Graph copy(graph.shared_ops());
  std::vector<ValueId> moved(graph.value_id_limit());
  std::multiset<std::string> names;
  for (Input input : graph.inputs()) {
    if (!input.value || graph.num_uses(input.value) == 0) continue;
    const ValueId old = input.value;
    TensorType type = graph.type(old);
    if (!input.data) changes.input(old, type);
    const std::string stem = input.name.substr(0, input.name.rfind('#'));
    input.name = names.contains(stem) ? Cat(stem, "_", names.count(stem)) : stem;
    input.strides = {};
    names.insert(stem);
    const absl::StatusOr<ValueId> value = copy.AddInput(std::move(input), type);
    if (!value.ok()) return std::nullopt;
    moved[old.index] = *value;
  }
  for (const NodeId node : graph.nodes()) {
    Args args = graph.args(node);
    changes.node(node, args);
    if (changes.new_dim && graph.num_operands(node) > 0) {
      const ValueId first = graph.operand(node, 0);
      if (moved[first.index] && copy.type(moved[first.index]).rank() > graph.type(first).rank())
        MakeRoomForDim(graph.op_def(node), *changes.new_dim, args);
    }
    for (Arg& arg : args) {
      arg = *MapValues(
          arg, [&](ValueId value) -> absl::StatusOr<ValueId> { return moved[value.index]; });
    }
    const absl::StatusOr<NodeId> added = copy.AddNode(graph.op(node), std::move(args));
    if (!added.ok()) return std::nullopt;
    for (int i = 0; i < std::min(graph.num_results(node), copy.num_results(*added)); ++i)
      moved[graph.result(node, i).index] = copy.result(*added, i);
  }
  for (const Output& output : graph.outputs()) {
    if (!output.arg.is_value()) continue;
    if (!moved[output.arg.value().index]) return std::nullopt;
    copy.AddOutput({moved[output.arg.value().index]});
  }
  return copy;
}

ValueId AnyInput(const Graph& graph, Random& random) {
  return graph.inputs().empty() ? ValueId{} : random.Pick(graph.inputs()).value;
}

std::optional<Graph> Retyped(const Graph& graph, Random& random) {
  const ValueId one = {static_cast<uint32_t>(random.Between(0, graph.value_id_limit() - 1))};
  const DType from = graph.type(one).dtype;
  const DType to = RandomDType(random);
  const bool all = random.Chance(0.7);
  return Copied(graph, {[&](ValueId value, TensorType& type) {
                          if (type.dtype == from && (all || value == one)) type.dtype = to;
                        },
                        [&](NodeId node, Args& args) {
                          if (all || graph.producer(one) == node)
                            std::ranges::replace(args, from, to);
                        }});
}

// One input broadcasts, or no longer does.
std::optional<Graph> Rebroadcast(const Graph& graph, Random& random) {
  const ValueId one = AnyInput(graph, random);
  const ValueId other = AnyInput(graph, random);
  return Copied(graph, {[&](ValueId value, TensorType& type) {
                  if (value != one) return;
                  if (type.rank() == 0 || random.Chance(0.3)) {
                    type.shape = other ? graph.type(other).shape : Ints{1};
                  } else if (random.Chance(0.5)) {
                    type.shape.erase(type.shape.begin());
                  } else {
                    type.shape[random.Between(0, type.rank() - 1)] = 1;
                  }
                }});
}

Arg VariedArgument(const Graph& graph, NodeId node, int index, const Mentions& mentions,
                   Random& random) {
  const Param& param = graph.op_def(node).params[index];
  Arg arg = graph.arg(node, index);
  const int rank = graph.num_operands(node) > 0 ? graph.type(graph.operand(node, 0)).rank() : 1;
  const auto integer = [&](int64_t old) {
    if (NamesDims(param)) return random.Between(-rank, rank);
    return random.Chance(0.3) && !mentions.sizes.empty() ? random.Pick(mentions.sizes)
                                                         : old / 2 * 2 + random.Between(-2, 1);
  };
  if (param.default_value && arg != *param.default_value && random.Chance(0.15))
    return *param.default_value;
  if (arg.is_value()) {
    const ValueId other = {static_cast<uint32_t>(random.Between(0, graph.result(node).index - 1))};
    return graph.type(other) == graph.type(arg.value()) ? other : arg;
  }
  switch (param.kind) {
    case Param::Kind::kBool: return !arg.is_number() || !arg.flag();
    case Param::Kind::kDType: return RandomDType(random);
    case Param::Kind::kString: return RandomString(mentions, random);
    case Param::Kind::kInt: return integer(arg.is_none() ? 0 : arg.integer() % (1 << 30));
    case Param::Kind::kFloat: return random.Pick({1e-12, 1e-6, 1e-5, 0.1, 0.3, 1.0});
    case Param::Kind::kOperand:
    case Param::Kind::kScalar:
      // A pattern's 1 matches 1.0 too.
      if (arg.kind() == Arg::Kind::kInt && random.Chance(0.3)) return arg.number();
      return RandomNumber(mentions, random);
    default: break;
  }
  const auto shuffled = [&](auto items) -> Arg {
    random.Shuffle(items);
    if (!items.empty() && random.Chance(0.2)) items.pop_back();
    return items;
  };
  if (arg.kind() == Arg::Kind::kValues) return shuffled(arg.values());
  if (arg.kind() != Arg::Kind::kInts || arg.ints().empty()) return arg;
  if (random.Chance(0.5)) return shuffled(arg.ints());
  Ints items = arg.ints();
  int64_t& item = items[random.Between(0, std::ssize(items) - 1)];
  item = integer(item % (1 << 30));
  return items;
}

std::optional<Graph> WithOtherArgument(const Graph& graph, const Mentions& mentions,
                                       Random& random) {
  const NodeId chosen = random.Pick(graph.nodes());
  const int count = std::ssize(graph.op_def(chosen).params);
  if (count == 0 || graph.num_results(chosen) == 0) return std::nullopt;
  const int index = random.Between(0, count - 1);
  const Arg from = graph.arg(chosen, index);
  const Arg to = VariedArgument(graph, chosen, index, mentions, random);
  // A rule may need a constant to be the same in several places.
  const bool everywhere = !from.is_value() && !from.is_none() && random.Chance(0.4);
  const bool swaps = from.is_value() && count > 1 && random.Chance(0.4);
  return Copied(graph, {.node = [&](NodeId node, Args& args) {
                  if (everywhere) std::ranges::replace(args, from, to);
                  if (node != chosen) return;
                  swaps ? std::swap(args[index], args[(index + 1) % count])
                        : void(args[index] = to);
                }});
}

}  // namespace

std::optional<Graph> Resized(const Graph& graph, int64_t size, Random& random) {
  const ValueId one = AnyInput(graph, random);
  if (!one || graph.type(one).rank() == 0) return std::nullopt;
  const Ints& shape = graph.type(one).shape;
  const int64_t from_end = random.Between(1, std::ssize(shape));
  const int64_t old = shape[shape.size() - from_end];
  // Scaling its multiples keeps the shapes that a reshape or a split derives from it.
  const bool one_dim = random.Chance(0.5) || old < 2;
  const bool multiples = !one_dim && random.Chance(0.5);
  const auto resized = [&](int64_t n) {
    return n == old                                              ? size
           : multiples && n > 0 && n < INT32_MAX && n % old == 0 ? n / old * size
                                                                 : n;
  };
  const auto resize = [&](Ints& sizes) {
    for (int64_t i = 1; i <= std::ssize(sizes); ++i) {
      if (!one_dim || i == from_end) sizes[sizes.size() - i] = resized(sizes[sizes.size() - i]);
    }
  };
  return Copied(
      graph, {[&](ValueId, TensorType& type) { resize(type.shape); },
              [&](NodeId node, Args& args) {
                for (size_t i = 0; i < args.size(); ++i) {
                  const Param& param = graph.op_def(node).params[i];
                  if (NamesDims(param)) continue;
                  if (args[i].kind() == Arg::Kind::kInts) {
                    Ints sizes = args[i].ints();
                    resize(sizes);
                    args[i] = sizes;
                  } else if (param.kind == Param::Kind::kInt && !one_dim && args[i].is_number()) {
                    args[i] = resized(args[i].integer());
                  }
                }
              }});
}

std::optional<Graph> Deepened(const Graph& graph, Random& random) {
  int highest = 0;
  int64_t most = 0;
  for (ValueId value{0}; value.index < graph.value_id_limit(); ++value.index) {
    if (graph.input(value) != nullptr) highest = std::max(highest, graph.type(value).rank());
    most = std::max(most, graph.type(value).numel());
  }
  constexpr int64_t kManyElements = 512;
  const int64_t size = most > kManyElements ? 1 : random.Pick({1, 2, 2, 2, 3});
  const bool in_front = random.Chance(0.7);
  Changes changes = {[&](ValueId, TensorType& type) {
    if (type.rank() == highest)
      type.shape.insert(in_front ? type.shape.begin() : type.shape.end(), size);
  }};
  if (in_front && random.Chance(0.7)) changes.new_dim = size;
  return Copied(graph, changes);
}

std::optional<Graph> Varied(const Graph& graph, const Mentions& mentions, Random& random) {
  if (graph.num_nodes() == 0) return std::nullopt;
  switch (random.Between(0, 7)) {
    case 0:
    case 1: return Retyped(graph, random);
    case 2: {
      const bool mentioned = !mentions.sizes.empty() && random.Chance(0.4);
      const int64_t size = mentioned ? random.Pick(mentions.sizes) : random.Between(0, 8);
      return Resized(graph, size, random);
    }
    case 3: return Deepened(graph, random);
    case 4: return Rebroadcast(graph, random);
    default: return WithOtherArgument(graph, mentions, random);
  }
}

Graph Tidied(const Graph& graph) {
  Graph live = graph;
  for (const std::vector<NodeId> nodes = live.nodes();
       const NodeId node : std::views::reverse(nodes)) {
    int uses = 0;
    for (int i = 0; i < live.num_results(node); ++i) uses += live.num_uses(live.result(node, i));
    if (uses == 0) live.Erase(node);
  }
  return Copied(live, {}).value_or(live);
}

}  // namespace graphopt
