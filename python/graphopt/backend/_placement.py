"""Which nodes stay in PyTorch whatever ops graphopt has, and what they may do to their operands."""

import re
from collections import Counter

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from graphopt._fx.memory import is_collective, mutates

from ._fx import is_view, tensors, value
from ._kernels import is_buffer
from ._options import Options

COLLECTIVE = "torch.distributed runs collectives"
BETTER = "PyTorch chooses the best kernel for it on a GPU"
FROM_DATA = "a size depends on a tensor's values"
_BETTER_ON_GPU = re.compile("aten::.*(convolution|attention|grouped_mm)")
# In the meta of a node that a pass has left to PyTorch.
REASON = "graphopt_reason"


def plan_device(graph: Graph) -> torch.device:
    """A GPU if any node computes on one, and of those the busiest."""
    results = (t for node in graph.nodes if node.op == "call_function" for t in tensors(node))
    gpus = Counter(tensor.device for tensor in results if tensor.is_cuda)
    return gpus.most_common(1)[0][0] if gpus else torch.device("cpu")


def draws(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    parameters = node.target._schema.arguments
    given = {p.name: p.default_value for p in parameters}
    given.update(zip(given, node.args, strict=False), **node.kwargs)
    return given.get("dropout_p") != 0


def obstacle(node: Node, device: torch.device, options: Options) -> str | None:
    if REASON in node.meta:
        return node.meta[REASON]
    if is_collective(node):
        return COLLECTIVE
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return "it is a higher-order op"
    if is_buffer(node):
        return "it allocates what a kernel writes, which moves no data"
    if mutates(node):
        return "it writes an operand"
    if any(value(near) is None for near in node.all_input_nodes) or (
        node.users and value(node) is None
    ):
        return "PyTorch did not record its types"
    if not (results := tensors(node)):
        if any(map(tensors, node.all_input_nodes)):
            return "it gives no tensor"
        return "it works on Python's numbers, which moves no data"
    operands = [tensor for near in node.all_input_nodes for tensor in tensors(near)]
    if free_unbacked_symbols([results, operands]):
        return FROM_DATA
    placed = [*results, *(tensor for tensor in operands if tensor.dim() or not tensor.is_cpu)]
    if others := {str(tensor.device) for tensor in placed if tensor.device != device}:
        return f"it has a tensor on {min(others)}, and the plan runs on {device}"
    if options.fallback_random and draws(node):
        return "fallback_random leaves random ops to PyTorch"
    if not isinstance(node.target, torch._ops.OpOverload):
        return "it is not an operator"
    return BETTER if device.type == "cuda" and _BETTER_ON_GPU.match(node.target.name()) else None


def only_reads(node: Node) -> bool:
    """Whether it is done with its operands when it returns, and its results are new."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return not any(map(tensors, node.all_input_nodes))
    aliases = any(item.alias_info for item in node.target._schema.arguments)
    return not (aliases or is_view(node) or is_collective(node))
