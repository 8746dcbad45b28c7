"""Describes a function by its code and by the data that it can reach, alike in every process."""

import functools
import sys
import types
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any

import torch

# Their code is told by its name, since their versions are part of any cache key.
_LIBRARIES = sys.stdlib_module_names | {"torch", "graphopt", "numpy"}
# Beyond this many objects, a function has reached into a whole program.
_MAX_OBJECTS = 20_000


class _Unreadable(Exception):
    pass


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names(code: types.CodeType) -> set[str]:
    inner = [_names(item) for item in code.co_consts if isinstance(item, types.CodeType)]
    return set(code.co_names).union(*inner)


def _parts(item: Any, names: Set[str]) -> Iterator[Any]:
    """What tells `item` from others of its type. `names` are the attributes that code reads."""
    if isinstance(item, types.CodeType):
        yield from (item.co_code, item.co_consts, item.co_names, item.co_varnames)
    elif isinstance(item, types.FunctionType) and not _is_library(item.__globals__.get("__name__")):
        yield from (item.__code__, item.__defaults__, item.__kwdefaults__)
        yield [cell.cell_contents for cell in item.__closure__ or ()]
        yield {name: item.__globals__[name] for name in sorted(names & item.__globals__.keys())}
    elif isinstance(item, types.FunctionType):
        yield from (item.__module__, item.__qualname__, getattr(item, "__wrapped__", None))
    elif isinstance(item, types.MethodType):
        yield from (item.__func__, item.__self__)
    elif isinstance(item, functools.partial):
        yield from (item.func, item.args, item.keywords)
    elif isinstance(item, property):
        yield item.fget
    elif isinstance(item, types.ModuleType):
        yield item.__name__
        if not _is_library(item.__name__):
            yield {name: vars(item)[name] for name in sorted(names & vars(item).keys())}
    elif isinstance(item, type):
        yield from (item.__module__, item.__qualname__)
        if not _is_library(item.__module__):
            own = vars(item).items()
            yield {k: v for k, v in own if isinstance(v, types.FunctionType) or k[0] != "_"}
            yield item.__bases__
    elif isinstance(item, torch.Tensor):
        yield from (item.dtype, item.shape, item.tolist() if item.numel() == 1 else None)
    elif isinstance(item, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        yield str(item)
    elif isinstance(item, torch._ops._OpNamespace):
        yield item.name
    elif isinstance(item, Mapping):
        yield from item.items()
    elif isinstance(item, Set):
        yield sorted(map(repr, item))
    elif isinstance(item, Collection):
        yield from item
    elif hasattr(item, "__wrapped__"):
        yield item.__wrapped__
    elif hasattr(item, "__dict__") and not _is_library(type(item).__module__):
        yield from (type(item), vars(item))
    elif isinstance(item, types.BuiltinFunctionType):
        yield item.__qualname__
    elif " at 0x" in repr(item):
        raise _Unreadable
    else:
        yield repr(item)


def fingerprint(root: object) -> str | None:
    """None if some of what it reaches cannot be read, so that a change could go unseen."""
    words: list[str] = []
    # Each holds its object, so that no id is used twice.
    seen: dict[tuple[int, Set[str]], tuple[int, object]] = {}
    pending: list[tuple[Any, Set[str]]] = [(root, frozenset())]
    while pending:
        item, names = pending.pop()
        if isinstance(item, types.FunctionType):
            names = frozenset(_names(item.__code__))
        if isinstance(item, str | bytes | int | float | None):
            words.append(repr(item))
        elif (id(item), names) in seen:
            words.append(f"@{seen[id(item), names][0]}")
        else:
            if not isinstance(item, tuple):
                seen[id(item), names] = len(seen), item
            try:
                parts = list(_parts(item, names))
            except (_Unreadable, ValueError, RuntimeError):
                return None
            words.append(f"{type(item).__name__}/{len(parts)}")
            pending += [(part, names) for part in parts]
        if len(words) > _MAX_OBJECTS:
            return None
    return " ".join(words)
