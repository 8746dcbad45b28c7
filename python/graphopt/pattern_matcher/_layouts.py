"""Keeps what graphopt's values do not have: strides, and which tensors share memory."""

from collections.abc import Collection, Iterator

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from graphopt._fx.emitter import Emitter


def _storages(node: Node) -> Iterator[int]:
    for value in pytree.tree_leaves(node.meta.get("val")):
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            yield value.untyped_storage()._cdata


def _same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    return statically_known_true(a.storage_offset() == b.storage_offset()) and all(
        statically_known_true(size == 1) or statically_known_true(one == other)
        for size, one, other in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def _copy_like(like: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    hints = [s.node.hint if isinstance(s, torch.SymInt) else s for s in like.stride()]
    order = sorted(range(like.dim()), key=lambda dim: -hints[dim])
    if order == sorted(order):
        return tensor.clone(memory_format=torch.contiguous_format)
    copy = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(dim) for dim in range(like.dim())])


class Layouts:
    """`plain` has the nodes that read only the elements of their operands."""

    def __init__(self, nodes: Collection[Node], plain: Collection[Node], emitter: Emitter) -> None:
        self._emitter = emitter
        self._chosen: dict[tuple[Node, Node], Node] = {}
        self._inputs = {s for n in nodes if not n.op.startswith("call_") for s in _storages(n)}
        # Memory that the caller or an unknown op gets to see, and so may write.
        self._exposed = {
            s for n in nodes if any(user not in plain for user in n.users) for s in _storages(n)
        }
        self._taken = {s for n in nodes for s in _storages(n)}

    def stand_in(self, old: Node, new: Node) -> Node:
        """What a user of `old` can take in its place: `new`, a copy of it, or at worst `old`."""
        if (old, new) not in self._chosen:
            self._chosen[old, new] = self._choose(old, new)
        return self._chosen[old, new]

    def _choose(self, old: Node, new: Node) -> Node:
        like = old.meta["val"]
        (memory,), (other,) = _storages(old), _storages(new)
        fits = _same_layout(like, new.meta["val"])
        if memory in self._inputs:
            return new if fits and other == memory else old
        if fits and (other == memory or memory not in self._exposed):
            return new
        if fits and other not in self._taken:
            self._taken.add(other)
            return new
        if old.target is torch.ops.aten.clone.default and old.args[0] is new:
            return old
        copy = self._emitter.call(lambda tensor: _copy_like(like, tensor), (new,), old)[0]
        return copy if _same_layout(like, copy.meta["val"]) else old
