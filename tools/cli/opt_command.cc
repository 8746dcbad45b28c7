// The subcommands that show or store a graph: print and opt.
#include <algorithm>
#include <functional>

#include "absl/strings/ascii.h"
#include "graphopt/ir/io.h"
#include "graphopt/patterns/fused_ops.h"
#include "ir/internal/formats/formats.h"
#include "ir/internal/formats/pt2_convention.h"
#include "ir/internal/support/file.h"
#include "ir/internal/support/json.h"
#include "tools/cli/commands.h"
#include "tools/cli/pictures/drawing.h"
#include "tools/cli/pictures/page.h"
#include "tools/cli/summary.h"

namespace graphopt::cli {
namespace {

std::string ReportJson(const Flags& flags, const Rewritten& rewritten, const Summary& summary) {
  const Report& report = rewritten.report;
  JsonWriter json;
  const auto counts = [&](std::string_view key, const auto& entries, const auto& count_of) {
    json.Write(key);
    json.Object([&] {
      for (const auto& [name, entry] : entries) json.Field(name, std::invoke(count_of, entry));
    });
  };
  json.Object([&] {
    json.Field("nodes_before", report.nodes_before);
    json.Field("nodes_after", report.nodes_after);
    counts("rules", report.rules, std::identity());
    counts("ops", report.ops, std::identity());
    counts("refused", report.refusals, &Report::Refusals::count);
    WriteSummaryJson(summary, json);
    WriteFp8Json(flags, rewritten.fp8, json);
    json.Write("seconds");
    json.Object([&] {
      json.Field("load", rewritten.load_seconds);
      json.Field("rewrite", rewritten.rewrite_seconds);
    });
  });
  return json.text() + "\n";
}

void WarnOfWideProducts(const Graph& graph) {
  const int64_t count = std::ranges::count_if(
      graph.nodes(), [&](NodeId node) { return pt2::IsWrittenWithoutFp8(graph, node); });
  if (count == 0) return;
  WriteMessage(Cat(count, " of the FP8 products are written in f32, since _scaled_mm does not ",
                   "take their block scales, groups, types or sizes on every GPU"));
}

int64_t CountParameters(const Graph& graph) {
  return std::ranges::count(graph.inputs(), Input::Kind::kParameter, &Input::kind);
}

int64_t CountFolds(const Report& report) {
  int64_t folds = 0;
  for (const auto& [rule, count] : report.rules) folds += rule.starts_with("fold.") ? count : 0;
  return folds;
}

// A graph that is only run may fold all its weights. One that is stored may yet be trained.
OptimizeOptions OptionsToStore(const Flags& flags, const Registry& registry) {
  OptimizeOptions options = WithFolding(flags, registry);
  options.freeze = flags.output.empty() || flags.optimize.freeze || flags.store_fp8_weights;
  return options;
}

// Whether a rule may have counted on a weight's data.
bool ReadsWeights(const Report& report) {
  return CountFolds(report) > 0 || report.rules.contains("raise.attention");
}

absl::StatusOr<Graph> GraphToStore(const Flags& flags, Graph loaded, const Rewritten& rewritten,
                                   std::vector<std::string>& notes) {
  const int64_t parameters = CountParameters(loaded);
  const OptimizeOptions options = OptionsToStore(flags, rewritten.registry);
  if (options.freeze || !ReadsWeights(rewritten.report)) {
    loaded = rewritten.graph;
  } else {
    GO_ASSIGN_OR_RETURN(const Report report, Optimize(loaded, rewritten.registry, options));
    if (const int64_t left = CountFolds(rewritten.report) - CountFolds(report); left > 0)
      notes.push_back(
          Cat("if the weights will never change, --freeze makes ", left, " more folds"));
  }
  if (const int64_t folded = parameters - CountParameters(loaded); folded > 0)
    notes.push_back(Cat(folded, " of the parameters became constants"));
  return loaded;
}

absl::StatusOr<std::vector<FileContents>> EncodeOutput(const Flags& flags, Graph loaded,
                                                       const Rewritten& rewritten,
                                                       std::vector<std::string>& notes) {
  const std::filesystem::path path = flags.output;
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  if (extension == ".dot" || extension == ".svg") {
    std::vector drawing = {DrawGraph(rewritten.graph, UniqueNames(rewritten.graph))};
    if (extension == ".svg") {
      ShowProgress("drawing");
      GO_ASSIGN_OR_RETURN(drawing, LayOut(drawing));
    }
    return std::vector<FileContents>{{path, {std::move(drawing[0])}}};
  }
  GO_ASSIGN_OR_RETURN(Graph graph, GraphToStore(flags, std::move(loaded), rewritten, notes));
  if (!IsPt2Path(path)) return EncodeGraph(graph, path);
  GO_ASSIGN_OR_RETURN(const Report lowered, LowerFusedOps(graph, rewritten.registry));
  WarnOfRefusals(lowered);
  WarnOfWideProducts(graph);
  GO_ASSIGN_OR_RETURN(Pieces archive, At(EncodePt2(graph, &notes), path.string()));
  return std::vector<FileContents>{{path, std::move(archive)}};
}

}  // namespace

absl::Status Print(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(const Rewritten loaded, Load(flags));
  std::string text = PrintGraph(loaded.graph, {.stored = flags.weights});
  text.pop_back();
  WriteResult(text);
  return absl::OkStatus();
}

absl::Status Opt(const Flags& given) {
  GO_ASSIGN_OR_RETURN(Rewritten rewritten, Load(given));
  Flags flags = given;
  // Joining weights copies them all, only for the stored graph to keep them apart.
  if (!OptionsToStore(flags, rewritten.registry).freeze && !IsFrozen(rewritten.graph))
    flags.optimize.disable.emplace_back("merge.*");
  Graph loaded = rewritten.graph;
  std::string page;
  if (flags.html.empty()) {
    GO_RETURN_IF_ERROR(RewriteLoaded(flags, rewritten));
  } else {
    GO_ASSIGN_OR_RETURN(page, RewriteForPage(flags, rewritten));
  }
  GO_ASSIGN_OR_RETURN(const Summary summary,
                      Summarize(loaded, rewritten.registry,
                                OptionsToStore(flags, rewritten.registry), rewritten.report));
  const std::string report = ReportJson(flags, rewritten, summary);
  ShowProgress("writing");
  std::vector<std::string> notes;
  std::vector<FileContents> files;
  if (!flags.output.empty()) {
    GO_ASSIGN_OR_RETURN(files, EncodeOutput(flags, std::move(loaded), rewritten, notes));
  }
  if (!flags.report.empty()) files.push_back({flags.report, {report}});
  if (!flags.html.empty()) files.push_back({flags.html, {std::move(page)}});
  GO_RETURN_IF_ERROR(WriteFiles(files));
  for (const std::string& note : notes) WriteMessage(note);
  PrintFp8(flags, rewritten.fp8);
  for (const auto& [rule, count] : rewritten.report.rules) Say(Padded(rule, 32), count);
  Say("nodes: ", rewritten.report.nodes_before, " -> ", rewritten.report.nodes_after);
  PrintSummary(summary, flags.misses);
  return absl::OkStatus();
}

}  // namespace graphopt::cli
