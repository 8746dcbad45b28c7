"""Writes the loose pattern that finds a traced graph at any sizes, in the rule language."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from graphopt import _core
from graphopt._errors import UnsupportedError
from graphopt._fx.recording import operands_of


@dataclasses.dataclass(frozen=True)
class Pattern:
    text: str
    roots: int
    # For each tensor argument, the names that may be bound to it.
    names: tuple[tuple[str, ...], ...]


def scalar_name(position: int) -> str:
    return f"s{position}"


def root_name(position: int) -> str:
    return f"r{position}"


class _Writer:
    def __init__(self, graph: _core.Draft, scalars: Mapping[int, float]) -> None:
        self._graph = graph
        self._scalars = scalars
        self._uses = collections.Counter(v for n in graph.nodes() for v in operands_of(graph, n))
        self._named: set[int] = set()
        self.names: dict[int, list[str]] = {value: [] for value in graph.inputs()}
        self.found_scalars: set[int] = set()

    def call(self, value: int, node: int) -> str:
        graph = self._graph
        args = [self._argument(node, i, *arg[1:]) for i, arg in enumerate(graph.args(node))]
        text = f"{graph.op(node)}({', '.join(args)})"
        self._named.add(value)
        return f"{text}[{graph.results(node).index(value)}] as n{value}"

    def _tensor(self, value: int) -> str:
        node = self._graph.producer(value)
        if node is not None:
            return f"n{value}" if value in self._named else self.call(value, node)
        base, names = f"x{value}", self.names[value]
        names.append(f"{base}_{len(names)}")
        if self._uses[value] == 1:
            return f"{base} as {names[-1]}"
        # If the argument is a view, canonicalizing lets some of its users read through it.
        return f"({base} | reshape({base}, _) | permute({base}, _)) as {names[-1]}"

    def _number(self, number: float) -> str:
        for position, sentinel in self._scalars.items():
            if number == sentinel:
                self.found_scalars.add(position)
                return scalar_name(position)
        return "_"

    def _argument(self, node: int, index: int, kind: str, held: Any) -> str:
        if kind == "value":
            return self._tensor(held)
        if kind == "values":
            return f"[{', '.join(map(self._tensor, held))}]"
        if kind in ("int", "float"):
            return self._number(held)
        if kind == "ints":
            items = [self._number(item) for item in held]
            return f"[{', '.join(items)}]" if set(items) - {"_"} else "_"
        # Numbers and wide dtypes may come from the arguments' types. The rest hardly do.
        if kind == "dtype" and not held.startswith("float8"):
            return "_"
        return self._graph.spell(node, index)


def write_pattern(
    graph: _core.Draft,
    scalars: Mapping[int, float],
    labels: Mapping[int, str],
    tensors: Sequence[int],
) -> Pattern:
    """`scalars` and `labels` go by the position of an argument, and `tensors` has positions."""
    writer = _Writer(graph, scalars)
    outputs = graph.outputs()
    if not outputs or len(set(outputs)) < len(outputs):
        raise UnsupportedError("it must return at least one tensor, and each only once")
    roots = []
    for i, value in enumerate(outputs):
        node = graph.producer(value)
        if node is None:
            raise UnsupportedError(
                f"result {i} is just an argument once the built-in rules have canonicalized it"
            )
        roots.append(f"{writer.call(value, node)} as {root_name(i)}")
    names = tuple(map(tuple, writer.names.values()))
    missing = [position for position, found in zip(tensors, names, strict=True) if not found]
    for position in [*missing, *sorted(scalars.keys() - writer.found_scalars)]:
        raise UnsupportedError(f"no op takes '{labels[position]}', so no match could bind it")
    return Pattern(", ".join(roots), len(roots), names)
