"""Saves tensors for the backward pass as it will read them.

The CPU's convolutions put the channels last, and a GPU wants FP8 operands dense along their sum.
"""

import math
import operator

import torch
from torch.fx import GraphModule, Node

from graphopt._fx.memory import readers_of, same_sizes

from ._fx import OF_RECIPE, add_call, aten, base_of, is_view, tensors, value
from ._gemm_op import gemm

_Order = tuple[int, ...]  # of dims, from the outermost in memory


def _inverse(order: _Order) -> _Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _has_images(node: Node, rank: int) -> bool:
    return any(tensor.dim() == rank and tensor.is_cpu for tensor in tensors(node))


def _image_orders(forward: GraphModule) -> dict[Node, _Order]:
    """From each convolution on, through all that keeps the number of dims."""
    orders: dict[Node, _Order] = {}
    for node in forward.graph.nodes:
        known = [orders[operand] for operand in node.all_input_nodes if operand in orders]
        if node.target is aten.convolution.default and value(node).is_cpu:
            orders[node] = orders[node.args[0]] = (0, *range(2, value(node).dim()), 1)
        elif known and node.target in (aten.permute.default, aten.transpose.int):
            dims = list(range(len(known[0])))
            if node.target is aten.transpose.int:
                one, other = node.args[1:]
                dims[one], dims[other] = dims[other], dims[one]
            else:
                dims = [dims[dim] for dim in node.args[1]]
            orders[node] = tuple(map(dims.index, known[0]))
        elif known and _has_images(node, len(known[0])):
            keeps_dims = node.target is operator.getitem or not is_view(node)
            if keeps_dims or value(node).shape == value(node.args[0]).shape:
                orders[node] = known[0]
    return orders


def _operand_orders(backward: GraphModule) -> dict[str, _Order]:
    """By name, for those that were cast for one product alone, and lie across its sum."""
    orders = {}
    for product in backward.graph.find_nodes(op="call_function", target=gemm):
        for side in (0, 1) if OF_RECIPE in product.meta else ():
            operand, scale = product.args[side], product.args[3 + side]
            saved, matrix = base_of(operand), value(operand)
            if saved.op != "placeholder" or not matrix.is_cuda or not value(scale).dim():
                continue
            across = matrix.mT if side == 0 else matrix
            if not across.is_contiguous() or set(readers_of(saved)) != {product}:
                continue
            shape = value(saved).shape
            for rows in range(1, len(shape)):
                if same_sizes(
                    (math.prod(shape[:rows]), math.prod(shape[rows:])), tuple(across.shape)
                ):
                    orders[saved.name] = (*range(rows, len(shape)), *range(rows))
    return orders


def _reordered(module: GraphModule, node: Node, dims: _Order) -> Node:
    view = add_call(module.graph, aten.permute.default, (node, list(dims)))
    return add_call(
        module.graph, aten.clone.default, (view,), {"memory_format": torch.contiguous_format}
    )


def save_in_order(forward: GraphModule, backward: GraphModule, first_saved: int) -> None:
    """The copies cost nothing in a plan, and leave every other node its strides."""
    by_name = _operand_orders(backward)
    orders = _image_orders(forward)
    orders |= {node: by_name[node.name] for node in forward.graph.nodes if node.name in by_name}
    output = forward.graph.output_node()
    outputs = list(output.args[0])
    inputs = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    first = next(node for node in backward.graph.nodes if node.op != "placeholder")
    shown = {base_of(node) for node in outputs[:first_saved] if isinstance(node, Node)}
    for i, node in list(enumerate(outputs))[first_saved:]:
        if node not in orders or base_of(node).op == "placeholder" or base_of(node) in shown:
            continue
        saved, order = inputs.get(node.name), orders[node]
        if saved is None or not value(node).is_contiguous() or order == tuple(sorted(order)):
            continue
        with forward.graph.inserting_before(output):
            outputs[i] = _reordered(forward, node, order)
        users, saved.meta["val"] = list(saved.users), value(outputs[i])
        with backward.graph.inserting_before(first):
            restored = _reordered(backward, saved, _inverse(order))
        for user in users:
            user.replace_input_with(saved, restored)
    output.args = (tuple(outputs),)
    forward.recompile()
    backward.recompile()
