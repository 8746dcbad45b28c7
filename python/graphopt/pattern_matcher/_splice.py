"""Puts the nodes of a traced replacement into an FX graph, in place of a site."""

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from graphopt._errors import Error, UnsupportedError
from graphopt._fx import functionalized, memory
from graphopt._fx.emitter import Emitter
from graphopt._fx.fakes import Fakes
from graphopt.pattern_matcher._layouts import Layouts, erase_dead
from graphopt.pattern_matcher._sieve import kind_of
from graphopt.pattern_matcher._sites import Site
from graphopt.pattern_matcher._tracing import Trace, is_size

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)


def to_hoist(needed: Iterable[Node], place: Node, barred: Collection[Node]) -> list[Node]:
    """What must move for these nodes to come before `place`. It may not use a `barred` node."""
    pending, late = list(needed), set()
    while pending:
        node = pending.pop()
        if node in barred:
            raise UnsupportedError(f"what would replace {node.name} is computed from it")
        if node >= place and node not in late:
            if memory.is_ordered(node):
                raise UnsupportedError(f"{node.name} would change its place among its kind")
            late.add(node)
            pending += node.all_input_nodes
    return sorted(late)


def hoist(nodes: Sequence[Node], place: Node) -> None:
    for node in nodes:
        if node > place:
            place.prepend(node)


def _key(node: Node, fakes: Fakes, stands_for: Any) -> str:
    def one(operand: Node) -> Any:
        return (
            fakes.size(operand.meta["val"])
            if is_size(operand)
            else ("node", id(stands_for(operand)))
        )

    target = aten.reshape.default if node.target in _VIEWS else node.target
    return repr((target, torch.fx.map_arg((node.args, sorted(node.kwargs.items())), one)))


def _real_users(node: Node) -> list[Node]:
    return [
        user
        for user in node.users
        if not memory.reads_only_shape(user.target)
        and (user.users or user.target is not operator.getitem)
    ]


