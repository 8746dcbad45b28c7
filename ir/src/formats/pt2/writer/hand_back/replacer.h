// Writes what the graph now has in place of some calls of one block.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "ir/internal/core/lineage.h"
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
};

class Replacer {
 public:
  Replacer(Handing& handing, const Original::Block& block, BlockEdit& edit, Program& program)
      : handing_(handing), block_(block), edit_(edit), program_(program) {}

  // Comes for each call in turn. Gives false if the call stays although a change was required.
  bool Visit(const Original::Call& call);
  // Writes values into new inputs, after all calls.
  bool WriteBack(const std::map<uint32_t, ValueId>& writes);

 private:
  // A value in terms of the tensors that are at hand.
  struct Recipe {
    ValueId value;
    std::map<ValueId, uint32_t> leaves = {};
    std::vector<NodeId> nodes = {};  // in the graph's order
  };

  bool KeepsStructure(const Original::Call& call, uint32_t result, const Recipe& recipe) const;
  bool TryToReplace(const Original::Call& call, Change change);
  std::map<ValueId, uint32_t> Ancestors(const Original::Call* call) const;
  std::optional<Recipe> RecipeFor(ValueId value, const Original::Call* call, bool any_leaf) const;
  bool KeepsGradientOf(const Original::Tensor& tensor, const Recipe& recipe) const;
  bool IsAllRowMajor(const Recipe& recipe) const;
  TensorId Leaf(uint32_t tensor);
  TensorId Write(const Recipe& recipe, bool detached);
  TensorId StandIn(const Original::Tensor& tensor, const Recipe& recipe, Change change);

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
};

}  // namespace graphopt::pt2
