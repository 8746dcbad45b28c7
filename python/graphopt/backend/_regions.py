"""Finds the parts of a captured graph that may be a layer which is written out.

A region is a root and what computes it, as far back as plain arithmetic goes. It can be computed
anew at its root, from its leaves, with the same value and the same gradients.
"""

import collections
import heapq
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from ._layouts import example_of, name_of

_PRODUCTS = frozenset(["matmul", "bmm", "mm", "einsum", "baddbmm"])
_SEEDS = frozenset(["softmax", "rsqrt", "sqrt", "tanh", "erf", "exp"])
_OTHERS = """
view reshape permute transpose t unsqueeze squeeze expand expand_as view_as flatten unflatten
contiguous clone getitem narrow select repeat repeat_interleave to type type_as float double half
bfloat16 bool long int add sub rsub mul div truediv neg pow square reciprocal sum mean var amax
where masked_fill eq ne lt le gt ge and or invert logical_and logical_or logical_not bitwise_and
bitwise_or bitwise_not arange ones zeros full ones_like zeros_like full_like new_ones new_zeros
new_full tensor scalar_tensor tril triu diff cumsum cat dropout
"""
_PLAIN = _PRODUCTS | _SEEDS | frozenset(_OTHERS.split())
_IN_PLACE = {
    operator.iadd,
    operator.isub,
    operator.imul,
    operator.itruediv,
    operator.iand,
    operator.ior,
}
_WRITING_OPERATOR = re.compile(
    "setitem|i(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor|[lr]shift)"
)
# Several times the nodes of an attention with its masks, and the steps from a seed to its root.
_MOST_MEMBERS, _MOST_STEPS = 256, 12

# The dtype of each kind of device on which autocast is on.
Autocast = tuple[tuple[str, torch.dtype], ...]


def current_autocast() -> Autocast:
    kinds = (kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)


def _entered(
    outer: Autocast, kind: str, dtype: Any = None, enabled: bool = True, *_: Any
) -> Autocast:
    others = tuple(one for one in outer if one[0] != kind)
    own = dtype or dict(outer).get(kind) or torch.get_autocast_dtype(kind)
    return tuple(sorted((*others, (kind, own)))) if enabled else others


def kind_of(node: Node) -> str:
    """The same for a function, a method, and the forms that work in place."""
    if node.target is getattr:
        return "transpose" if node.args[1] in ("T", "mT") else "size"
    return name_of(node).removeprefix("i" if node.target in _IN_PLACE else "").strip("_")


def dropout_chance(node: Node) -> Any:
    """0 for all but a dropout that draws."""
    if kind_of(node) != "dropout":
        return 0
    given = dict(zip(("input", "p", "training"), node.args, strict=False)) | dict(node.kwargs)
    return given.get("p", 0.5) if given.get("training", given.get("train", True)) else 0


def _tensors(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(example_of(node)) if isinstance(leaf, torch.Tensor)]


def _storages(node: Node) -> set[StorageWeakRef]:
    plain = (t for t in _tensors(node) if type(t) is FakeTensor and t.layout == torch.strided)
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in plain}


def _is_tracked(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in _tensors(node))


def _is_seed(node: Node) -> bool:
    is_root = kind_of(node) == "pow" and node.args[1:] in ((0.5,), (-0.5,))
    return is_root or kind_of(node) in _SEEDS


def _readers(node: Node) -> list[Node]:
    """Its users, but for those that only ask for its sizes."""
    sizes = ("size", "sym_size", "dim", "numel", "stride")
    return [user for user in node.users if kind_of(user) not in sizes or _tensors(user)]


def _may_write(node: Node) -> list[Node]:
    """The operands that it may write."""
    name, operands = name_of(node), node.all_input_nodes
    if node.op == "output" or node.target is getattr:
        return []
    if not name or "out" in node.kwargs or name.startswith("_foreach"):
        return operands
    in_operator = getattr(node.target, "__module__", "") == "_operator" or name.startswith("__")
    if in_operator:
        return operands[:1] if _WRITING_OPERATOR.fullmatch(name.strip("_")) else []
    code = getattr(node.target, "__code__", None)
    given = dict(zip(code.co_varnames, node.args, strict=False)) if code else {}
    return operands[:1] if name.endswith("_") or (given | dict(node.kwargs)).get("inplace") else []


def weight_behind(node: Node) -> torch.nn.Parameter | None:
    while (
        node.op != "placeholder"
        and kind_of(node) in ("t", "transpose", "to")
        and node.all_input_nodes
    ):
        node = node.all_input_nodes[0]
    value = example_of(node)
    return value if isinstance(value, torch.nn.Parameter) else None


class Region(NamedTuple):
    seed: str
    members: list[Node]  # in order, so that the root is last
    leaves: list[Node]
    autocast: Autocast


