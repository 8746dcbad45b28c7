"""Cuts a graph into segments for graphopt, between the nodes that stay in PyTorch.

Nothing that computes changes its order. Views and arithmetic on sizes cost nothing, so they float:
each place that needs one repeats it. Only whole tensors then pass between places, and the results
alias what they did before.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from ._fx import aten, base_of, is_dense, is_view, same_sizes, tensors, value
from ._placement import devices_of


@dataclass(eq=False)
class Segment:
    device: torch.device
    members: list[Node] = field(default_factory=list)  # without the nodes that float
    outputs: list[Node] = field(default_factory=list)
    # The members, and the floating nodes that they and the outputs need, in order.
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)

    def as_module(self) -> GraphModule:
        graph = Graph()
        copies = {}
        for node in self.inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = value(node)
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self.outputs))
        return GraphModule({}, graph)


def _is_size(node: Node) -> bool:
    return isinstance(value(node), torch.SymInt | int)


class Split:
    def __init__(self, module: GraphModule, staying: Mapping[Node, str]) -> None:
        self._module = module
        self._position = {node: i for i, node in enumerate(module.graph.nodes)}
        self._floating: set[Node] = set()
        self._home: dict[Node, Segment] = {}
        self.segments: list[Segment] = []
        self._group(staying)
        self._choose_outputs()
        self._symbols = {
            value(node).node.expr: node
            for node in module.graph.find_nodes(op="placeholder")
            if isinstance(value(node), torch.SymInt)
        }
        for segment in self.segments:
            self._complete(segment)

    def _group(self, staying: Mapping[Node, str]) -> None:
        current: Segment | None = None
        for node in self._module.graph.nodes:
            if node.op != "call_function":
                continue
            if node in staying:
                current = None
            elif is_view(node):
                self._floating.add(node)
            elif node.target is operator.getitem or not tensors(node):
                # A size that is read from a segment's tensor must not keep that tensor alive.
                homes = [self._home.get(base_of(operand)) for operand in node.all_input_nodes]
                if len(homes) == 1 and homes[0] and tensors(node.all_input_nodes[0]):
                    self._join(node, homes[0])
                elif _is_size(node):
                    self._floating.add(node)
                elif current:
                    self._join(node, current)
            else:
                (device,) = devices_of(node)
                if current is None or current.device != device:
                    current = Segment(device)
                    self.segments.append(current)
                self._join(node, current)
                if node.target is aten.copy_.default:
                    node.replace_all_uses_with(node.args[0])

    def _join(self, node: Node, segment: Segment) -> None:
        self._home[node] = segment
        segment.members.append(node)

    def _sorted(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._position.__getitem__)

    def _reach(self, needed: Iterable[Node], floating: set[Node]) -> tuple[set[Node], set[Node]]:
        """The floating nodes that it takes to have these, and the others that those start from."""
        repeated: set[Node] = set()
        sources: set[Node] = set()
        stack = list(needed)
        while stack:
            node = stack.pop()
            if node not in floating:
                sources.add(node)
            elif node not in repeated:
                repeated.add(node)
                stack += node.all_input_nodes
        return repeated, sources

    def _can_give(self, segment: Segment, view: Node) -> bool:
        """Whether the view can be the segment's result, in place of the tensor that it views."""
        seen, whole = value(view), value(base_of(view))
        start = self._position[segment.members[0]]
        return (
            isinstance(seen, torch.Tensor)
            and same_sizes(seen.numel(), whole.numel())
            and is_dense(seen)
            and all(
                self._home.get(source) is segment or self._position[source] < start
                for source in self._reach([view], self._floating)[1]
            )
        )

    def _choose_outputs(self) -> None:
        fixed = [node for node in self._module.graph.nodes if node not in self._floating]
        wanted = {n for node in fixed if node not in self._home for n in node.all_input_nodes}
        for segment in self.segments:
            operands = (n for node in segment.members for n in node.all_input_nodes)
            sources = self._reach(operands, self._floating)[1]
            wanted |= {node for node in sources if self._home.get(node) is not segment}
        by_base = defaultdict(list)
        for node in wanted:
            by_base[base_of(node)].append(node)
        given = {
            node: self._home[base]
            for base, (node, *others) in by_base.items()
            if base in self._home and not others and node in self._floating
            if self._can_give(self._home[base], node)
        }
        self._repeated_outside, sources = self._reach(wanted, self._floating - given.keys())
        for node in self._sorted(sources):
            if home := given.get(node) or self._home.get(node):
                home.outputs.append(node)

    def _complete(self, segment: Segment) -> None:
        operands = [n for node in segment.members for n in node.all_input_nodes]
        repeated, sources = self._reach([*operands, *segment.outputs], self._floating)
        segment.nodes = self._sorted({*segment.members, *repeated})
        inputs = sources.difference(segment.members)
        # A symbol may show only inside a product, from which a run could not tell its value.
        used = free_symbols([value(node) for node in (*inputs, *segment.nodes)])
        inputs.update(self._symbols[symbol] for symbol in used if symbol in self._symbols)
        segment.inputs = self._sorted(inputs)

    def outside(self) -> list[Node]:
        """The calls that PyTorch makes."""
        return [
            node
            for node in self._module.graph.nodes
            if node.op == "call_function" and node not in self._home
            if node not in self._floating or node in self._repeated_outside
        ]

    def link(self, runners: Mapping[Segment, Callable[..., Any]]) -> GraphModule:
        """The whole graph, with a call of its runner in place of each segment."""
        graph = Graph()
        copies: dict[Node, Node] = {}
        floating = self._repeated_outside

        def get(node: Node) -> Node:
            if node not in copies:
                for needed in self._sorted(self._reach([node], floating)[0]):
                    if needed not in copies:
                        copies[needed] = graph.node_copy(needed, copies.__getitem__)
            return copies[node]

        for node in self._module.graph.find_nodes(op="placeholder"):
            copies[node] = graph.node_copy(node)
        for node in self._module.graph.nodes:
            if node.op == "get_attr":
                copies[node] = graph.node_copy(node)
        starts = {segment.members[0]: segment for segment in self.segments}
        for node in self._module.graph.nodes:
            if segment := starts.get(node):
                call = graph.call_function(runners[segment], tuple(map(get, segment.inputs)))
                for i, output in enumerate(segment.outputs):
                    copies[output] = graph.call_function(operator.getitem, (call, i))
            elif node not in copies and node not in self._home and node not in self._floating:
                copies[node] = graph.node_copy(node, get)
        return GraphModule(self._module, graph)
