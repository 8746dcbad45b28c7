"""The pass, and its key in Inductor's cache."""

import collections
import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass

from graphopt import _core, _registry
from graphopt._registry import FilePath
from graphopt.pattern_matcher._engine_rules import FOR_ATTENTION, apply_engine_rules
from graphopt.pattern_matcher._fingerprint import fingerprint
from graphopt.pattern_matcher._registration import registered
from graphopt.pattern_matcher._rewriting import Host, apply_rules
from graphopt.pattern_matcher._selection import select
from graphopt.pattern_matcher._tracing import INDUCTOR


@functools.cache
def _package_digest() -> str:
    """Of the code that rewrites, with the built-in rules in it."""
    digest = hashlib.sha256()
    for path in [Path(_core.__file__), *sorted(Path(__file__).resolve().parents[1].rglob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


class PostGradPass(CustomGraphPass):
    """Applies graphopt's rules, as `torch._inductor.config.post_grad_custom_post_pass`.

    The options are those of graphopt.optimize. `rewrites` counts those that it has made, by
    rule. A graph that comes from Inductor's cache is not seen again.
    """

    def __init__(
        self,
        *,
        rules: FilePath | Sequence[FilePath] = (),
        numerics: Literal["exact", "rounding", "lossy"] = "rounding",
        only: Sequence[str] = (),
        disable: Sequence[str] = (),
    ) -> None:
        def listed(items: FilePath | Sequence[FilePath]) -> list[str]:
            return [str(x) for x in ([items] if isinstance(items, str | os.PathLike) else items)]

        self._files = [os.path.abspath(path) for path in listed(rules)]
        self._numerics, self._only, self._disable = numerics, listed(only), listed(disable)
        self.rewrites: collections.Counter[str] = collections.Counter()
        # A mistake shows here, and not in the midst of a compilation.
        _core.OptimizeOptions().numerics = numerics
        _registry.registry(self._files)

    def __call__(self, graph: torch.fx.Graph) -> None:
        registry, options = _registry.registry(self._files), _core.OptimizeOptions()
        rules, options.only, disable = select(registry, self._numerics, self._only, self._disable)
        # Those rules choose what suits graphopt's runtime, and would undo Inductor's choices.
        options.disable = disable + _core.builtin_rules("decompose")
        # Inductor fuses a norm or an activation itself, and would only take it apart again.
        helpful = ("raise.attention", "attention.", "pieces.", *FOR_ATTENTION)
        options.disable += [r for r in _core.builtin_rules("raise") if not r.startswith(helpful)]
        options.numerics = self._numerics
        self.rewrites += apply_rules(graph, rules, Host(INDUCTOR))
        self.rewrites += apply_engine_rules(graph, registry, options, Host(INDUCTOR))
        if isinstance(graph.owning_module, torch.fx.GraphModule):
            graph.owning_module.recompile()

    def uuid(self) -> str | None:
        """None, which turns Inductor's cache off, if a rule reaches data that cannot be read."""
        traced = [fingerprint((rule.name, vars(rule.definition))) for rule in registered()]
        if None in traced:
            return None
        texts = [*_registry.loaded_files, *(Path(path).read_bytes() for path in self._files)]
        parts = _package_digest(), self._numerics, self._only, self._disable, texts, traced
        return hashlib.sha256(repr(parts).encode()).hexdigest()
