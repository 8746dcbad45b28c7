// Replaces the products of the chosen layers by FP8 ones.
#include <functional>
#include <optional>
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

// With scales for blocks of 128, cuBLASLt also needs the result's rows to be a multiple of this.
constexpr int64_t kBlockwiseRowMultiple = 8;

bool IsTensorwise(Recipe recipe) {
  return recipe == Recipe::kDelayed || recipe == Recipe::kCurrent;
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
    std::vector<std::array<std::string, 2>> parts;
    for (const Site& site : sites) {
      const NodeId node = site.product.node;
      Fp8Report::Product entry{std::string(graph_.name(graph_.result(node))),
                               std::string(graph_.origin(node).source), site.layer, site.role};
      entry.reason = WhySkipped(site);
      if (entry.reason.empty()) GO_RETURN_IF_ERROR(At(Convert(site, entry), site.layer));
      if (entry.reason.empty()) parts.push_back({site.a_is, site.b_is});
      if (site.layer.empty()) NoteUnclaimed(node, entry.reason);
      (entry.reason.empty() ? report.converted : report.skipped).push_back(std::move(entry));
    }
    return Fp8Products{std::move(report), std::move(replacements_), quantizer_.hinted_casts(),
                       std::move(parts), std::move(unclaimed_)};
  }

 private:
  void NoteUnclaimed(NodeId product, const std::string& reason) {
    std::vector<std::string> names;
    for (int i = 0; i < graph_.num_operands(product); ++i) {
      const ValueId operand = graph_.operand(product, i);
      if (Evaluate(graph_.type(operand).numel()) == 0) return;
      const Input* input = graph_.input(Uncovered(graph_, operand));
      if (input != nullptr && input->kind == Input::Kind::kParameter &&
          graph_.type(input->value).rank() > 1)
        names.push_back(LayerName(*input));
    }
    for (std::string& name : names) unclaimed_.emplace_back(std::move(name), reason);
  }

  // One scale would not suit both busy and idle experts, and PyTorch's grouped kernels take none.
  Recipe RecipeOf(const MatrixProduct& product) const {
    return product.grouped && IsTensorwise(options_.recipe) ? Recipe::kRowwise : options_.recipe;
  }

  DType FormatOf(const MatrixProduct& product, const Matrix& matrix) const {
    const bool hybrid = options_.format == Fp8Options::Format::kAuto
                            ? IsTensorwise(RecipeOf(product))
                            : options_.format == Fp8Options::Format::kHybrid;
    return hybrid && provenance_[matrix.root.index].gradient ? DType::kE5M2 : DType::kE4M3FN;
  }

  std::string WhySkipped(const Site& site) const {
    const MatrixProduct& product = site.product;
    if (!product.obstacle.empty()) return product.obstacle;
    if (options_.keep_weight_gradients && site.role == Fp8Report::Role::kWeightGradient)
      return "the weights' gradients are to keep their precision";
    if (product.offs && IsSymbolic(graph_.type(product.offs).numel()))
      return "the number of its groups varies";
    if (FormatOf(product, product.a) == DType::kE5M2 &&
        FormatOf(product, product.b) == DType::kE5M2)
      return "both operands are gradients, and no GPU multiplies e5m2 by e5m2";
    return "";
  }

  // Every group gets a chunk, so that no library has to multiply an empty one.
  Regrouping Regroup(Builder& add, const MatrixProduct& product) const {
    const int64_t groups = graph_.type(product.offs).numel();
    const int64_t chunk = SumMultiple(RecipeOf(product));
    const int64_t whole_chunks = Combine(SizeOp::kFloorDiv, product.a.shape()[1], chunk);
    const Chunking chunking{groups, chunk, Combine(SizeOp::kAdd, whole_chunks, groups), true};
    return {chunking, AlignGroups(std::ref(add), product.offs, chunking)};
  }

  absl::Status Convert(const Site& site, Fp8Report::Product& entry) {
    const MatrixProduct& product = site.product;
    const Recipe recipe = RecipeOf(product);
    Builder add(graph_, product.node, rule_);
    std::optional<Regrouping> regrouping;
    if (product.grouped && !product.a.groups && !product.b.groups)
      regrouping = Regroup(add, product);
    const Ints shape = {product.a.shape()[0], product.b.shape()[1]};
    const bool pads_rows = recipe == Recipe::kBlockwise && !product.grouped;
    const Ints padded = {pads_rows ? RoundedUp(shape[0], kBlockwiseRowMultiple) : shape[0],
                         RoundedUp(shape[1], kFp8Multiple)};
    const int64_t terms =
        regrouping ? Combine(SizeOp::kMul, regrouping->chunking.chunks, regrouping->chunking.chunk)
                   : RoundedUp(product.a.shape()[1], SumMultiple(recipe));
    const auto cast = [&](const Matrix& matrix, const Ints& sizes, int summed_dim,
                          const std::string& part, TensorType& type) {
      type = {FormatOf(product, matrix), matrix.Stacked(sizes)};
      entry.padded = entry.padded || sizes != matrix.shape();
      // A tile of a matrix that is cut could belong to several groups.
      const bool tiles = part == "weight" && (!product.grouped || matrix.groups);
      return quantizer_.Cast(
          add, {recipe, matrix, type.dtype, sizes, summed_dim, site.layer, part,
                provenance_[matrix.root.index].varies, tiles, regrouping ? &*regrouping : nullptr});
    };
    const Quantized a = cast(product.a, {padded[0], terms}, 1, site.a_is, entry.a);
    const Quantized b = cast(product.b, {terms, padded[1]}, 0, site.b_is, entry.b);
    if (recipe != options_.recipe)
      entry.note = Cat("experts have rowwise scales, also under ", options_.recipe);

    const TensorType type = graph_.type(graph_.result(product.node));
    const bool fast_accum = site.role == Fp8Report::Role::kForward && recipe != Recipe::kBlockwise;
    if (product.grouped) {
      const ValueId offs =
          regrouping ? add.Cast(regrouping->aligned.ends, DType::kI32) : product.offs;
      const ValueId result = add(Op::kGroupedGemm, {a.data, b.data, type.dtype, a.scale, b.scale,
                                                    fast_accum, offs ? Arg(offs) : Arg()});
      replacements_.emplace_back(graph_.result(product.node), add.Crop(result, type.shape));
      return add.status();
    }

    // addmm's bias may be any tensor that broadcasts, of which the epilogue takes only a row.
    const bool row_bias =
        product.bias && product.beta == 1 && graph_.type(product.bias).shape == Ints{shape[1]};
    const bool late_bias = product.bias && !row_bias;
    const Arg bias = row_bias ? add.Pad(product.bias, {padded[1]}) : Arg();
    const Arg addend = product.addend ? add.Pad(add.Reshape(product.addend, shape), padded) : Arg();
    ValueId result =
        add(Op::kGemm,
            {a.data, b.data, late_bias ? DType::kF32 : type.dtype, a.scale, b.scale, fast_accum,
             product.alpha == 1 ? Arg(1) : Arg(product.alpha), bias, addend, product.activation});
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
  std::vector<std::pair<std::string, std::string>> unclaimed_;
};

