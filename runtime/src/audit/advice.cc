#include "runtime/src/audit/advice.h"

#include <fnmatch.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "ir/internal/support/status.h"

namespace graphopt::audit {
namespace {

// A prediction is too rough to give up the recipe that was asked for, for less than this.
constexpr double kLeastSaving = 0.05;

absl::StatusOr<Audit::Advice> AdviseUnder(const Audit& audit, size_t recipe,
                                          const Timing& seconds) {
  Audit::Advice advice{recipe};
  for (const Audit::Layer& layer : audit.layers) {
    if (layer.Error(recipe) > audit.tolerance) {
      advice.inaccurate.push_back(layer.name);
    } else if (layer.seconds[recipe] >= layer.plain_seconds) {
      advice.too_small.push_back(layer.name);
    }
  }
  std::set<std::string> skipped(advice.inaccurate.begin(), advice.inaccurate.end());
  GO_ASSIGN_OR_RETURN(const double with_small, seconds(recipe, skipped));
  skipped.insert(advice.too_small.begin(), advice.too_small.end());
  GO_ASSIGN_OR_RETURN(advice.seconds, seconds(recipe, skipped));
  // A layer that loses alone may gain in its model, where its casts are fused or shared.
  if (with_small < advice.seconds) {
    advice.too_small.clear();
    advice.seconds = with_small;
  }
  advice.gains = advice.seconds < audit.plain_seconds;
  return advice;
}

}  // namespace

std::vector<std::string> AsGlobs(const Audit& audit, const std::vector<std::string>& skipped) {
  std::vector<std::string> globs;
  for (const std::string& name : skipped) {
    std::vector<std::string> parts = absl::StrSplit(name, '.');
    for (std::string& part : parts) {
      if (!part.empty() && part.find_first_not_of("0123456789") == std::string::npos) part = "*";
    }
    std::string glob = Join(parts, ".");
    const auto matches = [&](const std::string& other) {
      return fnmatch(glob.c_str(), other.c_str(), 0) == 0;
    };
    const int64_t count = std::ranges::count_if(skipped, matches);
    if (count < 2 || !matches(name) ||
        std::ranges::count_if(audit.layers, matches, &Audit::Layer::name) != count)
      glob = name;
    if (std::ranges::count(globs, glob) == 0) globs.push_back(std::move(glob));
  }
  return globs;
}

absl::StatusOr<Audit::Advice> Advise(const Audit& audit, const Timing& seconds) {
  GO_ASSIGN_OR_RETURN(Audit::Advice best, AdviseUnder(audit, audit.asked, seconds));
  double to_beat = std::min(best.seconds, audit.plain_seconds) * (1 - kLeastSaving);
  for (size_t recipe = 0; recipe < audit.recipes.size(); ++recipe) {
    GO_ASSIGN_OR_RETURN(Audit::Advice other, AdviseUnder(audit, recipe, seconds));
    if (other.seconds >= to_beat) continue;
    to_beat = other.seconds;
    best = std::move(other);
  }
  std::vector<std::string> skipped = best.inaccurate;
  if (best.gains) skipped.insert(skipped.end(), best.too_small.begin(), best.too_small.end());
  best.skip = AsGlobs(audit, skipped);
  return best;
}

}  // namespace graphopt::audit
