"""Computes with complex numbers as pairs of real ones, as RoPE needs.

A complex tensor stands as what view_as_real gives. The pass starts where the graph asks for that
view, and goes back as far as it knows the ops. What else is complex stays in PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from graphopt._fx.memory import same_sizes

from ._fx import add_call, aten, value

# Each moves whole elements. With the positions of its arguments that are dims.
_BY_DIMS: dict[Any, tuple[int, ...]] = {
    aten.alias.default: (),
    aten.detach.default: (),
    aten.slice.Tensor: (1,),
    aten.select.int: (1,),
    aten.squeeze.dim: (1,),
    aten.transpose.int: (1, 2),
    aten.index_select.default: (1,),
    aten.index.Tensor: (),
    aten.cat.default: (1,),
}
# Each gives its operand's elements in their order, or for expand repeated, in the result's shape.
_BY_SHAPE = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.permute.default, aten.transpose.int)
# A part of a complex number. That of a real number has no imaginary part.
_Part: TypeAlias = Node | float | None


def _is_complex(arg: Any) -> bool:
    traced = value(arg) if isinstance(arg, Node) else None
    return isinstance(traced, torch.Tensor) and traced.is_complex()


def _hint(size: Any) -> int:
    return size.node.hint if isinstance(size, torch.SymInt) else size


class _Pairs:
    """Each method named after an op gives the pairs of such a node."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._pairs: dict[Node, Node] = {}
        self._like: Node | None = None
        self.joins: list[Node] = []

    def add(self, node: Node) -> Node:
        self._like = node
        write = _way_of(node)
        after = node.next
        while after.op == "placeholder":
            after = after.next
        with self._graph.inserting_before(after):
            pairs = write(self, node) if write else self._call(aten.view_as_real.default, node)
        self._pairs[node] = pairs
        return pairs

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        return add_call(self._graph, target, args, kwargs, self._like)

    def _split(self, arg: Any) -> tuple[_Part, _Part]:
        if _is_complex(arg):
            real, imaginary = (self._call(aten.select.int, self._pairs[arg], -1, i) for i in (0, 1))
            return real, imaginary
        return (arg.real, arg.imag) if isinstance(arg, complex) else (arg, None)

    def _laid_out(self, node: Node, fill: Callable[[list[int]], Node]) -> Node:
        """With the node's strides, on which later views rely. `fill` is dense in a given order."""
        traced = value(node)
        order = sorted(range(traced.dim()), key=lambda dim: -_hint(traced.stride(dim)))
        return self._permuted(fill(order), [*map(order.index, range(len(order))), len(order)])

    def _permuted(self, tensor: Node, order: Sequence[int]) -> Node:
        is_same = list(order) == sorted(order)
        return tensor if is_same else self._call(aten.permute.default, tensor, order)

    def _joined(self, node: Node, real: Node, imaginary: Node) -> Node:
        def fill(order: list[int]) -> Node:
            parts = [self._permuted(part, order) for part in (real, imaginary)]
            self.joins.append(self._call(aten.stack.default, parts, -1))
            return self.joins[-1]

        return self._laid_out(node, fill)

    def _copied(self, node: Node, pairs: Node) -> Node:
        def fill(order: list[int]) -> Node:
            dtype, dense = value(node).dtype.to_real(), torch.contiguous_format
            permuted = self._permuted(pairs, [*order, len(order)])
            return self._call(aten._to_copy.default, permuted, dtype=dtype, memory_format=dense)

        return self._laid_out(node, fill)

    def view_as_complex(self, node: Node) -> Node:
        return node.args[0]

    def by_dims(self, node: Node) -> Node:
        rank = value(node.all_input_nodes[0]).dim()
        args = list(map_arg(node.args, lambda one: self._pairs[one] if _is_complex(one) else one))
        for i in _BY_DIMS[node.target]:
            if i < len(args):
                args[i] %= rank
        return self._call(node.target, *args)

    def by_shape(self, node: Node) -> Node:
        return self._call(node.target, self._pairs[node.args[0]], [*node.args[1], 2])

    def unsqueeze(self, node: Node) -> Node:
        return self._call(node.target, self._pairs[node.args[0]], node.args[1] % value(node).dim())

    def permute(self, node: Node) -> Node:
        order = [dim % value(node).dim() for dim in node.args[1]]
        return self._call(node.target, self._pairs[node.args[0]], [*order, len(order)])

    def copy(self, node: Node) -> Node:
        return self._copied(node, self._pairs[node.args[0]])

    def gather(self, node: Node) -> Node:
        source, dim, index = node.args
        real, imaginary = (self._call(node.target, p, dim, index) for p in self._split(source))
        return self._joined(node, real, imaginary)

    def sum(self, node: Node) -> Node:
        source, *rest = node.args
        real, imaginary = (self._call(node.target, p, *rest) for p in self._split(source))
        return self._joined(node, real, imaginary)

    def conj(self, node: Node) -> Node:
        real, imaginary = self._split(node.args[0])
        return self._call(aten.stack.default, [real, self._call(aten.neg.default, imaginary)], -1)

    def polar(self, node: Node) -> Node:
        length, angle = node.args
        turns = (self._call(op, angle) for op in (aten.cos.default, aten.sin.default))
        real, imaginary = (self._call(aten.mul.Tensor, length, turn) for turn in turns)
        return self._joined(node, real, imaginary)

    def of_parts(self, node: Node) -> Node:
        return self._joined(node, *node.args)

    def add_or_sub(self, node: Node) -> Node:
        both = zip(*map(self._split, node.args), strict=True)
        real, imaginary = (self._call(node.target, a, b) for a, b in both)
        return self._joined(node, real, imaginary)

    def mul(self, node: Node) -> Node:
        first, second = sorted(node.args, key=lambda arg: not _is_complex(arg))
        (a, b), (c, d) = self._split(first), self._split(second)
        real, imaginary = (self._call(aten.mul.Tensor, part, c) for part in (a, b))
        if d is not None:
            real = self._call(aten.sub.Tensor, real, self._call(aten.mul.Tensor, b, d))
            imaginary = self._call(aten.add.Tensor, self._call(aten.mul.Tensor, a, d), imaginary)
        return self._joined(node, real, imaginary)


