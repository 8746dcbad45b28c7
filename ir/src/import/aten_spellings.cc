#include "ir/internal/import/aten_spellings.h"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>

#include "ir/internal/ops/declared.h"
#include "ir/internal/support/status.h"

namespace graphopt {
namespace {

using Aliasing = Spelling::Aliasing;

// Upsampling by a list of factors, where the op has a parameter for each.
Spelling WithScaleFactors(OpId op) {
  Spelling spelling{.renamed = {{"scale_factors", ""}}, .sized_by_result = "output_size"};
  for (const Param& param : (*OpTable::Builtin())[op].params) {
    if (param.name.starts_with("scales"))
      spelling.renamed.emplace_back(Cat("scale_factors.", spelling.sized_dims++), param.name);
  }
  return spelling;
}

// Without dropout or nested tensors, the CUDA kernels' other arguments and results say nothing.
Spelling CudaAttentionBackward(const char* kernel) {
  Spelling spelling{.implied = {{"kernel", kernel}}, .renamed = {{"grad_out_", "grad_out"}}};
  for (const char* unused : {"return_debug_mask", "cum_seq_q", "cum_seq_k", "max_q", "max_k",
                             "philox_seed", "philox_offset", "grad_input_mask"}) {
    spelling.renamed.emplace_back(unused, "");
  }
  return spelling;
}

Spelling CudaAttention(const char* kernel) {
  Spelling spelling = CudaAttentionBackward(kernel);
  spelling.results = {0, 1, -1, -1, -1, -1, -1, -1, -1};
  return spelling;
}

// The rows' GO_RECORDED clauses. ATen's names have no namespace and no ".default" there.
const auto& RecordedSpellings() {
  static const auto* const kSpellings = [] {
    using enum Spelling::Aliasing;
    using enum Spelling::Arguments;
    auto* all = new std::map<std::string_view, Spelling>;
    OpId op{0};
    const auto add = [&](std::string_view names, Spelling spelling) {
      spelling.op = op;
      for (const auto name : std::views::split(names, ' '))
        GO_CHECK(all->emplace(std::string_view(name.begin(), name.end()), spelling).second);
    };
#define GO_ROW(signature, inference, traits, names, ...) __VA_ARGS__ op.index += 1;
#define GO_RECORDED(...) add(__VA_ARGS__);
#include "ir/src/ops/rows.def"
    return all;
  }();
  return *kSpellings;
}

std::optional<Spelling> FindOutOfPlace(const OpTable& ops, std::string_view name) {
  const auto found = RecordedSpellings().find(name);
  if (found != RecordedSpellings().end()) return found->second;
  const OpId op = FindRecordedOp(ops, name);
  if (!op) return std::nullopt;
  return Spelling{.op = op, .aliasing = IsView(OpOf(op)) ? Aliasing::kAlways : Aliasing::kNever};
}

}  // namespace

OpId FindRecordedOp(const OpTable& ops, std::string_view name) {
  const OpId builtin = OpTable::Builtin()->Find(name);
  const OpId op = builtin ? builtin : ops.Find(name);
  // The call of a declared op is imported as an unknown one, and recognized afterwards.
  return op && DeclarationOf(ops[op]) != nullptr ? OpId{} : op;
}

std::optional<Spelling> FindSpelling(const OpTable& ops, std::string_view target) {
  constexpr std::string_view kAten = "torch.ops.aten.";
  constexpr std::string_view kDefault = ".default";
  if (const OpId own = ops.Find(target);
      own && OpOf(own) == Op::kCustom && DeclarationOf(ops[own]) == nullptr)
    return Spelling{.op = own};
  if (!target.starts_with(kAten)) return FindOutOfPlace(ops, target);
  target.remove_prefix(kAten.size());
  if (target.ends_with(kDefault)) target.remove_suffix(kDefault.size());
  if (std::optional<Spelling> plain = FindOutOfPlace(ops, target)) return plain;

  // "add_.Tensor" is add.Tensor in place, and "slice_copy.Tensor" is slice.Tensor with a copy.
  const std::string_view stem = target.substr(0, target.find('.'));
  const std::string_view overload = target.substr(stem.size());
  // "__ior__.Tensor" is __or__.Tensor in place.
  if (stem.starts_with("__i")) {
    std::optional<Spelling> spelling = FindOutOfPlace(ops, "__" + std::string(target.substr(3)));
    if (spelling) spelling->in_place = true;
    return spelling;
  }
  // "add.out" and "pow.Scalar_out" write the argument 'out'. Elsewhere such names follow no rule.
  if (overload == ".out" || overload.ends_with("_out")) {
    std::optional<Spelling> spelling =
        FindOutOfPlace(ops, target.substr(0, target.size() - std::string_view(".out").size()));
    if (!spelling || !(ops[spelling->op].pointwise || stem.ends_with("mm") || stem == "cat"))
      return std::nullopt;
    spelling->in_place = true;
    spelling->renamed.emplace_back("out", "");
    return spelling;
  }
  for (const std::string_view suffix : {"_", "_copy"}) {
    if (!stem.ends_with(suffix)) continue;
    std::optional<Spelling> spelling = FindOutOfPlace(
        ops, std::string(stem.substr(0, stem.size() - suffix.size())).append(overload));
    if (!spelling) break;
    spelling->in_place = suffix == "_";
    if (!spelling->in_place) spelling->aliasing = Aliasing::kNever;
    return spelling;
  }
  return std::nullopt;
}

std::optional<int> FindRecordedParam(const OpDef& def, std::string_view name, int position) {
  if (const int index = def.FindParam(name); index >= 0) return index;

  constexpr auto kIgnored = std::to_array<std::string_view>(
      {"layout", "device", "pin_memory", "memory_format", "non_blocking", "copy", "implicit",
       "cudnn_enabled", "cudnn_enable", "half_to_float", "self_is_result", "reserve",
       "reserveSpace"});
  const bool is_template = def.short_name == "cast" && name == "other";
  if (is_template || std::ranges::count(kIgnored, name) > 0) return std::nullopt;

  using Synonym = std::pair<std::string_view, std::string_view>;
  constexpr auto kSynonyms = std::to_array<Synonym>({{"grad_output", "grad_out"},
                                                     {"epsilon", "eps"},
                                                     {"unbiased", "correction"},
                                                     {"s", "fill_value"}});
  for (const auto& [recorded, ours] : kSynonyms) {
    if (name == recorded && def.FindParam(ours) >= 0) return def.FindParam(ours);
  }
  // Overloads and aliases name the same positions differently.
  return position < std::ssize(def.params) ? position : -1;
}

}  // namespace graphopt
