"""Lets the mutating ops of a functional graph write in place, where nothing would notice."""

from collections.abc import Callable, Collection
from typing import Any

from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from graphopt import Error, _core
from graphopt._fx import declared, functionalized, in_place, memory
from graphopt._fx.emitter import Emitter
from graphopt._fx.fakes import Fakes
from graphopt._fx.recording import operands_of

from ._fx import aten, value

# In a wrapper's meta: the positions of the bases that the graph no longer needs.
_SPENT = "graphopt_spent"
_VIEWS = (
    "aten.reshape.",
    "aten.permute.",
    "aten.slice.",
    "aten.expand.",
    "aten.select.",
    "aten.view.",
)


def is_buffer(node: Node) -> bool:
    """Whether it only allocates what a kernel writes."""
    wrappers = (functionalized.V1, functionalized.V2)
    return declared.is_empty(node.target) and all(
        r.target in wrappers for r in memory.readers_of(node)
    )


def _write_back(node: Node, base: Node, versions: Collection[Node]) -> Node | None:
    """The copy of the call's result into the input that it is a version of, if that is all."""
    others = set(memory.readers_of(base)) - {node}
    copy = others.pop() if len(others) == 1 else None
    if base.op != "placeholder" or copy is None or copy.target is not aten.copy_.default:
        return None
    returned = any(r.op == "output" for version in versions for r in memory.readers_of(version))
    return copy if copy.args[0] is base and copy.args[1] in versions and not returned else None


def prepare(graph: Graph, fakes: Fakes) -> None:
    """Comes before the graph is divided."""
    emitter, copies = Emitter(graph, fakes), []
    for node in in_place.wrappers(graph):
        if (kernel := functionalized.read(node)) is None or _SPENT in node.meta:
            continue
        node.meta[_SPENT] = spent = set()
        versions = functionalized.versions(node, kernel)
        for position, base in enumerate(kernel.bases):
            owner = memory.owner_of(base)
            if not in_place.is_sole_writer(kernel, position):
                continue
            if copy := _write_back(node, base, versions[position]):
                copies.append(copy)
                spent.add(position)
            elif not memory.is_input(owner) and set(memory.readers_of(owner)) == {node}:
                spent.add(position)
            if is_buffer(owner) and memory.reads_only_shape(owner.target):
                _allocate_alone(owner, emitter)
    for copy in copies:
        copy.update_arg(1, copy.args[0])


def _allocate_alone(buffer: Node, emitter: Emitter) -> None:
    """PyTorch would else need the tensor that it is like."""
    like = value(buffer)
    try:
        with emitter.at(buffer, buffer):
            layout = list(like.shape), list(like.stride())
            alone = emitter.node(
                aten.empty_strided.default, *layout, dtype=like.dtype, device=like.device
            )
    except Error:  # A size depends on a tensor's values.
        return
    buffer.replace_all_uses_with(alone)
    buffer.graph.erase_node(buffer)


def is_handed_alone(view: _core.View, held: int) -> bool:
    """Whether the plan computes the value for one user. Rules may have merged it with another."""
    while len(view.users(held)) == 1 and (node := view.producer(held)) is not None:
        if not view.op(node).startswith(_VIEWS):
            return view.op(node) != "graphopt.opaque"
        held = operands_of(view, node)[0]
    return False


def without_copies(node: Node, is_shared: Callable[[Node], bool]) -> dict[str, Any]:
    """More keywords for a node that PyTorch runs. The plan may still need a shared tensor."""
    if _SPENT not in node.meta or (kernel := functionalized.read(node)) is None:
        return {}
    copied = [
        position
        for position, base in enumerate(kernel.bases)
        if position not in node.meta[_SPENT] or is_shared(memory.owner_of(base))
    ]
    if node.target is functionalized.V2:
        return {"_only_clone_these_bases": tuple(copied)}
    named = kernel.map_written(lambda item: item.base in copied)
    names = functionalized.written_names(kernel.op)
    return {"_only_clone_these_tensors": tuple(n for n in names if any(tree_leaves(named[n])))}
