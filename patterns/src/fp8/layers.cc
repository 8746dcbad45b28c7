#include "patterns/src/fp8/layers.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ir/internal/ops/ops.h"

namespace graphopt::fp8 {
namespace {

using Role = Fp8Report::Role;

// The operands, each with the dim that is summed as its second.
std::pair<Matrix, Matrix> AlongSum(const MatrixProduct& product) {
  return {product.a, Transposed(product.b)};
}

class Finder {
 public:
  Finder(const Graph& graph, const std::vector<Provenance>& provenance, const Fp8Host* host)
      : graph_(graph),
        provenance_(provenance),
        host_(host),
        is_module_(std::ranges::any_of(
            graph.inputs(),
            [](const Input& input) { return input.kind == Input::Kind::kParameter; })),
        knows_gradients_(host != nullptr ||
                         std::ranges::any_of(provenance, &Provenance::gradient)) {}

  std::vector<Site> Run() {
    std::vector<size_t> weight_gradients;
    for (const NodeId node : graph_.nodes()) {
      std::optional<MatrixProduct> product = ReadProduct(graph_, node);
      if (!product) continue;
      Site& site = sites_.emplace_back(Site{*std::move(product)});
      if (!site.product.obstacle.empty()) continue;
      if (const std::optional<bool> on_right = SideOfWeight(site)) {
        Claim(site, *on_right);
      } else {
        weight_gradients.push_back(sites_.size() - 1);
      }
    }
    // These come last, when the gradient of every layer's result is known.
    for (const size_t index : weight_gradients) ClaimWeightGradient(sites_[index]);
    return std::move(sites_);
  }

 private:
  // A product of a weight with the layer's input, or with the gradient of its result.
  struct Use {
    std::string layer;
    Ints weight_shape;  // with the summed dim second
    bool backward = false;
    bool has_weight_gradient = false;
  };

  bool IsGradient(const Matrix& matrix) const { return provenance_[matrix.root.index].gradient; }

  bool IsModuleWeight(const Matrix& matrix) const {
    const Provenance& from = provenance_[matrix.root.index];
    return from.weight && !from.from_user && !from.gradient;
  }

  // Whether `weight` is an argument of a function that has no other way to get its weights.
  bool IsPassedWeight(const Matrix& weight, const Matrix& data) const {
    const ValueId value = Uncovered(graph_, weight.root);
    const Input* input = graph_.input(value);
    if (input == nullptr || graph_.type(value).rank() != (weight.groups ? 3 : 2) ||
        !IsFloat(graph_.type(value).dtype) || IsGradient(weight))
      return false;
    if (host_ != nullptr ? !host_->choices.contains(input->name) : is_module_) return false;
    // An outer product, such as that of positions and frequencies, is no layer.
    return IsGradient(data) || (provenance_[data.root.index].from_user && data.shape()[1] != 1);
  }

  // True for the right. A graph may compute its weights or take them as plain inputs, and then its
  // data looks the same. So what can be a weight's gradient is taken for one, unless an operand is
  // one of the module's weights itself.
  std::optional<bool> SideOfWeight(const Site& site) {
    const auto [a, b] = AlongSum(site.product);
    const auto is_declared = [&](const Matrix& matrix) {
      return IsModuleWeight(matrix) && graph_.input(Uncovered(graph_, matrix.root)) != nullptr;
    };
    if (is_declared(a) || is_declared(b)) return is_declared(b);
    if (FindOwner(site).use != nullptr) return std::nullopt;
    const bool is_float = IsFloat(graph_.type(Uncovered(graph_, b.root)).dtype);
    if (site.product.is_linear && is_float && !IsGradient(b)) return true;
    if (IsModuleWeight(a) || IsModuleWeight(b)) return IsModuleWeight(b);
    if (IsPassedWeight(b, a)) return true;
    if (host_ == nullptr && IsPassedWeight(a, b)) return false;
    return std::nullopt;
  }

  std::string NameOf(const Matrix& weight) const {
    const ValueId value = IsModuleWeight(weight) ? provenance_[weight.root.index].weight
                                                 : Uncovered(graph_, weight.root);
    const Input* input = graph_.input(value);
    if (input != nullptr) return LayerName(*input);
    return graph_.name(value).empty() ? Cat("layer_", value.index) : Cat(graph_.name(value));
  }

  void Claim(Site& site, bool weight_on_right) {
    auto [data, weight] = AlongSum(site.product);
    if (!weight_on_right) std::swap(data, weight);
    const bool backward = IsGradient(data);
    site.layer = NameOf(weight);
    site.role = backward ? Role::kInputGradient : Role::kForward;
    site.a_is = backward ? "grad" : "input";
    site.b_is = "weight";
    if (!weight_on_right) std::swap(site.a_is, site.b_is);
    uses_[data].push_back({site.layer, weight.shape(), backward});
  }

  // A weight's gradient sums the layer's input and the gradient of its result over their rows.
  // Layers may share either. Then the one with both wins, or else the last that has no gradient
  // yet, since a backward pass goes through the layers in reverse.
  struct Owner {
    Use* use = nullptr;
    bool input_on_right = true;
    int evidence = 0;
  };
  Owner FindOwner(const Site& site) {
    const auto [a, b] = AlongSum(site.product);
    Owner best;
    if (knows_gradients_ && !IsGradient(a) && !IsGradient(b)) return best;
    for (const bool on_right : {false, true}) {
      const Matrix& known = on_right ? b : a;
      const Matrix& other = on_right ? a : b;
      for (Use& use : uses_[Transposed(known)]) {
        if (use.weight_shape[0] != other.shape()[0]) continue;
        const bool both = std::ranges::count(uses_[Transposed(other)], use.layer, &Use::layer) > 0;
        const int evidence =
            1 + (both ? 4 : 0) + (use.backward ? 0 : 2) + (use.has_weight_gradient ? 0 : 1);
        if (evidence >= best.evidence) best = {&use, on_right != use.backward, evidence};
      }
    }
    return best;
  }

  void ClaimWeightGradient(Site& site) {
    const Owner owner = FindOwner(site);
    if (owner.use == nullptr) {
      site.product.obstacle = "neither operand is a weight, and it is no weight's gradient";
      return;
    }
    owner.use->has_weight_gradient = true;
    site.layer = owner.use->layer;
    site.role = Role::kWeightGradient;
    site.a_is = owner.input_on_right ? "grad" : "input";
    site.b_is = owner.input_on_right ? "input" : "grad";
  }

  const Graph& graph_;
  const std::vector<Provenance>& provenance_;
  const Fp8Host* host_;
  bool is_module_;
  bool knows_gradients_;
  std::vector<Site> sites_;
  std::map<Matrix, std::vector<Use>> uses_;  // by the operand that is no weight
};

}  // namespace

std::string LayerName(const Input& weight) {
  constexpr std::string_view kSuffix = ".weight";
  const std::string& name = weight.target.empty() ? weight.name : weight.target;
  const bool suffixed = name.size() > kSuffix.size() && name.ends_with(kSuffix);
  return name.substr(0, name.size() - (suffixed ? kSuffix.size() : 0));
}

ValueId Uncovered(const Graph& graph, ValueId value) {
  for (NodeId node; (node = graph.producer(value)); value = graph.operand(node, 0)) {
    if (OpOf(graph, node) != Op::kCast && !IsView(OpOf(graph, node))) break;
  }
  return value;
}

std::vector<Site> FindLayers(const Graph& graph, const std::vector<Provenance>& provenance,
                             const Fp8Host* host) {
  return Finder(graph, provenance, host).Run();
}

}  // namespace graphopt::fp8
