"""Which nodes of an FX graph share memory, which write it, and how tensors lie in it."""

import functools
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# Names of functions that write a tensor, or change how later calls behave.
_WRITING = re.compile(r"_mutation$|setitem$|^wrap_|(^|_)(set|enter|exit|seed)(_|$)")
_UNDECLARED_VIEW = re.compile(r"aten::(_?unsafe_(view|split|chunk)|lift$)|_c10d_functional::wait")
_SHAPE_READER = re.compile(
    r"aten::(sym_(size|numel|stride|storage_offset)|(empty|zeros|ones|full)_like"
    r"|new_(empty|empty_strided|zeros|ones|full))(\.\w+)?"
)


def is_op(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def mutates(node: Node) -> bool:
    if not node.op.startswith("call_"):
        return False
    if is_op(node.target):
        return bool(node.target._schema.is_mutable)
    name = str(getattr(node.target, "__name__", node.target))
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return bool(_WRITING.search(name))
    in_place = name.endswith("_") and getattr(node.target, "__module__", "") != "_operator"
    return (
        node.op == "call_module" or in_place or "out" in node.kwargs or bool(_WRITING.search(name))
    )


def is_collective(node: Node) -> bool:
    return "c10d" in getattr(node.target, "namespace", "")


def is_ordered(node: Node) -> bool:
    """Whether it must keep its place among the other collectives and random ops."""
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_collective(node) or (seeded and "attention" not in str(node.target))


@functools.cache
def reads_only_shape(target: Any) -> bool:
    return is_op(target) and bool(_SHAPE_READER.fullmatch(target.name()))


@functools.cache
def _shared_parameter(target: Any) -> tuple[int, str] | None:
    if is_op(target) and _UNDECLARED_VIEW.match(target.name()):
        return 0, ""
    if is_op(target) and any(result.alias_info for result in target._schema.returns):
        return next((i, p.name) for i, p in enumerate(target._schema.arguments) if p.alias_info)
    return None


@functools.cache
def is_composite(target: Any) -> bool:
    """Whether only a graph that was traced before dispatch has it."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not is_op(target) or target.name().startswith(("aten::reshape", "aten::sym_")):
        return False
    return torch._C._dispatch_has_kernel(target.name()) and (
        torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), key)
    )


def _storages(node: Node) -> set[int]:
    tensors = (x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
    return {x.untyped_storage()._cdata for x in tensors if x.layout == torch.strided}


def viewed(node: Node) -> Node | None:
    """The operand whose memory its results may share."""
    if node.target is operator.getitem:
        whole = node.args[0]
        return whole if isinstance(whole, Node) and viewed(whole) else None
    if node.op != "call_function":
        return None
    if (place := _shared_parameter(node.target)) is None:
        # A composite op may return an operand, as dropout does when it drops nothing.
        own = _storages(node) if is_composite(node.target) else None
        return next((x for x in node.all_input_nodes if own & _storages(x)), None) if own else None
    operand = node.args[place[0]] if place[0] < len(node.args) else node.kwargs.get(place[1])
    return operand if isinstance(operand, Node) else None


def owner_of(node: Node) -> Node:
    """The node that first gives its memory."""
    while (operand := viewed(node)) is not None:
        node = operand
    return node


def views_of(node: Node) -> list[Node]:
    """The node itself, and its views at any distance."""
    found = [node]
    for view in found:
        found += [user for user in view.users if viewed(user) is view]
    return found


def reads(user: Node, operand: Node) -> bool:
    """Whether it touches the operand's elements, as the output does."""
    return (viewed(user) is not operand or mutates(user)) and not reads_only_shape(user.target)


def readers_of(node: Node) -> Iterator[Node]:
    """Those of a node and of its views."""
    return (user for view in views_of(node) for user in view.users if reads(user, view))


def is_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def same_sizes(a: Any, b: Any) -> bool:
    """Whether two sizes, or lists of them, are always equal. It adds no guard."""
    return statically_known_true(sym_eq(a, b))


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    dims = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(same_sizes(one, other) or same_sizes(size, 1) for size, one, other in dims)


def same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (
        a.dim() == b.dim()
        and same_sizes(a.shape, b.shape)
        and same_sizes(a.storage_offset(), b.storage_offset())
        and same_strides(a, b)
    )


def dense_order(tensor: torch.Tensor) -> list[int] | None:
    """Its dims from the outermost in, if its elements fill their memory once."""
    left = [dim for dim, size in enumerate(tensor.shape) if not same_sizes(size, 1)]
    order = [dim for dim in range(tensor.dim()) if dim not in left]
    step = 1
    while left:
        dim = next((dim for dim in left if same_sizes(tensor.stride(dim), step)), None)
        if dim is None:
            return [*range(tensor.dim())] if same_sizes(tensor.numel(), 0) else None
        left.remove(dim)
        order.insert(0, dim)
        step = step * tensor.shape[dim]
    return order


def is_dense(tensor: torch.Tensor) -> bool:
    return dense_order(tensor) is not None


def is_row_major(tensor: torch.Tensor) -> bool:
    order = dense_order(tensor)
    longer = [dim for dim in order or () if not same_sizes(tensor.shape[dim], 1)]
    return order is not None and longer == sorted(longer)


def copy_like(like: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A copy of `tensor` with the strides of `like`."""
    if is_row_major(like):
        return tensor.clone(memory_format=torch.contiguous_format)
    if order := dense_order(like):
        copy = tensor.permute(order).clone(memory_format=torch.contiguous_format)
        return copy.permute([order.index(dim) for dim in range(like.dim())])
    for dim, stride in enumerate(like.stride()):
        tensor = tensor.narrow(dim, 0, 1) if same_sizes(stride, 0) else tensor
    buffer = torch.empty_strided(tensor.shape, like.stride(), dtype=like.dtype, device=like.device)
    return aten.copy.default(buffer, tensor).expand(like.shape)
