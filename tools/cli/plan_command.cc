// graphopt plan.

#include "graphopt/ir/io.h"
#include "ir/internal/support/json.h"
#include "tools/cli/commands.h"

namespace graphopt::cli {
namespace {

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

}  // namespace

void WritePlanJson(const PlanSummary& plan, JsonWriter& json) {
  const auto steps = [&](std::string_view key, const std::vector<PlanSummary::Step>& list) {
    json.Write(key);
    json.Array([&] {
      for (const PlanSummary::Step& step : list) {
        json.Object([&] {
          json.Field("kind", step.kind);
          json.Field("description", step.description);
          json.Field("bytes_read", step.bytes_read);
          json.Field("bytes_written", step.bytes_written);
          if (step.operations > 0) json.Field("operations", step.operations);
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
}

absl::Status Plan(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(Rewritten rewritten, LoadAndRewrite(flags));
  GO_ASSIGN_OR_RETURN(const TensorMap inputs,
                      flags.inputs.empty() ? TensorMap() : LoadTensors(flags.inputs));
  GO_RETURN_IF_ERROR(FitSizes(rewritten.graph, inputs));
  ShowProgress("planning");
  GO_ASSIGN_OR_RETURN(const PlanSummary plan,
                      DescribePlan(rewritten.graph, rewritten.registry, flags.run));
  if (flags.json) {
    JsonWriter json;
    WritePlanJson(plan, json);
    Say(json.text());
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

}  // namespace graphopt::cli
