// Routers, and other layers that a model keeps precise on purpose.
#include <algorithm>
#include <array>
#include <ranges>
#include <string_view>

#include "ir/internal/ops/ops.h"
#include "ir/internal/sizes/size_expr.h"
#include "patterns/src/fp8/layers.h"

namespace graphopt::fp8 {
namespace {

// More than a model has experts, and less than it has words.
constexpr int64_t kMostExperts = 2048;

template <size_t N>
bool IsOneOf(const Graph& graph, NodeId node, const std::array<std::string_view, N>& names) {
  const std::string_view name = graph.op_def(node).short_name;
  return std::ranges::count(names, name.substr(0, name.find('.'))) > 0;
}

bool Picks(const Graph& graph, NodeId node) {
  const Op op = OpOf(graph, node);
  constexpr std::array<std::string_view, 4> kSorts = {"topk", "sort", "argsort", "kthvalue"};
  const bool gives_index = op == Op::kMaxDim || op == Op::kMinDim;
  return op == Op::kArgmax || op == Op::kArgmin || IsOneOf(graph, node, kSorts) ||
         (gives_index && graph.num_uses(graph.result(node, 1)) > 0);
}

bool PassesScores(const Graph& graph, NodeId node) {
  const Op op = OpOf(graph, node);
  constexpr std::array<std::string_view, 4> kOthers = {"softmax", "log_softmax", "_safe_softmax",
                                                       "clone"};
  return graph.op_def(node).pointwise || IsView(op) || IsReduction(op) ||
         IsOneOf(graph, node, kOthers);
}

// By value: whether something is picked by it, with no product in between.
std::vector<bool> FindScores(const Graph& graph) {
  std::vector<bool> scores(graph.value_id_limit());
  for (const std::vector<NodeId> nodes = graph.nodes();
       const NodeId node : std::views::reverse(nodes)) {
    const auto is_score = [&](int i) { return scores[graph.result(node, i).index]; };
    const bool passes = PassesScores(graph, node) &&
                        std::ranges::any_of(std::views::iota(0, graph.num_results(node)), is_score);
    for (int i = 0; (passes || Picks(graph, node)) && i < graph.num_operands(node); ++i)
      scores[graph.operand(node, i).index] = true;
  }
  return scores;
}

bool Is16Bit(const Graph& graph, ValueId value) {
  return graph.type(value).dtype == DType::kBF16 || graph.type(value).dtype == DType::kF16;
}

}  // namespace

std::map<std::string, std::string> FindDelicateLayers(const Graph& graph,
                                                      const std::vector<Site>& sites) {
  auto forward = sites | std::views::filter([](const Site& site) {
                   return !site.layer.empty() && site.role == Fp8Report::Role::kForward;
                 });
  const bool is_16_bit_model = std::ranges::any_of(
      forward, [&](const Site& site) { return Is16Bit(graph, site.product.a.root); });
  const std::vector<bool> scores = FindScores(graph);
  std::map<std::string, std::string> reasons;
  for (const Site& site : forward) {
    const MatrixProduct& product = site.product;
    const int64_t width = site.b_is == "weight" ? product.b.shape()[1] : product.a.shape()[0];
    const bool widened = Is16Bit(graph, Uncovered(graph, product.a.root)) ||
                         Is16Bit(graph, Uncovered(graph, product.b.root));
    if (scores[graph.result(product.node).index] && Evaluate(width) <= kMostExperts) {
      reasons[site.layer] = "its result picks experts or classes, and FP8 would pick others";
    } else if (!Is16Bit(graph, product.a.root) && (widened || is_16_bit_model)) {
      reasons[site.layer] = "a 16-bit model computes it in f32";
    }
  }
  return reasons;
}

}  // namespace graphopt::fp8
