"""The two higher-order ops by which PyTorch spells a call of a mutating op as a pure one.

Both give the op's own results, and then a new version of each base. In the first, each tensor that
the op writes is a base. In the second it may be a window of one.
"""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch.fx import Node

from graphopt._fx.memory import is_op

aten = torch.ops.aten
V1, V2 = auto_functionalized, auto_functionalized_v2
SLICE = ("slice_dim", "slice_start", "slice_end")
STRIDED = ("size", "stride", "storage_offset")


class Written(NamedTuple):
    """A tensor that a call writes."""

    base: int  # a position in Kernel.bases
    window: Mapping[str, Any] = {}  # by the names in SLICE or STRIDED, or empty for all of the base


class Kernel(NamedTuple):
    op: Any
    named: dict[str, Any]  # with a Written for each tensor that it writes
    bases: list[Node]

    def written(self) -> list[Written]:
        """In the order of the op's parameters."""
        args = [self.named.get(name) for name in written_names(self.op)]
        items = (item for arg in args for item in (arg if isinstance(arg, list) else [arg]))
        return [item for item in items if item is not None]

    def map_written(self, function: Any) -> dict[str, Any]:
        def one(item: Any) -> Any:
            return None if item is None else function(item)

        changed = {
            name: [*map(one, arg)] if isinstance(arg := self.named.get(name), list) else one(arg)
            for name in written_names(self.op)
        }
        return self.named | changed

    def is_plain(self) -> bool:
        """Whether each tensor that it writes is a whole base of its own."""
        written = self.written()
        return not any(item.window for item in written) and len(written) == len(self.bases)

    def first_version(self) -> int:
        """The place of the first base among the results."""
        return max(1, len(self.op._schema.returns))

    def v2_arguments(self) -> dict[str, Any]:
        kwargs = dict(self.named)
        for name in written_names(self.op):
            arg = kwargs.pop(name, None)
            items = {f"_{name}": arg}
            if _is_list(self.op, name):
                kwargs[f"_{name}_length"] = None if arg is None else len(arg)
                items = {f"_{name}_{i}": item for i, item in enumerate(arg or ())}
            for prefix, item in items.items():
                kwargs[f"{prefix}_base_index"] = item and item.base
                kwargs |= {f"{prefix}_{key}": x for key, x in (item.window if item else {}).items()}
        return kwargs | {"_all_bases": self.bases}


def written_names(op: Any) -> list[str]:
    return [p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write]


def _is_list(op: Any, name: str) -> bool:
    return any(p.name == name and "List" in str(p.type) for p in op._schema.arguments)


def is_kernel(op: Any) -> bool:
    """Whether it writes operands, and returns none of them."""
    return (
        is_op(op)
        and op._schema.is_mutable
        and op.namespace not in ("aten", "inductor")
        and not any(result.alias_info for result in op._schema.returns)
    )


def op_of(node: Node) -> Any:
    """Its target, or the op that it wraps."""
    return node.args[0] if node.target is V1 or node.target is V2 else node.target


def of_call(op: Any, named: Mapping[str, Any]) -> Kernel:
    bases: list[Node] = []

    def note(tensor: Node) -> Written:
        bases.append(tensor)
        return Written(len(bases) - 1)

    return Kernel(op, Kernel(op, dict(named), []).map_written(note), bases)


def read(node: Node) -> Kernel | None:
    """None unless it is one of the two wrappers, around a kernel."""
    op, kwargs = op_of(node), dict(node.kwargs)
    if op is node.target or not is_kernel(op):
        return None
    kwargs.pop("_only_clone_these_tensors", None)
    if node.target is V1:
        return of_call(op, kwargs)

    def take(prefix: str) -> Written | None:
        kwargs.pop(f"{prefix}_alias", None)
        names = [name for name in (*SLICE, *STRIDED) if f"{prefix}_{name}" in kwargs]
        window = {name: kwargs.pop(f"{prefix}_{name}") for name in names}
        base = kwargs.pop(f"{prefix}_base_index")
        return None if base is None else Written(base, window)

    kwargs.pop("_only_clone_these_bases", None)
    bases = list(kwargs.pop("_all_bases"))
    for name in written_names(op):
        if not _is_list(op, name):
            kwargs[name] = take(f"_{name}")
        elif (length := kwargs.pop(f"_{name}_length")) is not None:
            kwargs[name] = [take(f"_{name}_{i}") for i in range(length)]
    return Kernel(op, kwargs, bases)


def is_base_of(tensor: Node, node: Node) -> bool:
    kernel = read(node)
    return kernel is not None and tensor in kernel.bases


def items(whole: Node, index: int) -> list[Node]:
    return [u for u in whole.users if u.target is operator.getitem and u.args[1] == index]


def versions(node: Node, kernel: Kernel) -> list[list[Node]]:
    """For each base, the nodes that pick its new version."""
    first = kernel.first_version()
    if node.target is V2:
        return [items(node, first + i) for i in range(len(kernel.bases))]
    found: list[list[Node]] = []
    for index, name in enumerate(written_names(kernel.op), first):
        arg = kernel.named.get(name)
        if isinstance(arg, list):
            places = [i for i, item in enumerate(arg) if item is not None]
            found += [[x for part in items(node, index) for x in items(part, i)] for i in places]
        elif arg is not None:
            found.append(items(node, index))
    return found


def results(node: Node, kernel: Kernel) -> list[torch.Tensor]:
    """Of a plain call: its own tensors, and then the versions in the order of the parameters."""
    value, first = node.meta["val"], kernel.first_version()
    own, new = (torch.utils._pytree.tree_leaves(part) for part in (value[:first], value[first:]))
    new = [tensor for tensor in new if tensor is not None]
    return [x for x in own if x is not None] + [new[item.base] for item in kernel.written()]
