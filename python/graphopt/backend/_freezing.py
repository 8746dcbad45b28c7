"""Weights that the user has promised not to train, so that work on them can be done once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from ._fx import base_of, is_view, tensors

Function = Callable[[list[Any]], Any]


def _worth_freezing(module: GraphModule, weights: set[Node]) -> set[Node]:
    """On a GPU a frozen weight is copied, which pays only if some work depends on weights alone."""
    constant = set(weights)
    useful: set[Node] = set()
    for node in module.graph.nodes:
        operands = node.all_input_nodes
        if node.op == "call_function" and all(operand in constant for operand in operands):
            constant.add(node)
            useful.update([] if is_view(node) else map(base_of, operands))
    return {node for node in weights if node in useful or tensors(node)[0].is_cpu}


def _version(weight: torch.Tensor) -> tuple[int, int, int]:
    return id(weight), weight.data_ptr(), 0 if weight.is_inference() else weight._version


def with_frozen_weights(
    module: GraphModule,
    static: Sequence[int],
    compile_with: Callable[[Mapping[Node, torch.Tensor]], Function],
) -> Function:
    """`static` has the positions of the parameters and buffers that the graph does not write.

    Dynamo runs one graph for many modules, so it is compiled for each set of weights when that
    first comes, and again if PyTorch has since written one of them.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    chosen = _worth_freezing(module, {inputs[i] for i in static if tensors(inputs[i])})
    positions = [i for i, node in enumerate(inputs) if node in chosen]
    if not positions:
        return compile_with({})
    # By the first weight, so that it goes when the module does. Others may have that one too.
    compiled = WeakIdKeyDictionary()

    def run(args: list[Any]) -> Any:
        weights = [args[i] for i in positions]
        versions = list(map(_version, weights))
        by_identity = compiled.setdefault(weights[0], {})
        identity = tuple(map(id, weights))
        if identity not in by_identity or by_identity[identity][0] != versions:
            function = compile_with({inputs[i]: args[i].detach() for i in positions})
            by_identity[identity] = versions, function, weights[1:]
        return by_identity[identity][1](args)

    return run
