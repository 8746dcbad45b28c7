"""Puts one FX node for another, and keeps the strides and the sharing that its users can see."""

import operator
from collections.abc import Collection, Iterable

import torch
from torch.fx import Node

from graphopt._errors import UnsupportedError
from graphopt._fx import functionalized, memory
from graphopt._fx.emitter import Emitter

aten = torch.ops.aten
_FOLLOWED = (aten.permute.default, aten.transpose.int, aten.t.default)
_ANY_LAYOUT = {
    *(aten.clone.default, aten.cat.default, aten.mm.default, aten.bmm.default, aten.addmm.default),
    *(aten._to_copy.default, torch.ops.prims.convert_element_type.default),
}


def _is_written(owner: Node) -> bool:
    def writes(user: Node, view: Node) -> bool:
        return memory.mutates(user) and (
            user.target is not aten.copy_.default or user.args[0] is view
        )

    return any(writes(user, view) for view in memory.views_of(owner) for user in view.users)


def _is_exposed(node: Node) -> bool:
    """Whether the caller, or code that may keep or write it, gets to see its memory."""
    return _is_written(node) or any(
        not memory.is_op(functionalized.op_of(reader)) for reader in memory.readers_of(node)
    )


def _is_addressed(node: Node) -> bool:
    """Whether a user counts from the start of its storage."""
    return any(
        "as_strided" in str(user.target)
        or any(key.endswith("_storage_offset") for key in user.kwargs)
        for view in memory.views_of(node)
        for user in view.users
    )


class Layouts:
    """For one rewrite. `touched` has the nodes that may have lost their last user."""

    def __init__(self, emitter: Emitter, fresh: Collection[Node]) -> None:
        self._emitter, self._fresh = emitter, fresh
        # For new memory, the old that it stands for.
        self._taken: dict[Node, Node] = {}
        self.touched: list[Node] = []

    @staticmethod
    def check(old: Node, new: Node, dying: Collection[Node]) -> None:
        """Raises if not even a copy of `new` could stand for `old`."""
        like, given, owner = old.meta["val"], new.meta["val"], memory.owner_of(old)
        if (like.dtype, like.device) != (given.dtype, given.device) or not (
            like.dim() == given.dim() and memory.same_sizes(like.shape, given.shape)
        ):
            raise UnsupportedError(f"what would stand for {old.name} has another type or device")
        if owner is old or (owner is memory.owner_of(new) and memory.same_layout(like, given)):
            return
        if _is_addressed(old) and not (
            memory.is_dense(like) and memory.same_sizes(like.storage_offset(), 0)
        ):
            raise UnsupportedError(f"a user of {old.name} addresses the tensor that it views")
        others = owner not in dying and (
            _is_written(owner) or (memory.is_input(owner) and _is_exposed(old))
        )
        if others:
            raise UnsupportedError(f"{old.name} must stay a view of {owner.name}")

    def needs_copy(self, old: Node, new: Node) -> bool:
        """Whether someone could notice that `new` shares its memory, or where it begins."""
        owner, other = memory.owner_of(old), memory.owner_of(new)
        if other is owner:
            return False
        if other is not new and _is_addressed(old):
            return True
        if other in self._fresh and self._taken.setdefault(other, owner) is owner:
            return False
        return _is_exposed(old) or _is_written(other)

    def hand_over(self, old: Node, new: Node, users: Iterable[Node]) -> None:
        """`new` must come before the users, with no write between it and `old`."""
        self.touched.append(old)
        users = list(users)
        if self.needs_copy(old, new):
            new = self._copy(old, new)
        if not memory.same_strides(old.meta["val"], new.meta["val"]):
            users = [user for user in users if not self._takes_as_it_is(user, old, new)]
            new = self._copy(old, new) if users else new
        for user in users:
            user.replace_input_with(old, new)
            if memory.viewed(old) or memory.viewed(new):
                self._refresh(user, new)

    def _copy(self, old: Node, new: Node) -> Node:
        with self._emitter.at(max(new, old).next, old):
            return self._emitter.call(lambda x: memory.copy_like(old.meta["val"], x), (new,))[0]

    def _takes_as_it_is(self, user: Node, old: Node, new: Node) -> bool:
        """Gives `new` to a user that minds no strides, or goes on behind a transpose."""
        tags = getattr(user.target, "tags", ())
        any_layout = torch.Tag.pointwise in tags or torch.Tag.reduction in tags
        before = user.meta.get("val")
        if memory.mutates(user) or not isinstance(before, torch.Tensor):
            return False
        if not (any_layout or user.target in _ANY_LAYOUT or user.target in _FOLLOWED):
            return False
        args, kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda n: new if n is old else n)
        if user.target in _FOLLOWED:
            with self._emitter.at(user, user):
                view = self._emitter.node(user.target, *args, **kwargs)
            self.hand_over(user, view, user.users)
        elif user.target is aten.clone.default and memory.same_strides(before, new.meta["val"]):
            self.hand_over(user, new, user.users)
        elif memory.same_strides(before, self._emitter.evaluate(user.target, args, kwargs)):
            user.replace_input_with(old, new)
        else:
            return False
        return True

    def _refresh(self, user: Node, operand: Node) -> None:
        """A view's value tells where it begins, and whose memory it is."""
        if memory.viewed(user) is operand and "val" in user.meta:
            for view in memory.views_of(user):
                if not memory.mutates(view):
                    view.meta["val"] = self._emitter.evaluate(view.target, view.args, view.kwargs)


def erase_dead(nodes: Iterable[Node], matched: Collection[Node] = ()) -> None:
    """Those that have no user, and then their operands. Only `matched` ones may be ordered."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node._erased or node.op != "call_function" or memory.mutates(node):
            continue
        for item in [u for u in node.users if u.target is operator.getitem and not u.users]:
            node.graph.erase_node(item)
        is_number = isinstance(node.meta.get("val"), torch.SymInt)
        is_pure = (
            node.target is operator.getitem or is_number or memory.is_op(functionalized.op_of(node))
        )
        if not node.users and is_pure and (node in matched or not memory.is_ordered(node)):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
