"""Computes symbolic sizes from a graph's arguments, in the code that PyTorch runs."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.utils._sympy.printers import PythonPrinter

from graphopt import UnsupportedError

from ._fx import value

_Read = tuple[str, tuple[int, ...]] | None


def _sizes_of(given: Any) -> Iterator[tuple[Any, _Read]]:
    """Each with the method that reads it."""
    if not isinstance(given, torch.Tensor):
        yield given, None
    elif given.layout == torch.strided and not given.is_nested:
        for method in ("size", "stride"):
            for dim, size in enumerate(getattr(given, method)()):
                yield size, (method, (dim,))
        yield given.storage_offset(), ("storage_offset", ())


class Sizes:
    """`arguments` has the node in `graph` for each placeholder of the captured graph."""

    def __init__(self, graph: Graph, arguments: Mapping[Node, Node]) -> None:
        self._graph = graph
        self._last_argument = next(reversed([*arguments.values()]), None)
        self._sources: dict[sympy.Expr, tuple[Node, _Read]] = {}
        for node, argument in arguments.items():
            for size, read in _sizes_of(value(node)):
                expr = size.node.expr if isinstance(size, torch.SymInt) else None
                if expr is not None and (read is None or expr not in self._sources):
                    self._sources[expr] = argument, read
        self._symbols: dict[sympy.Symbol, Node] = {}

    def of(self, exprs: Sequence[sympy.Expr]) -> Node:
        """Adds a node that gives a tuple of their values."""
        symbols = sorted({symbol for expr in exprs for symbol in expr.free_symbols}, key=str)
        return self._graph.call_function(_function(symbols, exprs), tuple(map(self._one, symbols)))

    def _one(self, symbol: sympy.Symbol) -> Node:
        """It is read at the start, so that it keeps no tensor alive."""
        if symbol not in self._symbols:
            # PyTorch may have learned that a size is, say, twice another symbol.
            lines = (e for e in self._sources if e.free_symbols == {symbol} and _slope(e, symbol))
            expr = symbol if symbol in self._sources else next(lines, None)
            if expr is None:
                raise UnsupportedError(f"no input tells the size {symbol}")
            node, read = self._sources[expr]
            with self._graph.inserting_before(self._last_argument and self._last_argument.next):
                if read:
                    node = self._graph.call_method(read[0], (node, *read[1]))
                if expr != symbol:
                    node = self._graph.call_function(
                        operator.sub, (node, int(expr.subs(symbol, 0)))
                    )
                    node = self._graph.call_function(
                        operator.floordiv, (node, _slope(expr, symbol))
                    )
            self._symbols[symbol] = node
        return self._symbols[symbol]


def _slope(expr: sympy.Expr, symbol: sympy.Symbol) -> int:
    """0 unless it is a line."""
    line = expr.as_poly(symbol)
    return int(line.LC()) if line is not None and line.degree() == 1 else 0


def _function(symbols: Sequence[sympy.Symbol], exprs: Sequence[sympy.Expr]) -> Callable[..., Any]:
    # The text is PyTorch's own names and numbers, as in its guards.
    values = "".join(f"{PythonPrinter().doprint(expr)}, " for expr in exprs)
    scope: dict[str, Any] = {"math": math, "torch": torch, "__name__": __name__}
    exec(f"def sizes({', '.join(map(str, symbols))}): return ({values})", scope)
    return scope["sizes"]
