// Routers, and other layers that a model keeps precise on purpose.
#include <algorithm>
#include <array>
#include <ranges>
#include <string_view>

#include "absl/strings/match.h"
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

// Whether the value is the largest or the least of some others.
bool IsExtreme(const Graph& graph, ValueId value) {
  constexpr std::array<std::string_view, 5> kExtremes = {"amax", "amin", "aminmax", "max", "min"};
  const NodeId node = graph.producer(Uncovered(graph, value));
  return node && IsOneOf(graph, node, kExtremes);
}

bool Picks(const Graph& graph, NodeId node) {
  const Op op = OpOf(graph, node);
  if (op == Op::kOpaque) return absl::StrContains(graph.arg(node, 0).text(), "multinomial");
  constexpr std::array<std::string_view, 6> kComparisons = {"eq", "ne", "ge", "gt", "le", "lt"};
  if (IsOneOf(graph, node, kComparisons)) {
    return graph.num_operands(node) == 2 &&
           IsExtreme(graph, graph.operand(node, 0)) != IsExtreme(graph, graph.operand(node, 1));
  }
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

// Whether it joins tensors of its own size, as a residual connection does, and a bias does not.
bool Mixes(const Graph& graph, NodeId node) {
  const auto is_whole = [&](int i) {
    return graph.type(graph.operand(node, i)).shape == graph.type(graph.result(node)).shape;
  };
  return std::ranges::count_if(std::views::iota(0, graph.num_operands(node)), is_whole) > 1;
}

// What becomes of a value in the forward pass. The gradient of a maximum picks too.
struct Fate {
  bool needed = false;
  bool picks = false;   // something is picked by it, with no product in between
  bool leaves = false;  // it is an output, with no product or other activation in between
};

std::vector<Fate> FindFates(const Graph& graph, const std::vector<Provenance>& provenance) {
  std::vector<Fate> fates(graph.value_id_limit());
  for (const Output& output : graph.outputs()) {
    if (output.arg.is_value() && !provenance[output.arg.value().index].gradient)
      fates[output.arg.value().index] = {.needed = true, .leaves = true};
  }
  for (const WriteBack& write : graph.write_backs())
    fates[write.value.index].needed |= !provenance[write.value.index].gradient;
  for (const std::vector<NodeId> nodes = graph.nodes();
       const NodeId node : std::views::reverse(nodes)) {
    const auto any_result = [&](bool Fate::* what) {
      return std::ranges::any_of(std::views::iota(0, graph.num_results(node)),
                                 [&](int i) { return fates[graph.result(node, i).index].*what; });
    };
    if (!any_result(&Fate::needed)) continue;
    const bool passes = PassesScores(graph, node);
    const bool picks = Picks(graph, node) || (passes && any_result(&Fate::picks));
    const bool leaves = passes && any_result(&Fate::leaves) && !Mixes(graph, node);
    for (int i = 0; i < graph.num_operands(node); ++i) {
      Fate& fate = fates[graph.operand(node, i).index];
      fate = {true, fate.picks || picks, fate.leaves || leaves};
    }
  }
  return fates;
}

bool Is16Bit(const Graph& graph, ValueId value) {
  return graph.type(value).dtype == DType::kBF16 || graph.type(value).dtype == DType::kF16;
}

}  // namespace

Reasons FindDelicateLayers(const Graph& graph, const std::vector<Provenance>& provenance,
                           const std::vector<Site>& sites, const Fp8Host& host) {
  // The dtype of experts says nothing: PyTorch traces them only in bf16, and autocast passes them
  // by.
  auto forward = sites | std::views::filter([](const Site& site) {
                   return !site.layer.empty() && site.role == Fp8Report::Role::kForward &&
                          !site.product.grouped;
                 });
  const bool is_16_bit_model =
      host.is_16_bit_model || std::ranges::any_of(forward, [&](const Site& site) {
        return Is16Bit(graph, site.product.a.root);
      });
  const std::vector<Fate> fates = FindFates(graph, provenance);
  Reasons reasons;
  for (const Site& site : forward) {
    const MatrixProduct& product = site.product;
    const int64_t width =
        Evaluate(site.b_is == "weight" ? product.b.shape()[1] : product.a.shape()[0]);
    const bool widened = Is16Bit(graph, Uncovered(graph, product.a.root)) ||
                         Is16Bit(graph, Uncovered(graph, product.b.root));
    const Fate& fate = fates[graph.result(product.node).index];
    // What follows the graph is only guessed, so the layer must also have a router's shape.
    const bool picks_later =
        host.picks_later && fate.leaves && width < Evaluate(product.a.shape()[1]);
    if ((fate.picks || picks_later) && width <= kMostExperts) {
      reasons[site.layer] = "its result picks experts or classes, and FP8 would pick others";
    } else if (!Is16Bit(graph, product.a.root) && (widened || is_16_bit_model)) {
      reasons[site.layer] = "a 16-bit model computes it in f32";
    }
  }
  return reasons;
}

}  // namespace graphopt::fp8
