#include "patterns/src/language/analysis.h"

#include <algorithm>
#include <optional>
#include <set>

#include "ir/internal/support/status.h"

namespace graphopt {
namespace {

using Kind = Pattern::Kind;

bool IsAlwaysACall(const Pattern& pattern) {
  if (pattern.kind == Kind::kAll) return std::ranges::any_of(pattern.children, IsAlwaysACall);
  if (pattern.kind == Kind::kEither) return std::ranges::all_of(pattern.children, IsAlwaysACall);
  return pattern.kind == Kind::kCall;
}

// Whether `pattern` matches every node of `op`. `seen` gathers names, since a repeated one is a
// condition.
bool MatchesEvery(const Pattern& pattern, OpId op, std::vector<int>& seen) {
  const auto is_free = [&](const Pattern& part) {
    if (part.kind != Kind::kName) return part.kind == Kind::kAny;
    seen.push_back(part.slot);
    return std::ranges::count(seen, part.slot) == 1;
  };
  switch (pattern.kind) {
    case Kind::kCall:
      return pattern.op == op && pattern.result < 0 &&
             std::ranges::all_of(pattern.children, is_free);
    case Kind::kAll:
      return std::ranges::all_of(pattern.children,
                                 [&](const Pattern& part) { return MatchesEvery(part, op, seen); });
    case Kind::kEither:
      return std::ranges::any_of(pattern.children, [&](const Pattern& part) {
        std::vector<int> own = seen;
        return MatchesEvery(part, op, own);
      });
    default: return is_free(pattern);
  }
}

const Rule* FindReplacer(OpId op, const RegistryContents& contents) {
  for (const auto& rule : contents.rules) {
    if (!rule->checks.empty() || rule->info.numerics != Numerics::kExact ||
        rule->roots.size() != 1 || rule->extra_check || !rule->InPhase(Phase::kCanonicalize)) {
      continue;
    }
    std::vector<int> seen;
    if (MatchesEvery(rule->roots[0].pattern, op, seen)) return rule.get();
  }
  return nullptr;
}

// A call that every match needs and that canonicalizing never leaves, or null.
const Pattern* FindUnreachable(const Pattern& pattern, const RegistryContents& contents) {
  if (pattern.kind == Kind::kCall && pattern.op && FindReplacer(pattern.op, contents) != nullptr)
    return &pattern;
  const Pattern* first = nullptr;
  for (const Pattern& child : pattern.children) {
    const Pattern* found = FindUnreachable(child, contents);
    if (found == nullptr && pattern.kind == Kind::kEither) return nullptr;
    if (first == nullptr) first = found;
  }
  return first;
}

void CollectOps(const Expr& expr, const OpTable& ops, std::set<std::string>& names) {
  if (expr.op) names.insert(ops[expr.op].short_name);
  for (const Expr& child : expr.children) CollectOps(child, ops, names);
  if (!expr.definition) return;
  for (const Statement& let : expr.definition->lets) CollectOps(let.expr, ops, names);
  CollectOps(expr.definition->result, ops, names);
}

// What a rule leaves: its own words, unless those need its lets to be understood.
std::string Outcome(const Rule& rule, const OpTable& ops) {
  std::set<std::string> names;
  for (const Statement& let : rule.lets) CollectOps(let.expr, ops, names);
  std::vector<std::string> texts;
  for (const Expr& expr : rule.replacements) {
    CollectOps(expr, ops, names);
    texts.push_back(expr.kind == Expr::Kind::kLiteral ? ToString(expr.literal) : expr.text);
  }
  return rule.lets.empty() || names.empty() ? Join(texts) : Cat("calls of ", Join(names));
}

}  // namespace

absl::Status AnalyzeRoot(Root& root, const OpTable& ops) {
  const bool of_siblings = root.pattern.kind == Kind::kEach;
  if (!IsAlwaysACall(of_siblings ? root.pattern.children[0] : root.pattern))
    return Invalid("a root must be a call of an op, in every alternative");
  std::optional<int> result;
  absl::Status status;
  ForEachTopCall(root.pattern, [&](const Pattern& call) {
    if (result.value_or(call.result) != call.result) {
      status = Invalid("the alternatives of a root must pick the same result");
    }
    if (call.op && !ops[call.op].pure) {
      status = Invalid("'", ops[call.op].short_name, "' is not pure, so no rule may replace it");
    }
    result = call.result;
  });
  root.result = result.value_or(-1);
  return status;
}

bool AlwaysBinds(const Pattern& pattern, int slot) {
  const auto binds = [&](const Pattern& child) { return AlwaysBinds(child, slot); };
  switch (pattern.kind) {
    case Kind::kName: return pattern.slot == slot;
    case Kind::kEither: return std::ranges::all_of(pattern.children, binds);
    case Kind::kEach: return !IsNameOfItem(pattern, slot) && binds(pattern.children[0]);
    case Kind::kDType:
    case Kind::kShape:
    case Kind::kRest: return false;
    default: return std::ranges::any_of(pattern.children, binds);
  }
}

absl::Status CheckReachable(const Rule& rule, const RegistryContents& contents) {
  // Lowering also runs on graphs that were never canonicalized.
  if (rule.InPhase(Phase::kLower)) return absl::OkStatus();
  for (const Root& root : rule.roots) {
    // Within canonicalizing, a root can win by its priority.
    if (rule.InPhase(Phase::kCanonicalize) && rule.info.priority > 0) continue;
    const Pattern* call = FindUnreachable(root.pattern, contents);
    if (call == nullptr) continue;
    const Rule& replacer = *FindReplacer(call->op, contents);
    return Invalid(rule.file_name, ":", call->line, ":", call->column, ": '",
                   (*contents.ops)[call->op].short_name, "' can never match, because ",
                   replacer.info.name, " first turns it into ", Outcome(replacer, *contents.ops));
  }
  return absl::OkStatus();
}

}  // namespace graphopt
