// Builds a pure graph from a recorded PyTorch program, whatever file it came in.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "graphopt/ir/graph.h"
#include "graphopt/ir/sizes.h"
#include "ir/internal/import/aten_spellings.h"
#include "ir/internal/import/input_order.h"
#include "ir/internal/import/purifier.h"
#include "ir/internal/ops/opaque.h"

namespace graphopt {

struct RecordedCall {
  std::string_view target;  // "torch.ops.aten.add_.Tensor"
  // Positional arguments first. Those left at their defaults may be missing. A list of
  // integers or bools is an Ints. Any other list of numbers, `scalars` say, is a None, and its
  // items follow all the arguments in order, under the names "scalars.0", "scalars.1" and so on.
  std::vector<NamedArg> args;
  int num_positional = 0;
  // A default id for a result that is None. A list counts as its items.
  std::vector<ValueId> results;
  std::string source;

  // Null if the argument is missing or None.
  const Arg* Find(std::string_view name) const;
  bool has_result() const { return !results.empty() && results[0]; }
  bool has_one_result() const { return results.size() == 1 && results[0]; }
};

// A call of an op that the importer does not take. The fields are as in OpaqueCall.
struct UnknownCall {
  std::string_view target;
  std::string text = {};
  std::vector<ValueId> operands = {};  // distinct
  std::vector<ValueId> results = {};
  Ints sizes = {};
  std::string source = {};
  std::string reason = {};  // for a known op, what about the call is not supported
};

// Here a ValueId names a recorded tensor, not a value of the graph.
class Importer {
 public:
  explicit Importer(Graph& graph) : graph_(graph), purifier_(graph) {}

  ValueId Declare(RecordedTensor tensor);
  const RecordedTensor& recorded(ValueId tensor) const { return tensors_[tensor.index].recorded; }
  // Corrects the recorded storage offset of an input, before it is added.
  void SetOffset(ValueId tensor, int64_t offset) {
    tensors_[tensor.index].recorded.layout.offset = offset;
  }

  // `storage` names the memory of a weight, which others may share. It is empty for user inputs.
  absl::Status AddInput(Input input, ValueId tensor, const std::string& storage);

  // importer_calls.cc
  bool Knows(std::string_view target) const;
  absl::Status AddCall(const RecordedCall& call);
  // The same, but for a call that is valid and not supported, it does nothing and says why.
  absl::StatusOr<std::string> TryCall(const RecordedCall& call);

  // importer_unknown.cc
  absl::Status AddUnknownCall(const UnknownCall& call);
  // Optional: the positions of a tensor's last use and of the call that comes next. With them,
  // unknown ops are not tied to tensors that nothing needs any more.
  void SetLastUse(ValueId tensor, int64_t position) { tensors_[tensor.index].last_use = position; }
  void SetPosition(int64_t position) { position_ = position; }

  // importer_control.cc. A predicate or a condition is a tensor of one element, or a number.
  absl::Status EnterBranch(const Arg& predicate, bool when);
  void LeaveBranch() { branches_.pop_back(); }
  absl::Status JoinBranches(const Arg& predicate, const Args& if_true, const Args& if_false,
                            const std::vector<ValueId>& results);
  absl::Status AddGuard(const Arg& holds, const std::string& message);
  // Applies `op` to Python scalars, and gives the 0-D tensor that stands for the result.
  absl::StatusOr<ValueId> AddScalar(std::string_view op, const RecordedCall& call,
                                    std::string_view name, DType dtype);
  // `device` is a kind of device, such as "cpu".
  void EnterAutocast(std::string device, bool enabled) {
    autocasts_.push_back({std::move(device), enabled});
  }
  void LeaveAutocast() { autocasts_.pop_back(); }

  // If the graph has a Lineage, each tensor gets a label there: this prefix, and then its name.
  std::string scope;
  const std::string& KeyOf(ValueId tensor) const { return tensors_[tensor.index].key; }
  // What the calls so far have written: storages, and a norm's running statistics with their keys.
  const std::vector<Purifier::TensorId>& written() const { return written_; }
  const std::vector<std::pair<ValueId, std::string>>& updated() const { return updated_; }
  const std::map<NodeId, std::vector<RecordedVersion>>& versions() const { return versions_; }

  // PyTorch's, which no file records. A call whose result shows it sets it for those that follow.
  DType default_dtype = DType::kF32;

  // The rest come after every call, and in this order.
  absl::Status AddOutput(const Arg& arg);
  absl::Status AddMutation(ValueId input, ValueId tensor);
  absl::Status Finish();

  // For a tensor that has been computed.
  Purifier::TensorId StorageOf(ValueId tensor) const {
    return purifier_.Root(tensors_[tensor.index].id);
  }

 private:
  struct Entry {
    RecordedTensor recorded;
    Purifier::TensorId id;
    bool is_input = false;
    bool is_scalar = false;
    bool misrecorded = false;  // PyTorch's record of its shape is, or may be, wrong
    int64_t last_use = INT64_MAX;
    std::string key = {};
  };
  struct Branch {
    ValueId predicate;
    bool when;
    Purifier::TensorId first;  // the tensors before this one come from outside
  };
  struct Autocast {
    std::string device;
    bool enabled;
  };
  struct InputEntry {
    int index;
    ValueId tensor;
    std::string storage;
  };
  struct Statistic {
    ValueId precise;
    bool returned_precise;
  };

  using Storages = std::vector<Purifier::TensorId>;

