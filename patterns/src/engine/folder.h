// Constant folding: which values are constants, and their replacement by new inputs with data.
#pragma once

#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "graphopt/patterns/optimize.h"

namespace graphopt {

// The rule that needs OptimizeOptions::evaluate_constants.
inline constexpr std::string_view kFoldingRule = "fold.constants";

class Folder {
 public:
  // Keeps the question "is it constant?" cheap. Longer chains fold from their start, a node at a
  // time.
  static constexpr size_t kMaxNodes = 24;

  Folder(Graph& graph, const ConstantEvaluator& evaluate, bool freeze, size_t max_nodes = kMaxNodes)
      : graph_(graph), evaluate_(evaluate), freeze_(freeze), max_nodes_(max_nodes) {}

  // Whether a few nodes compute the value from nothing but weights that will never change.
  bool IsConstant(ValueId value) const { return ConeOf(value).has_value(); }
  // Those weights, or none if it is no constant.
  std::vector<ValueId> WeightsOf(ValueId value) const {
    return ConeOf(value).value_or(Cone()).weights;
  }
  // Whether the node that computes this constant had better be replaced by its results.
  bool IsWorthFolding(ValueId value) const;
  // Whether these are constants that have no other use, and whose cat can be folded.
  bool IsWorthJoining(const std::vector<ValueId>& values) const;
  // Gives those results, as new inputs.
  absl::StatusOr<Arg> Fold(ValueId value);
  // Removes the parameters and constants that folding has left unused.
  void RemoveOrphans();

 private:
  struct Cone {
    std::vector<NodeId> nodes;
    std::vector<ValueId> weights;
  };

  std::optional<Cone> ConeOf(ValueId value) const;
  bool PlainlyVaries(ValueId value) const;
  bool MayFold(const Cone& cone, NodeId root) const;
  bool IsFixedWeight(ValueId value) const;
  int64_t ResultBytes(NodeId node) const;
  int64_t WeightBytes(const Cone& cone) const;
  absl::StatusOr<Graph> Extract(Cone cone) const;

  Graph& graph_;
  const ConstantEvaluator& evaluate_;
  bool freeze_;
  size_t max_nodes_;
  mutable std::optional<bool> training_;
  // By value. A version grows with each node that is added or erased, and so with each rewrite.
  mutable std::vector<uint32_t> varied_at_;
  int64_t bytes_spent_ = 0;
  int next_name_ = 0;
  std::set<ValueId> touched_;
  std::set<ValueId> made_;
};

// The engine's own matches, which are all that the built-in functions are given.
class FoldingMatch : public Match {
 public:
  virtual Folder& folder() const = 0;
};

inline Folder& FolderOf(const Match& match) {
  return static_cast<const FoldingMatch&>(match).folder();
}

}  // namespace graphopt
