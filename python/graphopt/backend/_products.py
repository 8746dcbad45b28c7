"""A graph's matrix products alone, as a graphopt graph for the FP8 recipes to convert.

The rest of the graph may hold anything, and keeps the marks by which PyTorch will cut it in two.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ._fx import add_call, aten, is_view, same_sizes, value
from ._weights import Argument

_DTYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_KEEP_ORDER = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.reshape.default,
    aten.clone.default,
    aten.alias.default,
    aten.detach.default,
)
_ROW_MAJOR = {"memory_format": torch.contiguous_format}
_BATCHES = "it multiplies two batches of matrices"
_VECTOR = "it multiplies by a vector"
_OTHER_PRODUCTS = {
    aten.bmm.default: _BATCHES,
    aten.baddbmm.default: _BATCHES,
    aten.addbmm.default: _BATCHES,
    aten.mv.default: _VECTOR,
    aten.addmv.default: _VECTOR,
    aten._scaled_mm.default: "it is in FP8 already",
}


def fold_batches(graph: Graph) -> None:
    """Turns a bmm by one repeated matrix, which is how some linear layers are traced, into mm."""
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        batch, matrix = node.args
        while value(matrix).dim() > 2 and matrix.target in (*_KEEP_ORDER, aten.expand.default):
            if not same_sizes(value(matrix.args[0]).shape[-2:], value(matrix).shape[-2:]):
                break
            matrix = matrix.args[0]
        if value(matrix).dim() != 2:
            continue
        with graph.inserting_before(node):
            sizes = [
                n if isinstance(n, int) else add_call(graph, aten.sym_size.int, (batch, dim))
                for dim, n in enumerate(value(batch).shape)
            ]
            rows = add_call(graph, aten.clone.default, (batch,), _ROW_MAJOR, node)
            rows = add_call(graph, aten.view.default, (rows, [-1, sizes[2]]), like=node)
            product = add_call(graph, aten.mm.default, (rows, matrix), like=node)
            folded = add_call(graph, aten.view.default, (product, [*sizes[:2], -1]), like=node)
        node.replace_all_uses_with(folded)
        graph.erase_node(node)


@dataclass(frozen=True)
class _Origin:
    weight: Node | None = None  # the largest that it is computed from
    from_data: bool = False
    gradient: bool = False


def _argument_index(placeholder: Node) -> int | None:
    description = placeholder.meta.get("desc")
    while hasattr(description, "base"):  # a part of a tensor subclass
        description = description.base
    return description.idx if type(description).__name__ == "PlainAOTInput" else None


def _hint(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else size.node.hint


def _untransposed(node: Node) -> tuple[Node, bool]:
    transposed = False
    while node.op == "call_function":
        if node.target is aten.t.default:
            transposed ^= True
        elif node.target is aten.permute.default:
            transposed ^= node.args[1][0] % 2 == 1
        elif node.target is aten.transpose.int:
            transposed ^= node.args[1] % 2 != node.args[2] % 2
        elif node.target not in _KEEP_ORDER or not (
            same_sizes(value(node).shape, value(node.args[0]).shape)
        ):
            break
        node = node.args[0]
    return node, transposed


class Products:
    def __init__(self, graph: Graph, arguments: Sequence[Argument]) -> None:
        # By name: the node that each input stands for, and the argument that each weight is from.
        self.inputs: dict[str, Node] = {}
        self.layers: dict[str, int] = {}
        # Each product's name, in the graph's order. Those that repeat another share its name.
        self.results: dict[Node, str] = {}
        self.left_out: dict[Node, str] = {}
        self._declarations: list[str] = []
        self._calls: dict[str, str] = {}
        self._symbols: dict[str, tuple[str, int]] = {}
        self._operands: dict[tuple[Node, str], str] = {}
        self._origins = self._trace(graph, arguments)
        for node in graph.nodes:
            if node.target in (aten.mm.default, aten.addmm.default):
                if obstacle := self._obstacle(node):
                    self.left_out[node] = obstacle
                else:
                    self._add(node)
            elif node.op == "call_function" and node.target in _OTHER_PRODUCTS:
                self.left_out[node] = _OTHER_PRODUCTS[node.target]

    @staticmethod
    def _trace(graph: Graph, arguments: Sequence[Argument]) -> dict[Node, _Origin]:
        origins: dict[Node, _Origin] = {}
        for node in graph.nodes:
            if node.op == "placeholder" and isinstance(value(node), torch.Tensor):
                index = _argument_index(node)
                if index is None or not arguments[index].is_weight:
                    origins[node] = _Origin(None, True, node.name.startswith("tangents"))
                else:
                    origins[node] = _Origin(node if value(node).dim() > 1 else None)
                continue
            # The size of a gradient is no gradient.
            sized = isinstance(value(node), torch.SymInt)
            sources = [] if sized else [origins[operand] for operand in node.all_input_nodes]
            origins[node] = _Origin(
                max(
                    (origin.weight for origin in sources if origin.weight),
                    key=lambda weight: _hint(value(weight).numel()),
                    default=None,
                ),
                any(origin.from_data for origin in sources),
                any(origin.gradient for origin in sources),
            )
        return origins

    def _obstacle(self, node: Node) -> str:
        result = value(node)
        if result.dtype not in _DTYPES:
            return f"it is in {result.dtype}"
        if free_unbacked_symbols([value(operand) for operand in node.all_input_nodes]):
            return "a size depends on a tensor's values"
        if any(
            not isinstance(k, int | float) or not math.isfinite(k) for k in node.kwargs.values()
        ):
            return "its alpha or beta is no finite constant"
        if self.results and value(next(iter(self.results))).device != result.device:
            return "it is on another device than the graph's first product"
        return ""

    def _weight_of(self, node: Node) -> Node | None:
        origin = self._origins[node]
        return None if origin.from_data else origin.weight

    def _plain_input(self, node: Node) -> Node | None:
        while is_view(node) or node.target is aten._to_copy.default:
            node = node.args[0]
        is_matrix = node.op == "placeholder" and value(node).dim() == 2
        return node if is_matrix and _argument_index(node) is not None else None

    def _shape(self, node: Node) -> list[str]:
        def size(n: int | torch.SymInt) -> str:
            if isinstance(n, int) or n.node.expr.is_number:
                return str(n)
            symbol = (f"n{len(self._symbols)}", _hint(n))
            return self._symbols.setdefault(str(n.node.expr), symbol)[0]

        return [size(n) for n in value(node).shape]

    def _declare(self, kind: str, node: Node, shape: Sequence[str]) -> str:
        name = f"{kind}{len(self.inputs)}"
        self.inputs[name] = node
        self._declarations.append(f"{name}: {_DTYPES[value(node).dtype]}[{', '.join(shape)}]")
        return name

    def _operand(self, node: Node, may_be_weight: bool) -> str:
        matrix, transposed = _untransposed(node)
        shape = self._shape(matrix)
        source = matrix
        while source.target in _KEEP_ORDER:
            source = source.args[0]
        key = (source, str(shape))
        if key not in self._operands:
            weight = self._weight_of(matrix) or (may_be_weight and self._plain_input(matrix))
            if self._origins[matrix].gradient:
                text = self._declare("tangent", matrix, shape)
            elif weight:
                text = self._declare("weight", matrix, shape)
                self.layers[text] = _argument_index(weight) or 0
            else:
                # The recipes would take any input that is a matrix for a weight.
                text = f"squeeze.dim({self._declare('data', matrix, ['1', *shape])}, 0)"
            self._operands[key] = text
        return f"t({self._operands[key]})" if transposed else self._operands[key]

    def _add(self, node: Node) -> None:
        *bias, a, b = node.args
        # A function may take its weights as plain arguments.
        plain = not self._origins[node].gradient and not self._weight_of(a)
        operands = [self._declare("bias", term, self._shape(term)) for term in bias]
        operands += [self._operand(a, False), self._operand(b, plain)]
        operands += [f"{name}={number}" for name, number in node.kwargs.items()]
        call = f"{'addmm' if bias else 'mm'}({', '.join(operands)})"
        self.results[node] = self._calls.setdefault(call, f"product{len(self._calls)}")

    def names(self) -> list[str]:
        """Of the graph's outputs."""
        return list(self._calls.values())

    def text(self) -> str:
        return "\n".join(
            [
                *(f"symbol {name} in [1, inf] = {hint}" for name, hint in self._symbols.values()),
                f"graph({', '.join(self._declarations)}) {{",
                *(f"{name} = {call}" for call, name in self._calls.items()),
                f"return {', '.join(self.names())} }}",
                'metadata "torch.has_gemm_op" "true"',
            ]
        )
