#include "patterns/internal/rule_index.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "ir/internal/core/graph_internals.h"
#include "ir/internal/ops/ops.h"

namespace graphopt {
namespace {

using Kind = Pattern::Kind;

// Alternatives and operand orders multiply. Past this many, tests are left to the matcher.
constexpr size_t kMaxSignatures = 32;

// The keys of an op and of a constant can collide, which only adds a candidate, as long as no
// path then goes through the wrong op. So their lowest bits differ.
uint64_t KeyOf(OpId op) { return uint64_t{op.index} << 1; }
uint64_t KeyOf(const Arg& constant) { return GraphInternals::Hash(constant) | 1; }
uint64_t BitOf(uint64_t key) { return uint64_t{1} << (key / 2 % 64); }

// Narrows `all` to what also passes one of `more`.
template <typename Signatures>
void Require(Signatures& all, const Signatures& more) {
  if (all.size() * more.size() > kMaxSignatures) return;
  const size_t count = all.size();
  all.resize(count * more.size());
  for (size_t i = all.size(); i-- > 0;) {
    if (i >= count) all[i] = all[i % count];
    all[i].insert(all[i].end(), more[i / count].begin(), more[i / count].end());
  }
}

// A pattern with more calls has so many alternatives that its deeper tests would be dropped again.
constexpr int kManyCalls = 16;
constexpr size_t kShortPath = 2;

int CountCalls(const Pattern& pattern) {
  int calls = pattern.kind == Kind::kCall ? 1 : 0;
  for (const Pattern& child : pattern.children) calls += CountCalls(child);
  return calls;
}

bool IsFree(const Pattern& pattern) {
  return pattern.kind == Kind::kAny || pattern.kind == Kind::kName;
}

}  // namespace

void MarkOps(const OpTable& ops, const Root& root, std::vector<bool>& flags) {
  ForEachTopCall(root.pattern, [&](const Pattern& call) {
    ForEachOp(ops, call, [&](OpId op) { flags[op.index] = true; });
  });
}

void RuleIndex::Add(const std::vector<const Rule*>& rules) {
  for (const Rule* rule : rules) {
    for (int root = 0; root < std::ssize(rule->roots); ++root) {
      const auto entry = static_cast<uint32_t>(entries_.size());
      entries_.push_back({rule, root});
      NoteInner(rule->roots[root].pattern, 0);
      longest_path_ = CountCalls(rule->roots[root].pattern) > kManyCalls ? kShortPath : SIZE_MAX;
      ForEachTopCall(rule->roots[root].pattern, [&](const Pattern& call) {
        for (std::vector<Test>& tests : SignaturesOfCall(call, {})) {
          // One order for all rules, so that they share branches. It puts each op before those
          // below it.
          std::ranges::sort(tests, [](const Test& a, const Test& b) {
            return a.is_op != b.is_op ? a.is_op : a.path < b.path;
          });
          ForEachOp(ops_, call, [&](OpId op) { Insert(op, tests, entry); });
        }
      });
    }
  }
  for (OpId op{0}; IsPrimaryOp(OpOf(op)); ++op.index) {
    if (IsView(OpOf(op))) depths_[op.index] = std::max(depths_[op.index], views_depth_);
  }
}

RuleIndex::Signatures RuleIndex::SignaturesOf(const Pattern& pattern, const Path& path) const {
  Signatures all = {{}};
  if (path.size() > longest_path_) return all;
  switch (pattern.kind) {
    case Kind::kLiteral: return {{{path, KeyOf(pattern.literal), false}}};
    case Kind::kCall:
      if (!pattern.op) return all;
      if (Signatures below = SignaturesOfCall(pattern, path); below.size() <= kMaxSignatures) {
        all = std::move(below);
      }
      for (std::vector<Test>& tests : all) tests.push_back({path, KeyOf(pattern.op), true});
      return all;
    case Kind::kAll:
      for (const Pattern& child : pattern.children) Require(all, SignaturesOf(child, path));
      return all;
    case Kind::kEither: {
      Signatures any;
      for (const Pattern& child : pattern.children) {
        const Signatures some = SignaturesOf(child, path);
        any.insert(any.end(), some.begin(), some.end());
      }
      return any.size() <= kMaxSignatures ? any : all;
    }
    default: return all;
  }
}

// Without the test of the call's own op.
RuleIndex::Signatures RuleIndex::SignaturesOfCall(const Pattern& call, const Path& path) const {
  Signatures any;
  const int orders = call.op && ops_[call.op].commutes != nullptr ? 2 : 1;
  for (int swap = 0; swap < orders; ++swap) {
    Signatures all = {{}};
    for (int i = 0; i < std::ssize(call.children); ++i) {
      // A path does not go into a list of tensors.
      if (IsFree(call.children[i]) || ops_[call.op].params[i].kind == Param::Kind::kTensors)
        continue;
      Path below = path;
      below.push_back(i < 2 ? i ^ swap : i);
      Require(all, SignaturesOf(call.children[i], below));
    }
    std::ranges::move(all, std::back_inserter(any));
  }
  return any;
}

void RuleIndex::Insert(OpId op, const std::vector<Test>& tests, uint32_t entry) {
  uint32_t at = op.index;
  for (const Test& test : tests) {
    std::vector<Branch>& branches = trie_[at].branches;
    auto branch = std::ranges::find(branches, test.path, &Branch::path);
    if (branch == branches.end()) branch = branches.insert(branch, {test.path, {}});
    branch->filter |= BitOf(test.key);
    branch->last_entry = entry;
    at = branch->children.try_emplace(test.key, trie_.size()).first->second;
    if (at == trie_.size()) trie_.emplace_back();
  }
  std::vector<uint32_t>& entries = trie_[at].entries;
  if (entries.empty() || entries.back() != entry) entries.push_back(entry);
}

void RuleIndex::NoteInner(const Pattern& pattern, int depth) {
  const bool is_node = pattern.kind == Kind::kCall || pattern.kind == Kind::kViews;
  if (pattern.kind == Kind::kViews) views_depth_ = std::max(views_depth_, depth);
  if (pattern.kind == Kind::kCall && depth > 0)
    ForEachOp(ops_, pattern,
              [&](OpId op) { depths_[op.index] = std::max(depths_[op.index], depth); });
  for (const Pattern& child : pattern.children) NoteInner(child, depth + (is_node ? 1 : 0));
}

RuleIndex::Candidates RuleIndex::Find(const Graph& graph, NodeId node, uint32_t first) const {
  Candidates found;
  Collect(graph, node, graph.op(node).index, first, found);
  if (found.size() > 1) {
    std::ranges::sort(found, {}, [&](uint32_t entry) {
      return std::pair(-int64_t{entries_[entry].rule->info.priority}, entry);
    });
    found.erase(std::ranges::unique(found).begin(), found.end());
  }
  return found;
}

void RuleIndex::Collect(const Graph& graph, NodeId node, uint32_t trie_node, uint32_t first,
                        Candidates& found) const {
  const TrieNode& at = trie_[trie_node];
  for (const uint32_t entry : at.entries) {
    if (entry >= first) found.push_back(entry);
  }
  for (const Branch& branch : at.branches) {
    if (branch.last_entry < first) continue;
    // Tests higher in the trie have checked the ops on the way.
    NodeId owner = node;
    for (size_t i = 0; i + 1 < branch.path.size(); ++i)
      owner = graph.producer(graph.value_arg(owner, branch.path[i]));
    uint64_t key = 0;
    if (const ValueId value = graph.value_arg(owner, branch.path.back())) {
      if (!graph.producer(value)) continue;
      key = KeyOf(graph.op(graph.producer(value)));
    } else if (const Arg* constant = graph.constant_arg(owner, branch.path.back())) {
      key = KeyOf(*constant);
    } else {
      continue;
    }
    if ((branch.filter & BitOf(key)) == 0) continue;
    if (const auto child = branch.children.find(key); child != branch.children.end()) {
      Collect(graph, node, child->second, first, found);
    }
  }
}

}  // namespace graphopt
