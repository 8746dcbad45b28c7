"""A copy, in graphopt's form, of a stretch of an FX graph in which nothing is written."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node

from graphopt import _core
from graphopt._errors import Error, UnsupportedError
from graphopt._fx import memory
from graphopt._fx.fakes import Fakes
from graphopt._fx.recording import Recording

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


def fakes_of(graph: Graph) -> Fakes | None:
    """On the device that most tensors are on. None for a graph without tensors."""
    tensors = [v for node in graph.nodes if isinstance(v := node.meta.get("val"), torch.Tensor)]
    fakes = [tensor for tensor in tensors if isinstance(tensor, FakeTensor)]
    if not any("val" in node.meta for node in graph.nodes):
        raise UnsupportedError("its nodes have no meta['val']")
    if not tensors:
        return None
    if not fakes:
        raise UnsupportedError("its nodes' meta['val'] are not fake tensors")
    device = collections.Counter(tensor.fake_device for tensor in fakes).most_common(1)[0][0]
    return Fakes(device, fakes[0].fake_mode)


def stretches(graph: Graph) -> Iterator[list[Node]]:
    """Its calls, parted at those that write."""
    calls: list[Node] = []
    for node in list(graph.nodes):
        if node.op == "output" or memory.mutates(node):
            if calls:
                yield calls
            calls = []
        elif node.op.startswith("call_"):
            calls.append(node)


def _is_on_side_stream(node: Node) -> bool:
    custom = node.meta.get("custom", {})
    return bool(custom.get("stream") or custom.get("mempool"))


class Mirror:
    """`add` records a node, or raises. What it leaves out is an input, or with `whole` opaque.

    `nodes` has the position of each that it took.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        fakes: Fakes,
        add: Callable[[Recording, Node], None] = Recording.add_pure,
        whole: bool = False,
    ) -> None:
        self._recording = recording = Recording(fakes, source_of=lambda node: node.name)
        self.nodes: dict[Node, int] = {}
        for position, node in enumerate(nodes):
            if isinstance(node.meta.get("val"), _NUMBERS):
                continue
            for operand in node._input_nodes:
                if operand not in recording.values and isinstance(
                    operand.meta.get("val"), torch.Tensor
                ):
                    recording.add_input(operand)
            if not _is_on_side_stream(node):
                with contextlib.suppress(Error):
                    add(recording, node)
                    self.nodes[node] = position
            if whole and node not in self.nodes and not recording.add_item(node):
                recording.add_unknown(node)
        self._values = {n: v for n, v in recording.values.items() if isinstance(v, int)}
        for node, value in self._values.items():
            if node in self.nodes and any(user not in self.nodes for user in node.users):
                recording.draft.add_output(value)
        # The engine takes no unused value for a root, but a pattern may well return one.
        for node in () if whole else self.nodes:
            for value in recording.all_values(node):
                if not recording.draft.users(value):
                    recording.draft.add_output(value)
        _core.track(recording.draft, sorted({*self._values.values()}))
        self.schemas = recording.schemas

    def draft(self) -> _core.Draft:
        return self._recording.draft.copy()

    def follow(self, draft: _core.Draft) -> dict[Node, tuple[int, bool]]:
        """Each FX node's value in an edited copy, and whether that is more than a new spelling."""
        now = _core.tracked(draft)
        return {node: now[value] for node, value in self._values.items() if value in now}
