// Writes what the graph now has in place of some calls of one block.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "ir/internal/core/lineage.h"
#include "ir/src/formats/pt2/writer/bindings.h"
#include "ir/src/formats/pt2/writer/hand_back/block_edit.h"

namespace graphopt::pt2 {

// The tensors and storages of new inputs are numbered from here.
inline constexpr uint32_t kFirstNewTensor = 1U << 30;

// What all blocks share.
struct Handing {
  const Graph& graph;
  const Lineage& lineage;
  Original& original;
  // The tensors that were given each value. For a new input, that is a tensor made up for it.
  std::map<ValueId, std::vector<uint32_t>> tensors_of = {};
  std::map<uint32_t, ValueId> value_of = {};
  bool preserves_signatures = false;
  int64_t for_gradients = 0;  // changes that were left out for their sake
  std::set<NodeId> written = {};

  // The rest is for declared ops. Where the program wants a version that one gives: in the storage
  // of this tensor, which is a call's version or else an input.
  std::map<ValueId, uint32_t> destinations = {};
  // Results of torch.empty that have the value of a graphopt.empty.
  std::set<uint32_t> buffers = {};
  // Tensors that need not be made, since what replaces their first write has memory of its own.
  std::set<uint32_t> needless = {};
  // The tensors that lack their elements, since the graph has no use for those.
  std::set<uint32_t> stale = {};
  bool has_declared = false;  // in the graph
  int64_t declared_calls = 0;
  NodeId last_collective = {};
};

// replacer_declared.cc. These come before all calls, and after them. The second gives why the
// program cannot stand, or nothing.
void FindDestinations(Handing& handing);
std::string CheckDeclaredCalls(const Handing& handing);

// Whether the graph still computes the value.
inline bool IsLive(const Graph& graph, ValueId value) {
  return value.index < graph.value_id_limit() &&
         !(graph.producer(value) && graph.erased(graph.producer(value)));
}

class Replacer {
 public:
  Replacer(Handing& handing, const Original::Block& block, BlockEdit& edit, Program& program)
      : handing_(handing),
        block_(block),
        edit_(edit),
        program_(program),
        bindings_(program, handing.graph) {}

  // Comes for each call in turn. Gives false if it has to change, and cannot.
  bool Visit(const Original::Call& call);
  // Comes after all calls. One whose result nobody uses, such as the mean weights of
  // nn.MultiheadAttention, must not keep alive what a replacement has saved.
  void ReleaseUnused();
  // Writes values into new inputs, after all calls.
  bool WriteBack(const std::map<uint32_t, ValueId>& writes);

 private:
  // A value in terms of the tensors that are at hand.
  struct Recipe {
    ValueId value;
    std::map<ValueId, uint32_t> leaves = {};
    std::vector<NodeId> nodes = {};  // in the graph's order
    bool has_declared = false;       // among them, or what it takes from `made_`
    std::vector<ValueId> made = {};
  };
  // Which of the tensors with one value a recipe starts from: the nearest or the farthest that the
  // call depends on, or else any at all.
  enum class Leaves : uint8_t { kNearest, kFarthest, kAny };
  // What each of some tensors is to be.
  using Recipes = std::vector<std::pair<uint32_t, Recipe>>;
  // A result of a declared op that was written.
  struct Made {
    TensorId tensor;
    int64_t time;
  };

  bool KeepsStructure(const Original::Call& call, uint32_t result, const Recipe& recipe) const;
  std::optional<Change> ChangeOfCall(const Original::Call& call) const;
  bool IsDead(const Original::Call& call) const;
  bool TryToReplace(const Original::Call& call, Change change);
  std::map<ValueId, uint32_t> Ancestors(const Original::Call* call, Leaves leaves) const;
  bool MayDraw(NodeId node) const;
  std::optional<Recipe> RecipeFor(ValueId value, const Original::Call* call, Leaves leaves) const;
  bool KeepsGradientOf(const Original::Tensor& tensor, const Recipe& recipe) const;
  bool IsAllRowMajor(const Recipe& recipe) const;
  TensorId Leaf(uint32_t tensor);
  TensorId Write(const Recipe& recipe, bool detached);
  TensorId StandIn(const Original::Tensor& tensor, const Recipe& recipe, Change change);

  // replacer_declared.cc
  bool IsMade(ValueId value, int64_t time) const;
  bool IsBetterAnew(const Original::Call& call) const;
  void LeaveOutResult(uint32_t result);
  void LeaveOutWrite(const Original::Call& call, uint32_t version);
  bool NoteKept(const Original::Call& call);
  bool NoteCollective(NodeId node);
  bool WriteTogether(const Original::Call& call, const std::vector<const Recipe*>& recipes);
  bool IsTakenOver(const Original::Call& call, NodeId node) const;
  bool IsFreeUntil(uint32_t storage, const Original::Call& call, int64_t until, NodeId node) const;
  void NoteWrite(uint32_t storage, int64_t time, int64_t until);
  void SpareTemporary(const Original::Call& call, ValueId version);
  bool TakeMemory(const Original::Call& call, NodeId node, TensorId tensor, ValueId version);
  bool WriteVersions(const Recipes& versions);

  Handing& handing_;
  const Original::Block& block_;
  BlockEdit& edit_;
  Program& program_;
  std::map<uint32_t, TensorId> leaves_;
  // The results of a node for its operands, since the last write.
  std::map<std::pair<NodeId, TensorIds>, TensorIds> written_;
  // Those that have a name of the original's.
  std::set<TensorId> named_;
  std::set<uint32_t> replaced_;
  std::set<NodeId> drawn_;
  Bindings bindings_;
  std::map<ValueId, Made> made_;
  // What WriteTogether() has given for the call in hand.
  std::map<ValueId, TensorId> ready_;
};

}  // namespace graphopt::pt2
