"""Graphs, and the ways in and out."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphopt import _core
from graphopt._borrowed import Borrowed
from graphopt._errors import UnsupportedError
from graphopt._registry import FilePath, registry
from graphopt._reports import Report
from graphopt._signature import Signature

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.fx import GraphModule


class Graph:
    """A program with its weights, from `load`, `parse`, `from_torch` or `optimize`.

    It never changes. `str` gives its text form.
    """

    def __init__(
        self,
        core: _core.Graph,
        rules: _core.Registry | None = None,
        report: Report | None = None,
        borrowed: Borrowed | None = None,
        program: Callable[[], str | None] | None = None,
    ) -> None:
        self._core = core
        self._own_rules = rules
        self._report = report
        self._borrowed = borrowed or Borrowed()
        # Gives the JSON of the live program that it was read from.
        self._program = program

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the arguments of a run, in order."""
        return tuple(self._signature.parameters)

    @property
    def report(self) -> Report | None:
        """What `optimize` did, if that made this graph."""
        return self._report

    @property
    def _rules(self) -> _core.Registry:
        """The rules that rewrote it also lower it."""
        return self._own_rules or registry()

    @cached_property
    def _signature(self) -> Signature:
        return Signature(self._core)

    def _to_write(self) -> _core.Graph:
        text = self._program() if self._program else None
        return self._core.with_program(text) if text else self._core

    def __str__(self) -> str:
        return self._core.text()

    def __repr__(self) -> str:
        return f"<graphopt.Graph({', '.join(self.inputs)}) of {self._core.num_nodes()} nodes>"


def checked(graph: object) -> Graph:
    if not isinstance(graph, Graph):
        raise TypeError(
            f"expected a graphopt.Graph, as load and from_torch give, found {type(graph).__name__}"
        )
    return graph


def _tell(notes: Sequence[str]) -> None:
    for note in notes:
        logging.getLogger("graphopt").warning("%s", note)


def load(path: FilePath) -> Graph:
    """Reads a .pt2, .pb, .graph or .trace file."""
    return Graph(_core.load(path))


def parse(text: str) -> Graph:
    """Reads a graph in the text form."""
    return Graph(_core.parse(text))


def save(graph: Graph, path: FilePath) -> None:
    """Writes a .pt2, .pb or .graph file. After a failure the file is as it was."""
    numbers = [slot.name for slot in checked(graph)._signature.slots if slot.is_number]
    if numbers and Path(path).suffix.lower() == ".pt2":
        raise UnsupportedError(
            f"the input '{numbers[0]}' is a number that may vary, which only .pb and .graph hold"
        )
    _tell(graph._to_write().save(graph._rules, path))


def from_torch(
    program: ExportedProgram | GraphModule, example_inputs: Sequence[Any] | None = None
) -> Graph:
    """Reads a program, and borrows its weights, which must not change while the graph is in use.

    A GraphModule of ATen ops with `meta["val"]` is read as it is. Any other is traced with
    `example_inputs`.
    """
    from graphopt._torch.reading import read

    core, borrowed, text = read(program, example_inputs)
    core, borrowed = borrowed.settle(core, computed=False)
    return Graph(core, borrowed=borrowed, program=text)


def to_torch(graph: Graph) -> ExportedProgram:
    """The program that `save` would write, with a copy of the weights."""
    from graphopt._torch.writing import write

    program, notes = write(checked(graph)._to_write(), graph._rules, graph._signature)
    _tell(notes)
    return program


def unsupported(program: ExportedProgram | GraphModule) -> dict[str, str]:
    """The names of the nodes that graphopt cannot run, each with the reason.

    The nodes must have `meta["val"]`.
    """
    from graphopt._torch.support import find_unsupported

    return find_unsupported(program, registry())
