#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "graphopt/ir/io.h"
#include "graphopt/ir/sizes.h"
#include "graphopt/patterns/fused_ops.h"
#include "graphopt/runtime/verify.h"
#include "ir/src/file.h"
#include "ir/src/formats/formats.h"
#include "ir/src/formats/json.h"
#include "tools/cli/commands.h"

namespace graphopt::cli {
namespace {

struct Rewritten {
  Registry registry;
  Graph graph;
  Report report = {};
  int64_t parameters_loaded = 0;
  double load_seconds = 0;
  double rewrite_seconds = 0;
};

class Stopwatch {
 public:
  double Lap() {
    const auto start = std::exchange(start_, std::chrono::steady_clock::now());
    return std::chrono::duration<double>(start_ - start).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

int64_t CountParameters(const Graph& graph) {
  return std::ranges::count(graph.inputs(), Input::Kind::kParameter, &Input::kind);
}

void WarnOfRefusals(const Report& report) {
  for (const auto& [rule, refusals] : report.refusals) {
    WriteMessage(Cat(rule, " matched but was refused at ", refusals.count,
                     refusals.count == 1 ? " node: " : " nodes: ", refusals.first_reason));
  }
}

absl::StatusOr<Rewritten> LoadAndRewrite(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(const Registry registry, LoadRegistry(flags));
  Stopwatch stopwatch;
  GO_ASSIGN_OR_RETURN(Graph graph, LoadInputGraph(flags));
  Rewritten result{registry, std::move(graph)};
  result.parameters_loaded = CountParameters(result.graph);
  result.load_seconds = stopwatch.Lap();
  if (!flags.no_opt) {
    GO_ASSIGN_OR_RETURN(result.report,
                        Optimize(result.graph, registry, WithFolding(flags, registry)));
  }
  result.rewrite_seconds = stopwatch.Lap();
  WarnOfRefusals(result.report);
  return result;
}

absl::StatusOr<TensorMap> LoadInputs(const Flags& flags, const Graph& graph) {
  if (!flags.inputs.empty()) return LoadTensors(flags.inputs);
  for (const Input& input : graph.inputs()) {
    if (input.value && !input.data && input.kind != Input::Kind::kUser) {
      WriteMessage(Cat("the weight '", input.name, "' has no data, so it gets random values"));
    }
  }
  return RandomInputs(graph, flags.seed);
}

// At the sizes of the inputs, or without any, at the example sizes.
absl::Status FitSizes(Graph& graph, const TensorMap& inputs) {
  if (graph.symbolic_sizes().empty()) return absl::OkStatus();
  GO_ASSIGN_OR_RETURN(const SizeBindings sizes, BindSizes(graph, inputs));
  GO_ASSIGN_OR_RETURN(graph, Specialize(graph, sizes));
  return absl::OkStatus();
}

// Says what the user did not ask for: the device that `auto` took, and where a GPU falls back.
void Announce(const Flags& flags, const PlanSummary& plan) {
  if (flags.run.device == Device::kAuto)
    WriteMessage(Cat("running on ", plan.device, " (", plan.device_name, ")"));
  if (plan.device == Device::kCpu) return;
  for (const auto* steps : {&plan.setup, &plan.steps}) {
    for (const PlanSummary::Step& step : *steps) {
      if (!step.fallback.empty()) WriteMessage(Cat(step.description, ": ", step.fallback));
    }
  }
}

std::string ReportJson(const Rewritten& rewritten) {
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
    json.Write("seconds");
    json.Object([&] {
      json.Field("load", rewritten.load_seconds);
      json.Field("rewrite", rewritten.rewrite_seconds);
    });
  });
  return json.text() + "\n";
}

std::string PlanJson(const PlanSummary& plan) {
  JsonWriter json;
  const auto steps = [&](std::string_view key, const std::vector<PlanSummary::Step>& list) {
    json.Write(key);
    json.Array([&] {
      for (const PlanSummary::Step& step : list) {
        json.Object([&] {
          json.Field("kind", step.kind);
          json.Field("description", step.description);
          json.Field("bytes_read", step.bytes_read);
          json.Field("bytes_written", step.bytes_written);
          if (!step.fallback.empty()) json.Field("fallback", step.fallback);
        });
      }
    });
  };
  json.Object([&] {
    json.Field("device", ToString(plan.device));
    json.Field("device_name", plan.device_name);
    steps("setup", plan.setup);
    steps("steps", plan.steps);
    json.Field("peak_bytes", plan.peak_bytes);
  });
  return json.text();
}

// Gives the bytes that the steps move.
int64_t PrintSteps(const std::vector<PlanSummary::Step>& steps, std::string_view prefix) {
  int64_t bytes = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    const PlanSummary::Step& step = steps[i];
    Say(Padded(Cat(prefix, i + 1), 9), Padded(step.kind, 8), Padded(Cat(step.bytes_read), 12),
        Padded(Cat(step.bytes_written), 12), step.description);
    if (!step.fallback.empty()) Say(Padded("", 41), step.fallback);
    bytes += step.bytes_read + step.bytes_written;
  }
  return bytes;
}

std::string Preview(const Tensor& tensor) {
  constexpr int64_t kShown = 6;
  std::vector<std::string> items;
  for (int64_t i = 0; i < std::min(tensor.numel(), kShown); ++i) {
    items.push_back(IsFloat(tensor.dtype()) ? absl::StrCat(tensor.GetFloat(i))
                                            : Cat(tensor.GetInt(i)));
  }
  if (tensor.numel() > kShown) items.emplace_back("...");
  return Join(items);
}

void PrintCulprit(const std::optional<Verification::Culprit>& culprit) {
  if (!culprit)
    return Say("the results differ before any rewrite: the cause is in lowering or on the device");
  Say("rewrite ", culprit->number, " is the first to change the results: ", culprit->rule,
      culprit->source.empty() ? "" : " at ", culprit->source);
  for (const std::string& line : culprit->matched) Say("  - ", line);
  for (const std::string& line : culprit->added) Say("  + ", line);
}

}  // namespace