// Running no rules still removes dead and repeated nodes.
absl::Status Tidy(Graph& graph) { return RunRules(graph, {}, {}).status(); }

absl::StatusOr<Fp8Products> AddToProgram(Graph& graph, const Fp8Options& options, Keeper keeper) {
  GO_RETURN_IF_ERROR(CheckRanges(options));
  GO_ASSIGN_OR_RETURN(const std::vector<Provenance> provenance,
                      TraceProvenance(graph, options.gradient_inputs));
  std::vector<Site> sites = FindLayers(graph, provenance, nullptr);
  GO_ASSIGN_OR_RETURN(const Choices choices, ChooseByGlobs(graph, options, sites));
  LeaveOut(choices, FindDelicateLayers(graph, provenance, sites, {}), sites);
  return Converter(graph, options, provenance, keeper).Run(sites);
}

}  // namespace
}  // namespace fp8

absl::StatusOr<Fp8Products> AddFp8Products(Graph& graph, const Fp8Options& options, bool hinted) {
  return fp8::AddToProgram(graph, options, hinted ? fp8::Keeper::kHost : fp8::Keeper::kNobody);
}

absl::StatusOr<Fp8Report> ConvertToFp8(Graph& graph, const Fp8Options& options) {
  Graph converted = graph;
  GO_RETURN_IF_ERROR(fp8::Tidy(converted));
  GO_ASSIGN_OR_RETURN(Fp8Products products,
                      fp8::AddToProgram(converted, options, fp8::Keeper::kGraph));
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