  // importer.cc
  absl::StatusOr<Purifier::TensorId> Find(ValueId tensor) const;
  absl::StatusOr<ValueId> Read(ValueId tensor);
  absl::StatusOr<Args> ReadAll(Args args);
  absl::Status Define(ValueId tensor, Purifier::TensorId id);
  std::string Label(const std::string& name, ValueId value);
  absl::Status Write(ValueId tensor, ValueId value);
  absl::Status Store(Purifier::TensorId id, ValueId value);
  void SetSources(NodeId after, std::string_view source);

  // importer_calls.cc
  absl::StatusOr<Args> Bind(const Spelling& spelling, const RecordedCall& call) const;
  absl::StatusOr<NodeId> AddNodeFor(const Spelling& spelling, const RecordedCall& call,
                                    const Args& tensors);
  absl::Status ImportCall(const RecordedCall& call, const Spelling& spelling, const Args& tensors,
                          NodeId node);
  absl::Status DefineResults(const Spelling& spelling, const RecordedCall& call, NodeId node,
                             Purifier::TensorId viewed);

  // importer_lists.cc
  static std::optional<Spelling> FindListSpelling(std::string_view target);
  absl::StatusOr<std::vector<RecordedCall>> CallsOnItems(const Spelling& spelling,
                                                         const RecordedCall& call) const;
  absl::StatusOr<NodeId> AddScaledByElement(OpId op, const Args& tensors, int64_t index);
  absl::StatusOr<std::string> TryListCall(const Spelling& spelling, const RecordedCall& call);

  // importer_views.cc
  bool Aliases(const Spelling& spelling, const RecordedCall& call, ValueId operand) const;
  std::optional<RecordedCall> AsView(const RecordedCall& call) const;
  absl::StatusOr<Purifier::TensorId> AddView(Purifier::TensorId viewed, Op op, Args args,
                                             const TensorType& type);
  absl::Status ImportPieces(const Spelling& spelling, const RecordedCall& call);
  absl::Status ImportListViews(const Spelling& spelling, const RecordedCall& call);
  absl::StatusOr<int64_t> OffsetOf(ValueId tensor) const;
  absl::Status ImportAsStrided(const Spelling& spelling, const RecordedCall& call, Args args);

  // importer_unknown.cc
  std::set<Purifier::TensorId> MemoryOf(const Storages& storages) const;
  Storages PossibleAliases(const Storages& storages) const;
  absl::StatusOr<OpaqueCall> OpaqueCallFor(const UnknownCall& call, const Storages& named,
                                           Storages& operands);
  absl::Status ImportUnknown(const UnknownCall& call);
  absl::Status WriteInPlace(ValueId tensor, ValueId value);

  // importer_control.cc
  absl::StatusOr<ValueId> ReadTruth(const Arg& condition);
  absl::StatusOr<ValueId> Pick(const Branch& branch, ValueId taken, ValueId otherwise);
  absl::Status ImportAssertion(const RecordedCall& call);
  absl::Status CheckMetadata(const RecordedCall& call) const;
  absl::StatusOr<ValueId> WithAssertions(ValueId value);
  bool IsAutocast(const RecordedCall& call) const;
  absl::Status CastToResult(const OpDef& def, const Args& tensors, Args& args,
                            const ResultTypes& declared, bool autocast);

  // importer_misrecorded.cc
  absl::Status NoteMisrecorded(const RecordedCall& call, Spelling& spelling);
  void Correct(Entry& entry, ValueId value);

  // importer_numbers.cc
  absl::Status CastToDefault(const OpDef& def, const Args& tensors, Args& args,
                             const ResultTypes& declared);
  absl::Status CheckVaryingScalars(const OpDef& def, const Args& tensors, Args& args, DType result);

  // importer_unit_sizes.cc
  absl::Status GuardSqueeze(const Args& args);
  absl::Status GuardClampedShape(NodeId view);
  void NoteFragileCopy(const Spelling& spelling, const RecordedCall& call, ValueId source);
  absl::Status GuardFragileCopies(Purifier::TensorId written);

  // importer_norms.cc
  absl::StatusOr<ValueId> FitNormResult(NodeId node, ValueId value, const TensorType& type);
  const Statistic* FindStatistic(ValueId value) const;

  Graph& graph_;
  Purifier purifier_;
  std::vector<Entry> tensors_;
  std::vector<InputEntry> inputs_;
  // The inputs that lie in each named storage.
  std::map<std::string, std::vector<ValueId>> inputs_in_;
  InputOrder input_order_;
  // The recorded tensor that each storage began as.
  std::map<Purifier::TensorId, ValueId> roots_;
  // Saved statistics that were recorded in 16 bits, by their rounded values.
  std::map<ValueId, Statistic> statistics_;
  std::vector<std::pair<ValueId, ValueId>> mutations_;
  // For each storage that is as an unknown op left it, the storages whose memory it may be.
  std::map<Purifier::TensorId, std::set<Purifier::TensorId>> may_be_;
  // For a copy or its source: the symbols at whose value 1 the two would be one tensor.
  std::map<Purifier::TensorId, std::set<Symbol>> fragile_;
  std::vector<Purifier::TensorId> written_;
  std::vector<std::pair<ValueId, std::string>> updated_;
  std::map<NodeId, std::vector<RecordedVersion>> versions_;
  std::map<std::string, int> version_counts_;
  std::set<ValueId> blanks_;  // the values of the graph that stand for torch.empty
  int64_t position_ = 0;
  std::vector<Branch> branches_;
  std::vector<Autocast> autocasts_;
  std::vector<std::pair<ValueId, std::string>> assertions_;
};

}  // namespace graphopt
