"""quantize(all_gather(x), scale) = all_gather(quantize(x, scale)), if all ranks have one scale.

This is a pass over FX, because the rule engine sees one rank's graph and no process groups.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from ._agreement import (
    derive,
    group_of,
    holds_a_number,
    numbers_may_change,
    same_on_all_ranks,
    spell,
)
from ._fx import add_call, aten, collectives, value

RULE = "distributed.quantize_before_all_gather"

# Each keeps every element once.
_REARRANGE = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.reshape.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.t.default,
    aten.transpose.int,
    aten.permute.default,
    aten.clone.default,
    aten.alias.default,
    aten.detach.default,
)


def _rejoined(split: Node) -> Node | None:
    """The cat of all a split's pieces, which is how a gather along another dim than 0 ends."""
    if split.target is not aten.split.Tensor:
        return None
    joins = {user for piece in split.users for user in piece.users}
    if len(joins) != 1 or (join := joins.pop()).target is not aten.cat.default:
        return None
    indices = sorted(p.args[1] if p in split.users else -1 for p in join.args[0])
    return join if indices == list(range(len(value(split)))) else None


def _is_elementwise(node: Node, operand: Node) -> bool:
    if node.target is aten._to_copy.default:
        same_device = value(node).device == value(operand).device
        return same_device and node.kwargs.get("memory_format") in (None, torch.preserve_format)
    tags = getattr(node.target, "tags", ())
    return (
        torch.Tag.pointwise in tags
        and torch.Tag.nondeterministic_seeded not in tags
        and not node.target._schema.is_mutable
        and isinstance(value(node), torch.Tensor)
    )


def _is_amax(node: Node, operand: Node) -> bool:
    return (
        node.target in (aten.max.default, aten.amax.default)
        and operand.target is aten.abs.default
        and value(node).dim() == 0
        and value(node).dtype in (torch.float32, torch.bfloat16, torch.float16)
    )


