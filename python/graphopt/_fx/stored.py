"""Calls and subgraphs in the JSON of a .pt2 file, in which a graphopt.opaque node holds its call.

Stored graphs have this form, so its tags and numbers never change.
"""

import dataclasses
import json
import keyword
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from graphopt._errors import UnsupportedError
from graphopt._fx import calls

Json = dict[str, Any]
_POSITIONAL, _KEYWORD = 1, 2


def _numbered(first: int, names: str) -> dict[int, Any]:
    return {first + i: getattr(torch, name) for i, name in enumerate(names.split())}


ENUMS = {
    "scalar_type": _numbered(1, "uint8 int8 int16 int32 int64 float16 float32 float64 complex32")
    | _numbered(10, "complex64 complex128 bool bfloat16")
    | _numbered(28, "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz")
    | _numbered(33, "float8_e8m0fnu uint32 uint64"),
    "layout": _numbered(
        1, "sparse_coo sparse_csr sparse_csc sparse_bsr sparse_bsc _mkldnn strided"
    ),
    "memory_format": _numbered(1, "contiguous_format channels_last channels_last_3d")
    | _numbered(4, "preserve_format"),
}
_CODES = {item: (tag, code) for tag, items in ENUMS.items() for code, item in items.items()}
_PLAIN = {bool: "bool", int: "int", float: "float", str: "string"}
_SYMBOLIC = {torch.SymInt: "sym_int", torch.SymBool: "sym_bool", torch.SymFloat: "sym_float"}
_LISTS_OF_LISTS = {"ints": "int_lists", "floats": "float_lists", "tensors": "nested_tensors"}


@dataclasses.dataclass(frozen=True)
class _Named:
    """A tensor or a symbolic number."""

    tag: str
    name: str


def _tagged(arg: Any) -> tuple[str, Any]:
    if isinstance(arg, _Named):
        return arg.tag, {"name" if arg.tag == "tensor" else "as_name": arg.name}
    if isinstance(arg, Node):
        return "graph", {"name": arg.name, "graph": _write_graph(calls.value_of(arg))}
    if isinstance(arg, torch.dtype | torch.layout | torch.memory_format) and arg in _CODES:
        return _CODES[arg]
    if isinstance(arg, torch.device):
        return "device", {"type": arg.type, "index": arg.index}
    if isinstance(arg, torch._ops.OperatorBase):
        return "operator", calls.name_of(arg)
    if isinstance(arg, complex):
        return "complex", {"real": arg.real, "imag": arg.imag}
    if isinstance(arg, dict) and all(isinstance(key, str) for key in arg):
        return "string_to_argument", {key: argument(item) for key, item in arg.items()}
    if arg is None:
        return "none", True
    if type(arg) in _PLAIN:
        infinite = isinstance(arg, float) and not math.isfinite(arg)
        return _PLAIN[type(arg)], json.dumps(arg) if infinite else arg
    if isinstance(arg, list | tuple):
        items = [_tagged(item) for item in arg]
        tags = {tag for tag, _ in items} or {"int"}
        tag = max(tags, key=len)
        if tag in _SYMBOLIC.values() and tags <= {tag, tag.removeprefix("sym_")}:
            return f"{tag}s", [held if own == tag else {f"as_{own}": held} for own, held in items]
        if items and all(isinstance(item, _Named) for item in arg):
            return "tensors", [{"name": item.name} for item in arg]
        if tags <= {"tensor", "none"}:
            return "optional_tensors", [{f"as_{own}": held} for own, held in items]
        if len(tags) == 1 and tag in (*_PLAIN.values(), *_LISTS_OF_LISTS):
            return _LISTS_OF_LISTS.get(tag, f"{tag}s"), [held for _, held in items]
    raise UnsupportedError(f"the argument {arg!r} is not supported")


def argument(arg: Any) -> Json:
    tag, held = _tagged(arg)
    return {f"as_{tag}": held}


def _named(value: Any, name: Callable[[], str]) -> Any:
    tag = "tensor" if isinstance(value, torch.Tensor) else _SYMBOLIC.get(type(value))
    return _Named(tag, name()) if tag else value


def _operands(args: Any, operand_name: Callable[[Node], str]) -> Any:
    def named(node: Node) -> Any:
        value = calls.value_of(node)
        return node if isinstance(value, GraphModule) else _named(value, lambda: operand_name(node))

    return torch.fx.map_arg(args, named)


def _results(value: Any, name: str, result_name: Callable[[str, Any], str]) -> Any:
    if isinstance(value, list | tuple):
        return [_results(item, f"{name}__{i}", result_name) for i, item in enumerate(value)]
    return _named(value, lambda: result_name(name, value))


