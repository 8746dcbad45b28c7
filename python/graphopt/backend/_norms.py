"""Norms of a 16-bit tensor with f32 weights or statistics, as autocast makes them on the CPU.

PyTorch traces some of their results with another dtype than it computes, so the backward pass would
be compiled for tensors that it never gets. Such a norm computes in f32 and rounds once, and with
those casts written out, its trace is right.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ._fx import aten

# With the number of leading operands that have the activations' dtype, as the first result does.
_ACTIVATIONS = {
    aten.native_layer_norm.default: 1,
    aten.native_group_norm.default: 1,
    aten.native_group_norm_backward.default: 2,
    aten._native_batch_norm_legit.default: 1,
    aten._native_batch_norm_legit.no_stats: 1,
    aten._native_batch_norm_legit_functional.default: 1,
}


def _in_f32(op: Any, *args: Any, **kwargs: Any) -> Any:
    activations, others = args[: _ACTIVATIONS[op]], args[_ACTIVATIONS[op] :]
    x = activations[-1]
    mixed = x.dtype in (torch.bfloat16, torch.float16) and any(
        isinstance(other, torch.Tensor) and other.dtype == torch.float32 for other in others
    )
    if not mixed or x.device.type != "cpu":
        return NotImplemented
    first, *rest = op(*(tensor.float() for tensor in activations), *others, **kwargs)
    return None if first is None else first.to(x.dtype), *rest


def decompositions() -> dict[Any, Callable[..., Any]]:
    return {op: partial(_in_f32, op) for op in _ACTIVATIONS}
