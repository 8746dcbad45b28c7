"""A recipe's grouped products on a GPU, as calls of PyTorch's kernels.

All that prepares their operands stays in the plan, whose casts store the layouts that they need.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.fx import Node

from graphopt._fx.memory import same_sizes

from ._fx import aten, value
from ._gemm_op import block_side

# Adds a call to the graph. Its arguments may be symbolic sizes.
Add = Callable[..., Node]


class GroupedProduct(NamedTuple):
    """The arguments of graphopt.grouped_gemm."""

    a: Node
    b: Node
    dtype: torch.dtype
    scale_a: Node
    scale_b: Node
    fast_accum: bool
    offs: Node | None

    @property
    def scales_result(self) -> bool:
        """Whether each group has its own scales for one matrix whose sum is cut."""
        return bool(value(self.scale_a).dim() > value(self.a).dim())

    @property
    def is_rowwise(self) -> bool:
        a, b, scale_a, scale_b = map(value, (self.a, self.b, self.scale_a, self.scale_b))
        if a.dim() == b.dim() == 2 or scale_a.dtype != torch.float32:
            return self.scales_result
        found = (*scale_a.shape[-2:], *scale_b.shape[-2:])
        return same_sizes(found, (a.shape[-2], 1, 1, b.shape[-1]))


def _obstacle(product: GroupedProduct) -> str:
    """Why torch._scaled_grouped_mm does not take it."""
    a, b = value(product.a), value(product.b)
    if not product.is_rowwise:
        is_mx = value(product.scale_a).dtype == torch.float8_e8m0fnu
        return f"no grouped kernel is used for {'MX' if is_mx else 'blockwise'} scales"
    major, minor = torch.cuda.get_device_capability(a.device)
    if major != 9:
        return f"PyTorch has no rowwise grouped kernel for sm_{major}{minor}"
    if {a.dtype, b.dtype} != {torch.float8_e4m3fn}:
        return "PyTorch's grouped FP8 kernel takes only e4m3"
    return ""


def _row_major(add: Add, node: Node) -> Node:
    if value(node).is_contiguous():
        return node
    return add(aten.clone.default, node, memory_format=torch.contiguous_format)


def _along_sum(add: Add, a: Node, b: Node) -> tuple[Node, Node]:
    flipped = _row_major(add, add(aten.transpose.int, b, -2, -1))
    return _row_major(add, a), add(aten.transpose.int, flipped, -2, -1)


def _cast(add: Add, node: Node, dtype: torch.dtype) -> Node:
    return node if value(node).dtype == dtype else add(aten._to_copy.default, node, dtype=dtype)


def _dequantized(add: Add, data: Node, scale: Node) -> Node:
    side, shape = block_side(value(scale)), value(data).shape
    scale = _cast(add, scale, torch.float32)
    for dim in (len(shape) - 2, len(shape) - 1):
        sizes = list(value(scale).shape)
        if same_sizes(sizes[dim], 1) or same_sizes(sizes[dim], shape[dim]):
            continue
        apart = add(aten.unsqueeze.default, scale, dim + 1)
        split = add(aten.expand.default, apart, [*sizes[: dim + 1], side, *sizes[dim + 1 :]])
        sizes[dim] *= side
        scale = add(aten.view.default, _row_major(add, split), sizes)
        scale = add(aten.slice.Tensor, scale, dim, 0, shape[dim])
    return add(aten.mul.Tensor, _cast(add, data, torch.float32), scale)


def _in_bf16(add: Add, product: GroupedProduct) -> Node:
    a, b, dtype, scale_a, scale_b, _, offs = product
    if not product.scales_result:
        a, b = _dequantized(add, a, scale_a), _dequantized(add, b, scale_b)
    operands = _along_sum(add, _cast(add, a, torch.bfloat16), _cast(add, b, torch.bfloat16))
    result = add(aten._grouped_mm.default, *operands, offs)
    for scale in (scale_a, scale_b) if product.scales_result else ():
        result = add(aten.mul.Tensor, result, scale)
    return _cast(add, result, dtype)


def by_pytorch(add: Add, product: GroupedProduct) -> tuple[Node, str]:
    """Gives the result, and what runs instead if that is not an FP8 kernel."""
    if obstacle := _obstacle(product):
        note = f"its FP8 operands are rounded to bf16 for torch._grouped_mm: {obstacle}"
        return _in_bf16(add, product), note
    scales = []
    for data, scale in (product.a, product.scale_a), (product.b, product.scale_b):
        shape = [value(data).shape[0], -1] if value(data).dim() == 3 else [-1]
        scales.append(add(aten.view.default, _row_major(add, scale), shape))
    operands = *_along_sum(add, product.a, product.b), *scales, product.offs
    kernel = aten._scaled_grouped_mm.default
    result = add(kernel, *operands, None, None, torch.bfloat16, product.fast_accum)
    return _cast(add, result, product.dtype), ""
