"""Fake tensors and SymInts for graphopt's types and sizes, and back.

graphopt passes a symbolic size as an integer far above any real size.
"""

import contextlib
import copy
import functools
import math
import operator
import textwrap
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._mode_utils import no_dispatch
from torch.utils._sympy.functions import Max

from graphopt import _core
from graphopt._errors import UnsupportedError
from graphopt._torch.arrays import dtype_name

Type = tuple[str, tuple[int, ...]]
UNBOUNDED = 2**63 - 1
_ADD, _MUL = 0, 1
# All three in the order of SizeOp.
_OPERATIONS = (
    operator.add,
    operator.mul,
    operator.floordiv,
    operator.mod,
    torch.sym_min,
    torch.sym_max,
)
_COMPARISONS = (operator.eq, operator.lt)
# Of a size and a float. The result is rounded down.
_SCALINGS = (operator.mul, operator.truediv)


def size_operation(kind: int) -> Callable[[Any, Any], Any]:
    if kind >= len(_OPERATIONS):
        raise UnsupportedError("a size depends on a comparison")
    return _OPERATIONS[kind]


def size_scaling(kind: int) -> Callable[[Any, float], Any]:
    return _SCALINGS[kind - len(_OPERATIONS) - len(_COMPARISONS)]


class Layout(NamedTuple):
    """What the importer is told of a tensor."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    device: str = ""


def default_dtype() -> str:
    return str(torch.get_default_dtype()).removeprefix("torch.")


@functools.cache
def _known_name(dtype: torch.dtype) -> str:
    if not _core.is_dtype(dtype_name(dtype)):
        raise UnsupportedError(f"the dtype {dtype} is not supported")
    return dtype_name(dtype)


def device_of(tensor: Any) -> torch.device:
    """A fake tensor's `device` goes through the dispatcher."""
    return tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    times = functools.partial(_core.combine_sizes, _MUL)
    return tuple(functools.reduce(times, shape[dim + 1 :], 1) for dim in range(len(shape)))


class Symbol(NamedTuple):
    name: str
    least: int
    most: int
    example: int


def symbols_in(sizes: Iterable[int]) -> dict[int, Symbol]:
    found: dict[int, Symbol] = {}
    for size in filter(_core.is_symbolic, sizes):
        parts = _core.size_parts(size)
        if isinstance(parts[0], str):
            found[size] = Symbol(*parts)
        else:
            found |= symbols_in(part for part in parts[1:] if isinstance(part, int))
    return found


_of_thread = threading.local()


def static_mode() -> FakeTensorMode:
    """For tensors without symbolic sizes. A new mode takes longer than a small trace."""
    if not hasattr(_of_thread, "mode"):
        _of_thread.mode = FakeTensorMode(allow_non_fake_inputs=True)
    return _of_thread.mode


def static_tensor(
    mode: FakeTensorMode, dtype: torch.dtype, shape: Any, strides: Any, device: Any
) -> torch.Tensor:
    with no_dispatch():
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return FakeTensor(mode, meta, torch.device(device))


