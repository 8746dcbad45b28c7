// What the --fp8 flags do to a loaded graph, and how that is reported.
#include <map>

#include "ir/internal/support/json.h"
#include "tools/cli/commands.h"

namespace graphopt::cli {
namespace {

std::string Title(const Fp8Report::Product& product) {
  if (!product.layer.empty()) return Cat(product.layer, " ", product.role);
  return product.source.empty() ? product.node : Cat(product.node, " at ", product.source);
}

std::string Totals(const Fp8Options& options, const Fp8Report& report) {
  return Cat(report.converted.size(), " of ", report.converted.size() + report.skipped.size(),
             " matrix products converted to FP8 (", options.recipe, ")");
}

}  // namespace

absl::StatusOr<Fp8Report> ApplyFp8(const Flags& flags, const Registry& registry, Graph& graph) {
  Fp8Report report;
  if (flags.convert_to_fp8) {
    GO_ASSIGN_OR_RETURN(report, ConvertToFp8(graph, flags.fp8));
  }
  if (flags.store_fp8_weights) {
    GO_ASSIGN_OR_RETURN(const int64_t stored, StoreFp8Weights(graph, FoldOnCpu(registry)));
    WriteMessage(stored > 0 ? Cat("weights stored in FP8: ", stored)
                            : "no weight is stored in FP8: that takes an FP8 cast of one that no "
                              "run writes, in a graph without gradients");
  }
  return report;
}

void AnnounceFp8(const Flags& flags, const Fp8Report& report) {
  if (!flags.convert_to_fp8) return;
  WriteMessage(Totals(flags.fp8, report));
  std::map<std::string, int64_t> reasons;
  for (const Fp8Report::Product& product : report.skipped) ++reasons[product.reason];
  for (const auto& [reason, count] : reasons) WriteMessage(Cat(count, " skipped: ", reason));
}

void PrintFp8(const Flags& flags, const Fp8Report& report) {
  if (!flags.convert_to_fp8) return;
  size_t width = 0;
  for (const auto* products : {&report.converted, &report.skipped}) {
    for (const Fp8Report::Product& product : *products)
      width = std::max(width, Title(product).size() + 2);
  }
  for (const Fp8Report::Product& product : report.converted) {
    Say("converted  ", Padded(Title(product), width), product.a, " x ", product.b,
        product.padded ? ", padded" : "", product.note.empty() ? "" : "; ", product.note);
  }
  for (const Fp8Report::Product& product : report.skipped)
    Say("skipped    ", Padded(Title(product), width), product.reason);
  Say(Totals(flags.fp8, report));
}

void WriteFp8Json(const Flags& flags, const Fp8Report& report, JsonWriter& json) {
  if (!flags.convert_to_fp8) return;
  const auto list = [&](std::string_view key, const std::vector<Fp8Report::Product>& products) {
    json.Write(key);
    json.Array([&] {
      for (const Fp8Report::Product& product : products) {
        json.Object([&] {
          json.Field("node", product.node);
          if (!product.source.empty()) json.Field("source", product.source);
          if (!product.layer.empty()) {
            json.Field("layer", product.layer);
            json.Field("role", ToString(product.role));
          }
          if (!product.reason.empty()) return json.Field("reason", product.reason);
          json.Field("a", ToString(product.a));
          json.Field("b", ToString(product.b));
          json.FlagField("padded", product.padded);
          if (!product.note.empty()) json.Field("note", product.note);
        });
      }
    });
  };
  json.Write("fp8");
  json.Object([&] {
    json.Field("recipe", ToString(flags.fp8.recipe));
    list("converted", report.converted);
    list("skipped", report.skipped);
  });
}

}  // namespace graphopt::cli
