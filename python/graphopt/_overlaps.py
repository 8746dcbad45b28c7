"""Which arrays share memory, and for which inputs of a graph that changes the results."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from graphopt._errors import UnsupportedError

Key = TypeVar("Key", int, str)


class _Shape(NamedTuple):
    """Where an array's elements lie, in bytes from the first of them in memory."""

    itemsize: int
    dims: tuple[tuple[int, int], ...]  # each a size and a stride, from the largest stride down

    @property
    def span(self) -> int:
        return self.itemsize + sum((size - 1) * stride for size, stride in self.dims)

    @property
    def row(self) -> "_Shape":
        return _Shape(self.itemsize, self.dims[1:])


def _shape(array: Any) -> _Shape:
    if hasattr(array, "strides"):
        strides = [abs(stride) for stride in array.strides]
    else:
        strides = [stride * array.itemsize for stride in array.stride()]
    dims = [dim for dim in zip(array.shape, strides, strict=True) if dim[0] > 1 and dim[1] > 0]
    return _Shape(array.itemsize, tuple(sorted(dims, key=lambda dim: -dim[1])))


def bounds(array: Any) -> tuple[int, int]:
    """The addresses of the first byte and past the last, for a NumPy array or a torch tensor."""
    if hasattr(array, "strides"):
        steps = zip(array.shape, array.strides, strict=True)
        start = array.__array_interface__["data"][0] + sum((n - 1) * s for n, s in steps if s < 0)
    else:
        start = array.data_ptr()
        if array.is_contiguous():
            return start, start + array.nbytes
    return start, start + _shape(array).span


def _bits(shape: _Shape, unit: int) -> int:
    """A bit for each `unit` bytes, which is set where an element lies."""
    bits = 1
    for size, stride in ((shape.itemsize // unit, unit), *shape.dims):
        done = 1
        while done < size:
            more = min(done, size - done)
            bits |= bits << (more * stride // unit)
            done += more
    return bits


@lru_cache(maxsize=256)
def _meet(first: _Shape, second: _Shape, distance: int) -> bool:
    """Whether they share a byte, if the second starts `distance` bytes after the first."""
    if distance >= first.span:
        return False
    # Interleaved arrays, such as keys and values in one cache, are decided by one row of each.
    if first.dims and second.dims and (period := first.dims[0][1]) == second.dims[0][1]:
        within = distance % period
        if max(first.row.span, within + second.row.span) <= period:
            return _meet(first.row, second.row, within)
    strides = [stride for _, stride in first.dims + second.dims]
    unit = math.gcd(distance, first.itemsize, second.itemsize, *strides)
    return _bits(first, unit) >> (distance // unit) & _bits(second, unit) != 0


def overlaps(arrays: Mapping[Key, Any], written: Container[Key]) -> Iterator[tuple[Key, Key]]:
    """Each written array, with each other one that has a byte in common with it."""
    reaching: list[tuple[int, int, Key]] = []
    spans = [(bounds(array), key) for key, array in arrays.items() if array.nbytes]
    for (start, end), key in sorted(spans):
        reaching = [earlier for earlier in reaching if earlier[1] > start]
        for other_start, _, other in reaching:
            pairs = [pair for pair in ((key, other), (other, key)) if pair[0] in written]
            if pairs and _meet(_shape(arrays[other]), _shape(arrays[key]), start - other_start):
                yield from pairs
        reaching.append((start, end, key))


class WriteOrder:
    """When a program wrote and used its inputs, as ir/internal/import/input_order.h records it."""

    def __init__(self, metadata: Mapping[str, str]) -> None:
        self._metadata = metadata
        # The name of each, and whether it is written.
        self.arguments: Sequence[tuple[str, bool]] = ()

    def check(self, arrays: Sequence[Any]) -> None:
        """Refuses inputs for which a run, which reads all before it writes, is not the program."""
        written = {name for name, is_written in self.arguments if is_written}
        inputs = {name: array for (name, _), array in zip(self.arguments, arrays, strict=True)}
        for name, other in overlaps(inputs, written):
            if self._is_used_after(name, other, other in written):
                raise UnsupportedError(
                    f"input '{name}' is written and overlaps input '{other}', which the program "
                    "may use after that; pass a copy of one of them"
                )

    def _is_used_after(self, name: str, other: str, is_written: bool) -> bool:
        first_write = self._metadata.get(f"torch.input.{name}.first_write")
        if first_write is None:
            # A graph from no program means what it says. Earlier releases kept no order for one.
            return is_written or "torch.in_spec" in self._metadata
        return int(self._metadata.get(f"torch.input.{other}.last_use", 0)) >= int(first_write)
