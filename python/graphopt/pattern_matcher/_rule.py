"""One registered replacement.

Candidates are found by the loose patterns of a few traces. Python code may branch on shapes and
dtypes and compute constants from them, so the trace for a candidate's own types decides. Each
trace is made once, and only when it is needed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.utils import _pytree as pytree

from graphopt import _core
from graphopt._errors import Error, InvalidError, UnsupportedError
from graphopt._fx import functionalized, memory
from graphopt._fx.fakes import Fakes, static_mode, symbols_in
from graphopt._fx.regions import region_of
from graphopt.pattern_matcher._definition import Definition
from graphopt.pattern_matcher._pattern import Pattern, write_pattern
from graphopt.pattern_matcher._sieve import Sieve, sieve_of
from graphopt.pattern_matcher._tracing import (
    INDUCTOR,
    Dialect,
    Form,
    Size,
    TensorType,
    Trace,
    trace,
)

Leaves = tuple[Any, ...]
Side = Literal["search_fn", "replace_fn"]
# The kind of an argument of a node, and what that holds.
Bound = tuple[str, Any]
_NARROW = ("float16", "bfloat16")
# Symbols that may be 0 or 1 need a trace for each such case.
_MAX_SMALL_CASES = 81


def _variations(leaves: Leaves, dtypes: Collection[str] | None) -> Iterator[Leaves]:
    """The example, and the float widths and ranks at which a trace most often has other nodes.

    With `dtypes`, only the widths that a graph has.
    """
    tensors = [leaf for leaf in leaves if isinstance(leaf, TensorType)]
    narrow = any(tensor.dtype in _NARROW for tensor in tensors)
    others = dict.fromkeys(_NARROW, "float32") if narrow else {"float32": "bfloat16"}
    wanted = dtypes is None or any(
        d in dtypes for d in (("float32", "float64") if narrow else _NARROW)
    )
    first = tensors[0].shape
    shapes = first, first[-2:] if len(first) > 2 else (3, *first)

    def changed(leaf: Any, shape: tuple[int, ...], widths: Mapping[str, str]) -> Any:
        if not isinstance(leaf, TensorType):
            return leaf
        if leaf.shape == first and shape != first and (leaf is tensors[0] or together):
            leaf = dataclasses.replace(leaf, shape=shape, strides=None)
        return dataclasses.replace(leaf, dtype=widths.get(leaf.dtype, leaf.dtype))

    # A residual changes its rank with the first tensor, and a square weight does not.
    together = len(first) != 2 or first[0] != first[1]
    for shape, widths in itertools.product(shapes, ({}, others) if wanted else ({},)):
        yield tuple(changed(leaf, shape, widths) for leaf in leaves)


def _is_symbolic(leaf: Any) -> bool:
    if isinstance(leaf, TensorType):
        return any(map(_core.is_symbolic, (*leaf.shape, *(leaf.strides or ()), leaf.offset)))
    return isinstance(leaf, Size)


class Rule:
    """A position is one of the flattened arguments, which any tangents follow."""

    def __init__(self, name: str, definition: Definition) -> None:
        self.name = name
        self.definition = definition
        self.dialect = (*definition.dialects, INDUCTOR)[0]
        paths, self._structure = pytree.tree_flatten_with_path(dict(definition.examples))
        self.example: Leaves = tuple(leaf for _, leaf in paths)
        self.labels = {i: path[0].key for i, (path, _) in enumerate(paths)}
        self._traces: dict[object, tuple[Trace | Exception, Fakes]] = {}
        self._patterns: dict[object, Pattern | None] = {}
        self._sieves: dict[Dialect, Sieve | None] = {}
        self.picks: list[int] = []  # the results of a trace that are the roots
        self._scalars = {
            i: x for i, x in enumerate(self.example) if self.labels[i] in definition.scalars
        }
        if not any(isinstance(leaf, TensorType) for leaf in self.example):
            raise InvalidError(f"{name}: example_inputs must hold a tensor")

    def validate(self, registry: _core.Registry) -> None:
        """Raises if the pattern could not be found in its own example, or join `registry`."""
        try:
            self._pick(self._on_example("search_fn"))
            pattern = self._pattern(self.example, self.dialect, "literal", self._scalars)
            for schema in pattern.schemas:
                registry = _core.with_op(registry, schema)
            _core.with_traced_rule(
                registry, self.name, "exact", pattern.text, bool, lambda _: ([], "")
            )
        except Error as error:
            raise type(error)(f"{self.name}: search_fn: {error}") from error

    def _on_example(self, side: Side, leaves: Leaves = ()) -> Trace:
        return self.traced(side, leaves or self.example, self.dialect, self.definition.device)

    def _pick(self, searched: Trace) -> None:
        """The roots are the new tensors that it returns, and the arguments that both write."""
        returned = len(searched.results) - len(searched.inputs)
        written = self.written("replace_fn") if any(self.written("search_fn")) else []
        for i, node in enumerate(searched.results):
            is_new = (
                node is not None and node.op != "placeholder" and node not in searched.results[:i]
            )
            if is_new and (i < returned or written[i - returned]):
                self.picks.append(i)
        if not self.picks:
            raise UnsupportedError("it gives nothing but its arguments")
        self._traces = {key: held for key, held in self._traces.items() if held[0] is searched}
        searched.keep(self.picks)

    @functools.cached_property
    def variables(self) -> dict[int, Any]:
        """The examples of the numbers and strings that the replacement is made with."""

        def matters(position: int, leaf: Any) -> bool:
            other = [*self.example]
            other[position] = leaf + ("_" if isinstance(leaf, str) else abs(leaf) + 1)
            texts = []
            for leaves in self.example, (*other,):
                try:
                    texts.append(
                        [n.format_node() for n in self._on_example("replace_fn", leaves).nodes]
                    )
                except Exception as error:  # It may look at the value, or be for other types.
                    texts.append([repr(error)])
            return texts[0] != texts[1]

        plain = {i: x for i, x in enumerate(self.example) if type(x) in (int, float, str)}
        return self._scalars | {
            i: x for i, x in plain.items() if i not in self._scalars and matters(i, x)
        }

    def arguments(self, leaves: Sequence[Any]) -> dict[str, Any]:
        """By parameter."""
        return pytree.tree_unflatten([*leaves[: len(self.example)]], self._structure)

    def searched(self, dialect: Dialect) -> Trace | None:
        """On the example. None if it cannot be traced in this dialect."""
        try:
            return self.traced("search_fn", self.example, dialect, self.definition.device)
        except Exception:
            return None

    def sieve(self, dialect: Dialect) -> Sieve | None:
        if dialect not in self._sieves:
            searched = self.searched(dialect)
            self._sieves[dialect] = sieve_of(searched.nodes) if searched else None
        return self._sieves[dialect]

    def patterns(
        self, dialect: Dialect, form: Form, dtypes: Collection[str] | None = None
    ) -> list[Pattern]:
        found = []
        for leaves in _variations(self.example, dtypes):
            key = repr(leaves), dialect, form
            if key not in self._patterns:
                try:
                    self._patterns[key] = self._pattern(leaves, dialect, form, self.variables)
                except Exception:  # The function need not take the types that we made up.
                    self._patterns[key] = None
            found.append(self._patterns[key])
        return [pattern for pattern in dict.fromkeys(found) if pattern]

    def _pattern(
        self, leaves: Leaves, dialect: Dialect, form: Form, variables: Mapping[int, Any]
    ) -> Pattern:
        searched = self.traced("search_fn", leaves, dialect, self.definition.device)
        if searched.unknown:
            raise UnsupportedError(searched.unknown[0])
        tensors = [i for i, leaf in enumerate(leaves) if isinstance(leaf, TensorType)]
        tensors += range(len(leaves), len(leaves) + len(searched.inputs) - len(tensors))
        pattern = write_pattern(searched.draft(form), tensors, variables, searched.schemas)
        for position in sorted({*tensors, *self._scalars} - dict(pattern.names).keys()):
            label = self.labels.get(position, "a tangent")
            raise UnsupportedError(f"no op takes '{label}', so no match could bind it")
        return pattern

    def bindings(
        self, pattern: Pattern, bound: Callable[[str], Bound]
    ) -> Iterator[tuple[Bound, ...]]:
        """Each way to read the arguments off a match. What is not bound has the kind "fixed"."""
        choices = {position: [("fixed", leaf)] for position, leaf in enumerate(self.example)}
        for position, names in pattern.names:
            leaf = self.example[position] if position < len(self.example) else None
            if position in self.variables:
                kinds = ["str"] if isinstance(leaf, str) else ["int", "float"]
            else:
                kinds = ["value", "int", "float"] if leaf and not leaf.shape else ["value"]
            # By text, since 1 and 1.0 are equal.
            found = {repr(held): held for held in map(bound, names) if held[0] in kinds}
            is_plain = position in self.variables and position not in self._scalars
            choices[position] = [*found.values(), *(choices[position] if is_plain else ())]
        return itertools.product(*(choices[position] for position in sorted(choices)))

    def leaves(self, binding: Sequence[Bound], types: Mapping[int, TensorType]) -> Leaves:
        """`types` has those of the tensors, by position."""

        def leaf(position: int, kind: str, held: Any) -> Any:
            if kind != "value":
                return Size(held) if kind == "int" and _core.is_symbolic(held) else held
            needs_grad = position < len(self.example) and self.example[position].requires_grad
            return (
                dataclasses.replace(types[position], requires_grad=True)
                if needs_grad
                else types[position]
            )

        return tuple(leaf(position, *bound) for position, bound in enumerate(binding))

    def written(self, side: Side) -> list[bool]:
        """For each tensor of the example."""
        traced = self._on_example(side)
        return [node is not None for node in traced.results[-len(traced.inputs) :]]

    def copies(self, position: int) -> bool:
        """Whether search_fn copies this argument of its example, as `contiguous` may."""
        if position >= len(self.example):
            return False
        index = sum(isinstance(leaf, TensorType) for leaf in self.example[:position])
        tensor = self._on_example("search_fn").inputs[index]
        return any(r.target is torch.ops.aten.clone.default for r in memory.readers_of(tensor))

    def traced(
        self,
        side: Side,
        leaves: Leaves,
        dialect: Dialect,
        device: torch.device,
        fixed: Mapping[int, int] | None = None,
    ) -> Trace:
        # By text, since 1, 1.0 and True are equal, and so are the two zeros.
        key = side, repr(leaves), dialect, device, repr(fixed)
        if key not in self._traces:
            function = getattr(self.definition, side)

            def call(args: list[Any]) -> Any:
                return function(*self.arguments(args).values())

            mode = None if any(map(_is_symbolic, leaves)) else static_mode()
            # They hold the symbols in the key.
            fakes = Fakes(device, mode, least=2, fixed=dict(fixed or {}))
            try:
                traced = trace(
                    call, leaves, dialect, fakes, len(self.example) * self.definition.joint
                )
                traced.keep(self.picks)
                self._traces[key] = traced, fakes
            except Exception as error:
                self._traces[key] = error, fakes
        result = self._traces[key][0]
        if isinstance(result, Exception):
            raise result
        return result

    def sound_trace(
        self, side: Side, leaves: Leaves, dialect: Dialect, device: torch.device
    ) -> Trace:
        """A trace that is right throughout the symbols' ranges, as far as its fakes' guards hold.

        PyTorch traces a symbol as if it were at least 2, so each case below is traced by itself.
        """
        general = self.traced(side, leaves, dialect, device)
        sizes = [size for leaf in leaves if isinstance(leaf, TensorType) for size in leaf.shape]
        sizes += [leaf.size for leaf in leaves if isinstance(leaf, Size)]
        choices = [
            [None, *((size, small) for small in range(symbol.least, min(symbol.most + 1, 2)))]
            for size, symbol in symbols_in(sizes).items()
        ]
        cases = list(itertools.islice(itertools.product(*choices), 1, _MAX_SMALL_CASES + 1))
        if len(cases) == _MAX_SMALL_CASES:
            raise UnsupportedError("too many of the sizes may be 0 or 1")
        for case in cases:
            fixed = dict(filter(None, case))
            # Where the pattern's ops refuse a size, as max does 0, there is no result to keep.
            if self._refuses(leaves, dialect, device, fixed):
                continue
            small = self.traced(side, leaves, dialect, device, fixed)
            if small.fakes.guarded() or not all(small.draft("canonical").agrees(general.at(fixed))):
                raise UnsupportedError("it computes something else where a size is 0 or 1")
        return general

    def _refuses(
        self, leaves: Leaves, dialect: Dialect, device: torch.device, fixed: dict[int, int]
    ) -> bool:
        try:
            self.traced("search_fn", leaves, dialect, device).at(fixed)
        except Error:
            return True
        return False

    def replacement(self, leaves: Leaves, dialect: Dialect, searched: Trace) -> Trace:
        new = self.sound_trace("replace_fn", leaves, dialect, searched.fakes.device)
        _check_types(new, searched)
        for kernel in filter(None, map(functionalized.read, new.nodes)):
            if any(
                region_of(kernel.bases[w.base], w.window).may_repeat() for w in kernel.written()
            ):
                raise UnsupportedError(f"{kernel.op} would write a tensor whose elements overlap")
        return new


def _check_types(new: Trace, old: Trace) -> None:
    if len(new.results) != len(old.results):
        counts = [len(side.results) - len(side.inputs) for side in (new, old)]
        raise InvalidError(f"it gives {counts[0]} tensors in place of {counts[1]}")
    if new.output_types() != old.output_types():
        found, wanted = (
            ", ".join(map(draft.type_text, draft.outputs()))
            for draft in (new.draft("written"), old.draft("written"))
        )
        raise InvalidError(f"it gives ({found}) in place of ({wanted})")
