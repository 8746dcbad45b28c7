// Replaces the products of the chosen layers by FP8 ones.
#include <utility>

#include "ir/internal/sizes/size_expr.h"
#include "patterns/internal/driver.h"
#include "patterns/internal/fp8_products.h"
#include "patterns/src/fp8/layers.h"
#include "patterns/src/fp8/recipes.h"

namespace graphopt {
namespace fp8 {
namespace {

absl::Status CheckRanges(const Fp8Options& options) {
  if (options.margin < 0 || options.margin > Fp8Options::kMaxMargin)
    return Invalid("expected a margin from 0 to ", Fp8Options::kMaxMargin, ", found ",
                   options.margin);
  if (options.history_length < 1 || options.history_length > Fp8Options::kMaxHistoryLength) {
    return Invalid("expected a history length from 1 to ", Fp8Options::kMaxHistoryLength,
                   ", found ", options.history_length);
  }
  return absl::OkStatus();
}

int64_t RoundedUp(int64_t size, int64_t multiple) {
  const int64_t groups =
      Combine(SizeOp::kFloorDiv, Combine(SizeOp::kAdd, size, multiple - 1), multiple);
  return Combine(SizeOp::kMul, groups, multiple);
}

class Converter {
 public:
  Converter(Graph& graph, const Fp8Options& options, const std::vector<Provenance>& provenance,
            Keeper keeper)
      : graph_(graph),
        options_(options),
        provenance_(provenance),
        quantizer_(options, keeper),
        rule_(Cat("fp8.", options.recipe)) {}

  absl::StatusOr<Fp8Products> Run(const std::vector<Site>& sites) {
    Fp8Report report;
    for (const Site& site : sites) {
      const NodeId node = site.product.node;
      Fp8Report::Product entry{std::string(graph_.name(graph_.result(node))),
                               std::string(graph_.origin(node).source), site.layer, site.role};
      entry.reason = WhySkipped(site);
      if (entry.reason.empty()) GO_RETURN_IF_ERROR(At(Convert(site, entry), site.layer));
      (entry.reason.empty() ? report.converted : report.skipped).push_back(std::move(entry));
    }
    return Fp8Products{std::move(report), std::move(replacements_), quantizer_.hinted_casts()};
  }

 private:
  DType FormatOf(const Matrix& matrix) const {
    using enum Fp8Options::Recipe;
    const bool hybrid = options_.format == Fp8Options::Format::kAuto
                            ? options_.recipe == kDelayed || options_.recipe == kCurrent
                            : options_.format == Fp8Options::Format::kHybrid;
    return hybrid && provenance_[matrix.root.index].gradient ? DType::kE5M2 : DType::kE4M3FN;
  }

  std::string WhySkipped(const Site& site) const {
    if (!site.product.obstacle.empty()) return site.product.obstacle;
    if (FormatOf(site.product.a) == DType::kE5M2 && FormatOf(site.product.b) == DType::kE5M2)
      return "both operands are gradients, and no GPU multiplies e5m2 by e5m2";
    return "";
  }

