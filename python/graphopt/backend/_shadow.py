"""Runs a copy of a graph one op at a time, so that an audit sees each tensor and changes none."""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from graphopt._fx import calls
from graphopt._fx.memory import is_collective, mutates

from ._flex import keep_memory_linear
from ._fx import aten, base_of, collectives, is_view, value


class _Ranges:
    """The least and the largest value of each tensor of floats, as _core.Auditor takes them."""

    def __init__(self, names: Mapping[Node, str]) -> None:
        self._names = names
        self._entries: list[tuple[Node, list[int], list[float]]] = []
        self._bounds: list[torch.Tensor] = []
        # The entries and the numbers from which a node's users may have their infinities.
        self._given: dict[Node, tuple[list[int], list[float]]] = {}

    def add(self, node: Node, result: Any) -> None:
        before = [self._given.get(operand, ([], [])) for operand in node.all_input_nodes]
        entries = [entry for some, _ in before for entry in some]
        numbers = [number for _, some in before for number in some]
        numbers += [x for x in tree_leaves((node.args, node.kwargs)) if isinstance(x, float)]
        if "empty" in str(node.target):
            numbers += [math.nan, math.inf, -math.inf]
        is_pending = is_collective(node) and node.target is not collectives.wait_tensor.default
        is_floats = isinstance(result, torch.Tensor) and result.is_floating_point()
        if (
            isinstance(result, list | tuple)
            or is_pending
            or (is_floats and entries and is_view(node))
        ):
            self._given[node] = entries, numbers
        elif is_floats and result.numel() > 0:
            self._given[node] = [len(self._entries)], []
            self._entries.append((node, entries, numbers))
            readable = result.float() if result.itemsize == 1 else result
            self._bounds.append(torch.stack(readable.aminmax()))

    def read(self) -> list[tuple[Any, ...]]:
        ranges = []
        for (node, entries, numbers), bounds in zip(self._entries, self._bounds, strict=True):
            name, is_input = self._names.get(node, node.name), node.op != "call_function"
            ranges.append(
                (name, calls.source_of(node), *bounds.tolist(), is_input, entries, numbers)
            )
        return ranges


def _call(target: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = target(*args, **kwargs)
    if target is aten._grouped_mm.default and result.dim() == 2:
        # PyTorch leaves what follows the last group unwritten, which may look like a NaN.
        offs = args[2] if len(args) > 2 else kwargs["offs"]
        by_group = result if args[0].dim() == 2 else result.t()
        by_group[int(offs[-1]) :] = 0
    return result


# A node, the values that its visitor wants, and the visitor.
Visits = Mapping[Node, tuple[Sequence[Node], Callable[[list[Any]], None]]]


class Shadow:
    """Of a joint graph, or one for inference. Its nodes have the original's names."""

    def __init__(self, module: GraphModule) -> None:
        graph = Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        self.module = GraphModule(module, graph)
        keep_memory_linear(self.module, may_compile=False)
        self.graph = graph
        self._written = {base_of(node.args[0]) for node in graph.nodes if mutates(node)}
        nodes = [node for node in graph.nodes if node.op != "output"]
        self._after_tangents: set[Node] = set()
        for node in nodes:
            is_tangent = node.op == "placeholder" and node.name.startswith("tangents")
            if is_tangent or not self._after_tangents.isdisjoint(node.all_input_nodes):
                self._after_tangents.add(node)
        # A backward pass computes again what it needs, so that only inputs are held until then.
        needed = set(self._after_tangents)
        for node in reversed(nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        self._forward = [node for node in nodes if node not in self._after_tangents]
        self._backward = [node for node in nodes if node in needed]

    @property
    def has_effects(self) -> bool:
        """Whether running it again would be noticed."""
        return any("with_effects" in str(node.target) for node in self.graph.nodes)

    def kept(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """With copies of those that the graph writes."""
        written = {node.name for node in self._written}
        return {name: x.clone() if name in written else x for name, x in inputs.items()}

    def sizes(self, inputs: Mapping[str, Any]) -> dict[Any, int]:
        """The values of PyTorch's symbols."""
        found: dict[Any, int] = {}
        for node in self.graph.find_nodes(op="placeholder"):
            traced, given = value(node), inputs.get(node.name)
            pairs = [(traced, given)]
            if isinstance(given, torch.Tensor):
                pairs = list(zip(traced.shape, given.shape, strict=True))
            found |= {a.node.expr: b for a, b in pairs if isinstance(a, torch.SymInt)}
        return found

    def run(
        self, inputs: Mapping[str, Any], backward: bool, visits: Visits, names: Mapping[Node, str]
    ) -> list[tuple[Any, ...]]:
        """Visits the nodes of that pass, and gives the ranges of all that it computes."""
        nodes = self._backward if backward else self._forward
        visits = {n: v for n, v in visits.items() if (n in self._after_tangents) == backward}

        def reads(node: Node) -> Collection[Node]:
            return {*node.all_input_nodes, *(visits[node][0] if node in visits else ())}

        last_reader = {read: node for node in nodes for read in (node, *reads(node))}
        inputs, ranges = self.kept(inputs), _Ranges(names)
        values: dict[Node, Any] = {}
        gpus = {x.device.index for x in inputs.values() if getattr(x, "is_cuda", False)}
        with torch.random.fork_rng(gpus), torch.no_grad(), torch._C._DisableAutocast():
            for node in nodes:
                if node.op == "placeholder":
                    values[node] = inputs[node.name]
                elif node.op == "get_attr":
                    values[node] = operator.attrgetter(node.target)(self.module)
                else:
                    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                    values[node] = _call(node.target, *args, **kwargs)
                ranges.add(node, values[node])
                if node in visits:
                    wanted, visit = visits[node]
                    visit([values[one] for one in wanted])
                for read in {node, *reads(node)}:
                    if last_reader[read] is node:
                        del values[read]
        return ranges.read()
