"""Calls whose written arguments overlap others, and did not do so in that way when traced.

AOTAutograd builds the overlaps that it sees into a graph, and does not trace again for others.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule

from graphopt import _core
from graphopt._overlaps import overlaps

from ._reports import Fallback, GraphReport, publish

_REASON = "an argument that is written overlaps others differently than when it was traced"


def _has_memory(arg: Any) -> bool:
    return (
        isinstance(arg, torch.Tensor)
        and type(arg).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and arg.layout == torch.strided
        and not (arg.is_meta or arg.is_nested)
    )


class Aliasing:
    """Of the arguments of one captured graph."""

    def __init__(self, name: str, captured: GraphModule, examples: Sequence[Any]) -> None:
        self._name = name
        self._captured = captured
        self._examples = examples
        self.written = set(range(len(examples)))
        self._merged = False  # whether AOTAutograd takes some as views of one base
        self._told = False

    def note_writes(self) -> None:
        """Comes while AOTAutograd compiles the first graph, since only then it says."""
        context = TracingContext.try_get()
        # Outside Dynamo it does not say, so any argument may be written.
        if context is None:
            return
        inputs = context.fw_metadata.input_info
        if not any(info.mutates_data for info in inputs):
            self.written = set()
            return
        self._merged = len(inputs) != len(self._examples)
        # Once it has merged arguments, its positions are no longer ours.
        if not self._merged:
            self.written = {i for i, info in enumerate(inputs) if info.mutates_data}

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Leaves such calls to eager PyTorch."""
        examples, self._examples = self._examples, ()
        if not self.written:
            return compiled
        # It sees no overlap between two storages, such as two parts of one NumPy array have.
        traced = {
            sharing
            for sharing in self._sharing(examples)
            if len({examples[i].untyped_storage().data_ptr() for i in sharing[:2]}) == 1
        }

        written = [i in self.written for i in range(len(examples))]
        plain = not (traced or self._merged)

        def run(*args: Any) -> Any:
            if plain and not _core.may_overlap(args, written, torch.Tensor):
                return compiled(*args)
            if self._sharing(args) == traced:
                return compiled(*args)
            if not self._told:
                self._told = True
                publish(self._report(), warn=True)
            return self._captured(*args)

        return run

    def _sharing(self, args: Sequence[Any]) -> set[tuple[int, ...]]:
        """All that the graph assumes about which arguments share memory."""
        tensors = {i: arg for i, arg in enumerate(args) if _has_memory(arg)}
        sharing: set[tuple[int, ...]] = set(overlaps(tensors, self.written))
        if self._merged:
            firsts: dict[int, int] = {}
            for i, tensor in tensors.items():
                first = firsts.setdefault(tensor.untyped_storage().data_ptr(), i)
                if first != i:
                    sharing.add((first, i, args[first].storage_offset(), tensor.storage_offset()))
        return sharing

    def _report(self) -> GraphReport:
        calls = [node for node in self._captured.graph.nodes if node.op.startswith("call_")]
        fallbacks = tuple(
            Fallback(node.name, getattr(node.target, "__name__", str(node.target)), _REASON, "")
            for node in calls
        )
        return GraphReport(self._name, "eager", len(calls), 0, fallbacks, {}, (), (), ())
