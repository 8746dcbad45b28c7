"""Proving rules, as `graphopt rules prove` does."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphopt import _registry


@dataclass(frozen=True)
class RuleProof:
    """The verdict on one rule: "proved", "refuted" or "tested". It is true if proved."""

    name: str
    verdict: str
    method: str
    scope: str
    reason: str
    counterexample: str

    def __bool__(self) -> bool:
        return self.verdict == "proved"


def prove_rules(
    path: _registry.FilePath | None = None, *, only: str | Sequence[str] = (), seed: int = 0
) -> list[RuleProof]:
    """Tries to prove the rules of a file, or else the built-in ones and those of `load_rules`.

    `only` has globs over their names. The file's rules are not kept for later work.
    """
    base, extended = (None, _registry.registry()) if path is None else _registry.around(path)
    globs = [only] if isinstance(only, str) else list(only)
    return [RuleProof(*fields) for fields in extended.prove(base, globs, seed)]
