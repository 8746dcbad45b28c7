// The graph: a list of pure nodes in an order where each follows its operands.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "graphopt/ir/arg.h"
#include "graphopt/ir/op_table.h"
#include "graphopt/ir/tensor.h"
#include "graphopt/ir/types.h"

namespace graphopt {

class Lineage;

struct Input {
  // A kFixed input is a Python constant that was fixed at export. It has no value in the graph.
  enum class Kind : uint8_t { kUser, kParameter, kBuffer, kConstant, kFixed };

  std::string name;
  Kind kind = Kind::kUser;
  std::string target = {};  // the qualified name in the module, for weights
  bool persistent = true;   // whether a buffer belongs to the state dict
  Ints strides = {};        // the layout that PyTorch passes; empty for row-major
  Tensor data = {};         // a weight's elements; without them, a run must supply it
  Arg fixed = {};
  ValueId value = {};  // set by AddInput
};

struct Output {
  Arg arg;            // a value or a constant
  Ints strides = {};  // the layout that PyTorch's callers expect; empty for row-major
};

// After a run has read everything, `value` replaces the contents of an input.
struct WriteBack {
  int input = 0;
  ValueId value;
};

// Where a node came from. Either part may be empty.
struct Origin {
  std::string_view source;  // "model.py:13", or several such joined by ", "
  std::string_view rule;    // the rule that made it
};

// Ids stay valid, and are never reused, for the life of a graph and in its copies. So do
// references to types, constants and origins. Reads may share a graph between threads; an edit
// needs it alone. Every call takes constant time, amortized, unless it says otherwise.
class Graph {
 public:
  explicit Graph(std::shared_ptr<const OpTable> ops = OpTable::Builtin());

  // Building.

  // Gives the input's value, or a default id for a fixed input. Names must be distinct.
  absl::StatusOr<ValueId> AddInput(Input input, const TensorType& type);
  absl::StatusOr<ValueId> AddInput(std::string name, const TensorType& type);
  // Gives a weight its elements, or new ones. An absent tensor leaves it to each run to supply.
  absl::Status SetData(int input, Tensor data);
  // Fills in defaults, checks `args` and infers the results. The node goes last, or just before
  // `before`, which must follow its operands.
  absl::StatusOr<NodeId> AddNode(OpId op, Args args, NodeId before = {});
  // The same, with result types that a file recorded. They stand where inference cannot tell: for
  // an unknown op, and for symbolic shapes that are right at the example sizes.
  absl::StatusOr<NodeId> AddNodeAs(OpId op, Args args, const ResultTypes& declared);
  // Appends a node by op name and gives its first result.
  absl::StatusOr<ValueId> Add(std::string_view op, Args args);
  void AddOutput(Output output);
  // The value must have the input's type, and an input is written at most once.
  absl::Status AddWriteBack(WriteBack write);

  // Editing. The caller keeps every node after its operands; Verify() checks it.

  // Points every use of `from` at `to`, which has the same type. Linear in those uses.
  void ReplaceUses(ValueId from, ValueId to);
  // Removes a node whose results have no uses.
  void Erase(NodeId node);
  // A default `before` means the end. Logarithmic, amortized, as is inserting a node.
  void MoveBefore(NodeId node, NodeId before);

  // Removes inputs, by position, that have no use and are not written. Those after them move up.
  // Linear in the number of inputs.
  void RemoveInputs(const std::vector<int>& positions);

  // The whole graph.

