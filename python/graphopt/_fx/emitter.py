"""Adds nodes to an FX graph, each with its fake value."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from graphopt import _core
from graphopt._errors import UnsupportedError
from graphopt._fx import calls, unknown
from graphopt._fx.fakes import Fakes, size_operation, size_scaling

# What says where a node came from, and how Inductor is to treat that region.
_INHERITED = (
    "stack_trace",
    "nn_module_stack",
    "source_fn_stack",
    "from_node",
    "seq_nr",
    "custom",
    "low_precision_pointwise_barrier",
)


class Emitter:
    """`emit` and `call` trace what they add, and take it apart by `decompositions`."""

    def __init__(
        self, graph: torch.fx.Graph, fakes: Fakes, decompositions: Mapping[Any, Any] | None = None
    ) -> None:
        self._decompositions = decompositions
        self._graph = graph
        self._fakes = fakes
        self._sizes: dict[int, Node] = {}

    def add(
        self,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        value: Any,
        name: str | None = None,
    ) -> Node:
        node = self._graph.create_node("call_function", target, args, kwargs, name)
        node.meta["val"] = value
        return node

    def emit(
        self, view: _core.View, node: int, node_of: Callable[[int], Node], source: Node | None
    ) -> list[Node]:
        """Gives the node's own results."""
        name, given = view.op(node), view.args(node)
        op = calls.find_op(name)
        if name == "graphopt.opaque":
            _, operands, _, sizes, _ = view.unknown_call(node)
            op, args, kwargs = unknown.read(
                view, node, lambda i: node_of(operands[i]), lambda i: self._fakes.integer(sizes[i])
            )
        elif isinstance(op, str):
            raise UnsupportedError(f"PyTorch has no {name}")
        else:
            args, kwargs = calls.decode(op, given, self._fakes, node_of)
            if not any(kind.startswith("value") for _, kind, _ in given):
                kwargs["device"] = self._fakes.device
            # One of graphopt's ops stands for the overloads that take numbers, too.
            op = op.overloadpacket
        results = self.call(lambda a, k: op(*a, **k), (args, kwargs), source)
        for result, value in zip(results, view.results(node), strict=False):
            if self._fakes.type_of(result.meta["val"]) != view.type(value):
                raise UnsupportedError(f"in PyTorch, {name} does not give {view.type_text(value)}")
        return results

    def item(self, whole: Node, index: int, name: str | None = None) -> Node:
        items = whole.meta["val"]
        if not isinstance(items, list | tuple) or items[index] is None:
            raise UnsupportedError(f"{whole.name} has no result {index} in PyTorch")
        return self.add(operator.getitem, (whole, index), {}, items[index], name)

    def number(self, function: Callable[..., Any], *args: Any, name: str | None = None) -> Node:
        with self._fakes.mode:
            value = function(*torch.fx.map_arg(args, calls.value_of))
        return self.add(function, args, {}, value, name)

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], source: Node | None
    ) -> list[Node]:
        """Adds the nodes of `function(*args)`, in which nodes stand for tensors."""
        leaves, structure = pytree.tree_flatten(args)
        inputs = [leaf for leaf in leaves if isinstance(leaf, Node | torch.SymInt)]
        nodes = list(dict.fromkeys(leaf for leaf in inputs if isinstance(leaf, Node)))
        sizes = [leaf for leaf in inputs if isinstance(leaf, torch.SymInt)]

        def flat(*values: Any) -> list[Any]:
            tensors, integers = dict(zip(nodes, values, strict=False)), iter(values[len(nodes) :])
            filled = [
                tensors[leaf]
                if isinstance(leaf, Node)
                else next(integers)
                if isinstance(leaf, torch.SymInt)
                else leaf
                for leaf in leaves
            ]
            results = pytree.tree_leaves(function(*pytree.tree_unflatten(filled, structure)))
            return [result for result in results if result is not None]

        with self._fakes.mode, enable_python_dispatcher(), torch.no_grad():
            # Two nodes may hold one fake tensor, which the tracer would take for one input.
            values = [node.meta["val"].detach() for node in nodes]
            traced = make_fx(flat, self._decompositions)(*values, *sizes).graph
        traced.eliminate_dead_code()
        given = [*nodes, *(self.size(self._fakes.size(size)) for size in sizes)]
        copies: dict[Node, Any] = dict(zip(traced.find_nodes(op="placeholder"), given, strict=True))
        for node in traced.nodes:
            if node.op == "get_attr":
                raise UnsupportedError("a new node needs a constant tensor")
            if node.op == "call_function":
                copies[node] = copy = self._graph.node_copy(node, copies.__getitem__)
                # Inductor has made every view a reshape, which is right for any strides.
                if copy.target in (
                    torch.ops.aten.view.default,
                    torch.ops.aten._unsafe_view.default,
                ):
                    copy.target = torch.ops.aten.reshape.default
                if source is not None:
                    copy.meta |= {key: source.meta[key] for key in _INHERITED if key in source.meta}
        return [copies[result] for result in pytree.tree_leaves(traced.output_node().args)]

    def size(self, size: int) -> Node | int:
        """What computes one of graphopt's sizes from the graph's inputs."""
        if not _core.is_symbolic(size):
            return size
        if size not in self._sizes:
            kind, *operands = _core.size_parts(size)
            if isinstance(kind, str):
                self._sizes[size] = self._symbol(self._fakes.integer(size))
            elif isinstance(operands[1], float):
                scaled = self.number(size_scaling(kind), self.size(operands[0]), operands[1])
                self._sizes[size] = self.number(math.floor, scaled)
            else:
                self._sizes[size] = self.number(size_operation(kind), *map(self.size, operands))
        return self._sizes[size]

    def _symbol(self, symbol: torch.SymInt) -> Node:
        """An input is the symbol itself, or has it or a multiple of it for a size."""
        for node in self._graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt) and value.node.expr == symbol.node.expr:
                return node
            for dim, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
                factor = isinstance(size, torch.SymInt) and size.node.expr / symbol.node.expr
                if factor and factor.is_Integer:
                    whole = self.number(torch.ops.aten.sym_size.int, node, dim)
                    return (
                        whole if factor == 1 else self.number(operator.floordiv, whole, int(factor))
                    )
        raise UnsupportedError(f"no input has the size {symbol}")
