"""The rules of this process. A registry never changes, so work under way keeps its own."""

import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from graphopt import _core

FilePath = str | os.PathLike[str]

_lock = threading.RLock()
_registry: _core.Registry | None = None
# The contents of the files that it holds, in order.
loaded_files: list[bytes] = []
# The registry that each of those files was added to, and what that gave.
_steps: dict[bytes, tuple[_core.Registry, _core.Registry]] = {}


def _with_file(base: _core.Registry, path: FilePath, loaded: list[bytes]) -> _core.Registry:
    contents = Path(path).read_bytes()
    if contents in loaded:
        return base
    extended = base.with_file(path)
    loaded.append(contents)
    return extended


def registry(files: Sequence[FilePath] = ()) -> _core.Registry:
    """The process's rules, and those of `files`."""
    global _registry
    with _lock:
        if _registry is None:
            _registry = _core.Registry.builtin()
        extended, loaded = _registry, list(loaded_files)
    for path in files:
        extended = _with_file(extended, path, loaded)
    return extended


def around(path: FilePath) -> tuple[_core.Registry, _core.Registry]:
    """The rules without a file and with it, whether or not the process has loaded it."""
    base = registry()
    return _steps.get(Path(path).read_bytes()) or (base, base.with_file(path))


def with_replacements(base: _core.Registry) -> _core.Registry:
    """Adds the rules of register_replacement. There are none until its module has been imported."""
    module = sys.modules.get("graphopt.pattern_matcher._registration")
    return module.with_registered(base) if module else base


def load_rules(path: FilePath) -> None:
    """Adds a file of rules to all later work in this process. Loading it again does nothing."""
    global _registry
    with _lock:
        base = registry()
        _registry = _with_file(base, path, loaded_files)
        if _registry is not base:
            _steps[loaded_files[-1]] = base, _registry