@dataclass
class Regions:
    graph: Graph
    outer: Autocast
    may_draw: bool

    def __post_init__(self) -> None:
        self.autocast: dict[Node, Autocast] = {}
        self._position: dict[Node, int] = {}
        self._writers: dict[StorageWeakRef, list[Node]] = collections.defaultdict(list)
        self._makers: dict[StorageWeakRef, Node] = {}
        states = [self.outer]
        for position, node in enumerate(self.graph.nodes):
            self._position[node], self.autocast[node] = position, states[-1]
            if node.target is torch.amp._enter_autocast:
                states.append(_entered(states[-1], *node.args))
            elif node.target is torch.amp._exit_autocast and len(states) > 1:
                states.pop()
            for storage in _storages(node):
                self._makers.setdefault(storage, node)
            for storage in (storage for one in _may_write(node) for storage in _storages(one)):
                self._writers[storage].append(node)

    def __iter__(self) -> Iterator[Region]:
        """The graph may be edited meanwhile. New nodes are leaves of later regions."""
        roots: set[Node] = set()
        for seed in [node for node in self._position if _is_seed(node) and _is_tracked(node)]:
            root = self._root_of(seed)
            if (
                root is not None
                and root.users
                and root not in roots
                and (region := self._around(root, kind_of(seed)))
            ):
                roots.add(root)
                yield region

    def _is_plain(self, node: Node, root: Node) -> bool:
        kind, tensors, operands = kind_of(node), _tensors(node), node.all_input_nodes
        if (
            kind not in _PLAIN
            or node not in self._position
            or len(tensors) != 1
            or "out" in node.kwargs
        ):
            return False
        if any(type(t) is not FakeTensor for one in (node, *operands) for t in _tensors(one)):
            return False
        if any(_tensors(one) and not isinstance(example_of(one), torch.Tensor) for one in operands):
            return False
        if kind in _PRODUCTS and any(weight_behind(one) is not None for one in operands):
            return False
        if dropout_chance(node) != 0 and not (
            self.may_draw and _is_tracked(node) and not _may_write(node)
        ):
            return False
        if not tensors[0].is_floating_point():
            return True
        # A call under no_grad must not start a gradient when it is made again.
        sources = operands[:1] if kind in ("to", "type_as", "view_as", "expand_as") else operands
        return self.autocast[node] == self.autocast[root] and _is_tracked(node) == any(
            map(_is_tracked, sources)
        )

    def _root_of(self, seed: Node) -> Node | None:
        """The product behind a softmax, or else the last arithmetic in a line from the seed."""
        node, root = seed, None
        for _ in range(_MOST_STEPS):
            readers = _readers(node)
            if kind_of(seed) == "exp":
                readers = [reader for reader in readers if kind_of(reader) != "sum"]
            if len(readers) != 1 or not self._is_plain(readers[0], seed) or _may_write(readers[0]):
                break
            node = readers[0]
            if kind_of(node) in _PRODUCTS:
                return node if kind_of(seed) in ("softmax", "exp") else root
            if kind_of(node) in ("mul", "div", "truediv", "add") and kind_of(seed) not in (
                "softmax",
                "exp",
            ):
                root = node
        return root

    def _members(self, root: Node, barred: set[StorageWeakRef]) -> set[Node]:
        members: set[Node] = set()
        seen, pending = {root}, [(-self._position[root], root)]
        while pending and len(members) < _MOST_MEMBERS:
            _, node = heapq.heappop(pending)
            # A hook, or any other user, must go on seeing all of a gradient.
            is_own = node is root or not _is_tracked(node) or members.issuperset(_readers(node))
            if not (is_own and self._is_plain(node, root) and barred.isdisjoint(_storages(node))):
                continue
            members.add(node)
            operands = node.all_input_nodes
            writers = [
                w for one in operands for s in _storages(one) for w in self._writers.get(s, ())
            ]
            for one in (*operands, *writers):
                if (
                    one not in seen
                    and self._position.get(one, self._position[node]) < self._position[node]
                ):
                    seen.add(one)
                    heapq.heappush(pending, (-self._position[one], one))
        return members

    def _around(self, root: Node, seed: str) -> Region | None:
        def writers(storage: StorageWeakRef) -> list[Node]:
            return [
                w
                for w in self._writers.get(storage, ())
                if self._position[w] <= self._position[root]
            ]

        # Memory that is written belongs to the region with all its writes, or not at all.
        barred: set[StorageWeakRef] = set()
        while True:
            members = self._members(root, barred)
            written = {s for node in members for s in _storages(node) if writers(s)}
            torn = {s for s in written if not members.issuperset([self._makers[s], *writers(s)])}
            if not torn:
                break
            barred |= torn
        ordered = sorted(members, key=self._position.__getitem__)
        leaves = dict.fromkeys(
            one for node in ordered for one in node.all_input_nodes if one not in members
        )
        for node in ordered:
            shared = (s for one in node.all_input_nodes if one in leaves for s in _storages(one))
            if any(self._position[w] >= self._position[node] for s in shared for w in writers(s)):
                return None
        return Region(seed, ordered, list(leaves), self.autocast[root]) if root in members else None
