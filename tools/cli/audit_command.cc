// graphopt audit.
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "ir/internal/support/file.h"
#include "ir/internal/support/json.h"
#include "runtime/internal/audit.h"
#include "tools/cli/commands.h"
#include "tools/cli/pictures/page.h"

namespace graphopt::cli {
namespace {

std::string ShellWord(const std::string& text) {
  const auto is_plain = [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '.'; };
  if (std::ranges::all_of(text, is_plain)) return text;
  return Cat("'", absl::StrReplaceAll(text, {{"'", "'\\''"}}), "'");
}

// With the flags that were given, as far as the advised recipe takes them.
std::string AdvisedFlags(const Fp8Options& given, const Audit& audit) {
  std::string text = Cat("--fp8 ", audit.recipes[audit.advice.recipe]);
  const Fp8Options usual;
  const auto setting = [&](std::string_view flag, auto field) {
    if (given.*field != usual.*field) Append(text, " ", flag, " ", given.*field);
  };
  const auto globs = [&](std::string_view flag, const std::vector<std::string>& all) {
    for (const std::string& glob : all) Append(text, " ", flag, " ", ShellWord(glob));
  };
  setting("--fp8-format", &Fp8Options::format);
  if (given.keep_weight_gradients) text += " --fp8-keep-weight-gradients";
  if (audit.advice.recipe == audit.asked) {
    setting("--fp8-margin", &Fp8Options::margin);
    setting("--fp8-history", &Fp8Options::history_length);
    setting("--fp8-amax", &Fp8Options::amax_algorithm);
    setting("--fp8-mx-rounding", &Fp8Options::mx_rounding);
  }
  globs("--fp8-gradient", given.gradient_inputs);
  globs("--fp8-only", given.only);
  globs("--fp8-skip", given.skip);
  globs("--fp8-skip", audit.advice.skip);
  return text;
}

}  // namespace

absl::Status AuditCommand(const Flags& flags) {
  Flags plain = flags;
  plain.convert_to_fp8 = plain.store_fp8_weights = false;
  GO_ASSIGN_OR_RETURN(Rewritten loaded, Load(plain));
  GO_ASSIGN_OR_RETURN(const TensorMap inputs, LoadInputs(flags, loaded.graph));
  GO_RETURN_IF_ERROR(FitSizes(loaded.graph, inputs));
  ShowProgress("measuring");
  GO_ASSIGN_OR_RETURN(Audit audit, AuditGraph(loaded.graph, loaded.registry, inputs, flags.steps,
                                              flags.tolerance.value_or(kUsualAuditTolerance),
                                              {flags.fp8, flags.run}));
  audit.options = AdvisedFlags(flags.fp8, audit);
  if (flags.inputs.empty() && !inputs.empty())
    audit.notes.emplace_back(
        "the inputs are random, and real ones may have outliers; see --inputs");
  if (!flags.html.empty()) {
    GO_ASSIGN_OR_RETURN(loaded.fp8, ApplyFp8(flags, loaded.registry, loaded.graph));
    GO_ASSIGN_OR_RETURN(std::string page, RewriteForPage(flags, loaded, &audit));
    GO_RETURN_IF_ERROR(WriteFiles({{flags.html, {std::move(page)}}}));
  }
  JsonWriter json;
  if (flags.json) WriteAuditJson(audit, json);
  Say(flags.json ? json.text() : ToString(audit));
  return absl::OkStatus();
}

}  // namespace graphopt::cli
