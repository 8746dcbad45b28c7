#!/usr/bin/env python3
"""Four fusions into kernels of your own, as a serving engine has them. Each is one pattern.

    python examples/fuse_kernels.py

The kernels write their results in place, as those of vLLM do. Here they are plain PyTorch.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import graphopt
from graphopt.inductor import PostGradPass

FP8 = torch.float8_e4m3fn
collectives = torch.ops._c10d_functional
launches: collections.Counter[str] = collections.Counter()


def kernel(*written: str) -> Callable[[Callable[..., None]], Any]:
    def define(function: Callable[..., None]) -> Any:
        @functools.wraps(function)
        def counted(*args: Any) -> None:
            launches[function.__name__] += 1
            function(*args)

        return torch.library.custom_op(f"serve::{function.__name__}", counted, mutates_args=written)

    return define


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _quantized(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() / scale).clamp(-448, 448).to(FP8)


def _gated(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def all_reduce(x: Tensor, group: str) -> Tensor:
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", group))


@kernel("out")
def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    out.copy_(_norm(x, weight, eps))


@kernel("out")
def quantize(out: Tensor, x: Tensor, scale: Tensor) -> None:
    out.copy_(_quantized(x, scale))


@kernel("out")
def norm_quantize(out: Tensor, x: Tensor, weight: Tensor, scale: Tensor, eps: float) -> None:
    out.copy_(_quantized(_norm(x, weight, eps), scale))


@kernel("x", "residual")
def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    x.copy_(_norm(residual.add_(x), weight, eps))


@kernel("out")
def silu_mul_quantize(out: Tensor, x: Tensor, scale: Tensor) -> None:
    out.copy_(_quantized(_gated(x), scale))


@kernel("out")
def all_reduce_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float, group: str) -> None:
    out.copy_(_norm(all_reduce(x, group), weight, eps))


# What the model calls.


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    rms_norm(out, x, weight, eps)
    return out


def to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    out = torch.empty_like(x, dtype=FP8)
    quantize(out, x, scale)
    return out


def block(x: Tensor, weights: dict[str, Tensor], group: str) -> tuple[Tensor, Tensor]:
    def linear(data: Tensor, name: str) -> Tensor:
        return (data.to(x.dtype) * weights["scale"]) @ weights[name]

    gain, scale = weights["gain"], weights["scale"]
    mixed = linear(to_fp8(norm(x, gain, 1e-5), scale), "mix")
    residual = mixed + x
    hidden = norm(residual, gain, 1e-6) @ weights["up"]
    partial = linear(to_fp8(_gated(hidden), scale), "down")
    return norm(all_reduce(partial, group), gain, 1e-4), residual


# The rules. `eps` and `group` are variables, since the replacements take them.


def norm_then_quantize(x: Tensor, weight: Tensor, scale: Tensor, eps: float) -> Tensor:
    return to_fp8(norm(x, weight, eps), scale)


def fused_norm_quantize(x: Tensor, weight: Tensor, scale: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x, dtype=FP8)
    norm_quantize(out, x, weight, scale, eps)
    return out


def add_then_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return norm(total, weight, eps), total


def fused_add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    add_norm(x, residual, weight, eps)
    return x, residual


def gate_then_quantize(x: Tensor, scale: Tensor) -> Tensor:
    return to_fp8(_gated(x), scale)


def fused_gate_quantize(x: Tensor, scale: Tensor) -> Tensor:
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=FP8)
    silu_mul_quantize(out, x, scale)
    return out


def reduce_then_norm(x: Tensor, weight: Tensor, eps: float, group: str) -> Tensor:
    return norm(all_reduce(x, group), weight, eps)


def fused_reduce_norm(x: Tensor, weight: Tensor, eps: float, group: str) -> Tensor:
    out = torch.empty_like(x)
    all_reduce_norm(out, x, weight, eps, group)
    return out


def register() -> None:
    x, weight, scale = torch.empty(4, 16), torch.empty(16), torch.empty(())
    graphopt.register_replacement(norm_then_quantize, fused_norm_quantize, [x, weight, scale, 1e-6])
    graphopt.register_replacement(add_then_norm, fused_add_norm, [x, x, weight, 1e-6])
    graphopt.register_replacement(gate_then_quantize, fused_gate_quantize, [x, scale])
    graphopt.register_replacement(reduce_then_norm, fused_reduce_norm, [x, weight, 1e-6, "any"])


def run(backend: str, group: str) -> dict[str, int]:
    """Checks the results at several token counts, and gives the launches of one call."""
    options = {"post_grad_custom_post_pass": PostGradPass()} if backend == "inductor" else {}
    compiled = torch.compile(block, backend=backend, options=options, fullgraph=True)
    torch.manual_seed(0)
    shapes = {"gain": (32,), "mix": (32, 32), "up": (32, 128), "down": (64, 32)}
    weights = {name: torch.randint(-4, 5, shape) / 8 for name, shape in shapes.items()}
    weights["scale"] = torch.tensor(0.25)
    for tokens in 5, 9, 64:
        x = torch.randn(tokens, 32)
        torch._dynamo.mark_dynamic(x, 0)
        expected = block(x, weights, group)
        launches.clear()
        torch.testing.assert_close(compiled(x, weights, group), expected, rtol=1e-4, atol=1e-4)
    return dict(launches)


def main() -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    register()
    for backend in "inductor", "graphopt":
        print(f"{backend}: {run(backend, dist.group.WORLD.group_name)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
