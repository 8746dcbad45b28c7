#include "runtime/src/prove/prover.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <utility>

#include "ir/internal/support/status.h"
#include "runtime/src/check/mentions.h"
#include "runtime/src/prove/execution/execution.h"
#include "runtime/src/prove/suspects.h"
#include "runtime/src/prove/terms/polynomials.h"
#include "runtime/src/prove/terms/reductions.h"

namespace graphopt {
namespace {

constexpr const char* kOneGraph = "one graph and its inputs";

}  // namespace

namespace prove {
namespace {

constexpr int kLeastRank = 4;
constexpr int kLeastItems = 3;
// A later case may give a counterexample where the first gave none.
constexpr int kMostDoubts = 6;
constexpr int kMostSplits = 500;

// A model's 0.70710678 means the square root of a half. So where the checks hold a number within
// f32's rounding of a constant, the proof is about that constant.
void FixNearConstants() {
  std::map<Term, std::vector<long double>> limits;  // the upper one, and the lower one
  for (const Term fact : FactsOn(kValues, 0)) {
    const Term atom = fact->is(Kind::kNot) ? fact->args[0] : fact;
    const Weighted parts = atom->is(Kind::kPositive) ? MonomialsOf(atom->args[0]) : Weighted{};
    if (parts.size() != 2 || parts[0].first != 1 || !parts[1].first->is(Kind::kVariable)) continue;
    std::vector<long double>& own = limits[parts[1].first];
    own.resize(2, NAN);
    own[(parts[1].second > 0) == (atom == fact)] = -parts[0].second / parts[1].second;
  }
  for (const auto& [variable, ends] : limits) {
    if (!(ends[0] >= ends[1] && ends[0] - ends[1] <= 0x1p-21L * std::fabs(ends[0]))) continue;
    Current().reach.met_near_constants = true;
    Require(Equal(variable, Number((ends[0] + ends[1]) / 2)));
  }
}

class Prover {
 public:
  Prover(const Registry& registry, const Rule& rule, Z3& z3)
      : registry_(registry),
        rule_(rule),
        z3_(z3),
        context_(rule.info.numerics == Numerics::kRounding) {
    const Mentions mentions = MentionsOf(registry, rule);
    context_.reach = {std::max(kLeastRank, mentions.rank + 1),
                      std::max(kLeastItems, mentions.items + 1)};
  }

  absl::StatusOr<RuleProof> Run() {
    try {
      for (std::vector<Case> pending(1); !pending.empty() && doubts_ < kMostDoubts;) {
        Case current = std::move(pending.back());
        pending.pop_back();
        for (const Suspect& suspect : Explore(current, pending)) {
          GO_ASSIGN_OR_RETURN(std::string found, Confirm(registry_, rule_, suspect));
          if (found.empty()) continue;
          return RuleProof{RuleProof::Verdict::kRefuted, "a failed proof, and the reference device",
                           kOneGraph, Cat("not ", rule_.info.numerics), std::move(found)};
        }
      }
    } catch (const TooMuchWork&) {
      Note("it has too many cases");
    }
    if (cases_ == 0) Note("the prover found no case in which it fires");
    if (!reason_.empty()) return RuleProof{RuleProof::Verdict::kTested, "", "", reason_, ""};
    return RuleProof{RuleProof::Verdict::kProved, Method(), Scope(), "", ""};
  }

 private:
  void Note(const std::string& reason) {
    // Other cases would keep Z3 as long.
    doubts_ += reason.starts_with("Z3 gave up") ? kMostDoubts : 1;
    if (reason_.empty()) reason_ = reason;
  }

  std::vector<Suspect> Explore(Case& current, std::vector<Case>& pending) {
    const Case::Entered entered(current);
    Arrays roots;
    std::optional<Doubt> doubt;
    try {
      current.Normalize();
      if (current.depth() > kMostSplits) throw TooMuchWork{};
      Execution execution(registry_, rule_);
      roots = execution.MakeRoots();
      doubt = ProveOneResult(roots, execution.Replace(roots));
    } catch (const Split& split) {
      for (auto fact = split.alternatives.rbegin(); fact != split.alternatives.rend(); ++fact)
        pending.push_back(current.With(*fact));
    } catch (const Impossible&) {
      return {};
    } catch (const OutOfReach& out) {
      if (goals_.IsPossible()) doubt = {out.reason};
    }
    if (!doubt) return {};
    Note(doubt->reason);
    return roots.empty() ? std::vector<Suspect>{} : SuspectsOf(registry_, z3_, roots, *doubt);
  }

