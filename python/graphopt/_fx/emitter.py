"""Adds nodes to an FX graph, each with its fake value."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils import _pytree as pytree

from graphopt import _core
from graphopt._errors import UnsupportedError
from graphopt._fx import calls, functionalized, memory
from graphopt._fx.fakes import Fakes, size_operation, size_scaling
from graphopt._fx.tracer import Tracer

aten = torch.ops.aten
# What says where a node came from, and how the partitioner and Inductor are to treat that region.
_INHERITED = (
    "stack_trace",
    "nn_module_stack",
    "source_fn_stack",
    "from_node",
    "seq_nr",
    "custom",
    "low_precision_pointwise_barrier",
    "partitioner_tag",
    "recompute",
    "ac_graph_id",
)


class Emitter:
    """`call` takes what it adds apart, unless `whole`. `made` has all nodes but sizes.

    Inductor chooses layouts itself, so that its graphs need `reshapes` in place of views.
    """

    def __init__(
        self,
        graph: torch.fx.Graph,
        fakes: Fakes,
        decompositions: Mapping[Any, Any] | None = None,
        reshapes: bool = False,
    ) -> None:
        self.fakes = fakes
        self.made: list[Node] = []
        self._decompositions, self._reshapes = decompositions or {}, reshapes
        self._graph = graph
        self._inherited: dict[str, Any] = {}
        self._sizes: dict[int, Node] = {}

    @contextlib.contextmanager
    def at(self, place: Node, source: Node) -> Iterator[None]:
        """New nodes go before `place`, and stand for `source`."""
        outer = self._inherited
        self._inherited = {key: source.meta[key] for key in _INHERITED if key in source.meta}
        try:
            with self._graph.inserting_before(place):
                yield
        finally:
            self._inherited = outer

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        with (
            self.fakes.mode,
            enable_python_dispatcher(),
            torch._C._DisableAutocast(),
            torch.no_grad(),
        ):
            yield

    def evaluate(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The value that such a node would have."""
        args, kwargs = torch.fx.map_arg((args, kwargs), calls.value_of)
        with self._faking():
            return target(*args, **kwargs)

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

    def _add_made(self, target: Any, args: Any, kwargs: Any, value: Any) -> Node:
        def sized(arg: Any) -> Any:
            return self.size(self.fakes.size(arg)) if isinstance(arg, torch.SymInt) else arg

        if self._reshapes and target in (aten.view.default, aten._unsafe_view.default):
            target = aten.reshape.default
        args, kwargs = map_aggregate((args, kwargs), sized)
        node = self.add(target, args, dict(kwargs), value)
        node.meta |= self._inherited
        if isinstance(value, torch.Tensor) and not value._has_symbolic_sizes_strides:
            node.meta["tensor_meta"] = _extract_tensor_metadata(value)
        op = functionalized.op_of(node)
        if memory.is_op(op) and op.namespace not in ("aten", "prims"):
            # By this, Inductor gives a kernel's operands the strides that they have here.
            node.meta["eager_input_vals"] = torch.fx.map_arg((args, kwargs), calls.value_of)
        self.made.append(node)
        return node

    def node(self, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        """Adds one call as it is."""
        return self._add_made(target, args, kwargs, self.evaluate(target, args, kwargs))

    def item(self, whole: Node, index: int, name: str | None = None) -> Node:
        items = whole.meta["val"]
        if not isinstance(items, list | tuple) or items[index] is None:
            raise UnsupportedError(f"{whole.name} has no result {index} in PyTorch")
        node = self.add(operator.getitem, (whole, index), {}, items[index], name)
        node.meta |= self._inherited
        self.made.append(node)
        return node

    def number(self, function: Callable[..., Any], *args: Any, name: str | None = None) -> Node:
        with self.fakes.mode:
            value = function(*torch.fx.map_arg(args, calls.value_of))
        return self.add(function, args, {}, value, name)

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], whole: bool = False
    ) -> list[Node]:
        """Adds the nodes of `function(*args)`, in which nodes stand for their values."""
        tracer = Tracer(self._add_made, {} if whole else self._decompositions)

        def value_of(node: Node) -> Any:
            value = node.meta["val"]
            if isinstance(value, torch.Tensor):
                # Two nodes may hold one fake tensor.
                value = value.detach()
                tracer.bind(node, value)
            return value

        with self._faking():
            values = pytree.tree_map_only(Node, value_of, args)
            with tracer:
                results = pytree.tree_leaves(function(*values))
            return [tracer.node_of(result) for result in results if result is not None]

    def size(self, size: int) -> Node | int:
        """What computes one of graphopt's sizes, at the top of the graph, from its inputs."""
        if not _core.is_symbolic(size):
            return size
        if size not in self._sizes or self._sizes[size]._erased:
            kind, *operands = _core.size_parts(size)
            if isinstance(kind, str):
                self._sizes[size] = self._symbol(self.fakes.integer(size))
            elif isinstance(operands[1], float):
                scaled = self._early(size_scaling(kind), self.size(operands[0]), operands[1])
                self._sizes[size] = self._early(math.floor, scaled)
            else:
                self._sizes[size] = self._early(size_operation(kind), *map(self.size, operands))
        return self._sizes[size]

    def _early(self, function: Callable[..., Any], *args: Any) -> Node:
        inputs = self._graph.find_nodes(op="placeholder", sort=False)
        with self._graph.inserting_after(max(*inputs, *(a for a in args if isinstance(a, Node)))):
            return self.number(function, *args)

    def _symbol(self, symbol: torch.SymInt) -> Node:
        """An input is the symbol itself, or has it or a multiple of it for a size."""
        for node in self._graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt) and value.node.expr == symbol.node.expr:
                return node
            for dim, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
                factor = isinstance(size, torch.SymInt) and size.node.expr / symbol.node.expr
                if factor and factor.is_Integer:
                    whole = self._early(aten.sym_size.int, node, dim)
                    return (
                        whole if factor == 1 else self._early(operator.floordiv, whole, int(factor))
                    )
        raise UnsupportedError(f"no input has the size {symbol}")
