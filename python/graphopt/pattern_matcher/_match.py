"""What an extra check sees: the part of Inductor's Match, and of FX's Node, that only reads."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from graphopt import _core
from graphopt._fx import calls
from graphopt._fx.fakes import Fakes
from graphopt._fx.recording import operands_of
from graphopt.pattern_matcher._host import Host


class Node:
    """A tensor of the canonical graph. One object stands for it throughout a check."""

    def __init__(self, match: "Match", value: int) -> None:
        self._match = match
        self._view = match._view
        self._value = value
        self._producer = self._view.producer(value)
        self._original = match._host.fx_node(value)
        self.name = self._view.name(value) or f"value{value}"

    # Ported checks tell tensors from constants by isinstance(arg, torch.fx.Node).
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.fx.Node

    def __repr__(self) -> str:
        return self.name

    @property
    def op(self) -> str:
        if self._original is not None:
            return self._original.op
        return "placeholder" if self._producer is None else "call_function"

    @property
    def target(self) -> Any:
        if self._producer is None:
            return self.name
        op = self._view.op(self._producer)
        if op != "graphopt.opaque":
            return calls.find_op(op)
        if self._original is not None:
            return self._original.target
        return calls.find_op(self._view.args(self._producer)[0][2])

    @functools.cached_property
    def meta(self) -> dict[str, Any]:
        if self._original is not None:
            return dict(self._original.meta)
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
        return calls.decode(self.target, args, self._match._fakes, self._operand)

    def _operand(self, value: int) -> "Node":
        return self._match._node(self._match._as_written.get((self._producer, value), value))


class _Output:
    """The user of a graph's results and of the values that it writes."""

    op = target = name = "output"

    def __init__(self) -> None:
        self.users: dict[Any, None] = {}
        self.meta: dict[str, Any] = {}


class Match:
    """A match that `extra_check` may refuse. It can be read only during the check.

    `kwargs` has what the match bound to each parameter of `search_fn`.
    """

    def __init__(
        self, view: _core.LiveMatch, host: Host, tensors: Sequence[int], roots: Sequence[int]
    ) -> None:
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self._view = view
        self._host = host
        self._roots = roots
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

    @property
    def nodes(self) -> list[Node]:
        """Every node that the pattern matched."""
        matched = dict.fromkeys(reversed(self._view.matched()))
        return [self._node(self._view.results(node)[0]) for node in matched]

    def output_nodes(self) -> list[Node]:
        """The results of `search_fn`."""
        return [self._node(root) for root in self._roots]

    def output_node(self) -> Node:
        return self._node(self._roots[0])

    def depends_on(self, node: object, source: object) -> bool:
        """Whether `node` is `source` or is computed from it, at any distance.

        If `source` is a reshape or permute, what it views counts too: it has the same elements, and
        canonicalizing may have put one for the other.
        """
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
        return self._host.fakes(self._view)

    def _guarded(self) -> str:
        return self._fakes.guarded() if "_fakes" in vars(self) else ""

    def _node(self, value: int) -> Node:
        if value not in self._nodes:
            self._nodes[value] = Node(self, value)
        return self._nodes[value]
