"""Writes the loose pattern that finds a traced graph at any sizes, in the rule language."""

import collections
import ctypes
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from graphopt import _core
from graphopt._errors import UnsupportedError
from graphopt._fx.recording import operands_of


@dataclasses.dataclass(frozen=True)
class Pattern:
    text: str
    # The positions of the arguments that it binds, each with the names that may be bound to it.
    names: tuple[tuple[int, tuple[str, ...]], ...]
    schemas: frozenset[str]  # of its declared ops


def root_name(position: int) -> str:
    return f"r{position}"


def _shows(example: Any, held: Any) -> bool:
    """Some of PyTorch's ops pass a number on as an f32, as rms_norm does its epsilon."""
    return held in (
        example,
        ctypes.c_float(example).value if isinstance(example, float) else example,
    )


class _Writer:
    def __init__(
        self, graph: _core.Draft, tensors: Sequence[int], variables: Mapping[int, Any]
    ) -> None:
        self._graph = graph
        self._variables = variables
        self._positions = dict(zip(graph.inputs(), tensors, strict=True))
        self._uses = collections.Counter(v for n in graph.nodes() for v in operands_of(graph, n))
        self._named: set[int] = set()
        self._count = 0
        self.names: dict[int, list[str]] = collections.defaultdict(list)

    def call(self, value: int, node: int) -> str:
        graph = self._graph
        args = [self._argument(node, i, *arg[1:]) for i, arg in enumerate(graph.args(node))]
        index = graph.results(node).index(value)
        self._named.add(value)
        return f"{graph.op(node)}({', '.join(args)})[{index}] as n{value}"

    def _name(self, positions: Sequence[int]) -> str:
        self._count += 1
        for position in positions:
            self.names[position].append(f"a{self._count}")
        return f"a{self._count}"

    def _tensor(self, value: int) -> str:
        node = self._graph.producer(value)
        if node is not None:
            return f"n{value}" if value in self._named else self.call(value, node)
        base, name = f"x{value}", self._name([self._positions[value]])
        if self._uses[value] == 1:
            return f"{base} as {name}"
        # If the argument is a view, canonicalizing lets some of its users read through it.
        return f"({base} | reshape({base}, _) | permute({base}, _)) as {name}"

    def _variable(self, held: Any) -> str:
        """Each place has a name of its own, since it may have the example's value by chance."""
        positions = [i for i, example in self._variables.items() if _shows(example, held)]
        return self._name(positions) if positions else "_"

    def _argument(self, node: int, index: int, kind: str, held: Any) -> str:
        if kind == "value":
            return self._tensor(held)
        if kind == "values":
            return f"[{', '.join(map(self._tensor, held))}]"
        if kind in ("int", "float") or (kind == "str" and self._graph.declared_target(node)):
            return self._variable(held)
        if kind == "str" and held in self._variables.values():
            return self._variable(held)
        if kind == "ints":
            is_layout = self._graph.declared_target(node) and index + 1 == len(
                self._graph.args(node)
            )
            items = [] if is_layout else [self._variable(item) for item in held]
            return f"[{', '.join(items)}]" if set(items) - {"_"} else "_"
        # Numbers and wide dtypes may come from the arguments' types. The rest hardly do.
        if kind == "dtype" and not held.startswith("float8"):
            return "_"
        return self._graph.spell(node, index)


def write_pattern(
    graph: _core.Draft,
    tensors: Sequence[int],
    variables: Mapping[int, Any],
    schemas: frozenset[str],
) -> Pattern:
    """`tensors` has the position of each input, and `variables` the examples of other arguments."""
    writer = _Writer(graph, tensors, variables)
    outputs = graph.outputs()
    if len(set(outputs)) < len(outputs):
        raise UnsupportedError("two of its results are the same tensor")
    roots = []
    for i, value in enumerate(outputs):
        node = graph.producer(value)
        if node is None:
            raise UnsupportedError(f"result {i} is just an argument, or a copy of one")
        roots.append(f"{writer.call(value, node)} as {root_name(i)}")
    names = tuple((position, tuple(names)) for position, names in sorted(writer.names.items()))
    return Pattern(", ".join(roots), names, schemas)
