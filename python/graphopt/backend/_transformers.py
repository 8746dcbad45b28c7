"""Takes the op by which Transformers multiplies experts that are not in bf16.

No compiler can trace its gradient, which reads the offsets, so Dynamo would run it and all the
functions around it in eager PyTorch.
"""

from typing import Any

import torch
from torch.fx import GraphModule

from ._gemm_op import grouped_gemm

_FALLBACK = ("transformers.grouped_mm_fallback", "transformers.grouped_mm_fallback.default")


def _product(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    return grouped_gemm(a, b, a.dtype, None, None, False, offs)


class _ByExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor) -> Any:
        ctx.save_for_backward(x, weight, offs)
        return _product(x, weight, offs)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        x, weight, offs = ctx.saved_tensors
        of_x = _product(grad, weight.mT, offs) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return of_x, None, None
        # In the weight's own layout, which spares its gradient a copy.
        if weight.mT.is_contiguous():
            return of_x, _product(grad.T, x, offs).mT, None
        return of_x, _product(x.T, grad, offs), None


def _by_experts(input: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor) -> Any:
    return _ByExperts.apply(input, weight, offs.int())


def take_grouped_products(captured: GraphModule) -> None:
    """Edits the graph that Dynamo captured, and its subgraphs."""
    for module in captured.modules():
        if not isinstance(module, GraphModule):
            continue
        graph = module.graph
        found = [n for n in graph.nodes if n.op == "call_function" and str(n.target) in _FALLBACK]
        for node in found:
            with graph.inserting_before(node):
                call = graph.call_function(_by_experts, node.args, node.kwargs)
            node.replace_all_uses_with(call, propagate_meta=True)
            graph.erase_node(node)
        if found:
            module.recompile()
