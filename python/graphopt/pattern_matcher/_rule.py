"""One registered replacement.

C++ finds candidates by the loose patterns of a few traces. Python code may branch on shapes and
dtypes and compute constants from them, so the trace for a candidate's own types decides. Each
trace is made once.
"""

import contextlib
import dataclasses
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from graphopt import _core
from graphopt._errors import Error, InvalidError, UnsupportedError
from graphopt._fx.fakes import Fakes, symbols_in
from graphopt._torch.arrays import dtype_name
from graphopt.pattern_matcher._host import Host
from graphopt.pattern_matcher._match import Match
from graphopt.pattern_matcher._pattern import Pattern, root_name, scalar_name, write_pattern
from graphopt.pattern_matcher._sharing import Numbering, escaping
from graphopt.pattern_matcher._tracing import ATEN, EXPORT, Dialect, TensorType, Trace, trace

logger = logging.getLogger("graphopt")
Leaves = tuple[Any, ...]
_NARROW = ("float16", "bfloat16")
# Symbols that may be 0 or 1 need a trace for each such case.
_MAX_SMALL_CASES = 81


@dataclasses.dataclass(frozen=True)
class Definition:
    """What register_replacement was given."""

    search_fn: Callable[..., Any]
    replace_fn: Callable[..., Any]
    extra_check: Callable[[Match], object] | None
    # By parameter, with a TensorType for each tensor.
    examples: Mapping[str, Any]
    device: torch.device
    scalars: tuple[str, ...]
    exclusive: tuple[str, ...]
    dialects: tuple[Dialect, ...]
    numerics: str
    shared: bool


