#!/usr/bin/env python3
"""Writes layernorm_mlp.pt2: a whole training step in bf16, with nothing of FP8 in it.

The step draws a batch, runs LayerNorm-Linear-GELU-Linear, takes the gradients of a squared error
against a noisy teacher, and updates f32 weights by Adam. train_fp8.sh runs it under each recipe.
"""

import argparse
from pathlib import Path

import torch
from fp8_mlp import save_portably
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

BATCH, WIDTH, HIDDEN = 128, 32, 128
NOISE = 0.2  # No model can bring the loss below its square.
LEARNING_RATE, BETAS = 1e-2, (0.9, 0.99)
# The share of each step in the reported loss, so that one batch does not decide it.
SMOOTHING = 0.1


def make_model() -> nn.Module:
    model = nn.Sequential()
    model.add_module("norm", nn.LayerNorm(WIDTH))
    model.add_module("up", nn.Linear(WIDTH, HIDDEN))
    model.add_module("gelu", nn.GELU())
    model.add_module("down", nn.Linear(HIDDEN, WIDTH))
    return model


def as_buffers(model: nn.Module) -> nn.Module:
    """torch.export lets a graph write buffers, but not parameters."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            module.register_buffer(name, parameter.detach().clone())
    return model


def trace_gradients(model: nn.Module) -> torch.fx.GraphModule:
    """A graph from (weights, x, target, tangent) to the loss and each weight's gradient."""
    names = [name for name, _ in model.named_parameters()]

    def gradients(weights: list[Tensor], *batch: Tensor) -> list[Tensor]:
        x, target, tangent = batch
        narrow = {name: w.bfloat16() for name, w in zip(names, weights, strict=True)}
        y = torch.func.functional_call(model, narrow, x)
        loss = (y.float() - target.float()).square().mean()
        return [loss, *torch.autograd.grad(loss, weights, tangent)]

    x, target = (torch.zeros(BATCH, WIDTH).bfloat16() for _ in range(2))
    weights = [weight.detach().clone().requires_grad_() for weight in model.parameters()]
    return make_fx(gradients)(weights, x, target, torch.ones(()))


class TrainingStep(nn.Module):
    step: Tensor
    loss: Tensor
    tangent: Tensor

    def __init__(self) -> None:
        super().__init__()
        model = make_model()
        self.gradients = trace_gradients(model)
        self.model = as_buffers(model)
        self.teacher = as_buffers(nn.Linear(WIDTH, WIDTH, bias=False).bfloat16())
        self.first_moment, self.second_moment = as_buffers(make_model()), as_buffers(make_model())
        for moment in (*self.first_moment.buffers(), *self.second_moment.buffers()):
            moment.zero_()
        self.register_buffer("step", torch.zeros(()))
        self.register_buffer("loss", torch.zeros(()))
        # The gradient of the loss with respect to itself, from which all others come.
        self.register_buffer("tangent", torch.ones(()))

    def forward(self) -> Tensor:
        x = torch.randn(BATCH, WIDTH).bfloat16()
        target = (self.teacher(x).abs() + NOISE * torch.randn(BATCH, WIDTH)).bfloat16()
        weights = list(self.model.buffers())
        loss, *gradients = self.gradients(weights, x, target, self.tangent)

        self.step.add_(1)
        moments = (self.first_moment.buffers(), self.second_moment.buffers())
        for weight, gradient, first, second in zip(weights, gradients, *moments, strict=True):
            first.lerp_(gradient, 1 - BETAS[0])
            second.lerp_(gradient.square(), 1 - BETAS[1])
            spread = (second / (1 - BETAS[1] ** self.step)).sqrt() + 1e-8
            weight.sub_(LEARNING_RATE * first / (1 - BETAS[0] ** self.step) / spread)
        self.loss.lerp_(loss, SMOOTHING)
        return self.loss / (1 - (1 - SMOOTHING) ** self.step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path(__file__).with_suffix(".pt2"))
    torch.manual_seed(0)
    save_portably(torch.export.export(TrainingStep(), ()), parser.parse_args().output)


if __name__ == "__main__":
    main()
