#include "tools/cli/pictures/page.h"

#include <algorithm>
#include <functional>
#include <set>

#include "ir/internal/formats/formats.h"
#include "ir/internal/support/json.h"
#include "patterns/internal/explain.h"
#include "runtime/internal/page.h"
#include "tools/cli/pictures/drawing.h"
#include "tools/cli/pictures/history.h"

namespace graphopt::cli {
namespace {

// Above these sizes a whole graph is listed and not drawn, and then listed only in part.
constexpr int64_t kMaxDrawnNodes = 400;
constexpr size_t kMaxListedNodes = 20000;
constexpr size_t kMaxMisses = 5;

void WriteLines(JsonWriter& json, std::string_view key, const std::vector<History::Line>& lines) {
  json.Write(key);
  json.Array([&] {
    for (const History::Line& line : lines) {
      json.Array([&] {
        json.Write(int64_t{line.node.index});
        json.Write(line.text);
      });
    }
  });
}

void WriteWhole(JsonWriter& json, std::string_view key, const Graph& graph, const History& history,
                std::vector<std::string>& drawings) {
  json.Write(key);
  json.Object([&] {
    json.Field("nodes", graph.num_nodes());
    if (graph.num_nodes() + std::ssize(graph.inputs()) <= kMaxDrawnNodes) {
      json.Field("picture", int64_t{std::ssize(drawings)});
      drawings.push_back(DrawGraph(graph, history.names()));
    }
    std::vector<History::Line> lines;
    for (NodeId node = graph.first(); node && lines.size() < kMaxListedNodes;
         node = graph.next(node))
      lines.push_back({node, PrintNode(graph, node, history.names())});
    WriteLines(json, "lines", lines);
  });
}

void WriteRewrites(JsonWriter& json, const History& history) {
  json.Write("rewrites");
  json.Array([&] {
    for (const History::Entry& entry : history.entries()) {
      json.Object([&] {
        json.Field("rule", entry.rule);
        json.Field("source", entry.source);
        json.Field("before", int64_t{entry.before});
        json.Field("after", int64_t{entry.after});
        WriteLines(json, "matched", entry.matched);
        WriteLines(json, "added", entry.added);
      });
    }
  });
}

void WriteMisses(JsonWriter& json, const std::vector<NearMisses>& all) {
  json.Write("misses");
  json.Array([&] {
    for (const NearMisses& misses : all) {
      json.Object([&] {
        json.Field("rule", misses.rule->name);
        json.Field("count", int64_t{std::ssize(misses.sites)});
        json.Write("sites");
        json.Array([&] {
          for (size_t i = 0; i < std::min(misses.sites.size(), kMaxMisses); ++i) {
            json.Object([&] {
              json.Field("node", misses.sites[i].node);
              json.Field("source", misses.sites[i].source);
              json.Field("reason", misses.sites[i].reason);
            });
          }
        });
      });
    }
  });
}

void WriteRules(JsonWriter& json, const Rewritten& rewritten,
                const std::vector<NearMisses>& misses) {
  std::set<std::string> missed;
  for (const NearMisses& one : misses) missed.insert(one.rule->name);
  json.Write("rules");
  json.Array([&] {
    for (const RuleInfo& rule : rewritten.registry.rules()) {
      const auto fired = rewritten.report.rules.find(rule.name);
      const int64_t count = fired == rewritten.report.rules.end() ? 0 : fired->second;
      if (count == 0 && !missed.contains(rule.name)) continue;
      json.Object([&] {
        json.Field("name", rule.name);
        json.Field("count", count);
        json.Field("place", rule.place);
        json.Field("text", rule.text);
      });
    }
  });
}

}  // namespace

absl::StatusOr<std::string> RewriteForPage(const Flags& flags, Rewritten& rewritten,
                                           const Audit* audit) {
  const Graph original = rewritten.graph;
  History history(original);
  Flags recording = flags;
  recording.optimize.on_rewrite = std::bind_front(&History::Record, &history);
  GO_RETURN_IF_ERROR(RewriteLoaded(recording, rewritten));
  history.Finish(rewritten.graph);
  ShowProgress("looking for near misses");
  GO_ASSIGN_OR_RETURN(
      const std::vector<NearMisses> misses,
      FindNearMisses(original, rewritten.registry, WithFolding(flags, rewritten.registry)));
  ShowProgress("planning");
  // A graph with ops that do not run can still be rewritten, and has a page.
  const absl::StatusOr<PlanSummary> plan =
      DescribePlan(rewritten.graph, rewritten.registry, flags.run);
  std::vector<std::string> drawings = history.drawings();
  absl::StatusOr<std::vector<std::string>> pictures;
  JsonWriter json;
  json.Object([&] {
    json.Field("file", std::filesystem::path(flags.input).filename().string());
    WriteWhole(json, "before", original, history, drawings);
    WriteWhole(json, "after", rewritten.graph, history, drawings);
    WriteRewrites(json, history);
    WriteMisses(json, misses);
    WriteRules(json, rewritten, misses);
    WriteFp8Json(flags, rewritten.fp8, json);
    if (audit != nullptr) {
      json.Write("audit");
      WriteAuditJson(*audit, json);
    }
    json.Write("plan");
    plan.ok() ? WritePlanJson(*plan, json) : json.Write(Cat(plan.status().message()));
    ShowProgress("drawing");
    pictures = LayOut(drawings);
    if (pictures.ok()) json.ListField("pictures", *pictures);
  });
  GO_RETURN_IF_ERROR(pictures.status());
  return FillPage(json);
}

}  // namespace graphopt::cli
