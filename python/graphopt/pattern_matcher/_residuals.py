"""Inductor makes one addmm of `x @ w + residual`. A pattern may begin with that addition."""

import contextlib
from collections.abc import Iterator

import torch
from torch.fx import Graph

from graphopt._fx import memory
from graphopt._fx.emitter import Emitter

aten = torch.ops.aten


@contextlib.contextmanager
def taken_apart(graph: Graph, emitter: Emitter) -> Iterator[None]:
    """Afterwards, those that no rule has taken are joined again."""
    parts = []
    for node in list(graph.find_nodes(op="call_function", target=aten.addmm.default)):
        residual, value = node.args[0].meta.get("val"), node.meta.get("val")
        if node.kwargs or residual is None or not memory.same_layout(residual, value):
            continue
        with emitter.at(node, node):
            product = emitter.node(aten.mm.default, *node.args[1:])
            total = emitter.add(aten.add.Tensor, (product, node.args[0]), {}, value)
        total.meta = node.meta
        node.replace_all_uses_with(total)
        graph.erase_node(node)
        parts.append((product, total))
    try:
        yield
    finally:
        for product, total in parts:
            if not total._erased and [*product.users] == [total]:
                with graph.inserting_before(total):
                    node = graph.call_function(aten.addmm.default, (total.args[1], *product.args))
                node.meta = total.meta
                total.replace_all_uses_with(node)
                graph.erase_node(total)
                graph.erase_node(product)
