// The registry of rules, and of the functions that they call. docs/rule-language.md has the syntax.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/status/statusor.h"
#include "graphopt/ir/op_table.h"
#include "graphopt/patterns/match.h"
#include "graphopt/patterns/term.h"

namespace graphopt {

// What a rule promises, from the most to the least.
enum class Numerics : uint8_t { kExact, kRounding, kLossy };
// Optimize() runs the first four in turn, each with the rules of those before it.
enum class Phase : uint8_t { kCanonicalize, kRewrite, kRaise, kDecompose, kLower };

std::string ToString(Numerics numerics);
std::string ToString(Phase phase);

struct RuleInfo {
  std::string name;
  Numerics numerics = Numerics::kExact;
  std::vector<Phase> phases = {Phase::kRewrite};
  // Where several rules match a node, the highest goes first, and then the first registered.
  int priority = 0;
  // Whether the pattern's inner nodes may have users outside the match.
  bool shared = false;
  // It only picks a spelling for other rules or for a plan, so a written program is left as it was.
  bool respells = false;
  // Set by the registry: "file:line:column", and the rule in the rule language.
  std::string place = {};
  std::string text = {};
};

using ExtraCheck = std::function<bool(const Match&)>;

// Registries share nothing, and a copy is independent. A const registry serves any number of
// threads, if the callbacks in it do.
class Registry {
 public:
  // A registry with the built-in functions and no rules. It rewrites graphs that use `ops`.
  explicit Registry(std::shared_ptr<const OpTable> ops = OpTable::Builtin());
  // The same with the built-in rules.
  static Registry Builtin(std::shared_ptr<const OpTable> ops = OpTable::Builtin());

  Registry(const Registry& other);
  Registry& operator=(const Registry& other);
  ~Registry();

  // After an error the registry is as it was. `file_name` is for messages.
  absl::Status AddRules(std::string_view text, std::string_view file_name = "<rules>");
  absl::Status LoadRules(const std::filesystem::path& path);

  // Makes a predicate, or any other function that only reads, callable in later rules.
  using Function = std::function<absl::StatusOr<Arg>(const Match&, std::span<const Arg>)>;
  absl::Status AddFunction(std::string name, int arity, Function function);
  // The same for a function that adds nodes, which only a replacement may call.
  using Builder = std::function<absl::StatusOr<Arg>(Match&, std::span<const Arg>)>;
  absl::Status AddBuilder(std::string name, int arity, Builder builder);

  // Registers a rule from two functions, each called once, with a Term for each of `names`, to
  // give Terms. `extra_check` finds what the match bound under those names.
  template <size_t N, typename Search, typename Replace>
  absl::Status AddReplacement(const RuleInfo& info, const char* const (&names)[N],
                              const Search& search, const Replace& replace,
                              const ExtraCheck& extra_check = nullptr) {
    const auto unknowns = std::apply([](auto... name) { return std::array{Term::Named(name)...}; },
                                     std::to_array(names));
    return AddReplacement(info, std::apply(search, unknowns), std::apply(replace, unknowns),
                          extra_check);
  }
  absl::Status AddReplacement(const RuleInfo& info, const Terms& search, const Terms& replace,
                              const ExtraCheck& extra_check = nullptr);

  // In order of registration.
  std::vector<RuleInfo> rules() const;
  const std::shared_ptr<const OpTable>& ops() const;

 private:
  friend struct RegistryContents;

  std::unique_ptr<struct RegistryContents> contents_;
};

}  // namespace graphopt