OptimizeOptions WithFolding(const Flags& flags, const Registry& registry) {
  OptimizeOptions options = flags.optimize;
  options.evaluate_constants = FoldOnCpu(registry);
  return options;
}

absl::StatusOr<Graph> LoadInputGraph(const Flags& flags) {
  LoadOptions options;
  if (!flags.inputs.empty()) {
    GO_ASSIGN_OR_RETURN(options.inputs, LoadTensors(flags.inputs));
  }
  return LoadGraphWith(flags.input, options);
}

absl::Status Print(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(const Graph graph, LoadInputGraph(flags));
  std::string text = PrintGraph(graph, {.stored = flags.weights});
  text.pop_back();
  WriteResult(text);
  return absl::OkStatus();
}

absl::Status Opt(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(Rewritten rewritten, LoadAndRewrite(flags));
  const std::string report = ReportJson(rewritten);
  if (IsPt2Path(flags.output)) {
    GO_ASSIGN_OR_RETURN(const Report lowered, LowerFusedOps(rewritten.graph, rewritten.registry));
    WarnOfRefusals(lowered);
  }
  std::vector<FileContents> files;
  if (!flags.output.empty()) {
    GO_ASSIGN_OR_RETURN(files, EncodeGraph(rewritten.graph, flags.output));
  }
  if (!flags.report.empty()) files.push_back({flags.report, {report}});
  GO_RETURN_IF_ERROR(WriteFiles(files));
  if (const int64_t folded = rewritten.parameters_loaded - CountParameters(rewritten.graph);
      folded > 0 && !flags.output.empty())
    WriteMessage(
        Cat(folded,
            " of the parameters became constants; to train or load them, pass --disable 'fold.*'"));
  for (const auto& [rule, count] : rewritten.report.rules) Say(Padded(rule, 32), count);
  Say("nodes: ", rewritten.report.nodes_before, " -> ", rewritten.report.nodes_after);
  return absl::OkStatus();
}

