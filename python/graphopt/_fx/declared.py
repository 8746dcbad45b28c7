"""Calls of ops that are known by their schemas, which ir/internal/ops/declared.h describes."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from graphopt import _core
from graphopt._errors import UnsupportedError
from graphopt._fx import calls, functionalized, memory, stored
from graphopt._fx.emitter import Emitter
from graphopt._fx.fakes import Fakes, row_major

aten = torch.ops.aten
EMPTY = "graphopt.empty.default"
_PLAIN = {"Tensor", "number", "int", "SymInt", "float", "bool", "str", "ScalarType"}
_LISTS = {"List[Tensor]", "List[Optional[Tensor]]", "List[int]", "List[SymInt]", "List[bool]"}


class Call(NamedTuple):
    schema: str
    args: list[calls.Argument]
    results: list[torch.Tensor]


def is_empty(target: Any) -> bool:
    return memory.is_op(target) and target.name().startswith(("aten::empty", "aten::new_empty"))


@functools.cache
def _parameters(op: Any) -> list[tuple[str, str, Any]]:
    """The name, the type without its None, and the default."""

    def stem(type_: Any) -> str:
        return str(type_.getElementType() if isinstance(type_, torch.OptionalType) else type_)

    return [(p.name, stem(p.real_type), p.default_value) for p in op._schema.arguments]


def _is_json(text: str) -> bool:
    return text.startswith("{")


def _encode(
    name: str, type_: str, arg: Any, fakes: Fakes, value_of: Callable[[Node], int]
) -> calls.Argument:
    if arg is None:
        return name, "none", None
    if type_ not in _PLAIN | _LISTS and (not isinstance(arg, str) or _is_json(arg)):
        if any(isinstance(x, Node | torch.SymInt) for x in pytree.tree_leaves(arg)):
            raise UnsupportedError(f"its argument {name} is a {type_} that may vary")
        return name, "str", json.dumps(stored.argument(arg), separators=(",", ":"))
    if "Tensor" in type_ and type_ in _LISTS:
        if None in arg:
            raise UnsupportedError(f"its list {name} has a gap")
        return name, "values", tuple(map(value_of, arg))
    is_whole = type_ == "float" and isinstance(arg, int)
    return calls.encode_one(name, float(arg) if is_whole else arg, fakes, value_of)


def describe(node: Node, fakes: Fakes, value_of: Callable[[Node], int]) -> Call:
    """Raises unless the call is pure, or in the plain form of functionalized."""
    op, value = functionalized.op_of(node), node.meta.get("val")
    if is_empty(op):
        dtype, shape = fakes.type_of(value)
        args = [("size", "ints", shape), ("dtype", "dtype", dtype), ("strides", "ints", ())]
        return Call(_core.empty_schema, args, [value])
    if (kernel := functionalized.read(node)) and kernel.is_plain():
        named = kernel.map_written(lambda item: kernel.bases[item.base])
        results = functionalized.results(node, kernel)
        own = results[: len(results) - len(kernel.bases)]
    elif memory.is_op(node.target) and not any(p.alias_info for p in op._schema.arguments):
        named = calls.named_arguments(node)[0]
        own = results = [item for item in pytree.tree_leaves(value) if item is not None]
    else:
        raise UnsupportedError("it is no operator, or its results share memory with its operands")
    operands = []

    def operand(tensor: Node) -> int:
        operands.append(tensor.meta.get("val"))
        return value_of(tensor)

    args = [
        _encode(name, type_, calls.with_sizes(named.get(name, default)), fakes, operand)
        for name, type_, default in _parameters(op)
    ]
    strides = [(fakes.strides_of(t), row_major(fakes.type_of(t)[1])) for t in (*operands, *own)]
    usual = all(given == expected for given, expected in strides)
    args.append(("strides", "ints", () if usual else sum((given for given, _ in strides), ())))
    return Call(str(op._schema), args, results)


def emit(
    emitter: Emitter, view: _core.View, node: int, node_of: Callable[[int], Node]
) -> list[Node]:
    """Adds a node of a declared op to an FX graph, and gives its results."""
    target, fakes = view.declared_target(node), emitter.fakes
    *args, (_, _, strides) = view.args(node)
    if target == EMPTY:
        size = [*map(fakes.integer, args[0][2])]
        dtype = getattr(torch, args[1][2])
        return [emitter.node(aten.empty.memory_format, size, dtype=dtype, device=fakes.device)]
    op, left = calls.function_named(f"torch.ops.{target}"), list(strides)
    if [name for name, _, _ in _parameters(op)] != [name for name, _, _ in args]:
        raise UnsupportedError(f"in PyTorch, {target} has other parameters: {op._schema}")

    def operand(value: int) -> Node:
        given, (dtype, shape) = node_of(value), view.type(value)
        wanted = tuple(left.pop(0) for _ in shape) if strides else row_major(shape)
        if fakes.strides_of(given.meta["val"]) == wanted:
            return given
        like = fakes.tensor(dtype, shape, wanted)
        return emitter.call(lambda tensor: memory.copy_like(like, tensor), (given,))[0]

    named = calls.read_all(args, fakes, operand)
    for name, type_, _ in _parameters(op):
        if type_ not in _PLAIN | _LISTS and _is_json(named[name] or ""):
            named[name] = stored.read_argument(json.loads(named[name]), str)
        elif type_ == "List[bool]" and named[name] is not None:
            named[name] = [*map(bool, named[name])]
    if not op._schema.is_mutable:
        return emitter.call(lambda given: op(**given), (named,))
    kwargs = functionalized.of_call(op, named).v2_arguments()
    return emitter.call(lambda given: functionalized.V2(op, **given), (kwargs,))
