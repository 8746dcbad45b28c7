"""Tells quickly that a pattern cannot be in a graph, by which ops read which.

It must never stop a match. So ops that canonicalizing turns into one another, or that another rank
would give, are of one kind, and those that it may remove or merge are seen through.
"""

import collections
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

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


def _links(nodes: Iterable[Node], kinds: Mapping[Node, str]) -> Iterator[tuple[Node, Node]]:
    """From the node that gives a tensor to one that reads it, past all that are seen through."""
    origins: dict[Node, Node] = {}
    for node in nodes:
        if kinds[node]:
            yield from ((origins[x], node) for x in node._input_nodes if x in origins)
            origins[node] = node
        elif (operand := _passed_on(node)) in origins:
            origins[node] = origins[operand]


def _passed_on(node: Node) -> Any:
    first = node.args[0] if node.args else None
    return first if isinstance(first, Node) and not memory.reads_only_shape(node.target) else None


class Sieve(NamedTuple):
    kinds: frozenset[str]
    edges: frozenset[Edge]
    loose: frozenset[str]  # the kinds of the nodes that are on none of the edges


def sieve_of(nodes: list[Node]) -> Sieve:
    kinds = {node: kind_of(node) for node in nodes}
    # A bias is a part of its product at some ranks and strides, and a node of its own at others.
    for node, kind in kinds.items():
        if kind == "add" and any(
            kinds.get(memory.owner_of(x)) == "product" for x in node.all_input_nodes
        ):
            kinds[node] = "product"
    links = [
        (a, b)
        for a, b in _links(nodes, kinds)
        if "product" not in (kinds[a], kinds[b]) and not kinds[a] == kinds[b] == "bound"
    ]
    edges, linked = (
        {(kinds[a], kinds[b]) for a, b in links},
        {node for link in links for node in link},
    )
    # A bound may be several nodes in another spelling, not all of which have its edges.
    loose = {kind for node, kind in kinds.items() if kind == "bound" or node not in linked} - {""}
    return Sieve(frozenset(kinds.values()) - {""}, frozenset(edges), frozenset(loose))


class Census:
    """Of a stretch of a graph."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._kinds = kinds = {node: kind_of(node) for node in nodes}
        self.kinds = set(kinds.values())
        self.edges: dict[Edge, list[Node]] = collections.defaultdict(list)
        for link in _links(nodes, kinds):
            self.edges[kinds[link[0]], kinds[link[1]]] += link

    def may_have(self, sieve: Sieve) -> bool:
        return sieve.kinds <= self.kinds and sieve.edges <= self.edges.keys()

    def around(self, sieves: Collection[Sieve]) -> list[Node]:
        """The nodes that a match of one of them may have, in their order."""
        kinds = self._kinds
        loose = {kind for sieve in sieves for kind in sieve.loose}
        loose |= {"add"} if "product" in loose else set()
        if not all(sieve.kinds for sieve in sieves):
            loose.add("")
        kept = {
            node
            for edge in {e for sieve in sieves for e in sieve.edges}
            for node in self.edges[edge]
        }
        kept.update(node for node, kind in kinds.items() if kind in loose)
        pending = list(kept)
        while pending:
            node = pending.pop()
            near = [x for x in node._input_nodes if x not in kept and kinds.get(x) == ""]
            pending += near
            kept.update(near)
        # A result may be a view or a cast of an argument.
        operands = {operand for node in kept for operand in node._input_nodes}
        for node, kind in kinds.items():
            if not kind and ((operand := _passed_on(node)) in kept or operand in operands):
                kept.add(node)
        return [node for node in kinds if node in kept]
