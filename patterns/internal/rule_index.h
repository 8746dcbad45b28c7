// Picks the few rules that may match at a node, at a cost that does not grow with the rest.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "patterns/internal/rule.h"

namespace graphopt {

// A trie over the ops and constants that patterns demand at each position below their root.
class RuleIndex {
 public:
  // A rule, entered through one of its roots.
  struct Entry {
    const Rule* rule;
    int root;
  };
  // Positions in entries().
  using Candidates = absl::InlinedVector<uint32_t, 8>;

  explicit RuleIndex(const OpTable& ops) : ops_(ops), trie_(ops.size()), depths_(ops.size()) {}

  // Their entries go after those that are there.
  void Add(const std::vector<const Rule*>& rules);

  const std::vector<Entry>& entries() const { return entries_; }
  // Includes every entry from `first` on that matches at `node`. They are in the order to try them:
  // by priority, and then as they were added.
  Candidates Find(const Graph& graph, NodeId node, uint32_t first = 0) const;

  // How far below a root some pattern has this op, or 0.
  int DepthOf(OpId op) const { return depths_[op.index]; }

 private:
  // From the root, the argument to follow at each step.
  using Path = absl::InlinedVector<uint16_t, 8>;
  struct Test {
    Path path;
    uint64_t key;
    bool is_op;
  };
  // Every match passes all the tests of at least one signature.
  using Signatures = std::vector<std::vector<Test>>;
  struct Branch {
    Path path;
    absl::flat_hash_map<uint64_t, uint32_t> children;
    uint64_t filter = 0;      // has the bit of each child's key, which spares most searches
    uint32_t last_entry = 0;  // of all that it leads to
  };
  struct TrieNode {
    std::vector<uint32_t> entries;
    std::vector<Branch> branches;
  };

  Signatures SignaturesOf(const Pattern& pattern, const Path& path) const;
  Signatures SignaturesOfCall(const Pattern& call, const Path& path) const;
  void Insert(OpId op, const std::vector<Test>& tests, uint32_t entry);
  void NoteInner(const Pattern& pattern, int depth);
  void Collect(const Graph& graph, NodeId node, uint32_t trie_node, uint32_t first,
               Candidates& found) const;

  const OpTable& ops_;
  std::vector<Entry> entries_;
  std::vector<TrieNode> trie_;  // the first ones are the roots, by op
  std::vector<int> depths_;     // by op
  int views_depth_ = 0;
  size_t longest_path_ = 0;  // for the rule in hand
};

// Calls `visit` on each op that the kCall pattern `call` admits.
template <typename F>
void ForEachOp(const OpTable& ops, const Pattern& call, const F& visit) {
  if (call.op) return visit(call.op);
  for (OpId op{0}; op.index < ops.size(); ++op.index) {
    if ((call.any_op || ops[op].pointwise) && ops[op].pure) visit(op);
  }
}

// Sets the flag, by op, of each op that can stand at `root`.
void MarkOps(const OpTable& ops, const Root& root, std::vector<bool>& flags);

}  // namespace graphopt
