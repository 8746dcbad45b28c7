"""Which nodes stay in PyTorch, and why."""

import operator
from collections.abc import Collection

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

import graphopt

from ._fx import aten, base_of, is_collective, is_view, tensors, value

COLLECTIVE = "torch.distributed runs collectives"


def devices_of(node: Node) -> set[torch.device]:
    return {tensor.device for near in (node, *node.all_input_nodes) for tensor in tensors(near)}


def _written_operands(node: Node) -> list[Node]:
    schema = getattr(node.target, "_schema", None)
    return node.all_input_nodes if schema is not None and schema.is_mutable else []


def _draws(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    parameters = node.target._schema.arguments
    given = {p.name: p.default_value for p in parameters}
    given.update(zip(given, node.args, strict=False), **node.kwargs)
    return given.get("dropout_p") != 0


def _obstacle(node: Node, fallback_random: bool) -> str | None:
    """What keeps a node out of a segment, whatever ops the runtime has."""
    if node.target is operator.getitem:
        return None
    if is_collective(node):
        return COLLECTIVE
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return "it is a higher-order op"
    if any(value(near) is None for near in node.all_input_nodes) or (
        node.users and value(node) is None
    ):
        return "PyTorch did not record its types"
    if free_unbacked_symbols([tensors(near) for near in (node, *node.all_input_nodes)]):
        return "a size depends on a tensor's values"
    for near in (node, *node.all_input_nodes):
        number = value(near)
        if isinstance(number, torch.SymFloat | torch.SymBool | float | bool) or (
            isinstance(number, torch.SymInt) and free_unbacked_symbols(number)
        ):
            return "it works on a Python number that is no size"
    devices = devices_of(node)
    if len(devices) > 1:
        return "its tensors are on several devices"
    if any(device.type not in ("cpu", "cuda") for device in devices):
        return f"it is on the device {devices.pop()}"
    if fallback_random and _draws(node):
        return "fallback_random leaves random ops to PyTorch"
    if _written_operands(node):
        writes_input = node.target is aten.copy_.default and node.args[0].op == "placeholder"
        return None if writes_input else "it writes an operand"
    return None


def _refusals(module: GraphModule, staying: Collection[Node]) -> dict[str, str]:
    """The runtime's, by name, of the other nodes."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        if node in staying or node.op != "call_function":
            copies[node] = graph.create_node("placeholder", node.name, name=node.name)
            copies[node].meta["val"] = value(node)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(())
    return graphopt.unsupported(GraphModule({}, graph))


def find_staying(module: GraphModule, fallback_random: bool) -> dict[Node, str]:
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    staying = {node: why for node in calls if (why := _obstacle(node, fallback_random))}
    refused = _refusals(module, staying)
    for node in calls:
        if node.target is operator.getitem and node.args[0] in staying:
            staying[node] = staying[node.args[0]]
        elif node.name in refused:
            staying[node] = refused[node.name]
        elif "as_strided" in str(node.target):
            # Dynamo does not guard an input's offset in its storage.
            base = base_of(node.args[0])
            if base.op != "call_function" or base in staying:
                staying[node] = "it addresses the storage of a tensor from PyTorch"

    # A segment sees neither that two of its inputs share memory, nor that set_ gave one another.
    viewed = {base_of(node) for node in staying if is_view(node)}
    written = {base_of(operand) for node in staying for operand in _written_operands(node)}
    for node in calls:
        if is_view(node) and base_of(node) in written:
            staying.setdefault(node, "PyTorch may write the tensor that it views")
        elif node.target is aten.copy_.default and node.args[0] in viewed:
            staying.setdefault(node, "PyTorch holds a view of the tensor that it writes")
    return staying
