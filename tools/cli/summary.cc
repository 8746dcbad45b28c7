#include "tools/cli/summary.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <utility>

#include "ir/internal/ops/attend.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/sizes/size_expr.h"
#include "ir/internal/support/json.h"
#include "patterns/internal/explain.h"

namespace graphopt::cli {
namespace {

// By the start of a rule's name. The first that fits counts.
constexpr std::pair<std::string_view, std::string_view> kLayerNames[] = {
    {"raise.attention", "attention"},
    {"raise.rms_norm", "RMSNorm"},
    {"raise.layer_norm", "LayerNorm"},
    {"raise.gelu", "GELU"},
    {"raise.silu", "SiLU"},
    {"raise.softmax", "softmax"},
    {"raise.log_softmax", "log-softmax"},
    {"raise.cross_entropy", "cross entropy"},
    {"raise.picked_cross_entropy", "cross entropy"},
    {"attention.grouped_heads", "grouped heads"},
    {"merge.", "merged products"},
    {"pieces.", "split and cat pairs"},
    {"pad.", "padded products"},
};

std::string_view LayerNameOf(std::string_view rule) {
  for (const auto& [start, name] : kLayerNames) {
    if (rule.starts_with(start)) return name;
  }
  return {};
}

// At the example sizes.
int64_t BytesWritten(const Graph& graph, NodeId node) {
  if (IsView(OpOf(graph, node)) || graph.op(node) == AbsorbedOp()) return 0;
  int64_t bytes = 0;
  for (int i = 0; i < graph.num_results(node); ++i) {
    const TensorType& type = graph.type(graph.result(node, i));
    bytes += TensorType{type.dtype, Evaluate(type.shape)}.size_bytes();
  }
  return bytes;
}

// The root, and all that nothing but it needs.
std::vector<NodeId> NodesThatGo(const Graph& graph, NodeId root) {
  std::vector<NodeId> gone = {root};
  std::map<NodeId, int> lost_uses;
  for (size_t next = 0; next < gone.size(); ++next) {
    for (int i = 0; i < graph.num_operands(gone[next]); ++i) {
      const NodeId source = graph.producer(graph.operand(gone[next], i));
      int uses = 0;
      for (int result = 0; source && result < graph.num_results(source); ++result)
        uses += graph.num_uses(graph.result(source, result));
      if (source && ++lost_uses[source] == uses) gone.push_back(source);
    }
  }
  return gone;
}

class Tally {
 public:
  // A layer that is raised in steps counts once, as what it ends up in.
  void Record(const Graph& graph, const Rewrite& rewrite) {
    const std::string& rule = rewrite.rule.name;
    std::string_view what = LayerNameOf(rule);
    const bool extends = rule.starts_with("affine.");
    if (what.empty() && !extends) return;
    const bool raises = extends || rule.starts_with("raise.");
    Layer layer{what};
    for (const NodeId node :
         raises ? NodesThatGo(graph, rewrite.matched[0]) : std::vector<NodeId>{}) {
      layer.bytes += BytesWritten(graph, node);
      const auto part = by_node_.find(node);
      if (part == by_node_.end()) continue;
      Layer& earlier = layers_[part->second];
      if (extends) layer.what = earlier.what;
      layer.bytes += earlier.bytes;
      earlier = {};
    }
    for (const NodeId node : raises ? rewrite.added : std::span<const NodeId>{}) {
      layer.bytes -= BytesWritten(graph, node);
      by_node_[node] = layers_.size();
    }
    layers_.push_back(layer);
  }

  std::vector<Summary::Row> Rows() const {
    std::vector<Summary::Row> rows;
    for (const auto& [start, name] : kLayerNames) {
      if (!rows.empty() && rows.back().what == name) continue;
      Summary::Row row{std::string(name)};
      for (const Layer& layer : layers_) {
        row.count += layer.what == name ? 1 : 0;
        row.bytes_saved += layer.what == name ? layer.bytes : 0;
      }
      if (row.count > 0) rows.push_back(std::move(row));
    }
    return rows;
  }

 private:
  struct Layer {
    std::string_view what = {};
    int64_t bytes = 0;
  };

  std::vector<Layer> layers_;
  std::map<NodeId, size_t> by_node_;
};

std::string BytesText(int64_t bytes) {
  auto amount = static_cast<double>(bytes);
  std::string_view unit = "bytes";
  for (const std::string_view larger : {"kB", "MB", "GB", "TB"}) {
    if (amount < 1000) break;
    amount /= 1000;
    unit = larger;
  }
  std::array<char, 32> digits{};
  std::snprintf(digits.data(), digits.size(), unit == "bytes" ? "%.0f" : "%.1f", amount);
  return Cat(digits.data(), " ", unit);
}

}  // namespace

absl::StatusOr<Summary> Summarize(const Graph& loaded, const Registry& registry,
                                  OptimizeOptions options, const Report& report) {
  Summary summary;
  if (std::ranges::any_of(report.rules,
                          [](const auto& fired) { return !LayerNameOf(fired.first).empty(); })) {
    Tally tally;
    options.on_rewrite = [&](const Graph& graph, const Rewrite& rewrite) {
      tally.Record(graph, rewrite);
    };
    Graph copy = loaded;
    GO_RETURN_IF_ERROR(Optimize(copy, registry, options).status());
    summary.rows = tally.Rows();
  }
  const auto is_left = [&](const char* op) { return report.ops.contains(Cat("aten.", op)); };
  if (options.max_rewrites ||
      std::ranges::none_of(std::array{"softmax.int", "_safe_softmax.default", "rsqrt.default",
                                      "sqrt.default", "erf.default", "tanh.default"},
                           is_left))
    return summary;
  GO_ASSIGN_OR_RETURN(const std::vector<NearMisses> all, FindUnraised(loaded, registry, options));
  for (const auto& [start, name] : kLayerNames) {
    for (const auto& [rule, sites] : all) {
      if (!rule->name.starts_with(start)) continue;
      std::map<std::string, size_t> by_source;
      for (const Explanation::Site& site : sites) {
        const auto [place, is_new] = by_source.try_emplace(
            site.source.empty() ? site.node : site.source, summary.misses.size());
        if (is_new) summary.misses.push_back({std::string(name), site});
        ++summary.misses[place->second].count;
      }
    }
  }
  return summary;
}

void PrintSummary(const Summary& summary, size_t most_misses) {
  if (!summary.rows.empty()) Say("\nrecognized:");
  for (const auto& [what, count, bytes] : summary.rows) {
    if (bytes > 0) {
      Say("  ", Padded(what, 22), Padded(Cat(count), 6), "saves ", BytesText(bytes),
          " of results in between");
    } else {
      Say("  ", Padded(what, 22), count);
    }
  }
  if (!summary.misses.empty()) Say("\nnearly recognized:");
  for (size_t i = 0; i < std::min(summary.misses.size(), most_misses); ++i) {
    const auto& [what, site, count] = summary.misses[i];
    Say("  ", what, " at ", site.source.empty() ? site.node : site.source,
        count > 1 ? Cat(", ", count, " times") : "", ": ", site.reason);
  }
  if (summary.misses.size() > most_misses)
    Say("  and ", summary.misses.size() - most_misses, " more");
}

void WriteSummaryJson(const Summary& summary, JsonWriter& json) {
  json.Write("recognized");
  json.Object([&] {
    for (const Summary::Row& row : summary.rows) {
      json.Write(row.what);
      json.Object([&] {
        json.Field("count", row.count);
        json.Field("bytes_saved", row.bytes_saved);
      });
    }
  });
}

}  // namespace graphopt::cli
