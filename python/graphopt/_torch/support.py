"""Which nodes of an FX graph the runtime can run. Each is planned as a graph of its own."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from graphopt import _core
from graphopt._errors import Error, InvalidError
from graphopt._fx.calls import value_of
from graphopt._fx.importing import Importing


def find_unsupported(program: Any, rules: _core.Registry) -> dict[str, str]:
    module = program.graph_module if isinstance(program, ExportedProgram) else program
    if not isinstance(module, GraphModule):
        raise TypeError(
            f"expected an ExportedProgram or a GraphModule, found {type(program).__name__}"
        )
    reasons: dict[str, str] = {}
    judged: dict[Hashable, str] = {}
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr", "output"):
            continue
        if node.op != "call_function" or ("val" not in node.meta and node.users):
            raise InvalidError(f"'{node.name}' is not an ATen op with meta['val']")
        if node.target is operator.getitem:
            reason = reasons.get(node.args[0].name, "")
        else:
            key = node.target, _describe([node.args, node.kwargs, node.meta.get("val")])
            if key not in judged:
                judged[key] = _refusal(node, rules)
            reason = judged[key]
        if reason:
            reasons[node.name] = reason
    return reasons


def _describe(value: Any) -> Hashable:
    """Equal for the arguments and results of calls that must fare alike."""
    if isinstance(value, Node):
        return "node", _describe(value_of(value))
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        sizes = (*value.shape, *value.stride(), value.storage_offset())
        return value.dtype, value.device, *(s if isinstance(s, int) else s.node.expr for s in sizes)
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    if isinstance(value, dict):
        return _describe(list(value.items()))
    return id(value) if isinstance(value, torch.nn.Module | torch.Tensor) else repr(value)


def _refusal(node: Node, rules: _core.Registry) -> str:
    operands = {operand: value_of(operand) for operand in node.all_input_nodes}
    values = tree_leaves([*operands.values(), node.meta.get("val")])
    for value in values:
        if isinstance(value, torch.Tensor) and value.device.type not in ("cpu", "cuda"):
            return f"tensors on {value.device.type} are not supported"
    importing = Importing([*operands, node])
    importing.assume_inputs_for(values)
    try:
        for operand, value in operands.items():
            if not isinstance(value, torch.nn.Module) and not importing.is_size(value):
                importing.add_input(operand, value)
        importing.add_call(node)
        importing.add_output(node)
        _core.check_runnable(importing.finish().graph(), rules)
    except Error as error:
        return str(error)
    return ""