  const OpTable& ops() const { return *ops_; }
  const std::shared_ptr<const OpTable>& shared_ops() const { return ops_; }
  const std::vector<Input>& inputs() const { return inputs_; }
  // These three build their vectors, in linear time.
  std::vector<Output> outputs() const;
  std::vector<WriteBack> write_backs() const;
  std::vector<NodeId> nodes() const;
  // Text that formats carry along, such as PyTorch's calling convention.
  std::map<std::string, std::string>& metadata() { return metadata_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  int64_t num_nodes() const { return num_nodes_; }
  // Every id's index is below these, so they size side tables.
  uint32_t node_id_limit() const { return static_cast<uint32_t>(nodes_.size()); }
  uint32_t value_id_limit() const { return static_cast<uint32_t>(values_.size()); }

  // Nodes.

  NodeId first() const { return first_; }
  NodeId last() const { return last_; }
  NodeId next(NodeId node) const { return at(node).next; }
  NodeId previous(NodeId node) const { return at(node).previous; }
  bool erased(NodeId node) const { return at(node).order == 0; }
  bool ComesBefore(NodeId a, NodeId b) const { return at(a).order < at(b).order; }

  OpId op(NodeId node) const { return at(node).op; }
  const OpDef& op_def(NodeId node) const { return (*ops_)[op(node)]; }
  Arg arg(NodeId node, int index) const;
  Args args(NodeId node) const;
  // Views of an argument that copy nothing. Each is null if the argument is of another kind.
  ValueId value_arg(NodeId node, int index) const {
    const Slot& slot = slots_[at(node).first_slot + index];
    return slot.count == Slot::kValue ? uses_[slot.index].value : ValueId{};
  }
  const Arg* constant_arg(NodeId node, int index) const {
    const Slot& slot = slots_[at(node).first_slot + index];
    return slot.count == Slot::kConstant ? &constants_.items[slot.index] : nullptr;
  }
  // The tensor arguments in order, lists flattened.
  int num_operands(NodeId node) const { return static_cast<int>(at(node).num_uses); }
  ValueId operand(NodeId node, int index) const { return uses_[at(node).first_use + index].value; }
  int num_results(NodeId node) const { return static_cast<int>(at(node).num_results); }
  ValueId result(NodeId node, int index = 0) const { return {at(node).first_result + index}; }

  Origin origin(NodeId node) const;
  void SetOrigin(NodeId node, Origin origin);

  // Values.

  const TensorType& type(ValueId value) const { return types_.items[at(value).type]; }
  // The node that computes a value, or a default id for an input.
  NodeId producer(ValueId value) const { return at(value).producer; }
  // The input that a value is, or null.
  const Input* input(ValueId value) const;
  // Whether the value is an input that has a write-back. Logarithmic in their number.
  bool IsWritten(ValueId value) const;
  // Only a hint for people: names may be empty or repeated.
  std::string_view name(ValueId value) const { return strings_[value_names_[value.index]]; }
  void SetName(ValueId value, std::string_view name);

  // A use is an operand slot, an output or a write-back.
  int num_uses(ValueId value) const { return static_cast<int>(at(value).num_uses); }
  UseId first_use(ValueId value) const { return at(value).first_use; }
  UseId next_use(UseId use) const { return uses_[use.index].next; }
  // A default id for an output or a write-back.
  NodeId user(UseId use) const { return uses_[use.index].user; }

 private:
  friend struct GraphInternals;

  struct ContentHash {
    size_t operator()(const Arg& arg) const;
    size_t operator()(const TensorType& type) const;
    size_t operator()(std::string_view text) const;
  };
  struct Node {
    uint64_t order = 0;  // rises along the list, with gaps; 0 once erased
    OpId op;
    NodeId previous;
    NodeId next;
    uint32_t first_slot = 0;
    uint32_t first_use = 0;
    uint32_t num_uses = 0;
    uint32_t first_result = 0;
    uint32_t num_results = 0;
  };
  struct Value {
    uint32_t type = 0;
    NodeId producer;
    UseId first_use;
    uint32_t num_uses = 0;
  };
  struct Use {
    ValueId value;
    NodeId user;
    UseId previous;
    UseId next;
  };
  // One argument: a constant, one use, or a run of `count` uses.
  struct Slot {
    static constexpr uint32_t kConstant = UINT32_MAX;
    static constexpr uint32_t kValue = UINT32_MAX - 1;
    uint32_t index = 0;
    uint32_t count = 0;
  };
  template <typename T>
  struct Interned {
    std::deque<T> items;
    // Open addressing, at most half full. A place is empty, or holds an item's position plus one.
    std::vector<uint32_t> table;

    template <typename Key>
    uint32_t Add(const Key& key);
  };

  const Node& at(NodeId node) const { return nodes_[node.index]; }
  const Value& at(ValueId value) const { return values_[value.index]; }
  NodeId Insert(OpId op, const Args& args, const ResultTypes& types, NodeId before);
  void NoteSizes(const Ints& sizes);
  ValueId AddValue(const TensorType& type, NodeId producer);
  Slot AddSlot(const Arg& arg, NodeId user);
  Arg Read(Slot slot) const;
  void LinkUse(UseId use, ValueId value);
  void UnlinkUse(UseId use);
  void LinkNode(NodeId node, NodeId before);
  void UnlinkNode(NodeId node);
  void AssignOrder(NodeId node);

  std::shared_ptr<const OpTable> ops_;
  std::vector<Node> nodes_;
  std::vector<Value> values_;
  std::vector<Use> uses_;
  std::vector<Slot> slots_;
  Interned<TensorType> types_;
  Interned<Arg> constants_;
  NodeId first_;
  NodeId last_;
  int64_t num_nodes_ = 0;
  std::vector<int64_t> symbolic_sizes_;
  std::map<int64_t, std::shared_ptr<const void>> symbol_holds_;  // keep those sizes valid

  std::vector<Input> inputs_;
  std::unordered_map<std::string, int> input_by_name_;
  std::unordered_map<uint32_t, int> input_by_value_;
  std::vector<std::pair<Slot, Ints>> outputs_;
  std::map<int, Slot> write_backs_;
  std::map<std::string, std::string> metadata_;
  std::shared_ptr<Lineage> lineage_;

  std::deque<std::string> strings_;
  std::vector<uint32_t> value_names_;
  Interned<std::string> origin_texts_;
  std::vector<std::pair<uint32_t, uint32_t>> origins_;
};

// Checks order, use lists, argument kinds and types. Linear time.
absl::Status Verify(const Graph& graph);

}  // namespace graphopt
