#include "ir/src/formats/pt2/pt2_sizes.h"

#include <algorithm>
#include <utility>

#include "ir/internal/formats/python_sizes.h"

namespace graphopt {
namespace {

Symbol SymbolFrom(const Json& program, const std::string& name) {
  const Json range = program["range_constraints"][name];
  Symbol symbol{name, std::max<int64_t>(range["min_val"].Int().value_or(0), 0),
                range["max_val"].Int().value_or(INT64_MAX)};
  // PyTorch traces as if no size were 0 or 1, and so records 2 for a size that has no lower bound.
  // Its programs take 0 and 1 all the same.
  if (symbol.min == 2) symbol.min = 0;
  // A size that depends on data has no example. Any will do that is not special.
  constexpr int64_t kOrdinary = 12;
  symbol.example = std::max(symbol.min, std::min(kOrdinary, symbol.max));
  // In the text form, symbols and values share their names.
  while (program["graph_module"]["graph"]["tensor_values"][symbol.name]) symbol.name += "_";
  return symbol;
}

}  // namespace

absl::Status Pt2Sizes::Declare(const Json& program) {
  std::map<std::string, int64_t> hints;
  GO_ASSIGN_OR_RETURN(const std::vector<Json> tensors,
                      program["graph_module"]["graph"]["tensor_values"].Items());
  const bool any = !program["range_constraints"].Items().value_or(std::vector<Json>{}).empty();
  for (size_t i = 0; any && i < tensors.size(); ++i) {
    std::vector<Json> sizes = tensors[i]["sizes"].Items().value_or(std::vector<Json>{});
    sizes.push_back(tensors[i]["storage_offset"]);
    for (const Json& size : sizes) {
      if (const auto text = size["as_expr"]["expr_str"].String(); text.ok())
        hints.emplace(*text, size["as_expr"]["hint"]["as_int"].Int().value_or(-1));
    }
  }
  std::map<std::string, Symbol> found;
  const auto provisional = [&](const std::string& name) {
    if (!found.contains(name)) found[name] = SymbolFrom(program, name);
    return SizeOf(found[name], holds_);
  };
  std::vector<std::pair<int64_t, int64_t>> equations;
  for (const auto& [text, hint] : hints) {
    const absl::StatusOr<int64_t> size = ParsePythonSize(text, provisional);
    if (size.ok() && hint >= 0) equations.emplace_back(*size, hint);
  }
  const SizeBindings examples = SolveSizes(equations);
  for (auto& [name, symbol] : found) {
    if (examples.contains(symbol.name)) symbol.example = examples.at(symbol.name);
    symbol.min = std::min(symbol.min, symbol.example);
    GO_ASSIGN_OR_RETURN(symbols_[name], SizeOf(symbol, holds_));
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Pt2Sizes::Read(const Json& size, const std::set<Symbol>* only) const {
  GO_ASSIGN_OR_RETURN(const Json choice, size.Choice());
  if (choice.key() == "as_int") return choice.Int();
  if (choice.key() == "as_bool") return choice.Bool();
  GO_ASSIGN_OR_RETURN(const std::string_view text, choice["expr_str"].String());
  if (const auto known = known_.find(text); known != known_.end() && only == nullptr)
    return known->second;
  const auto symbol_of = [&](const std::string& name) -> absl::StatusOr<int64_t> {
    if (symbols_.contains(name) &&
        (only == nullptr || only->contains(*PartsOf(symbols_.at(name)).symbol)))
      return symbols_.at(name);
    return Unimplemented(name, " is no size of the program's tensors");
  };
  constexpr size_t kShown = 200;
  GO_ASSIGN_OR_RETURN(const int64_t result,
                      At(ParsePythonSize(text, symbol_of), "the size ", text.substr(0, kShown),
                         text.size() > kShown ? "..." : ""));
  return known_[std::string(text)] = result;
}

}  // namespace graphopt
