"""Makes each window that a functionalized call writes a base of its own, and a window again."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from graphopt._fx import functionalized, memory
from graphopt._fx.emitter import Emitter
from graphopt._fx.functionalized import SLICE, V2, Kernel, Written
from graphopt._fx.regions import Region, region_of

aten = torch.ops.aten


def replace(old: Iterable[Node], new: Node) -> None:
    for node in list(old):
        node.replace_all_uses_with(new)
        node.graph.erase_node(node)


def erase_with_items(node: Node) -> None:
    for item in list(node.users):
        erase_with_items(item)
    node.graph.erase_node(node)


def _is_reshape(base: Node, window: Mapping[str, Any]) -> bool:
    if "size" not in window:
        return False
    whole = base.meta["val"]
    size, stride, offset, _ = region_of(base, window)
    step = 1
    for length, given in zip(reversed(size), reversed(stride), strict=True):
        if not (memory.same_sizes(length, 1) or memory.same_sizes(given, step)):
            return False
        step = step * length
    sizes = [whole.numel(), whole.storage_offset()], [step, offset]
    return memory.is_row_major(whole) and memory.same_sizes(*sizes)


def _as_slice(base: Node, region: Region) -> tuple[int, Any, Any] | None:
    """A pattern can hold a slice, but no as_strided."""
    whole = region_of(base)
    if len(region.shape) != len(whole.shape):
        return None
    for dim, stride in enumerate(whole.strides):
        if statically_known_true(stride > 0):
            start = (region.offset - whole.offset) // stride
            bounds = dim, start, start + region.shape[dim]
            inside = statically_known_true(start >= 0) and statically_known_true(
                bounds[2] <= whole.shape[dim]
            )
            if inside and region.equals(region_of(base, dict(zip(SLICE, bounds, strict=True)))):
                return bounds
    return None


def _part(emitter: Emitter, base: Node, region: Region) -> Node:
    if bounds := _as_slice(base, region):
        return emitter.node(aten.slice.Tensor, base, *bounds)
    return emitter.node(
        aten.as_strided.default, base, [*region.shape], [*region.strides], region.offset
    )


def view_of(emitter: Emitter, base: Node, window: Mapping[str, Any]) -> Node:
    if not window:
        return base
    if _is_reshape(base, window):
        return emitter.node(aten.view.default, base, list(window["size"]))
    return _part(emitter, base, region_of(base, window))


def _scatter(emitter: Emitter, base: Node, part: Node, window: Mapping[str, Any]) -> Node:
    if _is_reshape(base, window):
        return emitter.node(aten.view.default, part, list(base.meta["val"].shape))
    if bounds := _as_slice(base, region := region_of(base, window)):
        return emitter.node(aten.slice_scatter.default, base, part, *bounds)
    layout = [*region.shape], [*region.strides], region.offset
    return emitter.node(aten.as_strided_scatter.default, base, part, *layout)


def _call_again(emitter: Emitter, old: Node, kernel: Kernel) -> Node:
    """With other bases. The op's own results move to the new node."""
    new = emitter.node(V2, kernel.op, **kernel.v2_arguments())
    new.meta |= {key: held for key, held in old.meta.items() if key.startswith("graphopt_")}
    for index in range(kernel.first_version()):
        for item in functionalized.items(old, index):
            item.replace_input_with(old, new)
    return new


