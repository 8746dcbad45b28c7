#include "runtime/src/audit/subject.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "ir/internal/ops/ops.h"
#include "ir/internal/support/status.h"

namespace graphopt::audit {
namespace {

absl::StatusOr<Fp8Products> AddProducts(Graph& graph, const Fp8Options& options,
                                        const Fp8Host* host, bool hinted) {
  if (host == nullptr) return AddFp8Products(graph, options, hinted);
  Fp8Host told = *host;
  told.hinted &= hinted;
  return AddFp8Products(graph, options, told);
}

}  // namespace

absl::StatusOr<Subject> Subject::Make(const Graph& graph, const Fp8Options& options,
                                      const Fp8Host* host, const std::vector<ValueId>& known) {
  Subject subject;
  subject.graph_ = graph;
  subject.known_.resize(graph.value_id_limit(), host == nullptr);
  for (const ValueId value : known) subject.known_[value.index] = true;
  for (size_t recipe = 0; recipe < kNumRecipes; ++recipe) {
    Fp8Options tried = options;
    tried.recipe = static_cast<Fp8Options::Recipe>(recipe);
    GO_RETURN_IF_ERROR(subject.AddRecipe(tried, host, tried.recipe == options.recipe));
  }
  for (Product& product : subject.products_) {
    std::set<ValueId> operands;
    for (size_t recipe = 0; recipe < kNumRecipes; ++recipe) {
      GO_ASSIGN_OR_RETURN(const std::optional<Excerpt> both,
                          subject.ToMeasure(product, recipe, {}));
      if (both) operands.insert(both->sources.begin(), both->sources.end());
    }
    product.operands.assign(operands.begin(), operands.end());
  }
  return subject;
}

absl::Status Subject::AddRecipe(const Fp8Options& options, const Fp8Host* host, bool is_asked) {
  Fp8Products added;
  for (const bool hinted : {true, false}) {
    Version& version = (hinted ? timed_ : measured_).emplace_back(Version{graph_});
    GO_ASSIGN_OR_RETURN(added, AddProducts(version.graph, options, host, hinted));
    version.replacements.insert(added.replacements.begin(), added.replacements.end());
  }
  for (size_t i = 0; i < added.replacements.size(); ++i) {
    const ValueId result = added.replacements[i].first;
    if (std::ranges::count(products_, result, &Product::result) == 0)
      products_.push_back({result, added.report.converted[i], added.parts[i]});
  }
  for (const Fp8Report::Product& entry : added.report.skipped) {
    const bool is_kept =
        options.keep_weight_gradients && entry.role == Fp8Report::Role::kWeightGradient;
    if (is_asked && !is_kept && !entry.layer.empty())
      left_out_.try_emplace(entry.layer, entry.reason);
  }
  if (is_asked) left_out_.insert(added.unclaimed.begin(), added.unclaimed.end());
  return absl::OkStatus();
}

// A part goes on behind views of matrices and their stacks, since a product reads a transposed
// operand where it lies. Views of more dims, as of attention's heads, are their producer's work.
ValueTest Subject::EndsAround(const std::vector<ValueId>& products) const {
  return [this, products](ValueId value) {
    if (value.index >= known_.size() || !known_[value.index]) return false;
    const bool goes_on =
        IsView(OpOf(graph_, graph_.producer(value))) && graph_.type(value).rank() <= 3;
    return !goes_on && std::ranges::count(products, value) == 0;
  };
}

bool Subject::IsConstant(ValueId input) const {
  return input.index < known_.size() && graph_.input(input)->data && !graph_.IsWritten(input);
}

absl::StatusOr<std::optional<Excerpt>> Subject::ToMeasure(const Product& product, size_t recipe,
                                                          const SizeBindings& sizes) const {
  const Version& version = measured_[recipe];
  const auto found = version.replacements.find(product.result);
  if (found == version.replacements.end()) return std::nullopt;
  return CutOut(version.graph, {product.result, found->second}, EndsAround({product.result}),
                sizes);
}

absl::StatusOr<Excerpt> Subject::ToTime(const std::vector<ValueId>& products, size_t recipe,
                                        const SizeBindings& sizes) const {
  std::vector<ValueId> results = products;
  for (ValueId& result : results) {
    if (recipe != kPlain && timed_[recipe].replacements.contains(result))
      result = timed_[recipe].replacements.at(result);
  }
  return CutOut(recipe == kPlain ? graph_ : timed_[recipe].graph, results, EndsAround(results),
                sizes, std::bind_front(&Subject::IsConstant, this));
}

absl::StatusOr<Excerpt> Subject::Whole(const std::set<std::string>& layers, size_t recipe,
                                       const SizeBindings& sizes) const {
  Graph graph = recipe == kPlain ? graph_ : timed_[recipe].graph;
  for (const Product& product : products_) {
    if (recipe != kPlain && layers.contains(product.entry.layer) &&
        timed_[recipe].replacements.contains(product.result))
      graph.ReplaceUses(product.result, timed_[recipe].replacements.at(product.result));
  }
  std::vector<ValueId> results;
  for (const Output& output : graph.outputs()) {
    if (output.arg.is_value()) results.push_back(output.arg.value());
  }
  for (const WriteBack& write : graph.write_backs()) results.push_back(write.value);
  for (const NodeId node : graph.nodes()) {
    for (int i = 0; OpOf(graph, node) == Op::kOpaque && i < graph.num_operands(node); ++i)
      results.push_back(graph.operand(node, i));
  }
  return CutOut(
      graph, results, [](ValueId) { return false; }, sizes,
      std::bind_front(&Subject::IsConstant, this));
}

}  // namespace graphopt::audit
