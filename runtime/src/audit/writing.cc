// An audit as tables, and as JSON.
#include <algorithm>
#include <cstdio>
#include <functional>

#include "ir/internal/support/json.h"
#include "runtime/internal/audit.h"
#include "runtime/src/audit/advice.h"

namespace graphopt {
namespace {

using TableRow = std::vector<std::string>;

std::string Decimal(double number, int places) {
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), "%.*f", places, number);
  return text.data();
}

std::string Percent(double share) {
  constexpr double kLeastShown = 0.0005;
  if (share == 0) return "0";
  return share < kLeastShown ? "<0.1" : Decimal(100 * share, 1);
}

std::string Microseconds(double seconds) { return Decimal(1e6 * seconds, 1); }

// The first two columns are words, and the others numbers.
std::string Table(const std::string& title, const std::vector<TableRow>& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const TableRow& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text = Cat(title, "\n");
  for (const TableRow& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string gap(widths[i] - row[i].size() + 2, ' ');
      text += i < 2 ? row[i] + gap : gap + row[i];
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text + '\n';
}

std::string MeasuredTable(const Audit& audit, const std::string& title,
                          const std::function<std::string(const Audit::Outcome&)>& cell) {
  std::vector<TableRow> rows = {{"layer", "product"}};
  rows[0].insert(rows[0].end(), audit.recipes.begin(), audit.recipes.end());
  for (const Audit::Layer& layer : audit.layers) {
    for (const Audit::Product& product : layer.products) {
      TableRow& row = rows.emplace_back(TableRow{layer.name, ToString(product.role)});
      for (const Audit::Outcome& outcome : product.outcomes)
        row.push_back(outcome.error ? cell(outcome) : "-");
    }
  }
  return Table(title, rows);
}

std::string CallsOf(const Audit& audit) {
  return Cat(audit.calls, audit.calls == 1 ? " call" : " calls");
}

std::string TimeTable(const Audit& audit) {
  std::vector<TableRow> rows = {{"layer", "product", "no FP8"}};
  rows[0].insert(rows[0].end(), audit.recipes.begin(), audit.recipes.end());
  const auto add = [&](const std::string& name, const std::string& what, double plain,
                       const std::vector<double>& times) {
    TableRow& row = rows.emplace_back(TableRow{name, what, Microseconds(plain)});
    for (const double seconds : times) row.push_back(Microseconds(seconds));
  };
  for (const Audit::Layer& layer : audit.layers) {
    for (const Audit::Product& product : layer.products) {
      std::vector<double> times(product.outcomes.size());
      std::ranges::transform(product.outcomes, times.begin(), &Audit::Outcome::seconds);
      add(layer.name, ToString(product.role), product.plain_seconds, times);
    }
    if (layer.products.size() > 1) add(layer.name, "together", layer.plain_seconds, layer.seconds);
  }
  add("everything", CallsOf(audit), audit.plain_seconds, audit.seconds);
  return Table("Predicted time on an H100 with the casts, in microseconds (not measured)", rows);
}

std::vector<std::string> Findings(const Audit& audit) {
  std::vector<std::string> lines = audit.notes;
  for (std::string& note : lines) note = Cat("Note: ", note, ".");
  std::map<std::string, std::vector<std::string>> left_out;
  for (const auto& [layer, reason] : audit.left_out) left_out[reason].push_back(layer);
  for (const auto& [reason, layers] : left_out)
    lines.push_back(Cat("Not converted: ", Join(layers), ": ", reason, "."));
  if (const auto& found = audit.non_finite) {
    lines.push_back(Cat("The first tensor that is not finite is ", found->tensor,
                        found->source.empty() ? "" : " at ", found->source, ". It holds ",
                        found->holds, " in call ", found->call, "."));
  } else {
    lines.push_back(Cat("No tensor holds a NaN or an infinity in ", CallsOf(audit), "."));
  }
  if (audit.layers.empty()) {
    lines.emplace_back("There is no layer for FP8 to convert.");
    return lines;
  }
  const Audit::Advice& advice = audit.advice;
  const std::string& recipe = audit.recipes[advice.recipe];
  const auto listed = [](const std::vector<std::string>& names) {
    return names.empty() ? "none" : Join(names);
  };
  if (advice.recipe != audit.asked) {
    std::vector<std::string> inaccurate;
    for (const Audit::Layer& layer : audit.layers) {
      if (layer.Error(audit.asked) > audit.tolerance) inaccurate.push_back(layer.name);
    }
    const std::string& asked = audit.recipes[audit.asked];
    lines.push_back(Cat("Inaccurate under ", asked, ": ", listed(inaccurate), "."));
    lines.push_back(Cat("The recipe ", recipe, " is predicted to be faster than ", asked, "."));
  }
  lines.push_back(Cat("Inaccurate under ", recipe, ": ", listed(advice.inaccurate), "."));
  if (advice.gains) {
    lines.push_back(
        Cat("Too small to gain: ", listed(audit::AsGlobs(audit, advice.too_small)), "."));
    lines.push_back(Cat("These options are predicted to run ",
                        Decimal(audit.plain_seconds / advice.seconds, 2),
                        " times as fast as no FP8:"));
  } else {
    lines.emplace_back(
        "FP8 is predicted to gain nothing at these sizes. To use it all the same, or on larger "
        "batches:");
  }
  return lines;
}

void WriteProduct(const Audit& audit, const Audit::Product& product, JsonWriter& json) {
  json.Field("role", ToString(product.role));
  json.Field("source", product.source);
  json.Field("predicted_seconds_without_fp8", product.plain_seconds);
  json.Write("recipes");
  json.Object([&] {
    for (size_t recipe = 0; recipe < audit.recipes.size(); ++recipe) {
      const Audit::Outcome& outcome = product.outcomes[recipe];
      json.Write(audit.recipes[recipe]);
      json.Object([&] {
        json.Field("predicted_seconds", outcome.seconds);
        if (!outcome.error) return;
        json.Field("error", *outcome.error);
        json.Field("norm_error", outcome.norm_error);
        for (const auto& [key, share] : {std::pair("underflow", &Audit::Operand::underflow),
                                         std::pair("saturated", &Audit::Operand::saturated)}) {
          json.Write(key);
          json.Object([&] {
            for (const Audit::Operand& operand : outcome.operands)
              json.Field(operand.part, operand.*share);
          });
        }
      });
    }
  });
}

void WriteTimes(const Audit& audit, double plain, const std::vector<double>& times,
                JsonWriter& json) {
  json.Field("predicted_seconds_without_fp8", plain);
  json.Write("predicted_seconds");
  json.Object([&] {
    for (size_t i = 0; i < times.size(); ++i) json.Field(audit.recipes[i], times[i]);
  });
}

}  // namespace

