// Builds a pure graph from a recorded PyTorch program, whatever file it came in.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "graphopt/ir/graph.h"
#include "ir/src/formats/aten_spellings.h"
#include "ir/src/formats/purifier.h"

namespace graphopt {

struct RecordedCall {
  std::string_view target;  // "torch.ops.aten.add_.Tensor"
  // Positional arguments first. Those left at their defaults may be missing.
  std::vector<NamedArg> args;
  int num_positional = 0;
  // A default id for a result that is None.
  std::vector<ValueId> results;
  std::string source;
};

// Here a ValueId names a recorded tensor, not a value of the graph.
class Importer {
 public:
  explicit Importer(Graph& graph) : graph_(graph), purifier_(graph) {}

  bool Knows(std::string_view target) const;

  ValueId Declare(RecordedTensor tensor);
  const RecordedTensor& recorded(ValueId tensor) const { return tensors_[tensor.index].recorded; }
  // Corrects the recorded storage offset of an input, before it is added.
  void SetOffset(ValueId tensor, int64_t offset) {
    tensors_[tensor.index].recorded.layout.offset = offset;
  }

  // `storage` names the memory of a weight, which others may share. It is empty for user inputs.
  absl::Status AddInput(Input input, ValueId tensor, const std::string& storage);
  absl::Status AddCall(const RecordedCall& call);
  // The rest come after every call, and in this order.
  absl::Status AddOutput(const Arg& arg);
  absl::Status AddMutation(ValueId input, ValueId tensor);
  absl::Status Finish();

 private:
  struct Entry {
    RecordedTensor recorded;
    Purifier::TensorId id;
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

  absl::StatusOr<Purifier::TensorId> Find(ValueId tensor) const;
  absl::StatusOr<ValueId> Read(ValueId tensor);
  absl::StatusOr<Args> ReadAll(Args args);
  absl::Status Define(ValueId tensor, Purifier::TensorId id);
  absl::Status Write(ValueId tensor, ValueId value);

  absl::Status ImportCall(const RecordedCall& call);
  absl::Status CheckMetadata(const RecordedCall& call) const;
  absl::StatusOr<Args> Bind(const Spelling& spelling, const RecordedCall& call) const;
  bool Aliases(const Spelling& spelling, const RecordedCall& call, ValueId operand) const;
  absl::StatusOr<int64_t> OffsetOf(ValueId tensor) const;
  absl::Status ImportAsStrided(const Spelling& spelling, const RecordedCall& call, Args args);
  // importer_views.cc
  absl::Status ImportPieces(const Spelling& spelling, const RecordedCall& call);
  absl::Status ImportListViews(const Spelling& spelling, const RecordedCall& call);
  absl::StatusOr<Purifier::TensorId> AddView(Purifier::TensorId viewed, Op op, Args args,
                                             const TensorType& type);

  absl::Status DefineResults(const Spelling& spelling, const RecordedCall& call, NodeId node,
                             Purifier::TensorId viewed);
  absl::StatusOr<ValueId> FitNormResult(NodeId node, ValueId value, const TensorType& type);
  const Statistic* FindStatistic(ValueId value) const;

  Graph& graph_;
  Purifier purifier_;
  std::vector<Entry> tensors_;
  std::vector<InputEntry> inputs_;
  // The recorded tensor that each storage began as.
  std::map<Purifier::TensorId, ValueId> roots_;
  // Saved statistics that were recorded in 16 bits, by their rounded values.
  std::map<ValueId, Statistic> statistics_;
  std::vector<std::pair<ValueId, ValueId>> mutations_;
};

}  // namespace graphopt