  absl::Status Convert(const Site& site, Fp8Report::Product& entry) {
    const MatrixProduct& product = site.product;
    Builder add(graph_, product.node, rule_);
    const Ints shape = {product.a.shape()[0], product.b.shape()[1]};
    const int64_t terms = RoundedUp(product.a.shape()[1], quantizer_.SumMultiple());
    entry.a = {FormatOf(product.a), {shape[0], terms}};
    entry.b = {FormatOf(product.b), {terms, RoundedUp(shape[1], kFp8Multiple)}};
    entry.padded = entry.b.shape != product.b.shape();
    const auto cast = [&](const Matrix& matrix, const TensorType& type, int summed_dim,
                          const std::string& part) {
      return quantizer_.Cast(add, {matrix, type.dtype, type.shape, summed_dim, site.layer, part,
                                   provenance_[matrix.root.index].varies});
    };
    const Quantized a = cast(product.a, entry.a, 1, site.a_is);
    const Quantized b = cast(product.b, entry.b, 0, site.b_is);

    // addmm's bias may be any tensor that broadcasts, of which the epilogue takes only a row.
    const TensorType& type = graph_.type(graph_.result(product.node));
    const bool row_bias =
        product.bias && product.beta == 1 && graph_.type(product.bias).shape == Ints{shape[1]};
    const bool late_bias = product.bias && !row_bias;
    const Ints padded = {shape[0], entry.b.shape[1]};
    const Arg bias = row_bias ? add.Pad(product.bias, {padded[1]}) : Arg();
    const Arg addend = product.addend ? add.Pad(add.Reshape(product.addend, shape), padded) : Arg();
    ValueId result = add(Op::kGemm, {a.data, b.data, late_bias ? DType::kF32 : type.dtype, a.scale,
                                     b.scale, site.role == Fp8Report::Role::kForward,
                                     product.alpha == 1 ? Arg(1) : Arg(product.alpha), bias, addend,
                                     product.activation});
    result = add.Reshape(add.Crop(result, shape), type.shape);
    if (late_bias) {
      const ValueId wide = add.Cast(product.bias, DType::kF32);
      result = add.Cast(add(Op::kAdd, {result, wide, product.beta}), type.dtype);
    }
    replacements_.emplace_back(graph_.result(product.node), result);
    return add.status();
  }

  Graph& graph_;
  const Fp8Options& options_;
  const std::vector<Provenance>& provenance_;
  Quantizer quantizer_;
  std::string rule_;
  std::vector<std::pair<ValueId, ValueId>> replacements_;
};

// Running no rules still removes dead and repeated nodes.
absl::Status Tidy(Graph& graph) { return RunRules(graph, {}, {}).status(); }

}  // namespace
}  // namespace fp8

absl::StatusOr<Fp8Report> ConvertToFp8(Graph& graph, const Fp8Options& options) {
  GO_RETURN_IF_ERROR(fp8::CheckRanges(options));
  Graph converted = graph;
  GO_RETURN_IF_ERROR(fp8::Tidy(converted));
  GO_ASSIGN_OR_RETURN(const std::vector<fp8::Provenance> provenance,
                      fp8::TraceProvenance(converted, options.gradient_inputs));
  std::vector<fp8::Site> sites = fp8::FindLayers(converted, provenance, nullptr);
  GO_ASSIGN_OR_RETURN(const fp8::Choices choices, fp8::ChooseByGlobs(converted, options, sites));
  fp8::LeaveOut(choices, fp8::FindDelicateLayers(converted, provenance, sites, {}), sites);
  GO_ASSIGN_OR_RETURN(
      Fp8Products products,
      fp8::Converter(converted, options, provenance, fp8::Keeper::kGraph).Run(sites));
  // Only now, since a site may name the result of an earlier one as its operand.
  for (const auto& [old, value] : products.replacements) {
    converted.SetName(value, std::string(converted.name(old)));
    converted.ReplaceUses(old, value);
    converted.Erase(converted.producer(old));
  }
  GO_RETURN_IF_ERROR(fp8::Tidy(converted));
  // State files record it, and refuse to go on under another.
  if (!products.replacements.empty()) converted.metadata()["fp8.recipe"] = ToString(options.recipe);
  graph = std::move(converted);
  return std::move(products.report);
}

absl::StatusOr<Fp8Products> AddFp8Products(Graph& graph, const Fp8Options& options,
                                           const Fp8Host& host) {
  GO_RETURN_IF_ERROR(fp8::CheckRanges(options));
  GO_ASSIGN_OR_RETURN(const std::vector<fp8::Provenance> provenance,
                      fp8::TraceProvenance(graph, options.gradient_inputs));
  std::vector<fp8::Site> sites = fp8::FindLayers(graph, provenance, &host);
  fp8::LeaveOut(host.choices, fp8::FindDelicateLayers(graph, provenance, sites, host), sites);
  const fp8::Keeper keeper = host.hinted ? fp8::Keeper::kHost : fp8::Keeper::kNobody;
  return fp8::Converter(graph, options, provenance, keeper).Run(sites);
}

}  // namespace graphopt
