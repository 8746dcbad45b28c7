"""Gives results the order of dims in memory that they have in eager PyTorch.

For operands that are not row-major, the fake tensors with which PyTorch traces have another order
after some ops, such as `roll`. A program sees that through `as_strided`, or by writing through a
`reshape`, which is a view for one order and a copy for another. So each such call is tried once on
real zeros, and where the two differ, the graph is told to reorder its result.
"""

import operator
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from ._fx import aten, outside_tracing

# Trying these would take as long as running the model, and PyTorch traces them with care.
_PRODUCTS = re.compile("conv|attention|linear|matmul|mm$|einsum|lstm|gru|rnn")
_MODULES = ("torch", "_operator", "torch.functional", "torch.nn.functional")
_NATIVE_MODULES = ("torch._C._nn", "torch._C._linalg", "torch._C._special")


@dataclass(frozen=True)
class _Layout:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def order(self) -> list[int]:
        """The dims, from the outermost in memory."""
        return sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])

    @property
    def long_dims(self) -> list[int]:
        return [dim for dim in self.order if self.shape[dim] > 1 and self.strides[dim] > 0]

    @property
    def is_permuted(self) -> bool:
        return self.long_dims != sorted(self.long_dims)

    def zeros(self) -> torch.Tensor:
        span = 1 + sum(max(n - 1, 0) * s for n, s in zip(self.shape, self.strides, strict=True))
        return torch.zeros(span, dtype=self.dtype, device="cpu").as_strided(
            self.shape, self.strides
        )


def _number(value: Any) -> Any:
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value


def _layout(tensor: Any) -> _Layout | None:
    """None for all but a plain tensor on the CPU whose sizes have examples."""
    if type(tensor) not in (FakeTensor, torch.Tensor) or tensor.device.type != "cpu":
        return None
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    shape, strides = tuple(map(_number, tensor.shape)), tuple(map(_number, tensor.stride()))
    return None if None in (*shape, *strides) else _Layout(tensor.dtype, shape, strides)


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def _gives_tensors(node: Node) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(example_of(node)))


def name_of(node: Node) -> str:
    """Of the function of PyTorch's own that it calls, or else nothing."""
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return ""
    module = getattr(node.target, "__module__", None) or ""
    is_own = module in _MODULES + _NATIVE_MODULES or module.endswith("_ops.aten")
    return getattr(node.target, "__name__", "").partition(".")[0] if is_own else ""


def _changes_strides(node: Node) -> bool:
    """In place, and so also those of an example that is there already."""
    name = name_of(node)
    op = getattr(aten, name, None) if name.endswith("_") and not name.startswith("_") else None
    return any(torch.Tag.inplace_view in getattr(op, one).tags for one in op or ())


def in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    if tensor.permute(order).is_contiguous():
        return tensor
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return tensor.permute(order).contiguous().permute(inverse)


class _Outcome(NamedTuple):
    results: Any = None  # with a layout for each tensor
    is_new: bool = False  # whether they share no memory with an operand


def _try(node: Node, args: Any, kwargs: Any) -> _Outcome:
    with outside_tracing(), torch.no_grad(), torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            args, kwargs = tree_map_only(_Layout, _Layout.zeros, (args, kwargs))
            if isinstance(node.target, str):
                results = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                results = node.target(*args, **kwargs)
            is_new = _storages(results).isdisjoint(_storages((args, kwargs)))
        except Exception:  # not every op takes zeros
            return _Outcome()
        return _Outcome(tree_map_only(torch.Tensor, _layout, results), is_new)


def _storages(values: Any) -> set[int]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def _eager_orders(graph: Graph) -> dict[Node, list[int]]:
    """For the new tensors that tracing may lay out otherwise."""
    orders = {}
    tried: dict[str, _Outcome] = {}
    outcomes: dict[Node, _Outcome] = {}
    # Those whose examples are wrong, after which examples no longer say what tracing will give.
    corrected: dict[Node, _Layout] = {}

    def operand(node: Node) -> Any:
        is_tensor = isinstance(example_of(node), torch.Tensor)
        return corrected.get(node) or (_layout if is_tensor else _number)(example_of(node))

    for node in graph.nodes:
        inputs, name = node.all_input_nodes, name_of(node)
        if node.target is operator.getitem and isinstance(example_of(inputs[0]), tuple | list):
            results, is_new = outcomes.get(inputs[0], _Outcome())
            outcomes[node] = _Outcome(results and results[node.args[1]], is_new)
            inputs = inputs[0].all_input_nodes
        elif name and not _PRODUCTS.search(name) and _gives_tensors(node):
            given = list(map(operand, inputs))
            permuted = any(isinstance(x, _Layout) and x.is_permuted for x in given)
            if None not in given and (permuted or any(one in corrected for one in inputs)):
                args, kwargs = map_arg((node.args, node.kwargs), operand)
                if (key := repr((node.target, args, kwargs))) not in tried:
                    tried[key] = _try(node, args, kwargs)
                outcomes[node] = tried[key]
        eager, is_new = outcomes.get(node, _Outcome())
        traced = _layout(example_of(node)) if isinstance(eager, _Layout) else None
        if traced is None or traced.shape != eager.shape or 0 in eager.shape:
            continue
        if traced.long_dims != eager.long_dims:
            corrected[node] = eager
        if is_new and any(one in corrected for one in (node, *inputs)):
            orders[node] = eager.order
    return orders


def follow_eager(captured: GraphModule) -> None:
    """Edits the graph that Dynamo captured, and its subgraphs."""
    for module in captured.modules():
        if not isinstance(module, GraphModule) or any(map(_changes_strides, module.graph.nodes)):
            continue
        orders = _eager_orders(module.graph)
        for node, order in orders.items():
            with module.graph.inserting_after(node):
                ordered = module.graph.call_function(in_order)
            node.replace_all_uses_with(ordered)
            ordered.args, ordered.meta = (node, order), dict(node.meta)
        if orders:
            module.recompile()
