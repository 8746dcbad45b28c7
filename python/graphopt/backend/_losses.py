"""Cross entropy, taken apart so that its backward pass can start from the logits.

PyTorch saves the whole log-softmax, in f32. Written out, it is cheap arithmetic on the logits and
two numbers for each row, so the partitioner saves those, and the forward pass never stores it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

aten = torch.ops.aten

# What lies between the logits and a saved log-softmax.
_ELEMENTWISE = (aten.clone.default, aten._to_copy.default, aten.sub.Tensor, aten.detach.default)


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _has_rows(x: torch.Tensor) -> bool:
    return x.dim() > 0 and all(statically_known_true(size > 0) for size in x.shape)


def _is_one_element(x: torch.Tensor) -> bool:
    return all(
        statically_known_true(size == 1) or statically_known_true(stride == 0)
        for size, stride in zip(x.shape, x.stride(), strict=True)
    )


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    if not _has_rows(x) or not x.is_floating_point():
        return NotImplemented
    wide = _wide(x.contiguous())
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


def _log_softmax_backward(
    grad: torch.Tensor, result: torch.Tensor, dim: int, input_dtype: torch.dtype
) -> Any:
    if not _has_rows(grad):
        return NotImplemented
    wide = _wide(grad)
    return (wide - _wide(result).exp() * wide.sum(dim, keepdim=True)).to(input_dtype).contiguous()


def _without_reading(op: Any) -> Callable[..., Any]:
    """The gradient of an nll_loss, which takes only the type of its second operand."""

    def gradient(grad: torch.Tensor, x: torch.Tensor, *rest: Any) -> Any:
        if not _has_rows(x) or _is_one_element(x):
            return NotImplemented
        return op(grad, grad.new_zeros((), dtype=x.dtype).expand(x.shape), *rest)

    return gradient


def decompositions() -> dict[Any, Callable[..., Any]]:
    """For a graph that is captured now. Without gradients, nothing is saved."""
    if not torch.is_grad_enabled():
        return {}
    gradients = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
    return {
        aten._log_softmax.default: _log_softmax,
        aten._log_softmax_backward_data.default: _log_softmax_backward,
        **{op: _without_reading(op) for op in gradients},
    }


def mark_recomputed(joint: Graph) -> None:
    """Keeps the partitioner from saving a log-softmax, unless that is stored as an output anyway.

    Left alone, it never recomputes the detach that autograd puts on a result that it saves.
    """
    marked = set()
    for node in joint.nodes:
        if node.target is aten.detach.default:
            is_part = node.args[0] in marked
        else:
            # Each node has its own copy of the op.
            is_part = str(node.meta.get("original_aten")) == str(aten._log_softmax.default)
        if is_part and node.target in _ELEMENTWISE and all(u.op != "output" for u in node.users):
            marked.add(node)
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
