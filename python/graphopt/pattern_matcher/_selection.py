"""Divides the options that choose rules between the registered ones and the engine's."""

import glob
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from graphopt import _core
from graphopt.pattern_matcher._definition import NUMERICS
from graphopt.pattern_matcher._registration import registered
from graphopt.pattern_matcher._rule import Rule


class Selection(NamedTuple):
    rules: list[Rule]
    # The engine takes a glob that matches none of its own rules for a mistake.
    only: list[str]
    disable: list[str]


def select(
    registry: _core.Registry, numerics: str, only: Sequence[str], disable: Sequence[str]
) -> Selection:
    rules, engine = registered(), _core.rule_names(registry)
    names = {rule.name for rule in rules}

    def matches(name: str, globs: Sequence[str]) -> bool:
        return any(fnmatchcase(name, one) for one in globs)

    def for_engine(globs: Sequence[str]) -> list[str]:
        return [
            one
            for one in globs
            if any(fnmatchcase(name, one) for name in engine)
            or not any(fnmatchcase(name, one) for name in names)
        ]

    allowed = NUMERICS[: NUMERICS.index(numerics) + 1] if numerics in NUMERICS else ()
    chosen = [
        rule
        for rule in rules
        if rule.definition.numerics in allowed
        and (not only or matches(rule.name, only))
        and not matches(rule.name, disable)
    ]
    if only and not for_engine(only):
        return Selection(chosen, [], ["*"])
    replaced = [glob.escape(name) for name in engine if name in names]
    return Selection(chosen, for_engine(only), for_engine(disable) + replaced)
