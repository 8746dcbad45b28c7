"""Tells quickly that a pattern cannot be in a graph, by which ops read which.

It must never stop a match. So ops that canonicalizing turns into one another, or that another rank
would give, are of one kind, and those that it may remove or merge are seen through.
"""

import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from graphopt._fx import functionalized, memory

Edge = tuple[str, str]
_SEEN_THROUGH = re.compile(
    r"(unsafe_)?view(_as)?|reshape(_as)?|expand(_as)?|broadcast_to|(un)?(squeeze|flatten)|slice|narrow"
    r"|t|transpose|permute|movedim|swap(axes|dims)|numpy_T|m?[TH]|alias|detach|clone|contiguous|copy"
    r"|to(_copy)?|type_as|convert_element_type|lift_fresh(_copy)?|dropout|scalar_tensor"
    r"|(new_)?(empty|zeros|ones|full)(_like|_strided|_permuted)?"
)
_KINDS = {
    "product": re.compile(r"b?mm|addmm|baddbmm|matmul|linear|mv|dot"),
    "convolution": re.compile(r"conv\w*"),
    "bound": re.compile(
        r"a?(max|min)|maximum|minimum|clamp\w*|clip|hardtanh|where|masked_fill|[lg][te]|ne|isnan"
        r"|abs|neg|linalg_vector_norm"
    ),
}


@functools.cache
def _kind_of(target: Any) -> str:
    if not memory.is_op(target):
        return ""
    namespace, _, name = target._schema.name.partition("::")
    if namespace not in ("aten", "prims"):
        return target._schema.name
    name = name.strip("_")
    if _SEEN_THROUGH.fullmatch(name):
        return ""
    return next((kind for kind, names in _KINDS.items() if names.fullmatch(name)), name)


def kind_of(node: Node) -> str:
    """Empty for a node that is seen through."""
    return _kind_of(functionalized.op_of(node))


def kinds_of(targets: Iterable[Any]) -> set[str]:
    return set(map(_kind_of, targets))


@functools.cache
def is_composite(target: Any) -> bool:
    """Whether only a graph that was traced before dispatch has it."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not memory.is_op(target) or target.name().startswith(("aten::reshape", "aten::sym_")):
        return False
    return torch._C._dispatch_has_kernel(target.name()) and (
        torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), key)
    )


def edges_of(nodes: Iterable[Node], kinds: dict[Node, str] | None = None) -> set[Edge]:
    """From the kind that gives a tensor to the kind that reads it."""
    origins: dict[Node, str] = {}
    edges = set()
    for node in nodes:
        if kind := kinds[node] if kinds else kind_of(node):
            edges.update((origins.get(operand, ""), kind) for operand in node._input_nodes)
            origins[node] = kind
        elif node.args and isinstance(node.args[0], Node) and not memory.reads_only_shape(node.target):
            origins[node] = origins.get(node.args[0], "")
    return edges


class Sieve(NamedTuple):
    kinds: frozenset[str]
    edges: frozenset[Edge]


def sieve_of(nodes: list[Node]) -> Sieve:
    kinds = {node: kind_of(node) for node in nodes}
    # A bias is a part of its product at some ranks and strides, and a node of its own at others.
    for node, kind in kinds.items():
        if kind == "add" and any(kinds.get(memory.owner_of(x)) == "product" for x in node.all_input_nodes):
            kinds[node] = "product"
    edges = {(a, b) for a, b in edges_of(nodes, kinds) if a not in ("", "product") and b != "product" and (a, b) != ("bound", "bound")}
    return Sieve(frozenset(kinds.values()) - {""}, frozenset(edges))