  // What a case assumes of one result, such as that it is not empty, must not bind the others.
  std::optional<Doubt> ProveOneResult(const Arrays& roots, const Arrays& replacements) {
    const int which = Choose(context_.Place(0, this), static_cast<int>(roots.size()));
    const Array& before = roots[which];
    const Array& after = replacements[which];
    if (!after) return std::nullopt;
    for (const Array& side : {before, after}) {
      for (const Term size : side->shape.sizes) Require(Positive(size));
    }
    if (context_.real) FixNearConstants();
    if (CurrentCase().has_grown()) throw Split({Bool(true)});
    Indices indices;
    for (const Term size : before->shape.sizes) indices.Add(size);
    const auto element = [&](const Array& side) {
      Terms index = indices.all;
      for (size_t dim = 0; dim < index.size(); ++dim)
        index[dim] = Clipped(side->shape.FromEnd(index.size() - 1 - dim), index[dim]);
      context_.domain.clear();
      const Term value = At(side, index);
      return std::pair(value, context_.domain);
    };
    const auto [a, given] = element(before);
    const auto [b, needed] = element(after);
    std::optional<Doubt> doubt = goals_.Prove(a, b, given, needed);
    ++cases_;
    return doubt;
  }

  std::string Method() const {
    std::vector<std::string> parts = {context_.real ? "algebra over the reals" : "normal forms"};
    parts.insert(parts.end(), goals_.methods().begin(), goals_.methods().end());
    return Join(parts);
  }

  std::string Scope() const {
    const Reach& reach = context_.reach;
    return Cat(
        context_.real ? "the same real function wherever the match is defined, with constants "
                        "equal to 14 digits; "
                        "rounding, overflow and non-finite values are only tested"
                      : "the same bits for every value",
        "; every dtype and size that it takes, up to rank ", reach.rank,
        reach.met_lists ? Cat("; lists of up to ", reach.items, " tensors") : "",
        reach.met_near_constants ? "; a number that a check fixes to 7 digits counts as exact" : "",
        reach.met_any_op ? "; pointwise ops of up to 3 tensors" : "",
        reach.met_numbers && !context_.real ? "; integer constants below 2^53" : "");
  }

  const Registry& registry_;
  const Rule& rule_;
  Z3& z3_;
  Context context_;
  GoalProver goals_{z3_};
  std::string reason_;
  int doubts_ = 0;
  int cases_ = 0;
};

}  // namespace

absl::StatusOr<RuleProof> Attempt(const Registry& registry, const Rule& rule) {
  GO_ASSIGN_OR_RETURN(const std::unique_ptr<Z3> z3, Z3::Open());
  if (rule.info.numerics == Numerics::kLossy)
    return RuleProof{RuleProof::Verdict::kTested, "", "", "a lossy rule promises nothing", ""};
  return Prover(registry, rule, *z3).Run();
}

}  // namespace prove

std::string ToString(RuleProof::Verdict verdict) {
  return std::array{"proved", "refuted", "tested"}[static_cast<size_t>(verdict)];
}

absl::StatusOr<RuleProof> ProveRule(const Registry& registry, std::string_view rule,
                                    uint64_t seed) {
  GO_ASSIGN_OR_RETURN(const Rule* found, FindRule(registry, rule));
  GO_RETURN_IF_ERROR(prove::Z3::Open().status());
  GO_ASSIGN_OR_RETURN(const RuleCheck check, CheckRule(registry, rule, seed));
  const auto by_search = [&](const std::string& reason) {
    return RuleProof{check.refuted ? RuleProof::Verdict::kRefuted : RuleProof::Verdict::kTested,
                     "search on the reference device",
                     check.refuted ? kOneGraph
                     : check.ok()  ? check.summary
                                   : Cat(check.instances, " instances"),
                     reason,
                     check.counterexample,
                     check.instances == 0};
  };
  if (!check.counterexample.empty()) return by_search(check.summary);
  GO_ASSIGN_OR_RETURN(RuleProof proof, At(prove::Attempt(registry, *found), rule));
  if (proof.verdict == RuleProof::Verdict::kTested)
    return by_search(check.ok() ? proof.reason : Cat(proof.reason, ", and ", check.summary));
  // An identity over the reals says nothing of overflow, and a rule that never fires, nothing at
  // all.
  const bool needs_search = found->info.numerics == Numerics::kRounding || check.instances == 0;
  if (proof.verdict == RuleProof::Verdict::kProved && needs_search && !check.ok())
    return by_search(Cat("the search must pass too, but ", check.summary));
  return proof;
}

}  // namespace graphopt
