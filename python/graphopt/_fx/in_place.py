"""Gives calls of mutating ops one pure form while rules run, and puts them in place again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from graphopt._fx import calls, functionalized, memory
from graphopt._fx.emitter import Emitter
from graphopt._fx.functionalized import V1, V2, Kernel
from graphopt._fx.regions import Region, may_touch, readers_in, region_of
from graphopt._fx.windows import Opened, erase_with_items, open_windows, replace, view_of

aten = torch.ops.aten
_COPY = aten.copy_.default
# In the meta of a wrapper that the graph came with: whether its operands overlapped even then.
_GIVEN = "graphopt_given"


def wrappers(graph: Graph) -> list[Node]:
    found = (graph.find_nodes(op="call_function", target=target) for target in (V1, V2))
    return sorted(node for nodes in found for node in nodes)


class Opening:
    """While it is open, each tensor that a call of these ops writes is a base of its own."""

    def __init__(self, graph: Graph, emitter: Emitter, wanted: Callable[[Any], bool]) -> None:
        self._graph, self._emitter = graph, emitter
        self._windows: list[Opened] = []
        self.had_direct_calls = False
        for node in wrappers(graph):
            kernel = functionalized.read(node)
            node.meta[_GIVEN] = kernel is None or bool(_overlapped(kernel))
            if kernel and wanted(kernel.op) and not kernel.is_plain():
                self._windows += open_windows(emitter, node, kernel)
        ops = {node.target for node in graph.nodes}
        direct = {op for op in ops if functionalized.is_kernel(op) and wanted(op)}
        for node in [node for node in graph.nodes if node.target in direct] if direct else ():
            self._open_direct(node)

    def _open_direct(self, node: Node) -> None:
        kernel = functionalized.of_call(node.target, calls.named_arguments(node)[0])
        if _overlapped(kernel):
            return
        self.had_direct_calls = True
        emitter, first = self._emitter, kernel.first_version()
        with emitter.at(node, node):
            new = emitter.node(V2, kernel.op, **kernel.v2_arguments())
            versions = [emitter.item(new, first + i) for i in range(len(kernel.bases))]
            if first > 1:
                node.replace_all_uses_with(new)
            elif node.users:
                own = new.meta["val"][0]
                node.replace_all_uses_with(None if own is None else emitter.item(new, 0))
        self._graph.erase_node(node)
        for base, version in zip(kernel.bases, versions, strict=True):
            self._pass_on(base, version)

    def _pass_on(self, tensor: Node, version: Node) -> None:
        """Later nodes get the version, up to the first that would notice that it is a copy."""
        owner = memory.owner_of(tensor)
        readers = readers_in(owner, [region_of(tensor)])
        own = {tensor, *(v for u in tensor.users if u > version for v in memory.views_of(u))}
        noticing = [user for user, view in readers if user > version and view not in own]
        later = [user for user in tensor.users if user > version]
        if noticing or memory.is_input(owner):
            noticing += [user for user in later if memory.viewed(user) is tensor]
            stop = min([*noticing, self._graph.output_node()])
            later = [user for user in later if user < stop]
            with self._emitter.at(stop, version):
                self._emitter.node(_COPY, tensor, version)
        for user in later:
            user.replace_input_with(tensor, version)

    def close(self, in_place: bool, for_inductor: bool) -> None:
        """With `in_place`, wrappers that the graph did not come with become direct calls."""
        for opened in self._windows:
            opened.close(self._emitter)
        for node in wrappers(self._graph):
            given = node.meta.pop(_GIVEN, None)
            if given or (kernel := functionalized.read(node)) is None:
                continue
            if in_place and given is None:
                write_in_place(node, kernel, self._emitter)
            elif for_inductor:
                _keep_apart(node, kernel, self._emitter)


def _written_regions(kernel: Kernel, position: int) -> list[Region]:
    base = kernel.bases[position]
    return [region_of(base, item.window) for item in kernel.written() if item.base == position]


def is_sole_writer(kernel: Kernel, position: int) -> bool:
    """Whether the call has what it writes of a base through no other argument."""
    others = [*kernel.bases[:position], *kernel.bases[position + 1 :]]
    names = kernel.named.keys() - functionalized.written_names(kernel.op)
    torch.fx.map_arg([kernel.named[name] for name in names], others.append)
    owner = memory.owner_of(kernel.bases[position])
    sharing = [other for other in others if memory.owner_of(other) is owner]
    regions = _written_regions(kernel, position)
    return not any(may_touch(other, regions) for other in sharing) and not any(
        region.may_repeat() for region in regions
    )


def _overlapped(kernel: Kernel) -> list[int]:
    return [i for i in range(len(kernel.bases)) if not is_sole_writer(kernel, i)]


def _lasting_copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides. Inductor removes an aten.clone, and keeps this one."""
    clone, offset = torch.ops.prims.clone.default, tensor.storage_offset()
    if memory.is_row_major(tensor) and memory.same_sizes(offset, 0):
        return clone(tensor, memory_format=torch.contiguous_format)
    end = 1 + offset + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return clone(tensor.as_strided([end], [1], 0)).as_strided(tensor.shape, tensor.stride(), offset)