def write_call(
    node: Node, operand_name: Callable[[Node], str], result_name: Callable[[str, Any], str]
) -> Json:
    """The callbacks name tensors and symbolic numbers. The second gets a proposal and the value."""
    value, schema = node.meta.get("val"), getattr(node.target, "_schema", None)
    args, kwargs = _operands((node.args, node.kwargs), operand_name)
    names = [param.name for param in schema.arguments] if schema else [""] * len(args)
    inputs = [(name, arg, _POSITIONAL) for name, arg in zip(names, args, strict=False)]
    inputs += [(name, arg, _KEYWORD) for name, arg in kwargs.items()]
    results = _results(value, node.name, result_name)
    single = len(schema.returns) == 1 if schema else not isinstance(results, list)
    call: Json = {
        "inputs": [
            {"name": name, "arg": argument(arg), "kind": kind} for name, arg, kind in inputs
        ],
        "outputs": [argument(result) for result in ([results] if single else results or [])],
    }
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        call["is_hop_single_tensor_return"] = isinstance(value, torch.Tensor)
    return call


def _write_number(number: Any) -> Json:
    if type(number) in _PLAIN:
        return argument(number)
    if number.node.expr.is_Integer:
        return argument(int(number.node.expr))
    hint = None if number.node.hint is None else argument(number.node.hint)
    return {"as_expr": {"expr_str": sympy.srepr(number.node.expr), "hint": hint}}


def _write_type(value: Any) -> Json:
    if not isinstance(value, torch.Tensor):
        return _write_number(value)
    return {
        "dtype": _tagged(value.dtype)[1],
        "sizes": [*map(_write_number, value.shape)],
        "requires_grad": value.requires_grad,
        "device": _tagged(value.device)[1],
        "strides": [*map(_write_number, value.stride())],
        "storage_offset": _write_number(value.storage_offset()),
        "layout": _tagged(value.layout)[1],
    }


def _write_graph(module: GraphModule) -> Json:
    graph: Json = {f"{tag}_values": {} for tag in ("tensor", *_SYMBOLIC.values())}
    graph |= {"inputs": [], "nodes": []}

    def declare(name: str, value: Any) -> str:
        graph[f"{_SYMBOLIC.get(type(value), 'tensor')}_values"][name] = _write_type(value)
        return name

    def name_of(node: Node) -> str:
        if node.op == "get_attr":
            raise UnsupportedError(f"a subgraph has the tensor {node.target} for an attribute")
        picks = node.target is operator.getitem
        return f"{name_of(node.args[0])}__{node.args[1]}" if picks else node.name

    for node in module.graph.nodes:
        if node.op == "placeholder":
            graph["inputs"].append(argument(_results(calls.value_of(node), node.name, declare)))
        elif node.op == "output":
            returned = _operands(node.args[0], name_of)
            single = graph["is_single_tensor_return"] = not isinstance(returned, list | tuple)
            graph["outputs"] = [*map(argument, [returned] if single else returned)]
        elif node.op != "get_attr" and node.target is not operator.getitem:
            call = {"target": calls.name_of(node.target), "name": node.name, "metadata": {}}
            graph["nodes"].append(call | write_call(node, name_of, declare))
    return graph


def read_argument(arg: Json, named: Callable[[Any], Any]) -> Any:
    """`named` gets the name of a tensor or a number, or the JSON of a subgraph with its name."""
    ((tag, held),) = arg.items()
    tag = tag.removeprefix("as_")
    if tag in ("name", "graph"):
        return named(held)
    if tag in ENUMS:
        return ENUMS[tag][held]
    if tag == "device":
        return torch.device(held["type"], held["index"])
    if tag == "operator":
        return calls.function_named(held)
    if tag == "complex":
        return complex(held["real"], held["imag"])
    if tag == "string_to_argument":
        return {key: read_argument(item, named) for key, item in held.items()}
    if isinstance(held, list):
        return [read_argument({tag.removesuffix("s"): item}, named) for item in held]
    if isinstance(held, dict):
        return read_argument(held, named)
    return None if tag == "none" else float(held) if tag == "float" else held


def read_arguments(
    target: Any, call: Json, named: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Where the call does not say, an argument of an op goes by name if it has a default."""
    inputs = [(x["name"], read_argument(x["arg"], named), x.get("kind")) for x in call["inputs"]]
    if not isinstance(target, torch._ops.OpOverload):
        args = tuple(arg for _, arg, kind in inputs if kind != _KEYWORD)
        return args, {name: arg for name, arg, kind in inputs if kind == _KEYWORD}
    kwargs, kinds = {name: arg for name, arg, _ in inputs}, {name: kind for name, _, kind in inputs}
    positional = []
    for param in target._schema.arguments:
        required = not param.has_default_value() and kinds.get(param.name) != _KEYWORD
        placed = required or kinds.get(param.name) == _POSITIONAL or keyword.iskeyword(param.name)
        if param.kwarg_only or param.name not in kwargs or not placed:
            break
        positional.append(kwargs.pop(param.name))
    return tuple(positional), kwargs
