// The fast structures of the pattern engine against naive ones.
#include "patterns/src/engine/matcher.h"

#include <algorithm>
#include <set>

#include "ir/internal/ops/ops.h"
#include "patterns/internal/rule_index.h"
#include "patterns/src/engine/dependence.h"
#include "runtime/src/check/random.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

// Few ops and few operands, so that patterns match often and some values have many users.
Graph DenseGraph(Random& random, int size) {
  Graph graph;
  std::vector<ValueId> pool = {Must(graph.AddInput("a", {DType::kF32, {2, 2}})),
                               Must(graph.AddInput("b", {DType::kF32, {2, 2}}))};
  const auto any = [&] {
    return pool[random.Between(0, random.Chance(0.4) ? 1 : std::ssize(pool) - 1)];
  };
  while (graph.num_nodes() < size) {
    const Arg second = random.Chance(0.8) ? Arg(any()) : Arg(random.Between(1, 2));
    pool.push_back(Must(random.Chance(0.4)
                            ? graph.Add(random.Pick({"neg", "abs", "t"}), {any()})
                            : graph.Add(random.Pick({"add", "mul", "sub"}), {any(), second})));
  }
  return graph;
}

std::string RandomPattern(Random& random, int depth, bool must_call = false) {
  if (!must_call && (depth == 0 || random.Chance(0.3)))
    return random.Pick({"x", "x", "y", "z", "_"});
  const std::string first = RandomPattern(random, std::max(depth - 1, 0));
  switch (random.Between(0, must_call ? 3 : 6)) {
    case 0: return Cat(random.Pick({"neg", "abs"}), "(", first, ")");
    case 1: return Cat(random.Pick({"add", "mul"}), "(", first, ", ", random.Between(1, 2), ")");
    case 2:
    case 3:
      return Cat(random.Pick({"add", "mul", "sub"}), "(", first, ", ",
                 RandomPattern(random, std::max(depth - 1, 0)), ")");
    case 4: return Cat("(", first, " | ", RandomPattern(random, depth - 1), ")");
    case 5: return Cat("neg?(", first, ")");
    default: return Cat("views(", first, ")");
  }
}

// The roots, then what each name is bound to.
using Found = std::set<std::vector<std::string>>;
using Bindings = std::vector<Arg>;

// Every way to match, by the definition of each kind of pattern.
std::vector<Bindings> AllMatches(const Graph& graph, const Pattern& pattern, const Arg& subject,
                                 const Bindings& given) {
  std::vector<Bindings> found;
  const auto include = [&](const std::vector<Bindings>& more) {
    found.insert(found.end(), more.begin(), more.end());
  };
  const NodeId node = subject.is_value() ? graph.producer(subject.value()) : NodeId{};
  if (pattern.kind == Pattern::Kind::kAny ||
      (pattern.kind == Pattern::Kind::kLiteral && SameValue(pattern.literal, subject))) {
    found = {given};
  } else if (pattern.kind == Pattern::Kind::kName &&
             (given[pattern.slot].is_none() || given[pattern.slot] == subject)) {
    found = {given};
    found[0][pattern.slot] = subject;
  } else if (pattern.kind == Pattern::Kind::kEither || pattern.kind == Pattern::Kind::kViews) {
    for (const Pattern& child : pattern.children) include(AllMatches(graph, child, subject, given));
    if (pattern.kind == Pattern::Kind::kViews && node && OpOf(graph, node) == Op::kT)
      include(AllMatches(graph, pattern, graph.arg(node, 0), given));
  } else if (pattern.kind == Pattern::Kind::kCall && node && graph.op(node) == pattern.op) {
    Args args = graph.args(node);
    const bool commutes =
        (OpOf(pattern.op) == Op::kAdd || OpOf(pattern.op) == Op::kMul) && args[1].is_value();
    for (int order = 0; order < (commutes ? 2 : 1); ++order) {
      if (order == 1) std::swap(args[0], args[1]);
      std::vector<Bindings> partial = {given};
      for (size_t i = 0; i < args.size(); ++i) {
        for (const Bindings& so_far : std::exchange(partial, {})) {
          for (Bindings& extended : AllMatches(graph, pattern.children[i], args[i], so_far))
            partial.push_back(std::move(extended));
        }
      }
      include(partial);
    }
  }
  return found;
}

std::vector<std::string> Key(std::span<const NodeId> roots, const Bindings& bindings) {
  std::vector<std::string> key;
  for (const NodeId root : roots) key.push_back(Cat(root.index));
  for (const Arg& arg : bindings) key.push_back(ToString(arg));
  return key;
}