absl::Status Plan(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(Rewritten rewritten, LoadAndRewrite(flags));
  GO_ASSIGN_OR_RETURN(const TensorMap inputs,
                      flags.inputs.empty() ? TensorMap() : LoadTensors(flags.inputs));
  GO_RETURN_IF_ERROR(FitSizes(rewritten.graph, inputs));
  GO_ASSIGN_OR_RETURN(const PlanSummary plan,
                      DescribePlan(rewritten.graph, rewritten.registry, flags.run));
  if (flags.json) {
    Say(PlanJson(plan));
    return absl::OkStatus();
  }
  Say("device: ", plan.device, " (", plan.device_name, ")");
  Say(Padded("step", 9), Padded("kind", 8), Padded("read", 12), Padded("written", 12), "work");
  PrintSteps(plan.setup, "setup ");
  const int64_t bytes = PrintSteps(plan.steps, "");
  Say(plan.steps.size(), " steps, ",
      plan.setup.empty() ? "" : Cat(plan.setup.size(), " more at setup, "), bytes, " bytes moved, ",
      plan.peak_bytes, " bytes at the peak");
  return absl::OkStatus();
}

absl::Status Run(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(Rewritten rewritten, LoadAndRewrite(flags));
  GO_ASSIGN_OR_RETURN(const TensorMap inputs, LoadInputs(flags, rewritten.graph));
  GO_RETURN_IF_ERROR(FitSizes(rewritten.graph, inputs));
  GO_ASSIGN_OR_RETURN(Executable executable,
                      Executable::Compile(rewritten.graph, rewritten.registry, flags.run));
  GO_ASSIGN_OR_RETURN(const TensorMap results, executable.Run(inputs));
  if (!flags.output.empty()) GO_RETURN_IF_ERROR(SaveTensors(results, flags.output));
  Announce(flags, executable.plan());
  for (const auto& [name, tensor] : results) Say(name, ": ", tensor.type(), " = ", Preview(tensor));
  return absl::OkStatus();
}

absl::Status VerifyCommand(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(const Registry registry, LoadRegistry(flags));
  GO_ASSIGN_OR_RETURN(const Graph graph, LoadInputGraph(flags));
  GO_ASSIGN_OR_RETURN(const TensorMap inputs, LoadInputs(flags, graph));
  GO_ASSIGN_OR_RETURN(
      const Verification verification,
      VerifyRewrites(graph, registry, inputs,
                     {WithFolding(flags, registry), flags.run, flags.tolerance, flags.bisect}));
  WarnOfRefusals(verification.report);
  Announce(flags, verification.plan);
  size_t width = 8;
  for (const Verification::Result& result : verification.results)
    width = std::max(width, result.name.size() + 2);
  Say(Padded("result", width), Padded("error", 13), "tolerance");
  double worst = 0;
  int failed = 0;
  for (const Verification::Result& result : verification.results) {
    Say(Padded(result.name, width), Padded(absl::StrCat(result.error), 13),
        absl::StrCat(result.tolerance), result.ok() ? "" : "  FAILED");
    if (result.all_nan)
      WriteMessage(Cat(result.name, " is all NaN on these inputs; try others with --inputs"));
    worst = std::max(worst, result.error);
    failed += result.ok() ? 0 : 1;
  }
  if (failed == 0) {
    Say("verified on ", verification.plan.device, ": the largest relative error is ",
        absl::StrCat(worst));
    return absl::OkStatus();
  }
  if (flags.bisect) PrintCulprit(verification.culprit);
  return absl::FailedPreconditionError(
      Cat(failed, " of ", verification.results.size(), " results differ from the reference"));
}

}  // namespace graphopt::cli
