"""Reading and adding FX nodes, which all carry a fake value in meta["val"]."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Graph, Node, map_arg
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
collectives = torch.ops._c10d_functional

# In the meta of the nodes that an FP8 recipe has made.
OF_RECIPE = "graphopt_recipe"
# What a node that is made for another takes from it: its place in the source and in the passes.
_INHERITED = ("stack_trace", "partitioner_tag", "recompute", "ac_graph_id")


def value(node: Node) -> Any:
    return node.meta.get("val")


def tensors(node: Node) -> list[torch.Tensor]:
    if isinstance(value(node), torch.Tensor):
        return [value(node)]
    return [leaf for leaf in tree_leaves(value(node)) if isinstance(leaf, torch.Tensor)]


def is_view(node: Node) -> bool:
    """Whether its results share the memory of its first operand, and it writes nothing."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


def source_line(node: Node) -> str:
    lines = (node.meta.get("stack_trace") or "").splitlines()
    return next((line.strip() for line in reversed(lines) if line.lstrip().startswith("File ")), "")


def add_call(
    graph: Graph,
    target: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    like: Node | None = None,
) -> Node:
    """Adds a call at the graph's insertion point, and infers its value."""
    node = graph.call_function(target, args, dict(kwargs or {}))
    if like is not None:
        node.meta.update({key: like.meta[key] for key in _INHERITED if key in like.meta})
    fake_args, fake_kwargs = map_arg((node.args, node.kwargs), value)
    with fake_mode(), enable_python_dispatcher(), torch._C._DisableAutocast(), torch.no_grad():
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node


def fake_mode() -> Any:
    return torch._guards.TracingContext.get().fake_mode


def mode_of(module: torch.fx.GraphModule) -> Any:
    """The fake mode of a graph's values, or None if it has no tensors."""
    found = (tensor for node in module.graph.nodes for tensor in tensors(node))
    return next((tensor.fake_mode for tensor in found if isinstance(tensor, FakeTensor)), None)


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Lets code that runs while PyTorch compiles make real tensors."""
    with unset_fake_temporarily(), torch._guards.tracing(None):
        yield
