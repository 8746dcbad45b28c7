"""Weights that the user has promised not to train, so that work on them can be done once."""

import itertools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from ._fx import base_of, is_view, tensors
from ._writes import Snapshots, has_storage, is_watched, watch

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


class Freezer:
    """Of one captured graph."""

    def __init__(self, examples: Sequence[Any]) -> None:
        self._tensors = [i for i, example in enumerate(examples) if has_storage(example)]
        self._call = threading.local()

    def compile(
        self,
        module: GraphModule,
        static: Sequence[int],
        compile_with: Callable[[Mapping[Node, torch.Tensor]], Function],
    ) -> Function:
        """`static` has the positions of the parameters and buffers that the graph does not write.

        Dynamo runs one graph for many modules, so it is compiled for each set of weights when that
        first comes, and again if one of them has since changed.
        """
        inputs = module.graph.find_nodes(op="placeholder")
        chosen = _worth_freezing(module, {inputs[i] for i in static if tensors(inputs[i])})
        positions = [i for i, node in enumerate(inputs) if node in chosen]
        if not positions:
            return compile_with({})
        # By the first weight, so that it goes when the module does. Others may have that one too.
        compiled = WeakIdKeyDictionary()

        def run(args: list[Any]) -> Any:
            weights = list(map(args.__getitem__, positions))
            by_identity = compiled.setdefault(weights[0], {})
            identity = tuple(map(id, weights))
            snapshots, function, _ = by_identity.get(identity, (None, None, None))
            if snapshots and snapshots.are_untouched(weights):
                return function(args)
            unwritten = self._call.unwritten
            if not snapshots or not snapshots.are_of(weights, set(map(id, unwritten))):
                function = compile_with({inputs[i]: args[i].detach() for i in positions})
                by_identity[identity] = Snapshots(weights), function, weights[1:]
            unwritten += filter(is_watched, weights)
            return function(args)

        return run

    def around(self, compiled: Callable[..., Any], written: Collection[int]) -> Callable[..., Any]:
        """A call takes the addresses of its arguments, which must not pass for writes."""
        read = [i for i in self._tensors if i not in written]

        def run(*args: Any) -> Any:
            self._call.unwritten = unwritten = list(filter(is_watched, map(args.__getitem__, read)))
            try:
                return compiled(*args)
            finally:
                self._call.unwritten = None
                for weight in itertools.filterfalse(is_watched, unwritten):
                    watch(weight)

        return run
