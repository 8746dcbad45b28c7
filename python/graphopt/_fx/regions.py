"""Which elements of a storage a tensor, or a window of one, covers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from graphopt._fx import calls, memory
from graphopt._fx.functionalized import SLICE, STRIDED


class Region(NamedTuple):
    shape: Sequence[Any]
    strides: Sequence[Any]
    offset: Any
    dtype: torch.dtype

    def dims(self) -> list[tuple[Any, Any]]:
        """The sizes and strides that make a difference."""
        pairs = zip(self.shape, self.strides, strict=True)
        return [(size, stride) for size, stride in pairs if not memory.same_sizes(size, 1)]

    def equals(self, other: "Region") -> bool:
        if (self.dtype, len(self.shape)) != (other.dtype, len(other.shape)):
            return False
        return memory.same_sizes(*([*r.shape, *r.strides, r.offset] for r in (self, other)))

    def may_repeat(self) -> bool:
        """Whether two of its elements may lie in one place."""
        dims = self.dims()
        if not all(type(stride) is int for _, stride in dims):
            return any(memory.same_sizes(stride, 0) for _, stride in dims)
        dims.sort(key=lambda dim: dim[1])
        return any(statically_known_true(s < _span(dims[:i])) for i, (_, s) in enumerate(dims))

    def misses(self, other: "Region") -> bool:
        """Whether they are sure to have no element in common, in one storage."""
        if self.dtype != other.dtype:
            return False
        if _are_apart(self.offset, _span(self.dims()), other.offset, _span(other.dims())):
            return True
        # They may be different columns of the same rows.
        for _, row in self.dims():
            parts = [region._in_row(row) for region in (self, other)]
            if parts[0] and parts[1] and _are_apart(*parts[0], *parts[1]):
                return True
        return False

    def _in_row(self, row: Any) -> tuple[Any, Any] | None:
        """Where it begins in each stretch of so many elements, and how far it reaches."""
        if not statically_known_true(row > 0):
            return None
        span = _span([(n, step) for n, step in self.dims() if not memory.same_sizes(step % row, 0)])
        start = self.offset % row
        return (start, span) if statically_known_true(start + span <= row) else None


def _span(dims: Sequence[tuple[Any, Any]]) -> Any:
    return 1 + sum((size - 1) * stride for size, stride in dims)


def _are_apart(start: Any, span: Any, other_start: Any, other_span: Any) -> bool:
    ends = start + span <= other_start, other_start + other_span <= start
    return any(map(statically_known_true, ends))


def region_of(node: Node, window: Mapping[str, Any] | None = None) -> Region:
    tensor = node.meta["val"]
    shape, strides, offset = [*tensor.shape], tensor.stride(), tensor.storage_offset()
    if window and "size" in window:
        shape, strides, offset = torch.fx.map_arg([window[x] for x in STRIDED], calls.value_of)
    elif window:
        dim, start, end = torch.fx.map_arg([window[x] for x in SLICE], calls.value_of)
        shape[dim], offset = end - start, offset + start * strides[dim]
    return Region(shape, strides, offset, tensor.dtype)


def may_touch(node: Node, regions: Sequence[Region]) -> bool:
    """For a node in the same memory."""
    if not isinstance(node.meta.get("val"), torch.Tensor):
        return True
    own = region_of(node)
    return not all(own.misses(region) for region in regions)


def readers_in(owner: Node, regions: Sequence[Region]) -> list[tuple[Node, Node]]:
    """Each reader of these parts of the owner's memory, with the view that it reads."""
    return [
        (user, view)
        for view in memory.views_of(owner)
        for user in view.users
        if memory.reads(user, view) and may_touch(view, regions)
    ]
