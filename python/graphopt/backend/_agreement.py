"""Proves that a value is the same on every rank of a process group."""

import hashlib
import operator
import re
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import Node, map_arg

from graphopt import Error
from graphopt._fx.calls import value_of

from ._fx import OF_RECIPE, aten, collectives, outside_tracing, tensors

_SAME_FOR_ALL = (
    collectives.all_reduce.default,
    collectives.all_gather_into_tensor.default,
    collectives.broadcast.default,
)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_MOST_CONSTANT_ELEMENTS = 64
_RANGES = {448, 57344}
_OF_LIBRARIES = re.compile("__import_torch|__(kw)?defaults__|group_name$")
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


def derive(nodes: Iterable[Node], group: Any, known: Collection[Node]) -> list[Node] | None:
    """The nodes that compute these from what all ranks share, or None if anything else enters.

    The caller will make the `known` nodes the same on all ranks. Sizes are not shared.
    """
    seen: dict[Node, None] = {}
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if node in seen:
            continue
        seen[node] = None
        if node in known:
            continue
        if node.target in _SAME_FOR_ALL:
            if not covers(group_of(node), group):
                return None
        elif node.op == "get_attr":
            constant = value_of(node)
            if not isinstance(constant, torch.Tensor) or constant.numel() > _MOST_CONSTANT_ELEMENTS:
                return None
        elif node.op == "call_function" and _is_function_of_operands(node):
            stack += node.all_input_nodes
        else:
            return None
    return list(seen)


def spell(nodes: list[Node], known: Collection[Node]) -> list[str]:
    """Without names or sizes, so that a rank that compiles again for new sizes says the same."""
    numbers = {node: i for i, node in enumerate(nodes)}
    lines = []
    for node in nodes:
        if node.op == "get_attr":
            with outside_tracing():
                lines.append(f"{value_of(node).dtype} {value_of(node).tolist()}")
        elif node in known or node.target in _SAME_FOR_ALL or node.target in _RESHAPES:
            lines.append(str(node.target))
        else:
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: f"%{numbers.get(n)}")
            lines.append(f"{node.target}{args}{[kwargs[k] for k in kwargs if k != 'device']}")
    return lines


def holds_a_number(node: Node) -> bool:
    """Whether it holds a value from the user's Python, other than a format's range."""
    if node.op == "get_attr":
        return True
    if node.meta.get(OF_RECIPE):
        return False
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return not node.all_input_nodes
    numbers = {n for n in (*node.args, *node.kwargs.values()) if isinstance(n, int | float)}
    is_clamp = node.target.overloadpacket in (aten.clamp, aten.clamp_min, aten.clamp_max)
    return bool({abs(number) for number in numbers} - (_RANGES if is_clamp else set()))


def numbers_may_change() -> bool:
    """Whether Dynamo took a Python variable for a constant. It compiles again when that changes."""
    guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
    return any(
        guard.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH")
        and not _OF_LIBRARIES.search(guard.name)
        for guard in guards
    )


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
