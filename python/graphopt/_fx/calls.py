"""The arguments of a call, between PyTorch's form and graphopt's."""

import contextlib
import importlib
import operator
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.fx import Node

from graphopt._errors import InvalidError, UnsupportedError
from graphopt._fx.fakes import Fakes
from graphopt._torch.arrays import dtype_name

# A parameter's name, the kind of its argument, and what that holds.
Argument = tuple[str, str, Any]
_PLACEMENT = (torch.device, torch.layout, torch.memory_format)
_CALLABLE = re.compile(r"torch\.ops(\.\w+){2,3}|torch\._?sym_\w+|(_operator|math)\.[a-z]\w*")
_FRAME = re.compile(r'File "(?:[^"]*[/\\])?([^"]*)", line (\d+)')


def find_op(name: str) -> Any:
    """PyTorch's overload for a name such as "aten.mul.Tensor", or else the name."""
    namespace, op, overload = [*name.split("."), "default", "default"][:3]
    # The back end's ops in this namespace are not the graph's ops of the same names.
    if namespace == "graphopt":
        return name
    return getattr(getattr(getattr(torch.ops, namespace), op, None), overload, name)


def name_of(target: Any) -> str:
    """Such as "torch.ops.aten.mul.Tensor", "torch.ops.higher_order.cond" or "_operator.add"."""
    if isinstance(target, torch._ops.OpOverload):
        return f"torch.ops.{target}"
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"torch.ops.higher_order.{target.name()}"
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', target)}"


def function_named(name: str) -> Any:
    """The inverse of `name_of`, for ops and for arithmetic on numbers."""
    module, _, path = name.partition(".")
    if _CALLABLE.fullmatch(name):
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(path)(importlib.import_module(module))
    raise UnsupportedError(f"PyTorch has no {name}; import the module that defines it")


def value_of(node: Node) -> Any:
    """The attribute that it gets, or else what tracing recorded."""
    if node.op == "get_attr":
        return operator.attrgetter(node.target)(node.graph.owning_module)
    if "val" in node.meta or not node.users:
        return node.meta.get("val")
    if node.target is operator.getitem:
        return value_of(node.args[0])[node.args[1]]
    raise InvalidError(f"'{node.name}' has no meta['val']")


def source_of(node: Node) -> str:
    """Such as "model.py:13", for the innermost frame of the node's stack trace."""
    trace = node.meta.get("stack_trace") or ""
    frame = _FRAME.match(trace, max(trace.rfind('File "'), 0))
    return f"{frame[1]}:{frame[2]}" if frame else ""


def named_arguments(node: Node) -> tuple[dict[str, Any], int]:
    """The arguments by name, and how many may go by position."""
    names = (param.name for param in node.target._schema.arguments)
    return dict(zip(names, node.args, strict=False)) | node.kwargs, len(node.args)


def with_sizes(arg: Any) -> Any:
    """With sizes and constants for their nodes."""

    def plain(item: Node) -> Any:
        value = item.meta.get("val")
        return value if isinstance(value, torch.SymInt | int | float) else item

    return torch.fx.map_arg(arg, plain)


def given_arguments(node: Node, numbers: Container[Node] = ()) -> tuple[dict[str, Any], int]:
    """`named_arguments` with sizes, but for whole arguments in `numbers`."""
    given, positional = named_arguments(node)
    named = {
        name: arg if isinstance(arg, Node) and arg in numbers else with_sizes(arg)
        for name, arg in given.items()
    }
    return named, positional


def encode_one(name: str, arg: Any, fakes: Fakes, number_of: Callable[[Node], int]) -> Argument:
    if arg is None or isinstance(arg, _PLACEMENT):
        return name, "none", None
    if isinstance(arg, Node):
        return name, "value", number_of(arg)
    if isinstance(arg, torch.SymInt | torch.SymBool):
        return name, "int", fakes.size(arg)
    if isinstance(arg, torch.dtype):
        return name, "dtype", dtype_name(arg)
    if type(arg) in (bool, float, str) or (type(arg) is int and -(2**63) <= arg < 2**63):
        return name, type(arg).__name__, arg
    if isinstance(arg, list | tuple):
        if all(isinstance(item, int | torch.SymInt) for item in arg):
            return name, "ints", tuple(map(fakes.size, arg))
        if all(isinstance(item, Node | None) for item in arg):
            return name, "values", tuple(number_of(item) for item in arg if item is not None)
    raise UnsupportedError(f"the argument {name}={arg!r} is not supported")


def _is_float(item: object) -> bool:
    value = item.meta.get("val") if isinstance(item, Node) else item
    return isinstance(value, float | torch.SymFloat)


def encode(named: dict[str, Any], fakes: Fakes, number_of: Callable[[Node], int]) -> list[Argument]:
    """Item N of a list of floats is an argument "name.N", after all others."""
    derived: dict[str, Any] = {}
    for name, arg in named.items():
        items = arg if isinstance(arg, list | tuple) else ()
        if any(map(_is_float, items)):
            derived |= {name: None} | {f"{name}.{i}": item for i, item in enumerate(items)}
        elif name == "indices" and any(item is None for item in items):
            derived["positions"] = [i for i, item in enumerate(items) if item is not None]
    return [encode_one(name, arg, fakes, number_of) for name, arg in (named | derived).items()]


def renumbered(args: Sequence[Argument], number: Callable[[int], int]) -> list[Argument]:
    """With another number for each value."""
    changes: dict[str, Callable[[Any], Any]] = {
        "value": number,
        "values": lambda values: tuple(map(number, values)),
    }
    return [(name, kind, changes[kind](x) if kind in changes else x) for name, kind, x in args]


def read_all(
    args: Sequence[Argument], fakes: Fakes, node_of: Callable[[int], Any]
) -> dict[str, Any]:
    readers: dict[str, Callable[[Any], Any]] = {
        "value": node_of,
        "values": lambda values: [node_of(value) for value in values],
        "int": fakes.integer,
        "ints": lambda sizes: [fakes.integer(size) for size in sizes],
        "dtype": lambda name: getattr(torch, name),
    }
    return {name: readers[kind](held) if kind in readers else held for name, kind, held in args}


def decode(
    op: Any, args: Sequence[Argument], fakes: Fakes, node_of: Callable[[int], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments that PyTorch's `op` takes for graphopt's."""
    named = read_all(args, fakes, node_of)
    if positions := named.pop("positions", None):
        at = dict(zip(positions, named["indices"], strict=True))
        named["indices"] = [at.get(i) for i in range(positions[-1] + 1)]
    if isinstance(op, str):
        return tuple(named.values()), {}
    positional = []
    for param in op._schema.arguments:
        if not param.kwarg_only:
            # What graphopt leaves out and has no default is a flag such as half_to_float.
            absent = param.default_value if param.has_default_value() else False
            positional.append(named.pop(param.name, absent))
    return tuple(positional), named