def bind_examples(
    search_fn: Callable[..., Any], inputs: Sequence[Any], scalars: Mapping[str, float]
) -> dict[str, Any]:
    params = inspect.signature(search_fn).parameters.values()
    # Those that functools.partial has set are keyword-only.
    names = [p.name for p in params if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    for name in scalars.keys() - set(names):
        raise InvalidError(f"scalar_workaround: search_fn has no parameter '{name}'")
    wanted = [name for name in names if name not in scalars]
    if len(inputs) < len(wanted):
        raise InvalidError(f"example_inputs: expected {wanted}, found {len(inputs)} inputs")
    if any(p.kind == p.VAR_POSITIONAL for p in params):
        raise UnsupportedError("search_fn must name each parameter, and cannot take *args")
    given = dict(zip(wanted, inputs, strict=False)) | dict(scalars)

    def type_of(tensor: torch.Tensor) -> TensorType:
        return TensorType(dtype_name(tensor.dtype), tuple(map(int, tensor.shape)))

    return {name: pytree.tree_map_only(torch.Tensor, type_of, given[name]) for name in names}


def _variations(leaves: Leaves) -> Iterator[Leaves]:
    """The example, and the float widths and ranks at which a trace most often has other nodes."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, TensorType)]
    narrow = any(tensor.dtype in _NARROW for tensor in tensors)
    others = dict.fromkeys(_NARROW, "float32") if narrow else {"float32": "bfloat16"}
    first = tensors[0].shape
    for shape, dtypes in itertools.product(
        (first, first[-2:] if len(first) > 2 else (3, *first)), ({}, others)
    ):
        yield tuple(
            TensorType(
                dtypes.get(leaf.dtype, leaf.dtype), shape if leaf is tensors[0] else leaf.shape
            )
            if isinstance(leaf, TensorType)
            else leaf
            for leaf in leaves
        )


class Rule:
    def __init__(self, name: str, definition: Definition) -> None:
        self.name = name
        self.definition = definition
        paths, self._structure = pytree.tree_flatten_with_path(dict(definition.examples))
        self._example: Leaves = tuple(leaf for _, leaf in paths)
        self._labels = {i: path[0].key for i, (path, _) in enumerate(paths)}
        self._tensors = [i for i, leaf in enumerate(self._example) if isinstance(leaf, TensorType)]
        self._scalars = {
            i: self._example[i] for i, label in self._labels.items() if label in definition.scalars
        }
        self._traces: dict[object, Trace | Exception] = {}
        self._patterns: dict[tuple[Dialect, ...], dict[Pattern, list[Dialect]]] = {}

    def validate(self, registry: _core.Registry) -> None:
        """Raises if the rule could not fire on its own example, or join `registry`."""
        if not self._tensors:
            raise InvalidError(f"{self.name}: example_inputs must hold a tensor")
        device = self.definition.device
        side = "search_fn"
        try:
            searched = self._traced("search_fn", self._example, ATEN, device)
            whole = EXPORT if searched.unknown else ATEN
            pattern = self._pattern(self._example, whole)
            self._add(registry, pattern, [], Host())
            side = "replace_fn"
            _check_types(self._traced("replace_fn", self._example, ATEN, device), searched)
        except Error as error:
            raise type(error)(f"{self.name}: {side}: {error}") from error

    def install(self, registry: _core.Registry, host: Host) -> _core.Registry:
        dialects = self.definition.dialects + host.dialects
        if dialects not in self._patterns:
            self._patterns[dialects] = self._find_patterns(dialects, host.dialects[0])
        for pattern, spoken in self._patterns[dialects].items():
            registry = self._add(registry, pattern, spoken, host)
        return registry

    def _find_patterns(
        self, dialects: Sequence[Dialect], native: Dialect
    ) -> dict[Pattern, list[Dialect]]:
        patterns: dict[Pattern, list[Dialect]] = {}
        for dialect, leaves in itertools.product(dialects, _variations(self._example)):
            try:
                pattern = self._pattern(leaves, dialect)
                self._add(_core.empty_registry(), pattern, [], Host())
            except Exception as error:  # The function need not take the types that we made up.
                if dialect == native and leaves == self._example:
                    logger.warning("%s may not match once ops are decomposed: %s", self.name, error)
                continue
            if dialect not in patterns.setdefault(pattern, []):
                patterns[pattern].append(dialect)
        return patterns

    def _pattern(self, leaves: Leaves, dialect: Dialect) -> Pattern:
        searched = self._traced("search_fn", leaves, dialect, self.definition.device)
        if searched.unknown:
            raise UnsupportedError(searched.unknown[0])
        return write_pattern(searched.canonical, self._scalars, self._labels, self._tensors)

    def _add(
        self, registry: _core.Registry, pattern: Pattern, dialects: list[Dialect], host: Host
    ) -> _core.Registry:
        def check(view: _core.LiveMatch) -> bool:
            return self._check(view, pattern, dialects, host)

        def build(view: _core.LiveMatch) -> tuple[list[int], str]:
            return self._build(view, pattern, dialects, host)

        numerics = self.definition.numerics
        return _core.with_traced_rule(registry, self.name, numerics, pattern.text, check, build)

    def _traced(
        self,
        side: str,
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
                return function(*pytree.tree_unflatten(args, self._structure).values())

            try:
                fakes = Fakes(device, least=2, fixed=dict(fixed or {}))
                self._traces[key] = trace(call, leaves, dialect, fakes)
            except Exception as error:
                self._traces[key] = error
        traced = self._traces[key]
        if isinstance(traced, Exception):
            raise traced
        return traced

    def _sound_trace(
        self, side: str, leaves: Leaves, dialect: Dialect, device: torch.device
    ) -> Trace:
        """A trace that is right throughout the symbols' ranges.

        PyTorch traces a symbol as if it were at least 2, so each case below is traced by itself.
        """
        general = self._traced(side, leaves, dialect, device)
        sizes = [size for leaf in leaves if isinstance(leaf, TensorType) for size in leaf.shape]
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
            small = self._traced(side, leaves, dialect, device, fixed)
            if not all(small.canonical.agrees(general.at(fixed))):
                raise UnsupportedError("it computes something else where a size is 0 or 1")
        return general

    def _refuses(
        self, leaves: Leaves, dialect: Dialect, device: torch.device, fixed: dict[int, int]
    ) -> bool:
        try:
            self._traced("search_fn", leaves, dialect, device).at(fixed)
        except Error:
            return True
        return False

    def _confirm(
        self, view: _core.LiveMatch, pattern: Pattern, dialects: Sequence[Dialect], host: Host
    ) -> tuple[list[Any], Leaves, list[int]] | None:
        """What the match binds by position, with values for tensors; their types; the roots."""
        roots = [view.bound(root_name(i))[2] for i in range(pattern.roots)]
        for root in roots:
            if view.origin(view.producer(root) or 0)[1] == self.name:
                view.explain("the rule made this node itself")
                return None
        choices: list[list[tuple[str, Any]]] = [[("fixed", leaf)] for leaf in self._example]
        for position, names in zip(self._tensors, pattern.names, strict=True):
            bound = [view.bound(name)[1:] for name in names]
            choices[position] = list(dict.fromkeys(b for b in bound if b[0] == "value"))
        for position in self._scalars:
            choices[position] = [view.bound(scalar_name(position))[1:]]
        reason = "it has a number where search_fn takes a tensor"
        for bound, dialect in itertools.product(itertools.product(*choices), dialects):
            if any(kind == "int" and _core.is_symbolic(held) for kind, held in bound):
                reason = "a number of scalar_workaround is a symbolic size"
                continue
            leaves = tuple(TensorType(*view.type(x)) if kind == "value" else x for kind, x in bound)
            values = [held for kind, held in bound if kind == "value"]
            try:
                searched = self._sound_trace("search_fn", leaves, dialect, host.device(view))
            except Exception as error:  # These are not types that the function is for.
                reason = f"search_fn fails on these inputs: {error}"
                continue
            if searched.canonical.computes(view, values, roots):
                return [held for _, held in bound], leaves, roots
            reason = "search_fn has other ops or constants for inputs of these types"
        view.explain(reason)
        return None

    def _check(
        self, view: _core.LiveMatch, pattern: Pattern, dialects: Sequence[Dialect], host: Host
    ) -> bool:
        confirmed = self._confirm(view, pattern, dialects, host)
        if confirmed is None:
            return False
        bound, leaves, roots = confirmed
        values = [bound[position] for position in self._tensors]
        if wasted := self._wasted(view, values, leaves, roots, host):
            view.explain(f"{view.name(wasted[0])} has another user, and the rule is not shared")
            return False
        match = Match(view, host, values, roots)
        nodes = [
            match._node(held) if isinstance(leaf, TensorType) else held
            for held, leaf in zip(bound, leaves, strict=True)
        ]
        for position in self._tensors:
            label = self._labels[position]
            if label in self.definition.exclusive and len(set(view.users(bound[position]))) > 1:
                view.explain(f"{label} is in exclusive_arg_names, and has several users")
                return False
        match.kwargs = pytree.tree_unflatten(nodes, self._structure)
        view.explain("extra_check is false")
        passed = self.definition.extra_check is None or bool(self.definition.extra_check(match))
        if guard := match._guarded():
            view.explain(f"extra_check relies on {guard}, which does not hold at every size")
            return False
        return passed

    def _wasted(
        self, view: _core.LiveMatch, values: list[int], leaves: Leaves, roots: list[int], host: Host
    ) -> list[int]:
        """The inner values that would stay for other users, though the replacement has no need."""
        staying = [] if self.definition.shared else escaping(view, roots)
        if not staying:
            return []
        try:
            new = self._both_sides(leaves, host.written, host.device(view))[0].canonical
        except Exception:
            return staying
        numbering = Numbering()
        needed = set(numbering.number(new, new.inputs(), new.nodes()).values())
        found = numbering.number(view, values, view.matched())
        return [value for value in staying if found[value] not in needed]

    def _both_sides(
        self, leaves: Leaves, dialects: Sequence[Dialect], device: torch.device
    ) -> tuple[Trace, Trace]:
        """The replacement and the pattern, in the first dialect whose ops graphopt knows."""
        if len(dialects) > 1:
            with contextlib.suppress(Exception):
                new, old = self._both_sides(leaves, dialects[:1], device)
                if not new.unknown:
                    return new, old
            return self._both_sides(leaves, dialects[1:], device)
        new = self._sound_trace("replace_fn", leaves, dialects[0], device)
        old = self._traced("search_fn", leaves, dialects[0], device)
        _check_types(new, old)
        return new, old

    def _build(
        self, view: _core.LiveMatch, pattern: Pattern, dialects: Sequence[Dialect], host: Host
    ) -> tuple[list[int], str]:
        confirmed = self._confirm(view, pattern, dialects, host)
        assert confirmed is not None, "the check has passed"
        bound, leaves, roots = confirmed
        values = [bound[position] for position in self._tensors]
        try:
            new, old = self._both_sides(leaves, host.written, host.device(view))
        except Exception as error:
            return [], f"replace_fn fails on these inputs: {error}"
        graph, kept = new.canonical, new.canonical.agrees(old.canonical)
        # Where canonicalizing would give the pattern back, the spelling is the rule's point.
        kept_as_written = new.written.agrees(old.written)
        if any(same and not alike for same, alike in zip(kept, kept_as_written, strict=True)):
            graph, kept = new.written, kept_as_written
        wanted = [value for value, same in zip(graph.outputs(), kept, strict=True) if not same]
        try:
            made = iter(view.inline(graph, wanted, values))
        except Error as error:
            return [], str(error)
        return [root if same else next(made) for root, same in zip(roots, kept, strict=True)], ""


def _check_types(new: Trace, old: Trace) -> None:
    if new.output_types() != old.output_types():
        found, wanted = (
            ", ".join(side.written.type_text(value) for value in side.written.outputs())
            for side in (new, old)
        )
        raise InvalidError(f"it gives ({found}) in place of ({wanted})")


def with_rules(registry: _core.Registry, rules: Sequence[Rule], host: Host) -> _core.Registry:
    for rule in rules:
        registry = rule.install(registry, host)
    return registry
