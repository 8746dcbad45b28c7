"""Calls of ops that graphopt does not know, in the JSON that a graphopt.opaque node holds.

That is the form of a node in a .pt2 file, so it is stored, and its numbers never change.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from graphopt import _core
from graphopt._errors import UnsupportedError
from graphopt._fx import calls
from graphopt._fx.fakes import Fakes

Json = dict[str, Any]
_KEYWORD = 2


def _numbered(first: int, names: str) -> dict[int, Any]:
    return {first + i: getattr(torch, name) for i, name in enumerate(names.split())}


_ENUMS = {
    "scalar_type": _numbered(1, "uint8 int8 int16 int32 int64 float16 float32 float64 complex32")
    | _numbered(10, "complex64 complex128 bool bfloat16")
    | _numbered(28, "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz")
    | _numbered(33, "float8_e8m0fnu uint32 uint64"),
    "layout": _numbered(
        1, "sparse_coo sparse_csr sparse_csc sparse_bsr sparse_bsc _mkldnn strided"
    ),
    "memory_format": _numbered(
        1, "contiguous_format channels_last channels_last_3d preserve_format"
    ),
}
_CODES = {item: (tag, code) for tag, items in _ENUMS.items() for code, item in items.items()}
_PLAIN = {bool: "bool", int: "int", float: "float", str: "string"}


def _tagged(arg: Any, name_of: Callable[[Any], str]) -> tuple[str, Any]:
    if isinstance(arg, Node):
        return "tensor", {"name": name_of(arg)}
    if isinstance(arg, torch.SymInt):
        return "sym_int", {"as_name": name_of(arg)}
    if isinstance(arg, torch.dtype | torch.layout | torch.memory_format) and arg in _CODES:
        return _CODES[arg]
    if isinstance(arg, torch.device):
        return "device", {"type": arg.type, "index": arg.index}
    if arg is None:
        return "none", True
    if isinstance(arg, float) and not math.isfinite(arg):
        return "float", json.dumps(arg)
    if type(arg) in _PLAIN:
        return _PLAIN[type(arg)], arg
    if isinstance(arg, list | tuple):
        items = [_tagged(item, name_of) for item in arg]
        kinds = {kind for kind, _ in items} or {"int"}
        if kinds == {"int", "sym_int"}:
            return "sym_ints", [{"as_int": x} if kind == "int" else x for kind, x in items]
        if "none" in kinds and kinds <= {"tensor", "none"}:
            return "optional_tensors", [{f"as_{kind}": held} for kind, held in items]
        if len(kinds) == 1 and kinds < {"tensor", "sym_int", *_PLAIN.values()}:
            return f"{kinds.pop()}s", [held for _, held in items]
    raise UnsupportedError(f"the argument {arg!r} is not supported")


def _read(arg: Json, named: Callable[[str], Any]) -> Any:
    ((tag, held),) = arg.items()
    tag = tag.removeprefix("as_")
    if tag == "name":
        return named(held)
    if tag in _ENUMS:
        return _ENUMS[tag][held]
    if tag == "device":
        return torch.device(held["type"], held["index"])
    if isinstance(held, list):
        return [_read({tag[:-1]: item}, named) for item in held]
    if isinstance(held, dict):
        return _read(held, named)
    return None if tag == "none" else float(held) if tag == "float" else held


def write(node: Node, operands: Sequence[Node], fakes: Fakes) -> tuple[str, list[int]]:
    """The call's text, and the symbolic sizes that it names."""
    sizes: list[int] = []

    def name_of(arg: Any) -> str:
        if isinstance(arg, torch.SymInt):
            sizes.append(fakes.size(arg))
            return f"#{len(sizes) - 1}"
        if arg not in operands:
            raise UnsupportedError(f"the argument {arg} of {node.target} is not supported")
        return f"%{operands.index(arg)}"

    named, positional = calls.given_arguments(node)
    inputs = []
    for i, (name, arg) in enumerate(named.items()):
        kind, held = _tagged(arg, name_of)
        inputs.append({"name": name, "arg": {f"as_{kind}": held}, "kind": 1 + (i >= positional)})
    value = node.meta["val"]
    names = [{"name": f"={i}"} for i in range(len(value) if isinstance(value, list | tuple) else 1)]
    listed = isinstance(node.target._schema.returns[0].type, torch.ListType)
    outputs = [{"as_tensors": names}] if listed else [{"as_tensor": name} for name in names]
    return json.dumps({"inputs": inputs, "outputs": outputs}), sizes


def read(
    view: _core.View, node: int, operand: Callable[[int], Any], size: Callable[[int], Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The op and the arguments of a call that a traced rule added.

    The callbacks take a position in the operands and in the sizes of `view.unknown_call(node)`.
    """
    target, _, text, _, _ = view.unknown_call(node)

    def named(name: str) -> Any:
        return (operand if name[0] == "%" else size)(int(name[1:]))

    inputs = json.loads(text)["inputs"]
    args = tuple(_read(item["arg"], named) for item in inputs if item["kind"] != _KEYWORD)
    kwargs = {
        item["name"]: _read(item["arg"], named) for item in inputs if item["kind"] == _KEYWORD
    }
    namespace, op, overload = target.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), op), overload), args, kwargs
