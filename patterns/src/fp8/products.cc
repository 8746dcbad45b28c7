#include "patterns/src/fp8/products.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "ir/src/ops.h"
#include "ir/src/size_expr.h"
#include "ir/src/status.h"

namespace graphopt::fp8 {
namespace {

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
    case Op::kCast:
    case Op::kExpand: return graph.type(graph.operand(node, 0)) == graph.type(graph.result(node));
    default: return false;
  }
}

bool TransposesMatrix(const Graph& graph, NodeId node) {
  const auto is_first = [](int64_t dim) { return dim % 2 == 0; };
  if (graph.type(graph.result(node)).rank() != 2) return false;
  switch (OpOf(graph, node)) {
    case Op::kT: return true;
    case Op::kPermute: return !is_first(graph.arg(node, 1).ints()[0]);
    case Op::kTranspose:
      return is_first(graph.arg(node, 1).integer()) != is_first(graph.arg(node, 2).integer());
    default: return false;
  }
}

// All dims but the last are its rows.
Matrix AsMatrix(const Graph& graph, ValueId value) {
  const Ints& shape = graph.type(value).shape;
  Matrix matrix{value, Product(Ints(shape.begin(), shape.end() - 1)), shape.back()};
  for (NodeId node; (node = graph.producer(matrix.root)); matrix.root = graph.operand(node, 0)) {
    if (KeepsOrder(graph, node)) continue;
    if (graph.type(matrix.root).shape != Ints{matrix.rows, matrix.columns} ||
        !TransposesMatrix(graph, node))
      break;
    std::swap(matrix.rows, matrix.columns);
    matrix.transposed = !matrix.transposed;
  }
  return matrix;
}

// The one matrix that a batch repeats, as when a linear layer is decomposed to bmm.
ValueId RepeatedMatrix(const Graph& graph, ValueId value) {
  const auto last_two = [&](ValueId of) {
    const Ints& shape = graph.type(of).shape;
    return Ints(shape.end() - std::min<ptrdiff_t>(std::ssize(shape), 2), shape.end());
  };
  while (graph.type(value).rank() > 2) {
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
  if (b.rank() < 2) return "it multiplies by a vector";
  if (Evaluate(a.numel()) == 0 || Evaluate(b.numel()) == 0) return "it is empty";
  return "";
}

// Library ops that are products too, and are listed so that none is left out silently.
bool IsOtherProduct(std::string_view name) {
  constexpr std::array<std::string_view, 9> kNames = {
      "einsum", "tensordot", "baddbmm", "addbmm", "bilinear", "_trilinear", "inner", "mv", "addmv"};
  return std::ranges::count(kNames, name) > 0;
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
    default: {
      const std::string& name = graph.op_def(node).short_name;
      if (!IsLibraryOp(op) || !IsOtherProduct(name)) return std::nullopt;
      return MatrixProduct{node,
                           Cat("only linear, mm, addmm and matmul are converted, not ", name)};
    }
  }
  const int first = op == Op::kAddmm ? 1 : 0;
  const ValueId a = graph.value_arg(node, first);
  product.obstacle = ObstacleIn(graph.type(a), graph.type(graph.value_arg(node, first + 1)));
  if (!product.obstacle.empty()) return product;
  const ValueId b = RepeatedMatrix(graph, graph.value_arg(node, first + 1));
  if (b) {
    product.a = AsMatrix(graph, a);
    product.b = AsMatrix(graph, b);
    if (product.is_linear) product.b.transposed = !product.b.transposed;
  }
  // Where the batch comes from b alone, the result has more rows than a.
  if (!b || graph.type(graph.result(node)).numel() !=
                Product({product.a.shape()[0], product.b.shape()[1]}))
    return MatrixProduct{node, "it multiplies two batches of matrices"};
  return product;
}

}  // namespace graphopt::fp8
