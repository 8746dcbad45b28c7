// Reads a .pt2 file's program into a graph. Shared by the files that read its parts.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "ir/internal/formats/program_importer.h"
#include "ir/src/formats/pt2/pt2_reading.h"
#include "ir/src/formats/pt2/pt2_sizes.h"

namespace graphopt {

class Pt2Reader {
 public:
  // It fills in all of `reading` but the graph, unless that is null.
  Pt2Reader(const Pt2Archive& archive, std::shared_ptr<const OpTable> ops, Pt2Reading* reading)
      : archive_(archive), reading_(reading), graph_(std::move(ops)) {}

  absl::StatusOr<Graph> Run();

 private:
  // A subgraph has names of its own.
  struct Scope {
    Json graph{nullptr};
    // A recorded tensor, or a size. A Python scalar that is no size is a 0-D tensor.
    std::unordered_map<std::string_view, Arg> names = {};
  };

  // pt2.cc
  absl::Status EnterGraph(const Json& graph);
  void NoteNames();
  absl::Status ReadInput(const Json& spec, const Json& recorded);
  absl::Status ReadOutput(const Json& spec, const Json& recorded);

  // pt2_nodes.cc
  absl::StatusOr<Arg> Lookup(const Json& name) const;
  absl::Status Define(std::string_view name, const Arg& result);
  absl::StatusOr<Arg> ReadArg(const Json& arg) const;
  absl::StatusOr<Arg> ReadList(const Json& list) const;
  absl::Status ReadNodes(int depth);
  void NoteCall(const Json& node, NodeId after, size_t written, size_t updated);
  absl::Status ReadNode(const Json& node, RecordedCall& call, int depth);
  absl::Status ReadArguments(const Json& node, RecordedCall& call) const;
  absl::Status ReadResults(const Json& node, RecordedCall& call) const;
  absl::Status ReadScalar(const Json& node, const Json& result, RecordedCall& call);

  // pt2_subgraphs.cc
  absl::StatusOr<Args> Inline(const Json& graph, const Args& operands, int depth);
  absl::Status ReadWrapper(const Json& node, bool autocast, int depth);
  absl::Status ReadCond(const Json& node, RecordedCall& call, int depth);
  absl::Status NameResults(const Json& node, const Args& results);

  // pt2_unknown.cc
  absl::Status ReadUnknown(const Json& node, const RecordedCall& call, const absl::Status& why);
  absl::Status NoteLastUses();

  const Pt2Archive& archive_;
  Pt2Reading* reading_;
  Graph graph_;
  ProgramImporter importer_{graph_};
  Pt2Sizes sizes_;
  Scope scope_;
  // The symbols that some tensor has as a size so far. The others are values of tensors.
  std::set<Symbol> sized_;
  std::set<ValueId> inputs_;
  std::set<ValueId> requiring_grad_;
  // The top graph's tensors, until their last uses have been noted.
  std::unordered_map<std::string_view, Arg> top_names_;
};

}  // namespace graphopt
