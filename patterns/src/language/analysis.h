// What can be told of a pattern when it is loaded.
#pragma once

#include "patterns/internal/rule.h"

namespace graphopt {

// Refuses a root that could match something other than an op's result, and fills in the rest of
// `root` from its pattern.
absl::Status AnalyzeRoot(Root& root, const OpTable& ops);

// Whether some position of `pattern` that holds an argument binds `slot` in every match.
bool AlwaysBinds(const Pattern& pattern, int slot);

// kinds.cc. Refuses a pattern that asks for what an argument cannot be, and converts its constants
// as a call's are.
absl::Status CheckKinds(Rule& rule, const OpTable& ops);

// Refuses a rule that needs an op which an earlier phase always replaces.
absl::Status CheckReachable(const Rule& rule, const RegistryContents& contents);

}  // namespace graphopt