class Fakes:
    """A fake mode whose symbols stand for graphopt's.

    Without `mode` it makes its own, in which no symbol is below `least`. A symbol in `fixed` is
    that number. With `every_size`, there are also symbols for what graphopt's sizes cannot express.
    No shape need tell their values, so whoever runs the graph passes those of `symbols`.
    """

    def __init__(
        self,
        device: torch.device,
        mode: FakeTensorMode | None = None,
        least: int = 0,
        fixed: dict[int, int] | None = None,
    ) -> None:
        self.device = device
        self.mode = mode or FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        self.held = _core.Symbols()
        self._own = mode is None
        self._least = least
        self._env: Any = self.mode.shape_env
        self._ints: dict[int, Any] = dict(fixed or {})
        self._sizes: dict[Any, int] = {}
        self._converted: dict[Any, int] = {}
        self._meanings: dict[str, sympy.Expr] = {}
        self.every_size = False

    def with_numbers(self, fixed: dict[int, int]) -> "Fakes":
        """The same, but that it reads some symbols as numbers."""
        other = copy.copy(self)
        other._sizes = {symbol: fixed.get(size, size) for symbol, size in self._sizes.items()}
        other._converted = {}
        return other

    def symbols(self) -> dict[str, sympy.Expr]:
        """What each of graphopt's symbols is in PyTorch's."""
        return dict(self._meanings)

    def guarded(self) -> str:
        """A condition on its own symbols that code has relied on, or an empty string."""
        return str(self._env.guards[0].expr) if self._own and self._env.guards else ""

    def assume_guards_of(self, other: "Fakes", may_guard: bool) -> bool:
        """Whether what code relied on there holds here too. With `may_guard` it is made to."""
        env = self._env
        for guard in other._env.guards if other._own else ():
            own = {s: self.integer(size).node.expr for s, size in other._sizes.items()}
            condition = guard.expr.xreplace(own)
            # PyTorch drops the guards of a backward graph.
            if may_guard and not (env.frozen or env._suppress_guards_tls()):
                holds = env.evaluate_expr(condition)
            else:
                holds = env._maybe_evaluate_static(condition)
            if not holds:
                return False
        return True

    def tensor(
        self,
        dtype: str,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
        device: str = "",
    ) -> torch.Tensor:
        sizes = [*map(self.integer, shape)]
        steps = [*map(self.integer, row_major(shape) if strides is None else strides)]
        options = {"dtype": getattr(torch, dtype), "device": device or self.device}
        if self._env is None and not offset:
            return static_tensor(self.mode, options["dtype"], sizes, steps, options["device"])
        guardless = self._env.suppress_guards() if self._env else contextlib.nullcontext()
        with self.mode, guardless:
            if not offset:
                return torch.empty_strided(sizes, steps, **options)
            start = self.integer(offset)
            end = start + 1 + sum(size * step for size, step in zip(sizes, steps, strict=True))
            return torch.empty(end, **options).as_strided(sizes, steps, start).detach()

    def integer(self, size: int) -> Any:
        """An int or a SymInt."""
        if not _core.is_symbolic(size):
            return size
        if size not in self._ints:
            kind, *parts = _core.size_parts(size)
            if isinstance(kind, str):
                self._ints[size] = self._new_symbol(size, Symbol(kind, *parts))
            elif isinstance(parts[1], float):
                self._ints[size] = math.floor(size_scaling(kind)(self.integer(parts[0]), parts[1]))
            elif kind < len(_OPERATIONS):
                self._ints[size] = size_operation(kind)(*map(self.integer, parts))
            else:
                holds = _COMPARISONS[kind - len(_OPERATIONS)](*map(self.integer, parts))
                self._ints[size] = torch.sym_ite(holds, 1, 0)
        return self._ints[size]

    def bind(self, size: int, integer: torch.SymInt) -> None:
        """Says what stands for one of graphopt's symbols."""
        self._ints[size] = integer

    def _new_symbol(self, size: int, symbol: Symbol) -> Any:
        self.held.size(*symbol)
        least = max(symbol.least, self._least)
        if least >= symbol.most:
            return symbol.most
        hint = max(symbol.example, least)
        source = ConstantSource(f"size{len(self._sizes)}")
        made = self._env.create_symbol(
            hint, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=least < 2
        )
        most = self._env.var_to_range[made].upper if symbol.most == UNBOUNDED else symbol.most
        self._env.constrain_symbol_range(made, least, most)
        self._sizes[made] = size
        return self._env.create_symintnode(made, hint=hint, source=source)

    def type_of(self, value: object) -> Type:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
            raise UnsupportedError("it is not a dense tensor")
        return _known_name(value.dtype), self._all(value.shape)

    def layout_of(self, tensor: Any) -> Layout:
        dtype, shape = self.type_of(tensor)
        strides, offset = self._all(tensor.stride()), tensor.storage_offset()
        return Layout(dtype, shape, strides, self.size(offset), str(device_of(tensor)))

    def _all(self, sizes: Sequence[Any]) -> tuple[int, ...]:
        return tuple([size if type(size) is int else self.size(size) for size in sizes])

    def strides_of(self, tensor: Any) -> tuple[int, ...]:
        """Those that make no difference are row-major, so that equal layouts compare equal."""
        layout = self.layout_of(tensor)
        dims = zip(layout.shape, layout.strides, row_major(layout.shape), strict=True)
        return tuple(usual if size == 1 or 0 in layout.shape else own for size, own, usual in dims)

    def size(self, value: Any) -> int:
        """A SymBool is 1 or 0."""
        symbolic = isinstance(value, torch.SymInt | torch.SymBool)
        return self._size_of(value.node.expr) if symbolic else int(value)

    def _size_of(self, expr: Any) -> int:
        if expr.is_Integer:
            return int(expr)
        known = self._sizes if expr.is_Symbol else self._converted
        if expr not in known:
            known[expr] = self._adopt(str(expr), expr) if expr.is_Symbol else self._convert(expr)
        return known[expr]

    def _convert(self, expr: Any) -> int:
        symbols = {str(s): self._size_of(s) for s in sorted(expr.free_symbols, key=str)}
        try:
            return _core.parse_size(sympy.srepr(expr), symbols)
        except UnsupportedError as error:
            if not self.every_size or not isinstance(expr, sympy.Expr):
                shown = textwrap.shorten(str(expr), 200, placeholder=" ...")
                raise UnsupportedError(f"the size {shown} is not supported: {error}") from None
        return self._adopt(f"derived{len(self._meanings)}", expr)

    def _adopt(self, name: str, expr: Any) -> int:
        hints = {symbol: self._env.backed_var_to_val.get(symbol) for symbol in expr.free_symbols}
        if any(hint is None or not hint.is_Integer for hint in hints.values()):
            raise UnsupportedError(f"{expr} is not the size of an input")
        hint, span = int(expr.xreplace(hints)), self._env.bound_sympy(expr)
        if span.lower >= 0:
            return self._add_symbol(name, expr, span.lower, span.upper, hint)
        if not self.every_size:
            raise UnsupportedError(f"{expr} may be negative")
        above = self._add_symbol(f"{name}_above", Max(expr, 0), 0, span.upper, hint)
        below = self._add_symbol(f"{name}_below", Max(-expr, 0), 0, -span.lower, -hint)
        size = _core.combine_sizes(_ADD, above, _core.combine_sizes(_MUL, below, -1))
        self._ints[size] = self._env.create_symintnode(expr, hint=hint)
        return size

    def _add_symbol(self, name: str, expr: Any, least: Any, most: Any, hint: int) -> int:
        if max(hint, least) > UNBOUNDED:
            raise UnsupportedError(f"{expr} is too large")
        most, hint = int(max(0, min(most, UNBOUNDED))), max(hint, 0)
        size = self.held.size(name, int(least), most, hint)
        self._ints[size] = self._env.create_symintnode(expr, hint=hint)
        self._meanings[name] = expr
        return size