_WAYS: dict[Any, Callable[[_Pairs, Node], Node]] = {
    aten.view_as_complex.default: _Pairs.view_as_complex,
    **dict.fromkeys(_BY_DIMS, _Pairs.by_dims),
    **dict.fromkeys(_BY_SHAPE, _Pairs.by_shape),
    aten.unsqueeze.default: _Pairs.unsqueeze,
    aten.permute.default: _Pairs.permute,
    aten.clone.default: _Pairs.copy,
    aten._to_copy.default: _Pairs.copy,
    aten.gather.default: _Pairs.gather,
    aten.sum.dim_IntList: _Pairs.sum,
    aten._conj.default: _Pairs.conj,
    aten.polar.default: _Pairs.polar,
    aten.complex.default: _Pairs.of_parts,
    aten.add.Tensor: _Pairs.add_or_sub,
    aten.sub.Tensor: _Pairs.add_or_sub,
    aten.mul.Tensor: _Pairs.mul,
    aten.mul.Scalar: _Pairs.mul,
}


def _way_of(node: Node) -> Callable[[_Pairs, Node], Node] | None:
    """None if PyTorch is to compute it."""
    if node.op != "call_function" or (way := _WAYS.get(node.target)) is None:
        return None
    result = value(node)
    given = [t for t in map(value, node.all_input_nodes) if isinstance(t, torch.Tensor)]
    if has_free_unbacked_symbols([result, given]) or any(t.device != result.device for t in given):
        return None
    if way is _Pairs.copy:
        return way if given[0].is_complex() else None
    # A part of a 16-bit complex number would be rounded too often, and mixed types promote.
    kinds = (result.dtype, result.dtype.to_real(), torch.int64, torch.int32)
    if node.kwargs or result.dtype.itemsize < 8 or any(t.dtype not in kinds for t in given):
        return None
    if way is _Pairs.add_or_sub:
        return way if all(map(_is_complex, node.args)) else None
    if way is _Pairs.by_dims and node.target is aten.cat.default:
        return way if all(t.is_complex() and t.dim() == result.dim() for t in given) else None
    if way is _Pairs.of_parts:
        return way if same_sizes(given[0].shape, given[-1].shape) else None
    if way is _Pairs.mul:
        return way if any(map(_is_complex, node.args)) else None
    return way if given[0].dim() > 0 or way is not _Pairs.by_dims else None


def _needed_for(view: Node, known: set[Node]) -> set[Node]:
    """Nothing if one of them would be PyTorch's, and has no view as real numbers."""
    needed, pending = set(), [view.args[0]]
    while pending:
        if (node := pending.pop()) in needed or node in known:
            continue
        needed.add(node)
        if _way_of(node):
            pending += filter(_is_complex, node.all_input_nodes)
        elif value(node).is_conj():
            return set()
    return needed


def _conjugate_numbers(graph: Graph) -> None:
    """The gradient of `z * 2j` has a view of that number, which is no tensor."""
    for node in graph.find_nodes(op="call_function", target=aten._conj.default):
        if isinstance(number := node.args[0], complex):
            for user in list(node.users):
                user.args = tuple(number.conjugate() if arg is node else arg for arg in user.args)
            graph.erase_node(node)


def _narrow_before(join: Node) -> None:
    """RoPE ends with a cast to 16 bits. After the join, that would be a pass of its own."""
    views = [join]
    while len(views[-1].users) == 1 and (last := next(iter(views[-1].users))).target in _VIEWS:
        views.append(last)
    cast = next(iter(views[-1].users)) if len(views[-1].users) == 1 else None
    if cast is None or cast.target is not aten._to_copy.default:
        return
    wide, narrow = value(views[-1]), value(cast)
    if wide.device != narrow.device or not same_sizes(wide.stride(), narrow.stride()):
        return
    graph = join.graph
    with graph.inserting_before(cast):
        kwargs = {"dtype": narrow.dtype}
        made: Any = [add_call(graph, cast.target, (part,), kwargs, cast) for part in join.args[0]]
        for view in views:
            made = add_call(graph, view.target, (made, *view.args[1:]), like=view)
    cast.replace_all_uses_with(made)


def use_real_numbers(graph: Graph) -> None:
    _conjugate_numbers(graph)
    views = graph.find_nodes(op="call_function", target=aten.view_as_real.default)
    needed: set[Node] = set()
    for view in views:
        needed |= _needed_for(view, needed)
    writer = _Pairs(graph)
    pairs = {node: writer.add(node) for node in sorted(needed)}
    for view in views:
        if view.args[0] in pairs:
            # Pairs that stand for one view may be another, which is replaced in its turn.
            found = pairs[view.args[0]]
            view.replace_all_uses_with(found)
            pairs = {node: found if one is view else one for node, one in pairs.items()}
    if needed:
        graph.eliminate_dead_code()
        for join in writer.joins:
            _narrow_before(join)
        graph.eliminate_dead_code()