std::string ToString(const Audit& audit) {
  if (audit.layers.empty()) return Join(Findings(audit), "\n");
  const auto shares = [](const Audit::Outcome& outcome) {
    const auto& [a, b] = outcome.operands;
    return Cat(Percent(std::max(a.underflow, b.underflow)), " / ",
               Percent(std::max(a.saturated, b.saturated)));
  };
  const auto error = [&](const Audit::Outcome& outcome) {
    const double found = outcome.error.value_or(0);
    return Cat(found > audit.tolerance ? "*" : "", Percent(found));
  };
  return Cat(
      MeasuredTable(audit, "Values that underflow / saturate, in % of the worse operand", shares),
      MeasuredTable(audit,
                    Cat("Error against the unconverted product, in % (* is over ",
                        Percent(audit.tolerance), ")"),
                    error),
      TimeTable(audit), Join(Findings(audit), "\n"), "\n", audit.options);
}

void WriteAuditJson(const Audit& audit, JsonWriter& json) {
  json.Object([&] {
    json.Field("recipe", audit.recipes[audit.asked]);
    json.ListField("recipes", audit.recipes);
    json.Field("tolerance", audit.tolerance);
    json.Field("calls", audit.calls);
    json.Write("layers");
    json.Array([&] {
      for (const Audit::Layer& layer : audit.layers) {
        json.Object([&] {
          json.Field("name", layer.name);
          WriteTimes(audit, layer.plain_seconds, layer.seconds, json);
          json.Write("products");
          json.Array([&] {
            for (const Audit::Product& product : layer.products)
              json.Object([&] { WriteProduct(audit, product, json); });
          });
        });
      }
    });
    json.Write("left_out");
    json.Object([&] {
      for (const auto& [layer, reason] : audit.left_out) json.Field(layer, reason);
    });
    if (const auto& found = audit.non_finite) {
      json.Write("first_non_finite");
      json.Object([&] {
        json.Field("tensor", found->tensor);
        json.Field("source", found->source);
        json.Field("holds", found->holds);
        json.Field("call", found->call);
      });
    }
    WriteTimes(audit, audit.plain_seconds, audit.seconds, json);
    json.ListField("findings", Findings(audit));
    json.Write("advice");
    json.Object([&] {
      json.Field("recipe", audit.recipes[audit.advice.recipe]);
      json.ListField("inaccurate", audit.advice.inaccurate);
      json.ListField("too_small", audit.advice.too_small);
      json.FlagField("gains", audit.advice.gains);
      json.Field("predicted_seconds", audit.advice.seconds);
      json.ListField("skip", audit.advice.skip);
      json.Field("options", audit.options);
    });
  });
}

}  // namespace graphopt
