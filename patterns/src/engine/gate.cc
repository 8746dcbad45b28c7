#include "patterns/src/engine/gate.h"

namespace graphopt {
namespace {

bool NamesResult(const Pattern& root, int slot) {
  return root.kind == Pattern::Kind::kAll && root.children.size() == 2 &&
         root.children[0].kind == Pattern::Kind::kCall && !root.children[0].op &&
         root.children[0].result <= 0 && root.children[1].slot == slot;
}

bool NamesFirstOperand(const OpTable& ops, const Pattern& root, int slot) {
  bool always = true;
  ForEachTopCall(root, [&](const Pattern& call) {
    always = always && call.op && ops[call.op].commutes == nullptr && !call.children.empty() &&
             call.children[0].kind == Pattern::Kind::kName && call.children[0].slot == slot;
  });
  return always;
}

}  // namespace

Gate::Gate(const OpTable& ops, const Rule& rule) {
  if (!rule.built_in || rule.roots.size() > 1 || rule.checks.empty() ||
      !rule.checks[0].slots.empty())
    return;
  const Expr* first = &rule.checks[0].expr;
  while (first->kind == Expr::Kind::kAnd) first = first->children.data();
  asks_of_operand_ = first->kind == Expr::Kind::kNotEqual &&
                     first->children[1].kind == Expr::Kind::kLiteral &&
                     first->children[1].literal.is_none();
  if (asks_of_operand_) first = first->children.data();
  if (first->kind != Expr::Kind::kFunction || !first->function->local ||
      first->children.size() != 1 || first->children[0].kind != Expr::Kind::kName)
    return;
  const Pattern& root = rule.roots[0].pattern;
  const int slot = first->children[0].slot;
  if (asks_of_operand_ ? NamesFirstOperand(ops, root, slot) : NamesResult(root, slot))
    function_ = first->function.get();
}

bool Gate::Refuses(Match& match, NodeId node) const {
  const Graph& graph = match.graph();
  if (graph.num_results(node) == 0) return false;
  const Arg asked = asks_of_operand_ ? graph.arg(node, 0) : graph.result(node);
  const absl::StatusOr<Arg> answer = function_->call(match, {&asked, 1});
  return answer.ok() && *answer == (asks_of_operand_ ? Arg() : Arg(false));
}

}  // namespace graphopt
