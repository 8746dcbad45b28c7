"""Applies the rules that need the FX graph: those of Python, and those that name users' kernels.

Only there are the strides known that a kernel may depend on.
"""

import glob
import os
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from graphopt import _core, _registry
from graphopt._fx.calls import find_op


class UserRules:
    """`rewriting` has the options of graphopt.optimize, and `for_plan` what is left of them."""

    def __init__(self, rewriting: Mapping[str, Any]) -> None:
        files = rewriting.get("rules") or ()
        files = [files] if isinstance(files, str | os.PathLike) else files
        self._registry = _registry.registry(files)
        texts = [*_registry.loaded_files, *(Path(path).read_bytes() for path in files)]
        self._text = repr(texts)
        self._numerics = rewriting.get("numerics") or "rounding"
        self._python: list[Any] = []
        only, disable = rewriting["only"], rewriting["disable"]
        # Importing it takes a while, and there are no such rules before.
        if "graphopt.pattern_matcher" in sys.modules:
            from graphopt.pattern_matcher._selection import select

            self._python, only, disable = select(self._registry, self._numerics, only, disable)
        # The plan runs an op that PyTorch lacks by its definition.
        ops = map(find_op, _core.declared_targets(self._registry))
        named = _core.rules_of_declared_ops(self._registry) if any(map(callable, ops)) else []
        self._of_kernels = [
            glob.escape(name)
            for name in named
            if any(fnmatchcase(name, one) for one in only or ["*"])
            and not any(fnmatchcase(name, one) for one in disable)
        ]
        self.for_plan = {**rewriting, "only": only, "disable": [*disable, *self._of_kernels]}

    def may_match(self, op: str) -> bool:
        """Whether a rule of the user's may want the ops around this one as they were written."""
        if re.search(rf"\b{op}\(", self._text):
            return True
        if not self._python:
            return False
        from graphopt.pattern_matcher._tracing import ATEN

        sieves = (rule.sieve(ATEN) for rule in self._python)
        return any(sieve is not None and op in sieve.kinds for sieve in sieves)

    def rewrite(
        self, draft: _core.Draft, spellings: Sequence[str], counted: Sequence[str]
    ) -> Counter[str]:
        """Applies those of these built-in rules that the options allow, for autograd to follow."""

        def matches(name: str, globs: Sequence[str]) -> bool:
            return any(fnmatchcase(name, one) for one in globs)

        options = _core.OptimizeOptions()
        options.numerics, options.disable = self._numerics, self.for_plan["disable"]
        names = (name for phase in ("canonicalize", "raise") for name in _core.builtin_rules(phase))
        options.only = [
            name
            for name in names
            if matches(name, spellings)
            or (matches(name, counted) and matches(name, self.for_plan["only"] or ["*"]))
        ]
        rewrites, _ = _core.rewrite_and_lower(draft, _registry.registry(), options, True)
        return Counter(rule for rule, _ in rewrites if matches(rule, counted))

    def apply(self, module: GraphModule, joint: bool = False) -> Counter[str]:
        """A joint graph gets the rules of joint_fwd_bwd, and its halves the others."""
        python = [rule for rule in self._python if rule.definition.joint == joint]
        if not python and (joint or not self._of_kernels):
            return Counter()
        from graphopt.pattern_matcher._engine_rules import apply_engine_rules
        from graphopt.pattern_matcher._rewriting import Host, apply_rules
        from graphopt.pattern_matcher._tracing import ATEN

        fired = apply_rules(module.graph, python, Host(ATEN))
        if self._of_kernels and not joint:
            options = _core.OptimizeOptions()
            options.numerics = self._numerics
            options.only = [*_core.builtin_rules("canonicalize"), *self._of_kernels]
            fired += apply_engine_rules(module.graph, self._registry, options, Host(ATEN))
        module.recompile()
        return fired
