// What has become of the program that a graph was read from. With it, a writer can hand that
// program back, changed only where the graph was improved.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "graphopt/ir/graph.h"
#include "ir/internal/support/bytes.h"

namespace graphopt {

enum class Change : uint8_t {
  kNone,      // at most another spelling
  kImproved,  // a written program does without it if it must
  kRequired,  // the graph now computes something else
};

class Lineage {
 public:
  // Of a tensor of the program.
  struct Label {
    ValueId value;  // its node may have been erased
    Change change = Change::kNone;
    // Its op did nothing, so what happens to the value is another label's business.
    bool follows = false;
  };

  void Add(const std::string& key, const Label& label);
  // Null if there is none.
  const Label* Find(const std::string& key) const;
  bool IsLabelled(ValueId value) const {
    return value.index < first_labels_.size() && first_labels_[value.index] != kNoLabel;
  }
  const std::map<std::string, size_t>& keys() const { return *keys_; }

  // Whether a node is there because of a change, which then concerns the labels that it leads to.
  Change ChangeOf(NodeId node) const {
    return node.index < changes_.size() ? changes_[node.index] : Change::kNone;
  }
  void Mark(NodeId node, Change change);

  // Comes before the uses are moved.
  void NoteReplacement(const Graph& graph, ValueId from, ValueId to);

  // Of the replacements to come. Only the rule engine knows better than this.
  Change cause = Change::kRequired;
  // The JSON of the exported program. Empty if it is not known, or the graph no longer follows it.
  Bytes program;
  bool lost = false;
  // Weights that folding has removed, but that a call which is handed back may still read.
  std::vector<Input> folded;
  // The other members of its archive, by their paths below the root.
  std::map<std::string, Bytes> files;

 private:
  static constexpr uint32_t kNoLabel = UINT32_MAX;

  void Link(uint32_t label, ValueId value);

  // Flat, since every rewrite goes through them, and the first copies them.
  std::vector<Label> labels_;
  std::vector<uint32_t> first_labels_;  // by value
  std::vector<uint32_t> next_labels_;   // by label: another of the same value
  std::vector<Change> changes_;         // by node
  // Copies share them until a label is added.
  std::shared_ptr<std::map<std::string, size_t>> keys_ =
      std::make_shared<std::map<std::string, size_t>>();
};

// The strongest change to the value that a label has, or to the unlabelled values beneath it.
Change ChangeOf(const Graph& graph, const Lineage& lineage, const Lineage::Label& label);

// Null for a graph that came from no program.
const Lineage* LineageOf(const Graph& graph);
Lineage* EditLineage(Graph& graph);
Lineage& StartLineage(Graph& graph);
void DropLineage(Graph& graph);

}  // namespace graphopt