def _keep_apart(node: Node, kernel: Kernel, emitter: Emitter) -> None:
    """Inductor lets a call write a base that the same call reads through another argument."""
    for position, base in enumerate(kernel.bases):
        if not is_sole_writer(kernel, position):
            with emitter.at(node, node):
                kernel.bases[position] = emitter.call(_lasting_copy, (base,), whole=True)[0]
            by_name = kernel.map_written(lambda item: kernel.bases[item.base])
            node.kwargs = kernel.v2_arguments() if node.target is V2 else by_name


def _may_write(node: Node, kernel: Kernel, position: int, versions: Sequence[Node]) -> bool:
    """Whether nothing would notice if the call wrote the base itself."""
    base = kernel.bases[position]
    owner = memory.owner_of(base)
    if not is_sole_writer(kernel, position):
        return False
    readers = readers_in(owner, _written_regions(kernel, position))
    later = [reader for reader, _ in readers if reader > node]
    if not later:
        # A later write to the rest of the base would show in the new version.
        writes = (r for r in memory.readers_of(base) if r > node and memory.mutates(r))
        return not memory.is_input(owner) and not any(writes)
    copy = min(later)
    # The next thing to happen to it is that it is overwritten.
    return (
        copy.target is _COPY
        and copy.args[0] is base
        and memory.owner_of(copy.args[1]) is not owner
        and all(reader <= copy for version in versions for reader in memory.readers_of(version))
    )


def write_in_place(node: Node, kernel: Kernel, emitter: Emitter) -> None:
    """Makes a wrapper a direct call, with a copy of each base that is still needed."""
    olds = functionalized.versions(node, kernel)
    with emitter.at(node, node):
        bases = [
            base
            if _may_write(node, kernel, position, olds[position])
            else emitter.call(torch._prims_common.clone_preserve_strides, (base,))[0]
            for position, base in enumerate(kernel.bases)
        ]
        named = kernel.map_written(lambda item: view_of(emitter, bases[item.base], item.window))
        args = []
        for param in kernel.op._schema.arguments:
            if param.kwarg_only or param.name not in named:
                break
            args.append(named.pop(param.name))
        call = emitter.node(kernel.op, *args, **named)
    first = kernel.first_version()
    for item in [item for index in range(first) for item in functionalized.items(node, index)]:
        if first > 1:
            item.replace_input_with(node, call)
        else:
            replace([item], call)
    for base, versions in zip(bases, olds, strict=True):
        replace(versions, base)
        for copy in [u for u in base.users if u.target is _COPY and u.args[:2] == (base, base)]:
            replace([copy], base)
    erase_with_items(node)
