"""Gives calls of mutating ops one pure form while rules run, and puts them in place again."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from graphopt._fx import calls, functionalized, memory
from graphopt._fx.emitter import Emitter
from graphopt._fx.functionalized import SLICE, STRIDED, V1, V2, Kernel, Written

aten = torch.ops.aten
_COPY = aten.copy_.default


def wrappers(graph: Graph) -> list[Node]:
    found = (graph.find_nodes(op="call_function", target=target) for target in (V1, V2))
    return sorted(node for nodes in found for node in nodes)


def _replace(old: Iterable[Node], new: Node) -> None:
    for node in list(old):
        node.replace_all_uses_with(new)
        node.graph.erase_node(node)


def _erase_with_items(node: Node) -> None:
    for item in list(node.users):
        _erase_with_items(item)
    node.graph.erase_node(node)


def _is_reshape(base: Node, window: Mapping[str, Any]) -> bool:
    if "size" not in window:
        return False
    whole = base.meta["val"]
    size, stride, offset = torch.fx.map_arg([window[name] for name in STRIDED], calls.value_of)
    step = 1
    for length, given in zip(reversed(size), reversed(stride), strict=True):
        if not (memory.same_sizes(length, 1) or memory.same_sizes(given, step)):
            return False
        step = step * length
    sizes = [whole.numel(), whole.storage_offset()], [step, offset]
    return memory.is_row_major(whole) and memory.same_sizes(*sizes)


def _view(emitter: Emitter, base: Node, window: Mapping[str, Any]) -> Node:
    if not window:
        return base
    if _is_reshape(base, window):
        return emitter.node(aten.view.default, base, list(window["size"]))
    if "size" in window:
        return emitter.node(aten.as_strided.default, base, *(window[name] for name in STRIDED))
    return emitter.node(aten.slice.Tensor, base, *(window[name] for name in SLICE))


def _scatter(emitter: Emitter, base: Node, part: Node, window: Mapping[str, Any]) -> Node:
    if _is_reshape(base, window):
        return emitter.node(aten.view.default, part, list(base.meta["val"].shape))
    strided = "size" in window
    op = aten.as_strided_scatter.default if strided else aten.slice_scatter.default
    return emitter.node(op, base, part, *(window[name] for name in (STRIDED if strided else SLICE)))


@dataclasses.dataclass
class _Windows:
    """The views that stand for the windows of one base, and the nodes that write them back."""

    windows: list[Mapping[str, Any]]
    views: list[Node]
    scatters: list[Node]


class Opening:
    """While it is open, each tensor that a call of these ops writes is a base of its own."""

    def __init__(self, graph: Graph, emitter: Emitter, wanted: Callable[[Any], bool]) -> None:
        self._graph, self._emitter = graph, emitter
        self._windows: list[_Windows] = []
        # Wrappers that the graph came with, and that are to stay wrappers.
        self._pure = set(wrappers(graph))
        self.had_direct_calls = False
        for node in sorted(self._pure):
            kernel = functionalized.read(node) if wanted(node.args[0]) else None
            if kernel and not kernel.is_plain():
                self._open_windows(node, kernel)
        ops = {node.target for node in graph.nodes}
        direct = {op for op in ops if functionalized.is_kernel(op) and wanted(op)}
        for node in [node for node in graph.nodes if node.target in direct] if direct else ():
            self._open_direct(node)

    def _call_again(self, old: Node, kernel: Kernel) -> Node:
        """With other bases. The op's own results move to the new node."""
        new = self._emitter.node(V2, kernel.op, **kernel.v2_arguments())
        for index in range(kernel.first_version()):
            for item in functionalized.items(old, index):
                item.replace_input_with(old, new)
        if old in self._pure:
            self._pure.add(new)
        return new

    def _open_windows(self, node: Node, kernel: Kernel) -> None:
        emitter, written = self._emitter, kernel.written()
        groups = [[w for w in written if w.base == i] for i in range(len(kernel.bases))]
        for group in groups:
            windows = [item.window for item in group]
            if len(group) > 1 and any(not w or windows.count(w) > 1 for w in windows):
                return
        with emitter.at(node, node):
            named = kernel.map_written(lambda w: _view(emitter, kernel.bases[w.base], w.window))
            opened = functionalized.of_call(kernel.op, named)
            new = self._call_again(node, opened)
            olds = functionalized.versions(node, kernel)
            for base, group, old in zip(kernel.bases, groups, olds, strict=True):
                places = [written.index(item) for item in group]
                scatters = []
                for item, place in zip(group, places, strict=True):
                    part = emitter.item(new, opened.first_version() + place)
                    base = _scatter(emitter, base, part, item.window) if item.window else part
                    scatters.append(base)
                _replace(old, base)
                if group and group[0].window:
                    views = [opened.bases[place] for place in places]
                    self._windows.append(_Windows([item.window for item in group], views, scatters))
        _erase_with_items(node)

    def _open_direct(self, node: Node) -> None:
        kernel = functionalized.of_call(node.target, calls.named_arguments(node)[0])
        owners = [memory.owner_of(x) for x in _nodes_in((node.args, node.kwargs))]
        if any(owners.count(memory.owner_of(base)) > 1 for base in kernel.bases):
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
        others = [view for view in memory.views_of(owner) if view < version and view is not tensor]
        noticing = [user for view in others for user in view.users if user > version]
        later = [user for user in tensor.users if user > version]
        if noticing or memory.is_input(owner):
            noticing += [user for user in later if memory.viewed(user) is tensor]
            stop = min([*noticing, self._graph.output_node()])
            later = [user for user in later if user < stop]
            with self._emitter.at(stop, version):
                self._emitter.node(_COPY, tensor, version)
        for user in later:
            user.replace_input_with(tensor, version)

    def close(self, in_place: bool) -> None:
        """With `in_place`, wrappers that the graph did not come with become direct calls."""
        for group in self._windows:
            self._close_windows(group)
        for node in wrappers(self._graph) if in_place else ():
            if node not in self._pure and (kernel := functionalized.read(node)):
                write_in_place(node, kernel, self._emitter)

    def _close_windows(self, group: _Windows) -> None:
        """Whichever call now writes the views, as the one before did, writes their base."""
        if any(node._erased for node in (*group.views, *group.scatters)):
            return
        parts = [scatter.all_input_nodes for scatter in group.scatters]
        parts = [
            [n for n in nodes if isinstance(n.meta["val"], torch.Tensor)][-1] for nodes in parts
        ]
        node, base = parts[0].args[0] if parts[0].args else None, group.views[0].args[0]
        if not isinstance(node, Node) or not (kernel := functionalized.read(node)):
            return
        olds = functionalized.versions(node, kernel)
        places = [kernel.bases.index(view) for view in group.views if view in kernel.bases]
        if len(places) < len(parts) or not all(
            map(list.__contains__, (olds[i] for i in places), parts)
        ):
            return
        kept = [i for i in range(len(kernel.bases)) if i not in places]
        moved = {old: Written(len(kept), w) for old, w in zip(places, group.windows, strict=True)}
        named = kernel.map_written(
            lambda w: moved.get(w.base) or w._replace(base=kept.index(w.base))
        )
        emitter, first = self._emitter, kernel.first_version()
        with emitter.at(node, node):
            new = self._call_again(
                node, Kernel(kernel.op, named, [*(kernel.bases[i] for i in kept), base])
            )
            whole = emitter.item(new, first + len(kept))
            group.scatters[-1].replace_all_uses_with(whole)
            for scatter in reversed(group.scatters):
                self._graph.erase_node(scatter)
            for i, old in enumerate(olds):
                if any(item.users for item in old):
                    window = moved[i].window if i in moved else None
                    version = (
                        _view(emitter, whole, window)
                        if window
                        else emitter.item(new, first + kept.index(i))
                    )
                    _replace(old, version)
        _erase_with_items(node)
        for view in group.views:
            if not view.users:
                self._graph.erase_node(view)