// Tries every node, or every pair of nodes.
Found NaiveMatches(const Graph& graph, const Rule& rule) {
  Found found;
  for (const NodeId first : graph.nodes()) {
    for (const Bindings& bindings : AllMatches(graph, rule.roots[0].pattern, graph.result(first),
                                               Bindings(rule.names.size()))) {
      if (rule.roots.size() == 1) found.insert(Key(std::array{first}, bindings));
      for (NodeId second = graph.first(); second && rule.roots.size() == 2;
           second = graph.next(second)) {
        if (second == first) continue;
        for (const Bindings& both :
             AllMatches(graph, rule.roots[1].pattern, graph.result(second), bindings)) {
          found.insert(Key(std::array{first, second}, both));
        }
      }
    }
  }
  return found;
}

TEST(Matcher, FindsWhatANaiveOneFindsFromEitherRoot) {
  Random random(1);
  size_t matches = 0;
  for (int round = 0; round < 12; ++round) {
    const Graph graph = DenseGraph(random, 40);
    Registry registry;
    for (int i = 0; i < 40; ++i) {
      // A second root is found from a tensor, so it shares one that can be nothing else.
      const std::string roots = i % 2 == 0 ? RandomPattern(random, 3, true)
                                           : Cat("add(views(w), ", RandomPattern(random, 1),
                                                 "), mul(neg?(w), ", RandomPattern(random, 2), ")");
      Must(registry.AddRules(Cat("rule r", i, " exact shared { match ", roots, " replace None }")));
    }
    std::vector<const Rule*> rules;
    for (const auto& rule : RegistryContents::Of(registry).rules) rules.push_back(rule.get());
    RuleIndex index(graph.ops());
    index.Add(rules);
    UserIndex users(graph);
    Matcher matcher(graph, users);
    std::vector<Found> found(index.entries().size());
    for (const NodeId node : graph.nodes()) {
      for (const uint32_t entry : index.Find(graph, node)) {
        const Rule& rule = *index.entries()[entry].rule;
        matcher.Run(rule, index.entries()[entry].root, node, [&] {
          Bindings bindings(rule.names.size());
          matcher.CopyBindings(bindings);
          found[entry].insert(Key(matcher.roots(), bindings));
          return false;
        });
      }
    }
    for (size_t entry = 0; entry < found.size(); ++entry) {
      const Rule& rule = *index.entries()[entry].rule;
      ASSERT_EQ(found[entry], NaiveMatches(graph, rule)) << rule.info.text << PrintGraph(graph);
      matches += found[entry].size();
    }
  }
  EXPECT_GT(matches, 2000);
}

TEST(Dependence, AgreesWithAPlainSearchWhileTheGraphChanges) {
  Random random(2);
  Graph graph = DenseGraph(random, 80);
  const std::vector<NodeId> nodes = graph.nodes();
  Dependence dependence(graph);
  int dependent = 0;
  for (int step = 0; step < 5000; ++step) {
    // A few targets come again and again, as scales do.
    const ValueId value = graph.result(nodes[random.Between(random.Chance(0.8) ? 75 : 0, 79)]);
    const ValueId source{static_cast<uint32_t>(random.Between(0, graph.value_id_limit() - 1))};
    const bool expected = !FindPath(graph, source, value).empty();
    ASSERT_EQ(dependence.DependsOn(value, source), expected) << step;
    dependent += expected ? 1 : 0;
    if (step % 100 != 0) continue;
    const int64_t later = random.Between(1, 79);
    const ValueId from = graph.result(nodes[later]);
    for (UseId use = graph.first_use(from); use; use = graph.next_use(use))
      dependence.Forget(graph.user(use));
    graph.ReplaceUses(from, graph.result(nodes[random.Between(0, later - 1)]));
  }
  EXPECT_GT(dependent, 100);
}

TEST(CommonSubexpressions, AllGoEvenAmongVeryManyUsers) {
  Random random(3);
  for (int round = 0; round < 20; ++round) {
    Graph graph = DenseGraph(random, 300);
    for (const NodeId node : graph.nodes()) graph.AddOutput({graph.result(node)});
    Registry registry;
    Must(registry.AddRules(
        "rule r exact shared { match neg(neg(x)) | t(t(x)) | mul(x, 1) replace x }"));
    Must(Optimize(graph, registry));
    Must(Verify(graph));
    std::set<std::vector<std::string>> distinct;
    for (const NodeId node : graph.nodes()) {
      std::vector<std::string> key =
          Key({}, Bindings{graph.arg(node, 0),
                           graph.op_def(node).params.size() > 1 ? graph.arg(node, 1) : Arg()});
      if (graph.op_def(node).commutes != nullptr) std::ranges::sort(key);
      key.push_back(graph.op_def(node).name);
      EXPECT_TRUE(distinct.insert(key).second) << Join(key);
    }
  }
}

}  // namespace
}  // namespace graphopt::test