class Splice:
    """It plans, and edits nothing before `apply`. What the site already computes is used again."""

    def __init__(self, site: Site, new: Trace, emitter: Emitter) -> None:
        self._site, self._new, self._emitter = site, new, emitter
        tensors = [arg for arg in site.arguments if isinstance(arg, Node)]
        # By node of the trace.
        self._has: dict[Node, Node] = dict(zip(new.inputs, tensors, strict=True))
        self._find_equals()
        pairs = [(old, new) for old, new in zip(site.roots, new.outputs, strict=True) if old]
        self._changed = {old: new for old, new in pairs if self._has.get(new) is not old}

        needed = {new for _, new in pairs}
        for node in reversed(new.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        self._kept = {self._has[node] for node in needed if node in self._has}
        self._dying: set[Node] = set()
        for node in reversed(site.nodes):
            if node not in self._kept and (
                node in self._changed or self._dying.issuperset(_real_users(node))
            ):
                self._dying.add(node)

    def _find_equals(self) -> None:
        def target(node: Node) -> Any:
            return aten.reshape.default if node.target in _VIEWS else node.target

        wanted = set(map(target, self._new.nodes))
        unused: dict[str, Node] = {}
        try:
            for node in self._site.nodes:
                if target(node) in wanted:
                    unused.setdefault(_key(node, self._emitter.fakes, lambda n: n), node)
            for node in self._new.nodes if unused else ():
                if all(n in self._has or is_size(n) for n in node._input_nodes):
                    key = _key(node, self._new.fakes, self._has.get)
                    if key in unused:
                        self._has[node] = unused.pop(key)
        except Error:  # A size that graphopt cannot hold is equal to none.
            return

    def wasted(self) -> list[Node]:
        """The inner nodes that would stay for other users, though the replacement has no need."""
        others = (n for n in self._site.nodes if n not in self._dying and n not in self._kept)
        return [node for node in others if kind_of(node)]

    def _users(self, root: Node) -> list[Node]:
        inner = self._dying | self._kept.intersection(self._site.nodes)
        return [user for user in _real_users(root) if user not in inner]

    def _latest(self) -> Node:
        """The new nodes go before it, so that collectives and random ops keep their order."""
        end = max(self._changed).next
        ordered = sorted(filter(memory.is_ordered, self._dying))
        node = ordered[0] if ordered else end
        while node is not end and (node in self._dying or not _starts_ordered(node)):
            node = node.next
        if ordered and any(own > node and _starts_ordered(own) for own in ordered):
            raise UnsupportedError(f"{node.name} lies between ops whose order counts")
        return node

    def _readers_before_writes(self, place: Node, barred: Collection[Node]) -> list[Node]:
        """Those that can be added here. After the write, they would need a copy of its operand."""
        ready = {node for node, own in self._has.items() if own < place and own not in barred}
        readers = []
        for node in self._new.nodes:
            if node not in self._has and all(n in ready or is_size(n) for n in node._input_nodes):
                ready.add(node)
            if node in ready and (kernel := functionalized.read(node)):
                owners = map(memory.owner_of, kernel.bases)
                readers += [
                    r for x in owners for r in memory.readers_of(x) if r < node and r in ready
                ]
        return readers

    def _plan(self) -> list[tuple[Node, Node, list[Node], list[Node]]]:
        """For each root: itself, a place, what moves before that, and what is added there."""
        latest, steps, planned = self._latest(), [], set(self._has)
        places = {root: min([*self._users(root), latest]) for root in self._changed}
        barred = {root for root in self._changed if root not in self._kept}
        for root in sorted(places, key=lambda root: (places[root], root)):
            needed = {self._changed[root], *self._readers_before_writes(places[root], barred)}
            for node in reversed(self._new.nodes):
                if node in needed and node not in planned:
                    needed.update(node.all_input_nodes)
            added = [
                node
                for node in self._new.nodes
                if node not in planned
                and (node in needed or (node.target is operator.getitem and node.args[0] in needed))
            ]
            moved = to_hoist((self._has[n] for n in needed if n in self._has), places[root], barred)
            if places[root] in moved:
                raise UnsupportedError(f"what would replace {root.name} needs one of its users")
            steps.append((root, places[root], moved, added))
            planned.update(added)
            barred.discard(root)
        return steps

    def apply(self) -> list[Node]:
        """Gives the nodes of the replacement. After an error the graph computes what it did."""
        emitter, start = self._emitter, len(self._emitter.made)
        users = {root: self._users(root) for root in self._changed}
        try:
            for root, place, moved, added in self._plan() if self._changed else ():
                hoist(moved, place)
                with emitter.at(place, root):
                    for node in added:
                        self._has[node] = self._add(node)
            for root, result in self._changed.items():
                Layouts.check(root, self._has[result], self._dying)
            for node in {*self._dying, *self._changed}:
                self._detach_shape_readers(node)
        except Exception:
            erase_dead(emitter.made[start:], emitter.made[start:])
            raise
        layouts = Layouts(emitter, set(emitter.made[start:]))
        for root, result in self._changed.items():
            layouts.hand_over(
                root, self._has[result], [u for u in users[root] if root in u._input_nodes]
            )
        made = emitter.made[start:]
        erase_dead([*self._site.nodes, *layouts.touched, *made], {*self._site.nodes, *made})
        return [
            node for node in (*made, *self._kept.intersection(self._site.nodes)) if not node._erased
        ]

    def _add(self, node: Node) -> Node:
        def own(operand: Node) -> Any:
            if is_size(operand):
                return self._emitter.size(self._new.fakes.size(operand.meta["val"]))
            return self._has[operand]

        if node.target is operator.getitem:
            return self._emitter.item(own(node.args[0]), node.args[1])
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), own)
        return self._emitter.node(node.target, *args, **kwargs)

    def _detach_shape_readers(self, node: Node) -> None:
        """So that they do not keep it alive."""
        emitter, value = self._emitter, node.meta["val"]
        for user in [u for u in node.users if memory.reads_only_shape(u.target)]:
            if user in self._dying:
                continue
            if is_size(user) or isinstance(user.meta["val"], int):
                user.replace_all_uses_with(emitter.size(emitter.fakes.size(user.meta["val"])))
                node.graph.erase_node(user)
                continue
            with emitter.at(user, user):
                shape, strides = list(value.shape), list(value.stride())
                options = {"dtype": value.dtype, "device": value.device}
                blank = emitter.node(aten.empty_strided.default, shape, strides, **options)
            user.replace_input_with(node, blank)


def _starts_ordered(node: Node) -> bool:
    """Waiting for a collective starts none."""
    return memory.is_ordered(node) and memory.viewed(node) is None
