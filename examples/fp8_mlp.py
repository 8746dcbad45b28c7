#!/usr/bin/env python3
"""Writes fp8_mlp.pt2: one training step of an FP8 MLP with delayed scaling, in plain PyTorch.

The step is Linear-GELU-Linear, a squared-error loss, and the backward pass written out. Every
matmul operand is cast with a scale from earlier steps, and its maximum is recorded for later ones.
"""

import argparse
import io
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

BATCH, WIDTH, HIDDEN = 32, 32, 64  # cuBLASLt's FP8 matmuls want multiples of 16.
HISTORY_STEPS = 4


class Scaled(NamedTuple):
    """FP8 data, and the factor that takes it back to real values."""

    data: Tensor
    inverse_scale: Tensor

    def t(self) -> "Scaled":
        return Scaled(self.data.t(), self.inverse_scale)


class DelayedCast(nn.Module):
    """Casts with the scale that earlier steps left, and leaves one for the next step."""

    scale: Tensor
    amax_history: Tensor

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("amax_history", torch.zeros(HISTORY_STEPS))

    def forward(self, x: Tensor) -> Scaled:
        limit = torch.finfo(self.dtype).max
        data = (x.float() * self.scale).clamp(-limit, limit).to(self.dtype)
        result = Scaled(data, self.scale.reciprocal())
        amax = x.abs().max().float()
        self.amax_history.copy_(torch.cat([amax.reshape(1), self.amax_history[:-1]]))
        self.scale.copy_(limit / self.amax_history.max().clamp(min=1e-12))
        return result


def matmul(a: Scaled, b: Scaled) -> Tensor:
    # _scaled_mm takes a row-major matrix times a column-major one.
    left, right = a.data.contiguous(), b.data.t().contiguous().t()
    return torch._scaled_mm(left, right, a.inverse_scale, b.inverse_scale, out_dtype=torch.bfloat16)


class Fp8Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        weight = torch.randn(outputs, inputs) / inputs**0.5
        self.weight = nn.Parameter(weight.bfloat16(), requires_grad=False)
        self.cast_input = DelayedCast(torch.float8_e4m3fn)
        self.cast_weight = DelayedCast(torch.float8_e4m3fn)
        self.cast_grad = DelayedCast(torch.float8_e5m2)

    def forward(self, x: Tensor) -> tuple[Tensor, tuple[Scaled, Scaled]]:
        """Gives the result, and what the backward pass needs."""
        x8, weight8 = self.cast_input(x), self.cast_weight(self.weight)
        return matmul(x8, weight8.t()), (x8, weight8)

    def backward(self, grad: Tensor, saved: tuple[Scaled, Scaled]) -> tuple[Tensor, Tensor]:
        """Gives the gradients of the input and of the weight."""
        x8, weight8 = saved
        grad8 = self.cast_grad(grad)
        return matmul(grad8, weight8), matmul(grad8.t(), x8)


class TrainingStep(nn.Module):
    def __init__(self, width: int = WIDTH, hidden: int = HIDDEN) -> None:
        super().__init__()
        self.up = Fp8Linear(width, hidden)
        self.down = Fp8Linear(hidden, width)

    def forward(self, x: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        hidden, saved_up = self.up(x)
        y, saved_down = self.down(nn.functional.gelu(hidden))
        error = y.float() - target.float()
        loss = error.square().mean()

        grad_y = (error * (2 / error.numel())).bfloat16()
        grad_activation, grad_down = self.down.backward(grad_y, saved_down)
        grad_hidden = torch.ops.aten.gelu_backward(grad_activation, hidden)
        grad_x, grad_up = self.up.backward(grad_hidden, saved_up)
        return loss, grad_x, grad_up, grad_down


def save_portably(program: torch.export.ExportedProgram, path: Path) -> None:
    """Saves a compressed .pt2 that names no folder of the machine that made it."""
    modules = program.graph_module.modules()
    graphs = [module.graph for module in modules if isinstance(module, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
        node.meta = {"val": node.meta["val"]} if "val" in node.meta else {}
        ours = [(Path(file).name, line) for file, line in frames if "site-packages" not in file]
        if ours:
            node.meta["stack_trace"] = 'File "{}", line {}'.format(*ours[-1])
    program.example_inputs = None
    stored = io.BytesIO()
    torch.export.save(program, stored)
    with zipfile.ZipFile(stored) as source, zipfile.ZipFile(path, "w") as archive:
        for name in source.namelist():
            # The id is random, and a bare ZipInfo has a fixed date: reruns give the same bytes.
            if not name.endswith("serialization_id"):
                archive.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path(__file__).with_suffix(".pt2"))
    output = parser.parse_args().output

    torch.manual_seed(0)
    step = TrainingStep()
    # The warm-up fills the histories, so that the saved scales suit normally distributed inputs.
    for _ in range(HISTORY_STEPS):
        batch = tuple(torch.randn(BATCH, WIDTH).bfloat16() for _ in range(2))
        step(*batch)
    save_portably(torch.export.export(step, batch), output)


if __name__ == "__main__":
    main()