def _nodes_in(args: Any) -> list[Node]:
    """With each repeat."""
    found: list[Node] = []
    torch.fx.map_arg(args, found.append)
    return found


def is_sole_writer(node: Node, base: Node) -> bool:
    """Whether the call has the base's memory through no other argument, and each element once."""
    owner = memory.owner_of(base)
    operands = _nodes_in(node.kwargs)
    value = base.meta["val"]
    dims = zip(value.shape, value.stride(), strict=True)
    return sum(memory.owner_of(operand) is owner for operand in operands) == 1 and not any(
        memory.same_sizes(stride, 0) and not memory.same_sizes(size, 1) for size, stride in dims
    )


def _may_write(node: Node, base: Node, versions: Sequence[Node]) -> bool:
    """Whether nothing would notice if the call wrote the base itself."""
    owner = memory.owner_of(base)
    if not is_sole_writer(node, base):
        return False
    later = [reader for reader in memory.readers_of(owner) if reader > node]
    if not later:
        return not memory.is_input(owner)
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
            if _may_write(node, base, versions)
            else emitter.call(torch._prims_common.clone_preserve_strides, (base,))[0]
            for base, versions in zip(kernel.bases, olds, strict=True)
        ]
        named = kernel.map_written(lambda item: _view(emitter, bases[item.base], item.window))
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
            _replace([item], call)
    for base, versions in zip(bases, olds, strict=True):
        _replace(versions, base)
        for copy in [u for u in base.users if u.target is _COPY and u.args[:2] == (base, base)]:
            _replace([copy], base)
    _erase_with_items(node)
