#include "graphopt/patterns/registry.h"

#include <utility>

#include "ir/internal/support/file.h"
#include "patterns/src/functions/functions.h"
#include "patterns/src/language/parser.h"
#include "patterns/src/language/term_printer.h"

namespace graphopt {
namespace {

struct EmbeddedFile {
  std::string_view name;
  std::string_view text;
};

absl::Status Parse(RegistryContents& contents, std::string_view text, std::string_view file_name,
                   const ExtraCheck& extra_check) {
  auto ops = contents.ops;
  auto rules = contents.rules;
  auto functions = contents.functions;
  auto definitions = contents.definitions;
  auto patterns = contents.patterns;
  const absl::Status status = RuleParser(text, file_name, contents).ParseFile(extra_check);
  if (status.ok()) return status;
  contents.ops = std::move(ops);
  contents.functions = std::move(functions);
  contents.definitions = std::move(definitions);
  contents.patterns = std::move(patterns);
  contents.rules = std::move(rules);
  contents.rules_by_name.clear();
  for (const auto& rule : contents.rules) contents.rules_by_name[rule->info.name] = rule;
  return status;
}

absl::Status AddCallable(RegistryContents& contents, std::string name, FunctionDef def) {
  if (!IsPlainName(name) || def.arity < 0) return Invalid("'", name, "' cannot name a function");
  contents.Forget(name);
  contents.functions[std::move(name)] = std::make_shared<const FunctionDef>(std::move(def));
  return absl::OkStatus();
}

}  // namespace

const Rule* RegistryContents::LoweringOf(OpId op) const {
  for (const auto& rule : rules) {
    bool is_root = false;
    ForEachTopCall(rule->roots[0].pattern,
                   [&](const Pattern& call) { is_root = is_root || call.op == op; });
    if (is_root && rule->InPhase(Phase::kLower)) return rule.get();
  }
  return nullptr;
}

std::string ToString(Numerics numerics) {
  return std::array{"exact", "rounding", "lossy"}[static_cast<size_t>(numerics)];
}

std::string ToString(Phase phase) {
  return std::array{"canonicalize", "rewrite", "raise", "decompose",
                    "lower"}[static_cast<size_t>(phase)];
}

Registry::Registry(std::shared_ptr<const OpTable> ops)
    : contents_(std::make_unique<RegistryContents>()) {
  contents_->ops = std::move(ops);
  AddBuiltinFunctions(*contents_);
}

Registry Registry::Builtin(std::shared_ptr<const OpTable> ops) {
  // These rules mean the built-in ops, even where `ops` has given their names to others.
  Registry registry;
  registry.contents_->loading_built_ins = true;
  for (const EmbeddedFile& file : std::initializer_list<EmbeddedFile>{
#include "builtin_rules.inc"
       }) {
    // Unlike AddRules(), this copies no tables to go back to.
    const absl::Status status = RuleParser(file.text, file.name, *registry.contents_).ParseFile();
    if (!status.ok()) CheckFailed(__FILE__, __LINE__, status.ToString().c_str());
  }
  registry.contents_->loading_built_ins = false;
  registry.contents_->ops = std::move(ops);
  return registry;
}

Registry::Registry(const Registry& other)
    : contents_(std::make_unique<RegistryContents>(*other.contents_)) {}

Registry& Registry::operator=(const Registry& other) {
  if (this != &other) *contents_ = *other.contents_;
  return *this;
}

Registry::~Registry() = default;

absl::Status Registry::AddRules(std::string_view text, std::string_view file_name) {
  return Parse(*contents_, text, file_name, nullptr);
}

absl::Status Registry::LoadRules(const std::filesystem::path& path) {
  GO_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  if (text.empty()) return Invalid(path.string(), ": the file is empty");
  return AddRules(text, path.string());
}

absl::Status Registry::AddFunction(std::string name, int arity, Function function) {
  return AddCallable(*contents_, std::move(name), {.arity = arity, .call = std::move(function)});
}

absl::Status Registry::AddBuilder(std::string name, int arity, Builder builder) {
  return AddCallable(*contents_, std::move(name),
                     {.arity = arity, .builds = true, .call = std::move(builder)});
}

absl::Status Registry::AddReplacement(const RuleInfo& info, const Terms& search,
                                      const Terms& replace, const ExtraCheck& extra_check) {
  return Parse(*contents_, RuleText(info, search, replace), Cat("<", info.name, ">"), extra_check);
}

std::vector<RuleInfo> Registry::rules() const {
  std::vector<RuleInfo> all;
  all.reserve(contents_->rules.size());
  for (const auto& rule : contents_->rules) all.push_back(rule->info);
  return all;
}

const std::shared_ptr<const OpTable>& Registry::ops() const { return contents_->ops; }

}  // namespace graphopt
