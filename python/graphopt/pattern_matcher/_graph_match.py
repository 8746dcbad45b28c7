"""What an extra check sees of one of graphopt's own graphs, which has no FX nodes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from graphopt import _core
from graphopt._fx import calls
from graphopt._fx.fakes import Fakes
from graphopt._fx.recording import operands_of
from graphopt.pattern_matcher._match import Match


class Node:
    """A tensor of the canonical graph. One object stands for it throughout a check."""

    def __init__(self, match: "GraphMatch", value: int) -> None:
        self._match = match
        self._view = match._view
        self._value = value
        self._producer = self._view.producer(value)
        self.name = self._view.name(value) or f"value{value}"

    # Ported checks tell tensors from constants by isinstance(arg, torch.fx.Node).
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.fx.Node

    def __repr__(self) -> str:
        return self.name

    @property
    def op(self) -> str:
        return "placeholder" if self._producer is None else "call_function"

    @property
    def target(self) -> Any:
        if self._producer is None:
            return self.name
        op = self._view.declared_target(self._producer) or self._view.op(self._producer)
        if op != "graphopt.opaque":
            return calls.find_op(op)
        return calls.find_op(self._view.args(self._producer)[0][2])

    @functools.cached_property
    def meta(self) -> dict[str, Any]:
        return {"val": self._match._fakes.tensor(*self._view.type(self._value))}

    @property
    def all_input_nodes(self) -> list["Node"]:
        values = [] if self._producer is None else operands_of(self._view, self._producer)
        return list(dict.fromkeys(map(self._operand, values)))

    @property
    def users(self) -> dict[Any, None]:
        """A user with several results is there once for each that is used."""
        moved = self._match._as_written
        direct = [
            user for user in self._view.users(self._value) if (user, self._value) not in moved
        ]
        through = [user for (user, _), view in moved.items() if view == self._value]
        users: list[Any] = []
        for user in sorted(direct + through, key=lambda user: user or 0):
            results = [] if user is None else self._view.results(user)
            used = [value for value in results if self._view.users(value)] or results[:1]
            users += map(self._match._node, used) if used else [self._match._output]
        return dict.fromkeys(users)

    @property
    def args(self) -> tuple[Any, ...]:
        return self._call()[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._call()[1]

    def _call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._producer is None or self._view.op(self._producer) == "graphopt.opaque":
            return tuple(self.all_input_nodes), {}
        args = self._view.args(self._producer)
        if self._view.declared_target(self._producer):
            args.pop()  # the strides
        return calls.decode(self.target, args, self._match._fakes, self._operand)

    def _operand(self, value: int) -> "Node":
        return self._match._node(self._match._as_written.get((self._producer, value), value))


class _Output:
    """The user of a graph's results and of the values that it writes."""

    op = target = name = "output"

    def __init__(self) -> None:
        self.users: dict[Any, None] = {}
        self.meta: dict[str, Any] = {}


class GraphMatch(Match):
    """It can be read only during the check."""

    def __init__(self, view: _core.LiveMatch, tensors: Sequence[int], roots: Sequence[int]) -> None:
        self._view = view
        self._nodes: dict[int, Node] = {}
        self._output = _Output()
        # Canonicalizing lets a node read past an argument that is a view. A check is written for
        # search_fn's own graph, so it sees that argument, by the node and the value that it reads.
        self._as_written: dict[tuple[int | None, int], int] = {}
        for tensor in tensors:
            base = self._viewed(tensor)
            if base is not None and base not in tensors:
                readers = {*view.matched()} & {*view.users(base)} - {view.producer(tensor)}
                self._as_written |= {(reader, base): tensor for reader in readers}
        matched = [view.results(node)[0] for node in dict.fromkeys(reversed(view.matched()))]
        super().__init__({}, [*map(self._node, matched)], [*map(self._node, roots)])

    def depends_on(self, node: object, source: object) -> bool:
        if type(node) is not Node or type(source) is not Node:
            return False
        value = source._value
        while (base := self._viewed(value)) is not None:
            value = base
        return self._view.depends_on(node._value, value)

    def _viewed(self, value: int) -> int | None:
        node = self._view.producer(value)
        if node is None or not self._view.op(node).startswith(("aten.reshape.", "aten.permute.")):
            return None
        return operands_of(self._view, node)[0]

    @functools.cached_property
    def _fakes(self) -> Fakes:
        return Fakes(torch.device(self._view.device()))

    def _guarded(self) -> str:
        return self._fakes.guarded() if "_fakes" in vars(self) else ""

    def _node(self, value: int) -> Node:
        if value not in self._nodes:
            self._nodes[value] = Node(self, value)
        return self._nodes[value]