@dataclasses.dataclass
class Opened:
    """The views that stand for the windows of one base, and the nodes that write them back."""

    windows: list[Mapping[str, Any]]
    views: list[Node]
    scatters: list[Node]
    # Views of the old base, for those of the new one that no window touches.
    untouched: list[Node] = dataclasses.field(default_factory=list)

    def shorten(self, emitter: Emitter, base: Node, parts: list[Node]) -> None:
        """Lets what is read of the new base come straight from the call, or from before it."""
        regions = [region_of(base, window) for window in self.windows]
        for view in memory.views_of(self.scatters[-1])[1:]:
            value = view.meta.get("val")
            readers = [user for user in view.users if memory.reads(user, view)]
            if not isinstance(value, torch.Tensor) or value.dtype != regions[0].dtype:
                continue
            # What is returned or copied must stay a view of the whole.
            readers = [u for u in readers if u.op != "output" and not memory.mutates(u)]
            readers = [u for u in readers if not functionalized.is_base_of(view, u)]
            own = region_of(view)
            same = next((p for p, r in zip(parts, regions, strict=True) if own.equals(r)), None)
            if readers and same is None and all(map(own.misses, regions)):
                with emitter.at(parts[0].args[0], view):
                    self.untouched.append(same := _part(emitter, base, own))
            for reader in readers if same else ():
                reader.replace_input_with(view, same)

    def close(self, emitter: Emitter) -> None:
        """Whichever call now writes the views, as the one before did, writes their base."""
        if any(node._erased for node in (*self.views, *self.scatters)):
            return
        parts = [[*filter(_is_tensor, scatter.all_input_nodes)][-1] for scatter in self.scatters]
        node = parts[0].args[0] if parts[0].args else None
        if not isinstance(node, Node) or not (kernel := functionalized.read(node)):
            return
        olds = functionalized.versions(node, kernel)
        places = [kernel.bases.index(view) for view in self.views if view in kernel.bases]
        if len(places) < len(parts) or any(
            p not in olds[i] for p, i in zip(parts, places, strict=True)
        ):
            return
        kept = [i for i in range(len(kernel.bases)) if i not in places]
        moved = {i: Written(len(kept), w) for i, w in zip(places, self.windows, strict=True)}
        named = kernel.map_written(
            lambda w: moved.get(w.base) or Written(kept.index(w.base), w.window)
        )
        bases = [*(kernel.bases[i] for i in kept), self.views[0].args[0]]
        first = kernel.first_version()
        with emitter.at(node, node):
            new = _call_again(emitter, node, Kernel(kernel.op, named, bases))
            whole = emitter.item(new, first + len(kept))
            self.scatters[-1].replace_all_uses_with(whole)
            for scatter in reversed(self.scatters):
                node.graph.erase_node(scatter)
            for i, old in enumerate(olds):
                if i in kept:
                    replace(old, emitter.item(new, first + kept.index(i)))
                elif any(item.users for item in old):
                    replace(old, view_of(emitter, whole, moved[i].window))
            for view in self.untouched:
                if later := [user for user in view.users if user > node]:
                    again = _part(emitter, whole, region_of(view))
                    view.replace_all_uses_with(again, later.__contains__)
        erase_with_items(node)
        for view in (*self.views, *self.untouched):
            if not view.users and not view._erased:
                view.graph.erase_node(view)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta["val"], torch.Tensor)


def open_windows(emitter: Emitter, node: Node, kernel: Kernel) -> list[Opened]:
    """It leaves a call as it is if two of its windows may overlap."""
    written = kernel.written()
    groups = [[w for w in written if w.base == i] for i in range(len(kernel.bases))]
    for base, group in zip(kernel.bases, groups, strict=True):
        regions = [region_of(base, item.window) for item in group]
        if not all(a.misses(b) for i, a in enumerate(regions) for b in regions[:i]):
            return []
    all_opened = []
    with emitter.at(node, node):
        named = kernel.map_written(lambda w: view_of(emitter, kernel.bases[w.base], w.window))
        plain = functionalized.of_call(kernel.op, named)
        new = _call_again(emitter, node, plain)
        olds = functionalized.versions(node, kernel)
        for base, group, old in zip(kernel.bases, groups, olds, strict=True):
            places, windows = [*map(written.index, group)], [item.window for item in group]
            parts = [emitter.item(new, plain.first_version() + place) for place in places]
            versions = [base]
            for part, window in zip(parts, windows, strict=True):
                versions.append(_scatter(emitter, versions[-1], part, window) if window else part)
            replace(old, versions[-1])
            if any(windows):
                opened = Opened(windows, [plain.bases[place] for place in places], versions[1:])
                all_opened.append(opened)
                if not _is_reshape(base, windows[0]):
                    opened.shorten(emitter, base, parts)
    erase_with_items(node)
    return all_opened
