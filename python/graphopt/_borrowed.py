"""The torch tensors that a graph's weights came from, which PyTorch may go on writing.

A run must never mix a weight's new values with what was computed from old ones. So whatever holds
weights either reads all of them where they lie, in every run, or has its own copy of all of them.
"""

from bisect import bisect_right
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from graphopt import _core
from graphopt._errors import UnsupportedError
from graphopt._overlaps import bounds, overlaps


def _versions(tensors: Mapping[str, Any]) -> dict[str, int]:
    # A tensor from inference mode counts no writes.
    return {name: x._version for name, x in tensors.items() if not x.is_inference()}


def _can_lend(x: Any) -> bool:
    return x.is_cpu and x.is_contiguous() and not (x.is_neg() or x.data_ptr() % x.itemsize)


@dataclass(frozen=True)
class Borrowed:
    """Torch tensors by their names in the module, and the versions of those that were read."""

    tensors: Mapping[str, Any] = field(default_factory=dict)
    versions: Mapping[str, int] = field(default_factory=dict)
    shares_memory: bool = False  # whether the graph reads any of them where it lies

    @staticmethod
    def of(weights: Mapping[str, Any]) -> "Borrowed":
        copied = {name: x for name, x in weights.items() if not _can_lend(x)}
        return Borrowed(weights, _versions(copied), len(copied) < len(weights))

    def settle(self, graph: _core.Graph, computed: bool) -> tuple[_core.Graph, "Borrowed"]:
        """Copies all weights if some were copied, or if the graph holds what was `computed`."""
        if self.shares_memory and (computed or not all(map(_can_lend, self.tensors.values()))):
            return _core.with_own_weights(graph), replace(self.read(), shares_memory=False)
        return graph, self

    def read(self) -> "Borrowed":
        """With all of them read now, if not before."""
        return replace(self, versions={**_versions(self.tensors), **self.versions})

    def changed(self) -> list[str]:
        return [name for name, read in self.versions.items() if self.tensors[name]._version != read]

    def without(self, names: list[str]) -> "Borrowed":
        return replace(self, versions={n: v for n, v in self.versions.items() if n not in names})


class WeightMemory:
    """Where some weights lie, so that an input is quickly seen to lie elsewhere."""

    def __init__(self, tensors: Mapping[str, Any], names: Collection[str]) -> None:
        self._tensors = {name: x for name, x in tensors.items() if name in names and x.nbytes}
        spans = sorted(map(bounds, self._tensors.values()))
        self._starts = [start for start, _ in spans]
        self._reaches = list(accumulate((end for _, end in spans), max))

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def check_apart(self, name: str, array: Any) -> None:
        try:
            start, end = bounds(array)
        except (AttributeError, RuntimeError):  # the run says what is wrong with it
            return
        before = bisect_right(self._starts, end - 1)
        if not before or self._reaches[before - 1] <= start:
            return
        for _, weight in overlaps({**self._tensors, "": array}, [""]):
            raise UnsupportedError(
                f"input '{name}' overlaps the weight '{weight}', and the program writes one of "
                "them; pass a copy"
            )
