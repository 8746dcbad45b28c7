"""The replacements of the process."""

import functools
import itertools
import logging
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch._inductor import pattern_matcher as inductor

from graphopt import _core, _registry
from graphopt._errors import InvalidError, UnsupportedError
from graphopt.pattern_matcher._definition import bare, define, fwd_only
from graphopt.pattern_matcher._fingerprint import fingerprint
from graphopt.pattern_matcher._graph_rules import with_rules
from graphopt.pattern_matcher._match import Match
from graphopt.pattern_matcher._rewriting import Host, apply_rules
from graphopt.pattern_matcher._rule import Rule
from graphopt.pattern_matcher._tracing import INDUCTOR

logger = logging.getLogger("graphopt")
_lock = threading.RLock()
# Those of the process, each with the fingerprint that it had when it was registered.
_rules: dict[Rule, str | None] = {}


def registered() -> tuple[Rule, ...]:
    with _lock:
        return tuple(_rules)


def with_registered(registry: _core.Registry) -> _core.Registry:
    return with_rules(registry, registered())


def clear_replacements() -> None:
    """Forgets the rules of the process, as before an edited one is registered again."""
    with _lock:
        _rules.clear()


class PatternMatcherPass:
    """A group of rules that fire only where it is applied."""

    def __init__(self, pass_name: str | None = None, subsystem: str | None = None) -> None:
        self.pass_name = pass_name
        self.subsystem = subsystem
        self._rules: dict[Rule, str | None] = {}
        # Those of register_graph_pattern, which name FX nodes as they are, and edit them.
        self._handlers = inductor.PatternMatcherPass(pass_name, subsystem)

    def apply(self, gm: torch.fx.GraphModule | torch.fx.Graph) -> int:
        """Rewrites a graph with `meta["val"]` in place, and gives how often."""
        graph = gm.graph if isinstance(gm, torch.fx.GraphModule) else gm
        host = Host(INDUCTOR, is_compiler=torch._guards.TracingContext.try_get() is not None)
        count = apply_rules(graph, list(self._rules), host).total() + self._handlers.apply(gm)
        if count and isinstance(graph.owning_module, torch.fx.GraphModule):
            graph.owning_module.recompile()
        return count

    def clear(self) -> None:
        with _lock:
            self._rules.clear()
            self._handlers.clear()


def _groups(pass_dicts: Any) -> list[dict[Rule, str | None]]:
    """Those that a rule joins."""
    passes = list(pass_dicts) if isinstance(pass_dicts, Sequence) else [pass_dicts]
    for group in passes:
        if not isinstance(group, PatternMatcherPass | dict) and not hasattr(group, "patterns"):
            raise InvalidError(f"pass_dicts: expected a PatternMatcherPass, found {group!r}")
        if not isinstance(group, PatternMatcherPass):
            _warn_of_inductor_pass()
    return [g._rules if isinstance(g, PatternMatcherPass) else _rules for g in passes] or [_rules]


@functools.cache
def _warn_of_inductor_pass() -> None:
    logger.warning(
        "register_replacement cannot add to one of Inductor's own passes. Under Inductor, "
        "its rules run only if post_grad_custom_post_pass is graphopt.inductor.PostGradPass()"
    )


def _default_name(search_fn: Callable[..., Any], others: Sequence[Rule]) -> str:
    """Rules made from one function share a name, and others of that name are numbered."""

    def code(function: Any) -> object:
        return getattr(bare(function), "__code__", type(bare(function)))

    word = getattr(bare(search_fn), "__name__", type(bare(search_fn)).__name__)
    stem, own = "python." + re.sub(r"\W", "", word), code(search_fn)
    taken = {rule.name for rule in others if code(rule.definition.search_fn) is not own}
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def register_replacement(
    search_fn: Callable[..., Any],
    replace_fn: Callable[..., Any],
    example_inputs: Sequence[Any],
    trace_fn: Callable[..., Any] = fwd_only,
    pass_dicts: Any = (),
    extra_check: Callable[[Match], object] | None = None,
    scalar_workaround: Mapping[str, float] | None = None,
    exclusive_arg_names: Sequence[str] = (),
    search_fn_pattern: None = None,
    skip_duplicates: bool = False,
    pattern_name: str | None = None,
    get_decomp_fn: Callable[[], Mapping[Any, Any]] | None = None,
    *,
    numerics: Literal["exact", "rounding", "lossy"] = "rounding",
    shared: bool = False,
) -> bool:
    """Replaces what `search_fn` computes by what `replace_fn` does.

    It fires in the passes of `pass_dicts`, or without any wherever graphopt rewrites. The
    parameters before `numerics` are Inductor's; docs/python-rules.md has each. Gives False, and
    changes nothing, if the rule is already registered.
    """
    groups = _groups(pass_dicts)
    if search_fn_pattern is not None:
        raise UnsupportedError("search_fn_pattern is not supported: leave it out")
    definition = define(
        search_fn,
        replace_fn,
        example_inputs,
        trace_fn,
        extra_check,
        scalar_workaround,
        exclusive_arg_names,
        get_decomp_fn,
        numerics,
        shared,
    )
    text = fingerprint(vars(definition))

    def is_same(rule: Rule, its_text: str | None) -> bool:
        alike = its_text == text if text is not None else rule.definition == definition
        return alike and pattern_name in (None, rule.name)

    with _lock:
        lacking = [group for group in groups if not any(map(is_same, group, group.values()))]
        if lacking:
            others = [rule for group in lacking for rule in group]
            rule = Rule(pattern_name or _default_name(search_fn, others), definition)
            rule.validate(_registry.registry())
            for group in lacking:
                group[rule] = text
    return bool(lacking)
