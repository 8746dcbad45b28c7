#include "patterns/src/fp8/products.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "ir/internal/core/views.h"
#include "ir/internal/ops/contraction.h"
#include "ir/internal/ops/products.h"
#include "ir/internal/sizes/size_expr.h"
#include "ir/internal/support/status.h"

namespace graphopt::fp8 {
namespace {

constexpr std::string_view kBatched = "it multiplies two batches of matrices";
constexpr std::string_view kByVector = "it multiplies by a vector";
constexpr std::string_view kScrambled = "its dims do not merge into those of two matrices";

Ints Joined(Ints first, const Ints& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Whether the node gives the elements of its operand in their order.
bool KeepsOrder(const Graph& graph, NodeId node) {
  switch (OpOf(graph, node)) {
    case Op::kClone:
    case Op::kAlias:
    case Op::kContiguous:
    case Op::kReshape:
    case Op::kView:
    case Op::kFlatten:
    case Op::kUnflatten:
    case Op::kSqueeze:
    case Op::kUnsqueeze: return true;
    case Op::kCast: return graph.type(graph.operand(node, 0)) == graph.type(graph.result(node));
    case Op::kExpand:
      return graph.type(graph.operand(node, 0)).numel() == graph.type(graph.result(node)).numel();
    default: return false;
  }
}

// Whether the operand's elements keep their order if the first `moved` dims of the result go last.
bool IsRotation(Ints order, const Ints& operand_shape, int moved) {
  std::ranges::rotate(order, order.begin() + moved);
  const auto is_unit = [&](int64_t dim) { return operand_shape[dim] == 1; };
  return std::is_sorted(order.begin(), std::remove_if(order.begin(), order.end(), is_unit));
}

int64_t Leading(const Ints& shape, int64_t dims) {
  return Product(Ints(shape.begin(), shape.begin() + dims));
}

// The first `row_dims` dims are its rows.
Matrix AsMatrix(const Graph& graph, ValueId value, int64_t row_dims) {
  const Ints& shape = graph.type(value).shape;
  Matrix matrix{value, Leading(shape, row_dims),
                Product(Ints(shape.begin() + row_dims, shape.end()))};
  for (NodeId node; (node = graph.producer(matrix.root)); matrix.root = graph.operand(node, 0)) {
    if (KeepsOrder(graph, node)) continue;
    const Args args = graph.args(node);
    const std::optional<Ints> order = PermutationOf(OpOf(graph, node), Call(graph, args));
    if (!order) break;
    const Ints& from = graph.type(graph.operand(node, 0)).shape;
    const auto transposes_at = [&](int split) {
      return Leading(graph.type(matrix.root).shape, split) == matrix.rows &&
             IsRotation(*order, from, split);
    };
    if (std::ranges::any_of(std::views::iota(1, std::max<int>(1, std::ssize(from))),
                            transposes_at)) {
      std::swap(matrix.rows, matrix.columns);
      matrix.transposed = !matrix.transposed;
    } else if (!IsRotation(*order, from, 0)) {
      break;
    }
  }
  return matrix;
}

Matrix AsMatrix(const Graph& graph, ValueId value) {
  return AsMatrix(graph, value, graph.type(value).rank() - 1);
}

// An operand of a grouped product.
Matrix AsMatrixOrStack(const Graph& graph, ValueId value) {
  const Ints& shape = graph.type(value).shape;
  if (shape.size() == 2) return AsMatrix(graph, value);
  Matrix stack{value, shape[1], shape[2], false, shape[0]};
  for (NodeId node; (node = graph.producer(stack.root)); stack.root = graph.operand(node, 0)) {
    if (KeepsOrder(graph, node)) continue;
    const Args args = graph.args(node);
    if (PermutationOf(OpOf(graph, node), Call(graph, args)) != Ints{0, 2, 1} ||
        graph.type(stack.root).shape != stack.Stacked({stack.rows, stack.columns}))
      break;
    std::swap(stack.rows, stack.columns);
    stack.transposed = !stack.transposed;
  }
  return stack;
}

// The one matrix that a batch repeats, as when a linear layer or an einsum is decomposed to bmm.
ValueId RepeatedMatrix(const Graph& graph, ValueId value) {
  const auto last_two = [&](ValueId of) {
    const Ints& shape = graph.type(of).shape;
    return Ints(shape.end() - std::min<ptrdiff_t>(std::ssize(shape), 2), shape.end());
  };
  while (Leading(graph.type(value).shape, std::max(graph.type(value).rank() - 2, 0)) != 1) {
    const NodeId node = graph.producer(value);
    if (!node || !(KeepsOrder(graph, node) || OpOf(graph, node) == Op::kExpand) ||
        last_two(graph.operand(node, 0)) != last_two(value))
      return {};
    value = graph.operand(node, 0);
  }
  return value;
}

std::string ObstacleIn(const TensorType& a, const TensorType& b) {
  if (IsFp8(a.dtype)) return "it is in FP8 already";
  if (a.dtype != DType::kF32 && a.dtype != DType::kBF16 && a.dtype != DType::kF16)
    return Cat("it is in ", a.dtype);
  if (b.rank() < 2) return std::string(kByVector);
  if (Evaluate(a.numel()) == 0 || Evaluate(b.numel()) == 0) return "it is empty";
  return "";
}

// An einsum, tensordot or inner, whose operands must be matrices once dims are merged.
MatrixProduct ReadContraction(const Graph& graph, NodeId node, const Contraction& contraction) {
  MatrixProduct product{node};
  const auto refused = [&](std::string why) { return MatrixProduct{node, std::move(why)}; };
  if (contraction.operands.size() != 2) return refused("it is no product of two tensors");
  std::array<Matrix, 2> matrices;  // with the summed dims second
  std::array<Ints, 2> kept;
  std::array<Ints, 2> summed;
  for (const int side : {0, 1}) {
    const Ints& labels = contraction.operands[side];
    const ValueId value = graph.operand(node, side);
    for (const int64_t label : labels) {
      const bool stays = std::ranges::count(contraction.result, label) > 0;
      const bool shared = std::ranges::count(contraction.operands[1 - side], label) > 0;
      if (stays && shared) return refused(std::string(kBatched));
      if (stays == shared || std::ranges::count(labels, label) > 1)
        return refused(std::string(kScrambled));
      (stays ? kept : summed)[side].push_back(label);
    }
    const bool sums_last = labels == Joined(kept[side], summed[side]);
    if ((!sums_last && labels != Joined(summed[side], kept[side])) ||
        contraction.Shape(labels) != graph.type(value).shape)
      return refused(std::string(kScrambled));
    matrices[side] = AsMatrix(graph, value, std::ssize(sums_last ? kept[side] : summed[side]));
    if (!sums_last) matrices[side] = Transposed(matrices[side]);
  }
  if (summed[0].empty()) return refused("it sums nothing");
  if (kept[0].empty() || kept[1].empty()) return refused(std::string(kByVector));
  const int left = contraction.result == Joined(kept[0], kept[1]) ? 0 : 1;
  if (summed[0] != summed[1] || contraction.result != Joined(kept[left], kept[1 - left]))
    return refused(std::string(kScrambled));
  product.obstacle =
      ObstacleIn(graph.type(graph.operand(node, 0)), graph.type(graph.operand(node, 1)));
  product.a = matrices[left];
  product.b = Transposed(matrices[1 - left]);
  return product;
}

MatrixProduct ReadGroupedProduct(const Graph& graph, NodeId node, int offs_index) {
  const ValueId a = graph.operand(node, 0);
  const ValueId b = graph.operand(node, 1);
  MatrixProduct product{node, ObstacleIn(graph.type(a), graph.type(b)), AsMatrixOrStack(graph, a),
                        AsMatrixOrStack(graph, b)};
  product.grouped = true;
  product.offs = graph.value_arg(node, offs_index);
  if (Evaluate(graph.type(graph.result(node)).numel()) == 0) product.obstacle = "it is empty";
  return product;
}

// Those that are never converted are listed too, so that none is left out silently.
std::optional<MatrixProduct> ReadLibraryProduct(const Graph& graph, NodeId node) {
  const std::string& name = graph.op_def(node).short_name;
  if (name == "_grouped_mm" || name == "_scaled_grouped_mm")
    return ReadGroupedProduct(graph, node, name == "_grouped_mm" ? 2 : 4);
  constexpr std::array<std::string_view, 6> kOthers = {"baddbmm",    "addbmm", "bilinear",
                                                       "_trilinear", "mv",     "addmv"};
  if (std::ranges::count(kOthers, name) > 0)
    return MatrixProduct{node, Cat(name, " is not converted")};
  if (name != "einsum" && name != "tensordot" && name != "inner") return std::nullopt;
  std::vector<Ints> shapes(graph.num_operands(node));
  for (int i = 0; i < std::ssize(shapes); ++i) shapes[i] = graph.type(graph.operand(node, i)).shape;
  const auto dims = [&](int index) {
    return name == "inner" ? Ints{-1} : graph.arg(node, index).ints();
  };
  const absl::StatusOr<Contraction> contraction =
      name == "einsum" ? ParseEinsum(graph.arg(node, 0).text(), shapes)
                       : PairDims(shapes[0], shapes[1], dims(2), dims(3));
  if (!contraction.ok()) return MatrixProduct{node, Cat(contraction.status().message())};
  return ReadContraction(graph, node, *contraction);
}

}  // namespace

std::optional<MatrixProduct> ReadProduct(const Graph& graph, NodeId node) {
  const Op op = OpOf(graph, node);
  MatrixProduct product{node};
  switch (op) {
    case Op::kMm:
    case Op::kBmm:
    case Op::kMatmul:
    case Op::kScaledMm: break;
    case Op::kLinear:
      product.is_linear = true;
      product.bias = graph.value_arg(node, 2);
      break;
    case Op::kAddmm:
      product.beta = graph.arg(node, 3).number();
      product.alpha = graph.arg(node, 4).number();
      if (product.beta != 0) product.bias = graph.value_arg(node, 0);
      break;
    case Op::kGemm:
      product.alpha = graph.arg(node, gemm_arg::kAlpha).number();
      product.bias = graph.value_arg(node, gemm_arg::kBias);
      product.addend = graph.value_arg(node, gemm_arg::kAddend);
      product.activation = graph.arg(node, gemm_arg::kActivation).text();
      break;
    case Op::kGroupedGemm: return ReadGroupedProduct(graph, node, kOffsArg);
    case Op::kOpaque:
      if (!absl::StrContains(graph.arg(node, 0).text(), "transformers.grouped_mm_fallback"))
        return std::nullopt;
      return MatrixProduct{node, "it is Transformers' op for experts that are not in bf16"};
    default: return IsLibraryOp(op) ? ReadLibraryProduct(graph, node) : std::nullopt;
  }
  const int first = op == Op::kAddmm ? 1 : 0;
  const ValueId a = graph.value_arg(node, first);
  product.obstacle = ObstacleIn(graph.type(a), graph.type(graph.value_arg(node, first + 1)));
  if (!product.obstacle.empty()) return product;
  const ValueId b = RepeatedMatrix(graph, graph.value_arg(node, first + 1));
  if (b) {
    product.a = AsMatrix(graph, a);
    product.b = AsMatrix(graph, b);
    if (product.is_linear) product.b = Transposed(product.b);
  }
  // Where the batch comes from b alone, the result has more rows than a.
  if (!b || graph.type(graph.result(node)).numel() !=
                Product({product.a.shape()[0], product.b.shape()[1]}))
    return MatrixProduct{node, graph.type(a).rank() > 2
                                   ? std::string(kBatched)
                                   : "its right operand is a batch of matrices"};
  return product;
}

}  // namespace graphopt::fp8