class _Move:
    """What is computed from one gather's result, as far as FP8."""

    def __init__(self, graph: Graph, wait: Node) -> None:
        self._graph = graph
        self._wait = wait
        self._gather = wait.args[0]
        self._shard = self._gather.args[0]
        self._source: dict[Node, Node] = {}  # each node's operand that leads back to the gather
        self._elementwise: set[Node] = set()
        self._amaxes: list[Node] = []
        self._others: list[Node] = []
        self._hints: list[Node] = []
        self.quantizes: list[Node] = []
        stack = [wait]
        while stack:
            node = stack.pop()
            for user in node.users:
                if user in self._source:
                    self._others.append(user)
                elif (reached := self._follow(node, user)) is not None:
                    stack.append(reached)
        self.quantizes.sort()
        self._local: dict[Node, Node] = {wait: self._shard}

    def _follow(self, node: Node, user: Node) -> Node | None:
        self._source[user] = node
        if user.target in _REARRANGE:
            return user
        if join := _rejoined(user):
            self._source.update(dict.fromkeys(user.users, user))
            self._source[join] = node
            return join
        if _is_amax(user, node):
            self._amaxes.append(user)
        elif _is_elementwise(user, node):
            self._elementwise.add(user)
            if not value(user).dtype.is_floating_point or value(user).dtype.itemsize > 1:
                return user
            self.quantizes.append(user)
        else:
            self._others.append(user)
        return None

    def obstacle(self, hints: Collection[Node]) -> str:
        if self._others or len(self._gather.users) > 1:
            return "what it gathers is also used in its own dtype"
        if len(self.quantizes) >= value(self._shard).dtype.itemsize:
            return "its FP8 copies together are no smaller"
        if (group := group_of(self._gather)) is None:
            return "its process group is not known while compiling"
        steps = sorted(self._elementwise)
        scales = [n for step in steps for n in step.all_input_nodes if n is not self._source[step]]
        derivation = derive(scales, group, hints)
        if derivation is None:
            return "the scale may differ between ranks"
        for scale in map(value, scales):
            if any(not isinstance(n, int) or n != 1 for n in scale.shape):
                return "the scale is not one number"
            if scale.dim() > value(self._shard).dim():
                return "the scale has more dims than what is gathered"
        # The rank on which it changed would compile again alone, and send another dtype.
        if any(map(holds_a_number, (*derivation, *steps))) and numbers_may_change():
            return "a number in the cast may change on one rank; all-reduce the whole scale"
        self._hints = [node for node in derivation if node in hints]
        # Without the files' paths, which may differ between hosts.
        site = re.findall(r"line \d+, in \S+", self._gather.meta.get("stack_trace") or "")
        program = [*site, *spell([*derivation, *steps], hints)]
        return "" if same_on_all_ranks(program, group) else "the ranks' graphs compute other scales"

    def _add_early(self, target: Any, args: Any, like: Node, kwargs: Any = None) -> Node:
        """Where the gather was, or as soon after as its operands exist."""
        operands = [self._gather]
        map_arg((args, kwargs), operands.append)
        with self._graph.inserting_after(max(operands)):
            return add_call(self._graph, target, args, kwargs, like)

    def _on_shard(self, node: Node) -> Node:
        if node not in self._local:
            source = self._source[node]
            local = self._on_shard(source)
            if node in self._elementwise or node in self._amaxes:
                args, kwargs = map_arg(
                    (node.args, node.kwargs), lambda n: local if n is source else n
                )
                if node in self._amaxes:
                    local = self._add_early(aten.amax.default, (local,), node)
                else:
                    local = self._add_early(node.target, args, node, kwargs)
            self._local[node] = local
        return self._local[node]

    def _largest_of_ranks(self, numbers: Sequence[Node]) -> list[Node]:
        """By one collective, on their bits, since a max of floats may drop a NaN."""

        def add(target: Any, *args: Any, **kwargs: Any) -> Node:
            return self._add_early(target, args, self._gather, kwargs)

        wide = [add(aten._to_copy.default, number, dtype=torch.float32) for number in numbers]
        bits = add(
            aten.view.dtype, add(aten.abs.default, add(aten.stack.default, wide)), torch.int32
        )
        bits = add(collectives.all_reduce.default, bits, "max", self._gather.args[-1])
        largest = add(aten.view.dtype, add(collectives.wait_tensor.default, bits), torch.float32)
        return [
            add(aten._to_copy.default, add(aten.select.int, largest, 0, i), dtype=value(n).dtype)
            for i, n in enumerate(numbers)
        ]

    def _rearranged(self, node: Node, done: dict[Node, Node]) -> Node:
        if node in self._elementwise:
            return self._rearranged(self._source[node], done)
        if node not in done and node in self._source:
            args = map_arg(node.args, lambda n: self._rearranged(n, done))
            done[node] = add_call(self._graph, node.target, args, node.kwargs, node)
        return done.get(node, node)

    def apply(self) -> None:
        """Ranks that loaded different states have different hints, and any one of those serves."""
        users = {node: set(node.users) for node in (*sorted(self._amaxes), *self._hints)}
        local = [*map(self._on_shard, sorted(self._amaxes)), *self._hints]
        for node, shared in zip(users, local and self._largest_of_ranks(local), strict=True):
            node.replace_all_uses_with(shared, users[node].__contains__)
        for quantize in self.quantizes:
            # gloo has no FP8 types.
            data = self._add_early(
                aten.view.dtype, (self._on_shard(quantize), torch.uint8), quantize
            )
            sent = self._add_early(
                self._gather.target, (data, *self._gather.args[1:]), self._gather
            )
            with self._graph.inserting_before(quantize):
                data = add_call(self._graph, self._wait.target, (sent,), like=self._wait)
                data = add_call(
                    self._graph, aten.view.dtype, (data, value(quantize).dtype), like=quantize
                )
                quantize.replace_all_uses_with(self._rearranged(quantize, {self._wait: data}))
        for node in sorted([*self._source, self._wait, self._gather], reverse=True):
            self._graph.erase_node(node)


def move_quantizes(graph: Graph, hints: Collection[Node]) -> tuple[int, list[str]]:
    """Gives the number of gathers that now send FP8, and why each other before a quantize does not.

    `hints` are those of delayed scaling.
    """
    moved, notes = 0, []
    for wait in graph.find_nodes(op="call_function", target=collectives.wait_tensor.default):
        gather = wait.args[0]
        if gather.target is not collectives.all_gather_into_tensor.default:
            continue
        move = _Move(graph, wait)
        if not move.quantizes or value(gather).dtype.itemsize == 1:
            continue
        if why := move.obstacle(hints):
            notes.append(f"{RULE} leaves {gather.name}: {why}")
        else:
            move.apply()
            moved += 1
    return moved, notes
