"""Puts the products that graphopt's FP8 recipes convert in place of a graph's own."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

import graphopt
from graphopt import Fp8Product

from . import _gemm_op  # noqa: F401 (the converted products call it)
from ._fx import add_call, aten, fake_mode, outside_tracing, source_line, value
from ._products import Products, fold_batches
from ._weights import Argument, Filter, layer_name

_SCALE = re.compile(r"fp8\.(\w+)\.([a-z]+)_scale(_\d+)?")


@dataclass(frozen=True)
class DelayedCast:
    argument: int  # the layer's weight
    part: str
    amax: Node  # f32[1]


@dataclass
class Conversion:
    converted: list[Fp8Product] = field(default_factory=list)
    skipped: list[Fp8Product] = field(default_factory=list)
    # For delayed scaling: a new input, with the scale of each cast. Those of gradients come last.
    scales: Node | None = None
    casts: list[DelayedCast] = field(default_factory=list)


def add_primal(graph: Graph, name: str, length: int, dtype: torch.dtype, device: Any) -> Node:
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_after([n for n in inputs if n.name.startswith("primals")][-1]):
        node = graph.placeholder(f"primals_{name}")
    with fake_mode():
        node.meta["val"] = torch.empty(length, dtype=dtype, device=device)
    return node


class _Grafter:
    """Copies nodes of the converted program, each just before the first product that needs it."""

    def __init__(self, graph: Graph, program: Any, products: Products) -> None:
        self._graph = graph
        self._products = products
        self._copies: dict[Node, Node] = {}
        self._replaced: dict[Node, Node] = {}
        self.device = value(next(iter(products.results))).device
        self.scales: Node | None = None

        signature = program.graph_signature
        nodes = {node.name: node for node in program.graph.nodes}
        given = zip(signature.user_inputs, products.inputs.values(), strict=True)
        self._inputs = {nodes[name]: node for name, node in given}
        outputs = zip(products.names(), signature.user_outputs, strict=True)
        self._outputs = {product: nodes[name] for product, name in outputs}
        # With a history of one step, what is written to it is the amax.
        written = {target: nodes[name] for name, target in signature.buffers_to_mutate.items()}
        states = [
            (found, nodes[name])
            for name, target in signature.inputs_to_buffers.items()
            if (found := _SCALE.fullmatch(target))
        ]
        states.sort(key=lambda state: state[0][2] == "grad")
        self._scale_index = {node: i for i, (_, node) in enumerate(states)}
        self._states = [
            (
                products.layers[found[1]],
                found[2],
                written[f"fp8.{found[1]}.{found[2]}_amax_history{found[3] or ''}"],
            )
            for found, _ in states
        ]
        self._due: list[Node] = []
        if states:
            self.scales = add_primal(graph, "fp8_scales", len(states), torch.float32, self.device)

    def _copy(self, node: Node, like: Node) -> Node:
        if node in self._copies:
            return self._copies[node]
        if node in self._scale_index:
            index = self._scale_index[node]
            copy = add_call(self._graph, aten.select.int, (self.scales, 0, index), like=like)
            self._due.append(self._states[index][2])
        elif node in self._inputs:
            copy = self._replaced.get(self._inputs[node], self._inputs[node])
            if value(copy).dim() < value(node).dim():
                copy = add_call(self._graph, aten.unsqueeze.default, (copy, 0), like=like)
        else:
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: self._copy(n, like))
            if "device" in kwargs:
                kwargs = {**kwargs, "device": self.device}
            copy = add_call(self._graph, node.target, args, kwargs, like)
        self._copies[node] = copy
        return copy

    def replace(self, product: Node) -> None:
        with self._graph.inserting_before(product):
            result = self._copy(self._outputs[self._products.results[product]], product)
            while self._due:
                self._copy(self._due.pop(), product)
        product.replace_all_uses_with(result)
        self._replaced[product] = result

    def casts(self) -> list[DelayedCast]:
        return [DelayedCast(layer, part, self._copies[amax]) for layer, part, amax in self._states]


def convert(
    graph: Graph, arguments: Sequence[Argument], recipe: Mapping[str, Any], layers: Filter
) -> Conversion:
    """Leaves the old products in the graph, without users."""
    fold_batches(graph)
    products = Products(graph, arguments)
    conversion = Conversion()
    for node, reason in products.left_out.items():
        conversion.skipped.append(
            Fp8Product(node.name, source_line(node), "", "", "", "", False, reason)
        )
    if not products.results:
        return conversion

    options: dict[str, Any] = {**recipe, "max_rewrites": 0}
    if recipe["fp8"] == "delayed":
        options["fp8_history"] = 1
    names = {layer: arguments[index].names for layer, index in products.layers.items()}
    objections = {layer: why for layer in names if (why := layers.objection(names[layer]))}
    with outside_tracing():
        plain = graphopt.parse(products.text())
        converted = graphopt.optimize(plain, **options)
        assert converted.report is not None
        if skip := {product.layer for product in converted.report.fp8_converted} & set(objections):
            converted = graphopt.optimize(plain, **options, fp8_skip=sorted(skip))
        program = graphopt.to_torch(converted)

    grafter = _Grafter(graph, program, products)
    report = converted.report
    assert report is not None
    entries = {entry.node: entry for entry in (*report.fp8_converted, *report.fp8_skipped)}
    for node, name in products.results.items():
        entry = entries[name]
        entry = dataclasses.replace(
            entry,
            node=node.name,
            source=source_line(node),
            layer=entry.layer and layer_name(names[entry.layer][0]),
            reason=objections.get(entry.layer, entry.reason),
        )
        if entry.reason:
            conversion.skipped.append(entry)
        else:
            conversion.converted.append(entry)
            grafter.replace(node)
    conversion.scales, conversion.casts = grafter.scales, grafter.casts()
    return conversion
