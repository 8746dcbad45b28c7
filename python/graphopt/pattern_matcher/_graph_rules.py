"""Registered rules in graphopt's own graphs, where the engine finds them and calls back."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from graphopt import _core
from graphopt._errors import Error, UnsupportedError
from graphopt.pattern_matcher._graph_match import GraphMatch
from graphopt.pattern_matcher._pattern import Pattern, root_name
from graphopt.pattern_matcher._rule import Leaves, Rule
from graphopt.pattern_matcher._sharing import Numbering, escaping
from graphopt.pattern_matcher._tracing import ATEN, CORE_ATEN, EXPORT, Dialect, TensorType, Trace

# Those in which patterns are sought, the likeliest first.
_DIALECTS = (ATEN, EXPORT, CORE_ATEN)


class _Site(NamedTuple):
    binding: Sequence[tuple[str, Any]]
    leaves: Leaves
    values: list[int]  # of the tensors among the arguments
    roots: list[int]


def _for_every_size(traced: Trace) -> Trace:
    if guard := traced.fakes.guarded():
        raise UnsupportedError(f"it is traced only for the sizes at which {guard}")
    return traced


def _both_sides(rule: Rule, leaves: Leaves, device: torch.device) -> tuple[Trace, Trace]:
    """The replacement and the pattern. Whole ops are best, being the same on every device."""

    def both(dialect: Dialect) -> tuple[Trace, Trace]:
        old = rule.traced("search_fn", leaves, dialect, device)
        return _for_every_size(rule.replacement(leaves, dialect, old)), old

    with contextlib.suppress(Exception):
        new, old = both(EXPORT)
        if not new.unknown and not any(schema.startswith("aten::") for schema in new.schemas):
            return new, old
    return both(ATEN)


class _Callbacks:
    def __init__(self, rule: Rule, pattern: Pattern, dialects: Sequence[Dialect]) -> None:
        self._rule, self._pattern, self._dialects = rule, pattern, dialects

    def _confirm(self, view: _core.LiveMatch) -> _Site | None:
        rule, device = self._rule, torch.device(view.device())
        roots = [view.bound(root_name(i))[2] for i in range(len(rule.picks))]
        if any(view.origin(view.producer(root) or 0)[1] == rule.name for root in roots):
            view.explain("the rule made this node itself")
            return None
        reason = "it has a number where search_fn takes a tensor, or the reverse"
        for binding in rule.bindings(self._pattern, lambda name: view.bound(name)[1:]):
            values = {i: held for i, (kind, held) in enumerate(binding) if kind == "value"}
            leaves = rule.leaves(binding, {i: TensorType(*view.type(v)) for i, v in values.items()})
            for dialect in self._dialects:
                try:
                    searched = _for_every_size(
                        rule.sound_trace("search_fn", leaves, dialect, device)
                    )
                    draft = searched.draft("canonical")
                except Exception as error:  # These are not types that the function is for.
                    reason = f"search_fn fails on these inputs: {error}"
                    continue
                if draft.computes(view, [*values.values()], roots):
                    return _Site(binding, leaves, [*values.values()], roots)
                reason = "search_fn has other ops or constants for inputs of these types"
        view.explain(reason)
        return None

    def check(self, view: _core.LiveMatch) -> bool:
        site, definition = self._confirm(view), self._rule.definition
        if site is None:
            return False
        if wasted := self._wasted(view, site):
            view.explain(f"{view.name(wasted[0])} has another user, and the rule is not shared")
            return False
        match = GraphMatch(view, site.values, site.roots)
        arguments = []
        for position, (kind, held) in enumerate(site.binding):
            label = self._rule.labels[position]
            if kind == "value" and label in definition.exclusive and len({*view.users(held)}) > 1:
                view.explain(f"{label} is in exclusive_arg_names, and has several users")
                return False
            is_size = kind == "int" and _core.is_symbolic(held)
            arguments.append(
                match._node(held)
                if kind == "value"
                else match._fakes.integer(held)
                if is_size
                else held
            )
        match.kwargs = self._rule.arguments(arguments)
        view.explain("extra_check is false")
        passed = definition.extra_check is None or bool(definition.extra_check(match))
        if guard := match._guarded():
            view.explain(f"extra_check relies on {guard}, which does not hold at every size")
            return False
        return passed

    def _wasted(self, view: _core.LiveMatch, site: _Site) -> list[int]:
        """The inner values that would stay for other users, though the replacement has no need."""
        staying = [] if self._rule.definition.shared else escaping(view, site.roots)
        if not staying:
            return []
        try:
            traced, _ = _both_sides(self._rule, site.leaves, torch.device(view.device()))
            new = traced.draft("canonical")
        except Exception:
            return staying
        numbering = Numbering()
        needed = set(numbering.number(new, new.inputs(), new.nodes()).values())
        found = numbering.number(view, site.values, view.matched())
        return [value for value in staying if found[value] not in needed]

    def build(self, view: _core.LiveMatch) -> tuple[list[int], str]:
        site = self._confirm(view)
        assert site is not None, "the check has passed"
        try:
            new, old = _both_sides(self._rule, site.leaves, torch.device(view.device()))
            graph = new.draft("canonical")
        except Exception as error:
            return [], f"replace_fn fails on these inputs: {error}"
        kept = graph.agrees(old.draft("canonical"))
        # Where canonicalizing would give the pattern back, the spelling is the rule's point.
        kept_as_written = new.draft("written").agrees(old.draft("written"))
        if any(same and not alike for same, alike in zip(kept, kept_as_written, strict=True)):
            graph, kept = new.draft("written"), kept_as_written
        wanted = [value for value, same in zip(graph.outputs(), kept, strict=True) if not same]
        try:
            made = iter(view.inline(graph, wanted, site.values))
        except Error as error:
            return [], str(error)
        return [
            root if same else next(made) for root, same in zip(site.roots, kept, strict=True)
        ], ""


def with_rules(registry: _core.Registry, rules: Sequence[Rule]) -> _core.Registry:
    for rule in rules:
        if rule.definition.joint:
            continue
        spoken: dict[Pattern, list[Dialect]] = {}
        for dialect in (*rule.definition.dialects, *_DIALECTS):
            for pattern in rule.patterns(dialect, "canonical"):
                spoken.setdefault(pattern, []).append(dialect)
        schemas = {schema for pattern in spoken for schema in pattern.schemas}
        # A replacement that fails is reported where the rule would fire.
        with contextlib.suppress(Exception):
            schemas |= _both_sides(rule, rule.example, rule.definition.device)[0].schemas
        for schema in sorted(schemas):
            registry = _core.with_op(registry, schema)
        for pattern, dialects in spoken.items():
            calls, numerics = _Callbacks(rule, pattern, dialects), rule.definition.numerics
            registry = _core.with_traced_rule(
                registry, rule.name, numerics, pattern.text, calls.check, calls.build
            )
    return registry
