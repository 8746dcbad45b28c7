#include "graphopt/ir/graph.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/limits.h"
#include "ir/internal/core/lineage.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/sizes/size_expr.h"
#include "ir/internal/support/status.h"
#include "ir/internal/support/suggestions.h"
#include "ir/src/ops/library/random.h"

namespace graphopt {
namespace {

absl::Status CheckData(const Input& input, const TensorType& type, const Tensor& data) {
  if (input.kind == Input::Kind::kUser) return Invalid("'", input.name, "' is not a weight");
  if (data.type() == type) return absl::OkStatus();
  return Invalid("'", input.name, "' is ", type, " but its data is ", data.type());
}

}  // namespace

const TensorType& Call::type(int index) const { return graph_.type(args_[index].value()); }

template <typename T>
template <typename Key>
uint32_t Graph::Interned<T>::Add(const Key& key) {
  const auto place_of = [&](const Key& wanted) -> uint32_t& {
    const size_t mask = table.size() - 1;
    size_t place = ContentHash()(wanted) & mask;
    while (table[place] != 0 && items[table[place] - 1] != wanted) place = (place + 1) & mask;
    return table[place];
  };
  if (!table.empty()) {
    if (const uint32_t found = place_of(key); found != 0) return found - 1;
  }
  items.emplace_back(key);
  const auto count = static_cast<uint32_t>(items.size());
  const bool grows = table.size() < size_t{2} * count;
  if (grows) table = std::vector<uint32_t>(std::bit_ceil(size_t{4} * count));
  for (uint32_t i = grows ? 0 : count - 1; i < count; ++i) place_of(items[i]) = i + 1;
  return count - 1;
}

Graph::Graph(std::shared_ptr<const OpTable> ops) : ops_(std::move(ops)), strings_(1) {
  origin_texts_.Add(std::string_view());
}

absl::StatusOr<ValueId> Graph::AddInput(Input input, const TensorType& type) {
  if (input.name.empty()) return Invalid("an input needs a name");
  if (input_by_name_.contains(input.name))
    return Invalid("two inputs are named '", input.name, "'");
  const auto position = static_cast<int>(inputs_.size());
  input.value = {};
  if (input.kind != Input::Kind::kFixed) {
    GO_RETURN_IF_ERROR(At(CheckType(type), "input '", input.name, "'"));
    if (input.data) GO_RETURN_IF_ERROR(CheckData(input, type, input.data));
    if (!input.strides.empty() && input.strides.size() != type.shape.size()) {
      return Invalid("input '", input.name, "' is ", type, " but has strides ", input.strides);
    }
    if (input.kind != Input::Kind::kUser && input.target.empty()) input.target = input.name;
    NoteSizes(input.strides);
    input.value = AddValue(type, {});
    SetName(input.value, input.name);
    input_by_value_[input.value.index] = position;
  }
  input_by_name_[input.name] = position;
  return inputs_.emplace_back(std::move(input)).value;
}

absl::StatusOr<ValueId> Graph::AddInput(std::string name, const TensorType& type) {
  return AddInput(Input{.name = std::move(name)}, type);
}

absl::Status Graph::SetData(int input, Tensor data) {
  if (input < 0 || input >= std::ssize(inputs_) || !inputs_[input].value) {
    return Invalid("input ", input, " is not a weight");
  }
  if (data) GO_RETURN_IF_ERROR(CheckData(inputs_[input], type(inputs_[input].value), data));
  inputs_[input].data = std::move(data);
  return absl::OkStatus();
}

absl::StatusOr<NodeId> Graph::AddNode(OpId op, Args args, NodeId before) {
  const absl::StatusOr<ResultTypes> types = CheckCall(*this, (*ops_)[op], args);
  if (!types.ok()) return types.status();
  return Insert(op, args, *types, before);
}

absl::StatusOr<NodeId> Graph::AddNodeAs(OpId op, Args args, const ResultTypes& declared) {
  GO_ASSIGN_OR_RETURN(const ResultTypes types, CheckCall(*this, (*ops_)[op], args, &declared));
  GO_RETURN_IF_ERROR(CheckNodeCount(value_id_limit() + std::ssize(types)));
  return Insert(op, args, types, {});
}

NodeId Graph::Insert(OpId op, const Args& args, const ResultTypes& types, NodeId before) {
  const NodeId id{node_id_limit()};
  Node node;
  node.op = FormOfCall(op, args);
  node.first_slot = slots_.size();
  node.first_use = uses_.size();
  for (const Arg& arg : args) slots_.push_back(AddSlot(arg, id));
  node.num_uses = uses_.size() - node.first_use;
  node.first_result = value_id_limit();
  node.num_results = types.size();
  for (const TensorType& type : types) AddValue(type, id);
  nodes_.push_back(node);
  origins_.emplace_back();
  LinkNode(id, before);
  return id;
}

absl::StatusOr<ValueId> Graph::Add(std::string_view op, Args args) {
  const OpId id = ops_->Find(op);
  if (!id) return Invalid("unknown op '", op, "'", DidYouMean(op, NamesOf(*ops_)));
  GO_ASSIGN_OR_RETURN(const NodeId node, AddNode(id, std::move(args)));
  return num_results(node) > 0 ? result(node) : ValueId{};
}

void Graph::AddOutput(Output output) {
  NoteSizes(output.strides);
  outputs_.emplace_back(AddSlot(output.arg, {}), std::move(output.strides));
}

absl::Status Graph::AddWriteBack(WriteBack write) {
  if (write.input < 0 || write.input >= std::ssize(inputs_) || !inputs_[write.input].value) {
    return Invalid("input ", write.input, " is not a tensor that can be written");
  }
  const Input& target = inputs_[write.input];
  if (write_backs_.contains(write.input)) return Invalid("'", target.name, "' is written twice");
  if (type(target.value) != type(write.value)) {
    return Invalid("cannot write ", type(write.value), " to '", target.name, "', which is ",
                   type(target.value));
  }
  write_backs_[write.input] = AddSlot(write.value, {});
  return absl::OkStatus();
}

void Graph::ReplaceUses(ValueId from, ValueId to) {
  GO_CHECK(at(from).type == at(to).type);
  if (from == to) return;
  if (lineage_) EditLineage(*this)->NoteReplacement(*this, from, to);
  while (const UseId use = first_use(from)) {
    UnlinkUse(use);
    LinkUse(use, to);
  }
  if (value_names_[to.index] == 0) value_names_[to.index] = value_names_[from.index];
}

void Graph::Erase(NodeId node) {
  GO_CHECK(!erased(node));
  for (int i = 0; i < num_results(node); ++i) GO_CHECK(num_uses(result(node, i)) == 0);
  for (uint32_t i = 0; i < at(node).num_uses; ++i) UnlinkUse({at(node).first_use + i});
  UnlinkNode(node);
}

void Graph::MoveBefore(NodeId node, NodeId before) {
  if (node == before) return;
  UnlinkNode(node);
  LinkNode(node, before);
}

void Graph::RemoveInputs(const std::vector<int>& positions) {
  std::vector<bool> removed(inputs_.size());
  for (const int position : positions) removed[position] = true;
  std::vector<Input> old = std::exchange(inputs_, {});
  const std::map<int, Slot> writes = std::exchange(write_backs_, {});
  input_by_name_.clear();
  input_by_value_.clear();
  for (int i = 0; i < std::ssize(old); ++i) {
    const ValueId value = old[i].value;
    GO_CHECK(!removed[i] || (!writes.contains(i) && (!value || num_uses(value) == 0)));
    if (removed[i]) continue;
    const auto position = static_cast<int>(inputs_.size());
    input_by_name_[old[i].name] = position;
    if (value) input_by_value_[value.index] = position;
    if (writes.contains(i)) write_backs_[position] = writes.at(i);
    inputs_.push_back(std::move(old[i]));
  }
}

std::vector<Output> Graph::outputs() const {
  std::vector<Output> all;
  all.reserve(outputs_.size());
  for (const auto& [slot, strides] : outputs_) all.push_back({Read(slot), strides});
  return all;
}

std::vector<WriteBack> Graph::write_backs() const {
  std::vector<WriteBack> all;
  all.reserve(write_backs_.size());
  for (const auto& [input, slot] : write_backs_) all.push_back({input, Read(slot).value()});
  return all;
}

std::vector<NodeId> Graph::nodes() const {
  std::vector<NodeId> all;
  all.reserve(num_nodes_);
  for (NodeId node = first_; node; node = next(node)) all.push_back(node);
  return all;
}

Arg Graph::arg(NodeId node, int index) const { return Read(slots_[at(node).first_slot + index]); }

Args Graph::args(NodeId node) const {
  Args all;
  for (int i = 0; i < std::ssize(op_def(node).params); ++i) all.push_back(arg(node, i));
  return all;
}

Origin Graph::origin(NodeId node) const {
  const auto [source, rule] = origins_[node.index];
  return {origin_texts_.items[source], origin_texts_.items[rule]};
}

void Graph::SetOrigin(NodeId node, Origin origin) {
  const auto intern = [&](std::string_view text) {
    return text.empty() ? 0 : origin_texts_.Add(text);
  };
  origins_[node.index] = {intern(origin.source), intern(origin.rule)};
}

const Input* Graph::input(ValueId value) const {
  const auto found = producer(value) ? input_by_value_.end() : input_by_value_.find(value.index);
  return found == input_by_value_.end() ? nullptr : &inputs_[found->second];
}

bool Graph::IsWritten(ValueId value) const {
  const Input* written = input(value);
  return written != nullptr && write_backs_.contains(static_cast<int>(written - inputs_.data()));
}

void Graph::NoteSizes(const Ints& sizes) {
  for (const int64_t size : sizes) {
    if (size >= kFirstSymbolicSize && IsSymbolic(size) &&
        std::ranges::count(symbolic_sizes_, size) == 0) {
      symbolic_sizes_.push_back(size);
      HoldSymbols(size, symbol_holds_);
    }
  }
}

void Graph::SetName(ValueId value, std::string_view name) {
  value_names_[value.index] = name.empty() ? 0 : strings_.size();
  if (!name.empty()) strings_.emplace_back(name);
}

ValueId Graph::AddValue(const TensorType& type, NodeId producer) {
  NoteSizes(type.shape);
  values_.push_back({types_.Add(type), producer, {}, 0});
  value_names_.push_back(0);
  return {value_id_limit() - 1};
}

Graph::Slot Graph::AddSlot(const Arg& arg, NodeId user) {
  const auto first = static_cast<uint32_t>(uses_.size());
  const auto add_use = [&](ValueId value) {
    uses_.emplace_back().user = user;
    LinkUse({static_cast<uint32_t>(uses_.size() - 1)}, value);
  };
  if (arg.is_value()) {
    add_use(arg.value());
    return {first, Slot::kValue};
  }
  if (arg.kind() == Arg::Kind::kInt && arg.integer() >= kFirstSymbolicSize)
    NoteSizes({arg.integer()});
  if (arg.kind() == Arg::Kind::kInts) NoteSizes(arg.ints());
  if (arg.kind() != Arg::Kind::kValues) return {constants_.Add(arg), Slot::kConstant};
  for (const ValueId value : arg.values()) add_use(value);
  return {first, static_cast<uint32_t>(arg.values().size())};
}

Arg Graph::Read(Slot slot) const {
  if (slot.count == Slot::kConstant) return constants_.items[slot.index];
  if (slot.count == Slot::kValue) return uses_[slot.index].value;
  std::vector<ValueId> values(slot.count);
  for (uint32_t i = 0; i < slot.count; ++i) values[i] = uses_[slot.index + i].value;
  return values;
}

void Graph::LinkUse(UseId use, ValueId value) {
  Value& used = values_[value.index];
  Use& link = uses_[use.index];
  link.value = value;
  link.previous = {};
  link.next = used.first_use;
  if (used.first_use) uses_[used.first_use.index].previous = use;
  used.first_use = use;
  ++used.num_uses;
}

void Graph::UnlinkUse(UseId use) {
  const Use& link = uses_[use.index];
  Value& used = values_[link.value.index];
  (link.previous ? uses_[link.previous.index].next : used.first_use) = link.next;
  if (link.next) uses_[link.next.index].previous = link.previous;
  --used.num_uses;
}

void Graph::LinkNode(NodeId node, NodeId before) {
  NodeId& back_link = before ? nodes_[before.index].previous : last_;
  const NodeId after = back_link;
  nodes_[node.index].previous = after;
  nodes_[node.index].next = before;
  back_link = node;
  (after ? nodes_[after.index].next : first_) = node;
  ++num_nodes_;
  AssignOrder(node);
}

void Graph::UnlinkNode(NodeId node) {
  Node& link = nodes_[node.index];
  (link.previous ? nodes_[link.previous.index].next : first_) = link.next;
  (link.next ? nodes_[link.next.index].previous : last_) = link.previous;
  link.order = 0;
  --num_nodes_;
}

// Bender, Cole, Demaine, Farach-Colton and Zito, "Two simplified algorithms for maintaining order
// in a list" (2002): when a gap is used up, spread out the nodes of the smallest aligned range of
// labels that is sparse enough.
void Graph::AssignOrder(NodeId node) {
  constexpr int kLabelBits = 63;
  // Lets 2^32 nodes be appended without any relabelling.
  constexpr uint64_t kAppendGap = uint64_t{1} << 30;
  // A range of 2^k labels may hold kGrowth^k nodes, so the whole range holds 2^32 and more.
  constexpr double kGrowth = 1.43;

  const uint64_t low = previous(node) ? at(previous(node)).order : 0;
  const uint64_t high =
      next(node) ? at(next(node)).order : std::min(low + 2 * kAppendGap, uint64_t{1} << kLabelBits);
  if (high - low > 1) {
    nodes_[node.index].order = low + (high - low) / 2;
    return;
  }
  NodeId begin = node;
  NodeId end = next(node);
  uint64_t count = 1;
  for (int bits = 2;; ++bits) {
    const uint64_t base = low >> bits << bits;
    const uint64_t width = uint64_t{1} << bits;
    for (; previous(begin) && at(previous(begin)).order >= base; begin = previous(begin)) ++count;
    for (; end && at(end).order - base < width; end = next(end)) ++count;
    if (bits<kLabelBits&& static_cast<double>(count)> std::pow(kGrowth, bits)) continue;
    const uint64_t gap = width / (count + 1);
    for (uint64_t label = base + gap; begin != end; begin = next(begin), label += gap) {
      nodes_[begin.index].order = label;
    }
    return;
  }
}

}  // namespace graphopt
