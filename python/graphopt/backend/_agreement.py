"""Proves that a value is the same on every rank of a process group."""

import hashlib
import operator
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import Node, map_arg

from graphopt import Error

from ._fx import aten, collectives, outside_tracing, tensors

_SAME_FOR_ALL = (
    collectives.all_reduce.default,
    collectives.all_gather_into_tensor.default,
    collectives.broadcast.default,
)
_MOST_CONSTANT_ELEMENTS = 64
# For each group, whether its ranks had the same program, by this rank's.
_verdicts = weakref.WeakKeyDictionary[Any, dict[str, bool]]()


def group_of(collective: Node) -> Any:
    """None if it is only known at run time."""
    name = collective.args[-1]
    return dist.distributed_c10d._resolve_process_group(name) if isinstance(name, str) else None


def covers(group: Any, other: Any) -> bool:
    if group is None:
        return False
    return set(dist.get_process_group_ranks(group)) >= set(dist.get_process_group_ranks(other))


def _is_function_of_operands(node: Node) -> bool:
    if node.target in (operator.getitem, collectives.wait_tensor.default):
        return True
    return (
        getattr(node.target, "namespace", None) == "aten"
        and bool(tensors(node))
        and not node.target._schema.is_mutable
        and "empty" not in node.target.name()
        and torch.Tag.nondeterministic_seeded not in node.target.tags
        and torch.Tag.nondeterministic_bitwise not in node.target.tags
        and node.target is not aten.as_strided.default
    )


def derive(nodes: Iterable[Node], group: Any, known: Mapping[Node, Any]) -> list[str] | None:
    """The calls that compute these from what all ranks share, or None if anything else enters.

    `known` gives inputs that are the same across a group. Sizes are not among what is shared.
    """
    steps = []
    seen = set()
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        if node in known or node.target in _SAME_FOR_ALL:
            if not covers(known[node] if node in known else group_of(node), group):
                return None
            steps.append(node.name)
        elif node.op == "get_attr":
            constant = operator.attrgetter(node.target)(node.graph.owning_module)
            if not isinstance(constant, torch.Tensor) or constant.numel() > _MOST_CONSTANT_ELEMENTS:
                return None
            with outside_tracing():
                steps.append(f"{node.name} = {constant.dtype} {constant.tolist()}")
        elif node.op == "call_function" and _is_function_of_operands(node):
            steps.append(spell(node))
            stack += node.all_input_nodes
        else:
            return None
    return steps


def spell(node: Node) -> str:
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.name)
    return f"{node.name} = {node.target}{args}{[kwargs[k] for k in kwargs if k != 'device']}"


def same_on_all_ranks(program: Iterable[str], group: Any) -> bool:
    """Compares text with the other ranks, which must be asking too, unless they have before.

    Each rank traces its own graph, so a number in it may have come from the rank. The group's
    store carries the comparison, which keeps it out of the order of collectives.
    """
    if dist.get_backend(group) == "fake":
        return True
    digest = hashlib.sha256("\n".join(program).encode()).hexdigest()
    verdicts = _verdicts.setdefault(group, {})
    if digest not in verdicts:
        store = group.get_group_store()
        keys = [f"graphopt/program/{len(verdicts)}/{rank}" for rank in range(group.size())]
        store.set(keys[group.rank()], digest)
        try:
            verdicts[digest] = {store.get(key) for key in keys} == {digest.encode()}
        except RuntimeError as error:
            raise Error(
                "the other ranks did not compile this all-gather and its quantize; if the ranks' "
                "graphs differ, pass the option disable='distributed.*'"
            ) from error
    return verdicts[digest]
